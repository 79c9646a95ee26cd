"""The physics, against a plain-loop transcription and cases solved by hand."""

import numpy as np
import pytest
import reference
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import fim_lib as fim
from fim_lib.model import memory, surface

ODD = {"antennas_x": 3, "users_transmit": 1, "ris_elements": 7, "subcarriers": 5}  # M=6, U=3, K=7
SYSTEMS = [
    {},
    ODD,
    {"access": "noma_as_printed", "ris": "reflect"},
    {"access": "sdma", "ris": "none", "min_rate": 3, "antenna_power_w": 0.1},
    {"access": "oma", "users_transmit": 0, "power_budget": "total"},
    {"group_size": 2, "sic_residual": 0.1, "morphing_power_w": 0.02, "rician_factor": 2},
    {"group_size": 6, "ris_elements": 6, "separate_angles": True, "users_reflect": 0},
]


def solved(system, draws=2):
    channels = fim.draw_channels(system, draws)
    return channels, fim.solve(system, channels)


@pytest.mark.parametrize("changes", SYSTEMS)
def test_evaluate_matches_plain_loops(changes):
    system = fim.System(**changes)
    channels, allocation = fim.draw_channels(system, 6), reference.any_allocation(system, 6)
    metrics = fim.evaluate(system, channels, allocation)
    for draw, expected in enumerate(reference.score(system, channels, allocation)):
        got = metrics.isel(draw=draw)
        for name, value in expected.pop("violation").items():
            assert got.violation.sel(constraint=name) == pytest.approx(value, abs=1e-4), name
        for name, value in expected.items():
            np.testing.assert_allclose(got[name], value, rtol=1e-10)


def test_one_user_on_one_path_gets_log2_of_one_plus_snr():
    system = fim.System(users_transmit=1, users_reflect=0, subcarriers=1, paths=1, ris="none")
    channels, allocation = solved(system, 3)
    power = (abs(allocation.beam) ** 2).sum(["user", "subcarrier", "antenna"])
    noise = 10 ** (-17.4) * 1e-3 * 15e3
    snr = 4 * abs(channels.direct_gain.squeeze()) ** 2 * power / noise
    metrics = fim.evaluate(system, channels, allocation)
    np.testing.assert_allclose(metrics.sum_rate, np.log2(1 + snr), rtol=1e-6)
    np.testing.assert_allclose(metrics.total_power, 1 + power / 0.4, rtol=1e-12)


@pytest.mark.parametrize("access", ["noma", "noma_as_printed", "oma", "sdma"])
def test_zero_beams_an_empty_subcarrier_and_a_dead_channel_are_finite(access):
    system = fim.System(access=access)
    channels, allocation = fim.draw_channels(system, 3), reference.any_allocation(system, 3)
    allocation["beam"][0] = 0
    allocation["assigned"][1, :, 2] = False
    for name in ("direct_gain", "bs_ris_gain", "ris_user"):
        channels[name][2] = 0
    metrics = fim.evaluate(system, channels, allocation)
    assert all(np.isfinite(values).all() for values in metrics.values())
    assert metrics.sum_rate[0] == metrics.sum_rate[2] == metrics.rate[1, :, 2].sum() == 0


def test_scaling_signal_and_noise_amplitudes_together_changes_no_rate():
    system = fim.System()
    channels, allocation = fim.draw_channels(system, 4), reference.any_allocation(system, 4)
    faint = channels.assign(
        direct_gain=channels.direct_gain * 1e-6, ris_user=channels.ris_user * 1e-6
    )
    scaled = fim.evaluate(system.replace(noise_density_dbm_hz=-294), faint, allocation)
    np.testing.assert_allclose(scaled.rate, fim.evaluate(system, channels, allocation).rate, 1e-10)


def test_equal_norms_decode_the_lower_index_first():
    system = fim.System(
        users_transmit=2, users_reflect=0, antennas_x=1, antennas_z=1, subcarriers=1, ris="none",
        morphing_range_wavelengths=0,
    )  # fmt: skip
    links = ("draw", "user", "subcarrier", "antenna")
    gain = np.full((1, 2, 1, 1), system.noise_power_w**0.5)
    allocation = xr.Dataset(
        {
            "height": (("draw", "antenna"), [[0.0]]),
            "beam": (links, np.sqrt([6, 2]).reshape(1, 2, 1, 1)),
            "assigned": (links[:3], np.ones((1, 2, 1), bool)),
        }
    )
    metrics = fim.evaluate(system, xr.Dataset({"direct": (links, gain)}), allocation)
    np.testing.assert_allclose(metrics.sinr.squeeze(), [6 / (2 + 1), 2])
    assert metrics.feasible.item()


