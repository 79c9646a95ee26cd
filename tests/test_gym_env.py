"""The Gymnasium environment, against Gymnasium's and Stable-Baselines3's own expectations."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from stable_baselines3 import PPO
from stable_baselines3.common import env_checker, env_util
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import fim_lib as fim

ID = "fim_lib/FimNoma-v0"
SETTINGS = [
    {},
    {"reward": "as_printed", "actions": "as_printed", "protocol": "fresh"},
    {"reward": "fixed", "actions": "surfaces", "system": fim.System(ris="none")},
    {"protocol": "fresh", "system": fim.System(min_rate=1, estimation_error=0.1, group_size=2)},
]


def actions(env, steps):
    return np.random.default_rng(0).uniform(-1, 1, (steps, *env.action_space.shape))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", SETTINGS)
def test_both_checkers_pass_without_a_warning(settings):
    check_env(gym.make(ID, **settings).unwrapped)
    env_checker.check_env(gym.make(ID, **settings))


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_stable_baselines_makes_its_own_vector_from_the_name():
    assert env_util.make_vec_env(ID, n_envs=2, seed=0).reset().shape[0] == 2


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_native_vector_equals_separate_environments(settings):
    native = gym.make_vec(ID, 3, steps_per_episode=2, **settings)
    separate = gym.make_vec(ID, 3, "sync", steps_per_episode=2, **settings)
    assert not isinstance(native, gym.vector.SyncVectorEnv)
    assert data_equivalence(native.reset(seed=5), separate.reset(seed=5))
    for action in actions(native, 7):
        (*ours, info), (*theirs, expected) = native.step(action), separate.step(action)
        for mine, other in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(mine, other, rtol=2e-3, atol=1e-4)
        assert set(info) == set(expected)


def test_a_seeded_reset_clears_the_averages_and_a_plain_one_keeps_them():
    env = gym.make(ID, reward="as_printed", actions="as_printed")

    def episode(steps, **seed):
        env.reset(**seed)
        infos = [env.step(action)[4] for action in steps]
        return [[list(info[key].values())[:5] for info in infos] for key in ("terms", "weights")]

    first, second = np.split(actions(env, 6), 2)
    terms, weights = episode(first, seed=1)
    later_terms, later_weights = episode(second)
    inverse = 1 / (np.abs(terms + later_terms).cumsum(0) / np.arange(1, 7)[:, None] + 1e-6)
    expected = inverse / inverse.sum(1, keepdims=True)  # (6) and (7), over both episodes.
    np.testing.assert_allclose(weights + later_weights, expected, rtol=1e-5)
    assert episode(first, seed=1)[1] == weights


@pytest.mark.parametrize(("protocol", "same"), [("fixed", True), ("fresh", False)])
def test_the_protocol_decides_whether_an_episode_has_a_new_channel(protocol, same):
    env = gym.make(ID, protocol=protocol)
    assert np.array_equal(env.reset(seed=0)[0], env.reset()[0]) == same


@pytest.mark.parametrize("batched", [False, True])
def test_an_agent_scores_in_compare_what_it_earns_in_the_environment(batched):
    system = fim.System(ris_elements=6)
    env = gym.make(ID, system=system, steps_per_episode=3)
    observation, info = env.reset(seed=4)
    weights = np.random.default_rng(0).normal(size=(len(observation), *env.action_space.shape))

    def predict(observation):
        return np.tanh(observation @ weights / 30), None

    channels, truncated = fim.draw_channels(system, 2, seed=info["channel_seed"]), False
    while not truncated:
        observation, _, _, truncated, info = env.step(predict(observation)[0])
    table = fim.compare(system, channels, {"mine": fim.agent_method(predict, env, batched)})
    assert table.energy_efficiency[0, 0] == pytest.approx(info["energy_efficiency"], rel=1e-3)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(predict(observation)[0])


def test_bad_settings_and_actions_are_refused():
    with pytest.raises(TypeError, match="unknown setting 'hidden'"):
        gym.make(ID, hidden=64)
    with pytest.raises(ValueError, match="reward"):
        gym.make(ID, reward="adaptive")
    env = gym.make(ID).unwrapped
    env.reset(seed=0)
    with pytest.raises(ValueError, match="the action has shape"):
        env.step(np.zeros(3))
    with pytest.raises(ValueError, match="NaN"):
        env.step(np.full(env.action_space.shape, np.nan))


def normalised(env):
    env = gym.wrappers.NormalizeObservation(env)
    env.reset(seed=9)
    for action in actions(env, 9):
        env.step(action)
    env.update_running_mean = False
    return env


WRAPPERS = [
    normalised,
    lambda env: gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(3)),
    lambda env: gym.wrappers.TimeLimit(env, 1),
    lambda env: gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(env, 2)),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_method_plays_through_the_wrappers_of_its_environment(wrap):
    env, system = wrap(gym.make(ID)), fim.System()
    observation, truncated = env.reset(seed=4)[0], False
    weights = np.random.default_rng(0).normal(size=(len(observation), *env.action_space.shape))

    def predict(observation):
        return np.tanh(observation @ weights[: observation.shape[-1]] / 30).astype(np.float32)

    while not truncated:
        observation, _, _, truncated, info = env.step(predict(observation))
    if hasattr(env, "obs_rms"):  # As training leaves it.
        env.update_running_mean = True
    methods = {"wrapped": env, "bare": env.unwrapped}
    methods = {name: fim.agent_method(predict, one) for name, one in methods.items()}
    table = fim.compare(system, fim.draw_channels(system, 2, seed=4), methods)
    wrapped, bare = table.energy_efficiency.transpose("scheme", "draw").values[:, 0]
    assert wrapped == pytest.approx(info["energy_efficiency"], rel=1e-3)
    assert bare != pytest.approx(wrapped, rel=1e-2)


def test_vector_wrappers_are_honoured_and_foreign_ones_refused(tmp_path):
    system, channels = fim.System(), fim.draw_channels(fim.System(), 3)
    many = gym.wrappers.vector.TransformAction(gym.make_vec(ID, 2), lambda action: -action)
    wrapped = fim.agent_method(lambda x: x[:, :176], many, batched=True)(system, channels)
    by_hand = fim.agent_method(lambda x: -x[:176], gym.make(ID))(system, channels)
    np.testing.assert_allclose(wrapped.beam, by_hand.beam, atol=1e-4)
    with pytest.raises(TypeError, match="VecNormalize"):
        fim.agent_method(abs, VecNormalize(DummyVecEnv([lambda: gym.make(ID)])))
    with Monitor(gym.make(ID), str(tmp_path)) as env, pytest.raises(TypeError, match="Monitor"):
        fim.agent_method(abs, env)(system, channels)


def test_an_outside_agent_gets_our_budget_channels_and_history():
    def ppo(env, training, seed):
        agent = PPO("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=1, seed=77, device="cpu")
        method = fim.agent_method(lambda x: agent.predict(x, deterministic=True), env)
        made.append((agent, method))
        return agent.learn, method

    made, system = [], fim.System()
    run = fim.train(system, agent=ppo, seeds=[3], episodes=4, steps_per_episode=3, scores=2)
    ((agent, method),), history = made, run.history.sel(seed=3)
    assert agent.num_timesteps == 12  # Left alone, it would finish its second rollout.
    returns = [episode["r"] for episode in agent.ep_info_buffer]
    np.testing.assert_allclose(3 * history.reward, returns, rtol=1e-4, atol=1e-5)
    channels = fim.draw_channels(system, 1, seed=3)
    last = fim.evaluate(system, channels, method(system, channels)).energy_efficiency.item()
    assert history.score_energy_efficiency[-1] == pytest.approx(last, rel=1e-5)
    assert history.score_total_power.min() > 1
    with pytest.raises(ValueError, match="0 of its 5 steps"):
        fim.train(system, agent=lambda *_: (abs, abs), episodes=1)
