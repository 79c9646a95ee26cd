"""Side-by-side timings of training and of `evaluate`. Each public function returns a small table.

Every contender runs in a process of its own, pinned to one core unless the test is of two, with an
empty compiler cache. After their start-up they take turns at short stretches of training, so that
the machine's drift meets all alike. A whole run is the start-up plus 8,000 episodes at the median
stretch's rate.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[2]
EPISODES, STEPS = 8000, 10  # Table I's episodes, and the steps in each of the wide runs
DEFAULT = {"hidden": 32, "steps_per_episode": 5, "updates_per_episode": 1}
WIDE = {"hidden": 256, "steps_per_episode": STEPS, "updates_per_episode": STEPS}

Contender = tuple[str, dict[str, Any]]  # a generator below, and its arguments


def _ours(stretch: int, runs: int = 1, device: str = "cpu", system: Any = (), **settings: Any):
    """Yields the episodes played, over all runs: after the start-up, and after each stretch."""
    import torch

    import fim_lib as fim

    library = sys.modules[fim.train.__module__]
    system, training = fim.System(**dict(system)), fim.Training(**settings)
    trainer = library.make_trainer(system, training, range(runs), [1e-4] * runs, device)
    library.optimum(system, training, range(runs))
    torch.set_flush_denormal(True)
    for count in [5, *[stretch] * 100]:
        for _ in range(count):
            assert not trainer.finished
            trainer.episode()
        yield runs * count


def _peer(
    stretch: int,
    package: str,
    hidden: int,
    steps_per_episode: int,
    updates_per_episode: int,
    device: str = "cpu",
):
    """The peer's SAC on our environment. Taking an episode's updates together is its fastest way."""
    import gymnasium as gym

    import fim_lib  # noqa: F401  (registers the environment)

    steps = steps_per_episode
    agent = importlib.import_module(package).SAC(
        "MlpPolicy", gym.make("fim_lib/FimNoma-v0", steps_per_episode=steps), learning_rate=1e-4,
        buffer_size=EPISODES * steps, learning_starts=steps, batch_size=32, tau=0.01, seed=0,
        train_freq=steps, gradient_steps=updates_per_episode, device=device,
        policy_kwargs={"net_arch": [hidden, hidden]},
    )  # fmt: skip
    for count in [5, *[stretch] * 100]:
        agent.learn(count * steps, reset_num_timesteps=False)
        yield count


def _sweep(workers: int, episodes: int) -> Iterator[int]:
    import fim_lib as fim

    study = fim.Study("smoke", output=tempfile.mkdtemp(), workers=workers, device="cpu")
    settings = dict(fim.Training(episodes=episodes))
    curves = {rate: settings | {"actor_learning_rate": rate} for rate in (1e-4, 1e-5)}
    yield 1
    study.train(curves, seeds=range(3))
    yield 6 * episodes


def _race(contenders: dict[str, Contender], rounds: int = 5) -> pd.DataFrame:
    """Each contender's start-up, imports aside, and its median time for one run's episode."""
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    processes, times = {}, {name: [] for name in contenders}
    with ExitStack() as stack:
        for name, (function, settings) in contenders.items():
            scratch, settings = stack.enter_context(tempfile.TemporaryDirectory()), dict(settings)
            env = os.environ | threads | {"FIM_CLUSTER": "", "TMPDIR": scratch}
            env |= {
                "TORCHINDUCTOR_CACHE_DIR": scratch,
                "PYTHONPATH": settings.pop("checkout", str(ROOT)),
            }
            if inherited := os.environ.get("PYTHONPATH"):
                env["PYTHONPATH"] += os.pathsep + inherited
            command = [sys.executable, __file__, json.dumps([function, settings])]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes[name] = stack.enter_context(subprocess.Popen(command, env=env, **pipes))
        for process in processes.values():
            process.stdout.readline()  # Its imports are done.
        for _ in range(1 + rounds):
            for name, process in processes.items():
                print(file=process.stdin, flush=True)
                times[name].append(json.loads(process.stdout.readline()))
    rows = {
        name: {"start-up (s)": first[0], "episode (ms)": np.median([1e3 * s / n for s, n in rest])}
        for name, (first, *rest) in times.items()
    }
    return pd.DataFrame(rows).T.rename_axis("agent")


def _against(ours: Contender, peer: Contender, name: str, checkout: str | None) -> pd.DataFrame:
    """Whole runs. With two checkouts, the peer gets whichever environment is the faster."""
    contenders = {"ours": ours, name: peer}
    if checkout:
        for label, (function, settings) in list(contenders.items()):
            other = settings | {"checkout": str(Path(checkout).resolve())}
            contenders[f"{label}, other checkout"] = function, other
    table = _race(contenders)
    peers, runs = table.index.str.startswith(name), ours[1].get("runs", 1)
    shared_by = np.where(peers, 1, runs)
    table["run (s)"] = table["start-up (s)"] / shared_by + EPISODES * table["episode (ms)"] / 1e3
    table[f"over {name}"] = table["run (s)"][peers].min() / table["run (s)"]
    table["without start-up"] = table["episode (ms)"][peers].min() / table["episode (ms)"]
    return table


def ten_default_runs(checkout: str | None = None) -> pd.DataFrame:
    """Ten stacked AIW-Meta-SAC runs against SB3's plain SAC at the same widths and update ratio.

    `checkout` is the folder of another version of the project, to be timed beside this one.
    """
    peer = "_peer", {"stretch": 50, "package": "stable_baselines3", **DEFAULT}
    return _against(("_ours", {"stretch": 50, "runs": 10, **DEFAULT}), peer, "SB3", checkout)


def one_wide_run(checkout: str | None = None) -> pd.DataFrame:
    """One SAC run with layers of 256 and an update for every step, against SBX's."""
    peer = "_peer", {"stretch": 20, "package": "sbx", **WIDE}
    return _against(("_ours", {"stretch": 20, "agent": "sac", **WIDE}), peer, "SBX", checkout)


