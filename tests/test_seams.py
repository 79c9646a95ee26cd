"""A subclass's `draw`, `positions`, `direct` and `bs_ris`, and `link.data`, reach every user."""

import re
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
import xarray as xr

import fim_lib as fim
from fim_lib.learning.draws import Draws

SMALL = {"users_transmit": 1, "users_reflect": 1, "subcarriers": 1, "antennas_z": 1}
SHORT = {"episodes": 3, "steps_per_episode": 2, "hidden": 8, "scores": 1, "score_draws": 2}
PLAIN = fim.System(**SMALL)


class Billed(fim.System):
    """P_T is a number of the draw, so any result tells which draw it was taken on."""

    def power(self, link):
        return link.data["bill"].expand_as(link.sum_rate)


class Drawn(Billed):
    def draw(self, draws, seed, correlation=None):
        bill = 1 + np.random.default_rng([seed, 1]).random(draws)
        return super().draw(draws, seed, correlation).assign(bill=("draw", bill, {"units": "W"}))


DRAWN = Drawn(**SMALL)
CHANNELS = fim.draw_channels(DRAWN, 3)


@pytest.mark.parametrize("error", [0, 0.1])
def test_a_draws_own_variable_reaches_evaluate_compare_and_score(error):
    system = DRAWN.replace(estimation_error=error)
    table = fim.compare(system, CHANNELS, {"random": fim.random_allocation})
    np.testing.assert_array_equal(table.total_power[0], CHANNELS.bill)
    tensors = fim.channel_tensors(system, fim.estimate_channels(system, CHANNELS), torch.float32)
    torch.testing.assert_close(tensors.data["bill"], torch.tensor(CHANNELS.bill.values).float())


def test_data_is_every_numeric_variable_with_draws_first_and_is_never_estimated():
    system = PLAIN.replace(estimation_error=0.5)
    channels = CHANNELS.assign(
        height=(("antenna", "draw"), [[1, 2, 3], [4, 5, 6]]),
        key=("user", [1j, 2]),
        site=("draw", ["a", "b", "c"]),
    ).assign_coords(antenna=[1, 0])
    data = fim.channel_tensors(system, fim.estimate_channels(system, channels)).data
    assert data.keys() == {"bill", "height", "key"}
    assert data["height"].tolist() == [[4, 1], [5, 2], [6, 3]]
    assert data["key"].tolist() == [[1j, 2]] * 3
    assert fim.channel_tensors(system, channels.isel(draw=1)).data["height"].tolist() == [[5, 2]]


@pytest.mark.parametrize("error", [0, 0.01])
def test_solve_meets_each_draws_own_limit(error):
    class Capped(fim.System):
        def constraints(self, link):
            return super().constraints(link) | {"cap": link.radiated / link.data["cap"] - 1}

    system = Capped(**SMALL, objective="sum_rate", estimation_error=error)
    channels = CHANNELS.assign(cap=(("draw", "subcarrier"), [[0.1], [0.4], [0.2]]))
    metrics = fim.evaluate(system, channels, fim.solve(system, channels, 0.1))
    assert metrics.feasible.all() and (metrics.transmit_power > 0.7 * channels.cap).all()


def test_a_sweep_takes_the_systems_draws(tmp_path):
    study = fim.Study("smoke", output=tmp_path, workers=1)
    table = study.sweep({"a": DRAWN}, {"random": fim.random_allocation}, draws=3)
    np.testing.assert_allclose(table.total_power.squeeze(), CHANNELS.bill)


@pytest.mark.parametrize(("execution", "error"), [("eager", 0.1), ("traced", 0)])
def test_training_meets_new_draws_and_is_scored_on_draw_channels(execution, error):
    system = DRAWN.replace(estimation_error=error)
    run = fim.train(system, seeds=[0, 5], protocol="fresh", execution=execution, **SHORT)
    for seed in (0, 5):
        history, scored = run.history.sel(seed=seed), fim.draw_channels(system, 2, seed)
        trained = Draws(system, run.training).trained(seed, slice(0, 3))["data bill"]
        np.testing.assert_allclose(history.total_power, trained, rtol=1e-6)
        np.testing.assert_allclose(history.optimum_total_power, scored.bill.mean())
        np.testing.assert_allclose(history.score_total_power, scored.bill.mean(), rtol=1e-6)
        xr.testing.assert_equal(run.channels(seed), scored.reset_coords(drop=True))
    assert fim.evaluate(system, CHANNELS, run.policy(0)(system, CHANNELS)).feasible.all()


