"""`solve`: the best allocation found for each draw."""

import math
from collections.abc import Callable
from numbers import Real
from operator import itemgetter

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from fim_lib.model import datasets
from fim_lib.model.channels import estimate_channels
from fim_lib.model.memory import chunks
from fim_lib.model.metrics import score
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System
from fim_lib.model.tensors import mapped
from fim_lib.solvers import descent, general, moves, search, starts
from fim_lib.solvers.beams import nulls
from fim_lib.solvers.closed_form import closed_form_obstacle
from fim_lib.solvers.refine import Variables

NESTING_EFFORT = 0.25  # From here up, the narrower problems are solved too.


def decide(
    system: System,
    channels: xr.Dataset,
    rule: Callable[[Channels], Allocation],
    copies: int = 1,
    extra_bytes: Callable[[], float] = float,
) -> xr.Dataset:
    """Apply `rule` to the channels as a method sees them, in chunks with axes (D, 1, ...).

    Each draw needs room for `copies` of its channels and of the height grid's fields, and
    `extra_bytes` for each copy.
    """
    arrays = datasets.channel_arrays(system, channels)
    if system.estimation_error:
        arrays = datasets.channel_arrays(system, estimate_channels(system, channels))
    size = copies * (datasets.bytes_per_draw(system, arrays) / 2 + extra_bytes())
    size += moves.grid_bytes(system, arrays, moves.grid_size(system), copies)

    def apply(chunk: slice) -> Allocation:
        tensors = datasets.channels_from_arrays(system, arrays, chunk)
        chosen = rule(tensors.map(lambda values: moves.laid_out(system, values[:, None])))
        return mapped(lambda part: part[:, 0], chosen)

    parts = chunks(len(datasets.draw_labels(channels)), size, 200e6)
    with torch.no_grad():
        return datasets.allocation_dataset(system, channels, map(apply, parts))


def _narrower(system: System) -> list[System]:
    """The problems inside this one that are solved apart. The general solver holds the others."""
    closed, changes = not closed_form_obstacle(system), list[dict]()
    if system.splits_energy and (closed or system.coupled_phases):
        changes.append({"ris": "reflect"})
    if system.morphing_range_wavelengths and closed:
        changes.append({"morphing_range_wavelengths": 0})
    if system.has_ris:
        sizes = range(1, system.group_size)
        changes += [{"group_size": size} for size in sizes if system.group_size % size == 0]
    narrower = [system.model_copy(update=change) for change in changes]
    return narrower if type(system) is System else [*narrower, starts.plain(system)]


