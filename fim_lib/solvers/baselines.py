"""Simple methods to compare with. With one `seed`, all three use the same random surfaces."""

import hashlib

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from fim_lib.model.channels import whole_number
from fim_lib.model.physics import Allocation, Channels, channel_rows
from fim_lib.model.system import System
from fim_lib.model.tensors import phasor, squared
from fim_lib.solvers import assignment, beams, moves, starts
from fim_lib.solvers.closed_form import closed_form
from fim_lib.solvers.solve import decide


def _uniform(channels: Channels, seed: int, stream: int, *shape: int) -> Tensor:
    """Random numbers (D, 1, *shape), seeded by each draw's own gains and not by its place."""
    seed = whole_number("seed", seed, 0)
    gains = channels.direct.gain.numpy()
    keys = (int.from_bytes(hashlib.sha256(draw.tobytes()).digest()[:8]) for draw in gains)
    numbers = [np.random.default_rng([seed, stream, key]).random(shape) for key in keys]
    return torch.from_numpy(np.stack(numbers))[:, None]


def _gaussian(channels: Channels, seed: int, stream: int, *shape: int) -> Tensor:
    size, turn = _uniform(channels, seed, stream, *shape, 2).unbind(-1)
    return (-(-size).log1p()).sqrt() * phasor(2 * torch.pi * turn)


def _surfaces(system: System, channels: Channels, seed: int) -> tuple[Tensor, Tensor]:
    height = system.morphing_range_wavelengths * _uniform(channels, seed, 0, system.antennas)
    blocks = _gaussian(channels, seed, 1, 2, system.groups, system.group_size, system.group_size)
    return height, moves.align(system, blocks)


def random_allocation(system: System, channels: xr.Dataset, seed: int = 0) -> xr.Dataset:
    """Random surfaces, and on each subcarrier one random user, beam and share of the budget.

    It is feasible but for minimum rates.
    """

    def rule(tensors: Channels) -> Allocation:
        height, scattering = _surfaces(system, tensors, seed)
        user, share = _uniform(tensors, seed, 2, 2, 1, system.subcarriers).unbind(2)
        assigned = ((user * system.users).long() == torch.arange(system.users)[:, None]).to(share)
        power = share * system.max_power_w
        power = power / (system.subcarriers if system.power_budget == "total" else 1)
        beam = _gaussian(tensors, seed, 3, 1, system.subcarriers, system.antennas)
        beam = beam * (assigned * power / squared(beam).sum(-1)).sqrt()[..., None]
        return Allocation(height, beam, assigned, scattering)

    return decide(system, channels, rule)


def _nulling(system: System, channels: xr.Dataset, seed: int, shares: bool) -> xr.Dataset:
    """Random surfaces, with the estimate's users and powers on zero-forcing beams."""
    served = starts.plain(system) if shares else starts.plain(system, access="oma")

    def rule(tensors: Channels) -> Allocation:
        height, scattering = _surfaces(system, tensors, seed)
        rows, found = starts.at_surfaces(served, tensors, height, scattering)
        user = torch.where(found.power > 0, found.user, system.users)
        beam = torch.linalg.pinv(beams.gathered(rows, user).transpose(2, 3)).movedim(-1, 2)
        load = assignment.budgeted(system, found.power) / system.max_power_w
        load = load.clamp(min=1e-100 if system.objective == "max_min_rate" else 1)
        beam = beams.unit(beam) * (found.power / load).sqrt()[..., None]
        return Allocation(height, *beams.by_user(system, beam, user), scattering)

    return decide(system, channels, rule, extra_bytes=lambda: assignment.bytes_per_start(system))


def random_surfaces(system: System, channels: xr.Dataset, seed: int = 0) -> xr.Dataset:
    """Random heights and Φ, with one user a subcarrier on a matched beam.

    For EE and the sum rate without weights this is the closed form, which takes no account of
    minimum rates. For the other objectives, users and powers are chosen as in `zero_forcing`.
    """
    if system.user_weights or system.objective in assignment.AT_TARGET:
        return _nulling(system, channels, seed, shares=False)

    def rule(tensors: Channels) -> Allocation:
        height, scattering = _surfaces(system, tensors, seed)
        rows = channel_rows(system, tensors, height, scattering)
        return closed_form(system, rows, height, scattering)

    return decide(system, channels, rule)


def zero_forcing(system: System, channels: xr.Dataset, seed: int = 0) -> xr.Dataset:
    """Random surfaces and zero-forcing beams; users and powers follow the objective and `min_rate`.

    Users share a subcarrier only under `access="sdma"`, as a stream that is nulled at another user
    breaks (3b). Otherwise each subcarrier has one user, whose beam is then the matched one.
    """
    return _nulling(system, channels, seed, beams.nulls(system))
