"""`solve` under minimum rates and SDMA, and the baselines."""

import itertools
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from oracles import enumerate_slsqp
from scipy.optimize import minimize_scalar
from test_objectives import utility
from test_solve import DEFAULT, LINK, solved

import fim_lib as fim
from fim_lib.solvers.general import descent

CROWDED = fim.System(users_transmit=3, users_reflect=3, min_rate=1)
RIGID, PAIRS = {"morphing_range_wavelengths": 0}, {"group_size": 2}
SMALL = fim.System(users_transmit=1, antennas_z=1, ris_elements=2, subcarriers=2, min_rate=2)


def test_descent_finds_the_nearest_point_of_a_disc():
    target = torch.tensor([[3.0, 4.0], [0.3, -0.2]], dtype=torch.float64)

    def problem(x):
        return -((x - target) ** 2).sum(-1, keepdim=True), 1 - (x**2).sum(-1, keepdim=True)

    state = descent.begin(torch.zeros_like(target), penalty=2.0)
    for _ in range(12):
        state = descent.descend(problem, state, 5)
    np.testing.assert_allclose(state.x, [[0.6, 0.8], [0.3, -0.2]], atol=2e-3)


def test_two_scalar_noma_users_get_the_textbook_powers():
    system = LINK.replace(users_reflect=2, ris="none", morphing_range_wavelengths=0, min_rate=1)
    weak, strong = 200.0, 3000.0
    direct = np.sqrt(np.array([weak, strong]) * system.noise_power_w).reshape(1, 2, 1, 1)
    channels = xr.Dataset({"direct": (("draw", "user", "subcarrier", "antenna"), direct)})

    def loss(power):  # The weak user's SINR is exactly 1, so its power is power + 1/weak.
        return -(1 + np.log2(1 + power * strong)) / (1 + (2 * power + 1 / weak) / 0.4)

    best = -minimize_scalar(loss, bounds=(1 / strong, 1), method="bounded").fun
    assert solved(system, channels).item() == pytest.approx(best, rel=1e-3)


def test_sdma_on_orthogonal_users_is_the_closed_form_on_parallel_subcarriers():
    base = LINK.replace(ris="none", morphing_range_wavelengths=0)
    amplitude = np.sqrt(np.array([300, 2000, 900]) * base.noise_power_w)
    dims = ("draw", "user", "subcarrier", "antenna")
    sdma = base.replace(users_reflect=3, antennas_x=3, access="sdma", max_users_per_subcarrier=3)
    shared = solved(sdma, xr.Dataset({"direct": (dims, np.diag(amplitude)[None, :, None])}))
    apart = xr.Dataset({"direct": (dims, amplitude[None, None, :, None])})
    np.testing.assert_allclose(shared, solved(base.replace(subcarriers=3), apart), rtol=1e-5)


@pytest.mark.parametrize("access", ["noma", "sdma", "oma"])
def test_solve_is_within_two_percent_of_enumeration_with_slsqp(access):
    system = SMALL.replace(access=access, subcarriers=3 if access == "oma" else 2)
    channels = fim.draw_channels(system, 2, seed=4)
    share = solved(system, channels) / solved(system, channels, enumerate_slsqp)
    assert share.min() > 0.98


def test_noma_serves_six_users_on_four_subcarriers_and_oma_says_that_it_cannot():
    channels = fim.draw_channels(CROWDED, 20)
    assert (solved(CROWDED, channels) <= solved(CROWDED.replace(min_rate=0), channels) * 1.01).all()
    oma, few = CROWDED.replace(access="oma"), channels.isel(draw=slice(3))
    with pytest.warns(UserWarning, match="nothing feasible on 3 of 3 draws.*'min_rate'"):
        metrics = fim.evaluate(oma, few, fim.solve(oma, few))
    assert not metrics.feasible.any()
    assert (metrics.violation.drop_sel(constraint="min_rate") == 0).all()
    assert ((metrics.rate.sum("subcarrier") > 0.9999).sum("user") == 4).all()


