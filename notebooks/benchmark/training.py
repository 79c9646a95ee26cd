"""Side-by-side timings of training and of `evaluate`. Each public function returns a small table.

Every contender runs in a process of its own, pinned to one core unless the test is of two.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[2]
STEPS = 10  # per episode, each with one update
SHAPES = {"hidden": (256, 256), "steps_per_episode": STEPS, "updates_per_episode": STEPS}


def _ours(agent: str, updates: int, runs: int = 1, device: str = "cpu", **system: int) -> dict:
    import fim_lib as fim
    from fim_lib.learning.runs import flushed_denormals, make_trainer

    training = fim.Training(agent=agent, episodes=5 + updates // STEPS, scores=1, **SHAPES)
    trainer = make_trainer(fim.System(**system), training, range(runs), [1e-4] * runs, device)
    with flushed_denormals():
        while not trainer.finished:
            if trainer.done == 5:
                start = time.time()
            trainer.episode()
    return {"start": start, "updates/s": runs * updates / (time.time() - start)}


def _peer(package: str, updates: int, device: str = "cpu") -> dict:
    """The peer's SAC on our environment. Taking an episode's updates together is its fastest way."""
    import importlib

    import gymnasium as gym

    import fim_lib  # noqa: F401  (registers the environment)

    agent = importlib.import_module(package).SAC(
        "MlpPolicy", gym.make("fim_lib/FimNoma-v0", steps_per_episode=STEPS), learning_rate=1e-4,
        buffer_size=updates + 100, learning_starts=STEPS, batch_size=32, tau=0.01, seed=0,
        train_freq=STEPS, gradient_steps=STEPS, policy_kwargs={"net_arch": [256, 256]},
        device=device,
    ).learn(5 * STEPS)  # fmt: skip
    start = time.time()
    agent.learn(updates, reset_num_timesteps=False)
    return {"start": start, "updates/s": updates / (time.time() - start)}


def _sweep(workers: int, episodes: int) -> dict:
    import fim_lib as fim

    with tempfile.TemporaryDirectory() as scratch:
        study = fim.Study("smoke", output=scratch, workers=workers, device="cpu")
        settings = dict(fim.Training(episodes=episodes))
        curves = {rate: settings | {"actor_learning_rate": rate} for rate in (1e-4, 1e-5)}
        start = time.time()
        study.train(curves, seeds=range(3))
    updates = 6 * episodes * settings["updates_per_episode"]
    return {"start": start, "updates/s": updates / (time.time() - start)}


def _measure(function: str, cores: int = 1, **settings: Any) -> dict[str, float]:
    """Call one of the functions above in a new process, on the first `cores` cores."""
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    command = [sys.executable, __file__, json.dumps([function, cores, settings])]
    launched = time.time()
    printed = subprocess.check_output(command, env=os.environ | threads | {"FIM_CLUSTER": ""})
    result = json.loads(printed.splitlines()[-1])
    result["start-up (s)"] = result.pop("start") - launched
    return result


def one_core(updates: int = 1000, rounds: int = 4) -> pd.DataFrame:
    """The whole training loop at equal shapes. Contenders take turns; each keeps its best round."""
    contenders = {
        "our SAC": ("_ours", {"agent": "sac"}),
        "our AIW-Meta-SAC": ("_ours", {"agent": "meta_sac"}),
        "SB3 SAC": ("_peer", {"package": "stable_baselines3"}),
        "SBX SAC": ("_peer", {"package": "sbx"}),
    }
    rows = [
        {"agent": name} | _measure(function, updates=updates, **settings)
        for _ in range(rounds)
        for name, (function, settings) in contenders.items()
    ]
    table = pd.DataFrame(rows).sort_values("updates/s").groupby("agent").last().loc[[*contenders]]
    for peer in ("SB3", "SBX"):
        table[f"over {peer}"] = table["updates/s"] / table.at[f"{peer} SAC", "updates/s"]
    return table


def two_cores(episodes: int = 4000) -> pd.DataFrame:
    """Six runs through `Study.train`, with the workers' start-up and the files included."""
    rows = {n: _measure("_sweep", cores=n, workers=n, episodes=episodes) for n in (1, 2)}
    table = pd.DataFrame(rows).T.rename_axis("cores")[["updates/s"]]
    return table.assign(**{"over one core": table["updates/s"] / table.at[1, "updates/s"]})


