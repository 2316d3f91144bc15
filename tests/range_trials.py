"""Pools of values near the ends of their type's range, against a reference that scales each window by itself."""

import ml_dtypes
import numpy as np

import accuracy
import geometry
import option_reference
import slidewin

WIDE_FLOATS = ("bfloat16", "float32", "float64")


def extreme_values(rng, shape, dtype, share_of_nan=0.0):
    """Stretches of ordinary values, zeros, the largest of each sign, and values whose squares leave the range."""
    info, size = ml_dtypes.finfo(geometry.dtype_of(dtype)), int(np.prod(shape))
    largest, least = float(info.max), float(info.smallest_normal)
    scales = np.array([1, 0, -largest, largest, largest / 64, largest**0.6, least**0.55, least * 1024, 1e-4])
    stretch = geometry.pick(rng, (1, 5, size // 12 + 1, size // 3 + 1))
    chosen = np.repeat(rng.choice(scales, size // stretch + 1), stretch)[:size]
    x = chosen * np.where(rng.random(size) < 0.5, 1, rng.uniform(-0.3, 1, size))
    x[rng.random(size) < share_of_nan] = np.nan
    return x.reshape(shape).astype(geometry.dtype_of(dtype))


def _scaled_norms(taps, p):
    """Each window's magnitudes over their largest, that largest, and the norm of those ratios."""
    largest = abs(taps).max(-1, keepdims=True)
    ratios = abs(taps) / np.where(largest > 0, largest, 1)
    return ratios, largest, (ratios**p).sum(-1, keepdims=True) ** (1 / p)


@np.errstate(all="ignore")
def check(name, x, options, y):
    pooled = option_reference.Pooled("avg_pool" if "avg" in name else name, x, options)
    terms, result = pooled.terms.astype(np.float64), pooled.window.result
    roundings = terms.shape[-1] + 6
    if name == "lp_pool":
        p = options.get("p", 2)
        _, largest, relative = _scaled_norms(terms, p)
        exact = magnitude = (largest * relative)[..., 0]
        roundings = (roundings + _logarithm_roundings(x, p)) / min(p, 1)
    else:
        unit = np.where(abs(terms).max(-1) > 1, 2.0**40, 1)
        scaled = terms / unit[..., None]
        exact = np.where(pooled.is_missing, np.nan, scaled.sum(-1) / pooled.divisors * unit)
        magnitude = np.minimum(abs(scaled).sum(-1) / abs(pooled.divisors) * unit, np.finfo(float).max)
    _assert_close(y, result(exact), result(magnitude), roundings)


@np.errstate(all="ignore")
def check_norm_gradient(x, options, dy, dx, negligible=0):
    """A gradient below `negligible` is allowed the error of one of that size."""
    pooled, p = option_reference.Pooled("lp_pool", x, options), options.get("p", 2)
    taps, shares = pooled.terms.astype(np.float64), pooled.window.per_output(geometry.to_array(dy).astype(np.float64))
    _, largest, relative = _scaled_norms(taps, p)
    logarithms = np.log(abs(taps)) - np.log(largest) - np.log(relative)
    slopes = np.where(taps == 0, 0, np.sign(taps) * np.exp(logarithms * (p - 1)) * shares)
    exact, magnitude = (pooled.padded.folded(pooled.window.scatter(each)) for each in (slopes, abs(slopes)))
    roundings = (abs(p - 1) + 1) * (taps.shape[-1] + 6 + _logarithm_roundings(x, 3)) / min(p, 1)
    _assert_close(dx, exact, np.maximum(magnitude, negligible), roundings)


def _logarithm_roundings(x, p):
    """A power that is the exponential of a logarithm loses a unit in float64's last place for each unit of that."""
    return 1500 if x.dtype == np.float64 and p not in (1, 2) else accuracy.ELEMENTARY


def _assert_close(actual, exact, magnitude, roundings):
    """Results that are within rounding of overflowing may do so or not, and each term may lose a last denormal."""
    actual = geometry.to_array(actual)
    info = ml_dtypes.finfo(actual.dtype)
    is_borderline = abs(abs(exact) / float(info.max) - 1) < roundings * 2.0**-24
    is_borderline &= abs(exact) != float(info.max)
    is_borderline |= np.isinf(exact) & (abs(actual) == info.max) & (actual.dtype == np.float64)  # as may the reference
    exact = np.where(is_borderline & np.isinf(actual + exact), actual.astype(np.float64), exact)
    least = float(np.finfo(np.float64 if actual.dtype == np.float64 else np.float32).smallest_normal)
    accuracy.assert_rounded(actual, exact, np.maximum(magnitude, least), roundings)


def pool(rng, name, shape, options, dtype, layout="dense", convert=lambda x: x):
    x = extreme_values(rng, shape, dtype, 0.05 if options.get("skipna") else 0)
    x = geometry.arranged(rng, x, layout)
    check(name, x, options, getattr(slidewin, name)(convert(x), **options))


def norm_gradient(rng, shape, options, dtype, convert=geometry.to_tensor, create_graph=False):
    """For up to 9 taps. Standard operators multiply a slope by its window's scale, which may underflow in float64."""
    import torch

    x = extreme_values(rng, shape, dtype)
    x = (x / 32).astype(x.dtype)  # so that every norm is in range
    leaf = convert(x).requires_grad_()
    y = slidewin.lp_pool(leaf, **options)
    dy = convert(rng.uniform(-1, 1, y.shape).astype(x.dtype))
    (dx,) = torch.autograd.grad(y, leaf, dy, create_graph=create_graph)
    check_norm_gradient(x, options, dy, dx.detach(), negligible=create_graph and dtype == "float64")
