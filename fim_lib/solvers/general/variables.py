"""The map from free real numbers to an allocation (docs/solvers.md, "Variables").

The numbers come in named blocks, and each field of the allocation reads its own. Beams come last,
and are measured from the model's rows, so they follow the channels as the surfaces move. `user` and
the slots are as in beams.py.
"""

import math

import torch
from torch import Tensor

from fim_lib.model import surface
from fim_lib.model.metrics import Downlink
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System, Variable, overrides
from fim_lib.model.tensors import product, squared
from fim_lib.solvers.closed_form import closed_form_obstacle
from fim_lib.solvers.fixed import held
from fim_lib.solvers.general import beams
from fim_lib.solvers.general.beams import TINY, unit

Blocks = dict[str, Tensor]  # Each is (D, S, ...). A last axis of 2 holds a complex number.

EDGE = 0.02  # A start keeps this angle from a limit, where there is no gradient.
FAINT = 1e-3  # A logarithm cannot start at silence, so it starts at this share of the loudest beam.
RIDGE = 1e-4  # Keeps the mixture of nearly parallel beams small.


def is_built_in(system: System) -> bool:
    """Whether the formulas are the library's own, for which the optimal beams have a known form."""
    simplest = {"access": "oma", "objective": "sum_rate", "min_rate": 0.0, "user_weights": None}
    known_scheme = system.multiple_access.decodes or not system.multiple_access.cancels
    return known_scheme and not closed_form_obstacle(system.model_copy(update=simplest))


def has_plain_waves(system: System) -> bool:
    """Whether g and H depend on the heights alone."""
    return not any(overrides(system, method) for method in ("positions", "direct", "bs_ris"))


def silenced(system: System, allocation: Allocation) -> Allocation:
    """`allocation` with every beam at zero."""
    names = ["beam", *(name for name, variable in system.variables().items() if variable.beam)]
    return allocation._replace(**{name: 0 * getattr(allocation, name) for name in names})


def with_beams(link: Downlink, allocation: Allocation) -> Downlink:
    """The model at an `allocation` that differs from `link`'s only in its users and beams."""
    known = {"direct": link.direct, "bs_ris": link.bs_ris}
    if not overrides(link.system, "rows"):  # Another model's rows may depend on the beams.
        known["rows"] = link.rows
    return Downlink(link.system, link.channels, held(link.channels, allocation), **known)


def _complex(pairs: Tensor) -> Tensor:
    return torch.complex(*pairs.unbind(-1))


