"""The closed form, and `solve` where it holds."""

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import lambertw

import fim_lib as fim
from fim_lib.model.physics import channel_rows
from fim_lib.model.tensors import phasor
from fim_lib.solvers.closed_form import closed_form, moves, water_fill

DEFAULT = fim.System()
LINK = fim.System(users_transmit=0, users_reflect=1, antennas_x=1, antennas_z=1, subcarriers=1)


def solved(system, channels, method=fim.solve, **options):
    """Each draw's EE, which must be feasible."""
    metrics = fim.evaluate(system, channels, method(system, channels, **options))
    assert metrics.feasible.all()
    return metrics.energy_efficiency.values


@pytest.mark.parametrize("access", ["noma", "noma_as_printed", "oma"])
def test_no_feasible_allocation_beats_the_closed_form(access):
    system = LINK.replace(users_reflect=3, antennas_x=2, access=access, max_users_per_subcarrier=3)
    channels = fim.channel_tensors(system, fim.draw_channels(system, 20, seed=3))
    torch.manual_seed(0)
    height, scattering = (
        torch.rand(20, 2).double(),
        torch.randn(20, 2, 4, 1, 1, dtype=torch.cdouble),
    )
    scattering = moves.align(system, scattering)
    rows = channel_rows(system, channels, height, scattering)
    best = closed_form(system, rows, height, scattering)

    # Rivals share out beams near the optimal one, at all scales of difference.
    noise = torch.randn(3000, *best.beam.shape, dtype=torch.cdouble)
    beam = best.beam.sum(1, keepdim=True) + 10 ** (-3 * torch.rand(3000, 1, 1, 1, 1)) * noise
    beam = beam * torch.rand(3000, 20, 3, 1, 1)
    assigned = (torch.rand(3000, 20, 3, 1) < 0.6).double()
    rivals = fim.score(system, channels, fim.Allocation(height, beam, assigned, scattering))
    share = rivals.feasible_energy_efficiency / fim.score(system, channels, best).energy_efficiency
    assert 0.999 < share.max() <= 1 + 1e-4
    assert access == "oma" or (rivals.feasible & (assigned.sum((2, 3)) > 1)).sum() > 100


@given(
    st.lists(st.floats(-1, 5), min_size=1, max_size=5),
    st.floats(-3, 1),
    st.sampled_from(["per_subcarrier", "total"]),
)
def test_water_filling_matches_slsqp(log_gains, log_budget, budget):
    gain, most = 10 ** np.array(log_gains), 10**log_budget
    system = fim.System(max_power_w=most, power_budget=budget)

    def loss(share):
        return -np.log(np.log2(1 + gain * most * share).sum() / (1.1 + most * share.sum() / 0.4))

    limit = [{"type": "ineq", "fun": lambda share: 1 - share.sum()}] if budget == "total" else []
    start, box = np.full(len(gain), 0.01), [(1e-12, 1)] * len(gain)
    peer = minimize(loss, start, method="SLSQP", bounds=box, constraints=limit, tol=1e-12)
    power, value = water_fill(system, torch.from_numpy(gain), torch.tensor(1.1).double())
    assert value.item() == pytest.approx(np.exp(-peer.fun), rel=1e-4)
    assert (power.sum() if budget == "total" else power.max()) <= most * (1 + 1e-12)


def test_the_single_link_optimum_is_the_lambert_w_formula():
    system = LINK.replace(ris="none", morphing_range_wavelengths=0)
    gain = np.logspace(0, 8, 9)
    direct = np.sqrt(gain * system.noise_power_w).reshape(-1, 1, 1, 1)
    channels = xr.Dataset({"direct": (("draw", "user", "subcarrier", "antenna"), direct)})
    nats = lambertw((gain * 0.4 * 1.0 - 1) / np.e).real + 1
    expected = nats / np.log(2) / (1.0 + np.expm1(nats) / (0.4 * gain))
    np.testing.assert_allclose(solved(system, channels), expected, rtol=1e-9)


def siso_gain(group_size, draws, direct_amplitude):
    """The optimal gain that `solve` finds on unit Rayleigh links, and the known formula's."""
    system = LINK.replace(group_size=group_size, morphing_range_wavelengths=0, ris="reflect")
    rng = np.random.default_rng(0)
    incoming, outgoing, direct = rng.normal(size=(3, draws, 4, 2)) @ [1, 1j] / np.sqrt(2)
    direct, unit = direct_amplitude * direct[:, 0], np.sqrt(system.noise_power_w)
    channels = xr.Dataset(
        {
            "direct": (
                ("draw", "user", "subcarrier", "antenna"),
                unit * direct.reshape(-1, 1, 1, 1),
            ),
            "bs_ris": (
                ("draw", "subcarrier", "element", "antenna"),
                unit * incoming[:, None, :, None],
            ),
            "ris_user": (("draw", "user", "subcarrier", "element"), outgoing[:, None, None]),
        }
    )
    allocation = fim.solve(system, channels)
    gain = fim.evaluate(system, channels, allocation).sinr / (abs(allocation.beam) ** 2).sum(
        "antenna"
    )
    norms = [np.linalg.norm(x.reshape(draws, -1, group_size), axis=2) for x in (incoming, outgoing)]
    return gain.values.ravel(), (abs(direct) + (norms[0] * norms[1]).sum(1)) ** 2


