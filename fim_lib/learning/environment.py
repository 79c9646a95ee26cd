"""The decision process of Section IV, for a batch of channel draws at once."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from fim_lib.learning.actions import action_layout, decode
from fim_lib.learning.settings import Absent, Training
from fim_lib.model import datasets, pairing
from fim_lib.model.channels import estimate_arrays
from fim_lib.model.fading import Arrays, draw_arrays, typical_gains
from fim_lib.model.metrics import Downlink
from fim_lib.model.physics import Allocation, Channels, Paths
from fim_lib.model.system import System

SPREAD = 0.3  # The typical size of a complex entry of the observation.


class Draws:
    """The channels on which a seed trains and is scored.

    "fixed" uses `draw_channels(system, 1, seed)` for both. "fresh" is scored on
    `draw_channels(system, score_draws, seed)`, and trains on a stream that no user can draw.
    A user's own channels are taken in turn, and scored on the first `score_draws` of them.
    """

    def __init__(self, system: System, training: Training) -> None:
        self.system, self.training = system, training

    @cached_property
    def own(self) -> xr.Dataset:
        """The user's channels."""
        given: Any = self.training.channels
        channels = given() if isinstance(given, Absent) else given
        pairing.require_truth(channels)
        return channels if "draw" in channels.dims else channels.expand_dims("draw")

    @cached_property
    def _own_arrays(self) -> Arrays:
        return datasets.channel_arrays(self.system, self.own)

    def scored(self, seed: int, episode: int) -> Arrays:
        """The draws on which a seed is scored in an episode."""
        draws = slice(0, self.training.score_draws)
        if self.training.channels is not None:
            return {name: values[draws] for name, values in self._own_arrays.items()}
        if self.training.protocol == "fresh":
            return draw_arrays(self.system, seed, draws)
        change = self.training.change if episode >= self.training.episodes // 2 else "none"
        arrays = draw_arrays(
            self.system, seed, slice(1, 2) if change == "geometry" else slice(0, 1)
        )
        if change == "channel":  # Users and scatterers stay where they are; every phase is new.
            for name, other in draw_arrays(self.system, seed, slice(1, 2)).items():
                if np.iscomplexobj(other):
                    arrays[name] = np.abs(arrays[name]) * np.exp(1j * np.angle(other))
        return arrays

    def trained(self, seed: int, episodes: slice) -> Arrays:
        """The draws on which a seed trains in some episodes; under "fixed", in the first of them."""
        if self.training.channels is not None:
            draws = range(episodes.start, episodes.stop)
            return {k: values.take(draws, 0, mode="wrap") for k, values in self._own_arrays.items()}
        if self.training.protocol == "fresh":
            return draw_arrays(self.system, seed, episodes, training=True)
        return self.scored(seed, episodes.start)

    def dataset(self, seed: int, episode: int) -> xr.Dataset:
        """`scored`, labelled."""
        if self.training.channels is not None:
            return self.own.isel(draw=slice(self.training.score_draws))
        arrays = {k: v for k, v in self.scored(seed, episode).items() if k in datasets.SCHEMA}
        draws = np.arange(len(arrays["direct_gain"]))
        channels = datasets.make_dataset(self.system, arrays, draw=draws)
        return channels.assign_attrs(seed=seed) if self.training.change == "none" else channels


def to_tensors(channels: Channels) -> list[Tensor]:
    """Channels as seven tensors, which is how a trace takes them."""
    return [*channels.direct, *channels.bs_ris, channels.ris_user]


def from_tensors(tensors: Sequence[Tensor]) -> Channels:
    """The inverse of `to_tensors`."""
    return Channels(Paths(*tensors[:3]), Paths(*tensors[3:6]), tensors[6])


