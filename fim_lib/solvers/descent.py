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

# From x (..., X) to values (..., V), whose least is maximised, and slacks (..., C) to keep ≥ 0.
Problem = Callable[[Tensor], tuple[Tensor, Tensor]]


class Descent(NamedTuple):
    """The state of each problem."""

    x: Tensor  # (..., X)
    merit: Tensor  # (...,), the augmented Lagrangian, which estimates the value to come
    share: Tensor  # (..., V), the logarithms of the values' multipliers
    multiplier: Tensor  # (..., C), of the slacks
    penalty: Tensor  # (..., 1), on violations
    left: Tensor  # (..., J, X); the inverse Hessian is SCALE·I + leftᵀ·right
    right: Tensor  # (..., J, X)


def begin(x: Tensor, share: Tensor | float = 0.0, multiplier: Tensor | float = 0.0) -> Descent:
    """The state before the first step."""
    zero, empty = torch.zeros_like(x[..., :1]), x[..., None, :][..., :0, :]
    return Descent(x, zero[..., 0], zero + share, zero + multiplier, zero + PENALTY, empty, empty)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def lagrangian(values: Tensor, slack: Tensor, state: Descent) -> tuple[Tensor, Tensor, Tensor]:
    """The merit, and the next `share` and `multiplier`.

    The least value enters by the exponential method of multipliers, a weighted soft minimum.
    """
    value, share, penalty = values, state.share, state.penalty
    if values.shape[-1] > 1:
        tilted = share.expand_as(values).log_softmax(-1) - penalty * values
        value, share = (
            -tilted.logsumexp(-1, keepdim=True) / penalty,
            tilted.log_softmax(-1).clamp(min=-8),
        )
    multiplier = (state.multiplier - penalty * (slack - MARGIN)).clamp(min=0)
    cost = (multiplier.square() - state.multiplier.square()).sum(-1, keepdim=True) / (2 * penalty)
    return (value - cost)[..., 0], share, multiplier


def descend(problem: Problem, state: Descent) -> Descent:
    """STEPS steps, and one update of the multipliers.

    Each step costs one evaluation: a trial that fails is not taken, but still updates the Hessian,
    and the next is shorter. The Hessian is kept as its updates, so the cost is linear in X.
    """
    x, done = state.x, state.left.shape[-2]
    left, right = (torch.nn.functional.pad(part, (0, 0, 0, 2 * STEPS)) for part in state[-2:])

    def inverse_hessian(vector: Tensor) -> Tensor:
        return SCALE * vector + (vector[..., None, :] @ left.mT @ right)[..., 0, :]

    def measure(x: Tensor) -> list[Tensor]:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            merit, *multipliers = lagrangian(*problem(x), state)
            (gradient,) = torch.autograd.grad(merit.sum(), x)
        return [merit.nan_to_num(-1e300), gradient.nan_to_num(0, 0, 0), *multipliers]

    merit, gradient, *multipliers = measure(x)
    radius = torch.ones_like(x[..., :1])
    for row in range(done, done + 2 * STEPS, 2):
        step = inverse_hessian(gradient)
        longest = step.abs().amax(-1, keepdim=True)
        step = step * (radius / (longest + 1e-300)).clamp(max=1)
        trial = measure(x + step)

        change = gradient - trial[1]
        curvature, mapped = _dot(step, change), inverse_hessian(change)
        sound = (curvature > 1e-14) & (trial[0] > merit - 1)[..., None]
        inverse = torch.where(sound, 1 / curvature, 0.0)
        update = inverse * ((1 + inverse * _dot(change, mapped)) / 2 * step - mapped)
        pair = torch.stack([step, update.nan_to_num(0, 0, 0)], dim=-2)
        left[..., row : row + 2, :], right[..., row : row + 2, :] = pair, pair.flip(-2)

        taken = trial[0] > merit
        radius = choose(taken, (2 * radius).clamp(max=1), torch.minimum(radius, longest) / 2.5)
        pairs = zip([x + step, *trial], [x, merit, gradient, *multipliers], strict=True)
        x, merit, gradient, *multipliers = (choose(taken, *pair) for pair in pairs)
    return Descent(
        x, merit, multipliers[0], multipliers[1], GROWTH * state.penalty.clamp(max=200), left, right
    )
