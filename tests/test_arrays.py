"""The arrays and wavefronts of notebooks/common/, each against a formula or a special case."""

from itertools import combinations

import gymnasium as gym
import numpy as np
import pytest
import torch
import xarray as xr
from common.arrays import Movable, Selection, Slow, follow, select, slots
from common.waves import Coupled, NearField

import fim_lib as fim

PLAIN = fim.System()
RIGID = PLAIN.replace(morphing_range_wavelengths=0)
CHANNELS = fim.draw_channels(PLAIN, 3)
CHOSEN = fim.random_surfaces(PLAIN, CHANNELS)
FLAT = fim.random_surfaces(RIGID, CHANNELS)
ONE_LINK = {"users_transmit": 0, "users_reflect": 1, "subcarriers": 1, "ris": "none"}


def directions(channels, link):
    phi, theta = channels[f"{link}_azimuth"], channels[f"{link}_elevation"]
    parts = np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)
    return xr.concat(parts, "axis")


def places(height):
    x, z = (xr.DataArray(v, dims="antenna") for v in ([0, 0.5, 0, 0.5], [0, 0, 0.5, 0.5]))
    return xr.concat(xr.broadcast(x, height, z), "axis")


def placed(x, z):
    return FLAT.assign(x=0 * FLAT.height + np.array(x), z=0 * FLAT.height + np.array(z))


def assert_paths_sum(found, link, response, channels=CHANNELS):
    expected = (channels[f"{link}_gain"] * response).sum("path" if link == "direct" else "ris_path")
    np.testing.assert_allclose(found[link], expected.transpose(*found[link].dims), rtol=1e-8)


def test_a_slow_array_is_refused_by_how_far_it_oversteps_either_way():
    system = Slow(step_wavelengths=0.1)
    last = CHOSEN.height + np.array([[0.09, -0.09, 0, 0], [0, 0.3, 0, 0], [0, 0, 0, -0.25]])
    metrics = fim.evaluate(system, CHANNELS.assign(last_height=last), CHOSEN)
    np.testing.assert_allclose(metrics.violation.sel(constraint="step"), [0, 0.2, 0.15])
    assert metrics.feasible.values.tolist() == [True, False, False]


def test_a_slow_array_climbs_to_the_peak_of_a_steady_channel_at_its_limit():
    """Two equal paths that leave along y and x: the gain is 1 + cos 2π(y − 0.25), for y from 0."""
    system = Slow(**ONE_LINK, antennas_x=1, antennas_z=1, morphing_range_wavelengths=0.5)
    steady = fim.draw_channels(system).drop_attrs()
    steady["direct_gain"].values[:] = 1e-7 * np.array([1, 1j])
    steady["direct_azimuth"].values[:] = [np.pi / 2, 0]
    steady["direct_elevation"].values[:] = np.pi / 2
    result = follow(system, [steady] * 3, effort=0.1)
    np.testing.assert_allclose(result.height.squeeze(), [0.1, 0.2, 0.25], atol=0.01)
    assert result.feasible.all()


def test_slots_hold_each_geometrys_own_sequence():
    found = slots(Slow(), [4, 7], 3, 0.9)
    expected = fim.draw_channels(PLAIN, 3, 7, correlation=0.9)
    for name in ("direct_gain", "direct_azimuth", "ris_user"):
        np.testing.assert_array_equal([slot[name].sel(draw=7) for slot in found], expected[name])
    assert fim.evaluate(Slow(), found[1], fim.random_surfaces(RIGID, found[1])).feasible.all()


def test_no_correlation_is_one_geometry_with_independent_fades():
    fades = fim.draw_channels(PLAIN, 4000, correlation=0)
    for name in ("direct_azimuth", "bs_ris_elevation", "user_x"):
        assert (fades[name] == fades[name].isel(draw=0, drop=True)).all()
    for name in ("direct_gain", "bs_ris_gain", "ris_user"):
        gain = fades[name].values
        lagged = (gain[1:] * gain[:-1].conj()).mean(0) / (abs(gain) ** 2).mean(0)
        assert abs(lagged).max() < 4 / np.sqrt(4000)


