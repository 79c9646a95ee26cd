"""Simple methods to compare with. With one `seed`, all three use the same random surfaces."""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
import xarray as xr
from torch import Tensor

from fim_lib.model.channels import keyed_uniform, keys_of, whole_number
from fim_lib.model.fading import gaussian
from fim_lib.model.metrics import Downlink
from fim_lib.model.parameters import Parameters
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System
from fim_lib.model.tensors import squared
from fim_lib.solvers.closed_form import closed_form, moves
from fim_lib.solvers.general import assignment, beams
from fim_lib.solvers.solve import decide

Uniform = Callable[..., Tensor]


def _random_source(seed: int, keys: Iterator[str], chunk: Channels) -> Uniform:
    """Random numbers (D, 1, *shape) for a chunk of draws, which takes its keys from `keys`."""
    seed = whole_number("seed", seed, 0)
    own = list(islice(keys, len(chunk.ris_user)))

    def uniform(purpose: str, *shape: int) -> Tensor:
        return torch.from_numpy(keyed_uniform(own, f"baseline {seed} {purpose}", 1, *shape))

    return uniform


def _gaussian(uniform: Uniform, purpose: str, *shape: int) -> Tensor:
    return torch.from_numpy(gaussian(uniform(purpose, *shape, 2).numpy()))


def _surfaces(system: System, uniform: Uniform) -> tuple[Tensor, Tensor]:
    height = system.morphing_range_wavelengths * uniform("height", system.antennas)
    blocks = _gaussian(uniform, "surface", 2, system.groups, system.group_size, system.group_size)
    return height, moves.align(system, blocks)


def _silent(system: System, channels: Channels, uniform: Uniform) -> Downlink:
    """The system's own model at random surfaces, with nobody served."""
    height, scattering = _surfaces(system, uniform)
    beam = height.new_zeros(len(height), 1, system.users, system.subcarriers, system.antennas)
    return Downlink(system, channels, Allocation(height, 0j * beam, beam[..., 0], scattering))


def random_allocation(system: System, channels: xr.Dataset, seed: int = 0) -> xr.Dataset:
    """Random surfaces, and on each subcarrier one random user, beam and share of the budget.

    It is feasible but for minimum rates.
    """
    keys = keys_of(channels)

    def rule(tensors: Channels) -> Allocation:
        uniform = _random_source(seed, keys, tensors)
        height, scattering = _surfaces(system, uniform)
        user, share = uniform("user and power", 2, 1, system.subcarriers).unbind(2)
        assigned = ((user * system.users).long() == torch.arange(system.users)[:, None]).to(share)
        power = share * system.max_power_w
        power = power / (system.subcarriers if system.power_budget == "total" else 1)
        beam = _gaussian(uniform, "beam", 1, system.subcarriers, system.antennas)
        beam = beam * (assigned * power / squared(beam).sum(-1)).sqrt()[..., None]
        return Allocation(height, beam, assigned, scattering)

    return decide(system, channels, rule)


def _nulling(system: System, channels: xr.Dataset, seed: int, shares: bool) -> xr.Dataset:
    """Random surfaces, with the estimate's users and powers on zero-forcing beams."""
    settings = {name: getattr(system, name) for name in Parameters.model_fields}
    plain = System.model_construct(None, **settings | ({} if shares else {"access": "oma"}))
    keys = keys_of(channels)

    def rule(tensors: Channels) -> Allocation:
        silent = _silent(system, tensors, _random_source(seed, keys, tensors))
        height, _, _, scattering = at = Allocation(*silent.allocation[:4])
        link = Downlink(plain, tensors, at, rows=silent.rows)
        found = assignment.best_for(link)
        user = torch.where(found.power > 0, found.user, system.users)
        direction = beams.unit(torch.linalg.pinv(beams.by_slot(link.rows, user)).mT)
        load = beams.budgeted(system, found.power) / system.max_power_w
        load = load.clamp(min=1e-100 if system.objective == "max_min_rate" else 1)
        beam = beams.by_user(system, direction * (found.power / load).sqrt()[..., None], user)
        return Allocation(height, beam, beams.assigned_to(system, user), scattering)

    return decide(system, channels, rule, extra_bytes=assignment.bytes_per_start(system))


def random_surfaces(system: System, channels: xr.Dataset, seed: int = 0) -> xr.Dataset:
    """Random heights and Φ, with one user a subcarrier on a matched beam.

    For EE and the sum rate without weights this is the closed form, which takes no account of
    minimum rates. For the other objectives, users and powers are chosen as in `zero_forcing`.
    """
    if system.user_weights or system.objective in assignment.AT_TARGET:
        return _nulling(system, channels, seed, shares=False)
    keys = keys_of(channels)

    def rule(tensors: Channels) -> Allocation:
        link = _silent(system, tensors, _random_source(seed, keys, tensors))
        return closed_form(system, link.rows, link.allocation.height, link.allocation.scattering)

    return decide(system, channels, rule)


def zero_forcing(system: System, channels: xr.Dataset, seed: int = 0) -> xr.Dataset:
    """Random surfaces and zero-forcing beams; users and powers follow the objective and `min_rate`.

    Users share a subcarrier only under `access="sdma"`, as a stream that is nulled at another user
    breaks (3b). Otherwise each subcarrier has one user, whose beam is then the matched one.
    """
    return _nulling(system, channels, seed, beams.nulls(system))
