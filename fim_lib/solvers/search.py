"""The multi-start search over heights and surface, where the closed form gives α and w."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fim_lib.model.physics import Allocation, Channels, channel_rows
from fim_lib.model.system import System
from fim_lib.solvers import moves
from fim_lib.solvers.closed_form import closed_form

# How many starts take each iteration: first from random surfaces, then from changes to the best one.
EXPLORE = (46, 46, 24, 14, 8, 4, 2)
EXCHANGE = (9, 7, 4, 2, 1, 1, 1, 1, 1)
TIE = 1e-11  # Values this close are equal, so that rounding decides nothing.


class Point(NamedTuple):
    """Where each start stands, and which users its next move is for."""

    height: Tensor  # (D, S, M)
    scattering: Tensor  # (D, S, 2, G, B, B)
    user: Tensor  # (D, S, N)
    weight: Tensor  # (D, S, N), ω
    value: Tensor  # (D, S), the objective; −1 before it is known


def pick(values: Tensor, index: Tensor) -> Tensor:
    """The starts `index` (D, S') of `values` (D, S, ...)."""
    return values[torch.arange(len(index))[:, None], index]


def leaders(value: Tensor, count: int) -> Tensor:
    """The `count` best starts of each draw, best first; the earlier one wins a tie."""
    handicap = TIE * value.abs() * torch.arange(value.shape[1])
    return (value - handicap).argsort(dim=1, descending=True, stable=True)[:, :count]


def signature(user: Tensor, height: Tensor) -> Tensor:
    """What tells one hill from another: the users, and the heights to half a wavelength."""
    return torch.cat([user, (2 * height + 0.49).long()], dim=-1)


def scaled(sizes: Sequence[int], effort: float, breadth: float = 1.0) -> list[int]:
    """A plan of how many starts take each iteration, made √effort times as wide and as long."""
    factor = math.sqrt(effort)
    length = max(1, round(len(sizes) * factor))
    widths = (sizes[step * len(sizes) // length] for step in range(length))
    return [math.ceil(width * factor * breadth) for width in widths]


def breadth(system: System) -> float:
    """The share of the starts that a system gets.

    With no energy split there are fewer hills. In a very large system they are of nearly equal
    height, and a start is dear.
    """
    if not system.has_ris:
        return 0.6
    size = system.users * system.subcarriers * system.ris_elements * system.antennas
    return (0.6 if system.ris == "reflect" else 1.0) * min(1.0, math.sqrt(2**16 / size))


def distinct_leaders(value: Tensor, signatures: Tensor, count: int) -> Tensor:
    """`leaders`, but a start comes last if a better one has the same `signatures` (D, S, X)."""
    order = leaders(value, value.shape[1])
    if not 1 < count < value.shape[1]:
        return order[:, :count]
    code = torch.randint(2**40, signatures.shape[-1:], generator=torch.Generator().manual_seed(0))
    kind = (signatures * code).sum(-1).gather(1, order)
    kind, place = kind.sort(dim=1, stable=True)
    place[:, 1:] += value.shape[1] * (kind[:, 1:] == kind[:, :-1])
    return order.gather(1, place.sort(dim=1).values[:, :count] % value.shape[1])


def choose(condition: Tensor, this: Tensor, other: Tensor) -> Tensor:
    """`torch.where` for a condition on the leading axes."""
    return torch.where(condition[(..., *[None] * (this.ndim - condition.ndim))], this, other)


def higher(old: Point, new: Point) -> Point:
    """Whichever has the higher value."""
    better = new.value > old.value * (1 + TIE)
    return Point(*(choose(better, *parts) for parts in zip(new, old, strict=True)))


def random_scattering(system: System, starts: int, generator: torch.Generator) -> Tensor:
    """Feasible random surfaces, (1, S, 2, G, B, B)."""
    shape = (1, starts, 2, system.groups, system.group_size, system.group_size)
    return moves.align(system, torch.randn(shape, generator=generator, dtype=torch.complex128))


def start_at(
    system: System, height: Tensor, scattering: Tensor, gain: Tensor, bias: Tensor
) -> Point:
    """Starts that give each subcarrier to the user with the largest `gain` times `bias`."""
    user, gain = moves.strongest(gain, bias)
    value, weight = moves.gain_weights(system, gain, height)
    height, scattering = (x.expand(*value.shape, *x.shape[2:]) for x in (height, scattering))
    return Point(height, scattering, user, weight, torch.full_like(value, -1))


def climb(
    system: System,
    channels: Channels,
    grid: moves.Grid,
    point: Point,
    sizes: Sequence[int],
    bias: Tensor | None = None,
) -> Point:
    """Iterate from each start, keeping the best `sizes` in turn. Returns the best point met, S = 1.

    `bias` tilts the choice of users in the first iteration. A start's stride grows while its
    value rises, and is halved when it overshoots.
    """
    best = Point(*(part[:, :1] for part in point))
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
        point, top = Point(height, scattering, user, weight, value), leaders(value, 1)
        best = higher(best, Point(*(pick(part, top) for part in point)))
        if not keep:
            break

        priority = value
        if iteration:
            rose = value >= last * (1 - TIE)
            stride = torch.where(rose, (1.3 * stride).clamp(max=1.6), stride / 2)
            priority = value + (keep > 4) * (value - last).abs() / 2
        order = distinct_leaders(priority, signature(user, height), keep)
        point, stride = Point(*(pick(part, order) for part in point)), pick(stride, order)
        if system.has_ris:
            scattering, rows = point.scattering, None
            if iteration >= 2:  # Any sooner, and the starts would lose their variety.
                turn, rows = moves.best_turn(system, links, user, weight)
                scattering = scattering * pick(turn, order)[..., None, None, None]
            gradient = moves.surface_gradient(system, channels, links, user, weight, rows)
            step = stride if iteration else None
            moved = moves.move_surface(system, scattering, pick(gradient, order), step)
            point = point._replace(scattering=moved)
    return best


def exchanges(
    system: System,
    channels: Channels,
    best: Point | Allocation,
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
    redrawn = torch.rand(starts, 1, system.groups, 1, 1, generator=generator) < 0.2
    redrawn[0] = False
    fresh = random_scattering(system, starts, generator)
    return point._replace(scattering=torch.where(redrawn, fresh, moved))


def search(
    system: System, channels: Channels, effort: float, reflected: Allocation | None = None
) -> Allocation:
    """The closed form at the best heights and surface found for each draw, with S = 1.

    `reflected` is the reflect-only optimum, if it is known. The random starts then lean to the
    transmit side, and its neighbours are tried too.
    """
    grid = moves.make_grid(system, channels, moves.grid_size(system))
    generator = torch.Generator().manual_seed(0)
    explore = scaled(EXPLORE, effort, breadth(system))
    exchange = scaled(EXCHANGE, effort, math.sqrt(breadth(system)))

    gain = moves.mean_gain(channels)
    shape = (explore[0], system.users, system.subcarriers)
    bias = (1.1 * torch.randn(shape, generator=generator, dtype=gain.dtype)).exp()
    if reflected is not None:
        bias[:, : system.users_transmit] *= 2
    flat = gain.new_zeros(1, 1, system.antennas)
    point = start_at(system, flat, random_scattering(system, explore[0], generator), gain, bias)
    best = climb(system, channels, grid, point, explore, bias**0.4)

    if len(exchange) > 1:
        centres: list[Point | Allocation] = [best] if reflected is None else [best, reflected]
        near = [exchanges(system, channels, centre, exchange[0], generator) for centre in centres]
        point = Point(*(torch.cat(parts, dim=1) for parts in zip(*near, strict=True)))
        best = higher(best, climb(system, channels, grid, point, exchange))
    rows = channel_rows(system, channels, best.height, best.scattering)
    return closed_form(system, rows, best.height, best.scattering)
