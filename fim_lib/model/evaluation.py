"""`evaluate`: datasets in, metrics out."""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from fim_lib.model import datasets
from fim_lib.model.memory import chunks, require_memory
from fim_lib.model.metrics import CONSTRAINTS, TOLERANCE, score
from fim_lib.model.physics import Allocation
from fim_lib.model.system import System

METRICS = ("energy_efficiency", "sum_rate", "total_power", "feasible", "rate", "sinr", "violation")


def _draws_innermost(values: np.ndarray) -> Tensor:
    """A copy whose draws are adjacent in memory, so that arithmetic on tiny matrices vectorises."""
    return torch.from_numpy(np.moveaxis(values, 0, -1).copy()).movedim(-1, 0)


def evaluate(system: System, channels: xr.Dataset, allocation: xr.Dataset) -> xr.Dataset:
    """Score an allocation on each draw, in double precision, repairing nothing.

    `energy_efficiency` is R_T/P_T even where `feasible` is False. `violation` says which
    constraint fails and by how much, and is 0 where it holds to 1e-4.
    """
    arrays = datasets.channel_arrays(system, channels)
    chosen = datasets.allocation_arrays(system, allocation, channels)
    draws = datasets.draw_labels(channels)
    require_memory(32 * chosen["assigned"].size, f"the metrics of {len(draws):,} draws")
    tiny = max(system.users, system.antennas, system.ris_elements) <= 4
    convert = _draws_innermost if tiny else datasets.to_tensor
    parts: dict[str, list[np.ndarray]] = {name: [] for name in METRICS}
    with torch.inference_mode():
        for chunk in chunks(len(draws), datasets.bytes_per_draw(system, arrays), 16e6):
            tensors = datasets.channels_from_arrays(system, arrays, chunk, convert)
            decided = Allocation(**{name: convert(value[chunk]) for name, value in chosen.items()})
            metrics = score(system, tensors, decided)
            for name, values in parts.items():
                values.append(getattr(metrics, name).contiguous().numpy())
    joined = {name: np.concatenate(values) for name, values in parts.items()}
    joined["violation"][joined["violation"] <= TOLERANCE] = 0
    equation = ("constraint", list(CONSTRAINTS.values()))
    return datasets.make_dataset(
        system, joined, draw=draws, constraint=list(CONSTRAINTS), equation=equation
    )
