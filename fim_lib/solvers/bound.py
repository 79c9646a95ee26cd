"""`upper_bound`: a proven ceiling on each draw's EE. docs/solvers.md derives it in four steps."""

import math

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from fim_lib.model import datasets, pairing, physics, surface
from fim_lib.model.memory import chunks
from fim_lib.model.physics import Channels
from fim_lib.model.system import System
from fim_lib.model.tensors import squared
from fim_lib.solvers import moves
from fim_lib.solvers.closed_form import closed_form_obstacle, water_fill

POINTS_PER_WAVELENGTH = 20
TANGENTS = (0.6, 0.8)  # Where the lines touch, as shares of a link's largest gain.
ASSIGNMENTS = 4096  # Times the groups; subcarriers are taken in blocks that stay within it.


def _curvature(channels: Channels, leaving: Tensor) -> Tensor:
    """A bound (D, U, N) on the second derivative of an antenna's gain in its height.

    It is Σ_ij a_i a_j (s_i − s_j)² over all paths, whose amplitudes are at most a and slopes are s.
    """

    def moments(paths: physics.Paths) -> Tensor:
        powers = paths.slope[:, 0, :, :, None] ** torch.arange(3)
        return paths.gain[:, 0].abs() @ powers  # (D, R, N, 3)

    cascaded = torch.einsum("dunk,dkni->duni", leaving, moments(channels.bs_ris))
    total, first, second = (moments(channels.direct) + cascaded).unbind(-1)
    return 2 * (total * second - first**2).clamp(min=0)


def _gain_terms(system: System, channels: Channels, heights: Tensor) -> Tensor:
    """What bounds a link's gain at each antenna and height, (D, U, N, 1 + 6K, M, Q).

    First a constant. Then, for each sector and element, the factor of |Φ|² and the real and
    imaginary parts of the factor of Φ. Larger groups are all in the constant.
    """
    direct = physics.array_response(channels.direct, heights[:, None]).movedim(1, -1)
    on_side = physics.user_sector(system)[:, None] == torch.arange(2)
    wired = on_side[..., None] & surface.wiring(system, 1)[..., 0, 0]  # (U, 2, K)
    leaving = channels.ris_user[:, 0] * wired.any(1)[:, None]
    blocks = (system.groups, system.group_size)
    by_group = leaving.unflatten(-1, blocks).norm(dim=-1)
    curvature = _curvature(channels, by_group.repeat_interleave(system.group_size, -1))
    slack = (heights[-1] / max(1, len(heights) - 1)) ** 2 / 8 * curvature[..., None, None]
    if not system.has_ris:
        return (squared(direct) + slack)[:, :, :, None]

    arriving = physics.array_response(channels.bs_ris, heights[:, None]).permute(0, 3, 2, 4, 1)
    size = by_group[..., None, None] * arriving.unflatten(2, blocks).norm(dim=3)[:, None]
    if system.group_size > 1:
        return ((direct.abs() + size.sum(3)) ** 2 + slack)[:, :, :, None]
    cross = leaving[..., None, None] * arriving[:, None] * direct.conj()[:, :, :, None]
    terms = torch.stack([size * size.sum(3, keepdim=True), cross.real, cross.imag], dim=3)
    terms = terms[:, :, :, :, None] * on_side[:, None, None, :, None, None, None]
    return torch.cat([(squared(direct) + slack)[:, :, :, None], terms.flatten(3, 5)], dim=3)


def _largest_gain(terms: Tensor) -> Tensor:
    """The most that summed terms (..., 1 + 6K, M, Q) give if each antenna has its own Φ."""
    gain, rest = terms[..., 0, :, :], terms[..., 1:, :, :]
    if rest.numel():
        rest = rest.unflatten(-3, (6, -1))
        quadratic = torch.maximum(rest[..., 0, :, :, :], rest[..., 1, :, :, :])
        linear = rest[..., 2:, :, :, :].square().sum(-4).sqrt()
        gain = gain + (quadratic + 2 * linear).sum(-3)
    return gain.amax(-1).sum(-1)


