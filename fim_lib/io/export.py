"""Any result for a spreadsheet, pgfplots or MATLAB. docs/exports.md describes the layouts."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fim_lib.io.files import atomic, provenance
from fim_lib.io.latex import latex_label
from fim_lib.learning.runs import Run
from fim_lib.model.memory import chunks

COLUMNS = ("variable", "value", "imaginary", "text", "units")
# MATLAB's and Octave's keywords, and `error`, without which no script could report a failure.
RESERVED = re.compile(
    "break|case|catch|classdef|continue|do|else|elseif|end|error|for|function|global|if|otherwise"
    "|parfor|persistent|return|spmd|switch|try|until|while"
)


def _inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula, behind the apostrophe that keeps it text."""
    return (
        f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value
    )


def _cells(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "UO":
        return np.frompyfunc(_inert, 1, 1)(values)
    return values.astype(int) if values.dtype == bool else values


def _attributes(dataset: xr.Dataset) -> dict[str, str]:
    """The dataset's attributes as text, with the versions and commit if it has none."""
    return {
        str(name): value
        if isinstance(value, str)
        else json.dumps(value, default=lambda other: np.asarray(other).tolist())
        for name, value in (provenance() | dataset.attrs).items()
    }


def _long_rows(dataset: xr.Dataset) -> Iterator[pd.DataFrame]:
    """One row for each value of each variable, in pieces, and then one for each attribute."""
    dims = [str(dim) for dim in dataset.dims]
    if clash := set(dims) & set(COLUMNS):
        raise ValueError(f"the CSV has its own column {clash.pop()!r}: rename that dimension")
    header = [COLUMNS[0], *dims, *COLUMNS[1:]]
    labels = {dim: _cells(dataset[dim].values) for dim in dims}
    for name, variable in dataset.variables.items():
        if name in dims and not variable.attrs and any(name in v.dims for v in dataset.values()):
            continue  # These labels are in their own column.
        array = np.atleast_1d(variable.values)
        for chunk in chunks(variable.size, 100 * len(header)):
            place = np.unravel_index(np.arange(chunk.start, chunk.stop), array.shape)
            values = _cells(array[place])
            rows = {dim: labels[str(dim)][i] for dim, i in zip(variable.dims, place, strict=False)}
            if values.dtype.kind == "c":
                rows |= {"value": values.real, "imaginary": values.imag}
            else:
                rows["value" if values.dtype.kind in "iuf" else "text"] = values
            about = {"variable": _inert(name), "units": _inert(variable.attrs.get("units"))}
            yield pd.DataFrame(rows).assign(**about).reindex(columns=header)
    texts = [(f"attribute:{name}", _inert(text)) for name, text in _attributes(dataset).items()]
    yield pd.DataFrame(texts, columns=["variable", "text"]).reindex(columns=header)


def _write_csv(pieces: Iterable[pd.DataFrame], path: Path, encoding: str) -> None:
    with path.open("w", encoding=encoding, newline="") as file:
        for index, piece in enumerate(pieces):
            header = [_inert(name) for name in piece.columns] if index == 0 else False
            piece.to_csv(file, header=header, index=False, lineterminator="\r\n")


def _matlab_name(name: Any) -> str:
    valid = re.sub(r"^(?![A-Za-z])", "x", re.sub(r"\W", "_", str(name), flags=re.ASCII))[:63]
    return f"{valid}_" if RESERVED.fullmatch(valid) else valid


def _matlab_names(values: dict[Any, Any], taken: str = "") -> dict[str, Any]:
    """`values` under names that MATLAB accepts."""
    named: dict[str, Any] = {}
    for name, value in values.items():
        if (valid := _matlab_name(name)) in (*named, taken):
            raise ValueError(f"{name!r} would be {valid!r} in MATLAB, which is taken: rename it")
        named[valid] = value
    return named


def _write_mat(dataset: xr.Dataset, path: Path) -> None:
    import matio  # It writes text as UTF-16, which Octave reads too.

    arrays, dims = {}, {}
    for name, variable in dataset.variables.items():
        if variable.nbytes >= 2**31:
            raise ValueError(
                f"{name} takes {variable.nbytes / 1e9:.1f} GB, and a .mat variable holds at most "
                "2.1 GB: export it in parts, with isel(draw=slice(...))"
            )
        values = variable.values.reshape(variable.shape + (1, 1)[variable.ndim :])
        arrays[name] = values if values.dtype.kind in "biufc" else values.astype(str).astype(object)
        dims[name] = np.array([*map(_matlab_name, variable.dims)], object)[:, None]
    about: dict[str, dict] = {
        "dims": dims,
        "units": {name: v.attrs.get("units", "") for name, v in dataset.variables.items()},
        "attributes": _attributes(dataset),
    }
    content = _matlab_names(arrays, taken="about")
    content["about"] = {name: _matlab_names(fields) for name, fields in about.items()}
    matio.save_to_mat(path, content, version="v7", do_compression=False)


def flat_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """A table with its row labels, if it has any, as its first columns."""
    unlabelled = isinstance(frame.index, pd.RangeIndex) and frame.index.name is None
    return frame if unlabelled else frame.reset_index()


def _wide(frame: pd.DataFrame) -> pd.DataFrame:
    headings = {name: f"{name} ({unit})" for name, unit in frame.attrs.get("units", {}).items()}
    return flat_frame(frame).rename(columns=headings).astype(object).map(_inert)


def _write_pgfplots(frame: pd.DataFrame, path: Path) -> None:
    """Tabs between the columns, since pgfplots knows no quotes, and labels as LaTeX."""
    table = flat_frame(frame).drop(columns="error", errors="ignore")
    table = table.map(lambda cell: f"{{{latex_label(cell)}}}" if isinstance(cell, str) else cell)
    table.to_csv(path, sep="\t", na_rep="nan", index=False, quoting=csv.QUOTE_NONE)


def _as_columns(frame: pd.DataFrame) -> xr.Dataset:
    units = frame.attrs.get("units", {})
    columns = {
        name: ("row", values.to_numpy(), {"units": units.get(name, "")})
        for name, values in flat_frame(frame).items()
    }
    return xr.Dataset(columns)


def export(result: xr.Dataset | xr.DataArray | pd.DataFrame | Run, path: str | Path) -> None:
    """Write a result to `path`, which ends in .csv, .mat or .dat, with its labels and units.

    A CSV of a dataset has one row a value; a DataFrame, such as `summarise`'s, keeps its shape.
    A .mat file has one array a variable, and the struct `about`, which names each one's axes.
    A .dat file is a DataFrame for pgfplots, whatever its labels hold.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in (".csv", ".mat") and (suffix, type(result)) != (".dat", pd.DataFrame):
        raise ValueError(f"export writes .csv or .mat, or a DataFrame as .dat, not {str(path)!r}")
    if isinstance(result, Run):
        result = result.dataset
    elif isinstance(result, xr.DataArray):
        result = result.to_dataset(name=result.name or "value")
    elif not isinstance(result, xr.Dataset | pd.DataFrame):
        raise TypeError(f"export takes a Dataset, DataFrame or Run, not {type(result).__name__}")
    with atomic(path) as scratch:
        if suffix == ".mat":
            _write_mat(result if isinstance(result, xr.Dataset) else _as_columns(result), scratch)
        elif isinstance(result, xr.Dataset):  # A byte-order mark lets Excel read units such as √W.
            _write_csv(_long_rows(result), scratch, "utf-8-sig")
        elif suffix == ".csv":  # pgfplots would take the mark for part of the first heading.
            _write_csv([_wide(result)], scratch, "utf-8")
        else:
            _write_pgfplots(result, scratch)
