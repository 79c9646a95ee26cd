"""The agents of several runs as one: shared code, and tensors with the runs first."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from fim_lib.learning.agent import Agent
from fim_lib.learning.networks import Part, tensors_of
from fim_lib.learning.settings import Training


def stream_seed(seed: int, stream: int) -> int:
    """The seed of a run's first weights (stream 0), or of its random numbers in an episode."""
    return int(np.random.SeedSequence(seed, spawn_key=(2, stream)).generate_state(1, np.uint64)[0])


class Stack:
    """Runs that differ only in seed and actor learning rate.

    A run's random numbers in an episode depend on its seed and that episode's number alone.
    """

    def __init__(
        self,
        training: Training,
        sizes: tuple[int, int, Sequence[Part]],
        seeds: Sequence[int],
        rates: Sequence[float],
        device: torch.device,
    ) -> None:
        self.seeds, self.device, each = seeds, device, []
        with torch.random.fork_rng([]):
            for seed, rate in zip(seeds, rates, strict=True):
                torch.default_generator.manual_seed(stream_seed(seed, 0))
                self.agent = Agent(training.replace(actor_learning_rate=rate), *sizes)
                each.append(tensors_of(self.agent))
        self.tensors = {k: torch.stack([one[k].data for one in each]).to(device) for k in each[0]}
        self.actor = [self.tensors[f"actor.{name}"] for name in tensors_of(self.agent.actor)]
        self.generators = [torch.Generator(device) for _ in seeds]
        self._learns = {name: tensor.requires_grad for name, tensor in each[0].items()}
        self._acting = deepcopy(self.agent.actor).eval()

    def call(self, tensors: Sequence[Tensor], method: Callable[..., Any], *arguments: Any) -> Any:
        """A method of `agent` on one run's `tensors`, which it may change in place."""
        named = zip(self._learns.items(), tensors, strict=True)
        own = {name: tensor.detach().requires_grad_(learns) for (name, learns), tensor in named}
        with torch.enable_grad():
            return functional_call(self.agent, own, (method, *arguments))

    def act(self, actor: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        """Each run's actions for its observations (run, batch, ·) and, to explore, its noise."""

        def one(weights: Sequence[Tensor], *inputs: Tensor) -> Tensor:
            named = dict(zip(tensors_of(self._acting), weights, strict=True))
            return functional_call(self._acting, named, inputs).action

        try:
            return torch.vmap(one)(actor, *inputs).nan_to_num()
        except RuntimeError:  # A user's actor that branches on its values goes run by run.
            each = zip(zip(*actor, strict=True), *inputs, strict=True)
            return torch.stack([one(*run) for run in each]).nan_to_num()

    @contextmanager
    def seeded(self, episode: int) -> Iterator[None]:
        """Start each run's random numbers of an episode, and those of a user's `torch.randn`."""
        for generator, seed in zip(self.generators, self.seeds, strict=True):
            generator.manual_seed(stream_seed(seed, episode + 1))
        cuda = [self.device.index or 0] if self.device.type == "cuda" else []
        with torch.random.fork_rng(cuda):
            shared = torch.cuda.default_generators[cuda[0]] if cuda else torch.default_generator
            shared.manual_seed(stream_seed(self.seeds[0], episode + 1) // 2)
            yield

    def normal(self, *shape: int) -> Tensor:
        """(run, *shape) from N(0, 1)."""
        return self._draw(Tensor.normal_, shape, torch.float32)

    def uniform(self, *shape: int) -> Tensor:
        """(run, *shape) from [0, 1)."""
        return self._draw(Tensor.uniform_, shape, torch.float64)

    def _draw(self, fill: Callable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        numbers = torch.empty(len(self.seeds), *shape, dtype=dtype, device=self.device)
        for row, generator in zip(numbers, self.generators, strict=True):
            fill(row, generator=generator)
        return numbers

    def finite(self) -> Tensor:
        """(run,): whether all of a run's learned weights are finite."""
        learned = (self.tensors[name] for name, learns in self._learns.items() if learns)
        return torch.stack([x.view(len(x), -1).sum(1) for x in learned]).isfinite().all(0)
