"""SAC and DDPG, with or without the meta-critic, for a stack of independent runs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fim_lib.learning.meta_critic import MetaCritic
from fim_lib.learning.networks import Adam, Network
from fim_lib.learning.settings import Training

LOG_STD_RANGE = (-20.0, 2.0)
ACTION_GAIN = 3.0  # On a critic's input, so that the larger observation does not drown the action.
DIAGNOSTICS = ("critic_loss", "actor_loss", "meta_loss", "gradient_ratio")


class Batch(NamedTuple):
    """One update's data. Tensors are (run, batch, ...)."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    next_observation: Tensor
    validation: Tensor  # observations of the meta-critic's second batch
    noise: Tensor  # (run, use, batch, action), N(0, 1) for the target, J and J_val


class Sample(NamedTuple):
    """Actions from SAC's squashed Gaussian, with what their derivative needs."""

    action: Tensor
    log_probability: Tensor
    spread: Tensor  # σ·noise
    room: Tensor  # 1 − action², the slope of tanh
    unclipped: Tensor  # whether log σ was inside its range


def squashed_gaussian(outputs: Tensor, noise: Tensor) -> Sample:
    """a = tanh(μ + σ·noise) and log π(a), from an actor's outputs [μ, log σ]."""
    mean, asked = outputs.chunk(2, -1)
    log_std = asked.clamp(*LOG_STD_RANGE)
    spread = log_std.exp().mul_(noise)
    action = (mean + spread).tanh_()
    room = 1 - action * action
    surprise = (room + 1e-6).log_().add_(log_std).addcmul_(noise, noise, value=0.5).sum(-1)
    constant = noise.shape[-1] * math.log(2 * math.pi) / 2
    return Sample(action, -constant - surprise, spread, room, asked == log_std)


def td_target(reward: Tensor, next_value: Tensor, discount: float, centring: bool) -> Tensor:
    """r + γV′ over (run, batch). Centring takes the batch mean out of V′; see docs/agents.md."""
    if centring:
        next_value = next_value - next_value.mean(-1, keepdim=True)
    return reward.add(next_value, alpha=discount)


def actor_sizes(training: Training, observation_size: int, action_size: int) -> list[int]:
    """The actor's layers. SAC's outputs are a mean and then a log σ for each action entry."""
    return [observation_size, *training.hidden, action_size * (2 if "sac" in training.agent else 1)]


