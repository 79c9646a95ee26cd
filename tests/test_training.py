"""`train` from end to end, at a tiny size."""

import math

import numpy as np
import pytest
import torch
import xarray as xr

import fim_lib as fim
from fim_lib.learning.algorithm import Trainer
from fim_lib.learning.environment import Environment, episode_channels, protocol_arrays
from fim_lib.learning.replay import Replay
from fim_lib.store.jobs import advance

TINY = {"episodes": 4, "steps_per_episode": 3, "updates_per_episode": 3, "hidden": 16}
TINY |= {"scores": 2, "score_draws": 3}
SYSTEM = fim.System()
VARIANTS = [
    ({}, {"reward": "as_printed", "actions": "as_printed"}),
    ({}, {"reward": "fixed", "actions": "surfaces", "agent": "ddpg"}),
    ({}, {"change": "channel"}),
    ({"ris": "none", "morphing_range_wavelengths": 0}, {}),
    ({"antennas_x": 3, "users_transmit": 1, "ris_elements": 7, "ris": "split"}, {}),
    ({"group_size": 2, "access": "sdma"}, {}),
    ({"estimation_error": 0.1, "morphing_power_w": 0.01}, {"protocol": "fresh"}),
    ({"phase_bits": 2, "coupled_phases": True}, {"actions": "surfaces"}),
    ({"min_rate": 1, "power_budget": "total", "sic_residual": 0.1}, {"agent": "sac"}),
]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def train(system=SYSTEM, device="cpu", **settings):
    return fim.train(system, device=device, **TINY | settings)


@pytest.mark.parametrize("agent", ["meta_sac", "meta_ddpg"])
@pytest.mark.parametrize("protocol", ["fixed", "fresh"])
def test_a_run_depends_on_its_own_seed_alone(agent, protocol):
    alone = train(agent=agent, protocol=protocol, seeds=[5]).dataset
    stacked = train(agent=agent, protocol=protocol, seeds=[1, 5, 2]).dataset
    xr.testing.assert_allclose(alone, stacked.sel(seed=[5]))
    xr.testing.assert_equal(alone.weights, stacked.weights.sel(seed=[5]))
    assert not np.allclose(stacked.reward.sel(seed=1), stacked.reward.sel(seed=5))


def test_a_diverged_run_fails_alone_and_stays_in_the_statistics():
    both = train(actor_learning_rate=[1e30, 1e-4], seeds=[0, 1])
    broken, healthy = (both.dataset.isel(actor_learning_rate=i, drop=True) for i in (0, 1))
    xr.testing.assert_equal(healthy, train(seeds=[0, 1]).dataset)
    assert broken.diverged.all() and not healthy.diverged.any()
    for name in ("score", "energy_efficiency", "feasible"):
        assert (broken[name][:, -1] == 0).all()
    with pytest.raises(ValueError, match="diverged"):
        both.policy(0, actor_learning_rate=1e30)


@pytest.mark.parametrize(("changes", "settings"), VARIANTS)
def test_the_last_score_is_what_the_policy_gets_from_evaluate(changes, settings):
    system = SYSTEM.replace(**changes)
    run = train(system, seeds=[0, 3], **settings)
    channels = run.channels(3)
    metrics = fim.evaluate(system, channels, run.policy(3)(system, channels))
    last = run.history.sel(seed=3).isel(scored_episode=-1)
    assert not last.diverged
    assert last.score_energy_efficiency == pytest.approx(
        metrics.energy_efficiency.values.mean(), rel=1e-3
    )
    assert last.score_feasible == pytest.approx(metrics.feasible.values.mean())


@pytest.mark.parametrize("changes", [{}, {"access": "oma", "ris": "reflect"}, {"group_size": 2}])
def test_polar_actions_can_fail_only_3b(changes):
    system, training = SYSTEM.replace(**changes), fim.Training()
    environment = Environment(system, training)
    start = environment.reset(*episode_channels(system, training, range(50), 0))
    torch.manual_seed(0)
    action = torch.randn(50, environment.action_size).clamp(-1, 1)
    observation, metrics, _ = environment.step(action)
    assert (metrics.violation[:, 1:] <= 1e-4).all()
    assert start.shape == observation.shape == (50, 128 + 128 + 128 + 16 + 1)
    assert 0.1 < observation.std() < 2


def test_the_fresh_protocol_is_scored_on_draws_never_trained_on():
    training = fim.Training(protocol="fresh", score_draws=20)
    scored = protocol_arrays(SYSTEM, training, 0, 0, scoring=True)["ris_user"]
    trained = np.stack([protocol_arrays(SYSTEM, training, 0, e)["ris_user"] for e in range(20)])
    np.testing.assert_array_equal(scored, fim.draw_channels(SYSTEM, 20).ris_user)
    assert not np.isin(trained, scored).any() and len(np.unique(trained)) == trained.size


