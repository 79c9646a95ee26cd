"""A bound on the objective for one choice of users and one box of heights (see docs/bounds.md).

Channels are one draw's, with no batch axes. B is the number of nodes, and rates are in nats.
"""

import math
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from fim_lib.model import physics, surface
from fim_lib.model.physics import Channels
from fim_lib.model.system import System
from fim_lib.model.tensors import squared
from fim_lib.solvers.closed_form import moves, water_fill

POINTS_PER_WAVELENGTH = 20  # Of the grid on which each link's ceiling is taken.
CENTRE_STEPS, POINT_STEPS = 16, 6  # Power steps at a box's centre, and then at each grid point.
TINY = 1e-100


class Nodes(NamedTuple):
    """Parts of the feasible set. Only `bound` is a claim; `start` is a guess."""

    depth: Tensor  # (B,), the users are chosen on this many subcarriers, and then boxes are halved
    user: Tensor  # (B, N)
    low: Tensor  # (B, M), the lowest corner of the box, in wavelengths
    bound: Tensor  # (B,), which the objective does not exceed in this part
    start: Tensor  # (B, 2, J, 2), the relaxed optimum's factor


def amplitudes(system: System, channels: Channels, height: Tensor, lumped: bool) -> Tensor:
    """v of step 3, (..., U, N, M, J): the direct part of each channel, and then each element's.

    If `lumped`, J = 1, and v is the largest amplitude that any Φ gives that link alone.
    """
    direct = physics.array_response(channels.direct, height)[..., None]
    if not system.has_ris:
        return direct
    arriving = physics.array_response(channels.bs_ris, height).movedim(-3, -1)[..., None, :, :, :]
    leaving = _leaving(system, channels)[:, :, None]
    if not lumped:
        return torch.cat([direct, leaving * arriving], dim=-1)
    size = _by_group(system, leaving) * _by_group(system, arriving)
    return (direct.abs() + size.sum(-1, keepdim=True)).to(direct)


def _leaving(system: System, channels: Channels) -> Tensor:
    """h (U, N, K), with zeros for the elements that cannot serve the user's side."""
    wired = surface.wiring(system, 1)[physics.user_sector(system), :, 0, 0]
    return channels.ris_user * wired[:, None]


def _by_group(system: System, values: Tensor) -> Tensor:
    return squared(values).unflatten(-1, (system.groups, -1)).sum(-1).sqrt()


def link_limits(system: System, channels: Channels) -> tuple[Tensor, Tensor]:
    """Each link's ceiling Ḡ, and the curvature C of step 4, both (U, N)."""

    def moments(paths: physics.Paths) -> Tensor:
        return paths.gain.abs() @ paths.slope[..., None] ** torch.arange(3)  # (R, N, 3)

    leaving = _by_group(system, _leaving(system, channels)).repeat_interleave(system.group_size, -1)
    cascaded = torch.einsum("unk,kni->uni", leaving, moments(channels.bs_ris))
    total, first, second = (moments(channels.direct) + cascaded).unbind(-1)
    curvature = 2 * (total * second - first**2).clamp(min=0)

    span, size = system.morphing_range_wavelengths, moves.grid_size(system, POINTS_PER_WAVELENGTH)
    heights = torch.linspace(0, span, size, dtype=torch.float64)[:, None]
    gain = squared(amplitudes(system, channels, heights, lumped=True)).amax((0, -1))
    slack = curvature[..., None] * (span / max(1, size - 1)) ** 2 / 8
    return (gain + slack).sum(-1) + TINY, curvature


def surplus(system: System, gain: Tensor, price: Tensor) -> tuple[Tensor, Tensor]:
    """φ(G) = max_p ln(1 + pG) − price·p on one subcarrier, and its slope in G."""
    power = (1 / price - 1 / gain).clamp(0, system.max_power_w)
    return (power * gain).log1p() - price * power, power / (1 + power * gain)


def intercept(system: System, slope: Tensor, ceiling: Tensor, price: Tensor) -> Tensor:
    """The least c for which φ(G) ≤ c + slope·G from 0 to `ceiling`, by step 2."""
    power = (1 + (1 - 4 * price * slope).clamp(min=0).sqrt()) / (2 * price)
    touch = (1 / slope - 1 / power.clamp(max=system.max_power_w)).clamp(min=0).minimum(ceiling)
    return (surplus(system, touch, price)[0] - slope * touch).clamp(min=0)


