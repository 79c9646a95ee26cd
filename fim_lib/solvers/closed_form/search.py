"""The multi-start search over heights and surface, where the closed form gives α and w."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fim_lib.model.metrics import score
from fim_lib.model.physics import Allocation, Channels, channel_rows
from fim_lib.model.system import System
from fim_lib.model.tensors import mapped, squared
from fim_lib.solvers.closed_form import moves
from fim_lib.solvers.closed_form.formula import closed_form, water_fill
from fim_lib.solvers.selection import TIE, choose, distinct_leaders, leaders, pick, picked, seeded

# How many starts take each iteration: first from random surfaces, then from changes to the best one.
EXPLORE = (46, 46, 32, 24, 14, 8, 4, 2)
EXCHANGE = (12, 9, 5, 3, 2, 1)
REDRAWN = 0.3  # The share of Φ's groups that an exchange draws afresh.
POLISH_POINTS_PER_WAVELENGTH = 16
POLISH_TOLERANCE = 1e-5


class Point(NamedTuple):
    """Where each start stands, and which users its next move is for."""

    height: Tensor  # (D, S, M)
    scattering: Tensor  # (D, S, 2, G, B, B)
    user: Tensor  # (D, S, N)
    weight: Tensor  # (D, S, N), ω
    value: Tensor  # (D, S), the objective; −1 before it is known


def scaled(sizes: Sequence[int], effort: float, breadth: float = 1.0) -> list[int]:
    """A plan of how many starts take each iteration, made √effort times as wide and as long."""
    factor = math.sqrt(effort)
    length = max(1, round(len(sizes) * factor))
    widths = (sizes[step * len(sizes) // length] for step in range(length))
    return [math.ceil(width * factor * breadth) for width in widths]


def plans(system: System, effort: float) -> tuple[list[int], list[int]]:
    """EXPLORE and EXCHANGE for this system.

    Local optima are fewer with no energy split, and then fewer still with no morphing. With more
    elements or wires they lie further apart. In a very large system they are nearly equal.
    """
    breadth = 1.0 if system.ris in ("star", "split") else 0.5
    if system.has_ris:
        room = 2**16 / math.prod(system.sizes.values())
        spread = system.ris_elements / 5 * (1 if system.group_size == 1 else 3)
        effort *= max(1.0, min(spread, 3.0, room))
        breadth *= min(1.0, math.sqrt(room))
    if not system.morphing_range_wavelengths:
        breadth *= 0.8 if system.splits_energy else 0.5
    return scaled(EXPLORE, effort, breadth), scaled(EXCHANGE, effort, math.sqrt(breadth))


def higher(old: Point, new: Point) -> Point:
    """Whichever has the higher value."""
    better = new.value > old.value * (1 + TIE)
    return Point(*(choose(better, *parts) for parts in zip(new, old, strict=True)))


def top(point: Point) -> Point:
    """The best start of each draw, with S = 1."""
    return picked(point, leaders(point.value, 1))


def start_at(
    system: System, height: Tensor, scattering: Tensor, gain: Tensor, bias: Tensor
) -> Point:
    """Starts that give each subcarrier to the user with the largest `gain` times `bias`."""
    user, gain = moves.strongest(gain, bias)
    value, weight = moves.gain_weights(system, gain, height)
    height, scattering = (x.expand(*value.shape, *x.shape[2:]) for x in (height, scattering))
    return Point(height, scattering, user, weight, torch.full_like(value, -1))


def point_at(system: System, channels: Channels, height: Tensor, scattering: Tensor) -> Point:
    """These surfaces with the closed form's users and value."""
    user, gain = moves.strongest(moves.links_at(system, channels, height, scattering).gain)
    value, weight = moves.gain_weights(system, gain, height)
    return Point(height, scattering.expand(*value.shape, -1, -1, -1, -1), user, weight, value)


def climb(
    system: System,
    channels: Channels,
    grid: moves.Grid,
    point: Point,
    sizes: Sequence[int],
    bias: Tensor | None = None,
) -> Iterator[Point]:
    """Iterate from each start, keeping the best `sizes` in turn. Yields each iteration's `top`.

    `bias` tilts the choice of users in the first iteration. A start's stride grows while its
    value rises, and is halved when it overshoots.
    """
    stride = torch.ones_like(point.value)
    for iteration, keep in enumerate([*sizes[1:], 0]):
        height, scattering, user, weight, last = point
        if system.morphing_range_wavelengths:
            fields = moves.grid_fields(system, channels, grid, scattering, user, weight)
            peak = moves.best_heights(system, grid, fields)
            height = torch.lerp(height, peak, stride.clamp(max=1)[..., None])
        links = moves.links_at(system, channels, height, scattering)
        user, gain = moves.strongest(links.gain, None if iteration else bias)
        value, weight = moves.gain_weights(system, moves.laid_out(system, gain), height)
        point = Point(height, scattering, user, weight, value)
        yield top(point)
        if not keep:
            break

        priority = value
        if iteration:
            rose = value >= last * (1 - TIE)
            stride = torch.where(rose, (1.3 * stride).clamp(max=1.6), stride / 2)
            priority = value + (keep > 4) * (value - last).abs() / 2
        order = distinct_leaders(priority, user, height, keep)
        point = picked(point, order)
        stride = pick(stride, order)
        if system.has_ris:
            scattering, rows = point.scattering, None
            if iteration >= 2:  # Any sooner, and the starts would lose their variety.
                turn, rows = moves.best_turn(system, links, user, weight)
                scattering = scattering * pick(turn, order)[..., None, None, None]
            gradient = moves.surface_gradient(system, channels, links, user, weight, rows)
            step = stride if iteration else None
            moved = moves.move_surface(system, scattering, pick(gradient, order), step)
            point = point._replace(scattering=moved)


