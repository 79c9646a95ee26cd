"""Algorithm 1 for a stack of runs, one episode at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise

import torch
import xarray as xr
from torch import Tensor

from fim_lib.learning.agent import DIAGNOSTICS
from fim_lib.learning.checks import require_numbers
from fim_lib.learning.environment import Environment, to_tensors
from fim_lib.learning.execution import Graphed, OverRuns, choose_execution, trace
from fim_lib.learning.history import History, mean_outcomes
from fim_lib.learning.losses import Batch
from fim_lib.learning.replay import Replay
from fim_lib.learning.rewards import Reward, violations
from fim_lib.learning.settings import Training
from fim_lib.learning.shared import make_environment
from fim_lib.learning.stack import Stack
from fim_lib.model.memory import require_memory
from fim_lib.model.metrics import Downlink
from fim_lib.model.system import System

BLOCK = 16  # updates whose random numbers are drawn together


class Trainer:
    """`episode`, `play`, `step` and `update` are the algorithm; the rest runs and records them."""

    def __init__(
        self,
        system: System,
        training: Training,
        seeds: Sequence[int],
        actor_rates: Sequence[float],
        device: torch.device,
    ) -> None:
        """Lines 3–7."""
        self.system, self.training, self.seeds, self.device = system, training, seeds, device
        runs, self.done = len(seeds), 0
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
        require_memory(runs * bytes_per_run(system, training), f"training {runs} run(s)", free)
        self.environment = make_environment(system, training)
        sizes = self.environment.observation_size, self.environment.action_size
        parts = list(self.environment.parts.values())
        self.stack = Stack(training, (*sizes, parts), seeds, actor_rates, device)
        self.reward = Reward(self.environment, runs, device)
        self.replay = Replay(training, runs, (*sizes, len(self.reward.terms)), device)
        logged = "temperature", *DIAGNOSTICS
        self.history = History(system, training, runs, logged, self.reward.terms, device)
        self.latest = torch.zeros(runs, len(DIAGNOSTICS), device=device)
        self.execution = choose_execution(training, device)
        state, how = (
            [*self.stack.tensors.values(), self.replay.memory],
            (self.execution, bool(training.own)),
        )
        self._update = [
            OverRuns(partial(self.update, actor), state, *how) for actor in (False, True)
        ]

    @torch.no_grad()
    def episode(self) -> None:
        """Lines 9–35: play one episode in every run, then take its gradient steps."""
        training, environment = self.training, self.environment
        seen, truth = environment.channels(self.seeds, self.done, self.device)
        with self.stack.seeded(self.done):
            noise = self.stack.normal(training.steps_per_episode, 1, environment.action_size)
            *transitions, outcomes, failed = self._play(
                noise, *to_tensors(seen), *to_tensors(truth)
            )
            self.replay.store(self.done, *transitions)

            nu, diagnostics = self.reward.weights(), torch.zeros_like(self.latest)
            first = self.done * training.updates_per_episode + 1
            for number, (rows, noise) in enumerate(self._samples(), first):
                losses = self._update[number % training.actor_delay == 0](rows, noise, nu)
                self.latest[:, : losses.shape[1]] = losses
                diagnostics += self.latest / training.updates_per_episode
            self._record(outcomes, diagnostics, nu[:, 0], failed)
        self.done += 1

    @torch.inference_mode()
    def play(self, noise: Tensor, *channels: Tensor) -> tuple[Tensor, ...]:
        """Lines 10–19: what replay keeps of an episode, its mean outcomes, and its violations.

        An action never depends on a reward, so all steps are scored together at the end.
        """
        environment, seen = self.environment, channels[: len(channels) // 2]
        start = environment.start(environment.from_tensors(iter(seen)))
        first = observation = environment.observe(start)
        steps, decided = [], list(start.allocation)
        for each in noise.unbind(1):
            steps.append(self._step(observation, each, *seen, *decided, *self.stack.actor))
            observation, _, *decided = steps[-1]
        observations, actions, *decided = (torch.stack(x, 1) for x in zip(*steps, strict=True))
        over_steps = (x[:, None] for x in channels)
        known, truth = environment.from_tensors(over_steps), environment.from_tensors(over_steps)
        allocation = environment.complete(known, environment.allocation(*decided))
        link = Downlink(self.system, truth, allocation)
        metrics = link.metrics()
        require_numbers(link, metrics, actions)
        terms, rewards = self.reward.observe(link, metrics)
        means = [mean_outcomes(self.system, metrics, len(noise)), rewards.mean(1, keepdim=True)]
        observations = torch.cat([first[:, None], observations], 1)
        earned = torch.stack([rewards, environment.baseline(start.allocation, link)], -1)
        failed = violations(link, metrics, self.reward.terms[1:]) > 0
        return observations, actions, terms, earned, torch.cat(means, 1), failed.float().mean(1)

    def step(self, observation: Tensor, noise: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Lines 13–14: the next observation, the action, and the allocation that it means.

        `tensors` are the channels, the allocation so far, and the actors' weights.
        """
        environment, weights = self.environment, -len(self.stack.actor)
        channels = environment.from_tensors(rest := iter(tensors[:weights]))
        before = environment.allocation(*rest)
        action = self.stack.act(tensors[weights:], observation[:, None], noise)[:, 0]
        if not self.training.soft:
            action = (action + self.training.exploration_noise * noise[:, 0]).clamp(-1, 1)
        link = environment.apply(Downlink(self.system, channels, before), action)
        return environment.observe(link), action, *link.allocation

    def update(self, with_actor: bool, *tensors: Tensor) -> Tensor:
        """Lines 23–34 for one run. Returns DIAGNOSTICS, or only the first of them."""
        *weights, memory, rows, noise, nu = tensors
        agent = self.stack.agent

        def batch(rows: Tensor, use: int) -> Batch:
            observation, action, terms, earned, following = self.replay.read(memory, rows)
            reward = self.reward.replayed(terms, earned[:, 0], earned[:, 1], nu)
            return Batch(observation, action, reward, following, noise[use])

        def learn() -> list[Tensor]:
            loss = agent.update_critics(batch(rows[0], 0))
            if not with_actor:
                return [loss]
            return [loss, *agent.update_actor(batch(rows[0], 1), validation=batch(rows[1], -1))]

        return torch.stack(self.stack.call(weights, learn)).detach()

    @property
    def finished(self) -> bool:
        """Whether the last episode is over, or every run has diverged."""
        return self.done == self.training.episodes or int(self.history.healthy.max()) < self.done

    def state(self) -> dict[str, Tensor]:
        """The tensors that, with `done`, are a complete checkpoint."""
        averages = {"reward_total": self.reward.total, "reward_count": self.reward.count}
        others = {"replay": self.replay.memory[:, : self.done], "latest": self.latest}
        return self.stack.tensors | self.history.state() | averages | others

    def results(self) -> xr.Dataset:
        """The history over `run`, with each actor's `weights`."""
        actors = [tensor.view(len(tensor), -1).float() for tensor in self.stack.actor]
        return self.history.dataset(torch.cat(actors, 1))

    def _samples(self) -> Iterator[tuple[Tensor, Tensor]]:
        """For each update, the rows of both batches, and the noise for the target, J and J_val."""
        training, size = self.training, self.training.batch_size
        noisy = training.soft or any(name.endswith("loss") for name in training.own)
        for first in range(0, training.updates_per_episode, BLOCK):
            count = min(BLOCK, training.updates_per_episode - first)
            rows = self.replay.locate(self.stack.uniform(2, count, size), self.done + 1)
            shape = count, 2 + training.meta, size, self.environment.action_size * noisy
            yield from zip(rows.unbind(2), self.stack.normal(*shape).unbind(1), strict=True)

    def _record(self, outcomes: Tensor, diagnostics: Tensor, *by_term: Tensor) -> None:
        history, stack, runs = self.history, self.stack, len(outcomes)
        finite = diagnostics[:, :-1].isfinite().all(1) & stack.finite()
        history.healthy += finite & (history.healthy == self.done)
        temperature = stack.tensors["log_temperature"].exp()[:, None] * self.training.soft
        history.log[self.done] = torch.cat([outcomes, temperature, diagnostics, *by_term], 1)
        if self.done + 1 in history.scored:
            seen, truth = self.environment.channels(self.seeds, self.done, self.device, True)
            decided = self.environment.decide(
                lambda x: stack.act(stack.actor, x.unflatten(0, (runs, -1))).flatten(0, 1), seen
            )
            outcomes = mean_outcomes(
                self.system, Downlink(self.system, truth, decided).metrics(), runs
            )
            history.scores[history.scored.index(self.done + 1)] = outcomes

    @cached_property
    def _play(self) -> Callable[..., tuple[Tensor, ...]]:
        """`play`, as a CUDA graph where it is known to read no value back."""
        known = type(self.system) is System and "reward" not in self.training.own
        known &= self.system.group_size == 1 and not self.environment.parts
        traced = isinstance(self._step, torch.fx.GraphModule)
        return Graphed(self.play) if self.device.type == "cuda" and known and traced else self.play

    @cached_property
    def _step(self) -> Callable[..., tuple[Tensor, ...]]:
        """`step`, traced if the run is long. Water-filling iterates until done, so it cannot be."""
        environment = self.environment
        fills = self.training.actions == "surfaces" and not environment.parts
        if self.execution == "eager" or fills:
            return self.step
        with torch.inference_mode(False), torch.no_grad():
            seen = environment.channels(self.seeds, self.done, self.device)[0]
            observation = environment.observe(start := environment.start(seen))
            noise = observation.new_zeros(len(observation), 1, environment.action_size)
            before = map(torch.clone, start.allocation)  # A trace would merge views of one tensor.
            example = [observation, noise, *to_tensors(seen), *before, *self.stack.actor]
            own = bool(self.training.own) or type(self.system) is not System
            return trace(self.step, example, own) or self.step


