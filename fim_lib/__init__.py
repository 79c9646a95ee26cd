"""A FIM base station with a STAR-BD-RIS and NOMA: the model, its optimum and its agents."""

from fim_lib.experiments.compare import compare
from fim_lib.experiments.matrices import channels_from_matrices
from fim_lib.experiments.rays import Rays, Scene, channels_from_rays, read_scene
from fim_lib.model.channels import draw_channels, estimate_channels
from fim_lib.model.datasets import allocation_dataset, channel_tensors
from fim_lib.model.evaluation import evaluate
from fim_lib.model.metrics import score
from fim_lib.model.physics import Allocation
from fim_lib.model.system import System
from fim_lib.solvers.solve import solve

__all__ = [
    "Allocation",
    "Rays",
    "Scene",
    "System",
    "allocation_dataset",
    "channel_tensors",
    "channels_from_matrices",
    "channels_from_rays",
    "compare",
    "draw_channels",
    "estimate_channels",
    "evaluate",
    "read_scene",
    "score",
    "solve",
]
