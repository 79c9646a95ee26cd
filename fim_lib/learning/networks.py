"""Stacks of ReLU networks in one flat tensor, with their derivatives written out.

At these sizes autograd's bookkeeping costs as much as the arithmetic, so the agents call the
chain rule directly. tests/test_agents.py checks every update against autograd.
"""

import math
from collections.abc import Sequence
from itertools import groupby, pairwise

import torch
from torch import Tensor


def parameter_count(sizes: Sequence[int]) -> int:
    """The length of one network's row, padded so that every row is aligned alike."""
    return 16 * math.ceil(sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes)) / 16)


def through_relu(gradient: Tensor, activation: Tensor) -> Tensor:
    """`gradient` where the ReLU's `activation` is positive, and 0 elsewhere."""
    return torch.ops.aten.threshold_backward.default(gradient, activation, 0)


class Network:
    """One network per row of `flat`. Inputs are (row, batch, feature); the last layer is linear."""

    def __init__(self, sizes: Sequence[int], flat: Tensor) -> None:
        self.sizes, self.flat = sizes, flat
        self.weights, self.biases = [], []
        start = 0
        for inputs, outputs in pairwise(sizes):
            layer = flat[:, start : start + (inputs + 1) * outputs].unflatten(1, (-1, outputs))
            self.weights.append(layer[:, :-1])
            self.biases.append(layer[:, -1:])
            start += (inputs + 1) * outputs
        self._transposed = [weight.mT for weight in self.weights]

    @classmethod
    def random(
        cls, sizes: Sequence[int], generators: Sequence[torch.Generator], last_scale: float = 1.0
    ) -> "Network":
        """One network per generator, uniform within ±1/√inputs like `torch.nn.Linear`."""
        device = generators[0].device
        network = cls(sizes, torch.zeros(len(generators), parameter_count(sizes), device=device))
        for row, generator in enumerate(generators):
            for weight, bias in zip(network.weights, network.biases, strict=True):
                bound = (last_scale if weight is network.weights[-1] else 1) / weight.shape[
                    1
                ] ** 0.5
                weight[row].uniform_(-bound, bound, generator=generator)
                bias[row].uniform_(-bound, bound, generator=generator)
        return network

    def copy(self) -> "Network":
        """An independent network with the same values."""
        return Network(self.sizes, self.flat.clone())

    def forward(self, inputs: Tensor) -> list[Tensor]:
        """The inputs, each hidden layer's activations, and the outputs."""
        layers = [inputs]
        for weight, bias in zip(self.weights, self.biases, strict=True):
            if weight.shape[-1] == 1:  # BLAS would round a stack of one differently from others.
                value = (layers[-1] * weight.mT).sum(-1, keepdim=True).add_(bias)
            else:
                value = torch.baddbmm(bias, layers[-1], weight)
            layers.append(value if weight is self.weights[-1] else value.relu_())
        return layers

    def backward(self, layers: list[Tensor], gradient: Tensor) -> list[Tensor]:
        """A loss's gradient at each layer before its ReLU, given that at the last of `layers`."""
        signals = [gradient]
        for index in range(len(layers) - 2, 0, -1):
            signals.append(through_relu(signals[-1].bmm(self._transposed[index]), layers[index]))
        return signals[::-1]

    def input_gradient(self, signals: list[Tensor], skip: int = 0) -> Tensor:
        """The gradient at the inputs, leaving out the first `skip` of them."""
        return signals[0].bmm(self._transposed[0][..., skip:])

    def hold_gradient(self, layers: list[Tensor], signals: list[Tensor]) -> None:
        """Overwrite this network with the parameter gradient of another of the same shape."""
        for index, signal in enumerate(signals):
            torch.bmm(layers[index].mT, signal, out=self.weights[index])
            torch.sum(signal, 1, keepdim=True, out=self.biases[index])

    def tangents(
        self, layers: list[Tensor], inputs: Tensor | None = None, direction: "Network | None" = None
    ) -> list[Tensor]:
        """How fast the hidden `layers` change as the inputs or the parameters move (a JVP)."""
        rates: list[Tensor] = []
        for index, activation in enumerate(layers[1:-1]):
            rate = None if inputs is None else inputs.bmm(self.weights[index])
            if direction is not None:
                own = direction.biases[index].baddbmm(layers[index], direction.weights[index])
                rate = own if rate is None else own.add_(rate)
            assert rate is not None
            inputs = through_relu(rate, activation)
            rates.append(inputs)
        return rates


class Adam:
    """Fused Adam on the rows of a flat tensor, each with its own learning rate."""

    def __init__(self, flat: Tensor, gradient: Tensor, rates: Sequence[float]) -> None:
        self.moments, self.steps = flat.new_zeros(2, *flat.shape), flat.new_zeros(())
        self._groups = []
        start = 0
        for rate, rows in groupby(rates):
            span = slice(start, start := start + len(list(rows)))
            self._groups.append((rate, [[x[span]] for x in (flat, gradient, *self.moments)]))

    def step(self) -> None:
        """Descend the gradient tensor's present contents."""
        self.steps += 1
        for rate, (values, gradients, means, squares) in self._groups:
            torch._fused_adam_(
                values, gradients, means, squares, [], [self.steps], lr=rate, beta1=0.9,
                beta2=0.999, weight_decay=0.0, eps=1e-8, amsgrad=False, maximize=False,
            )  # fmt: skip