def _surplus(system: System, gain: Tensor, efficiency: Tensor) -> tuple[Tensor, Tensor]:
    """φ(G) = max_p log₂(1 + pG) − EE·p/η on one subcarrier, and its slope in G."""
    level = system.amplifier_efficiency / (efficiency * math.log(2))
    power = (level - 1 / gain).clamp(0, system.max_power_w)
    surplus = ((power * gain).log1p() - power / level) / math.log(2)
    return surplus, power / ((1 + power * gain) * math.log(2))


def _block_size(system: System) -> int:
    size, width = 1, system.groups if system.has_ris else 1
    while size < system.subcarriers and system.users ** (size + 1) * max(width, 4) <= ASSIGNMENTS:
        size += 1
    return size


def _bound(system: System, channels: Channels, heights: Tensor) -> Tensor:
    terms = _gain_terms(system, channels, heights)
    ceiling = _largest_gain(terms)  # (D, U, N)
    circuit_w = ceiling.new_full((len(ceiling),), system.static_power_w)
    simple = water_fill(system, ceiling.amax(1), circuit_w)[1]
    high, ceiling = simple.clamp(min=1e-100), ceiling.clamp(min=1e-100)

    touch = torch.tensor(TANGENTS, dtype=high.dtype)[:, None, None] * ceiling[:, None]
    slope = _surplus(system, touch, 0.9 * high[:, None, None, None])[1]  # (D, T, U, N)
    blocks = []
    for block in torch.arange(system.subcarriers).split(_block_size(system)):
        users = torch.cartesian_prod(*[torch.arange(system.users)] * len(block)).view(
            -1, len(block)
        )
        holds = (users[:, None] == torch.arange(system.users)[:, None]).flatten(1).to(high)
        links = terms[:, :, block].flatten(1, 2)
        weighted = [
            _largest_gain(((holds * one[:, None]) @ links.flatten(2)).unflatten(2, links.shape[2:]))
            for one in slope[..., block].flatten(2).unbind(1)
        ]
        blocks.append((block, holds, torch.stack(weighted, dim=1)))  # (D, T, assignment)

    # φ rises with G, so between two knots it is at most its value at the upper one.
    shares = torch.cat([torch.zeros(1), torch.linspace(0.02, 1, 300) ** 2]).to(high)
    knots, low = shares * ceiling[..., None], torch.zeros_like(high)
    lines = slope[..., None] * knots[:, None, ..., :-1]
    for _ in range(14):
        trial = (low + high) / 2
        surplus = _surplus(system, knots[..., 1:], trial[:, None, None, None])[0]
        offset = (surplus[:, None] - lines).amax(-1)
        total = sum(
            (weighted + offset[..., block].flatten(2) @ holds.mT).amin(1).amax(-1)
            for block, holds, weighted in blocks
        )
        proven = total <= trial * circuit_w
        low, high = torch.where(proven, low, trial), torch.where(proven, trial, high)
    return torch.minimum(high, simple) * (1 + 1e-9)


def upper_bound(system: System, channels: xr.Dataset) -> xr.DataArray:
    """For each draw, an EE that no feasible allocation can exceed on these channels.

    It holds under minimum rates and every impairment, which only lower the optimum, but takes no
    account of them. SDMA can beat one user per subcarrier, so it is refused.
    """
    arrays = datasets.channel_arrays(system, channels)
    pairing.require_truth(channels)
    obstacle = closed_form_obstacle(system.model_copy(update={"min_rate": 0.0}))
    if obstacle or system.objective != "energy_efficiency":
        raise ValueError(f"upper_bound is not proven for {obstacle or system.objective}")
    size = moves.grid_size(system, POINTS_PER_WAVELENGTH)
    heights = torch.linspace(0, system.morphing_range_wavelengths, size, dtype=torch.float64)
    links, assignments = system.users * system.subcarriers, system.users ** _block_size(system)
    terms = (1 + 6 * system.groups * (system.has_ris)) * system.antennas * size
    need = 24 * (terms * (links + assignments) + 2000 * links)
    need += int(moves.grid_bytes(system, arrays, size, 0))
    draws = datasets.draw_labels(channels)
    parts = [
        _bound(system, tensors.map(lambda values: values[:, None]), heights).numpy()
        for chunk in chunks(len(draws), need)
        for tensors in [datasets.channels_from_arrays(system, arrays, chunk)]
    ]
    bound = datasets.make_dataset(system, {"energy_efficiency": np.concatenate(parts)}, draw=draws)
    return bound["energy_efficiency"].rename("upper_bound")
