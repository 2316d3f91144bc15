"""Softmax along one axis:  y = exp(x - max x) / Σ exp(x - max x)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from slidewin._core import FLOATS, Layout, views
from slidewin._ops import arguments as check
from slidewin._ops.base import AlongRows, Differentiable

if TYPE_CHECKING:
    from torch import Tensor

    from slidewin._ops.base import Tensors


@dataclass(frozen=True)
class Softmax(AlongRows, Differentiable):
    """Its gradient is that of its form in standard operators."""

    has_cuda_kernels = False

    def standard(self, *inputs: Tensor) -> Tensors:
        return (inputs[0].softmax(self.contiguous_dim),)


def softmax(operands: Sequence[Layout], axis: object) -> Softmax:
    (x,) = operands
    check.dtype_among(FLOATS, x, "softmax")
    return Softmax(x.shape, x.dtype, views.order_with_innermost(x, check.dimension("axis", axis, x.shape)))
