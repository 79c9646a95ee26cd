"""Algorithm 1 for a stack of runs, one episode at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from fim_lib.learning.agents import DIAGNOSTICS, Agent, Batch, actor_sizes
from fim_lib.learning.environment import Environment, episode_channels
from fim_lib.learning.execution import Graphed
from fim_lib.learning.networks import parameter_count
from fim_lib.learning.replay import Replay, replay_shape
from fim_lib.learning.rewards import TERMS, Reward
from fim_lib.learning.settings import Training
from fim_lib.model.memory import require_memory
from fim_lib.model.metrics import Downlink, Metrics
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System

# What is averaged over an episode's steps, or over the draws of a score, with its unit.
OUTCOMES = {
    "feasible_energy_efficiency": "bit/J/Hz",
    "energy_efficiency": "bit/J/Hz",
    "sum_rate": "bit/s/Hz",
    "total_power": "W",
    "feasible": "1",
}
LOGGED = (*OUTCOMES, "reward", "temperature", *DIAGNOSTICS)
BLOCK = 16  # updates whose random numbers are drawn together


def mean_outcomes(metrics: Metrics, runs: int) -> Tensor:
    """(run, OUTCOMES)."""
    each = [getattr(metrics, name).float().reshape(runs, -1) for name in OUTCOMES]
    return torch.stack(each, 1).mean(-1)


def scored_episodes(training: Training) -> np.ndarray:
    """The episodes, counted from 1, after which the noiseless policy is scored."""
    count = min(training.scores, training.episodes)
    return -(-np.arange(1, count + 1) * training.episodes // count)


def bytes_per_run(system: System, training: Training) -> int:
    """The memory that one run needs: replay, networks with their optimisers, and batches."""
    environment = Environment(system, training)
    sizes = environment.observation_size, environment.action_size
    networks = parameter_count(actor_sizes(training, *sizes)) * 8
    networks += parameter_count([sum(sizes), *training.hidden, 1]) * 10
    rows = 4 * BLOCK * training.batch_size + 8 * training.steps_per_episode
    rows += 8 * training.score_draws * (training.protocol == "fresh")
    logs = 2 * training.episodes * (len(LOGGED) + len(TERMS))
    replay = math.prod(replay_shape(training, *sizes))
    return 4 * (replay + networks + rows * (sum(sizes) + sum(training.hidden)) + logs)


def seconds_per_run(system: System, training: Training) -> float:
    """A rough cost on one core: (16) at a typical speed, plus the overhead of small tensors."""
    environment = Environment(system, training)
    sizes = environment.observation_size, environment.action_size
    weights = parameter_count(actor_sizes(training, *sizes))
    weights += parameter_count([sum(sizes), *training.hidden, 1]) * (1 + ("sac" in training.agent))
    update = (1 + ("meta" in training.agent)) * (6e-4 + 2.4e-10 * weights * training.batch_size)
    episode = training.updates_per_episode * update + training.steps_per_episode * 4e-4
    return training.episodes * episode


class Trainer:
    """Runs that differ only in seed and actor learning rate.

    A run's random numbers in an episode depend on its seed and that episode's number alone.
    """

    @torch.inference_mode()
    def __init__(
        self,
        system: System,
        training: Training,
        seeds: Sequence[int],
        actor_rates: Sequence[float],
        device: torch.device,
    ) -> None:
        self.system, self.training, self.seeds, self.device = system, training, seeds, device
        runs = len(seeds)
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
        require_memory(runs * bytes_per_run(system, training), f"training {runs} run(s)", free)
        self.environment = Environment(system, training)
        sizes = self.environment.observation_size, self.environment.action_size
        self.generators = [torch.Generator(device) for _ in seeds]
        self._reseed(0)
        self.agent = Agent(training, *sizes, actor_rates, self.generators)
        self.update: Callable[[Batch], Tensor] = self.agent.update
        self.play: Callable[..., tuple[Tensor, ...]] = self._play
        if device.type == "cuda":
            self.update = Graphed(self.update, device)
            # Water-filling and the SVD read values back, which a graph cannot do.
            if training.actions != "surfaces" and system.group_size == 1:
                self.play = Graphed(self.play, device)
        self.reward = Reward(system, training, runs, device)
        self.replay = Replay(training, runs, *sizes, like=self.agent.actor.flat)

        self.done = 0
        self._channels: Any = None
        self._score_at = {int(after): row for row, after in enumerate(scored_episodes(training))}
        self.log = torch.zeros(training.episodes, runs, len(LOGGED) + len(TERMS), device=device)
        self.scores = torch.zeros(len(self._score_at), runs, len(OUTCOMES), device=device)
        self.healthy_episodes = torch.zeros(runs, dtype=torch.long, device=device)

    @torch.inference_mode()
    def episode(self) -> None:
        """Play one episode in every run, then take its gradient steps."""
        training, agent, runs = self.training, self.agent, len(self.seeds)
        self._reseed(self.done + 1)
        if (
            not self._channels
            or training.protocol == "fresh"
            or self.done == training.episodes // 2
        ):
            self._channels = episode_channels(
                self.system, training, self.seeds, self.done, self.device
            )

        noise = self._random(Tensor.normal_, training.steps_per_episode, 1, agent.action_size)
        *steps, summary = self.play(*self._channels, noise)
        self.replay.store(self.done, *steps)

        diagnostics = self.log.new_zeros(runs, len(DIAGNOSTICS))
        for first in range(0, training.updates_per_episode, BLOCK):
            for batch in self._batches(min(BLOCK, training.updates_per_episode - first)):
                diagnostics += self.update(batch)

        finite = diagnostics[:, :-1].isfinite().all(1) & agent.finite()
        self.healthy_episodes += finite & (self.healthy_episodes == self.done)
        row = [
            summary,
            agent.log_temperature.exp()[:, :1] * agent.soft,
            diagnostics / max(training.updates_per_episode, 1),
            self.reward.weights()[:, 0].float(),
        ]
        self.log[self.done] = torch.cat(row, 1)
        if self.done + 1 in self._score_at:
            self.scores[self._score_at[self.done + 1]] = self._score()
        self.done += 1

    @property
    def finished(self) -> bool:
        """Whether the last episode is over, or every run has diverged."""
        return self.done == self.training.episodes or int(self.healthy_episodes.max()) < self.done

    def state(self) -> dict[str, Tensor]:
        """The tensors that, with `done`, are a complete checkpoint."""
        return self.agent.state() | {
            "reward_total": self.reward.total,
            "reward_count": self.reward.count,
            "replay": self.replay.memory[: self.done],
            "log": self.log[: self.done],
            "scores": self.scores,
            "healthy_episodes": self.healthy_episodes,
        }

    def results(self) -> xr.Dataset:
        """The history over `run`, with each actor's `weights`.

        Once a run has diverged it delivers nothing: its EE, rate and feasibility are 0, and the
        rest is NaN.
        """
        healthy = self.healthy_episodes.cpu().numpy()
        episodes = np.arange(1, self.training.episodes + 1)
        scored = scored_episodes(self.training)

        def masked(values: Tensor, after: np.ndarray) -> np.ndarray:
            failure = np.full(values.shape[-1], np.nan, np.float32)
            failure[: len(OUTCOMES)] = [np.nan if unit == "W" else 0 for unit in OUTCOMES.values()]
            alive = (after[:, None] <= healthy)[..., None]
            return np.where(alive, values.cpu().numpy(), failure).transpose(2, 1, 0)

        log, scores = masked(self.log, episodes), masked(self.scores, scored)
        variables: dict[str, Any] = {
            name: (("run", "episode"), values, {"units": OUTCOMES.get(name, "1")})
            for name, values in zip(LOGGED, log, strict=False)
        }
        for (name, unit), values in zip(OUTCOMES.items(), scores, strict=True):
            name = "score" if name == "feasible_energy_efficiency" else f"score_{name}"
            variables[name] = (("run", "scored_episode"), values, {"units": unit})
        weights, plain = log[len(LOGGED) :].transpose(1, 2, 0), {"units": "1"}
        variables["reward_weight"] = (("run", "episode", "term"), weights, plain)
        variables["diverged"] = ("run", healthy < self.training.episodes, plain)
        variables["weights"] = (("run", "parameter"), self.agent.actor.flat.cpu().numpy(), plain)
        coords = {"episode": episodes, "scored_episode": scored, "term": list(TERMS)}
        return xr.Dataset(variables, coords)

    def _play(self, seen: Channels, truth: Channels | None, noise: Tensor) -> tuple[Tensor, ...]:
        """What `Replay.store` takes from one episode, then its mean OUTCOMES and reward."""
        observations, actions, outcomes = [self.environment.reset(seen, truth)], [], []
        for step_noise in noise.unbind(1):
            action = self.agent.act(observations[-1][:, None], step_noise)[:, 0].nan_to_num_()
            observation, *outcome = self.environment.advance(action)
            observations.append(observation)
            actions.append(action)
            outcomes.append(outcome)
        rows, each_step = zip(*outcomes, strict=True)
        allocations = Allocation(*(torch.stack(x, 1) for x in zip(*each_step, strict=True)))
        metrics = Downlink(self.system, seen, allocations, rows=torch.stack(rows, 1)).metrics()
        terms, rewards = self.reward.observe(metrics, allocations)
        summary = torch.cat([mean_outcomes(metrics, len(noise)), rewards.mean(1, keepdim=True)], 1)
        return torch.stack(observations, 1), torch.stack(actions, 1), terms, rewards, summary

    def _reseed(self, stream: int) -> None:
        for generator, seed in zip(self.generators, self.seeds, strict=True):
            sequence = np.random.SeedSequence(seed, spawn_key=(2, stream))
            generator.manual_seed(int(sequence.generate_state(1, np.uint64)[0]))

    def _random(self, fill: Callable, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """(run, *shape), each run's from its own generator."""
        numbers = torch.empty(len(self.seeds), *shape, dtype=dtype, device=self.device)
        for row, generator in zip(numbers, self.generators, strict=True):
            fill(row, generator=generator)
        return numbers

    def _batches(self, count: int) -> Any:
        """Training and validation batches for `count` updates, rewarded at today's weights."""
        agent, replay, size = self.agent, self.replay, self.training.batch_size
        uniform = self._random(Tensor.uniform_, 2 * count * size, dtype=torch.float64)
        rows, validation = replay.locate(uniform, self.done + 1).chunk(2, 1)
        rewards = self.reward.replayed(*replay.outcomes(rows))
        noises = self._random(Tensor.normal_, count, agent.noise_uses, size, agent.action_size)
        each = (x.split(size, 1) for x in (rows, validation, rewards))
        for now, other, reward, noise in zip(*each, noises.unbind(1), strict=True):
            observation, action = replay.steps(now)
            second = replay.steps(other)[0] if agent.meta else observation
            yield Batch(observation, action, reward, replay.steps(now + 1)[0], second, noise)

    def _score(self) -> Tensor:
        """(run, OUTCOMES) of acting without noise for one episode."""
        runs = len(self.seeds)

        def act(observation: Tensor) -> Tensor:
            return self.agent.act(observation.unflatten(0, (runs, -1))).flatten(0, 1).nan_to_num_()

        channels = episode_channels(
            self.system, self.training, self.seeds, self.done, self.device, scoring=True
        )
        return mean_outcomes(self.environment.decide(act, *channels)[0], runs)
