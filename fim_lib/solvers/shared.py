"""One value of some variables for all draws (docs/solvers.md, "Fixed and shared variables").

A candidate is one value of the shared variables. It is judged by solving draws with it fixed.
Arrays that are "tiled" hold the draws of one candidate after those of another.
"""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from fim_lib.model import datasets, pairing
from fim_lib.model.channels import estimate_channels
from fim_lib.model.evaluation import evaluate
from fim_lib.model.fading import Arrays
from fim_lib.model.memory import require_memory
from fim_lib.model.metrics import Downlink
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.settings import refuse_unknown
from fim_lib.model.system import System
from fim_lib.model.tensors import mapped
from fim_lib.solvers.closed_form import closed_form_obstacle
from fim_lib.solvers.fixed import FIXED, TIED
from fim_lib.solvers.general import descent, starts
from fim_lib.solvers.general.problem import Problem
from fim_lib.solvers.general.variables import Variables
from fim_lib.solvers.selection import seeded

Solver = Callable[[System, xr.Dataset, float, Arrays, Arrays], xr.Dataset]  # effort, start, fixed

CANDIDATES = 32  # At an effort of 1, as are the rounds below.
THINNING = 4  # Each heat keeps one candidate in so many, and gives those as many times the draws.
FEWEST_DRAWS = 16  # A heat on fewer would be decided by chance.
FINAL_DRAWS = 128  # Finalists times draws. With few draws the mean is rugged, and needs more.
MOST_FINALISTS = 8
CYCLES = 2  # Of a joint descent and a fresh choice of users.
ROUNDS = 3  # Of the descent in one cycle.
STEPS = 4
PENALTY = 8.0  # On violations. Every draw starts at its optimum, so none need cross a limit.
SHARPNESS = 20.0  # Of the soft minimum that stands for a max-min objective in the descent.

# The model's methods, each after those that it reads, and what `Downlink` calls their results.
METHODS = {name: name for name in ("positions", "direct", "bs_ris", "rows", "noise", "radiated")}
METHODS |= {"rates": "rate", "power": "total_power", "objective_value": "utilities"}


@torch.no_grad()
def require_separate_draws(system: System, channels: Channels) -> None:
    """Refuse a method whose result for one allocation depends on the others in its batch."""

    def results(link: Downlink) -> dict[str, Tensor]:
        found = {method: getattr(link, name) for method, name in METHODS.items()}
        return found | {f"constraints, in {name!r},": one for name, one in link.excess.items()}

    variables = Variables(system)
    batch = len(channels.ris_user), 2
    user = torch.arange(system.users_per_subcarrier).expand(*batch, system.subcarriers, -1)
    x = torch.randn(*batch, variables.count, generator=seeded(), dtype=torch.float64)
    link = variables.decode(channels.map(lambda values: values[:, None]), user, variables.split(x))
    together = results(Downlink(system, link.channels, link.allocation))
    for end in (slice(1), slice(-1, None)):  # One of the two may hold the batch's extreme.
        one = mapped(itemgetter((end, end)), link.allocation)
        alone = results(Downlink(system, link.channels.map(itemgetter(end)), one))
        for name, value in alone.items():
            same = together[name].reshape(-1, value.numel())[end]
            if not torch.allclose(same, value.flatten(), rtol=1e-5, atol=1e-9, equal_nan=True):
                raise ValueError(
                    f"{type(system).__name__}.{name} mixes the draws of a batch. Reduce only over "
                    "the last axes, as in .mean(-1); solve(shared=...) gives draws one value"
                )


def _of(arrays: Arrays, index: np.ndarray) -> Arrays:
    return {name: values[index] for name, values in arrays.items()}


def _descended(
    system: System,
    channels: xr.Dataset,
    tiled: Arrays,
    fixed: Arrays,
    shared: Sequence[str],
    rounds: int,
) -> Arrays:
    """The `tiled` allocations after one descent on all of each candidate's draws at once."""
    draws = channels.sizes["draw"]
    tensors = datasets.channel_tensors(system, channels).map(lambda values: values[:, None])
    parts = {name: datasets.to_tensor(values) for name, values in tiled.items()}
    at = mapped(lambda x: x.unflatten(0, (-1, draws)).transpose(0, 1), system.allocation(**parts))
    tensors.data.update({FIXED + name: getattr(at, name)[:, :1] for name in fixed})
    problem = Problem(system, tensors, lambda _: None)
    user, x = problem.variables.encode(problem.at(at))
    tensors.data.update({TIED + name: getattr(at, name) for name in shared})
    scale = torch.ones_like(x)
    scale[0] = draws**-0.5  # The first draw's numbers move all the draws.
    sign = -1 if system.goal.minimise else 1

    def numbers(joint: Tensor) -> Tensor:
        return joint.unflatten(1, (draws, -1)).transpose(0, 1) * scale

    def measure(joint: Tensor) -> tuple[Tensor, Tensor]:
        """The log of the mean objective, on the scale of the draws' values added up."""
        values, slack = problem.assess(problem.link(user, numbers(joint)), user)
        value = -(-SHARPNESS * values).logsumexp(-1) / SHARPNESS
        total = (sign * value / system.subcarriers).logsumexp(0)[:, None]
        return sign * draws * system.subcarriers * total, slack.transpose(0, 1).flatten(1)

    multiplier = 2.0 * (system.objective == "transmit_power")  # Then every rate binds.
    state = descent.begin((x / scale).transpose(0, 1).flatten(1), PENALTY, 0.0, multiplier)
    for _ in range(rounds):
        state = descent.descend(measure, state, STEPS)
    found = problem.link(user, numbers(state.x)).allocation._asdict()
    return {
        name: part.transpose(0, 1).flatten(0, 1).numpy(force=True) for name, part in found.items()
    }


