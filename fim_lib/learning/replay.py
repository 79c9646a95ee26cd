"""Replay memory for a stack of runs: whole episodes, sized for the steps that will be taken."""

import torch
from torch import Tensor

from fim_lib.learning.settings import Training


class Replay:
    """`memory` is (run, episode, step, ·): a step's observation, action, reward terms, and its
    reward beside the baseline.

    An episode ends with one more row, so a step's next observation is always in the next row.
    """

    def __init__(
        self, training: Training, runs: int, sizes: tuple[int, int, int], device: torch.device
    ) -> None:
        self.steps, self.fields = training.steps_per_episode, [*sizes, 2]
        self.recency = training.recency
        self.capacity = min(training.episodes, training.replay_capacity // self.steps)
        shape = runs, self.capacity, self.steps + 1, sum(self.fields)
        self.memory = torch.empty(shape, device=device)

    def store(
        self, episode: int, observations: Tensor, actions: Tensor, terms: Tensor, rewards: Tensor
    ) -> None:
        """Keep an episode (run, step, ·), over the oldest one if the memory is full."""
        slot, size = self.memory[:, episode % self.capacity], self.fields[0]
        slot[:, :, :size] = observations
        slot[:, :-1, size:] = torch.cat([actions, terms, rewards], -1)
        slot[:, -1, size:] = 0

    def locate(self, uniform: Tensor, episodes: int) -> Tensor:
        """Rows of stored steps, for numbers u in [0, 1), after this many episodes.

        A step's age, as a share of all that is stored, is 1 − u to the power of `recency`.
        """
        kept = min(episodes, self.capacity) * self.steps
        newer = ((1 - uniform) ** self.recency * kept).ceil().clamp(min=1).long()
        step = (episodes * self.steps - newer) % (self.capacity * self.steps)
        return step + step // self.steps

    def read(self, memory: Tensor, rows: Tensor) -> list[Tensor]:
        """The four fields at `rows` of one run's memory, and then the next observations."""
        fields = memory.flatten(0, 1).split(self.fields, -1)
        return [
            *(field.index_select(0, rows) for field in fields),
            fields[0].index_select(0, rows + 1),
        ]
