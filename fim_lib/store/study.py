"""`Study`: what a notebook needs from a profile. Stored work goes in, figures and text come out."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import count, product
from numbers import Real
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
import xarray as xr

from fim_lib.analysis.compare import with_feasible_scores
from fim_lib.learning.runs import Run, check_seeds, optimum
from fim_lib.model.channels import whole_number
from fim_lib.model.datasets import Method
from fim_lib.model.system import System
from fim_lib.report import presenting
from fim_lib.store import jobs
from fim_lib.store.fingerprint import library
from fim_lib.store.jobs import Job, Work
from fim_lib.store.ledger import row
from fim_lib.store.packing import Row
from fim_lib.store.profile import SHIPPED, find_profile, read_profile
from fim_lib.store.scheduling import results_of
from fim_lib.store.store import Store

# These decide the draws of a run's last score, and so do the episodes if the channel drifts.
SCORING = {"protocol", "score_draws", "change", "changes", "correlation", "channels"}


def _join(results: Sequence[xr.Dataset], dim: str, labels: Iterable[Any]) -> xr.Dataset:
    joined = xr.concat(
        results, dim, "all", "minimal", "override", join="outer", combine_attrs="drop_conflicts"
    )
    seconds = sum(result.attrs.get("seconds", 0) for result in results)
    return joined.assign_coords({dim: list(labels)}).assign_attrs(seconds=seconds)


def _thinned(run: xr.Dataset) -> xr.Dataset:
    return jobs.thinned(run) if run.sizes["episode"] > jobs.CURVE_POINTS else run


def _levels(labels: Collection[Any], over: str | Sequence[str]) -> dict[Any, dict[str, Any]]:
    """Each label's parts by name."""
    if isinstance(over, str):
        return {label: {over: label} for label in labels}
    if any(not isinstance(label, tuple) or len(label) != len(over) for label in labels):
        raise ValueError(f"with over={tuple(over)}, each label must be a tuple of {len(over)}")
    return {label: dict(zip(over, label, strict=True)) for label in labels}


