"""Side-by-side timings of the solvers. Each public function returns a small table.

Times are processor time on one thread, except in `scale`, which reports wall time on all cores.
"""

import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import psutil
import torch
import xarray as xr
from scipy.optimize import minimize

import fim_lib as fim
from fim_lib.learning.execution import torch_threads
from fim_lib.model import physics, surface
from fim_lib.model.datasets import Method
from fim_lib.solvers import moves, search
from fim_lib.solvers.closed_form import closed_form
from fim_lib.solvers.solve import decide

SMALL = fim.System(users_transmit=1, antennas_z=1, ris_elements=2, subcarriers=2, min_rate=2)
SMALL_CASES = {
    "NOMA, U=3, N=2": SMALL,
    "SDMA, U=3, N=2": SMALL.replace(access="sdma"),
    "OMA, U=3, N=4": SMALL.replace(access="oma", subcarriers=4),
}
LARGE = {
    "antennas_x": 4,
    "antennas_z": 4,
    "users_transmit": 8,
    "users_reflect": 8,
    "subcarriers": 16,
    "ris_elements": 256,
}


def _timed(method: Method, system: fim.System, channels: xr.Dataset) -> tuple[np.ndarray, float]:
    """Each draw's feasible EE, and the milliseconds per draw."""
    with torch_threads(1):
        start = time.process_time()
        allocation = method(system, channels)
        seconds = time.process_time() - start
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
        best = surfaces(*(search.pick(part.double(), search.leaders(value, 1)) for part in angles))
        return closed_form(system, physics.channel_rows(system, exact, *best), *best)

    return decide(system, channels, rule, starts)


def against_adam(draws: int = 256, seed: int = 1) -> pd.DataFrame:
    """`solve` and Adam at Table I size. The best known is the best of the table's rows."""
    system = fim.System()
    channels = fim.draw_channels(system, draws, seed)
    fim.solve(system, channels.isel(draw=[0]))
    methods: dict[str, Method] = {
        "solve": fim.solve,
        "Adam, 32 starts": adam,
        "solve, effort 16": partial(fim.solve, effort=16),
    }
    results = {name: _timed(method, system, channels) for name, method in methods.items()}
    best = np.max([value for value, _ in results.values()], axis=0)
    rows = {
        name: {
            "mean share of best known (%)": 100 * (value / best).mean(),
            "worst draw (%)": 100 * (value / best).min(),
            "ms per draw": milliseconds,
            "time over solve's": milliseconds / results["solve"][1],
        }
        for name, (value, milliseconds) in results.items()
    }
    return pd.DataFrame(rows).T.rename_axis("method")


