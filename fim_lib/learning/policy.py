"""A trained actor as a method, `(system, channels) -> allocation`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import xarray as xr
from torch import Tensor

from fim_lib.learning.agents import actor_sizes
from fim_lib.learning.environment import Environment
from fim_lib.learning.networks import Network
from fim_lib.learning.settings import Training
from fim_lib.model import datasets
from fim_lib.model.channels import estimate_channels
from fim_lib.model.memory import chunks
from fim_lib.model.physics import Allocation
from fim_lib.model.system import System


def play(
    system: System, channels: xr.Dataset, training: Training, act: Callable[[Tensor], Tensor]
) -> xr.Dataset:
    """Let `act`, from observations (draw, ·) to actions, play one episode from y = 0 on each draw.

    Its last action is the allocation.
    """
    environment = Environment(system, training)
    arrays = datasets.channel_arrays(system, estimate_channels(system, channels))

    def decide(chunk: slice) -> Allocation:
        tensors = datasets.channels_from_arrays(
            system, arrays, chunk, lambda values: datasets.to_tensor(values, torch.float32)
        )
        return environment.decide(act, tensors)[1]

    parts = chunks(len(datasets.draw_labels(channels)), datasets.bytes_per_draw(system, arrays))
    with torch.no_grad():
        return datasets.allocation_dataset(system, channels, map(decide, parts))


@dataclass(frozen=True, eq=False)
class Policy:
    """One run's actor, acting without noise."""

    system: System
    training: Training
    weights: Tensor

    def __call__(self, system: System, channels: xr.Dataset) -> xr.Dataset:
        trained, asked = (Environment(one, self.training) for one in (self.system, system))
        sizes = ("users", "antennas", "subcarriers", "ris_elements")
        differing = [name for name in sizes if getattr(system, name) != getattr(self.system, name)]
        if differing or trained.layout != asked.layout:
            raise ValueError(
                "this policy was trained on a system with different "
                f"{', '.join(differing) or 'ris, group_size or morphing'}"
            )
        layers = actor_sizes(self.training, trained.observation_size, trained.action_size)
        actor = Network(layers, self.weights[None])

        def act(observation: Tensor) -> Tensor:
            return actor.forward(observation[None])[-1][0, :, : trained.action_size].tanh()

        return play(system, channels, self.training, act)
