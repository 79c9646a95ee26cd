"""Small tensor operations that the whole model uses."""

import torch
from torch import Tensor


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, as a sum of outer products when the matrices are too small for BLAS."""
    inner = left.shape[-1]
    if inner > 4 or left.shape[-2] * right.shape[-1] > 64:
        return left @ right
    columns, rows = left.unsqueeze(-1).unbind(-2), right.unsqueeze(-3).unbind(-2)
    total = columns[0] * rows[0]
    for column, row in zip(columns[1:], rows[1:], strict=True):
        total.addcmul_(column, row)
    return total


def squared(value: Tensor) -> Tensor:
    """|value|² of a complex tensor, with a gradient at zero."""
    value = value.conj() if value.is_conj() else value
    return torch.addcmul(value.real * value.real, value.imag, value.imag)


def phasor(phase: Tensor) -> Tensor:
    """exp(j·phase)."""
    return torch.complex(phase.cos(), phase.sin())


def per_user(values: float | tuple[float, ...], like: Tensor) -> Tensor:
    """A setting as a tensor () or (U,). It is filled in place, which a CUDA graph can replay."""
    if isinstance(values, tuple):
        return torch.stack([like.new_full((), value) for value in values])
    return like.new_full((), values)
