"""Medians, quantiles, variances and deviations by their definitions, and a call of each of their kernels."""

from fractions import Fraction

import ml_dtypes
import numpy as np

import accuracy
import geometry
import option_reference
import reference
import slidewin
from filter_trials import windows_of
from slidewin import ndimage

NAMES = "median_pool", "quantile_pool", "var_pool", "std_pool"


def random_call(rng, name, dtype, elements=2000):
    shape, options = option_reference.random_call(rng, "sum_pool", dtype, elements)
    if rng.random() < 0.3:
        options = {key: value for key, value in options.items() if not key.startswith("pad_")}
    if name == "quantile_pool":
        options["q"] = geometry.pick(rng, (0, 1, 0.25, 0.5, rng.random(), rng.random()))
    if name in ("var_pool", "std_pool"):
        options["ddof"] = geometry.pick(rng, (0, 0, 1, 2.5))
        if options.get("dtype") not in geometry.FLOATS:
            options.pop("dtype", None)
    return shape, options


@np.errstate(all="ignore")
def check(name, x, options, y):
    """Holds `y` to the statistic of each window's values, in extended precision or in fractions."""
    options = dict(options)
    q, ddof, is_spread = options.pop("q", 0.5), options.pop("ddof", 0), name in ("var_pool", "std_pool")
    if is_spread and not reference.is_float(x.dtype):
        options.setdefault("dtype", "float64")
    pooled = option_reference.Pooled(name, x, options)
    count, result, dtype = pooled.counted.sum(-1), pooled.window.result, pooled.dtype
    is_missing = pooled.is_missing | (count == 0)
    if not reference.is_float(dtype):
        accuracy.assert_exact(y, result(_integer_quantiles(pooled, count, q)), dtype)
        return
    values = np.where(pooled.counted, pooled.taps.astype(np.float64), np.nan)
    if is_spread:
        exact = _variances(values, pooled.counted, count - ddof, options.get("skipna") and reference.is_float(x.dtype))
        exact, magnitude = np.sqrt(exact) if name == "std_pool" else exact, 0
    else:
        exact, magnitude = _quantiles(values, count, q)
        is_missing |= (pooled.counted & np.isnan(values)).any(-1)
    exact = result(np.where(is_missing, np.nan, exact).astype(np.float64))
    _assert_rounded_once(y, exact, result(magnitude + np.zeros(count.shape)), dtype)


def _variances(values, counted, freedom, skips_nan):
    largest = np.where(counted, values, -np.inf).max(-1, keepdims=True)
    distances = np.where(counted, values.astype(np.longdouble) - largest, 0)
    deviations = np.where(counted, distances - distances.sum(-1, keepdims=True) / counted.sum(-1, keepdims=True), 0)
    return np.where((freedom <= 0) & bool(skips_nan), np.nan, (deviations**2).sum(-1) / np.maximum(freedom, 0))


def _neighbours(ordered, count, q):
    position = np.maximum(count - 1, 0) * q
    ranks = [rounding(position).astype(int)[..., None] for rounding in (np.floor, np.ceil)]
    return *[np.take_along_axis(ordered, rank, -1)[..., 0] for rank in ranks], position % 1


def _quantiles(values, count, q):
    a, b, fraction = _neighbours(np.sort(values), count, q)
    return np.where(a == b, a, a * (1 - fraction) + b * fraction), np.where(a == b, 0, abs(a) + abs(b))


def _integer_quantiles(pooled, count, q):
    """Up to 32 bits, this rounds what NumPy gives in float64."""
    a, b, fraction = _neighbours(np.sort(np.where(pooled.counted, pooled.taps.astype(object), 2**65)), count, q)

    def between(a, b, fraction):
        if pooled.padded.x.itemsize < 8:
            return round(a + (b - a) * fraction if fraction < 0.5 else b - (b - a) * (1 - fraction))
        if fraction == 0.5:
            return round(Fraction(a + b, 2))
        return min(b, a - a % 2 + round(a % 2 + (b - a) * fraction))

    rounded = np.where(count > 0, np.frompyfunc(between, 3, 1)(a + 0, b + 0, fraction), 0)
    low, high = (0, 1) if pooled.dtype == bool else (np.iinfo(pooled.dtype).min, np.iinfo(pooled.dtype).max)
    return np.clip(rounded, low, high).astype(pooled.dtype)


def _assert_rounded_once(y, exact, magnitude, dtype):
    y = geometry.to_array(y)
    assert (y.dtype, y.shape) == (dtype, exact.shape)
    found, rounded, info = y.astype(np.float64), exact.astype(dtype).astype(np.float64), ml_dtypes.finfo(dtype)
    _, exponents = np.frexp(np.maximum(abs(exact), float(info.smallest_normal)))
    bound = np.ldexp(float(info.eps) / 4, exponents) + 1e-12 * abs(exact) + 1e-15 * magnitude
    is_right = np.where(np.isfinite(rounded), abs(found - exact) <= bound, (found == rounded) | np.isnan(found + exact))
    is_right &= (np.isnan(found) == np.isnan(exact)) & ((found == 0) | (exact != 0) | (magnitude > 0))
    assert is_right.all(), (np.argwhere(~is_right)[:3], found[~is_right][:3], exact[~is_right][:3])


def check_kernels(channels):
    """Runs the sorting network, the sliding window, the histogram, the spread and packed bits. Returns the pools."""
    rng = geometry.generator("statistics", channels)
    for name, dtype, size, options in [
        ("median_pool", "float32", (3, 3), {"pad_mode": "edge"}),
        ("median_pool", "float16", (2, 3), {"skipna": True}),
        ("quantile_pool", "float64", (7, 9), {"q": 0.3}),
        ("median_pool", "int8", (16, 17), {"pad_mode": "wrap"}),
        ("var_pool", "uint16", (3, 2), {"ddof": 1}),
        ("std_pool", "float32", (9, 30), {"skipna": True}),
    ]:
        x = geometry.hard_values(rng, (12, 70, channels), dtype)
        options |= {"kernel_size": size, "stride": (1, 1), "padding": ("same",) * 2, "dilation": (1, 1), "axes": (0, 1)}
        check(name, x, options, getattr(slidewin, name)(x, **options))
    expected = mask = rng.random((9, 70, channels)) < 0.02
    for _ in range(3):
        expected = windows_of(expected, (3, 3, 1), "constant").any((3, 4, 5))
    accuracy.assert_exact(ndimage.binary_dilation(mask, np.ones((3, 3, 1)), iterations=3), expected)
    return NAMES
