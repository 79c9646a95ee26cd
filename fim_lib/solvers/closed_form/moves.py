"""The two moves of the search over heights and surface (see docs/solvers.md).

Both raise a weighted gain Σ_n ω_n‖g_n‖², where g_n is the channel of the user who holds subcarrier
n. Tensors have two leading axes, D draws and S starts; the channels have 1 in place of S.
"""

import math
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from fim_lib.model import physics, surface
from fim_lib.model.datasets import Arrays
from fim_lib.model.physics import Channels
from fim_lib.model.system import System
from fim_lib.model.tensors import phasor, product, squared
from fim_lib.solvers.closed_form.formula import water_fill

GRID_POINTS_PER_WAVELENGTH = 8


class Grid(NamedTuple):
    """The channels with every antenna at each of Q heights, as one real matrix per subcarrier."""

    heights: Tensor  # (Q,)
    table: Tensor  # (D, N, U + 2K, Q·M·2): g for each user, then H and jH for each element


class Links(NamedTuple):
    """The channels at one choice of heights and surface."""

    rows: Tensor  # (D, S, U, N, M)
    direct: Tensor  # (D, S, U, N, M)
    bs_ris: Tensor  # (D, S, K, N, M)
    gain: Tensor  # (D, S, U, N)


def grid_size(system: System, per_wavelength: int = GRID_POINTS_PER_WAVELENGTH) -> int:
    """Q: 1 for a rigid array, and otherwise at least 3."""
    span = system.morphing_range_wavelengths
    return max(3, 1 + math.ceil(span * per_wavelength)) if span else 1


def grid_bytes(system: System, arrays: Arrays, size: int, starts: int) -> float:
    """Roughly the memory of one draw's grid of `size` heights, and of its fields for `starts`."""
    angles = sum(arrays[name][0].size for name in arrays if name.endswith("azimuth"))
    receivers = system.users + 2 * system.ris_elements * (system.has_ris)
    return 32 * size * system.antennas * (angles + system.subcarriers * (2 * receivers + starts))


def laid_out(system: System, values: Tensor) -> Tensor:
    """`values` with the starts adjacent in memory, if the matrices are too small to vectorise."""
    if max(system.users, system.antennas, system.ris_elements) > 4:
        return values
    return values.movedim((0, 1), (-2, -1)).contiguous().movedim((-2, -1), (0, 1))


def height_grid(system: System, size: int) -> Tensor:
    """`size` evenly spaced heights over the morphing range."""
    return torch.linspace(0, system.morphing_range_wavelengths, size, dtype=torch.float64)


def make_grid(system: System, channels: Channels, size: int) -> Grid:
    """Tabulate the channels on `size` evenly spaced heights."""
    heights = height_grid(system, size)
    parts = [physics.array_response(channels.direct, heights[:, None])]
    if system.has_ris:
        bs_ris = physics.array_response(channels.bs_ris, heights[:, None])
        parts.append(torch.stack([bs_ris, 1j * bs_ris], dim=3).flatten(2, 3))
    table = torch.cat([part.permute(0, 3, 2, 1, 4) for part in parts], dim=2)
    return Grid(heights, torch.view_as_real(table).flatten(-3))


def links_at(system: System, channels: Channels, height: Tensor, scattering: Tensor) -> Links:
    """The rows of (1), with the parts that the surface's move needs."""
    distinct = laid_out(system, height if system.morphing_range_wavelengths else height[:, :1])
    direct = physics.array_response(channels.direct, distinct)
    bs_ris = physics.array_response(channels.bs_ris, distinct) if system.has_ris else direct
    direct, bs_ris = (part.expand(-1, height.shape[1], -1, -1, -1) for part in (direct, bs_ris))
    scattering = laid_out(system, scattering)
    rows = physics.combine(system, direct, bs_ris, channels.ris_user, scattering)
    power = squared(rows)  # `sum` would lose the layout.
    gain = reduce(torch.add, power.unbind(-1)) if system.antennas <= 4 else power.sum(-1)
    return Links(rows, direct, bs_ris, gain)