def _simple(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that can stand in a label."""
    return {name: value for name, value in settings.items() if isinstance(value, str | Real)}


def _grid(results: Mapping[Any, xr.Dataset], over: str | Sequence[str]) -> xr.Dataset:
    """Results by label as one dataset. Tuple labels fill several dimensions, in their order."""
    if isinstance(over, str):
        return _join(list(results.values()), over, results)
    levels = [list(dict.fromkeys(level)) for level in zip(*results, strict=True)]
    flat = _join(list(results.values()), "_point", range(len(results))).drop_vars("_point")
    index = pd.MultiIndex.from_tuples(list(results), names=over)
    flat = flat.assign_coords(xr.Coordinates.from_pandas_multiindex(index, "_point"))
    grid = flat.unstack("_point").reindex(dict(zip(over, levels, strict=True)))
    return grid.transpose(*over, ...)


class Study:
    """A profile's settings, and its stored results.

    `profile` is a name in params/ or the path of a YAML file. Work runs on `workers` local
    processes, by default one per core, or on the Dask scheduler at the address `cluster`. Training
    is checkpointed every `checkpoint_seconds`. results/local and reports/ go in `output`, by
    default the folder that holds params/. FIM_WORKERS, FIM_CLUSTER and FIM_OUTPUT set defaults.
    An `ablation` uses only the first `ablation_seeds` of the profile's seeds. With `recompute`,
    nothing that was stored before is used.
    """

    DEFAULT_PROFILE = "paper"  # Its results are committed, and the notebooks store its outputs.

    def __init__(
        self,
        profile: str | Path = DEFAULT_PROFILE,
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
        self.draws = self.profile.draws
        self.root = path.parents[1] if path.parent.name == "params" else path.parent
        self.root = Path.cwd() if path.parent == SHIPPED else self.root
        self.output = Path(output or os.environ.get("FIM_OUTPUT") or self.root).resolve()
        if workers is None:
            workers = int(os.environ.get("FIM_WORKERS") or joblib.cpu_count())
        self.workers = whole_number("workers", workers, 1)
        self.cluster = cluster or os.environ.get("FIM_CLUSTER")
        self.device, self.checkpoint_seconds = device, checkpoint_seconds
        committed, local = self.root / "results" / self.name, self.output / "results" / "local"
        self.store = Store(committed, local, recompute)
        self.reports = self.output / "reports" / "local" / self.name

    def train(
        self,
        curves: Mapping[Any, Mapping[str, Any]],
        over: str | Sequence[str] = "curve",
        seeds: Iterable[int] | None = None,
    ) -> xr.Dataset:
        """Histories over `over`, `seed` and `episode`, averaged in at most 200 blocks of episodes.

        Each curve is a label and its changes to the profile's training; `system` is one of them.
        """
        runs = self._runs(curves, _levels(curves, over), seeds, whole=False)
        return _grid({label: run.history for label, run in runs.items()}, over)

    def run(self, seeds: Iterable[int] | None = None, **changes: Any) -> Run:
        """One curve as `fim.train` would return it, with its policies, but stored and resumable."""
        levels = {"the run": _simple(changes)}
        return self._runs({"the run": changes}, levels, seeds, whole=True)["the run"]

    def sweep(
        self,
        systems: Mapping[Any, System],
        methods: Mapping[str, Method],
        over: str | Sequence[str] = "case",
        draws: int | None = None,
        seed: int = 0,
    ) -> xr.Dataset:
        """`compare`'s per-draw metrics over `over`, `scheme` and `draw`, on paired channels.

        A method that fails stops the sweep, once the other points are stored.
        """
        draws, code = self.draws if draws is None else whole_number("draws", draws, 1), library()
        points, levels = {}, _levels(systems, over)
        for label, name in product(systems, methods):
            settings = dict(system=systems[label], method=methods[name], draws=draws, seed=seed)
            what = f"method {name!r} at {label!r}"
            points[label, name] = Job(Work(jobs.comparison, settings, {"draws": 2}, code, what))
        results = {
            point: with_feasible_scores(systems[point[0]], result)
            for point, result in zip(points, self._results([*points.values()]), strict=True)
        }
        cells = {k: [(points[k, name], {"scheme": str(name)}) for name in methods] for k in systems}
        self._enter([row("sweep", "case", levels[label], cells[label]) for label in systems])
        tables = {
            label: _join([results[label, name] for name in methods], "scheme", methods)
            for label in systems
        }
        return _grid(tables, over)

    def compute(
        self, function: Callable[..., xr.Dataset], probe: Mapping | None = None, **settings: Any
    ) -> xr.Dataset:
        """`function(**settings)`, stored if `probe` holds changes that make the call short.

        The result is reused only while that short call gives the same numbers.
        """
        return self.map(function, [settings], probe)[0]

    def map(
        self,
        function: Callable[..., xr.Dataset],
        settings: Iterable[Mapping[str, Any]],
        probe: Mapping | None = None,
    ) -> list[xr.Dataset]:
        """`compute` for each of many settings, in parallel."""
        short, code = dict(probe) if probe else None, library()
        label = getattr(function, "__name__", "the function")
        wanted = [Job(Work(function, dict(s), short, code, label)) for s in settings]
        results = self._results(wanted)
        taken = {name for result in results for name in (*result.dims, *result.variables)}
        dim = next(name for n in count() if (name := "call" + "_" * n) not in taken)
        self._enter([row(j.work.kind, dim, _simple(j.work.settings), [(j, {})]) for j in wanted])
        return results

    def figure(self, figure: Any, name: str, caption: str) -> None:
        """Show a figure with its caption, and save it as PDF and PNG under reports/local/."""
        gathering = os.environ.get("FIM_FIGURES")  # `make` gathers each notebook's figures.
        folder = Path(gathering or self.reports / "figures")
        dataset = self.store.claim(presenting.checked_name(name), caption)
        presenting.show_figure(figure, folder, name, caption, dataset)
        if not gathering:
            presenting.note(f"Saved {folder / name}.pdf and .png.")

    def table(self, table: pd.DataFrame, caption: str = "", name: str | None = None) -> None:
        """Show a table. `name` is that of its committed dataset, by default the notebook's."""
        dataset = self.store.claim(name and presenting.checked_name(name), caption)
        presenting.show_table(table, caption, dataset)

    say = staticmethod(presenting.say)

    def _runs(
        self,
        curves: Mapping[Any, Mapping[str, Any]],
        levels: Mapping[Any, Mapping[str, Any]],
        seeds: Iterable[int] | None,
        whole: bool,
    ) -> dict[Any, Run]:
        seeds, code = check_seeds(self.seeds if seeds is None else seeds), library()
        works, optima, runs = [], [], {}
        for label, changes in curves.items():
            changes = dict(changes)
            system = changes.pop("system", self.system)
            training = self.training.replace(**changes)
            works.append(jobs.training_work(system, training, code, repr(label)))
            deciding = SCORING | ({"episodes"} if training.change == "drift" else set())
            scoring = type(training)(**{k: v for k, v in training if k in deciding})
            settings = {"system": system, "training": scoring, "seeds": seeds}
            short = {"training": scoring.replace(score_draws=1), "seeds": seeds[:1]}
            optima.append(Job(Work(optimum, settings, short, code, f"the optimum of {label!r}")))
        results = iter(self._results([Job(work, seed) for work in works for seed in seeds]))
        for label, work, best in zip(curves, works, self._results(optima), strict=True):
            each = [next(results) for _ in seeds]
            if not whole or len({run.sizes["episode"] for run in each}) > 1:
                each = [_thinned(run) for run in each]  # as the committed ones are
            system, training = work.settings.values()
            joined = _join(each, "seed", seeds).merge(best)
            joined.attrs |= {name: each[0].attrs[name] for name in ("system", "training")}
            runs[label] = Run(joined, system, **training.own)
        rows = []
        for label, work, best_job in zip(curves, works, optima, strict=True):
            cells = [(Job(work, seed), {"seed": seed}) for seed in seeds]
            rows.append(row("run", "curve", levels[label], [*cells, (best_job, {})]))
        self._enter(rows)
        return runs

    def _enter(self, rows: list[Row]) -> None:
        self.store.enter(rows)

    def _results(self, wanted: list[Job]) -> list[xr.Dataset]:
        if not wanted:
            raise ValueError("nothing to compute: give at least one curve, system and method")
        where = self.workers, self.cluster, self.device, self.checkpoint_seconds
        return results_of(wanted, self.store, *where)
