"""Datasets on disk: netCDF, written atomically, stamped with where it came from.

docs/results.md describes the format.
"""

import hashlib
import io
import json
import math
import os
import platform
import re
import shutil
import struct
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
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
    scratch = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}.partial{path.suffix}")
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

    def edited(name: str) -> bool:
        if not name.endswith(".ipynb"):
            return True
        try:
            both = git("show", f"HEAD:{name}"), (root / name).read_bytes()
            then, now = (["".join(c["source"]) for c in json.loads(one)["cells"]] for one in both)
        except (OSError, ValueError):
            return True
        return then != now

    if not (root / ".git").exists() or not shutil.which("git"):
        return "unknown"
    commit = git("describe", "--always", "--abbrev=12").decode().strip()
    changed = git("diff", "--name-only", "-z", "HEAD", "--", ":!results", ":!reports")
    dirty = any(map(edited, os.fsdecode(changed).split("\0")[:-1]))
    return commit + "-dirty" * dirty or "unknown"


@cache
def provenance() -> dict[str, str]:
    """The library versions and the commit of this copy of the code."""
    versions = {name: version(name) for name in ("fim-lib", "torch", "numpy", "scipy", "xarray")}
    versions["python"] = platform.python_version()
    return {"versions": json.dumps(versions), "commit": _commit(Path(__file__).parents[2])}


def _checked(attribute: Any) -> Any:
    """Text as a string of fixed length, the only kind that HDF5's checksums cover."""
    if not isinstance(attribute, str) or not attribute:
        return attribute
    return np.array(text := attribute.encode(), h5py.string_dtype(length=len(text)))


class _CheckedStore(xr.backends.H5NetCDFStore):
    """Writes all text attributes `_checked`, also those that xarray adds, such as a bool's type."""

    def encode(self, variables: Any, attributes: Any) -> Any:
        variables, attributes = super().encode(variables, attributes)
        for attrs in [attributes, *(variable.attrs for variable in variables.values())]:
            attrs.update({name: _checked(value) for name, value in attrs.items()})
        return variables, attributes


def save(result: xr.Dataset | xr.DataArray | Run, path: str | Path) -> None:
    """Write a dataset, a named array or a Run. An existing file survives any failure."""
    dataset = result.dataset if isinstance(result, Run) else result
    if isinstance(dataset, xr.DataArray):
        dataset = dataset.to_dataset(name=dataset.name or "value")
    if not isinstance(dataset, xr.Dataset):
        raise TypeError(f"save takes an xarray.Dataset or a Run, not {type(result).__name__}")
    # netCDF has no attribute for True, None or a mapping, so all go into one as JSON.
    attributes = {**provenance(), **dataset.attrs, "format_version": FORMAT_VERSION}
    as_json = json.dumps(attributes, default=lambda value: np.asarray(value).tolist())
    write(dataset.drop_attrs(deep=False).assign_attrs(attributes=as_json), path, compress_below=1e7)


def write(dataset: xr.Dataset, path: str | Path, compress_below: float = math.inf) -> None:
    """Write a dataset whose attributes are text or numbers. `compress_below` is in bytes."""
    stored, encoding = dataset.drop_encoding().assign_attrs(format_version=FORMAT_VERSION), {}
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
    with _CheckedStore.open(content, mode="w", lock=False, driver_kwds=LAYOUT) as netcdf:
        stored.dump_to_store(netcdf, encoding=encoding)
    with atomic(path) as scratch:
        scratch.write_bytes(content.getbuffer())


def _require_sound_heaps(content: bytes) -> None:
    """HDF5's global heaps have no checksum, and it loops for ever on an entry of no length."""
    for heap in re.finditer(b"GCOL\x01\0\0\0", content):
        place = heap.start() + 16
        end = heap.start() + struct.unpack_from("<Q", content, heap.end())[0]
        while place + 16 <= end:
            index, size = struct.unpack_from("<H6xQ", content, place)
            step = 16 + size + -size % 8 if index else size  # Entry 0 is the free space.
            if not 16 <= step <= end - place:
                raise ValueError("a heap is broken")
            place += step


def load(path: str | Path) -> xr.Dataset:
    """Read what `save` or `write` wrote, whole and into memory. No code in a file is ever run."""
    content = Path(path).read_bytes()
    try:
        # Format 1 has a SHA-256 after the end that HDF5 records, until another tool rewrites it.
        end = int.from_bytes(content[28:36] if content[8] else content[40:48], "little")
        if len(content) == end + 32 and hashlib.sha256(content[:end]).digest() != content[end:]:
            raise ValueError("its checksum is wrong")
        _require_sound_heaps(content)
        stored = xr.load_dataset(io.BytesIO(content), engine="h5netcdf", decode_timedelta=False)
        written_as = stored.attrs.pop("format_version")
        attributes = json.loads(stored.attrs.pop("attributes", "{}")) | stored.attrs
    except Exception as error:  # HDF5 reports a wrong checksum in many ways.
        message = f"{path} is damaged, or was not written by fim_lib.save ({error!r})"
        raise DamagedFileError(message) from error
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
