"""The hand-written updates against autograd and finite differences, and a toy task."""

import pytest
import torch
from torch.distributions import Normal
from torch.nn.functional import softplus

from fim_lib.learning.agents import Agent, Batch
from fim_lib.learning.networks import Network
from fim_lib.learning.settings import Training

AGENTS = ["sac", "meta_sac", "ddpg", "meta_ddpg"]
OBSERVATION, ACTION, BATCH = 5, 3, 8


@pytest.fixture
def double():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def make_agent(rates, **settings):
    generators = [torch.Generator().manual_seed(seed) for seed in range(len(rates))]
    return Agent(Training(**settings), OBSERVATION, ACTION, rates, generators)


def random_batch(runs):
    shapes = [(OBSERVATION,), (ACTION,), (), (OBSERVATION,), (OBSERVATION,)]
    fields = [torch.randn(runs, BATCH, *shape) for shape in shapes]
    return Batch(*fields, torch.randn(runs, 3, BATCH, ACTION))


def apply(sizes, flat, inputs):
    """One network from its flat row: its outputs and its last hidden layer."""
    network = Network(sizes, flat[None])
    for weight, bias in zip(network.weights, network.biases, strict=True):
        hidden, outputs = inputs, inputs @ weight[0] + bias[0]
        inputs = outputs.relu()
    return outputs, hidden


