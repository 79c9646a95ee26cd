"""`train`, and the `Run` that it returns."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
import xarray as xr
from tqdm.auto import tqdm

from fim_lib.learning.algorithm import Trainer
from fim_lib.learning.draws import Draws
from fim_lib.learning.execution import choose_device, flushed_denormals, torch_threads
from fim_lib.learning.outside import OutsideTrainer
from fim_lib.learning.policy import Policy
from fim_lib.learning.settings import Training
from fim_lib.learning.unfolded import UnfoldedPolicy, UnfoldedTrainer
from fim_lib.model.channels import estimate_channels, whole_number
from fim_lib.model.datasets import Method
from fim_lib.model.evaluation import evaluate
from fim_lib.model.settings import refuse_unknown
from fim_lib.model.system import System, maximises_efficiency
from fim_lib.solvers.solve import solve

UNRECORDED = {"action_gain": 3.0, "recency": 1.0}  # Format 1's runs had these, but list neither.
Checkpoint = dict[str, np.ndarray]


class Run:
    """Trained runs, all held in `dataset`. `save` takes a Run; `Run(load(path))` restores it.

    A file holds no code and no channels. Pass what was your own under the names that `train` took,
    as in `Run(load(path), system=MySystem, actor=my_actor)`.
    """

    def __init__(
        self, dataset: xr.Dataset, system: System | type[System] | None = None, **own: Any
    ) -> None:
        if not {"system", "training"} <= dataset.attrs.keys():
            raise ValueError("this dataset is no training run: it lacks the run's settings")
        self.dataset, self._system = dataset, system
        recorded = Training(**UNRECORDED | json.loads(dataset.attrs["training"]))
        if extra := own.keys() - recorded.own.keys():
            refuse_unknown(own, Training.model_fields)
            raise ValueError(f"this run was not trained with your own {min(extra)}")
        self.training = recorded.replace(**own)

    @property
    def history(self) -> xr.Dataset:
        """Each training episode's means, the noiseless `score` at intervals, and the `optimum`."""
        return self.dataset.drop_vars("weights", errors="ignore")

    @property
    def system(self) -> System:
        """The system that was trained on."""
        given, name = self._system or System, self.dataset.attrs.get("system_class", "System")
        kind = given if isinstance(given, type) else type(given)
        if kind.__name__ != name:
            raise ValueError(
                f"this run was trained on a {name}, not a {kind.__name__}, and no file holds a "
                f"class: pass it, as in fim.Run(dataset, system={name})"
            )
        system = kind.model_validate_json(self.dataset.attrs["system"])
        if not isinstance(given, System):
            return system
        recorded = kind.model_validate_json(given.model_dump_json())  # JSON has only text as keys.
        if other := [name for name, value in recorded if value != getattr(system, name)]:
            raise ValueError(f"this run was trained on a system with another {', '.join(other)}")
        return given

    def channels(self, seed: int = 0) -> xr.Dataset:
        """The draws on which a seed's last `score` and its `optimum` are taken."""
        return Draws(self.system, self.training).dataset(seed, self.training.episodes)

    def policy(self, seed: int = 0, **others: float) -> Method:
        """One run's final actor as a method. Name `actor_learning_rate` if there were several."""
        if seed not in self.dataset.seed:
            raise ValueError(f"no run has seed {seed}; the seeds are {self.dataset.seed.values}")
        run = self.dataset.sel(seed=seed, **others)  # type: ignore[arg-type]
        if run.diverged.ndim:
            raise ValueError(f"say which {run.diverged.dims[0]} the policy should have")
        if run.diverged:
            raise ValueError(f"the run with seed {seed} diverged, so it has no policy")
        if callable(self.training.agent):
            raise ValueError("an outside agent's weights are not kept; save them in your function")
        if "weights" not in run or run["weights"].isnull().all():
            raise ValueError("this dataset holds no policy: `Study.run` and `train` keep theirs")
        weights = torch.tensor(run["weights"].values)
        if self.training.agent == "unfolded":
            return UnfoldedPolicy(weights)
        return Policy(self.system, self.training, weights)


def check_seeds(seeds: Iterable[int]) -> list[int]:
    """The seeds as a list, or a ValueError."""
    if not isinstance(seeds, Iterable):
        raise ValueError(f"seeds must be a list such as [0, 1, 2], not {seeds!r}")
    checked = [whole_number("each of seeds", seed, 0) for seed in seeds]
    if not checked or len(set(checked)) < len(checked):
        raise ValueError(f"seeds must be one or more different numbers, not {checked}")
    return checked