def test_training_on_given_channels_reads_their_variables():
    run = fim.train(Billed(**SMALL), channels=CHANNELS, **SHORT)
    np.testing.assert_allclose(run.history.total_power[0], CHANNELS.bill, rtol=1e-6)


def test_the_environment_plays_the_systems_draw_and_shows_its_data():
    def observation(link):
        return link.data["bill"][..., None].clone()

    env = gym.make("fim_lib/FimNoma-v0", system=DRAWN, observation=observation)
    seen, _ = env.reset(seed=0)
    info = env.step(np.zeros(env.action_space.shape, np.float32))[-1]
    np.testing.assert_allclose([seen[0], info["total_power"]], CHANNELS.bill[0], rtol=1e-6)


def test_training_draws_are_all_new_however_the_episodes_are_cut():
    draws = Draws(DRAWN, fim.Training(protocol="fresh"))
    whole = [draws.trained(seed, slice(0, 140))["data bill"] for seed in (0, 1)]
    tested = [fim.draw_channels(DRAWN, 140, seed).bill for seed in (0, 1)]
    assert len(np.unique([*whole, *tested])) == 4 * 140
    np.testing.assert_array_equal(draws.trained(1, slice(60, 130))["data bill"], whole[1][60:130])


def test_a_source_that_ignores_the_seed_is_refused_for_training():
    class FromFile(fim.System):
        def draw(self, draws, seed):
            return super().draw(draws, 0).assign(angle=("draw", np.full(draws, float(seed))))

    with pytest.raises(ValueError, match="FromFile.draw gave the same channel for two seeds"):
        fim.train(FromFile(**SMALL), protocol="fresh", **SHORT)
    with pytest.raises(TypeError, match="FromFile.draw.*correlation"):
        fim.draw_channels(FromFile(), 2, correlation=0.5)


@pytest.mark.parametrize(
    ("change", "bill"), [("geometry", 1), ("channel", 0), ("drift", 2), ("held_out", 0)]
)
def test_every_change_of_channel_keeps_the_draws_variables(change, bill):
    ours, plain = (Draws(s, fim.Training(episodes=3, change=change)) for s in (DRAWN, PLAIN))
    last = ours.dataset(0, 3)
    xr.testing.assert_equal(last.drop_vars("bill"), plain.dataset(0, 3))
    assert last.bill.item() == CHANNELS.bill[bill]


def test_the_observation_is_scaled_to_the_systems_own_draws():
    class Loud(fim.System):
        def draw(self, draws, seed):
            channels = super().draw(draws, seed)
            return channels.assign(direct_gain=1e4 * channels.direct_gain)

    first, _ = gym.make("fim_lib/FimNoma-v0", system=Loud()).reset(seed=0)
    assert 0.1 < abs(first).max() < 3


def test_a_path_keeps_its_direction_and_the_default_positions_give_the_same_channels():
    class Restated(fim.System):
        def positions(self, link):
            return super().positions(link)

    phi, theta = CHANNELS.direct_azimuth.values, CHANNELS.direct_elevation.values
    expected = np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)
    found = fim.channel_tensors(PLAIN, CHANNELS).direct.direction
    np.testing.assert_allclose(found, np.stack(expected, -1))
    chosen = fim.random_surfaces(fim.System(), channels := fim.draw_channels(fim.System(), 2))
    ours, plain = (fim.channel_matrices(s, channels, chosen) for s in (Restated(), fim.System()))
    xr.testing.assert_allclose(ours, plain, rtol=1e-9, atol=0)
    with pytest.raises(ValueError, match="without path angles"):
        fim.channel_matrices(Restated(morphing_range_wavelengths=0), plain)


