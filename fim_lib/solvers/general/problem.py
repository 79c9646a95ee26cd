"""A batch of draws as the model judges it (docs/solvers.md, "Values and slacks").

Whatever the solver tries is offered to `Problem.best`, which is the answer.
"""

import math
from collections.abc import Callable
from copy import copy
from typing import Self

import torch
from torch import Tensor

from fim_lib.model.metrics import Downlink
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System
from fim_lib.model.tensors import mapped, squared
from fim_lib.solvers.general import beams
from fim_lib.solvers.general.beams import TINY
from fim_lib.solvers.general.variables import Variables, silenced
from fim_lib.solvers.selection import seeded

Record = Callable[[Tensor], None]  # Is told the best feasible utility so far, (D,).

SCENARIOS = 24  # Under `estimation_error`, how many channels are tried as the truth.
DEVIATIONS = 4.0  # Each slack then stays this many standard deviations above zero.
ROUNDING = 1e-9  # A constraint that is missed by no more than this holds.
INFEASIBLE = -1e6  # The rank of an allocation that just fails; every feasible one is higher.


def scenarios(system: System, estimate: Channels) -> Channels:
    """Channels that the truth might be, given `estimate`, along a further first axis."""
    error = system.estimation_error
    generator = seeded()

    def drawn(gain: Tensor) -> Tensor:
        noise = torch.randn(SCENARIOS, 1, *gain.shape[1:], generator=generator, dtype=gain.dtype)
        power = squared(gain).mean(-2, keepdim=True)
        return math.sqrt(1 - error) * gain + (error * power).sqrt() * noise

    direct, bs_ris = (paths._replace(gain=drawn(paths.gain)) for paths in estimate[:2])
    return Channels(direct, bs_ris, drawn(estimate.ris_user))


class Problem:
    """The draws that are being solved. `only` gives a view of some, which shares `best`."""

    def __init__(
        self, system: System, channels: Channels, starts: Allocation, record: Record
    ) -> None:
        self.system = system
        self.channels = channels
        self.record = record
        self.variables = Variables(system)
        self.index = torch.arange(len(starts.height))
        self.best = mapped(lambda part: part[:, :1].clone(), starts)
        self.ranks = torch.full(self.index.shape, -math.inf, dtype=torch.float64)
        link = Downlink(system, channels, self.best)
        self.known = {}
        if not system.morphing_range_wavelengths:
            self.known = {
                "direct": link.direct,
                "bs_ris": link.bs_ris.expand(len(self.index), 1, -1, -1, -1),
            }

        # The variables keep most built-in constraints, unless the model has changed them.
        unkept = {"sic", "min_rate"} | (set() if self.variables.keeps_budget else {"power"})
        self.kept = {
            name
            for name, excess in System.constraints(system, link).items()
            if name not in unkept and name in link.excess and torch.equal(excess, link.excess[name])
        }
        self.priced = [name for name in link.excess if name not in self.kept]
        # An entry that is 1 in silence is a demand, 1 − delivered/needed, and so is (3b).
        silent = Downlink(system, channels, silenced(system, self.best)).excess
        is_demand = [(silent[n] == 1).flatten(0, -2).all(0) | (n == "sic") for n in self.priced]
        self.is_demand = torch.cat([torch.tensor([False]), *is_demand])

    def only(self, draws: Tensor) -> Self:
        """The problem of those draws where `draws` is true."""
        some = copy(self)
        some.index = self.index[draws]
        some.channels = self.channels.map(lambda values: values[draws].contiguous())
        some.known = {name: values[draws] for name, values in self.known.items()}
        return some

    @property
    def rank(self) -> Tensor:
        """How good each draw's best allocation is: its value, or else below INFEASIBLE."""
        return self.ranks[self.index]

    def judge(self, link: Downlink) -> tuple[Tensor, Tensor]:
        """The values N·log `utilities` (..., V), and slacks (..., C) that hold unless negative.

        Both are logarithms, so that no slope depends on units or vanishes far from a limit.
        """
        values = self.system.subcarriers * link.utilities.clamp(TINY, 1 / TINY).log()
        batch = values.shape[:-1]
        worst_kept = values.new_zeros(*batch, 1)
        for name in [] if self.variables.built_in else self.kept:
            worst_kept = worst_kept.maximum(link.excess[name].detach().amax(-1, keepdim=True))
        entries = [link.excess[name].expand(*batch, -1) for name in self.priced]
        excess = torch.cat([worst_kept.where(worst_kept > ROUNDING, -1), *entries], dim=-1)
        unmet = torch.where(self.is_demand, excess.clamp(max=1), 0)
        return values, (1 + 1e-12 - unmet).log() - (excess - unmet).asinh()

    def assess(self, link: Downlink, user: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`judge`, with margins for an estimate's error, and the decoding order of `user`'s slots."""
        system = self.system
        if system.estimation_error:
            link = Downlink(system, scenarios(system, self.channels), link.allocation)
        if user is not None and system.multiple_access.cancels and user.shape[-1] > 1:
            link.interferes = beams.decoded_later(system, user)
            values, slack = self.judge(link)
            slack = torch.cat([slack, beams.order_slack(system, link.rows, user)], dim=-1)
        else:
            values, slack = self.judge(link)
        if not system.estimation_error:
            return values, slack
        mean = slack.mean(0)
        deviation = ((slack - mean).square().mean(0) + TINY).sqrt()
        return values.mean(0), mean - DEVIATIONS * deviation

    @torch.no_grad()
    def offer(self, allocation: Allocation, values: Tensor, slack: Tensor) -> None:
        """Keep any allocation that beats the best: a feasible one, or else the nearest to that."""
        shortfall = -slack.clamp(max=0).expm1().sum(-1)
        feasible = slack.amin(-1) >= -ROUNDING
        rank = torch.where(feasible, values.amin(-1), INFEASIBLE * (1 + shortfall))
        rank, start = rank.nan_to_num(-math.inf).max(1)
        (wins,) = (rank > self.rank).nonzero(as_tuple=True)
        draws = self.index[wins]
        start = start[wins]
        self.ranks[draws] = rank[wins]
        for kept, part in zip(self.best, allocation, strict=True):
            kept[draws, 0] = part[wins, start]
        self.record((self.ranks / self.system.subcarriers).exp())

    def link(self, user: Tensor, x: Tensor) -> Downlink:
        """The model at the numbers x (D, S, X)."""
        return self.variables.decode(self.channels, user, self.variables.split(x), **self.known)

    def measure(self, user: Tensor, x: Tensor, ambition: float = 1.0) -> tuple[Tensor, Tensor]:
        """The values, times `ambition`, and the slacks at x, which is offered as well."""
        link = self.link(user, x)
        values, slack = self.assess(link, user)
        self.offer(link.allocation, values, slack)
        return ambition * values, slack
