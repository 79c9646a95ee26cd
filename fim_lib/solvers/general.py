"""The solver for minimum rates and SDMA, where the closed form is only a start."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fim_lib.model.metrics import score
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System
from fim_lib.solvers import assignment, descent, refine, search, sweeps
from fim_lib.solvers.search import choose, leaders, pick

# How many starts take each sweep, each round of descent, and each round after a change of users.
SCREEN = (24, 24, 16, 12)
REFINE = (8, 8, 4, 3, 2)
EXCHANGE = (5, 5, 3, 2, 1, 1, 1, 1, 1, 1)
PASSES = (4, 2)


def better_of(system: System, channels: Channels, first: Allocation, second: Allocation) -> Allocation:
    """Per draw, the feasible allocation of higher EE, or else the one nearer to feasible."""

    def standing(allocation: Allocation) -> Tensor:
        metrics = score(system, channels, allocation)
        lack = (1 - metrics.rate.sum(-1) / (system.min_rate or 1)).clamp(min=0).mean(-1)
        rank = torch.where(metrics.feasible, metrics.energy_efficiency, -metrics.violation.sum(-1) - lack)
        return rank.nan_to_num(-math.inf)

    wins = standing(second) > standing(first)
    return Allocation(*(choose(wins, new, old) for new, old in zip(second, first, strict=True)))


def screen(
    system: System, channels: Channels, closed: Allocation, sizes: Sequence[int], generator: torch.Generator
) -> refine.Start:
    """Alternate assignments with the search's moves, from `closed` and from random surfaces."""
    grid = sweeps.make_grid(system, channels, sweeps.grid_size(system))
    draws, first = len(closed.height), torch.arange(sizes[0])[None] == 0
    height = torch.rand(1, sizes[0], system.antennas, generator=generator, dtype=torch.float64)
    height = choose(first, closed.height, height * system.morphing_range_wavelengths)
    scattering = choose(first, closed.scattering, search.random_scattering(system, sizes[0], generator))
    user = assignment.first_assignments(system, sizes[0], generator).expand(draws, -1, -1, -1)
    for sweep, keep in enumerate(sizes[1:]):
        links = sweeps.links_at(system, channels, height, scattering)
        scene = assignment.look(system, links, height)
        found = assignment.improve(system, scene, user, PASSES[sweep > 0], generator)
        traits = search.traits(found.user.sort(2).values.flatten(2), height)
        order = search.distinct_leaders(found.value, traits, keep)
        height, scattering = pick(height, order), pick(scattering, order)
        links = sweeps.Links(*(pick(part, order) for part in links))
        user, sinr, power = (pick(part, order) for part in found[:3])
        if sweep == len(sizes) - 2:
            break
        holder = user.clamp(max=system.users - 1)
        weight = power / (system.amplifier_efficiency * links.gain.gather(2, holder) + 1e-100)
        slots = list(zip(holder.unbind(2), weight.unbind(2), strict=True))
        if system.ris != "none":
            pulls = [sweeps.surface_gradient(system, channels, links, *slot) for slot in slots]
            scattering = sweeps.move_surface(system, scattering, torch.stack(pulls).sum(0), torch.ones(1, 1))
        if system.morphing_range_wavelengths:
            scores = [sweeps.height_scores(system, channels, grid, scattering, *slot) for slot in slots]
            height = sweeps.best_heights(system, grid, torch.stack(scores).sum(0))
    return refine.make_start(system, height, scattering, links.rows, user, sinr, power)


def exchanges(
    system: System, channels: Channels, start: refine.Start, count: int, generator: torch.Generator
) -> refine.Start:
    """The `count` most promising assignments next to that of `start`, at its surfaces."""
    links = sweeps.links_at(system, channels, start.height, start.scattering)
    scene = assignment.look(system, links, start.height)
    near = assignment.neighbours(system, start.user, 8 * assignment.MOVES, generator)
    own = assignment.estimate(system, scene, near[..., :1], 0.9 * scene.efficiency)
    tried = assignment.estimate(system, scene, near, own.efficiency[..., 0])
    user, sinr, power, _, value = (part[:, 0].movedim(-1, 1) for part in tried)
    value[:, 0] = 1e3
    order = search.distinct_leaders(value, user.sort(2).values.flatten(2), count)
    chosen = (pick(part, order) for part in (user, sinr, power))
    return refine.make_start(system, start.height, start.scattering, links.rows, *chosen)


def polish(
    system: System, channels: Channels, start: refine.Start, sizes: Sequence[int], best: Allocation
) -> tuple[refine.Start, Allocation]:
    """Descend, keeping the best `sizes` in turn. Returns where the last one ends, and the best met."""
    state = descent.begin(start.height.new_zeros(*start.user.shape[:2], refine.variables(system)))

    def only(order: Tensor) -> refine.Start:
        return refine.Start(*(pick(part, order) for part in start))

    for keep in [*sizes[1:], 0]:
        state = descent.descend(refine.problem(system, channels, start), state)
        if keep < state.x.shape[1]:
            top = leaders(state.standing, 1)
            found = refine.allocation_at(system, channels, only(top), pick(state.best, top))
            best = better_of(system, channels, best, found)
            order = leaders(state.merit, max(keep, 1))
            start, state = only(order), descent.Descent(*(pick(part, order) for part in state))
    end = refine.allocation_at(system, channels, start, state.x)
    return start._replace(height=end.height, scattering=end.scattering), best


def general(system: System, channels: Channels, closed: Allocation, effort: float) -> Allocation:
    """The best allocation found, with S = 1. `closed` is the optimum without rates or sharing."""
    if system.users_per_subcarrier == 1:
        system = system.replace(access="oma")
    best = closed
    if system.access != "oma" and system.min_rate and system.users <= system.subcarriers:
        best = general(system.replace(access="oma"), channels, closed, effort)
    generator = torch.Generator().manual_seed(0)
    sizes, first, second = (search.scaled(plan, effort) for plan in (SCREEN, REFINE, EXCHANGE))
    start = screen(system, channels, closed, [*sizes, first[0]], generator)
    start, best = polish(system, channels, start, first, best)
    start = exchanges(system, channels, start, second[0], generator)
    return polish(system, channels, start, second, best)[1]
