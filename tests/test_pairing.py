"""Systems, channels and allocations that do not belong together are refused, and pairs work."""

import numpy as np
import pytest
import xarray as xr

import fim_lib as fim

SYSTEM = fim.System()
CHANNELS = fim.draw_channels(SYSTEM, 3)
CHOSEN = fim.random_surfaces(SYSTEM, CHANNELS)
EXPECTED = fim.evaluate(SYSTEM, CHANNELS, CHOSEN).energy_efficiency.values
ORDER = [2, 0, 3, 1]


def efficiency(system, channels, allocation=CHOSEN):
    return fim.evaluate(system, channels, allocation).energy_efficiency.values


@pytest.mark.parametrize(
    "changes",
    [
        {"blockage_db": 80},
        {"wavelength_m": 0.01},
        {"paths": 3},
        {"ris_paths": 1},
        {"ris_distance_m": 30},
        {"ris_position_m": (3, 20)},
        {"user_centre_m": (3, 20)},
        {"user_min_distance_m": 2},
        {"user_max_distance_m": 4},
        {"ris_path_loss_exponent": 2},
        {"direct_path_loss_exponent": 3},
        {"rician_factor": 1},
        {"separate_angles": True},
        {"users_transmit": 1, "users_reflect": 3},
    ],
)
def test_a_setting_that_steers_the_draw_is_named(changes):
    system, name = SYSTEM.replace(max_power_w=1, **changes), next(iter(changes))
    for use in (fim.solve, fim.upper_bound, fim.channel_tensors, efficiency):
        with pytest.raises(ValueError, match=f"drawn with {name}=") as refusal:
            use(system, CHANNELS.isel(draw=[2, 1, 0]))
        assert "max_power_w" not in str(refusal.value)
    assert efficiency(system, CHANNELS.drop_attrs()).all()


def test_the_mismatch_survives_a_file(tmp_path):
    fim.save(CHANNELS, tmp_path / "channels.nc")
    with pytest.raises(ValueError, match="blockage_db=40.0, not 0.0"):
        efficiency(SYSTEM.replace(blockage_db=0), fim.load(tmp_path / "channels.nc"))


@pytest.mark.parametrize(
    "changes",
    [
        {"ris": "reflect", "access": "sdma", "max_power_w": 1, "noise_density_dbm_hz": -170},
        {"morphing_range_wavelengths": 0, "spacing_wavelengths": 0.4, "estimation_error": 0.1},
        {"antennas_x": 4, "antennas_z": 1, "objective": "sum_rate"},
        {"ris": "none", "ris_elements": 9, "ris_position_m": (9, 9)},
    ],
)
def test_paired_systems_share_their_channels(changes):
    system = SYSTEM.replace(**changes)
    np.testing.assert_array_equal(
        efficiency(system, CHANNELS), efficiency(system, fim.draw_channels(system, 3))
    )


def test_an_edited_variable_is_the_users_own():
    system = SYSTEM.replace(blockage_db=60)
    edited = CHANNELS.assign(direct_gain=CHANNELS.direct_gain / 10)
    drawn = efficiency(system, fim.draw_channels(system, 3))
    np.testing.assert_allclose(
        [efficiency(SYSTEM, edited), efficiency(system, edited)], [drawn] * 2
    )
    with pytest.raises(ValueError, match="blockage_db"):
        efficiency(system, CHANNELS.assign(ris_user=2 * CHANNELS.ris_user))


def test_an_allocation_for_another_seed_is_refused():
    other = fim.draw_channels(SYSTEM, 3, seed=1)
    with pytest.raises(ValueError, match="seed 0, but these have seed 1"):
        efficiency(SYSTEM, other)
    assert (efficiency(SYSTEM, other, CHOSEN.drop_attrs()) != EXPECTED).all()


def test_an_estimate_is_not_scored_as_the_truth_and_keeps_the_users_variables():
    system = SYSTEM.replace(estimation_error=0.1)
    mine = CHANNELS.assign(eavesdropper=CHANNELS.direct_gain.isel(user=0))
    estimate = fim.estimate_channels(system, mine)
    xr.testing.assert_identical(estimate.eavesdropper, mine.eavesdropper)
    for use in (efficiency, lambda *pair: fim.compare(*pair, {"solver": fim.solve})):
        with pytest.raises(ValueError, match="an estimate"):
            use(system, estimate)
    with pytest.raises(ValueError, match="estimation_error=0.1"):
        fim.solve(system.replace(estimation_error=0.2), estimate)

    def ranks_its_options(system, seen):
        assert efficiency(system, seen).all() and "eavesdropper" in seen
        return CHOSEN

    table = fim.compare(system, mine, {"mine": ranks_its_options})
    np.testing.assert_array_equal(table.energy_efficiency[0], EXPECTED)


@pytest.mark.parametrize("dim", ["user", "subcarrier"])
@pytest.mark.parametrize("first", [0, 1])
def test_numbered_axes_are_aligned(dim, first):
    channels, chosen = (x.assign_coords({dim: first + np.arange(4)}) for x in (CHANNELS, CHOSEN))
    shuffled = channels.isel({dim: ORDER})
    for pair in [(shuffled, CHOSEN), (shuffled, chosen), (CHANNELS, chosen.isel({dim: ORDER}))]:
        np.testing.assert_allclose(efficiency(SYSTEM, *pair), EXPECTED)
    xr.testing.assert_equal(fim.random_surfaces(SYSTEM, shuffled), chosen)


def test_named_users_are_matched_by_name():
    channels, chosen = (x.assign_coords(user=[40, 7, 19, 3]) for x in (CHANNELS, CHOSEN))
    metrics = fim.evaluate(SYSTEM, channels, chosen.isel(user=ORDER))
    np.testing.assert_allclose(metrics.energy_efficiency, EXPECTED)
    assert metrics.user.values.tolist() == [40, 7, 19, 3]
    with pytest.raises(ValueError, match="'user' labels"):
        efficiency(SYSTEM, channels, chosen.assign_coords(user=list("abcd")))
