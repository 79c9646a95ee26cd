"""Problem (3): the rates, the power, the constraints and the objective, each written once.

Everything else reads these methods, so a subclass that overrides one changes `evaluate`, `solve`,
`train` and the environment alike. Each takes a `Downlink`, and any leading batch axes `...`.
"""

import math
from collections import namedtuple
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import xarray as xr
from torch import Tensor

from fim_lib.model import access, surface
from fim_lib.model.parameters import Parameters
from fim_lib.model.physics import Allocation, Paths, antenna_positions, array_response, combine
from fim_lib.model.settings import one_slip_apart, refuse_unknown
from fim_lib.model.tensors import per_user, phasor, squared

if TYPE_CHECKING:
    from fim_lib.model.metrics import Downlink


class Variable(NamedTuple):
    """A further decision variable: real numbers from `low` to `high`, or a `beam`.

    A beam is complex, in √W, and its last dimension is "antenna".
    """

    dims: tuple[str, ...] = ()  # from user, subcarrier, antenna and element
    low: float = 0.0
    high: float = 1.0
    units: str = "1"
    beam: bool = False


@dataclass(frozen=True)
class Goal:
    """How to read an objective's values."""

    label: str
    units: str
    minimise: bool = False
    infeasible: float = 0.0  # what an infeasible allocation counts as

    def __post_init__(self) -> None:
        if self.minimise and not self.infeasible > 0:
            raise ValueError("Goal(minimise=True) needs infeasible=, a cost above any feasible one")


@cache
def _allocation_type(names: tuple[str, ...]) -> Any:
    return namedtuple("Allocation", Allocation._fields + names) if names else Allocation  # type: ignore[misc]


