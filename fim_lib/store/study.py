"""`Study`: what a notebook needs from a profile. Stored work goes in, figures and text come out."""

import os
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
import xarray as xr

from fim_lib.learning.runs import Run, check_seeds, optimum
from fim_lib.model.channels import whole_number
from fim_lib.model.datasets import Method
from fim_lib.model.system import System
from fim_lib.report import presenting
from fim_lib.store import jobs
from fim_lib.store.fingerprint import library_on_disk
from fim_lib.store.profile import find_profile, read_profile
from fim_lib.store.scheduling import results_of
from fim_lib.store.store import Store


def _join(results: Sequence[xr.Dataset], dim: str, labels: Iterable[Any]) -> xr.Dataset:
    joined = xr.concat(
        results, dim, "all", "minimal", "override", join="outer", combine_attrs="drop_conflicts"
    )
    seconds = sum(result.attrs.get("seconds", 0) for result in results)
    return joined.assign_coords({dim: list(labels)}).assign_attrs(seconds=seconds)


def _grid(results: Mapping[Any, xr.Dataset], over: str | Sequence[str]) -> xr.Dataset:
    """Results by label as one dataset. Tuple labels fill several dimensions, in their order."""
    if isinstance(over, str):
        return _join(list(results.values()), over, results)
    if any(not isinstance(label, tuple) or len(label) != len(over) for label in results):
        raise ValueError(f"with over={tuple(over)}, each label must be a tuple of {len(over)}")
    levels = [list(dict.fromkeys(level)) for level in zip(*results, strict=True)]
    flat = _join(list(results.values()), "_point", range(len(results))).drop_vars("_point")
    index = pd.MultiIndex.from_tuples(list(results), names=over)
    flat = flat.assign_coords(xr.Coordinates.from_pandas_multiindex(index, "_point"))
    grid = flat.unstack("_point").reindex(dict(zip(over, levels, strict=True)))
    return grid.transpose(*over, ...)


