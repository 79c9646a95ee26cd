"""Variables that the caller holds at given values (docs/solvers.md, "Fixed and shared variables").

Their values travel in `Channels.data`, so they follow every selection of the draws.
"""

from collections.abc import Collection

import torch
import xarray as xr
from torch import Tensor

from fim_lib.model import datasets, pairing
from fim_lib.model.fading import Arrays
from fim_lib.model.physics import Allocation, Channels, Paths, through_surface
from fim_lib.model.settings import refuse_unknown
from fim_lib.model.system import System
from fim_lib.model.tensors import phasor
from fim_lib.solvers.closed_form import closed_form_obstacle

FIXED = "fixed "  # In `Channels.data`, this begins the name of a fixed variable,
TIED = "tied "  # and this that of one whose value in the first draw serves them all.
SHUT = 1e-3  # A link with this share of its amplitude is never proposed for a start.


def fixed_arrays(system: System, channels: xr.Dataset, fixed: xr.Dataset) -> Arrays:
    """The checked variables of `fixed`, each with a value for every draw."""
    pairing.aligned(fixed, what="fixed")
    names = [str(name) for name in fixed if name != "trace"]
    refuse_unknown(names, [*Allocation._fields, *system.variables()], "decision variable")
    if "draw" not in fixed.dims:  # Then it belongs to no draws, whatever it was chosen on.
        fixed = fixed.drop_vars("draw", errors="ignore").drop_attrs()
    draws = fixed.sizes.get("draw", len(datasets.draw_labels(channels)))
    lacking = [name for name in names if "draw" not in fixed[name].dims]
    fixed = fixed.assign({name: fixed[name].expand_dims(draw=draws) for name in lacking})
    whole = datasets.completed(system, channels, fixed)
    arrays = datasets.allocation_arrays(system, whole, channels)
    if "scattering" in names and system.group_size % (size := arrays["scattering"].shape[-1]):
        raise ValueError(
            f"fixed: blocks of {size}×{size} do not fit group_size={system.group_size}"
        )
    return {name: arrays[name] for name in names}


def held(channels: Channels, allocation: Allocation) -> Allocation:
    """`allocation` with the fixed and tied values. It keeps its shapes, and a gradient of zero."""
    for name, free in allocation._asdict().items():
        value = free[:1] if TIED + name in channels.data else channels.data.get(FIXED + name)
        if value is not None:
            allocation = allocation._replace(**{name: value.where(torch.tensor(True), free)})
    return allocation


def open_links(channels: Channels) -> Tensor:
    """1, or SHUT for each link (D, 1, U, N, 1) that a fixed α or a fixed beam leaves unused."""
    one = torch.ones(1)
    assigned = channels.data.get(FIXED + "assigned", one)[..., None] > 0
    return torch.where(assigned & channels.data.get(FIXED + "beam", one).any(-1, True), 1, SHUT)


def reduced(system: System, names: Collection[str]) -> tuple[System, set[str]]:
    """A simpler system with the same optimum, and the fixed variables that its channels absorb.

    A FIM of a fixed shape is a rigid array, and a fixed RIS only adds paths to the direct link.
    """
    absorbed = set()
    if "height" in names and type(system) is System and not system.morphing_power_w:
        system = system.model_copy(update={"morphing_range_wavelengths": 0.0})
        absorbed.add("height")
    if "scattering" in names and absorbed | {"scattering"} == set(names) and system.has_ris:
        static_w = system.static_power_w - system.antennas * system.antenna_power_w
        if not closed_form_obstacle(system):
            system = system.model_copy(update={"ris": "none", "bs_static_power_w": static_w})
            absorbed.add("scattering")
    return system, absorbed


def with_fixed(
    system: System, channels: Channels, fixed: dict[str, Tensor], absorbed: Collection[str]
) -> Channels:
    """The channels of the `reduced` system, which carry the other `fixed` variables."""
    direct, bs_ris, ris_user, data = channels
    if "height" in absorbed:
        height = fixed["height"][..., None, None, :]
        direct, bs_ris = (
            paths._replace(steering=paths.steering * phasor(paths.slope[..., None] * height))
            for paths in (direct, bs_ris)
        )
    if "scattering" in absorbed:
        weights = through_surface(system, ris_user, fixed["scattering"])[..., None]
        gain = (weights * bs_ris.gain.transpose(2, 3)[:, :, None]).flatten(-2)
        parts = [torch.cat([direct.gain, gain], dim=-1)]
        for own, cascaded in zip(direct[1:], bs_ris[1:], strict=True):
            cascaded = cascaded.flatten(2, 3)[:, :, None]
            parts.append(torch.cat([own, cascaded.expand(*own.shape[:3], *cascaded.shape[3:])], 3))
        direct = Paths(*parts)
    carried = {FIXED + name: value for name, value in fixed.items() if name not in absorbed}
    return Channels(direct, bs_ris, ris_user, data | carried)
