"""Many small constrained problems at once: L-BFGS on an augmented Lagrangian. No physics here."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fim_lib.model.tensors import mapped
from fim_lib.solvers.selection import choose

GROWTH = 1.3  # The penalty's factor after each round.
MOST_PENALTY = 1e4
MARGIN = 2e-3  # The descent aims this over the penalty inside each constraint, to end feasible,
LEAST_MARGIN = 1e-6  # and this much further.
LEAST_RADIUS = 0.1  # When a round begins, since new multipliers may have moved the optimum.
MEMORY = 16  # The steps from which L-BFGS estimates the curvature.
SCALE = 2.0  # The inverse Hessian before any step, as a multiple of I.
PRIOR = 0.1  # How many steps that guess counts for, in the scale of each number.

# From x (..., X) to values (..., V), whose least is maximised, and slacks (..., C) to keep ≥ 0.
Measure = Callable[[Tensor], tuple[Tensor, Tensor]]


class Descent(NamedTuple):
    """The state of each problem."""

    x: Tensor  # (..., X)
    merit: Tensor  # (...,), the augmented Lagrangian, which estimates the value to come
    gradient: Tensor  # (..., X), of the merit
    value_weight: Tensor  # (..., V), the logarithms of the values' multipliers
    multiplier: Tensor  # (..., C), of the slacks
    penalty: Tensor  # (..., 1), on violations
    radius: Tensor  # (..., 1), the most that any number may move in the next step
    steps: Tensor  # (..., J, X), the last steps
    changes: Tensor  # (..., J, X), how far the gradient fell in each


def begin(
    x: Tensor, penalty: float, value_weight: Tensor | float = 0.0, multiplier: Tensor | float = 0.0
) -> Descent:
    """The state before the first step."""
    zero = torch.zeros_like(x[..., :1])
    prices = (zero + value_weight, zero + multiplier, zero + penalty)
    no_steps = x[..., None, :][..., :0, :]
    return Descent(x, zero[..., 0], 0 * x, *prices, zero + 1, no_steps, no_steps)


def lagrangian(values: Tensor, slack: Tensor, state: Descent) -> tuple[Tensor, Tensor, Tensor]:
    """The merit, and the next `value_weight` and `multiplier`.

    The least value enters by the exponential method of multipliers, a weighted soft minimum.
    """
    value, weight, penalty = values, state.value_weight, state.penalty
    if values.shape[-1] > 1:
        tilted = weight.expand_as(values).log_softmax(-1) - penalty * values
        value = -tilted.logsumexp(-1, keepdim=True) / penalty
        weight = tilted.log_softmax(-1).clamp(min=-8)  # A weight of zero could never return.
    multiplier = (state.multiplier + MARGIN - penalty * (slack - LEAST_MARGIN)).clamp(min=0)
    cost = (multiplier.square() - state.multiplier.square()).sum(-1, keepdim=True) / (2 * penalty)
    return (value - cost)[..., 0].nan_to_num(-1e300), weight, multiplier


def gradient_of(merit: Tensor, x: Tensor) -> Tensor:
    """The gradient of each problem's `merit`, leaving out every term whose slope is not finite.

    One such term, like the root of a silent link's power, would otherwise spoil all the others.
    """
    (gradient,) = torch.autograd.grad(merit.sum(), x, retain_graph=True)
    if gradient.sum().isfinite():
        return gradient

    def finite(slopes: tuple, _: tuple) -> tuple:
        return tuple(one if one is None else one.nan_to_num(0, 0, 0) for one in slopes)

    pending, seen = [merit.grad_fn], set()
    while pending:
        if (operation := pending.pop()) is not None and operation not in seen:
            seen.add(operation)
            operation.register_hook(finite)
            pending += [earlier for earlier, _ in operation.next_functions]
    return torch.autograd.grad(merit.sum(), x)[0]


def _direction(gradient: Tensor, steps: Tensor, changes: Tensor) -> Tensor:
    """The inverse Hessian of L-BFGS times `gradient`, with its two loops as triangular solves.

    It starts from a diagonal, each number's steps over its changes, since the numbers of a tight
    constraint or a deep null are far stiffer than the rest.
    """
    products = steps @ changes.mT
    curvature = products.diagonal(dim1=-2, dim2=-1)[..., None, :]
    weight = torch.where(curvature > 0, 1 / curvature, 0)
    moved = weight @ steps.square() + PRIOR * SCALE
    changed = weight @ changes.square() + PRIOR / SCALE

    triangle = products.triu() + torch.diag_embed(curvature[..., 0, :] == 0)
    first = torch.linalg.solve_triangular(triangle, steps @ gradient[..., None], upper=True).mT
    rest = (gradient[..., None, :] - first @ changes) * (moved / changed).sqrt()
    right = curvature * first - rest @ changes.mT
    second = torch.linalg.solve_triangular(triangle, right, upper=True, left=False)
    return (rest + second @ steps)[..., 0, :].nan_to_num(0, 0, 0)


def _remembered(memory: Tensor, newest: Tensor, sound: Tensor) -> Tensor:
    newest = newest.where(sound[..., None], 0)[..., None, :]
    return torch.cat([memory[..., 1 - MEMORY :, :], newest], dim=-2)


def descend(measure: Measure, state: Descent, count: int) -> Descent:
    """One round: `count` steps, and then an update of the multipliers.

    Each step costs one evaluation. A trial that fails is not taken, but still shows the curvature,
    and the next one is shorter.
    """

    @torch.enable_grad()
    def evaluate(x: Tensor) -> Descent:
        x = x.detach().requires_grad_()
        merit, value_weight, multiplier = lagrangian(*measure(x), state)
        found = Descent(x, merit, gradient_of(merit, x), value_weight, multiplier, *state[5:])
        return mapped(Tensor.detach, found)

    # With one value and no constraint, the last round's gradient still holds.
    unpriced = state.value_weight.shape[-1] == 1 and not state.multiplier.shape[-1]
    here = state if unpriced and state.steps.shape[-2] else evaluate(state.x)
    radius = state.radius.clamp(min=LEAST_RADIUS)
    steps = state.steps
    changes = state.changes
    for _ in range(count):
        step = _direction(here.gradient, steps, changes)
        longest = step.abs().amax(-1, keepdim=True)
        step = step * (radius / (longest + 1e-300)).clamp(max=1)
        trial = evaluate(here.x + step)

        # A step that fell off a cliff says nothing of the curvature here.
        change = here.gradient - trial.gradient
        sound = ((step * change).sum(-1) > 1e-14) & (trial.merit > here.merit - 1)
        steps = _remembered(steps, step, sound)
        changes = _remembered(changes, change, sound)

        taken = trial.merit > here.merit
        radius = choose(taken, (2 * radius).clamp(max=1), radius.minimum(longest) / 2.5)
        here = Descent._make([*map(partial(choose, taken), trial[:5], here[:5]), *state[5:]])
    penalty = (GROWTH * state.penalty).clamp(max=MOST_PENALTY)
    return here._replace(penalty=penalty, radius=radius, steps=steps, changes=changes)
