"""The decision process of Section IV, for a batch of channel draws at once."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from fim_lib.learning.actions import action_layout, decode
from fim_lib.learning.draws import Draws
from fim_lib.learning.networks import Part
from fim_lib.learning.settings import Training, mean_gains
from fim_lib.model import datasets
from fim_lib.model.channels import draw_channels, estimate_arrays
from fim_lib.model.fading import Arrays, typical_gains
from fim_lib.model.metrics import Downlink
from fim_lib.model.physics import Allocation, Channels, Paths
from fim_lib.model.system import System, overrides

SPREAD = 0.3  # The typical size of a complex entry of the observation.
GAIN_DRAWS = 100  # They tell the mean gains of a subclass's channels to about a tenth.


def to_tensors(channels: Channels) -> list[Tensor]:
    """Channels as a list of tensors, which is how a trace takes them."""
    data = [channels.data[name] for name in sorted(channels.data)]
    return [*channels.direct, *channels.bs_ris, channels.ris_user, *data]


class Environment:
    """States and actions. Episodes are truncated, never terminated; rewards are in `rewards.py`."""

    def __init__(self, system: System, training: Training) -> None:
        self.system, self.training, self.draws = system, training, Draws(system, training)
        self.layout = action_layout(system, training.actions)
        self.parts: dict[str, Part] = {}  # what shares weights: here, nothing
        self.gains = typical_gains(system)
        measured: Sequence[float] | None = training.channel_gains
        if not measured and overrides(system, "draw"):
            measured = mean_gains(draw_channels(system, GAIN_DRAWS))
        if measured:
            noise = system.noise_power_w, system.noise_power_w, 1
            self.gains = [max(g / n, 1e-30) for g, n in zip(measured, noise, strict=True)]
        self._kept: tuple[Any, Any] = None, None

    @property
    def action_size(self) -> int:
        """The length of an action."""
        return sum(self.layout.values())

    @cached_property
    def example(self) -> Downlink:
        """A start on one draw, from which sizes and the names of constraints are read."""
        return self.start(self.tensors(self.draws.example))

    @cached_property
    def observation_size(self) -> int:
        """The length of an observation."""
        return self.observe(self.example).shape[-1]

    def tensors(self, arrays: Arrays, device: torch.device | str = "cpu") -> Channels:
        """Channels in single precision, as the agents take them."""
        exact = datasets.channels_from_arrays(self.system, arrays)
        return exact.map(lambda x: x.to(device, torch.cfloat if x.is_complex() else torch.float))

    def from_tensors(self, tensors: Iterator[Tensor]) -> Channels:
        """The inverse of `to_tensors`. It takes what it needs of `tensors`, and leaves the rest."""
        direct, bs_ris = (Paths(*islice(tensors, len(Paths._fields))) for _ in range(2))
        ris_user = next(tensors)
        data = {name: next(tensors) for name in sorted(self.example.data)}
        return Channels(direct, bs_ris, ris_user, data)

    def channels(
        self, seeds: Sequence[int], episode: int, device: Any = "cpu", scoring: bool = False
    ) -> tuple[Channels, Channels]:
        """What the agents see in an episode, and the truth, one seed's draws after another's."""
        draws, moving = self.draws, not scoring and self.draws.moving(episode)
        ahead = min(64, 1 + 1000 // len(seeds)) if moving else 1  # episodes drawn together
        now = slice(first := episode - episode % ahead, first + ahead)
        key = list(seeds), device, scoring, moving, first if moving else draws.stage(episode)
        if key != self._kept[0]:
            each = [draws.trained(s, now) if moving else draws.scored(s, episode) for s in seeds]
            arrays = datasets.concatenated(each)
            found = [self.tensors(arrays, device)]
            if self.system.estimation_error:
                found.append(self.tensors(estimate_arrays(self.system, arrays), device))
            self._kept = key, found
        found = self._kept[1]
        if moving or self.training.change == "held_out":  # A trace needs one layout throughout.
            found = [one.map(lambda x: x[episode - first :: ahead].contiguous()) for one in found]
        return found[-1], found[0]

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

    def apply(self, link: Downlink, action: Tensor) -> Downlink:
        """What an action (draw, ·) in [−1, 1] brings about. Only `link`'s channels matter here."""
        parts = dict(zip(self.layout, action.split(list(self.layout.values()), -1), strict=True))
        return decode(self.system, self.training, parts, link.channels)

    def explore(self, count: int) -> tuple[Tensor, Downlink]:
        """Random actions, the same in every call, and what each brings about on one draw."""
        generator = torch.Generator().manual_seed(0)
        actions = 2 * torch.rand(count, self.action_size, generator=generator) - 1
        channels = self.example.channels.map(lambda x: x.expand(count, *x.shape[1:]))
        return actions, self.apply(self.start(channels), actions)

    def complete(self, channels: Channels, allocation: Allocation) -> Allocation:
        """What `apply` decided, with any part that no observation needs. Here there is none."""
        return allocation

    def baseline(self, first: Allocation, steps: Downlink) -> Tensor:
        """(run, step): the utility that a step's reward is measured from. No action affects it."""
        return torch.zeros_like(steps.sum_rate)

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
            link = self.apply(link, act(self.observe(link)))
        return self.complete(channels, link.allocation)
