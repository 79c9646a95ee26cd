"""Time-shared OMA: the model `TimeShared`, and its method `solve`.

Tensors have two leading axes, D draws and S starts. Gains are over the noise power.
"""

import math
from operator import itemgetter
from typing import Literal, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor

import fim_lib as fim
from fim_lib.model import physics
from fim_lib.model.tensors import mapped, squared
from fim_lib.solvers.closed_form import moves
from fim_lib.solvers.general.stages import enough_slots
from fim_lib.solvers.selection import leaders, pick

SCREEN = (48, 48, 32, 24, 16, 12, 8, 6)  # how many starts take each move of the screen
ASCENT = (4,) * 8 + (2,) * 8 + (1,) * 14  # and each step along the gradient
CHUNK_DRAWS = 50
LN2 = math.log(2)


class TimeShared(fim.System):
    """OMA in which any number of users take turns on a subcarrier, under the same surfaces.

    User u has subcarrier n alone for a share τ of the time. Σ_u τ ≤ 1 replaces (3c), and (3d)
    limits every slot. `evaluate`'s `sinr` ignores the slots, so read its `rate`.
    """

    access: Literal["oma"] = "oma"
    power_budget: Literal["per_subcarrier"] = "per_subcarrier"

    @classmethod
    def like(cls, system: fim.System, **changes) -> "TimeShared":
        """`system` with time-shared OMA for its access, and any further `changes`."""
        return cls(**dict(system) | {"access": "oma"} | changes)

    def variables(self):
        return {"share": fim.Variable(("user", "subcarrier"))}

    def rates(self, link):
        """τ log₂(1 + |h w|²/σ²) in bit/s/Hz, (..., U, N)."""
        snr = link.received.diagonal(dim1=-2, dim2=-1).mT / link.noise
        return link.allocation.share * snr.log1p() / LN2

    def radiated(self, link):
        """The time average Σ_u τ‖w‖² in W, (..., N)."""
        return (link.allocation.share * _slot_power_w(link)).sum(-2)

    def constraints(self, link):
        excess = super().constraints(link)
        del excess["users_per_subcarrier"]
        excess["time"] = link.allocation.share.sum(-2) - 1
        excess["power"] = _slot_power_w(link).flatten(-2) / self.max_power_w - 1
        return excess


def _slot_power_w(link: fim.Downlink) -> Tensor:
    return link.allocation.assigned * squared(link.allocation.beam).sum(-1)


class Schedule(NamedTuple):
    """The best use of given gains."""

    share: Tensor  # (..., U, N)
    power_w: Tensor  # (..., U, N), during the slot
    weight: Tensor  # (..., U, N), the circuit power in W that a unit of gain pays for
    merit: Tensor  # (...,), EE; where a minimum rate is missed, minus the relative shortfall


