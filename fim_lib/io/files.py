"""Datasets on disk: netCDF, written atomically, in the format that docs/results.md describes."""

import hashlib
import io
import json
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xarray as xr

from fim_lib.learning.runs import Run

FORMAT_VERSION = 2
PARTS, SINGLE = "real_imaginary", "scalar"
LAYOUT = {"libver": ("v110", "v110")}  # HDF5 1.10's has checksums on its own structures.


class DamagedFileError(ValueError):
    """A file that is cut short, altered, or not ours."""


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """A scratch path to write to, which replaces `path` only once it is whole and on the disk."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.stem}.{os.urandom(4).hex()}.partial{path.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _commit(root: Path) -> str:
    """A checkout's commit. It is dirty if anything is edited but what `make` itself writes."""

    def git(*arguments: str) -> bytes:
        return subprocess.run(["git", *arguments], cwd=root, capture_output=True).stdout

    def code(notebook: bytes) -> list[str]:
        return ["".join(cell["source"]) for cell in json.loads(notebook)["cells"]]

    known = (root / ".git").exists() and shutil.which("git")
    if not known or not (commit := git("describe", "--always", "--abbrev=12").decode().strip()):
        return "unknown"
    changed = git("diff", "--name-only", "-z", "HEAD", "--", ":!results", ":!reports")
    names = os.fsdecode(changed).split("\0")[:-1]
    with suppress(OSError, ValueError, KeyError, TypeError):  # The file is not a notebook.
        if all(code(git("show", f"HEAD:{n}")) == code((root / n).read_bytes()) for n in names):
            return commit
    return f"{commit}-dirty"


@cache
def provenance() -> dict[str, str]:
    """The library versions and the commit of this copy of the code."""
    versions = {name: version(name) for name in ("fim-lib", "torch", "numpy", "scipy", "xarray")}
    versions["python"] = platform.python_version()
    return {"versions": json.dumps(versions), "commit": _commit(Path(__file__).parents[2])}


def as_dataset(result: xr.Dataset | xr.DataArray | Run) -> xr.Dataset:
    """Any result as a dataset, with the versions and the commit if it has none."""
    dataset = result.dataset if isinstance(result, Run) else result
    if isinstance(dataset, xr.DataArray):
        dataset = dataset.to_dataset(name=dataset.name or "value")
    if not isinstance(dataset, xr.Dataset):
        raise TypeError(f"expected an xarray.Dataset or a Run, not {type(result).__name__}")
    return dataset.assign_attrs(provenance() | dataset.attrs)


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    plain = isinstance(value, str)
    return value if plain else json.dumps(value, default=lambda other: np.asarray(other).tolist())


def save(result: xr.Dataset | xr.DataArray | Run, path: str | Path) -> None:
    """Write a dataset, a named array or a Run. An existing file survives any failure."""
    dataset = as_dataset(result)
    # netCDF has no attribute for True, None or a mapping, so all go into one as JSON.
    dataset.attrs = {"attributes": as_text(dataset.attrs | {"format_version": FORMAT_VERSION})}
    write(dataset, path, compress_below=1e7)


def write(dataset: xr.Dataset, path: str | Path, compress_below: float = np.inf) -> None:
    """Write a dataset whose attributes are text or numbers. `compress_below` is in bytes."""
    stored, encoding = dataset.drop_encoding().assign_attrs(format_version=FORMAT_VERSION), {}
    for name, value in dataset.attrs.items():
        if isinstance(value, str) and (text := value.encode()):  # Checksums need a fixed length.
            stored.attrs[name] = np.array(text, h5py.string_dtype(length=len(text)))
    for name, variable in dataset.variables.items():
        if variable.dtype.kind == "c":
            parts = np.stack([variable.values.real, variable.values.imag], -1)
            stored[name] = ((*variable.dims, PARTS), parts, variable.attrs)
        elif not variable.ndim:  # HDF5 has no checksum for a scalar.
            stored[name] = stored.variables[name].set_dims(SINGLE)
        encoding[name] = dict[str, Any](fletcher32=True) if variable.size else {}
        if variable.size and all(isinstance(item, str) for item in variable.values.flat):
            encoding[name] |= {"dtype": "S1", "zlib": variable.nbytes > 2000}
        elif variable.dtype.kind in "bif" and 500 < variable.nbytes < compress_below:
            encoding[name] |= {"zlib": True, "shuffle": True, "chunksizes": stored[name].shape}
    # HDF5 copes badly with a full disk, so it writes to memory and Python writes the file.
    # `to_netcdf` would take a lock on any Dask cluster that the user has open.
    content = io.BytesIO()
    netcdf = xr.backends.H5NetCDFStore.open(content, "w", lock=False, driver_kwds=LAYOUT)
    with netcdf:
        stored.dump_to_store(netcdf, encoding=encoding)
    with atomic(path) as scratch:
        scratch.write_bytes(content.getvalue() + hashlib.sha256(content.getvalue()).digest())


def load(path: str | Path) -> xr.Dataset:
    """Read what `save` or `write` wrote, whole and into memory. No code in a file is ever run."""
    content = Path(path).read_bytes()
    try:
        # A SHA-256 follows the end that HDF5 records, until another tool rewrites the file.
        end = int.from_bytes(content[28:36] if content[8] else content[40:48], "little")
        if len(content) == end + 32 and hashlib.sha256(content[:end]).digest() != content[end:]:
            raise ValueError("its checksum is wrong")
        stored = xr.load_dataset(io.BytesIO(content), engine="h5netcdf", decode_timedelta=False)
        written_as = stored.attrs.pop("format_version")
        attributes = json.loads(stored.attrs.pop("attributes", "{}")) | stored.attrs
    except Exception as error:  # HDF5 reports a wrong checksum in many ways.
        raise DamagedFileError(f"{path} is damaged, or not from fim_lib ({error!r})") from error
    if written_as > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {written_as}: upgrade fim-lib to read it")
    dataset = stored.drop_encoding()
    for name, variable in stored.variables.items():
        if PARTS in variable.dims:
            values = np.ascontiguousarray(variable.transpose(..., PARTS).values)
            joined = values.view(np.result_type(values, np.complex64))[..., 0]
            dataset[name] = ([dim for dim in variable.dims if dim != PARTS], joined, variable.attrs)
        elif variable.dtype == object:
            dataset[name] = variable.dims, variable.values.astype(str), variable.attrs
    if written_as == 1 and "method" in dataset.coords and "scheme" not in dataset.variables:
        dataset = dataset.rename(method="scheme")
    dataset.attrs = attributes
    return dataset.isel({SINGLE: 0}, missing_dims="ignore")
