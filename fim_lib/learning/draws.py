"""Which channels a run meets in each episode."""

from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from fim_lib.learning.settings import Absent, Training
from fim_lib.model import datasets, pairing
from fim_lib.model.channels import draw_channels, keys_of
from fim_lib.model.fading import Arrays, draw_arrays
from fim_lib.model.system import System, overrides

BLOCK = 64  # Training calls a subclass's `draw` for this many episodes at a time.
TRAINING_SEEDS = 2**63  # It takes seeds from here up, which NumPy's and torch's generators accept.


def _each_draw(arrays: Arrays) -> set[bytes]:
    """The links of each draw, as bytes to compare."""
    draws = zip(*(arrays[name] for name in datasets.LINKS if name in arrays), strict=True)
    return {b"".join(values.tobytes() for values in draw) for draw in draws}


class Draws:
    """The channels on which a seed trains and is scored.

    "fixed" uses `draw_channels(system, 1, seed)` for both, until a `change`. "fresh" is scored on
    `draw_channels(system, score_draws, seed)`, and trains on a stream that no user can draw.
    A user's own channels are taken in turn, and scored on the first `score_draws` of them.
    The arrays come with each draw's `key`, which seeds its estimation error.
    """

    def __init__(self, system: System, training: Training) -> None:
        self.system, self.training = system, training
        self._paths: dict[int, Arrays] = {}

    @cached_property
    def own(self) -> xr.Dataset:
        """The user's channels."""
        given: Any = self.training.channels
        channels = given() if isinstance(given, Absent) else given
        pairing.require_truth(channels)
        return pairing.aligned(channels)

    @cached_property
    def _own_arrays(self) -> Arrays:
        keys = np.array([*keys_of(self.own)])
        return datasets.channel_arrays(self.system, self.own) | {"key": keys}

    def _drawn(
        self, seed: int, draws: slice, training: bool = False, correlation: float | None = None
    ) -> Arrays:
        labels = xr.Dataset(coords={"draw": np.arange(draws.start, draws.stop)})
        keys = keys_of(labels.assign_attrs(seed=f"training {seed}" if training else seed))
        if not overrides(self.system, "draw"):  # The same values, without a dataset's overhead.
            arrays = draw_arrays(self.system, seed, draws, training, correlation)
        elif training:
            arrays = self._unseen(seed, draws)
        else:
            whole = self._from_system(draws.stop, seed, correlation)
            arrays = {name: values[draws] for name, values in whole.items()}
        return arrays | {"key": np.array([*keys])}

    def _from_system(self, draws: int, seed: int, correlation: float | None = None) -> Arrays:
        channels = draw_channels(self.system, draws, seed, correlation)
        return datasets.channel_arrays(self.system, channels)

    def _unseen(self, seed: int, episodes: slice) -> Arrays:
        """A subclass's training draws, of which none may be one that the seed is scored on."""
        blocks = range(episodes.start // BLOCK, (episodes.stop - 1) // BLOCK + 1)
        seeds = (np.random.default_rng([seed, block]).integers(TRAINING_SEEDS) for block in blocks)
        each = [self._from_system(BLOCK, TRAINING_SEEDS + int(one)) for one in seeds]
        part = np.arange(episodes.start, episodes.stop) - blocks.start * BLOCK
        arrays = {name: values[part] for name, values in datasets.concatenated(each).items()}
        if _each_draw(arrays) & _each_draw(self.scored(seed, 0)):
            raise ValueError(
                f"{type(self.system).__name__}.draw gave the same channel for two seeds, so training "
                "would see its test draws. Pass a fixed set of channels as channels="
            )
        return arrays

    @cached_property
    def example(self) -> Arrays:
        """One draw of the system, with the further variables that the run will meet."""
        arrays = self._drawn(0, slice(0, 1))
        if not isinstance(self.training.channels, xr.Dataset):
            return arrays
        further = datasets.further_variables(self.own)
        links = {name: arrays[name] for name in arrays if name in datasets.LINKS}
        return links | {name: one.values[:1] for name, one in further.items()}

    def stage(self, episode: int) -> int:
        """How often the scored channel has changed by an episode."""
        training, episode = self.training, min(episode, self.training.episodes - 1)
        if training.change in ("channel", "geometry"):
            return ((episode + 1) * (training.changes + 1) - 1) // training.episodes
        return episode if training.change == "drift" else 0

    def moving(self, episode: int) -> bool:
        """Whether this episode has a draw of its own."""
        training = self.training
        if training.change == "held_out":
            return episode < training.episodes // 2
        own = training.channels is not None
        return own or training.protocol == "fresh" or training.change == "drift"

    def scored(self, seed: int, episode: int) -> Arrays:
        """The draws on which a seed is scored in an episode."""
        draws = slice(0, self.training.score_draws)
        if self.training.channels is not None:
            return {name: values[draws] for name, values in self._own_arrays.items()}
        if self.training.protocol == "fresh":
            return self._drawn(seed, draws)
        now = slice(stage := self.stage(episode), stage + 1)
        if self.training.change == "drift":
            return self.trained(seed, now)
        arrays = self._drawn(seed, now)
        if self.training.change == "channel" and stage:  # Only the phases are new.
            for name, first in self._drawn(seed, slice(0, 1)).items():
                if name == "key":
                    continue
                turn = np.exp(1j * np.angle(arrays[name]))
                arrays[name] = np.abs(first) * turn if np.iscomplexobj(first) else first
        return arrays

    def trained(self, seed: int, episodes: slice) -> Arrays:
        """The draws on which a seed trains in some episodes, or its one draw in the first."""
        training, draws = self.training, range(episodes.start, episodes.stop)
        if not self.moving(episodes.start):
            return self.scored(seed, episodes.start)
        if training.channels is not None:
            return {k: values.take(draws, 0, mode="wrap") for k, values in self._own_arrays.items()}
        if training.change != "drift":
            return self._drawn(seed, episodes, training=True)
        if seed not in self._paths:
            whole, rho = slice(0, training.episodes), training.correlation
            self._paths[seed] = self._drawn(seed, whole, correlation=rho)
        return {k: values.take(draws, 0, mode="clip") for k, values in self._paths[seed].items()}

    def dataset(self, seed: int, episode: int) -> xr.Dataset:
        """`scored`, with the seed and labels that give each draw the same key."""
        if self.training.channels is not None:
            return self.own.isel(draw=slice(self.training.score_draws))
        scored = self.scored(seed, episode)
        arrays = {name: values for name, values in scored.items() if name in datasets.LINKS}
        draws = self.stage(episode) + np.arange(len(scored["key"]))
        drift = (
            {"correlation": self.training.correlation} if self.training.change == "drift" else {}
        )
        channels = datasets.make_dataset(self.system, arrays, draw=draws)
        for name, one in datasets.further_variables(draw_channels(self.system)).items():
            channels[name.removeprefix(datasets.DATA)] = one.dims, scored[name], one.attrs
        return channels.assign_attrs(seed=seed, **drift)
