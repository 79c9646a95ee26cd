"""Code as digests of syntax trees, which comments, layout and Python's version do not change."""

import ast
import hashlib
import inspect
import linecache
import marshal
import re
import sys
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

# The library's modules that can compute. Only imported files count, so no editor's copy does.
COMPUTING = re.compile(r"fim_lib\.(model|solvers|learning|analysis|io)\.")
MODULES = {name: module for name, module in sys.modules.items() if COMPUTING.match(name)}
SOURCES = {name: Path(inspect.getfile(module)).read_bytes() for name, module in MODULES.items()}


def digest(value: Any) -> str:
    """A short name for text, numbers, and lists and dicts of them."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def syntax(node: Any) -> Any:
    """A syntax tree without docstrings, and without the empty fields that newer Pythons add."""
    if isinstance(node, list):
        said = [n for n in node if isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant)]
        return [syntax(item) for item in node if item not in said]
    if isinstance(node, ast.AST):
        fields = {name: syntax(value) for name, value in ast.iter_fields(node)}
        return type(node).__name__, {k: v for k, v in fields.items() if v not in (None, [])}
    return node


@cache
def library() -> dict[str, str]:
    """The digest of each module as it was imported."""
    return {name: digest(syntax(ast.parse(SOURCES[name]))) for name in sorted(SOURCES)}


def _compiled_from(code: CodeType, module: CodeType) -> bool:
    inner = filter(inspect.iscode, module.co_consts)
    return code == module or any(_compiled_from(code, one) for one in inner)


@cache
def function_digest(code: CodeType, file: str) -> str:
    """Of a function's syntax tree, or of its bytecode if it has no source or that was edited."""
    linecache.checkcache(file)
    source = "" if file.startswith("<") else "".join(linecache.getlines(file))
    edited = Path(file).exists() and not _compiled_from(code, compile(source, file, "exec"))
    if edited or not source:
        return digest(marshal.dumps(code, 2))
    nodes = (n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.FunctionDef | ast.Lambda))
    tops = {node: [*getattr(node, "decorator_list", []), node][0].lineno for node in nodes}
    return digest(syntax([node for node in tops if tops[node] == code.co_firstlineno]))


def is_ours(value: Any) -> bool:
    """Whether a function or class is the library's, and not one that only wraps it."""
    return getattr(MODULES.get(value.__module__), value.__qualname__, None) is value


def _definitions() -> dict[str, Any]:
    owners: list[Any] = list(MODULES.values())
    owners += [x for m in owners for x in vars(m).values() if inspect.isclass(x) and is_ours(x)]
    found = {f"{one.__name__}.{name}": x for one in owners for name, x in vars(one).items()}
    return {name: x for name, x in found.items() if ".__" not in name or inspect.isfunction(x)}


AS_IMPORTED = _definitions()


def replaced() -> dict[str, Any]:
    """The functions, classes and constants that were put into the library at run time."""
    return {name: x for name, x in _definitions().items() if x is not AS_IMPORTED.get(name)}
