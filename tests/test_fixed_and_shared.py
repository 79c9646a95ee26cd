"""`solve(fixed=, shared=)` against formulas and grids that use none of the solver's code."""

import numpy as np
import pytest
import torch
import xarray as xr
from scipy.optimize import minimize

import fim_lib as fim

# One user with two antennas and no RIS: each objective is a function of ‖g(y)‖².
SMALL = {"users_transmit": 1, "users_reflect": 0, "antennas_z": 1, "subcarriers": 1, "ris": "none"}
SMALL |= {"paths": 3, "objective": "sum_rate"}
GRID = np.linspace(0, 1, 101)
QUICK = 0.1


class Tilted(fim.System):
    """Every channel fades as the `tilt` leaves the draw's `aim`."""

    def variables(self):
        return {"tilt": fim.Variable()}

    def direct(self, link):
        loss = torch.exp(-4 * (link.allocation.tilt - link.data["aim"]) ** 2)
        return super().direct(link) * loss[..., None, None, None]


def gains(system, channels):
    """‖g‖² over the noise, (draw, y₀, y₁), on the GRID of both heights, from the steering vector."""
    one = channels.isel(user=0, subcarrier=0)
    sine = np.sin(one.direct_elevation)
    x = xr.DataArray([0, system.spacing_wavelengths], dims="antenna")
    y = xr.DataArray(GRID, dims="y")
    phase = sine * (x * np.cos(one.direct_azimuth) + y * np.sin(one.direct_azimuth))
    each = abs((one.direct_gain * np.exp(2j * np.pi * phase)).sum("path")) ** 2
    each = each.transpose("antenna", "draw", "y").values / system.noise_power_w
    return each[0][:, :, None] + each[1][:, None, :]


def objective(system, channels, allocation):
    metrics = fim.evaluate(system, channels, allocation)
    assert metrics.feasible.all()
    return metrics.objective.values


def heights(*values):
    return xr.Dataset({"height": ("antenna", list(values))})


@pytest.mark.parametrize("kind", [fim.System, Tilted])
def test_fixed_heights_without_draw_serve_every_draw(kind):
    system = kind(**SMALL)
    channels = fim.draw_channels(system, 4, seed=1).assign(aim=("draw", [0.2, 0.4, 0.6, 0.8]))
    found = fim.solve(system, channels, fixed=heights(0.3, 0.8))
    assert (found.height == [0.3, 0.8]).all()
    expected = np.log2(1 + system.max_power_w * gains(system, channels)[:, 30, 80])
    np.testing.assert_allclose(objective(system, channels, found), expected, rtol=1e-4)


def test_a_fixed_variable_of_a_subclass_leaves_the_heights_free():
    system = Tilted(**SMALL)
    channels = fim.draw_channels(system, 3, seed=2).assign(aim=0.5)
    tilt = np.array([0.0, 0.3, 0.9])
    found = fim.solve(system, channels, fixed=xr.Dataset({"tilt": ("draw", tilt)}))
    np.testing.assert_array_equal(found.tilt, tilt)
    gain = gains(system, channels).max((1, 2)) * np.exp(-8 * (tilt - 0.5) ** 2)
    expected = np.log2(1 + system.max_power_w * gain)
    np.testing.assert_allclose(objective(system, channels, found), expected, rtol=1e-3)


@pytest.mark.parametrize("morphing_power_w", [0, 0.1])
def test_fixed_surfaces_give_the_closed_form(morphing_power_w):
    system = fim.System(group_size=2, antenna_power_w=0.1, morphing_power_w=morphing_power_w)
    channels = fim.draw_channels(system, 3, seed=3)
    surfaces = fim.random_allocation(system, channels)[["height", "scattering"]]
    found = fim.solve(system, channels, fixed=surfaces)
    xr.testing.assert_equal(found[list(surfaces)], surfaces)
    expected = objective(system, channels, fim.closed_form(system, channels, surfaces))
    np.testing.assert_allclose(objective(system, channels, found), expected, rtol=1e-4)


def test_fixed_users_get_the_powers_that_scipy_finds():
    system = fim.System(ris="none", morphing_range_wavelengths=0)
    channels = fim.draw_channels(system, 1, seed=4)
    in_turn = xr.Dataset({"assigned": (("user", "subcarrier"), np.eye(4))})
    found = fim.solve(system, channels, fixed=in_turn)
    np.testing.assert_array_equal(found.assigned[0], np.eye(4))
    rows = fim.channel_matrices(system, channels).rows[0]
    gain = np.diag((abs(rows) ** 2).sum("antenna")) / system.noise_power_w

    def loss(log_power):
        power = np.exp(log_power)
        total_w = system.static_power_w + power.sum() / system.amplifier_efficiency
        return -np.log2(1 + gain * power).sum() / total_w

    expected = -minimize(loss, np.full(4, -3.0)).fun
    np.testing.assert_allclose(objective(system, channels, found), expected, rtol=1e-4)


