"""A FIM base station with a STAR-BD-RIS and NOMA: the model, its optimum and its agents."""

from fim_lib.experiments.compare import compare
from fim_lib.model.channels import draw_channels, estimate_channels
from fim_lib.model.datasets import allocation_dataset, channel_tensors
from fim_lib.model.evaluation import evaluate
from fim_lib.model.metrics import score
from fim_lib.model.physics import Allocation
from fim_lib.model.system import System
from fim_lib.solvers.solve import solve

__all__ = [
    "Allocation",
    "System",
    "allocation_dataset",
    "channel_tensors",
    "compare",
    "draw_channels",
    "estimate_channels",
    "evaluate",
    "score",
    "solve",
]