@pytest.mark.parametrize(
    ("constraint", "changes", "spoil", "amount"),
    [
        ("height", {}, lambda a: a.assign(height=a.height * 0 + 1.25), 0.25),
        ("scattering", {}, lambda a: a.assign(scattering=a.scattering * 1.1), 0.21),
        ("binary", {}, lambda a: a.assign(assigned=a.assigned * 0.75), 0.25),
        ("users_per_subcarrier", {}, lambda a: a.assign(assigned=a.assigned | True), 2),
        ("power", {"max_power_w": 1e-3}, lambda a: a.assign(beam=a.beam * 2), 3),
    ],
)
def test_a_broken_constraint_is_named_with_its_amount(constraint, changes, spoil, amount):
    system = fim.System(access="oma" if constraint == "binary" else "noma", **changes)
    channels, allocation = solved(system)
    assert (fim.evaluate(system, channels, allocation).violation == 0).all()
    metrics = fim.evaluate(system, channels, spoil(allocation))
    assert not metrics.feasible.any()
    np.testing.assert_allclose(metrics.violation.sel(constraint=constraint), amount, rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "constraint", "amount"),
    [
        ({"ris": "reflect"}, "scattering", 0.6),
        ({"ris": "split"}, "scattering", 0.8),
        ({"phase_bits": 2}, "phase_bits", 2 * 0.8 * np.sin(0.1)),
        ({"coupled_phases": True}, "coupled_phases", 0.6 * 0.8 * np.cos(0.2)),
    ],
)
def test_hardware_limits_are_checked(changes, constraint, amount):
    channels, allocation = solved(fim.System())
    allocation["scattering"][:, 0], allocation["scattering"][:, 1] = 0.6, 0.8 * np.exp(0.2j)
    metrics = fim.evaluate(fim.System(**changes), channels, allocation)
    np.testing.assert_allclose(metrics.violation.sel(constraint=constraint), amount)


def test_a_block_wider_than_the_group_needs_wires_that_are_not_there():
    connected = fim.System(group_size=4)
    channels, allocation = solved(connected)
    assert fim.evaluate(connected, channels, allocation).feasible.all()
    assert not fim.evaluate(fim.System(group_size=2), channels, allocation).feasible.any()
    assert fim.evaluate(connected, *solved(fim.System())).feasible.all()


@given(
    ris=st.sampled_from(["star", "reflect", "split"]),
    limits=st.sampled_from([(2, None, False), (1, 1, True), (1, 3, True), (1, None, True)]),
    seed=st.integers(0, 1000),
)
def test_nearest_scattering_is_feasible(ris, limits, seed):
    size, bits, coupled = limits
    system = fim.System(ris=ris, group_size=size, phase_bits=bits, coupled_phases=coupled)
    allocation = reference.any_allocation(system, 3, seed)
    blocks = surface.nearest_scattering(system, torch.tensor(allocation.scattering.values))
    allocation["scattering"][:] = blocks.numpy()
    violation = fim.evaluate(system, fim.draw_channels(system, 3), allocation).violation
    assert (violation.sel(constraint=["scattering", "phase_bits", "coupled_phases"]) == 0).all()


def test_score_is_differentiable():
    system = fim.System(subcarriers=2)
    channels = fim.channel_tensors(system, fim.draw_channels(system, 1))
    given = reference.any_allocation(system, 1)
    height, beam, assigned, blocks = (torch.tensor(given[n].values) for n in fim.Allocation._fields)

    def efficiency(y, w, phi):
        allocation = fim.Allocation(y, w, assigned.double(), phi)
        return fim.score(system, channels, allocation).energy_efficiency

    assert torch.autograd.gradcheck(
        efficiency, [x.requires_grad_() for x in (height, beam, blocks)]
    )


def test_a_draw_depends_only_on_the_seed_and_its_index(monkeypatch):
    system = fim.System()
    many = fim.draw_channels(system, 7, seed=3)
    xr.testing.assert_equal(many.isel(draw=slice(2)), fim.draw_channels(system, 2, seed=3))
    assert not np.isin(many.ris_user, fim.draw_channels(system, 7, seed=4).ris_user).any()
    monkeypatch.setattr(memory.chunks, "__defaults__", (1,))
    xr.testing.assert_equal(many, fim.draw_channels(system, 7, seed=3))


