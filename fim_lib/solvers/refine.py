"""An allocation as a smooth function of free real variables x (see docs/solvers.md).

The users are fixed. Heights, surface, power budget and the ranges of a system's own variables hold
by construction, and beams follow the channel rows as the surfaces move.
"""

import math

import torch
from torch import Tensor

from fim_lib.model import surface
from fim_lib.model.metrics import Downlink
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System, Variable
from fim_lib.model.tensors import product, squared
from fim_lib.solvers import beams
from fim_lib.solvers.beams import TINY, gathered, unit
from fim_lib.solvers.closed_form import closed_form_obstacle

Start = dict[str, Tensor]  # What x = 0 stands for. Each tensor is (D, S, ...).


def beams_are_known(system: System) -> bool:
    """Whether the optimal beams are known to be MMSE filters, or mixtures of matched beams."""
    plain = {"access": "oma", "objective": "sum_rate", "min_rate": 0.0, "user_weights": None}
    scheme = system.multiple_access
    return scheme.decodes >= scheme.cancels and not closed_form_obstacle(
        system.model_copy(update=plain)
    )


def morphing_range(system: System, channels: Channels) -> Tensor:
    """How far antennas may usefully move, (D, 1, 1): nowhere if no path depends on the height."""
    slopes = torch.cat([channels.direct.slope.flatten(2), channels.bs_ris.slope.flatten(2)], -1)
    return system.morphing_range_wavelengths * slopes.any(-1, keepdim=True).double()


def _fraction(position: Tensor) -> Tensor:
    """A number in (0, 1] that is exponential in `position`, but has a smooth top at 0."""
    return (1 - (1 + position**2).sqrt()).exp()


def _position(fraction: Tensor) -> Tensor:
    """The inverse of `_fraction`, kept off the top, where there is no gradient."""
    return ((1 - fraction.clamp(TINY, 1).log()) ** 2 - 1).sqrt().clamp(min=0.01)


def _load(system: System, radiated: Tensor) -> Tensor:
    """The share of its budget that is used, (D, S, N or 1)."""
    budgeted = radiated.sum(-1, keepdim=True) if system.power_budget == "total" else radiated
    return budgeted / system.max_power_w + TINY


def _by_subcarrier(values: Tensor, variable: Variable) -> Tensor | float:
    """(D, S, N or 1) laid along a variable's dimensions."""
    if values.shape[-1] > 1 and "subcarrier" not in variable.dims:
        return 1.0
    return values.unflatten(-1, [-1 if dim == "subcarrier" else 1 for dim in variable.dims])


