"""Policies on channels that they have not seen, and the controls that such a score must beat."""

from functools import partial

import numpy as np
import torch
import xarray as xr

import fim_lib as fim
from fim_lib.learning import shared
from fim_lib.learning.policy import allocate
from fim_lib.learning.runs import make_trainer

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


def hand_rule(system: fim.System, channels: xr.Dataset) -> xr.Dataset:
    """The shared networks' features and nudges, with a rule in the actor's place.

    Each phase turns into line, each split follows its two sides' pull, and each antenna takes the
    best of its nearby heights.
    """
    environment = shared.make_environment(system, fim.Training(networks="shared"))

    def act(observation: torch.Tensor) -> torch.Tensor:
        sizes = [part.count * part.features for part in environment.parts.values()]
        pieces = zip(environment.parts.items(), observation.split(sizes, -1), strict=True)
        seen = {name: x.unflatten(-1, (part.count, -1)) for (name, part), x in pieces}
        nudges = []
        if "element" in seen:
            real, imaginary, size, _, split = seen["element"].split(2, -1)
            wanted = torch.atan2(size[..., 1:], size[..., :1]) - torch.pi / 4
            turn = -torch.atan2(imaginary, real) / shared.PHASE_STEP
            nudges.append(torch.cat([turn, (wanted - split) / shared.SPLIT_STEP], -1).flatten(-2))
        if "antenna" in seen:
            gained = torch.nn.functional.pad(seen["antenna"][..., :-1], (0, 1))
            nudges.append(torch.tensor([*shared.NEARBY, 0])[gained.argmax(-1)])
        return torch.cat(nudges, -1).clamp(-1, 1)

    return allocate(environment, channels, partial(environment.decide, act))


# The methods that do not learn. The two efforts of `solve` are near the policies' times.
CONTROLS = {
    "solver": fim.solve,
    "solver, effort 0.15": partial(fim.solve, effort=0.15),
    "solver, effort 0.02": partial(fim.solve, effort=0.02),
    "hand rule": hand_rule,
    "random surfaces": fim.random_surfaces,
    "constant power": constant_power,
}


def untrained(system: fim.System, channels: xr.Dataset, home: fim.System, training, seed: int):
    """What a seed's first weights decide, before any `training` on the system `home`."""
    first = make_trainer(home, training.replace(episodes=1), [seed], [1.0], "cpu").results()
    first = first.rename(run="seed").assign_coords(seed=[seed])
    return fim.Run(first.assign(diverged=("seed", [False]))).policy(seed)(system, channels)


def no_policy(system: fim.System, channels: xr.Dataset) -> xr.Dataset:
    """Stands for a run that diverged. Half an assignment breaks (3f), so it is never feasible."""
    chosen = fim.random_allocation(system, channels)
    return chosen.assign(assigned=0.5 * chosen.assigned)


def of(values: xr.Dataset, learner: str, condition: str) -> xr.Dataset:
    """One scheme a seed, out of a sweep whose labels are like "flat, trained, seed 0"."""
    start = f"{learner}, {condition}, "
    chosen = values.isel(scheme=values.scheme.str.startswith(start).values)
    return chosen.assign_coords(scheme=[one.removeprefix(start) for one in chosen.scheme.values])


def share(values: xr.DataArray, best: xr.DataArray) -> xr.Dataset:
    """A share of the best found. Its interval is over seeds if there are several, else draws."""
    if values.sizes.get("scheme", 1) > 1:
        return fim.statistics.ratio_interval(values.mean("draw"), best.mean(), "scheme")
    return fim.statistics.ratio_interval(values.squeeze(drop=True), best.squeeze(drop=True))
