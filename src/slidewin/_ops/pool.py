"""A pool applies one of the `reductions` to each window, fixed or adaptive."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from slidewin._core import FLOATS, Axis, DType, Form, Layout, Shape, Window, arithmetic_type, axis_order
from slidewin._core.window import Integers, adaptive_axis
from slidewin._ops import arguments as check
from slidewin._ops.base import Dependence, Differentiable, Function, Linear, Operand, Runner, are_floats
from slidewin._ops.formulas import Formula, X
from slidewin._ops.reductions import NORMS, Reduction, norm_name, reduction_named

if TYPE_CHECKING:
    from torch import Tensor

    from slidewin._ops.base import GradientKind, Gradients, Tensors

MAX_DIVISOR = 2**31 - 1
_MOST_FLOAT32_POWER = 8
"""Beyond this p, the terms of a p-norm's gradient would often leave the range of float32."""
_NEUTRAL = {"max": -math.inf, "min": math.inf, "avg": 0.0}
"""A pool's own padding behaves as if it held this value."""


class TapCounting(NamedTuple):
    """This says which taps an average divides by."""

    counts_padding: bool
    least: int
    """The average of no integers is 0 rather than NaN, so they count as one."""

    def counts(self, axis: Axis, outputs: Integers) -> Integers:
        """Returns one axis's factor of the divisor."""
        counts = axis.counted_taps(outputs, self.counts_padding)
        return np.maximum(counts, self.least) if self.least else counts


