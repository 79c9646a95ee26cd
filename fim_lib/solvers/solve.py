"""`solve`: the best allocation found for each draw."""

import math
import warnings
from collections.abc import Callable, Sequence
from numbers import Real

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from fim_lib.model import datasets
from fim_lib.model.channels import estimate_channels
from fim_lib.model.fading import Arrays
from fim_lib.model.memory import chunks
from fim_lib.model.metrics import TOLERANCE, Downlink
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System
from fim_lib.model.tensors import mapped
from fim_lib.solvers.closed_form import closed_form_obstacle, moves, search
from fim_lib.solvers.fixed import fixed_arrays, reduced, with_fixed
from fim_lib.solvers.general import assignment, stages
from fim_lib.solvers.shared import best_shared, require_separate_draws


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


def _regrouped(system: System, scattering: Tensor) -> Tensor:
    """The same scattering matrices, cut into blocks of the system's size."""
    size = math.lcm(system.group_size, scattering.shape[-1])
    blocks = scattering.unflatten(3, (system.ris_elements // size, -1))
    wide = torch.diag_embed(blocks.movedim(4, -1), dim1=4, dim2=6).flatten(6, 7).flatten(4, 5)
    cut = wide.unflatten(5, (-1, system.group_size)).unflatten(4, (-1, system.group_size))
    return cut.diagonal(0, 4, 6).movedim(-1, 4).flatten(3, 4)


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


def _solved(
    system: System,
    channels: xr.Dataset,
    effort: float,
    start: Arrays,
    fixed: Arrays,
    histories: list[list[Tensor]] | None = None,
    violations: list[dict[str, Tensor]] | None = None,
) -> xr.Dataset:
    """`solve` on checked arrays. Each chunk adds to `histories`, and may add to `violations`."""
    simpler, absorbed = reduced(system, fixed)
    closed = absorbed == fixed.keys() and not closed_form_obstacle(simpler)
    done = 0

    def of_chunk(arrays: Arrays, chunk: slice) -> dict[str, Tensor]:
        parts = {name: datasets.to_tensor(x[chunk, None]) for name, x in arrays.items()}
        if "scattering" in parts:
            parts["scattering"] = _regrouped(system, parts["scattering"])
        return parts

    def rule(tensors: Channels) -> Allocation:
        nonlocal done
        chunk = slice(done, done + len(tensors.ris_user))
        done = chunk.stop
        values = of_chunk(fixed, chunk)
        seen = with_fixed(system, tensors, values, absorbed)
        given = None
        if start:
            idle = {name: 0 * values[name] for name in absorbed}
            given = system.allocation(**of_chunk(start, chunk) | values | idle)
        history: list[Tensor] = []
        if histories is not None:
            histories.append(history)
        if closed:
            best = search.search(simpler, seen, effort, given, history.append)
        else:
            best = stages.solve(simpler, seen, effort, given, history.append).allocation
        best = best._replace(**values)
        if violations is not None and (fixed or not closed):
            excess = Downlink(system, tensors, best).excess
            violations.append({name: entries.amax(-1)[:, 0] for name, entries in excess.items()})
        return best

    if closed:
        return decide(system, channels, rule, math.ceil(search.EXPLORE[0] * math.sqrt(effort)))
    copies = stages.copies(system, effort)
    return decide(system, channels, rule, copies, assignment.bytes_per_start(system))


def solve(
    system: System,
    channels: xr.Dataset,
    effort: float = 1.0,
    start: xr.Dataset | None = None,
    trace: bool = False,
    fixed: xr.Dataset | None = None,
    shared: Sequence[str] = (),
) -> xr.Dataset:
    """The allocation with the best objective that a deterministic search finds for each draw.

    Where it finds nothing feasible, it returns its closest attempt, and warns with the names of the
    constraints. The work grows with `effort`: 0.1 is a quick look, and 10 a check of the default.

    `start` is an allocation, or part of one, to search from as well; the result is never worse than
    a feasible one. `trace` adds the variable `trace`: the best feasible objective after each
    `iteration`, which is NaN until there is one.

    The variables of `fixed` keep their values; one without `draw` serves every draw. Those named
    in `shared` get one value for all the draws, which makes the mean objective best.
    """
    if isinstance(effort, bool) or not isinstance(effort, Real) or not 0 < float(effort) <= 1e4:
        raise ValueError(f"effort must be a number above 0 and at most 10,000, not {effort!r}")
    arrays = datasets.channel_arrays(system, channels)
    if type(system) is not System:
        require_separate_draws(system, datasets.channels_from_arrays(system, arrays, slice(3)))
    start_arrays = {}
    if start is not None:
        start = datasets.completed(system, channels, start)
        start_arrays = datasets.allocation_arrays(system, start, channels)
    held = {} if fixed is None else fixed_arrays(system, channels, fixed)
    if names := [shared] if isinstance(shared, str) else list(shared):
        start_arrays = best_shared(_solved, system, channels, effort, start_arrays, held, names)
        held |= {name: start_arrays[name] for name in names}

    histories: list[list[Tensor]] = []
    violations: list[dict[str, Tensor]] = []
    recorded = histories if trace else None
    chosen = _solved(system, channels, effort, start_arrays, held, recorded, violations)
    if violations:
        _warn_if_infeasible(violations)
    if trace:
        chosen["trace"] = _trace(system, histories)
        chosen["iteration"] = 1 + np.arange(chosen.sizes["iteration"])
    return chosen
