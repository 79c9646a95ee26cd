"""The reward (4)–(5) and its adaptive inverse weights (6)–(7), printed and repaired."""

import math

import torch
from torch import Tensor

from fim_lib.learning.settings import Training
from fim_lib.model.fading import typical_gains
from fim_lib.model.metrics import CONSTRAINTS, TOLERANCE, Metrics
from fim_lib.model.physics import Allocation
from fim_lib.model.system import System
from fim_lib.model.tensors import squared

# f₁ to f₅, and one more for a minimum rate, which the printed reward does not have.
TERMS = ("energy_efficiency", "sic", "users_per_subcarrier", "power", "scattering", "min_rate")
EPSILON = 1e-6


def efficiency_unit(system: System) -> float:
    """The EE that earns a reward of 1: a third of that on typical channels, with the amplifiers
    drawing as much as the circuits or as P_max allows. It depends on no draw and on no agent."""
    direct, bs_ris, ris_user = typical_gains(system)
    gain = direct + (system.ris != "none") * system.ris_elements * bs_ris * ris_user
    circuits, count = system.static_power_w, system.subcarriers
    budget = system.max_power_w * (1 if system.power_budget == "total" else count)
    radiated = min(system.amplifier_efficiency * circuits, budget)
    rate = count * math.log1p(system.antennas * gain * radiated / count) / math.log(2)
    return rate / (circuits + radiated / system.amplifier_efficiency) / 3


def repaired_terms(system: System, metrics: Metrics) -> Tensor:
    """(..., TERMS): EE, then log(1 + violation) of each constraint, which is 0 where it holds."""
    failed = metrics.violation * (metrics.violation > TOLERANCE)
    each = dict(zip(CONSTRAINTS, failed.unbind(-1), strict=True))
    each["scattering"] = each["scattering"] + each["phase_bits"] + each["coupled_phases"]
    if system.min_rate:  # The worst user alone would hide all progress with the others.
        shortfall = (1 - metrics.rate.sum(-1) / system.min_rate).clamp(min=0)
        each["min_rate"] = shortfall.sum(-1) * (each["min_rate"] > 0)
    hinges = torch.stack([each[name] for name in TERMS[1:]], -1).log1p()
    return torch.cat([metrics.energy_efficiency[..., None], hinges], -1)


def printed_terms(system: System, metrics: Metrics, allocation: Allocation) -> Tensor:
    """(..., TERMS): f₁ to f₅ of (4) to the letter, and a zero."""
    margin = metrics.cross_sinr - metrics.sinr.mT[..., None, :]
    radiated = allocation.assigned * squared(allocation.beam).sum(-1)
    surface = squared(allocation.scattering).sum((-4, -3, -2, -1)) - 2 * system.ris_elements
    terms = [
        metrics.energy_efficiency,
        margin.sum((-3, -2, -1)),
        (system.max_users_per_subcarrier - allocation.assigned.sum(-2)).sum(-1),
        system.max_power_w - radiated.sum((-2, -1)),
        surface.abs() * (system.ris != "none"),
    ]
    return torch.stack([*terms, torch.zeros_like(surface)], -1)


def inverse_weights(mean: Tensor, included: Tensor) -> Tensor:
    """(6): ν ∝ 1/(mean + ε) over the included terms on the last axis, and 0 for the others."""
    inverse = included / (mean + EPSILON)
    return inverse / inverse.sum(-1, keepdim=True).clamp(min=1e-300)


class Reward:
    """The running averages (7) of each run, and the rewards that follow from them."""

    def __init__(
        self, system: System, training: Training, runs: int, device: torch.device | str = "cpu"
    ) -> None:
        self.system, self.kind = system, training.reward
        self.total = torch.zeros(runs, 1, len(TERMS), dtype=torch.float64, device=device)
        self.count = torch.zeros_like(self.total)
        self.unit = efficiency_unit(system)
        self.fixed = torch.tensor(training.fixed_weights, dtype=torch.float64, device=device)

    def clear(self, runs: Tensor | slice = slice(None)) -> None:
        """Forget the averages of some runs."""
        self.total[runs], self.count[runs] = 0, 0

    def observe(self, metrics: Metrics, allocation: Allocation) -> tuple[Tensor, Tensor]:
        """Take in steps with batch axes (run, step); return their terms and their rewards.

        Each step is weighted by the averages up to and including itself, as in Algorithm 1.
        """
        if self.kind == "as_printed":
            terms = printed_terms(self.system, metrics, allocation)
            counted = torch.ones_like(terms)
            counted[..., -1] = 0
        else:
            terms = repaired_terms(self.system, metrics)
            counted = (terms > 0).to(terms)
        total = self.total + terms.abs().double().cumsum(1)
        count = self.count + counted.cumsum(1)
        self.total.copy_(total[:, -1:])
        self.count.copy_(count[:, -1:])
        return terms, self._reward(terms, self._weights(total, count))

    def weights(self) -> Tensor:
        """The current weights, (run, 1, TERMS). In the repaired rewards EE's is constant."""
        return self._weights(self.total, self.count)

    def replayed(self, terms: Tensor, earned: Tensor) -> Tensor:
        """The rewards of stored steps (run, step): reweighted, or as earned if as printed."""
        return earned if self.kind == "as_printed" else self._reward(terms, self.weights())

    def _weights(self, total: Tensor, count: Tensor) -> Tensor:
        mean = total / count.clamp(min=1)
        if self.kind == "as_printed":
            return inverse_weights(mean, count > 0)
        if self.kind == "aiw":
            penalties = inverse_weights(mean[..., 1:], count[..., 1:] > 0)
        else:
            penalties = self.fixed.expand_as(mean[..., 1:])
        return torch.cat([torch.full_like(mean[..., :1], 1 / self.unit), penalties], -1)

    def _reward(self, terms: Tensor, weights: Tensor) -> Tensor:
        weighted = weights.to(terms) * terms
        if self.kind == "as_printed":
            # Every action decoding meets (3e) and (3f), so (5) always takes its first branch.
            return weighted[..., :4].sum(-1) - weighted[..., 4]
        feasible = (terms[..., 1:] == 0).all(-1)
        return torch.where(feasible, weighted[..., 0], -weighted[..., 1:].sum(-1))