def test_fixed_beams_get_the_heights_of_a_grid():
    system = fim.System(**SMALL)
    channels = fim.draw_channels(system, 3, seed=5)
    beam = xr.Dataset({"beam": (("user", "subcarrier", "antenna"), [[[2.0, 0.0]]])})
    found = fim.solve(system, channels, fixed=beam)
    assert (found.beam == beam.beam).all()
    alone = system.replace(spacing_wavelengths=1e-12)  # Both antennas are then the first.
    expected = np.log2(1 + 4 * gains(alone, channels).max((1, 2)) / 2)
    np.testing.assert_allclose(objective(system, channels, found), expected, rtol=1e-3)


def test_an_infeasible_fixed_value_is_kept_and_named():
    system = fim.System(**SMALL)
    with pytest.warns(UserWarning, match="'height' fails on 2"):
        found = fim.solve(system, fim.draw_channels(system, 2), fixed=heights(0.0, 1.5))
    assert (found.height == [0.0, 1.5]).all()


@pytest.mark.parametrize("changes", [{}, {"objective": "transmit_power", "min_rate": 2}])
def test_shared_heights_reach_the_best_mean_of_a_grid(changes):
    system = fim.System(**SMALL | changes)
    channels = fim.draw_channels(system, 12, seed=6, correlation=0)
    found = fim.solve(system, channels, shared=("height",))
    assert (found.height == found.height[0]).all()
    gain = gains(system, channels)
    least_power = (3 / gain).mean(0).min()
    most_rate = np.log2(1 + system.max_power_w * gain).mean(0).max()
    expected = least_power if changes else most_rate
    assert objective(system, channels, found).mean() == pytest.approx(expected, rel=2e-3)


def test_a_shared_variable_of_a_subclass_beside_a_fixed_one():
    system = Tilted(**SMALL)
    aim = np.array([0.1, 0.2, 0.3, 0.9])
    channels = fim.draw_channels(system, 4, seed=7).assign(aim=("draw", aim))
    found = fim.solve(system, channels, QUICK, fixed=heights(0.0, 0.5), shared=("tilt",))
    gain = gains(system, channels)[:, 0, 50] * np.exp(-8 * (GRID[:, None] - aim) ** 2)
    mean = np.log2(1 + system.max_power_w * gain).mean(1)
    np.testing.assert_allclose(found.tilt, GRID[mean.argmax()], atol=0.02)
    assert objective(system, channels, found).mean() == pytest.approx(mean.max(), rel=1e-4)


@pytest.mark.parametrize("name", ["scattering", "assigned", "beam"])
def test_any_variable_can_be_shared_and_is_no_worse_than_its_start(name):
    system = fim.System(subcarriers=2)
    channels = fim.draw_channels(system, 3, seed=8)
    first = fim.solve(system, channels, QUICK).isel(draw=0)
    start = fim.solve(system, channels, QUICK, fixed=first[[name]])
    found = fim.solve(system, channels, QUICK, start=start, shared=(name,))
    assert (found[name] == found[name][0]).all()
    before = objective(system, channels, start).mean()
    assert objective(system, channels, found).mean() >= before * (1 - 1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": xr.Dataset({"hieght": ("antenna", [0, 0])})}, "'hieght': did you mean 'height'"),
        ({"fixed": heights(0, 0, 0)}, "height has 3 along 'antenna'"),
        ({"shared": ("heights",)}, "'heights': did you mean 'height'"),
        ({"fixed": heights(0, 0), "shared": ("height",)}, "'height' cannot be both"),
    ],
)
def test_slips_are_refused_by_name(options, message):
    system = fim.System(**SMALL)
    with pytest.raises(ValueError, match=message):
        fim.solve(system, fim.draw_channels(system, 2), **options)


class MeanHeight(fim.System):
    def constraints(self, link):
        height = link.allocation.height
        return super().constraints(link) | {"level": (height - height.mean()).abs() - 0.1}


class PeakPower(fim.System):
    def power(self, link):
        return super().power(link) + link.radiated.max()


@pytest.mark.parametrize("draws", [1, 4])
@pytest.mark.parametrize(
    ("kind", "name"), [(MeanHeight, "'level'"), (PeakPower, "PeakPower.power")]
)
def test_a_method_that_mixes_draws_is_refused_by_name(kind, name, draws):
    with pytest.raises(ValueError, match=f"{name}.* mixes the draws"):
        fim.solve(kind(), fim.draw_channels(kind(), draws))


@pytest.mark.parametrize("baseline", [fim.random_surfaces, fim.zero_forcing])
def test_baselines_aim_at_the_channels_of_a_subclass(baseline):
    class Turned(fim.System):
        def direct(self, link):
            return super().direct(link) * torch.tensor([1, -1])

    plain, turned = fim.System(**SMALL), Turned(**SMALL)
    channels = fim.draw_channels(plain, 3)
    scores = [objective(one, channels, baseline(one, channels)) for one in (plain, turned)]
    np.testing.assert_allclose(*scores, rtol=1e-6)  # A phase on one antenna changes no gain.