def _regrouped(system: System, allocation: Allocation) -> Allocation:
    """The same allocation with its scattering matrices cut into blocks of the system's size."""
    size = math.lcm(system.group_size, allocation.scattering.shape[-1])
    blocks = allocation.scattering.unflatten(3, (system.ris_elements // size, -1))
    wide = torch.diag_embed(blocks.movedim(4, -1), dim1=4, dim2=6).flatten(6, 7).flatten(4, 5)
    cut = wide.unflatten(5, (-1, system.group_size)).unflatten(4, (-1, system.group_size))
    return allocation._replace(scattering=cut.diagonal(0, 4, 6).movedim(-1, 4).flatten(3, 4))


def _ignore(value: Tensor) -> None:
    """Record nothing."""


def _without_sharing(
    system: System, channels: Channels, effort: float, found: Allocation
) -> Allocation:
    """The answer under OMA, on the draws where a quick search comes near the best of `found`.

    The later half of `found` is such a search, if there is no closed form.
    """
    alone = system.replace(access="oma")
    if closed_form_obstacle(alone):
        halves = mapped(lambda part: part.chunk(2, dim=1)[1], found)
        quick, share = general.best_of(system, channels, [halves], _ignore), 0.95
    else:
        quick, share = search.search(alone, channels, 0.1), 0.8
    ours, theirs = (score(system, channels, one).feasible_utility.amax(1) for one in (quick, found))
    near = ours > share * theirs
    if not near.any():
        return quick
    exact = _optimum(alone, channels.map(itemgetter(near)), effort, {})
    return mapped(lambda old, new: old.index_put((near,), new), quick, exact)


def _optimum(
    system: System,
    channels: Channels,
    effort: float,
    known: dict[System, Allocation],
    record: general.Record = _ignore,
) -> Allocation:
    """Solve `system`, keeping the optimum of a narrower problem where that is better."""
    if system in known:
        return known[system]
    nested = effort >= NESTING_EFFORT and general.can_serve(system)
    narrower = _narrower(system) if nested else []
    rivals = [_regrouped(system, _optimum(other, channels, effort, known)) for other in narrower]
    if not closed_form_obstacle(system):
        known[system] = search.search(system, channels, effort, rivals, record)
        return known[system]
    found = general.general(system, channels, effort, nested, record)
    alone = system.replace(access="oma")
    if nested and general.can_serve(alone) and (nulls(system) or not closed_form_obstacle(alone)):
        rivals.append(_without_sharing(system, channels, effort, found))
    known[system] = general.best_of(system, channels, [found, *rivals], record)
    return known[system]


def _trace(system: System, histories: list[list[Tensor]]) -> tuple:
    """The utilities that each chunk recorded, as one variable in the objective's units."""
    length = max(map(len, histories))
    padded = [torch.stack(one + one[-1:] * (length - len(one)), 1) for one in histories]
    utility = torch.cat(padded).cummax(1).values
    value = torch.where(utility > 0, 1 / utility if system.goal.minimise else utility, math.nan)
    attrs = {"units": system.goal.units, "long_name": system.goal.label}
    return ("draw", "iteration"), value.numpy(), attrs


def solve(
    system: System,
    channels: xr.Dataset,
    effort: float = 1.0,
    start: xr.Dataset | None = None,
    trace: bool = False,
) -> xr.Dataset:
    """The allocation with the best objective that a deterministic search finds for each draw.

    Where it finds nothing feasible, it returns its closest attempt, and `evaluate` says so. The
    work grows in proportion to `effort`: 0.1 is a quick look, and 10 a check of the default.

    `start` is an allocation, or part of one, to search from as well; the result is never worse than
    a feasible one. `trace` adds the variable `trace`: the best feasible objective after each
    `iteration`, which is NaN until there is one.
    """
    if isinstance(effort, bool) or not isinstance(effort, Real) or not 0 < float(effort) <= 1e4:
        raise ValueError(f"effort must be a number above 0 and at most 10,000, not {effort!r}")
    width, given, done = math.sqrt(effort), {}, 0
    histories: list[list[Tensor]] = []
    datasets.channel_arrays(system, channels)
    if start is not None:
        start = datasets.completed(system, channels, start)
        given = datasets.allocation_arrays(system, start, channels)

    closed = not closed_form_obstacle(system)
    judge = system.replace(estimation_error=0) if closed else system  # The closed form trusts.

    def hessian_bytes() -> float:
        return 0 if closed else 4 * width * descent.STEPS**2 * Variables(system).count

    def rule(tensors: Channels) -> Allocation:
        nonlocal done
        histories.append([])
        record = histories[-1].append if trace else _ignore
        best = _optimum(system, tensors, effort, {}, record)
        if given:
            chunk, done = slice(done, done + len(best.beam)), done + len(best.beam)
            parts = {name: datasets.to_tensor(x[chunk, None]) for name, x in given.items()}
            first = _regrouped(system, system.allocation(**parts))
            found = general.continued(judge, tensors, first, max(effort, 0.25), record)
            best = general.best_of(judge, tensors, [best, found, first], record)
        return best

    copies = search.EXPLORE[0] * (1 if closed else 24 if system.estimation_error else 6)
    chosen = decide(system, channels, rule, math.ceil(copies * width), hessian_bytes)
    if trace:
        chosen["trace"] = _trace(system, histories)
        chosen["iteration"] = 1 + np.arange(chosen.sizes["iteration"])
    return chosen
