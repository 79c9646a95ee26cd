"""The units of stored work, and what a worker does with them. Workers touch no files."""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xarray as xr

from fim_lib.analysis.compare import compare
from fim_lib.learning.runs import flushed_denormals, make_trainer
from fim_lib.learning.settings import Training
from fim_lib.model.channels import draw_channels
from fim_lib.model.datasets import Method
from fim_lib.model.system import System
from fim_lib.store.fingerprint import LIBRARY_AS_IMPORTED, fingerprint

CURVE_POINTS = 200

Checkpoint = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Job:
    """`function(**settings)`, which returns a Dataset. With a `seed`, it is one training run."""

    function: Callable[..., xr.Dataset]
    settings: dict[str, Any]
    probe: dict[str, Any]  # changes to the settings that make the same computation short
    library: str  # a digest of the library's source when the job was made
    seed: int | None = None

    @cached_property
    def family(self) -> str:
        """Names the settings and the user's own code, but neither the seed nor the library."""
        kind = getattr(self.function, "__name__", "result").strip("<_>")
        return f"{kind}-{fingerprint([self.function, self.settings], exact=False)}"

    @cached_property
    def stamp(self) -> str:
        """Names all the code that would run, the library's included."""
        code = [self.function, self.settings, self.library, LIBRARY_AS_IMPORTED]
        return fingerprint(code, exact=True)

    @property
    def name(self) -> str:
        """Unique among the committed results."""
        return self.family if self.seed is None else f"{self.family}-seed{self.seed}"


@contextmanager
def one_thread() -> Iterator[None]:
    """Sweeps use one process per core, and the order of a sum must not depend on the core count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def comparison(system: System, method: Method, draws: int, seed: int) -> xr.Dataset:
    """One method's per-draw metrics on `draw_channels(system, draws, seed)`."""
    with warnings.catch_warnings():  # The sweep reports a failure, under the method's real name.
        warnings.filterwarnings("ignore", "method 'method' failed")
        table = compare(system, draw_channels(system, draws, seed), {"method": method})
    return table.drop_dims(["user", "subcarrier", "constraint"]).isel(scheme=0, drop=True)


def training_run(system: System, training: Training) -> xr.Dataset:
    """Seed 0 on the CPU, in one go. Stored runs come from `advance`; their probes from this."""
    _, results = advance(system, training, [0], "cpu", None, math.inf)
    return results[0]


def training_job(system: System, training: Training, seed: int, library: str) -> Job:
    """One run. Its probe takes a few large steps, so that each part of an update leaves a mark."""
    short = training.replace(
        episodes=4,
        updates_per_episode=min(training.updates_per_episode, 3),
        scores=1,
        score_draws=2,
        actor_learning_rate=1e-3,
        critic_learning_rate=1e-3,
        temperature_learning_rate=1e-2,
        soft_replacement=0.2,
    )
    settings = {"system": system, "training": training}
    return Job(training_run, settings, {"training": short}, library, seed)


def compute(function: Callable[..., xr.Dataset], settings: dict[str, Any]) -> xr.Dataset:
    """Call a job's function, and note the processor time in the attribute `seconds`."""
    start = time.process_time()
    with one_thread():
        result = function(**settings)
    if isinstance(result, xr.DataArray):
        result = result.to_dataset(name=result.name or "value")
    if not isinstance(result, xr.Dataset):
        raise TypeError(f"{function} returned a {type(result).__name__}, not an xarray.Dataset")
    return result.assign_attrs(seconds=time.process_time() - start)


def advance(
    system: System,
    training: Training,
    seeds: Sequence[int],
    device: str,
    checkpoint: Checkpoint | None,
    seconds: float,
) -> tuple[Checkpoint, list[xr.Dataset]]:
    """Train a stack for about `seconds`. Returns a checkpoint or, at the end, the results."""
    start, start_cpu = time.monotonic(), time.process_time()
    rates = [training.actor_learning_rate] * len(seeds)
    with one_thread(), flushed_denormals():
        trainer = make_trainer(system, training, seeds, rates, device)
        if checkpoint:
            trainer.done = int(checkpoint["done"])
            with torch.inference_mode():
                for name, tensor in trainer.state().items():
                    tensor.copy_(torch.from_numpy(np.require(checkpoint[name], requirements="W")))
        while not trainer.finished:
            trainer.episode()
            if time.monotonic() - start > seconds:
                break
    spent = time.process_time() - start_cpu + (float(checkpoint["seconds"]) if checkpoint else 0)
    if not trainer.finished:
        state = {name: tensor.numpy(force=True) for name, tensor in trainer.state().items()}
        return state | {"done": np.array(trainer.done), "seconds": np.array(spent)}, []
    results = trainer.results().assign_attrs(
        system=system.model_dump_json(),
        training=training.model_dump_json(),
        seconds=spent / len(seeds),
        device=trainer.device.type,
    )
    return {}, [results.isel(run=run).assign_coords(seed=seed) for run, seed in enumerate(seeds)]


def thinned(run: xr.Dataset) -> xr.Dataset:
    """A run with its episodes averaged in at most CURVE_POINTS blocks, each named by its last."""
    count = run.sizes["episode"]
    starts = np.arange(0, count, math.ceil(count / CURVE_POINTS))
    lengths = np.diff(starts, append=count)
    thin = run.isel(episode=starts + lengths - 1)
    for name, variable in run.data_vars.items():
        if "episode" in variable.dims:
            totals = np.add.reduceat(np.moveaxis(variable.values, 0, -1), starts, axis=-1)
            means = np.moveaxis(totals / lengths, -1, 0).astype(variable.dtype)
            thin[name] = thin[name].copy(data=means)
    return thin


def probe_values(job: Job) -> dict[str, float]:
    """The mean size of each number that the short form of a job returns, timings aside."""
    result = compute(job.function, job.settings | job.probe)
    if job.function is comparison:  # Rate and power can trade off freely near an optimum.
        result = result[["energy_efficiency", "feasible_energy_efficiency"]]
    return {
        str(name): float(np.nan_to_num(np.abs(variable.values), posinf=0).mean())
        for name, variable in result.data_vars.items()
        if variable.dtype.kind in "biufc" and variable.size and variable.attrs.get("units") != "s"
        if "seconds" not in str(name)
    }
