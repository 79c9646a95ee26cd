"""The general solver's stages, in the order of docs/solvers.md."""

import math
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from fim_lib.model.metrics import Downlink
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System
from fim_lib.model.tensors import mapped
from fim_lib.solvers.closed_form import moves
from fim_lib.solvers.general import assignment, beams, descent, starts
from fim_lib.solvers.general.descent import Descent
from fim_lib.solvers.general.problem import INFEASIBLE, Problem, Record
from fim_lib.solvers.general.variables import is_built_in, silenced
from fim_lib.solvers.selection import joined, leaders, pick, picked, repeated, seeded

SMALL_ARRAY = 32  # With more slots times antennas, the local optima are nearly equal.
SETTLED = 1e-4  # A change of the log utility that is not worth another round.
STRICT = 50.0  # The first penalty in a search that must stay near the feasible set.
STEPS = 4
OSTEPS = 8
RACERS = 12
EXCH = 2
SCREENED = 32


class Plan(NamedTuple):
    """How much work a draw gets."""

    screened: int  # random starts
    racers: int  # starts in the first race
    rivals: int  # starts of each kind in an exchange
    exchanges: int
    steps: int  # of descent in one round
    rounds: int  # the most that the winner gets in the end


def enough_slots(system: System) -> bool:
    """Whether there are slots enough for the users who must have a rate."""
    needed = torch.tensor(system.min_rate).expand(system.users) > 0
    if system.objective == "max_min_rate":
        needed = needed | (torch.tensor(system.user_weights or 1.0) > 0)
    return int(needed.sum()) <= system.users_per_subcarrier * system.subcarriers


def plan_for(system: System, effort: float) -> Plan:
    """The plan is √effort times as wide and as long. Free beams need twice the steps."""
    length = math.sqrt(effort if enough_slots(system) else min(effort, 0.1))
    width = length * min(1, SMALL_ARRAY / (system.users_per_subcarrier * system.antennas))
    return Plan(
        screened=math.ceil(SCREENED * width),
        racers=math.ceil(RACERS * width),
        rivals=math.ceil(3 * width),
        exchanges=round(EXCH * width),
        steps=STEPS if is_built_in(system) else OSTEPS,
        rounds=math.ceil(20 * length),
    )


def copies(system: System, effort: float) -> int:
    """Roughly how many allocations of one draw the model holds at once."""
    plan = plan_for(system, effort)
    options = 1 if is_built_in(system) else starts.OPTIONS
    scenarios = 8 if system.estimation_error else 1
    return plan.screened + plan.racers * max(options, scenarios)


def first_starts(
    system: System, channels: Channels, plan: Plan, generator: torch.Generator
) -> Allocation:
    """Stage 1: the best of the screen and, for another model, as many that nothing has ranked."""
    at = starts.random_starts(system, len(channels.ris_user), plan.screened, generator)
    # With no Φ to tell the starts apart they would all meet, however alike that made the users.
    holds = (torch.arange(plan.screened) % 4 > 0) & (beams.nulls(system) and not system.has_ris)
    if is_built_in(system):
        return starts.screen(system, channels, at, plan.racers, holds, generator)
    count = math.ceil(2 * plan.racers / 3)
    best = starts.screen(system, channels, at, count, holds, generator)
    at = starts.random_starts(system, len(channels.ris_user), count, generator)
    others = starts.screen(system, channels, at, count, torch.arange(count) % 3 > 0, generator)
    return starts.with_own_beams(Downlink(system, channels, joined([best, others])), generator)


def race(problem: Problem, user: Tensor, state: Descent, steps: int) -> tuple[Tensor, Descent]:
    """Stage 2: descend from every start, and drop the worse half after each round."""
    while True:
        state = descent.descend(partial(problem.measure, user), state, steps)
        order = leaders(state.merit, math.ceil(user.shape[1] / 2))
        user = pick(user, order)
        state = picked(state, order)
        if user.shape[1] == 1:
            return user, state


