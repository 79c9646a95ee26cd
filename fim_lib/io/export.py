"""Any result for a spreadsheet, pgfplots or MATLAB. docs/exports.md describes the layouts."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fim_lib.io.files import as_dataset, as_text, atomic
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
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if is_formula else value


def _cells(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "UO":
        return np.frompyfunc(_inert, 1, 1)(values)
    return values.astype(int) if values.dtype == bool else values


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
    texts = [(f"attribute:{name}", _inert(as_text(one))) for name, one in dataset.attrs.items()]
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

    arrays, dims, units = {}, {}, {}
    for name, variable in dataset.variables.items():
        if variable.nbytes >= 2**31:
            raise ValueError(f"{name} exceeds a .mat variable's 2.1 GB: export it in parts")
        values = variable.values.reshape(variable.shape + (1, 1)[variable.ndim :])
        arrays[name] = values if values.dtype.kind in "biufc" else values.astype(str).astype(object)
        dims[name] = np.array([*map(_matlab_name, variable.dims)], object)[:, None]
        units[name] = variable.attrs.get("units", "")
    attributes = {name: as_text(value) for name, value in dataset.attrs.items()}
    about: dict[str, dict] = {"dims": dims, "units": units, "attributes": attributes}
    content = _matlab_names(arrays, taken="about")
    content["about"] = {name: _matlab_names(fields) for name, fields in about.items()}
    matio.save_to_mat(path, content, version="v7", do_compression=False)


def _write_table(frame: pd.DataFrame, path: Path) -> None:
    """A table in its own shape, with its row labels, if it has any, as its first columns."""
    units = frame.attrs.get("units", {})
    if not isinstance(frame.index, pd.RangeIndex) or frame.index.name is not None:
        frame = frame.reset_index()
    if path.suffix.lower() == ".mat":
        columns = {k: ("row", v.to_numpy(), {"units": units.get(k, "")}) for k, v in frame.items()}
        _write_mat(as_dataset(xr.Dataset(columns)), path)
    elif path.suffix.lower() == ".csv":  # pgfplots would take a byte-order mark for a heading.
        headings = {name: f"{name} ({unit})" for name, unit in units.items()}
        _write_csv([frame.rename(columns=headings).astype(object).map(_inert)], path, "utf-8")
    else:  # Tabs between the columns, since pgfplots knows no quotes, and labels as LaTeX.
        frame = frame.drop(columns="error", errors="ignore")
        frame = frame.map(lambda one: f"{{{latex_label(one)}}}" if isinstance(one, str) else one)
        frame.to_csv(path, sep="\t", na_rep="nan", index=False, quoting=csv.QUOTE_NONE)


def export(result: xr.Dataset | xr.DataArray | pd.DataFrame | Run, path: str | Path) -> None:
    """Write a result as .csv or .mat, or a DataFrame as pgfplots' .dat, with labels and units."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".csv", ".mat") and (suffix, type(result)) != (".dat", pd.DataFrame):
        raise ValueError(f"export writes .csv or .mat, or a DataFrame as .dat, not {str(path)!r}")
    with atomic(path) as scratch:
        if isinstance(result, pd.DataFrame):
            _write_table(result, scratch)
        elif suffix == ".mat":
            _write_mat(as_dataset(result), scratch)
        else:  # A byte-order mark lets Excel read units such as √W.
            _write_csv(_long_rows(as_dataset(result)), scratch, "utf-8-sig")
