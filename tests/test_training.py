"""`train` from end to end, at a tiny size."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import xarray as xr

import fim_lib as fim
from fim_lib.learning.algorithm import Trainer
from fim_lib.learning.environment import Environment
from fim_lib.learning.policy import Policy
from fim_lib.learning.replay import Replay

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


def trainer(training, seeds=(0, 1), device="cpu", system=SYSTEM):
    return Trainer(system, training, seeds, [1e-3] * len(seeds), torch.device(device))


def finish(one):
    while not one.finished:
        one.episode()
    return one.results()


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
    system, training = SYSTEM.replace(**changes), fim.Training(actions="polar")
    environment = Environment(system, training)
    channels = environment.channels(range(50), 0)[0]
    start = environment.observe(idle := environment.start(channels))
    torch.manual_seed(0)
    link = environment.apply(idle, torch.randn(50, environment.action_size).clamp(-1, 1))
    observation, metrics = environment.observe(link), link.metrics()
    assert (metrics.violation[:, 1:] <= 1e-4).all()
    assert start.shape == observation.shape == (50, 128 + 128 + 128 + 16 + 1)
    assert 0.1 < observation.std() < 2


def test_raw_entries_of_the_surface_are_never_feasible():
    history = train(episodes=20, actions="as_printed").history
    assert (history.violated.sel(constraint="scattering") == 1).all()


def test_free_actions_leave_3b_to_3d_to_the_agent_and_the_history_counts_each():
    history = train(episodes=20, updates_per_episode=0, exploration_noise=3).history
    failed = history.violated.mean(["seed", "episode"]).to_series()
    assert list(failed.index[failed > 0]) == ["sic", "users_per_subcarrier", "power"]
    assert (history.violated.max("constraint") <= 1 - history.feasible + 1e-6).all()
    weights = history.reward_weight.isel(episode=-1).sel(term=list(failed.index[:3]))
    assert (weights > 0).all() and weights.sum() == pytest.approx(1)


@pytest.mark.parametrize(("recency", "newest_eighth"), [(1, 1 / 8), (3, 1 / 2)])
def test_replay_favours_new_steps_by_its_recency(recency, newest_eighth):
    training = fim.Training(episodes=80, steps_per_episode=1, recency=recency)
    rows = Replay(training, 1, (1, 1, 6), "cpu").locate((torch.arange(8000.0) + 0.5) / 8000, 80)
    assert len(rows.unique()) == 80
    assert (rows // 2 >= 70).float().mean() == pytest.approx(newest_eighth)


def test_replay_keeps_the_newest_steps_with_their_successors():
    training = fim.Training(episodes=9, steps_per_episode=2, replay_capacity=4)
    replay = Replay(training, 2, (1, 1, 6), "cpu")
    for episode in range(3):
        labels = 100 * torch.arange(2.0)[:, None] + 10 * episode + torch.arange(3.0)
        taken = labels[:, :2]
        earned = torch.stack([taken, taken], -1)
        replay.store(episode, labels[..., None], -taken[..., None], torch.zeros(2, 2, 6), earned)
    rows = replay.locate(torch.linspace(0, 0.999, 40), 3)
    for memory, kept in zip(replay.memory, [{10, 11, 20, 21}, {110, 111, 120, 121}], strict=True):
        observation, action, _, reward, following = (x[:, 0] for x in replay.read(memory, rows))
        assert set(observation.tolist()) == kept and action.equal(-observation)
        assert reward.equal(observation) and following.equal(observation + 1)


def test_a_run_and_its_policy_survive_a_file(tmp_path):
    run = train(actions="surfaces")
    fim.save(run, tmp_path / "run.nc")
    again, channels = fim.Run(fim.load(tmp_path / "run.nc")), fim.draw_channels(SYSTEM, 2)
    xr.testing.assert_equal(again.policy(0)(SYSTEM, channels), run.policy(0)(SYSTEM, channels))
    with pytest.raises(ValueError, match="holds no policy.*Study.run"):
        fim.Run(again.history).policy(0)


def test_a_policy_saved_in_format_1_acts_as_it_did():
    """The file is a short run of version 0f774c9, with the allocation that its policy made then."""
    saved = fim.load(Path(__file__).with_name("format_1_run.nc"))
    run = fim.Run(saved)
    allocation = run.policy(0)(run.system, fim.draw_channels(run.system, 3, seed=7))
    for name, values in allocation.items():
        np.testing.assert_allclose(values, saved[name], rtol=1e-4, atol=1e-6)


def test_training_is_the_computation_of_format_1(monkeypatch):
    """The file's run was trained with derivatives written by hand, so they check ours."""

    @torch.no_grad()
    def centred_on_the_batch(agent, batch, value):
        later = value(batch.next_observation)
        return batch.reward + agent.settings.discount * (later - later.mean())

    monkeypatch.setattr(fim.losses, "td_target", centred_on_the_batch)
    saved = fim.Run(fim.load(Path(__file__).with_name("format_1_run.nc")))
    again = fim.train(saved.system, device="cpu", **dict(saved.training)).dataset
    np.testing.assert_allclose(
        again.weights, saved.dataset.weights[:, : again.sizes["parameter"]], atol=2e-5
    )
    for name in ("reward", "score", "critic_loss", "actor_loss", "gradient_ratio", "temperature"):
        np.testing.assert_allclose(again[name], saved.dataset[name], rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"users_transmit": 1, "users_reflect": 3}, "users_transmit=2, not 1"),
        ({"antennas_x": 4, "antennas_z": 1}, "antennas_x=2, not 4"),
        ({"ris": "split"}, "ris='reflect', not 'split'"),
        ({"subcarriers": 2}, "subcarriers=4, not 2"),
        ({"morphing_range_wavelengths": 0}, "morphing_range_wavelengths"),
    ],
)
def test_a_policy_refuses_a_system_that_it_would_misread(changes, message):
    system = SYSTEM.replace(ris="reflect")
    env, other = gym.make("fim_lib/FimNoma-v0", system=system), system.replace(**changes)
    outside = fim.agent_method(lambda _: np.zeros(env.action_space.shape), env)
    ours = Policy(system, fim.Training(), torch.zeros(1))
    for method in (ours, outside):
        with pytest.raises(ValueError, match=message):
            method(other, fim.draw_channels(other))