def schedule(system: TimeShared, gain: Tensor, circuit_w: Tensor, gap: float = 1e-9) -> Schedule:
    """The shares and powers with the best EE on gains G (..., U, N), to about the relative `gap`.

    In τ and τp the rates are concave and the power is linear, so the KKT conditions suffice. With
    t = 1/EE and a multiplier μ_u for each minimum rate R_u, a user's rate has the price v = t + μ:

        p = clip(vη/ln 2 − 1/G, 0, P_max),   r = log₂(1 + pG),   Σ_u τ = 1,   Σν − ΣμR = P_c,
        0 ≤ τ ⊥ ν_n − (vr − p/η) ≥ 0,        0 ≤ μ ⊥ Σ_n τr − R ≥ 0.

    A primal-dual interior-point method solves them. Each problem takes its own steps, and stops
    by itself.
    """
    users, subcarriers, efficiency = system.users, system.subcarriers, system.amplifier_efficiency
    floor = 1 / gain.reshape(-1, users, subcarriers).numpy().clip(min=1e-30)
    circuit = circuit_w.reshape(-1).numpy()
    owed = np.broadcast_to(np.asarray(system.min_rate, float), users)

    # A user who is owed a rate ends with p > 0 on its best link. Letting that p go negative on the
    # way changes no solution, and keeps a slope where the user would fall silent.
    best_link = (floor == floor.min(2, keepdims=True)) & (owed[:, None] > 0)
    least = np.where(best_link, -np.inf, 0)

    def respond(price, floor, least):
        power = (price[..., None] * (efficiency / LN2) - floor).clip(least, system.max_power_w)
        rate = np.log1p(power / floor) / LN2
        return power, rate, price[..., None] * rate - power / efficiency

    def newton(floor, least, circuit, share, slack, mu, surplus, nu, t):
        """One damped step towards the central path, and the error before it."""
        price = t + mu
        power, rate, profit = respond(price, floor, least)
        free = (power > least) & (power < system.max_power_w)
        slope = ((share * free).sum(2) + 1e-9) / (price * LN2)
        slack_error = nu[:, None] - profit - slack
        rate_error = (share * rate).sum(2) - owed - surplus
        duality = (share * slack).sum((1, 2)) + (mu * surplus).sum(1)
        error = (duality + abs(slack_error).max((1, 2))) / circuit + abs(rate_error).max(1)
        unmet = (share * abs(slack_error)).sum((1, 2)) + (mu * abs(rate_error)).sum(1)
        target = (0.15 * unmet.clip(duality, 4 * duality) / (users * (subcarriers + 1)))[:, None]

        # Eliminating the shares and the slacks leaves a system in the changes of μ, ν and t.
        ratio = share / slack
        drift = (target[..., None] - share * slack_error) / slack - share
        coupling, own = ratio * rate, (ratio * rate**2).sum(2) + slope
        u, n = np.arange(users), users + np.arange(subcarriers)
        matrix = np.zeros((len(t), users + subcarriers + 1, users + subcarriers + 1))
        matrix[:, u, u], matrix[:, n, n] = own + surplus / mu, ratio.sum(1)
        matrix[:, :users, users:-1], matrix[:, users:-1, :users] = -coupling, -coupling.mT
        matrix[:, :users, -1], matrix[:, users:-1, -1] = own, -coupling.sum(1)
        matrix[:, -1, :users], matrix[:, -1, users:-1] = -owed, 1
        matrix *= 1 + 1e-14 * np.eye(matrix.shape[-1])  # Rounding must not make it singular.
        right = [
            target / mu - surplus - rate_error - (drift * rate).sum(2),
            (share + drift).sum(1) - 1,
            (circuit + (mu * owed).sum(1) - nu.sum(1))[:, None],
        ]
        change = np.linalg.solve(matrix, np.concatenate(right, 1)[..., None])[..., 0]
        d_mu, d_nu, d_t = change[:, :users], change[:, users:-1], change[:, -1:]
        moved = d_nu[:, None] - rate * (d_t + d_mu)[..., None]
        d_share, d_slack = drift - ratio * moved, moved + slack_error
        d_surplus = (target - surplus * d_mu) / mu - surplus

        state = share, slack, mu, surplus, nu, t
        changes = d_share, d_slack, d_mu, d_surplus, d_nu, d_t
        falls = [(-changes[i] / state[i]).reshape(len(t), -1) for i in range(4)]
        falls.append(3 * abs(d_t + d_mu) / price)  # The rates are far from linear in the price.
        step = 0.9 / np.concatenate(falls, 1).max(1).clip(min=0.9)
        return [x + (step * dx.T).T for x, dx in zip(state, changes, strict=True)], error

    t = circuit[:, None] / (4 * subcarriers)
    lowest = floor.min(2)  # Each user starts at the water level that would serve it there alone.
    level = np.minimum(lowest * 2 ** owed.clip(1, 100), lowest + system.max_power_w)
    mu = t + level * LN2 / efficiency
    profit = respond(t + mu, floor, least)[2]
    nu = 1.5 * profit.max(1) + t
    state = [np.full_like(floor, 1 / users), nu[:, None] - profit, mu, np.ones_like(mu), nu, t]
    active = np.arange(len(t))
    # If the rates can be met, 1/EE is at most the greatest power over their sum.
    largest_t = (circuit + system.total_budget_w / efficiency) / max(owed.sum(), 1e-30)
    for _ in range(150):
        stepped, error = newton(*(x[active] for x in (floor, least, circuit, *state)))
        for x, new in zip(state, stepped, strict=True):
            x[active] = new
        diverges = t[active, 0] > 100 * largest_t[active]
        if not len(active := active[(error > gap) & ~diverges]):
            break

    share, price = state[0] / state[0].sum(1, keepdims=True), t + mu
    power, rate, _ = respond(price, floor, 0)
    user_rate = (share * rate).sum(2)
    merit = user_rate.sum(1) / (circuit + (share * power).sum((1, 2)) / efficiency)
    shortfall = ((owed - user_rate) / owed.clip(min=1e-30)).max(1)
    merit = np.where(shortfall > max(gap, 1e-6), -shortfall, merit)
    weight = share * price[..., None] * power / (LN2 * (1 + power / floor))
    parts = (torch.from_numpy(x).reshape(gain.shape) for x in (share, power, weight))
    return Schedule(*parts, torch.from_numpy(merit).reshape(gain.shape[:-2]))


