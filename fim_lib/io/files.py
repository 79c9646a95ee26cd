"""Datasets on disk: netCDF, written atomically, stamped with where it came from.

docs/results.md describes the format.
"""

import hashlib
import io
import json
import os
import platform
import shutil
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import xarray as xr

from fim_lib.learning.runs import Run

FORMAT_VERSION = 1
PARTS = "real_imaginary"
LAYOUT = {"libver": ("v110", "v110")}  # HDF5 1.10's saves 2 kB for each compressed variable.


class DamagedFileError(ValueError):
    """A file that is cut short, altered, or not ours."""


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """A scratch path to write to, which replaces `path` only once it is whole and on the disk."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}.partial{path.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@cache
def provenance() -> dict[str, str]:
    """The library versions and the commit of this copy of the code."""
    versions = {name: version(name) for name in ("fim-lib", "torch", "numpy", "scipy", "xarray")}
    root, commit = Path(__file__).parents[2], ""
    if (root / ".git").exists() and shutil.which("git"):
        describe = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
        commit = subprocess.run(describe, cwd=root, capture_output=True, text=True).stdout.strip()
    versions["python"] = platform.python_version()
    return {"versions": json.dumps(versions), "commit": commit or "unknown"}


def save(result: xr.Dataset | xr.DataArray | Run, path: str | Path) -> None:
    """Write a dataset, a named array or a Run. An existing file survives any failure."""
    dataset = result.dataset if isinstance(result, Run) else result
    if isinstance(dataset, xr.DataArray):
        dataset = dataset.to_dataset(name=dataset.name or "value")
    if not isinstance(dataset, xr.Dataset):
        raise TypeError(f"save takes an xarray.Dataset or a Run, not {type(result).__name__}")
    stored, encoding = dataset.drop_encoding(), {}
    for name, variable in dataset.variables.items():
        if variable.dtype.kind == "c":
            parts = np.stack([variable.values.real, variable.values.imag], -1)
            stored[name] = ((*variable.dims, PARTS), parts, variable.attrs)
        elif variable.dtype.kind in "bif" and 500 < variable.nbytes < 1e7:
            encoding[name] = {"zlib": True, "shuffle": True, "complevel": 4}
    # netCDF has no attribute for True, None or a mapping, so all go into one as JSON.
    attributes = {**provenance(), **dataset.attrs, "format_version": FORMAT_VERSION}
    as_json = json.dumps(attributes, default=lambda value: np.asarray(value).tolist())
    stored.attrs = {"format_version": FORMAT_VERSION, "attributes": as_json}
    # HDF5 copes badly with a full disk, so it writes to memory and Python writes the file.
    # `to_netcdf` would take a lock on any Dask cluster that the user has open.
    content = io.BytesIO()
    with xr.backends.H5NetCDFStore.open(
        content, mode="w", lock=False, driver_kwds=LAYOUT
    ) as netcdf:
        stored.dump_to_store(netcdf, encoding=encoding)
    content.seek(0, io.SEEK_END)
    content.write(hashlib.sha256(content.getbuffer()).digest())  # HDF5 ignores what follows it.
    with atomic(path) as scratch:
        scratch.write_bytes(content.getbuffer())


def load(path: str | Path) -> xr.Dataset:
    """Read what `save` wrote, whole and into memory. No code in a file is ever run."""
    content = Path(path).read_bytes()
    if hashlib.sha256(memoryview(content)[:-32]).digest() != content[-32:]:
        raise DamagedFileError(f"{path} is damaged, or was not written by fim_lib.save")
    stored = xr.load_dataset(io.BytesIO(content), engine="h5netcdf", decode_timedelta=False)
    if (written_as := stored.attrs["format_version"]) > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {written_as}: upgrade fim-lib to read it")
    dataset = stored.drop_encoding()
    for name, variable in stored.variables.items():
        if PARTS in variable.dims:
            values = np.ascontiguousarray(variable.values)
            joined = values.view(np.result_type(values, np.complex64))[..., 0]
            dataset[name] = (variable.dims[:-1], joined, variable.attrs)
    dataset.attrs = json.loads(stored.attrs["attributes"])
    return dataset