def test_an_unreachable_rate_gets_the_closest_attempt():
    system = LINK.replace(ris="none", subcarriers=2, min_rate=60)
    channels = fim.draw_channels(system, 3)
    with pytest.warns(UserWarning, match="'min_rate' fails on 3"):
        metrics = fim.evaluate(system, channels, fim.solve(system, channels))
    flat_out = system.replace(min_rate=0, objective="sum_rate")
    most = fim.evaluate(flat_out, channels, fim.solve(flat_out, channels)).sum_rate
    assert not metrics.feasible.any() and (metrics.violation.sel(constraint="power") == 0).all()
    np.testing.assert_allclose(metrics.sum_rate, most, rtol=0.01)


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        ({"ris": "none", "min_rate": 3}, {"access": "oma"}),
        ({"ris": "none", "min_rate": 3, "access": "sdma"}, {"access": "oma"}),
        ({"ris": "none", "access": "sdma"}, {"access": "oma"}),
        ({"ris": "none", "access": "sdma", "morphing_range_wavelengths": 0.02}, RIGID),
        ({"min_rate": 1, "morphing_range_wavelengths": 0.02}, RIGID),
        ({"min_rate": 1, "blockage_db": 10, **RIGID}, {"ris": "reflect"}),
        ({"min_rate": 1, "blockage_db": 10, "group_size": 2, **RIGID}, {"ris": "reflect"}),
        ({"objective": "max_min_rate", "ris": "none"}, {"access": "oma"}),
        ({"access": "sdma", "blockage_db": 20, **RIGID}, {"ris": "reflect"}),
        ({"access": "sdma", "ris": "reflect", "group_size": 4, "blockage_db": 0, **RIGID}, PAIRS),
    ],
)
def test_a_wider_problem_is_near_a_narrower_one_on_every_draw_and_not_lower_on_average(
    wide, narrow
):
    system = DEFAULT.replace(**wide)
    channels = fim.draw_channels(system, 8)
    share = utility(system, channels) / utility(system.replace(**narrow), channels)
    assert share.min() > 0.995 and share.mean() > 1 - 1e-4


@pytest.mark.parametrize(
    "changes",
    [
        {"sic_residual": 0.05, "morphing_power_w": 0.05},
        {"max_users_per_subcarrier": 3, "subcarriers": 2, "group_size": 2},
        {"power_budget": "total", "max_power_w": 0.05, "phase_bits": 2, "coupled_phases": True},
        {"antennas_x": 1, "antennas_z": 1, "ris": "split"},
        {"access": "sdma", "max_users_per_subcarrier": 4, "ris": "none"},
        {"access": "noma_as_printed", "min_rate": 0.3, "ris": "reflect"},
        {"noise_density_dbm_hz": -260, "ris": "reflect"},
        {"noise_density_dbm_hz": -120, "min_rate": 1e-3, "ris": "reflect"},
    ],
)
def test_minimum_rates_are_met_under_every_extension(changes):
    system = CROWDED.replace(**changes)
    channels = fim.draw_channels(system, 4)
    assert (solved(system, channels, effort=0.24) > 0).all()


@pytest.mark.parametrize("changes", [{"access": "sdma"}, {"min_rate": 1}])
def test_no_single_height_move_improves_the_answer(changes):
    system = DEFAULT.replace(ris="reflect", **changes)
    channels = fim.draw_channels(system, 12)
    chosen = fim.solve(system, channels)
    best = fim.evaluate(system, channels, chosen).objective
    for antenna, height in itertools.product(range(4), np.linspace(0, 1, 11)):
        moved = chosen.copy(deep=True)
        moved.height[:, antenna] = height
        metrics = fim.evaluate(system, channels, moved)
        assert (metrics.objective * metrics.feasible <= best * (1 + 1e-4)).all()


@pytest.mark.parametrize(
    ("access", "rate", "error"), [("noma", 3, 1e-4), ("noma", 3, 1e-2), ("sdma", 7, 1e-2)]
)
def test_margins_keep_the_rates_under_estimation_error(access, rate, error):
    system = DEFAULT.replace(access=access, min_rate=rate, estimation_error=error, ris="reflect")
    channels = fim.draw_channels(system, 20)

    def scored(method):
        return fim.evaluate(system, channels, method(channels))

    ours = scored(partial(fim.solve, system, effort=0.3))
    trusting = system.replace(estimation_error=0)
    bare = scored(lambda true: fim.solve(trusting, fim.estimate_channels(system, true), 0.2))
    nulling = scored(partial(fim.zero_forcing, system))
    assert ours.feasible.mean() >= 0.95 > 0.8 > bare.feasible.mean()
    assert (ours.objective * ours.feasible).mean() > (nulling.objective * nulling.feasible).mean()