@dataclass(frozen=True, slots=True)
class Pool(Differentiable):
    """Reads x, and gives y and, if there is an `argmax` dtype, where each value came from.

    An int64 argmax is the public index, flat over the plane, or -1. A narrower one is the tap's number, row-major over
    the window, or all ones for a window that lies wholly in padding.
    """

    window: Window
    dtype: DType
    order: Shape
    """The axes of its results, and of its input's gradient, lie in this order."""
    reduction: str
    argmax: DType | None = None
    count_include_pad: bool = True
    divisor: int | None = None
    p: float = 2.0
    sizes_vary: bool = False
    """Whether it will meet other sizes, which should share its kernels rather than each have the best."""
    result: DType | None = None
    """This is the dtype of y, if that is not the dtype of x."""
    min_count: int | None = None
    """If given, NaNs and padding are left out, and a window with fewer values gives NaN."""
    assumes_small_values: bool = False
    """Whether an average of 64-bit integers has quick kernels, which fail on values from about 2⁴³ on."""

    @property
    def result_type(self) -> DType:
        return self.result or self.dtype

    @property
    def skips_nan(self) -> bool:
        return self.min_count is not None

    @property
    def has_cuda_kernels(self) -> bool:
        return not (self.result or self.skips_nan or self.reduction == "sum" or len(self.window.dims) > check.MAX_AXES)

    @property
    def definition(self) -> Reduction:
        return reduction_named(self.reduction)

    @property
    def out_shape(self) -> Shape:
        return self.window.out_shape

    @property
    def tap_counting(self) -> TapCounting:
        return TapCounting(self.count_include_pad, least=0 if self.result_type in FLOATS else 1)

    @property
    def divisor_varies(self) -> bool:
        """Whether an average over a fixed window divides by less at the edges."""
        if self.divisor is not None:
            return False
        if self.count_include_pad:
            return any(axis.passes_padding for axis in self.window.axes)
        return any(axis.before > 0 or axis.overhang for axis in self.window.axes)

    def inputs(self) -> tuple[Form, ...]:
        return (Form(self.dtype, self.window.shape, self.order),)

    def results(self) -> tuple[Form, ...]:
        y = Form(self.result_type, self.out_shape, self.order)
        return (y,) if self.argmax is None else (y, y._replace(dtype=self.argmax))

    def dependence(self, dim: int) -> Dependence | None:
        axis = self.window.axis_along(dim)
        return None if axis.adaptive else Dependence(axis, is_batch=dim not in self.window.dims)

    def resized(self, dim: int, axis: Axis) -> Pool:
        return replace(self, window=self.window.resized(dim, axis))

    def takes_epilogue(self, formula: Formula, dtypes: Sequence[DType]) -> bool:
        """Whether it is a plain extreme or average, and the formula is more than a change of dtype.

        The mean of each channel takes none, since the step before may give that mean for free.
        """
        has_options = self.argmax or self.result or self.skips_nan or len(self.window.dims) > check.MAX_AXES
        is_plain = self.reduction in ("max", "min", "avg") and not has_options
        return is_plain and formula != X and not self.averages_channels and are_floats([self.dtype, *dtypes])

    def with_padding(self, before: Shape, after: Shape, value: float) -> Pool | None:
        counts_padding = self.reduction != "avg" or self.count_include_pad
        if value != _NEUTRAL.get(self.reduction) or not counts_padding or self.window.adaptive or self.argmax:
            return None
        window = self.window.with_padding(before, after)
        return window and replace(self, window=window)

    @property
    def averages_channels(self) -> bool:
        if self.reduction != "avg" or self.divisor is not None:
            return False
        is_whole = all([axis == adaptive_axis(axis.length, 1) for axis in self.window.axes])
        return is_whole and self.window.dims == tuple(range(2, len(self.window.shape)))

    # The gradient

    def for_training(self) -> Pool:
        return self._with_argmax() if self.argmax is None and self.definition.selects else self

    def _with_argmax(self) -> Pool:
        """Adds the narrowest argmax that serves the backward pass. Indices do even if a graph leaves sizes open."""
        taps = self.window.taps
        if not isinstance(taps, int) or taps >= 2**15 or self.skips_nan:
            return replace(self, argmax="int64")
        return replace(self, argmax="uint8" if taps < 2**8 else "int16")

    @property
    def is_linear(self) -> bool:
        return self.reduction in ("avg", "sum") and not self.skips_nan

    @property
    def _has_adjoint(self) -> bool:
        """Whether `PoolGradient` is the whole gradient. It reads any argmax, where other pools need their input."""
        return self.argmax is not None or (self.is_linear and self.result is None)

    @property
    def gradient_kind(self) -> GradientKind:
        return "linear" if self._has_adjoint else "composite"

    def saved(self, inputs: Sequence[Operand], results: Sequence[Operand]) -> Sequence[Operand]:
        return results[1:] if self._has_adjoint else inputs

    def gradients(self, run: Runner, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        if self._has_adjoint:
            return run(PoolGradient(self._as_average()), dy, *saved)
        if self.reduction in ("avg", "sum"):
            return [self._sum_gradient(run, dy, *saved)]
        if self.reduction in NORMS:
            return [self._norm_gradient(run, dy, *saved)]
        return self.standard_gradients(needed, dy, *saved)

    def _as_average(self) -> Pool:
        return self.as_sum() if self.reduction == "sum" else self

    def as_sum(self) -> Pool:
        """Returns the plain sum of the same windows, as an average, whose gradient every device has."""
        return replace(self, reduction="avg", divisor=1)

    def _sum_gradient(self, run: Runner, dy: Tensor, *saved: Tensor) -> Tensor:
        """Returns dx for a sum or an average that changes the type or skips NaNs. Only the second needs x."""
        import torch

        wide = self.float_arithmetic
        average = replace(self._as_average(), dtype=wide, result=None, min_count=None)
        shares = dy.to(getattr(torch, wide))
        if self.min_count is None:
            (dx,) = run(PoolGradient(average), shares)
        else:
            (counts,) = run(self.counting(wide), *saved)
            if average.divisor is None:
                shares, average = shares / counts, replace(average, divisor=1)
            (dx,) = run(PoolGradient(average), torch.where(counts >= max(1, self.min_count), shares, 0))
            dx.masked_fill_(saved[0].isnan(), 0)
        return dx.to(getattr(torch, self.dtype))

    @property
    def float_arithmetic(self) -> DType:
        """Floats are added in this type."""
        return "float64" if "float64" in (self.dtype, self.result) else "float32"

    @property
    def sums_may_overflow(self) -> bool:
        """Whether it is a sum or an average of floats whose range is as wide as that of its arithmetic."""
        has_full_range = self.dtype in FLOATS and self.dtype != "float16"
        is_widened = self.float_arithmetic != arithmetic_type(self.dtype)
        return self.reduction in ("avg", "sum") and has_full_range and not is_widened

    def counting(self, result: DType) -> Pool:
        """Returns the pool that gives the number of values in each window."""
        return Pool(self.window, self.dtype, self.order, "count", result=result)

    def _norm_gradient(self, run: Runner, dy: Tensor, x: Tensor) -> Tensor:
        """dx is the sum of dy sign(x) (|x| / y)^(p - 1) over the windows that hold x."""
        import torch

        if self.p == math.inf:
            largest = replace(self, reduction="max")._with_argmax()
            _, argmax = run(largest, x.abs())
            return run(PoolGradient(largest), dy, argmax)[0].mul_(x.sign())
        if self.p == 1:
            (total,) = run(PoolGradient(self.as_sum()), dy)
            return total.mul_(x.sign()).masked_fill_(x == 0, 0)
        is_moderate = self.p == 2 or (x.is_cpu and self.p <= _MOST_FLOAT32_POWER)
        pool = replace(self, dtype=arithmetic_type(self.dtype) if is_moderate else "float64")
        if self.p != 2 and pool.dtype != "float64":
            pool = replace(pool, result="float64")  # since the power would magnify the rounding of y
        x = x.to(getattr(torch, pool.dtype))
        (y,) = run(pool, x)
        return run(PoolGradient(pool), dy.to(x.dtype), y, x)[0].to(dy.dtype)

    # In standard operators

    def standard(self, *inputs: Tensor) -> Tensors:
        import torch

        from slidewin._ops import standard

        (x,), window, reduction = inputs, self.window, self.definition
        result = getattr(torch, self.result_type)
        if reduction.combine == "sum" and not result.is_floating_point:
            if reduction.divides:
                return (standard.integer_means(window, x, self._divisors(x), result),)
            return (standard.window_sums(window, x.long()).to(result),)
        if self.reduction == "l2" and self.dtype != "float16":
            return (standard.euclidean_norms(window, x).to(result),)
        if self.reduction == "lp" and self.p > 1:
            return (standard.window_norms(window, x.double(), self.p).to(result),)
        converts_integers = self.result is not None and not x.is_floating_point()
        in_float64 = reduction.in_float64 or self.result == "float64" or converts_integers or self.sums_may_overflow
        terms = standard.evaluate(reduction.map, x=x.double() if in_float64 else standard.widened(x), p=self.p)
        is_value = ~terms.isnan() if self.skips_nan else None
        counts = None if is_value is None else standard.window_sums(window, is_value.long())
        unit = None
        if reduction.combine == "sum":
            terms, argmax = terms if is_value is None else terms.where(is_value, 0), []
            if self.sums_may_overflow and self.dtype == "float64":
                total, unit = standard.window_sums_in_range(window, terms)
            else:
                total = standard.window_sums(window, terms)
        else:
            largest = reduction.combine == "max"
            lowest, highest = standard.limits(x.dtype) if reduction.selects else (0, 0)
            argmax = [standard.window_argmax(window, terms.detach(), largest, is_value)]
            total = standard.take(terms, window.dims, argmax[0], lowest if largest else highest)
        if reduction.divides:
            total = total / (self._divisors(x) if counts is None or self.divisor else counts.clamp_min(1))
        if unit is not None:
            total = total * unit
        if counts is not None:
            is_missing = counts < self.fewest_values
            total = total.masked_fill(is_missing, math.nan)
            argmax = [each.masked_fill(is_missing, -1) for each in argmax]
        y = standard.evaluate(reduction.finalize, x=total, p=self.p).to(result)
        if self.argmax is None:
            return (y,)
        return y, argmax[0] if self.argmax == "int64" else self._as_taps(argmax[0])

    def _as_taps(self, indices: Tensor) -> Tensor:
        """Returns the narrow argmax that names the same elements as these flat indices."""
        import torch

        from slidewin._ops.standard import along, each_axis

        taps, pitch, rest = indices.new_zeros(()), 1, indices
        for dim, axis, outputs in each_axis(self.window):
            taps = taps + (rest % axis.length - along(axis.starts(outputs), dim, indices)) // axis.dilation * pitch
            rest, pitch = rest // axis.length, pitch * axis.size
        return taps.masked_fill(indices < 0, -1).to(getattr(torch, str(self.argmax)))

    @property
    def fewest_values(self) -> int:
        """A window with fewer values, once NaNs are skipped, gives NaN. Only a sum needs none."""
        is_sum = self.reduction == "sum" or self.divisor is not None
        return max(self.min_count or 0, 0 if is_sum else 1)

    def standard_gradients(self, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        if self._has_adjoint:
            return PoolGradient(self).standard(dy, *saved)
        return Differentiable.standard_gradients(self, needed, dy, *saved)

    def _divisors(self, x: Tensor) -> Tensor | int:
        from slidewin._ops.standard import along, each_axis

        if self.divisor is not None:
            return self.divisor
        counts = [
            along(axis.counted_taps(outputs, self.count_include_pad), dim, x)
            for dim, axis, outputs in each_axis(self.window)
        ]
        return math.prod(counts)


@dataclass(frozen=True, slots=True)
class PoolGradient(Linear):
    """Reads dy and any argmax of a maximum, minimum or average, and gives dx. A stray argmax is skipped.

    For a p-norm in float32 or float64 it reads dy, y and x instead. Autograd never records that, which has no adjoint.
    """

    pool: Pool

    output_layouts = "as_planned"

    def inputs(self) -> tuple[Form, ...]:
        if self.pool.reduction in NORMS:
            (y,), (x,) = self.pool.results(), self.pool.inputs()
            return y._replace(dtype=x.dtype), y, x
        return self.pool.results()

    def results(self) -> tuple[Form, ...]:
        return self.pool.inputs()

    def dependence(self, dim: int) -> Dependence | None:
        return None if dim in self.pool.window.dims else self.pool.dependence(dim)

    def resized(self, dim: int, axis: Axis) -> PoolGradient:
        return PoolGradient(self.pool.resized(dim, axis))

    def adjoint(self) -> Differentiable:
        assert self.pool.reduction not in NORMS
        return self.pool if self.pool.argmax is None else Winners(self.pool)

    def standard(self, *inputs: Tensor) -> Tensors:
        import torch

        from slidewin._ops.standard import gradients_of

        dy, *argmax = inputs
        if self.pool.reduction in NORMS:
            return cast("Tensors", self.pool.standard_gradients([True], dy, inputs[-1]))
        x = torch.zeros(self.pool.window.shape, dtype=dy.dtype, device=dy.device, requires_grad=True)  # any x will do
        (dx,) = gradients_of(lambda x: self.adjoint().standard(x, *argmax)[0], [x], [True], dy)
        assert dx is not None
        return (dx,)


@dataclass(frozen=True, slots=True)
class Winners(Linear):
    """Reads an x and the argmax of a maximum or minimum, and gives the elements that it names, or 0 for a stray one."""

    pool: Pool

    has_cuda_kernels = False

    def inputs(self) -> tuple[Form, ...]:
        return *self.pool.inputs(), self.pool.results()[1]

    def results(self) -> tuple[Form, ...]:
        return self.pool.results()[:1]

    def adjoint(self) -> PoolGradient:
        return PoolGradient(self.pool)

    def standard(self, *inputs: Tensor) -> Tensors:
        from slidewin._ops.standard import take, widened

        x, argmax = inputs
        return (take(widened(x), self.pool.window.dims, self._as_indices(argmax), 0).to(x.dtype),)

    def _as_indices(self, argmax: Tensor) -> Tensor:
        from slidewin._ops.standard import along, each_axis

        if self.pool.argmax == "int64":
            return argmax
        taps, pitch = argmax.long(), 1
        indices = taps.new_zeros(())
        for dim, axis, outputs in each_axis(self.pool.window):
            indices = indices + (along(axis.starts(outputs), dim, argmax) + taps % axis.size * axis.dilation) * pitch
            taps, pitch = taps // axis.size, pitch * axis.length
        return indices.masked_fill(argmax == (255 if self.pool.argmax == "uint8" else -1), -1)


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
    *,
    is_bordered: bool = False,
) -> Pool:
    (x,), shape = operands, operands[0].shape
    check.dtype_among(reduction_named(reduction).dtypes, x, f"{reduction}_pool")
    argmax, arguments = _argmax(return_indices, shape), (stride, padding, dilation, ceil_mode, axes, channel_axis)
    window = checked_window(shape, kernel_size, *arguments, is_bordered=is_bordered, argmax=argmax)
    return Pool(window, x.dtype, axis_order(shape, x.strides), reduction, argmax)


def checked_window(
    shape: Shape, kernel_size: object, *arguments: object, is_bordered: bool, argmax: DType | None = None
) -> Window:
    stride, padding, dilation, ceil_mode, axes, channel_axis = arguments
    dims = check.window_dims("kernel_size", kernel_size, axes, channel_axis, shape)
    _refuse_empty(shape, dims)
    sizes = check.positive_per_axis("kernel_size", kernel_size, len(dims), shape)
    window = check.fixed_window(
        shape,
        dims,
        sizes,
        stride=stride,
        padding=padding,
        dilation=dilation,
        source=("kernel_size=", kernel_size),
        ceil_mode=check.flag("ceil_mode", ceil_mode, shape),
        is_bordered=is_bordered,
    )
    window = _within_max_axes(window, argmax, axes, "kernel_size", kernel_size)
    check.result_size(window.out_shape, shape, "padding", padding)
    return window


def avg_pool(
    operands: Sequence[Layout], count_include_pad: object, divisor: object, *window: object, is_bordered: bool = False
) -> Pool:
    """`window` holds the arguments of `fixed_pool` from the kernel's size on, here and in `lp_pool`."""
    op, shape = fixed_pool(operands, "avg", *window, is_bordered=is_bordered), operands[0].shape
    counts_padding = check.flag("count_include_pad", count_include_pad, shape)
    return replace(op, count_include_pad=counts_padding, divisor=_divisor(divisor, shape))


def lp_pool(operands: Sequence[Layout], p: object, *window: object, is_bordered: bool = False) -> Pool:
    op, power = fixed_pool(operands, "lp", *window, is_bordered=is_bordered), _power(p, operands[0].shape)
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
    _refuse_empty(shape, dims)
    lengths, window_axes = list(map(check.nonzero_length, shape)), []
    for dim, size in zip(dims, check.per_axis("output_size", output_size, len(dims), shape), strict=True):
        outputs = lengths[dim] if size is None else check.integer("output_size", size, shape, 1, output_size)
        window_axes.append(adaptive_axis(lengths[dim], outputs))
    window = _within_max_axes(check.sorted_window(shape, dims, window_axes), argmax, axes, "output_size", output_size)
    check.result_size(window.out_shape, shape, "output_size", output_size)
    return Pool(window, x.dtype, axis_order(shape, x.strides), reduction, argmax)


def _refuse_empty(shape: Shape, dims: Shape) -> None:
    """With more than `MAX_AXES`, this check waits until those that do nothing are known."""
    if len(dims) <= check.MAX_AXES:
        check.not_empty(shape, dims)


def _within_max_axes(window: Window, argmax: DType | None, axes: object, name: str, value: object) -> Window:
    """Drops idle axes from a window that has too many. With an argmax they stay, since indices count through them."""
    if len(window.dims) <= check.MAX_AXES:
        return window
    moving = window.without_identities()
    if len(moving.dims) > check.MAX_AXES:
        problem = f"gives {len(moving.dims)} window axes that do something; there may be {check.MAX_AXES}"
        name, value = (name, value) if axes is None else ("axes", axes)
        raise ValueError(check.complaint(name, value, window.shape, problem))
    kept = window if argmax else moving
    check.not_empty(kept.shape, kept.dims)
    return kept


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
"""This serves a new reduction that needs no options; see docs/architecture.md."""
ADAPTIVE_POOL = Function(adaptive_pool, ("x",), symbolic=("output_size",))
