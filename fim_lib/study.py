"""`Study`: what a notebook needs from a profile. Stored work goes in, figures and text come out."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import xarray as xr

from fim_lib.analysis import joining
from fim_lib.analysis.compare import comparison
from fim_lib.io.files import load
from fim_lib.learning.history import thinned
from fim_lib.learning.runs import Run, check_seeds, optimum, training_run
from fim_lib.model.channels import whole_number
from fim_lib.model.datasets import Method
from fim_lib.model.system import System
from fim_lib.profile import SHIPPED, find_profile, read_profile
from fim_lib.report import presenting
from fim_lib.store import code
from fim_lib.store.keys import Job, Work, described
from fim_lib.store.progress import note
from fim_lib.store.scheduling import Machines, results_of
from fim_lib.store.store import PUBLISHED, StaleResultError, Store, edits, result_in

# These decide the draws of a run's last score, and so do the episodes if the channel drifts.
SCORING = {"protocol", "score_draws", "change", "changes", "correlation", "channels"}
NOT_SETTINGS = {"title", "authors", "cost", "notebooks"}  # of a profile
OPTIMA = ["optimum", "optimum_sum_rate", "optimum_total_power"]
# The bits that a named dataset keeps of a curve (to 0.025%) and of a sweep (to seven digits).
CURVE_BITS, SWEEP_BITS = 12, 24

Cell = tuple[Job, joining.Labels]  # A result, and its place in the dataset of a call.


def _labels(label: Any, over: str | Sequence[str]) -> joining.Labels:
    """A label's parts by the names of their dimensions."""
    if isinstance(over, str):
        return {over: label}
    if not isinstance(label, tuple) or len(label) != len(over):
        raise ValueError(f"with over={tuple(over)}, each label must be a tuple of {len(over)}")
    return dict(zip(over, label, strict=True))


def _rounded(result: xr.Dataset, dim: str, bits: int) -> xr.Dataset:
    """A result with fewer bits in its numbers along `dim`, so that they compress."""
    short = {}
    for name, values in result.data_vars.variables.items():
        if dim in values.dims and values.dtype.kind == "f":
            fraction, exponent = np.frexp(values.values)
            whole = np.ldexp(fraction, bits).round()
            short[name] = values.copy(data=np.ldexp(whole, exponent - bits))
    return result.assign(short)


def _as_returned(job: Job, result: xr.Dataset, named: bool, policy: bool) -> xr.Dataset:
    """What a call keeps of a result. Only `run` without a name keeps every episode."""
    if job.work.function is optimum:
        return result[OPTIMA]
    if job.work.function is training_run:
        result = result.drop_vars(OPTIMA + ["weights"] * (not policy), errors="ignore")
        result = thinned(result) if named or not policy else result
        return _rounded(result, "episode", CURVE_BITS) if named else result
    sweep = job.work.function is comparison
    return _rounded(result, "draw", SWEEP_BITS) if named and sweep else result


def _for_any_reader(dataset: xr.Dataset) -> xr.Dataset:
    """netCDF holds only text and numbers, so other attributes and labels become text."""
    texts = {k: v.astype(str) for k, v in dataset.coords.items() if v.dtype == object}
    others = {k: v for k, v in dataset.attrs.items() if not isinstance(v, str | float | np.number)}
    as_json = {k: json.dumps(v, default=str) for k, v in others.items() if type(v) is not int}
    return dataset.assign_coords(texts).assign_attrs(as_json)


