"""The datasets that users hold, their checks, and the way to tensors and back."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from fim_lib.model import pairing
from fim_lib.model.fading import Arrays
from fim_lib.model.memory import require_memory
from fim_lib.model.physics import Allocation, Channels, Paths, make_paths
from fim_lib.model.settings import one_slip_apart, refuse_unknown
from fim_lib.model.system import System, overrides

Method = Callable[[System, xr.Dataset], xr.Dataset]
Entry = tuple[tuple[str, ...], str, type]

# Each variable's dimensions after `draw`, its unit and its type.
SCHEMA: dict[str, Entry] = {
    "direct_gain": (("user", "subcarrier", "path"), "1", complex),
    "direct_azimuth": (("user", "path"), "rad", float),
    "direct_elevation": (("user", "path"), "rad", float),
    "bs_ris_gain": (("subcarrier", "element", "ris_path"), "1", complex),
    "bs_ris_azimuth": (("element", "ris_path"), "rad", float),
    "bs_ris_elevation": (("element", "ris_path"), "rad", float),
    "ris_user": (("user", "subcarrier", "element"), "1", complex),
    "direct": (("user", "subcarrier", "antenna"), "1", complex),
    "bs_ris": (("subcarrier", "element", "antenna"), "1", complex),
    "rows": (("user", "subcarrier", "antenna"), "1", complex),
    "height": (("antenna",), "wavelengths", float),
    "beam": (("user", "subcarrier", "antenna"), "√W", complex),
    "assigned": (("user", "subcarrier"), "1", float),
    "scattering": (("sector", "group", "row", "column"), "1", complex),
    "energy_efficiency": ((), "bit/J/Hz", float),
    "sum_rate": ((), "bit/s/Hz", float),
    "total_power": ((), "W", float),
    "transmit_power": ((), "W", float),
    "feasible": ((), "1", bool),
    "rate": (("user", "subcarrier"), "bit/s/Hz", float),
    "sinr": (("user", "subcarrier"), "1", float),
    "violation": (("constraint",), "1", float),
}
LINKS = [name for name in SCHEMA if name.startswith(("direct", "bs_ris", "ris_user", "rows"))]
DATA = "data "  # Among a channel's arrays, this begins the name of each further variable.


def schema(system: System) -> dict[str, Entry]:
    """SCHEMA, with the system's objective and its own decision variables."""
    own: dict[str, Entry] = {
        name: (one.dims, "√W", complex) if one.beam else (one.dims, one.units, float)
        for name, one in system.variables().items()
    }
    if taken := own.keys() & SCHEMA:
        raise ValueError(f"variables: the name {taken.pop()!r} is taken")
    return SCHEMA | own | {"objective": ((), system.goal.units, float)}


def make_dataset(system: System, arrays: Mapping[str, np.ndarray], **coords: Any) -> xr.Dataset:
    """Label arrays that are in the schema's order with their dimensions, units and system."""
    entries = schema(system)
    variables = {
        name: (("draw", *entries[name][0]), values, {"units": entries[name][1]})
        for name, values in arrays.items()
    }
    return xr.Dataset(variables, coords, {"system": system.model_dump_json()})


def dataset_for(
    system: System, channels: xr.Dataset, arrays: Mapping[str, np.ndarray], **coords: Any
) -> xr.Dataset:
    """`make_dataset` for a result on `channels`, whose labels and seed it takes."""
    dims = {dim for name in arrays for dim in schema(system)[name][0]}
    indexes = pairing.aligned(channels).indexes
    labels = {dim: indexes[dim].values for dim in dims if dim in indexes}
    dataset = make_dataset(system, arrays, draw=draw_labels(channels), **labels | coords)
    return dataset.assign_attrs({k: v for k, v in channels.attrs.items() if k in pairing.ORIGIN})


def concatenated(parts: Iterable[Arrays]) -> Arrays:
    """Chunks of draws, end to end."""
    each = list(parts)
    return {name: np.concatenate([part[name] for part in each]) for name in each[0]}


def draw_labels(channels: xr.Dataset) -> np.ndarray:
    """The labels of the draws, or their positions if they have none."""
    return pairing.aligned(channels).get_index("draw").to_numpy()