def path_power(paths: physics.Paths) -> Tensor:
    """The gain (D, 1, R, N) over all antennas if the paths add in power."""
    return (squared(paths.gain) * squared(paths.steering).sum(-1)[..., None, :]).sum(-1)


def mean_gain(channels: Channels) -> Tensor:
    """Each link's `path_power` (D, 1, U, N), with the surface wholly on its side."""
    cascaded = squared(channels.ris_user) * path_power(channels.bs_ris).mT[:, :, None]
    return path_power(channels.direct) + cascaded.sum(-1)


def of_user(values: Tensor, user: Tensor) -> Tensor:
    """The entries (D, S, N, X) of `values` (D, S or 1, U, N, X) for `user` (D, S, N)."""
    values = values.expand(*user.shape[:2], -1, -1, -1)
    index = user[:, :, None, :, None].expand(-1, -1, -1, -1, values.shape[-1])
    if values.is_conj():
        return values.conj().gather(2, index)[:, :, 0].conj()
    return values.gather(2, index)[:, :, 0]


def strongest(gain: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """On each subcarrier, the user with the largest `gain` times `bias`, and its gain."""
    if bias is None:
        largest, user = gain.max(2)
        return user, largest
    user = (gain * bias).max(2).indices
    return user, of_user(gain[..., None], user)[..., 0]


def gain_weights(system: System, gain: Tensor, height: Tensor) -> tuple[Tensor, Tensor]:
    """`water_fill`'s value (D, S) on gains (D, S, N), and ω: the rate's slope in each, over it.

    Under EE, ω is the circuit power that a unit of gain pays for.
    """
    power, value = water_fill(system, gain, system.circuit_power(height))
    scale = math.log(2) * value[..., None] * (1 + power * gain)
    return value, power / scale.clamp(min=torch.finfo(gain.dtype).tiny)


def align(system: System, blocks: Tensor) -> Tensor:
    """The feasible Φ that maximises Re⟨blocks, Φ⟩, hardware limits included."""
    if system.group_size > 1:
        blocks = blocks.detach()  # The polar factor of a block of low rank has no gradient.
    elif system.coupled_phases and system.splits_energy and system.phase_bits != 1:
        # Φᵀ and Φᴿ/j are real multiples of one phasor, whose best phase has a closed form.
        transmit, reflect = blocks.unbind(-4)
        phase = surface.quantise_phase((transmit**2 - reflect**2).angle() / 2, system.phase_bits)
        axis = phasor(torch.stack([phase, phase + math.pi / 2], dim=-4))
        blocks = axis * (blocks * axis.conj()).real
    elif system.phase_bits:
        axis = phasor(surface.quantise_phase(blocks.angle(), system.phase_bits))
        blocks = axis * (blocks * axis.conj()).real
    return surface.nearest_scattering(system, blocks)


def random_scattering(system: System, starts: int, generator: torch.Generator) -> Tensor:
    """Feasible random surfaces, (1, S, 2, G, B, B)."""
    shape = (1, starts, 2, system.groups, system.group_size, system.group_size)
    return align(system, torch.randn(shape, generator=generator, dtype=torch.complex128))


def nearest_surfaces(system: System, given: physics.Allocation) -> tuple[Tensor, Tensor]:
    """The feasible heights and Φ that are nearest to those of `given`."""
    return given.height.clamp(0, system.morphing_range_wavelengths), align(system, given.scattering)


def best_turn(system: System, links: Links, user: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The best common phasor (D, S, 2) for each sector, and the served rows once it is applied.

    The gradient finds this phase only slowly when the direct link is weak.
    """
    rows = of_user(links.rows, user)
    if system.phase_bits or system.coupled_phases:
        return rows.new_ones(*user.shape[:2], 2), rows
    direct, side = of_user(links.direct, user).conj(), physics.user_sector(system)[user]
    cascaded = rows - direct
    overlap = (cascaded.conj() * direct).sum(-1) * weight
    turn = (overlap.new_full((*user.shape[:2], 2), 1e-14).scatter_add(2, side, overlap)).sgn()
    return turn, direct + turn.gather(2, side)[..., None] * cascaded


def surface_gradient(
    system: System,
    channels: Channels,
    links: Links,
    user: Tensor,
    weight: Tensor,
    rows: Tensor | None = None,
) -> Tensor:
    """The weighted gain's gradient in Φ, (D, S, 2, G, B, B), at `links` or the served `rows`."""
    rows = of_user(links.rows, user) if rows is None else rows
    weighted = laid_out(system, rows * weight[..., None])
    towards = product(links.bs_ris.transpose(2, 3), weighted[..., None])  # (D, S, N, K, 1)
    on_side = physics.user_sector(system)[user][..., None] == torch.arange(2)
    leaving = laid_out(system, of_user(channels.ris_user, user))[:, :, :, None]
    leaving = leaving * laid_out(system, on_side.to(weighted))[..., None]  # (D, S, N, 2, K)
    blocks = (system.groups, system.group_size)
    return product(
        leaving.unflatten(-1, blocks).movedim(2, -1),
        towards[..., None, :, 0].unflatten(-1, blocks).movedim(2, -2),
    )


def move_surface(
    system: System, scattering: Tensor, gradient: Tensor, stride: Tensor | None = None
) -> Tensor:
    """Go `stride` (D, S) times the way to the feasible Φ that is best aligned with `gradient`."""
    target = align(system, gradient + 1e-10 * scattering)  # What has no gradient stays.
    if stride is None:
        return target
    return align(system, scattering + stride[..., None, None, None, None] * (target - scattering))


def grid_fields(
    system: System, channels: Channels, grid: Grid, scattering: Tensor, user: Tensor, weight: Tensor
) -> Tensor:
    """√ω_n·g_n at each antenna and height, (D, N, S, Q·M·2), as real and imaginary parts."""
    mix = (user[..., None] == torch.arange(system.users)).to(weight)
    if system.has_ris:
        through = of_user(physics.through_surface(system, channels.ris_user, scattering), user)
        mix = torch.cat([mix, torch.view_as_real(through).flatten(-2)], dim=-1)
    return (mix * weight.sqrt()[..., None]).transpose(1, 2).contiguous() @ grid.table


def peak(heights: Tensor, scores: Tensor) -> Tensor:
    """Where `scores` (..., Q, M) on the grid `heights` (Q,) are highest, (..., M).

    That is the top of a parabola through the best grid point and its neighbours.
    """
    size = len(heights)
    flat = 1e-9 * scores[..., :1, :]  # Rounding must not decide a tie.
    best = (scores - flat * torch.arange(size)[:, None]).max(-2, keepdim=True).indices
    centre = best.clamp(1, size - 2)
    left, middle, right = scores.gather(-2, centre + torch.tensor([[-1], [0], [1]])).split(1, -2)
    bend = 2 * middle - left - right
    curved = bend > flat
    top = torch.where(curved, centre + (right - left) / (2 * torch.where(curved, bend, 1.0)), best)
    return (top[..., 0, :] * heights[1]).clamp(0, heights[-1].item())


def paying_peak(system: System, heights: Tensor, gain: Tensor) -> Tensor:
    """The `peak` of each antenna's weighted `gain`, less the cost of morphing."""
    if system.objective == "energy_efficiency":
        gain = gain - system.morphing_power_w * heights[:, None]
    return peak(heights, gain)


def best_heights(system: System, grid: Grid, fields: Tensor) -> Tensor:
    """The heights (D, S, M) that maximise the power of `grid_fields`, less the cost of morphing.

    That power is a sum over the antennas, so each finds its own `peak`.
    """
    power = fields[:, 0].square()
    for field in fields.unbind(1)[1:]:
        power.addcmul_(field, field)
    scores = torch.add(*power.unflatten(-1, (len(grid.heights), -1, 2)).unbind(-1))
    return paying_peak(system, grid.heights, scores)
