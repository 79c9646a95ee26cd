"""Who shares each subcarrier: a local search on a quick estimate (see docs/solvers.md, "Users").

The estimate only proposes starts, and the model ranks what becomes of them. Slots are as in
beams.py. Inside this module a last axis holds the C assignments that are being compared, so a
slot's quantities are (D, S, N, L, C). Rates are in nats.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fim_lib.model.metrics import Downlink
from fim_lib.model.system import System
from fim_lib.model.tensors import mapped, product, squared
from fim_lib.solvers.closed_form import water_fill
from fim_lib.solvers.general.beams import budgeted, by_slot, nulls, whitened
from fim_lib.solvers.selection import seeded

AT_TARGET = ("transmit_power", "max_min_rate")  # Under these, no user exceeds its target rate.
MOVES = 32  # The changes that one pass compares.
SMALL = 1e-18  # Stands for zero where it divides; its square still fits single precision.
OVERLOAD = (
    3  # The log utility lost for each factor e over a budget, which is more than it can gain.
)
UNSERVED = 100  # The log utility lost for a user who is owed a rate and has no slot.
PASSES = 0.2  # In one sweep of the search, for each slot and √U.
LONG_SEARCH = 8  # The sweeps of a search that is not followed by another.
WMMSE_ITERATIONS = 12  # Times √U; after these, the descent does better.


class Estimate(NamedTuple):
    """An assignment, and what it would roughly give."""

    user: Tensor  # (D, S, N, L)
    sinr: Tensor  # (D, S, N, L)
    power: Tensor  # (D, S, N, L), the part of the subcarrier's power that is due to this link, in W
    utility: Tensor  # (D, S)
    value: Tensor  # (D, S), the log utility less the penalties


class Gains(NamedTuple):
    """What the estimate knows of the channels. User U, who fills empty slots, has no channel."""

    gain: Tensor  # (D, S, N, U + 1, 1)
    overlap: Tensor  # (D, S, N, (U + 1)², 1), inner products of the unit rows, for SDMA
    circuit_w: Tensor  # (D, S, 1)
    utility: Tensor  # (D, S), a guess at the best, which sets the water level


def _per_user(system: System, values: float | tuple[float, ...]) -> Tensor:
    return pad(torch.tensor(values, dtype=torch.float64).expand(system.users), (0, 1))


def gains(system: System, rows: Tensor, height: Tensor) -> Gains:
    """The gains of `rows` (D, S, U, N, M)."""
    rows = rows.transpose(2, 3)
    gain = squared(rows).sum(-1).clamp(min=SMALL)
    overlap = gain.new_zeros(*gain.shape[:2], 0)
    if nulls(system):
        unit = rows * gain.rsqrt()[..., None]
        overlap = pad(product(unit, unit.mH), (0, 1, 0, 1)).flatten(-2)[..., None]
        if system.users_per_subcarrier == 2:
            overlap = squared(overlap)
    weight = _per_user(system, system.user_weights or 1.0)
    circuit_w = system.circuit_power(height)
    if system.objective == "max_min_rate":
        power = system.total_budget_w / system.subcarriers
        guess = (1 + power * gain.mean(-1)).log2().sum(-1) / weight.sum()
    else:
        guess = 0.9 * weight.max() * water_fill(system, gain.amax(-1), circuit_w)[1]
    return Gains(pad(gain, (0, 1), value=SMALL)[..., None], overlap, circuit_w[..., None], guess)


def _lookup(table: Tensor, index: Tensor) -> Tensor:
    return table[..., 0].gather(3, index.flatten(3)).view(index.shape)


def _kept_by_zero_forcing(system: System, overlap: Tensor, user: Tensor) -> Tensor:
    """The share of each link's gain that is orthogonal to the others on its subcarrier."""
    slots = user.shape[3]
    if slots == 2:
        pair = user[:, :, :, :1] * (system.users + 1) + user[:, :, :, 1:]
        return (1 - _lookup(overlap, pair)).clamp(min=1e-6)
    pairs = user[:, :, :, :, None] * (system.users + 1) + user[:, :, :, None]
    gram = _lookup(overlap, pairs).movedim(-1, 3)
    gram.diagonal(dim1=-2, dim2=-1).fill_(1 + 10 * torch.finfo(gram.dtype).eps)
    return 1 / torch.linalg.inv_ex(gram)[0].diagonal(dim1=-2, dim2=-1).abs().mT


