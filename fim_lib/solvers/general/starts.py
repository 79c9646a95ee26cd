"""Allocations for the descent to start from (docs/solvers.md, "Starts" and "Exchange").

Heuristics propose them, on the model's own rows and noise, and only the model ranks the results.
"""

import math
from functools import partial

import torch
from torch import Tensor

from fim_lib.model.metrics import Downlink
from fim_lib.model.physics import Allocation
from fim_lib.model.system import System
from fim_lib.model.tensors import mapped, squared
from fim_lib.solvers.closed_form import moves
from fim_lib.solvers.general import assignment, beams, descent
from fim_lib.solvers.general.assignment import Estimate
from fim_lib.solvers.general.beams import TINY, nulls, unit
from fim_lib.solvers.general.problem import Problem
from fim_lib.solvers.general.variables import has_plain_waves, silenced, with_beams
from fim_lib.solvers.selection import distinct_leaders, joined, leaders, pick, picked

ITERATIONS = 4  # Of the screen.
BIAS = 0.8  # The spread of the log amplitudes by which a start first favours some links.
FAINTEST = 0.03  # An own beam starts between this share of the users' power and half the budget.
JUMPERS = 8  # The most entries that try a jump in one exchange.
OPTIONS = 32  # The most sets of users that the model compares on one subcarrier.
VIOLATION = 10  # What a unit of missing slack costs in that comparison.


def random_starts(system: System, draws: int, count: int, generator: torch.Generator) -> Allocation:
    """Silent allocations, with heights, Φ and own real variables from their whole ranges."""

    def uniform(*shape: int) -> Tensor:
        return torch.rand(1, count, *shape, generator=generator, dtype=torch.float64)

    height = system.morphing_range_wavelengths * uniform(system.antennas)
    assigned = 0 * uniform(system.users, system.subcarriers)
    beam = 0j * uniform(system.users, system.subcarriers, system.antennas)
    scattering = moves.random_scattering(system, count, generator)
    own = {}
    for name, variable in system.variables().items():
        if not variable.beam:  # Independent entries alone would never be all low or all high.
            shape = [system.sizes[dim] for dim in variable.dims]
            common = uniform(*[1] * len(shape))
            fraction = common + (uniform(*shape) - common) * uniform(*[1] * len(shape)).square()
            own[name] = variable.low + (variable.high - variable.low) * fraction
    allocation = system.allocation(height, beam, assigned, scattering, **own)
    return mapped(lambda part: part.expand(draws, *part.shape[1:]), allocation)


def _steered(link: Downlink, user: Tensor, power: Tensor, holds: Tensor) -> Allocation:
    """The closed form's moves of Φ and then of the heights, for links with these powers."""
    system, channels, at = link.system, link.channels, link.allocation
    rows = beams.by_slot(beams.whitened(link), user)
    weight = (power / system.amplifier_efficiency / (squared(rows).sum(-1) + TINY))[..., None]

    def rows_at(allocation: Allocation, like: Downlink) -> Tensor:
        known = {"direct": like.direct, "bs_ris": like.bs_ris}
        return beams.whitened(Downlink(system, channels, allocation, **known))

    if system.has_ris:  # Only what lies along its beam is of use to a user.
        direction = unit(beams.mmse(rows, power) if nulls(system) else rows.conj())
        with torch.enable_grad():
            scattering = at.scattering.clone().requires_grad_()
            moved = beams.by_slot(rows_at(at._replace(scattering=scattering), link), user)
            gain = weight * squared((moved * direction).sum(-1, keepdim=True))
            gradient = descent.gradient_of(gain.sum() + 0 * scattering.real.sum(), scattering)
        gradient = gradient / (gradient.abs().amax((2, 3, 4, 5), keepdim=True) + TINY)
        scattering = moves.move_surface(system, at.scattering, gradient)
        at = at._replace(scattering=moves.laid_out(system, scattering))
    if not system.morphing_range_wavelengths or holds.all():
        return at
    heights = moves.height_grid(system, moves.grid_size(system))
    weight = moves.laid_out(system, beams.by_user(system, weight, user))
    distinct = 1 if has_plain_waves(system) else None  # Of the starts' g and H at one height.
    gains = []
    for height in heights:
        level = at._replace(height=height.expand_as(at.height))
        shared = Downlink(system, channels, mapped(lambda part: part[:, :distinct], level))
        gains.append((weight * squared(rows_at(level, shared))).sum((2, 3)))
    peak = moves.paying_peak(system, heights, torch.stack(gains, dim=-2))
    return at._replace(height=torch.where(holds[..., None], at.height, peak))


