"""The losses and the update, against torch's own tools, finite differences and the real task."""

from copy import deepcopy

import pytest
import torch
from test_own_agent import META_TD3
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import fim_lib as fim
from fim_lib.learning.agent import Adam, Agent, learnable
from fim_lib.learning.losses import Batch

OBSERVATION, ACTION, BATCH = 5, 3, 8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_batch():
    shapes = [(OBSERVATION,), (ACTION,), (), (OBSERVATION,), (ACTION,)]
    return Batch(*(torch.randn(BATCH, *shape, dtype=torch.float64) for shape in shapes))


def make_agent(**settings):
    return Agent(fim.Training(hidden=7, **settings), OBSERVATION, ACTION).double()


def test_the_log_probability_is_that_of_a_squashed_gaussian():
    actor, batch = make_agent().actor, random_batch()
    mean, log_std = actor.network(batch.observation).chunk(2, -1)
    action, log_probability, _ = actor(batch.observation, batch.noise)
    policy = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
    torch.testing.assert_close(log_probability, policy.log_prob(action).sum(-1), atol=1e-4, rtol=0)


def test_centring_takes_out_the_value_of_each_channel_and_not_just_their_mean():
    """Two channels, worth 0 and 100. No step leaves its channel, so neither value may come back."""
    batch, channel = random_batch(), (torch.arange(BATCH) % 2).double()[:, None]
    batch = batch._replace(observation=channel, next_observation=channel + 0.01)

    def target(**settings):
        return fim.losses.td_target(make_agent(**settings), batch, lambda s: 100 * s[:, 0])

    torch.testing.assert_close(target(), batch.reward + 0.99)
    torch.testing.assert_close(target(centring=False), batch.reward + 0.99 + 99 * channel[:, 0])


def test_adam_takes_the_steps_of_torchs_optimiser():
    ours = torch.nn.Linear(3, 2).double()
    theirs = deepcopy(ours)
    adam, optimiser = Adam(learnable(ours), 0.1), torch.optim.Adam(theirs.parameters(), 0.1)
    for _ in range(5):
        for parameter in theirs.parameters():
            parameter.grad = torch.randn_like(parameter)
        adam.descend(learnable(ours), [parameter.grad for parameter in theirs.parameters()])
        optimiser.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", ["meta_sac", "meta_ddpg"])
def test_the_meta_gradient_matches_finite_differences(name):
    agent = make_agent(agent=name, actor_learning_rate=2.0, initial_temperature=0.3)
    for parameter in agent.critics.parameters():
        parameter.data.normal_(0, 0.3)
    batches = random_batch(), random_batch()
    start, eta = deepcopy(agent.state_dict()), list(agent.meta_critic.parameters())

    def meta_loss(step):
        agent.load_state_dict(start)
        moved = torch.nn.utils.parameters_to_vector(eta) + step
        torch.nn.utils.vector_to_parameters(moved, eta)
        return agent.update_actor(*batches)[1].item()

    meta_loss(0)
    # After one step, Adam's mean is a tenth of the gradient.
    gradient = 10 * torch.nn.utils.parameters_to_vector(agent.meta_adam.means)
    for step in 1e-7 * torch.randn(3, len(gradient), dtype=torch.float64):
        difference = (meta_loss(step) - meta_loss(-step)) / 2
        assert float(gradient @ step) == pytest.approx(difference, rel=1e-4, abs=0)


@pytest.mark.filterwarnings("error:training runs")
@pytest.mark.parametrize("agent", ["sac", "meta_sac", "ddpg", "meta_ddpg", "meta_td3"])
def test_each_agent_improves_in_the_real_environment(agent):
    """The control has the same first weights, and takes no gradient step."""
    system = fim.System(users_transmit=1, users_reflect=0, subcarriers=2, ris_elements=2)
    settings = META_TD3 if agent == "meta_td3" else {"agent": agent}
    settings = settings | {"seeds": [0, 1], "scores": 1, "device": "cpu"}
    settings |= {
        "initial_temperature": 0.003
    }  # The default explores for longer than this run lasts.
    rates = {"actor_learning_rate": 3e-4, "critic_learning_rate": 3e-3, "action_gain": 3}
    learned = fim.train(system, **settings, **rates, episodes=100, updates_per_episode=4).history
    control = fim.train(system, **settings, episodes=1, updates_per_episode=0).history
    after, before = (float((x.score / x.optimum).mean()) for x in (learned, control))
    assert after > before + (1 - before) / 3
