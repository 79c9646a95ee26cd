"""AIW against uniform and tuned weights, for 2_adaptive_weights.ipynb and the summary."""

from typing import Any

import numpy as np
import torch
import xarray as xr

import fim_lib as fim
from fim_lib.analysis.statistics import final
from fim_lib.learning.execution import flushed_denormals
from fim_lib.learning.runs import make_trainer

TUNING_SEEDS = [1000, 1001, 1002]

# Shares of (3b), (3d) and the minimum rate. Two users cannot break (3c), and nobody breaks (3g).
SHARES = [(1, 1, 1), (4, 1, 1), (1, 4, 1), (1, 1, 4), (4, 4, 1), (4, 1, 4), (1, 4, 4)]
SHARES += [(16, 1, 4), (1, 16, 4), (1, 1, 16)]
TOTALS = [1, 5]  # AIW's weights add to 1, but a tuner may also change the total.
CANDIDATES = [
    tuple(round(total * share / (sic + power + rate), 3) for share in (sic, 0, power, 0, rate))
    for total in TOTALS
    for sic, power, rate in SHARES
]
UNIFORM = CANDIDATES[0]


def systems(base: fim.System) -> dict[str, fim.System]:
    """Two users with a minimum rate and a tight total budget, and then at two other scales."""
    small = dict(users_transmit=1, users_reflect=1, subcarriers=2, antennas_x=2, antennas_z=1)
    home = base.replace(**small, min_rate=2, power_budget="total", max_power_w=0.02)
    return {
        "home": home,
        "a tenth of the power": home.replace(max_power_w=0.002, min_rate=0.5),
        "twice the size": home.replace(subcarriers=4, antennas_z=2, min_rate=4, max_power_w=0.04),
    }


def settings(study: fim.Study, name: str = "home") -> dict[str, Any]:
    """A curve on one of `systems`. The budget is tight, so the best power is near its top."""
    budget = {"episodes": study.profile.ablation_episodes, "power_range_db": 15}
    return budget | {"system": systems(study.system)[name]}


def try_weights(
    system: fim.System, training: fim.Training, candidates: list, seed: int
) -> xr.Dataset:
    """The final score of each candidate on one seed. They train side by side, in one stack."""
    rates = [training.actor_learning_rate] * len(candidates)
    trainer = make_trainer(system, training, [seed] * len(candidates), rates, "cpu")
    trainer.reward.fixed = torch.tensor(candidates, dtype=torch.float64)[:, None]
    with flushed_denormals():
        while not trainer.finished:
            trainer.episode()
    history = trainer.results().rename(run="candidate")
    return xr.Dataset({"score": final(history.score), "reward": final(history.reward)})


def tune(study: fim.Study) -> xr.DataArray:
    """Final scores at home, over `seed` and `candidate`."""
    changes = settings(study)
    system, training = changes.pop("system"), study.training.replace(reward="fixed", **changes)
    shared = {"system": system, "training": training, "candidates": CANDIDATES}
    probe = {"training": training.replace(episodes=3), "candidates": CANDIDATES[:2]}
    trials = study.map(try_weights, [shared | {"seed": seed} for seed in TUNING_SEEDS], probe)
    return xr.concat([trial.score for trial in trials], "seed")


def weightings(study: fim.Study) -> dict[str, dict[str, Any]]:
    """The three rivals, as changes to a curve."""
    best = CANDIDATES[int(np.argmax(tune(study).mean("seed").values))]
    fixed = {"uniform": UNIFORM, "tuned": best}
    return {"AIW": {}} | {k: {"reward": "fixed", "fixed_weights": nu} for k, nu in fixed.items()}


def at_home(study: fim.Study) -> xr.Dataset:
    """Histories over `weights`."""
    curves = {name: settings(study) | changes for name, changes in weightings(study).items()}
    return study.train(curves, over="weights")


def carried(study: fim.Study) -> xr.Dataset:
    """AIW and the weights tuned at home, unchanged, over the other `setting`s and `weights`."""
    rivals, elsewhere = weightings(study), list(systems(study.system))[1:]
    curves = {(k, w): settings(study, k) | rivals[w] for k in elsewhere for w in ("AIW", "tuned")}
    return study.train(curves, over=("setting", "weights"))
