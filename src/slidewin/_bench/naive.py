"""Plain NumPy answers in float64. They check results on NumPy arrays, for which PyTorch need not be installed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from slidewin._bench.case import Case, Shape
from slidewin._bench.trial import Array

_EPS, _MOMENTUM = 1e-5, 0.1  # the norms' defaults
_ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "relu6": lambda y: np.clip(y, 0, 6),
    "hardswish": lambda y: y * np.clip(y + 3, 0, 6) / 6,
    "silu": lambda y: y / (1 + np.exp(-y)),
    "gelu": lambda y: y * np.vectorize(math.erfc)(-y / math.sqrt(2)) / 2,
}


def naive(case: Case, *operands: Array, **statistics: Array) -> Array:
    """Returns the result of the call. A batch norm in training updates `statistics` in place."""
    compute = {"pooling": _pool, "convolution": _conv, "norm": _norm, "shuffle": _shuffle}[case.family]
    return _ACTIVATIONS[case.activation](compute(case, *operands, **statistics))  # type: ignore[operator]


def _norm(case: Case, x: Array, weight: Array, bias: Array, **statistics: Array) -> Array:
    batch, channels = case.shape[:2]
    rows = x.reshape(batch, case.num_groups or channels, -1)
    if case.op == "group_norm":
        mean, variance = rows.mean(axis=2), rows.var(axis=2)
    else:
        mean, variance = running_mean, running_var = statistics["running_mean"], statistics["running_var"]
        if case.training:
            mean, variance = rows.mean(axis=(0, 2)), rows.var(axis=(0, 2))
            running_mean += _MOMENTUM * (mean - running_mean)
            running_var += _MOMENTUM * (rows.var(axis=(0, 2), ddof=1) - running_var)
    normal = (rows - mean[..., None]) / np.sqrt(variance[..., None] + _EPS)
    return (normal.reshape(batch, channels, -1) * weight[:, None] + bias[:, None]).reshape(case.shape)


def _shuffle(case: Case, x: Array) -> Array:
    batch, factor = len(x), case.factor
    if case.op == "channel_shuffle":
        moved = x.reshape(batch, case.groups, x.shape[1] // case.groups, -1).swapaxes(1, 2)
    elif case.op == "pixel_shuffle":
        moved = np.einsum("ncijhw->nchiwj", x.reshape(batch, -1, factor, factor, *x.shape[2:]))
    else:
        height, width = case.out_shape[2:]
        moved = np.einsum("nchiwj->ncijhw", x.reshape(batch, -1, height, factor, width, factor))
    return moved.reshape(case.out_shape)


def _pool(case: Case, x: Array, indices: Array = None) -> Array:
    if case.op == "max_unpool":
        planes = np.zeros((*x.shape[:2], math.prod(case.kernel)))
        np.put_along_axis(planes, indices.reshape(*x.shape[:2], -1), x.reshape(*x.shape[:2], -1), axis=2)
        return planes.reshape(case.out_shape)
    if case.reduction == "avg":
        counted = _padded(case, np.ones_like(x[:1, :1]), case.count_include_pad, beyond=0)
        return _reduce(case, np.add, _padded(case, x, 0)) / _reduce(case, np.add, counted)
    if case.reduction == "lp":
        sizes = _padded(case, np.abs(x), 0)
        if case.p == math.inf:
            return _reduce(case, np.maximum, sizes)
        return _reduce(case, np.add, sizes**case.p) ** (1 / case.p)
    combine, fill = (np.maximum, -np.inf) if case.reduction == "max" else (np.minimum, np.inf)
    y = _reduce(case, combine, _padded(case, x, fill))
    if not case.return_indices:
        return y
    places = np.arange(x[0, 0].size).reshape(1, 1, *x.shape[2:])
    value_taps = _taps(case, _padded(case, x, np.nan), y.shape)
    first = np.array(-1)
    for values, place in zip(value_taps, _taps(case, _padded(case, places, -1), y.shape), strict=True):
        first = np.where((first < 0) & (values == y), place, first)
    return y, first


def _reduce(case: Case, combine: np.ufunc, padded: Array) -> Array:
    """Combines the taps of every window, along one axis after another."""
    for axis in range(case.rank):
        rows = np.moveaxis(padded, 2 + axis, -1)
        length, outputs = case.shape[2 + axis], case.out_shape[2 + axis]
        if case.slides:
            rows = _reduce_sliding(case, combine, rows, axis)
        else:
            spans = [slice(at * length // outputs, math.ceil((at + 1) * length / outputs)) for at in range(outputs)]
            rows = np.stack([combine.reduce(rows[..., span], axis=-1) for span in spans], axis=-1)
        padded = np.moveaxis(rows, -1, 2 + axis)
    return padded


def _reduce_sliding(case: Case, combine: np.ufunc, runs: Array, axis: int) -> Array:
    """Takes a window as a run of 2^bit taps for each set bit of its size, so that a long one needs few passes."""
    size, y = case.kernel[axis], None
    for bit in range(size.bit_length()):
        if bit:
            shift = case.dilation[axis] << (bit - 1)
            runs = combine(runs[..., :-shift], runs[..., shift:])
        if size >> bit & 1:
            run = runs[..., _under_tap(case, case.out_shape, axis, size % (1 << bit))]
            y = run if y is None else combine(y, run)
    return y


def _conv(case: Case, x: Array, weight: Array, bias: Array = None) -> Array:
    """Takes a matrix product over the channels, for each tap and group."""
    by_tap = weight.reshape(case.groups, -1, weight.shape[1], math.prod(case.kernel))
    matrices = np.ascontiguousarray(np.moveaxis(by_tap, -1, 0))
    by_group = (len(x), case.groups, x.shape[1] // case.groups, -1)
    y = np.zeros(case.out_shape)
    if case.transposed:
        padded, rows = _padded(case, y, 0), x.reshape(by_group)
        for targets, matrix in zip(_taps(case, padded, x.shape), matrices, strict=True):
            targets += (matrix.swapaxes(1, 2) @ rows).reshape(targets.shape)
        y = padded[(..., *(slice(side, side + size) for side, size in zip(case.padding, y.shape[2:], strict=True)))]
    else:
        for values, matrix in zip(_taps(case, _padded(case, x, 0), y.shape), matrices, strict=True):
            y += (matrix @ values.reshape(by_group)).reshape(y.shape)
    return y if bias is None else y + bias.reshape(-1, *(1,) * case.rank)


def _padded(case: Case, x: Array, fill: float, beyond: float | None = None) -> Array:
    """Adds the padding, and after it what `ceil_mode` may read. That holds `beyond`, which is `fill` by default."""
    x = np.pad(x, [(0, 0), (0, 0), *((side, side) for side in case.padding)], constant_values=fill)
    overhangs = [(0, stride * case.ceil_mode) for stride in case.stride]
    return np.pad(x, [(0, 0), (0, 0), *overhangs], constant_values=fill if beyond is None else beyond)


def _taps(case: Case, padded: Array, windows: Shape) -> Iterator[Array]:
    """Yields a view of what lies under each tap, in row-major order. `windows` is the shape of such a view."""
    for taps in itertools.product(*map(range, case.kernel)):
        yield padded[(..., *(_under_tap(case, windows, axis, tap) for axis, tap in enumerate(taps)))]


def _under_tap(case: Case, windows: Shape, axis: int, tap: int) -> slice:
    start, stride = tap * case.dilation[axis], case.stride[axis]
    return slice(start, start + (windows[2 + axis] - 1) * stride + 1, stride)