def optimum(system: System, training: Training, seeds: Sequence[int]) -> xr.Dataset:
    """`solve`'s mean feasible objective, sum rate and power on the draws that score each seed."""
    draws = Draws(system, training)
    different = seeds if training.channels is None else seeds[:1]
    each = [draws.dataset(seed, training.episodes) for seed in different]
    estimates = [estimate_channels(system, one) for one in each]  # Each has its own seed here.
    truth, seen = (
        xr.concat(parts, "draw").drop_vars("draw", errors="ignore") for parts in (each, estimates)
    )
    metrics = evaluate(system, truth, solve(system, seen))
    objective = metrics.energy_efficiency if maximises_efficiency(system) else metrics.objective
    values = {
        "optimum": objective.where(metrics.feasible, system.goal.infeasible),
        "optimum_sum_rate": metrics.sum_rate,
        "optimum_total_power": metrics.total_power,
    }
    variables = {
        name: ("seed", np.resize(x.values.reshape(len(each), -1).mean(1), len(seeds)), x.attrs)
        for name, x in values.items()
    }
    return xr.Dataset(variables, {"seed": list(seeds)})


def make_trainer(
    system: System, training: Training, seeds: Sequence[int], rates: Sequence[float], device: str
) -> Trainer | UnfoldedTrainer | OutsideTrainer:
    """The trainer of the chosen agent.

    Each has `episode()`, `done`, `finished`, `device`, `state()` and `results()`.
    """
    if callable(training.agent):
        return OutsideTrainer(system, training, seeds, rates)
    if training.agent == "unfolded":
        return UnfoldedTrainer(system, training, seeds, rates)
    return Trainer(system, training, seeds, rates, choose_device(device))


def train(
    system: System,
    *,
    seeds: Iterable[int] = (0,),
    device: str = "auto",
    threads: int = 1,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train one run per seed, all in one stack. The default is AIW-Meta-SAC with Table I.

    `settings` are the fields of `Training`. A list for `actor_learning_rate` trains every rate
    with every seed, and adds that dimension. Nothing is stored: `Study.train` keeps checkpoints.
    More `threads` help only wide networks on idle cores, and are far slower on shared ones.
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
    hidden = None if progress else True  # None hides the bar from a log that is no terminal.
    with torch_threads(whole_number("threads", threads, 1)):
        trainer = make_trainer(system, training, run_seeds, run_rates, device)
        delay = training.episodes < 1000  # A long run's bar shows at once, while it compiles.
        bar = tqdm(
            total=training.episodes, unit="episode", disable=hidden, leave=False, delay=delay
        )
        with bar, flushed_denormals():
            while not trainer.finished:
                trainer.episode()
                bar.update(trainer.done - bar.n)
        best = optimum(system, training, seeds)

    results = trainer.results()
    by_rate = [
        results.isel(run=slice(start, start + len(seeds))).rename(run="seed")
        for start in range(0, len(run_seeds), len(seeds))
    ]
    if np.ndim(asked):
        by_rate = [xr.concat(by_rate, xr.DataArray(rates, dims="actor_learning_rate"))]
    dataset = by_rate[0].assign_coords(seed=seeds).merge(best).assign_attrs(results.attrs)
    return Run(dataset, system, **training.own)


def training_run(
    system: System,
    training: Training,
    seeds: Sequence[int],
    device: str,
    checkpoint: Checkpoint,
    pause: Callable[[int], bool],
) -> Checkpoint | list[xr.Dataset]:
    """Train on from a checkpoint, which is empty at first, until `pause(episodes done)` is true.

    Returns the next checkpoint or, at the end, each seed's results.
    """
    start = time.process_time() - float(checkpoint.get("seconds", 0))
    rates = [training.actor_learning_rate] * len(seeds)
    with torch_threads(1), flushed_denormals():
        trainer = make_trainer(system, training, seeds, rates, device)
        if checkpoint:
            trainer.done = int(checkpoint["done"])
            with torch.inference_mode():
                for name, tensor in trainer.state().items():
                    tensor.copy_(torch.from_numpy(np.require(checkpoint[name], requirements="W")))
        while not trainer.finished:
            trainer.episode()
            if pause(trainer.done):
                break
    seconds = time.process_time() - start
    if not trainer.finished:
        state = {name: tensor.numpy(force=True) for name, tensor in trainer.state().items()}
        return state | {"done": np.array(trainer.done), "seconds": np.array(seconds)}
    about = {"seconds": seconds / len(seeds), "device": trainer.device.type}
    results = trainer.results().assign_attrs(about)
    return [results.isel(run=run) for run in range(len(seeds))]
