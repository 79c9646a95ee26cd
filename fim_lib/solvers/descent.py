"""Many small constrained problems at once: BFGS on an augmented Lagrangian. No physics here."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fim_lib.solvers.search import choose

STEPS = 5  # Between updates of the multipliers.
MARGIN = 1e-3  # Aiming this far inside the constraints makes the last iterates feasible.
PENALTY, GROWTH = 2.0, 1.25  # On violations: at first, and its factor after each update.
SCALE = 2.0  # The first inverse Hessian, as a multiple of I.

# From x (..., X) to a value to maximise (...,) and slacks that must not be negative (..., C).
Problem = Callable[[Tensor], tuple[Tensor, Tensor]]


class Descent(NamedTuple):
    """The state of each problem."""

    x: Tensor  # (..., X)
    merit: Tensor  # (...,), the augmented Lagrangian, which estimates the value to come
    multiplier: Tensor  # (..., C)
    left: Tensor  # (..., J, X); the inverse Hessian is SCALE·I + leftᵀ·right
    right: Tensor  # (..., J, X)
    best: Tensor  # (..., X), the best feasible x so far, or else the least infeasible
    standing: Tensor  # (...,), its rank


def begin(x: Tensor) -> Descent:
    """The state before the first step."""
    lowest, empty = torch.full_like(x[..., 0], -torch.inf), x[..., None, :][..., :0, :]
    return Descent(x, lowest, torch.zeros_like(x[..., :1]), empty, empty, x, lowest)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def descend(problem: Problem, state: Descent, ambition: float = 1.0) -> Descent:
    """STEPS steps on `ambition` times the value, and one update of the multipliers.

    Each step costs one evaluation: a trial that fails is not taken, but still updates the Hessian,
    and the next is shorter. The Hessian is kept as its updates, so the cost is linear in X.
    """
    x, _, multiplier, left, right, best, standing = state
    done = left.shape[-2]
    penalty = min(PENALTY * GROWTH ** (done / (2 * STEPS)), 200)
    left, right = (torch.nn.functional.pad(part, (0, 0, 0, 2 * STEPS)) for part in (left, right))

    def curve(vector: Tensor) -> Tensor:
        return SCALE * vector + (vector[..., None, :] @ left.mT @ right)[..., 0, :]

    def measure(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        nonlocal best, standing
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            value, slack = problem(x)
            pull = (multiplier - penalty * (slack - MARGIN)).clamp(min=0)
            merit = ambition * value - (pull**2 - multiplier**2).sum(-1) / (2 * penalty)
            (slope,) = torch.autograd.grad(merit.sum(), x)
        shortfall = slack.clamp(max=0).expm1().sum(-1)
        rank = torch.where(shortfall == 0, value, 1e6 * (shortfall - 1))
        better = rank > standing
        best, standing = choose(better, x.detach(), best), torch.where(better, rank, standing)
        return merit.nan_to_num(-1e300), slope.nan_to_num(0, 0, 0), pull

    merit, slope, pull = measure(x)
    reach = torch.ones_like(x[..., :1])
    for row in range(done, done + 2 * STEPS, 2):
        step = curve(slope)
        longest = step.abs().amax(-1, keepdim=True)
        step = step * (reach / (longest + 1e-300)).clamp(max=1)
        new_merit, new_slope, new_pull = measure(x + step)

        change = slope - new_slope
        bend, curved = _dot(step, change), curve(change)
        sound = (bend > 1e-14) & (new_merit > merit - 1)[..., None]
        inverse = torch.where(sound, 1 / bend, 0.0)
        update = inverse * ((1 + inverse * _dot(change, curved)) / 2 * step - curved)
        pair = torch.stack([step, update.nan_to_num(0, 0, 0)], dim=-2)
        left[..., row : row + 2, :], right[..., row : row + 2, :] = pair, pair.flip(-2)

        taken = new_merit > merit
        reach = choose(taken, (2 * reach).clamp(max=1), torch.minimum(reach, longest) / 2.5)
        x, slope = choose(taken, x + step, x), choose(taken, new_slope, slope)
        merit, pull = choose(taken, new_merit, merit), choose(taken, new_pull, pull)
    return Descent(x, merit, pull, left, right, best, standing)


def restore(problem: Problem, state: Descent) -> Descent:
    """Walk from x into the feasible set, paying no heed to the value."""
    state = begin(state.x)._replace(best=state.best, standing=state.standing)
    for _ in range(2):
        state = descend(problem, state, ambition=0.0)
    return state
