"""Operators that make, reshape or convert tensors, or do plain arithmetic. Those on sizes also take object arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import SupportsIndex

import numpy as np
from onnx import helper

from slidewin._core import Shape, ceil_div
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


def sliced(length: int, start: int, end: int, step: int) -> slice:
    """Unlike Python, the standard moves a start before the first element onto it, also for a negative step.

    As in ONNX Runtime, the largest integer as the end means "all the way" in either direction.
    """
    return slice(max(start, -length), None if end in (2**31 - 1, 2**63 - 1) else end, step)


def split_sizes(length: int, sizes: Sequence[int] | None, parts: int) -> Sequence[int]:
    """Without sizes, the parts are equal but for the last."""
    even = ceil_div(length, parts)
    sizes = sizes or [*[even] * (parts - 1), length - even * (parts - 1)]
    if sum(sizes) != length or any([size < 0 for size in sizes]):
        raise ValueError(f"an axis of {length} elements cannot be split into {tuple(sizes)}")
    return sizes


def _split(node: Node, x: Array, split: Integers = (), axis: int = 0, num_outputs: int = 0) -> tuple[Array, ...]:
    sizes = split_sizes(x.shape[axis], integers(split), num_outputs or len(node.outputs))
    return tuple(np.split(x, list(accumulate(sizes))[:-1], axis))


def _tile(_: Node, x: Array, repeats: Array) -> Array:
    within_limit(tuple([size * count for size, count in zip(x.shape, integers(repeats), strict=True)]))
    return np.tile(x, integers(repeats))


def _pad(
    _: Node,
    x: Array,
    pads: Integers,
    constant_value: Array | None = None,
    axes: Array | None = None,
    mode: str = "constant",
    value: float = 0,
) -> Array:
    """Negative padding crops first."""
    dims, sides, widths = range(x.ndim) if axes is None else integers(axes), integers(pads), [(0, 0)] * x.ndim
    for dim, before, after in zip(dims, sides[: len(dims)], sides[len(dims) :], strict=True):
        widths[dim] = before, after
    shape = within_limit(tuple([size + sum(both) for size, both in zip(x.shape, widths, strict=True)]))
    kept = x[(*[slice(max(0, -before), min(0, after) or None) for before, after in widths], ...)]  # type: ignore[arg-type]
    filling = value if constant_value is None else constant_value.item()
    if mode == "constant" and not kept.size:
        return np.full(shape, filling, x.dtype)
    options: dict[str, Value] = {"mode": mode, **({"constant_values": filling} if mode == "constant" else {})}
    return np.pad(kept, np.maximum(widths, 0), **options) if x.ndim else x


def _cumulative_sum(_: Node, x: Array, axis: Array, exclusive: int = 0, reverse: int = 0) -> Array:
    order = slice(None, None, -1 if reverse else 1)
    terms = np.moveaxis(x, axis.item(), 0)[order]
    sums = np.cumsum(terms, 0, np.float32 if x.dtype.name in ("float16", "bfloat16") else x.dtype).astype(x.dtype)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[order], 0, axis.item())


def _one_hot(_: Node, indices: Array, depth: Array, values: Array, axis: int = -1) -> Array:
    count, numbers = int(depth.item()), indices.astype(np.int64)[..., None]
    within_limit((*indices.shape, count))
    is_hot = np.where(numbers < 0, numbers + count, numbers) == np.arange(count, dtype=np.int64)
    return values[np.moveaxis(is_hot, -1, axis).astype(np.intp)]


def _sequence_insert(_: Node, sequence: list[Array], tensor: Array, position: Array | None = None) -> list[Array]:
    place = len(sequence) if position is None else position.item()
    if abs(place) > len(sequence):
        raise ValueError(f"a sequence of {len(sequence)} tensors has no position {place}")
    return [*sequence[:place], tensor, *sequence[place:]]


def _slice(
    _: Node, x: Array, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Array:
    index, count = [slice(None)] * x.ndim, len(integers(starts))
    columns = range(count) if axes is None else axes, starts, ends, [1] * count if steps is None else steps
    for axis, start, end, step in zip(*map(integers, columns), strict=True):
        index[axis] = sliced(x.shape[axis], start, end, step)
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


def _spread(values: Array, x: Array, axis: int) -> Array:
    """Shapes a scale or a zero point against x, in float32."""
    shape = (-1, *[1] * (x.ndim - 1 - range(x.ndim)[axis])) if values.size > 1 else ()
    return values.astype(np.float32).reshape(shape)


def _dequantise(_: Node, x: Array, scale: Array, zero: Array | None = None, axis: int = 1) -> Value:
    if x.dtype.kind not in "iu" or scale.ndim > 1:
        return NotImplemented
    centred = x.astype(np.float32) - (0 if zero is None else _spread(zero, x, axis))
    return (centred * _spread(scale, x, axis)).astype(scale.dtype)


def _quantise(_: Node, x: Array, scale: Array, zero: Array | None = None, axis: int = 1, saturate: int = 1) -> Value:
    zero = np.zeros((), np.uint8) if zero is None else zero
    if zero.dtype.kind not in "iu" or scale.ndim > 1 or x.dtype != np.float32:
        return NotImplemented
    rounded, limits = np.rint(x / _spread(scale, x, axis)) + _spread(zero, x, axis), np.iinfo(zero.dtype)
    return rounded.clip(limits.min, limits.max).astype(zero.dtype)


def _multinomial(_: Node, logits: Array, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Array:
    """The largest of the logits plus Gumbel noise is a draw from their softmax."""
    generator = np.random.default_rng(None if seed is None else abs(hash(seed)))
    noise = generator.gumbel(size=within_limit((len(logits), sample_size, logits.shape[1])))
    return (logits[:, None] + noise).argmax(axis=2).astype(helper.tensor_dtype_to_np_dtype(dtype))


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
    "Split": _split,
    "Tile": _tile,
    "Pad": _pad,
    "CumSum": _cumulative_sum,
    "OneHot": _one_hot,
    "SequenceInsert": _sequence_insert,
    "Softsign": lambda _, x: x / (np.abs(x) + x.dtype.type(1)),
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
    "Multinomial": _multinomial,
    "QuantizeLinear": _quantise,
    "DequantizeLinear": _dequantise,
    "Optional": lambda _, x=None, type=None: x,
    "OptionalGetElement": lambda _, x: x,
    "OptionalHasElement": lambda _, x=None: np.array(x is not None),
}