def _power_step(form: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The feasible x (..., 2, J, 2) nearest to Qx, and the multipliers μ (..., 2, J) that it gives."""
    x = form @ x
    energy = torch.add(*squared(x).unbind(-1))
    shared = energy + energy.flip(-2) * (torch.arange(x.shape[-2]) > 0)
    multiplier = shared.sqrt().clamp(min=1e-12)
    return torch.view_as_complex(torch.view_as_real(x) / multiplier[..., None, None]), multiplier


def _normalised(form: Tensor) -> tuple[Tensor, Tensor]:
    """Q over its trace, raised a little so that no power step ends at zero, and that trace."""
    scale = form.diagonal(dim1=-2, dim2=-1).real.sum((-2, -1)) + TINY
    return form * (1 / scale[..., None, None, None]) + 1e-9 * torch.eye(form.shape[-1]), scale


def largest_form(form: Tensor, x: Tensor) -> Tensor:
    """A bound (...,) on Σ_s x_sᴴ Q_s x_s over all surfaces, for `form` Q (..., 2, J, J), by step 3.

    Power steps from `x` only guess μ. The largest eigenvalue then makes it a proof.
    """
    form, scale = _normalised(form)
    for _ in range(POINT_STEPS):
        x, multiplier = _power_step(form, x)
    root = multiplier.rsqrt()
    stretch = torch.linalg.eigvalsh(form * (root[..., None] * root[..., None, :])).amax((-2, -1))
    return scale * stretch * (multiplier[..., 0, :].sum(-1) + multiplier[..., 1, 0])


def relax(
    system: System,
    channels: Channels,
    limits: tuple[Tensor, Tensor],
    nodes: Nodes,
    offsets: Tensor,
    corners: bool,
) -> Nodes:
    """`nodes` of one depth with their own bounds.

    The boxes' grid is `offsets` (Q, M) from `low`. With `corners`, Q ≤ 2 and the antennas share Φ;
    otherwise each has its own.
    """
    rows, subcarrier = torch.arange(len(nodes.user))[:, None], torch.arange(system.subcarriers)
    chosen = subcarrier < nodes.depth[0]
    ceiling, curvature = (limit[nodes.user, subcarrier] for limit in limits)
    ceiling = torch.where(chosen, ceiling, limits[0].amax(0))
    efficiency = system.objective == "energy_efficiency"
    per_watt = math.log(2) / system.amplifier_efficiency * efficiency
    circuit_w = system.circuit_power(nodes.low)
    height = nodes.low[:, None] + torch.cat([offsets, offsets.mean(0, keepdim=True)])
    v = amplitudes(system, channels, height, lumped=nodes.start.shape[2] == 1)
    v = v[rows, :, nodes.user, subcarrier]  # (B, N, Q + 1, M, J)
    side = physics.user_sector(system)[nodes.user]
    on_side = (side[:, None] == torch.arange(2)[:, None]).to(v)  # (B, 2, N)

    # Any slopes and any price of the budget are valid. The best are those at the relaxed optimum.
    centre, x = v[:, :, -1].mT @ v[:, :, -1].conj(), nodes.start
    least_price = torch.full_like(nodes.bound[:, None], TINY)
    for step in range(CENTRE_STEPS if corners else 1):
        own = x[rows, side]
        gain = (own.conj() * (centre @ own)).real.sum((-2, -1)) if corners else 0.6 * ceiling
        if system.power_budget == "total" and not step:
            power = water_fill(system, gain, circuit_w)[0]
            least_price = (gain / (1 + power * gain)).amax(-1, keepdim=True) + TINY
        price = least_price.maximum(per_watt * nodes.bound[:, None])
        gain = gain.maximum(5 * price).minimum(ceiling)  # Below, φ lies under a chord from 0.
        value, slope = surplus(system, gain, price)
        slope = slope.minimum(value / gain).clamp(min=0) * chosen
        weight = on_side * slope[:, None]
        x = _power_step(_normalised(torch.einsum("bsn,bnij->bsij", weight, centre))[0], x)[0]

    form = torch.einsum("bsn,bnqmi,bnqmj->bqmsij", weight, v[:, :, :-1], v[:, :, :-1].conj())
    if corners:
        form = reduce(lambda a, b: (a[:, None] + b[:, :, None]).flatten(1, 2), form.split(1, 2))
    slack = (slope * curvature).sum(-1) * (offsets[:2].diff(dim=0) ** 2).sum() / 8
    weighted_gain = largest_form(form, x[:, None, None]).amax(1).sum(-1) + slack

    low, high = torch.zeros_like(nodes.bound), nodes.bound
    for _ in range(20):
        level = (low + high) / 2
        price = least_price.maximum(per_watt * level[:, None])
        total = intercept(system, slope, ceiling, price).sum(-1) + weighted_gain
        total = total + (price[:, 0] - per_watt * level) * system.total_budget_w
        proven = total <= math.log(2) * level * (circuit_w if efficiency else 1)
        low, high = torch.where(proven, low, level), torch.where(proven, level, high)
    return nodes._replace(bound=high, start=x)
