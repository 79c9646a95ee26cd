"""How the general solver judges allocations: by the model's own objective and constraints."""

import math

import torch
from torch import Tensor

from fim_lib.model.metrics import Downlink
from fim_lib.model.physics import Allocation, Channels
from fim_lib.model.system import System
from fim_lib.model.tensors import mapped, squared
from fim_lib.solvers.beams import TINY
from fim_lib.solvers.descent import MARGIN

# These hold by construction, often with nothing to spare.
BUILT_IN = "users_per_subcarrier power height binary scattering phase_bits coupled_phases".split()  # noqa: SIM905
RATIOS = ("sic", "min_rate")  # Their excess is 1 less a ratio, whose logarithm is the slack.
SCENARIOS, DEVIATIONS = 24, 4.0  # Under `estimation_error`: the channels tried, and the margin.


def scenarios(system: System, estimate: Channels) -> Channels:
    """Channels that the truth might be, given `estimate`, along a further first axis if it errs."""
    error, generator = system.estimation_error, torch.Generator().manual_seed(0)
    if not error:
        return estimate

    def drawn(gain: Tensor) -> Tensor:
        shape = (SCENARIOS, 1, *gain.shape[1:])
        noise = torch.randn(shape, generator=generator, dtype=gain.dtype)
        power = squared(gain).mean(-2, keepdim=True)
        return math.sqrt(1 - error) * gain + (error * power).sqrt() * noise

    direct, bs_ris = (paths._replace(gain=drawn(paths.gain)) for paths in estimate[:2])
    return Channels(direct, bs_ris, drawn(estimate.ris_user), estimate.data)


def assess(
    link: Downlink, trusted: bool = False, user: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """N·log `utilities`, whose curvature is then the same at any size, and slacks in log units.

    `trusted` leaves out what holds by construction. With `user`, the slots' decoding order must
    hold too. If `link` is over `scenarios`, values are means, and slacks keep a margin.
    """
    system, batch = link.system, link.sum_rate.shape
    values = system.subcarriers * link.utilities.clamp(TINY, 1 / TINY).log()
    slacks = [torch.ones_like(values[..., :1])]
    for name, excess in link.excess.items():
        if name in RATIOS:
            slacks.append((1 + 1e-12 - excess.clamp(max=1)).log())
        elif name not in BUILT_IN and not name.endswith("_range"):
            slacks.append(-excess.asinh())
        elif not trusted:
            slacks.append(torch.where(excess > 1e-9, -excess.asinh(), MARGIN))
    if user is not None and system.multiple_access.cancels:
        slots = user.clamp(max=system.users - 1).expand(*batch, -1, -1)
        stronger = (squared(link.rows).sum(-1).gather(-2, slots) + TINY).log().diff(dim=-2) - 1e-8
        slacks.append(torch.where(user[..., :-1, :] < system.users, stronger, 1.0).flatten(-2))
    slack = torch.cat([part.expand(*batch, -1) for part in slacks], dim=-1)
    if link.channels.ris_user.ndim > 5:
        mean = slack.mean(0)
        return values.mean(0), mean - DEVIATIONS * ((slack - mean).square().mean(0) + 1e-30).sqrt()
    return values, slack


class Incumbent:
    """The best allocation met for each of B problems: feasible, or else the nearest to it."""

    def __init__(self, like: Allocation, draws: int) -> None:
        self.allocation, self.draws = mapped(lambda part: part[:, 0].clone(), like), draws
        self.rank = torch.full_like(like.height[:, 0, 0], -math.inf)  # N·log utility if feasible

    def by_draw(self) -> Tensor:
        """Each draw's best rank, (D,). Problem b is a version of draw b mod D."""
        return self.rank.view(-1, self.draws).amax(0)

    def versions(self) -> Allocation:
        """The allocations as (D, versions, ...)."""
        return mapped(lambda x: x.unflatten(0, (-1, self.draws)).transpose(0, 1), self.allocation)

    @torch.no_grad()
    def offer(
        self,
        index: Tensor,
        allocation: Allocation,
        values: Tensor,
        slack: Tensor,
        tolerance: float = 1e-9,
    ) -> None:
        """Consider starts (len(index), S) that `assess` has scored, for the problems `index`."""
        shortfall = slack.clamp(max=0).expm1().sum(-1)
        rank = torch.where(slack.amin(-1) >= -tolerance, values.amin(-1), 1e6 * (shortfall - 1))
        rank, start = rank.nan_to_num(-math.inf).max(1)
        (wins,) = (rank > self.rank[index]).nonzero(as_tuple=True)
        if len(wins):
            index, start = index[wins], start[wins]
            self.rank[index] = rank[wins]
            for own, part in zip(self.allocation, allocation, strict=True):
                own[index] = part[wins, start]
