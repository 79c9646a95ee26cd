"""Policies on channels that they have not seen, and the controls that such a score must beat."""

from functools import partial

import numpy as np
import xarray as xr

import fim_lib as fim

UNSEEN = 2000  # the seed of the test draws
CONSTANT_W = 0.04  # per subcarrier; about what the solver radiates on the default system


def wrong_channel(system: fim.System, channels: xr.Dataset, policy) -> xr.Dataset:
    """What `policy` decides when it is shown other draws than those that it is scored on."""
    others = fim.draw_channels(system, int(channels.draw.max()) + 1, UNSEEN + 1)
    return policy(system, others.sel(draw=channels.draw)).drop_attrs()


def constant_power(system: fim.System, channels: xr.Dataset) -> xr.Dataset:
    """Random surfaces, users and beams, with the same power on every subcarrier."""
    chosen = fim.random_allocation(system, channels)
    radiated = (abs(chosen.beam) ** 2).sum(["user", "antenna"])
    return chosen.assign(beam=chosen.beam * np.sqrt(CONSTANT_W / radiated))


def unseen(study: fim.Study, methods: dict) -> xr.Dataset:
    """Metrics over `scheme` and the test draws."""
    return study.sweep({"test": study.system}, methods, seed=UNSEEN).isel(case=0, drop=True)


def policies_unseen(study: fim.Study, run: fim.Run, misled: bool = False) -> xr.Dataset:
    """The same with one scheme a seed. A diverged run has no policy, and counts as infeasible."""
    sound = [seed for seed in study.seeds if not run.history.diverged.sel(seed=seed)]
    methods = {f"{seed}": run.policy(seed) for seed in sound}
    if misled:
        methods = {name: partial(wrong_channel, policy=one) for name, one in methods.items()}
    table = unseen(study, methods or {"none": fim.random_allocation})
    nothing = {"feasible_energy_efficiency": 0.0, "feasible": False}
    return table.reindex(scheme=[f"{seed}" for seed in study.seeds], fill_value=nothing)


def share(values: xr.DataArray, best: xr.DataArray) -> xr.Dataset:
    """A share of the best found. Its interval is over seeds if there are several, else draws."""
    if values.sizes["scheme"] > 1:
        return fim.statistics.ratio_interval(values.mean("draw"), best.mean(), "scheme")
    return fim.statistics.ratio_interval(
        values.squeeze("scheme"), best.squeeze("scheme", drop=True)
    )
