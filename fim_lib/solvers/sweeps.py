"""The two moves of the search over heights and surface (see docs/solvers.md).

Both raise a weighted gain Σ_n ω_n‖g_n‖², where g_n is the channel of the user who holds subcarrier
n. Tensors have two leading axes, D draws and S starts; the channels have 1 in place of S.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fim_lib.model import physics, surface
from fim_lib.model.metrics import circuit_power
from fim_lib.model.physics import Channels, phasor, squared
from fim_lib.model.system import System
from fim_lib.solvers.closed_form import water_fill

GRID_POINTS_PER_WAVELENGTH = 8


class Grid(NamedTuple):
    """The channels with every antenna at each of Q heights."""

    heights: Tensor  # (Q,)
    direct: Tensor  # (D, N, U, Q·M)
    bs_ris: Tensor  # (D, N, K, Q·M)


class Links(NamedTuple):
    """The channels at one choice of heights and surface."""

    rows: Tensor  # (D, S, U, N, M)
    bs_ris: Tensor  # (D, S, K, N, M)
    gain: Tensor  # (D, S, U, N)


def grid_size(system: System, per_wavelength: int = GRID_POINTS_PER_WAVELENGTH) -> int:
    """Q: 1 for a rigid array, and otherwise at least 3."""
    span = system.morphing_range_wavelengths
    return max(3, 1 + math.ceil(span * per_wavelength)) if span else 1


def make_grid(system: System, channels: Channels, size: int) -> Grid:
    """Tabulate the channels on `size` evenly spaced heights."""
    like = channels.direct.slope
    heights = torch.linspace(0, system.morphing_range_wavelengths, size).to(like)
    heights = heights.clamp(max=system.morphing_range_wavelengths)

    def table(paths: physics.Paths) -> Tensor:
        return physics.array_response(paths, heights[:, None]).permute(0, 3, 2, 1, 4).flatten(-2)

    return Grid(heights, table(channels.direct), table(channels.bs_ris))


def links_at(system: System, channels: Channels, height: Tensor, scattering: Tensor) -> Links:
    """The rows of (1), with the BS–RIS channel that the surface's gradient needs."""
    direct = physics.array_response(channels.direct, height)
    bs_ris = direct if system.ris == "none" else physics.array_response(channels.bs_ris, height)
    rows = physics.combine(system, direct, bs_ris, channels.ris_user, scattering)
    return Links(rows, bs_ris, squared(rows).sum(-1))


def of_user(values: Tensor, user: Tensor) -> Tensor:
    """The entries (D, S, N, X) of `values` (D, S or 1, U, N, X) for `user` (D, S, N)."""
    values = values.expand(*user.shape[:2], -1, -1, -1)
    index = user[:, :, None, :, None].expand(-1, -1, -1, -1, values.shape[-1])
    if values.is_conj():
        return values.conj().gather(2, index)[:, :, 0].conj()
    return values.gather(2, index)[:, :, 0]


def gain_weights(system: System, gain: Tensor, height: Tensor) -> tuple[Tensor, Tensor]:
    """EE (D, S) on gains (D, S, N), and ω (D, S, N), the circuit power that a unit of gain is worth."""
    power, efficiency = water_fill(system, gain, circuit_power(system, height))
    worth = math.log(2) * efficiency[..., None] * (1 + power * gain)
    return efficiency, power / worth.clamp(min=torch.finfo(gain.dtype).tiny)


def align(system: System, blocks: Tensor) -> Tensor:
    """The feasible Φ that maximises Re⟨blocks, Φ⟩, hardware limits included."""
    if system.coupled_phases and system.ris == "star" and system.phase_bits != 1:
        # Φᵀ and Φᴿ/j are real multiples of one phasor, whose best phase has a closed form.
        transmit, reflect = blocks.unbind(-4)
        phase = surface.quantise_phase((transmit**2 - reflect**2).angle() / 2, system.phase_bits)
        axis = phasor(torch.stack([phase, phase + math.pi / 2], dim=-4))
        blocks = axis * (blocks * axis.conj()).real
    elif system.phase_bits:
        axis = phasor(surface.quantise_phase(blocks.angle(), system.phase_bits))
        blocks = axis * (blocks * axis.conj()).real
    return surface.nearest_scattering(system, blocks)


def surface_gradient(
    system: System, channels: Channels, links: Links, user: Tensor, weight: Tensor
) -> Tensor:
    """The weighted gain's gradient in Φ, (D, S, 2, G, B, B), scaled to a largest entry of 1."""
    rows = of_user(links.rows, user) * weight[..., None]
    towards = (links.bs_ris * rows[:, :, None]).sum(-1)  # (D, S, K, N)
    side = physics.user_sector(system, user.device)[user][:, :, None, None]
    leaving = of_user(channels.ris_user, user).mT[:, :, None]
    leaving = leaving * (side == torch.arange(2, device=user.device)[:, None, None])
    blocks = (system.groups, system.group_size)
    gradient = physics.product(
        leaving.unflatten(3, blocks), towards.unflatten(2, blocks).mT[:, :, None]
    )
    largest = torch.view_as_real(gradient).abs().amax((2, 3, 4, 5, 6))
    return (
        gradient / largest.clamp(min=torch.finfo(largest.dtype).tiny)[..., None, None, None, None]
    )


def height_scores(
    system: System, channels: Channels, grid: Grid, scattering: Tensor, user: Tensor, weight: Tensor
) -> Tensor:
    """Each antenna's part of the weighted gain less its cost of morphing, (D, S, M, Q)."""
    index = user.mT[..., None].expand(-1, -1, -1, grid.direct.shape[-1])
    field = grid.direct.gather(2, index)  # (D, N, S, Q·M)
    if system.ris != "none":
        through = of_user(physics.through_surface(system, channels.ris_user, scattering), user)
        field = field + through.transpose(1, 2) @ grid.bs_ris
    scores = (squared(field) * weight.mT[..., None]).sum(1).unflatten(-1, (len(grid.heights), -1))
    return scores.mT - system.morphing_power_w * grid.heights


def peak_heights(system: System, grid: Grid, scores: Tensor) -> Tensor:
    """The heights (D, S, M) of the parabola's top through each best grid point and its neighbours."""
    flat = 1e-9 * scores.abs().amax(-1, keepdim=True)  # Rounding must not decide a tie.
    best = (scores - flat * torch.arange(scores.shape[-1])).argmax(-1, keepdim=True)
    centre = best.clamp(1, scores.shape[-1] - 2)
    left, middle, right = scores.gather(-1, centre + torch.tensor([-1, 0, 1])).split(1, -1)
    bend = 2 * middle - left - right
    curved = bend > flat
    top = torch.where(curved, centre + (right - left) / (2 * torch.where(curved, bend, 1.0)), best)
    return (top[..., 0] * grid.heights[1]).clamp(0, system.morphing_range_wavelengths)
