"""`fim_lib/FimNoma-v0`: our agents' environment and reward behind Gymnasium's interface."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike
from torch import Tensor

from fim_lib.learning.checks import require_numbers
from fim_lib.learning.environment import Environment
from fim_lib.learning.rewards import Reward
from fim_lib.learning.settings import Training
from fim_lib.model.channels import whole_number
from fim_lib.model.memory import require_memory
from fim_lib.model.metrics import Downlink
from fim_lib.model.physics import Channels
from fim_lib.model.system import System

ENVIRONMENT_ID = "fim_lib/FimNoma-v0"

# The fields of `Training` that shape the environment rather than the agent.
SETTINGS = (
    "reward", "observation", "actions", "channels", "protocol",
    "steps_per_episode", "power_range_db", "action_amplifier", "fixed_weights",
)  # fmt: skip
STEPS = 10  # in an episode, by default
SHOWN = ("objective", "energy_efficiency", "sum_rate", "total_power", "feasible")

Info = dict[str, Any]


def action_tensor(action: ArrayLike, shape: tuple[int, ...]) -> Tensor:
    """A user's action, checked and clipped to the action space."""
    values = np.asarray(action, np.float32)
    if values.shape != shape:
        raise ValueError(f"the action has shape {values.shape}, but needs {shape}")
    if not np.isfinite(values).all():
        raise ValueError("the action holds NaN or infinite values")
    return torch.from_numpy(values.clip(-1, 1))


def _with_masks(info: Info, count: int) -> Info:
    """Add Gymnasium's `_key` entries, which say that every environment has each key."""
    nested = {k: _with_masks(v, count) if isinstance(v, dict) else v for k, v in info.items()}
    return nested | {f"_{key}": np.ones(count, bool) for key in info}


def _first(info: Info) -> Info:
    return {
        key: _first(value) if isinstance(value, dict) else value[0].item()
        for key, value in info.items()
        if not key.startswith("_")
    }


class FimNomaVectorEnv(VectorEnv):
    """`num_envs` environments as one batch of tensors, each with its own AIW averages.

    `reset(seed=s)` clears the averages, and gives environment i the channels that `train` gives
    seed s + i. All episodes are truncated together, and the next step resets them.
    """

    metadata = {"render_modes": [], "autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int = 1,
        system: System | None = None,
        render_mode: None = None,
        **settings: Any,
    ) -> None:
        if render_mode is not None:
            raise TypeError("this environment has no render_mode")
        if unknown := sorted(set(settings) - set(SETTINGS)):
            raise TypeError(f"unknown setting {unknown[0]!r}: choose from {', '.join(SETTINGS)}")
        if not isinstance(system, System | None):
            raise TypeError(f"system must be a fim_lib.System, not {type(system).__name__}")
        self.num_envs = whole_number("num_envs", num_envs, 1)
        self.system = system or System.model_validate({})
        self.training = Training(**{"steps_per_episode": STEPS, **settings})
        self.core = Environment(self.system, self.training)
        size, largest = self.core.observation_size, float(np.finfo(np.float32).max)
        require_memory(100 * size * self.num_envs, f"{num_envs:,} environments")
        self._reward = Reward(self.core, self.num_envs)
        self._seeds: list[int] = []
        self._episode = self._steps = 0
        self.pinned: Channels | None = None  # the draws of a method, in place of the protocol's
        self.single_observation_space = gym.spaces.Box(-largest, largest, (size,))
        self.single_action_space = gym.spaces.Box(-1, 1, (self.core.action_size,))
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: Info | None = None
    ) -> tuple[np.ndarray, Info]:
        """Start the next episode or, given a seed (or one per environment), a new run."""
        if options:
            raise ValueError(f"reset takes no options, but was given {', '.join(options)}")
        if seed is None and not self._seeds:
            seed = int(self.np_random.integers(2**31))
        if seed is None:
            self._episode += 1
        else:
            if not isinstance(seed, Sequence):
                seed = range(whole_number("seed", seed, 0), seed + self.num_envs)
            if len(seed) != self.num_envs:
                raise ValueError(f"{len(seed)} seeds were given for {self.num_envs} environments")
            self._seeds, self._episode = [whole_number("seed", one, 0) for one in seed], 0
            super().reset(seed=self._seeds[0])
            self._reward.clear()
        self._seen, self._truth = self.core.channels(self._seeds, self._episode)
        if self.pinned:
            self._seen = self._truth = self.pinned
        self._steps, self.link = 0, self.core.start(self._seen)
        observation = self.core.observe(self.link).numpy()
        return observation, _with_masks({"channel_seed": np.array(self._seeds)}, self.num_envs)

    def step(
        self, actions: ArrayLike
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        """`info` holds the metrics, and the reward's `terms` and `weights` by name."""
        if not self._seeds:
            raise gym.error.ResetNeeded("call reset before step")
        never = np.zeros(self.num_envs, bool)
        if self._steps == self.training.steps_per_episode:
            first, info = self.reset()
            return first, np.zeros(self.num_envs), never, never.copy(), info
        action = action_tensor(actions, (self.num_envs, self.core.action_size))
        self.link = self.core.apply(self.link, action)
        observation = self.core.observe(self.link)
        step = self.core.allocation(*(part[:, None] for part in self.link.allocation))
        known = {"rows": self.link.rows[:, None]} if self._truth is self._seen else {}
        scored = Downlink(self.system, self._truth.map(lambda x: x[:, None]), step, **known)
        self.metrics = scored.metrics()
        require_numbers(scored, self.metrics, action[:, None])
        terms, reward = self._reward.observe(scored, self.metrics)
        self._steps += 1
        info = {name: getattr(self.metrics, name)[:, 0].numpy().copy() for name in SHOWN}
        for name, values in (("terms", terms), ("weights", self._reward.weights())):
            info[name] = dict(zip(self._reward.terms, values[:, 0].numpy().T, strict=True))
        truncated = np.full(self.num_envs, self._steps == self.training.steps_per_episode)
        info = _with_masks(info, self.num_envs)
        return observation.numpy(), reward[:, 0].double().numpy(), never, truncated, info


class FimNomaEnv(gym.Env):
    """One environment; it takes `FimNomaVectorEnv`'s arguments, less `num_envs`."""

    def __init__(self, system: System | None = None, **settings: Any) -> None:
        self.batch = FimNomaVectorEnv(1, system, **settings)
        self.system, self.training = self.batch.system, self.batch.training
        self.observation_space = self.batch.single_observation_space
        self.action_space = self.batch.single_action_space
        self._truncated = True

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[np.ndarray, Info]:
        """Start the next episode or, given a seed, a new run with empty AIW averages."""
        super().reset(seed=seed)
        observation, info = self.batch.reset(seed=seed, options=options)
        self._truncated = False
        return observation[0], _first(info)

    def step(self, action: ArrayLike) -> tuple[np.ndarray, float, bool, bool, Info]:
        """`info` holds the metrics, and the reward's `terms` and `weights` by name."""
        if self._truncated:
            raise gym.error.ResetNeeded("no episode is running; call reset")
        observation, reward, _, truncated, info = self.batch.step(np.asarray(action)[None])
        self._truncated = bool(truncated[0])
        return observation[0], float(reward[0]), False, self._truncated, _first(info)


gym.register(
    ENVIRONMENT_ID,
    entry_point=f"{__name__}:FimNomaEnv",
    vector_entry_point=f"{__name__}:FimNomaVectorEnv",
)
