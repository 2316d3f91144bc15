"""The median, a quantile, the variance or the deviation of each window, as NumPy gives it in float64."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from slidewin._core import FLOATS, Axis, DType, Form, Shape, Window
from slidewin._ops.base import Dependence, Differentiable

if TYPE_CHECKING:
    from torch import Tensor

    from slidewin._ops.base import Tensors

Kind = Literal["median", "quantile", "var", "std"]


@dataclass(frozen=True, slots=True)
class Statistic(Differentiable):
    """Padding is left out of a window. One that has too few values gives NaN, or as an integer 0."""

    window: Window
    dtype: DType
    order: Shape
    reduction: Kind
    parameter: float
    """This is a quantile's q, or a spread's ddof."""
    result: DType
    min_count: int | None = None
    """If given, NaNs are left out too, and a window needs so many values."""

    has_cuda_kernels = False

    @property
    def is_spread(self) -> bool:
        return self.reduction in ("var", "std")

    @property
    def skips_nan(self) -> bool:
        return self.min_count is not None and self.dtype in FLOATS

    @property
    def fewest_values(self) -> int:
        return max(1, self.min_count or 0)

    def inputs(self) -> tuple[Form, ...]:
        return (Form(self.dtype, self.window.shape, self.order),)

    def results(self) -> tuple[Form, ...]:
        return (Form(self.result, self.window.out_shape, self.order),)

    def dependence(self, dim: int) -> Dependence:
        return Dependence(self.window.axis_along(dim), is_batch=dim not in self.window.dims)

    def resized(self, dim: int, axis: Axis) -> Statistic:
        return replace(self, window=self.window.resized(dim, axis))

    def standard(self, *inputs: Tensor) -> Tensors:
        import torch

        from slidewin._ops import standard

        (x,), result = inputs, getattr(torch, self.result)
        values, is_value = standard.all_taps(self.window, x.double())
        if self.skips_nan:
            is_value = is_value & ~values.isnan()
        count = is_value.sum(-1, keepdim=True)
        y = self._spread(values, is_value, count) if self.is_spread else self._quantile(values, is_value, count)
        y = y.masked_fill(count < self.fewest_values, math.nan).squeeze(-1)
        if result.is_floating_point:
            return (y.to(result),)
        lowest, highest = standard.limits(result)
        rounded = y.nan_to_num(0).round().clamp(int(lowest), math.nextafter(int(highest) + 1, 0))
        return (rounded.floor().to(result),)

    def _spread(self, values: Tensor, is_value: Tensor, count: Tensor) -> Tensor:
        from slidewin._ops import standard

        anchor = values.detach().where(is_value, -math.inf).amax(-1, keepdim=True).masked_fill(count == 0, 0)
        distances = (values.where(is_value, anchor) - anchor).where(is_value, 0)
        deviations = (distances - distances.sum(-1, keepdim=True) / count.clamp_min(1)).where(is_value, 0)
        squares, freedom = deviations.square().sum(-1, keepdim=True), count.double() - self.parameter
        variance = squares / freedom.where(freedom > 0, 1)
        spread = standard.root(variance) if self.reduction == "std" else variance
        return spread.where(freedom > 0, squares.detach() * (math.nan if self.skips_nan else math.inf))

    def _quantile(self, values: Tensor, is_value: Tensor, count: Tensor) -> Tensor:
        import torch

        ordered = values.where(is_value, math.nan).sort(-1).values
        position = (count - 1).clamp_min(0).double().expand(*ordered.shape[:-1], 1) * self.parameter
        fraction = position.frac()
        a, b = (ordered.gather(-1, rank.long()) for rank in (position.floor(), position.ceil()))
        between = torch.where(
            (fraction > 0) & (a != b), a * (1 - fraction) + b * fraction, (a / 2 + b / 2).where(a != b, a)
        )
        return between.masked_fill((is_value & values.isnan()).any(-1, keepdim=True), math.nan)