def two_cores(episodes: int = 4000) -> pd.DataFrame:
    """Six runs through `Study.train`, with the workers' start-up, compiling and files included."""
    table = _race({n: ("_sweep", {"workers": n, "episodes": episodes}) for n in (1, 2)}, rounds=1)
    table = table[["episode (ms)"]].rename_axis("cores")
    return table.assign(**{"over one core": table.iat[0, 0] / table["episode (ms)"]})


def gpu() -> pd.DataFrame:
    """64 stacked SAC runs against SB3's one, with layers of 256, in total updates per second."""
    shared = {"stretch": 40, "device": "cuda", **WIDE}
    contenders = {
        "our SAC, 64 runs": ("_ours", {"agent": "sac", "runs": 64, **shared}),
        "SB3 SAC": ("_peer", {"package": "stable_baselines3", **shared}),
    }
    table = _race(contenders)
    table["updates/s"] = 1e3 * STEPS / table.pop("episode (ms)")
    return table.assign(**{"over SB3": table["updates/s"] / table.at["SB3 SAC", "updates/s"]})


def large_system() -> pd.DataFrame:
    """AIW-Meta-SAC at M = U = 8 and K = 64, with layers of 256 and an update for every step."""
    system = {"antennas_x": 4, "users_transmit": 4, "users_reflect": 4, "ris_elements": 64}
    settings = {"stretch": 5, "system": system, "replay_capacity": 10_000, **WIDE}
    return _race({"M=U=8, K=64": ("_ours", settings)})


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


def _serve(function: str, settings: dict[str, Any]) -> None:
    """Run a contender up to its next `yield` for each line of input, and print what that took.

    On one core the clock is processor time, the compiler's included; otherwise it is the wall's.
    """
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: settings.get("workers", 1)])
    for package in ("fim_lib", settings.get("package", "torch")):
        importlib.import_module(package)
    wall = function == "_sweep" or settings.get("device") == "cuda"
    clock = time.perf_counter if wall else lambda: time.process_time() + sum(os.times()[2:4])
    answers, sys.stdout = sys.stdout, sys.stderr
    contender = globals()[function](**settings)
    print(file=answers, flush=True)
    for _ in sys.stdin:
        start, count = clock(), next(contender)
        print(json.dumps([clock() - start, count]), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