def _read(system: System, dataset: xr.Dataset, name: str, what: str) -> np.ndarray:
    """One variable, checked, in SCHEMA's order and type."""
    if name not in dataset.variables:
        raise ValueError(f"{what}: the variable {name!r} is missing")
    variable, (dims, _, kind) = dataset.variables[name], schema(system)[name]
    dims = ("draw", *dims)
    if set(variable.dims) != set(dims):
        raise ValueError(f"{what}: {name} has dimensions {variable.dims}, but needs {dims}")
    expected = system.sizes | {"sector": 2}
    for dim, size in variable.sizes.items():
        if size != expected.get(str(dim), size or None):
            needed = expected.get(str(dim), "at least 1")
            raise ValueError(f"{what}: {name} has {size} along {dim!r}; the system needs {needed}")
    values = variable.values.transpose(variable.get_axis_num(dims))
    if not np.can_cast(values.dtype, kind, "same_kind"):
        raise ValueError(f"{what}: {name} holds {values.dtype} values, but needs {kind.__name__}")
    values = values.astype(kind, copy=False)
    with np.errstate(all="ignore"):
        if not np.isfinite(values.sum()):
            raise ValueError(f"{what}: {name} holds NaN or infinite values")
    return values


def further_variables(channels: xr.Dataset) -> dict[str, xr.Variable]:
    """The numeric data variables that are no links, as real or complex, with `draw` first."""
    draws = {"draw": channels.sizes["draw"]}
    return {
        f"{DATA}{name}": one.astype(np.result_type(one, float)).set_dims(draws | dict(one.sizes))
        for name, one in channels.data_vars.variables.items()
        if name not in LINKS and one.dtype.kind in "biufc"
    }


def channel_arrays(system: System, channels: xr.Dataset) -> Arrays:
    """The checked variables of `channels` that the system uses, with `draw` first."""
    if not isinstance(system, System):
        raise TypeError(f"system must be a fim_lib.System, not {type(system).__name__}")
    channels = pairing.aligned(channels)
    if channels.attrs.get("cascaded") and system.group_size > 1:
        raise ValueError("channels: cascaded ones describe a diagonal surface; set group_size=1")
    names = ["ris_user"] if system.has_ris else []
    for link in ["direct", "bs_ris"] if system.has_ris else ["direct"]:
        if link not in channels.variables:
            names += [f"{link}_gain", f"{link}_azimuth", f"{link}_elevation"]
        elif f"{link}_gain" in channels.variables:
            raise ValueError(f"channels: give {link} or {link}_gain, not both")
        elif system.morphing_range_wavelengths > 0 or overrides(system, "positions"):
            raise ValueError(
                f"channels: {link} is a matrix without path angles, so the array cannot morph; "
                "set morphing_range_wavelengths=0, and override no `positions`"
            )
        else:
            names.append(link)
    arrays = {name: _read(system, channels, name, "channels") for name in names}
    pairing.require_drawn_for(system, channels, arrays)
    return arrays | {name: one.values for name, one in further_variables(channels).items()}


def _needed(system: System, allocation: xr.Dataset) -> list[str]:
    """The variables of a whole allocation. Only a whole one may hold others, and no near miss."""
    needed = [*Allocation._fields[: 3 + system.has_ris], *system.variables()]
    given = [str(name) for name in allocation]
    if set(given) >= set(needed):
        given = [name for name in given if any(one_slip_apart(name, one) for one in needed)]
    refuse_unknown(given, [*Allocation._fields, *system.variables(), "trace"], "decision variable")
    return needed


def allocation_arrays(system: System, allocation: xr.Dataset, channels: xr.Dataset) -> Arrays:
    """The checked variables of an allocation for `channels`, in the order of their draws."""
    allocation = pairing.aligned(allocation, pairing.aligned(channels), "the allocation")
    names = _needed(system, allocation)
    if (given := allocation.sizes["draw"]) != (draws := channels.sizes.get("draw", 1)):
        raise ValueError(f"allocation: {given} along 'draw'; the channels have {draws}")
    pairing.require_same_seed(allocation, channels)
    arrays = {name: _read(system, allocation, name, "allocation") for name in names}
    if arrays["assigned"].min() < 0:
        raise ValueError("allocation: assigned holds negative values")
    unused = np.broadcast_to(0j, (draws, 2, system.ris_elements, 1, 1))
    _, _, groups, rows, columns = arrays.setdefault("scattering", unused).shape
    if rows != columns or groups * rows != system.ris_elements:
        raise ValueError(
            f"allocation: scattering has {groups} blocks of {rows}×{columns}, "
            f"which do not make up ris_elements={system.ris_elements}"
        )
    return arrays