class Study:
    """A profile's settings, and its stored results.

    `profile` is a name in params/ or the path of a YAML file. Work runs on `workers` local
    processes, by default one per core, or on the Dask scheduler at the address `cluster`. Training
    is checkpointed every `checkpoint_seconds`. results/ and reports/ go in `output`, by default
    the folder that holds params/. FIM_WORKERS, FIM_CLUSTER and FIM_OUTPUT set defaults. An
    `ablation` uses only the first `ablation_seeds` of the profile's seeds. With `recompute`,
    nothing that was stored before is used.

    The library's own work is always stored and reused. Work with your own code or data is computed
    each time, unless the call has `reuse="any text"`: change that text whenever your files, or
    what your functions read or call, change. With `name=`, what a call returns is also written to
    results/<profile>/<name>.nc, where `open` finds it.
    """

    def __init__(
        self,
        profile: str | Path = PUBLISHED,
        *,
        ablation: bool = False,
        recompute: bool = False,
        output: str | Path | None = None,
        workers: int | None = None,
        cluster: str | None = None,
        device: str = "auto",
        checkpoint_seconds: float = 300,
    ) -> None:
        path = find_profile(profile)
        self.name, self.profile = path.stem, read_profile(path)
        self.system, self.training = self.profile.system, self.profile.training
        self.seeds = self.profile.seeds[: self.profile.ablation_seeds if ablation else None]
        self.draws, self.recompute = self.profile.draws, recompute
        self.root = path.parents[1] if path.parent.name == "params" else path.parent
        self.root = Path.cwd() if path.parent == SHIPPED else self.root
        self.output = Path(output or os.environ.get("FIM_OUTPUT") or self.root).resolve()
        self.folders = [folder / "results" / self.name for folder in (self.output, self.root)]
        self.local = self.output / "results" / "local"
        self.reports = self.output / "reports" / "local" / self.name
        quoted = {name: value for name, value in self.profile if name not in NOT_SETTINGS}
        self.digest = code.digest(described(quoted))  # The text beside a figure relies on it.
        if workers is None:
            workers = int(os.environ.get("FIM_WORKERS") or joblib.cpu_count())
        self.workers = whole_number("workers", workers, 1)
        cluster = cluster or os.environ.get("FIM_CLUSTER")
        self.machines = Machines(self.workers, cluster, device, checkpoint_seconds)

    def train(
        self,
        curves: Mapping[Any, Mapping[str, Any]],
        over: str | Sequence[str] = "curve",
        seeds: Iterable[int] | None = None,
        *,
        reuse: str | None = None,
        name: str | None = None,
    ) -> xr.Dataset:
        """Histories over `over`, `seed` and `episode`, averaged in at most 200 blocks of episodes.

        Each curve is a label and its changes to the profile's training; `system` is one of them.
        """
        seeds = check_seeds(self.seeds if seeds is None else seeds)
        runs, optima = [], []
        for label, changes in curves.items():
            work, best = self._curve(repr(label), seeds, reuse, **changes)
            runs += [(Job(work, seed), _labels(label, over) | {"seed": seed}) for seed in seeds]
            optima.append((Job(best), _labels(label, over)))
        return self._dataset(runs + optima, name)

    def run(
        self,
        seeds: Iterable[int] | None = None,
        *,
        reuse: str | None = None,
        name: str | None = None,
        **changes: Any,
    ) -> Run:
        """One curve as `fim.train` would return it, with its policies, but stored and resumable."""
        seeds = check_seeds(self.seeds if seeds is None else seeds)
        work, best = self._curve("the run", seeds, reuse, **changes)
        cells = [(Job(work, seed), {"seed": seed}) for seed in seeds]
        dataset = self._dataset([*cells, (Job(best), {})], name, policy=True)
        return Run(dataset, work.settings["system"], **work.settings["training"].own)

    def sweep(
        self,
        systems: Mapping[Any, System],
        methods: Mapping[str, Method],
        over: str | Sequence[str] = "case",
        draws: int | None = None,
        seed: int = 0,
        *,
        reuse: str | None = None,
        name: str | None = None,
    ) -> xr.Dataset:
        """`compare`'s per-draw metrics over `over`, `scheme` and `draw`, on paired channels.

        A method that fails stops the sweep, once the other points are done.
        """
        draws, cells = self.draws if draws is None else whole_number("draws", draws, 1), []
        for label, system in systems.items():
            for scheme, method in methods.items():
                settings = {"system": system, "method": method, "draws": draws, "seed": seed}
                work = Work(comparison, settings, f"method {scheme!r} at {label!r}", reuse)
                cells.append((Job(work), _labels(label, over) | {"scheme": scheme}))
        return self._dataset(cells, name)

    def compute(
        self,
        function: Callable[..., xr.Dataset],
        *,
        reuse: str | None = None,
        name: str | None = None,
        **settings: Any,
    ) -> xr.Dataset:
        """`function(**settings)`, which returns a Dataset."""
        return self._dataset([(Job(Work(function, settings, "the call", reuse)), {})], name)

    def map(
        self,
        function: Callable[..., xr.Dataset],
        settings: Iterable[Mapping[str, Any]],
        *,
        reuse: str | None = None,
        name: str | None = None,
    ) -> list[xr.Dataset]:
        """`compute` for each of many settings, in parallel. A name's dataset has them over `call`."""
        jobs = [
            Job(Work(function, dict(one), f"call {i}", reuse)) for i, one in enumerate(settings)
        ]
        if name is None:
            return results_of(jobs, self._store(None), self.machines, policy=False)
        dataset = self._dataset([(job, {"call": i}) for i, job in enumerate(jobs)], name)
        return [result_in(dataset, job) for job in jobs]

    def open(self, name: str) -> xr.Dataset:
        """The dataset that the last call with this `name` returned. Nothing is computed."""
        files = [folder / f"{presenting.checked_name(name)}.nc" for folder in self.folders]
        file = next(filter(Path.exists, files), None)
        if file is None or "key" not in (dataset := load(file)).attrs:
            raise FileNotFoundError(f"no call with name={name!r} has written {files[0]}")
        then, now = (
            json.loads(dataset.attrs["key"]),
            code.library() | {"profile": self.digest},
        )
        if changed := [part for part in edits(then, now) if part in then["code"]]:
            raise StaleResultError(file, changed)
        return dataset

    def figure(self, figure: Any, name: str, caption: str, data: Sequence[str] = ()) -> None:
        """Show a figure with its caption, and save it as PDF and PNG under reports/local/.

        The report points to the named datasets in `data`, by default to that of the same name.
        """
        folder = Path(os.environ.get("FIM_FIGURES") or self.reports / "figures")
        presenting.show_figure(figure, folder, presenting.claim("figure", name), caption, data)
        if not os.environ.get("FIM_FIGURES"):
            note(f"Saved {folder / name}.pdf and .png.")

    table = staticmethod(presenting.show_table)
    say = staticmethod(presenting.say)

    def _curve(self, label: str, seeds: list, reuse: Any, **changes: Any) -> tuple[Work, Work]:
        """A curve's training, and the solver's answer on the channels that score it."""
        system = changes.pop("system", self.system)
        training = self.training.replace(**changes)
        deciding = SCORING | ({"episodes"} if training.change == "drift" else set())
        scoring = type(training)(**{k: v for k, v in training if k in deciding})
        scored = {"system": system, "training": scoring, "seeds": seeds}
        return (
            Work(training_run, {"system": system, "training": training}, label, reuse),
            Work(optimum, scored, f"the optimum of {label}", reuse),
        )

    def _store(self, name: str | None) -> Store:
        return Store(self.folders, self.local, name, self.recompute)

    def _dataset(self, cells: list[Cell], name: str | None, policy: bool = False) -> xr.Dataset:
        """The dataset of one call, which is written under its `name` if it has one."""
        if not cells:
            raise ValueError("nothing to compute: give at least one curve, system and method")
        jobs, labels = map(list, zip(*cells, strict=True))
        store = self._store(name and presenting.claim("dataset", name))
        kept = all(job.work.kept for job in jobs)
        call = [job.name for job in jobs], str(labels), policy
        parts = {part: digest for job in jobs for part, digest in job.work.code.items()}
        key: dict[str, Any] = {"call": code.digest(call) if kept else "not reused"}
        key["code"] = parts | {"profile": self.digest}
        if name and kept and (dataset := store.current(key)) is not None:
            return dataset
        found = results_of(jobs, store, self.machines, policy)
        results = [
            _as_returned(*pair, bool(name), policy) for pair in zip(jobs, found, strict=True)
        ]
        dataset = joining.joined(results, labels)
        if not name:
            return dataset
        places = joining.places(dataset, results, labels)
        key["results"] = {job.name: place for job, place in zip(jobs, places, strict=True)}
        settings = {job.work.label: job.work.description for job in jobs}
        return store.keep(_for_any_reader(dataset.assign_attrs(key=key, settings=settings)))
