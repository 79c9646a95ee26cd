"""`train`, and the `Run` that it returns."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
import xarray as xr
from tqdm.auto import tqdm

from fim_lib.learning.algorithm import Trainer
from fim_lib.learning.environment import protocol_arrays
from fim_lib.learning.execution import choose_device
from fim_lib.learning.policy import Policy
from fim_lib.learning.settings import Training
from fim_lib.learning.unfolded import UnfoldedPolicy, UnfoldedTrainer
from fim_lib.model import datasets
from fim_lib.model.channels import whole_number
from fim_lib.model.datasets import Method
from fim_lib.model.evaluation import evaluate
from fim_lib.model.system import System
from fim_lib.solvers.solve import solve


@dataclass(frozen=True, eq=False)
class Run:
    """Trained runs, all held in `dataset`. `save` takes a Run; `Run(load(path))` restores it."""

    dataset: xr.Dataset

    @property
    def history(self) -> xr.Dataset:
        """Each training episode's means, the noiseless `score` at intervals, and the `optimum`."""
        return self.dataset.drop_vars("weights", errors="ignore")

    @property
    def system(self) -> System:
        """The system that was trained on."""
        return System.model_validate_json(self.dataset.attrs["system"])

    @property
    def training(self) -> Training:
        """The settings of the training."""
        return Training.model_validate_json(self.dataset.attrs["training"])

    def channels(self, seed: int = 0) -> xr.Dataset:
        """The draws on which a seed's last `score` and its `optimum` are taken."""
        return scoring_channels(self.system, self.training, seed)

    def policy(self, seed: int = 0, **others: float) -> Method:
        """One run's final actor as a method. Name `actor_learning_rate` if there were several."""
        if seed not in self.dataset.seed:
            raise ValueError(f"no run has seed {seed}; the seeds are {self.dataset.seed.values}")
        run = self.dataset.sel(seed=seed, **others)  # type: ignore[arg-type]
        if run.diverged.ndim:
            raise ValueError(f"say which {run.diverged.dims[0]} the policy should have")
        if run.diverged:
            raise ValueError(f"the run with seed {seed} diverged, so it has no policy")
        if self.training.agent == "unfolded":
            return UnfoldedPolicy(torch.tensor(run["weights"].values))
        return Policy(self.system, self.training, torch.tensor(run["weights"].values))


def check_seeds(seeds: Iterable[int]) -> list[int]:
    """The seeds as a list, or a ValueError."""
    if not isinstance(seeds, Iterable):
        raise ValueError(f"seeds must be a list such as [0, 1, 2], not {seeds!r}")
    checked = [whole_number("each of seeds", seed, 0) for seed in seeds]
    if not checked or len(set(checked)) < len(checked):
        raise ValueError(f"seeds must be one or more different numbers, not {checked}")
    return checked


def scoring_channels(system: System, training: Training, seed: int) -> xr.Dataset:
    """The draws on which a seed is scored at the end of its training."""
    arrays = protocol_arrays(system, training, seed, training.episodes, scoring=True)
    known = {name: values for name, values in arrays.items() if name in datasets.SCHEMA}
    return datasets.make_dataset(system, known, draw=np.arange(len(arrays["direct_gain"])))


def optimum(system: System, training: Training, seeds: Sequence[int]) -> xr.Dataset:
    """`solve`'s mean feasible EE, sum rate and power on each seed's `scoring_channels`."""
    each = [scoring_channels(system, training, seed) for seed in seeds]
    channels = xr.concat(each, "draw").drop_vars("draw")
    metrics = evaluate(system, channels, solve(system, channels))
    values = {
        "optimum": metrics.energy_efficiency.where(metrics.feasible, 0),
        "optimum_sum_rate": metrics.sum_rate,
        "optimum_total_power": metrics.total_power,
    }
    variables = {
        name: ("seed", value.values.reshape(len(seeds), -1).mean(1), value.attrs)
        for name, value in values.items()
    }
    return xr.Dataset(variables, {"seed": list(seeds)})


def make_trainer(
    system: System, training: Training, seeds: Sequence[int], rates: Sequence[float], device: str
) -> Trainer | UnfoldedTrainer:
    """The trainer of the chosen agent.

    A trainer has `episode()`, `done`, `finished`, `state()` and `results()`; nothing else is used.
    """
    if training.agent == "unfolded":
        return UnfoldedTrainer(system, training, seeds, rates)
    return Trainer(system, training, seeds, rates, choose_device(device))


@contextmanager
def flushed_denormals() -> Iterator[None]:
    """Adam's moments for idle units decay into denormal numbers, which many CPUs handle slowly."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def train(
    system: System,
    *,
    seeds: Iterable[int] = (0,),
    device: str = "auto",
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train one run per seed, all in one stack. The default is AIW-Meta-SAC with Table I.

    `settings` are the fields of `Training`. A list for `actor_learning_rate` trains every rate
    with every seed, and adds that dimension. Nothing is stored: `Study.train` keeps checkpoints.
    """
    if not isinstance(system, System):
        raise TypeError(f"system must be a fim_lib.System, not {type(system).__name__}")
    seeds, asked = check_seeds(seeds), settings.pop("actor_learning_rate", None)
    training = Training(**settings)
    listed = np.atleast_1d(training.actor_learning_rate if asked is None else asked).tolist()
    rates = [training.replace(actor_learning_rate=rate).actor_learning_rate for rate in listed]
    if not rates or len(set(rates)) < len(rates):
        raise ValueError(f"actor_learning_rate must be one or more different rates, not {asked}")
    training = training.replace(actor_learning_rate=rates[0])

    run_rates, run_seeds = zip(*product(rates, seeds), strict=True)
    trainer = make_trainer(system, training, run_seeds, run_rates, device)
    bar = tqdm(total=training.episodes, unit="episode", disable=not progress, leave=False, delay=1)
    with bar, flushed_denormals():
        while not trainer.finished:
            trainer.episode()
            bar.update()

    results = trainer.results()
    by_rate = [
        results.isel(run=slice(start, start + len(seeds))).rename(run="seed")
        for start in range(0, len(run_seeds), len(seeds))
    ]
    if np.ndim(asked):
        by_rate = [xr.concat(by_rate, xr.DataArray(rates, dims="actor_learning_rate"))]
    dataset = by_rate[0].assign_coords(seed=seeds).merge(optimum(system, training, seeds))
    settings = {"system": system.model_dump_json(), "training": training.model_dump_json()}
    return Run(dataset.assign_attrs(settings))