@pytest.mark.parametrize("link", ["direct", "bs_ris"])
def test_movable_antennas_meet_plane_waves(link):
    chosen = placed([0.1, 0.9, 1.4, 0.3], [0.2, 0.0, 1.1, 1.5])
    at = xr.concat([chosen.x, chosen.height, chosen.z], "axis")
    phase = 2 * np.pi * (directions(CHANNELS, link) * at).sum("axis")
    assert_paths_sum(fim.channel_matrices(Movable(), CHANNELS, chosen), link, np.exp(1j * phase))


@pytest.mark.parametrize("kind", [Movable, Selection])
def test_a_rival_on_the_rigid_grid_is_the_rigid_array(kind):
    metrics = fim.evaluate(kind.rival_of(PLAIN), CHANNELS, placed([0, 0.5] * 2, [0, 0, 0.5, 0.5]))
    np.testing.assert_allclose(metrics.objective, fim.evaluate(RIGID, CHANNELS, FLAT).objective)
    assert metrics.feasible.all()


def test_movable_antennas_keep_their_spacing_and_their_aperture():
    system = Movable.rival_of(PLAIN)
    missed = fim.evaluate(system, CHANNELS, placed([0, 0.3, 1.7, 1], [0, 0, 1.5, 1])).violation
    expected = {"spacing": 1 - 0.6**2, "x_range": 0.2, "z_range": 0}
    np.testing.assert_allclose(missed.sel(constraint=[*expected], draw=0), [*expected.values()])


def test_a_selection_cannot_sit_between_ports_or_share_one():
    system, z = Selection(), [0, 0, 1, 1]
    near, on = (fim.evaluate(system, CHANNELS, placed([x, 1.5, 0, 1], z)) for x in (0.7, 0.5))
    xr.testing.assert_equal(near.objective, on.objective)
    shared = fim.evaluate(system, CHANNELS, placed([0.3, 0.7, 0, 1], z))
    assert system.ports == [4, 4] and on.feasible.all() and not shared.feasible.any()


def test_selection_for_one_link_takes_the_strongest_ports():
    system = Selection(**ONE_LINK, paths=5)
    channels = fim.draw_channels(system, 3)
    grid = fim.System(**ONE_LINK, paths=5, antennas_x=4, antennas_z=4)
    gain = abs(fim.channel_matrices(grid, channels).direct.values[:, 0, 0]) ** 2
    chosen = select(system, channels)
    ports = (2 * chosen.x + 8 * chosen.z).values.astype(int)
    np.testing.assert_array_equal(np.sort(ports), np.sort(gain.argsort()[:, -4:]))


def test_selection_with_a_ris_finds_what_enumeration_does():
    system = Selection(antennas_z=1, travel_wavelengths=0.5, ris_elements=2)
    channels = fim.draw_channels(system, 2)
    rigid = RIGID.replace(antennas_z=1, ris_elements=2)
    matrices = fim.channel_matrices(rigid.replace(antennas_x=3, antennas_z=2), channels)
    pairs = [matrices.isel(antenna=list(pair)) for pair in combinations(range(6), 2)]
    each = xr.concat(pairs, "draw").drop_vars("draw").drop_attrs()
    best = fim.evaluate(rigid, each, fim.solve(rigid, each, 0.3)).objective.values.reshape(-1, 2)
    found = fim.evaluate(system, channels, select(system, channels, 0.3))
    np.testing.assert_allclose(found.objective, best.max(0), rtol=1e-3)
    assert found.feasible.all()