def completed(system: System, channels: xr.Dataset, given: xr.Dataset) -> xr.Dataset:
    """`given` as a whole allocation: what it lacks is flat, silent or at its lowest value."""
    given = pairing.aligned(given, given, "the allocation")
    lacking = [name for name in _needed(system, given) if name not in given]
    for name in schema(system).keys() & given:
        _read(system, given, name, "allocation")  # Else xarray would report a wrong size first.
    draws = len(draw_labels(given or channels))
    links = draws, system.users, system.subcarriers
    blocks = draws, 2, system.ris_elements, 1, 1
    shapes = (draws, system.antennas), (*links, system.antennas), links, blocks
    idle = system.allocation(*(torch.zeros(shape, dtype=torch.float64) for shape in shapes))
    arrays = {name: getattr(idle, name).numpy() for name in lacking}
    return given.assign(make_dataset(system, arrays).data_vars)


def to_tensor(values: np.ndarray, dtype: torch.dtype = torch.float64) -> Tensor:
    """A real or complex copy of `values` at the precision of the real type `dtype`."""
    tensor = torch.from_numpy(np.array(values, order="C"))
    return tensor.to(dtype.to_complex() if tensor.is_complex() else dtype)


def channels_from_arrays(
    system: System, arrays: Arrays, draws: slice = slice(None), convert: Callable = to_tensor
) -> Channels:
    """Some draws of checked arrays as tensors, scaled to unit noise power."""
    scale = system.noise_power_w**-0.5

    def paths(link: str) -> Paths:
        gain = convert(arrays[link if link in arrays else f"{link}_gain"][draws] * scale)
        gain = gain if link == "direct" else gain.transpose(1, 2)
        if link in arrays:  # A matrix is M paths that each leave from one antenna.
            shape = (*gain.shape[:2], system.antennas)
            one_each = torch.eye(system.antennas, dtype=gain.dtype).expand(*shape, -1)
            no_direction = gain.real.new_full((*shape, 3), torch.nan)
            return Paths(gain, one_each, gain.real.new_zeros(shape), no_direction)
        angles = (convert(arrays[f"{link}_{angle}"][draws]) for angle in ("azimuth", "elevation"))
        return make_paths(system, gain, *angles)

    direct = paths("direct")
    data = {k.removeprefix(DATA): convert(v[draws]) for k, v in arrays.items() if DATA in k}
    if system.has_ris:
        return Channels(direct, paths("bs_ris"), convert(arrays["ris_user"][draws]), data)
    zero, each = direct.gain.new_zeros(()), (len(direct.gain), system.ris_elements)
    angle = zero.real.expand(*each, 1)
    absent = make_paths(system, zero.expand(*each, system.subcarriers, 1), angle, angle)
    return Channels(direct, absent, zero.expand(*direct.gain.shape[:3], system.ris_elements), data)


def bytes_per_draw(system: System, arrays: Arrays) -> int:
    """Roughly the working memory of scoring one draw in double precision."""
    users, subcarriers, antennas = system.users, system.subcarriers, system.antennas
    links = [name for name in ("direct", "direct_gain", "bs_ris", "bs_ris_gain") if name in arrays]
    paths = sum(arrays[name][0].size for name in links) // subcarriers
    rows = (users + system.ris_elements) * subcarriers * (antennas + users)
    data = sum(values[0].size for name, values in arrays.items() if DATA in name)
    surface = system.ris_elements * system.group_size
    return 48 * (paths * (antennas + subcarriers) + rows + surface + data)


def channel_tensors(
    system: System, channels: xr.Dataset, dtype: torch.dtype = torch.float64
) -> Channels:
    """A channel dataset as the tensors that `score` takes, with `draw` as the first axis."""
    arrays = channel_arrays(system, channels)
    draws = len(draw_labels(channels))
    require_memory(draws * bytes_per_draw(system, arrays) / 3, f"{draws:,} draws as tensors")
    return channels_from_arrays(system, arrays, convert=lambda values: to_tensor(values, dtype))


def allocation_dataset(
    system: System, channels: xr.Dataset, allocation: Allocation | Iterable[Allocation]
) -> xr.Dataset:
    """Tensors as an allocation for `channels`: all draws at once, or their chunks in order."""
    draws = draw_labels(channels)
    beams = system.users * system.subcarriers * system.antennas
    size = 16 * len(draws) * (beams + 2 * system.ris_elements * system.group_size)
    require_memory(2 * size, f"an allocation for {len(draws):,} draws")
    parts: Any = [allocation] if hasattr(allocation, "_fields") else allocation
    whole = (system.allocation(**chunk._asdict())._asdict() for chunk in parts)
    arrays = concatenated({k: v.numpy(force=True).copy() for k, v in one.items()} for one in whole)
    kinds = {name: entry[2] for name, entry in schema(system).items()} | {"assigned": bool}
    arrays = {name: values.astype(kinds[name], copy=False) for name, values in arrays.items()}
    return dataset_for(system, channels, arrays, sector=pairing.SECTORS)
