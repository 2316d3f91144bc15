"""Compares results, as arrays or tensors, with the reference.

Selections and integer averages must be exact. A sum of n terms, in any order, may be off by n roundings of the
accumulator times the sum of the terms' magnitudes, and then by one rounding to the result's dtype.
"""

import math

import ml_dtypes
import numpy as np

import reference
from geometry import to_array
from norm_reference import Norm

ELEMENTARY = 8
"""The roundings allowed for one exp, log or pow of an argument of modest size."""


def assert_exact(actual, expected, dtype=None):
    """Equal shapes and values. All NaNs are alike, and so are both zeros."""
    actual, expected = to_array(actual), to_array(expected)
    assert actual.shape == expected.shape
    assert dtype is None or actual.dtype == np.dtype(dtype).newbyteorder("=")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(reference.widened(actual), reference.widened(expected))


def assert_same_bits(actual, expected):
    actual, expected = to_array(actual), to_array(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}"))


@np.errstate(all="ignore")
def assert_rounded(actual, exact, magnitude, roundings, dtype=None):
    """`actual` is `exact`, give or take `roundings` of the accumulator at `magnitude` and one of its own dtype."""
    actual = to_array(actual)
    assert actual.shape == exact.shape
    assert dtype is None or actual.dtype == np.dtype(dtype).newbyteorder("=")
    info = ml_dtypes.finfo(actual.dtype)
    # In float64 the reference rounds as much as the kernel does.
    unit = 2 * 2.0**-53 if actual.dtype == np.float64 else 2.0**-24
    slack = roundings * unit * abs(magnitude)
    bound = slack + float(info.eps) / 2 * (abs(exact) + slack) + float(info.smallest_subnormal)
    found, nearest = actual.astype(np.float64), exact.astype(actual.dtype).astype(np.float64)
    right = (found == nearest) | (np.isnan(found) & np.isnan(exact))
    right |= np.isfinite(exact) & np.isfinite(found) & (abs(found - exact) <= bound)
    if not right.all():
        at = tuple(np.argwhere(~right)[0].tolist())
        count = f"{np.count_nonzero(~right)} of {right.size} elements are wrong"
        raise AssertionError(f"{count}; at {at}: {found[at]!r} for {exact[at]!r}, allowing {bound[at]:.3g}")


def _magnitudes(*arrays):
    return [None if array is None else abs(reference.widened(array)) for array in arrays]


def _taps(shape, options):
    return reference.windows(shape, **options).table.shape[1]


def _readers(shape, options):
    """The most windows that hold any one element."""
    window = reference.windows(shape, **options)
    return np.bincount(window.table[window.real], minlength=1).max()


def _norm_roundings(taps, p):
    """The p-th root divides the sum's relative error by p."""
    return (taps + ELEMENTARY) / min(p, 1) + ELEMENTARY


def check_pool(name, x, options, y, indices=None):
    x = to_array(x)
    exact = reference.pool(name, x, **options)
    if indices is not None:
        assert_exact(indices, reference.indices(name, x, **options), np.int64)
    if name == "lp_pool" and options.get("p") != math.inf:
        assert_rounded(y, exact, exact, _norm_roundings(_taps(x.shape, options), options.get("p", 2)), x.dtype)
    elif "avg" in name and reference.is_float(x.dtype):
        # One division, or a reciprocal and a product, for each of three axes.
        assert_rounded(y, exact, reference.pool(name, *_magnitudes(x), **options), _taps(x.shape, options) + 6, x.dtype)
    else:
        assert_exact(y, exact, x.dtype)


def check_pool_backward(name, x, options, dy, dx):
    x, dy = to_array(x), to_array(dy)
    roundings, p = _readers(x.shape, options) + 6, options.get("p", 2)
    if name == "lp_pool" and p != math.inf:
        roundings += abs(p - 1) * _norm_roundings(_taps(x.shape, options), p) + 2 * ELEMENTARY
    magnitude = reference.pool_backward(name, x, *_magnitudes(dy), **options)
    assert_rounded(dx, reference.pool_backward(name, x, dy, **options), magnitude, roundings, x.dtype)


def _channels(array, weight, options):
    axis = options.get("channel_axis")
    return array.shape[1 - weight.ndim if axis is None else axis]


def check_conv(x, weight, bias, options, y):
    x, weight, bias = (None if array is None else to_array(array) for array in (x, weight, bias))
    magnitude = reference.conv(*_magnitudes(x, weight, bias), **{**options, "activation": None})
    roundings = weight.size // _channels(magnitude, weight, options) + 2
    if options.get("activation"):
        roundings = 1.5 * roundings + ELEMENTARY  # no activation is steeper than 1.5
    assert_rounded(y, reference.conv(x, weight, bias, **options), magnitude, roundings, x.dtype)


def check_conv_backward(x, weight, bias, options, dy, dx=None, dweight=None, dbias=None):
    """With an activation, use `geometry.coarse_values`: its input is then exact, and on the right side of a corner."""
    x, weight, bias, dy = (None if array is None else to_array(array) for array in (x, weight, bias, dy))
    exact = reference.conv_backward(x, weight, bias, dy, **options)
    magnitudes = reference.conv_backward(*_magnitudes(x, weight, bias, dy), **{**options, "activation": None})
    filtered = x if "output_padding" in options else dy
    terms = (weight.size // _channels(x, weight, options), filtered.size // len(weight), dy.size // len(exact[2]))
    for actual, wanted, magnitude, count in zip((dx, dweight, dbias), exact, magnitudes, terms, strict=True):
        if actual is not None:
            roundings = 1.5 * (count + 2 * ELEMENTARY) if options.get("activation") else count + 1
            assert_rounded(actual, wanted, magnitude, roundings, x.dtype)


def norm_of(operands, options):
    """The reference for a norm of these arrays or tensors, which are given by name."""
    with np.errstate(all="ignore"):
        return Norm(**{name: to_array(operand) for name, operand in operands.items()}, **options)


def _check_normalised(norm, actual, wanted, dtype):
    """Statistics are as good as float64's, so only a float64 result may be worse for a longer sum."""
    roundings = 8 + (ELEMENTARY if norm.activation else 0)
    if dtype == np.float64:
        roundings += math.sqrt(math.prod(norm.shape)) / 4
    assert_rounded(actual, *wanted, roundings, dtype)


def check_norm(operands, options, y, updated=None):
    """`operands` are as they were before the call, and `updated` holds the running statistics after it."""
    norm = norm_of(operands, options)
    _check_normalised(norm, y, norm.result(), to_array(operands["x"]).dtype)
    if updated is None or "running_mean" not in operands:
        return
    for name, wanted in zip(("running_mean", "running_var"), norm.running_statistics(), strict=True):
        if options.get("training"):
            _check_normalised(norm, updated[name], wanted, to_array(operands[name]).dtype)
        else:
            assert_same_bits(updated[name], operands[name])


def check_norm_backward(operands, options, dy, gradients):
    """`gradients` are given by their operands' names."""
    norm = norm_of(operands, options)
    for name, wanted in zip(("x", "weight", "bias"), norm.gradients(to_array(dy)), strict=True):
        if name in gradients:
            _check_normalised(norm, gradients[name], wanted, to_array(operands[name]).dtype)
