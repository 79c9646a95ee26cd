"""`solve` beside an earlier release of itself, and beside two textbook methods.

Times are processor time on one thread. This file uses public names only, so that any release can
run it.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

import fim_lib as fim

ROOT = Path(__file__).parents[2]
EARLIER = "a401634"  # The commit of the release that solved the narrower problems too.


class Subclass(fim.System):
    """The default model, for which `solve` then takes no shortcut."""


BATCHES = {
    "the default system": (fim.System(), 500),
    "SDMA": (fim.System(access="sdma"), 100),
    "min_rate=1": (fim.System(min_rate=1), 100),
    "a subclass": (Subclass(), 100),
}
LARGE = fim.System(
    antennas_x=8,
    antennas_z=8,
    ris_elements=400,
    users_transmit=4,
    users_reflect=4,
    access="sdma",
    max_users_per_subcarrier=8,
)


def _timed(method: Callable[..., xr.Dataset], system: fim.System, channels: xr.Dataset) -> list:
    """A method's mean feasible objective and its milliseconds a draw, in the faster of two calls."""
    torch.set_num_threads(1)
    seconds = []
    for _ in range(2):
        start = time.process_time()
        allocation = method(system, channels)
        seconds.append(time.process_time() - start)
    milliseconds = 1e3 * min(seconds) / channels.sizes["draw"]
    metrics = fim.evaluate(system, channels, allocation)
    return [float((metrics.objective * metrics.feasible).mean()), milliseconds]


def _compared(theirs: list, ours: list) -> dict[str, float]:
    return {
        "theirs (ms a draw)": theirs[1],
        "solve (ms a draw)": ours[1],
        "speed-up": theirs[1] / ours[1],
        "solve's share of their mean (%)": 100 * ours[0] / theirs[0],
    }


def over_earlier(commit: str = EARLIER) -> pd.DataFrame:
    """The default `solve` on batches, against that of `commit`. Each runs in its own process."""

    def run(folder: str | Path, name: str) -> Any:
        environment = os.environ | {"PYTHONPATH": str(folder)}
        return json.loads(
            subprocess.check_output([sys.executable, __file__, name], env=environment)
        )

    archive = subprocess.check_output(["git", "archive", commit, "fim_lib", "params"], cwd=ROOT)
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(fileobj=io.BytesIO(archive)) as files,
    ):
        files.extractall(folder, filter="data")
        rows = {name: _compared(run(folder, name), run(ROOT, name)) for name in BATCHES}
    return pd.DataFrame(rows).T.rename_axis("work")


def wmmse(system: fim.System, channels: xr.Dataset) -> xr.Dataset:
    """WMMSE (Shi et al., 2011) in NumPy, for one subcarrier with no surface and unit noise.

    All draws run as one batch from matched beams, and each stops once its sum rate has settled.
    """
    budget = system.max_power_w
    rows = channels.direct.values[:, :, 0].conj()  # (D, U, M)
    beams = rows.conj().mT.copy()  # (D, M, U)
    last = np.zeros(len(rows))
    active = np.arange(len(rows))
    while len(active):
        beams[active] *= budget**0.5 / np.linalg.norm(beams[active], axis=(1, 2), keepdims=True)
        heard = rows[active] @ beams[active]
        signal = heard.diagonal(axis1=1, axis2=2)
        total = 1 + (abs(heard) ** 2).sum(2)
        receiver = signal / total
        weight = total / (total - abs(signal) ** 2)
        rate = np.log2(weight).sum(1)
        going = rate - last[active] > 1e-6
        last[active] = rate
        active = active[going]

        columns = rows[active].conj().mT
        price = (weight * abs(receiver) ** 2)[going, None]
        ridge = price.sum(2, keepdims=True) / budget * np.eye(system.antennas)
        wanted = columns * (weight * receiver)[going, None]
        beams[active] = np.linalg.solve((columns * price) @ rows[active] + ridge, wanted)
    beam = (("draw", "user", "subcarrier", "antenna"), beams.mT[:, :, None])
    allocation = xr.Dataset({"beam": beam})
    flat = xr.zeros_like(allocation.beam.real)
    return allocation.assign(height=flat[:, 0, 0], assigned=flat[..., 0] + 1)


