"""The checks of the public pools and of `depthwise_conv`: the window, then borders, NaNs and the result's type."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar, cast

import numpy as np

from slidewin._core import FLOATS, Axis, DType, Layout, Shape, axis_order
from slidewin._core.borders import MODES, Mode
from slidewin._core.dtypes import DTYPES, INTEGERS, integer_range
from slidewin._core.window import counting
from slidewin._ops import arguments as check
from slidewin._ops import conv, pool
from slidewin._ops.base import Function
from slidewin._ops.bordered import Bordered
from slidewin._ops.conv import Conv
from slidewin._ops.pool import Pool
from slidewin._ops.statistics import Kind, Statistic

Windowed = TypeVar("Windowed", Pool, Conv, Statistic)
Border = tuple[object, object]
"""It holds `pad_mode` and `pad_value`."""
NanOptions = tuple[object, object]
"""It holds `skipna` and `min_count`."""


def extreme_pool(
    operands: Sequence[Layout], border: Border, nans: NanOptions, reduction: str, kernel_size: object, *window: object
) -> Pool | Bordered:
    op = pool.fixed_pool(operands, reduction, kernel_size, *window, is_bordered=_has_pad_mode(border))
    return _with_border_and_nans(op, border, nans)


def sum_pool(
    operands: Sequence[Layout],
    border: Border,
    nans: NanOptions,
    dtype: str | None,
    kernel_size: object,
    *window: object,
) -> Pool | Bordered:
    op = pool.fixed_pool(operands, "sum", kernel_size, *window, is_bordered=_has_pad_mode(border))
    if dtype is None and op.dtype not in FLOATS:
        dtype = "uint64" if op.dtype == "uint64" else "int64"
    return _with_border_and_nans(_with_result_type(op, operands[0], dtype), border, nans)


def avg_pool(
    operands: Sequence[Layout],
    border: Border,
    nans: NanOptions,
    dtype: str | None,
    count_include_pad: object,
    divisor: object,
    kernel_size: object,
    *window: object,
) -> Pool | Bordered:
    arguments = count_include_pad, divisor, kernel_size, *window
    op = pool.avg_pool(_bool_as_uint8(operands, dtype), *arguments, is_bordered=_has_pad_mode(border))
    return _with_border_and_nans(_with_result_type(op, operands[0], dtype), border, nans)


def adaptive_avg_pool(operands: Sequence[Layout], dtype: str | None, output_size: object, *axes: object) -> Pool:
    return _with_result_type(
        pool.adaptive_pool(_bool_as_uint8(operands, dtype), "avg", output_size, *axes), operands[0], dtype
    )


def lp_pool(
    operands: Sequence[Layout], border: Border, p: object, kernel_size: object, *window: object
) -> Pool | Bordered:
    op = pool.lp_pool(operands, p, kernel_size, *window, is_bordered=_has_pad_mode(border))
    return _with_border(op, *border)


def statistic(
    operands: Sequence[Layout],
    border: Border,
    nans: NanOptions,
    dtype: str | None,
    reduction: Kind,
    parameter: object,
    kernel_size: object,
    *arguments: object,
) -> Statistic | Bordered:
    (x,), shape = operands, operands[0].shape
    check.dtype_among(DTYPES, x, f"{reduction}_pool")
    window = pool.checked_window(shape, kernel_size, *arguments, is_bordered=_has_pad_mode(border))
    if math.prod([axis.extent for axis in window.axes]) > check.MAX_WINDOW:
        problem = f"spans more than the limit of {check.MAX_WINDOW} elements"
        raise ValueError(check.complaint("kernel_size", kernel_size, shape, problem))
    if reduction in ("var", "std"):
        number = check.real("ddof", parameter, shape)
        result = _result_type(x, dtype or (x.dtype if x.dtype in FLOATS else "float64"), FLOATS)
    else:
        number = check.real("q", parameter, shape, least=0)
        result = _result_type(x, dtype or x.dtype, FLOATS if x.dtype in FLOATS else (*FLOATS, *INTEGERS, x.dtype))
        if number > 1:
            raise ValueError(check.complaint("q", parameter, shape, "must be from 0 to 1"))
    op = Statistic(window, x.dtype, axis_order(shape, x.strides), reduction, number, result)
    least = _min_count(_with_border(op, *border), result, *nans)
    return _with_border(replace(op, min_count=least), *border)


def depthwise_conv(operands: Sequence[Layout], border: Border, *arguments: object) -> Conv | Bordered:
    return _with_border(conv.depthwise(operands, *arguments), *border)


def _has_pad_mode(border: Border) -> bool:
    pad_mode, _ = border
    return pad_mode is not None


def _bool_as_uint8(operands: Sequence[Layout], dtype: str | None) -> Sequence[Layout]:
    """Given the result's type, bool passes the checks of an average."""
    (x,) = operands
    return [x._replace(dtype="uint8")] if x.dtype == "bool" and dtype is not None else operands


