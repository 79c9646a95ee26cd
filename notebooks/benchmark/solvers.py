"""Side-by-side timings of the solvers. Each public function returns a small table.

Times are processor time on one thread, except in `scale`, which reports wall time on all cores.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import nbformat
import numpy as np
import pandas as pd
import psutil
import torch
import xarray as xr

import fim_lib as fim
from fim_lib.learning.execution import torch_threads
from fim_lib.model import physics, surface
from fim_lib.model.datasets import Method
from fim_lib.solvers.closed_form import closed_form, moves
from fim_lib.solvers.selection import leaders, pick
from fim_lib.solvers.solve import decide

ALTERNATING = Path(__file__).parents[1] / "studies" / "5_alternating_optimisation.ipynb"
POLICIES = {"unfolded": {"agent": "unfolded"}}
QUALITY, TIMES = "mean share of best known (%)", ["ms per draw, batched", "ms for one draw"]
LARGE = {
    "antennas_x": 4,
    "antennas_z": 4,
    "users_transmit": 8,
    "users_reflect": 8,
    "subcarriers": 16,
    "ris_elements": 256,
}


def _seconds(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The result of a call, and its processor time on one thread."""
    with torch_threads(1):
        start = time.process_time()
        return function(*arguments), time.process_time() - start


def _timed(method: Method, system: fim.System, channels: xr.Dataset) -> tuple[np.ndarray, float]:
    """Each draw's feasible EE, and the milliseconds per draw."""
    allocation, seconds = _seconds(method, system, channels)
    metrics = fim.evaluate(system, channels, allocation)
    value = metrics.energy_efficiency.where(metrics.feasible, 0).values
    return value, 1e3 * seconds / len(value)


