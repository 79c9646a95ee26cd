"""Replay memory for a stack of runs: whole episodes, sized for the steps that will be taken."""

import torch
from torch import Tensor

from fim_lib.learning.rewards import TERMS
from fim_lib.learning.settings import Training


def replay_shape(training: Training, observation_size: int, action_size: int) -> tuple[int, ...]:
    """(episodes, steps + 1, row length) for one run."""
    episodes = min(training.episodes, training.replay_capacity // training.steps_per_episode)
    return episodes, training.steps_per_episode + 1, observation_size + action_size + len(TERMS) + 1


class Replay:
    """A row is a step's observation, action, reward terms and reward.

    An episode ends with one more row, so a step's next observation is always in the next row.
    """

    def __init__(
        self, training: Training, runs: int, observation_size: int, action_size: int, like: Tensor
    ) -> None:
        episodes, rows, length = replay_shape(training, observation_size, action_size)
        self.memory = like.new_empty(episodes, runs, rows, length)
        self._fields = [observation_size, action_size, len(TERMS), 1]
        self._first_row = torch.arange(runs, device=like.device)[:, None] * rows

    def store(
        self, episode: int, observations: Tensor, actions: Tensor, terms: Tensor, rewards: Tensor
    ) -> None:
        """Keep an episode (run, step, ·), over the oldest one if the memory is full."""
        slot, size = self.memory[episode % len(self.memory)], self._fields[0]
        slot[:, :, :size] = observations
        slot[:, :-1, size:] = torch.cat([actions, terms, rewards[..., None]], -1)
        slot[:, -1, size:] = 0

    def locate(self, uniform: Tensor, episodes: int) -> Tensor:
        """Rows of stored steps, for numbers (run, n) in [0, 1), after this many episodes."""
        capacity, runs, rows, _ = self.memory.shape
        step = (uniform * (min(episodes, capacity) * (rows - 1))).long()
        return step // (rows - 1) * (runs * rows) + step % (rows - 1) + self._first_row

    def outcomes(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The reward terms and the earned rewards at `rows`."""
        *_, terms, earned = self.memory.flatten(0, 2).split(self._fields, -1)
        return terms[rows], earned[rows, 0]

    def steps(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The observations and actions at `rows` (run, n)."""
        taken = self.memory.flatten(0, 2).index_select(0, rows.flatten()).unflatten(0, rows.shape)
        observation, action, *_ = taken.split(self._fields, -1)
        return observation, action
