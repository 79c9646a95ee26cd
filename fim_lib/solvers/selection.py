"""Choosing among starts. Tensors have two leading axes, D draws and S starts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fim_lib.model.tensors import Parts, mapped

TIE = 1e-11  # Values this close are equal, so that rounding decides nothing.


def seeded(seed: int = 0) -> torch.Generator:
    """Random numbers that are the same in every call, and so for every draw."""
    return torch.Generator().manual_seed(seed)


def pick(values: Tensor, index: Tensor) -> Tensor:
    """The starts `index` (D, S') of `values` (D, S, ...)."""
    return values[torch.arange(len(index))[:, None], index]


def picked(parts: Parts, index: Tensor) -> Parts:
    """`pick` for each field of a named tuple."""
    return mapped(lambda part: pick(part, index), parts)


def repeated(parts: Parts, count: int) -> Parts:
    """One start as `count` of them."""
    return mapped(lambda part: part.expand(-1, count, *part.shape[2:]), parts)


def joined(batches: Sequence[Parts]) -> Parts:
    """Several batches of starts as one."""
    return mapped(lambda *parts: torch.cat(parts, dim=1), *batches)


def choose(condition: Tensor, this: Tensor, other: Tensor) -> Tensor:
    """`torch.where` for a condition on the leading axes."""
    return torch.where(condition[(..., *[None] * (this.ndim - condition.ndim))], this, other)


def leaders(value: Tensor, count: int) -> Tensor:
    """The `count` best starts of each draw, best first; the earlier one wins a tie."""
    handicap = TIE * value.abs() * torch.arange(value.shape[1])
    return (value - handicap).argsort(dim=1, descending=True, stable=True)[:, :count]


def distinct_leaders(value: Tensor, user: Tensor, height: Tensor, count: int) -> Tensor:
    """`leaders`, but a start comes last if a better one is bound for the same local optimum.

    That is one with the same users (D, S, X), and the same heights to half a wavelength.
    """
    starts = value.shape[1]
    order = leaders(value, starts)
    if not 1 < count < starts:
        return order[:, :count]
    signature = torch.cat([user, (2 * height + 0.49).long()], dim=-1)
    code = torch.randint(2**40, signature.shape[-1:], generator=seeded())
    kind, place = (signature * code).sum(-1).gather(1, order).sort(dim=1, stable=True)
    place[:, 1:] += starts * (kind[:, 1:] == kind[:, :-1])
    return order.gather(1, place.sort(dim=1).values[:, :count] % starts)
