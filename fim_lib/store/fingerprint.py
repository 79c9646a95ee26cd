"""Digests of settings and code. A different digest rules a stored result out.

An equal one is proof only for the library's own code: a user's may read files or the environment.
"""

import ast
import copyreg
import hashlib
import inspect
import os
import re
import sys
import sysconfig
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from pydantic import BaseModel

PACKAGE = Path(__file__).parents[1]
COMPUTES_NOTHING = re.compile(r"report/|store/(?!jobs)|io/(export|files|latex)|.*__init__")
CONTAINERS = {"builtins", "collections", "functools", "numpy", "pathlib", "torch"}
# Packages may also come from the user's site, the system's, or a cluster's PYTHONPATH.
_SITES = [
    p for p in sys.path if Path(p).resolve() != Path.cwd() and any(Path(p).glob("*.dist-info"))
]
INSTALLED = tuple(os.path.join(folder, "") for folder in [sysconfig.get_path("stdlib"), *_SITES])


def sources() -> dict[str, bytes]:
    """The library's files that can compute a result, as they are on disk."""
    files = {file.relative_to(PACKAGE).as_posix(): file for file in PACKAGE.rglob("*.py")}
    return {name: files[name].read_bytes() for name in files if not COMPUTES_NOTHING.match(name)}


AS_IMPORTED = sources()


def _syntax(node: Any) -> Any:
    """A syntax tree without docstrings, and without the empty fields that newer Pythons add."""
    if isinstance(node, list):
        said = [n for n in node if isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant)]
        return [_syntax(item) for item in node if item not in said]
    if isinstance(node, ast.AST):
        fields = {name: _syntax(value) for name, value in ast.iter_fields(node)}
        return type(node).__name__, {k: v for k, v in fields.items() if v not in (None, [])}
    return node


@cache
def code_digest(source: bytes) -> str:
    """A digest of Python source, comments and layout aside."""
    return hashlib.sha256(ascii(_syntax(ast.parse(source))).encode()).hexdigest()[:12]


def library() -> dict[str, str]:
    """Each file's digest. One edited since the import has two, as either version may be running."""
    digests = {}
    for name, source in sorted(sources().items()):
        versions = {code_digest(source), code_digest(AS_IMPORTED.get(name, source))}
        digests[name] = "+".join(sorted(versions))
    return digests


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


class Fingerprint:
    """The digests of a value, following the user's own functions into the values that they use.

    In `portable` a function is its text, which is the same in every Python version. In `exact` it
    is also its bytecode, which is what really runs. A value that cannot be hashed gets new digests.
    """

    def __init__(self, value: Any) -> None:
        self.folders: set[str] = set()  # of the library, whose functions or classes it holds
        self.modules: set[str] = set()  # the user's files, which a worker may not have
        self.foreign = False  # whether it holds code from outside the library
        self._text, self._bytecode, self.hashed = hashlib.sha256(), hashlib.sha256(), True
        try:
            self._visit(value, [])
        except Exception:
            self.foreign, self.hashed = True, False
            self._text.update(uuid.uuid4().bytes)
        self.portable = self._text.hexdigest()[:16]
        self.exact = self.portable + self._bytecode.hexdigest()

    def _visit(self, item: Any, path: list[int]) -> None:
        item = item.item() if isinstance(item, np.generic) else item
        if isinstance(item, bytes):
            self._text.update(b"%d:" % len(item) + item)
        elif item is None or item is ... or isinstance(item, str | int | float | complex | Path):
            self._text.update(repr(item).encode() + b",")
        elif id(item) in path:
            self._text.update(b"^%d" % path.index(id(item)))
        else:
            self._text.update(b"(")
            for part in item if type(item) in (list, tuple) else self._parts(item):
                self._visit(part, [*path, id(item)])
            self._text.update(b")")

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, FunctionType | BuiltinFunctionType | type | ModuleType | np.ufunc):
            return self._definition(value)
        if isinstance(value, BaseModel):  # Without the defaults, so that a new field moves no key.
            ours = [c for c in type(value).__mro__ if c.__module__.startswith("fim_lib.")]
            fields = ours[0].model_fields if ours else {}  # type: ignore[attr-defined]
            usual = {name: repr(field.default) for name, field in fields.items()}
            changed = {name: item for name, item in value if repr(item) != usual.get(name)}
            return [changed] if type(value) in ours else [changed, type(value)]
        if isinstance(value, Mapping):
            return sorted(value.items(), key=lambda item: repr(item[0]))
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, torch.Tensor):
            return [str(value.dtype), value.to(torch.complex128).numpy(force=True)]
        if isinstance(value, np.ndarray):
            content = value.tolist() if value.dtype == object else value.tobytes()
            return [value.shape, str(value.dtype), content]
        if isinstance(value, xr.Dataset | xr.DataArray):
            return [value.to_dict(data="array")]
        if isinstance(value, pd.DataFrame | pd.Series):
            return [value.to_dict()]
        if inspect.isdatadescriptor(value) or hasattr(value, "__wrapped__"):
            return [getattr(value, name, None) for name in ("fget", "__wrapped__", "__self__")]
        registered = copyreg.dispatch_table.get(type(value))
        reduced = registered(value) if registered else value.__reduce_ex__(4)
        return [type(value), *(list(p) if isinstance(p, Iterator) else p for p in reduced[1:])]

    def _definition(self, value: Any) -> list[Any]:
        """The library's and installed code by name, and the user's own by what it holds."""
        module = isinstance(value, ModuleType)
        home = value.__name__ if module else getattr(value, "__module__", None) or "builtins"
        package, folder = f"{home}.".split(".")[:2]
        parts = [package, getattr(value, "__qualname__", value.__name__)]
        if isinstance(value, FunctionType):
            parts += [[cell.cell_contents for cell in value.__closure__ or ()]]
        if package == "fim_lib":
            self.folders.add(folder)
            return parts
        self.foreign |= not (isinstance(value, type) and package in CONTAINERS)
        file = getattr(sys.modules.get(home), "__file__", None)
        own = home == "__main__" or home not in sys.modules
        if file and not own and not file.startswith(INSTALLED):
            self.modules.add(home)
        own = own or home in self.modules
        if isinstance(value, FunctionType):
            codes = list(_codes(value.__code__))
            for code in codes:
                constants = [c for c in code.co_consts if not isinstance(c, CodeType)]
                body = Fingerprint([code.co_code, code.co_names, constants])
                self._bytecode.update(body.exact.encode())
            if own:
                with suppress(OSError):  # Code typed at a prompt has no text.
                    parts.append(re.sub(r"#.*|\s", "", inspect.getsource(value.__code__)))
                names = {name for code in codes for name in code.co_names}
                parts.append({k: v for k, v in value.__globals__.items() if k in names})
                parts += [value.__defaults__, value.__kwdefaults__]
        elif own:
            hidden = re.compile(r"__|_abc_impl").match
            parts.append({k: v for k, v in vars(value).items() if callable(v) or not hidden(k)})
            parts.append(getattr(value, "__bases__", ()))
        return parts
