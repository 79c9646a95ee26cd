"""Small tensor operations that the whole model uses."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Parts = TypeVar("Parts", bound=tuple)  # A named tuple of tensors.


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, as a sum of outer products when the matrices are too small for BLAS."""
    differentiated = left.requires_grad or right.requires_grad  # The sum's gradient is slower.
    if differentiated or left.shape[-1] > 4 or left.shape[-2] * right.shape[-1] > 64:
        return left @ right
    columns, rows = left.unsqueeze(-1).unbind(-2), right.unsqueeze(-3).unbind(-2)
    total = columns[0] * rows[0]
    for column, row in zip(columns[1:], rows[1:], strict=True):
        total.addcmul_(column, row)
    return total


def squared(value: Tensor) -> Tensor:
    """|value|² of a complex tensor, with a gradient at zero."""
    real, imaginary = torch.view_as_real(value.conj() if value.is_conj() else value).unbind(-1)
    return torch.addcmul(real * real, imaginary, imaginary)


def phasor(phase: Tensor) -> Tensor:
    """exp(j·phase)."""
    return torch.complex(phase.cos(), phase.sin())


def per_user(values: float | tuple[float, ...], like: Tensor) -> Tensor:
    """A setting as a tensor () or (U,). It is filled in place, which a CUDA graph can replay."""
    if isinstance(values, tuple):
        return torch.stack([like.new_full((), value) for value in values])
    return like.new_full((), values)


def mapped(function: Callable[..., Tensor], *tuples: Parts) -> Parts:
    """`function` of each field of named tuples."""
    kind: Any = type(tuples[0])
    return kind(*map(function, *tuples))