class Study:
    """A profile's settings, and its stored results. Nothing is computed twice.

    `profile` is a name in params/ or the path of a YAML file. Work runs on `workers` local
    processes, by default one per core, or on the Dask scheduler at the address `cluster`. Training
    is checkpointed every `checkpoint_seconds`. results/local and reports/ go in `output`, by
    default the folder that holds params/. FIM_WORKERS, FIM_CLUSTER and FIM_OUTPUT set defaults.
    An `ablation` uses only the first `ablation_seeds` of the profile's seeds.
    """

    DEFAULT_PROFILE = "paper"  # Its results are committed, and the notebooks store its outputs.

    def __init__(
        self,
        profile: str | Path = DEFAULT_PROFILE,
        *,
        ablation: bool = False,
        output: str | Path | None = None,
        workers: int | None = None,
        cluster: str | None = None,
        device: str = "auto",
        checkpoint_seconds: float = 120,
    ) -> None:
        path = find_profile(profile)
        self.name, self.profile = path.stem, read_profile(path)
        self.system, self.training = self.profile.system, self.profile.training
        self.seeds = self.profile.seeds[: self.profile.ablation_seeds if ablation else None]
        self.draws = self.profile.draws
        self.root = path.parents[1] if path.parent.name == "params" else path.parent
        self.output = Path(output or os.environ.get("FIM_OUTPUT") or self.root).resolve()
        if workers is None:
            workers = int(os.environ.get("FIM_WORKERS") or joblib.cpu_count())
        self.workers = whole_number("workers", workers, 1)
        self.cluster = cluster or os.environ.get("FIM_CLUSTER")
        self.device, self.checkpoint_seconds = device, checkpoint_seconds
        committed, local = self.root / "results" / self.name, self.output / "results" / "local"
        self.store = Store(committed, local, os.environ.get("FIM_MODE", ""), self._note)

    def train(
        self,
        curves: Mapping[Hashable, Mapping[str, Any]],
        over: str | Sequence[str] = "curve",
        seeds: Iterable[int] | None = None,
    ) -> xr.Dataset:
        """Histories over `over`, `seed` and `episode`, averaged in at most 200 blocks of episodes.

        Each curve is a label and its changes to the profile's training; `system` is one of them.
        """
        runs = self._runs(curves, seeds)
        thin = {
            label: _join([jobs.thinned(run) for run in each], "seed", seeds_).merge(best)
            for label, (seeds_, each, best) in runs.items()
        }
        thin = {label: run.drop_vars("weights", errors="ignore") for label, run in thin.items()}
        return _grid(thin, over)

    def run(self, seeds: Iterable[int] | None = None, **changes: Any) -> Run:
        """One curve as `fim.train` would return it, with its policies, but stored and resumable."""
        seeds_, each, best = self._runs({"the run": changes}, seeds)["the run"]
        if len({(run.sizes["episode"], "weights" in run) for run in each}) > 1:
            each = [jobs.thinned(run) for run in each]  # Some are committed, and so thinned.
        return Run(_join(each, "seed", seeds_).merge(best))

    def sweep(
        self,
        systems: Mapping[Hashable, System],
        methods: Mapping[str, Method],
        over: str | Sequence[str] = "case",
        draws: int | None = None,
        seed: int = 0,
    ) -> xr.Dataset:
        """`compare`'s per-draw metrics over `over`, `scheme` and `draw`, on paired channels."""
        draws = self.draws if draws is None else whole_number("draws", draws, 1)
        points = {(label, name): None for label in systems for name in methods}
        settings = [
            {"system": systems[label], "method": methods[name], "draws": draws, "seed": seed}
            for label, name in points
        ]
        computed = self.map(jobs.comparison, settings, {"draws": 2})
        results = dict(zip(points, computed, strict=True))
        for (label, name), result in results.items():
            if error := result["error"].item():
                warnings.warn(f"method {name!r} failed at {label!r}: {error}", stacklevel=2)
        tables = {
            label: _join([results[label, name] for name in methods], "scheme", methods)
            for label in systems
        }
        return _grid(tables, over)

    def compute(
        self, function: Callable[..., xr.Dataset], probe: Mapping | None = None, **settings: Any
    ) -> xr.Dataset:
        """`function(**settings)`, stored. `probe` holds changes that make the call short."""
        return self.map(function, [settings], probe)[0]

    def map(
        self,
        function: Callable[..., xr.Dataset],
        settings: Iterable[Mapping[str, Any]],
        probe: Mapping | None = None,
    ) -> list[xr.Dataset]:
        """`compute` for each of many settings, in parallel."""
        library = library_on_disk()
        wanted = [jobs.Job(function, dict(one), dict(probe or {}), library) for one in settings]
        results, computed = self._results(wanted)
        if reused := sum(job.stamp not in computed for job in wanted):
            self._note(f"Reusing {reused} stored result(s).")
        return results

    def figure(self, figure: Any, name: str, caption: str) -> None:
        """Write reports/figures/<name>.pdf and .png, and show the figure with its caption."""
        presenting.show_figure(figure, self.output / "reports" / "figures", name, caption)

    say = staticmethod(presenting.say)
    table = staticmethod(presenting.show_table)

    def _runs(
        self, curves: Mapping[Any, Mapping[str, Any]], seeds: Iterable[int] | None
    ) -> dict[Any, tuple[list[int], list[xr.Dataset], xr.Dataset]]:
        """For each curve, the seeds, their runs and their optima."""
        seeds, library = check_seeds(self.seeds if seeds is None else seeds), library_on_disk()
        wanted, optima = [], []
        for changes in curves.values():
            changes = dict(changes)
            system = changes.pop("system", self.system)
            training = self.training.replace(**changes)
            wanted += [jobs.training_job(system, training, seed, library) for seed in seeds]
            scoring = training.model_dump(include={"protocol", "score_draws", "change"})
            settings = {"system": system, "training": type(training)(**scoring), "seeds": seeds}
            short = {"training": settings["training"].replace(score_draws=1), "seeds": seeds[:1]}  # type: ignore[union-attr]
            optima.append(jobs.Job(optimum, settings, short, library))
        runs, computed = self._results(wanted)
        first = wanted[:: len(seeds)]
        reused = [str(c) for c, job in zip(curves, first, strict=True) if job.stamp not in computed]
        if reused:
            self._note(f"Reusing the stored runs of {len(seeds)} seed(s): {', '.join(reused)}.")
        best = self._results(optima)[0]
        return {
            label: (seeds, runs[index * len(seeds) : (index + 1) * len(seeds)], best[index])
            for index, label in enumerate(curves)
        }

    def _results(self, wanted: list[jobs.Job]) -> tuple[list[xr.Dataset], set[str]]:
        if not wanted:
            raise ValueError("nothing to compute: give at least one curve, system and method")
        where = self.workers, self.cluster, self.device, self.checkpoint_seconds
        return results_of(wanted, self.store, *where)

    @staticmethod
    def _note(text: str) -> None:
        print(text, file=sys.stderr, flush=True)
