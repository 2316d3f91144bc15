"""Plain NumPy answers in float64, by which results on NumPy arrays are checked."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from slidewin._bench.cases import Case
from slidewin._core.window import Axis

_COMBINERS = {"max": (np.maximum, -np.inf), "min": (np.minimum, np.inf), "avg": (np.add, 0.0), "lp": (np.add, 0.0)}
_ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "relu6": lambda y: np.clip(y, 0, 6),
    "hardswish": lambda y: y * np.clip(y + 3, 0, 6) / 6,
    "silu": lambda y: y / (1 + np.exp(-y)),
}


def naive(case: Case, x: Any, *others: Any) -> Any:
    x = x.astype(np.float64)
    if case.is_conv:
        return _conv(case, x, *(other.astype(np.float64) for other in others))
    if case.op == "max_unpool":
        planes = np.zeros((*x.shape[:2], math.prod(case.kernel)))
        np.put_along_axis(planes, others[0].reshape(*x.shape[:2], -1), x.reshape(*x.shape[:2], -1), axis=2)
        return planes.reshape(case.out_shape)
    if case.op == "lp_pool" and case.p == math.inf:
        return np.maximum(_pool(case, "max", np.abs(x)), 0)
    if case.op == "lp_pool":
        return _pool(case, "lp", np.abs(x) ** case.p) ** (1 / case.p)
    y = _pool(case, case.reduction, x)
    return (y, _first_indices(case, x, y)) if case.return_indices else y


def _pool(case: Case, reduction: str, x: Any) -> Any:
    for dim, axis in enumerate(case.operation.window.axes, start=2):
        x = _reduce_rows(np.moveaxis(x, dim, -1), axis, *_COMBINERS[reduction])
        if reduction == "avg":
            x = x / axis.counted_taps(np.arange(axis.outputs), case.count_include_pad)
        x = np.moveaxis(x, -1, dim)
    return x


def _reduce_rows(x: Any, axis: Axis, combine: Any, fill: float) -> Any:
    if axis.adaptive:
        outputs = np.arange(axis.outputs)
        spans = zip(axis.starts(outputs), axis.real_taps(outputs)[1], strict=True)
        return np.stack([combine.reduce(x[..., start : start + size], axis=-1) for start, size in spans], axis=-1)
    # A window is a run of 2^bit taps for each set bit of its size, so that long ones take few passes.
    runs = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(axis.before, axis.overhang)], constant_values=fill)
    y: Any = fill
    for bit in range(axis.size.bit_length()):
        if bit:
            shift = axis.dilation << (bit - 1)
            runs = combine(runs[..., :-shift], runs[..., shift:])
        if axis.size >> bit & 1:
            y = combine(y, runs[..., _under_tap(axis, axis.size % (1 << bit))])
    return y


def _conv(case: Case, x: Any, weight: Any, bias: Any = None) -> Any:
    per_channel = (-1, *(1,) * case.rank)
    y = np.zeros(case.out_shape)
    taps = _taps(case, np.repeat(x, case.multiplier, axis=1), 0)
    for values, factors in zip(taps, weight.reshape(len(weight), -1).T, strict=True):
        y += values * factors.reshape(per_channel)
    return _ACTIVATIONS[case.activation](y if bias is None else y + bias.reshape(per_channel))


def _first_indices(case: Case, x: Any, y: Any) -> Any:
    places = np.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:])
    taps = zip(_taps(case, x, np.nan), _taps(case, places, -1), strict=True)
    return functools.reduce(lambda found, tap: np.where((found < 0) & (tap[0] == y), tap[1], found), taps, np.array(-1))


def _taps(case: Case, x: Any, fill: float) -> Iterator[Any]:
    """What each tap reads for every output, in row-major order of the taps."""
    axes = case.operation.window.axes
    padded: Any = np.pad(x, [(0, 0), (0, 0), *((axis.before, axis.overhang) for axis in axes)], constant_values=fill)
    for taps in itertools.product(*(range(axis.size) for axis in axes)):
        yield padded[(..., *map(_under_tap, axes, taps))]


def _under_tap(axis: Axis, tap: int) -> slice:
    return slice(tap * axis.dilation, tap * axis.dilation + (axis.outputs - 1) * axis.stride + 1, axis.stride)
