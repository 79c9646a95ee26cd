"""The actor, the critics and the meta-critic of one run, as ordinary modules."""

import math
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fim_lib.learning.settings import Training

LOG_STD_RANGE = (-20.0, 2.0)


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


class Part(NamedTuple):
    """Things of one kind that share their weights, such as the elements of the RIS."""

    count: int  # type: ignore[assignment]
    features: int  # that each has in an observation
    actions: int  # entries that each has in an action


def _each(joined: Tensor, parts: Sequence[Part], field: str) -> list[Tensor]:
    """An observation or action (..., ·) as one tensor (..., count, `field`) for each part."""
    pieces = joined.split([part.count * getattr(part, field) for part in parts], -1)
    return [x.unflatten(-1, (part.count, -1)) for x, part in zip(pieces, parts, strict=True)]


class SharedNetwork(nn.Module):
    """One small network for each kind of part, which maps its features to its own outputs."""

    def __init__(self, parts: Sequence[Part], networks: Iterable[nn.Sequential]) -> None:
        super().__init__()
        self.parts, self.networks = parts, nn.ModuleList(networks)

    def forward(self, observation: Tensor) -> Tensor:
        """Every μ, and then every log σ if there is one."""
        inputs = zip(
            self.networks, _each(observation, self.parts, "features"), self.parts, strict=True
        )
        outputs = [net(x).unflatten(-1, (-1, part.actions)) for net, x, part in inputs]
        return torch.cat([x.transpose(-3, -2).flatten(-2) for x in outputs], -1).flatten(-2)

    def features(self, observation: Tensor) -> Tensor:
        """The last hidden layer, averaged over each kind of part and then set side by side."""
        inputs = zip(self.networks, _each(observation, self.parts, "features"), strict=True)
        return torch.cat([last_hidden(net, x).mean(-2) for net, x in inputs], -1)


def last_hidden(network: Any, inputs: Tensor) -> Tensor:
    """What goes into the last layer of an `nn.Sequential`."""
    return nn.Sequential(*list(network)[:-1])(inputs)


def actor_network(training: Training, inputs: int, actions: int) -> nn.Sequential:
    """Layers to μ and, for SAC, log σ, which starts near that of `exploration_noise`."""
    network = mlp(inputs, *training.hidden, actions * (1 + training.soft), last_scale=0.1)
    *_, last_bias = network.parameters()
    last_bias.data[actions:] += math.log(training.exploration_noise)
    return network


class Sample(NamedTuple):
    """What an actor decides."""

    action: Tensor  # (..., action), in [−1, 1]
    log_probability: Tensor  # (...,), and 0 if no noise was used
    mean: Tensor  # (..., action), μ before tanh


class Actor(nn.Module):
    """π. Its `network` gives μ and, for SAC, then log σ; the action is tanh(μ + σ·noise)."""

    def __init__(
        self,
        training: Training,
        observation_size: int,
        action_size: int,
        parts: Sequence[Part] = (),
    ) -> None:
        super().__init__()
        self.soft, self.log_std_offset = training.soft, 0.0
        outputs = action_size * (2 if self.soft else 1)
        if training.actor is not None:
            self.network: Any = build(training.actor, observation_size, outputs)
            self.log_std_offset = math.log(training.exploration_noise)
        elif parts:
            self.network = SharedNetwork(parts, (actor_network(training, *p[1:]) for p in parts))
        else:
            self.network = actor_network(training, observation_size, action_size)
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
        return last_hidden(self.network, observation)


class Critic(nn.Module):
    """Q(s, a). It starts flat in the action, or the actor would first run down a random slope."""

    def __init__(self, training: Training, observation_size: int, action_size: int) -> None:
        super().__init__()
        hidden, self.action_gain = training.hidden, training.action_gain
        first: Any
        first, *rest = mlp(observation_size + action_size, *hidden, 1)
        # The first layer is kept in halves, so that no gradient is taken for the observation.
        self.observation_weight = nn.Parameter(first.weight.data[:observation_size])
        self.action_weight = nn.Parameter(torch.zeros(action_size, hidden[0]))
        self.bias, self.rest = first.bias, nn.Sequential(*rest)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        from_action = self.action_gain * (action @ self.action_weight)
        return self.rest(observation @ self.observation_weight + from_action + self.bias)


class SharedCritic(nn.Module):
    """Q(s, a) as a sum over the parts, with one `Critic` for each kind."""

    def __init__(self, training: Training, parts: Sequence[Part]) -> None:
        super().__init__()
        self.parts, self.critics = parts, nn.ModuleList(Critic(training, *p[1:]) for p in parts)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        inputs = _each(observation, self.parts, "features"), _each(action, self.parts, "actions")
        values = [critic(s, a) for critic, s, a in zip(self.critics, *inputs, strict=True)]
        return torch.cat(values, -2).sum(-2)


class Critics(nn.ModuleList):
    """Several critics, whose values are (critic, batch)."""

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return torch.stack([critic(observation, action).reshape(len(action)) for critic in self])


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """A module's parameters and buffers by name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())
