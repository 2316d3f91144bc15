"""Plain NumPy answers in float64, by which results on NumPy arrays are checked."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidewin._bench.cases import Case, ConvCase, NormCase, PoolCase, ShuffleCase, WindowCase
from slidewin._core import Axis

Floats = NDArray[np.float64]

_EPS, _MOMENTUM = 1e-5, 0.1  # the norms' defaults
_COMBINERS = {"max": (np.maximum, -np.inf), "min": (np.minimum, np.inf), "avg": (np.add, 0.0), "lp": (np.add, 0.0)}
_ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "relu6": lambda y: np.clip(y, 0, 6),
    "hardswish": lambda y: y * np.clip(y + 3, 0, 6) / 6,
    "silu": lambda y: y / (1 + np.exp(-y)),
    "gelu": lambda y: y * np.vectorize(math.erfc)(-y / math.sqrt(2)) / 2,
}


def naive(case: Case, x: Any, *others: Any, **statistics: Floats) -> Any:
    """The result of the call. A batch norm in training updates `statistics` in place."""
    x = x.astype(np.float64)
    if isinstance(case, NormCase):
        weight, bias = (other.astype(np.float64) for other in others)
        return _norm(case, x, weight, bias, statistics)
    if isinstance(case, ShuffleCase):
        return _shuffle(case, x)
    if isinstance(case, ConvCase):
        return _conv(case, x, *(other.astype(np.float64) for other in others))
    assert isinstance(case, PoolCase)
    return _pool(case, x, *others)


def _norm(case: NormCase, x: Floats, weight: Floats, bias: Floats, statistics: dict[str, Floats]) -> Floats:
    batch, channels = case.shape[:2]
    if case.op == "group_norm":
        rows = x.reshape(batch, case.num_groups, -1)
        mean, variance = rows.mean(axis=2), rows.var(axis=2)
    else:
        rows = x.reshape(batch, channels, -1)
        mean, variance = running_mean, running_var = statistics["running_mean"], statistics["running_var"]
        if case.training:
            mean, variance = rows.mean(axis=(0, 2)), rows.var(axis=(0, 2))
            running_mean += _MOMENTUM * (mean - running_mean)
            running_var += _MOMENTUM * (rows.var(axis=(0, 2), ddof=1) - running_var)
    normal = (rows - mean[..., None]) / np.sqrt(variance[..., None] + _EPS)
    y = normal.reshape(batch, channels, -1) * weight[:, None] + bias[:, None]
    return _ACTIVATIONS[case.activation](y).reshape(case.shape)


def _shuffle(case: ShuffleCase, x: Floats) -> Floats:
    (batch, channels, *spatial), factor = case.shape, case.factor
    if case.op == "channel_shuffle":
        moved = x.reshape(batch, factor, channels // factor, -1).swapaxes(1, 2)
    elif case.op == "pixel_shuffle":
        moved = np.einsum("ncijhw->nchiwj", x.reshape(batch, -1, factor, factor, *spatial))
    else:
        height, width = case.out_shape[2:]
        moved = np.einsum("nchiwj->ncijhw", x.reshape(batch, channels, height, factor, width, factor))
    return moved.reshape(case.out_shape)


def _pool(case: PoolCase, x: Floats, *others: Any) -> Any:
    if case.op == "max_unpool":
        planes = np.zeros((*x.shape[:2], math.prod(case.kernel)))
        np.put_along_axis(planes, others[0].reshape(*x.shape[:2], -1), x.reshape(*x.shape[:2], -1), axis=2)
        return planes.reshape(case.out_shape)
    if case.op == "lp_pool" and case.p == math.inf:
        return np.maximum(_reduce_windows(case, "max", np.abs(x)), 0)
    if case.op == "lp_pool":
        return _reduce_windows(case, "lp", np.abs(x) ** case.p) ** (1 / case.p)
    y = _reduce_windows(case, case.reduction, x)
    return (y, _first_indices(case, x, y)) if case.return_indices else y


def _reduce_windows(case: PoolCase, reduction: str, x: Any) -> Any:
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


def _conv(case: ConvCase, x: Floats, weight: Floats, bias: Floats | None = None) -> Any:
    """For each tap and group, a matrix product over the channels."""
    by_tap = weight.reshape(case.groups, -1, weight.shape[1], math.prod(case.kernel))
    matrices = np.ascontiguousarray(np.moveaxis(by_tap, -1, 0))
    by_group = (len(x), case.groups, case.inputs_per_group, -1)
    y = np.zeros(case.out_shape)
    if case.transposed:
        padded, rows = _padded(case, y, 0), x.reshape(by_group)
        for targets, matrix in zip(_taps(case, padded), matrices, strict=True):
            targets += (matrix.swapaxes(1, 2) @ rows).reshape(targets.shape)
        y = padded[(..., *(slice(axis.before, axis.before + axis.length) for axis in case.operation.window.axes))]
    else:
        for values, matrix in zip(_taps(case, _padded(case, x, 0)), matrices, strict=True):
            y += (matrix @ values.reshape(by_group)).reshape(y.shape)
    return _ACTIVATIONS[case.activation](y if bias is None else y + bias.reshape(-1, *(1,) * case.rank))


def _first_indices(case: PoolCase, x: Any, y: Any) -> Any:
    places = np.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:])
    taps = zip(_taps(case, _padded(case, x, np.nan)), _taps(case, _padded(case, places, -1)), strict=True)
    return functools.reduce(lambda found, tap: np.where((found < 0) & (tap[0] == y), tap[1], found), taps, np.array(-1))


def _padded(case: WindowCase, x: Any, fill: float) -> Any:
    sides = [(axis.before, axis.overhang) for axis in case.operation.window.axes]
    return np.pad(x, [(0, 0), (0, 0), *sides], constant_values=fill)


def _taps(case: WindowCase, padded: Any) -> Iterator[Any]:
    """A view of what lies under each tap in every window, in row-major order of the taps."""
    axes = case.operation.window.axes
    for taps in itertools.product(*(range(axis.size) for axis in axes)):
        yield padded[(..., *map(_under_tap, axes, taps))]


def _under_tap(axis: Axis, tap: int) -> slice:
    return slice(tap * axis.dilation, tap * axis.dilation + (axis.outputs - 1) * axis.stride + 1, axis.stride)
