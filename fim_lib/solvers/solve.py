"""`solve`: the best allocation found for each draw."""

import math
import warnings
from collections.abc import Callable
from numbers import Real

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from fim_lib.model import datasets
from fim_lib.model.channels import estimate_channels
from fim_lib.model.memory import chunks
from fim_lib.model.metrics import TOLERANCE
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System
from fim_lib.model.tensors import mapped
from fim_lib.solvers.closed_form import closed_form_obstacle, moves, search
from fim_lib.solvers.general import assignment, stages


def decide(
    system: System,
    channels: xr.Dataset,
    rule: Callable[[Channels], Allocation],
    copies: int = 1,
    extra_bytes: float = 0,
) -> xr.Dataset:
    """Apply `rule` to the channels as a method sees them, in chunks with axes (D, 1, ...).

    Each draw needs room for `copies` of its channels and of the height grid's fields, and
    `extra_bytes` for each copy.
    """
    arrays = datasets.channel_arrays(system, channels)
    if system.estimation_error:
        arrays = datasets.channel_arrays(system, estimate_channels(system, channels))
    size = copies * (datasets.bytes_per_draw(system, arrays) / 2 + extra_bytes)
    size += moves.grid_bytes(system, arrays, moves.grid_size(system), copies)

    def apply(chunk: slice) -> Allocation:
        tensors = datasets.channels_from_arrays(system, arrays, chunk)
        chosen = rule(tensors.map(lambda values: moves.laid_out(system, values[:, None])))
        return mapped(lambda part: part[:, 0], chosen)

    parts = chunks(len(datasets.draw_labels(channels)), size, 200e6)
    with torch.no_grad():
        return datasets.allocation_dataset(system, channels, map(apply, parts))


def _regrouped(system: System, allocation: Allocation) -> Allocation:
    """The same allocation with its scattering matrices cut into blocks of the system's size."""
    size = math.lcm(system.group_size, allocation.scattering.shape[-1])
    blocks = allocation.scattering.unflatten(3, (system.ris_elements // size, -1))
    wide = torch.diag_embed(blocks.movedim(4, -1), dim1=4, dim2=6).flatten(6, 7).flatten(4, 5)
    cut = wide.unflatten(5, (-1, system.group_size)).unflatten(4, (-1, system.group_size))
    return allocation._replace(scattering=cut.diagonal(0, 4, 6).movedim(-1, 4).flatten(3, 4))


def _trace(system: System, histories: list[list[Tensor]]) -> tuple:
    """The utilities that each chunk recorded, as one variable in the objective's units."""
    length = max(map(len, histories))
    padded = [torch.stack(one + one[-1:] * (length - len(one)), 1) for one in histories]
    utility = torch.cat(padded).cummax(1).values
    value = torch.where(utility > 0, 1 / utility if system.goal.minimise else utility, math.nan)
    attrs = {"units": system.goal.units, "long_name": system.goal.label}
    return ("draw", "iteration"), value.numpy(), attrs


def _warn_if_infeasible(violations: list[dict[str, Tensor]]) -> None:
    """Name each constraint that some draws miss, given the violations (D,) of each chunk."""
    by_name = {name: torch.cat([chunk[name] for chunk in violations]) for name in violations[0]}
    missed = {name: ~(violation <= TOLERANCE) for name, violation in by_name.items()}
    infeasible = torch.stack(list(missed.values())).any(0)
    if infeasible.any():
        causes = [
            f"{name!r} fails on {int(draws.sum())}, by up to {by_name[name].max():.3g}"
            for name, draws in missed.items()
            if draws.any()
        ]
        warnings.warn(
            f"solve found nothing feasible on {int(infeasible.sum())} of {len(infeasible)} draws, "
            f"and returns its closest attempts: the constraint {'; '.join(causes)}",
            stacklevel=3,
        )


def solve(
    system: System,
    channels: xr.Dataset,
    effort: float = 1.0,
    start: xr.Dataset | None = None,
    trace: bool = False,
) -> xr.Dataset:
    """The allocation with the best objective that a deterministic search finds for each draw.

    Where it finds nothing feasible, it returns its closest attempt, and warns with the names of the
    constraints. The work grows with `effort`: 0.1 is a quick look, and 10 a check of the default.

    `start` is an allocation, or part of one, to search from as well; the result is never worse than
    a feasible one. `trace` adds the variable `trace`: the best feasible objective after each
    `iteration`, which is NaN until there is one.
    """
    if isinstance(effort, bool) or not isinstance(effort, Real) or not 0 < float(effort) <= 1e4:
        raise ValueError(f"effort must be a number above 0 and at most 10,000, not {effort!r}")
    datasets.channel_arrays(system, channels)
    start_arrays = {}
    if start is not None:
        start = datasets.completed(system, channels, start)
        start_arrays = datasets.allocation_arrays(system, start, channels)
    closed = not closed_form_obstacle(system)
    histories: list[list[Tensor]] = []
    violations: list[dict[str, Tensor]] = []
    done = 0

    def rule(tensors: Channels) -> Allocation:
        nonlocal done
        chunk = slice(done, done + len(tensors.ris_user))
        done = chunk.stop
        given = None
        if start_arrays:
            parts = {name: datasets.to_tensor(x[chunk, None]) for name, x in start_arrays.items()}
            given = _regrouped(system, system.allocation(**parts))
        history: list[Tensor] = []
        if trace:
            histories.append(history)
        if closed:
            return search.search(system, tensors, effort, given, history.append)
        best = stages.solve(system, tensors, effort, given, history.append)
        violations.append({name: entries.amax(-1)[:, 0] for name, entries in best.excess.items()})
        return best.allocation

    if closed:
        chosen = decide(system, channels, rule, math.ceil(search.EXPLORE[0] * math.sqrt(effort)))
    else:
        chosen = decide(
            system,
            channels,
            rule,
            stages.copies(system, effort),
            assignment.bytes_per_start(system),
        )
        _warn_if_infeasible(violations)
    if trace:
        chosen["trace"] = _trace(system, histories)
        chosen["iteration"] = 1 + np.arange(chosen.sizes["iteration"])
    return chosen