class Environment:
    """States and actions. Episodes are truncated, never terminated; rewards are in `rewards.py`."""

    def __init__(self, system: System, training: Training) -> None:
        self.system, self.training, self.draws = system, training, Draws(system, training)
        self.layout = action_layout(system, training.actions)
        self.action_size = sum(self.layout.values())
        self.gains = typical_gains(system)
        if training.channel_gains:
            noise = system.noise_power_w, system.noise_power_w, 1
            self.gains = [
                max(g / n, 1e-30) for g, n in zip(training.channel_gains, noise, strict=True)
            ]
        self._kept: tuple[Any, Any] = None, None

    @cached_property
    def example(self) -> Downlink:
        """A start on one draw, from which sizes and the names of constraints are read."""
        return self.start(self.tensors(draw_arrays(self.system, 0, slice(0, 1))))

    @cached_property
    def observation_size(self) -> int:
        """The length of an observation."""
        return self.observe(self.example).shape[-1]

    def tensors(self, arrays: Arrays, device: torch.device | str = "cpu") -> Channels:
        """Channels in single precision, as the agents take them."""
        exact = datasets.channels_from_arrays(self.system, arrays)
        return exact.map(lambda x: x.to(device, torch.cfloat if x.is_complex() else torch.float))

    def channels(
        self, seeds: Sequence[int], episode: int, device: Any = "cpu", scoring: bool = False
    ) -> tuple[Channels, Channels]:
        """What the agents see in an episode, and the truth, one seed's draws after another's."""
        training, draws = self.training, self.draws
        moving = not scoring and (training.protocol == "fresh" or training.channels is not None)
        key = list(seeds), device, scoring, episode if moving else episode >= training.episodes // 2
        if key != self._kept[0]:
            now = slice(episode, episode + 1)
            each = [draws.scored(s, episode) if scoring else draws.trained(s, now) for s in seeds]
            arrays = {name: np.concatenate([one[name] for one in each]) for name in each[0]}
            seen = truth = self.tensors(arrays, device)
            if self.system.estimation_error:
                seen = self.tensors(estimate_arrays(self.system, arrays), device)
            self._kept = key, (seen, truth)
        return self._kept[1]

    def allocation(self, *tensors: Tensor) -> Allocation:
        """An allocation from its fields in order, the system's own included."""
        own = zip(self.system.variables(), tensors[4:], strict=False)
        return self.system.allocation(*tensors[:4], **dict(own))

    def start(self, channels: Channels) -> Downlink:
        """y = 0 and silence."""
        system, zeros, draws = self.system, channels.ris_user.new_zeros, len(channels.ris_user)
        beam = zeros(draws, system.users, system.subcarriers, system.antennas)
        blocks = zeros(draws, 2, system.groups, system.group_size, system.group_size)
        idle = self.allocation(beam[:, 0, 0].real, beam, beam[..., 0].real, blocks)
        return Downlink(system, channels, idle, rate=idle.assigned)

    def apply(self, channels: Channels, action: Tensor) -> Downlink:
        """What an action (draw, ·) in [−1, 1] brings about."""
        parts = dict(zip(self.layout, action.split(list(self.layout.values()), -1), strict=True))
        return decode(self.system, self.training, parts, channels)

    def observe(self, link: Downlink) -> Tensor:
        """The state {g, H, h, Γ, R_T}, (draw, ·), scaled to order one.

        Γ enters as its rate, and R_T per subcarrier; 8 bit/s/Hz counts as typical.
        """
        if self.training.observation:
            own = torch.as_tensor(self.training.observation(link))
            if own.is_complex() or own.shape[:-1] != link.allocation.height.shape[:-1]:
                raise ValueError("observation must give real numbers, one row for each draw")
            return own.to(link.allocation.height)
        links = [link.direct, link.bs_ris, link.ris_user] if self.system.has_ris else [link.direct]
        scaled = zip(links, self.gains, strict=False)
        parts = [torch.view_as_real(x).flatten(-4) * (SPREAD / math.sqrt(g)) for x, g in scaled]
        rate = link.rate.flatten(-2) * (SPREAD / 8)
        return torch.cat([*parts, rate, rate.sum(-1, keepdim=True) / self.system.subcarriers], -1)

    def decide(self, act: Callable[[Tensor], Tensor], channels: Channels) -> Allocation:
        """Let `act`, from observations to actions, play one episode; its last action counts."""
        link = self.start(channels)
        for _ in range(self.training.steps_per_episode):
            link = self.apply(channels, act(self.observe(link)))
        return link.allocation
