"""A FIM base station with a STAR-BD-RIS and NOMA: the model, its optimum and its agents."""

from importlib import import_module
from types import ModuleType

from fim_lib.analysis import statistics
from fim_lib.analysis.compare import compare
from fim_lib.analysis.summary import summarise
from fim_lib.io.export import export
from fim_lib.io.factory import read_scene
from fim_lib.io.files import load, save
from fim_lib.io.latex import to_latex
from fim_lib.io.matrices import channels_from_matrices
from fim_lib.io.rays import Rays, Scene, channels_from_rays, users_with_paths
from fim_lib.io.tracers import scene_from_deepmimo, scene_from_sionna
from fim_lib.learning import losses
from fim_lib.learning.outside import agent_method
from fim_lib.learning.runs import Run, train
from fim_lib.learning.settings import Training
from fim_lib.model.channels import draw_channels, estimate_channels
from fim_lib.model.datasets import allocation_dataset, channel_tensors
from fim_lib.model.evaluation import channel_matrices, evaluate
from fim_lib.model.metrics import Downlink, score
from fim_lib.model.physics import Allocation
from fim_lib.model.system import Goal, System, Variable
from fim_lib.solvers.baselines import random_allocation, random_surfaces, zero_forcing
from fim_lib.solvers.bound.branching import upper_bound
from fim_lib.solvers.closed_form.labelled import closed_form
from fim_lib.solvers.solve import solve
from fim_lib.study import Study

__all__ = [
    "Allocation",
    "Downlink",
    "Goal",
    "Rays",
    "Run",
    "Scene",
    "Study",
    "System",
    "Training",
    "Variable",
    "agent_method",
    "allocation_dataset",
    "channel_matrices",
    "channel_tensors",
    "channels_from_matrices",
    "channels_from_rays",
    "closed_form",
    "compare",
    "draw_channels",
    "estimate_channels",
    "evaluate",
    "export",
    "load",
    "losses",
    "random_allocation",
    "random_surfaces",
    "read_scene",
    "save",
    "scene_from_deepmimo",
    "scene_from_sionna",
    "score",
    "solve",
    "statistics",
    "summarise",
    "to_latex",
    "train",
    "upper_bound",
    "users_with_paths",
    "zero_forcing",
]


def __getattr__(name: str) -> ModuleType:
    """`fim.plotting` loads Matplotlib and sets its style, so it waits until it is asked for."""
    if name != "plotting":
        raise AttributeError(f"module 'fim_lib' has no attribute {name!r}")
    return import_module("fim_lib.report.plotting")
