"""Plain channel matrices, from arrays or from a .mat or .npz file, as a rigid array's channels."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import h5py
import numpy as np
import scipy.io
import xarray as xr

from fim_lib.model import datasets
from fim_lib.model.memory import require_memory
from fim_lib.model.settings import refuse_unknown
from fim_lib.model.system import System

Stored = tuple[str, str | Sequence[str]]  # An array's name, and the names of its axes in order.


def _read(source: Path | Mapping[str, Any], name: str) -> np.ndarray:
    """One array, indexed as its author saw it. Nothing is unpickled."""
    if isinstance(source, Mapping):
        refuse_unknown([name], source, "array")
        return np.asarray(source[name])
    if source.suffix.lower() == ".npz":
        with np.load(source, allow_pickle=False) as archive:
            return _read(archive, name)
    if source.suffix.lower() != ".mat":
        raise ValueError("expected a .mat or .npz file")
    if h5py.is_hdf5(source):  # MATLAB's -v7.3 format, which stores the axes in reverse.
        with h5py.File(source) as file:
            values = _read(file, name).T
        return values["real"] + 1j * values["imag"] if values.dtype.names else values
    with source.open("rb") as file:
        refuse_unknown([name], [stored for stored, *_ in scipy.io.whosmat(file)], "array")
        return np.asarray(scipy.io.loadmat(file, variable_names=[name])[name])


def _labelled(
    values: np.ndarray, axes: list[str], sizes: dict[str, int], matlab: bool
) -> xr.Variable:
    """`values` with named axes, whose lengths must be `sizes`; `draw` may have any length."""
    refuse_unknown(axes, ["draw", *sizes], "axis")
    if len(set(axes)) < len(axes):
        raise ValueError(f"an axis is named twice in {axes}")
    if values.dtype.kind not in "iufc":
        raise ValueError("it is not a full array of numbers; save one, not a cell, struct or text")
    if matlab:  # MATLAB drops trailing axes of length 1, and gives a vector two axes.
        if values.ndim < len(axes):
            values = values.reshape(values.shape + (1,) * (len(axes) - values.ndim))
        elif len(axes) == 1 and values.size in values.shape:
            values = values.ravel()
    if values.ndim != len(axes):
        raise ValueError(f"its shape is {values.shape}, but {len(axes)} axes are named: {axes}")
    for axis, size in sizes.items():
        if axis in axes and values.shape[axes.index(axis)] != size:
            raise ValueError(
                f"its shape {values.shape} has {values.shape[axes.index(axis)]} along {axis!r}; "
                f"the system needs {size}"
            )
        if axis not in (*axes, "subcarrier") and size > 1:
            raise ValueError(f"no axis is named {axis!r}, and the system has {size} along it")
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinite values")
    return xr.Variable(axes, values)


def channels_from_matrices(
    system: System,
    source: str | Path | Mapping[str, Any],
    *,
    direct: Stored,
    bs_ris: Stored | None = None,
    ris_user: Stored | None = None,
    convention: str | Mapping[str, str],
) -> xr.Dataset:
    """Channels from a .mat file, a .npz file or a dict of arrays. The system must be rigid.

    Give each link as its array's name and axis order, such as `("Hd", "antenna user draw")`, from
    draw, user, subcarrier, element and antenna. An array without `draw` or `subcarrier` is the
    same on all of them. Values are amplitudes, path loss included and not divided by the noise.

    `convention` is "physical" if an entry multiplies the signal, as in y = (R Φ B + D) w, or
    "paper" if it is the conjugate of that, as g, H and h are in y = (hᴴ Φ Hᴴ + gᴴ) w. A dict gives
    one for each link.
    """
    given = {"direct": direct, "bs_ris": bs_ris, "ris_user": ris_user}
    links = {link: stored for link, stored in given.items() if stored is not None}
    if system.ris != "none" and len(links) < len(given):
        raise ValueError("give both bs_ris and ris_user, or set ris='none'")
    conventions = (
        convention if isinstance(convention, Mapping) else dict.fromkeys(links, convention)
    )
    if set(conventions) != set(links):
        raise ValueError(f"convention needs one entry for each of {', '.join(links)}")
    refuse_unknown(conventions.values(), ["physical", "paper"], "convention")
    source = source if isinstance(source, Mapping) else Path(source).expanduser()
    matlab = isinstance(source, Path) and source.suffix.lower() == ".mat"
    sizes = {
        "user": system.users,
        "subcarrier": system.subcarriers,
        "element": system.ris_elements,
        "antenna": system.antennas,
    }

    variables = {}
    for link, stored in links.items():
        if isinstance(stored, str) or len(stored) != 2:
            raise TypeError(f'{link} needs a name and an axis order, as in ("H", "user antenna")')
        name, order = stored
        axes = order.replace(",", " ").split() if isinstance(order, str) else list(order)
        needed = {axis: sizes[axis] for axis in datasets.SCHEMA[link][0]}
        try:
            variables[link] = _labelled(_read(source, name), axes, needed, matlab), needed
        except (ValueError, EOFError, BadZipFile, scipy.io.matlab.MatReadError) as error:
            where = f" in {source}" if isinstance(source, Path) else ""
            raise ValueError(f"{link}, the array {name!r}{where}: {error}") from error

    counts = {link: v.sizes["draw"] for link, (v, _) in variables.items() if "draw" in v.dims}
    if len(set(counts.values())) > 1:
        raise ValueError(f"the links differ in their number of draws: {counts}")
    draws = max(counts.values(), default=1)
    arrays = {}
    for link, (variable, needed) in variables.items():
        full = variable.set_dims({"draw": draws, **needed}).values
        require_memory(16 * full.size, f"{link} for {draws:,} draws")
        values = arrays[link] = np.array(full, complex, order="C")
        if conventions[link] == "physical":
            np.conjugate(values, out=values)
    channels = datasets.make_dataset(system, arrays, draw=np.arange(draws))
    datasets.channel_arrays(system, channels)  # Refuses a system that morphs.
    return channels