def _superposing(gain: Tensor, weight: Tensor, power: Tensor) -> tuple[Tensor, Tensor]:
    """The link that gains most from `power`, and the nats at which a stronger one gains as much."""
    rate = weight * (gain * power).log1p()
    free = rate == rate.amax(3, keepdim=True)
    its_gain = (gain * free).amax(3, keepdim=True)
    its_weight = (weight * free).amax(3, keepdim=True)
    crossing = (weight / its_gain - its_weight / gain) / (its_weight - weight).clamp(min=SMALL)
    return free, (gain * crossing.clamp(min=0).minimum(power) * (weight < its_weight)).log1p()


def _owed(
    system: System, user: Tensor, target: Tensor, gain: Tensor, free: Tensor
) -> tuple[Tensor, Tensor]:
    """Each slot's part of its user's `target` rate, and how many users with a target have no slot."""
    index = user.flatten(2, 3)
    used = (user < system.users).to(gain)

    def per_user(values: Tensor) -> Tensor:
        empty = gain.new_zeros(*user.shape[:2], system.users + 1, user.shape[-1])
        return empty.scatter_add_(2, index, values.flatten(2, 3))

    def per_slot(values: Tensor) -> Tensor:
        return values.gather(2, index).view_as(gain)

    share = torch.add(used, free, alpha=2)  # A free link takes three times a superposed one's part.
    held = per_user(share)
    owed = share * per_slot(target * math.log(2) / held.clamp(min=1))
    if system.objective in AT_TARGET:  # Water-filling: a user's better links carry more.
        nats = gain.log() * used
        owed += nats - per_slot(per_user(nats) / per_user(used).clamp(min=1))
    return owed.clamp(0, 40), ((held == 0) & (target > 0)).sum(2)


def _water_level(system: System, efficiency: Tensor) -> Tensor:
    """Dinkelbach's level in W, up to which power raises this EE."""
    return system.amplifier_efficiency / (math.log(2) * efficiency + SMALL)


def _with_spare_power(
    system: System, floor: Tensor, weight: Tensor, load: Tensor, level: Tensor
) -> Tensor:
    """Water-filling above `floor`, to the EE's `level` or until the budget is used."""
    room = system.max_power_w * (1 - load).clamp(min=0)
    if system.objective == "sum_rate":
        level = (room + budgeted(system, floor * (weight > 0))) / (budgeted(system, weight) + SMALL)
    extra = (level * weight - floor).clamp(min=0)
    return extra * (room / (budgeted(system, extra) + SMALL)).clamp(max=1)


def _utility(system: System, rate: Tensor, power: Tensor, circuit_w: Tensor) -> Tensor:
    """The utility of the slots' weighted rates and powers."""
    total_w = power.sum((2, 3)) + SMALL**2
    if system.objective == "transmit_power":
        return 1 / total_w
    bits = rate.sum((2, 3)) / math.log(2)
    if system.objective == "energy_efficiency":
        return bits / (circuit_w + total_w / system.amplifier_efficiency)
    return bits