def gpu(updates: int = 2000) -> pd.DataFrame:
    """64 stacked runs against SB3's one, in total updates per second."""
    shared = {"updates": updates, "device": "cuda"}
    rows = {
        "our SAC, 64 runs": _measure("_ours", agent="sac", runs=64, **shared),
        "SB3 SAC": _measure("_peer", package="stable_baselines3", **shared),
    }
    table = pd.DataFrame(rows).T.rename_axis("agent")
    return table.assign(**{"over SB3": table["updates/s"] / table.at["SB3 SAC", "updates/s"]})


def large_system(updates: int = 300) -> pd.DataFrame:
    """AIW-Meta-SAC at M = U = 8 and K = 64."""
    system = {"antennas_x": 4, "users_transmit": 4, "users_reflect": 4, "ris_elements": 64}
    row = _measure("_ours", agent="meta_sac", updates=updates, **system)
    return pd.DataFrame([row], pd.Index(["M=U=8, K=64"], name="system"))


def _vectorised_draw(system: Any, draw: dict[str, np.ndarray]) -> tuple[float, bool]:
    """EE and feasibility of one draw of the default system, with no loop inside the draw."""
    y, w, alpha = draw["height"], draw["beam"], draw["assigned"]
    x, z = (
        system.spacing_wavelengths * p for p in divmod(np.arange(len(y)), system.antennas_x)[::-1]
    )

    def steering(link: str) -> np.ndarray:
        phi, theta = draw[f"{link}_azimuth"][..., None], draw[f"{link}_elevation"][..., None]
        phase = np.sin(theta) * (x * np.cos(phi) + y * np.sin(phi)) + z * np.cos(theta)
        return np.exp(2j * np.pi * phase)

    g = draw["direct_gain"] @ steering("direct")
    big_h = draw["bs_ris_gain"].swapaxes(0, 1) @ steering("bs_ris")
    entries = draw["scattering"][..., 0, 0]
    sides = entries[(np.arange(len(w)) >= system.users_transmit).astype(int)]
    through = (draw["ris_user"] * sides[:, None].conj()).swapaxes(0, 1)
    rows = (g.swapaxes(0, 1) + through @ big_h.swapaxes(0, 1)).conj()
    heard = np.abs(rows @ w.transpose(1, 2, 0)) ** 2 * alpha.T[:, None]
    norm = np.linalg.norm(rows, axis=-1)
    after = norm[:, :, None] > norm[:, None]
    cross = heard / (heard @ after + system.noise_power_w)
    own = cross.diagonal(axis1=1, axis2=2)
    power = (alpha * (np.abs(w) ** 2).sum(-1)).sum(0)
    holds = [
        not (after & alpha.T[:, :, None] & (cross < own[:, None] * (1 - 1e-4))).any(),
        alpha.sum(0).max() <= system.max_users_per_subcarrier,
        power.max() <= system.max_power_w,
        y.min() >= 0 and y.max() <= system.morphing_range_wavelengths,
        np.abs((np.abs(entries) ** 2).sum(0) - 1).max() <= 1e-4,
    ]
    total = system.static_power_w + power.sum() / system.amplifier_efficiency
    return np.log2(1 + own).sum() / total, all(holds)


def evaluation(draws: int = 10_000) -> pd.DataFrame:
    """`evaluate` on one thread against two NumPy loops over draws, which must agree with it."""
    import fim_lib as fim
    from fim_lib.learning.execution import torch_threads

    sys.path.append(str(ROOT / "tests"))
    import reference

    system = fim.System()
    channels = fim.draw_channels(system, draws)
    allocation = fim.random_allocation(system, channels)
    arrays = {name: value.values for name, value in [*channels.items(), *allocation.items()]}
    contenders = {
        "evaluate": lambda: fim.evaluate(system, channels, allocation).energy_efficiency.values,
        "NumPy, loops over draws, subcarriers and users": lambda: [
            one["energy_efficiency"] for one in reference.score(system, channels, allocation)
        ],
        "NumPy, loop over draws alone": lambda: [
            _vectorised_draw(system, {name: values[i] for name, values in arrays.items()})[0]
            for i in range(draws)
        ],
    }
    expected, seconds = contenders["evaluate"](), {}
    for name, function in contenders.items():
        with torch_threads(1):
            start = time.perf_counter()
            values = function()
            seconds[name] = time.perf_counter() - start
        np.testing.assert_allclose(values, expected, rtol=1e-8)
    table = pd.Series(seconds, name="seconds").rename_axis("code").to_frame()
    return table.assign(**{"time over evaluate's": table.seconds / seconds["evaluate"]})


if __name__ == "__main__":
    name, cores, arguments = json.loads(sys.argv[1])
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    outcome = globals()[name](**arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(json.dumps(outcome | {"peak memory (GB)": peak}))
