"""Time-shared OMA, the baseline of notebooks/studies/4_access.ipynb."""

import cvxpy as cp
import numpy as np
import pytest
import torch
import xarray as xr
from common.time_sharing import TimeShared, schedule, solve
from scipy.optimize import minimize_scalar

import fim_lib as fim

SMALL = dict(users_transmit=1, users_reflect=2, subcarriers=2, antennas_z=1, ris_elements=2)


def efficiency(system, channels, method=solve):
    metrics = fim.evaluate(system, channels, method(system, channels))
    return metrics.energy_efficiency.where(metrics.feasible, 0).values


def scheduled(system, gain):
    return schedule(system, torch.tensor(gain), torch.tensor(system.static_power_w, dtype=float))


def conic(system, gain):
    """The best EE on gains (U, N) in CVXPY. Dividing every variable by P_T makes it concave."""
    share, mean = (cp.Variable(gain.shape, nonneg=True) for _ in range(2))  # τ/P_T and τp/P_T
    scale = cp.Variable(nonneg=True)  # 1/P_T
    rate = cp.sum(-cp.rel_entr(share, share + cp.multiply(gain, mean)), axis=1) / np.log(2)
    constraints = [
        scale * system.static_power_w + cp.sum(mean) / system.amplifier_efficiency == 1,
        cp.sum(share, axis=0) <= scale,
        mean <= share * system.max_power_w,
        rate >= scale * np.array(system.min_rate),
    ]
    return cp.Problem(cp.Maximize(cp.sum(rate)), constraints).solve(cp.CLARABEL)


def test_the_model_scores_slots_by_their_definition():
    system = TimeShared(**SMALL, max_power_w=0.5)
    channels, random = fim.draw_channels(system, 1, seed=0), np.random.default_rng(0)
    given = fim.random_allocation(system, channels)
    share = np.array([[0.5, 0.1], [0.3, 0.2], [0.4, 0.3]])
    beam = 0.1 * random.normal(size=(3, 2, 2)) + 0j
    beam[0, 1] = [1, 0]  # Twice the budget, for a tenth of the time.
    given["beam"][0], given["assigned"][:] = beam, True
    given["share"] = given.assigned.copy(data=share[None])
    rows = fim.channel_matrices(system, channels, given).rows.values[0]
    snr = abs((rows * beam).sum(-1)) ** 2 / system.noise_power_w
    radiated = (share * (abs(beam) ** 2).sum(-1)).sum()

    metrics = fim.evaluate(system, channels, given).squeeze()
    np.testing.assert_allclose(metrics.rate, share * np.log2(1 + snr))
    np.testing.assert_allclose(metrics.total_power, system.static_power_w + radiated / 0.4)
    broken = {name: x for name, x in metrics.violation.to_series().items() if x}
    assert broken == pytest.approx({"time": 0.2, "power": 1})


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "changes",
    [{"min_rate": 1}, {"min_rate": (5, 0, 0.01)}, {"min_rate": 1.5, "max_power_w": 0.02}],
)
def test_the_schedule_matches_cvxpy(seed, changes):
    system = TimeShared(**SMALL, **changes)
    gain = np.random.default_rng(seed).uniform(0.3, 1, (3, 2)) * [[300], [1000], [4000]]
    assert float(scheduled(system, gain).merit) == pytest.approx(conic(system, gain), rel=1e-5)


@pytest.mark.parametrize(
    ("min_rate", "strength"), [((5, 0, 0.01), [15, 30, 8]), (0.01, [1.5, 2.4, 0.1])]
)
def test_the_schedule_matches_cvxpy_on_weak_links(min_rate, strength):
    system, gain = TimeShared(**SMALL, min_rate=min_rate), np.outer(strength, [1, 0.5])
    assert float(scheduled(system, gain).merit) == pytest.approx(conic(system, gain), rel=1e-5)


def test_equal_users_lose_nothing_by_taking_turns():
    system = TimeShared(**SMALL, min_rate=1)
    alone = minimize_scalar(
        lambda p: -2 * np.log2(1 + 1000 * p) / (system.static_power_w + 2 * p / 0.4), bounds=(0, 1)
    )
    assert float(scheduled(system, np.full((3, 2), 1000.0)).merit) == pytest.approx(-alone.fun)


@pytest.mark.parametrize("factor", [0.999, 1.001])
def test_rates_can_be_met_up_to_an_equal_split_at_full_power(factor):
    system = TimeShared(**SMALL, min_rate=factor * 2 / 3 * np.log2(1 + 1000 * 10))
    assert (scheduled(system, np.full((3, 2), 1000.0)).merit > 0) == (factor < 1)


@pytest.mark.parametrize("min_rate", [0, 3])
def test_it_ties_with_plain_oma_or_beats_it_under_minimum_rates(min_rate):
    plain = fim.System(**SMALL | {"subcarriers": 3}, access="oma", min_rate=min_rate)
    channels = fim.draw_channels(plain, 4, seed=0)
    theirs = efficiency(plain, channels, fim.solve)
    ratio = efficiency(TimeShared.like(plain), channels) / theirs
    assert ratio.min() > 1 - 1e-12
    assert ratio.max() > 1.01 if min_rate else ratio.max() < 1 + 1e-12


def test_the_search_finds_the_best_height_of_one_antenna():
    system = TimeShared(**SMALL, antennas_x=1, ris="none", min_rate=1)
    channels = fim.draw_channels(system, 3, seed=0)
    tensors = fim.channel_tensors(system, channels).map(lambda x: x[:, None])
    height = torch.linspace(0, 1, 201, dtype=float)[:, None].expand(3, -1, -1)
    gain = fim.model.physics.array_response(tensors.direct, height).abs().square().sum(-1)
    best = schedule(system, gain, system.circuit_power(height)).merit.amax(1)
    np.testing.assert_allclose(efficiency(system, channels), best, rtol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [{}, {"ris": "reflect", "morphing_range_wavelengths": 0}, {"group_size": 2}, {"phase_bits": 2}],
)
def test_more_users_than_subcarriers_are_served_in_any_batch(changes):
    system = TimeShared(**SMALL, min_rate=1, **changes)
    channels = fim.draw_channels(system, 3, seed=0)
    together = efficiency(system, channels)
    assert together.min() > 0
    np.testing.assert_allclose(efficiency(system, channels.isel(draw=[2])), together[2], rtol=1e-7)


def test_rates_out_of_reach_are_reported_as_infeasible():
    system = TimeShared(**SMALL, min_rate=50)
    assert not efficiency(system, fim.draw_channels(system, 2, seed=0)).any()


def test_what_is_not_solved_is_refused():
    with pytest.raises(TypeError, match="TimeShared.like"):
        solve(fim.System(), xr.Dataset())
    with pytest.raises(ValueError, match="unweighted EE"):
        solve(TimeShared(objective="sum_rate"), xr.Dataset())
    with pytest.raises(ValueError, match="power_budget"):
        TimeShared(power_budget="total")