def _with_result_type(op: Pool, x: Layout, dtype: str | None) -> Pool:
    if dtype is None:
        return op
    result = _result_type(x, dtype, FLOATS if x.dtype in FLOATS else FLOATS + INTEGERS)
    return op if result == x.dtype else replace(op, dtype=x.dtype, result=result)


def _result_type(x: Layout, dtype: str, allowed: Sequence[DType]) -> DType:
    if dtype not in allowed:
        problem = f"cannot be the result's for an input of {x.dtype}, which takes {', '.join(dict.fromkeys(allowed))}"
        raise TypeError(check.complaint("dtype", dtype, x.shape, problem))
    return cast(DType, dtype)


def _with_border_and_nans(op: Pool, border: Border, nans: NanOptions) -> Pool | Bordered:
    bordered = _with_border(op, *border)
    least, (skipna, _) = _min_count(bordered, op.result_type, *nans), nans
    if least is not None:
        op = replace(op, min_count=least)
    if isinstance(bordered, Bordered):
        return replace(bordered, inner=replace(op, count_include_pad=True))  # a border is input, and counts
    return replace(op, count_include_pad=False) if skipna and least is None else op


def _min_count(op: Pool | Statistic | Bordered, result: DType, skipna: object, min_count: object) -> int | None:
    """Returns None if no window's values need counting. A border's elements are values, and default padding is not."""
    (x,), window = op.inputs(), op.on_padded.window if isinstance(op, Bordered) else op.window
    dtype, shape = x.dtype, x.shape
    least = int(check.integer("min_count", min_count, shape, least=0))
    if not check.flag("skipna", skipna, shape):
        if least != 1:
            raise ValueError(check.complaint("min_count", min_count, shape, "needs skipna=True"))
        return None
    if dtype not in FLOATS and least <= math.prod(map(_fewest_real_taps, window.axes)):
        return None
    if result not in FLOATS:
        problem = f"is more than some windows hold, and a result of {result} cannot be NaN"
        raise ValueError(check.complaint("min_count", min_count, shape, problem))
    return least


def _fewest_real_taps(axis: Axis) -> int:
    if not (axis.before or axis.overhang):
        return axis.size
    if axis.dilation == 1:  # which leaves a graph's sizes symbolic
        return max(0, min(axis.size - axis.before, axis.size - axis.overhang, axis.length))
    axis = Axis._make(map(int, axis))
    return int(axis.real_taps(counting(axis.outputs))[1].min())


def _with_border(op: Windowed, mode: object, value: object) -> Windowed | Bordered:
    shape = op.window.shape
    if not isinstance(value, (numbers.Real, np.bool_)):
        raise TypeError(check.complaint("pad_value", value, shape, f"must be a number, not {type(value).__name__}"))
    if mode is None:
        if value != 0:
            raise ValueError(check.complaint("pad_value", value, shape, "needs pad_mode='constant'"))
        return op
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(check.complaint("pad_mode", mode, shape, f"is not None or one of {MODES}"))
    constant = _as_element(cast(float, value), op.dtype, shape) if mode == "constant" else 0
    is_padded = any([axis.before or axis.after for axis in op.window.axes])
    return Bordered(op, cast(Mode, mode), repr(constant)) if is_padded else op


def _as_element(value: float, dtype: DType, shape: Shape) -> float:
    if dtype == "bool":
        return int(bool(value))
    with suppress(OverflowError, ValueError):
        if dtype in FLOATS:
            return float(value)
        if int(value) in integer_range(dtype):
            return int(value)
    raise ValueError(check.complaint("pad_value", value, shape, f"is out of the range of {dtype}"))


EXTREME_POOL = Function(extreme_pool, ("x",), symbolic=("kernel_size",))
SUM_POOL = Function(sum_pool, ("x",), symbolic=("kernel_size",))
AVG_POOL = Function(avg_pool, ("x",), symbolic=("kernel_size",))
LP_POOL = Function(lp_pool, ("x",), symbolic=("kernel_size",))
STATISTIC = Function(statistic, ("x",), symbolic=("kernel_size",), on_cuda=False)
ADAPTIVE_AVG_POOL = Function(adaptive_avg_pool, ("x",), symbolic=("output_size",))
DEPTHWISE = Function(depthwise_conv, ("x", "weight", "bias"), follows_autocast=True)
