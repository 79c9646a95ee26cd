"""The losses of (9)–(15). These functions are their only definition: autograd does the rest.

Each is a scalar for one run. `train` takes a replacement for any of the first four by its name.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

if TYPE_CHECKING:
    from fim_lib.learning.agent import Agent

Weights = dict[str, Tensor]


class Batch(NamedTuple):
    """Steps from replay, each tensor (batch, ...)."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    next_observation: Tensor
    noise: Tensor  # N(0, 1) in the shape of `action`, with which SAC samples


def critic_loss(agent: "Agent", batch: Batch) -> Tensor:
    """L of (14): the critics' mean squared TD error, with V′ = min Q′(s, a) − α log π(a|s)."""

    def value(observation: Tensor) -> Tensor:
        action, log_probability, _ = agent.target_actor(observation, batch.noise)
        least = agent.target_critics(observation, action).amin(0)
        return least - agent.temperature * log_probability

    target = td_target(agent, batch, value)
    return (agent.critics(batch.observation, batch.action) - target).square().mean()


def actor_loss(agent: "Agent", batch: Batch) -> Tensor:
    """J of (9): mean(α log π − min Q + c‖μ‖²). The last term keeps μ off the flat ends of tanh."""
    action, log_probability, mean = agent.actor(batch.observation, batch.noise)
    value = agent.critics(batch.observation, action).min(0).values
    saturation = agent.settings.saturation_penalty * mean.square().sum(-1)
    return (agent.temperature * log_probability - value + saturation).mean()


def auxiliary_loss(agent: "Agent", batch: Batch) -> Tensor:
    """A, the L^meta-critic of (10): the mean softplus of η on the actor's last hidden layer."""
    return softplus(agent.meta_critic(agent.actor.features(batch.observation))).mean()


def meta_loss(agent: "Agent", validation: Batch, old: Weights, new: Weights) -> Tensor:
    """L^meta of (10) and (15): tanh(J(θ_new) − J(θ_old)), after Zhou et al., NeurIPS 2020."""
    return torch.tanh(agent.actor_loss_at(new, validation) - agent.actor_loss_at(old, validation))


def temperature_loss(agent: "Agent", batch: Batch) -> Tensor:
    """SAC's loss for log α, which aims at an entropy of −1 for each entry of the action."""
    entropy = -agent.actor(batch.observation, batch.noise).log_probability.mean().detach()
    return agent.log_temperature * (entropy + batch.action.shape[-1])


@torch.no_grad()
def td_target(agent: "Agent", batch: Batch, value: Callable[[Tensor], Tensor]) -> Tensor:
    """r + γV′(s′), or with centring r + γ(V′(s′) − V′(s)); see docs/agents.md."""
    later = value(batch.next_observation)
    if agent.settings.centring:
        later = later - value(batch.observation)
    return batch.reward + agent.settings.discount * later
