"""Rules for the operators that move, repeat or interpolate elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from slidewin._core import Buffer, opaque, views, with_sizes
from slidewin._core.window import integers
from slidewin._graph import shapes
from slidewin._graph.builder import UnsupportedError, require
from slidewin._graph.elementwise import constant
from slidewin._ops.resample import Taps, picking, repeating_edges
from slidewin.onnx._numpy.resize import tables_of
from slidewin.onnx._numpy.tensors import reshaped, sliced, split_sizes, within_limit
from slidewin.onnx._rules.table import Site, Sizes, dim_of, dims_of, rule_for

_MOST_TAPS = 256
"""A resize's kernel has every tap written out."""
_LONGEST_TABLE = 1 << 26


@rule_for("Reshape", arrays=1, integers="moved")
def _reshape(site: Site, x: Buffer, shape: Sizes, allowzero: int = 0) -> Buffer:
    return site.builder.reshape(x, reshaped(x.shape, shape, allowzero))


@rule_for("Flatten", integers="moved")
def _flatten(site: Site, x: Buffer, axis: int = 1) -> Buffer:
    dim = axis if axis == len(x.shape) else dim_of(x, axis)
    return site.builder.reshape(x, (math.prod(x.shape[:dim]), math.prod(x.shape[dim:])))


@rule_for("Squeeze", arrays=1, integers="moved")
def _squeeze(site: Site, x: Buffer, axes: Sizes | None = None) -> Buffer:
    dims = dims_of(x, axes or ())
    require(all([x.shape[dim] == 1 for dim in dims]))
    return shapes.squeeze(site.builder, x, dims or range(len(x.shape)))


@rule_for("Unsqueeze", arrays=1, integers="moved")
def _unsqueeze(site: Site, x: Buffer, axes: Sizes) -> Buffer:
    dims, sizes = dims_of(x, axes, extra=len(axes)), iter(x.shape)
    return site.builder.reshape(
        x, tuple([1 if dim in dims else next(sizes) for dim in range(len(x.shape) + len(dims))])
    )


@rule_for("Transpose", integers="moved")
def _transpose(site: Site, x: Buffer, perm: Sizes | None = None) -> Buffer:
    dims = range(len(x.shape))[::-1] if perm is None else dims_of(x, perm)
    require(len(dims) == len(x.shape))
    return views.permuted(x, dims)


@rule_for("Expand", arrays=1, integers="moved")
def _expand(site: Site, x: Buffer, shape: Sizes) -> Buffer:
    own, wanted = ((1,) * (max(len(shape), len(x.shape)) - len(each)) + tuple(each) for each in (x.shape, shape))
    return shapes.expand(x, tuple([old if new == 1 else new for old, new in zip(own, wanted, strict=True)]))


@rule_for("Tile", arrays=1, integers="moved")
def _tile(site: Site, x: Buffer, repeats: Sizes) -> Buffer:
    pairs = list(zip(repeats, x.shape, strict=True))
    shape = within_limit(tuple([count * size for count, size in pairs]))
    spaced = site.builder.reshape(x, tuple([each for size in x.shape for each in (1, size)]))
    return site.builder.reshape(shapes.expand(spaced, tuple([each for pair in pairs for each in pair])), shape)


@rule_for("Concat", integers="moved")
def _concat(site: Site, *parts: Buffer, axis: int) -> Buffer:
    require(all([(part.dtype, len(part.shape)) == (parts[0].dtype, len(parts[0].shape)) for part in parts]))
    return site.builder.concatenate(parts, dim_of(parts[0], axis))


