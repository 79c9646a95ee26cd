"""Plain channel matrices, from arrays or from files, as a rigid array's channels."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import xarray as xr

from fim_lib.io.arrays import read_array
from fim_lib.model import datasets
from fim_lib.model.memory import require_memory
from fim_lib.model.settings import refuse_unknown
from fim_lib.model.system import System

Stored = tuple[str | list[str], str | Sequence[str]]  # An array's name, and its axes in order.
AXES = {link: datasets.SCHEMA[link][0] for link in ("direct", "bs_ris", "ris_user")}
AXES["cascaded"] = ("subcarrier", "element", "user", "antenna")


def _labelled(values: np.ndarray, axes: list[str], sizes: dict[str, int]) -> xr.Variable:
    """`values` with named axes, whose lengths must be `sizes`; `draw` may have any length."""
    refuse_unknown(axes, ["draw", *sizes], "axis")
    if len(set(axes)) < len(axes):
        raise ValueError(f"an axis is named twice in {axes}")
    if values.ndim != len(axes):  # Axes of length 1 may be spare, or left out as MATLAB does.
        draws = values.size // math.prod(sizes.get(axis, 1) for axis in axes)
        shape = tuple(sizes.get(axis, draws) for axis in axes)
        if values.squeeze().shape != tuple(size for size in shape if size != 1):
            raise ValueError(
                f"its shape is {values.shape}, but {len(axes)} axes are named: {axes}, "
                f"and the system has {sizes}"
            )
        values = values.reshape(shape)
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


def _hops(cascaded: np.ndarray) -> dict[str, np.ndarray]:
    """Two hops whose product at each element is `cascaded`, (draw, N, K, U, M).

    An element's matrix over users and antennas has rank one. Its factors are fixed up to a scale,
    which a diagonal surface cannot see.
    """
    users, strength, antennas = np.linalg.svd(cascaded, full_matrices=False)
    if (strength[..., 1:] > 1e-4 * strength[..., :1]).any():
        raise ValueError(
            "cascaded: the users do not share one link from the base station to the RIS, as they "
            "must; check the axis order, and give true channels rather than noisy estimates"
        )
    root = np.sqrt(strength[..., :1])
    ris_user = (root * users[..., 0]).transpose(0, 3, 1, 2)
    return {"bs_ris": root * antennas[..., 0, :], "ris_user": ris_user}


def channels_from_matrices(
    system: System,
    source: str | Path | Mapping[str, Any],
    *,
    direct: Stored | None = None,
    bs_ris: Stored | None = None,
    ris_user: Stored | None = None,
    cascaded: Stored | None = None,
    convention: str | Mapping[str, str],
) -> xr.Dataset:
    """Channels from a dict, a .mat, .npz or .npy file or a folder of .npy. The system is rigid.

    Give each link as its array's name and axis order, such as `("Hd", "antenna user draw")`, from
    draw, user, subcarrier, element and antenna. An array without `draw` or `subcarrier` is the
    same on all of them. Values are amplitudes, path loss included and not divided by the noise.
    For a diagonal surface, each user's `cascaded` channel diag(r) B may stand for the two hops.

    `convention` is "physical" if an entry multiplies the signal, as in y = (R Φ B + D) w, or
    "paper" if it is the conjugate of that, as g, H and h are in y = (hᴴ Φ Hᴴ + gᴴ) w. A dict gives
    one for each link.
    """
    given = {"direct": direct, "bs_ris": bs_ris, "ris_user": ris_user, "cascaded": cascaded}
    links = {link: stored for link, stored in given.items() if stored is not None}
    if not system.has_ris and not direct:
        raise ValueError("with ris='none', give direct")
    if system.has_ris and set(links) - {"direct"} not in (
        {"bs_ris", "ris_user"},
        {"cascaded"},
    ):
        raise ValueError("give both bs_ris and ris_user, or cascaded alone, or set ris='none'")
    conventions = (
        convention if isinstance(convention, Mapping) else dict.fromkeys(links, convention)
    )
    if set(conventions) != set(links):
        raise ValueError(f"convention needs one entry for each of {', '.join(links)}")
    refuse_unknown(conventions.values(), ["physical", "paper"], "convention")
    source = source if isinstance(source, Mapping) else Path(source).expanduser()
    if isinstance(source, Path) and source.suffix.lower() == ".npy" and len(links) > 1:
        raise ValueError(f"{source} holds one array; give its folder, and name each link's file")

    variables = {}
    for link, stored in links.items():
        if isinstance(stored, str) or len(stored) != 2:
            raise TypeError(f'{link} needs a name and an axis order, as in ("H", "user antenna")')
        name, order = stored
        axes = order.replace(",", " ").split() if isinstance(order, str) else list(order)
        needed = {axis: system.sizes[axis] for axis in AXES[link]}
        try:
            variables[link] = _labelled(read_array(source, name), axes, needed), needed
        except (ValueError, EOFError, BadZipFile) as error:
            where = f" in {source}" if isinstance(source, Path) else ""
            raise ValueError(f"{link}, the array {name!r}{where}: {error}") from error

    counts = {link: v.sizes["draw"] for link, (v, _) in variables.items() if "draw" in v.dims}
    if len(set(counts.values())) > 1:
        raise ValueError(f"the links differ in their number of draws: {counts}")
    draws = max(counts.values(), default=1)
    arrays = {
        "direct": np.zeros((draws, system.users, system.subcarriers, system.antennas), complex)
    }
    for link, (variable, needed) in variables.items():
        full = variable.set_dims({"draw": draws, **needed}).values
        require_memory(16 * full.size, f"{link} for {draws:,} draws")
        values = arrays[link] = np.array(full, complex, order="C")
        if conventions[link] == "physical":
            np.conjugate(values, out=values)
    if cascaded:
        arrays |= _hops(arrays.pop("cascaded"))
    channels = datasets.make_dataset(system, arrays, draw=np.arange(draws))
    if cascaded:
        channels.attrs["cascaded"] = True
    datasets.channel_arrays(system, channels)  # Refuses morphing, and a cascade with groups.
    return channels
