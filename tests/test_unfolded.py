"""The unfolded policy."""

import numpy as np
import pytest
import xarray as xr
from test_solve import AWKWARD, DEFAULT, solved

import fim_lib as fim
from fim_lib.learning.runs import training_run
from fim_lib.learning.settings import Training
from fim_lib.learning.unfolded import UnfoldedPolicy, initial_weights

SHORT = {"agent": "unfolded", "episodes": 10, "batch_size": 4, "scores": 2, "score_draws": 2}


@pytest.fixture(scope="module")
def policy():
    return fim.train(DEFAULT, agent="unfolded", episodes=1000, scores=1, score_draws=4).policy(0)


def test_it_learns_and_nears_the_optimum_on_unseen_draws(policy):
    channels = fim.draw_channels(DEFAULT, 200, seed=11)
    learned = solved(DEFAULT, channels, policy).mean()
    assert learned > solved(DEFAULT, channels, UnfoldedPolicy(initial_weights(0))).mean()
    assert learned > 0.97 * solved(DEFAULT, channels).mean()


@pytest.mark.parametrize(
    "changes", [*AWKWARD[:4], {"ris_elements": 32}, {"users_reflect": 7}, {"group_size": 2}]
)
def test_it_transfers_without_retraining(policy, changes):
    system = DEFAULT.replace(**changes)
    channels = fim.draw_channels(system, 8, seed=12)
    assert solved(system, channels, policy).mean() > 0.95 * solved(system, channels).mean()


@pytest.mark.parametrize("changes", [*AWKWARD, {"estimation_error": 0.1, "ris": "reflect"}])
def test_it_trains_and_stays_feasible_on_awkward_systems(changes):
    system = DEFAULT.replace(**changes)
    run = fim.train(system, **SHORT)
    assert run.history.feasible.all() and not run.history.diverged.any()
    assert (solved(system, 0 * fim.draw_channels(system, 2), run.policy(0)) == 0).all()


def test_relabelling_users_subcarriers_and_elements_changes_nothing(policy):
    channels = fim.draw_channels(DEFAULT, 8)
    shuffled = channels.isel(user=[1, 0, 3, 2], subcarrier=[2, 0, 3, 1], element=[3, 1, 0, 2])
    np.testing.assert_allclose(solved(DEFAULT, shuffled, policy), solved(DEFAULT, channels, policy))


def test_a_run_depends_on_its_seed_alone_and_resumes_exactly():
    stack = fim.train(DEFAULT, seeds=[3, 4], **SHORT).dataset.sel(seed=4)
    checkpoint = {}
    for _ in range(6):
        checkpoint = training_run(DEFAULT, Training(**SHORT), [4], "cpu", checkpoint, bool)
    (resumed,) = training_run(DEFAULT, Training(**SHORT), [4], "cpu", checkpoint, lambda _: False)
    xr.testing.assert_equal(resumed.assign_coords(seed=4), stack[list(resumed.data_vars)])
    assert (resumed.weights != initial_weights(4).numpy()).any()


def test_problems_without_the_closed_form_are_refused_by_name(policy):
    with pytest.raises(ValueError, match="min_rate"):
        fim.train(DEFAULT.replace(min_rate=1), **SHORT)
    with pytest.raises(ValueError, match="sdma"):
        policy(DEFAULT.replace(access="sdma"), fim.draw_channels(DEFAULT))
    with pytest.raises(ValueError, match="fresh"):
        fim.train(DEFAULT, protocol="fixed", **SHORT)
