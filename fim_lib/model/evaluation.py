"""`evaluate` and `channel_matrices`: the model on labelled datasets."""

from collections.abc import Iterator

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from fim_lib.model import datasets, pairing
from fim_lib.model.memory import chunks, require_memory
from fim_lib.model.metrics import CONSTRAINTS, TOLERANCE, Downlink
from fim_lib.model.system import System

SCORES = ("energy_efficiency", "sum_rate", "total_power", "transmit_power", "objective")
METRICS = (*SCORES, "feasible", "rate", "sinr", "violation")


def _draws_innermost(values: np.ndarray) -> Tensor:
    """A copy whose draws are adjacent in memory, so that arithmetic on tiny matrices vectorises."""
    return torch.from_numpy(np.moveaxis(values, 0, -1).copy()).movedim(-1, 0)


def downlinks(system: System, channels: xr.Dataset, allocation: xr.Dataset) -> Iterator[Downlink]:
    """The checked datasets as tensors in double precision, a chunk of draws at a time."""
    arrays = datasets.channel_arrays(system, channels)
    chosen = datasets.allocation_arrays(system, allocation, channels)
    draws = len(chosen["assigned"])
    require_memory(32 * chosen["assigned"].size, f"the metrics of {draws:,} draws")
    tiny = max(system.users, system.antennas, system.ris_elements) <= 4
    convert = _draws_innermost if tiny else datasets.to_tensor
    for chunk in chunks(draws, datasets.bytes_per_draw(system, arrays), 16e6):
        tensors = datasets.channels_from_arrays(system, arrays, chunk, convert)
        decided = system.allocation(**{name: convert(x[chunk]) for name, x in chosen.items()})
        yield Downlink(system, tensors, decided)


def require_shapes(link: Downlink) -> None:
    """A subclass's method that forgets an axis would otherwise mix the draws up in silence."""
    *batch, users, subcarriers, antennas = link.allocation.beam.shape

    def require(name: str, value: Tensor, *last: int) -> None:
        if value.shape != (*batch, *last):
            raise ValueError(f"{name} has shape {(*value.shape,)}, but needs {(*batch, *last)}")

    require("positions", link.positions, antennas, 3)
    require("direct", link.direct, users, subcarriers, antennas)
    if link.system.has_ris:
        require("bs_ris", link.bs_ris, link.system.ris_elements, subcarriers, antennas)
    require("rates", link.rate, users, subcarriers)
    require("power", link.total_power)
    require("objective_value", link.utilities, *link.utilities.shape[-1:])
    for name, excess in link.excess.items():
        require(f"the constraint {name!r}", excess, *excess.shape[len(batch) :][-1:] or [1])


def evaluate(system: System, channels: xr.Dataset, allocation: xr.Dataset) -> xr.Dataset:
    """Score an allocation on each draw, in double precision, repairing nothing.

    `energy_efficiency` is R_T/P_T, and `objective` the system's, even where `feasible` is False.
    `violation` says which constraint fails and by how much, and is 0 where it holds to 1e-4.
    """
    parts = []
    with torch.inference_mode():
        for link in downlinks(system, channels, allocation):
            require_shapes(link)
            metrics = link.metrics()
            parts.append({name: getattr(metrics, name).contiguous().numpy() for name in METRICS})
    if not channels.attrs.get("shown"):  # A method may rank its options on what `compare` shows it.
        pairing.require_truth(channels)
    joined = datasets.concatenated(parts)
    if not (joined["objective"][joined["feasible"]] >= 0).all():
        raise ValueError("objective_value is negative or NaN, but an infeasible draw counts as 0")
    joined["violation"][joined["violation"] <= TOLERANCE] = 0
    names = link.constraint_names
    equation = ("constraint", [CONSTRAINTS.get(name, "") for name in names])
    result = datasets.dataset_for(system, channels, joined, constraint=names, equation=equation)
    result["objective"].attrs["long_name"] = system.goal.label
    return result


def channel_matrices(
    system: System, channels: xr.Dataset, surfaces: xr.Dataset | None = None
) -> xr.Dataset:
    """g(y) as `direct`, H(y) as `bs_ris` and h as `ris_user`: amplitudes, not over the noise.

    `surfaces` is an allocation, or just its `height`, which is otherwise flat. Given `scattering`,
    or with no RIS, there are also the `rows` of (1): a user receives `rows @ beam`.
    """
    given = xr.Dataset() if surfaces is None else surfaces
    allocation = datasets.completed(system, channels, given)
    draws, scale = len(datasets.draw_labels(channels)), system.noise_power_w**0.5
    size = system.subcarriers * (2 * system.users + system.ris_elements) * system.antennas
    require_memory(32 * draws * size, f"the matrices of {draws:,} draws")
    parts = []
    for link in downlinks(system, channels, allocation):
        found = {"direct": scale * link.direct}
        if system.has_ris:
            found |= {"bs_ris": scale * link.bs_ris.transpose(1, 2), "ris_user": link.ris_user}
        if "scattering" in given or not system.has_ris:
            found["rows"] = scale * link.rows
        parts.append({name: x.contiguous().numpy(force=True) for name, x in found.items()})
    arrays = datasets.concatenated(parts)
    return datasets.dataset_for(system, channels, arrays).assign_attrs(channels.attrs)
