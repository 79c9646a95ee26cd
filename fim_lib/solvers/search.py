"""The multi-start search over heights and surface, where the closed form gives α and w."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fim_lib.model.physics import Channels
from fim_lib.model.system import System
from fim_lib.solvers import sweeps

ROUNDS = ((48, 2), (12, 3), (4, 4), (1, 8))


class Surfaces(NamedTuple):
    """Candidates for each draw."""

    height: Tensor  # (D, S, M)
    scattering: Tensor  # (D, S, 2, G, B, B)


def pick(values: Tensor, index: Tensor) -> Tensor:
    """The starts `index` (D, S') of `values` (D, S, ...)."""
    return values[torch.arange(len(index))[:, None], index]


def leaders(value: Tensor, count: int) -> Tensor:
    """The `count` best starts of each draw, best first. Rounding does not decide a tie."""
    handicap = 1e-11 * value.abs() * torch.arange(value.shape[1])
    return (value - handicap).argsort(dim=1, descending=True, stable=True)[:, :count]


def choose(condition: Tensor, this: Tensor, other: Tensor) -> Tensor:
    """`torch.where` for a condition on the leading axes."""
    return torch.where(condition[(..., *[None] * (this.ndim - condition.ndim))], this, other)


def random_starts(system: System, draws: int, starts: int, generator: torch.Generator) -> Surfaces:
    """Feasible random starts, the same for every draw. The first is a flat array."""
    height = torch.rand(starts, system.antennas, generator=generator, dtype=torch.float64)
    height[0] = 0
    shape = (starts, 2, system.groups, system.group_size, system.group_size)
    blocks = sweeps.align(system, torch.randn(shape, generator=generator, dtype=torch.complex128))
    height = height * system.morphing_range_wavelengths
    return Surfaces(height.expand(draws, -1, -1), blocks.expand(draws, *shape))


def climb(
    system: System,
    channels: Channels,
    grid: sweeps.Grid,
    start: Surfaces,
    count: int,
    favour: Tensor | None = None,
) -> tuple[Surfaces, Tensor]:
    """`count` sweeps from each start: the best point that each met, and its EE (D, S)."""
    height, scattering = best = start
    record = last = torch.full(height.shape[:2], -math.inf, dtype=height.dtype)
    step = torch.ones_like(record)
    for sweep in range(count + 1):
        links = sweeps.links_at(system, channels, height, scattering)
        if favour is not None and sweep == 0:
            user = (links.gain * favour).argmax(2)
            gain = links.gain.gather(2, user[:, :, None])[:, :, 0]
        else:
            gain, user = links.gain.max(2)
        value, weight = sweeps.gain_weights(system, gain, height)
        better = value > record * (1 + 1e-12)
        best = Surfaces(choose(better, height, best[0]), choose(better, scattering, best[1]))
        record = torch.where(better, value, record)
        if sweep == count:
            break
        if sweep:
            step = torch.where(value >= last * (1 - 1e-12), (step * 1.3).clamp(max=1.6), step / 2)
        last = value
        if system.ris != "none":
            gradient = sweeps.surface_gradient(system, channels, links, user, weight)
            target = sweeps.align(system, gradient + 1e-6 * scattering)
            stride = step[..., None, None, None, None]
            scattering = (
                sweeps.align(system, scattering + stride * (target - scattering))
                if sweep
                else target
            )
        if system.morphing_range_wavelengths:
            scores = sweeps.height_scores(system, channels, grid, scattering, user, weight)
            peak = sweeps.peak_heights(system, grid, scores)
            height = height + step.clamp(max=1)[..., None] * (peak - height)
    return best, record


def search(system: System, channels: Channels, effort: float) -> Surfaces:
    """The best heights and surface found for each draw, with S = 1."""
    grid = sweeps.make_grid(system, channels, sweeps.grid_size(system))
    generator = torch.Generator().manual_seed(0)
    starts = math.ceil(ROUNDS[0][0] * effort)
    found = random_starts(system, len(channels.ris_user), starts, generator)
    shape = (starts, system.users, system.subcarriers)
    favour = (0.7 * torch.randn(shape, generator=generator, dtype=torch.float64)).exp()
    found, value = climb(system, channels, grid, found, ROUNDS[0][1], favour)
    for keep, count in ROUNDS[1:]:
        index = leaders(value, math.ceil(keep * effort))
        found = Surfaces(*(pick(part, index) for part in found))
        found, value = climb(system, channels, grid, found, count)
    return Surfaces(*(pick(part, leaders(value, 1)) for part in found))
