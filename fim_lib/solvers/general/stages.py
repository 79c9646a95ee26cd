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
from fim_lib.solvers.general.problem import INFEASIBLE, SCENARIOS, Problem, Record
from fim_lib.solvers.general.variables import is_built_in, silenced
from fim_lib.solvers.selection import joined, leaders, pick, picked, repeated, seeded

# The work at an effort of 1. Another model's beams are free, so they take more steps,
# and STEPS more if it has variables of its own.
SCREENED = 32
RACERS = 12
RIVALS = 4
STEPS = 4
FREE_STEPS = 10
ROUNDS = 20

SERVED = 2.0  # The rate in bit/s/Hz at which some of another model's starts serve everyone.
SMALL_ARRAY = 32  # With more slots times antennas than this, the local optima are nearly equal.
WORTH_AN_EXCHANGE = 1e-3  # A gain in log utility after which a draw gets another exchange.
SETTLED = 1e-4  # A change in log utility that is not worth another round.
LOST = 1e-2  # How far the best feasible log utility may end below the merit.
TIGHTENING = 1.5  # The penalty's further factor in each of the last rounds.
PENALTY = 2.0  # On violations, at first. A low one lets a start cross to a better region.
STRICT_PENALTY = 500.0  # The same, in a search that must stay near the feasible set.


class Plan(NamedTuple):
    """How much work a draw gets."""

    screened: int  # random starts
    racers: int  # starts in the first race
    rivals: int  # redrawn starts in an exchange
    exchanges: int  # the fewest; a draw that gains gets up to three times as many
    steps: int  # of descent in one round
    rounds: int  # the most that the winner gets in the end


def enough_slots(system: System) -> bool:
    """Whether there are slots enough for the users who must have a rate."""
    needed = torch.tensor(system.min_rate).expand(system.users) > 0
    if system.objective == "max_min_rate":
        needed = needed | (torch.tensor(system.user_weights or 1.0) > 0)
    return int(needed.sum()) <= system.users_per_subcarrier * system.subcarriers


def plan_for(system: System, effort: float) -> Plan:
    """The plan is √effort times as wide and as long. A hopeless problem gets a short one."""
    length = math.sqrt(effort if enough_slots(system) else min(effort, 0.1))
    width = length * min(1, SMALL_ARRAY / (system.users_per_subcarrier * system.antennas))
    steps = STEPS if is_built_in(system) else FREE_STEPS + STEPS * bool(system.variables())
    return Plan(
        screened=math.ceil(SCREENED * width),
        racers=math.ceil(RACERS * width),
        rivals=math.ceil(RIVALS * width),
        exchanges=math.floor(width + 0.5),
        steps=min(steps, math.ceil(ROUNDS * length)),
        rounds=math.ceil(ROUNDS * length),
    )


def copies(system: System, effort: float) -> int:
    """Roughly how many allocations of one draw the model holds at once."""
    plan = plan_for(system, effort)
    options = 1 if is_built_in(system) else starts.OPTIONS // 2
    scenarios = SCENARIOS // 3 if system.estimation_error else 1
    return plan.screened + plan.racers * max(options, scenarios)


def serving_all(problem: Problem) -> Problem:
    """A view in which the screen owes every useful receiver a rate, which the model may need."""
    useful = (problem.worth == 1).any(3).flatten(1).any(0)
    owed = torch.tensor(problem.system.min_rate).maximum(SERVED * useful)
    return problem.guided_by(min_rate=tuple(owed.tolist()))


def first_starts(problem: Problem, plan: Plan, generator: torch.Generator) -> Allocation:
    """Stage 1: the best of the screen and, for another model, more that nothing has ranked."""
    system = problem.system
    draws = len(problem.index)
    at = starts.random_starts(system, draws, plan.screened, generator)
    # With no Φ to tell the starts apart they would all meet, however alike that made the users.
    holds = (torch.arange(plan.screened) % 4 > 0) & (beams.nulls(system) and not system.has_ris)
    best = starts.screen(problem, at, plan.racers, holds, generator)
    if system.multiple_access.decodes and system.objective in assignment.AT_TARGET:
        # The estimate overrates superposition at such rates, so some starts share no subcarrier.
        unshared = problem.guided_by(access="oma")
        best = joined([best, starts.screen(unshared, at, plan.rivals, holds, generator)])
    if problem.variables.built_in:
        return best

    # The estimate knows only the built-in objective, so it may not rank all of this model's starts.
    generous = serving_all(problem)
    at = starts.random_starts(system, draws, plan.racers, generator)
    steered = starts.screen(generous, at, plan.racers, torch.arange(plan.racers) % 3 > 0, generator)
    at = starts.random_starts(system, draws, 2 * plan.rivals, generator)
    every = joined([best, steered, starts.with_random_users(generous.at(at), generator)])
    every = starts.with_own_beams(problem.at(every), generator)
    even = mapped(lambda part: part[:, ::2], every)
    odd = mapped(lambda part: part[:, 1::2], every)
    return joined([even, starts.reassigned(problem, odd, generator)])


def from_given(problem: Problem, given: Allocation) -> Allocation:
    """Offer a user's allocation. Returns it, and fresh users, at the nearest feasible surfaces."""
    system = problem.system
    link = problem.at(given)
    values, slack = problem.assess(link)
    if not system.estimation_error:  # Then `evaluate`'s verdict, with its tolerance, is all.
        slack = torch.zeros_like(slack)
    problem.offer(given, values.where(link.metrics().feasible[..., None], math.nan), slack)
    height, scattering = moves.nearest_surfaces(system, given)
    given = given._replace(height=height, scattering=scattering)
    silent = problem.at(silenced(system, given))
    return joined([given, starts.served(silent, assignment.best_for(silent))])