def _slsqp(
    system: fim.System, draw: physics.Channels, assigned: np.ndarray, rng: np.random.Generator
) -> fim.Allocation:
    """One run of SLSQP on a STAR system, in NumPy, with all finite differences in one batch."""
    (direct, bs_ris), ris_user = ([x.numpy() for x in p] for p in draw[:2]), draw.ris_user.numpy()
    antennas, elements, users = system.antennas, system.ris_elements, system.users
    side, on = (np.arange(users) >= system.users_transmit).astype(int), assigned.T
    cuts = np.cumsum([antennas, elements, 2 * elements])
    others = ~np.eye(users, dtype=bool)
    sharing = on[:, :, None] & on[:, None] & others & (system.access == "noma")

    def decode(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        height, split, phases, entries = np.split(x, cuts, axis=1)
        amplitude = np.stack([np.cos(split), np.sin(split)], 1)
        beam = np.zeros((len(x), *assigned.shape, antennas), complex)
        beam[:, assigned] = 0.1 * entries.copy().view(complex).reshape(len(x), -1, antennas)
        return height, beam, amplitude * np.exp(1j * phases.reshape(amplitude.shape))

    def values(x: np.ndarray) -> np.ndarray:
        height, beam, phi = decode(x)
        g, big_h = (
            gain @ (steering * np.exp(1j * slope[..., None] * height[:, None, None]))
            for gain, steering, slope in (direct, bs_ris)
        )
        through = ris_user * phi[:, side, None].conj()
        rows = (g.swapaxes(1, 2) + through.swapaxes(1, 2) @ big_h.swapaxes(1, 2)).conj()
        heard = np.abs(rows @ beam.transpose(0, 2, 3, 1)) ** 2
        norm = np.linalg.norm(rows, axis=-1)
        later = norm[..., :, None] > norm[..., None, :] if system.access == "noma" else others
        sinr = heard / (1 + heard @ later)
        own = np.diagonal(sinr, axis1=-2, axis2=-1)
        rate, power = np.log2(1 + own).sum(1), (np.abs(beam) ** 2).sum((1, 3))
        total = system.static_power_w + power.sum(1) / system.amplifier_efficiency
        sic = np.where(later, np.log1p(sinr) - np.log1p(own)[:, :, None] - 1e-6, 1)[:, sharing]
        slacks = rate - system.min_rate, 1 - power / system.max_power_w, sic
        return np.column_stack([-rate.sum(1) / total, *slacks])

    last: dict[str, Any] = {}

    def linearised(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not np.array_equal(x, last.get("x", [])):
            each = values(np.vstack([x, x + 1e-7 * np.eye(len(x))]))
            last.update(x=x.copy(), result=(each[0], ((each[1:] - each[0]) / 1e-7).T.copy()))
        return last["result"]

    span, free = system.morphing_range_wavelengths, 2 * assigned.sum() * antennas
    angles = rng.uniform(0, 2 * np.pi, 3 * elements)
    x = np.concatenate([rng.uniform(0, span, antennas), angles, rng.normal(size=free)])
    x = minimize(
        lambda x: linearised(x)[0][0],
        x,
        jac=lambda x: linearised(x)[1][0],
        method="SLSQP",
        bounds=[(0, span)] * antennas + [(None, None)] * (len(x) - antennas),
        constraints={
            "type": "ineq",
            "fun": lambda x: linearised(x)[0][1:],
            "jac": lambda x: linearised(x)[1][1:],
        },
        options={"maxiter": 200, "ftol": 1e-6},
    ).x
    height, beam, phi = (torch.from_numpy(part[0]) for part in decode(x[None]))
    return fim.Allocation(height, beam, torch.from_numpy(assigned * 1.0), phi[..., None, None])


def enumerate_slsqp(system: fim.System, channels: xr.Dataset, starts: int = 3) -> xr.Dataset:
    """The best of SLSQP from random starts on every assignment that leaves no subcarrier empty
    and, under a minimum rate, no user out."""
    masks = np.array(list(itertools.product([False, True], repeat=system.users)))
    masks = masks[(masks.sum(1) >= 1) & (masks.sum(1) <= system.users_per_subcarrier)]
    choices = [np.stack(each, 1) for each in itertools.product(masks, repeat=system.subcarriers)]
    choices = [assigned for assigned in choices if not system.min_rate or assigned.any(1).all()]
    tensors, rng = fim.channel_tensors(system, channels), np.random.default_rng(0)

    def best(index: int) -> fim.Allocation:
        draw = tensors.map(lambda values: values[index])
        runs = [_slsqp(system, draw, assigned, rng) for assigned in choices * starts]
        stacked = fim.Allocation(*map(torch.stack, zip(*runs, strict=True)))
        winner = fim.score(system, draw, stacked).feasible_energy_efficiency.nan_to_num().argmax()
        return fim.Allocation(*(part[winner, None] for part in stacked))

    return fim.allocation_dataset(system, channels, map(best, range(channels.sizes["draw"])))


def against_slsqp(draws: int = 6, batch: int = 256, seed: int = 1) -> pd.DataFrame:
    """`solve` against `enumerate_slsqp` at M = K = 2 and a minimum rate of 2 bit/s/Hz.

    `solve` takes a `batch` of draws in one call, and then one alone; SLSQP takes the first `draws`.
    """
    rows = {}
    for name, system in SMALL_CASES.items():
        channels = fim.draw_channels(system, max(draws, batch), seed)
        theirs, slow = _timed(enumerate_slsqp, system, channels.isel(draw=slice(draws)))
        ours, fast = _timed(fim.solve, system, channels)
        ours, alone = ours[:draws], _timed(fim.solve, system, channels.isel(draw=[0]))[1]
        rows[name] = {
            "mean share of SLSQP (%)": 100 * (ours / theirs).mean(),
            "worst draw (%)": 100 * (ours / theirs).min(),
            "solve, ms per draw": fast,
            "SLSQP, ms per draw": slow,
            "speed-up": slow / fast,
            "solve, ms for one draw": alone,
        }
    return pd.DataFrame(rows).T.rename_axis("case")


def unfolded(draws: int = 1000, alone: int = 20, episodes: int = 8000) -> pd.DataFrame:
    """The unfolded policy and `solve` at several efforts: on unseen draws, and one draw a call."""
    system = fim.System()
    channels = fim.draw_channels(system, draws, seed=1)
    with torch_threads(1):
        start = time.process_time()
        run = fim.train(system, agent="unfolded", episodes=episodes, progress=False)
        training = {"unfolded": time.process_time() - start}
    methods: dict[str, Method] = {"solve": fim.solve, "unfolded": run.policy(0)}
    methods |= {f"solve, effort {e}": partial(fim.solve, effort=e) for e in (0.03, 0.1)}
    singles = [channels.isel(draw=[index]) for index in range(min(alone, draws))]
    rows = {}
    for name, method in methods.items():
        value, milliseconds = _timed(method, system, channels)
        rows[name] = {
            "share of solve (%)": value.mean(),
            "feasible (%)": 100 * (value > 0).mean(),
            "ms per draw, batched": milliseconds,
            "ms for one draw": np.median([_timed(method, system, one)[1] for one in singles]),
            "training (s)": training.get(name, 0),
        }
    table = pd.DataFrame(rows).T.rename_axis("method")
    table["share of solve (%)"] *= 100 / rows["solve"]["share of solve (%)"]
    table["speed-up on one draw"] = rows["solve"]["ms for one draw"] / table["ms for one draw"]
    return table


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


def scale(small_draws: int = 100_000, large_draws: int = 200) -> pd.DataFrame:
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
