"""`score`: what a system makes of one allocation, on tensors."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fim_lib.model import access
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System
from fim_lib.model.tensors import product, squared

TOLERANCE = 1e-4

# The constraints that every result lists, each with its equation in the paper.
CONSTRAINTS = {
    "sic": "3b",
    "users_per_subcarrier": "3c",
    "power": "3d",
    "height": "3e",
    "binary": "3f",
    "scattering": "3g",
    "min_rate": "",
    "phase_bits": "",
    "coupled_phases": "",
}


class Metrics(NamedTuple):
    """How an allocation scores."""

    energy_efficiency: Tensor  # (...,), R_T/P_T in bit/J/Hz
    sum_rate: Tensor  # (...,), bit/s/Hz
    total_power: Tensor  # (...,), W
    rate: Tensor  # (..., U, N), bit/s/Hz
    sinr: Tensor  # (..., U, N)
    violation: Tensor  # (..., constraint), the worst case of each of `Downlink.constraint_names`
    transmit_power: Tensor  # (...,), W
    objective: Tensor  # (...,), in the units of `System.goal`
    utility: Tensor  # (...,), the objective, or its inverse if it is to be minimised

    @property
    def feasible(self) -> Tensor:
        """Whether every constraint holds to TOLERANCE."""
        return (self.violation <= TOLERANCE).all(-1)

    @property
    def feasible_energy_efficiency(self) -> Tensor:
        """EE, with an infeasible allocation counted as 0."""
        return torch.where(self.feasible, self.energy_efficiency, 0.0)

    @property
    def feasible_utility(self) -> Tensor:
        """What ranks allocations under any objective: higher is better, and infeasible is 0."""
        return torch.where(self.feasible, self.utility, 0.0)


def _from_system(method: str) -> cached_property[Any]:
    return cached_property(lambda link: getattr(link.system, method)(link))


class _Data(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise KeyError(f"the channels have no further variable {name!r}, only {list(self)}")


class Downlink:
    """Every quantity of a system under one allocation, each computed once, when first read.

    Channels are over the noise amplitude. `known` gives quantities that are already at hand.
    """

    positions = _from_system("positions")
    direct = _from_system("direct")
    bs_ris = _from_system("bs_ris")
    rows = _from_system("rows")
    noise = _from_system("noise")
    rate = _from_system("rates")
    radiated = _from_system("radiated")
    total_power = _from_system("power")
    excess = _from_system("constraints")

    def __init__(
        self, system: System, channels: Channels, allocation: Allocation, **known: Tensor
    ) -> None:
        self.system, self.channels = system, channels
        self.allocation = system.allocation(**allocation._asdict())
        self.ris_user = channels.ris_user  # h, a plain amplitude, (..., U, N, K)
        self.data = _Data(channels.data)
        vars(self).update(known)

    @cached_property
    def received(self) -> Tensor:
        """The power of stream u at receiver i over σ², (..., N, U, U) at [i, u]."""
        amplitude = product(self.rows.transpose(-3, -2), self.allocation.beam.movedim(-3, -1))
        return squared(amplitude) * self.allocation.assigned.mT[..., None, :]

    @cached_property
    def interferes(self) -> Tensor:
        """Whether stream i is still there when stream u is decoded, (..., N, U, U) at [i, u]."""
        return access.interferes(self.system.multiple_access, self.rows)

    @cached_property
    def cross_sinr(self) -> Tensor:
        """Γ(u→i), stream u's SINR at receiver i, (..., N, U, U) at [i, u]."""
        heard = access.heard(self.interferes, self.system.sic_residual, self.received)
        return self.received / (product(self.received, heard) + self.noise.mT[..., None])

    @cached_property
    def sinr(self) -> Tensor:
        """Γ of (1), (..., U, N)."""
        return self.cross_sinr.diagonal(dim1=-2, dim2=-1).mT

    @cached_property
    def user_rate(self) -> Tensor:
        """Each user's rate over all subcarriers, (..., U)."""
        return self.rate.sum(-1)

    @cached_property
    def sum_rate(self) -> Tensor:
        """R_T of (2), (...,)."""
        return self.user_rate.sum(-1)

    @cached_property
    def transmit_power(self) -> Tensor:
        """All that the base station radiates, in W, (...,)."""
        return self.radiated.sum(-1).expand(self.received.shape[:-3])

    @cached_property
    def utilities(self) -> Tensor:
        """(..., C), whose least is to be maximised: `System.objective_value`, or its inverse."""
        value = self.system.objective_value(self)
        value = value if value.ndim > self.sum_rate.ndim else value[..., None]
        return 1 / value if self.system.goal.minimise else value

    @property
    def constraint_names(self) -> list[str]:
        """CONSTRAINTS, and then the system's own."""
        return list(CONSTRAINTS | self.excess)

    def metrics(self) -> Metrics:
        """The scores."""
        holds = torch.zeros_like(self.sum_rate)
        worst = {name: excess.amax(-1).expand_as(holds) for name, excess in self.excess.items()}
        worst = dict.fromkeys(CONSTRAINTS, holds) | worst
        utility = self.utilities.amin(-1)
        return Metrics(
            energy_efficiency=self.sum_rate / self.total_power,
            sum_rate=self.sum_rate,
            total_power=self.total_power,
            rate=self.rate,
            sinr=self.sinr,
            violation=torch.stack(list(worst.values()), -1).clamp(min=0),
            transmit_power=self.transmit_power,
            objective=1 / utility if self.system.goal.minimise else utility,
            utility=utility,
        )


def score(system: System, channels: Channels, allocation: Allocation) -> Metrics:
    """Score any allocation, repairing nothing. Differentiable in y, w and Φ."""
    return Downlink(system, channels, allocation).metrics()
