"""Where training runs, and how an update is replayed on a GPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from fim_lib.learning.agents import Batch


def choose_device(device: str) -> torch.device:
    """ "auto" is a CUDA GPU if there is one, and the CPU otherwise."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device.partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'auto', 'cpu' or 'cuda', not {device!r}")
    if device != "cpu" and not torch.cuda.is_available():
        raise ValueError(f"device={device!r}, but torch finds no CUDA GPU")
    return torch.device(device)


class GraphedUpdate:
    """An update captured once as a CUDA graph, so that each later one is a single launch.

    The batch, policy noise included, is copied in before every replay: the graph draws no random
    numbers that could freeze. The warm-up that capture needs is the first three real updates.
    """

    def __init__(self, update: Callable[[Batch], Tensor]) -> None:
        self.update, self.calls = update, 0

    def __call__(self, batch: Batch) -> Tensor:
        self.calls += 1
        with torch.cuda.device(batch.reward.device):
            if self.calls <= 3:
                side = torch.cuda.Stream()
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    result = self.update(batch)
                torch.cuda.synchronize()
                return result
            if self.calls == 4:
                self.batch, self.graph = Batch(*(x.clone() for x in batch)), torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph):
                    self.result = self.update(self.batch)
            for kept, new in zip(self.batch, batch, strict=True):
                kept.copy_(new)
            self.graph.replay()
            return self.result
