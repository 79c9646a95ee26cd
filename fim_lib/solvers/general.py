"""The solver for any model: gradient ascent from heuristic starts (see docs/solvers.md).

A batch holds B problems. Each is a draw, or a narrower version of one, which then takes the same
steps as it would alone.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from fim_lib.model.memory import chunks
from fim_lib.model.metrics import TOLERANCE, Downlink
from fim_lib.model.physics import Allocation, Channels, channel_rows
from fim_lib.model.system import System
from fim_lib.model.tensors import mapped
from fim_lib.solvers import assignment, beams, descent, moves, search, starts
from fim_lib.solvers.closed_form import closed_form, closed_form_obstacle
from fim_lib.solvers.descent import Descent
from fim_lib.solvers.refine import Start, Variables, beams_are_known
from fim_lib.solvers.search import pick
from fim_lib.solvers.standing import Incumbent, assess, scenarios
from fim_lib.solvers.starts import joined, picked

# How many starts take each iteration of the screen, each round of descent, and each round after
# the exchange. SDMA has more hills, free beams converge more slowly, and binding rates do both.
SCREEN, SCREEN_WIDE = (28, 28, 18, 12), (40, 40, 26, 16)
FIRST, FIRST_WIDE, FIRST_FREE = (5, 4, 2), (16, 6, 2), (12, 10, 7, 5, 3, 2)
SECOND, SECOND_SLOW = (7, 4, 2, 1, 1), (7, 5, 3, 2, *[1] * 8)
HOPELESS = 0.08  # A narrower version is dropped once its log utility is this far behind.

Record = Callable[[Tensor], None]  # Is told the best feasible utility so far, (D,).


class Batch:
    """The problems that are still being solved, and the best allocation met for every one."""

    def __init__(
        self, system: System, channels: Channels, like: Allocation, draws: int, record: Record
    ) -> None:
        self.system, self.channels, self.variables = system, channels, Variables(system)
        self.best, self.index = Incumbent(like, draws), torch.arange(len(like.height))
        self.record = lambda: record((self.best.by_draw() / system.subcarriers).exp())
        self.keep(self.index >= 0)

    def keep(self, wanted: Tensor) -> None:
        """Go on with the `wanted` problems only."""
        self.index = self.index[wanted]
        self.channels = self.channels.map(lambda values: values[wanted].contiguous())
        self.possible = scenarios(self.system, self.channels)

    def offer(self, allocation: Allocation, tolerance: float = 1e-9) -> None:
        """Keep any of these allocations that the model ranks above the best."""
        link = Downlink(self.system, self.possible, allocation)
        self.best.offer(self.index, link.allocation, *assess(link), tolerance)
        self.record()

    def measure(self, start: Start, x: Tensor, ambition: float = 1.0) -> tuple[Tensor, Tensor]:
        """The values, times `ambition`, and the slacks at x."""
        link = self.variables.link(self.channels, start, x)
        if self.system.estimation_error:
            link = Downlink(self.system, self.possible, link.allocation, interferes=link.interferes)
        values, slack = assess(link, self.variables.known, start["user"])
        self.best.offer(self.index, link.allocation, values, slack)
        self.record()
        return ambition * values, slack

    def polish(
        self, allocation: Allocation, sizes: Sequence[int], *multipliers: Tensor
    ) -> tuple[Start, Descent]:
        """Descend from `allocation`, keeping the best `sizes` in turn and one in the end."""
        start = self.variables.start(self.channels, allocation)
        x = allocation.height.new_zeros(*allocation.height.shape[:2], self.variables.count)
        guess = 0.0, 2.0 * (self.system.objective == "transmit_power")  # There, all rates bind.
        state = descent.begin(x, *(multipliers or guess))
        for keep in [*sizes[1:], 1]:
            state = descent.descend(partial(self.measure, start), state)
            order, draws = search.leaders(state.merit, keep), self.best.draws
            behind = self.best.by_draw()[self.index % draws] - state.merit.amax(1)
            hopeful = (behind < HOPELESS * self.system.subcarriers) | (self.index < draws)
            start = {name: pick(part, order)[hopeful] for name, part in start.items()}
            state = mapped(itemgetter(hopeful), picked(state, order))
            self.keep(hopeful)
        return start, state

    def finish(self, start: Start, state: Descent) -> Allocation:
        """Make the last iterates feasible, and return the best of each version, (D, versions)."""
        system, merit = self.system, state.merit[:, 0]
        if self.variables.known and system.min_rate:
            link = self.variables.link(self.channels, start, state.x)
            self.offer(starts.on_target(link, start["user"], system.objective == "transmit_power"))
        state = descent.begin(state.x)
        for _ in range(4):
            short = self.best.rank[self.index] < merit - 1e-3 * system.subcarriers
            if not short.any():
                break
            self.keep(short)
            start, merit = {name: part[short] for name, part in start.items()}, merit[short]
            state = mapped(itemgetter(short), state)
            state = descent.descend(partial(self.measure, start, ambition=0.0), state)
        return self.best.versions()

    def height_moves(self, at: Allocation, state: Descent, count: int) -> Allocation:
        """The `count` best moves of one antenna to a height well away from its own."""
        here, size = self.variables.start(self.channels, at), moves.grid_size(self.system)
        wide = {name: part.expand(-1, size, *part.shape[2:]) for name, part in here.items()}
        grid = torch.linspace(0, 1, size, dtype=torch.float64).sqrt().asin()[:, None]
        x, found, merits = torch.zeros_like(state.x).expand(-1, size, -1), [], []
        for moved in torch.eye(self.system.antennas, dtype=torch.bool):
            angle = torch.where(moved, grid, here["angle"])
            link = self.variables.link(self.channels, wide | {"angle": angle}, x)
            values, slack = assess(link, self.variables.known, wide["user"])
            merit = descent.lagrangian(values, slack, state)[0].nan_to_num(-1e300)
            near = (angle.sin() ** 2 - here["angle"].sin() ** 2).abs().sum(-1) < 1.2 / size
            order = search.leaders(merit - 1e3 * near, 1)
            found.append(picked(link.allocation, order))
            merits.append(pick(merit, order))
        return picked(joined(found), search.leaders(torch.cat(merits, 1), count))


def can_serve(system: System) -> bool:
    """Whether there are slots enough for the users who must have a rate."""
    needed = torch.tensor(system.min_rate).expand(system.users) > 0
    if system.objective == "max_min_rate":
        needed = needed | (torch.tensor(system.user_weights or 1.0) > 0)
    return int(needed.sum()) <= system.users_per_subcarrier * system.subcarriers


def _stacked(*several: Channels) -> Channels:
    direct, bs_ris, ris_user, data = zip(*several, strict=True)
    further = {name: torch.cat([one[name] for one in data]) for name in data[0]}
    return Channels(joined(direct, 0), joined(bs_ris, 0), torch.cat(ris_user), further)


def _versions(system: System, channels: Channels) -> Channels:
    """The draws, and then what a reflect-only surface and a rigid array would make of them."""
    if system.splits_energy and not system.coupled_phases:
        reflects = torch.arange(system.users)[:, None, None] >= system.users_transmit
        channels = _stacked(channels, channels._replace(ris_user=channels.ris_user * reflects))
    if system.morphing_range_wavelengths:
        direct, bs_ris = (paths._replace(slope=0 * paths.slope) for paths in channels[:2])
        channels = _stacked(channels, channels._replace(direct=direct, bs_ris=bs_ris))
    return channels


def _plans(system: System, effort: float) -> list[list[int]]:
    """The sizes of the screen and of the two descents."""
    binding = system.objective in assignment.AT_TARGET
    screen, first = (SCREEN_WIDE, FIRST_WIDE) if binding or beams.nulls(system) else (SCREEN, FIRST)
    slow = binding or not beams_are_known(system)
    plans = (
        screen,
        first if beams_are_known(system) else FIRST_FREE,
        SECOND_SLOW if slow else SECOND,
    )
    screens, firsts, seconds = (search.scaled(plan, effort) for plan in plans)
    return [[max(size, firsts[0]) for size in [*screens, 0]], firsts, seconds]


def general(
    system: System, channels: Channels, effort: float, nested: bool, record: Record
) -> Allocation:
    """The best allocations found for the draws and, if `nested`, for their narrower versions."""
    draws, (screen, first, second) = len(channels.ris_user), _plans(system, effort)
    schemes, alone = [starts.plain(system)], starts.plain(system, access="oma")
    if nested and not system.estimation_error:
        channels = _versions(system, channels)
    shares = system.users_per_subcarrier > 1
    if (
        nested
        and shares
        and can_serve(alone)
        and closed_form_obstacle(system.replace(access="oma"))
    ):
        schemes.append(alone)

    count, size = len(channels.ris_user), screen[0] * assignment.bytes_per_start(system)
    parts = [channels.map(itemgetter(part)) for part in chunks(count, size)]
    screened = joined([starts.screen(one, part, screen) for one in schemes for part in parts], 0)
    channels = _stacked(*[channels] * len(schemes))
    allocation = starts.with_own_variables(system, channels, screened)
    batch = Batch(system, channels, allocation, draws, record)
    if not batch.variables.known:
        chosen, odd = (
            starts.reassigned(system, channels, allocation),
            torch.arange(first[0]) % 2 > 0,
        )
        allocation = mapped(partial(search.choose, odd[None]), chosen, allocation)
    start, state = batch.polish(allocation, first)

    link, swapped = batch.variables.link(batch.channels, start, state.x), []
    at, swaps, lifts = link.allocation, max(1, second[0] - 1), 1 + second[0] // 6
    for place, scheme in enumerate(schemes):
        own = itemgetter(batch.index // count == place)
        if len(user := own(start["user"])):
            there = batch.channels.map(own), mapped(own, at)
            swapped.append(starts.exchanges(scheme, *there, user, swaps))
    near = [at, joined(swapped, 0)]
    if system.morphing_range_wavelengths:  # Where the array morphs, these replace the last swaps.
        lifted, morphs = batch.height_moves(at, state, lifts), start["span"][:, 0, 0] > 0
        for old, new in zip(near[1], lifted, strict=True):
            old[morphs, -new.shape[1] :] = new[morphs]
    if not batch.variables.known:
        near.append(starts.reassigned(system, batch.channels, at))
    elif system.min_rate and beams.nulls(system):
        near.append(starts.on_target(link, start["user"], every=True))
        batch.offer(near[-1])
    return batch.finish(*batch.polish(joined(near), second, state.share, state.multiplier))


def continued(
    system: System, channels: Channels, given: Allocation, effort: float, record: Record
) -> Allocation:
    """What descent makes of a `given` allocation, and of fresh users at its surfaces."""
    height = given.height.clamp(0, system.morphing_range_wavelengths)
    surfaces, simple = (height, moves.align(system, given.scattering)), starts.plain(system)
    fresh = starts.served(simple, *surfaces, *starts.at_surfaces(simple, channels, *surfaces))
    if not closed_form_obstacle(system):
        fresh = closed_form(system, channel_rows(system, channels, *surfaces), *surfaces)
    given = given._replace(height=height, scattering=surfaces[1])
    both = joined([given, starts.with_own_variables(system, channels, fresh)])
    batch = Batch(system, channels, both, len(height), record)
    return batch.finish(*batch.polish(both, [2] * sum(map(len, _plans(system, effort)[1:]))))


def best_of(
    system: System, channels: Channels, allocations: Sequence[Allocation], record: Record
) -> Allocation:
    """Per draw, the allocation that the model ranks first, with S = 1."""
    every = joined([system.allocation(**one._asdict()) for one in allocations])
    batch = Batch(system, channels, every, len(every.height), record)
    batch.offer(every, TOLERANCE)
    return batch.best.versions()