class Variables:
    """The free numbers of one system: `decode` reads them, and `encode` finds them."""

    def __init__(self, system: System, fixed_beams: bool = False) -> None:
        self.system = system
        self.built_in = is_built_in(system) and not fixed_beams
        self.keeps_budget = not overrides(system, "radiated") and not fixed_beams
        # The more antennas or elements share the work, the less each matters, so the further a
        # unit moves it. In a wide range, a unit still moves an antenna by about a wavelength.
        self.units = {
            "height": math.sqrt(max(system.antennas / 4, 1))
            / max(system.morphing_range_wavelengths, 1),
            "scattering": math.sqrt(max(system.ris_elements / 4, 1)),
        }
        self.bounded: dict[str, Variable] = {}
        self.own_beams: dict[str, tuple[int, ...]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}

        slots = system.users_per_subcarrier
        self._add_beams("beam", system.subcarriers, slots)
        if system.has_ris:
            size = system.group_size
            connected = (2, system.groups, size, size, 2)
            self.shapes["scattering"] = connected if size > 1 else (3, system.groups)
        variables = system.variables()
        if span := system.morphing_range_wavelengths:
            variables = {"height": Variable(("antenna",), 0, span)} | variables
        for name, variable in variables.items():
            shape = tuple(system.sizes[dim] for dim in variable.dims)
            if variable.beam:
                groups = system.subcarriers if variable.dims[-2:-1] == ("subcarrier",) else 1
                self._add_beams(name, groups, math.prod(shape[:-1]) // groups)
                self.own_beams[name] = shape
            elif math.isfinite(variable.high - variable.low):
                self.bounded[name] = variable
                self.shapes[name] = shape
            else:
                raise ValueError(f"solve needs finite limits for the variable {name!r}")

    @property
    def count(self) -> int:
        """X, how many numbers there are."""
        return sum(map(math.prod, self.shapes.values()))

    def _add_beams(self, name: str, subcarriers: int, count: int) -> None:
        """Blocks for `count` beams a subcarrier, but for those whose optimum is known to be zero."""
        system = self.system
        slots = system.users_per_subcarrier
        superposes = slots > 1 and system.multiple_access.decodes
        self.shapes[f"{name} power"] = (subcarriers, count)
        if subcarriers == system.subcarriers and (superposes or not self.built_in):
            self.shapes[f"{name} mix"] = (subcarriers, count, slots, 2)
        if not self.built_in:
            self.shapes[f"{name} turn"] = (subcarriers, count, system.antennas, 2)

    def split(self, x: Tensor) -> Blocks:
        """The vector x (D, S, X) as blocks."""
        parts = x.split([math.prod(shape) for shape in self.shapes.values()], dim=-1)
        named = zip(self.shapes.items(), parts, strict=True)
        return {name: part.view(*x.shape[:2], *shape) for (name, shape), part in named}

    def fraction(self, name: str, number: Tensor) -> Tensor:
        """How far along its range a `number` puts a bounded variable."""
        return (self.units.get(name, 1) * number).sin().square()

    def number_at(self, name: str, fraction: Tensor) -> Tensor:
        """The inverse of `fraction`."""
        angle = fraction.clamp(0, 1).sqrt().asin().clamp(EDGE, math.pi / 2 - EDGE)
        return angle / self.units.get(name, 1)

    def _scattering(self, numbers: Tensor) -> Tensor:
        system = self.system
        if system.group_size == 1:
            split, transmit, lead = (self.units["scattering"] * numbers).unbind(-2)
            phases = torch.stack([transmit, transmit + lead], dim=-2)
            return surface.diagonal_scattering(system, split, phases)
        # Cholesky, as the polar factor's SVD has no gradient where singular values are equal.
        blocks = _complex(numbers) * surface.wiring(system, system.group_size)
        factor, _ = torch.linalg.cholesky_ex((blocks.mH @ blocks).sum(2, keepdim=True), upper=True)
        return torch.linalg.solve_triangular(factor, blocks, upper=True, left=False)

    def _basis(self, rows: Tensor, power: Tensor) -> Tensor:
        return unit(beams.mmse(rows, power)) if beams.nulls(self.system) else beams.matched(rows)

    def _load(self, power: Tensor) -> Tensor:
        return beams.budgeted(self.system, power) / self.system.max_power_w

    def decode(self, channels: Channels, user: Tensor, x: Blocks, **known: Tensor) -> Downlink:
        """The model at the numbers `x`, with `user` in the slots. `known` is as for `Downlink`."""
        system = self.system
        zero = x["beam power"].new_zeros(())
        assigned = beams.assigned_to(system, user).to(zero)
        fields = {
            "height": zero.expand(*user.shape[:2], system.antennas),
            "beam": (0j + zero).expand(*assigned.shape, system.antennas),
            "assigned": assigned,
            "scattering": (0j + zero).expand(*user.shape[:2], 2, system.ris_elements, 1, 1),
        }
        for name, variable in self.bounded.items():
            width = variable.high - variable.low
            fields[name] = variable.low + width * self.fraction(name, x[name])
        if system.has_ris:
            fields["scattering"] = self._scattering(x["scattering"])
        silent = Downlink(system, channels, held(channels, system.allocation(**fields)), **known)
        rows = beams.by_slot(beams.whitened(silent), user)

        power = x["beam power"].exp() * (user < system.users)
        if self.keeps_budget:  # The load rises to 1 and then falls again, so its top is smooth.
            power = power / (1 + self._load(power) / 4).square()
        basis = self._basis(rows, power)

        def direction(name: str, centre: Tensor | float) -> Tensor:
            """`centre`, a mixture of the basis, and a turn that the served users hardly hear."""
            if f"{name} mix" not in x:
                return unit(_complex(x[f"{name} turn"])) if f"{name} turn" in x else basis
            change = product(_complex(x[f"{name} mix"]), basis)
            if f"{name} turn" in x:
                change = change + beams.sparing(_complex(x[f"{name} turn"]), rows, power)
            return unit(centre + change)

        for name, shape in self.own_beams.items():
            beam = direction(name, 0.0) * (x[f"{name} power"] / 2).exp()[..., None]
            fields[name] = beam.transpose(2, 3).reshape(*user.shape[:2], *shape)
        beam = beams.scaled(system, rows, direction("beam", basis), power)
        fields["beam"] = beams.by_user(system, beam, user)
        return with_beams(silent, system.allocation(**fields))

    def encode(self, link: Downlink) -> tuple[Tensor, Tensor]:
        """The users, weakest first, and the vector x that `decode` takes nearest to `link`'s."""
        system = self.system
        allocation = link.allocation
        silent = with_beams(link, silenced(system, allocation))
        user = beams.in_slots(system, silent.rows, allocation.assigned)
        rows = beams.by_slot(beams.whitened(silent), user)

        x = {"scattering": allocation.scattering}
        if system.group_size == 1:
            transmit, reflect = allocation.scattering[..., 0, 0].unbind(-2)
            split = torch.atan2(reflect.abs(), transmit.abs())
            angles = [split, transmit.angle(), reflect.angle() - transmit.angle()]
            x["scattering"] = torch.stack(angles, dim=-2) / self.units["scattering"]
        for name, variable in self.bounded.items():
            above = getattr(allocation, name) - variable.low
            x[name] = self.number_at(name, above / (variable.high - variable.low + TINY))

        sent = {"beam": beams.by_slot(allocation.beam, user)}
        loudest = squared(sent["beam"]).sum(-1, keepdim=True).amax((2, 3), keepdim=True)
        faint = (FAINT * loudest.clamp(TINY, system.max_power_w)).sqrt()
        for name in self.own_beams:
            subcarriers, count = self.shapes[f"{name} power"]
            beam = getattr(allocation, name).reshape(*user.shape[:2], count, subcarriers, -1)
            sent[name] = beam.transpose(2, 3)
        for name, beam in sent.items():
            idle = beams.matched(rows) if name == "beam" else unit(torch.ones_like(beam))
            sent[name] = torch.where(beam.any(-1, keepdim=True), beam, faint * idle)
            x[f"{name} power"] = (squared(sent[name]).sum(-1) + TINY).log()

        power = squared(sent["beam"]).sum(-1)
        if beams.nulls(system):
            power = beams.dual_power(beams.coupling(rows, unit(sent["beam"])).mT, power)
        basis = self._basis(rows, power)
        if self.keeps_budget:
            load = self._load(power)
            room = (1 - load).clamp(min=EDGE**2)
            power = power / load.clamp(min=1) * 4 / (1 + room.sqrt()).square()
        x["beam power"] = (power + TINY).log()

        gram = basis @ basis.mH + RIDGE * torch.eye(user.shape[-1])
        to_mixture = torch.linalg.solve_ex(gram, basis)[0].mH
        for name, beam in sent.items():
            change = unit(beam) - (basis if name == "beam" else 0)
            if f"{name} mix" in self.shapes:
                x[f"{name} mix"] = change @ to_mixture
                change = change - x[f"{name} mix"] @ basis
            x[f"{name} turn"] = change
        parts = (x[name][..., None].resolve_conj() for name in self.shapes)
        parts = (torch.view_as_real(part) if part.is_complex() else part for part in parts)
        return user, torch.cat([part.flatten(2) for part in parts], dim=-1)
