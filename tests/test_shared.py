"""`networks="shared"`: its features against autograd, its symmetries, and that it learns."""

import numpy as np
import pytest
import torch
import xarray as xr

import fim_lib as fim
from fim_lib.learning.algorithm import Trainer
from fim_lib.learning.shared import element_features, make_environment
from fim_lib.model.metrics import Downlink
from fim_lib.model.tensors import phasor, squared

SYSTEM = fim.System()
TINY = {"networks": "shared", "protocol": "fresh", "episodes": 3, "score_draws": 3, "device": "cpu"}


def efficiency(method, system, channels):
    table = fim.compare(system, channels, {"method": method})
    return table.feasible_energy_efficiency.values[0]


@pytest.fixture(scope="module")
def trained():
    return fim.train(SYSTEM, **TINY | {"episodes": 150, "agent": "sac", "scores": 1}).policy(0)


def test_an_elements_line_up_is_the_slope_of_the_gain_in_its_phase():
    torch.manual_seed(0)
    environment = make_environment(SYSTEM, fim.Training(networks="shared"))
    start = environment.start(environment.channels(range(3), 0)[0])
    link = environment.apply(start, 2 * torch.rand(3, environment.action_size) - 1)
    share = torch.rand(3, 4, 4)
    turn, scattering = torch.zeros(3, 2, 4, requires_grad=True), link.allocation.scattering
    turned = link.allocation._replace(scattering=scattering * phasor(turn)[..., None, None])
    (share * squared(Downlink(SYSTEM, link.channels, turned).rows).sum(-1)).sum().backward()
    # d|r|²/dφ = −2·amplitude·Im(line-up). The features have one more scale for each draw.
    ratio = turn.grad / (
        -2 * scattering[..., 0, 0].abs() * element_features(link, share)[..., 2:4].mT
    )
    assert (ratio > 0).all()
    torch.testing.assert_close(ratio, ratio[:, :1, :1].expand_as(ratio), rtol=2e-2, atol=0)


def test_a_short_run_uses_the_channel_on_draws_that_it_never_saw(trained):
    channels, others = (fim.draw_channels(SYSTEM, 40, seed) for seed in (50, 51))

    def misled(system, channels):
        """Only the surfaces come from the wrong draws, which favours this control."""
        wrong, link = trained(system, others), fim.channel_tensors(system, channels)
        surfaces = [torch.tensor(wrong[name].values) for name in ("height", "scattering")]
        allocation = fim.Allocation(surfaces[0], *[torch.zeros(40, 4, 4, 4)] * 2, surfaces[1])
        environment = make_environment(system, trained.training)
        return fim.allocation_dataset(system, channels, environment.complete(link, allocation))

    right = efficiency(trained, SYSTEM, channels).mean()
    wrong = fim.evaluate(SYSTEM, channels, misled(SYSTEM, channels)).energy_efficiency.mean()
    assert right > 1.05 * wrong


def test_labels_and_a_users_common_phase_do_not_matter(trained):
    channels = fim.draw_channels(SYSTEM, 5, 1).drop_attrs()
    order = {"user": [1, 0, 3, 2], "element": [2, 0, 3, 1], "subcarrier": [3, 1, 0, 2]}
    other = channels.isel(order).assign_coords(channels.coords)
    turn = xr.DataArray(np.exp(1j * np.arange(16).reshape(4, 4)), dims=("user", "subcarrier"))
    other = other.assign(direct_gain=other.direct_gain * turn, ris_user=other.ris_user * turn)
    expected = efficiency(trained, SYSTEM, channels)
    np.testing.assert_allclose(efficiency(trained, SYSTEM, other), expected, rtol=1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {"ris_elements": 16},
        {"users_transmit": 0, "users_reflect": 6},
        {"antennas_x": 3, "subcarriers": 2},
    ],
)
def test_a_policy_beats_random_surfaces_at_other_sizes(trained, changes):
    system = SYSTEM.replace(**changes)
    channels = fim.draw_channels(system, 20, 2)
    learned, random = (efficiency(one, system, channels) for one in (trained, fim.random_surfaces))
    assert learned.mean() > 1.03 * random.mean()


def test_a_policy_refuses_a_system_with_other_parts(trained):
    system = SYSTEM.replace(ris="none")
    with pytest.raises(ValueError, match="parts"):
        trained(system, fim.draw_channels(system))


def test_the_rewards_of_an_episode_add_up_to_what_it_gained():
    training = fim.Training(networks="shared", episodes=1, updates_per_episode=0)
    trainer = Trainer(SYSTEM, training, [0], [1e-3], torch.device("cpu"))
    trainer.episode()
    _, _, terms, earned, _ = trainer.replay.read(trainer.replay.memory[0], torch.arange(10))
    learned = trainer.reward.replayed(terms, *earned.unbind(-1), trainer.reward.weights()[0])
    start = trainer.environment.start(trainer.environment.channels([0], 0)[0])
    first = trainer.environment.complete(start.channels, start.allocation)
    gained = terms[-1, 0] - Downlink(SYSTEM, start.channels, first).metrics().utility
    assert learned.sum() * trainer.reward.unit == pytest.approx(float(gained), abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({"ris": "reflect", "morphing_range_wavelengths": 0}, {"agent": "meta_ddpg"}),
        ({"ris": "none", "objective": "sum_rate"}, {"actions": "matched"}),
        ({"estimation_error": 0.1, "phase_bits": 2}, {"protocol": "fixed"}),
    ],
)
def test_the_last_score_is_that_of_the_saved_policy(changes, settings, tmp_path):
    system = SYSTEM.replace(**changes)
    fim.save(fim.train(system, **TINY | settings), tmp_path / "run.nc")
    run = fim.Run(fim.load(tmp_path / "run.nc"))
    metrics = fim.evaluate(system, run.channels(0), run.policy(0)(system, run.channels(0)))
    last = float(run.history.score_energy_efficiency[0, -1])
    assert last == pytest.approx(float(metrics.energy_efficiency.mean()), rel=1e-3)


def test_defaults_follow_the_networks_and_named_settings_stay():
    named = fim.Training(episodes=7)
    shared = named.replace(networks="shared")
    assert shared == fim.Training(networks="shared", episodes=7) and shared.actions == "surfaces"
    assert shared.replace(networks="flat") == named


@pytest.mark.parametrize(
    ("system", "settings", "message"),
    [
        ({"min_rate": 1}, {}, "min_rate"),
        ({"group_size": 2}, {}, "group_size"),
        ({"ris": "none", "morphing_range_wavelengths": 0}, {}, "nothing to choose"),
        ({}, {"actions": "free"}, "'surfaces' or 'matched'"),
        ({}, {"networks": "flat", "actions": "matched"}, "needs networks='shared'"),
        ({}, {"agent": "unfolded"}, "SAC and DDPG"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(system, settings, message):
    with pytest.raises(ValueError, match=message):
        fim.train(SYSTEM.replace(**system), **TINY | settings)
