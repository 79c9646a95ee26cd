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
from fim_lib.solvers.fixed import FIXED, held, open_links
from fim_lib.solvers.general import beams
from fim_lib.solvers.general.beams import TINY
from fim_lib.solvers.general.variables import Variables, has_plain_waves, silenced, with_beams
from fim_lib.solvers.selection import repeated, seeded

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
    return Channels(direct, bs_ris, drawn(estimate.ris_user), estimate.data)


class Problem:
    """The draws that are being solved. `only` gives a view of some, which shares `best`."""

    def __init__(self, system: System, channels: Channels, record: Record) -> None:
        self.system = system
        self.channels = channels
        self.record = record
        self.variables = Variables(system, fixed_beams=FIXED + "beam" in channels.data)
        self.index = torch.arange(len(channels.ris_user))
        self.ranks = torch.full(self.index.shape, -math.inf, dtype=torch.float64)
        self.known: dict[str, Tensor] = {}

        # Two arbitrary allocations show what the model's constraints are like.
        shape = (len(self.index), 2, system.subcarriers, system.users_per_subcarrier)
        x = torch.randn(2, self.variables.count, generator=seeded(), dtype=torch.float64)
        x = x.expand(len(self.index), -1, -1)
        user = torch.arange(shape[-1]).expand(shape)
        link = self.link(user[:, :1], x[:, :1])
        self.best = mapped(torch.clone, link.allocation)
        if has_plain_waves(system) and not system.morphing_range_wavelengths:
            names = ["direct", "bs_ris"] if system.has_ris else ["direct"]
            self.known = {name: getattr(link, name) for name in names}
        self.worth = self._worth(link) * open_links(channels)

        # The variables keep most built-in constraints, unless the model has changed them.
        unkept = {"sic", "min_rate"} | (set() if self.variables.keeps_budget else {"power"})
        kept = {
            name
            for name, excess in System.constraints(system, link).items()
            if name not in unkept and name in link.excess and torch.equal(excess, link.excess[name])
        }
        self.priced = [name for name in link.excess if name not in kept]
        self.watched = [] if self.variables.built_in else sorted(kept)

        # A demand fails in silence by a fixed amount, whatever the surfaces. So, nearly, does (3b).
        both = self.link(user, x) if self.priced else link
        silent = with_beams(both, silenced(system, both.allocation)).excess
        demands = []
        for name in self.priced:
            entries = silent[name].expand(*shape[:2], -1)
            fixed = (entries[:, :1] == entries[:, 1:]) & (entries[:, :1] < math.inf)
            demand = entries[:, :1].where(fixed, 0).clamp(min=0)
            demands.append(torch.ones_like(demand) if name == "sic" else demand)
        self.demand = torch.cat([*demands, x.new_zeros(len(x), 1, len(self.watched))], dim=-1)

    def _worth(self, link: Downlink) -> Tensor:
        """(D, 1, U, 1, 1): 1, or nearly 0 for a receiver, such as an eavesdropper, who is no use.

        That is one who earns nothing when served alone, on beams that spare all the others.
        """
        system = self.system
        if self.variables.built_in:
            return torch.ones(len(self.index), 1, system.users, 1, 1)
        silent = with_beams(link, silenced(system, link.allocation))
        rows = beams.whitened(silent).transpose(2, 3)
        power = torch.full(rows.shape[:-1], system.total_budget_w / system.subcarriers).double()
        beam = (beams.unit(beams.mmse(rows, power)) * power.sqrt()[..., None]).transpose(2, 3)
        each = repeated(silent.allocation._replace(beam=beam), system.users)
        alone = torch.eye(system.users).double()[..., None].expand_as(each.assigned)
        utility = self.at(each._replace(assigned=alone)).utilities.amin(-1)
        useless = utility < 1e-9 * utility.amax(1, keepdim=True)
        return torch.where(useless, 1e-3, 1.0)[:, None, :, None, None]

    def only(self, draws: Tensor) -> Self:
        """The problem of those draws where `draws` is true."""
        some = copy(self)
        some.index = self.index[draws]
        some.channels = self.channels.map(lambda values: values[draws].contiguous())
        some.worth = self.worth[draws]
        some.demand = self.demand[draws]
        some.known = {name: values[draws] for name, values in self.known.items()}
        return some

    def guided_by(self, **changes: object) -> Self:
        """A view with other settings, under which the screen proposes other starts."""
        other = copy(self)
        other.system = self.system.model_copy(update=changes)
        return other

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
        entries = [values[..., :0], *(link.excess[name].expand(*batch, -1) for name in self.priced)]
        for name in self.watched:
            worst = link.excess[name].detach().amax(-1, keepdim=True).expand(*batch, 1)
            entries.append(worst.where(worst > ROUNDING, -1))
        excess = torch.cat(entries, dim=-1)
        # For a demand, the slack is log(delivered / needed).
        unmet = torch.where(self.demand > 0, excess.minimum(self.demand), 0)
        return values, (1 + 1e-12 - unmet / (self.demand + TINY)).log() - (excess - unmet).asinh()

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
        feasible = (slack >= -ROUNDING).all(-1)
        rank = torch.where(feasible, values.amin(-1), INFEASIBLE * (1 + shortfall))
        rank, start = rank.where(~(rank + values.sum(-1)).isnan(), -math.inf).max(1)
        (wins,) = (rank > self.rank).nonzero(as_tuple=True)
        draws = self.index[wins]
        start = start[wins]
        self.ranks[draws] = rank[wins]
        for kept, part in zip(self.best, allocation, strict=True):
            kept[draws, 0] = part[wins, start]
        self.record((self.ranks / self.system.subcarriers).exp())

    def _known(self, starts: int) -> dict[str, Tensor]:
        return {name: one.expand(-1, starts, -1, -1, -1) for name, one in self.known.items()}

    def at(self, allocation: Allocation) -> Downlink:
        """The model at these starts."""
        known = self._known(allocation.height.shape[1])
        return Downlink(self.system, self.channels, held(self.channels, allocation), **known)

    def link(self, user: Tensor, x: Tensor) -> Downlink:
        """The model at the numbers x (D, S, X)."""
        blocks = self.variables.split(x)
        return self.variables.decode(self.channels, user, blocks, **self._known(x.shape[1]))

    def measure(self, user: Tensor, x: Tensor, ambition: float = 1.0) -> tuple[Tensor, Tensor]:
        """The values, times `ambition`, and the slacks at x, which is offered as well."""
        link = self.link(user, x)
        values, slack = self.assess(link, user)
        self.offer(link.allocation, values, slack)
        return ambition * values, slack