class Point(NamedTuple):
    """Surfaces, and what `schedule` makes of them."""

    height: Tensor
    scattering: Tensor
    weight: Tensor
    merit: Tensor


def _point(system, channels, height, scattering, gap) -> Point:
    gain = moves.links_at(system, channels, height, scattering).gain
    best = schedule(system, gain, system.circuit_power(height), gap)
    return Point(height, scattering, best.weight, best.merit)


def _best(point: Point, count: int) -> Point:
    order = leaders(point.merit, count)
    return mapped(lambda part: pick(part, order), point)


def _better(old: Point, new: Point) -> Point:
    wins = new.merit > old.merit
    return mapped(lambda a, b: a.index_put((wins,), b[wins]), old, new)


def _gradients(system, channels, point: Point) -> tuple[Tensor, Tensor]:
    """The gradient of P_T log EE in y and in Φ: by the envelope theorem, that of Σ weight·G − P_c."""
    with torch.enable_grad():
        height, scattering = (part.clone().requires_grad_() for part in point[:2])
        gain = squared(physics.channel_rows(system, channels, height, scattering)).sum(-1)
        total = (point.weight * gain).sum() - system.morphing_power_w * height.sum()
        return torch.autograd.grad(total, (height, scattering), materialize_grads=True)


def _turned(system, channels, point: Point) -> Point:
    """Each sector at its best common phase, which the gradient finds only slowly."""
    if system.phase_bits or system.coupled_phases:
        return point
    links = moves.links_at(system, channels, point.height, point.scattering)
    direct = links.direct.conj()
    overlap = (((links.rows - direct).conj() * direct).sum(-1) * point.weight).sum(-1)
    sides = overlap.split([system.users_transmit, system.users_reflect], -1)
    turn = torch.stack([side.sum(-1) + 1e-14 for side in sides], -1).sgn()
    return point._replace(scattering=point.scattering * turn[..., None, None, None])


def _screen(system, channels, point: Point) -> Point:
    """The moves of `fim.solve`'s search, on the weighted gain of all links. Returns the best met."""
    grid, best = moves.make_grid(system, channels, moves.grid_size(system)), point
    for count in SCREEN:
        order = leaders(best.merit, count)
        point, best = (mapped(lambda x, at=order: pick(x, at), one) for one in (point, best))
        if system.morphing_range_wavelengths:
            user = torch.zeros_like(point.weight[:, :, 0], dtype=torch.long)
            fields = [
                moves.grid_fields(system, channels, grid, point.scattering, user + u, weight)
                for u, weight in enumerate(point.weight.unbind(2))
            ]
            point = point._replace(height=moves.best_heights(system, grid, torch.cat(fields, 1)))
        point = _turned(system, channels, point)
        gradient = _gradients(system, channels, point)[1]
        scattering = moves.move_surface(system, point.scattering, gradient)
        point = _point(system, channels, point.height, scattering, gap=1e-3)
        best = _better(best, point)
    return best