@pytest.mark.parametrize("name", ["positions", "direct", "bs_ris"])
def test_a_method_that_loses_an_axis_is_named(name):
    def lost(self, link):
        return getattr(fim.System, name)(self, link)[0]

    system = type("Mine", (fim.System,), {name: lost})(**SMALL)
    with pytest.raises(ValueError, match=f"{name} has shape"):
        fim.evaluate(system, CHANNELS, fim.random_allocation(PLAIN, CHANNELS))


@pytest.mark.parametrize(
    ("name", "meant"),
    [("draws", "draw"), ("position", "positions"), ("driect", "direct"), ("bsris", "bs_ris")],
)
def test_a_slip_in_a_methods_name_is_refused(name, meant):
    with pytest.raises(TypeError, match=f"did you mean '{meant}'"):
        type("Mine", (fim.System,), {name: lambda self: 0})


@pytest.mark.filterwarnings("ignore:Field name")
def test_a_setting_cannot_hide_a_method():
    with pytest.raises(TypeError, match="Mine.positions is a setting"):

        class Mine(fim.System):
            positions: tuple[float, ...] = (0.0, 1.0)


def test_a_missing_variable_and_a_wrong_number_of_draws_are_named():
    class Short(fim.System):
        def draw(self, draws, seed):
            return super().draw(1, seed)

    with pytest.raises(KeyError, match=r"no further variable 'bill', only \['bil'\]"):
        fim.evaluate(DRAWN, CHANNELS.rename(bill="bil"), fim.random_allocation(PLAIN, CHANNELS))
    with pytest.raises(ValueError, match="Short.draw must return a Dataset of 2 draws"):
        fim.draw_channels(Short(), 2)


@pytest.fixture(scope="module")
def documented():
    page = (Path(__file__).parents[1] / "docs/extending.md").read_text(encoding="utf-8")
    later = page[page.index("## Your own draws") :]
    exec("\n".join(re.findall(r"```python\n(.*?)```", later, re.DOTALL)), names := {"fim": fim})
    return SimpleNamespace(**names)


def test_the_documented_demand_is_a_minimum_rate_of_each_draw(documented):
    alone = SMALL | {"users_transmit": 0, "max_power_w": 1e-5}
    system = documented.Demanding(**alone)
    channels = fim.draw_channels(system)
    chosen = fim.random_surfaces(system, channels)
    found = fim.evaluate(system, channels, chosen).violation.sel(constraint="demand")
    owed = fim.System(**alone, min_rate=channels.demand.values[0].tolist())
    expected = fim.evaluate(owed, channels, chosen).violation.sel(constraint="min_rate")
    assert 0 < found.item() < 1 and found.item() == pytest.approx(expected.item())


def test_the_documented_reciprocal_surface_is_symmetric_and_meets_3g(documented):
    system, channels, phi = documented.connected, documented.draws, documented.phi
    np.testing.assert_allclose(phi, phi.swapaxes(-1, -2), atol=1e-12)
    chosen = fim.random_allocation(system, channels)
    with_q, with_phi = (
        chosen.assign(scattering=(chosen.scattering.dims, x)) for x in (documented.q, phi)
    )
    plain = fim.evaluate(fim.System(**dict(system)), channels, with_phi)
    np.testing.assert_allclose(fim.evaluate(system, channels, with_q).sinr, plain.sinr)
    assert plain.feasible.all()


def test_a_reciprocal_surface_loses_nothing_on_one_link(documented):
    """Cauchy–Schwarz bounds the amplitude by |g| + ‖h‖‖H‖, and a symmetric Φ attains that."""
    one_link = SMALL | {"users_transmit": 0, "antennas_x": 1, "morphing_range_wavelengths": 0}
    system = documented.Reciprocal(**one_link, group_size=4)
    channels = fim.draw_channels(system, 3)
    found = fim.channel_matrices(system, channels, fim.solve(system, channels)).squeeze()
    norms = np.linalg.norm(found.ris_user, axis=1) * np.linalg.norm(found.bs_ris, axis=1)
    np.testing.assert_allclose(abs(found.rows), abs(found.direct) + norms, rtol=0.01)
