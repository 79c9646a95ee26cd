"""The losses of (9)–(15). These functions are their only definition: autograd does the rest.

Each is a scalar for one run. `train` takes a replacement for any of the first four by its name.
"""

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
    """L of (14): the critics' mean squared TD error, with V′ = min Q′(s′, a′) − α log π(a′|s′)."""
    with torch.no_grad():
        action, log_probability, _ = agent.target_actor(batch.next_observation, batch.noise)
        value = agent.target_critics(batch.next_observation, action).amin(0)
        target = td_target(agent, batch.reward, value - agent.temperature * log_probability)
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


def td_target(agent: "Agent", reward: Tensor, next_value: Tensor) -> Tensor:
    """r + γV′. Centring takes the batch mean out of V′; see docs/agents.md."""
    if agent.settings.centring:
        next_value = next_value - next_value.mean()
    return reward + agent.settings.discount * next_value