def adam(
    system: fim.System, channels: xr.Dataset, starts: int = 32, steps: int = 150
) -> xr.Dataset:
    """Adam on y and Φ from random starts, in single precision, on the closed form's EE."""

    def rule(exact: physics.Channels) -> fim.Allocation:
        tensors = exact.map(lambda x: x.to(torch.cfloat if x.is_complex() else torch.float))
        generator, shape = torch.Generator().manual_seed(0), (len(exact.ris_user), starts)
        sizes = [(system.antennas,), (system.ris_elements,), (2, system.ris_elements)]
        angles = [2 * torch.pi * torch.rand(*shape, *size, generator=generator) for size in sizes]
        angles = [moves.laid_out(system, part).requires_grad_() for part in angles]

        def surfaces(lift: torch.Tensor, *ris: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            height = system.morphing_range_wavelengths * (1 + lift.sin()) / 2
            return height, surface.diagonal_scattering(system, *ris)

        optimiser = torch.optim.Adam(angles, lr=0.3, maximize=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for _ in range(steps):
            with torch.enable_grad():
                height, scattering = surfaces(*angles)
                gain = moves.links_at(system, tensors, height, scattering).gain.amax(2)
                value = moves.gain_weights(system, gain, height)[0]
                optimiser.zero_grad()
                value.sum().backward()
            optimiser.step()
            schedule.step()
        best = surfaces(*(pick(part.double(), leaders(value, 1)) for part in angles))
        return closed_form(system, physics.channel_rows(system, exact, *best), *best)

    return decide(system, channels, rule, starts)


def cvxpy_method() -> Method:
    """Alternating optimisation, from the cells of the notebook that defines it."""
    names: dict[str, Any] = {}
    for cell in nbformat.read(ALTERNATING, as_version=4).cells:
        if "definition" in cell.metadata.get("tags", []):
            exec(cell.source, names)
    return names["alternating"]


def _policies(system: fim.System, episodes: int) -> dict[str, Method]:
    """The learned policies, each trained on fresh draws with one seed."""
    train = partial(fim.train, system, protocol="fresh", episodes=episodes, progress=False)
    with torch_threads(1):
        return {name: train(**changes).policy(0) for name, changes in POLICIES.items()}


def quality_and_time(draws: int = 128, alone: int = 5, episodes: int = 8000) -> pd.DataFrame:
    """Every method on the same unseen draws of the default system: in one call, and one a call.

    The best known is each draw's best of the table's rows.
    """
    system, alternating = fim.System(), cvxpy_method()
    channels = fim.draw_channels(system, draws, seed=1)
    methods: dict[str, Method] = {
        **{f"solve, effort {e}": partial(fim.solve, effort=e) for e in (0.03, 0.1, 0.25, 1, 9)},
        **{f"CVXPY, best of {n}": partial(alternating, starts=n) for n in (1, 4, 12)},
        **{f"Adam, best of {n}": partial(adam, starts=n) for n in (4, 32)},
        **_policies(system, episodes),
    }
    singles = [channels.isel(draw=[index]) for index in range(min(alone, draws))]
    one = {
        name: np.median([_timed(method, system, single)[1] for single in singles])
        for name, method in methods.items()
    }
    results = {name: _timed(method, system, channels) for name, method in methods.items()}
    best = np.max([value for value, _ in results.values()], axis=0)
    rows = {
        name: {
            QUALITY: 100 * (value / best).mean(),
            "worst draw (%)": 100 * (value / best).min(),
            TIMES[0]: milliseconds,
            TIMES[1]: one[name],
        }
        for name, (value, milliseconds) in results.items()
    }
    return pd.DataFrame(rows).T.rename_axis("method")


def over_cvxpy(table: pd.DataFrame) -> pd.DataFrame:
    """For each CVXPY row of `quality_and_time`, the quickest `solve` that is at least as good."""
    ours, rows = table.filter(like="solve", axis=0), {}
    for name, theirs in table.filter(like="CVXPY", axis=0).iterrows():
        good = ours[ours[QUALITY] >= theirs[QUALITY]]
        if len(good):
            match = good[TIMES[0]].idxmin()
            rows[f"{name}, against {match}"] = theirs[TIMES] / ours.loc[match, TIMES]
        else:
            rows[f"{name}, which no effort matches"] = theirs[TIMES] * np.nan
    ratios = pd.DataFrame(rows).T.rename_axis("methods")
    return ratios.set_axis(["speed-up, batched", "speed-up, one draw"], axis=1)


def plot_quality(table: pd.DataFrame) -> Any:
    """What each method of `quality_and_time` loses, against its time."""
    figure, panels = fim.plotting.panels(2, sharey=True)
    families = table.groupby(lambda name: name.split(",")[0], sort=False)
    for axes, column in zip(panels, TIMES, strict=True):
        for name, look in fim.plotting.looks(list(families.groups)).items():
            rows = families.get_group(name)
            axes.semilogx(rows[column], 100 - rows[QUALITY], label=name, **look)
        axes.set_yscale("symlog", linthresh=0.01)
        axes.set(xlabel=f"Time ({column})", ylabel="EE below the best known (%)", ylim=(0, 100))
    fim.plotting.shared_legend(figure)
    return figure


def one_draw(draws: int = 9) -> pd.DataFrame:
    """The general solver and the bounds, one draw a call. A `gap` includes the call to `solve`."""
    default = fim.System()
    cases = {
        "solve, SDMA": partial(fim.solve, default.replace(access="sdma")),
        "solve, min_rate=1": partial(fim.solve, default.replace(min_rate=1)),
        "upper_bound": partial(fim.upper_bound, default),
        "upper_bound, gap=0.01": partial(fim.upper_bound, default, gap=0.01),
    }
    channels, rows = fim.draw_channels(default, draws, seed=1), {}
    for name, call in cases.items():
        seconds = [_seconds(call, channels.isel(draw=[index]))[1] for index in range(draws)]
        rows[name] = {"median (s)": np.median(seconds), "longest (s)": max(seconds)}
    return pd.DataFrame(rows).T.rename_axis("call")


def _wall_times(draws: int, **settings: int) -> dict[str, float]:
    system, times = fim.System(**settings), {}

    def timed(function: Callable[..., xr.Dataset], *arguments: Any) -> xr.Dataset:
        start = time.perf_counter()
        result = function(system, *arguments)
        times[f"{function.__name__} (s)"] = time.perf_counter() - start
        return result

    channels = timed(fim.draw_channels, draws)
    metrics = timed(fim.evaluate, channels, timed(fim.solve, channels))
    return times | {"feasible (%)": 100 * float(metrics.feasible.mean())}


def scale(small_draws: int = 10_000, large_draws: int = 40) -> pd.DataFrame:
    """Wall time and peak resident memory, each case in a process of its own."""
    cases = {
        f"{small_draws:,} draws, Table I": {"draws": small_draws},
        f"{large_draws:,} draws, M=U=N=16, K=256": {"draws": large_draws, **LARGE},
    }
    rows = {}
    for name, case in cases.items():
        command, peak = [sys.executable, __file__, json.dumps(case)], 0
        with psutil.Popen(command, stdout=subprocess.PIPE) as child:
            while child.poll() is None:
                peak = max(peak, child.memory_info().rss)
                time.sleep(0.02)
            if child.returncode:
                raise subprocess.CalledProcessError(child.returncode, command)
            rows[name] = json.load(child.stdout) | {"peak memory (GB)": peak / 1e9}
    return pd.DataFrame(rows).T.rename_axis("case")


if __name__ == "__main__":
    print(json.dumps(_wall_times(**json.loads(sys.argv[1]))))
