"""What a stack of runs records, and the dataset that it becomes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from fim_lib.learning.settings import Training
from fim_lib.model.metrics import Metrics
from fim_lib.model.system import System, maximises_efficiency

CURVE_POINTS = 200  # More would not show in a figure.

# What is averaged over an episode's steps, or over the draws of a score, with its unit.
OUTCOMES = {
    "feasible_objective": "",
    "feasible_energy_efficiency": "bit/J/Hz",
    "energy_efficiency": "bit/J/Hz",
    "sum_rate": "bit/s/Hz",
    "total_power": "W",
    "feasible": "1",
}


def mean_outcomes(system: System, metrics: Metrics, runs: int) -> Tensor:
    """(run, OUTCOMES)."""
    objective = torch.where(metrics.feasible, metrics.objective, system.goal.infeasible)
    each = [objective, *(getattr(metrics, name) for name in list(OUTCOMES)[1:])]
    return torch.stack([value.float().reshape(runs, -1) for value in each], 1).mean(-1)


class History:
    """`log` is (episode, run, ·): OUTCOMES, the reward, `diagnostics`, the weights of `terms`, and
    how often the constraint of each later term failed.

    `scores` is (scored episode, run, OUTCOMES), of the policy without noise.
    """

    def __init__(
        self,
        system: System,
        training: Training,
        runs: int,
        diagnostics: Sequence[str] = (),
        terms: Sequence[str] = (),
        device: torch.device | None = None,
    ) -> None:
        self.system, self.names, self.terms = system, [*OUTCOMES, "reward", *diagnostics], terms
        self.attrs = {"system": system.model_dump_json(), "training": training.model_dump_json()}
        if type(system) is not System:
            self.attrs["system_class"] = type(system).__name__
        count = min(training.scores, training.episodes)
        self.scored = [-(-k * training.episodes // count) for k in range(1, count + 1)]  # from 1
        self.log = torch.zeros(
            training.episodes, runs, len(self.names) + len(terms) + len(terms[1:]), device=device
        )
        self.scores = torch.zeros(count, runs, len(OUTCOMES), device=device)
        self.healthy = torch.zeros(runs, dtype=torch.long, device=device)  # episodes so far

    def state(self) -> dict[str, Tensor]:
        """Its part of a checkpoint."""
        return {"log": self.log, "scores": self.scores, "healthy": self.healthy}

    def dataset(self, weights: Tensor | None = None) -> xr.Dataset:
        """The history over `run`, with each actor's `weights`.

        Once a run has diverged it delivers nothing: it counts as infeasible at no rate, and the
        rest is NaN.
        """
        healthy, goal, plain = self.healthy.cpu().numpy(), self.system.goal, {"units": "1"}
        episodes, scored = np.arange(1, len(self.log) + 1), np.array(self.scored)

        def masked(values: Tensor, after: np.ndarray) -> np.ndarray:
            failure = np.full(values.shape[-1], np.nan, np.float32)
            failure[: len(OUTCOMES)] = goal.infeasible, 0, 0, 0, np.nan, 0
            alive = (after[:, None] <= healthy)[..., None]
            return np.where(alive, values.cpu().numpy(), failure).transpose(2, 1, 0)

        log, units = masked(self.log, episodes), OUTCOMES | {"feasible_objective": goal.units}
        variables: dict[str, Any] = {
            name: (("run", "episode"), values, {"units": units.get(name, "1")})
            for name, values in zip(self.names, log, strict=False)
        }
        for name, values in zip(OUTCOMES, masked(self.scores, scored), strict=True):
            variables[f"score_{name}"] = (("run", "scored_episode"), values, {"units": units[name]})
        variables["score"] = variables.pop("score_feasible_objective")
        if maximises_efficiency(self.system):
            del variables["feasible_objective"], variables["score_feasible_energy_efficiency"]
        else:
            for name in ("score", "feasible_objective"):
                variables[name][2]["long_name"] = goal.label
        variables["diverged"] = ("run", healthy < len(episodes), plain)
        if self.terms:
            nu, failed = np.split(log[len(self.names) :].transpose(1, 2, 0), [len(self.terms)], -1)
            variables["reward_weight"] = ("run", "episode", "term"), nu, plain
            variables["violated"] = ("run", "episode", "constraint"), failed, plain
            variables |= {"term": list(self.terms), "constraint": list(self.terms[1:])}
        if weights is not None:
            variables["weights"] = (("run", "parameter"), weights.cpu().numpy(), plain)
        return xr.Dataset(variables, {"episode": episodes, "scored_episode": scored}, self.attrs)


def thinned(run: xr.Dataset) -> xr.Dataset:
    """A run with its episodes averaged in at most CURVE_POINTS blocks, each named by its last."""
    count = run.sizes["episode"]
    starts = np.arange(0, count, math.ceil(count / CURVE_POINTS))
    lengths = np.diff(starts, append=count)
    thin = run.isel(episode=starts + lengths - 1)
    for name, variable in run.data_vars.items():
        if "episode" in variable.dims:
            axis = variable.dims.index("episode")
            totals = np.add.reduceat(np.moveaxis(variable.values, axis, -1), starts, axis=-1)
            means = np.moveaxis(totals / lengths, -1, axis).astype(variable.dtype)
            thin[name] = thin[name].copy(data=means)
    return thin
