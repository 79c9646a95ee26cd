"""A user's losses, networks, reward, observation, channels and model in `train`."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
import xarray as xr
from test_training import SYSTEM, TINY, finish, train, trainer
from torch import nn

import fim_lib as fim
from fim_lib import losses
from fim_lib.learning import execution
from fim_lib.learning.environment import Environment
from fim_lib.model.system import Variable

SMALL = fim.System(users_transmit=1, users_reflect=1, subcarriers=1, ris="none")


def weights(**settings):
    return finish(trainer(fim.Training(**TINY | settings), [0], system=SMALL)).weights.values


@pytest.mark.parametrize("name", ["critic_loss", "actor_loss", "auxiliary_loss", "meta_loss"])
def test_an_edited_loss_changes_the_weights(name):
    ours = getattr(losses, name)
    np.testing.assert_array_equal(weights(**{name: lambda *x: ours(*x)}), weights())
    assert np.abs(weights(**{name: lambda *x: -ours(*x)}) - weights()).max() > 1e-3


@pytest.mark.filterwarnings("error:training runs")
def test_the_compiled_loss_is_the_one_last_defined(monkeypatch):
    def actor_loss(agent, batch):
        action = agent.actor(batch.observation, batch.noise).action
        return losses.actor_loss(agent, batch) + (action - torch.tensor(aim)).square().mean()

    results, before = [], len(execution._compiled)
    for aim in (1.0, -1.0):  # noqa: B007  (The loss reads it, as a notebook's reads a global.)
        settings = {"agent": "ddpg", "hidden": (4,), "actor_loss": actor_loss}
        results.append(weights(execution="compiled", **settings))
        np.testing.assert_allclose(results[-1], weights(execution="eager", **settings), atol=1e-5)
    assert len(execution._compiled) == before + 2
    assert np.abs(results[0] - results[1]).max() > 1e-2


def test_without_a_compiler_the_trace_runs(monkeypatch):
    def missing(*_):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: missing)
    with pytest.warns(UserWarning, match="uncompiled.*no C"):
        found = weights(agent="ddpg", execution="compiled")
    np.testing.assert_allclose(found, weights(agent="ddpg"), atol=1e-5)


@pytest.mark.parametrize(
    "factor", [lambda x: float(x.mean() > 0), lambda x: x.numpy().std(), lambda _: random.random()]
)
def test_a_loss_that_cannot_be_traced_runs_eagerly(factor):
    def loss(agent, batch):
        return losses.actor_loss(agent, batch) + factor(batch.reward)

    with pytest.warns(UserWarning, match="runs eagerly"):
        found = weights(agent="ddpg", actor_loss=loss, execution="compiled")
    np.testing.assert_allclose(found, weights(agent="ddpg"), atol=1e-5)


def td3_critic_loss(agent, batch):
    """The smaller of the twin targets, at the target actor's action plus clipped noise."""

    def value(observation):
        action = agent.target_actor(observation).action
        smoothed = (action + (0.2 * batch.noise).clamp(-0.5, 0.5)).clamp(-1, 1)
        return agent.target_critics(observation, smoothed).amin(0)

    target = losses.td_target(agent, batch, value)
    return (agent.critics(batch.observation, batch.action) - target).square().mean()


def td3_actor_loss(agent, batch):
    """The actor climbs the first critic alone."""
    action, _, mean = agent.actor(batch.observation)
    saturation = agent.settings.saturation_penalty * mean.square().sum(-1)
    return (saturation - agent.critics(batch.observation, action)[0]).mean()


META_TD3 = {"agent": "meta_ddpg", "critic_count": 2, "actor_delay": 2}
META_TD3 |= {"critic_loss": td3_critic_loss, "actor_loss": td3_actor_loss}


def test_meta_td3_has_twin_critics_and_a_delayed_actor():
    one = trainer(fim.Training(**META_TD3 | TINY), [0], system=SMALL)
    history, state = finish(one), one.state()
    assert state["critic_adam.steps"] == 12 and history.gradient_ratio.all()
    assert state["actor_adam.steps"] == state["meta_adam.steps"] == 6
    assert state["meta_adam.means.0"].any()
    assert not state["critics.0.bias"].equal(state["critics.1.bias"])


class Branching(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Dropout(0.1))
        self.head = nn.Linear(8, outputs)

    def forward(self, observation):
        return self.head(self.features(observation if observation.sum() > 0 else -observation))


class Bilinear(nn.Module):
    def __init__(self, observation_size, action_size):
        super().__init__()
        self.form = nn.Bilinear(observation_size, action_size, 1)

    def forward(self, observation, action):
        return self.form(observation, action)


def sequential(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, outputs))


def gains(link):
    return link.rows.abs().square().sum(-1).log1p().flatten(1)


@pytest.mark.parametrize(("actor", "how"), [(sequential, "traced"), (Branching, "eager")])
def test_own_networks_train_and_come_back_from_a_file_when_passed(actor, how, tmp_path):
    own = {"actor": actor, "observation": gains, "critic": Bilinear}
    run = train(seeds=[0, 1], meta_critic=nn.Linear(8, 1), execution=how, **own)
    channels = run.channels(1)
    allocation = run.policy(1)(SYSTEM, channels)
    efficiency = fim.evaluate(SYSTEM, channels, allocation).energy_efficiency.item()
    assert run.history.score_energy_efficiency[1, -1] == pytest.approx(efficiency, rel=1e-3)
    fim.save(run, tmp_path / "run.nc")
    saved = fim.load(tmp_path / "run.nc")
    again = fim.Run(saved, actor=actor, observation=gains).policy(1)
    xr.testing.assert_equal(again(SYSTEM, channels), allocation)
    with pytest.raises(ValueError, match=rf"your actor \({actor.__name__}\).*actor=\.\.\."):
        fim.Run(saved, observation=gains).policy(1)(SYSTEM, channels)
    with pytest.raises(ValueError, match="actor: it has"):
        other = fim.Run(saved, actor=nn.Linear, observation=gains)
        other.policy(1)(SYSTEM, channels)


