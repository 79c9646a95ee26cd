"""The smooth problem that is left once the users are assigned (see docs/solvers.md).

Heights, surface and power budget hold by construction. Minimum rates, (3b) and the decoding order
are slacks. Slots run from the weakest user to the strongest, and take the place of users in the
model's functions.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fim_lib.model import access, surface
from fim_lib.model.physics import Allocation, Channels, channel_rows
from fim_lib.model.system import System
from fim_lib.model.tensors import product, squared
from fim_lib.solvers.assignment import budgeted
from fim_lib.solvers.descent import Problem
from fim_lib.solvers.moves import laid_out

TINY = 1e-150


class Start(NamedTuple):
    """The point that the variables are measured from."""

    height: Tensor  # (D, S, M)
    scattering: Tensor  # (D, S, 2, G, B, B)
    user: Tensor  # (D, S, L, N)
    power: Tensor  # (D, S, L, N), W
    mix: Tensor  # (D, S, N, L, L); NOMA's beam u is Σ_i mix[u, i] times slot i's matched beam


def _shapes(system: System) -> list[tuple[int, ...]]:
    """The variables: heights, surface, log powers and beam directions."""
    slots, size = system.users_per_subcarrier, system.group_size
    links = (slots, system.subcarriers)
    mix = (system.subcarriers, slots, slots, 2) if system.access.startswith("noma") else links
    blocks = (3, system.groups) if size == 1 else (2, system.groups, size, size, 2)
    return [(system.antennas,), blocks, links, mix]


def variables(system: System) -> int:
    """X."""
    return sum(map(math.prod, _shapes(system)))


def slot_rows(system: System, rows: Tensor, user: Tensor) -> Tensor:
    """The row (D, S, L, N, M) of the user in each slot."""
    index = user.clamp(max=system.users - 1)[..., None].expand(*user.shape, rows.shape[-1])
    return laid_out(system, rows.conj().gather(2, index)).conj()


def unit(vectors: Tensor) -> Tensor:
    """`vectors` scaled to norm 1 on the last axis; zero stays zero."""
    return vectors * (squared(vectors).sum(-1, keepdim=True) + TINY).rsqrt()


def _matched_beams(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Unit beams (..., N, L, M) in phase with the last slot's, and their overlap with it."""
    beams = unit(rows.conj().transpose(-3, -2))
    overlap = (beams.conj() * beams[..., -1:, :]).sum(-1, keepdim=True) + 1e-12
    return beams * overlap.sgn(), overlap.abs()[..., 0]


def make_start(
    system: System,
    height: Tensor,
    scattering: Tensor,
    rows: Tensor,
    user: Tensor,
    sinr: Tensor,
    power: Tensor,
) -> Start:
    """Order the slots, and set powers and beams that come near the estimated `sinr`."""
    rows = slot_rows(system, rows.expand(*user.shape[:2], -1, -1, -1), user)
    gain, order = torch.where(user < system.users, squared(rows).sum(-1), -1).sort(
        dim=2, stable=True
    )
    user, sinr, power = (part.gather(2, order) for part in (user, sinr, power))
    rows, floor = rows.gather(2, order[..., None].expand_as(rows)), 1 / gain.clamp(min=1e-100)
    slots = user.shape[2]
    mix = torch.zeros(*user.shape[:2], system.subcarriers, slots, slots, dtype=rows.dtype)
    if system.access.startswith("noma"):
        overlap, later = _matched_beams(rows)[1].mT, torch.zeros_like(power[:, :, 0])
        for slot in reversed(range(slots)):
            # A beam must be as loud at the strongest user as (3b) asks, and then reach its own.
            own, cosine = floor[:, :, slot], overlap[:, :, slot]
            shared = (later + floor[:, :, -1]).sqrt()
            private = ((cosine**2 * later + own).sqrt() - cosine * shared).clamp(min=0)
            mix[..., slot, -1] = shared / (shared + private)
            mix[..., slot, slot] += private / (shared + private)
            power[:, :, slot] = sinr[:, :, slot] * (later + own)
            later = later + power[:, :, slot]
    power = power.clamp(max=2 * system.max_power_w)
    idle = 1e-3 * power.amax((2, 3), keepdim=True)  # A log power cannot start from zero.
    height, scattering = (x.expand(*user.shape[:2], *x.shape[2:]) for x in (height, scattering))
    return Start(height, scattering, user, torch.where(power > 0, power, idle), mix)


def _moved_surface(system: System, scattering: Tensor, change: Tensor) -> Tensor:
    if system.group_size == 1:
        entries = scattering[..., 0, 0]
        split, common, relative = change.unbind(-2)
        split = split + torch.atan2(entries[..., 1, :].abs(), entries[..., 0, :].abs())
        phases = entries.angle() + torch.stack([common, common + relative], dim=-2)
        return surface.diagonal_scattering(system, split, phases)
    # Cholesky, as the polar factor's SVD has no gradient where singular values are equal.
    blocks = scattering + torch.complex(*change.unbind(-1)) * surface.wiring(
        system, system.group_size
    )
    factor, _ = torch.linalg.cholesky_ex((blocks.mH @ blocks).sum(2, keepdim=True), upper=True)
    return torch.linalg.solve_triangular(factor, blocks, upper=True, left=False)


