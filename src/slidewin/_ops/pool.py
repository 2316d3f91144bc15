"""Pooling: one of the `reductions` over each window, fixed or adaptive."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from slidewin._core.dtypes import FLOATS, DType, arithmetic_type
from slidewin._core.memory import Form, Layout, axis_order
from slidewin._core.window import Axis, Integers, Shape, Window, adaptive_axis
from slidewin._ops import arguments as check
from slidewin._ops.base import Differentiable, Function, Operand, Operation, Runner
from slidewin._ops.reductions import NORMS, Reduction, norm_name, reduction_named

if TYPE_CHECKING:
    from torch import Tensor

    from slidewin._ops.base import Gradients, Tensors

MAX_DIVISOR = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Pool(Differentiable):
    """Reads x, and gives y and, if there is an `argmax` dtype, where each value came from.

    An int64 argmax is the public index, flat over the plane, or -1. A narrower one is the tap's number, row-major over
    the window, or all ones for a window that lies wholly in padding.
    """

    window: Window
    dtype: DType
    order: Shape
    """Of the axes of its results, and of its input's gradient."""
    reduction: str
    argmax: DType | None = None
    count_include_pad: bool = True
    divisor: int | None = None
    p: float = 2.0
    sizes_vary: bool = False
    """Whether it will meet other sizes, which should share its kernels rather than each have the best."""

    @property
    def definition(self) -> Reduction:
        return reduction_named(self.reduction)

    @property
    def out_shape(self) -> Shape:
        return self.window.out_shape

    def counts(self, axis: Axis, outputs: Integers) -> Integers:
        """One axis's factor of an average's divisor. For integers, no elements average to 0 rather than NaN."""
        counts = axis.counted_taps(outputs, self.count_include_pad)
        return counts if self.dtype in FLOATS else np.maximum(counts, 1)

    @property
    def divisor_varies(self) -> bool:
        """Of a fixed window: whether an average divides by less at the edges."""
        if self.divisor is not None:
            return False
        if self.count_include_pad:
            return any(axis.overhang > axis.after for axis in self.window.axes)
        return any(axis.before or axis.overhang for axis in self.window.axes)

    def inputs(self) -> tuple[Form, ...]:
        return (Form(self.dtype, self.window.shape, self.order),)

    def results(self) -> tuple[Form, ...]:
        y = Form(self.dtype, self.out_shape, self.order)
        return (y,) if self.argmax is None else (y, y._replace(dtype=self.argmax))

    # The gradient

    def for_training(self) -> Pool:
        return self._with_argmax() if self.argmax is None and self.definition.selects else self

    def _with_argmax(self) -> Pool:
        """The narrowest that serves the backward pass. Indices do so for any size, should a graph leave it open."""
        taps = self.window.taps
        if not isinstance(taps, int) or taps >= 2**15:
            return replace(self, argmax="int64")
        return replace(self, argmax="uint8" if taps < 2**8 else "int16")

    @property
    def has_gradient_kernel(self) -> bool:
        """Max and min then save their argmax, and an average nothing. Any other reduction saves its input."""
        return self.argmax is not None or self.reduction == "avg"

    def saved(self, inputs: Sequence[Operand], results: Sequence[Operand]) -> Sequence[Operand]:
        return results[1:] if self.has_gradient_kernel else inputs

    def gradients(self, run: Runner, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        if self.has_gradient_kernel:
            return run(PoolGradient(self), dy, *saved)
        if self.reduction in NORMS:
            return [self._norm_gradient(run, dy, *saved)]
        return self.standard_gradients(needed, dy, *saved)

    def _norm_gradient(self, run: Runner, dy: Tensor, x: Tensor) -> Tensor:
        """dx = sign(x) |x|^(p - 1) times the sum of dy / y^(p - 1) over the windows that hold x."""
        import torch

        if self.p == math.inf:
            largest = replace(self, reduction="max")._with_argmax()
            _, argmax = run(largest, x.abs())
            return run(PoolGradient(largest), dy, argmax)[0].mul_(x.sign())
        wide: DType = "float64" if self.p > 2 else arithmetic_type(self.dtype)  # high powers need the range
        x = x.to(getattr(torch, wide))
        (y,) = run(replace(self, dtype=wide), x)
        shares = torch.where(y == 0, 0, dy / y.pow(self.p - 1))
        (total,) = run(PoolGradient(replace(self, dtype=wide, reduction="avg", divisor=1)), shares)
        slope = x if self.p == 2 else x.abs().pow_(self.p - 1).copysign_(x)
        unreached = (total == 0) | (x == 0)
        return total.mul_(slope).masked_fill_(unreached, 0).to(dy.dtype)

    # In standard operators

    def standard(self, *inputs: Tensor) -> Tensors:
        from slidewin._ops import standard

        (x,), window, reduction = inputs, self.window, self.definition
        if reduction.combine == "sum" and not x.is_floating_point():
            return (standard.integer_means(window, x, self._divisors(x)),)
        terms = standard.evaluate(
            reduction.map, x=x.double() if reduction.in_float64 else standard.widened(x), p=self.p
        )
        if reduction.combine == "sum":
            total, argmax = standard.window_sums(window, terms), []
        else:
            largest = reduction.combine == "max"
            lowest, highest = standard.limits(x.dtype) if reduction.selects else (0, 0)
            argmax = [standard.window_argmax(window, terms.detach(), largest)]
            total = standard.take(terms, window.dims, argmax[0], lowest if largest else highest)
        if reduction.divides:
            total = total / self._divisors(x)
        y = standard.evaluate(reduction.finalize, x=total, p=self.p).to(x.dtype)
        return (y, *argmax) if self.argmax else (y,)

    def standard_gradients(self, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        import torch

        from slidewin._ops import standard

        def forward(x: Tensor) -> Tensor:
            if self.argmax is None:
                return self.standard(x)[0]
            return standard.take(standard.widened(x), self.window.dims, self._as_indices(*saved), 0).to(x.dtype)

        if not self.has_gradient_kernel:
            return standard.gradients_of(forward, saved, needed, dy)
        # The result is linear in x, so any x gives the same gradient.
        x = torch.zeros(self.window.shape, dtype=dy.dtype, device=dy.device, requires_grad=True)
        return standard.gradients_of(forward, [x], needed, dy)

    def _divisors(self, x: Tensor) -> Tensor | int:
        from slidewin._ops.standard import along, each_axis

        if self.divisor is not None:
            return self.divisor
        counts = [
            along(axis.counted_taps(outputs, self.count_include_pad), dim, x)
            for dim, axis, outputs in each_axis(self.window)
        ]
        return math.prod(counts)

    def _as_indices(self, argmax: Tensor) -> Tensor:
        from slidewin._ops.standard import along, each_axis

        if self.argmax == "int64":
            return argmax
        taps, pitch = argmax.long(), 1
        indices = taps.new_zeros(())
        for dim, axis, outputs in each_axis(self.window):
            indices = indices + (along(axis.starts(outputs), dim, argmax) + taps % axis.size * axis.dilation) * pitch
            taps, pitch = taps // axis.size, pitch * axis.length
        return indices.masked_fill(argmax == (255 if self.argmax == "uint8" else -1), -1)


@dataclass(frozen=True, slots=True)
class PoolGradient(Operation):
    """Reads dy and any argmax of a maximum, minimum or average, and gives dx. A stray argmax is skipped."""

    pool: Pool

    def inputs(self) -> tuple[Form, ...]:
        return self.pool.results()

    def results(self) -> tuple[Form, ...]:
        return self.pool.inputs()


# Checks


def fixed_pool(
    operands: Sequence[Layout],
    reduction: str,
    kernel_size: object,
    stride: object = None,
    padding: object = 0,
    dilation: object = 1,
    ceil_mode: object = False,
    axes: object = None,
    channel_axis: object = None,
    return_indices: object = False,
) -> Pool:
    (x,), shape = operands, operands[0].shape
    check.dtype_among(reduction_named(reduction).dtypes, x, f"{reduction}_pool")
    argmax = _argmax(return_indices, shape)
    dims = check.window_dims("kernel_size", kernel_size, axes, channel_axis, shape)
    check.not_empty(shape, dims)
    sizes = check.positive_per_axis("kernel_size", kernel_size, len(dims), shape)
    ceil = check.flag("ceil_mode", ceil_mode, shape)
    window = check.fixed_window(shape, dims, sizes, stride, padding, dilation, ceil, ("kernel_size=", kernel_size))
    check.result_size(window.out_shape, shape, "padding", padding)
    return Pool(window, x.dtype, axis_order(shape, x.strides), reduction, argmax)


def avg_pool(
    operands: Sequence[Layout], count_include_pad: object, divisor: object, kernel_size: object, *window: object
) -> Pool:
    """`window` holds the arguments of `fixed_pool` that follow the kernel's size, here and in `lp_pool`."""
    op, shape = fixed_pool(operands, "avg", kernel_size, *window), operands[0].shape
    counts_padding = check.flag("count_include_pad", count_include_pad, shape)
    return replace(op, count_include_pad=counts_padding, divisor=_divisor(divisor, shape))


def lp_pool(operands: Sequence[Layout], p: object, kernel_size: object, *window: object) -> Pool:
    op, power = fixed_pool(operands, "lp", kernel_size, *window), _power(p, operands[0].shape)
    return replace(op, reduction=norm_name(power), p=power)


def adaptive_pool(
    operands: Sequence[Layout],
    reduction: str,
    output_size: object,
    axes: object = None,
    channel_axis: object = None,
    return_indices: object = False,
) -> Pool:
    (x,), shape = operands, operands[0].shape
    check.dtype_among(reduction_named(reduction).dtypes, x, f"adaptive_{reduction}_pool")
    argmax = _argmax(return_indices, shape)
    dims = check.window_dims("output_size", output_size, axes, channel_axis, shape)
    check.not_empty(shape, dims)
    window_axes = []
    for dim, size in zip(dims, check.per_axis("output_size", output_size, len(dims), shape), strict=True):
        outputs = shape[dim] if size is None else check.integer("output_size", size, shape, 1, output_size)
        window_axes.append(adaptive_axis(shape[dim], outputs))
    window = check.sorted_window(shape, dims, window_axes)
    check.result_size(window.out_shape, shape, "output_size", output_size)
    return Pool(window, x.dtype, axis_order(shape, x.strides), reduction, argmax)


def _argmax(return_indices: object, shape: Shape) -> DType | None:
    return "int64" if check.flag("return_indices", return_indices, shape) else None


def _divisor(divisor_override: object, shape: Shape) -> int | None:
    if divisor_override is None:
        return None
    divisor = int(check.integer("divisor_override", divisor_override, shape))
    if not 0 < abs(divisor) <= MAX_DIVISOR:
        problem = f"must be non-zero and at most {MAX_DIVISOR} in magnitude"
        raise ValueError(check.complaint("divisor_override", divisor, shape, problem))
    return divisor


def _power(p: object, shape: Shape) -> float:
    if isinstance(p, bool) or not isinstance(p, numbers.Real):
        raise TypeError(check.complaint("p", p, shape, "must be a number"))
    if not float(p) > 0:
        raise ValueError(check.complaint("p", p, shape, "must be positive"))
    return float(p)


FIXED_POOL = Function(fixed_pool, ("x",), symbolic=("kernel_size",))
AVG_POOL = Function(avg_pool, ("x",), symbolic=("kernel_size",))
LP_POOL = Function(lp_pool, ("x",), symbolic=("kernel_size",))
ADAPTIVE_POOL = Function(adaptive_pool, ("x",), symbolic=("output_size",))
