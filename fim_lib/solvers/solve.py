"""`solve`: the best allocation found for each draw."""

import math
from collections.abc import Callable

import torch
import xarray as xr

from fim_lib.model import datasets
from fim_lib.model.channels import estimate_channels
from fim_lib.model.memory import chunks
from fim_lib.model.physics import Allocation, Channels, channel_rows
from fim_lib.model.system import System
from fim_lib.solvers import search, sweeps
from fim_lib.solvers.general import general
from fim_lib.solvers.closed_form import closed_form, closed_form_obstacle


def decide(
    system: System,
    channels: xr.Dataset,
    rule: Callable[[Channels, slice], Allocation],
    copies: float = 1,
) -> xr.Dataset:
    """Apply `rule` to chunks of the estimated channels; it holds `copies` of a draw at a time."""
    arrays = datasets.channel_arrays(system, channels)
    if system.estimation_error:
        arrays = datasets.channel_arrays(system, estimate_channels(system, channels))
    size = copies * datasets.bytes_per_draw(system, arrays)
    parts = (
        rule(datasets.channels_from_arrays(system, arrays, chunk), chunk)
        for chunk in chunks(len(datasets.draw_labels(channels)), size, 128e6)
    )
    return datasets.allocation_dataset(system, channels, parts)


def solve(system: System, channels: xr.Dataset, effort: float = 1.0) -> xr.Dataset:
    """The allocation of highest energy efficiency that a deterministic search finds."""

    def rule(tensors: Channels, _: slice) -> Allocation:
        tensors = tensors.map(lambda values: sweeps.laid_out(system, values[:, None]))
        height, scattering, *_ = search.search(system, tensors, effort)
        rows = channel_rows(system, tensors, height, scattering)
        best = closed_form(system, rows, height, scattering)
        if closed_form_obstacle(system):
            best = general(system, tensors, best, effort)
        return Allocation(*(part[:, 0] for part in best))

    with torch.no_grad():
        return decide(system, channels, rule, math.ceil(40 * effort))