class PlainAgent:
    """One run of an Agent, written the usual way, with autograd and torch.optim."""

    def __init__(self, agent, run, rate):
        self.agent, self.settings, self.rate = agent, agent.training, rate
        rows = slice(run * agent.twins, (run + 1) * agent.twins)
        self.actor, self.critics = agent.actor.flat[run].clone(), agent.critic.flat[rows].clone()
        self.target_actor, self.target_critics = self.actor.clone(), self.critics.clone()
        self.log_alpha = agent.log_temperature[run, 0].clone()
        self.eta = agent.meta.network.flat[run].clone() if agent.meta else torch.zeros(1)
        rates = self.settings.critic_learning_rate, self.settings.temperature_learning_rate
        self.learned = [self.actor, self.critics, self.log_alpha, self.eta]
        self.adam = {
            id(x): torch.optim.Adam([x.requires_grad_()], lr)
            for x, lr in zip(self.learned, [rate, *rates, 1e-3], strict=True)
        }

    def step(self, parameter, gradient):
        parameter.grad = gradient
        self.adam[id(parameter)].step()

    def policy(self, actor, observation, noise):
        outputs, _ = apply(self.agent.actor.sizes, actor, observation)
        if not self.agent.soft:
            return outputs.tanh(), torch.zeros(len(outputs))
        mean, std = outputs[:, :ACTION], outputs[:, ACTION:].clamp(-20, 2).exp()
        raw = mean + std * noise
        density = Normal(mean, std).log_prob(raw) - (1 - raw.tanh() ** 2 + 1e-6).log()
        return raw.tanh(), density.sum(1)

    def q(self, critics, observation, action):
        inputs = torch.cat([observation, 3 * action], 1)
        return torch.stack([apply(self.agent.critic.sizes, c, inputs)[0][:, 0] for c in critics])

    def j(self, actor, observation, noise):
        action, log_pi = self.policy(actor, observation, noise)
        value = self.q(self.critics, observation, action).amin(0)
        mean = apply(self.agent.actor.sizes, actor, observation)[0][:, :ACTION]
        penalty = self.settings.saturation_penalty * mean.square().sum(1)
        return (self.log_alpha.exp() * log_pi - value + penalty).mean()

    def meta_loss(self, batch, eta):
        """L_meta, ∇J and ∇A."""
        hidden = apply(self.agent.actor.sizes, self.actor, batch.observation)[1]
        auxiliary = softplus(apply(self.agent.meta.network.sizes, eta, hidden)[0]).mean()
        (by_a,) = torch.autograd.grad(auxiliary, self.actor, create_graph=True)
        old = self.actor.detach() - self.rate * self.gradient_of_j(batch)
        before, after = (
            self.j(actor, batch.validation, batch.noise[2])
            for actor in (old, old - self.rate * by_a)
        )
        return (after - before).tanh(), by_a.detach()

    def gradient_of_j(self, batch):
        loss = self.j(self.actor, batch.observation, batch.noise[1])
        return torch.autograd.grad(loss, self.actor)[0]

    def update_critics(self, batch):
        with torch.no_grad():
            lagging = self.settings.sac_target_actor or not self.agent.soft
            actor = self.target_actor if lagging else self.actor
            action, log_pi = self.policy(actor, batch.next_observation, batch.noise[0])
            value = self.q(self.target_critics, batch.next_observation, action).amin(0)
            value -= self.log_alpha.exp() * log_pi
            target = batch.reward + 0.99 * (value - value.mean() * self.settings.centring)
        error = self.q(self.critics, batch.observation, batch.action) - target
        loss = (error**2).mean(1).sum() / 2
        self.step(self.critics, torch.autograd.grad(loss, self.critics)[0])

    def update(self, batch):
        self.update_critics(batch)
        gradient = self.gradient_of_j(batch)
        log_pi = self.policy(self.actor, batch.observation, batch.noise[1])[1].detach()
        if self.agent.meta:
            loss, by_a = self.meta_loss(batch, self.eta)
            self.step(self.eta, torch.autograd.grad(loss, self.eta)[0])
            gradient += by_a
        self.step(self.actor, gradient)
        if self.agent.soft:
            loss = -self.log_alpha * (log_pi.mean() - ACTION)
            self.step(self.log_alpha, torch.autograd.grad(loss, self.log_alpha)[0])
        with torch.no_grad():
            self.target_actor += 0.01 * (self.actor - self.target_actor)
            self.target_critics += 0.01 * (self.critics - self.target_critics)


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize(
    "options", [{"hidden": 7}, {"hidden": (6, 5, 4), "centring": False, "sac_target_actor": True}]
)
def test_stacked_updates_match_autograd(double, name, options):
    torch.manual_seed(0)
    rates = [1e-2, 1e-3]
    agent = make_agent(
        rates, agent=name, critic_learning_rate=1e-2, initial_temperature=0.3, **options
    )
    plain = [PlainAgent(agent, run, rate) for run, rate in enumerate(rates)]
    for _ in range(5):
        batch = random_batch(2)
        agent.update(batch)
        for run, one in enumerate(plain):
            one.update(Batch(*(field[run] for field in batch)))
    fast = [agent.actor.flat, agent.critic.flat, agent.log_temperature[:, 0]]
    fast += [agent.meta.network.flat] if agent.meta else []
    for index, values in enumerate(fast):
        expected = torch.stack([one.learned[index] for one in plain]).view_as(values)
        torch.testing.assert_close(values, expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("name", ["meta_sac", "meta_ddpg"])
def test_the_meta_gradient_matches_finite_differences(double, name):
    torch.manual_seed(1)
    agent = make_agent([2.0], agent=name, hidden=7, initial_temperature=0.3)
    agent.critic.flat.normal_(0, 0.3)
    agent.target_critic.flat.copy_(agent.critic.flat)
    plain, batch = PlainAgent(agent, 0, 2.0), random_batch(1)
    agent.update(batch)
    batch = Batch(*(field[0] for field in batch))
    plain.update_critics(batch)
    for _ in range(3):
        step = 1e-7 * torch.randn_like(plain.eta)
        up, down = (plain.meta_loss(batch, plain.eta + s * step)[0].item() for s in (1, -1))
        predicted = float(agent.meta.gradient.flat[0] @ step)
        assert predicted == pytest.approx((up - down) / 2, rel=1e-4, abs=0)


@pytest.mark.parametrize("name", AGENTS)
def test_each_agent_learns_to_copy_its_observation(name):
    torch.manual_seed(0)
    agent = make_agent([2e-3], agent=name, hidden=32, critic_learning_rate=3e-3)

    def observe():
        return torch.rand(1, 64, OBSERVATION) * 1.4 - 0.7

    def error(observation, action):
        return (action - observation[..., :ACTION]).square().mean(-1)

    test = observe()
    before = error(test, agent.act(test)).mean()
    for _ in range(1200):
        observation, action = observe(), torch.rand(1, 64, ACTION) * 2 - 1
        reward, noise = -error(observation, action), torch.randn(1, 3, 64, ACTION)
        agent.update(Batch(observation, action, reward, observe(), observe(), noise))
    assert error(test, agent.act(test)).mean() < before / 5
