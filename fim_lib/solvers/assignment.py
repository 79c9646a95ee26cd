"""Who shares each subcarrier: a local search on a quick estimate (see docs/solvers.md).

The estimate only proposes starts, and the model ranks what becomes of them. Slots are as in
beams.py. Inside this module a last axis holds the C assignments that are being compared.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fim_lib.model.system import System
from fim_lib.model.tensors import product, squared
from fim_lib.solvers.beams import nulls
from fim_lib.solvers.closed_form import water_fill

MOVES = 32
AT_TARGET = ("transmit_power", "max_min_rate")  # Under these, no user exceeds its target rate.


class Estimate(NamedTuple):
    """An assignment, and what it would roughly give."""

    user: Tensor  # (D, S, L, N)
    sinr: Tensor  # (D, S, L, N)
    power: Tensor  # (D, S, L, N), the part of the subcarrier's power that is due to this link, in W
    utility: Tensor  # (D, S)
    value: Tensor  # (D, S), log utility less penalties for what is infeasible


class Gains(NamedTuple):
    """What the estimate knows of the channels. User U, who fills empty slots, has no channel."""

    gain: Tensor  # (D, S, U + 1, N, 1)
    overlap: Tensor | None  # (D, S, (U + 1)², N, 1), inner products of the unit rows, for SDMA
    circuit_w: Tensor  # (D, S, 1)
    utility: Tensor  # (D, S), a first guess


def _by_user(system: System, values: float | tuple[float, ...]) -> Tensor:
    return pad(torch.tensor(values, dtype=torch.float64).expand(system.users), (0, 1))


def gains(system: System, rows: Tensor, height: Tensor) -> Gains:
    """The gains of `rows` (D, S, U, N, M)."""
    gain, overlap = squared(rows).sum(-1).clamp(min=1e-100), None
    if nulls(system):
        unit = (rows * gain.rsqrt()[..., None]).transpose(2, 3)
        overlap = pad(product(unit, unit.mH), (0, 1, 0, 1)).flatten(-2).mT[..., None]
    weight, circuit_w = _by_user(system, system.user_weights or 1.0), system.circuit_power(height)
    if system.objective == "max_min_rate":
        power = system.total_budget_w / system.subcarriers
        guess = (1 + power * gain.mean(2)).log2().sum(-1) / weight.sum()
    else:
        guess = 0.9 * weight.max() * water_fill(system, gain.amax(2), circuit_w)[1]
    gain = pad(gain, (0, 0, 0, 1), value=1e-100)[..., None]
    return Gains(gain, overlap, circuit_w[..., None], guess)


def bytes_per_start(system: System) -> int:
    """Roughly the working memory of `improve`."""
    return 80 * (MOVES * system.users_per_subcarrier**2 + system.users**2) * system.subcarriers


def budgeted(system: System, power: Tensor) -> Tensor:
    """The sums of the slots' `power` that (3d) limits, with its axes kept."""
    return power.sum((2, 3) if system.power_budget == "total" else 2, keepdim=True)


def _lookup(table: Tensor, index: Tensor) -> Tensor:
    return table.expand(*index.shape[:2], -1, *index.shape[3:]).gather(2, index)


def _kept_by_zero_forcing(system: System, overlap: Tensor, user: Tensor) -> Tensor:
    """The share of each link's gain that is orthogonal to the others on its subcarrier."""
    slots = user.shape[2]
    if slots == 2:
        pair = user[:, :, :1] * (system.users + 1) + user[:, :, 1:]
        return (1 - _lookup(squared(overlap), pair)).clamp(min=1e-7)
    pairs = (user[:, :, :, None] * (system.users + 1) + user[:, :, None]).flatten(2, 3)
    gram = _lookup(overlap, pairs).movedim(2, -1).unflatten(-1, (slots, slots))
    gram.diagonal(dim1=-2, dim2=-1).fill_(1 + 1e-7)
    return 1 / torch.linalg.inv(gram).diagonal(dim1=-2, dim2=-1).real.movedim(-1, 2)


def _superposing(gain: Tensor, weight: Tensor, power: Tensor) -> tuple[Tensor, Tensor]:
    """The link that gains most from `power`, and the nats at which a stronger one gains as much."""
    rate = weight * (gain * power).log1p()
    free = rate == rate.amax(2, keepdim=True)
    its_gain, its_weight = ((part * free).amax(2, keepdim=True) for part in (gain, weight))
    crossing = (weight / its_gain - its_weight / gain) / (its_weight - weight).clamp(min=1e-100)
    return free, (gain * crossing.clamp(min=0).minimum(power) * (weight < its_weight)).log1p()


def _divided(
    system: System, user: Tensor, target: Tensor, gain: Tensor, free: Tensor
) -> tuple[Tensor, Tensor]:
    """Each slot's part of its user's `target` rate, in nats, and how many users have no slot."""
    index, used = user.flatten(2, 3), (user < system.users).to(gain)

    def total(values: Tensor) -> Tensor:
        empty = gain.new_zeros(*user.shape[:2], system.users + 1, user.shape[-1])
        return empty.scatter_add_(2, index, values.flatten(2, 3))

    share = torch.add(used, free, alpha=2)
    held = total(share)
    owed = share * (target * math.log(2) / held.clamp(min=1)).gather(2, index).view_as(share)
    if system.objective in AT_TARGET:  # Water-filling: a user's better links carry more.
        nats = gain.log() * used
        owed += nats - (total(nats) / total(used).clamp(min=1)).gather(2, index).view_as(share)
    return owed.clamp(0, 100), ((held == 0) & (target > 0)).sum(2)


