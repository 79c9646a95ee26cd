"""The online meta-critic of (10)–(15), after Zhou et al., NeurIPS 2020."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fim_lib.learning.networks import Adam, Network, through_relu

# J on the validation batch for an actor; given a second network, it also writes ∇J there.
ValidationLoss = Callable[[Network, Network | None], Tensor]


class MetaCritic:
    """A network η on the actor's last hidden layer, whose mean softplus is the auxiliary loss A."""

    def __init__(
        self,
        actor: Network,
        actor_rates: Sequence[float],
        rate: float,
        generators: Sequence[torch.Generator],
    ) -> None:
        self.actor = actor
        self.network = Network.random([actor.sizes[-2], 100, 100, 1], generators)
        self.gradient = self.network.copy()
        self.optimiser = Adam(self.network.flat, self.gradient.flat, [rate] * len(generators))
        self.beta = torch.tensor(actor_rates).to(actor.flat)[:, None]
        self._trial, self._direction = actor.copy(), actor.copy()
        self._auxiliary = Network(actor.sizes, torch.zeros_like(actor.flat))

    def update(
        self, layers: list[Tensor], actor_gradient: Tensor, validation_loss: ValidationLoss
    ) -> tuple[Tensor, Tensor]:
        """Step η, add ∇A to `actor_gradient` (∇J), and return L_meta and ‖∇A‖/‖∇J‖ per run.

        `layers` are the actor's activations on the training batch.
        """
        actor, network, auxiliary = self.actor, self.network, self._auxiliary

        # ∇_θ A. `unit` is the gradient of η's output z, and softplus has slope sigmoid(z).
        own = network.forward(layers[-2])
        unit = network.backward(own, torch.ones_like(own[-1]))
        sigmoid = own[-1].sigmoid()
        slope = sigmoid / sigmoid.shape[1]
        z_by_feature = network.input_gradient(unit)
        signals = actor.backward(layers[:-1], through_relu(z_by_feature * slope, layers[-2]))
        auxiliary.hold_gradient(layers, signals)

        # (11) and (12), then L_meta = tanh(J_val(θ_new) − J_val(θ_old)).
        torch.addcmul(actor.flat, self.beta, actor_gradient, value=-1, out=self._trial.flat)
        before = validation_loss(self._trial, None)
        self._trial.flat.addcmul_(self.beta, auxiliary.flat, value=-1)
        loss = (validation_loss(self._trial, self._direction) - before).tanh()

        # (15). η reaches L_meta only through θ_new, so with v = ∇J_val(θ_new),
        # ∇_η L_meta = −β (1 − L_meta²) ∇_η ⟨∇_θ A, v⟩, and ⟨∇_θ A, v⟩ = Σ slope·ż,
        # where a dot is the rate of change as θ moves along v.
        features_dot = actor.tangents(layers, direction=self._direction)[-1]
        own_dot = [features_dot, *network.tangents(own, inputs=features_dot)]
        z_dot = (z_by_feature * features_dot).sum(-1, keepdim=True)
        by_z_dot = slope * (self.beta * (loss.square()[:, None] - 1))[..., None]
        by_z = by_z_dot * (1 - sigmoid) * z_dot
        for index, signal in enumerate(unit):
            inputs = (own[index] * by_z).addcmul_(own_dot[index], by_z_dot)
            torch.bmm(inputs.mT, signal, out=self.gradient.weights[index])
            torch.bmm(by_z.mT, signal, out=self.gradient.biases[index])
        self.optimiser.step()

        ratio = auxiliary.flat.norm(dim=1) / actor_gradient.norm(dim=1).clamp(min=1e-30)
        actor_gradient += auxiliary.flat  # (13)
        return loss, ratio