def estimate(system: System, known: Gains, user: Tensor) -> Estimate:
    """Score assignments, with SDMA as zero-forcing, and NOMA as superposition on scalar channels.

    Max-min rates are taken as targets at the guessed utility.
    """
    used = user < system.users
    gain = _lookup(known.gain, user)
    weights = _per_user(system, system.user_weights or 1.0).to(gain)
    weight = weights[user] if system.user_weights else used.to(gain)
    guess = known.utility.clamp(min=SMALL)[..., None, None, None]
    level = _water_level(system, guess)
    superposed = user.shape[3] > 1 and not nulls(system)

    # 1. The free links, which take any spare power: all, or under NOMA one on each subcarrier.
    free = used
    nats = gain.new_zeros(()).expand_as(gain)
    if nulls(system):
        gain = gain * _kept_by_zero_forcing(system, known.overlap, user)
    elif superposed and system.user_weights and system.objective not in AT_TARGET:
        typical = level if system.objective == "energy_efficiency" else math.inf * level
        free, nats = _superposing(gain, weight, typical.clamp(max=system.max_power_w))
    elif superposed:
        free = used & (gain == gain.amax(3, keepdim=True))

    # 2. The rates that are owed, and their power. A weaker stream must drown the stronger ones.
    target = _per_user(system, system.min_rate).to(gain)[:, None]
    if system.objective == "max_min_rate":
        target = target.maximum(guess[..., 0] * weights[:, None])
    penalty = gain.new_zeros(())
    if target.any():
        owed, unserved = _owed(system, user, target, gain, free)
        nats = nats.maximum(owed)
        penalty = UNSERVED * unserved
    if superposed:
        weaker = gain[:, :, :, None] < gain[:, :, :, :, None]
        loudness = (nats[:, :, :, None] * weaker).sum(4).exp()
        gain = gain / loudness
    sinr = nats.expm1()
    power = sinr / gain
    load = budgeted(system, power) / system.max_power_w

    # 3. The spare power.
    if system.objective not in AT_TARGET:
        floor = 1 / gain + power
        if superposed and system.user_weights:
            floor = floor + (power[:, :, :, :, None] * weaker).sum(3)
        extra = _with_spare_power(system, floor, weight * free, load, level)
        sinr = sinr + (1 + sinr) * extra / floor
        power = power + extra

    # 4. The value.
    heard = sinr
    if system.objective == "max_min_rate":  # The mean rate that the whole budget would give.
        boost = system.total_budget_w / (power.sum((2, 3), keepdim=True) + SMALL**2)
        heard = torch.where(free, boost * sinr, sinr)
        weight = used / weights.sum()
    else:
        penalty = penalty + OVERLOAD * load.clamp(min=1).log().sum((2, 3))
    residual = system.sic_residual if system.multiple_access.cancels else 1.0
    if superposed and residual:
        heard = heard / (1 + residual * heard * (loudness - 1))
    utility = _utility(system, weight * heard.log1p(), power, known.circuit_w)
    value = ((utility + SMALL**2).log() - penalty).nan_to_num(-1 / SMALL)
    for shift in range(1, user.shape[3]):
        twice = (user[:, :, :, shift:] == user[:, :, :, :-shift]) & used[:, :, :, shift:]
        value.masked_fill_(twice.flatten(2, 3).any(2), -1 / SMALL**2)
    return Estimate(user, sinr, power, utility, value)


def _wmmse(system: System, rows: Tensor, known: Gains, user: Tensor, scale: Tensor) -> Estimate:
    """WMMSE (Shi et al., 2011) with a slot for everyone, where powers that vanish do the choosing.

    Beam u is √scale_u times an MMSE filter, at first the matched one. Only the Gram matrix is used.
    """
    rows = rows.to(torch.cfloat)
    gram = rows @ rows.mH
    weight = _per_user(system, system.user_weights or 1.0).float()[user]
    utility = known.utility.float()
    slope = weight  # What each link adds to the rate's slope in the log of all the power.
    for iteration in range(round(WMMSE_ITERATIONS * math.sqrt(system.users))):
        level = system.max_power_w / (budgeted(system, slope) + SMALL)
        if system.objective == "energy_efficiency":
            level = level.minimum(_water_level(system, utility)[..., None, None])
        uplink = level * slope
        matrix = torch.eye(system.users) + (iteration > 0) * uplink[..., None] * gram
        filters, _ = torch.linalg.inv_ex(matrix)
        heard = gram @ filters
        power = scale * (filters.conj() * heard).real.sum(-2).abs()
        scale = scale * uplink.sum(-1, keepdim=True) / (power.sum(-1, keepdim=True) + SMALL)
        received = squared(heard) * scale[..., None, :]
        own = received.diagonal(dim1=-2, dim2=-1)
        sinr = own / (1 + (received * (1 - torch.eye(system.users))).sum(-1))
        slope = (weight * sinr / (1 + received.sum(-1))).nan_to_num(0, 0, 0).clamp(min=SMALL)
        scale = weight * (1 + sinr) * slope
        utility = _utility(system, weight * sinr.log1p(), uplink, known.circuit_w[..., 0].float())
    return Estimate(
        user,
        sinr.double(),
        uplink.double(),
        utility,
        (utility + SMALL).log().nan_to_num(-1 / SMALL),
    )