def test_replay_keeps_the_newest_steps_with_their_successors():
    training = fim.Training(episodes=9, steps_per_episode=2, replay_capacity=4)
    replay = Replay(training, 2, 1, 1, torch.zeros(()))
    for episode in range(3):
        labels = 100 * torch.arange(2.0)[:, None] + 10 * episode + torch.arange(3.0)
        taken = labels[:, :2]
        replay.store(episode, labels[..., None], -taken[..., None], torch.zeros(2, 2, 6), taken)
    rows = replay.locate(torch.linspace(0, 0.999, 40).expand(2, -1), 3)
    observation, action = (x[..., 0] for x in replay.steps(rows))
    assert [set(run.tolist()) for run in observation] == [{10, 11, 20, 21}, {110, 111, 120, 121}]
    assert action.equal(-observation) and replay.outcomes(rows)[1].equal(observation)
    assert replay.steps(rows + 1)[0][..., 0].equal(observation + 1)


def test_a_run_and_its_policy_survive_a_file(tmp_path):
    run = train(actions="surfaces")
    fim.save(run, tmp_path / "run.nc")
    again, channels = fim.Run(fim.load(tmp_path / "run.nc")), fim.draw_channels(SYSTEM, 2)
    xr.testing.assert_equal(again.policy(0)(SYSTEM, channels), run.policy(0)(SYSTEM, channels))
    with pytest.raises(ValueError, match="subcarriers"):
        again.policy(0)(SYSTEM.replace(subcarriers=2), channels)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"episode": 3}, ValueError, "did you mean 'episodes'"),
        ({"agent": "ppo"}, ValueError, "agent"),
        ({"actor_learning_rate": -1}, ValueError, "actor_learning_rate"),
        ({"seeds": [1, 1]}, ValueError, "seeds"),
        ({"seeds": 3}, ValueError, "seeds"),
        ({"device": "tpu"}, ValueError, "device"),
        ({"system": fim.System(min_rate=1), "actions": "surfaces"}, ValueError, "min_rate"),
        ({"episodes": 10**6, "seeds": range(500)}, MemoryError, r"would need [\d,.]+ GB"),
    ],
)
def test_bad_requests_are_refused_by_name(settings, error, message):
    with pytest.raises(error, match=message):
        train(**settings)


@pytest.mark.parametrize("agent", ["meta_sac", "meta_ddpg"])
def test_an_episode_stays_on_its_device_and_never_reads_a_value_back(agent, monkeypatch):
    """Torch's meta device holds no data, so a stray CPU tensor or an `.item()` raises."""

    class OnMeta(torch.Generator):
        device = torch.device("meta")

        def __new__(cls, _):
            return super().__new__(cls)

    monkeypatch.setattr(torch, "Generator", OnMeta)
    training = fim.Training(agent=agent, **TINY | {"scores": 4})
    trainer = Trainer(
        SYSTEM.replace(min_rate=1), training, [0, 1], [1e-4] * 2, torch.device("meta")
    )
    trainer.episode()
    assert {tensor.device.type for tensor in trainer.state().values()} == {"meta"}


@needs_gpu
@pytest.mark.parametrize(("changes", "settings"), [({}, {}), *VARIANTS])
def test_cuda_graphs_give_the_plain_episodes_and_updates(changes, settings):
    training = fim.Training(**TINY | settings | {"episodes": 12})
    graphed, plain = (
        Trainer(SYSTEM.replace(**changes), training, [0, 1], [1e-3] * 2, torch.device("cuda"))
        for _ in range(2)
    )
    plain.update, plain.play = plain.agent.update, plain._play
    for trainer in (graphed, plain):
        while not trainer.finished:
            trainer.episode()
    assert not plain.results().diverged.any()
    xr.testing.assert_allclose(graphed.results(), plain.results(), rtol=1e-3, atol=1e-5)


@needs_gpu
@pytest.mark.parametrize("agent", ["meta_sac", "meta_ddpg"])
def test_a_gpu_takes_the_steps_that_a_cpu_takes_from_the_same_numbers(agent):
    training = fim.Training(agent=agent, **TINY | {"episodes": 8})
    cpu, gpu, twin = (
        Trainer(SYSTEM, training, [0, 1], [1e-3] * 2, torch.device(device))
        for device in ("cpu", "cuda", "cuda")
    )
    with torch.inference_mode():
        for name, tensor in cpu.agent.state().items():
            tensor.copy_(gpu.agent.state()[name])
    cpu._reseed = twin._reseed
    cpu._random = lambda *shape, **kind: twin._random(*shape, **kind).cpu()
    for trainer in (cpu, gpu):
        while not trainer.finished:
            trainer.episode()
    xr.testing.assert_allclose(cpu.results(), gpu.results(), rtol=2e-3, atol=1e-4)


@needs_gpu
def test_a_gpu_run_goes_on_from_a_checkpoint_and_ignores_a_diverged_neighbour():
    training, checkpoint = fim.Training(**TINY | {"episodes": 8}), None
    for _ in range(2):
        checkpoint, _ = advance(SYSTEM, training, [0, 1], "cuda", checkpoint, 0)
    resumed = advance(SYSTEM, training, [0, 1], "cuda", checkpoint, math.inf)[1][1]
    both = train(device="auto", episodes=8, actor_learning_rate=[1e30, 1e-4], seeds=[1]).dataset
    assert both.diverged.values.tolist() == [[True], [False]]
    np.testing.assert_allclose(resumed.weights, both.weights[1, 0], rtol=2e-3, atol=1e-5)
