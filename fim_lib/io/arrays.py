"""One named array out of a MATLAB or NumPy file or a dict, indexed as its author saw it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch

from fim_lib.model.settings import refuse_unknown

STEP = r"\.(\w+)|[{(]([\d, ]+)[})]"  # As in MATLAB: a field, or an index that counts from 1.


def _matlab(path: Path, name: str) -> Any:
    """A variable, or a part of one such as `runs(2).H` or `trials{1}`."""
    import matio  # Importing it sets an option of pandas, so it waits until it is needed.

    if not (parts := re.fullmatch(rf"(\w+)((?:{STEP})*)", name)):
        raise ValueError("expected a name such as H, setup.H, runs(2).H or trials{1}")
    try:
        found = matio.load_from_mat(path, variable_names=[parts[1]], raw_data=True)
        found = found if parts[1] in found else matio.load_from_mat(path, raw_data=True)
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception as error:  # The reader has no one error for a file that it cannot parse.
        raise ValueError("the file is damaged or not MATLAB's; in Octave, save with -v7") from error
    refuse_unknown([parts[1]], found, "array")
    value = found[parts[1]]
    for field, index in re.findall(STEP, parts[2]):
        value = np.asarray(value)
        if field:
            if not value.dtype.names or value.size != 1:
                raise ValueError(f"what comes before .{field} is not a single struct")
            refuse_unknown([field], value.dtype.names, "field")
            value = value[field].item()
        else:
            place = [int(number) - 1 for number in index.split(",")]
            cells = value.ravel("F") if len(place) == 1 else value
            if not value.dtype.hasobject or tuple(place) not in np.ndindex(cells.shape):
                raise ValueError(f"there is no cell or struct {index} in the shape {value.shape}")
            value = cells[tuple(place)]
    if isinstance(value, np.ndarray) and value.dtype == object and value.size in value.shape:
        return list(value.flat)  # A row or column of cells.
    return value.toarray() if scipy.sparse.issparse(value) else value


def _numbers(value: Any) -> np.ndarray:
    if isinstance(value, list | tuple):
        return np.stack([_numbers(part) for part in value])
    values = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    if values.dtype.kind not in "iufc":
        raise ValueError("it is not an array of numbers, but text, a struct, cells or an object")
    return values


def read_array(source: Path | Mapping[str, Any], name: str | list[str]) -> np.ndarray:
    """The array `name`. Several names, or cells, make a new first axis. Nothing is unpickled."""
    if not isinstance(name, str):
        return _numbers([read_array(source, one) for one in name])
    if isinstance(source, Mapping):
        refuse_unknown([name], source, "array")
        return _numbers(source[name])
    if source.is_dir():
        return read_array(source / f"{name.removesuffix('.npy')}.npy", name)
    if source.suffix.lower() == ".mat":
        return _numbers(_matlab(source, name))
    if source.suffix.lower() not in (".npy", ".npz"):
        raise ValueError("expected a .mat, .npz or .npy file, or a folder of .npy files")
    with source.open("rb") as file:
        content = np.load(file, allow_pickle=False)
        return read_array(content, name) if isinstance(content, Mapping) else _numbers(content)