def test_comparable_systems_get_the_same_channels():
    other = fim.System(ris="none", morphing_range_wavelengths=0, max_power_w=1, access="oma")
    xr.testing.assert_equal(fim.draw_channels(fim.System(), 3), fim.draw_channels(other, 3))


@pytest.mark.parametrize("rician_factor", [0, 3])
def test_channels_have_the_stated_geometry_and_power(rician_factor):
    channels = fim.draw_channels(fim.System(rician_factor=rician_factor), 4000)
    radius = np.hypot(channels.user_x, channels.user_y - 20)
    assert 1 <= radius.min() <= radius.max() <= 5
    assert (radius**2).mean() == pytest.approx((1 + 25) / 2, rel=0.02)
    assert (channels.user_y[:, :2] >= 20).all() and (channels.user_y[:, 2:] <= 20).all()
    metre = (0.03 / (4 * np.pi)) ** 2
    direct = metre * np.hypot(channels.user_x, channels.user_y) ** -3.5 * 1e-4
    for power, expected in [
        ((abs(channels.direct_gain) ** 2).sum("path"), direct),
        ((abs(channels.bs_ris_gain) ** 2).sum("ris_path"), metre * 20**-2.2),
        (abs(channels.ris_user) ** 2, metre * radius**-2.2),
    ]:
        assert (power / expected).mean() == pytest.approx(1, rel=0.02)


def test_an_estimate_has_the_stated_error_and_is_the_same_in_any_selection():
    system = fim.System(estimation_error=0.2)
    truth = fim.draw_channels(system, 500)
    estimate = fim.estimate_channels(system, truth)
    noise = estimate.ris_user - np.sqrt(0.8) * truth.ris_user
    share = abs(noise) ** 2 / (abs(truth.ris_user) ** 2).mean("subcarrier")
    assert share.mean() == pytest.approx(0.2, rel=0.03)
    assert fim.estimate_channels(system, estimate) is estimate
    part = fim.estimate_channels(system, truth.isel(draw=[7, 3]))
    xr.testing.assert_equal(part, estimate.isel(draw=[7, 3]))


def test_dimension_order_labels_and_attributes_are_free():
    system = fim.System(**ODD)
    channels, allocation = solved(system, 3)
    expected = fim.evaluate(system, channels, allocation)
    bare = xr.Dataset({n: (v.dims[::-1], v.values.T) for n, v in channels.items()})
    xr.testing.assert_allclose(fim.evaluate(system, bare, allocation.transpose()), expected)
    shuffled = allocation.isel(draw=[2, 0, 1], sector=[1, 0])
    xr.testing.assert_allclose(fim.evaluate(system, channels, shuffled), expected)
    one = fim.evaluate(system, channels.isel(draw=1), allocation.isel(draw=1))
    xr.testing.assert_allclose(one, expected.isel(draw=[1]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a: a.drop_vars("beam"), "'beam' is missing"),
        (lambda a: a.isel(antenna=[0]), "height has 1 along 'antenna'; the system needs 4"),
        (lambda a: a.isel(draw=[0]), "1 along 'draw'"),
        (lambda a: a.isel(group=[0]), "scattering has 1 blocks"),
        (lambda a: a.assign(beam=a.beam * np.nan), "beam holds NaN"),
        (lambda a: a.assign(height=a.height * 1j), "height holds complex"),
        (lambda a: a.assign_coords(draw=[5, 6]), "labels"),
    ],
)
def test_a_malformed_allocation_is_refused_by_name(spoil, message):
    channels, allocation = solved(fim.System())
    with pytest.raises(ValueError, match=message):
        fim.evaluate(fim.System(), channels, spoil(allocation))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ris_element": 4}, "did you mean 'ris_elements'"),
        ({"max_power_w": -1}, "max_power_w"),
        ({"blockage_db": float("nan")}, "blockage_db"),
        ({"subcarriers": True}, "subcarriers"),
        ({"users_transmit": 0, "users_reflect": 0}, "no user"),
        ({"group_size": 3}, "group_size=3"),
        ({"access": "NOMA"}, "did you mean 'noma'"),
        ({"min_rate": (1, 1)}, "min_rate has 2 entries for 4 users"),
        ({"user_weights": (0, 0, 0, 0)}, "all 0"),
        ({"objective": "transmit_power"}, "needs a min_rate"),
        ({"ris_position_m": (0, 10)}, "wrong side"),
    ],
)
def test_an_impossible_system_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        fim.System().replace(**changes)


def test_a_request_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"would need [\d,.]+ GB"):
        fim.draw_channels(fim.System(), draws=10**11)