def test_a_coupled_beam_radiates_its_power_over_the_sphere():
    """Each user is a direction of a Gauss–Legendre rule, so the rows give the beam's pattern."""
    cosine, weight = np.polynomial.legendre.leggauss(16)
    theta, phi = np.meshgrid(np.arccos(cosine), np.linspace(0, 2 * np.pi, 32, endpoint=False))
    system = Coupled(**ONE_LINK | {"users_reflect": phi.size}, paths=1, ohmic_loss=0)
    sphere = fim.draw_channels(system).drop_attrs()
    sphere["direct_gain"].values[:] = 1
    sphere["direct_azimuth"] = ("draw", "user", "path"), phi.reshape(1, -1, 1)
    sphere["direct_elevation"] = ("draw", "user", "path"), theta.reshape(1, -1, 1)
    height = xr.Dataset({"height": (("draw", "antenna"), [[0, 0.3, 0.9, 0.4]])})
    beam = np.array([1, 2j, -0.5, 1 + 1j])
    field = fim.channel_matrices(system, sphere, height).rows.values[0, :, 0] @ beam
    power = (abs(field.reshape(phi.shape)) ** 2 @ weight).mean() / 2
    assert power == pytest.approx(np.linalg.norm(beam) ** 2, rel=1e-8)


@pytest.mark.parametrize(
    "system", [Coupled(ohmic_loss=1), Coupled(antennas_z=1, morphing_range_wavelengths=0)]
)
def test_antennas_that_only_heat_or_lie_half_a_wavelength_apart_do_not_couple(system):
    plain = fim.System(**system.model_dump(exclude={"ohmic_loss"}))
    chosen = fim.random_surfaces(plain, CHANNELS)
    coupled, alone = (fim.channel_matrices(s, CHANNELS, chosen).rows for s in (system, plain))
    np.testing.assert_allclose(coupled, alone, rtol=1e-9)


@pytest.mark.parametrize("link", ["direct", "bs_ris"])
def test_the_near_field_follows_the_distances_to_the_scatterers(link):
    system = NearField(scatterer_wavelengths=3, rician_factor=1)
    channels = fim.draw_channels(system, 3)
    r = 3 if link == "direct" else xr.DataArray([3, 3, 20 / 0.03], dims="ris_path")
    d = np.sqrt(((r * directions(channels, link) - places(CHOSEN.height)) ** 2).sum("axis"))
    found = fim.channel_matrices(system, channels, CHOSEN)
    assert_paths_sum(found, link, r / d * np.exp(2j * np.pi * (r - d)), channels)


def test_the_near_field_tends_to_the_far_field_as_one_over_the_distance():
    far = fim.channel_matrices(PLAIN, CHANNELS, CHOSEN).rows
    systems = [NearField(scatterer_wavelengths=r) for r in (1e3, 1e6)]
    near, farther = (abs(fim.channel_matrices(s, CHANNELS, CHOSEN).rows - far) for s in systems)
    assert farther.max() < 1e-5 * abs(far).max()
    assert float(near.max() / farther.max()) == pytest.approx(1e3, rel=0.01)
    with pytest.raises(ValueError, match="reach of 1.22"):
        NearField(scatterer_wavelengths=1)


@pytest.mark.parametrize("system", [Coupled(), NearField(), Movable(), NearField(ris="none")])
def test_the_gradient_in_the_heights_is_that_of_finite_differences(system):
    tensors = fim.channel_tensors(system, CHANNELS)
    names = "height", "beam", "assigned", "scattering"
    height, beam, assigned, scattering = (torch.tensor(CHOSEN[name].values) for name in names)

    def rate(height):
        chosen = system.allocation(height, beam, assigned.double(), scattering)
        return fim.score(system, tensors, chosen).sum_rate

    assert torch.autograd.gradcheck(rate, height.requires_grad_())


@pytest.mark.parametrize("system", [Slow(), Movable(), Selection(), Coupled(), NearField()])
def test_every_model_can_be_played_in_the_environment(system):
    env = gym.make("fim_lib/FimNoma-v0", system=system, protocol="fresh")
    env.reset(seed=0)
    action = np.random.default_rng(0).uniform(-1, 1, env.action_space.shape).astype(np.float32)
    info = env.step(action)[-1]
    link = env.unwrapped.batch.link
    assert info["sum_rate"] == pytest.approx(link.sum_rate.item(), rel=1e-4) and link.sum_rate > 0