class System(Parameters):
    """A base station with a FIM, a two-sector RIS and their users. Frozen: use `replace`."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Refuse a method that is named almost like one of ours, since nothing would call it."""
        super().__init_subclass__(**options)
        ours = {name for name in [*vars(Parameters), *vars(System)] if not name.startswith("_")}
        for base, own in ((one, vars(one)) for one in cls.__mro__ if one not in System.__mro__):
            methods = [name for name in own.keys() - ours if hasattr(own[name], "__get__")]
            hidden = {n for n in base.__annotations__ if callable(vars(System).get(n))}
            if taken := hidden | (Parameters.model_fields.keys() & methods):
                raise TypeError(f"{cls.__name__}.{min(taken)} is a setting, and cannot be a method")
            for name, meant in product(methods, ours - own.keys()):
                if not name.startswith("_") and one_slip_apart(name, meant):
                    raise TypeError(
                        f"{cls.__name__}.{name} overrides nothing: did you mean {meant!r}? "
                        f"If it is a helper of your own, name it _{name}"
                    )

    def __hash__(self) -> int:
        """Of the plain settings alone, so that a subclass may hold a list or a dict."""
        return hash(tuple(value for _, value in self if isinstance(value, int | float | str)))

    def draw(self, draws: int, seed: int, correlation: float | None = None) -> xr.Dataset:
        """A channel dataset, for `draw_channels`. Its further variables become `link.data`."""
        from fim_lib.model.channels import random_channels  # That module imports this one.

        return random_channels(self, draws, seed, correlation)

    def variables(self) -> dict[str, Variable]:
        """The decision variables besides y, w, α and Φ."""
        return {}

    def positions(self, link: "Downlink") -> Tensor:
        """Each antenna's x, y and z in wavelengths, (..., M, 3). The FIM morphs along y."""
        x, z = (along.to(link.allocation.height) for along in antenna_positions(self))
        return torch.stack(torch.broadcast_tensors(x, link.allocation.height, z), dim=-1)

    def direct(self, link: "Downlink") -> Tensor:
        """g over the noise amplitude, (..., U, N, M)."""
        return self._plane_waves(link, link.channels.direct)

    def bs_ris(self, link: "Downlink") -> Tensor:
        """The columns of H over the noise amplitude, (..., K, N, M); zero without a RIS."""
        if not self.has_ris:
            return link.direct.new_zeros(()).expand(self.ris_elements, *link.direct.shape[-2:])
        return self._plane_waves(link, link.channels.bs_ris)

    def _plane_waves(self, link: "Downlink", paths: Paths) -> Tensor:
        if not overrides(self, "positions"):  # Then the phases in x and z are at hand.
            return array_response(paths, link.allocation.height)
        phase = 2 * math.pi * paths.direction @ link.positions.mT[..., None, :, :]
        return paths.gain @ phasor(phase)

    def rows(self, link: "Downlink") -> Tensor:
        """hᴴ Φˢ Hᴴ + gᴴ of (1) over the noise amplitude, (..., U, N, M)."""
        return combine(self, link.direct, link.bs_ris, link.ris_user, link.allocation.scattering)

    def noise(self, link: "Downlink") -> Tensor:
        """Each receiver's noise power over σ², (..., U, N)."""
        return link.allocation.height.new_ones(self.users, self.subcarriers)

    def rates(self, link: "Downlink") -> Tensor:
        """The terms of (2) in bit/s/Hz, (..., U, N)."""
        return link.sinr.log1p() / math.log(2)

    def radiated(self, link: "Downlink") -> Tensor:
        """The power that the base station sends on each subcarrier, in W, (..., N)."""
        return (link.allocation.assigned * squared(link.allocation.beam).sum(-1)).sum(-2)

    def circuit_power(self, height: Tensor) -> Tensor:
        """All power but the amplifiers', in W: P_T1 and the cost of morphing, (...,)."""
        return self.static_power_w + self.morphing_power_w * height.abs().sum(-1)

    def power(self, link: "Downlink") -> Tensor:
        """P_T in W, (...,)."""
        amplifiers = link.transmit_power / self.amplifier_efficiency
        return self.circuit_power(link.allocation.height) + amplifiers

    def constraints(self, link: "Downlink") -> dict[str, Tensor]:
        """(3b)–(3g) and the rest by name, each (..., C). An entry holds if it is at most 0.

        Entries are of order one, smooth where they can be, and negative where there is room.
        """
        height, _, assigned, scattering = link.allocation[:4]
        budgeted = link.transmit_power[..., None] if self.power_budget == "total" else link.radiated
        excess = {
            "users_per_subcarrier": assigned.sum(-2) - self.users_per_subcarrier,
            "power": budgeted / self.max_power_w - 1,
            "height": torch.maximum(-height, height - self.morphing_range_wavelengths),
            "binary": torch.minimum(assigned, (1 - assigned).abs()).flatten(-2),
        }
        if self.multiple_access.decodes:
            excess["sic"] = access.decoding_excess(link.cross_sinr, link.interferes, assigned)
        if self.min_rate:
            target = per_user(self.min_rate, link.user_rate)
            excess["min_rate"] = torch.where(target > 0, 1 - link.user_rate / (target + 1e-30), -1)
        for name, variable in self.variables().items():
            if not variable.beam:
                value = getattr(link.allocation, name)[..., None].flatten(-1 - len(variable.dims))
                outside = torch.maximum(variable.low - value, value - variable.high)
                excess[f"{name}_range"] = outside
        return excess | surface.excess(self, scattering)

    def objective_value(self, link: "Downlink") -> Tensor:
        """(3a), which is never negative: (...,), or (..., C) if the worst of several counts."""
        if self.objective == "transmit_power":
            return link.transmit_power
        weight = per_user(self.user_weights or 1.0, link.user_rate)
        if self.objective == "max_min_rate":
            return torch.where(weight > 0, link.user_rate / (weight + 1e-30), math.inf)
        rate = (weight * link.user_rate).sum(-1) if self.user_weights else link.sum_rate
        return rate if self.objective == "sum_rate" else rate / link.total_power

    @property
    def goal(self) -> Goal:
        """The name, unit and direction of `objective_value`."""
        if overrides(self, "objective_value"):
            return Goal("Objective", "1")
        weighted = "Weighted " if self.user_weights else ""
        return {
            "energy_efficiency": Goal(f"{weighted}EE", "bit/J/Hz"),
            "sum_rate": Goal(f"{weighted}sum rate".capitalize(), "bit/s/Hz"),
            "max_min_rate": Goal(f"{weighted}least rate".capitalize(), "bit/s/Hz"),
            "transmit_power": Goal("Transmit power", "W", True, self.total_budget_w),
        }[self.objective]

    def allocation(
        self, height: Tensor, beam: Tensor, assigned: Tensor, scattering: Tensor, **own: Tensor
    ) -> Allocation:
        """An `Allocation` with this system's `variables` as further fields.

        One that is left out is idle: a beam is zero, and any other is at its `low`.
        """
        variables = self.variables()
        refuse_unknown(own, variables, "decision variable")
        for name, variable in variables.items():
            refuse_unknown(variable.dims, self.sizes, f"dimension of {name}")
            if name not in own:
                shape = (*beam.shape[:-3], *(self.sizes[dim] for dim in variable.dims))
                idle = beam.new_zeros(shape)
                own[name] = idle if variable.beam else idle.real + variable.low
        return _allocation_type(tuple(variables))(height, beam, assigned, scattering, **own)


def overrides(system: System, method: str) -> bool:
    """Whether a subclass has its own version of one of `System`'s methods."""
    return getattr(type(system), method) is not getattr(System, method)


def maximises_efficiency(system: System) -> bool:
    """Whether the objective is the paper's, which results list as `energy_efficiency`."""
    asked = system.objective == "energy_efficiency" and system.goal.label == "EE"
    return asked and not overrides(system, "objective_value")