class Variables:
    """The variables of one system: `start` sets x = 0 at an allocation, and `link` reads any x."""

    def __init__(self, system: System) -> None:
        self.system, self.known, self.own = system, beams_are_known(system), system.variables()
        slots, size = system.users_per_subcarrier, system.group_size
        links = (slots, system.subcarriers)
        shapes: dict[str, tuple[int, ...]] = {}
        if system.morphing_range_wavelengths:
            shapes["height"] = (system.antennas,)
        if system.has_ris:
            blocks = (2, system.groups, size, size, 2)
            shapes["scattering"] = (3, system.groups) if size == 1 else blocks
        shapes["power"] = links
        if not self.known:
            shapes["direction"] = (*links, system.antennas, 2)
        elif system.multiple_access.decodes:
            shapes["mix"] = (system.subcarriers, slots, slots, 2)
        for name, variable in self.own.items():
            shape = tuple(system.sizes[dim] for dim in variable.dims)
            if variable.beam:
                shapes[f"own {name} direction"], shape = (*shape, 2), (*shape[:-1], 1)
            elif not math.isfinite(variable.high - variable.low):
                raise ValueError(f"solve needs finite limits for the variable {name!r}")
            shapes[f"own {name}"] = shape
        self.shapes, self.count = shapes, sum(map(math.prod, shapes.values()))

    def _basis(self, rows: Tensor, power: Tensor) -> Tensor:
        decodes = self.system.multiple_access.decodes
        return beams.matched(rows) if decodes or rows.shape[2] == 1 else beams.mmse(rows, power)

    def start(self, channels: Channels, allocation: Allocation) -> Start:
        """Measure x from `allocation`, with each subcarrier's slots in order of strength."""
        system, link = self.system, Downlink(self.system, channels, allocation)
        allocation = link.allocation
        strength = torch.where(allocation.assigned > 0, squared(link.rows).sum(-1), -1)
        strength, user = strength.sort(dim=2, stable=True)
        user = torch.where(strength < 0, system.users, user)[:, :, -system.users_per_subcarrier :]
        rows, beam = (gathered(part, user) for part in (link.rows, allocation.beam))
        power, used = squared(beam).sum(-1), user < system.users
        faint = 1e-3 * power.amax((2, 3), keepdim=True).clamp(TINY, system.max_power_w)
        direction = torch.where(power[..., None] > 0, unit(beam), beams.matched(rows))
        power = torch.where(power > 0, power, faint) * used  # A log power cannot start from zero.
        if self.known and not system.multiple_access.decodes:
            power = beams.dual_power(beams.coupling(rows, direction).mT, power)
        start = allocation._asdict() | {"user": user, "slot": beams.slot_of(system, user)}
        start["assigned"] = (start["slot"] < user.shape[2]).to(power)

        if system.multiple_access.decodes or not self.known:
            basis = self._basis(rows, power).transpose(2, 3)
            gram = basis @ basis.mH + 1e-3 * torch.eye(user.shape[2])
            wanted = direction.transpose(2, 3)
            start["mix"] = torch.linalg.solve_ex(gram, wanted @ basis.mH, left=False)[0]
            start["rest"] = direction - (start["mix"] @ basis).transpose(2, 3)
        for name, variable in self.own.items():
            value = start[name]
            if variable.beam:
                silent = squared(value).sum(-1, keepdim=True) == 0
                level = faint.view(*value.shape[:2], *[1] * len(variable.dims)).sqrt()
                start[f"own {name}"] = torch.where(silent, level / system.antennas, value)
            else:
                fraction = (value - variable.low) / (variable.high - variable.low + TINY)
                start[f"own {name}"] = _position(fraction.clamp(min=1e-4))
        span, load = morphing_range(system, channels), _load(system, link.radiated)
        angle = (allocation.height / (span + TINY)).clamp(0, 1).sqrt().asin()
        load = load.maximum(faint[..., 0] / system.max_power_w)
        return start | {
            "power": power,
            "span": span.expand(*user.shape[:2], 1),
            "angle": angle.clamp(0.02, math.pi / 2 - 0.02),
            "load": _position(load) + load.log(),
            "interferes": link.interferes.expand(*user.shape[:2], system.subcarriers, -1, -1),
        }

    def _surfaces(self, start: Start, x: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        system, height, scattering = self.system, start["height"], start["scattering"]
        if "height" in x:
            angle = start["angle"] + x["height"] / max(system.morphing_range_wavelengths, 1)
            height = start["span"] * angle.sin() ** 2
        if system.has_ris and system.group_size == 1:
            entries = scattering[..., 0, 0]
            change = x["scattering"] * math.sqrt(max(system.ris_elements / 4, 1))
            split, common, relative = change.unbind(-2)
            split = split + torch.atan2(entries[..., 1, :].abs(), entries[..., 0, :].abs())
            phases = entries.angle() + torch.stack([common, common + relative], dim=-2)
            scattering = surface.diagonal_scattering(system, split, phases)
        elif system.has_ris:
            # Cholesky, as the polar factor's SVD has no gradient where singular values are equal.
            change = torch.complex(*x["scattering"].unbind(-1))
            blocks = scattering + change * surface.wiring(system, system.group_size)
            gram = (blocks.mH @ blocks).sum(2, keepdim=True)
            factor, _ = torch.linalg.cholesky_ex(gram, upper=True)
            scattering = torch.linalg.solve_triangular(factor, blocks, upper=True, left=False)
        return height, scattering

    def link(self, channels: Channels, start: Start, point: Tensor) -> Downlink:
        """The model at x = `point` (D, S, X)."""
        system, assigned = self.system, start["assigned"]
        parts = point.split(list(map(math.prod, self.shapes.values())), -1)
        x = {
            name: part.view(*part.shape[:2], *shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }
        height, scattering = self._surfaces(start, x)
        own = {}
        for name, variable in self.own.items():
            origin, change = start[f"own {name}"], x[f"own {name}"]
            if variable.beam:
                turn = torch.complex(*x[f"own {name} direction"].unbind(-1)) / 2
                size = origin.norm(dim=-1, keepdim=True) * (change / 2).exp()
                own[name] = size * unit(unit(origin) + turn)
            else:
                own[name] = variable.low + (variable.high - variable.low) * _fraction(
                    origin - change
                )
        allocation = system.allocation(height, start["beam"], assigned, scattering, **own)
        before = Downlink(system, channels, allocation)
        rows = gathered(before.rows, start["user"])

        def scale(radiated: Tensor) -> Tensor:
            load = _load(system, radiated)
            return _fraction(start["load"] - load.log()) / load

        power = start["power"] * x["power"].exp()
        if self.known:
            power = power * scale(power.sum(2))[:, :, None]
        direction = self._basis(rows, power)
        if "mix" in start:
            mix = start["mix"] + (torch.complex(*x["mix"].unbind(-1)) / 2 if self.known else 0)
            direction = product(mix, direction.transpose(2, 3)).transpose(2, 3)
            if not self.known:
                direction = (
                    direction + start["rest"] + torch.complex(*x["direction"].unbind(-1)) / 2
                )
            direction = unit(direction)
        elif rows.shape[2] > 1:  # The variables are the powers of the dual uplink.
            power = beams.dual_power(beams.coupling(rows, direction), power)
        beam = gathered(direction * (power + TINY).sqrt()[..., None], start["slot"])
        allocation = allocation._replace(beam=beam)
        known = {"rows": before.rows}
        if not self.known:  # Its rows may depend on the beams, and it may radiate more than these.
            known = {"direct": before.direct, "bs_ris": before.bs_ris}
            factor = scale(Downlink(system, channels, allocation, **known).radiated).sqrt()
            sent = {n: own[n] * _by_subcarrier(factor, v) for n, v in self.own.items() if v.beam}
            allocation = allocation._replace(beam=beam * factor[:, :, None, :, None], **sent)
        return Downlink(system, channels, allocation, interferes=start["interferes"], **known)
