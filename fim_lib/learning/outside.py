"""Another library's agent on the Gymnasium environment: as a method, and as a learning curve."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import xarray as xr
from torch import Tensor

from fim_lib.learning.draws import Draws
from fim_lib.learning.gym_env import SETTINGS, FimNomaEnv, FimNomaVectorEnv, action_tensor
from fim_lib.learning.history import History, mean_outcomes
from fim_lib.learning.policy import allocate, environment_like
from fim_lib.learning.settings import Training
from fim_lib.model.datasets import Method
from fim_lib.model.evaluation import downlinks
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System

PASSIVE = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)  # what `gym.make` adds


def _settings(training: Training) -> dict[str, Any]:
    return {name: getattr(training, name) for name in SETTINGS}


def _wrappers(env: Any) -> list[Any]:
    return [] if env is env.unwrapped else [env, *_wrappers(env.env)]


def agent_method(
    act: Callable[[np.ndarray], Any], env: gym.Env | gym.vector.VectorEnv, batched: bool = False
) -> Method:
    """A function from observation to action, trained on `env`, as a method for `compare`.

    The method decides as our policies do: it plays one episode from y = 0, and the last action is
    the allocation. It plays through a copy of `env`'s wrappers, with running means frozen. `act`
    may return `(action, state)`, as Stable-Baselines3's `predict` does. With `batched=True` it is
    given observations with the draws first, which without wrappers is much faster.
    """
    base = getattr(env, "unwrapped", None)
    if not isinstance(base, FimNomaEnv | FimNomaVectorEnv):
        raise TypeError(
            f"env is a {type(env).__name__}, but must come from gymnasium.make or make_vec "
            "of 'fim_lib/FimNoma-v0', with Gymnasium's wrappers only"
        )
    trained = base.batch if isinstance(base, FimNomaEnv) else base

    def call(observations: Any) -> np.ndarray:
        each = [act(observations)] if batched else map(act, observations)
        actions = [np.asarray(one[0] if isinstance(one, tuple) else one) for one in each]
        return actions[0] if batched else np.stack(actions)

    def through_wrappers(system: System, channels: Channels) -> Allocation:
        count, size, decided = len(channels.ris_user), trained.num_envs, []
        single = FimNomaEnv(system, **_settings(trained.training))
        batch = single.batch = FimNomaVectorEnv(size, system, **_settings(trained.training))
        for start in range(0, count, size):
            draws = torch.arange(start, start + size) % count
            batch.pinned = channels.map(lambda x, draws=draws: x[draws])  # type: ignore[misc]
            _play(_rewrapped(env, batch if base is trained else single), call)
            decided.append(batch.link.allocation)
        return batch.core.allocation(*(torch.cat(x)[:count] for x in zip(*decided, strict=True)))

    def method(system: System, channels: xr.Dataset) -> xr.Dataset:
        asked = environment_like(trained.core, system)
        if not all(isinstance(wrapper, PASSIVE) for wrapper in _wrappers(env)):
            return allocate(asked, channels, lambda draws: through_wrappers(system, draws))

        def on_tensors(observation: Tensor) -> Tensor:
            return action_tensor(call(observation.numpy()), (len(observation), asked.action_size))

        return allocate(asked, channels, lambda draws: asked.decide(on_tensors, draws))

    return method


def _rewrapped(env: Any, inner: Any) -> Any:
    """A copy of `env`'s wrappers around `inner`, which learns nothing more from what passes."""
    copies = {id(env.unwrapped): inner}
    for wrapper in reversed(_wrappers(env)):
        try:
            inner = deepcopy(wrapper, copies)
        except Exception as error:
            name = type(wrapper).__name__
            raise TypeError(f"env: its wrapper {name} cannot be copied ({error})") from error
        if hasattr(inner, "update_running_mean"):
            inner.update_running_mean = False
    return inner


def _play(env: Any, act: Callable[[Any], np.ndarray]) -> None:
    """One episode, which a wrapper may cut short."""
    observation, over = env.reset(seed=0)[0], False
    while not over:
        vector = isinstance(env, gym.vector.VectorEnv)
        action = act(observation) if vector else act(np.asarray(observation)[None])[0]
        observation, _, terminated, truncated, _ = env.step(action)
        over = bool(np.any(terminated | truncated))


class BudgetSpent(BaseException):
    """Ends an outside agent's learning at the first step beyond its budget."""


class RecordedEnv(FimNomaEnv):
    """One run's environment. It keeps to that run's channels and budget, and fills its history."""

    method: Method

    def __init__(self, system: System, training: Training, seed: int, history: History, run: int):
        super().__init__(system, **_settings(training))
        # The channels also follow the settings that only a run has, such as `change`.
        self.batch.core.training = self.batch.core.draws.training = self.budget = training
        self.run_seed, self.history, self.run, self.steps = seed, history, run, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return super().reset(seed=None if self.steps else self.run_seed, options=options)

    def step(self, action: Any) -> Any:
        episode, within = divmod(self.steps, self.budget.steps_per_episode)
        if episode == self.budget.episodes:
            raise BudgetSpent
        if not within and episode in self.history.scored:  # Its updates are over by now.
            self.score(episode)
        result, self.steps = super().step(action), self.steps + 1
        outcomes = mean_outcomes(self.system, self.batch.metrics, 1)[0]
        row = torch.cat([outcomes, torch.tensor([result[1]])]) / self.budget.steps_per_episode
        self.history.log[episode, self.run] += row
        return result

    def score(self, episode: int) -> None:
        """Score `method` as our agents are scored after this many episodes."""
        channels = Draws(self.system, self.budget).dataset(self.run_seed, episode - 1)
        links = downlinks(self.system, channels, self.method(self.system, channels))
        each = [mean_outcomes(self.system, x.metrics(), len(x.sum_rate)) for x in links]
        self.history.scores[self.history.scored.index(episode), self.run] = torch.cat(each).mean(0)


class OutsideTrainer:
    """`agent=function`, where `function(env, training, seed)` returns `(learn, method)`.

    `learn(steps)` is called once, with the steps that our agents take. There is no checkpoint.
    """

    def __init__(
        self, system: System, training: Training, seeds: Sequence[int], rates: Sequence[float]
    ) -> None:
        self.system, self.training, self.seeds, self.rates = system, training, seeds, rates
        self.history, self.device = History(system, training, len(seeds)), torch.device("cpu")
        self.done, self.finished = 0, False
        self.state, self.results = self.history.state, self.history.dataset

    def episode(self) -> None:
        """Every episode of every run."""
        budget = self.training.episodes * self.training.steps_per_episode
        for run, (seed, rate) in enumerate(zip(self.seeds, self.rates, strict=True)):
            training: Any = self.training.replace(actor_learning_rate=rate)
            env = RecordedEnv(self.system, training, seed, self.history, run)
            made = training.agent(env, training, seed)
            if not (isinstance(made, tuple) and len(made) == 2 and all(map(callable, made))):
                raise TypeError("agent: your function must return (learn, method), two functions")
            learn, env.method = made
            with suppress(BudgetSpent):
                learn(budget)
            if env.steps < budget:
                raise ValueError(f"agent: it took {env.steps} of its {budget} steps in `env`")
            env.score(training.episodes)
        self.history.healthy += self.training.episodes
        self.done, self.finished = self.training.episodes, True