def _ascend(system, channels, point: Point) -> Point:
    """Projected gradient ascent with momentum. A step that loses is undone, and the next halved."""
    point = _point(system, channels, *_best(point, ASCENT[0])[:2], gap=1e-6)
    before, step = point, torch.ones_like(point.merit)
    for count in ASCENT:
        order = leaders(point.merit, count)
        point, before = (mapped(lambda x, at=order: pick(x, at), one) for one in (point, before))
        step = pick(step, order)
        in_height, in_surface = _gradients(system, channels, point)
        scale = (step / system.circuit_power(point.height))[..., None]
        height = point.height + 0.7 * (point.height - before.height) + 0.5 * scale * in_height
        blocks = point.scattering + 0.7 * (point.scattering - before.scattering)
        blocks = blocks + 20 * scale[..., None, None, None] * in_surface
        height = height.clamp(0, system.morphing_range_wavelengths)
        trial = _point(system, channels, height, moves.align(system, blocks), gap=1e-6)
        step = torch.where(trial.merit > point.merit, 1.2 * step, step / 2)
        before, point = point, _better(point, trial)
    return _best(point, 1)


def _search(system, channels, height: Tensor, scattering: Tensor) -> fim.Allocation:
    """The best allocation found from the given surfaces and from random ones, the same on all draws."""
    random, count = np.random.default_rng(0), SCREEN[0] - height.shape[1]
    heights = random.uniform(0, system.morphing_range_wavelengths, (count, system.antennas))
    blocks = torch.view_as_complex(
        torch.tensor(random.normal(size=(count, *scattering.shape[2:], 2)))
    )
    height, scattering = (
        torch.cat([given, drawn.expand(len(given), *drawn.shape)], 1)
        for given, drawn in [
            (height, torch.tensor(heights)),
            (scattering, moves.align(system, blocks)),
        ]
    )
    point = _point(system, channels, height, scattering, gap=1e-3)
    height, scattering, *_ = _ascend(system, channels, _screen(system, channels, point))
    rows = physics.channel_rows(system, channels, height, scattering)
    gain = squared(rows).sum(-1)
    share, power_w, *_ = schedule(system, gain, system.circuit_power(height))
    assigned = ((share > 1e-8) & (power_w > 0)).double()
    beam = rows.conj() * (assigned * power_w / gain.clamp(min=1e-30)).sqrt()[..., None]
    found = system.allocation(height, beam, assigned, scattering, share=share * assigned)
    return mapped(lambda part: part[:, 0], found)


def solve(system: TimeShared, channels: xr.Dataset) -> xr.Dataset:
    """The time-shared allocation with the best EE found: exact given y and Φ, and local in those.

    Plain OMA's answer is a start, and is kept where it is better. Without minimum rates it is the
    answer, as each subcarrier is then best given to its strongest user all the time.
    """
    if type(system) is not TimeShared:
        raise TypeError("system must be a TimeShared; use TimeShared.like(system)")
    if system.objective != "energy_efficiency" or system.user_weights or system.estimation_error:
        raise ValueError("time sharing is solved only for unweighted EE on exact channels")
    plain = fim.System(**dict(system))
    if not np.any(system.min_rate):
        answer = fim.solve(plain, channels)
        return answer.assign(share=answer.assigned.astype(float))
    answers = [fim.solve(plain.replace(min_rate=0), channels, effort=0.1)]
    if enough_slots(plain):
        answers.append(fim.solve(plain, channels))

    def stacked(name: str) -> Tensor:
        return torch.stack([torch.tensor(answer[name].values) for answer in answers], 1)

    height, beam, assigned, scattering = map(stacked, fim.Allocation._fields)
    tensors, parts = fim.channel_tensors(system, channels), []
    for first in range(0, len(height), CHUNK_DRAWS):
        chunk = slice(first, first + CHUNK_DRAWS)
        some = tensors.map(itemgetter((chunk, None)))
        parts.append(_search(system, some, height[chunk], scattering[chunk]))
    found = mapped(lambda *chunks: torch.cat(chunks), *parts)

    whole = assigned[:, -1].double()
    unshared = system.allocation(height[:, -1], beam[:, -1], whole, scattering[:, -1], share=whole)
    ours, theirs = (fim.score(system, tensors, one).feasible_utility for one in (found, unshared))
    keep = theirs > ours
    best = mapped(lambda a, b: a.index_put((keep,), b[keep]), found, unshared)
    return fim.allocation_dataset(system, channels, [best])
