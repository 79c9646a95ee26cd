"""Digests of settings and code, which decide whether a stored result may be reused."""

import copyreg
import hashlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from pydantic import BaseModel

PACKAGE = Path(__file__).parents[1]
PRESENTATION = {"export", "latex", "pipeline", "plotting", "presenting", "rendering"}
# Packages may also come from the user's site, the system's, or a cluster's PYTHONPATH.
_SITES = [
    p for p in sys.path if Path(p).resolve() != Path.cwd() and any(Path(p).glob("*.dist-info"))
]
INSTALLED = tuple(os.path.join(folder, "") for folder in [sysconfig.get_path("stdlib"), *_SITES])


def library_on_disk() -> str:
    """A digest of the library's source files, but for those that only present results."""
    files = sorted(PACKAGE.rglob("*.py"), key=Path.as_posix)
    files = [file for file in files if file.stem not in PRESENTATION]
    texts = (file.read_text(encoding="utf-8") for file in files)
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


LIBRARY_AS_IMPORTED = library_on_disk()


def _is_users(module_name: str | None) -> bool:
    """Whether a module is a notebook, a script or a file of the user's, not a library."""
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return True
    file = getattr(module, "__file__", None)
    return bool(file) and not str(file).startswith((*INSTALLED, str(PACKAGE)))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _function(function: FunctionType, exact: bool) -> list[Any]:
    """A user's function: its text or bytecode, and every value that it can reach."""
    codes = list(_codes(function.__code__))
    names = sorted({name for code in codes for name in code.co_names})
    reached = {name: function.__globals__[name] for name in names if name in function.__globals__}
    imported = [sys.modules[name] for name in names if name in sys.modules and _is_users(name)]
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    body: Any = [
        (code.co_code, code.co_names, [c for c in code.co_consts if not isinstance(c, CodeType)])
        for code in codes
    ]
    if not exact and inspect.getsourcefile(function) and function.__code__.co_filename[0] != "<":
        body = "".join(inspect.getsource(function.__code__).split())
    return [body, reached, imported, closure, function.__defaults__, function.__kwdefaults__]


def _parts(value: Any, exact: bool) -> Any:
    """What a compound value is made of."""
    if isinstance(value, FunctionType | BuiltinFunctionType | type | ModuleType | np.ufunc):
        module = value.__name__ if isinstance(value, ModuleType) else inspect.getmodule(value)
        home = module.__name__ if isinstance(module, ModuleType) else module
        if isinstance(value, FunctionType) and (value.__closure__ or _is_users(home)):
            return _function(value, exact)
        if isinstance(value, type | ModuleType) and home and _is_users(home):
            members = {
                k: v for k, v in vars(value).items() if callable(v) or not k.startswith("__")
            }
            members.pop("_abc_impl", None)
            return [members, getattr(value, "__bases__", ())]
        ours = (home or "").startswith("fim_lib")  # Ours may move between modules.
        return [None if ours else home, getattr(value, "__qualname__", value.__name__)]
    if isinstance(value, BaseModel):
        return dict(value)
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: repr(item[0]))
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, torch.Tensor):
        return value.numpy(force=True)
    if isinstance(value, np.ndarray):
        return [
            value.shape,
            str(value.dtype),
            value.tolist() if value.dtype == object else value.tobytes(),
        ]
    if isinstance(value, xr.Dataset | xr.DataArray):
        return value.to_dict(data="array")
    if isinstance(value, pd.DataFrame | pd.Series):
        return value.to_dict()
    if isinstance(value, property):
        return value.fget
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if inspect.isdatadescriptor(value):
        return type(value)
    registered = copyreg.dispatch_table.get(type(value))
    reduced = registered(value) if registered else value.__reduce_ex__(4)
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def fingerprint(value: Any, exact: bool) -> str:
    """A digest of a value, following the user's own functions into all that they use.

    With `exact`, a function is its bytecode, which is what really runs. Otherwise it is its text,
    which is the same in every Python version. A library's function is its name either way.
    """
    digest = hashlib.sha256()
    path: list[int] = []

    def visit(item: Any) -> None:
        item = item.item() if isinstance(item, np.generic) else item
        if isinstance(item, bytes):
            digest.update(b"%d:" % len(item) + item)
        elif item is None or item is ... or isinstance(item, str | int | float | complex | Path):
            digest.update(repr(item).encode() + b",")
        elif id(item) in path:
            digest.update(b"^%d" % path.index(id(item)))
        else:
            path.append(id(item))
            digest.update(b"(")
            for part in item if type(item) in (list, tuple) else [_parts(item, exact)]:
                visit(part)
            digest.update(b")")
            path.pop()

    visit(value)
    return digest.hexdigest()[:16]
