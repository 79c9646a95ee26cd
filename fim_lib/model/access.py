"""Multiple access: who may share a subcarrier, what each stream meets, and who must decode it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fim_lib.model.tensors import squared


class Access(NamedTuple):
    """All that the model, the solvers and the agents know of an access scheme."""

    shares: bool  # several users may have one subcarrier
    decodes: bool  # (3b) applies: users must be able to decode each other's streams
    cancels: bool  # a receiver removes the streams that are decoded before its own


SCHEMES = {
    "noma": Access(shares=True, decodes=True, cancels=True),
    "noma_as_printed": Access(shares=True, decodes=True, cancels=False),
    "sdma": Access(shares=True, decodes=False, cancels=False),
    "oma": Access(shares=False, decodes=False, cancels=False),
}


def interferes(access: Access, rows: Tensor) -> Tensor:
    """(..., N, U, U) at [i, u]: whether stream i is still there when stream u is decoded.

    With cancellation, decoding runs from the weakest row norm to the strongest, the lower index
    first in a tie. Without, every other stream is there, as in (1).
    """
    index = torch.arange(rows.shape[-3], device=rows.device)
    if not access.cancels:
        return index[:, None] != index
    strength = squared(rows.detach()).sum(-1).mT
    mine, other = strength[..., :, None], strength[..., None, :]
    return (mine > other) | ((mine == other) & (index[:, None] > index))


def heard(present: Tensor, residual: float, like: Tensor) -> Tensor:
    """The share of stream i that disturbs stream u, at [i, u]: `residual` once it is cancelled."""
    share = present.to(like)
    return share + residual * share.mT * (1 - share) if residual else share


def decoding_excess(cross_sinr: Tensor, present: Tensor, assigned: Tensor) -> Tensor:
    """(3b) as 1 − Γ(u→i)/Γ(u→u), (..., N·U·U); −1 where user i need not decode stream u."""
    own = cross_sinr.diagonal(dim1=-2, dim2=-1)[..., None, :]
    active = assigned.mT > 0
    applies = present & active[..., :, None] & active[..., None, :]
    shortfall = (own - cross_sinr) / torch.where(own > 0, own, 1.0)
    return torch.where(applies, shortfall, -1.0).flatten(-3)
