"""The reward (4)–(5) and its adaptive inverse weights (6)–(7), printed and repaired."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from fim_lib.learning.checks import require_scorable
from fim_lib.learning.environment import Environment
from fim_lib.model.metrics import CONSTRAINTS, TOLERANCE, Downlink, Metrics
from fim_lib.model.system import maximises_efficiency, overrides
from fim_lib.model.tensors import squared

# f₂ to f₅, and one more for a minimum rate, which the printed reward does not have.
PENALTIES = ("sic", "users_per_subcarrier", "power", "scattering", "min_rate")
EPSILON = 1e-6
NUDGE_GAIN = 10.0  # A nudge of the surfaces earns far less than a whole allocation.
UNIT_ACTIONS = 256  # Random actions whose mean utility is a steady enough unit.
GATED = ("aiw", "fixed")


def reward_unit(environment: Environment) -> float:
    """The utility that earns a reward of 1. It depends on no agent and on no run's draws.

    It is a third of that on typical channels, with the amplifiers drawing as much as the circuits
    or as P_max allows. Of a subclass's own objective, it is what random actions get on average.
    """
    system, idle = environment.system, environment.example
    if overrides(system, "objective_value"):
        utility = environment.explore(UNIT_ACTIONS)[1].metrics().utility
        return float(utility.nan_to_num(0, 0, 0).clamp(min=0).mean()) or 1.0
    direct, bs_ris, ris_user = environment.gains
    gain = direct + system.has_ris * system.ris_elements * bs_ris * ris_user
    total = min(system.amplifier_efficiency * system.static_power_w, system.total_budget_w)
    radiated = torch.full((1, system.subcarriers), total / system.subcarriers, dtype=torch.float64)
    rate = (system.antennas * gain * radiated).log1p() / math.log(2) / system.users
    known = {"radiated": radiated, "rate": rate[:, None].expand(-1, system.users, -1)}
    return float(Downlink(system, idle.channels, idle.allocation, **known).utilities.min()) / 3


def violations(link: Downlink, metrics: Metrics, penalties: list[str]) -> Tensor:
    """(..., penalty): how far each of these constraints is broken, and 0 where it holds."""
    failed = metrics.violation * (metrics.violation > TOLERANCE)
    each = dict(zip(link.constraint_names, failed.unbind(-1), strict=True))
    each["scattering"] = each["scattering"] + each["phase_bits"] + each["coupled_phases"]
    if "min_rate" in link.excess:  # The worst user alone would hide all progress with the others.
        each["min_rate"] = link.excess["min_rate"].clamp(min=0).sum(-1) * (each["min_rate"] > 0)
    return torch.stack([each[name] for name in penalties], -1)


def repaired_terms(link: Downlink, metrics: Metrics, penalties: list[str]) -> Tensor:
    """(..., term): the utility, then log(1 + violation) of each constraint."""
    hinges = violations(link, metrics, penalties).log1p()
    return torch.cat([metrics.utility.nan_to_num(posinf=0)[..., None], hinges], -1)


def printed_terms(link: Downlink, metrics: Metrics) -> Tensor:
    """(..., 5): f₁ to f₅ of (4) to the letter."""
    system, allocation = link.system, link.allocation
    margin = link.cross_sinr - link.sinr.mT[..., None, :]
    surface = squared(allocation.scattering).sum((-4, -3, -2, -1)) - 2 * system.ris_elements
    terms = [
        metrics.utility.nan_to_num(posinf=0),
        margin.sum((-3, -2, -1)),
        (system.max_users_per_subcarrier - allocation.assigned.sum(-2)).sum(-1),
        system.max_power_w - link.transmit_power,
        surface.abs() * system.has_ris,
    ]
    return torch.stack(terms, -1)


def inverse_weights(mean: Tensor, included: Tensor) -> Tensor:
    """(6): ν ∝ 1/(mean + ε) over the included terms on the last axis, and 0 for the others."""
    inverse = included / (mean + EPSILON)
    return inverse / inverse.sum(-1, keepdim=True).clamp(min=1e-300)


class Reward:
    """The running averages (7) of each run, and the rewards that follow from them."""

    def __init__(
        self, environment: Environment, runs: int, device: torch.device | str = "cpu"
    ) -> None:
        require_scorable(environment)
        system, fixed = environment.system, list(environment.training.fixed_weights)
        self.kind, self.minimise = environment.training.reward, system.goal.minimise
        decoded = CONSTRAINTS.keys() | system.variables().keys()  # Ranges hold by decoding.
        own = [name for name in environment.example.excess if name not in decoded]
        self.terms = ["energy_efficiency" if maximises_efficiency(system) else "objective"]
        self.terms += [*PENALTIES, *own]
        if len(fixed) == len(PENALTIES):
            fixed += [sum(fixed) / len(fixed)] * len(own)
        if len(fixed) != len(self.terms[1:]):
            raise ValueError(f"fixed_weights needs one weight for each of {self.terms[1:]}")
        self.fixed = torch.tensor(fixed, dtype=torch.float64, device=device)
        self.total = torch.zeros(runs, 1, len(self.terms), dtype=torch.float64, device=device)
        self.count = torch.zeros_like(self.total)
        self.unit = reward_unit(environment) / (NUDGE_GAIN if environment.parts else 1)

    def clear(self) -> None:
        """Forget the averages."""
        self.total[:], self.count[:] = 0, 0

    def observe(self, link: Downlink, metrics: Metrics) -> tuple[Tensor, Tensor]:
        """Take in steps with batch axes (run, step); return their terms and their rewards.

        Each step is weighted by the averages up to and including itself, as in Algorithm 1.
        """
        if self.kind == "as_printed":
            terms, unprinted = printed_terms(link, metrics), (0, len(self.terms) - 5)
            terms, counted = pad(terms, unprinted), pad(torch.ones_like(terms), unprinted)
        else:
            terms = repaired_terms(link, metrics, self.terms[1:])
            counted = (terms > 0).to(terms) if self.kind != "additive" else torch.ones_like(terms)
        total = self.total + terms.abs().double().cumsum(1)
        count = self.count + counted.cumsum(1)
        self.total.copy_(total[:, -1:])
        self.count.copy_(count[:, -1:])
        if not callable(self.kind):
            return terms, self._reward(terms, self._weights(total, count))
        reward = torch.as_tensor(self.kind(link)).to(terms)
        if reward.shape != terms.shape[:-1]:
            raise ValueError(
                f"reward has shape {(*reward.shape,)}, but needs {(*terms.shape[:-1],)}"
            )
        return terms, reward

    def weights(self) -> Tensor:
        """The current ν, (run, 1, term). In the gated rewards the first is constant."""
        return self._weights(self.total, self.count).float()

    def replayed(self, terms: Tensor, earned: Tensor, baseline: Tensor, weights: Tensor) -> Tensor:
        """What stored steps are learned from. Gated rewards are weighted anew, less the baseline."""
        if self.kind in GATED:
            return self._reward(terms, weights) - baseline / self.unit
        return self._reward(terms, weights) if self.kind == "additive" else earned

    def _weights(self, total: Tensor, count: Tensor) -> Tensor:
        mean = total / count.clamp(min=1)
        if self.kind == "as_printed":
            return inverse_weights(mean, count > 0)
        if self.kind == "additive":
            return inverse_weights(mean, mean > 0)
        if callable(self.kind):
            return torch.zeros_like(mean)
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
        if self.kind == "additive":
            return weighted[..., 0] - weighted[..., 1:].sum(-1)
        feasible = (terms[..., 1:] == 0).all(-1)
        gain = weighted[..., 0].log1p() if self.minimise else weighted[..., 0]  # 1/P is unbounded.
        return torch.where(feasible, gain, -weighted[..., 1:].sum(-1))
