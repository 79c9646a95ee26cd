"""Beams for the users who share a subcarrier: matched, zero-forcing, MMSE and superposed.

A subcarrier has L slots, and `user` (D, S, L, N) names the user in each; U marks an empty slot.
Here `rows` and beams are (D, S, L, N, M), and powers in W and SINRs are (D, S, L, N).
"""

import torch
from torch import Tensor

from fim_lib.model.system import System
from fim_lib.model.tensors import product, squared

TINY = 1e-150


def nulls(system: System) -> bool:
    """Whether users who share a subcarrier are kept apart by their beams, as under SDMA."""
    return system.users_per_subcarrier > 1 and not system.multiple_access.decodes


def unit(vectors: Tensor) -> Tensor:
    """`vectors` scaled to norm 1 on the last axis; zero stays zero."""
    return vectors * (squared(vectors).sum(-1, keepdim=True) + TINY).rsqrt()


def gathered(values: Tensor, index: Tensor) -> Tensor:
    """The entries `index` (D, S, R', N) of `values` (D, S, R, N, M); index R gives zero."""
    size, index = values.shape[2], index[..., None]
    within = index.clamp(max=size - 1).expand(-1, -1, -1, -1, values.shape[-1])
    found = values.expand(*index.shape[:2], -1, -1, -1).gather(2, within)
    return found * (index < size)


def slot_of(system: System, user: Tensor) -> Tensor:
    """Each user's slot, (D, S, U, N); L marks a user who has none."""
    holds, slot = (user[:, :, :, None] == torch.arange(system.users)[:, None]).max(2)
    return torch.where(holds, slot, user.shape[2])


def by_user(system: System, beam: Tensor, user: Tensor) -> tuple[Tensor, Tensor]:
    """The slots' beams as an allocation's `beam` and `assigned`."""
    slot = slot_of(system, user)
    return gathered(beam, slot), (slot < user.shape[2]).double()


def matched(rows: Tensor) -> Tensor:
    """Unit matched beams, in phase with the last slot's."""
    beams = unit(rows.conj())
    return beams * ((beams.conj() * beams[:, :, -1:]).sum(-1, keepdim=True) + 1e-12).sgn()


def mmse(rows: Tensor, uplink: Tensor) -> Tensor:
    """The unit MMSE filters of an uplink with these powers, which tend to zero-forcing."""
    stacked = rows.transpose(2, 3)
    gram = product(stacked, stacked.mH) * uplink.mT[..., None, :]
    filters, _ = torch.linalg.solve_ex(gram + torch.eye(gram.shape[-1]), stacked)
    return unit(filters.conj().transpose(2, 3))


def coupling(rows: Tensor, direction: Tensor) -> Tensor:
    """|row_i · direction_u|², (D, S, N, L, L) at [i, u]. The uplink's is its transpose."""
    return squared(product(rows.transpose(2, 3), direction.movedim(2, -1)))


def dual_power(gain: Tensor, power: Tensor) -> Tensor:
    """The powers that give, on the `coupling` `gain`, the SINRs of `power` on its transpose.

    This is uplink–downlink duality, and the sum of the powers stays the same.
    """
    leak, power = gain * (1 - torch.eye(gain.shape[-1])), power.mT[..., None]
    leak = power * leak
    matrix = torch.diag_embed(1 + leak.sum(-2)) - leak
    return torch.linalg.solve_ex(matrix, power)[0][..., 0].mT.clamp(min=0)


def power_control(gain: Tensor, sinr: Tensor) -> Tensor:
    """The powers that meet `sinr` exactly on the `coupling` `gain`; some are negative if none do."""
    own, sinr = gain.diagonal(dim1=-2, dim2=-1), sinr.mT[..., None]
    matrix = torch.diag_embed(own + TINY) - sinr * (gain - torch.diag_embed(own))
    return torch.linalg.solve_ex(matrix, sinr)[0][..., 0].mT


def least_power(rows: Tensor, sinr: Tensor) -> Tensor:
    """The beams that reach `sinr` with the least power, by uplink–downlink duality.

    From zero-forcing, MMSE filters and power control alternate (Schubert and Boche, 2004).
    """
    uplink = 1e7 * sinr / (squared(rows).sum(-1) + TINY)
    for _ in range(10):
        direction = mmse(rows, uplink)
        gain = coupling(rows, direction)
        exact = power_control(gain.mT, sinr)
        own = gain.diagonal(dim1=-2, dim2=-1).mT
        nearer = sinr * (1 + (gain * uplink.mT[..., None]).sum(-2).mT - own * uplink) / (own + TINY)
        uplink = torch.where((exact >= 0).all(2, keepdim=True), exact, nearer).clamp(0, 1e12)
    return direction * dual_power(gain, uplink).sqrt()[..., None]


def superposed(rows: Tensor, sinr: Tensor) -> Tensor:
    """NOMA beams that come near `sinr`, for slots in order from the weakest to the strongest."""
    beams, floor = matched(rows), 1 / squared(rows).sum(-1).clamp(min=1e-100)
    strongest, later = beams[:, :, -1].clone(), torch.zeros_like(sinr[:, :, 0])
    for slot in reversed(range(rows.shape[2])):
        # A beam must be as loud at the strongest user as (3b) asks, and then reach its own.
        own, cosine = floor[:, :, slot], (beams[:, :, slot] * strongest.conj()).sum(-1).abs()
        shared = (later + floor[:, :, -1]).sqrt()
        private = ((cosine**2 * later + own).sqrt() - cosine * shared).clamp(min=0)
        power = sinr[:, :, slot] * (later + own)
        direction = shared[..., None] * strongest + private[..., None] * beams[:, :, slot]
        beams[:, :, slot], later = unit(direction) * power.sqrt()[..., None], later + power
    return beams
