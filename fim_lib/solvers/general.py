"""The solver for minimum rates and SDMA, where the closed form is only a start."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fim_lib.model.metrics import score
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System
from fim_lib.solvers import assignment, descent, moves, refine, search
from fim_lib.solvers.search import choose, pick

# How many starts take each sweep, each round of descent, and each round after a change of users.
SCREEN = (28, 28, 18, 12)
REFINE = (5, 4, 2)
REFINE_SDMA = (12, 5, 2)  # The sweeps ignore how orthogonal the users are, so more starts go on.
EXCHANGE = (4, 3, 2, 1, 1, 1, 1)


def better_of(system: System, channels: Channels, old: Allocation, new: Allocation) -> Allocation:
    """Per draw, the feasible allocation of higher EE, or else the one nearer to feasible."""

    def standing(allocation: Allocation) -> Tensor:
        metrics = score(system, channels, allocation)
        lack = (1 - metrics.rate.sum(-1) / (system.min_rate or 1)).clamp(min=0).mean(-1)
        distance = metrics.violation.sum(-1) + lack
        rank = torch.where(metrics.feasible, metrics.energy_efficiency, -distance)
        return rank.nan_to_num(-math.inf)

    wins = search.leaders(torch.cat([standing(old), standing(new)], dim=1), 1) == 1
    return Allocation(*(choose(wins, *parts) for parts in zip(new, old, strict=True)))


def screen(
    system: System,
    channels: Channels,
    closed: Allocation,
    sizes: Sequence[int],
    generator: torch.Generator,
) -> refine.Start:
    """Alternate assignments with the search's moves, from `closed` and from random surfaces."""
    grid = moves.make_grid(system, channels, moves.grid_size(system))
    first = torch.arange(sizes[0])[None] == 0
    height = torch.rand(1, sizes[0], system.antennas, generator=generator, dtype=torch.float64)
    height = choose(first, closed.height, height * system.morphing_range_wavelengths)
    scattering = search.random_scattering(system, sizes[0], generator)
    scattering = choose(first, closed.scattering, scattering)
    user = assignment.first_assignments(system, sizes[0], generator).expand(len(height), -1, -1, -1)
    for sweep, keep in enumerate(sizes[1:], start=1):
        links = moves.links_at(system, channels, height, scattering)
        scene = assignment.look(system, links, height)
        found = assignment.improve(system, scene, user, 6 if sweep == 1 else 3, generator)
        traits = search.signature(found.user.sort(2).values.flatten(2), height)
        order = search.distinct_leaders(found.value, traits, keep)
        height, scattering = pick(height, order), pick(scattering, order)
        links = moves.Links(*(pick(part, order) for part in links))
        user, sinr, power = (pick(part, order) for part in found[:3])
        if sweep == len(sizes) - 1:
            break
        holder = user.clamp(max=system.users - 1)
        weight = power / (system.amplifier_efficiency * links.gain.gather(2, holder) + 1e-100)
        slots = list(zip(holder.unbind(2), weight.unbind(2), strict=True))
        if system.has_ris:
            pulls = [moves.surface_gradient(system, channels, links, *slot) for slot in slots]
            scattering = moves.move_surface(system, scattering, torch.stack(pulls).sum(0))
        if system.morphing_range_wavelengths:
            fields = [moves.grid_fields(system, channels, grid, scattering, *s) for s in slots]
            height = moves.best_heights(system, grid, torch.cat(fields, dim=1))
    return refine.make_start(system, height, scattering, links.rows, user, sinr, power)


def exchanges(
    system: System,
    channels: Channels,
    at: Allocation,
    user: Tensor,
    count: int,
    generator: torch.Generator,
) -> refine.Start:
    """`user`, then the most promising assignments next to it, all at the surfaces of `at`."""
    links = moves.links_at(system, channels, at.height, at.scattering)
    scene = assignment.look(system, links, at.height)
    near = assignment.neighbours(system, user, 8 * assignment.MOVES, generator)
    own = assignment.estimate(system, scene, near[..., :1], 0.9 * scene.efficiency)
    tried = assignment.estimate(system, scene, near, own.efficiency[..., 0])
    user, sinr, power, _, value = (part[:, 0].movedim(-1, 1) for part in tried)
    value[:, 0] = 1e3
    order = search.distinct_leaders(value, user.sort(2).values.flatten(2), count)
    chosen = (pick(part, order) for part in (user, sinr, power))
    return refine.make_start(system, at.height, at.scattering, links.rows, *chosen)


def polish(
    system: System, channels: Channels, start: refine.Start, first: Tensor, sizes: Sequence[int]
) -> tuple[refine.Start, descent.Descent]:
    """Descend, keeping the best `sizes` in turn and one in the end. Start 0 has x = `first`."""
    x = first.new_zeros(*start.user.shape[:2], refine.variables(system))
    x[:, :1] = first
    state = descent.begin(x)
    for keep in [*sizes[1:], 1]:
        state = descent.descend(refine.problem(system, channels, start), state)
        order = search.leaders(state.merit, keep)
        start = refine.Start(*(pick(part, order) for part in start))
        state = descent.Descent(*(pick(part, order) for part in state))
    return start, state


def general(system: System, channels: Channels, closed: Allocation, effort: float) -> Allocation:
    """The best allocation found, with S = 1. `closed` is the optimum without rates or sharing."""
    if system.users_per_subcarrier == 1:
        system = system.replace(access="oma")
    generator = torch.Generator().manual_seed(0)
    plans = SCREEN, REFINE_SDMA if system.access == "sdma" else REFINE, EXCHANGE
    sizes, first, second = (search.scaled(plan, effort) for plan in plans)

    start = screen(system, channels, closed, [*sizes, first[0]], generator)
    start, state = polish(system, channels, start, closed.height.new_zeros(()), first)
    found = refine.allocation_at(system, channels, start, state.best)
    best = better_of(system, channels, closed, found)

    reached = refine.allocation_at(system, channels, start, state.x)
    rivals = exchanges(system, channels, reached, start.user, second[0], generator)
    pairs = zip(start, rivals, strict=True)
    start = refine.Start(*(torch.cat([own, others[:, 1:]], dim=1) for own, others in pairs))
    start, state = polish(system, channels, start, state.x, second)
    if system.min_rate:
        state = descent.restore(refine.problem(system, channels, start), state)
    found = refine.allocation_at(system, channels, start, state.best)
    return better_of(system, channels, best, found)
