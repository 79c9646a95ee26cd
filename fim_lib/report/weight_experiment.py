"""AIW against uniform and tuned fixed weights, for 2_adaptive_weights.ipynb and the summary."""

from typing import Any

import xarray as xr

from fim_lib.analysis.statistics import final
from fim_lib.store.study import Study

# Weights of (sic, users per subcarrier, power, scattering, min_rate). Like AIW's they add to 1,
# and polar actions never violate the second or the fourth.
CANDIDATES = [(0.8, 0, 0.1, 0, 0.1), (0.3, 0, 0.4, 0, 0.3), (0.1, 0, 0.1, 0, 0.8)]
TUNING_SEEDS = [1000]


def settings(study: Study) -> dict[str, dict[str, Any]]:
    """The two settings. The binding one has a power scale that suits its budget, and two users:
    with four, the agent hardly ever meets every minimum rate, and all weights would score 0."""
    budget = {"episodes": study.profile.ablation_episodes}
    pair = study.system.replace(users_transmit=1, users_reflect=1)
    tight = pair.replace(min_rate=2, power_budget="total", max_power_w=0.1)
    return {"default": budget, "binding": budget | {"system": tight, "power_range_db": 15}}


def compare_weights(study: Study) -> tuple[xr.Dataset, dict[str, Any]]:
    """Histories over `setting` and `weights`, and the tuned weights of each setting."""
    cases = settings(study)
    trials = {
        (name, index): changes | {"reward": "fixed", "fixed_weights": weights}
        for name, changes in cases.items()
        for index, weights in enumerate(CANDIDATES)
    }
    tuning = study.train(trials, over=("setting", "candidate"), seeds=TUNING_SEEDS)
    merit = final(tuning.feasible_energy_efficiency).mean("seed")
    tuned = {name: CANDIDATES[merit.sel(setting=name).values.argmax()] for name in cases}
    curves = {}
    for name, changes in cases.items():
        curves[name, "AIW"] = changes
        curves[name, "uniform"] = changes | {"reward": "fixed"}
        curves[name, "tuned"] = changes | {"reward": "fixed", "fixed_weights": tuned[name]}
    return study.train(curves, over=("setting", "weights")), tuned