def _decode(
    system: System, channels: Channels, start: Start, x: Tensor
) -> tuple[Allocation, Tensor]:
    """The allocation over slots at x, and the slots' rows."""
    shapes = _shapes(system)
    parts = laid_out(system, x).split([math.prod(shape) for shape in shapes], dim=-1)
    lift, change, log_power, steer = (
        p.unflatten(-1, s) for p, s in zip(parts, shapes, strict=True)
    )
    height, scattering, span = start.height, start.scattering, system.morphing_range_wavelengths
    if span:
        angle = (height / span).sqrt().asin().clamp(0.02, math.pi / 2 - 0.02)
        height = span * (angle + lift / max(span, 1)).sin() ** 2
    if system.has_ris:
        scattering = _moved_surface(system, scattering, change)
    rows = channel_rows(system, channels, laid_out(system, height), laid_out(system, scattering))
    rows, assigned = slot_rows(system, rows, start.user), (start.user < system.users).to(x)

    # Power passes unchanged up to half the budget, and beyond that tends smoothly to the budget.
    power = start.power * log_power.exp() * assigned
    load = (budgeted(system, power) / system.max_power_w).clamp(min=0.5)
    power = power * (1 - 0.5 / (load + 0.5) ** 2) / load

    if system.access == "oma":
        beam = rows.conj()
    elif system.access == "sdma":
        # Optimal beams are the MMSE filters of an uplink (duality), whose powers are variables.
        stacked = rows.transpose(2, 3)
        gram = product(stacked, stacked.mH) * (power * steer.exp()).mT[..., None, :]
        filters, _ = torch.linalg.solve_ex(gram + torch.eye(gram.shape[-1]), stacked)
        beam = filters.conj().transpose(2, 3)
    else:
        mix = start.mix + torch.complex(*steer.unbind(-1)) / 2
        beam = product(mix, _matched_beams(rows)[0]).transpose(2, 3)
    beam = unit(beam) * ((power + TINY).sqrt() * assigned)[..., None]
    return Allocation(height, beam, assigned, scattering), rows


def _value_and_slack(
    system: System, channels: Channels, start: Start, x: Tensor
) -> tuple[Tensor, Tensor]:
    """N·log EE, whose curvature is then the same at any size, and slacks in log units."""
    (height, beam, assigned, _), rows = _decode(system, channels, start, x)
    slots = system.users_per_subcarrier
    after = torch.ones(slots, slots, dtype=torch.bool).tril(-1)
    after = after if system.multiple_access.cancels else after | after.mT
    received, active = access.received_power(rows, beam, assigned), assigned.mT > 0
    cross = access.stream_sinr(received, after, system.sic_residual, x.new_ones(1, 1))
    must_decode = after & active[..., :, None] & active[..., None, :]
    own = cross.diagonal(dim1=-2, dim2=-1)
    rate = own.mT.log1p().flatten(2) / math.log(2)
    amplifiers = squared(beam).sum((2, 3, 4)) / system.amplifier_efficiency
    efficiency = rate.sum(-1) / (system.circuit_power(height) + amplifiers)

    slacks = [torch.ones_like(x[..., :1])]
    if system.min_rate:
        total = x.new_zeros(*x.shape[:2], system.users + 1).scatter_add(
            2, start.user.flatten(2), rate
        )
        slacks.append((total[..., :-1] / system.min_rate + 1e-9).log())
    if system.access.startswith("noma"):
        louder = ((cross + TINY) / (own[..., None, :] + TINY)).log()
        slacks.append(torch.where(must_decode, louder, 1.0).flatten(2))
    if system.access == "noma":
        stronger = (squared(rows).sum(-1) + TINY).log().diff(dim=2)
        slacks.append(torch.where(assigned[:, :, :-1] > 0, stronger, 1.0).flatten(2))
    return system.subcarriers * (efficiency + TINY).log(), torch.cat(slacks, dim=-1)


def problem(system: System, channels: Channels, start: Start) -> Problem:
    """The function of x that `descend` takes."""
    start = Start(*(laid_out(system, part) for part in start))
    return partial(_value_and_slack, system, channels, start)


def by_user(system: System, slots: Allocation, user: Tensor) -> Allocation:
    """An allocation over slots as one over users."""
    holds = (user[:, :, :, None] == torch.arange(system.users)[:, None]) * slots.assigned[
        :, :, :, None
    ]
    beam = (holds[..., None] * slots.beam[:, :, :, None]).sum(2)
    return slots._replace(beam=beam, assigned=holds.amax(2))


def allocation_at(system: System, channels: Channels, start: Start, x: Tensor) -> Allocation:
    """The allocation over users at x."""
    return by_user(system, _decode(system, channels, start, x)[0], start.user)
