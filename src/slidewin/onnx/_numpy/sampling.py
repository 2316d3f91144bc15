"""Sampling an image at places that a tensor gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from slidewin._ops.resample import cubic_filter
from slidewin.onnx._graph import Array, Node, Value

_SHARPNESS = -0.75
_Taps = list[tuple[Array, Array]]
"""Along one axis, each tap has an index and a weight for every place."""


def _taps_at(places: Array, mode: str) -> _Taps:
    if mode == "nearest":
        return [(np.rint(places), np.ones_like(places))]
    lower = np.floor(places)
    if "cubic" in mode:
        return [(lower + tap, cubic_filter(np.abs(lower + tap - places), _SHARPNESS)) for tap in (-1, 0, 1, 2)]
    return [(lower, lower + 1 - places), (lower + 1, places - lower)]


def _sampled(x: Array, taps_by_axis: Sequence[_Taps]) -> Array:
    """The places of each sample come first, and the channels last. All beyond the edges is 0."""
    (first, _), *_ = taps_by_axis[0]
    pixels = np.pad(np.moveaxis(x, 1, -1), [(0, 0), *[(1, 1)] * (x.ndim - 2), (0, 0)])
    samples = np.arange(len(x), dtype=np.int64).reshape(-1, *[1] * (first.ndim - 1))
    total = np.zeros((*first.shape, x.shape[1]), np.promote_types(x.dtype, first.dtype))
    for corner in product(*taps_by_axis):
        places, weights = zip(*corner, strict=True)
        indices = [
            np.fmax(np.fmin(each, n), -1).astype(np.int64) + 1 for each, n in zip(places, x.shape[2:], strict=True)
        ]
        total += pixels[(samples, *indices)] * np.asarray(math.prod(weights))[..., None]
    return total


def _folded(places: Array, length: int, padding_mode: str, align_corners: int) -> Array:
    """Moves the places that lie outside an axis to those that they repeat."""
    if padding_mode == "reflection":
        low, span = (0, max(1, length - 1)) if align_corners else (-0.5, length)
        places = low + span - np.abs((places - low) % (2 * span) - span)
    return places.clip(-3, length + 2) if padding_mode == "zeros" else places.clip(0, length - 1)


def _grid_sample(
    _: Node, x: Array, grid: Array, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    """The grid runs from -1 to 1. A cubic filter's taps are each folded by themselves."""
    taps_by_axis, grid = [], grid.astype(np.promote_types(grid.dtype, np.float32))
    for length, coordinates in zip(x.shape[2:], np.moveaxis(grid, -1, 0)[::-1], strict=True):
        places = (coordinates + 1) / 2 * (length - 1) if align_corners else ((coordinates + 1) * length - 1) / 2
        border = length, padding_mode, align_corners
        if "cubic" in mode:
            taps_by_axis.append([(_folded(index, *border), weight) for index, weight in _taps_at(places, mode)])
        else:
            taps_by_axis.append(_taps_at(_folded(places, *border), mode))
    return np.moveaxis(_sampled(x, taps_by_axis), -1, 1).astype(x.dtype, copy=False)


def _deform_conv(
    _: Node,
    x: Array,
    weight: Array,
    offsets: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    """Each tap samples x where its offsets say, and a matrix product does the rest."""
    (batch, channels, *lengths), sizes, outputs = x.shape, weight.shape[2:], offsets.shape[2:]
    rank, real, pixels = len(lengths), np.promote_types(x.dtype, np.float32), math.prod(outputs)
    images = x.astype(real, copy=False).reshape(batch * offset_group, channels // offset_group, *lengths)
    moves = offsets.astype(real).reshape(len(images), math.prod(sizes), rank, pixels)
    starts = np.indices(outputs).reshape(rank, pixels) * np.reshape(strides or [1] * rank, (rank, 1))
    filters = weight.astype(real).reshape(group, len(weight) // group, channels // group, math.prod(sizes))
    y = np.zeros((batch, group, len(weight) // group, pixels), real)
    for number, tap in enumerate(np.ndindex(*sizes)):
        shift = np.multiply(tap, dilations or 1) - (pads[:rank] or 0)
        places = moves[:, number] + (starts + shift[:, None]).astype(real)
        values = _sampled(images, [_taps_at(places[:, axis], "linear") for axis in range(rank)]).swapaxes(1, 2)
        if mask is not None:
            values = values * mask.reshape(len(images), math.prod(sizes), 1, pixels)[:, number]
        y += filters[..., number] @ values.reshape(batch, group, channels // group, pixels)
    y = y.reshape(batch, len(weight), pixels) + (0 if bias is None else bias[:, None])
    return y.reshape(batch, len(weight), *outputs).astype(x.dtype, copy=False)


LINES: dict[str, Callable[..., Value]] = {"GridSample": _grid_sample, "DeformConv": _deform_conv}
