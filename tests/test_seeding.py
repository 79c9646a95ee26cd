"""Random numbers follow what identifies a draw, and never the last bits of its channels."""

import numpy as np
import pytest
import torch
import xarray as xr

import fim_lib as fim
from fim_lib.learning.environment import Environment
from fim_lib.learning.runs import optimum
from fim_lib.model import datasets

SYSTEM = fim.System(estimation_error=0.2)
CHANNELS = fim.draw_channels(SYSTEM, 6, seed=4)
BASELINES = [fim.random_allocation, fim.random_surfaces, fim.zero_forcing]
LABELLED = {
    "drawn": CHANNELS,
    "named": CHANNELS.drop_attrs().assign_coords(draw=list("abcdef")),
    "timed": CHANNELS.drop_attrs().assign_coords(draw=0.1 * np.arange(6)),
}
UNLABELLED = CHANNELS.drop_attrs().drop_vars("draw")


def unit_error(channels, name="ris_user"):
    """e of the estimate √(1−ε)·γ + √ε·e, over its standard deviation."""
    error = fim.estimate_channels(SYSTEM, channels)[name] - np.sqrt(0.8) * channels[name]
    return (error / np.sqrt(0.2 * (abs(channels[name]) ** 2).mean("subcarrier"))).values


@pytest.mark.parametrize("use", [fim.estimate_channels, *BASELINES])
@pytest.mark.parametrize("channels", [*LABELLED.values(), UNLABELLED])
def test_the_last_bits_of_the_channels_change_no_random_number(use, channels):
    nudged = channels.copy(data={name: x.values * (1 + 1e-15) for name, x in channels.items()})
    assert (nudged.direct_gain != channels.direct_gain).all()
    xr.testing.assert_allclose(use(SYSTEM, nudged), use(SYSTEM, channels), rtol=1e-6, atol=1e-20)


def test_the_last_bits_of_a_label_change_no_random_number():
    timed = LABELLED["timed"]
    nudged = timed.assign_coords(draw=timed.draw * (1 + 1e-15))
    np.testing.assert_array_equal(unit_error(nudged), unit_error(timed))


@pytest.mark.parametrize("use", [fim.estimate_channels, fim.random_allocation])
@pytest.mark.parametrize("channels", LABELLED.values())
@pytest.mark.parametrize("some", [[4, 1], 3])
def test_any_selection_of_labelled_draws_keeps_its_random_numbers(use, channels, some):
    part, whole = use(SYSTEM, channels.isel(draw=some)), use(SYSTEM, channels)
    xr.testing.assert_allclose(part.squeeze(), whole.isel(draw=some).squeeze(), atol=1e-20)


def test_the_baselines_share_their_surfaces_however_the_draws_are_chunked(monkeypatch):
    expected = fim.random_allocation(SYSTEM, UNLABELLED)[["height", "scattering"]]
    monkeypatch.setattr(datasets, "bytes_per_draw", lambda *_: 1.5e8)
    for method in BASELINES:
        xr.testing.assert_allclose(method(SYSTEM, UNLABELLED)[["height", "scattering"]], expected)


def test_other_seeds_and_repeated_labels_have_random_numbers_of_their_own():
    other = fim.draw_channels(SYSTEM, 6, seed=5)
    for each in ([CHANNELS, other], [xr.concat([CHANNELS, other], "draw")]):
        heights = [fim.random_surfaces(SYSTEM, channels).height for channels in each]
        assert len(np.unique(heights)) == 12 * SYSTEM.antennas
        assert len(np.unique(np.round([unit_error(channels) for channels in each], 9))) == 12 * 64


def test_the_error_is_independent_of_the_gains_of_other_links_and_of_other_draws():
    channels = fim.draw_channels(SYSTEM, 300)
    error = unit_error(channels).ravel()
    gain = channels.ris_user.values.ravel()
    for other in (gain / abs(gain), unit_error(channels, "direct_gain").ravel(), error[64:]):
        product = error[: len(other)] * other.conj()
        assert abs(product.mean()) < 4 / np.sqrt(len(other))  # Each product has variance 1.


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"protocol": "fresh"},
        *({"change": change} for change in ("channel", "geometry", "drift", "held_out")),
        {"channels": LABELLED["named"]},
        {"channels": UNLABELLED},
    ],
)
def test_an_agent_is_scored_on_the_estimate_that_its_policy_and_its_optimum_see(settings):
    training = fim.Training(episodes=4, score_draws=3, **settings)
    environment = Environment(SYSTEM, training)
    each = [environment.draws.dataset(seed, 4) for seed in (2, 7)]
    estimates = [fim.estimate_channels(SYSTEM, channels) for channels in each]
    seen = environment.channels([2, 7], 3, scoring=True)[0].ris_user
    np.testing.assert_allclose(seen, np.concatenate([x.ris_user for x in estimates]), rtol=1e-6)
    if "change" not in settings:
        best = fim.evaluate(SYSTEM, each[1], fim.solve(SYSTEM, estimates[1])).energy_efficiency
        found = optimum(SYSTEM, training, [2, 7]).optimum.sel(seed=7)
        np.testing.assert_allclose(found, best.mean(), rtol=1e-4)


@pytest.mark.parametrize("settings", [{"protocol": "fresh"}, {"change": "drift"}])
def test_each_episode_and_seed_of_training_has_an_error_of_its_own(settings):
    environment = Environment(SYSTEM, fim.Training(episodes=4, score_draws=1, **settings))
    pairs = [environment.channels([0, 1], episode) for episode in range(4)]
    if "protocol" in settings:
        pairs.append(environment.channels([0, 1], 0, scoring=True))
    errors = torch.cat([seen.ris_user - 0.8**0.5 * truth.ris_user for seen, truth in pairs])
    assert torch.pdist(errors.angle().flatten(1)).min() > 1