def bytes_per_start(system: System) -> int:
    """Roughly the working memory of `improve`."""
    return 40 * (MOVES * system.users_per_subcarrier**2 + system.users**2) * system.subcarriers


def has_slots_for_all(system: System) -> bool:
    """Whether SDMA may serve every user on every subcarrier."""
    return nulls(system) and system.users_per_subcarrier == system.users


def first_assignments(system: System, starts: int, generator: torch.Generator) -> Tensor:
    """Random assignments (1, S, N, L) that give as many users as possible one slot each."""
    slots = system.users_per_subcarrier * system.subcarriers
    order = torch.rand(1, starts, system.users, generator=generator).argsort(-1)
    if has_slots_for_all(system):
        return order[:, :, None].expand(-1, -1, system.subcarriers, -1)
    filled = pad(order, (0, slots - system.users), value=system.users)
    return filled.unflatten(-1, (-1, system.subcarriers)).mT


def neighbours(system: System, user: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """`user` and `count` − 1 random changes to it, (D, S, N, L, C).

    A change refills a slot, swaps two, moves a user and refills its slot, or swaps two subcarriers.
    """
    slots, width = user.shape[2] * user.shape[3], user.shape[3]
    first, second = torch.randint(slots, (2, count), generator=generator)
    fresh = slots + torch.randint(system.users + 1, (count,), generator=generator)
    kind = torch.randint(8, (count,), generator=generator)
    slot = torch.arange(slots)[:, None]
    source = torch.where((slot == second) & (kind >= 3), first, slot)
    source = torch.where(slot == first, torch.where(kind >= 5, second, fresh), source)
    apart = (second // width - first // width) * width
    across = (slot // width == first // width).long() - (slot // width == second // width).long()
    source = torch.where(kind == 7, slot + apart * across, source)
    source[:, 0] = slot[:, 0]
    everyone = torch.arange(system.users + 1).expand(*user.shape[:2], -1)
    choices = torch.cat([user.flatten(2), everyone], dim=2)
    return choices.gather(2, source.flatten().expand(*user.shape[:2], -1)).view(*user.shape, count)


def _improved(
    system: System, known: Gains, user: Tensor, sweeps: int, generator: torch.Generator
) -> Estimate:
    """Take the best of MOVES random changes, again and again, in single precision for speed."""
    quick = mapped(lambda part: part.to(torch.cfloat if part.is_complex() else torch.float), known)
    handicap = 1e-5 * torch.arange(MOVES)  # Rounding must not decide a tie.
    for _ in range(math.ceil(sweeps * PASSES * user[0, 0].numel() * math.sqrt(system.users))):
        tried = estimate(system, quick, neighbours(system, user, MOVES, generator))
        best = (tried.value - handicap).argmax(-1, keepdim=True)
        user = tried.user.take_along_dim(best[:, :, None, None], -1)[..., 0]
        utility = tried.utility.gather(-1, best)[..., 0].nan_to_num()
        quick = quick._replace(utility=utility.maximum(1e-3 * known.utility.float()))
    found = estimate(system, known._replace(utility=quick.utility.double()), user[..., None])
    return mapped(lambda part: part[..., 0], found)


def choose(
    link: Downlink, bias: Tensor | float, user: Tensor, sweeps: int, generator: torch.Generator
) -> Estimate:
    """Users and powers for `link`'s rows, times `bias`, searching from `user`."""
    system = link.system
    rows = whitened(link) * bias
    height = link.allocation.height
    if has_slots_for_all(system) and not system.min_rate and system.objective not in AT_TARGET:
        favour = (torch.randn(user.shape[1:], generator=generator)).exp()
        favour[0] = 1
        return _wmmse(system, by_slot(rows, user), gains(system, rows, height), user, favour)
    return _improved(system, gains(system, rows, height), user, sweeps, generator)


def best_for(link: Downlink) -> Estimate:
    """The best assignment that a long search finds for `link`'s rows, with zero-forcing's powers."""
    system = link.system
    generator = seeded()
    user = first_assignments(system, 1, generator).expand(len(link.rows), -1, -1, -1)
    known = gains(system, whitened(link), link.allocation.height)
    return _improved(system, known, user, LONG_SEARCH, generator)
