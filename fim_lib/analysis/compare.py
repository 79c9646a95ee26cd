"""`compare` scores any methods on the same draws, and `summarise` reads its table."""

import time
import warnings
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
import xarray as xr

from fim_lib.analysis.statistics import interval
from fim_lib.model import datasets, evaluation
from fim_lib.model.channels import estimate_channels
from fim_lib.model.memory import require_memory
from fim_lib.model.settings import refuse_unknown
from fim_lib.model.system import System
from fim_lib.solvers.solve import solve

Scorer = Callable[[System, xr.Dataset, xr.Dataset], xr.Dataset]


def _decide(method: datasets.Method, system: System, seen: xr.Dataset) -> tuple[xr.Dataset, float]:
    """A method's allocation and its seconds, from private copies that it must leave as they are."""
    its_system, its_channels = system.model_copy(), seen.copy(deep=True)
    start = time.perf_counter()
    allocation = method(its_system, its_channels)
    seconds = time.perf_counter() - start
    if its_system != system or not its_channels.identical(seen):
        raise ValueError("the method changed its input; work on channels.copy(deep=True)")
    return allocation, seconds


def _require_metrics(metrics: xr.Dataset, draws: int) -> None:
    for name, kind in (("energy_efficiency", "f"), ("feasible", "b")):
        found = metrics.variables.get(name) if isinstance(metrics, xr.Dataset) else None
        if found is None or dict(found.sizes) != {"draw": draws} or found.dtype.kind != kind:
            raise TypeError(
                "evaluate= must return a Dataset with a float energy_efficiency and a boolean "
                f"feasible over 'draw'; its {name} is missing or is something else"
            )


def _silence(system: System, draws: int) -> xr.Dataset:
    """An allocation that sends nothing."""
    links = (draws, system.users, system.subcarriers)
    arrays = {
        "height": np.zeros((draws, system.antennas)),
        "beam": np.zeros((*links, system.antennas)),
        "assigned": np.zeros(links),
        "scattering": np.zeros((draws, 2, system.ris_elements, 1, 1)),
    }
    return datasets.make_dataset(system, arrays)


def _unknown(variable: xr.DataArray) -> xr.DataArray:
    return xr.full_like(variable, *((False,) if variable.dtype == bool else (np.nan, float)))


def compare(
    system: System,
    channels: xr.Dataset,
    methods: Mapping[str, datasets.Method],
    evaluate: Scorer = evaluation.evaluate,
) -> xr.Dataset:
    """Run each method `(system, channels) -> allocation` on the same draws and score it.

    Returns `evaluate`'s metrics over `scheme` and `draw`, with `feasible_energy_efficiency`, and
    per method `seconds_per_draw` (wall clock) and `error`. Methods see `estimate_channels` and are
    scored on the truth. One that raises, returns a wrong shape or changes its input is named in a
    warning and in `error`; it is infeasible on every draw and its other metrics are NaN.

    Pass `evaluate=` to score with your own power terms or constraints. `is_optimum` marks the
    entry that is `fim.solve` itself, unless the scorer is replaced: `solve` knows nothing of yours.

    """
    if not isinstance(methods, Mapping) or not methods:
        raise TypeError('methods must map names to functions, such as {"solver": fim.solve}')
    for name, method in methods.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"a method's name must be text that is not empty, not {name!r}")
        if not callable(method):
            raise TypeError(f"method {name!r} is a {type(method).__name__}, not a function")
    datasets.channel_arrays(system, channels)  # Bad channels are no method's fault.
    draws = len(datasets.draw_labels(channels))
    results = 32 * len(methods) * draws * (system.users * system.subcarriers + 8)
    require_memory(2 * channels.nbytes + results, f"{len(methods)} methods on {draws:,} draws")
    seen = estimate_channels(system, channels)

    scored: dict[str, xr.Dataset] = {}
    seconds, errors = dict.fromkeys(methods, np.nan), dict.fromkeys(methods, "")
    for name, method in methods.items():
        try:
            allocation, took = _decide(method, system, seen)
            metrics = evaluate(system, channels, allocation)
        except (Exception, SystemExit) as error:
            errors[name] = f"{type(error).__name__}: {error}"
            warnings.warn(f"method {name!r} failed: {errors[name]}", stacklevel=2)
        else:
            _require_metrics(metrics, draws)
            scored[name], seconds[name] = metrics, took / draws
    if len(scored) < len(methods):
        like = [*scored.values()] or [
            evaluation.evaluate(system, channels, _silence(system, draws))
        ]
        blank = like[0].map(_unknown, keep_attrs=True)
        scored = {name: scored.get(name, blank) for name in methods}

    table = xr.concat(scored.values(), "scheme", "all", "minimal", "override", join="exact")
    counted = table["energy_efficiency"].where(table["feasible"], 0.0)
    optimum = [method is solve and evaluate is evaluation.evaluate for method in methods.values()]
    return table.assign(
        is_optimum=("scheme", optimum),
        feasible_energy_efficiency=counted.assign_attrs(units="bit/J/Hz"),
        seconds_per_draw=("scheme", list(seconds.values()), {"units": "s"}),
        error=("scheme", list(errors.values())),
    ).assign_coords(scheme=list(methods))


def summarise(
    table: xr.Dataset, baseline: str | None = None, optimum: str | None = None
) -> pd.DataFrame:
    """One row per method of a `compare` table, and per point if it is a sweep.

    `feasible_energy_efficiency` is the mean over draws, within `low` and `high` (95%, bootstrap).
    `difference` is paired, draw by draw, against `baseline`: by default the optimum, or else the
    first method. `share_of_optimum` is the ratio of means to `optimum`, by default the entry that
    is `fim.solve`. Without such an entry, or where it scores 0, the share is NaN.
    """
    if not isinstance(table, xr.Dataset) or not {"scheme", "draw"} <= set(table.dims):
        raise TypeError("summarise takes a table from compare, over 'scheme' and 'draw'")
    names = table["scheme"].values.tolist()
    if optimum is None and "is_optimum" in table:
        marked = (name for name in names if table["is_optimum"].sel(scheme=name).all())
        optimum = next(marked, None)
    baseline = baseline or optimum or names[0]
    refuse_unknown([baseline, optimum or baseline], names, "scheme")

    efficiency = table["feasible_energy_efficiency"].transpose(..., "scheme", "draw")
    efficiency = efficiency.reset_coords(drop=True)
    own = interval(efficiency)
    paired = interval(efficiency - efficiency.sel(scheme=baseline, drop=True))
    best = own["mean"].sel(scheme=optimum, drop=True) if optimum else xr.DataArray(np.nan)
    estimates = {
        "feasible_energy_efficiency": own["mean"],
        "low": own["low"],
        "high": own["high"],
        "difference": paired["mean"],
        "difference_low": paired["low"],
        "difference_high": paired["high"],
    }
    others = {
        "baseline": baseline,
        "share_of_optimum": own["mean"] / best.where(best > 0),
        "feasible_share": table["feasible"].mean("draw"),
        "seconds_per_draw": table["seconds_per_draw"],
        "error": table["error"],
    }
    columns = xr.Dataset(estimates | others).reset_coords(drop=True)
    summary = columns.to_dataframe(own["mean"].dims)
    summary.attrs["units"] = dict.fromkeys(estimates, "bit/J/Hz") | {"seconds_per_draw": "s"}
    return summary
