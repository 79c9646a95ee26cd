"""A trained actor as a method, `(system, channels) -> allocation`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import xarray as xr
from torch import Tensor

from fim_lib.learning.environment import Environment
from fim_lib.learning.networks import Actor, tensors_of
from fim_lib.learning.settings import Training
from fim_lib.learning.shared import make_environment
from fim_lib.model import datasets
from fim_lib.model.channels import estimate_channels
from fim_lib.model.memory import chunks
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System

# The settings that say what each entry of an observation or an action means.
MEANING = ("users_transmit", "users_reflect", "antennas_x", "antennas_z", "subcarriers")
MEANING_WITH_RIS = (*MEANING, "ris", "ris_elements", "group_size")


def environment_like(trained: Environment, system: System) -> Environment:
    """`trained` on another system, or a ValueError if an agent would misread that one."""
    then, asked = trained.system, make_environment(system, trained.training)
    names = MEANING_WITH_RIS if then.has_ris or system.has_ris else MEANING
    pairs: dict[str, tuple] = {name: (getattr(then, name), getattr(system, name)) for name in names}
    if bool(then.morphing_range_wavelengths) != bool(system.morphing_range_wavelengths):
        ranges = then.morphing_range_wavelengths, system.morphing_range_wavelengths
        pairs["morphing_range_wavelengths"] = ranges
    pairs["variables"] = tuple(
        {k: v.dims for k, v in s.variables().items()} for s in (then, system)
    )
    if trained.parts:  # Shared weights fit any number of each part.
        pairs = {"parts": (list(trained.parts), list(asked.parts))}
    if differing := [f"{name}={a!r}, not {b!r}" for name, (a, b) in pairs.items() if a != b]:
        raise ValueError(f"this policy was trained with {'; '.join(differing)}")
    return asked


def allocate(
    environment: Environment, channels: xr.Dataset, decide: Callable[[Channels], Allocation]
) -> xr.Dataset:
    """What `decide` makes of the estimated channels, a chunk of draws at a time."""
    system = environment.system
    arrays = datasets.channel_arrays(system, estimate_channels(system, channels))
    parts = chunks(len(datasets.draw_labels(channels)), datasets.bytes_per_draw(system, arrays))
    each = (environment.tensors({k: v[part] for k, v in arrays.items()}) for part in parts)
    with torch.no_grad():
        return datasets.allocation_dataset(system, channels, map(decide, each))


@dataclass(frozen=True, eq=False)
class Policy:
    """One run's actor. It plays an episode without noise, and its last action is the allocation."""

    system: System
    training: Training
    weights: Tensor  # the actor's parameters and buffers, end to end

    @property
    def actor(self) -> Actor:
        """The trained module."""
        return self._actor(make_environment(self.system, self.training))

    def _actor(self, environment: Environment) -> Actor:
        shape = environment.observation_size, environment.action_size
        with torch.random.fork_rng([]):
            actor = Actor(self.training, *shape, list(environment.parts.values())).eval()
        tensors = tensors_of(actor).values()
        sizes = [tensor.numel() for tensor in tensors]
        *parts, padding = self.weights.tensor_split(torch.tensor(sizes).cumsum(0))
        if len(self.weights) < sum(sizes) or padding.nan_to_num().any():
            raise ValueError(f"actor: it has {sum(sizes)} weights, and the run {len(self.weights)}")
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.data.copy_(part.view_as(tensor))
        return actor

    def __call__(self, system: System, channels: xr.Dataset) -> xr.Dataset:
        asked = environment_like(make_environment(self.system, self.training), system)
        actor = self._actor(asked)
        return allocate(asked, channels, lambda x: asked.decide(lambda s: actor(s).action, x))
