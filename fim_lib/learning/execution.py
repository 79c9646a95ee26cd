"""Where training runs, and how its steps are replayed on a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fim_lib.learning.settings import Training


def choose_device(device: str) -> torch.device:
    """ "auto" is a CUDA GPU if there is one, and the CPU otherwise."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device.partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'auto', 'cpu' or 'cuda', not {device!r}")
    if device != "cpu" and not torch.cuda.is_available():
        raise ValueError(f"device={device!r}, but torch finds no CUDA GPU")
    return torch.device(device)


def seconds_per_stack(training: Training) -> float:
    """A rough cost on a GPU, where the number of kernels counts and the number of runs hardly."""
    episode = training.steps_per_episode * 4e-4 + training.updates_per_episode * 8e-4
    return training.episodes * episode


class Graphed:
    """A function of tensors captured once as a CUDA graph, so that a later call is one launch.

    Its arguments, noise included, are copied in before every replay: the graph draws no random
    numbers that could freeze. The warm-up that capture needs is the first three real calls. Each
    call overwrites the previous one's result.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.function, self.device, self.calls = function, device, 0

    def __call__(self, *arguments: Any) -> Any:
        self.calls += 1
        with torch.cuda.device(self.device):
            if self.calls <= 3:
                side = torch.cuda.Stream()
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    result = self.function(*arguments)
                torch.cuda.synchronize()
                return result
            if self.calls == 4:
                self.kept = tree_map_only(Tensor, Tensor.clone, arguments)
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph):
                    self.result = self.function(*self.kept)
            for kept, new in zip(tree_leaves(self.kept), tree_leaves(arguments), strict=True):
                if kept is not None:
                    kept.copy_(new)
            self.graph.replay()
            return self.result
