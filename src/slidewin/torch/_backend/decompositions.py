"""Operators that tracing replaces with others, which have rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._decomp import get_decompositions


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    """As the CPU's kernel does it, which also gives it that kernel's strides."""
    if not (x.is_cpu and dims and x.numel()):
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = torch.cat([x.narrow(dim, cut, x.shape[dim] - cut), x.narrow(dim, 0, cut)], dim)
    return x


def _dropout(x: Tensor, p: float, training: bool | None) -> tuple[Tensor, Tensor]:
    """The mask does not depend on the values of x, so PyTorch can draw it before a region begins."""
    if not (x.is_cpu and training and 0 < p < 1):
        return NotImplemented
    empty = torch.empty_like(x, dtype=torch.bool)
    order = list(empty.dim_order())  # eager draws in the order of memory
    mask = empty.permute(order).bernoulli(1 - p).permute([order.index(dim) for dim in range(x.ndim)])
    return x * mask * (1 / (1 - p)), mask


_FACTORIES = [
    getattr(torch.ops.aten, name).default
    for name in ("empty_like", "zeros_like", "ones_like", "new_empty", "new_empty_strided", "new_zeros", "new_ones")
]
"""They read only their argument's sizes and dtype. As they are, they would end its region."""

DECOMPOSITIONS: dict[torch._ops.OpOverload, Callable[..., object]] = {
    **{factory: get_decompositions([factory])[factory] for factory in _FACTORIES},
    torch.ops.aten.native_dropout.default: _dropout,
    torch.ops.aten.roll.default: _roll,
}