def test_a_runs_channels_name_their_seed_where_they_are_that_seeds_draws():
    run = train(seeds=[3], episodes=1, protocol="fresh")
    assert run.channels(3).seed == 3
    np.testing.assert_array_equal(
        run.channels(3).ris_user, fim.draw_channels(SYSTEM, 3, 3).ris_user
    )
    assert train(episodes=2, change="channel").channels(0).draw.values.tolist() == [1]


def test_training_uses_one_thread_and_leaves_torch_as_it_was(capsys):
    used, numbers = [], torch.get_rng_state()
    torch.set_num_threads(2)
    try:
        train(reward=lambda link: [used.append(torch.get_num_threads()), link.sum_rate][1])
        assert set(used) == {1} and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert torch.get_rng_state().equal(numbers) and capsys.readouterr().err == ""


def test_a_stack_that_is_updated_in_groups_takes_the_same_steps(monkeypatch):
    monkeypatch.setattr("fim_lib.learning.execution.compile_trace", lambda module, _: module)
    grouped, whole = (
        train(agent="ddpg", seeds=range(10), episodes=2, execution=how).dataset.weights
        for how in ("compiled", "eager")
    )
    np.testing.assert_allclose(grouped, whole, atol=1e-5)


@pytest.mark.parametrize("execution", ["eager", "traced"])
def test_a_checkpoint_changes_no_bit(execution):
    def noisy(agent, batch):
        return fim.losses.critic_loss(agent, batch._replace(reward=torch.randn_like(batch.reward)))

    own = {"agent": "ddpg", "critic_loss": noisy, "execution": execution, "replay_capacity": 6}
    whole, resumed = (trainer(fim.Training(**TINY | own)) for _ in range(2))
    for _ in range(3):
        whole.episode()
    resumed.done = whole.done
    for name, tensor in resumed.state().items():
        tensor.copy_(whole.state()[name])
    xr.testing.assert_equal(finish(whole), finish(resumed))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"episode": 3}, ValueError, "did you mean 'episodes'"),
        ({"agent": "ppo"}, ValueError, "agent"),
        ({"actor_learning_rate": -1}, ValueError, "actor_learning_rate"),
        ({"seeds": [1, 1]}, ValueError, "seeds"),
        ({"seeds": 3}, ValueError, "seeds"),
        ({"agent": "sac", "meta_loss": min}, ValueError, "never use your meta_loss"),
        ({"actor": lambda i, o: torch.nn.Linear(i, 3)}, ValueError, r"actor: .* not \(2, 352\)"),
        ({"actor": torch.nn.Linear}, TypeError, "features"),
        ({"reward": lambda link: link.rate}, ValueError, "reward has shape"),
        ({"observation": lambda link: link.rows}, ValueError, "observation must"),
        ({"channels": fim.draw_channels(SYSTEM.replace(subcarriers=2))}, ValueError, "subcarrier"),
        ({"device": "tpu"}, ValueError, "device"),
        ({"system": fim.System(min_rate=1), "actions": "surfaces"}, ValueError, "min_rate"),
        ({"episodes": 10**6, "seeds": range(500)}, MemoryError, r"would need [\d,.]+ GB"),
    ],
)
def test_bad_requests_are_refused_by_name(settings, error, message):
    with pytest.raises(error, match=message):
        train(**settings)