@rule_for("Split", arrays=1, integers="moved")
def _split(site: Site, x: Buffer, split: Sizes | None = None, axis: int = 0, num_outputs: int = 0) -> list[Buffer]:
    dim = dim_of(x, axis)
    sizes = split_sizes(x.shape[dim], split, num_outputs or len(site.node.outputs))
    return [x.narrowed(dim, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]


@opaque
def _taken(length: int, start: int, end: int, step: int) -> tuple[int, int]:
    """Returns the first index of a slice, and how many it has."""
    taken = range(length)[sliced(length, start, end, step)]
    return taken.start, len(taken)


@opaque
def _backwards(dim: int, first: int, count: int, step: int) -> Taps:
    return picking(dim, first + np.arange(count, dtype=np.int64) * step)


@rule_for("Slice", arrays=1, integers="moved")
def _slice(
    site: Site, x: Buffer, starts: Sizes, ends: Sizes, axes: Sizes | None = None, steps: Sizes | None = None
) -> Buffer:
    dims = dims_of(x, range(len(starts)) if axes is None else axes)
    for dim, start, end, step in zip(dims, starts, ends, steps or [1] * len(starts), strict=True):
        first, count = _taken(x.shape[dim], start, end, step)
        require(count > 0, "a tensor is empty")
        if step > 0 or count == 1:
            x = x.narrowed(dim, first, count, step if count > 1 else 1)
        else:
            x = shapes.resample(site.builder, x, [_backwards(dim, first, count, step)])
    return x


@rule_for("Gather", arrays=1, integers="moved")
def _gather(site: Site, x: Buffer, indices: Sizes, axis: int = 0) -> Buffer:
    dim = dim_of(x, axis)
    length = x.shape[dim]
    require(indices and all([-length <= index < length for index in indices]), "an index is out of range")
    if len(indices) == 1:
        taken = x.narrowed(dim, indices[0] % length, 1)
    else:
        taken = shapes.resample(
            site.builder, x, [opaque(picking)(dim, integers([index % length for index in indices]))]
        )
    return site.builder.reshape(taken, (*x.shape[:dim], *(site.shapes[1] or ()), *x.shape[dim + 1 :]))


@rule_for("Pad", arrays=1, integers="moved")
def _pad(
    site: Site,
    x: Buffer,
    pads: Sizes,
    constant_value: Sequence[float] | None = None,
    axes: Sizes | None = None,
    mode: str = "constant",
    value: float = 0,
) -> Buffer:
    dims, zeros = tuple(dims_of(x, range(len(x.shape)) if axes is None else axes)), (0,) * len(x.shape)
    before, after = with_sizes(zeros, dims, pads[: len(dims)]), with_sizes(zeros, dims, pads[len(dims) :])
    within_limit(tuple(map(sum, zip(x.shape, before, after, strict=True))))
    if mode == "constant":
        require(x.dtype != "bool", "it pads a mask")
        return shapes.pad(site.builder, x, before, after, constant(constant_value[0] if constant_value else value))
    require(mode in ("reflect", "edge") and all([0 <= side < _LONGEST_TABLE for side in pads]), "it wraps or crops")
    sides = [(dim, x.shape[dim], before[dim], after[dim]) for dim in dims if before[dim] or after[dim]]
    return shapes.resample(site.builder, x, [repeating_edges(*each, mode == "reflect") for each in sides])


def _regrouped(site: Site, x: Buffer, factors: Sizes, order: Sizes, shape: Sizes) -> Buffer:
    split = site.builder.reshape(x, tuple(factors))
    return site.builder.reshape(views.permuted(split, order), tuple(shape))


@rule_for("DepthToSpace", integers="moved")
def _depth_to_space(site: Site, x: Buffer, blocksize: int, mode: str = "DCR") -> Buffer:
    (n, channels, h, w), b = x.shape, blocksize
    require(b > 0 and mode in ("DCR", "CRD"))
    c = channels // b**2
    if mode == "DCR":
        return _regrouped(site, x, (n, b, b, c, h, w), (0, 3, 4, 1, 5, 2), (n, c, h * b, w * b))
    return _regrouped(site, x, (n, c, b, b, h, w), (0, 1, 4, 2, 5, 3), (n, c, h * b, w * b))


@rule_for("SpaceToDepth", integers="moved")
def _space_to_depth(site: Site, x: Buffer, blocksize: int) -> Buffer:
    (n, c, height, width), b = x.shape, blocksize
    require(b > 0)
    h, w = height // b, width // b
    return _regrouped(site, x, (n, c, h, b, w, b), (0, 3, 5, 1, 2, 4), (n, c * b * b, h, w))


@rule_for("Resize", "Upsample", arrays=1, is_layer=True, integers="moved")
def _resize(site: Site, x: Buffer, *arguments: Sequence[float] | None, **attributes: object) -> Buffer:
    tables = tables_of(site.node, x.shape, arguments)
    if tables is None:
        raise UnsupportedError("it crops, or a tensor is empty")
    require(all([taps.terms <= _MOST_TAPS for taps in tables]), "it shrinks an axis very much")
    is_exact = attributes.get("mode", "nearest") == "nearest"
    require(is_exact or site.node.inputs[0] not in site.carried, "it interpolates integers")
    return shapes.resample(site.builder, x, tables)
