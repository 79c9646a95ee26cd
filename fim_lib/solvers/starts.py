"""Heuristic allocations for the general solver to start from. Only the model ranks the results."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from fim_lib.model import access
from fim_lib.model.metrics import Downlink
from fim_lib.model.parameters import Parameters
from fim_lib.model.physics import Allocation, Channels, channel_rows
from fim_lib.model.system import System
from fim_lib.model.tensors import Parts, mapped, per_user, squared
from fim_lib.solvers import assignment, beams, moves, search
from fim_lib.solvers.beams import nulls
from fim_lib.solvers.refine import morphing_range
from fim_lib.solvers.search import choose, pick
from fim_lib.solvers.standing import assess


def seeded(seed: int = 0) -> torch.Generator:
    """Random numbers that are the same in every call, and so for every draw."""
    return torch.Generator().manual_seed(seed)


def plain(system: System, **changes: str) -> System:
    """The built-in system with the same settings, which is all that the estimates know of."""
    settings = {name: getattr(system, name) for name in Parameters.model_fields}
    if system.objective != "energy_efficiency":
        settings["morphing_power_w"] = 0.0
    return System.model_construct(None, **settings | changes)


def joined(tuples: Sequence[Parts], dim: int = 1) -> Parts:
    """Several batches of starts, or with `dim` = 0 of draws, as one."""
    return mapped(lambda *parts: torch.cat(parts, dim), *tuples)


def picked(parts: Parts, index: Tensor) -> Parts:
    """The starts `index` (D, S')."""
    return mapped(lambda part: pick(part, index), parts)


def served(
    system: System, height: Tensor, scattering: Tensor, rows: Tensor, found: assignment.Estimate
) -> Allocation:
    """The allocation whose beams give an estimate's SINRs, or come near them."""
    order = squared(beams.gathered(rows, found.user)).sum(-1).argsort(dim=2, stable=True)
    user, sinr = found.user.gather(2, order), found.sinr.gather(2, order)
    rule = beams.least_power if nulls(system) else beams.superposed
    beam = rule(beams.gathered(rows, user), sinr)
    height, scattering = (x.expand(*user.shape[:2], *x.shape[2:]) for x in (height, scattering))
    return Allocation(height, *beams.by_user(system, beam, user), scattering)


def at_surfaces(
    system: System, channels: Channels, height: Tensor, scattering: Tensor
) -> tuple[Tensor, assignment.Estimate]:
    """The rows at one choice of surfaces, and the best assignment found for them."""
    rows, generator = channel_rows(system, channels, height, scattering), seeded()
    user = assignment.first_assignments(system, 1, generator).expand(len(height), -1, -1, -1)
    known = assignment.gains(system, rows, height)
    return rows, assignment.improve(system, known, user, 30, generator)


def screen(system: System, channels: Channels, sizes: Sequence[int]) -> Allocation:
    """From random surfaces, alternate assignments with the search's moves, keeping `sizes`."""
    grid, generator = moves.make_grid(system, channels, moves.grid_size(system)), seeded()
    height = torch.rand(1, sizes[0], system.antennas, generator=generator, dtype=torch.float64)
    height = height * morphing_range(system, channels)
    scattering = search.random_scattering(system, sizes[0], seeded(1))
    if system.splits_energy and not system.coupled_phases:  # A side that nobody hears gets nothing.
        heard = channels.ris_user[:, 0, : system.users_transmit].flatten(1).any(1)
        reflecting = search.random_scattering(plain(system, ris="reflect"), sizes[0], seeded(1))
        scattering = choose(heard, scattering, reflecting)
    scattering = scattering.expand(len(height), *scattering.shape[1:])
    user = assignment.first_assignments(system, sizes[0], generator).expand(len(height), -1, -1, -1)
    steer = partial(_steered, system, channels, grid)

    # Users who are not orthogonal at first would all be dropped before the surface had parted them.
    if nulls(system):
        links = moves.links_at(system, channels, height, scattering)
        known = assignment.gains(system, links.rows, height)
        power = assignment.estimate(system, known, user[..., None], known.utility).power[..., 0]
        power = power.mean((2, 3), keepdim=True) * (user < system.users)
        height, scattering = steer(links, user, power, height, scattering)
    # At first each start favours its own users, or all would share the subcarriers out evenly.
    bias = (0.4 * torch.randn(sizes[0], system.users, 1, 1, generator=generator)).exp()
    for iteration, keep in enumerate(sizes[1:]):
        links = moves.links_at(system, channels, height, scattering)
        known = assignment.gains(system, links.rows * (1 if iteration else bias), height)
        found = assignment.improve(system, known, user, 3 if iteration else 6, generator)
        if keep < len(user[0]):
            signature = search.signature(found.user.sort(2).values.flatten(2), height)
            order = search.distinct_leaders(found.value, signature, keep)
            height, scattering = pick(height, order), pick(scattering, order)
            links, found = picked(links, order), picked(found, order)
        user = found.user
        if iteration < len(sizes) - 2:
            height, scattering = steer(links, user, found.power, height, scattering)
    return served(system, height, scattering, links.rows, found)


def _steered(
    system: System,
    channels: Channels,
    grid: moves.Grid,
    links: moves.Links,
    user: Tensor,
    power: Tensor,
    *surfaces: Tensor,
) -> tuple[Tensor, Tensor]:
    """The search's moves of the heights and of Φ, for the links of an estimate."""
    height, scattering = surfaces
    rows, user = beams.gathered(links.rows, user), user.clamp(max=system.users - 1)

    def slots(rows: Tensor) -> Iterator[tuple[Tensor, ...]]:
        weight = power / (system.amplifier_efficiency * squared(rows).sum(-1) + 1e-100)
        return zip(user.unbind(2), weight.unbind(2), rows.unbind(2), strict=True)

    if system.has_ris:
        useful = rows
        if nulls(system):  # Only what lies along its beam is of use to a user.
            direction = beams.mmse(rows, power)
            useful = (rows * direction).sum(-1, keepdim=True) * direction.conj()
        each = [moves.surface_gradient(system, channels, links, *slot) for slot in slots(useful)]
        scattering = moves.move_surface(system, scattering, torch.stack(each).sum(0))
    if system.morphing_range_wavelengths:
        each = [moves.grid_fields(system, channels, grid, scattering, *s[:2]) for s in slots(rows)]
        peak = moves.best_heights(system, grid, torch.cat(each, dim=1))
        # With no Φ to tell the starts apart they would all meet, however alike that made the users.
        stays = (torch.arange(peak.shape[1]) % 4 > 0) & (nulls(system) and not system.has_ris)
        height = torch.where(stays[:, None], height, peak)
    return height, scattering


def exchanges(
    system: System, channels: Channels, at: Allocation, user: Tensor, count: int
) -> Allocation:
    """The `count` most promising assignments next to `user`, with all else as in `at`."""
    rows = channel_rows(system, channels, at.height, at.scattering)
    known = assignment.gains(system, rows, at.height)
    user = user[:, :, -system.users_per_subcarrier :]
    near = assignment.neighbours(system, user, 8 * assignment.MOVES, seeded())
    own = assignment.estimate(system, known, near[..., :1], known.utility)
    tried = assignment.estimate(system, known, near, own.utility[..., 0])
    found = assignment.Estimate(*(part[:, 0].movedim(-1, 1) for part in tried))
    found.value[:, 0] = 1e3  # So that its copies come last.
    order = search.distinct_leaders(found.value, found.user.sort(2).values.flatten(2), count + 1)
    others = served(system, at.height, at.scattering, rows, picked(found, order[:, 1:]))
    return mapped(lambda x: x.expand(-1, count, *x.shape[2:]), at)._replace(**others._asdict())


def on_target(link: Downlink, user: Tensor, every: bool) -> Allocation:
    """`link`'s allocation with `every` rate, or else those that bind, put exactly on `min_rate`."""
    system, beam = link.system, link.allocation.beam
    stretch = per_user(system.min_rate, link.user_rate) / (link.user_rate + beams.TINY)
    stretch = stretch if every else torch.where(stretch > 0.99, stretch, 1.0)
    sinr = (link.sinr.log1p() * stretch[..., None]).expm1()
    if nulls(system):
        rows, sinr = (beams.gathered(x, user) for x in (link.rows, sinr[..., None]))
        beam = beams.least_power(rows, sinr[..., 0])
        return link.allocation._replace(beam=beams.by_user(system, beam, user)[0])
    heard = access.heard(link.interferes, system.sic_residual, link.received).mT
    factor = beams.power_control(link.received * (heard + torch.eye(system.users)), sinr)
    return link.allocation._replace(beam=beam * factor.sqrt()[..., None])


def with_own_variables(system: System, channels: Channels, allocation: Allocation) -> Allocation:
    """Starts with the system's own variables at levels from nearly idle to nearly full.

    An extra beam takes that share of the power, along the sum of the users' matched beams.
    """
    draws, count = allocation.height.shape[:2]
    levels = torch.tensor([0.5, 0.03, 0.9, 0.2, 0.002], dtype=torch.float64)
    own, beam = {}, allocation.beam
    rows = channel_rows(system, channels, allocation.height, allocation.scattering)
    for place, (name, variable) in enumerate(system.variables().items()):
        level = levels[(torch.arange(count) * (1 + place % 4)) % len(levels)]
        sizes = [system.sizes[dim] for dim in variable.dims]
        value = level.view(-1, *[1] * len(sizes)).expand(draws, -1, *sizes)
        if not variable.beam:
            own[name] = variable.low + value * (variable.high - variable.low)
            continue
        weight = allocation.assigned[..., None] + 0.1
        direction = beams.unit((beams.matched(rows) * weight).sum(2))
        shared = direction * squared(allocation.beam).sum((2, 4))[..., None].sqrt()
        shared = shared if "subcarrier" in variable.dims else shared[:, :, :1]
        shape = [
            size if dim in ("subcarrier", "antenna") else 1
            for dim, size in zip(variable.dims, sizes, strict=True)
        ]
        own[name] = value.sqrt() * shared.reshape(draws, count, *shape)
        beam = beam * (1 - level).sqrt()[:, None, None, None]
    return system.allocation(*allocation._replace(beam=beam), **own)


def reassigned(system: System, channels: Channels, at: Allocation) -> Allocation:
    """Let the model choose, for one subcarrier after another, among simple changes of its users.

    It may keep them, switch any or all off, or give the subcarrier to any one user, with a matched
    beam or one that spares all the others.
    """
    rows, power = Downlink(system, channels, at).rows, squared(at.beam).sum((2, 4))
    power = power.maximum(power.mean(-1, keepdim=True))[:, :, None].expand_as(at.assigned)
    alone = torch.eye(system.users, dtype=power.dtype)[:, None, None, :, None]
    fresh = [
        part * power.sqrt()[..., None] for part in (beams.matched(rows), beams.mmse(rows, power))
    ]
    kept = torch.cat([torch.ones_like(alone[:1]), 1 - alone, torch.zeros_like(alone[:1])])
    assigned = torch.cat([kept * at.assigned, *[alone.expand(-1, *power.shape)] * 2])
    beam = torch.cat([kept[..., None] * at.beam, *(alone[..., None] * part for part in fresh)])
    draw, start = torch.arange(len(power))[:, None], torch.arange(power.shape[1])
    for here in torch.eye(system.subcarriers, dtype=torch.bool):
        options = at._replace(
            beam=torch.where(here[:, None], beam, at.beam),
            assigned=torch.where(here, assigned, at.assigned),
        )
        values, slack = assess(Downlink(system, channels, options))
        merit = (values.amin(-1) + 10 * slack.clamp(max=0).sum(-1)).nan_to_num(-torch.inf)
        best = (merit - 1e-9 * torch.arange(len(beam))[:, None, None]).argmax(0), draw, start
        at = at._replace(beam=options.beam[best], assigned=options.assigned[best])
    return at
