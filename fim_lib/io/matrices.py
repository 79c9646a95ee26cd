"""Plain channel matrices, from arrays or from files, as a rigid array's channels."""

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
PHYSICAL_NOISE_W = 1e-8  # A noise figure of 20 dB over 10 GHz gives less. More is normalised.
ONE_HOP = 1 / (4 * np.pi)  # The amplitude left after one wavelength of free space: −22 dB.
# The largest rms amplitudes. A hop may be normalised, if the other carries the loss of both.
LARGEST = {"direct": ONE_HOP, "bs_ris": 10, "ris_user": 10, "cascaded": ONE_HOP**2}


def require_path_loss(system: System, arrays: Mapping[str, np.ndarray]) -> None:
    """Refuse links that are in dB or have no path loss, unless the noise is normalised too."""
    rms = {k: np.linalg.norm(v) / np.sqrt(np.count_nonzero(v) or 1) for k, v in arrays.items()}
    rms.setdefault("cascaded", rms.get("bs_ris", 0) * rms.get("ris_user", 0))
    for link, largest in LARGEST.items():
        if system.noise_power_w < PHYSICAL_NOISE_W and rms.get(link, 0) > largest:
            raise ValueError(
                f"the {link} link's rms amplitude is {rms[link]:.3g}, so it is in dB or has no path "
                f"loss, yet the noise is {system.noise_power_w:.3g} W. Give 10**(dB / 20), path loss "
                "included, or normalise the noise: noise_density_dbm_hz=30, subcarrier_bandwidth_hz=1"
            )


def _labelled(values: np.ndarray, axes: list[str], sizes: dict[str, int]) -> xr.Variable:
    """`values` with named axes, whose lengths must be `sizes`; `draw` may have any length."""
    refuse_unknown(axes, ["draw", *sizes], "axis")
    if len(set(axes)) < len(axes):
        raise ValueError(f"an axis is named twice in {axes}")
    for axis in sizes.keys() - {*axes, "subcarrier"}:
        if sizes[axis] > 1:
            raise ValueError(f"no axis is named {axis!r}, which has length {sizes[axis]}")
    draws = values.size // np.prod([sizes.get(axis, 1) for axis in axes], dtype=int)
    shape = tuple(sizes.get(axis, draws or 1) for axis in axes)
    # Axes of length 1 may be spare, or left out as MATLAB does.
    fits = values.squeeze().shape == tuple(size for size in shape if size != 1)
    if not fits or (values.ndim == len(axes) and values.shape != shape):
        raise ValueError(f"its shape {values.shape} does not fit {axes}; the system has {sizes}")
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinite values")
    return xr.Variable(axes, values.reshape(shape))


def _hops(cascaded: np.ndarray) -> dict[str, np.ndarray]:
    """Two hops whose product at each element is `cascaded`, (draw, N, K, U, M), of rank one."""
    users, strength, antennas = np.linalg.svd(cascaded, full_matrices=False)
    if (strength[..., 1:] > 1e-4 * strength[..., :1]).any():
        raise ValueError("cascaded: users do not share one link to the RIS: wrong axes, or noisy?")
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

    Give each link's amplitudes as an array's name and axes, as in `("Hd", "antenna user draw")`.
    `convention` is "physical" if an entry multiplies the signal, as in y = (R Φ B + D) w, or
    "paper" for its conjugate, as in y = (hᴴ Φ Hᴴ + gᴴ) w. A dict gives one for each link.
    """
    given = {"direct": direct, "bs_ris": bs_ris, "ris_user": ris_user, "cascaded": cascaded}
    links = {link: stored for link, stored in given.items() if stored is not None}
    if not system.has_ris and not direct:
        raise ValueError("with ris='none', give direct")
    if system.has_ris and set(links) - {"direct"} not in ({"bs_ris", "ris_user"}, {"cascaded"}):
        raise ValueError("give both bs_ris and ris_user, or cascaded alone, or set ris='none'")
    if not isinstance(convention, Mapping):
        convention = dict.fromkeys(links, convention)
    if set(convention) != set(links):
        raise ValueError(f"convention needs one entry for each of {', '.join(links)}")
    refuse_unknown(convention.values(), ["physical", "paper"], "convention")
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
            variables[link] = _labelled(read_array(source, name), axes, needed)
        except (ValueError, EOFError, BadZipFile) as error:
            where = f" in {source}" if isinstance(source, Path) else ""
            raise ValueError(f"{link}, the array {name!r}{where}: {error}") from error

    sizes = system.sizes | {"draw": xr.Dataset(variables).sizes.get("draw", 1)}  # They must agree.
    arrays = {}
    for link, variable in ({"direct": xr.Variable((), 0)} | variables).items():
        full = variable.set_dims({axis: sizes[axis] for axis in ("draw", *AXES[link])}).values
        require_memory(16 * full.size, f"{link} for {len(full):,} draws")
        values = arrays[link] = np.array(full, complex, order="C")
        if convention.get(link) == "physical":
            np.conjugate(values, out=values)
    require_path_loss(system, arrays)
    if cascaded:
        arrays |= _hops(arrays.pop("cascaded"))
    channels = datasets.make_dataset(system, arrays, draw=np.arange(sizes["draw"]))
    channels.attrs |= {"cascaded": True} if cascaded else {}
    datasets.channel_arrays(system, channels)  # Refuses morphing, and a cascade with groups.
    return channels
