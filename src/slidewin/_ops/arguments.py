"""Parsing of the arguments that describe a window: axes, sizes and padding, with their limits."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Sequence
from typing import SupportsIndex, TypeGuard, cast

import numpy as np

from slidewin._core import Axis, DType, Layout, Shape, Window, ceil_div
from slidewin._core.window import fixed_axis

MAX_WINDOW = 2**24
"""A window may span so many elements, dilation included, and more only if it is no larger than the input."""
MAX_PADDING = 2**24
"""One side of one axis may have so much padding, and more only if the window is longer still."""
MAX_RESULT = 2**34
"""A result may have so many elements, and more only if it is at most `MAX_GROWTH` times the input."""
MAX_GROWTH = 16

MAX_AXES = 3
"""A window may have so many axes, not counting those that do nothing."""

NAMED_PADDING = ("valid", "same", "same_lower", "causal")


def is_sequence(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, (tuple, list, range)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def complaint(name: str, value: object, shape: Shape, problem: str) -> str:
    return f"{name}={value!r} {problem} (input shape {tuple(shape)})"


def integer(name: str, item: object, shape: Shape, least: int | None = None, whole: object = None) -> int:
    """Returns `item` as an int. `whole` is the argument that it is a part of, for the message."""
    if type(item) is int and (least is None or item >= least):
        return item
    shown = item if whole is None else whole
    if isinstance(item, (bool, np.bool_)):
        raise TypeError(complaint(name, shown, shape, "must hold integers, not bool"))
    try:
        is_symbolic = type(item).__name__ == "SymInt"  # a graph's size, which must stay so
        number = cast(int, item) if is_symbolic else operator.index(cast(SupportsIndex, item))
    except TypeError:
        raise TypeError(complaint(name, shown, shape, f"must hold integers, not {type(item).__name__}")) from None
    if least is not None and number < least:
        raise ValueError(complaint(name, shown, shape, f"must be at least {least}"))
    return number


def real(name: str, value: object, shape: Shape, least: float = -math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(complaint(name, value, shape, f"must be a number, not {type(value).__name__}"))
    number = float(value)
    if not math.isfinite(number) or number < least:
        problem = f"must be at least {least}" if number < least else "is not finite"
        raise ValueError(complaint(name, value, shape, problem))
    return number


def group_count(name: str, value: object, channels: int, shape: Shape) -> int:
    count = integer(name, value, shape, least=1)
    if channels % count:
        raise ValueError(complaint(name, value, shape, f"does not divide the {channels} channels"))
    return count


def dtype_among(allowed: tuple[DType, ...], x: Layout, function: str) -> None:
    if x.dtype not in allowed:
        raise TypeError(f"x has dtype {x.dtype}, but {function} takes {', '.join(allowed)} (input shape {x.shape})")


def flag(name: str, value: object, shape: Shape) -> bool:
    if not isinstance(value, (int, np.bool_, np.integer)) or value not in (0, 1):
        raise TypeError(complaint(name, value, shape, "must be True or False"))
    return bool(value)


def per_axis(name: str, value: object, rank: int, shape: Shape) -> list[object]:
    if not is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        hint = "; a (before, after) pair for one axis is written ((before, after),)" if name == "padding" else ""
        raise ValueError(complaint(name, value, shape, f"has {len(value)} entries for {rank} window axes{hint}"))
    return list(value)


def positive_per_axis(name: str, value: object, rank: int, shape: Shape) -> list[int]:
    if type(value) is int and value >= 1:
        return [value] * rank
    return [integer(name, item, shape, 1, value) for item in per_axis(name, value, rank, shape)]


def dimension(name: str, item: object, shape: Shape, whole: object = None) -> int:
    dim = integer(name, item, shape, whole=whole)
    if not -len(shape) <= dim < len(shape):
        raise ValueError(complaint(name, item if whole is None else whole, shape, "is out of range"))
    return dim % len(shape)


def channel_dimension(channel_axis: object, shape: Shape) -> int:
    if channel_axis is not None:
        return dimension("channel_axis", channel_axis, shape)
    if len(shape) < 2:
        raise ValueError(
            f"x must be (N, C, ...), unless channel_axis says where its channels are (input shape {shape})"
        )
    return 1


def window_dims(name: str, size: object, axes: object, channel_axis: object, shape: Shape) -> Shape:
    """Returns the dimensions that the argument `name`, of value `size`, covers, in the order of its entries."""
    channel = None if channel_axis is None else dimension("channel_axis", channel_axis, shape)
    if axes is None:
        dims = _implied_dims(name, size, channel, shape)
    else:
        name, size = "axes", axes
        dims = tuple(dimension("axes", item, shape, axes) for item in (axes if is_sequence(axes) else [axes]))
        if len(set(dims)) < len(dims):
            raise ValueError(complaint("axes", axes, shape, "repeats an axis"))
    if not dims:
        raise ValueError(complaint(name, size, shape, "gives 0 window axes; there must be at least 1"))
    if channel in dims:
        raise ValueError(complaint(name, size, shape, f"covers channel_axis={channel_axis}"))
    return dims


def _implied_dims(name: str, size: object, channel: int | None, shape: Shape) -> Shape:
    ndim = len(shape)
    end = ndim - 1 if channel == ndim - 1 else ndim
    if is_sequence(size):
        rank = len(size)
    elif channel is not None and channel < ndim - 1:
        rank = ndim - 1 - channel
    elif ndim <= 2:
        rank = end
    elif ndim in (4, 5):
        rank = ndim - 2
    else:
        square = f"{name}=({size}, {size})"
        advice = (
            f"write {square} with channel_axis=-1 for an image of (height, width, colour), "
            f"{square} for the last two axes, {name}=({size},) for the last one, or give axes="
        )
        raise ValueError(complaint(name, size, shape, f"is ambiguous for a {ndim}-D input: {advice}"))
    if rank > end:
        raise ValueError(complaint(name, size, shape, f"has {rank} entries, but only {end} axes can be pooled"))
    return tuple(range(end - rank, end))


def _padding_pair(item: object, whole: object, length: int, extent: int, stride: int, shape: Shape) -> tuple[int, int]:
    if type(item) is int and 0 <= item <= MAX_PADDING:
        return item, item
    if isinstance(item, str):
        if item not in NAMED_PADDING:
            raise ValueError(complaint("padding", whole, shape, f"is not one of {NAMED_PADDING}"))
        total = 0 if item == "valid" else max(0, (ceil_div(length, stride) - 1) * stride + extent - length)
        if item == "causal":
            return total, 0
        lesser, greater = total // 2, total - total // 2
        return (greater, lesser) if item == "same_lower" else (lesser, greater)
    if is_sequence(item) and len(item) != 2:
        raise ValueError(complaint("padding", whole, shape, "must give each axis an integer or a (before, after) pair"))
    before, after = [integer("padding", side, shape, 0, whole) for side in per_axis("padding", item, 2, shape)]
    if max(before, after) > max(MAX_PADDING, extent):
        raise ValueError(complaint("padding", whole, shape, f"exceeds the limit of {MAX_PADDING}"))
    return before, after


def nonzero_length(length: int) -> int:
    """An empty axis may turn out to do nothing. Until it is refused or dropped, it counts as one element."""
    return 1 if length == 0 else length


def fixed_window(
    shape: Shape,
    dims: Shape,
    sizes: Sequence[int],
    *,
    stride: object,
    padding: object,
    dilation: object,
    source: tuple[str, object],
    ceil_mode: bool = False,
    is_bordered: bool = False,
) -> Window:
    """Returns a checked window of `sizes` taps. For messages, `source` names what gave them, and has its value."""
    rank = len(dims)
    strides = sizes if stride is None else positive_per_axis("stride", stride, rank, shape)
    dilations = positive_per_axis("dilation", dilation, rank, shape)
    pads = per_axis("padding", padding, rank, shape)
    axes = []
    for dim, size, step, spacing, pad in zip(dims, sizes, strides, dilations, pads, strict=True):
        length = nonzero_length(shape[dim])
        before, after = _padding_pair(pad, padding, length, (size - 1) * spacing + 1, step, shape)
        axes.append(fixed_axis(length, size, step, spacing, before, after, ceil_mode, is_bordered))

    def refuse(problem: str) -> ValueError:
        name, value = source
        window = f"{name}{value!r} with dilation={dilation!r} and padding={padding!r}"
        return ValueError(f"{window} {problem} (input shape {shape})")

    if math.prod([axis.extent for axis in axes]) > MAX_WINDOW and any(axis.extent > axis.length for axis in axes):
        raise refuse(f"is larger than the input and exceeds the limit of {MAX_WINDOW} elements")
    for dim, axis in zip(dims, axes, strict=True):
        if axis.outputs < 1:
            raise refuse(f"spans {axis.extent} elements and does not fit axis {dim}")
    return sorted_window(shape, dims, axes)


def transposed_axes(
    shape: Shape,
    dims: Shape,
    weight_shape: Shape,
    stride: object,
    padding: object,
    output_padding: object,
    dilation: object,
) -> tuple[Axis, ...]:
    """Returns the axes of a window that slides over a transposed convolution's result, to give the shape of x.

    A named padding other than "valid" is that of a convolution over `stride` times as many elements.
    """
    rank = len(dims)
    strides = positive_per_axis("stride", stride, rank, shape)
    dilations = positive_per_axis("dilation", dilation, rank, shape)
    pads, extras = per_axis("padding", padding, rank, shape), per_axis("output_padding", output_padding, rank, shape)
    axes = []
    for dim, size, step, spacing, pad, extra in zip(
        dims, weight_shape[2:], strides, dilations, pads, extras, strict=True
    ):
        added = integer("output_padding", extra, shape, least=0, whole=output_padding)
        count, extent = shape[dim], (size - 1) * spacing + 1
        if added >= max(step, spacing):
            raise ValueError(
                complaint("output_padding", output_padding, shape, "must be below the stride or the dilation")
            )
        before, after = _padding_pair(pad, padding, count * step, extent, step, shape)
        is_same = isinstance(pad, str) and pad != "valid"
        length = added + (count * step if is_same else (count - 1) * step + extent - before - after)
        if length < 1:
            raise ValueError(complaint("padding", padding, shape, f"leaves the result no elements along axis {dim}"))
        axes.append(Axis(length, count, size, step if count > 1 else 1, spacing if size > 1 else 1, before, after))
    if math.prod([axis.extent for axis in axes]) > MAX_WINDOW:
        problem = f"makes a weight of shape {weight_shape} span more than the limit of {MAX_WINDOW} elements"
        raise ValueError(complaint("dilation", dilation, shape, problem))
    return tuple(axes)


def sorted_window(shape: Shape, dims: Shape, axes: Sequence[Axis]) -> Window:
    ascending = tuple(sorted(dims))
    if ascending == dims:
        return Window(shape, dims, tuple(axes))
    return Window(shape, ascending, tuple([axes[dims.index(dim)] for dim in ascending]))


def not_empty(shape: Shape, dims: Shape) -> None:
    for dim in dims:
        if shape[dim] == 0:
            raise ValueError(f"x has no elements along window axis {dim} (input shape {shape})")


def result_size(out_shape: Shape, shape: Shape, name: str, value: object) -> None:
    size = math.prod([max(1, extent) for extent in out_shape])
    if size > MAX_RESULT and size > MAX_GROWTH * math.prod([max(1, extent) for extent in shape]):
        problem = f"gives a result of shape {out_shape}, past the limit of {MAX_RESULT} elements"
        raise ValueError(complaint(name, value, shape, problem))
