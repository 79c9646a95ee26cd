"""A subclass of `System` that cannot be scored is refused, before and while an agent learns."""

import torch
from torch import Tensor

from fim_lib.learning.environment import Environment
from fim_lib.model.channels import draw_channels
from fim_lib.model.evaluation import evaluate, require_shapes
from fim_lib.model.metrics import Downlink, Metrics
from fim_lib.model.system import System
from fim_lib.model.tensors import mapped
from fim_lib.solvers.baselines import random_allocation

RUNS, STEPS = 3, 5  # Sizes that few systems have, so that a method on the wrong axis fails.


def require_numbers(link: Downlink, metrics: Metrics, actions: Tensor) -> None:
    """Refuse NaN from a subclass's methods, and a negative objective where it counts.

    A run that has diverged takes `actions` that are NaN, which is no fault of the system.
    """
    scores = metrics.violation, metrics.energy_efficiency, metrics.objective
    if type(link.system) is System or all(score.min().item() >= 0 for score in scores):
        return
    results = {"rates": link.rate, "power": link.total_power, "objective_value": link.utilities}
    results |= {f"the constraint {name!r}": excess for name, excess in link.excess.items()}
    taken, owner = actions.isfinite().all(-1), type(link.system).__name__
    for name, values in results.items():
        if values[taken].isnan().any():
            raise ValueError(f"{owner}: {name} is NaN for an allocation that an agent can choose")
    if (metrics.objective[metrics.feasible] < 0).any():
        raise ValueError(f"{owner}: objective_value is negative for a feasible allocation")


@torch.no_grad()
def require_scorable(environment: Environment) -> None:
    """Try a subclass in `evaluate`, and then on random actions with the axes of training."""
    system = environment.system
    if type(system) is System:
        return
    if environment.training.channels is None:  # Given ones may hold variables that a draw lacks.
        drawn = draw_channels(system, STEPS)
        evaluate(system, drawn, random_allocation(system, drawn))
    actions, flat = environment.explore(RUNS * STEPS)

    def by_step(values: Tensor) -> Tensor:
        return values.unflatten(0, (RUNS, STEPS))

    link = Downlink(system, flat.channels.map(by_step), mapped(by_step, flat.allocation))
    require_shapes(link)
    require_numbers(link, link.metrics(), by_step(actions))
