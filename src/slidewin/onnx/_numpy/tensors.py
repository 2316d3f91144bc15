"""Operators that make, reshape or convert tensors, or do plain arithmetic. Those on sizes also take object arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import SupportsIndex

import numpy as np
from onnx import helper

from slidewin._core import Shape
from slidewin._ops.arguments import MAX_RESULT
from slidewin.onnx._graph import Array, Node, Value

Integers = Sequence[int] | Array


def integers(values: Iterable[SupportsIndex] | Array) -> tuple[int, ...]:
    """Returns an attribute or a tensor as Python's integers."""
    return tuple(map(int, np.ravel(values) if isinstance(values, np.ndarray) else values))  # type: ignore[arg-type]


def within_limit(shape: Shape) -> Shape:
    if min(shape, default=0) < 0 or math.prod(shape) > MAX_RESULT:
        raise ValueError(f"the shape {shape} is negative, or past the limit of {MAX_RESULT} elements")
    return shape


def reshaped(old: Shape, sizes: Sequence[int], allowzero: int) -> Shape:
    """A size of 0 stands for the old one, and one size of -1 for whatever is left."""
    shape = [old[dim] if size == 0 and not allowzero else size for dim, size in enumerate(sizes)]
    if -1 in shape and (others := -math.prod(shape)) > 0:
        shape[shape.index(-1)] = math.prod(old) // others
    if any([size < 0 for size in shape]) or math.prod(shape) != math.prod(old):
        raise ValueError(f"a tensor of shape {old} cannot take the shape {tuple(sizes)}")
    return tuple(shape)


def sliced(length: int, start: int, end: int, step: int) -> range:
    """Unlike Python, the standard moves a start before the first element onto it, also for a negative step."""
    return range(length)[max(start, -length) : end : step]


def _slice(
    _: Node, x: Array, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Array:
    index, count = [slice(None)] * x.ndim, len(integers(starts))
    columns = range(count) if axes is None else axes, starts, ends, [1] * count if steps is None else steps
    for axis, start, end, step in zip(*map(integers, columns), strict=True):
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def _divide(_: Node, a: Array, b: Array) -> Array:
    """Integers are divided toward zero."""
    if a.dtype.kind not in "iuO":
        return a / b
    if not np.all(b != 0):
        raise ZeroDivisionError("it divides an integer by zero")
    return a // b if np.all(a >= 0) and np.all(b > 0) else (a - np.fmod(a, b)) // b


def _cast(_: Node, x: Array, to: int, saturate: int = 1) -> Value:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    is_plain = all([each.isbuiltin == 1 and each.kind in "biuf" for each in (x.dtype, dtype)])
    return x.astype(dtype, copy=False) if is_plain else NotImplemented


def _constant_of_shape(_: Node, shape: Array, value: Array | None = None) -> Array:
    value = np.zeros((), np.float32) if value is None else value.reshape(())
    return np.full(within_limit(integers(shape)), value, value.dtype)


def _expand(_: Node, x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, within_limit(np.broadcast_shapes(x.shape, integers(shape))))


def _range(_: Node, *bounds: Array) -> Array:
    start, limit, delta = (each.item() for each in bounds)
    count = len(range(start, limit, delta)) if isinstance(start, int) else max(0, math.ceil((limit - start) / delta))
    return (start + np.arange(*within_limit((count,)), dtype=np.int64) * delta).astype(bounds[0].dtype)


def _dequantise(_: Node, x: Array, scale: Array, zero: Array | None = None, axis: int = 1) -> Value:
    if x.dtype.kind not in "iu" or scale.ndim > 1:
        return NotImplemented

    def spread(values: Array) -> Array:
        return values.reshape(-1, *[1] * (x.ndim - 1 - range(x.ndim)[axis])) if values.size > 1 else values.reshape(())

    centred = x.astype(np.float32) if zero is None else x.astype(np.float32) - spread(zero).astype(np.float32)
    return (centred * spread(scale).astype(np.float32)).astype(scale.dtype)


LINES: dict[str, Callable[..., Value]] = {
    "Identity": lambda _, x: x,
    "Shape": lambda _, x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Reshape": lambda _, x, shape, allowzero=0: x.reshape(reshaped(x.shape, integers(shape), allowzero)),
    "Flatten": lambda _, x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Squeeze": lambda _, x, axes=(): np.squeeze(x, integers(() if axes is None else axes) or None),
    "Unsqueeze": lambda _, x, axes: np.expand_dims(x, integers(axes)),
    "Transpose": lambda _, x, perm=None: x.transpose(perm),
    "Concat": lambda _, *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda _, x, indices, axis=0: np.asarray(np.take(x, indices.astype(np.int64), axis), x.dtype),
    "Slice": _slice,
    "Expand": _expand,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Cast": _cast,
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "Div": _divide,
    "Equal": lambda _, a, b: np.equal(a, b),
    "Where": lambda _, mask, a, b: np.where(mask, a, b),
    "DequantizeLinear": _dequantise,
    "Optional": lambda _, x=None, type=None: x,
    "OptionalGetElement": lambda _, x: x,
    "OptionalHasElement": lambda _, x=None: np.array(x is not None),
}