def estimate(system: System, known: Gains, user: Tensor, utility: Tensor) -> Estimate:
    """Score assignments (D, S, L, N, C) by water-filling, near a guess (D, S) at their `utility`.

    SDMA is taken as zero-forcing, and NOMA as superposition on scalar channels, in which one free
    link of a subcarrier gets all the spare power. Max-min rates are taken as targets at `utility`.
    """
    gain, used = _lookup(known.gain, user), user < system.users
    weights, target = (_by_user(system, x) for x in (system.user_weights or 1.0, system.min_rate))
    weight, target = weights[user] if system.user_weights else used.to(gain), target[:, None]
    superposed = known.overlap is None and user.shape[2] > 1
    utility, objective = utility.clamp(min=1e-100)[..., None, None, None], system.objective
    level = system.amplifier_efficiency / (math.log(2) * utility)
    free, owed, unserved = used, gain.new_zeros(()).expand_as(gain), gain.new_zeros(())
    if known.overlap is not None:
        gain = gain * _kept_by_zero_forcing(system, known.overlap, user)
    elif superposed and system.user_weights and objective not in AT_TARGET:
        typical = level if objective == "energy_efficiency" else math.inf * level
        free, owed = _superposing(gain, weight, typical.clamp(max=system.max_power_w))
    elif superposed:
        free = used & (gain == gain.amax(2, keepdim=True))
    if objective == "max_min_rate":
        target = target.maximum(utility[..., 0] * weights[:, None])
    if target.any():
        part, unserved = _divided(system, user, target, gain, free)
        owed = owed.maximum(part)

    if superposed:
        weaker = gain[:, :, None] < gain[:, :, :, None]
        loudness = (owed[:, :, None] * weaker).sum(3).exp()
        gain = gain / loudness
    sinr = owed.expm1()
    power = sinr / gain
    load = budgeted(system, power) / system.max_power_w
    if objective not in AT_TARGET:
        floor, room = 1 / gain + power, system.max_power_w * (1 - load).clamp(min=0)
        if superposed and system.user_weights:
            floor = floor + (power[:, :, :, None] * weaker).sum(2)
        if objective == "sum_rate":
            level = room + budgeted(system, floor * free)
            level = level / (budgeted(system, weight * free) + 1e-100)
        extra = (level * weight - floor).clamp(min=0) * free
        extra = extra * (room / (budgeted(system, extra) + 1e-100)).clamp(max=1)
        sinr, power = sinr + (1 + sinr) * extra / floor, power + extra

    heard, total_w = sinr, power.sum((2, 3)) + 1e-100
    if objective == "max_min_rate":  # What the whole budget would give.
        heard = torch.where(free, sinr * system.total_budget_w / total_w[:, :, None, None], sinr)
        weight, load = used / weights.sum(), 0 * load
    residual = system.sic_residual if system.multiple_access.cancels else 1.0
    if superposed and residual:
        heard = heard / (1 + residual * heard * (loudness - 1))
    utility = (weight * heard.log1p()).sum((2, 3)) / math.log(2)
    if objective == "energy_efficiency":
        utility = utility / (known.circuit_w + total_w / system.amplifier_efficiency)
    elif objective == "transmit_power":
        utility = 1 / total_w
    value = (utility + 1e-300).log() - 3 * load.clamp(min=1).log().sum((2, 3)) - 1e4 * unserved
    for shift in range(1, user.shape[2]):
        twice = (user[:, :, shift:] == user[:, :, :-shift]) & used[:, :, shift:]
        value -= 1e8 * twice.sum((2, 3))
    return Estimate(user, sinr, power, utility, value)


def first_assignments(system: System, starts: int, generator: torch.Generator) -> Tensor:
    """Random assignments (1, S, L, N) that give as many users as possible one slot each."""
    slots = system.users_per_subcarrier * system.subcarriers
    order = torch.rand(1, starts, system.users, generator=generator).argsort(-1)
    filled = pad(order, (0, slots - system.users), value=system.users)
    return filled.unflatten(-1, (-1, system.subcarriers))


def neighbours(system: System, user: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """`user` and `count` − 1 random changes to it, (D, S, L, N, C).

    A change refills a slot, swaps two, moves a user and refills its slot, or swaps two subcarriers.
    """
    slots, width = user.shape[2] * user.shape[3], system.subcarriers
    first, second = torch.randint(slots, (2, count), generator=generator)
    fresh = slots + torch.randint(system.users + 1, (count,), generator=generator)
    kind = torch.randint(8, (count,), generator=generator)
    slot = torch.arange(slots)[:, None]
    source = torch.where((slot == second) & (kind >= 3), first, slot)
    source = torch.where(slot == first, torch.where(kind >= 5, second, fresh), source)
    apart = second % width - first % width
    across = (slot % width == first % width).long() - (slot % width == second % width).long()
    source = torch.where(kind == 7, slot + apart * across, source)
    source[:, 0] = slot[:, 0]
    everyone = torch.arange(system.users + 1).expand(*user.shape[:2], -1)
    choices = torch.cat([user.flatten(2), everyone], dim=2)
    return choices.index_select(2, source.flatten()).view(*user.shape, count)


def improve(
    system: System, known: Gains, user: Tensor, passes: int, generator: torch.Generator
) -> Estimate:
    """Take the best of MOVES random changes, again and again; more often in a larger system."""
    utility = known.utility
    size = user.shape[2] * user.shape[3] * math.sqrt(system.users)
    for _ in range(math.ceil(passes * size / 20)):
        tried = estimate(system, known, neighbours(system, user, MOVES, generator), utility)
        best = (tried.value - 1e-9 * torch.arange(MOVES)).argmax(-1)
        draw, start = torch.arange(len(best))[:, None], torch.arange(best.shape[1])
        found = Estimate(*(part[draw, start, ..., best] for part in tried))
        user, utility = found.user, torch.maximum(found.utility, 1e-3 * known.utility)
    return found
