"""What names a result. Nothing here guesses whether a user's code has changed: `reuse` says so."""

import hashlib
import inspect
import json
import os
import uuid
from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from pydantic import BaseModel

from fim_lib.analysis.compare import comparison
from fim_lib.store import code


def all_ours(value: Any) -> bool:
    """Whether a value holds only plain settings, and code of the library that reads no file."""
    if isinstance(value, dict | list | tuple):
        return all(map(all_ours, value.values() if isinstance(value, dict) else value))
    if inspect.isfunction(value) or inspect.isclass(value):
        return code.is_ours(value) and not value.__module__.startswith("fim_lib.io")
    if isinstance(value, BaseModel | partial):
        return all_ours(_parts(value))
    return isinstance(value, str | Number | None)


def _parts(value: Any) -> Any:
    """What tells an object from another: its settings, its data and its functions' syntax."""
    if isinstance(value, BaseModel):  # Without our defaults, so that a new field moves no key.
        ours: Any = next(filter(code.is_ours, type(value).__mro__), type(value))
        usual = {name: repr(field.default) for name, field in ours.model_fields.items()}
        return type(value), {name: item for name, item in value if repr(item) != usual.get(name)}
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, torch.Tensor):
        return value.to(torch.complex128).numpy(force=True)
    if isinstance(value, np.ndarray | np.generic):
        content = value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        return content if value.ndim and not value.dtype.hasobject else value.tolist()
    if isinstance(value, xr.Dataset | xr.DataArray | pd.DataFrame | pd.Series):
        return value.to_dict(data="array") if hasattr(value, "dims") else value.to_csv()
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.isfunction(value) and not code.is_ours(value):
        tree = code.function_digest(value.__code__, value.__code__.co_filename)
        return tree, value.__defaults__, value.__kwdefaults__, getattr(value, "__wrapped__", None)
    if inspect.isclass(value) and not code.is_ours(value) and "torch." not in value.__module__:
        found = {k: inspect.unwrap(getattr(v, "fget", v)) for k, v in vars(value).items()}
        methods = {k: f for k, f in found.items() if inspect.isfunction(f) and "annotate" not in k}
        return value.__name__, value.__bases__, methods
    if hasattr(value, "__name__") or not hasattr(value, "__dict__"):
        return getattr(value, "__wrapped__", None) or getattr(value, "__name__", repr(value))
    return type(value), vars(value)


def described(value: Any) -> Any:
    """A value as JSON would hold it. A number's last bits, which vary by processor, are dropped."""
    try:
        text = json.dumps(value, default=_parts, sort_keys=True)
    except (TypeError, ValueError) as error:
        raise TypeError(f"reuse= cannot name this work ({error}): pass a plain function") from None
    return json.loads(text, parse_float=lambda number: float(f"{float(number):.12g}"))


class Work:
    """`function(**settings)`, which returns a Dataset. The seeds of a training run share one."""

    def __init__(self, function: Callable, settings: dict, label: str, reuse: str | None) -> None:
        if not isinstance(reuse, str | None):
            raise TypeError(f'reuse must be text, such as "v1", not {reuse!r}')
        self.function, self.settings, self.label = function, settings, label
        self.kind = getattr(function, "__name__", "result").strip("<_>")
        self.patches = code.replaced()
        own = bool(self.patches) or not all_ours([function, settings])
        self.kept = not own or reuse is not None
        self.description = described(settings) if self.kept else repr(settings)
        # The functions that one factory makes share a syntax tree, so labels tell them apart.
        vouched = [reuse, label, self.patches] if own else []
        identity = described([function, vouched]) if self.kept else uuid.uuid4()
        self.name = f"{self.kind}-{code.digest([identity, self.description])}"
        unused = [] if own else ["io", "learning"] if function is comparison else ["io"]
        self.code = {k: v for k, v in code.library().items() if k.split(".")[1] not in unused}
        if own and (cells := os.getenv("FIM_NOTEBOOK_CODE")):
            self.code["notebook"] = cells


class Job(NamedTuple):
    """One result. With a `seed`, it is one training run."""

    work: Work
    seed: int | None = None

    @property
    def name(self) -> str:
        """Names the settings and the user's code, but not the library's."""
        return self.work.name + ("" if self.seed is None else f"-seed{self.seed}")
