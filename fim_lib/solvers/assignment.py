"""Who shares each subcarrier: a local search on a quick estimate of EE (see docs/solvers.md).

A subcarrier has L slots, and `user` (D, S, L, N) names the user in each; U marks an empty slot.
Inside this module a last axis holds the C assignments that are being compared.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fim_lib.model.system import System
from fim_lib.model.tensors import product, squared
from fim_lib.solvers.moves import Links, gain_weights

MOVES = 32


class Estimate(NamedTuple):
    """An assignment, and what it would roughly give."""

    user: Tensor  # (D, S, L, N)
    sinr: Tensor  # (D, S, L, N)
    power: Tensor  # (D, S, L, N), the part of the subcarrier's power that is due to this link, in W
    efficiency: Tensor  # (D, S)
    value: Tensor  # (D, S), log EE less penalties for what is infeasible


class Scene(NamedTuple):
    """What the estimate knows of the channels. User U, who fills empty slots, has no channel."""

    gain: Tensor  # (D, S, U + 1, N, 1)
    overlap: Tensor | None  # (D, S, (U + 1)², N, 1), inner products of the unit rows, for SDMA
    circuit_w: Tensor  # (D, S, 1)
    efficiency: Tensor  # (D, S), of the closed form


def look(system: System, links: Links, height: Tensor) -> Scene:
    """The scene at one choice of heights and surface."""
    gain, overlap = links.gain.clamp(min=1e-100), None
    if system.access == "sdma":
        unit = (links.rows * gain.rsqrt()[..., None]).transpose(2, 3)
        overlap = pad(product(unit, unit.mH), (0, 1, 0, 1)).flatten(-2).mT[..., None]
    efficiency, _ = gain_weights(system, gain.amax(2), height)
    gain = pad(gain, (0, 0, 0, 1), value=1e-100)[..., None]
    return Scene(gain, overlap, system.circuit_power(height)[..., None], efficiency)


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


def estimate(system: System, scene: Scene, user: Tensor, efficiency: Tensor) -> Estimate:
    """Score assignments (D, S, L, N, C) by water-filling at the level that `efficiency` sets.

    A user's minimum rate is divided among its slots. SDMA is taken as zero-forcing, and NOMA as
    superposition on scalar channels, in which all but the strongest get just their minimum.
    """
    gain, used = _lookup(scene.gain, user), user < system.users
    superposed = system.access.startswith("noma")
    free = used & (gain == gain.amax(2, keepdim=True)) if superposed else used
    share = torch.add(used.to(gain), free, alpha=2)
    held = gain.new_zeros(*user.shape[:2], system.users + 1, user.shape[-1])
    held.scatter_add_(2, user.flatten(2, 3), share.flatten(2, 3))
    owed = share / held.gather(2, user.flatten(2, 3)).view_as(share).clamp(min=1)
    owed = owed * min(system.min_rate * math.log(2), 100)  # nats

    if superposed:
        loudness = (owed[:, :, None] * (gain[:, :, None] < gain[:, :, :, None])).sum(3).exp()
        gain = gain / loudness
    elif scene.overlap is not None:
        gain = gain * _kept_by_zero_forcing(system, scene.overlap, user)
    least = owed.expm1() / gain
    level = system.amplifier_efficiency / (math.log(2) * efficiency.clamp(min=1e-100))
    extra = (level[..., None, None, None] - 1 / gain - least).clamp(min=0) * free
    needed = budgeted(system, least)
    room = (system.max_power_w - needed).clamp(min=0)
    power = least + extra * (room / (budgeted(system, extra) + 1e-100)).clamp(max=1)

    sinr = heard = power * gain
    residual = system.sic_residual if system.access == "noma" else 1.0
    if superposed and residual:
        heard = sinr / (1 + residual * sinr * (loudness - 1))
    total_w = scene.circuit_w + power.sum((2, 3)) / system.amplifier_efficiency
    efficiency = heard.log1p().sum((2, 3)) / (math.log(2) * total_w)
    value = (efficiency + 1e-300).log()
    value -= 3 * (needed / system.max_power_w).clamp(min=1).log().sum((2, 3))
    if system.min_rate:
        value -= 1e4 * (held[:, :, :-1] == 0).sum(2)
    for shift in range(1, user.shape[2]):
        twice = (user[:, :, shift:] == user[:, :, :-shift]) & used[:, :, shift:]
        value -= 1e8 * twice.sum((2, 3))
    return Estimate(user, sinr, power, efficiency, value)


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
    system: System, scene: Scene, user: Tensor, passes: int, generator: torch.Generator
) -> Estimate:
    """Take the best of MOVES random changes, again and again; more often in a larger system."""
    efficiency = 0.9 * scene.efficiency
    size = user.shape[2] * user.shape[3] * math.sqrt(system.users)
    for _ in range(math.ceil(passes * size / 20)):
        tried = estimate(system, scene, neighbours(system, user, MOVES, generator), efficiency)
        best = (tried.value - 1e-9 * torch.arange(MOVES)).argmax(-1)
        draw, start = torch.arange(len(best))[:, None], torch.arange(best.shape[1])
        found = Estimate(*(part[draw, start, ..., best] for part in tried))
        user, efficiency = found.user, torch.maximum(found.efficiency, 1e-3 * scene.efficiency)
    return found
