"""From an agent's action, a vector in [-1, 1], to the variables of problem (3)."""

import math

import torch
from torch import Tensor

from fim_lib.learning.settings import Training
from fim_lib.model.metrics import Downlink
from fim_lib.model.physics import Channels, channel_rows
from fim_lib.model.surface import diagonal_scattering, nearest_scattering, wiring
from fim_lib.model.system import System
from fim_lib.model.tensors import squared
from fim_lib.solvers.closed_form import closed_form, closed_form_obstacle

Parts = dict[str, Tensor]


def action_layout(system: System, actions: str) -> dict[str, int]:
    """The parts of an action and their lengths. What the hardware cannot set has no entry."""
    links, elements = system.users * system.subcarriers, system.ris_elements
    layout = {"height": system.antennas} if system.morphing_range_wavelengths else {}
    if system.has_ris:
        sectors = 1 + system.splits_energy
        if actions == "as_printed" or system.group_size > 1:
            layout["entries"] = sectors * elements * system.group_size * 2
        else:
            layout["phases"] = sectors * elements
            layout |= {"split": elements} if sectors == 2 else {}
    if actions != "surfaces":
        layout |= {"beam": links * system.antennas * 2, "assigned": links}
        layout |= {"power": links} if actions != "as_printed" else {}
    elif obstacle := closed_form_obstacle(system):
        raise ValueError(f"actions='surfaces' needs the closed form, which fails under {obstacle}")
    elif not layout:
        raise ValueError("actions='surfaces' has nothing to choose on a rigid array with no RIS")
    for name, variable in system.variables().items():
        count = math.prod(system.sizes[dim] for dim in variable.dims)
        layout[f"own {name}"] = count * (1 + variable.beam)
        if variable.beam and actions != "as_printed":
            layout[f"own {name} power"] = count // system.antennas
    return layout


def _complex(pairs: Tensor, *shape: int) -> Tensor:
    return torch.complex(*pairs.chunk(2, dim=-1)).unflatten(-1, shape)


def decode_surfaces(system: System, training: Training, parts: Parts) -> tuple[Tensor, Tensor]:
    """Heights (..., M) and scattering blocks (..., 2, G, B, B)."""
    like = next(iter(parts.values()))
    batch, elements, size = like.shape[:-1], system.ris_elements, system.group_size
    if "height" in parts:
        height = (parts["height"] + 1) * (system.morphing_range_wavelengths / 2)
    else:
        height = like.new_zeros(*batch, system.antennas)
    if "phases" in parts:
        phases = (parts["phases"] * math.pi).unflatten(-1, (-1, elements))
        split = (parts["split"] + 1) * (math.pi / 4) if "split" in parts else phases[..., 0, :]
        return height, diagonal_scattering(system, split, phases.expand(*batch, 2, elements))
    if "entries" in parts:
        blocks = _complex(parts["entries"], -1, system.groups, size, size)
        blocks = blocks * wiring(system, size, like.device)
        raw = training.actions == "as_printed"
        return height, blocks if raw else nearest_scattering(system, blocks)
    return height, like.new_zeros(*batch, 2, elements, 1, 1, dtype=like.dtype.to_complex())


def _at_level(system: System, training: Training, beam: Tensor, level: Tensor) -> Tensor:
    """The directions of `beam` (..., M), each at a power whose `level` in [−1, 1] is in dB."""
    # Polar beams top out at an equal share of P_max, so that a per-subcarrier budget always holds.
    top = system.max_power_w / (system.users_per_subcarrier if training.actions == "polar" else 1)
    decades = (level.reshape(beam.shape[:-1]) - 1) * (training.power_range_db / 20)
    power = (decades * math.log(10)).exp() * top
    return beam * (power / squared(beam).sum(-1).clamp(min=1e-20)).sqrt()[..., None]


def _beams(
    system: System, training: Training, entries: Tensor, level: Tensor | None, *shape: int
) -> Tensor:
    """Beams (..., *shape, M): amplified entries as printed, or their direction at a `level`."""
    beam = _complex(entries, *shape, system.antennas)
    if level is None:
        return beam * training.action_amplifier
    return _at_level(system, training, beam, level)


def matched_beams(
    system: System, training: Training, rows: Tensor, wish: Tensor, level: Tensor
) -> tuple[Tensor, Tensor]:
    """w and α: each user whose `wish` is above 0 gets a maximum-ratio beam at its `level`."""
    assigned = (wish > 0).to(wish).reshape(rows.shape[:-1])
    return _at_level(system, training, rows.conj(), level) * assigned[..., None], assigned


def decode(system: System, training: Training, parts: Parts, channels: Channels) -> Downlink:
    """The system under the allocation that an action's parts stand for."""
    height, blocks = decode_surfaces(system, training, parts)
    if training.actions == "surfaces":
        rows = channel_rows(system, channels, height, blocks)
        return Downlink(system, channels, closed_form(system, rows, height, blocks), rows=rows)
    links = system.users, system.subcarriers
    beam = _beams(system, training, parts["beam"], parts.get("power"), *links)
    wish = parts["assigned"].unflatten(-1, links)
    assigned = (wish > 0).to(wish)
    if training.actions == "polar":
        rank = wish.argsort(dim=-2, descending=True, stable=True)
        top = rank[..., : system.users_per_subcarrier, :]
        assigned = assigned * torch.zeros_like(wish).scatter(-2, top, 1.0)
    if training.actions != "as_printed":
        beam = beam * assigned[..., None]
    own = {}
    for name, variable in system.variables().items():
        entries, shape = parts[f"own {name}"], [system.sizes[dim] for dim in variable.dims]
        if variable.beam:
            own[name] = _beams(
                system, training, entries, parts.get(f"own {name} power"), *shape[:-1]
            )
        else:
            share = (entries.reshape(*entries.shape[:-1], *shape) + 1) / 2
            own[name] = variable.low + share * (variable.high - variable.low)
    return Downlink(system, channels, system.allocation(height, beam, assigned, blocks, **own))
