"""Beams for the users who share a subcarrier: matched, MMSE and superposed.

A subcarrier has L slots, and `user` (D, S, N, L) names the user in each; U marks an empty slot.
Here `rows` and beams are (D, S, N, L, M), and powers in W and SINRs are (D, S, N, L).
"""

import torch
from torch import Tensor

from fim_lib.model.metrics import Downlink
from fim_lib.model.system import System, overrides
from fim_lib.model.tensors import product, squared

TINY = 1e-150


def nulls(system: System) -> bool:
    """Whether users who share a subcarrier are kept apart by their beams, as under SDMA."""
    return system.users_per_subcarrier > 1 and not system.multiple_access.decodes


def _tiny(like: Tensor) -> float:
    return torch.finfo(like.dtype).tiny ** 0.5


def unit(vectors: Tensor) -> Tensor:
    """`vectors` scaled to norm 1 on the last axis; zero stays zero."""
    return vectors * (squared(vectors).sum(-1, keepdim=True) + _tiny(vectors)).rsqrt()


def whitened(link: Downlink) -> Tensor:
    """The model's rows over each receiver's own noise amplitude, (D, S, U, N, M)."""
    if not overrides(link.system, "noise"):
        return link.rows
    return link.rows * link.noise.rsqrt()[..., None]


def by_slot(values: Tensor, user: Tensor) -> Tensor:
    """The users' `values` (D, S, U, N, M) as (D, S, N, L, M); an empty slot has zeros."""
    users, size = values.shape[-3], values.shape[-1]
    values = values.transpose(-3, -2).expand(*user.shape[:3], -1, -1)
    index = user.clamp(max=users - 1)[..., None].expand(*user.shape, size)
    return values.gather(-2, index) * (user < users)[..., None]


def by_user(system: System, values: Tensor, user: Tensor) -> Tensor:
    """The slots' `values` (D, S, N, L, M) as (D, S, U, N, M); a user with no slot has zeros."""
    spread = values.new_zeros(*user.shape[:3], system.users + 1, values.shape[-1])
    spread = spread.scatter(-2, user[..., None].expand_as(values), values)
    return spread[..., :-1, :].transpose(-3, -2)


def assigned_to(system: System, user: Tensor) -> Tensor:
    """α, (D, S, U, N)."""
    return (user[:, :, None] == torch.arange(system.users)[:, None, None]).any(-1).double()


def in_slots(system: System, rows: Tensor, assigned: Tensor) -> Tensor:
    """`user` for α and the users' `rows`, from the empty slots and the weakest to the strongest."""
    strength, user = torch.where(assigned > 0, squared(rows).sum(-1), -1).mT.sort(stable=True)
    return user.where(strength >= 0, system.users)[..., -system.users_per_subcarrier :]


def decoded_later(system: System, user: Tensor) -> Tensor:
    """`Downlink.interferes` if streams are decoded in the order of their slots."""
    slot = torch.arange(user.shape[-1]).expand_as(user)
    place = by_user(system, slot[..., None], user)[..., 0].mT
    return place[..., :, None] > place[..., None, :]


def order_slack(system: System, rows: Tensor, user: Tensor) -> Tensor:
    """How far each slot's log gain is above that of the one before it, (..., N·(L − 1))."""
    gain = squared(rows).sum(-1).mT
    index = user.clamp(max=system.users - 1).expand(*gain.shape[:-1], -1)
    rise = (gain.gather(-1, index) + TINY).log().diff() - 1e-8  # A tie is not in order.
    return rise.where(user[..., :-1] < system.users, 1).flatten(-2)


def budgeted(system: System, power: Tensor) -> Tensor:
    """The sums of the slots' `power` that (3d) limits, with its axes kept."""
    return power.sum((2, 3) if system.power_budget == "total" else 3, keepdim=True)


def matched(rows: Tensor) -> Tensor:
    """Unit matched beams, in phase with the last slot's."""
    beams = unit(rows.conj())
    return beams * ((beams.conj() * beams[..., -1:, :]).sum(-1, keepdim=True) + 1e-12).sgn()


def mmse(rows: Tensor, uplink: Tensor) -> Tensor:
    """The MMSE filters (I + Σ_k q_k h_kᴴh_k)⁻¹ h_uᴴ of an uplink with the powers q."""
    gram = product(rows, rows.mH) * uplink[..., None, :]
    return torch.linalg.solve_ex(gram + torch.eye(gram.shape[-1]), rows)[0].conj()


def sparing(vectors: Tensor, rows: Tensor, uplink: Tensor) -> Tensor:
    """(I + Σ_k q_k h_kᴴh_k)⁻¹ times each of `vectors`, which the users then hardly hear."""
    return vectors - (vectors @ rows.mT) @ (uplink[..., None] * mmse(rows, uplink))


def coupling(rows: Tensor, direction: Tensor) -> Tensor:
    """|row_i · direction_u|², (D, S, N, L, L) at [i, u]. The uplink's is its transpose."""
    return squared(product(rows, direction.mT))


def dual_power(gain: Tensor, power: Tensor) -> Tensor:
    """The powers that give, on the `coupling` `gain`, the SINRs of `power` on its transpose.

    This is uplink–downlink duality, and the sum of the powers stays the same.
    """
    leak = power[..., None] * gain * (1 - torch.eye(gain.shape[-1]))
    matrix = torch.diag_embed(1 + leak.sum(-2)) - leak
    return torch.linalg.solve_ex(matrix, power[..., None])[0][..., 0].clamp(min=0)


def least_uplink(rows: Tensor, sinr: Tensor) -> Tensor:
    """The least powers of an MMSE uplink that reach `sinr` (Schubert and Boche, 2004).

    From zero-forcing, the filters and exact power control alternate.
    """
    uplink = 1e7 * sinr / (squared(rows).sum(-1) + TINY)
    for _ in range(10):
        gain = coupling(rows, unit(mmse(rows, uplink))).mT
        own = gain.diagonal(dim1=-2, dim2=-1) + TINY
        matrix = torch.diag_embed(own * (1 + sinr)) - sinr[..., None] * gain
        exact, _ = torch.linalg.solve_ex(matrix, sinr)
        uplink = torch.where((exact >= 0).all(-1, keepdim=True), exact, uplink)
    return uplink


def scaled(system: System, rows: Tensor, direction: Tensor, power: Tensor) -> Tensor:
    """Beams in unit directions. Under SDMA, `power` is that of the dual uplink."""
    if nulls(system):
        power = dual_power(coupling(rows, direction), power)
    return direction * (power + _tiny(power)).sqrt()[..., None]


def superposed(rows: Tensor, sinr: Tensor) -> Tensor:
    """NOMA beams that come near `sinr`, for slots in order from the weakest to the strongest."""
    beams = matched(rows)
    floor = 1 / squared(rows).sum(-1).clamp(min=1e-100)
    strongest = beams[..., -1, :].clone()
    later = torch.zeros_like(sinr[..., 0])  # The power of the streams that are decoded later.
    for slot in reversed(range(rows.shape[-2])):
        # A beam must be as loud at the strongest user as (3b) asks, and then reach its own.
        cosine = (beams[..., slot, :] * strongest.conj()).sum(-1).abs()
        shared = (later + floor[..., -1]).sqrt()
        private = ((cosine**2 * later + floor[..., slot]).sqrt() - cosine * shared).clamp(min=0)
        direction = shared[..., None] * strongest + private[..., None] * beams[..., slot, :]
        power = sinr[..., slot] * (later + floor[..., slot])
        beams[..., slot, :] = unit(direction) * power.sqrt()[..., None]
        later = later + power
    return beams