@pytest.mark.parametrize(("group_size", "mean"), [(1, 11.402), (2, 14.246), (4, 16)])
def test_optimal_gains_match_nerini_and_clerckx(group_size, mean):
    found, formula = siso_gain(group_size, 1000, direct_amplitude=0)
    np.testing.assert_allclose(found, formula, rtol=1e-6)
    assert abs(found.mean() - mean) < 3 * found.std() / np.sqrt(len(found))
    np.testing.assert_allclose(*siso_gain(group_size, 50, direct_amplitude=2), rtol=1e-3)


def test_with_one_path_and_no_ris_morphing_gains_nothing():
    system = fim.System(paths=1, ris="none")
    channels = fim.draw_channels(system, 16)
    rigid = solved(system.replace(morphing_range_wavelengths=0), channels)
    np.testing.assert_allclose(solved(system, channels), rigid, rtol=1e-9)


@pytest.mark.parametrize(
    "changes",
    [{}, {"phase_bits": 1}, {"phase_bits": 2, "coupled_phases": True}, {"morphing_power_w": 0.05}],
)
def test_solve_matches_an_exhaustive_grid(changes):
    system = LINK.replace(
        users_transmit=1, subcarriers=3, ris_elements=1, blockage_db=45, **changes
    )
    channels = fim.draw_channels(system, 4, seed=2)
    turn = torch.arange(12) * torch.pi / 6
    axes = torch.linspace(0, 1, 13), torch.linspace(0, torch.pi / 2, 9), turn, turn
    height, split, transmit, reflect = torch.cartesian_prod(*axes).double().T
    entries = torch.stack([split.cos() * phasor(transmit), split.sin() * phasor(reflect)], 1)
    height, scattering = height[:, None], entries[..., None, None, None]
    tensors = fim.channel_tensors(system, channels).map(lambda values: values[:, None])
    rows = channel_rows(system, tensors, height, scattering)
    grid = fim.score(system, tensors, closed_form(system, rows, height, scattering))
    share = solved(system, channels) / grid.feasible_energy_efficiency.amax(1).numpy()
    assert share.min() > 0.9995 and share.max() < 1.01


def test_the_default_effort_is_near_a_much_longer_search():
    channels = fim.draw_channels(DEFAULT, 64, seed=5)
    share = solved(DEFAULT, channels) / solved(DEFAULT, channels, effort=9)
    assert share.mean() > 0.9995 and share.min() > 0.985


def test_hard_draws_of_sixteen_elements_are_near_a_longer_search():
    system = DEFAULT.replace(ris_elements=16)
    channels = fim.draw_channels(system, 64, seed=3).isel(draw=[12, 20])
    assert (solved(system, channels) > 0.99 * solved(system, channels, effort=9)).all()


@pytest.mark.parametrize("span", [0.01, 0.05])
def test_a_small_morphing_range_is_near_the_rigid_array_on_every_draw_and_above_on_average(span):
    channels = fim.draw_channels(DEFAULT, 200)
    morphing, rigid = (
        solved(DEFAULT.replace(morphing_range_wavelengths=y), channels) for y in (span, 0)
    )
    assert (morphing >= 0.995 * rigid).all() and morphing.mean() > rigid.mean()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"morphing_power_w": 0.03, "power_budget": "total", "max_power_w": 0.05},
        {"morphing_power_w": 0.03, "objective": "sum_rate", "morphing_range_wavelengths": 2.5},
    ],
)
def test_no_single_height_move_improves_the_answer(changes):
    system = DEFAULT.replace(**changes)
    channels = fim.draw_channels(system, 32)
    found = fim.solve(system, channels, effort=0.1)
    tensors = fim.channel_tensors(system, channels).map(lambda values: values[:, None])
    height, scattering = (torch.tensor(found[x].values)[:, None] for x in ("height", "scattering"))
    best = fim.evaluate(system, channels, found).objective.values
    for antenna in range(system.antennas):
        moved = height.repeat(1, 101, 1)
        moved[..., antenna] = torch.linspace(0, system.morphing_range_wavelengths, 101)
        rows = channel_rows(system, tensors, moved, scattering)
        rivals = fim.score(system, tensors, closed_form(system, rows, moved, scattering))
        assert (rivals.objective.amax(1).numpy() <= best * (1 + 1e-5)).all()