def test_an_own_reward_is_earned_and_learned_from():
    def thrifty(link):
        return -link.total_power

    history = train(reward=thrifty).history
    np.testing.assert_allclose(history.reward, -history.total_power, rtol=1e-5)
    assert (weights(reward=thrifty) != weights()).any()
    env = gym.make("fim_lib/FimNoma-v0", reward=thrifty, observation=gains)
    assert env.reset(seed=0)[0].shape == (16,)
    _, reward, *_, info = env.step(env.action_space.sample())
    assert reward == pytest.approx(-info["total_power"])


def test_own_channels_are_taken_in_turn_at_their_own_scale():
    channels, seen = fim.draw_channels(SYSTEM, 3, seed=5), []
    channels["ris_user"] = 1e3 * channels.ris_user

    def reward(link):
        seen.append(link.ris_user[:, 0].numpy().copy())
        return link.sum_rate

    run = train(channels=channels, reward=reward, seeds=[0, 1], score_draws=2)
    np.testing.assert_allclose(np.stack(seen)[:, 1], channels.ris_user[[0, 1, 2, 0]], rtol=1e-6)
    scored = channels.isel(draw=[0, 1])
    best = fim.evaluate(SYSTEM, scored, fim.solve(SYSTEM, scored)).energy_efficiency.mean()
    np.testing.assert_allclose(run.history.optimum, [best] * 2)
    first = gym.make("fim_lib/FimNoma-v0", channels=channels).reset(seed=0)[0]
    assert 0.1 < first[256:384].std() < 0.5  # h
    without = fim.Run(run.dataset)
    xr.testing.assert_equal(without.policy(0)(SYSTEM, scored), run.policy(0)(SYSTEM, scored))
    with pytest.raises(ValueError, match="your channels"):
        without.channels(0)


class Jamming(fim.System):
    """A further beam that costs power and adds noise, a share of it, and a limit on it."""

    limit_w: float = 0.01

    def variables(self):
        beam = Variable(("subcarrier", "antenna"), beam=True)
        return {"jam": beam, "share": Variable(("user",), 0.2, 0.6)}

    def jamming(self, link):
        return link.allocation.jam.abs().square().sum(-1)

    def noise(self, link):
        return 1 + link.allocation.share[..., None] * self.jamming(link)[..., None, :]

    def radiated(self, link):
        return super().radiated(link) + self.jamming(link)

    def constraints(self, link):
        return super().constraints(link) | {"jamming": self.jamming(link) / self.limit_w - 1}

    def objective_value(self, link):
        return link.sum_rate / link.total_power**2


JAMMING = Jamming(**dict(SMALL), limit_w=0.1)


@pytest.mark.filterwarnings("error:training runs")
def test_training_follows_a_subclass(tmp_path):
    run = train(JAMMING, execution="traced")
    assert Environment(JAMMING, run.training).action_size == 24 + 8 + 1 + 2
    assert list(run.history.term.values[[0, -1]]) == ["objective", "jamming"]
    assert run.history.reward_weight.sel(term="jamming")[0, -1] > 0
    channels = run.channels(0)
    metrics = fim.evaluate(JAMMING, channels, run.policy(0)(JAMMING, channels))
    assert metrics.feasible.item() and metrics.objective.item() > 0
    assert run.history.score[0, -1] == pytest.approx(metrics.objective.item(), rel=1e-3)

    fim.save(run, tmp_path / "run.nc")
    saved = fim.load(tmp_path / "run.nc")
    assert fim.Run(saved, system=Jamming).system == JAMMING
    for given in (None, SMALL):
        with pytest.raises(ValueError, match="trained on a Jamming.*system=Jamming"):
            fim.Run(saved, given).policy(0)
    with pytest.raises(ValueError, match="variables"):
        run.policy(0)(SMALL, channels)
    with pytest.raises(ValueError, match="closed form"):
        train(JAMMING, actions="surfaces")


@pytest.mark.parametrize("objective", ["sum_rate", "transmit_power"])
def test_rewards_scores_and_the_optimum_follow_the_objective(objective):
    system = SMALL.replace(objective=objective, min_rate=1e-6 * (objective != "sum_rate"))
    run = train(system)
    channels, history = run.channels(0), run.history.sel(seed=0)
    for name, method in (("score", run.policy(0)), ("optimum", fim.solve)):
        metrics = fim.evaluate(system, channels, method(system, channels))
        expected = metrics[objective].where(metrics.feasible, system.goal.infeasible).item()
        assert history[name].values.flat[-1] == pytest.approx(expected, rel=1e-3)
        assert history[name].units == system.goal.units
    env = gym.make("fim_lib/FimNoma-v0", system=system)
    env.reset(seed=0), env.action_space.seed(0)
    steps = [env.step(env.action_space.sample() / 2 + 0.5) for _ in range(10)]
    reward, value = np.array([(s[1], s[4]["objective"]) for s in steps if s[4]["feasible"]]).T
    assert len(reward) > 2
    np.testing.assert_array_equal(
        reward.argsort(), (-value if system.goal.minimise else value).argsort()
    )