@torch.no_grad()
def best_shared(
    solver: Solver,
    system: System,
    channels: xr.Dataset,
    effort: float,
    start: Arrays,
    fixed: Arrays,
    shared: Sequence[str],
) -> Arrays:
    """The allocation with the best mean objective found whose `shared` variables have one value."""
    refuse_unknown(shared, [*Allocation._fields, *system.variables()], "decision variable")
    if both := fixed.keys() & set(shared):
        raise ValueError(f"the variable {min(both)!r} cannot be both fixed and shared")
    channels = pairing.aligned(estimate_channels(system, channels)).assign_attrs(shown=1)
    channels = channels.drop_vars("draw", errors="ignore")
    draws = channels.sizes["draw"]
    finalists = min(math.ceil(effort * FINAL_DRAWS / draws), MOST_FINALISTS)
    size = datasets.bytes_per_draw(system, datasets.channel_arrays(system, channels))
    require_memory(4 * finalists * draws * size, f"sharing variables over {draws:,} draws")
    glance = effort * (0.01 if closed_form_obstacle(system) else 0.1)  # About a tenth of the work.
    sign = -1 if system.goal.minimise else 1
    best: list[tuple[float, Arrays]] = []

    def judged(candidates: Arrays, count: int, start: Arrays) -> tuple[np.ndarray, Arrays]:
        """Each candidate's merit on `count` draws from all over the batch, and its allocations."""
        which, draw = np.divmod(np.arange(len(candidates[shared[0]]) * count), count)
        draw = draw * draws // count
        some = channels.isel(draw=draw)
        values = _of(fixed, draw) | {name: candidates[name][which] for name in shared}
        found = solver(system, some, glance, start, values)
        metrics = evaluate(system, some, found)
        missed = sign * system.goal.infeasible - metrics["violation"].values.sum(1)
        merit = np.where(metrics["feasible"], sign * metrics["objective"].values, missed)
        merit = merit.reshape(-1, count).mean(1)
        tiled = datasets.allocation_arrays(system, found, some)
        if count == draws:
            best.append((merit.max(), _of(tiled, which == merit.argmax())))
        return merit, tiled

    # 1. Candidates: the optima of single draws, which keep the constraints, and random values.
    count = max(math.ceil(CANDIDATES * math.sqrt(effort)), 2)
    single = np.unique(np.arange(count // 2) * draws // (count // 2))
    own = solver(system, channels.isel(draw=single), glance, {}, _of(fixed, single))
    random = starts.random_starts(system, 1, count - len(single), seeded())
    candidates = {n: np.concatenate([own[n], getattr(random, n)[0].numpy()]) for n in shared}

    # 2. Heats, until the finalists have met every draw.
    while True:
        used = draws if count <= finalists else max(THINNING * draws // count, FEWEST_DRAWS)
        merit, tiled = judged(candidates, min(used, draws), {})
        count = max(count // THINNING, finalists)
        order = np.argsort(-merit, kind="stable")[:count]
        candidates = _of(candidates, order)
        if used >= draws and count == finalists:
            break
    tiled = _of(tiled, (draws * order[:, None] + np.arange(draws)).ravel())
    if start:
        given = judged(_of(start, np.array([0])), draws, start)[1]
        tiled = datasets.concatenated([tiled, given])

    # 3. The finalists and the start move downhill together with each draw's own variables.
    for _ in range(CYCLES):
        rounds = math.ceil(ROUNDS * math.sqrt(effort))
        moved = _descended(system, channels, tiled, fixed, shared, rounds)
        tiled = judged({name: moved[name][::draws] for name in shared}, draws, moved)[1]
    return max(best, key=lambda one: one[0])[1]