@pytest.mark.parametrize(
    "changes",
    [{}, {"access": "sdma"}, {"objective": "transmit_power", "min_rate": 2, "ris": "reflect"}],
)
def test_the_trace_is_monotone_and_ends_at_the_answer(changes):
    system = DEFAULT.replace(**changes)
    channels = fim.draw_channels(system, 3)
    chosen = fim.solve(system, channels, trace=True)
    xr.testing.assert_identical(chosen.drop_dims("iteration"), fim.solve(system, channels))
    utility = (1 / chosen.trace if system.goal.minimise else chosen.trace).fillna(0)
    assert (utility.diff("iteration") >= 0).all() and (utility[:, 0] < utility[:, -1]).all()
    final = fim.evaluate(system, channels, chosen).objective
    np.testing.assert_allclose(chosen.trace[:, -1], final, rtol=1e-9)


@pytest.mark.parametrize("changes", [{}, {"access": "sdma"}, {"min_rate": 1, "group_size": 2}])
def test_solve_is_never_below_a_feasible_start(changes):
    system = DEFAULT.replace(**changes)
    channels = fim.draw_channels(system, 6)
    start = fim.solve(system, channels)
    given = fim.evaluate(system, channels, start).objective.values
    assert (solved(system, channels, effort=0.01, start=start) >= given * (1 - 1e-12)).all()
    surfaces = solved(system, channels, effort=0.01, start=start[["height", "scattering"]])
    assert (surfaces > 0.99 * given).all()
    assert (solved(system, channels, effort=0.01) < 0.99 * given).any()


@pytest.mark.parametrize("changes", [{}, {"access": "sdma"}])
@pytest.mark.parametrize("narrow", [RIGID, {"ris": "reflect"}, {"group_size": 1}])
def test_a_narrower_answer_as_the_start_makes_the_order_exact(changes, narrow):
    system = DEFAULT.replace(group_size=2, blockage_db=10, **changes)
    channels = fim.draw_channels(system, 4)
    start = fim.solve(system.replace(**narrow), channels, effort=0.2)
    inner = fim.evaluate(system.replace(**narrow), channels, start).objective.values
    assert (solved(system, channels, effort=0.01, start=start) >= inner * (1 - 1e-12)).all()


def test_an_infeasible_start_is_not_returned_and_one_for_other_draws_is_refused():
    channels = fim.draw_channels(DEFAULT, 2)
    start = fim.solve(DEFAULT, channels)
    loud = start.assign(scattering=3 * start.scattering)
    np.testing.assert_allclose(
        solved(DEFAULT, channels, start=loud), solved(DEFAULT, channels), 1e-3
    )
    with pytest.raises(ValueError, match="draw"):
        fim.solve(DEFAULT, channels, start=start.isel(draw=[0]))


def test_a_draw_does_not_depend_on_the_others():
    system = CROWDED.replace(ris="reflect")
    channels = fim.draw_channels(system, 5)
    alone = solved(system, channels.isel(draw=[3]))
    np.testing.assert_allclose(solved(system, channels)[3], alone, rtol=1e-6)


def test_zero_forcing_nulls_the_interference_and_meets_minimum_rates():
    system = CROWDED.replace(access="sdma", max_users_per_subcarrier=3)
    channels = fim.draw_channels(system, 6)
    chosen = fim.zero_forcing(system, channels)
    metrics = fim.evaluate(system, channels, chosen)
    assert metrics.feasible.all() and chosen.assigned.sum("user").max() == 3
    alone = chosen.assign(assigned=chosen.assigned & (chosen.user == 0))
    np.testing.assert_allclose(fim.evaluate(system, channels, alone).sinr[:, 0], metrics.sinr[:, 0])
    assert (metrics.energy_efficiency < solved(system, channels, effort=0.2)).all()


@pytest.mark.parametrize("method", [fim.random_allocation, fim.random_surfaces, fim.zero_forcing])
def test_a_baseline_depends_on_its_seed_and_the_draw_alone(method):
    channels = fim.draw_channels(DEFAULT, 5)
    chosen = method(DEFAULT, channels)
    xr.testing.assert_allclose(chosen.isel(draw=[3]), method(DEFAULT, channels.isel(draw=[3])))
    assert len(np.unique([chosen.height, method(DEFAULT, channels, seed=1).height])) == 2 * 5 * 4
    with pytest.raises(ValueError, match="seed"):
        method(DEFAULT, channels, seed=-1)


def test_many_users_with_no_surface_reach_the_sum_rate_of_wmmse():
    benchmark = runpy.run_path(str(Path(__file__).parents[1] / "notebooks/benchmark/speed.py"))
    system = benchmark["many_users"](16)
    channels = benchmark["rayleigh"](16, draws=8)
    assert utility(system, channels).mean() > utility(system, channels, benchmark["wmmse"]).mean()
