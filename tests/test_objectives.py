"""`solve` and the baselines under each objective, against independent answers."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from oracles import enumerate_slsqp, least_power

import fim_lib as fim

CASES = Path(__file__).parents[2] / "shared" / "data" / "cases"
DIMS = ("draw", "user", "subcarrier", "antenna")
PAIR = fim.System(users_transmit=1, users_reflect=1, antennas_z=1, ris_elements=2, subcarriers=2)
ONE_CARRIER = fim.System(
    access="sdma",
    max_users_per_subcarrier=4,
    subcarriers=1,
    morphing_range_wavelengths=0,
    subcarrier_bandwidth_hz=1,
)
SINR = 10**0.5
TARGETS = ONE_CARRIER.replace(ris="none", min_rate=np.log2(1 + SINR), noise_density_dbm_hz=-94)
OBJECTIVES = {
    "energy_efficiency": {"user_weights": (3, 1), "min_rate": (0, 2)},
    "sum_rate": {"user_weights": (1, 1.5), "min_rate": (3, 0)},
    "transmit_power": {"min_rate": (2, 5)},
    "max_min_rate": {"user_weights": (1, 2)},
}


def utility(system, channels, method=fim.solve):
    """Higher is better, and every draw must be feasible."""
    metrics = fim.evaluate(system, channels, method(system, channels))
    assert metrics.feasible.all()
    return metrics.objective.values ** (-1 if system.goal.minimise else 1)


def case(name):
    if not (CASES / name).exists():
        pytest.skip(f"{name} is absent")
    return np.load(CASES / name)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("access", ["noma", "sdma", "oma"])
def test_every_objective_matches_enumeration_with_slsqp(objective, access):
    surfaces = ["star", "reflect", "split", "none"]  # Each meets every scheme and three objectives.
    ris = surfaces[(list(OBJECTIVES).index(objective) + ["noma", "sdma", "oma"].index(access)) % 4]
    system = PAIR.replace(objective=objective, access=access, ris=ris, **OBJECTIVES[objective])
    channels = fim.draw_channels(system, 2, seed=1)
    share = utility(system, channels) / utility(system, channels, enumerate_slsqp)
    assert share.min() > 0.99


def check_against_duality(direct):
    channels = xr.Dataset({"direct": (DIMS, direct[:, :, None])})
    least = np.array([least_power(x / TARGETS.noise_power_w**0.5, SINR, 10) for x in direct])
    channels, least = channels.isel(draw=least < 10), least[least < 10]
    found = 1 / utility(TARGETS.replace(objective="transmit_power"), channels)
    np.testing.assert_allclose(found, least, rtol=1e-3)
    at_least_power = 4 * TARGETS.min_rate / (1 + least / 0.4)
    assert (utility(TARGETS, channels) > 0.999 * at_least_power).all()
    return least


def test_least_power_on_ill_conditioned_channels_is_that_of_duality():
    rng = np.random.default_rng(0)
    direct = rng.normal(size=(24, 4, 4, 2)) @ [1, 1j] * [1, 0.5, 0.1, 0.005]
    least = check_against_duality(direct * 30 * TARGETS.noise_power_w**0.5)
    assert len(least) > 10 and least.max() > 3


def test_the_recorded_ill_conditioned_draws():
    least = check_against_duality(case("ill_conditioned.npz")["direct"])
    np.testing.assert_allclose(least, [0.887, 8.646, 0.404], rtol=1e-3)


def test_the_max_min_rate_needs_the_whole_budget_by_duality():
    system = TARGETS.replace(objective="max_min_rate", min_rate=0)
    direct = np.random.default_rng(1).normal(size=(6, 4, 4, 2)) @ [1, 1j]
    channels = xr.Dataset({"direct": (DIMS, direct[:, :, None] * system.noise_power_w**0.5)})
    for draw, rate in zip(direct, utility(system, channels), strict=True):
        assert (
            least_power(draw, 2**rate - 1, 11)
            <= 10.001
            < least_power(draw, 2 ** (1.002 * rate) - 1, 11)
        )


@pytest.mark.parametrize("access", ["noma", "sdma"])
@pytest.mark.parametrize("method", [fim.zero_forcing, fim.random_surfaces])
def test_baselines_follow_the_objective(method, access):
    base = fim.System(access=access, ris="reflect", blockage_db=20)
    channels = fim.draw_channels(base, 6)

    def scored(**changes):
        system = base.replace(**changes)
        metrics = fim.evaluate(system, channels, method(system, channels))
        assert metrics.feasible.all()
        return metrics.assign(user_rate=metrics.rate.sum("subcarrier"))

    frugal = scored(objective="transmit_power", min_rate=(1, 2, 3, 0))
    np.testing.assert_allclose(frugal.user_rate, np.tile([1, 2, 3, 0], (6, 1)), atol=1e-3)
    fast, fair = scored(objective="sum_rate"), scored(objective="max_min_rate")
    np.testing.assert_allclose([fast.transmit_power, fair.transmit_power], base.total_budget_w)
    assert fair.objective.mean() > fast.user_rate.min("user").mean()
    favoured = scored(objective="sum_rate", user_weights=(9, 1, 1, 1)).user_rate[:, 0]
    assert favoured.mean() > fast.user_rate[:, 0].mean()
