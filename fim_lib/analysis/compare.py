"""`compare` scores any methods on the same draws."""

import sysconfig
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import xarray as xr

from fim_lib.model import datasets, evaluation, pairing
from fim_lib.model.channels import draw_channels, estimate_channels
from fim_lib.model.memory import require_memory
from fim_lib.model.system import System, maximises_efficiency
from fim_lib.solvers.solve import solve

Scorer = Callable[[System, xr.Dataset, xr.Dataset], xr.Dataset]


def _decide(method: datasets.Method, system: System, seen: xr.Dataset) -> tuple[xr.Dataset, float]:
    """A method's allocation and its seconds, from private copies that it must leave as they are."""
    its_system, its_channels = system.model_copy(deep=True), seen.copy(deep=True)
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


def _failure(error: BaseException) -> str:
    """An error with the last line of the user's own code that led to it."""
    ours, others = str(Path(__file__).parents[1]), map(sysconfig.get_path, ("stdlib", "purelib"))
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)
    ]
    installed = (*others, "<frozen")
    own = [frame for frame in frames if not frame.filename.startswith(installed)]
    where = "".join(traceback.format_list(own[-1:] or frames[:1])).rstrip()
    return f"{type(error).__name__}: {error}" + (f"\n{where}" if where else "")


def _unknown(variable: xr.DataArray) -> xr.DataArray:
    return xr.full_like(variable, *((False,) if variable.dtype == bool else (np.nan, float)))


def compare(
    system: System,
    channels: xr.Dataset,
    methods: Mapping[str, datasets.Method],
    evaluate: Scorer = evaluation.evaluate,
) -> xr.Dataset:
    """Run each method `(system, channels) -> allocation` on the same draws and score it.

    Returns `evaluate`'s metrics over `scheme` and `draw`, with `feasible_energy_efficiency` and
    `feasible_objective`, and per scheme `seconds_per_draw` (wall clock) and `error`. Methods see
    `estimate_channels` and are scored on the truth. One that raises, returns a wrong shape or
    changes its input has no score: its metrics are NaN, and a warning and `error` give the line.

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
    pairing.require_truth(channels)
    channels = pairing.aligned(channels)
    draws = len(datasets.draw_labels(channels))
    results = 32 * len(methods) * draws * (system.users * system.subcarriers + 8)
    require_memory(2 * channels.nbytes + results, f"{len(methods)} methods on {draws:,} draws")
    seen = estimate_channels(system, channels).assign_attrs(shown=1)

    scored: dict[str, xr.Dataset] = {}
    seconds, errors = dict.fromkeys(methods, np.nan), dict.fromkeys(methods, "")
    for name, method in methods.items():
        try:
            allocation, took = _decide(method, system, seen)
            metrics = evaluate(system, channels, allocation)
        except (Exception, SystemExit) as error:
            errors[name] = _failure(error)
            warnings.warn(f"method {name!r} failed: {errors[name]}", stacklevel=2)
        else:
            _require_metrics(metrics, draws)
            scored[name], seconds[name] = metrics, took / draws
    if len(scored) < len(methods):
        silence = datasets.completed(system, channels, xr.Dataset())
        like = [*scored.values()] or [evaluation.evaluate(system, channels, silence)]
        blank = like[0].map(_unknown, keep_attrs=True)
        scored = {name: scored.get(name, blank) for name in methods}

    table = xr.concat(scored.values(), "scheme", "all", "minimal", "override", join="exact")
    optimum = [method is solve and evaluate is evaluation.evaluate for method in methods.values()]
    table = table.assign(
        is_optimum=("scheme", optimum),
        seconds_per_draw=("scheme", list(seconds.values()), {"units": "s"}),
        error=("scheme", list(errors.values())),
    )
    return with_feasible_scores(system, table.assign_coords(scheme=list(methods)))


def with_feasible_scores(system: System, table: xr.Dataset) -> xr.Dataset:
    """`table` with the scores that count an infeasible draw as the worst; a failure stays NaN."""
    goal, efficiency = system.goal, table["energy_efficiency"]
    about = {"units": goal.units, "long_name": goal.label}
    objective = efficiency if maximises_efficiency(system) else table["objective"]
    objective = objective.assign_attrs(about)
    stands = table["feasible"] | (table["error"] != "")
    counted = objective.where(stands, goal.infeasible)
    return table.assign(
        objective=objective,
        feasible_energy_efficiency=efficiency.where(stands, 0.0).assign_attrs(units="bit/J/Hz"),
        feasible_objective=counted.assign_attrs(
            about, better="lower" if goal.minimise else "higher"
        ),
    )


def comparison(system: System, method: datasets.Method, draws: int, seed: int) -> xr.Dataset:
    """One point of a sweep: a method's metrics on each new draw, or the error of its failure."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "method 'method' failed")
        table = compare(system, draw_channels(system, draws, seed), {"method": method})
    if error := table["error"].item():
        raise RuntimeError(error)
    return table.drop_dims(["user", "subcarrier", "constraint"]).isel(scheme=0, drop=True)
