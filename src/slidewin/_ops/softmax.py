"""Softmax along one axis:  y = exp(x - max x) / Σ exp(x - max x)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from slidewin._core import FLOATS, Layout, views
from slidewin._ops import arguments as check
from slidewin._ops.base import AlongRows, Dependence, Differentiable

if TYPE_CHECKING:
    from torch import Tensor

    from slidewin._ops.base import Tensors

Kind = Literal["plain", "safe", "log"]
"""A safe softmax gives zeros where all of x is -inf, and the others NaN. The last gives the logarithm."""

_SHORT_ROW = 24
"""Reducing the vectors of a row this short takes longer than transposing it."""
_LEAST_LANES = 8
"""With so many neighbours along another axis, vectors run along that one, and nothing is transposed."""


@dataclass(frozen=True)
class Softmax(AlongRows, Differentiable):
    """Its axis, `dim`, is either that of the rows, or runs across them."""

    dim: int
    kind: Kind = "plain"

    has_cuda_kernels = False

    def dependence(self, dim: int) -> Dependence | None:
        return None if dim == self.dim else super().dependence(dim)

    @property
    def softmax_along(self) -> tuple[int, bool] | None:
        return None if self.kind == "log" else (self.dim, self.kind == "safe")

    def standard(self, *inputs: Tensor) -> Tensors:
        (x,) = inputs
        y = x.log_softmax(self.dim) if self.kind == "log" else x.softmax(self.dim)
        return (y.masked_fill((x == -math.inf).all(self.dim, keepdim=True), 0) if self.kind == "safe" else y,)


def softmax(operands: Sequence[Layout], axis: object, kind: Kind = "plain") -> Softmax:
    """Each row takes a reduction of its vectors, so short ones are transposed if that makes long ones."""
    (x,) = operands
    check.dtype_among(FLOATS, x, "softmax")
    dim = check.dimension("axis", axis, x.shape)
    others = [each for each in views.order_of(x) if each != dim and x.shape[each] > 1]
    if views.is_contiguous_along(x, dim) and x.shape[dim] > 1:
        across = [
            each for each in others if x.shape[dim] <= _SHORT_ROW and x.shape[each] // x.shape[dim] >= _LEAST_LANES
        ]
    else:
        across = [each for each in others if x.shape[each] >= _LEAST_LANES]
    return Softmax(x.shape, x.dtype, views.order_with_innermost(x, across[-1] if across else dim), dim, kind)
