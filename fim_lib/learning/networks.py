"""The actor, the critics and the meta-critic of one run, as ordinary modules."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fim_lib.learning.settings import Training

LOG_STD_RANGE = (-20.0, 2.0)
ACTION_GAIN = 3.0  # On a critic's input, so that the larger observation does not drown the action.


class Dense(nn.Module):
    """`nn.Linear` with its weight as (inputs, outputs), the order in which policies are saved."""

    def __init__(self, inputs: int, outputs: int, scale: float = 1.0) -> None:
        super().__init__()
        bound = scale / inputs**0.5
        self.weight = nn.Parameter(torch.empty(inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))

    def forward(self, inputs: Tensor) -> Tensor:
        if len(self.bias) == 1:  # A sum can be compiled; a product is a call to BLAS.
            return (inputs * self.weight[:, 0]).sum(-1, keepdim=True) + self.bias
        return inputs @ self.weight + self.bias


def mlp(*sizes: int, last_scale: float = 1.0) -> nn.Sequential:
    """ReLU layers, and then a linear one whose first weights are scaled by `last_scale`."""
    hidden = [module for pair in pairwise(sizes[:-1]) for module in (Dense(*pair), nn.ReLU())]
    return nn.Sequential(*hidden, Dense(sizes[-2], sizes[-1], last_scale))


def build(network: Callable[..., nn.Module], *sizes: int) -> nn.Module:
    """A user's network for one run: a copy of their module, or what their function makes."""
    return deepcopy(network) if isinstance(network, nn.Module) else network(*sizes)


class Sample(NamedTuple):
    """What an actor decides."""

    action: Tensor  # (..., action), in [−1, 1]
    log_probability: Tensor  # (...,), and 0 if no noise was used
    mean: Tensor  # (..., action), μ before tanh


class Actor(nn.Module):
    """π. Its `network` gives μ and, for SAC, then log σ; the action is tanh(μ + σ·noise)."""

    def __init__(self, training: Training, observation_size: int, action_size: int) -> None:
        super().__init__()
        self.soft, self.log_std_offset = training.soft, math.log(training.exploration_noise)
        outputs = action_size * (2 if self.soft else 1)
        if training.actor is None:  # Ours holds the offset in its last bias.
            self.network: Any = mlp(observation_size, *training.hidden, outputs, last_scale=0.1)
            *_, last_bias = self.network.parameters()
            last_bias.data[action_size:] += self.log_std_offset
            self.log_std_offset = 0.0
        else:
            self.network = build(training.actor, observation_size, outputs)
        shape = tuple(self.network(torch.zeros(2, observation_size)).shape)
        if shape != (2, outputs):
            raise ValueError(f"actor: 2 observations gave shape {shape}, not {(2, outputs)}")

    def forward(self, observation: Tensor, noise: Tensor | None = None) -> Sample:
        mean = self.network(observation)
        if self.soft:
            mean, log_std = mean.chunk(2, -1)
        if noise is None or not self.soft:
            return Sample(mean.tanh(), torch.zeros_like(mean[..., 0]), mean)
        log_std = (log_std + self.log_std_offset).clamp(*LOG_STD_RANGE)
        action = (mean + log_std.exp() * noise).tanh()
        gaussian = -(noise.square() + math.log(2 * math.pi)) / 2 - log_std
        return Sample(action, (gaussian - (1 - action * action + 1e-6).log()).sum(-1), mean)

    def features(self, observation: Tensor) -> Tensor:
        """The last hidden layer, which the meta-critic reads."""
        if hasattr(self.network, "features"):
            return self.network.features(observation)
        if not isinstance(self.network, nn.Sequential):
            raise TypeError("actor: a meta-critic needs an nn.Sequential, or a method `features`")
        return nn.Sequential(*list(self.network)[:-1])(observation)


class Critic(nn.Module):
    """Q(s, a). It starts flat in the action, or the actor would first run down a random slope."""

    def __init__(self, observation_size: int, action_size: int, hidden: Sequence[int]) -> None:
        super().__init__()
        first: Any
        first, *rest = mlp(observation_size + action_size, *hidden, 1)
        # The first layer is kept in halves, so that no gradient is taken for the observation.
        self.observation_weight = nn.Parameter(first.weight.data[:observation_size])
        self.action_weight = nn.Parameter(torch.zeros(action_size, hidden[0]))
        self.bias, self.rest = first.bias, nn.Sequential(*rest)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        from_action = ACTION_GAIN * (action @ self.action_weight)
        return self.rest(observation @ self.observation_weight + from_action + self.bias)


class Critics(nn.ModuleList):
    """Several critics, whose values are (critic, batch)."""

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return torch.stack([critic(observation, action).reshape(len(action)) for critic in self])


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """A module's parameters and buffers by name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())