def race(problem: Problem, user: Tensor, state: Descent, steps: int) -> tuple[Tensor, Descent]:
    """Stage 2: descend from every start, and drop the worse half after each round."""
    while user.shape[1] > 1:
        state = descent.descend(partial(problem.measure, user), state, steps)
        order = leaders(state.merit, math.ceil(user.shape[1] / 2))
        user = pick(user, order)
        state = picked(state, order)
    return user, state


def rivals(
    problem: Problem, user: Tensor, state: Descent, count: int, generator: torch.Generator
) -> Allocation:
    """The winner, starts with its heights but another Φ and other users, and its best jumps."""
    system = problem.system
    winner = problem.link(user, state.x).allocation
    at = repeated(silenced(system, winner), 3 * count)
    scattering = moves.random_scattering(system, 3 * count, generator)
    at = at._replace(scattering=scattering.expand_as(at.scattering))
    holds = torch.ones(3 * count, dtype=torch.bool)
    redrawn = starts.screen(problem, at, count, holds, generator)
    if not problem.variables.built_in:
        generous = starts.screen(serving_all(problem), at, count, holds, generator)
        redrawn = joined([redrawn, generous])
        copied = repeated(winner, 2 * count)._asdict()
        redrawn = redrawn._replace(**{name: copied[name] for name in problem.variables.own_beams})
        redrawn = starts.reassigned(problem, joined([winner, redrawn]), generator)
    if not problem.variables.bounded:
        return joined([winner, redrawn])
    jumped = starts.jumps(problem, user, state, math.ceil(count / 2), generator)
    return joined([winner, redrawn, jumped])


def exchange(
    problem: Problem, user: Tensor, state: Descent, plan: Plan, penalty: float
) -> tuple[Tensor, Descent]:
    """Stage 3: race the winner against its `rivals`, and again on the draws where that gained."""
    generator = seeded(1)
    going = torch.ones_like(problem.index, dtype=torch.bool)
    for done in range(3 * plan.exchanges):
        some = problem.only(going)
        last = mapped(itemgetter(going), state)
        near = rivals(some, user[going], last, plan.rivals, generator)
        near_user, x = some.variables.encode(some.at(near))
        new = descent.begin(x, penalty, last.value_weight, last.multiplier)
        user[going], new = race(some, near_user, new, plan.steps)
        state = mapped(partial(_put, going), state, new) if done else new
        if done + 1 >= plan.exchanges:
            gain = (new.merit - last.merit)[:, 0] / problem.system.subcarriers
            going = _put(going, going, gain > WORTH_AN_EXCHANGE)
        if not going.any():
            break
    return user, state


def _put(draws: Tensor, values: Tensor, new: Tensor) -> Tensor:
    return values.index_put((draws,), new)


def restored(problem: Problem, user: Tensor, x: Tensor, steps: int) -> Tensor:
    """x after a descent that heeds only the constraints."""
    measure = partial(problem.measure, user, ambition=0.0)
    return descent.descend(measure, descent.begin(x, PENALTY), 3 * steps).x


def finish(problem: Problem, user: Tensor, state: Descent, plan: Plan) -> Tensor:
    """Stage 4: descend until the merit has settled, and a feasible allocation has reached it.

    Returns the draws on which the best feasible allocation, if there is one, stays far below.
    """
    subcarriers = problem.system.subcarriers
    everyone = problem.index

    def gap() -> Tensor:
        return (state.merit[:, 0] - problem.rank) / subcarriers

    for _ in range(plan.rounds):
        before = state.merit
        state = state._replace(penalty=TIGHTENING * state.penalty)
        state = descent.descend(partial(problem.measure, user), state, plan.steps)
        change = (state.merit - before)[:, 0].abs() / subcarriers
        going = (change > SETTLED) | (gap() > 3 * SETTLED) | (problem.rank < INFEASIBLE)
        if not going.any():
            return torch.zeros_like(everyone, dtype=torch.bool)
        problem = problem.only(going)
        user = user[going]
        state = mapped(itemgetter(going), state)
    if (gap() > 3 * SETTLED).any():
        restored(problem, user, state.x, plan.steps)
    return torch.isin(everyone, problem.index[(gap() > LOST) | (problem.rank < INFEASIBLE)])


def search(problem: Problem, user: Tensor, x: Tensor, plan: Plan, penalty: float) -> Tensor:
    """Stages 2 to 4, from the starts `user` and x."""
    # Under least power every rate binds, so its multiplier starts near where it will end.
    multiplier = 2.0 * (problem.system.objective == "transmit_power")
    user, state = race(problem, user, descent.begin(x, penalty, 0.0, multiplier), plan.steps)
    user, state = exchange(problem, user.clone(), state, plan, penalty)
    return finish(problem, user, state, plan)


def solve(
    system: System, channels: Channels, effort: float, given: Allocation | None, record: Record
) -> Downlink:
    """The model at each draw's best allocation found, with S = 1. `given` is a further start."""
    plan = plan_for(system, effort)
    problem = Problem(system, channels, record)
    first = first_starts(problem, plan, seeded())
    if given is not None:
        first = joined([from_given(problem, given), first])
    user, x = problem.variables.encode(problem.at(first))
    lost = search(problem, user, x, plan, PENALTY)

    if lost.any() and enough_slots(system):  # Stage 5: feasibility first.
        rest = problem.only(lost)
        x = restored(rest, user[lost], x[lost], plan.steps)
        search(rest, user[lost], x, plan, STRICT_PENALTY)
    return problem.at(problem.best)
