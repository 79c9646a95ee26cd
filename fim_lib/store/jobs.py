"""The units of stored work, and what a worker does with them. Workers touch no files."""

import json
import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr

from fim_lib.analysis.compare import compare
from fim_lib.learning.execution import flushed_denormals, torch_threads
from fim_lib.learning.runs import make_trainer, optimum
from fim_lib.learning.settings import Training
from fim_lib.model.channels import draw_channels
from fim_lib.model.datasets import Method
from fim_lib.model.system import System
from fim_lib.store.fingerprint import Fingerprint

CURVE_POINTS = 200

Checkpoint = dict[str, np.ndarray]


@dataclass(eq=False)
class Work:
    """`function(**settings)`, which returns a Dataset. The seeds of a training run share one."""

    function: Callable[..., xr.Dataset]
    settings: dict[str, Any]
    probe: dict[str, Any] | None  # changes to the settings that make the same computation short
    library: dict[str, str]  # a digest of each of the library's files
    label: str

    def __post_init__(self) -> None:
        key = Fingerprint([self.function, self.settings])
        self.kind = getattr(self.function, "__name__", "result").strip("<_>")
        self.family, self.modules = f"{self.kind}-{key.portable}", key.modules
        self.foreign = key.foreign or self.function not in FOLDERS
        self.storable = key.hashed and self.probe is not None
        # The files that can take part. Imports run one way, from learning/ down to model/.
        folders = {"model", "solvers", "store", *key.folders, *FOLDERS.get(self.function, ())}
        self.code = {
            name: digest
            for name, digest in self.library.items()
            if self.foreign or name.split("/")[0] in folders
        }
        self.stamp = Fingerprint([key.exact, self.code]).portable

    @cached_property
    def probed(self) -> dict[str, float]:
        """What the probe gives now, in this process."""
        return probe_values(self.function, self.settings | (self.probe or {}))


class Job(NamedTuple):
    """One stored result. With a `seed`, it is one training run."""

    work: Work
    seed: int | None = None

    @property
    def name(self) -> str:
        """Names the settings and the user's own code, but not the library's."""
        return self.work.family + ("" if self.seed is None else f"-seed{self.seed}")


def comparison(system: System, method: Method, draws: int, seed: int) -> xr.Dataset:
    """One method's per-draw metrics on `draw_channels(system, draws, seed)`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "method 'method' failed")
        table = compare(system, draw_channels(system, draws, seed), {"method": method})
    if error := table["error"].item():
        raise RuntimeError(error)
    return table.drop_dims(["user", "subcarrier", "constraint"]).isel(scheme=0, drop=True)


def training_run(system: System, training: Training) -> xr.Dataset:
    """Seed 0 on the CPU, in one go. Stored runs come from `advance`; their probes from this."""
    _, results = advance(system, training, [0], "cpu", None, math.inf)
    return results[0]


FOLDERS: dict[Callable, list[str]] = {
    comparison: ["analysis"],
    training_run: ["learning"],
    optimum: ["learning"],
}


def training_work(system: System, training: Training, library: dict, label: str = "") -> Work:
    """A curve. Its probe takes a few large steps, so that each part of an update leaves a mark."""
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
    return Work(training_run, settings, {"training": short}, library, label)


def compute(function: Callable[..., xr.Dataset], settings: dict[str, Any]) -> xr.Dataset:
    """Call a job's function, and note the processor time in the attribute `seconds`."""
    start = time.process_time()
    with torch_threads(1):  # The order of a sum must not depend on the number of cores.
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
    report: Callable[[int], Any] | None = None,
) -> tuple[Checkpoint, list[xr.Dataset]]:
    """Train a stack for about `seconds`. Returns a checkpoint or, at the end, the results."""
    start, start_cpu = time.monotonic(), time.process_time()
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
            if report:
                report(trainer.done)
            if time.monotonic() - start > seconds:
                break
    spent = time.process_time() - start_cpu + (float(checkpoint["seconds"]) if checkpoint else 0)
    if not trainer.finished:
        state = {name: tensor.numpy(force=True) for name, tensor in trainer.state().items()}
        return state | {"done": np.array(trainer.done), "seconds": np.array(spent)}, []
    results = trainer.results().assign_attrs(seconds=spent / len(seeds), device=trainer.device.type)
    return {}, [results.isel(run=run).assign_coords(seed=seed) for run, seed in enumerate(seeds)]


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


def probe_values(function: Callable[..., xr.Dataset], settings: dict[str, Any]) -> dict[str, float]:
    """The mean size of each number that a call returns, timings aside."""
    result = compute(function, settings)
    if function is comparison:  # Rate and power can trade off freely near an optimum.
        result = result[["energy_efficiency", "feasible_energy_efficiency"]]
    return {
        str(name): float(np.nan_to_num(np.abs(variable.values), posinf=0).mean())
        for name, variable in result.data_vars.items()
        if variable.dtype.kind in "biufc" and variable.size and variable.attrs.get("units") != "s"
        if "seconds" not in str(name)
    }


def perform(
    function: Callable[..., xr.Dataset], settings: dict[str, Any], probe: dict | None, *stack: Any
) -> tuple[Checkpoint, list[xr.Dataset]]:
    """A worker's task: one result, or with `stack` one call of `advance`.

    A user's code is probed here, beside each slice of its work, as it may differ anywhere else.
    """
    probes = [] if probe is None else [probe_values(function, settings | probe)]
    if stack:
        (system, training), (seeds, device, before, seconds, report) = settings.values(), stack
        probes += json.loads(str(before["probes"])) if before else []
        state, results = advance(system, training, seeds, device, before, seconds, report)
    else:
        state, results = {}, [compute(function, settings)]
    if state:
        state["probes"] = np.array(json.dumps(probes))
    return state, [result.assign_attrs(probes=probes) for result in results]