def many_users(users: int) -> fim.System:
    """As many users as antennas, on one subcarrier with no surface, at 10 dB."""
    return fim.System(
        users_transmit=0,
        users_reflect=users,
        max_users_per_subcarrier=users,
        antennas_x=users,
        antennas_z=1,
        subcarriers=1,
        subcarrier_bandwidth_hz=1,
        noise_density_dbm_hz=30,
        access="sdma",
        objective="sum_rate",
        morphing_range_wavelengths=0,
        ris="none",
    )


def rayleigh(users: int, draws: int) -> xr.Dataset:
    """Channels for `many_users`."""
    direct = np.random.default_rng(0).normal(size=(draws, users, 1, users, 2)) @ [1, 1j] / 2**0.5
    return xr.Dataset({"direct": (("draw", "user", "subcarrier", "antenna"), direct)})


def over_wmmse(efforts: tuple[float, ...] = (0.001, 1)) -> pd.DataFrame:
    """The sum rate of 16 and 32 users."""
    rows = {}
    for users, draws in {16: 200, 32: 100}.items():
        system = many_users(users)
        channels = rayleigh(users, draws)
        theirs = _timed(wmmse, system, channels)
        for effort in efforts:
            ours = _timed(partial(fim.solve, effort=effort), system, channels)
            rows[f"{users} users, effort {effort}"] = _compared(theirs, ours)
    return pd.DataFrame(rows).T.rename_axis("work")


def zero_forcing_with_adam(
    system: fim.System, channels: xr.Dataset, steps: int = 100
) -> xr.Dataset:
    """Adam on the heights, Φ and the powers from one start, with everyone on zero-forcing beams."""
    tensors = fim.channel_tensors(system, channels)
    draws = channels.sizes["draw"]
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    lift = normal(draws, system.antennas)
    split = torch.pi / 4 + 0.1 * normal(draws, system.ris_elements)
    phase = normal(draws, 2, system.ris_elements)
    log_power = np.log(0.003) + 0.1 * normal(draws, system.subcarriers, system.users)
    optimiser = torch.optim.Adam([x.requires_grad_() for x in (lift, split, phase, log_power)])
    everyone = torch.ones_like(log_power).mT
    for step in range(steps):
        height = system.morphing_range_wavelengths * (1 + lift.sin()) / 2
        entries = torch.stack([split.cos(), split.sin()], 1) * torch.exp(1j * phase)
        surfaces = fim.Allocation(height, everyone[..., None], everyone, entries[..., None, None])
        rows = fim.Downlink(system, tensors, surfaces).rows.transpose(1, 2)
        inverse = torch.linalg.inv(rows @ rows.mH)
        snr = log_power.exp() / inverse.diagonal(dim1=-2, dim2=-1).real
        total_w = system.static_power_w + log_power.exp().sum((1, 2)) / system.amplifier_efficiency
        optimiser.param_groups[0]["lr"] = 0.25 * (1 - step / steps) + 0.005
        optimiser.zero_grad()
        (total_w.log() - snr.log1p().sum((1, 2)).log()).sum().backward()
        optimiser.step()
    beam = ((inverse @ rows).conj() * snr.sqrt()[..., None]).transpose(1, 2)
    return fim.allocation_dataset(system, channels, surfaces._replace(beam=beam))


def over_adam(efforts: tuple[float, ...] = (0.04, 0.1, 1), draws: int = 8) -> pd.DataFrame:
    """EE at M = 64 and K = 400 with eight users. Adam is timed in a batch and a draw at a time."""

    def one_by_one(system: fim.System, channels: xr.Dataset) -> xr.Dataset:
        each = (channels.isel(draw=[index]) for index in range(channels.sizes["draw"]))
        return xr.concat([zero_forcing_with_adam(system, one) for one in each], "draw")

    channels = fim.draw_channels(LARGE, draws, seed=1)
    both = [_timed(method, LARGE, channels) for method in (zero_forcing_with_adam, one_by_one)]
    faster = min(both, key=lambda result: result[1])
    rows = {
        f"effort {e}": _compared(faster, _timed(partial(fim.solve, effort=e), LARGE, channels))
        for e in efforts
    }
    return pd.DataFrame(rows).T.rename_axis("work")


if __name__ == "__main__":
    batch_system, batch_draws = BATCHES[sys.argv[1]]
    drawn = fim.draw_channels(batch_system, batch_draws, seed=1)
    print(json.dumps(_timed(fim.solve, batch_system, drawn)))