def rivals(
    problem: Problem, user: Tensor, state: Descent, count: int, generator: torch.Generator
) -> Allocation:
    """Stage 3: the winner, and starts that differ from it in the users, in Φ, or in one number."""
    system, channels = problem.system, problem.channels
    winner = problem.link(user, state.x).allocation
    silent = Downlink(system, channels, silenced(system, winner))
    swapped = starts.served(silent, assignment.runners_up(silent, user, count + 1, generator))

    scattering = moves.random_scattering(system, 4 * count, generator)
    redrawn = repeated(silent.allocation, 4 * count)
    redrawn = redrawn._replace(scattering=scattering.expand_as(redrawn.scattering))
    holds = torch.ones(4 * count, dtype=torch.bool)
    redrawn = starts.screen(system, channels, redrawn, count, holds, generator)

    def with_winners_own(other: Allocation) -> Allocation:
        return system.allocation(
            *other[:4],
            **{
                name: getattr(repeated(winner, other.beam.shape[1]), name)
                for name in system.variables()
            },
        )

    found = [winner, with_winners_own(swapped), with_winners_own(redrawn)]
    if not problem.variables.built_in:
        found[2] = starts.reassigned(problem, joined([winner, found[2]]), generator)
    if problem.variables.bounded:
        found.append(starts.jumps(problem, user, state, math.ceil(count / 2), generator))
    return joined(found)


def restored(problem: Problem, user: Tensor, x: Tensor, steps: int) -> Tensor:
    """x after a descent that heeds only the constraints."""
    measure = partial(problem.measure, user, ambition=0.0)
    return descent.descend(measure, descent.begin(x), 3 * steps).x


def finish(problem: Problem, user: Tensor, state: Descent, plan: Plan) -> Tensor:
    """Stage 4: descend until the best feasible value meets the merit. Returns where it has not."""
    tolerance = SETTLED * problem.system.subcarriers
    index = problem.index
    for _ in range(plan.rounds):
        before = state.merit[:, 0]
        state = descent.descend(partial(problem.measure, user), state, plan.steps)
        merit = state.merit[:, 0]
        going = ((merit - before).abs() > tolerance) | (merit > problem.rank + 3 * tolerance)
        if not going.any():
            break
        problem = problem.only(going)
        user = user[going]
        state = mapped(itemgetter(going), state)
    else:
        if (state.merit[:, 0] > problem.rank + 3 * tolerance).any():
            restored(problem, user, state.x, plan.steps)
        lost = (state.merit[:, 0] > problem.rank + 100 * tolerance) | (problem.rank < INFEASIBLE)
        return torch.isin(index, problem.index[lost])
    return index < 0


def search(problem: Problem, user: Tensor, x: Tensor, plan: Plan, penalty: float) -> Tensor:
    """Stages 2 to 4 from the starts `user` and x."""
    generator = seeded(1)
    # Under least power every rate binds, so its multiplier starts near where it will end.
    multiplier = 2.0 * (problem.system.objective == "transmit_power")
    user, state = race(problem, user, descent.begin(x, 0.0, multiplier, penalty), plan.steps)
    for _ in range(plan.exchanges):
        near = rivals(problem, user, state, plan.rivals, generator)
        user, x = problem.variables.encode(problem.channels, near)
        state = descent.begin(x, state.value_weight, state.multiplier, penalty)
        user, state = race(problem, user, state, plan.steps)
    return finish(problem, user, state, plan)


def solve(
    system: System, channels: Channels, effort: float, given: Allocation | None, record: Record
) -> Allocation:
    """The best allocation found for each draw, with S = 1, from `given` as well if there is one."""
    plan = plan_for(system, effort)
    generator = seeded()
    first = first_starts(system, channels, plan, generator)
    problem = Problem(system, channels, first, record)
    if not problem.variables.built_in:  # Every other start gets the users that the model prefers.
        chosen = starts.reassigned(problem, mapped(lambda part: part[:, 1::2], first), generator)
        first = joined([mapped(lambda part: part[:, ::2], first), chosen])
    if given is not None:
        first = joined([*_starts_at(problem, given, generator), first])
    user, x = problem.variables.encode(channels, first)

    lost = search(problem, user, x, plan, descent.PENALTY)
    if lost.any() and enough_slots(system):  # Stage 5: feasibility first.
        rest = problem.only(lost)
        search(rest, user[lost], restored(rest, user[lost], x[lost], plan.steps), plan, STRICT)
    return problem.best


def _starts_at(problem: Problem, given: Allocation, generator: torch.Generator) -> list[Allocation]:
    """Offer a user's allocation, and return it and fresh users at its nearest feasible surfaces."""
    system = problem.system
    link = Downlink(system, problem.channels, given)
    values, slack = problem.assess(link)
    if not system.estimation_error:  # `evaluate`'s tolerance applies, and no margin.
        slack = 0 * slack
    problem.offer(given, values, slack.where(link.metrics().feasible[..., None], math.nan))
    height, scattering = moves.nearest_surfaces(system, given)
    given = given._replace(height=height, scattering=scattering)
    silent = Downlink(system, problem.channels, silenced(system, given))
    return [given, starts.served(silent, assignment.best_for(silent))]