def exchanges(
    system: System,
    channels: Channels,
    best: Point,
    starts: int,
    generator: torch.Generator,
) -> Point:
    """Starts near `best`.

    All but the first hand one subcarrier to a user who nearly won it, and redraw some of Φ.
    """
    links = moves.links_at(system, channels, best.height, best.scattering)
    closeness = (links.gain / links.gain.amax(2, keepdim=True)).flatten(1)
    handed = leaders(torch.where(closeness < 1, closeness, 0.0), starts - 1)
    handed = handed[:, torch.arange(starts - 1) % max(1, handed.shape[1]), None]
    bias = closeness.new_ones(len(handed), starts, closeness.shape[1])
    bias[:, 1:].scatter_(2, handed, 1e30)
    bias = bias.unflatten(2, links.gain.shape[2:])
    point = start_at(system, best.height, best.scattering, links.gain, bias)
    if not system.has_ris:
        return point
    gradient = moves.surface_gradient(system, channels, links, point.user, point.weight)
    moved = moves.move_surface(system, point.scattering, gradient)
    redrawn = torch.rand(starts, 1, system.groups, 1, 1, generator=generator) < REDRAWN
    redrawn[0] = False
    fresh = moves.random_scattering(system, starts, generator)
    return point._replace(scattering=torch.where(redrawn, fresh, moved))


def polish(system: System, channels: Channels, best: Point) -> Point:
    """Move single antennas, with users and powers chosen afresh, until no such move gains."""
    size = moves.grid_size(system, POLISH_POINTS_PER_WAVELENGTH)
    heights = moves.height_grid(system, size)
    now, there = (
        squared(channel_rows(system, channels, height, best.scattering))
        for height in (best.height, heights[:, None])
    )
    gain = (now.sum(-1, keepdim=True) - now + there).amax(2).mT  # (D, Q, M, N)
    lift_w = system.morphing_power_w * (heights[:, None] - best.height)
    value = water_fill(system, gain, system.circuit_power(best.height)[..., None] + lift_w)[1]

    target = moves.peak(heights, value)[:, None]
    alone = torch.arange(system.antennas) == leaders(value.amax(1), 1)[..., None]
    height = torch.cat([torch.where(alone, target, best.height), target], dim=1)
    moved = higher(best, top(point_at(system, channels, height, best.scattering)))
    again = moved.value[:, 0] > best.value[:, 0] * (1 + POLISH_TOLERANCE)
    if again.any():
        rest = Point(*(part[again] for part in moved))
        rest = polish(system, channels.map(lambda values: values[again]), rest)
        for part, polished in zip(moved, rest, strict=True):
            part[again] = polished
    return moved


def search(
    system: System,
    channels: Channels,
    effort: float,
    given: Allocation | None,
    record: Callable[[Tensor], None],
) -> Allocation:
    """The closed form at the best heights and surface found for each draw, with S = 1.

    The surfaces of `given` are a further start. `record` is called for each iteration with the best
    value so far, (D,).
    """
    grid = moves.make_grid(system, channels, moves.grid_size(system))
    generator = seeded()
    explore, exchange = plans(system, effort)

    gain = moves.mean_gain(channels)
    shape = (explore[0], system.users, system.subcarriers)
    bias = (1.1 * torch.randn(shape, generator=generator, dtype=gain.dtype)).exp()
    flat = gain.new_zeros(1, 1, system.antennas)
    point = start_at(
        system, flat, moves.random_scattering(system, explore[0], generator), gain, bias
    )
    path = list(climb(system, channels, grid, point, explore, bias**0.4))
    if given is not None:
        point = point_at(system, channels, *moves.nearest_surfaces(system, given))
        path += [point, *climb(system, channels, grid, point, [1] * len(EXPLORE))]

    if len(exchange) > 1:
        point = exchanges(system, channels, reduce(higher, path), exchange[0], generator)
        path += climb(system, channels, grid, point, exchange)
    best = reduce(higher, path)
    if system.morphing_range_wavelengths:
        best = polish(system, channels, best)
    for value in accumulate((at.value[:, 0] for at in [*path, best]), torch.maximum):
        record(value)
    rows = channel_rows(system, channels, best.height, best.scattering)
    found = closed_form(system, rows, best.height, best.scattering)
    if given is None:
        return found
    # A start that uses `evaluate`'s tolerance can be a little above the closed form.
    wins = score(system, channels, given).feasible_utility > best.value
    return mapped(partial(choose, wins), given, found)
