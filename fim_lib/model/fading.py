"""The geometry, path loss and fading of Section II, as arrays."""

import math

import numpy as np

from fim_lib.model.parameters import Parameters

Arrays = dict[str, np.ndarray]


def path_gain(system: Parameters, distance_m: np.ndarray | float, exponent: float) -> np.ndarray:
    """Mean power gain (λ/4π)² d^−a."""
    return (system.wavelength_m / (4 * math.pi)) ** 2 * np.power(distance_m, -exponent)


def gaussian(uniform: np.ndarray) -> np.ndarray:
    """CN(0, 1) from pairs of uniform numbers on the last axis."""
    return np.sqrt(-np.log1p(-uniform[..., 0])) * np.exp(2j * math.pi * uniform[..., 1])


def draw_arrays(
    system: Parameters,
    seed: int,
    draws: slice,
    training: bool = False,
    correlation: float | None = None,
) -> Arrays:
    """A range of draws as arrays, with the users' positions.

    Each quantity has its own random stream, and a draw takes a fixed count of numbers from it,
    so draw i is reached by skipping ahead. `training` draws share no stream with the others.
    With a `correlation` ρ, all draws have draw 0's layout, and fading is x ← ρx + √(1−ρ²)·noise.
    """
    count = draws.stop - draws.start
    users, subcarriers, elements = system.users, system.subcarriers, system.ris_elements

    def uniform(stream: int, span: slice, *shape: int) -> np.ndarray:
        bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(int(training), stream)))
        bits.advance(span.start * math.prod(shape))
        return np.random.Generator(bits).random((span.stop - span.start, *shape))

    def layout(stream: int, *shape: int) -> np.ndarray:
        span = draws if correlation is None else slice(0, 1)
        return np.broadcast_to(uniform(stream, span, *shape), (count, *shape))

    def fading(stream: int, *shape: int) -> np.ndarray:
        if correlation is None:
            return gaussian(uniform(stream, draws, *shape, 2))
        path = gaussian(uniform(stream, slice(0, draws.stop), *shape, 2))
        for draw in range(1, len(path)):
            path[draw] = correlation * path[draw - 1] + math.sqrt(1 - correlation**2) * path[draw]
        return path[draws]

    # Users are uniform by area in a ring: the transmit side in its far half, along y.
    bs, ris, centre = map(np.array, system.positions_m)
    area, turn = np.moveaxis(layout(0, users, 2), -1, 0)
    near, far = system.user_min_distance_m, system.user_max_distance_m
    radius = np.sqrt(near**2 + area * (far**2 - near**2))
    bearing = math.pi * (turn + (np.arange(users) >= system.users_transmit))
    x, y = centre[0] + radius * np.cos(bearing), centre[1] + radius * np.sin(bearing)
    from_bs = np.hypot(np.hypot(x - bs[0], y - bs[1]), centre[2] - bs[2])
    shift, hop = centre - ris, math.dist(bs, ris)
    outwards = shift[0] * np.cos(bearing) + shift[1] * np.sin(bearing)
    from_ris = np.sqrt(np.maximum(radius**2 + 2 * radius * outwards + shift @ shift, near**2))

    direct_power = path_gain(system, from_bs, system.direct_path_loss_exponent)
    direct_power *= 10 ** (-system.blockage_db / 10) / system.paths
    direct = fading(1, users, subcarriers, system.paths)
    angles = math.pi * layout(2, users if system.separate_angles else 1, system.paths, 2)
    angles = np.broadcast_to(angles, (count, users, system.paths, 2))

    bs_ris = fading(3, subcarriers, elements, system.ris_paths)
    bs_ris /= math.sqrt(system.ris_paths)
    ris_angles = math.pi * layout(4, elements, system.ris_paths, 2)
    ris_user = fading(5, users, subcarriers, elements)
    if system.rician_factor:
        # The line of sight is one more path. The RIS is a line along x.
        sight = math.sqrt(system.rician_factor / (1 + system.rician_factor))
        scatter = math.sqrt(1 / (1 + system.rician_factor))
        phase = 2j * math.pi * system.spacing_wavelengths * np.arange(elements)
        along_x, along_y, along_z = (ris - bs) / hop
        towards = [math.atan2(along_y, along_x), math.acos(along_z)]
        bs_ris = np.insert(scatter * bs_ris, system.ris_paths, sight * np.exp(-phase * along_x), -1)
        ris_angles = np.insert(ris_angles, system.ris_paths, towards, axis=-2)
        cosine = ((x - ris[0]) / from_ris)[..., None, None]
        ris_user = scatter * ris_user + sight * np.exp(phase * cosine)
    exponent = system.ris_path_loss_exponent
    return {
        "direct_gain": np.sqrt(direct_power)[..., None, None] * direct,
        "direct_azimuth": angles[..., 0],
        "direct_elevation": angles[..., 1],
        "bs_ris_gain": np.sqrt(path_gain(system, hop, exponent)) * bs_ris,
        "bs_ris_azimuth": ris_angles[..., 0],
        "bs_ris_elevation": ris_angles[..., 1],
        "ris_user": np.sqrt(path_gain(system, from_ris, exponent))[..., None, None] * ris_user,
        "user_x": x,
        "user_y": y,
    }


def typical_gains(system: Parameters) -> list[float]:
    """The mean power of an entry of g, H and h at typical distances; g and H over the noise."""
    bs, ris, centre = system.positions_m
    noise, exponent = system.noise_power_w, system.ris_path_loss_exponent
    radius = (system.user_min_distance_m + system.user_max_distance_m) / 2
    direct = path_gain(system, math.dist(bs, centre), system.direct_path_loss_exponent)
    gains = (
        direct * 10 ** (-system.blockage_db / 10) / noise,
        path_gain(system, math.dist(bs, ris), exponent) / noise,
        path_gain(system, math.hypot(math.dist(ris, centre), radius), exponent),
    )
    return [max(float(gain), 1e-30) for gain in gains]
