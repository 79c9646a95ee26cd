"""One run's networks, and its gradient step: lines 23–34 of Algorithm 1."""

import math
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.optim.adam import adam

from fim_lib.learning import losses
from fim_lib.learning.losses import Batch, Weights
from fim_lib.learning.networks import Actor, Critic, Critics, Part, SharedCritic, build, mlp
from fim_lib.learning.settings import Training

DIAGNOSTICS = ("critic_loss", "actor_loss", "meta_loss", "gradient_ratio")


def learnable(module: nn.Module) -> Weights:
    """The parameters that are not frozen, by name."""
    return {name: value for name, value in module.named_parameters() if value.requires_grad}


def gradient(loss: Tensor, weights: Weights, create_graph: bool = False) -> Sequence[Tensor]:
    """∇ loss. With `create_graph`, it can itself be differentiated."""
    wanted = list(weights.values())
    return torch.autograd.grad(loss, wanted, create_graph=create_graph, materialize_grads=True)


class Adam(nn.Module):
    """torch's Adam with its state in buffers, so that it is stacked and saved like a network."""

    def __init__(self, weights: Weights, rate: float, beta2: float = 0.999) -> None:
        super().__init__()
        self.means, self.squares = (
            nn.ParameterList(map(torch.zeros_like, weights.values())).requires_grad_(False)
            for _ in range(2)
        )
        first, self.beta2 = self.means[0], beta2
        self.steps, self.rate = nn.Buffer(first.new_zeros(())), nn.Buffer(first.new_full((), rate))

    @torch.no_grad()
    def descend(self, weights: Weights, gradients: Iterable[Tensor]) -> None:
        """Take one step, in place."""
        counts = [self.steps.clone() for _ in weights]
        adam(
            [*weights.values()], [*gradients], [*self.means], [*self.squares], [], counts,
            lr=self.rate, beta1=0.9, beta2=self.beta2, eps=1e-8, weight_decay=0, amsgrad=False,
            maximize=False, foreach=False, differentiable=True,  # This form can be traced.
        )  # fmt: skip
        self.steps.add_(1)


class Agent(nn.Module):
    """SAC or DDPG, with or without the meta-critic. This is what a loss is given."""

    def __init__(
        self,
        settings: Training,
        observation_size: int,
        action_size: int,
        parts: Sequence[Part] = (),
    ) -> None:
        super().__init__()
        self.settings, sizes = settings, (observation_size, action_size)
        self.critic_loss = partial(settings.critic_loss or losses.critic_loss, self)
        self.actor_loss = partial(settings.actor_loss or losses.actor_loss, self)
        self.auxiliary_loss = partial(settings.auxiliary_loss or losses.auxiliary_loss, self)
        self.meta_loss = partial(settings.meta_loss or losses.meta_loss, self)

        self.actor = Actor(settings, *sizes, parts)
        self.actor_adam = Adam(learnable(self.actor), settings.actor_learning_rate)
        lagging = settings.sac_target_actor or not settings.soft
        self.lagging_actor = deepcopy(self.actor).requires_grad_(False) if lagging else None

        ours = (lambda *_: SharedCritic(settings, parts)) if parts else partial(Critic, settings)
        critic = settings.critic or ours
        count = settings.critic_count or (2 if settings.soft else 1)
        self.critics = Critics(build(critic, *sizes) for _ in range(count))
        self.critic_adam = Adam(learnable(self.critics), settings.critic_learning_rate)
        self.target_critics = deepcopy(self.critics).requires_grad_(False)

        self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.initial_temperature)))
        self.temperature_adam = Adam(
            {"α": self.log_temperature}, settings.temperature_learning_rate
        )

        if settings.meta:
            features = self.actor.features(torch.zeros(2, observation_size)).shape[-1]
            meta_critic = settings.meta_critic or (lambda inputs: mlp(inputs, 100, 100, 1))
            self.meta_critic = build(meta_critic, features)
            self.meta_adam = Adam(learnable(self.meta_critic), settings.meta_learning_rate)

    @property
    def target_actor(self) -> Actor:
        """π′, or the actor itself where no target is kept."""
        return self.lagging_actor or self.actor

    @property
    def temperature(self) -> Tensor:
        """α."""
        return self.log_temperature.detach().exp()

    def update_critics(self, batch: Batch) -> Tensor:
        """(14), in which each critic descends half of its own share. Returns the loss."""
        loss, weights = self.critic_loss(batch), learnable(self.critics)
        self.critic_adam.descend(weights, gradient(loss * len(self.critics) / 2, weights))
        return loss

    def update_actor(self, batch: Batch, validation: Batch) -> list[Tensor]:
        """(11)–(13) and (15), then α and the targets. Returns J, L^meta and ‖∇A‖/‖∇J‖."""
        loss, theta, beta = self.actor_loss(batch), learnable(self.actor), self.actor_adam.rate
        total = by_loss = gradient(loss, theta)
        meta_loss = ratio = torch.zeros_like(loss)
        if self.settings.meta:
            by_auxiliary = gradient(self.auxiliary_loss(batch), theta, create_graph=True)
            old = {
                k: theta[k].detach() - beta * g for k, g in zip(theta, by_loss, strict=True)
            }  # (11)
            new = {k: old[k] - beta * g for k, g in zip(theta, by_auxiliary, strict=True)}  # (12)
            meta_loss, eta = self.meta_loss(validation, old, new), learnable(self.meta_critic)
            self.meta_adam.descend(eta, gradient(meta_loss, eta))  # (15)
            total = [j + a for j, a in zip(by_loss, by_auxiliary, strict=True)]
            ratio = norm(by_auxiliary) / norm(by_loss).clamp(min=1e-30)
        if self.settings.soft:
            alpha: Weights = {"α": self.log_temperature}
            by_alpha = gradient(losses.temperature_loss(self, batch), alpha)
            self.temperature_adam.descend(alpha, by_alpha)
        self.actor_adam.descend(theta, total)  # (13)
        self._follow(self.target_critics, self.critics)
        if self.lagging_actor:
            self._follow(self.lagging_actor, self.actor)
        return [loss, meta_loss, ratio]

    def actor_loss_at(self, weights: Weights, batch: Batch) -> Tensor:
        """J as it would be if the actor had these weights."""
        swapped = {f"actor.{name}": value for name, value in weights.items()}
        return functional_call(self, swapped, (self.actor_loss, batch))

    def forward(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a method, so that `functional_call` can run any of them on other weights."""
        return method(*arguments)

    @torch.no_grad()
    def _follow(self, target: nn.Module, source: nn.Module) -> None:
        for lagging, current in zip(target.parameters(), source.parameters(), strict=True):
            lagging.lerp_(current, self.settings.soft_replacement)


def norm(tensors: Iterable[Tensor]) -> Tensor:
    """The Euclidean norm of all entries."""
    return torch.stack([tensor.square().sum() for tensor in tensors]).sum().sqrt()