@pytest.mark.filterwarnings("error:training runs")
@pytest.mark.parametrize(("agent", "execution"), [("meta_sac", "eager"), ("ddpg", "traced")])
def test_an_episode_stays_on_its_device_and_never_reads_a_value_back(agent, execution, monkeypatch):
    """Torch's meta device holds no data, so a stray CPU tensor or an `.item()` raises."""

    class OnMeta(torch.Generator):
        device = torch.device("meta")

        def __new__(cls, _):
            return super().__new__(cls)

    monkeypatch.setattr(torch, "Generator", OnMeta)
    training = fim.Training(agent=agent, execution=execution, **TINY | {"scores": 4})
    one = trainer(training, device="meta", system=SYSTEM.replace(min_rate=1))
    one.episode()
    assert {tensor.device.type for tensor in one.state().values()} == {"meta"}


@needs_gpu
@pytest.mark.parametrize(("changes", "settings"), [({}, {}), *VARIANTS])
def test_cuda_graphs_give_the_plain_episodes_and_updates(changes, settings):
    training, system = fim.Training(**TINY | settings | {"episodes": 8}), SYSTEM.replace(**changes)
    graphed, plain = (
        finish(trainer(training.replace(execution=how), device="cuda", system=system))
        for how in ("auto", "eager")
    )
    assert not plain.diverged.any()
    xr.testing.assert_allclose(graphed, plain, rtol=5e-3, atol=5e-4)


@needs_gpu
@pytest.mark.parametrize("agent", ["meta_sac", "meta_ddpg"])
def test_a_gpu_takes_the_steps_that_a_cpu_takes_from_the_same_numbers(agent):
    training = fim.Training(agent=agent, **TINY | {"episodes": 8})
    cpu, gpu = trainer(training), trainer(training, device="cuda")
    numbers = trainer(training).stack
    gpu.stack.seeded = numbers.seeded
    gpu.stack._draw = lambda *how: numbers._draw(*how).cuda()
    xr.testing.assert_allclose(finish(cpu), finish(gpu), rtol=5e-3, atol=5e-4)


@needs_gpu
def test_replays_of_a_graph_draw_fresh_noise():
    def from_torch(agent, batch):
        return 0 * fim.losses.critic_loss(agent, batch) + torch.randn_like(batch.reward).mean()

    def from_the_batch(agent, batch):
        return 0 * fim.losses.actor_loss(agent, batch) + batch.noise.mean()

    own = {"critic_loss": from_torch, "actor_loss": from_the_batch}
    run = train(device="cuda", agent="sac", seeds=[0, 1], episodes=8, **own).history
    for name in ("critic_loss", "actor_loss", "reward"):
        assert len(np.unique(run[name])) == 16


@needs_gpu
def test_a_gpu_run_goes_on_from_a_checkpoint_and_ignores_a_diverged_neighbour():
    training = fim.Training(**TINY | {"episodes": 12, "actor_learning_rate": 1e-3})
    whole, resumed = (trainer(training, device="cuda") for _ in range(2))
    for _ in range(6):
        whole.episode()
    resumed.done = whole.done
    for name, tensor in resumed.state().items():
        tensor.copy_(whole.state()[name].cpu())
    xr.testing.assert_equal(finish(whole), finish(resumed))
    both = train(device="auto", episodes=12, actor_learning_rate=[1e30, 1e-3], seeds=[1]).dataset
    assert both.diverged.values.tolist() == [[True], [False]]
    np.testing.assert_allclose(resumed.results().weights[1], both.weights[1, 0], atol=1e-4)
