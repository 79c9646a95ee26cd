"""Random channels (Section II), and a base station's noisy estimate of any channels."""

import hashlib
import math
import operator

import numpy as np
import xarray as xr

from fim_lib.model import datasets
from fim_lib.model.memory import chunks, require_memory
from fim_lib.model.system import System


def whole_number(name: str, value: object, least: int) -> int:
    """`value` as an int, or a ValueError that names it."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return operator.index(value)


def path_gain(system: System, distance_m: np.ndarray | float, exponent: float) -> np.ndarray:
    """Mean power gain (λ/4π)² d^−a."""
    return (system.wavelength_m / (4 * math.pi)) ** 2 * np.power(distance_m, -exponent)


def _gaussian(uniform: np.ndarray) -> np.ndarray:
    """CN(0, 1) from pairs of uniform numbers on the last axis."""
    return np.sqrt(-np.log1p(-uniform[..., 0])) * np.exp(2j * math.pi * uniform[..., 1])


def draw_arrays(system: System, seed: int, draws: slice, training: bool = False) -> datasets.Arrays:
    """A range of draws as arrays, with the users' positions.

    Each quantity has its own random stream, and a draw takes a fixed count of numbers from it,
    so draw i is reached by skipping ahead. `training` draws share no stream with the others.
    """
    count = draws.stop - draws.start
    users, subcarriers, elements = system.users, system.subcarriers, system.ris_elements

    def uniform(stream: int, *shape: int) -> np.ndarray:
        bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(int(training), stream)))
        bits.advance(draws.start * math.prod(shape))
        return np.random.Generator(bits).random((count, *shape))

    # The base station is at the origin and the RIS at (0, ris_distance_m), laid along x.
    area, turn = np.moveaxis(uniform(0, users, 2), -1, 0)
    near, far = system.user_min_distance_m, system.user_max_distance_m
    radius = np.sqrt(near**2 + area * (far**2 - near**2))
    bearing = math.pi * (turn + (np.arange(users) >= system.users_transmit))
    x, y = radius * np.cos(bearing), system.ris_distance_m + radius * np.sin(bearing)

    direct_power = path_gain(system, np.hypot(x, y), system.direct_path_loss_exponent)
    direct_power *= 10 ** (-system.blockage_db / 10) / system.paths
    direct = _gaussian(uniform(1, users, subcarriers, system.paths, 2))
    angles = math.pi * uniform(2, users if system.separate_angles else 1, system.paths, 2)
    angles = np.broadcast_to(angles, (count, users, system.paths, 2))

    bs_ris = _gaussian(uniform(3, subcarriers, elements, system.ris_paths, 2))
    bs_ris /= math.sqrt(system.ris_paths)
    ris_angles = math.pi * uniform(4, elements, system.ris_paths, 2)
    ris_user = _gaussian(uniform(5, users, subcarriers, elements, 2))
    if system.rician_factor:
        # The line of sight is one more path, broadside to both the FIM and the RIS.
        sight = math.sqrt(system.rician_factor / (1 + system.rician_factor))
        scatter = math.sqrt(1 / (1 + system.rician_factor))
        bs_ris = np.insert(scatter * bs_ris, system.ris_paths, sight, axis=-1)
        ris_angles = np.insert(ris_angles, system.ris_paths, math.pi / 2, axis=-2)
        offset = system.spacing_wavelengths * np.arange(elements) * np.cos(bearing)[..., None, None]
        ris_user = scatter * ris_user + sight * np.exp(2j * math.pi * offset)
    exponent = system.ris_path_loss_exponent
    return {
        "direct_gain": np.sqrt(direct_power)[..., None, None] * direct,
        "direct_azimuth": angles[..., 0],
        "direct_elevation": angles[..., 1],
        "bs_ris_gain": np.sqrt(path_gain(system, system.ris_distance_m, exponent)) * bs_ris,
        "bs_ris_azimuth": ris_angles[..., 0],
        "bs_ris_elevation": ris_angles[..., 1],
        "ris_user": np.sqrt(path_gain(system, radius, exponent))[..., None, None] * ris_user,
        "user_x": x,
        "user_y": y,
    }


def draw_channels(system: System, draws: int = 1, seed: int = 0) -> xr.Dataset:
    """Draw channels. Draw i depends only on `seed` and i.

    Systems that differ only in RIS type, array, power, access or impairments get the same
    channels, so comparisons are paired. `user_x` and `user_y` are the users' positions.
    """
    draws, seed = whole_number("draws", draws, 1), whole_number("seed", seed, 0)
    paths = system.users * system.paths + system.ris_elements * (system.ris_paths + 1)
    gains = system.subcarriers * (paths + system.users * system.ris_elements)
    size = 16 * (gains + paths + system.users)
    require_memory(draws * size, f"{draws:,} channel draws")
    arrays: datasets.Arrays = {}
    for chunk in chunks(draws, 4 * size):
        for name, values in draw_arrays(system, seed, chunk).items():
            if name not in arrays:
                arrays[name] = np.empty((draws, *values.shape[1:]), values.dtype)
            arrays[name][chunk] = values
    positions = {
        name: (("draw", "user"), arrays.pop(name), {"units": "m"}) for name in ("user_x", "user_y")
    }
    channels = datasets.make_dataset(system, arrays, draw=np.arange(draws), **positions)
    return channels.assign_attrs(seed=seed)


def estimate_arrays(system: System, arrays: datasets.Arrays) -> datasets.Arrays:
    """Each gain γ as √(1−ε)·γ + √ε·e, where e is CN(0, γ's mean power over the subcarriers).

    The noise is seeded by the gains themselves, so a draw has the same estimate for every method
    and in every selection of draws. Angles are known exactly.
    """
    error, estimate = system.estimation_error, dict(arrays)
    for name, values in arrays.items():
        if error and np.iscomplexobj(values):
            axis = 1 + datasets.SCHEMA[name][0].index("subcarrier")
            power = np.mean(np.abs(values) ** 2, axis=axis, keepdims=True)
            seeds = (int.from_bytes(hashlib.sha256(draw.tobytes()).digest()) for draw in values)
            uniform = [np.random.default_rng(s).random((*values.shape[1:], 2)) for s in seeds]
            noise = np.sqrt(error * power) * _gaussian(np.stack(uniform))
            estimate[name] = math.sqrt(1 - error) * values + noise
    return estimate


def estimate_channels(system: System, channels: xr.Dataset) -> xr.Dataset:
    """The channels as a method sees them under `estimation_error`.

    The result carries the attribute `estimated`, and estimating it again changes nothing. So a
    method may call this first whether it is given the truth or, by `compare`, the estimate.
    """
    if not system.estimation_error or channels.attrs.get("estimated"):
        return channels
    arrays = estimate_arrays(system, datasets.channel_arrays(system, channels))
    estimate = datasets.make_dataset(system, arrays, draw=datasets.draw_labels(channels))
    return estimate.assign_attrs(estimated=1)