def test_a_wider_feasible_set_scores_within_half_a_percent_of_a_narrower_one():
    channels = fim.draw_channels(DEFAULT, 16, seed=6)
    star, pairs, full = (solved(DEFAULT.replace(group_size=b), channels) for b in (1, 2, 4))
    assert (full >= 0.995 * pairs).all() and (pairs >= 0.995 * star).all()
    for narrower in (
        {"ris": "reflect"},
        {"morphing_range_wavelengths": 0},
        {"ris": "split"},
        {"access": "oma"},
        {"phase_bits": 2},
        {"coupled_phases": True},
        {"morphing_power_w": 0.1},
    ):
        assert (star >= 0.995 * solved(DEFAULT.replace(**narrower), channels)).all(), narrower


@pytest.mark.parametrize("budget", ["per_subcarrier", "total"])
def test_raising_the_budget_never_lowers_the_optimum(budget):
    channels = fim.draw_channels(DEFAULT, 12)
    systems = [DEFAULT.replace(max_power_w=p, power_budget=budget) for p in np.logspace(-4, 2, 7)]
    values = np.array([solved(system, channels) for system in systems])
    assert (values[1:] >= values[:-1] * (1 - 1e-6)).all() and (values[-1] > 2 * values[0]).all()


@pytest.mark.parametrize("changes", [{}, {"group_size": 2}, {"estimation_error": 0.1}])
def test_a_draw_does_not_depend_on_the_others(changes):
    system = DEFAULT.replace(**changes)
    channels = fim.draw_channels(system, 9)
    together = fim.solve(system, channels)
    xr.testing.assert_identical(together, fim.solve(system, channels))
    alone = fim.solve(system, channels.isel(draw=[7, 2]))
    xr.testing.assert_allclose(together.isel(draw=[7, 2]), alone, atol=1e-6)


def test_solve_sees_only_the_estimate():
    system = DEFAULT.replace(estimation_error=0.2)
    channels = fim.draw_channels(system, 8)
    estimate = fim.estimate_channels(system, channels)
    chosen = fim.solve(system, channels)
    xr.testing.assert_equal(chosen, fim.solve(system, estimate))
    xr.testing.assert_equal(chosen, fim.solve(DEFAULT, estimate))
    assert solved(system, channels).mean() < 0.98 * solved(DEFAULT, channels).mean()


AWKWARD = [
    {"antennas_x": 3, "users_transmit": 1, "ris_elements": 7},
    {"users_transmit": 0, "users_reflect": 1, "subcarriers": 1, "ris_elements": 1},
    {"users_reflect": 0, "antennas_x": 1, "antennas_z": 1},
    {"ris": "none", "morphing_range_wavelengths": 0},
    {"ris": "split", "group_size": 2, "morphing_range_wavelengths": 0.01},
    {"phase_bits": 1, "coupled_phases": True, "morphing_range_wavelengths": 7.3},
    {"noise_density_dbm_hz": -380, "rician_factor": 5, "separate_angles": True},
    {"noise_density_dbm_hz": 0, "power_budget": "total"},
]


@pytest.mark.parametrize("changes", AWKWARD)
def test_awkward_systems_are_solved_between_the_baselines_and_the_bound(changes):
    system = DEFAULT.replace(**changes)
    channels = fim.draw_channels(system, 3)
    best = solved(system, channels)
    surfaces = solved(system, channels, fim.random_surfaces)
    assert (solved(system, channels, fim.random_allocation) <= best).all()
    assert (surfaces > 0).all() and (surfaces <= best * (1 + 1e-9)).all()
    np.testing.assert_allclose(solved(system, channels, fim.zero_forcing), surfaces, rtol=0.02)
    assert (best <= fim.upper_bound(system, channels)).all()


@pytest.mark.parametrize("access", ["noma", "sdma"])
def test_all_zero_channels_give_a_feasible_allocation_with_no_rate(access):
    system = DEFAULT.replace(access=access)
    channels = 0 * fim.draw_channels(system, 2)
    for method in (fim.solve, fim.random_allocation, fim.random_surfaces, fim.zero_forcing):
        assert (solved(system, channels, method) == 0).all()
    assert (fim.upper_bound(DEFAULT, channels) < 1e-50).all()


@pytest.mark.parametrize("effort", [0, -1, "much", True, float("nan")])
def test_a_bad_effort_is_refused(effort):
    with pytest.raises(ValueError, match="effort"):
        fim.solve(DEFAULT, fim.draw_channels(DEFAULT), effort)


def test_a_search_that_cannot_fit_is_refused_with_its_size():
    system = fim.System(antennas_x=512, antennas_z=512, morphing_range_wavelengths=100)
    for method in (fim.solve, fim.upper_bound):
        with pytest.raises(MemoryError, match="GB"):
            method(system, fim.draw_channels(system))
