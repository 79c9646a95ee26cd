"""The decision process of Section IV, for a batch of channel draws at once."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fim_lib.learning.actions import action_layout, decode_beams, decode_surfaces
from fim_lib.learning.settings import Training
from fim_lib.model import datasets
from fim_lib.model.channels import estimate_arrays
from fim_lib.model.fading import draw_arrays, typical_gains
from fim_lib.model.metrics import Downlink, Metrics
from fim_lib.model.physics import Allocation, Channels, array_response, channel_rows, combine
from fim_lib.model.system import System

SPREAD = 0.3  # The typical size of a complex entry of the observation.


def protocol_arrays(
    system: System, training: Training, seed: int, episode: int, scoring: bool = False
) -> datasets.Arrays:
    """The draw that a seed trains on in an episode, or the draws on which it is scored then.

    "fixed" uses `draw_channels(system, 1, seed)` for both. "fresh" is scored on
    `draw_channels(system, score_draws, seed)`, and trains on a stream that no user can draw.
    """
    if training.protocol == "fresh" and scoring:
        return draw_arrays(system, seed, slice(0, training.score_draws))
    if training.protocol == "fresh":
        return draw_arrays(system, seed, slice(episode, episode + 1), training=True)
    change = training.change if episode >= training.episodes // 2 else "none"
    arrays = draw_arrays(system, seed, slice(1, 2) if change == "geometry" else slice(0, 1))
    if change == "channel":  # Users and scatterers stay where they are; every phase is new.
        for name, other in draw_arrays(system, seed, slice(1, 2)).items():
            if np.iscomplexobj(other):
                arrays[name] = np.abs(arrays[name]) * np.exp(1j * np.angle(other))
    return arrays


def episode_channels(
    system: System,
    training: Training,
    seeds: Sequence[int],
    episode: int,
    device: torch.device | str = "cpu",
    scoring: bool = False,
) -> tuple[Channels, Channels | None]:
    """`Environment.reset`'s arguments for each seed's `protocol_arrays`, one after another."""
    each = [protocol_arrays(system, training, seed, episode, scoring) for seed in seeds]
    arrays = {name: np.concatenate([one[name] for one in each]) for name in each[0]}

    def tensors(values: datasets.Arrays) -> Channels:
        exact = datasets.channels_from_arrays(system, values)
        return exact.map(lambda x: x.to(device, torch.cfloat if x.is_complex() else torch.float))

    if system.estimation_error:
        return tensors(estimate_arrays(system, arrays)), tensors(arrays)
    return tensors(arrays), None


class Environment:
    """The state is the paper's, {h, g, H, Γ, R_T} at the previous y, scaled to order one.

    Episodes are truncated by the caller, never terminated. Rewards are in `rewards.py`.
    """

    def __init__(self, system: System, training: Training) -> None:
        self.system, self.training = system, training
        self.layout = action_layout(system, training.actions)
        self.action_size = sum(self.layout.values())
        links, elements = system.users * system.subcarriers, system.ris_elements
        surface = 0 if system.ris == "none" else links + system.subcarriers * system.antennas
        self.observation_size = 2 * (links * system.antennas + surface * elements) + links + 1
        self._scales = [SPREAD / math.sqrt(power) for power in typical_gains(system)]

    def reset(self, channels: Channels, truth: Channels | None = None) -> Tensor:
        """Start from y = 0 and silence. The agent sees `channels`; `truth`, if given, scores it."""
        self.channels, self.truth = channels, truth
        silence = torch.zeros_like(channels.direct.gain[..., 0].real)
        flat = silence.new_zeros(*silence.shape[:-2], self.system.antennas)
        return self._observe(self._respond(flat), silence)

    def step(self, action: Tensor) -> tuple[Tensor, Metrics, Allocation]:
        """Act on every draw: the next observation, the metrics and the decoded allocation."""
        observation, rows, allocation = self.advance(action)
        return (
            observation,
            Downlink(self.system, self.channels, allocation, rows=rows).metrics(),
            allocation,
        )

    def advance(self, action: Tensor) -> tuple[Tensor, Tensor, Allocation]:
        """`step`, with the true channel rows in place of the metrics, to be scored in bulk."""
        system, training = self.system, self.training
        parts = dict(zip(self.layout, action.split(list(self.layout.values()), -1), strict=True))
        height, blocks = decode_surfaces(system, training, parts)
        links = self._respond(height)
        if system.ris == "none":
            rows = links[0].conj()
        else:
            rows = combine(system, links[0], links[1], links[2], blocks)
        allocation = decode_beams(system, training, parts, rows, height, blocks)
        sinr = Downlink(system, self.channels, allocation, rows=rows).sinr
        if self.truth is not None:
            rows = channel_rows(system, self.truth, height, blocks)
        return self._observe(links, sinr), rows, allocation

    def decide(
        self, act: Callable[[Tensor], Tensor], channels: Channels, truth: Channels | None = None
    ) -> tuple[Metrics, Allocation]:
        """Let `act`, from observations to actions, play one episode; its last action counts."""
        observation = self.reset(channels, truth)
        for _ in range(self.training.steps_per_episode):
            observation, rows, allocation = self.advance(act(observation))
        return Downlink(self.system, self.channels, allocation, rows=rows).metrics(), allocation

    def _respond(self, height: Tensor) -> list[Tensor]:
        """g and, with a RIS, H and h."""
        direct = array_response(self.channels.direct, height)
        if self.system.ris == "none":
            return [direct]
        return [direct, array_response(self.channels.bs_ris, height), self.channels.ris_user]

    def _observe(self, links: list[Tensor], sinr: Tensor) -> Tensor:
        """Γ enters as its rate, and R_T per subcarrier; 8 bit/s/Hz counts as typical."""
        scaled = zip(links, self._scales, strict=False)
        parts = [torch.view_as_real(link).flatten(-4) * scale for link, scale in scaled]
        rate = sinr.flatten(-2).log1p() * (SPREAD / 8 / math.log(2))
        return torch.cat([*parts, rate, rate.sum(-1, keepdim=True) / self.system.subcarriers], -1)
