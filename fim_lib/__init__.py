"""A FIM base station with a STAR-BD-RIS and NOMA: the model, its optimum and its agents."""

from fim_lib.experiments.compare import compare, summarise
from fim_lib.experiments.export import export
from fim_lib.experiments.files import load, save
from fim_lib.experiments.latex import to_latex
from fim_lib.experiments.matrices import channels_from_matrices
from fim_lib.experiments.rays import Rays, Scene, channels_from_rays, read_scene
from fim_lib.experiments.study import Study
from fim_lib.learning.gym_env import agent_method
from fim_lib.learning.settings import Training
from fim_lib.learning.training import Run, train
from fim_lib.model.channels import draw_channels, estimate_channels
from fim_lib.model.datasets import allocation_dataset, channel_tensors
from fim_lib.model.evaluation import evaluate
from fim_lib.model.metrics import score
from fim_lib.model.physics import Allocation
from fim_lib.model.system import System
from fim_lib.solvers.baselines import random_allocation, random_surfaces, zero_forcing
from fim_lib.solvers.bound import upper_bound
from fim_lib.solvers.solve import solve

__all__ = [
    "Allocation",
    "Rays",
    "Run",
    "Scene",
    "Study",
    "System",
    "Training",
    "agent_method",
    "allocation_dataset",
    "channel_tensors",
    "channels_from_matrices",
    "channels_from_rays",
    "compare",
    "draw_channels",
    "estimate_channels",
    "evaluate",
    "export",
    "load",
    "random_allocation",
    "random_surfaces",
    "read_scene",
    "save",
    "score",
    "solve",
    "summarise",
    "to_latex",
    "train",
    "upper_bound",
    "zero_forcing",
]
