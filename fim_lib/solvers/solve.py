"""`solve`: the best allocation found for each draw."""

import math
from collections.abc import Callable
from numbers import Real

import torch
import xarray as xr

from fim_lib.model import datasets
from fim_lib.model.channels import estimate_channels
from fim_lib.model.memory import chunks
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System
from fim_lib.solvers import assignment, descent, general, moves, refine, search
from fim_lib.solvers.closed_form import closed_form_obstacle

NESTING_EFFORT = 0.25  # From here up, the narrower problems are solved too.


def decide(
    system: System,
    channels: xr.Dataset,
    rule: Callable[[Channels], Allocation],
    starts: int = 1,
    extra_bytes: Callable[[], float] = float,
) -> xr.Dataset:
    """Apply `rule` to the channels as a method sees them, in chunks with axes (D, 1, ...).

    Each draw needs room for `starts` copies of its channels and of the height grid's fields, and
    `extra_bytes` for each start.
    """
    arrays = datasets.channel_arrays(system, channels)
    if system.estimation_error:
        arrays = datasets.channel_arrays(system, estimate_channels(system, channels))
    size = starts * (datasets.bytes_per_draw(system, arrays) / 2 + extra_bytes())
    size += moves.grid_bytes(system, arrays, moves.grid_size(system), starts)

    def apply(chunk: slice) -> Allocation:
        tensors = datasets.channels_from_arrays(system, arrays, chunk)
        chosen = rule(tensors.map(lambda values: moves.laid_out(system, values[:, None])))
        return Allocation(*(part[:, 0] for part in chosen))

    parts = chunks(len(datasets.draw_labels(channels)), size, 200e6)
    with torch.no_grad():
        return datasets.allocation_dataset(system, channels, map(apply, parts))


def _narrower(system: System) -> list[System]:
    """The problems inside this one whose optimum its own search might miss by over 0.5%."""
    if system.min_rate and system.users > system.users_per_subcarrier * system.subcarriers:
        return []  # None of them is feasible.
    changes: list[dict] = [{"ris": "reflect"}] if system.splits_energy else []
    if system.morphing_range_wavelengths:
        changes.append({"morphing_range_wavelengths": 0})
    if system.has_ris:
        sizes = range(1, system.group_size)
        changes += [{"group_size": size} for size in sizes if system.group_size % size == 0]
    if system.min_rate and system.users_per_subcarrier > 1 and system.users <= system.subcarriers:
        changes.append({"access": "oma"})
    return [system.replace(**change) for change in changes]


def _regrouped(system: System, allocation: Allocation) -> Allocation:
    """The same allocation with its scattering blocks set on the diagonal of the system's."""
    blocks = allocation.scattering.unflatten(3, (system.groups, -1))
    wide = torch.diag_embed(blocks.movedim(4, -1), dim1=4, dim2=6)
    return allocation._replace(scattering=wide.flatten(6, 7).flatten(4, 5))


def _optimum(
    system: System, channels: Channels, effort: float, known: dict[System, Allocation]
) -> Allocation:
    """Solve `system`, keeping the optimum of a narrower problem where that is better."""
    if system in known:
        return known[system]
    narrower = _narrower(system) if effort >= NESTING_EFFORT else []
    rivals = [_regrouped(system, _optimum(other, channels, effort, known)) for other in narrower]
    if closed_form_obstacle(system):
        closed = _optimum(system.replace(access="noma", min_rate=0), channels, effort, known)
        best = general.general(system, channels, closed, effort)
        for rival in rivals:
            best = general.better_of(system, channels, best, rival)
    else:
        best = search.search(system, channels, effort, rivals)
    known[system] = best
    return best


def solve(system: System, channels: xr.Dataset, effort: float = 1.0) -> xr.Dataset:
    """The allocation of highest EE that a deterministic search finds for each draw.

    Where it finds nothing feasible, it returns its closest attempt, and `evaluate` says so. The
    work grows in proportion to `effort`: 0.1 is a quick look, and 10 a check of the default.
    """
    if isinstance(effort, bool) or not isinstance(effort, Real) or not 0 < float(effort) <= 1e4:
        raise ValueError(f"effort must be a number above 0 and at most 10,000, not {effort!r}")
    width = math.sqrt(effort)

    def extra_bytes() -> float:
        """The assignments tried at once, and the Hessian's updates."""
        if not closed_form_obstacle(system):
            return 0
        hessian = 8 * width * descent.STEPS**2 * refine.variables(system)
        return assignment.bytes_per_start(system) + hessian

    def rule(tensors: Channels) -> Allocation:
        return _optimum(system, tensors, effort, {})

    return decide(system, channels, rule, math.ceil(search.EXPLORE[0] * width), extra_bytes)