class Agent:
    """The networks and optimisers of every run, and one gradient step of Algorithm 1."""

    def __init__(
        self,
        training: Training,
        observation_size: int,
        action_size: int,
        actor_rates: Sequence[float],
        generators: Sequence[torch.Generator],
    ) -> None:
        self.training, self.runs, self.action_size = training, len(generators), action_size
        self.soft = "sac" in training.agent
        self.twins = 2 if self.soft else 1

        sizes = actor_sizes(training, observation_size, action_size)
        self.actor = Network.random(sizes, generators, last_scale=0.1)
        self.actor.biases[-1][..., action_size:] += math.log(training.exploration_noise)
        self.actor_gradient = self.actor.copy()
        self.actor_optimiser = Adam(self.actor.flat, self.actor_gradient.flat, actor_rates)
        lagging = training.sac_target_actor or not self.soft
        self.target_actor = self.actor.copy() if lagging else self.actor

        # A run's twin critics are neighbouring rows.
        sizes = [observation_size + action_size, *training.hidden, 1]
        self.critic = Network.random(sizes, [g for g in generators for _ in range(self.twins)])
        # They start flat in the action, or the actor would first run down a random slope.
        self.critic.weights[0][:, observation_size:] = 0
        self.critic_gradient, self.target_critic = self.critic.copy(), self.critic.copy()
        rates = [training.critic_learning_rate] * len(self.critic.flat)
        self.critic_optimiser = Adam(self.critic.flat, self.critic_gradient.flat, rates)

        # Only column 0 is used: a full row takes the same vector instructions in any stack.
        start = math.log(training.initial_temperature)
        self.log_temperature = self.actor.flat.new_full((self.runs, 16), start)
        self.temperature_gradient = torch.zeros_like(self.log_temperature)
        rates = [training.temperature_learning_rate] * self.runs
        self.temperature_optimiser = Adam(self.log_temperature, self.temperature_gradient, rates)

        self.meta = None
        if "meta" in training.agent:
            self.meta = MetaCritic(self.actor, actor_rates, training.meta_learning_rate, generators)
        self.noise_uses = (3 if self.meta else 2) if self.soft else 0

    def state(self) -> dict[str, Tensor]:
        """Every tensor that changes from one update to the next."""
        state = {
            "actor": self.actor.flat,
            "target_actor": self.target_actor.flat,
            "critic": self.critic.flat,
            "target_critic": self.target_critic.flat,
            "log_temperature": self.log_temperature,
        }
        optimisers = [self.actor_optimiser, self.critic_optimiser, self.temperature_optimiser]
        if self.meta:
            state["meta_critic"] = self.meta.network.flat
            optimisers.append(self.meta.optimiser)
        for index, adam in enumerate(optimisers):
            state |= {f"adam_{index}_moments": adam.moments, f"adam_{index}_steps": adam.steps}
        return state

    def finite(self) -> Tensor:
        """(run,): whether all of a run's weights are finite."""
        weights = [self.actor.flat, self.critic.flat, self.log_temperature]
        weights += [self.meta.network.flat] if self.meta else []
        return torch.stack([w.view(self.runs, -1).sum(1) for w in weights]).isfinite().all(0)

    def act(self, observation: Tensor, noise: Tensor | None = None) -> Tensor:
        """Actions for observations (run, batch, ·), exploring if given N(0, 1) `noise`."""
        outputs = self.actor.forward(observation)[-1]
        if noise is None:
            return outputs[..., : self.action_size].tanh()
        if self.soft:
            return squashed_gaussian(outputs, noise).action
        return outputs.tanh().add_(noise, alpha=self.training.exploration_noise).clamp_(-1, 1)

    def update(self, batch: Batch) -> Tensor:
        """One gradient step of every run. Returns (run, DIAGNOSTICS)."""
        temperature = self.log_temperature.exp()[:, :1]
        noise = batch.noise.unbind(1) if self.soft else (batch.noise,) * 3
        critic_loss = self._update_critic(batch, noise[0], temperature)

        actor_loss, layers, log_probability = self._actor_loss(
            self.actor, batch.observation, noise[1], temperature, self.actor_gradient
        )
        meta_loss = ratio = torch.zeros_like(actor_loss)
        if self.meta:
            meta_loss, ratio = self.meta.update(
                layers,
                self.actor_gradient.flat,
                lambda actor, into: self._actor_loss(
                    actor, batch.validation, noise[2], temperature, into
                )[0],
            )
        self.actor_optimiser.step()

        if log_probability is not None:  # The temperature aims at an entropy of −(action size).
            self.temperature_gradient[:, 0] = self.action_size - log_probability.mean(-1)
            self.temperature_optimiser.step()
        self.target_critic.flat.lerp_(self.critic.flat, self.training.soft_replacement)
        if self.target_actor is not self.actor:
            self.target_actor.flat.lerp_(self.actor.flat, self.training.soft_replacement)
        return torch.stack([critic_loss, actor_loss, meta_loss, ratio], -1)

    def _values(
        self, critic: Network, observation: Tensor, action: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Q as (run, twin, batch), and the critic's layers."""
        inputs = observation, action * ACTION_GAIN
        each_twin = [x[:, None].expand(-1, self.twins, -1, -1) for x in inputs]
        layers = critic.forward(torch.cat(each_twin, -1).flatten(0, 1))
        return layers[-1].view(self.runs, self.twins, -1), layers

    def _update_critic(self, batch: Batch, noise: Tensor, temperature: Tensor) -> Tensor:
        """(14): descend half the mean squared TD error of each twin."""
        outputs = self.target_actor.forward(batch.next_observation)[-1]
        sample = squashed_gaussian(outputs, noise) if self.soft else None
        action = sample.action if sample else outputs.tanh()
        value = self._values(self.target_critic, batch.next_observation, action)[0].amin(1)
        if sample:
            value = value - temperature * sample.log_probability
        target = td_target(batch.reward, value, self.training.discount, self.training.centring)

        values, layers = self._values(self.critic, batch.observation, batch.action)
        error = values - target[:, None]
        gradient = (error / error.shape[-1]).view_as(layers[-1])
        self.critic_gradient.hold_gradient(layers, self.critic.backward(layers, gradient))
        self.critic_optimiser.step()
        return error.square().mean((1, 2))

    def _actor_loss(
        self,
        actor: Network,
        observation: Tensor,
        noise: Tensor,
        temperature: Tensor,
        into: Network | None,
    ) -> tuple[Tensor, list[Tensor], Tensor | None]:
        """J of (9), the actor's layers and log π. ∇J goes `into` another network.

        J = mean(α log π − min Q + c‖μ‖²); the last term keeps μ off the flat ends of tanh.
        """
        layers = actor.forward(observation)
        sample = squashed_gaussian(layers[-1], noise) if self.soft else None
        action = sample.action if sample else layers[-1].tanh()
        values, critic_layers = self._values(self.critic, observation, action)
        value, lowest = values.min(1, keepdim=True)
        mean, penalty = layers[-1][..., : self.action_size], self.training.saturation_penalty
        loss = penalty * mean.square().sum(-1) - value[:, 0]
        if sample:
            loss += temperature * sample.log_probability
        if into is not None:
            share = 1 / loss.shape[-1]
            by_value = torch.zeros_like(values).scatter_(1, lowest, -share * ACTION_GAIN)
            signals = self.critic.backward(critic_layers, by_value.view_as(critic_layers[-1]))
            by_action = self.critic.input_gradient(signals, skip=observation.shape[-1])
            if sample:
                weight = (temperature * share)[..., None]
                by_action = by_action[::2] + by_action[1::2]
                by_mean = by_action.addcdiv_(action * (2 * weight), sample.room + 1e-6)
                by_mean *= sample.room
                by_log_std = (by_mean * sample.spread).sub_(weight).mul_(sample.unclipped)
                by_output = torch.cat([by_mean, by_log_std], -1)
            else:
                by_output = by_action * (1 - action * action)
            by_output[..., : self.action_size].add_(mean, alpha=2 * share * penalty)
            into.hold_gradient(layers, actor.backward(layers, by_output))
        return loss.mean(-1), layers, sample.log_probability if sample else None
