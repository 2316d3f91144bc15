"""The linear filters sum floats in float64 and round each axis to the result's type, as SciPy does."""

import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import scipy.ndimage

import accuracy
import geometry
from filter_trials import assert_rounded_once, axis_by_axis, bell, windows_of
from ndimage.calls import MODES
from slidewin import ndimage

SOBEL = np.outer([-1, 0, 1], [1, 2, 1])
LOWEST = np.finfo(np.float32).min
NARROW = ("float32", "float16", "bfloat16")
AVERAGES = [
    ("gaussian_filter", {"sigma": 2.9}),
    ("gaussian_filter", {"sigma": 11}),
    ("gaussian_filter1d", {"sigma": 1.3, "axis": 0}),
    ("uniform_filter", {"size": 3}),
    ("uniform_filter", {"size": (13, 49)}),
    ("uniform_filter", {"size": (101, 301)}),
    ("uniform_filter1d", {"size": 7}),
    ("correlate", {"weights": np.full((5, 7), 1 / 35)}),
    ("convolve", {"weights": np.full((3, 3), 1 / 9)}),
    ("correlate1d", {"weights": [0.1, 0.2, 0.3, 0.4]}),
    ("convolve1d", {"weights": [0.3, 0.4, 0.3], "axis": 0}),
]
"""Calls whose weights add up to 1."""


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", NARROW)
def test_a_flat_area_stays_flat(dtype, mode):
    for level in (1, 1234.567, ml_dtypes.finfo(geometry.dtype_of(dtype)).min):
        x = np.full((40, 70), level, geometry.dtype_of(dtype))
        for name, options in AVERAGES:
            y = getattr(ndimage, name)(x, mode=mode, cval=float(x[0, 0]), **options)
            accuracy.assert_exact(y, x, x.dtype)


@pytest.mark.parametrize("dtype", NARROW)
def test_sobel_of_a_flat_area_is_zero(dtype):
    x = np.full((9, 9), 372.1, geometry.dtype_of(dtype))
    for function in (ndimage.correlate, ndimage.convolve):
        accuracy.assert_exact(function(x, SOBEL), np.zeros_like(x), x.dtype)
    accuracy.assert_exact(ndimage.gaussian_filter(x, 2.9, order=(0, 1)), np.zeros_like(x), x.dtype)


@pytest.mark.parametrize(("dtype", "output"), [("float32", "f4"), ("float64", "f8"), ("int32", "f4")])
def test_opposite_weights_cancel_on_a_flat_area(dtype, output):
    """A multiply-add would leave the rounding error of the first product."""
    x = np.full((9, 70), 372.1).astype(dtype)
    zeros = np.zeros(x.shape)
    accuracy.assert_exact(ndimage.correlate(x, [[-0.1, 0, 0.1]], output), zeros, output)
    accuracy.assert_exact(ndimage.convolve(x, [[1 / 3, 0], [0, -1 / 3]], output), zeros, output)
    for weights in ([-0.7, 0.7], [0.1, -0.2, 0.1], [-0.3, 0, 0.3]):
        accuracy.assert_exact(ndimage.correlate1d(x, weights, output=output), zeros, output)


@pytest.mark.parametrize("is_lazy", [False, True], ids=["numpy", "dask"])
def test_a_no_data_marker_stays_finite_and_in_its_windows(is_lazy):
    x = np.full((60, 90), 5, np.float32)
    x[20:45, 30:60] = LOWEST
    given = da.from_array(x, (25, 40)) if is_lazy else x
    for y, weights in [
        (ndimage.uniform_filter(given, 11), np.full(11, 1 / 11)),
        (ndimage.gaussian_filter(given, 2), bell(2)),
    ]:
        y = np.asarray(y)
        taps = windows_of(x, (len(weights), len(weights)))
        is_flat = taps.min((2, 3)) == taps.max((2, 3))
        accuracy.assert_exact(y[is_flat], x[is_flat])
        assert_rounded_once(y, axis_by_axis(x, [weights, weights], np.float32))
    edges = ndimage.correlate(given, SOBEL / 4)
    assert_rounded_once(np.asarray(edges), (windows_of(x.astype(float), (3, 3)) * SOBEL / 4).sum((2, 3)))


@pytest.mark.parametrize("seed", geometry.seeds(2))
@pytest.mark.parametrize("dtype", [*NARROW, "uint8", "int16", "int32"])
def test_each_axis_is_rounded_once(dtype, seed, any_plan):
    rng = geometry.generator("rounded axes", dtype, seed)
    shape = geometry.between(rng, 1, 30), geometry.pick(rng, geometry.LANE_EDGES), geometry.pick(rng, (1, 1, 2, 3, 5))
    x = geometry.arranged(rng, geometry.values(rng, shape, dtype), geometry.pick(rng, ("dense", "dense", "permuted")))
    result = geometry.dtype_of(dtype if dtype in NARROW else "float32")
    mode, cval = geometry.pick(rng, [*MODES, "constant"]), geometry.pick(rng, (0, 3, 0.1))
    sigmas, sizes = rng.uniform(0.5, 9, 2), 2 * rng.integers(1, 20, 2) + 1
    for function, argument, lines in [
        (ndimage.gaussian_filter, sigmas, list(map(bell, sigmas))),
        (ndimage.uniform_filter, sizes, [np.ones(size) for size in sizes]),
    ]:
        y = function(x, argument, output=result, mode=mode, cval=cval, axes=(0, 1))
        assert_rounded_once(y, axis_by_axis(x, lines, result, MODES[mode], cval))


@pytest.mark.parametrize("size", [3, 6, 10, 49, 98])
@pytest.mark.parametrize("dtype", ["float32", "uint8", "uint16"])
def test_a_mean_is_the_nearest_float(dtype, size):
    """The sums are exact, and with an even size many quotients lie midway between two floats."""
    rng = geometry.generator(dtype, size)
    x = rng.uniform(1, 2, 5000).astype(dtype) if dtype == "float32" else geometry.values(rng, (5000,), dtype)
    means = windows_of(x.astype(float), (size,)).sum(1) / size
    accuracy.assert_exact(ndimage.uniform_filter(x, size, np.float32), means.astype(np.float32), np.float32)


@pytest.mark.parametrize("weights", [SOBEL, SOBEL / 8, SOBEL * 1001, SOBEL + 0.1], ids=["1", "1/8", "1001", "tenths"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16"])
def test_integers_give_the_nearest_float(dtype, weights):
    """Some of these sums are exact in float32, and the others need float64."""
    x = geometry.values(geometry.generator(dtype), (20, 70), dtype)
    y = ndimage.correlate(x, weights, np.float32)
    assert_rounded_once(y, (windows_of(x.astype(float), (3, 3)) * weights).sum((2, 3)))
    assert_rounded_once(y, scipy.ndimage.correlate(x, weights, np.float64))


@pytest.mark.parametrize("size", [2, 3, 16, 49])
def test_an_infinity_keeps_its_sign_in_a_mean(size):
    x = np.zeros((2, 200), np.float32)
    x[:, 100] = np.inf, -np.inf
    expected = windows_of(x, (1, size)).sum((2, 3))
    accuracy.assert_exact(ndimage.uniform_filter1d(x, size), expected, np.float32)
