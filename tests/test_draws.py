"""The channels that a run meets, against `draw_channels`."""

import numpy as np
import pytest
import torch

import fim_lib as fim
from fim_lib.learning.draws import Draws
from fim_lib.learning.environment import Environment

SYSTEM = fim.System()


def draws_of(**settings):
    return Draws(SYSTEM, fim.Training(episodes=12, **settings))


def test_the_fresh_protocol_is_scored_on_draws_never_trained_on():
    draws = draws_of(protocol="fresh", score_draws=20)
    scored, trained = draws.scored(0, 0)["ris_user"], draws.trained(0, slice(0, 20))["ris_user"]
    np.testing.assert_array_equal(scored, fim.draw_channels(SYSTEM, 20).ris_user)
    assert not np.isin(trained, scored).any() and len(np.unique(trained)) == trained.size


@pytest.mark.parametrize(("changes", "each"), [(1, 6), (3, 3)])
def test_changes_of_geometry_take_the_next_draw_at_even_intervals(changes, each):
    draws = draws_of(change="geometry", changes=changes)
    met = np.concatenate([draws.trained(5, slice(e, e + 1))["ris_user"] for e in range(12)])
    expected = fim.draw_channels(SYSTEM, changes + 1, 5).ris_user.values
    np.testing.assert_array_equal(met, expected.repeat(each, 0))
    np.testing.assert_array_equal(draws.dataset(5, 12).ris_user[0], expected[-1])


def test_a_change_of_channel_turns_every_phase_and_nothing_else():
    draws = draws_of(change="channel", changes=2)
    first, second, third = (draws.scored(0, episode) for episode in (0, 4, 8))
    for name in first.keys() - {"key"}:
        np.testing.assert_allclose(abs(third[name]), abs(first[name]))
        same = np.isclose(third[name], second[name], atol=0)
        assert not same.any() if np.iscomplexobj(first[name]) else same.all()


def test_a_drifting_run_is_trained_and_scored_along_the_correlated_draws():
    draws = draws_of(change="drift", correlation=0.9)
    path = fim.draw_channels(SYSTEM, 12, 2, correlation=0.9).ris_user
    np.testing.assert_array_equal(draws.trained(2, slice(0, 12))["ris_user"], path)
    np.testing.assert_array_equal(draws.scored(2, 7)["ris_user"][0], path[7])


def test_a_held_out_draw_is_met_only_in_the_second_half():
    environment = Environment(SYSTEM, fim.Training(episodes=12, change="held_out"))
    held = environment.channels([3], 0, scoring=True)[0].ris_user
    met = [environment.channels([3], episode)[0].ris_user for episode in range(12)]
    assert [one.equal(held) for one in met] == [False] * 6 + [True] * 6
    assert len(torch.cat(met).real.unique(dim=0)) == 7


def test_a_traced_run_goes_on_when_its_draws_stop_moving():
    settings = {"agent": "ddpg", "change": "held_out", "episodes": 4, "seeds": [0, 1]}
    traced, eager = (
        fim.train(SYSTEM, execution=x, **settings).history for x in ("traced", "eager")
    )
    np.testing.assert_allclose(traced.sum_rate, eager.sum_rate, rtol=1e-3)


@pytest.mark.parametrize("episode", [0, 63, 64, 130])
def test_episodes_drawn_together_are_those_drawn_one_by_one(episode):
    environment = Environment(SYSTEM, fim.Training(protocol="fresh"))
    together = environment.channels([4, 9], episode)[0].ris_user
    alone = [environment.draws.trained(s, slice(episode, episode + 1))["ris_user"] for s in (4, 9)]
    np.testing.assert_allclose(together, np.concatenate(alone), rtol=1e-6)
