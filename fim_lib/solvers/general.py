"""The solver for any model: gradient ascent from heuristic starts (see docs/solvers.md).

A batch holds B problems. Each is a draw, or a narrower version of one, so that those are solved in
the same steps as they would be alone.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from fim_lib.model import access
from fim_lib.model.metrics import TOLERANCE, Downlink
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System
from fim_lib.solvers import beams, descent, moves, search, starts
from fim_lib.solvers.closed_form import closed_form_obstacle
from fim_lib.solvers.descent import Descent
from fim_lib.solvers.refine import Start, Variables, beams_are_known
from fim_lib.solvers.search import pick
from fim_lib.solvers.standing import Incumbent, assess, scenarios

# How many starts take each iteration of the screen, each round of descent, and each round after
# the exchange. The screen ignores how orthogonal the users are, so under SDMA more starts go on.
SCREEN = (28, 28, 18, 12)
FIRST, SECOND = (5, 4, 2), (5, 3, 2, 1, 1, 1)
FIRST_SDMA = (12, 5, 2)
FIRST_FREE, SECOND_FREE = (16, 16, 12, 8, 6, 4, 3, 2), (6, 6, 4, 3, 2, 2, *[1] * 10)
HOPELESS = 0.08  # A narrower problem is dropped once its log utility is this far behind.

Record = Callable[[Tensor], None]  # Is told the best feasible utility so far, (D,).


class Batch:
    """The problems that are still being solved, and the best allocation met for every one."""

    def __init__(
        self, system: System, channels: Channels, like: Allocation, draws: int, record: Record
    ) -> None:
        self.system, self.variables, self.draws = system, Variables(system), draws
        self.all_channels, self.best, self.record = channels, Incumbent(like), record
        self.keep(torch.arange(len(like.height)))

    def keep(self, index: Tensor) -> None:
        """Go on with the problems `index` only."""
        self.index, system = index, self.system
        self.channels = self.all_channels.map(lambda x: moves.laid_out(system, x[index]))
        self.possible = (
            scenarios(system, self.channels) if system.estimation_error else self.channels
        )

    def offer(self, allocation: Allocation, tolerance: float = 1e-9) -> None:
        """Keep any of these allocations that the model ranks above the best."""
        link = Downlink(self.system, self.possible, allocation)
        self.best.offer(self.index, link.allocation, *assess(link), tolerance)
        self.record((self.standing() / self.system.subcarriers).exp())

    def standing(self) -> Tensor:
        """The best rank of each draw, (D,), over its versions."""
        return self.best.rank.view(-1, self.draws).amax(0)

    def measure(self, start: Start, x: Tensor, ambition: float = 1.0) -> tuple[Tensor, Tensor]:
        """The values, times `ambition`, and the slacks at x."""
        link = self.variables.link(self.channels, start, x)
        if self.system.estimation_error:
            link = Downlink(self.system, self.possible, link.allocation, interferes=link.interferes)
        values, slack = assess(link, self.variables.known, start["user"])
        self.best.offer(self.index, link.allocation, values, slack)
        self.record((self.standing() / self.system.subcarriers).exp())
        return ambition * values, slack

    def merit(self, allocation: Allocation) -> Tensor:
        """The least value less a penalty, for allocations with any further first axes."""
        values, slack = assess(Downlink(self.system, self.channels, allocation))
        return (values.amin(-1) + 10 * slack.clamp(max=0).sum(-1)).nan_to_num(-torch.inf)

    def polish(
        self, allocation: Allocation, sizes: Sequence[int], warm: Descent | None = None
    ) -> tuple[Start, Descent]:
        """Descend from `allocation`, keeping the best `sizes` in turn and one in the end."""
        start = self.variables.start(self.channels, allocation)
        state = descent.begin(
            allocation.height.new_zeros(*start["user"].shape[:2], self.variables.count)
        )
        if warm is not None:
            count = state.x.shape[1]
            state = state._replace(
                share=warm.share.expand(-1, count, -1),
                multiplier=warm.multiplier.expand(-1, count, -1),
            )
        for keep in [*sizes[1:], 1]:
            start = {name: moves.laid_out(self.system, part) for name, part in start.items()}
            state = descent.descend(partial(self.measure, start), state)
            order = search.leaders(state.merit, keep)
            reached = self.standing()[self.index % self.draws]
            hopeful = state.merit.amax(1) > reached - HOPELESS * self.system.subcarriers
            hopeful |= self.index < self.draws
            start = {name: pick(part, order)[hopeful] for name, part in start.items()}
            state = Descent(*(pick(part, order)[hopeful] for part in state))
            if not hopeful.all():
                self.keep(self.index[hopeful])
        return start, state

    def height_moves(self, start: Start, state: Descent, count: int) -> Allocation:
        """The `count` best moves of one antenna to a height well away from its own."""
        system, size = self.system, moves.grid_size(self.system)
        here = self.variables.start(self.channels, self.reached(start, state))
        wide = {name: part.expand(-1, size, *part.shape[2:]) for name, part in here.items()}
        grid = torch.linspace(0, 1, size, dtype=torch.float64).sqrt().asin()[:, None]
        x, found, merits = state.x.new_zeros(len(state.x), size, state.x.shape[2]), [], []
        for moved in torch.eye(system.antennas, dtype=torch.bool):
            angle = torch.where(moved, grid, here["angle"])
            link = self.variables.link(self.channels, wide | {"angle": angle}, x)
            values, slack = assess(link, self.variables.known, wide["user"])
            merit = descent.lagrangian(values, slack, state)[0].nan_to_num(-1e300)
            near = (angle.sin() ** 2 - here["angle"].sin() ** 2).abs().sum(-1) < 1.2 / size
            order = search.leaders(merit - 1e3 * near, 1)
            found.append(starts.picked(link.allocation, order))
            merits.append(pick(merit, order))
        return starts.picked(starts.joined(found), search.leaders(torch.cat(merits, 1), count))

    def reached(self, start: Start, state: Descent) -> Allocation:
        """The allocation at the last iterate."""
        return self.variables.link(self.channels, start, state.x).allocation

    def on_target(self, allocation: Allocation) -> Allocation:
        """The same beam directions, at powers that put rates near `min_rate` exactly on it."""
        system, link = self.system, Downlink(self.system, self.channels, allocation)
        stretch = torch.tensor(system.min_rate, dtype=torch.float64) / (link.user_rate + beams.TINY)
        if system.objective != "transmit_power":
            stretch = torch.where(stretch > 0.99, stretch, 1.0)
        sinr = (link.sinr.log1p() * stretch[..., None]).expm1()
        heard = access.heard(link.interferes, system.sic_residual, link.received).mT
        factor = beams.power_control(link.received * (heard + torch.eye(system.users)), sinr)
        return allocation._replace(beam=allocation.beam * factor.sqrt()[..., None])


def _versions(system: System, channels: Channels) -> Channels:
    """The draws, and then copies that a reflect-only surface and a rigid array would make of them."""

    def stacked(other: Channels) -> Channels:
        direct, bs_ris = (
            starts.joined(pair, 0) for pair in zip(channels[:2], other[:2], strict=True)
        )
        return Channels(direct, bs_ris, torch.cat([channels.ris_user, other.ris_user]))

    if system.splits_energy and not system.coupled_phases:
        reflects = torch.arange(system.users)[:, None, None] >= system.users_transmit
        channels = stacked(channels._replace(ris_user=channels.ris_user * reflects))
    if system.morphing_range_wavelengths:
        direct, bs_ris = (paths._replace(slope=0 * paths.slope) for paths in channels[:2])
        channels = stacked(Channels(direct, bs_ris, channels.ris_user))
    return channels


def _plans(system: System, effort: float) -> list[list[int]]:
    plans = (FIRST_FREE, SECOND_FREE)
    if beams_are_known(system):
        nulls = system.users_per_subcarrier > 1 and not system.multiple_access.decodes
        plans = (FIRST_SDMA if nulls else FIRST, SECOND)
    screen, first, second = (search.scaled(plan, effort) for plan in (SCREEN, *plans))
    return [[max(size, first[0]) for size in [*screen, 0]], first, second]


def general(
    system: System, channels: Channels, effort: float, nested: bool, record: Record
) -> Allocation:
    """The best allocations found for the draws and, if `nested`, for their narrower versions."""
    draws, schemes = len(channels.ris_user), [starts.plain(system)]
    if nested and not system.estimation_error:
        channels = _versions(system, channels)
    alone = schemes[0].model_copy(update={"access": "oma"})
    if nested and system.users_per_subcarrier > 1 and can_serve(alone):
        schemes += [alone] * bool(closed_form_obstacle(alone))
    screen, first, second = _plans(system, effort)

    screened = starts.joined([starts.screen(one, channels, screen) for one in schemes], 0)
    count, channels = len(channels.ris_user), channels.map(lambda x: torch.cat([x] * len(schemes)))
    allocation = starts.with_own_variables(system, channels, screened)
    batch = Batch(system, channels, allocation, draws, record)
    if not batch.variables.known:
        chosen = starts.reassigned(system, batch.channels, allocation, batch.merit)
        odd = torch.arange(first[0])[None] % 2 == 1
        allocation = type(chosen)(*map(partial(search.choose, odd), chosen, allocation))
    start, state = batch.polish(allocation, first)

    at, lifts = batch.reached(start, state), 1 + second[0] // 6
    swapped = []
    for place, scheme in enumerate(schemes):
        (part,) = (batch.index // count == place).nonzero(as_tuple=True)
        if len(part):
            own, there = batch.channels.map(itemgetter(part)), (x[part] for x in at[:4])
            swaps = max(1, second[0] - 1 - lifts)
            swapped.append(
                starts.exchanges(scheme, own, Allocation(*there), start["user"][part], swaps)
            )
    rest = (x.expand(-1, swaps, *x.shape[2:]) for x in at[4:])
    near = [at, type(at)(*starts.joined(swapped, 0), *rest)]
    if not batch.variables.known:
        near.append(starts.reassigned(system, batch.channels, at, batch.merit))
    if system.morphing_range_wavelengths:
        near.append(batch.height_moves(start, state, lifts))
    _finish(batch, *batch.polish(starts.joined(near), second, state))
    return type(at)(*(x.unflatten(0, (-1, draws)).transpose(0, 1) for x in batch.best.allocation))


def continued(
    system: System, channels: Channels, given: Allocation, effort: float, record: Record
) -> Allocation:
    """What descent makes of a `given` allocation, and of fresh users at its surfaces."""
    height = given.height.clamp(0, system.morphing_range_wavelengths)
    surfaces, simple = (height, moves.align(system, given.scattering)), starts.plain(system)
    fresh = starts.served(simple, *surfaces, *starts.at_surfaces(simple, channels, *surfaces))
    given = given._replace(height=height, scattering=surfaces[1])
    both = starts.joined([given, starts.with_own_variables(system, channels, fresh)])
    batch = Batch(system, channels, both, len(height), record)
    _finish(batch, *batch.polish(both, [2] * sum(map(len, _plans(system, effort)[1:]))))
    return type(both)(*(part[:, None] for part in batch.best.allocation))


def best_of(
    system: System, channels: Channels, allocations: Sequence[Allocation], record: Record
) -> Allocation:
    """Per draw, the allocation that the model ranks first, with S = 1."""
    every = starts.joined([system.allocation(**one._asdict()) for one in allocations])
    batch = Batch(system, channels, every, len(every.height), record)
    batch.offer(every, TOLERANCE)
    return type(every)(*(part[:, None] for part in batch.best.allocation))


def can_serve(system: System) -> bool:
    """Whether there are slots enough for the users who must have a rate."""
    needed = torch.tensor(system.min_rate).expand(system.users) > 0
    if system.objective == "max_min_rate":
        needed = needed | (torch.tensor(system.user_weights or 1.0) > 0)
    return int(needed.sum()) <= system.users_per_subcarrier * system.subcarriers


def _finish(batch: Batch, start: Start, state: Descent) -> None:
    """Where the last iterate is not yet feasible, walk from it into the feasible set."""
    if batch.variables.known and batch.system.min_rate:
        batch.offer(batch.on_target(batch.reached(start, state)))
    merit, state = state.merit[:, 0], descent.begin(state.x)
    for _ in range(2):
        short = batch.best.rank[batch.index] < merit - 1e-3 * batch.system.subcarriers
        if not short.any():
            break
        batch.keep(batch.index[short])
        start, merit = {name: part[short] for name, part in start.items()}, merit[short]
        state = Descent(*(part[short] for part in state))
        state = descent.descend(partial(batch.measure, start, ambition=0.0), state)