def test_the_ris_moves_while_the_users_stay():
    here = fim.System(users_transmit=0, bs_position_m=(1, 2, 10), user_centre_m=(50, 2))
    here = here.replace(ris_position_m=(10, 9, 3), rician_factor=1e12)
    there = here.replace(ris_position_m=(45, 9, 3))
    first, second = (fim.draw_channels(system, 20) for system in (here, there))
    xr.testing.assert_equal(first.direct_gain, second.direct_gain)
    metre = (0.03 / (4 * np.pi)) ** 2
    to_user = np.sqrt((second.user_x - 45) ** 2 + (second.user_y - 9) ** 2 + 3**2)
    np.testing.assert_allclose(abs(second.ris_user) ** 2 / (metre * to_user**-2.2), 1, rtol=1e-4)
    hop = np.array([44, 7, -7])
    sight = second.isel(ris_path=-1, draw=0, subcarrier=0, element=0)
    assert abs(sight.bs_ris_gain.item()) ** 2 == pytest.approx(metre * (hop @ hop) ** -1.1)
    assert np.tan(sight.bs_ris_azimuth.item()) == pytest.approx(7 / 44)
    assert np.cos(sight.bs_ris_elevation.item()) == pytest.approx(-7 / np.sqrt(hop @ hop))


def test_each_objective_and_the_rate_targets_by_hand():
    weights, targets = np.array([1, 0, 2, 0.5]), np.array([1, 0, 30, 0.5])
    plain = fim.System(access="sdma", min_rate=targets)
    channels, allocation = fim.draw_channels(plain, 5), reference.any_allocation(plain, 5)
    each = reference.score(plain.replace(min_rate=0), channels, allocation)
    rate = np.array([np.log2(1 + one["sinr"]).sum(1) for one in each])
    power = np.array([one["total_power"] for one in each])
    expected = {
        "energy_efficiency": rate @ weights / power,
        "sum_rate": rate @ weights,
        "max_min_rate": (rate[:, [0, 2, 3]] / weights[[0, 2, 3]]).min(1),
        "transmit_power": 0.4 * (power - plain.static_power_w),
    }
    for objective, values in expected.items():
        weighted = {} if objective == "transmit_power" else {"user_weights": weights}
        metrics = fim.evaluate(plain.replace(objective=objective, **weighted), channels, allocation)
        np.testing.assert_allclose(metrics.objective, values)
    shortfall = 1 - (rate[:, [0, 2, 3]] / targets[[0, 2, 3]]).min(1)
    np.testing.assert_allclose(metrics.violation.sel(constraint="min_rate"), shortfall)


def test_channel_matrices_are_those_of_equation_1():
    system = fim.System(**ODD)
    channels, allocation = fim.draw_channels(system, 2), reference.any_allocation(system, 2)
    matrices = fim.channel_matrices(system, channels, allocation[["height", "scattering"]])
    draw = {name: values.values[1] for name, values in channels.items()}
    rows = reference.rows(
        system, draw, allocation.height.values[1], allocation.scattering.values[1]
    )
    np.testing.assert_allclose(matrices.rows[1], rows)
    frozen = system.replace(morphing_range_wavelengths=0)
    np.testing.assert_allclose(
        fim.evaluate(frozen, matrices, allocation).rate,
        fim.evaluate(system, channels, allocation).rate,
    )
    assert set(fim.channel_matrices(system, channels)) == {"direct", "bs_ris", "ris_user"}


def test_correlated_draws_are_a_stationary_gauss_markov_process():
    system = fim.System()
    path = fim.draw_channels(system, 4000, seed=2, correlation=0.8)
    xr.testing.assert_equal(path.isel(draw=[0]), fim.draw_channels(system, 1, seed=2))
    xr.testing.assert_equal(path.isel(draw=slice(9)), fim.draw_channels(system, 9, 2, 0.8))
    for name in ("user_x", "direct_azimuth", "bs_ris_elevation"):
        assert (path[name] == path[name][0]).all()
    gain = path.bs_ris_gain.values / np.sqrt((0.03 / (4 * np.pi)) ** 2 * 20**-2.2 / 2)
    for lag in (0, 1, 5):
        assert np.mean(gain[lag:] * gain[: 4000 - lag].conj()) == pytest.approx(0.8**lag, abs=0.02)
    with pytest.raises(ValueError, match="blockage_db"):
        fim.solve(system.replace(blockage_db=0), path.isel(draw=[7]))
    with pytest.raises(ValueError, match="seed 2 and correlation 0.8"):
        fim.evaluate(system, path.isel(draw=[1]), solved(system)[1].isel(draw=[1]))
