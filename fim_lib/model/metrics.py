"""SINR (1), rate (2), power, energy efficiency and the constraints (3b)–(3g), on tensors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fim_lib.model import surface
from fim_lib.model.physics import Allocation, Channels, channel_rows, product, squared
from fim_lib.model.system import System

TOLERANCE = 1e-4

# Each constraint's name, with its equation in the paper.
CONSTRAINTS = {
    "sic": "3b",
    "users_per_subcarrier": "3c",
    "power": "3d",
    "height": "3e",
    "binary": "3f",
    "scattering": "3g",
    "min_rate": "",
    "phase_bits": "",
    "coupled_phases": "",
}


class Metrics(NamedTuple):
    """How an allocation scores."""

    energy_efficiency: Tensor  # (...,), bit/J/Hz
    sum_rate: Tensor  # (...,), bit/s/Hz
    total_power: Tensor  # (...,), W
    rate: Tensor  # (..., U, N), bit/s/Hz
    sinr: Tensor  # (..., U, N)
    violation: Tensor  # (..., constraint), the worst case of each, in the order of CONSTRAINTS
    cross_sinr: Tensor  # (..., N, U, U), Γ(u→i) at [i, u]

    @property
    def feasible(self) -> Tensor:
        """Whether every constraint holds to TOLERANCE."""
        return (self.violation <= TOLERANCE).all(-1)

    @property
    def feasible_energy_efficiency(self) -> Tensor:
        """EE, with an infeasible allocation counted as 0."""
        return torch.where(self.feasible, self.energy_efficiency, 0.0)


def decoded_after(rows: Tensor) -> Tensor:
    """(..., N, U, U): whether user i is decoded after user u, at [i, u].

    The order runs from the weakest row norm to the strongest, the lower index first in a tie.
    """
    strength = squared(rows).sum(-1).mT
    mine, other = strength[..., :, None], strength[..., None, :]
    index = torch.arange(strength.shape[-1], device=rows.device)
    return (mine > other) | ((mine == other) & (index[:, None] > index))


def stream_sinr(
    system: System, rows: Tensor, beam: Tensor, assigned: Tensor, after: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Γ(u→i), stream u's SINR at receiver i, and whether (3b) applies; (..., N, U, U) at [i, u].

    Under "noma" a stream meets the streams decoded after it, and `sic_residual` of the earlier
    ones. Otherwise it meets all the others, as in (1). `after` replaces `decoded_after(rows)`.
    """
    amplitude = product(rows.transpose(-3, -2), beam.movedim(-3, -1))
    received = squared(amplitude) * assigned.mT[..., None, :]
    others = ~torch.eye(rows.shape[-3], dtype=torch.bool, device=rows.device)
    pairs = others
    if system.access == "noma":
        pairs = decoded_after(rows) if after is None else after
    heard = pairs.to(received)
    if system.access == "noma" and system.sic_residual:
        heard = heard + system.sic_residual * heard.mT
    sinr = received / (product(received, heard) + 1)
    if system.access in ("oma", "sdma"):
        return sinr, torch.zeros_like(others)
    active = assigned.mT > 0
    return sinr, pairs & active[..., :, None] & active[..., None, :]


def circuit_power(system: System, height: Tensor) -> Tensor:
    """All power but the amplifiers', in W: P_T1 and the cost of morphing to `height`, (...,)."""
    return system.static_power_w + system.morphing_power_w * height.abs().sum(-1)


def score_rows(system: System, rows: Tensor, allocation: Allocation) -> Metrics:
    """`score`, given the channel rows (..., U, N, M) at the allocation's heights and surface."""
    height, beam, assigned, scattering = allocation
    cross, must_decode = stream_sinr(system, rows, beam, assigned)
    own = cross.diagonal(dim1=-2, dim2=-1)
    rate = own.mT.log1p() / math.log(2)
    sum_rate = rate.sum((-2, -1))
    radiated = (assigned * squared(beam).sum(-1)).sum(-2)
    total_power = circuit_power(system, height) + radiated.sum(-1) / system.amplifier_efficiency

    budgeted = radiated.sum(-1) if system.power_budget == "total" else radiated.amax(-1)
    shortfall = (own[..., None, :] - cross) / torch.where(own > 0, own, 1.0)[..., None, :]
    excess = {
        "sic": (shortfall * must_decode).amax((-3, -2, -1)),
        "users_per_subcarrier": assigned.sum(-2).amax(-1) - system.users_per_subcarrier,
        "power": budgeted / system.max_power_w - 1,
        "height": torch.maximum(-height, height - system.morphing_range_wavelengths).amax(-1),
        "binary": torch.minimum(assigned, (1 - assigned).abs()).amax((-2, -1)),
    }
    if system.min_rate:
        excess["min_rate"] = 1 - rate.sum(-1).amin(-1) / system.min_rate
    if system.ris != "none":
        excess["scattering"] = surface.scattering_violation(system, scattering)
        if system.phase_bits:
            excess["phase_bits"] = surface.phase_violation(system, scattering)
        if system.coupled_phases:
            excess["coupled_phases"] = surface.coupling_violation(scattering)
    holds = torch.zeros_like(sum_rate)
    each = torch.broadcast_tensors(*(excess.get(name, holds) for name in CONSTRAINTS))
    violation = torch.stack(each, dim=-1).clamp(min=0)
    total_power = total_power.expand_as(sum_rate)
    return Metrics(sum_rate / total_power, sum_rate, total_power, rate, own.mT, violation, cross)


def score(system: System, channels: Channels, allocation: Allocation) -> Metrics:
    """Score any allocation, repairing nothing. Differentiable in y, w and Φ."""
    rows = channel_rows(system, channels, allocation.height, allocation.scattering)
    return score_rows(system, rows, allocation)