def served(link: Downlink, found: Estimate) -> Allocation:
    """`link`'s allocation with an estimate's users, on beams that come near its SINRs."""
    system = link.system
    order = squared(beams.by_slot(link.rows, found.user)).sum(-1).argsort(stable=True)
    user, sinr, power = (part.gather(-1, order) for part in found[:3])
    rows = beams.by_slot(beams.whitened(link), user)
    if nulls(system):
        if system.min_rate:
            power = beams.least_uplink(rows, sinr * (1 + 1e-7))  # Rounding must not miss it.
        beam = beams.scaled(system, rows, unit(beams.mmse(rows, power)), power)
    else:
        beam = beams.superposed(rows, sinr)
    beam = beams.by_user(system, beam, user)
    return link.allocation._replace(beam=beam, assigned=beams.assigned_to(system, user))


def screen(
    problem: Problem,
    at: Allocation,
    survivors: int,
    holds: Tensor,
    generator: torch.Generator,
) -> Allocation:
    """From the silent starts `at`, choose users and steer the surfaces in turn, keeping the best.

    The starts where `holds` (S,) is true keep their heights.
    """
    system = problem.system
    draws, count = at.height.shape[:2]
    holds = holds.expand(draws, -1)
    user = assignment.first_assignments(system, count, generator).expand(draws, -1, -1, -1)
    steers = system.has_ris or system.morphing_range_wavelengths > 0
    iterations = ITERATIONS if steers else 1
    bias = (BIAS * torch.randn(count, *at.assigned.shape[2:], 1, generator=generator)).exp()

    def link_at(at: Allocation) -> Downlink:
        return problem.at(mapped(partial(moves.laid_out, system), at))

    link = link_at(at)
    # Users who are not orthogonal at first would all be dropped before the surface had parted them.
    if steers and nulls(system):
        power = assignment.choose(link, problem.worth, user, 0, generator).power.mean(
            (2, 3), keepdim=True
        )
        link = link_at(_steered(link, user, power * (user < system.users), holds))
    found = assignment.choose(link, problem.worth * (bias if steers else 1), user, 2, generator)
    for iteration in range(iterations):
        if iteration:
            link = link_at(_steered(link, found.user, found.power, holds))
            # In a small system the starts soon meet. Those with unchanged users then fill the gaps.
            changed = assignment.choose(link, problem.worth, found.user, 1, generator)
            same = assignment.choose(link, problem.worth, found.user, 0, generator)
            found = joined([changed, same._replace(value=same.value - 1)])
        keep = round(count * (survivors / count) ** (iteration / (iterations - 1) if steers else 1))
        users = found.user.sort().values.flatten(2)
        height = link.allocation.height.repeat(1, users.shape[1] // holds.shape[1], 1)
        order = distinct_leaders(found.value, users, height, keep)
        found = picked(found, order)
        order = order % holds.shape[1]
        link = link_at(picked(link.allocation, order))
        holds = pick(holds, order)
    return served(link, found)


def with_random_users(link: Downlink, generator: torch.Generator) -> Allocation:
    """`link`'s silent starts, with a random user in every slot."""
    system = link.system
    draws, count = link.allocation.height.shape[:2]
    order = torch.rand(count, system.subcarriers, system.users, generator=generator).argsort()
    user = order[..., : system.users_per_subcarrier].expand(draws, -1, -1, -1)
    return served(link, assignment.choose(link, 1.0, user, 0, generator))


def with_own_beams(link: Downlink, generator: torch.Generator) -> Allocation:
    """Give a system's own beams random powers, and point them at the users or away from them."""
    system, at = link.system, link.allocation
    draws, count = at.height.shape[:2]
    rows = unit(beams.whitened(link).transpose(2, 3))
    least = FAINTEST * squared(at.beam).sum((2, 4)).mean(-1) + TINY
    most = system.total_budget_w / system.subcarriers / 2
    for name, variable in system.variables().items():
        if not variable.beam:
            continue
        shape = getattr(at, name).shape[1:]
        direction = torch.randn(shape, generator=generator, dtype=torch.cdouble).expand(
            draws, *shape
        )
        if variable.dims == ("subcarrier", "antenna"):
            towards = (beams.matched(rows) * (at.assigned.mT[..., None] + FAINTEST)).sum(3)
            away = beams.sparing(direction[..., None, :], rows, 1e6 * at.assigned.mT)[..., 0, :]
            direction = torch.where(torch.arange(count)[:, None, None] % 4 < 2, towards, away)
        power = least * (most / least) ** torch.rand(count, generator=generator, dtype=least.dtype)
        amplitude = power.sqrt().view(draws, count, *[1] * len(variable.dims))
        at = at._replace(**{name: amplitude * unit(direction)})
    return at


def reassigned(problem: Problem, at: Allocation, generator: torch.Generator) -> Allocation:
    """Let the model choose, for one subcarrier after another, among simple changes of its users.

    One slot may be refilled or emptied. The beams are then MMSE filters against the
    users who are served, or against all, or those that were there.
    """
    system = problem.system
    silent = problem.at(silenced(system, at))
    user = beams.in_slots(system, silent.rows, at.assigned)
    slots = torch.arange(user.shape[-1])
    everyone = range(system.users + 1)
    sets = [user.where(slots != slot, who) for slot in slots for who in everyone]
    some = torch.randperm(len(sets), generator=generator)[:OPTIONS]
    chosen = torch.stack([beams.assigned_to(system, sets[index]).mT for index in some])

    rows = beams.whitened(silent).transpose(2, 3)
    total = squared(at.beam).sum((2, 4))
    total = total.maximum(total.mean(-1, keepdim=True))[..., None]
    power = chosen * total / chosen.sum(-1, keepdim=True).clamp(min=1)
    filters = [beams.mmse(rows, uplink) for uplink in (power, total.expand(rows.shape[:-1]))]
    fresh = [(unit(one) * power.sqrt()[..., None]).transpose(3, 4) for one in filters]
    stay = torch.where(at.assigned[..., None] > 0, at.beam, fresh[1])
    beam = torch.cat([at.beam[None], *fresh, stay])
    assigned = torch.cat([at.assigned[None], *[chosen.mT] * 3])

    handicap = 1e-9 * torch.arange(len(beam))[:, None, None]  # So that a tie changes nothing.
    for here in torch.eye(system.subcarriers, dtype=torch.bool):
        tried = mapped(lambda part: part.expand(len(beam), *part.shape), at)._replace(
            beam=torch.where(here[:, None], beam, at.beam),
            assigned=torch.where(here, assigned, at.assigned),
        )
        values, slack = problem.judge(with_beams(silent, tried))
        merit = values.amin(-1) + VIOLATION * slack.clamp(max=0).sum(-1) - handicap
        best = merit.nan_to_num(-math.inf).argmax(0)[None, ..., None, None]
        at = at._replace(
            beam=tried.beam.take_along_dim(best[..., None], 0)[0],
            assigned=tried.assigned.take_along_dim(best, 0)[0],
        )
    return at


def jumps(
    problem: Problem, user: Tensor, state: descent.Descent, count: int, generator: torch.Generator
) -> Allocation:
    """The `count` best moves of one height, or own real number, to a place well away from its own."""
    variables = problem.variables
    grid = torch.linspace(0, 1, max(moves.grid_size(problem.system), 9), dtype=torch.float64)
    places = variables.split(torch.arange(state.x.shape[-1])[None, None])
    entries = [(name, place) for name in variables.bounded for place in places[name].flatten()]
    user = user.expand(-1, len(grid), -1, -1)
    found = []
    for entry in torch.randperm(len(entries), generator=generator)[:JUMPERS]:
        name, place = entries[entry]
        x = state.x.repeat(1, len(grid), 1)
        x[..., place] = variables.number_at(name, grid)
        merit = descent.lagrangian(*problem.measure(user, x), state)[0]
        distance = (grid - variables.fraction(name, state.x[..., place])).abs()
        merit = merit.where(distance > grid[1], -1e300)
        best = leaders(merit, 1)
        found.append((pick(x, best), pick(merit, best)))
    x, merit = (torch.cat(parts, dim=1) for parts in zip(*found, strict=True))
    x = pick(x, leaders(merit, count))
    return problem.link(user[:, :1].expand(-1, x.shape[1], -1, -1), x).allocation
