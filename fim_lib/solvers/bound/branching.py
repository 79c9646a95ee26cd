"""`upper_bound`: branch and bound over the users and the heights (see docs/bounds.md)."""

import math
from numbers import Real

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from fim_lib.model import datasets, pairing
from fim_lib.model.evaluation import evaluate
from fim_lib.model.memory import require_memory
from fim_lib.model.physics import Channels
from fim_lib.model.system import System
from fim_lib.solvers.bound import relaxation
from fim_lib.solvers.bound.relaxation import Nodes
from fim_lib.solvers.closed_form import closed_form_obstacle, moves, water_fill
from fim_lib.solvers.solve import solve

QUICK_WORK, WORK = 8_000, 2_000_000  # Relaxations for each draw, without a `gap` and with one.
BATCH = 8192  # Relaxations solved at once.
POINTS_PER_WAVELENGTH = 8  # Of the grid in a wide box.
NARROW = 0.25  # A box this wide, in wavelengths, is bounded at its corners.
ROUNDING = 1e-9


def _widths(system: System, depth: int) -> Tensor:
    """The sides (M,) of every box at `depth`: the antennas take turns to be halved."""
    splits = max(0, depth - system.subcarriers)
    halvings = (splits + torch.arange(system.antennas).flip(0)) // system.antennas
    return system.morphing_range_wavelengths / 2.0 ** halvings.double()


def _children(system: System, parents: Nodes, ways: int) -> Nodes:
    """Each of `parents`, which have one depth, as `ways` parts that cover it."""
    depth, way = int(parents.depth[0]), torch.arange(ways).repeat(len(parents.depth))
    nodes = Nodes(*(part.repeat_interleave(ways, 0) for part in parents))
    if depth < system.subcarriers:
        nodes.user[:, depth] = way
    nodes.low.add_(way[:, None] * (_widths(system, depth) - _widths(system, depth + 1)))
    return nodes._replace(depth=nodes.depth + 1)


def _root(system: System, ceiling: Tensor) -> Nodes:
    """The whole problem, bounded by the closed form on the links' ceilings (U, N)."""
    low = ceiling.new_zeros(1, system.antennas)
    bound = water_fill(system, ceiling.amax(0, keepdim=True), system.circuit_power(low))[1]
    size = 1 + system.ris_elements * (system.has_ris and system.group_size == 1)
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(1, 2, size, 2, dtype=torch.complex128, generator=generator)
    return Nodes(torch.tensor([0]), torch.tensor([[0] * system.subcarriers]), low, bound, start)


def branch_and_bound(system: System, channels: Channels, target: float, work: float) -> float:
    """One draw's bound, refined until it is at most `target` or `work` is spent.

    It is the largest bound over parts that cover the problem, so `target` only says when to stop.
    """
    limits = relaxation.link_limits(system, channels)
    nodes, span = _root(system, limits[0]), system.morphing_range_wavelengths
    size, links = nodes.start.shape[2], system.users * system.subcarriers
    deepest = system.subcarriers + 12 * (system.antennas if span else 1)
    settled, batch = 0.0, min(BATCH, work / 6)
    while len(nodes.bound) and nodes.bound.max() > target:
        depth = int(nodes.depth[nodes.bound.argmax()])
        ways = system.users if depth < system.subcarriers else 2 if span else 1
        width = _widths(system, depth + 1)
        corners = depth >= system.subcarriers and float(width.max()) <= NARROW
        points = 1 + (span > 0 if corners else math.ceil(width.max() * POINTS_PER_WAVELENGTH))
        count = ways * (points**system.antennas if corners else points * system.antennas)
        cost = count * math.ceil(size * (size + links / 16) / 30)
        if cost > min(work, 16 * BATCH):
            break
        same = (nodes.depth == depth).nonzero()[:, 0]
        taken = same[nodes.bound[same].argsort(descending=True, stable=True)]
        taken = taken[: max(1, int(min(batch, work) // cost))]
        work -= max(cost * len(taken), BATCH / 16)  # A small batch takes as long as this.

        children = _children(system, Nodes(*(part[taken] for part in nodes)), ways)
        offsets = torch.linspace(0, 1, points, dtype=torch.float64)[:, None] * width
        children = relaxation.relax(system, channels, limits, children, offsets, corners)
        done = (children.bound <= target) | (depth + 1 == deepest)
        settled = max(settled, float((children.bound * done).max()))
        nodes.bound[taken] = 0
        nodes = Nodes(*map(torch.cat, zip(nodes, children, strict=True)))
        nodes = Nodes(*(part[nodes.bound > settled] for part in nodes))
    return max([settled, *nodes.bound.tolist()]) * (1 + ROUNDING)


def upper_bound(
    system: System, channels: xr.Dataset, gap: float | None = None, work: float | None = None
) -> xr.DataArray:
    """For each draw, an EE or sum rate that no feasible allocation can exceed on these channels.

    With a `gap` such as 0.01, it is refined until it is that near to what `solve` finds, and the
    coordinate `gap` says how near it came. A draw stops after `work` relaxations, by default WORK
    with a `gap` and QUICK_WORK without. Minimum rates and impairments, which only lower the
    optimum, are left out, so the bound holds under them but may stay far.
    """
    arrays = datasets.channel_arrays(system, channels)
    pairing.require_truth(channels)
    if obstacle := closed_form_obstacle(system.model_copy(update={"min_rate": 0.0})):
        raise ValueError(f"upper_bound is not proven for {obstacle}")
    for name, value in {"gap": gap, "work": work}.items():
        number = isinstance(value, Real) and not isinstance(value, bool)
        if value is not None and not (number and 0 < value < math.inf):
            raise ValueError(f"{name} must be a finite number above 0, not {value!r}")
    size = moves.grid_size(system, relaxation.POINTS_PER_WAVELENGTH)
    require_memory(size * datasets.bytes_per_draw(system, arrays) * system.users, "one draw")

    found = np.zeros(len(datasets.draw_labels(channels)))
    if gap:
        metrics = evaluate(system, channels, solve(system, channels))
        found = metrics.objective.where(metrics.feasible, 0).values
    bounds = np.empty_like(found)
    for draw, target in enumerate(found * (1 + (gap or 0)) / (1 + 2 * ROUNDING)):
        one = datasets.channels_from_arrays(system, arrays, slice(draw, draw + 1))
        one = one.map(lambda values: values[0])
        bounds[draw] = branch_and_bound(system, one, target, work or (WORK if gap else QUICK_WORK))
    result = datasets.dataset_for(system, channels, {"objective": bounds})["objective"]
    if gap:
        result = result.assign_coords(gap=(result / found - 1).assign_attrs(units="1"))
    return result.rename("upper_bound")