def _weight_count(environment: Environment) -> int:
    """Roughly the weights of our actor and two critics, shared ones as often as they are used."""
    hidden, copies = environment.training.hidden, sum(p.count for p in environment.parts.values())
    inner = sum(inputs * outputs for inputs, outputs in pairwise(hidden))
    outer = 3 * environment.observation_size + 4 * environment.action_size
    return 3 * inner * (copies or 1) + max(hidden) * outer


def bytes_per_run(system: System, training: Training) -> int:
    """Roughly the memory of one run: replay, networks with their optimisers, and batches."""
    environment = make_environment(system, training)
    rows = min(training.episodes * training.steps_per_episode, training.replay_capacity)
    rows += rows // training.steps_per_episode + 4 * BLOCK * training.batch_size
    rows += 8 * training.score_draws * (training.protocol == "fresh")
    width = environment.observation_size + environment.action_size + 8
    return 4 * (rows * width + 10 * _weight_count(environment) + 40 * training.episodes)


def seconds_per_run(system: System, training: Training) -> float:
    """A rough cost on one core: (16) at a typical speed, plus the overhead of small tensors."""
    products = _weight_count(make_environment(system, training)) * training.batch_size
    execution = choose_execution(training, torch.device("cpu"))
    start, overhead = {"eager": (0, 4e-3), "traced": (2, 1e-3), "compiled": (8, 5e-5)}[execution]
    update = (1 + training.meta) * (overhead + 9e-11 * products)
    episode = training.updates_per_episode * update + training.steps_per_episode * 2.5e-4
    return start + training.episodes * episode
