"""Reads a Resize node's arguments into tables of taps, for our kernels and for NumPy alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from slidewin._core import Shape, opaque, with_sizes
from slidewin._ops.resample import Taps
from slidewin._ops.resize import TRANSFORMATIONS, Resizing, resizing_taps
from slidewin.onnx._graph import Array, Node, Value
from slidewin.onnx._numpy.tensors import within_limit

_LONGEST_AXIS = 1 << 26
"""A table has some words for each output along its axis."""
_DEFAULTS = {
    "antialias": 0,
    "axes": None,
    "coordinate_transformation_mode": "half_pixel",
    "cubic_coeff_a": -0.75,
    "exclude_outside": 0,
    "extrapolation_value": 0,
    "keep_aspect_ratio_policy": "stretch",
    "mode": "nearest",
    "nearest_mode": "round_prefer_floor",
    "scales": None,
}


@opaque
def _scaled(length: int, scale: float) -> int:
    return int(np.float32(length) * np.float32(scale))


def _sizes_and_scales(
    lengths: Sequence[int], sizes: Sequence[int] | None, scales: Sequence[float] | None, policy: str
) -> tuple[Sequence[int], Sequence[float]]:
    if not sizes:
        pairs = list(zip(lengths, scales or (), strict=True))
        return [
            length * int(scale) if scale % 1 == 0 else _scaled(length, scale) for length, scale in pairs
        ], scales or ()
    ratios = [size / length for size, length in zip(sizes, lengths, strict=True)]
    if policy == "stretch":
        return sizes, ratios
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [math.floor(length * scale + 0.5) for length in lengths], [scale] * len(lengths)


def tables_of(node: Node, shape: Shape, arguments: Sequence[Sequence[Any] | None]) -> list[Taps] | None:
    """Returns a table for each axis that changes, or None for what only the reference implementation can do."""
    given: dict[str, Any] = _DEFAULTS | dict(node.attributes)
    is_old = node.opset < 11  # it then had only scales, and one way to place its outputs
    scales, sizes = ((*arguments, given["scales"])[0], None) if is_old else (*arguments, None, None, None)[1:3]
    transformation = "asymmetric" if is_old else given["coordinate_transformation_mode"]
    if transformation not in TRANSFORMATIONS or len(given) > len(_DEFAULTS) or 0 in shape:
        return None
    dims = tuple([range(len(shape))[axis] for axis in given["axes"] or range(len(shape))])
    if len(set(dims)) < len(dims):
        raise ValueError(f"the axes {given['axes']} repeat one")
    lengths, tables = [shape[dim] for dim in dims], []
    sizes, scales = _sizes_and_scales(lengths, sizes, scales, given["keep_aspect_ratio_policy"])
    if 0 in within_limit(with_sizes(shape, dims, sizes)):
        return None
    for dim, length, outputs, scale in zip(dims, lengths, sizes, scales, strict=True):
        if outputs == length and scale == 1:
            continue
        if outputs > _LONGEST_AXIS:
            raise ValueError(f"it gives {outputs} elements along an axis, past the limit of {_LONGEST_AXIS}")
        nearest = ("floor" if scale > 1 else "ceil") if is_old else given["nearest_mode"]
        options = given["cubic_coeff_a"], bool(given["exclude_outside"]), bool(given["antialias"])
        tables.append(
            resizing_taps(dim, length, outputs, scale, Resizing(given["mode"], transformation, nearest, *options))
        )
    return tables


def _resize(node: Node, x: Array, *arguments: Array | None, **_: object) -> Value:
    """Integers that have been interpolated are rounded, and kept within their type."""
    tables, y = tables_of(node, x.shape, [None if each is None else each.ravel().tolist() for each in arguments]), x
    if tables is None:
        return NotImplemented
    for dim, _outputs, terms, indices, weights in tables:
        if terms == 1:
            y = y.take(indices[0], dim)
        else:
            spread = weights.reshape(terms, -1, *[1] * (x.ndim - 1 - dim))
            y = np.add.reduce([y.take(index, dim) * weight for index, weight in zip(indices, spread, strict=True)])
    if x.dtype.kind in "iu" and y.dtype != x.dtype:
        y = np.rint(y).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.astype(x.dtype, copy=False)


LINES: dict[str, Callable[..., Value]] = {"Resize": _resize, "Upsample": _resize}
