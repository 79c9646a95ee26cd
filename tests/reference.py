"""Equations (1)–(3) in plain loops, sharing no code with the library."""

import numpy as np
import xarray as xr
from scipy.linalg import block_diag


def steering(system, y, azimuth, elevation):
    m = np.arange(system.antennas_x * system.antennas_z)
    wavelength = system.wavelength_m
    x = system.spacing_wavelengths * wavelength * (m % system.antennas_x)
    z = system.spacing_wavelengths * wavelength * (m // system.antennas_x)
    across = x * np.cos(azimuth) + y * wavelength * np.sin(azimuth)
    return np.exp(2j * np.pi / wavelength * (across * np.sin(elevation) + z * np.cos(elevation)))


def multipath(system, y, gain, azimuth, elevation):
    """Σ_p γ_p v_p on every subcarrier: gain (N, P) gives (N, M)."""
    vectors = [steering(system, y, a, e) for a, e in zip(azimuth, elevation, strict=True)]
    return gain @ np.array(vectors)


def rows(system, draw, y, scattering):
    """hᴴ Φ Hᴴ + gᴴ as (U, N, M), for one draw given as a dict of arrays."""
    users, subcarriers, elements = draw["ris_user"].shape
    phi = [block_diag(*sector) for sector in scattering]
    azimuth, elevation = draw["bs_ris_azimuth"], draw["bs_ris_elevation"]
    columns = [
        multipath(system, y, draw["bs_ris_gain"][:, k], azimuth[k], elevation[k])
        for k in range(elements)
    ]
    big_h = np.stack(columns, axis=-1)
    result = np.zeros((users, subcarriers, len(y)), complex)
    for u in range(users):
        angles = draw["direct_azimuth"][u], draw["direct_elevation"][u]
        result[u] = multipath(system, y, draw["direct_gain"][u], *angles).conj()
        sector = phi[0 if u < system.users_transmit else 1]
        for n in range(subcarriers if system.ris != "none" else 0):
            result[u, n] += draw["ris_user"][u, n].conj() @ sector @ big_h[n].conj().T
    return result


def score_draw(system, draw):
    """Metrics of one draw, a dict that holds both its channels and its allocation."""
    y, w, alpha, blocks = draw["height"], draw["beam"], draw["assigned"], draw["scattering"]
    row = rows(system, draw, y, blocks)
    noise = 10 ** (system.noise_density_dbm_hz / 10) / 1000 * system.subcarrier_bandwidth_hz
    sinr, sic, radiated = np.zeros(alpha.shape), 0.0, []
    for n in range(alpha.shape[1]):
        order = sorted(np.flatnonzero(alpha[:, n]), key=lambda u: np.linalg.norm(row[u, n]))
        radiated.append(sum(np.linalg.norm(w[u, n]) ** 2 for u in order))
        for place, u in enumerate(order):
            before, after = order[:place], order[place + 1 :]
            left = system.sic_residual if system.access == "noma" else 1.0
            checked = {"noma": after, "noma_as_printed": before + after}.get(system.access, [])
            for i in [u, *checked]:
                heard = np.abs(w[:, n] @ row[i, n]) ** 2
                gamma = heard[u] / (heard[after].sum() + left * heard[before].sum() + noise)
                if i == u:
                    sinr[u, n] = gamma
                elif gamma < sinr[u, n]:
                    sic = max(sic, 1 - gamma / sinr[u, n])
    rate = np.log2(1 + sinr)
    power = system.bs_static_power_w + len(y) * system.antenna_power_w
    power += sum(radiated) / system.amplifier_efficiency + system.morphing_power_w * np.abs(y).sum()
    unitary = 0.0
    if system.ris != "none":
        power += system.ris_static_power_w + system.ris_elements * system.ris_element_power_w
        gram = np.einsum("sgij,sgik->gjk", blocks.conj(), blocks)
        unitary = np.abs(gram - np.eye(gram.shape[-1])).max()
        if system.ris == "reflect":
            unitary = max(unitary, np.abs(blocks[0]).max())
    limit = 1 if system.access == "oma" else system.max_users_per_subcarrier
    used = sum(radiated) if system.power_budget == "total" else max(radiated)
    violation = {
        "sic": sic,
        "users_per_subcarrier": max(alpha.sum(0).max() - limit, 0),
        "power": max(used / system.max_power_w - 1, 0),
        "height": max(-y.min(), y.max() - system.morphing_range_wavelengths, 0),
        "scattering": unitary,
        "min_rate": max(1 - rate.sum(1).min() / system.min_rate, 0) if system.min_rate else 0,
    }
    return {
        "energy_efficiency": rate.sum() / power,
        "sum_rate": rate.sum(),
        "total_power": power,
        "sinr": sinr,
        "violation": violation,
    }


def score(system, channels, allocation):
    """`score_draw` for each draw of two datasets whose dimensions are in the documented order."""
    arrays = {name: value.values for name, value in [*channels.items(), *allocation.items()]}
    return [
        score_draw(system, {name: values[i] for name, values in arrays.items()})
        for i in range(channels.sizes["draw"])
    ]


def any_allocation(system, draws, seed=0):
    """A hand-built allocation that respects no constraint."""
    rng = np.random.default_rng(seed)

    def gaussian(*shape):
        return rng.normal(size=(draws, *shape)) + 1j * rng.normal(size=(draws, *shape))

    links, size = (system.users, system.subcarriers), system.group_size
    blocks = gaussian(2, system.ris_elements // size, size, size) / 2
    return xr.Dataset(
        {
            "height": (("draw", "antenna"), rng.uniform(-0.1, 1.1, (draws, system.antennas))),
            "beam": (("draw", "user", "subcarrier", "antenna"), gaussian(*links, system.antennas)),
            "assigned": (("draw", "user", "subcarrier"), rng.random((draws, *links)) < 0.5),
            "scattering": (("draw", "sector", "group", "row", "column"), blocks),
        }
    )
