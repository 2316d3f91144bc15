"""Large windows, and inputs that take many tiles, bands or tasks."""

import numpy as np
import pytest

import accuracy
import geometry
import reference
import slidewin
import trials

pytestmark = pytest.mark.slow

SAME = {"stride": 1, "padding": "same"}

# (N, C, *spatial) and a window.
LARGE_WINDOWS = {
    "rolling": ((1, 2, 2000), {"kernel_size": (301,), "stride": 1, "padding": "causal"}),
    "square": ((1, 2, 40, 45), {"kernel_size": (17, 16), **SAME}),
    "255-taps": ((1, 9, 18, 20), {"kernel_size": (15, 17), "stride": 1}),
    "256-taps": ((1, 9, 18, 20), {"kernel_size": (16, 16), "stride": 1}),
    "32768-taps": ((1, 2, 130, 258), {"kernel_size": (128, 256), "stride": 1}),
    "tall": ((1, 9, 100, 11), {"kernel_size": (40, 1), **SAME}),
    "strided-dilated": ((1, 3, 50, 70), {"kernel_size": (13, 20), "stride": (3, 2), "dilation": (2, 3), "padding": 9}),
    "blocks": ((1, 3, 130, 200), {"kernel_size": (32, 48), "ceil_mode": True}),
    "cube": ((1, 2, 11, 12, 13), {"kernel_size": (9, 6, 7), "stride": 1, "padding": 2}),
    "past-the-input": ((1, 9, 5, 6), {"kernel_size": (41, 33), **SAME}),
}
LARGE_INPUTS = {
    "plane": ((1, 1, 411, 523), {"kernel_size": (3, 3), "stride": 2, "padding": 1}),
    "image": ((1, 3, 150, 333), {"kernel_size": (3, 3), **SAME}),
    "wide": ((1, 1, 4, 40001), {"kernel_size": (2, 3), "stride": (1, 2)}),
    "narrow": ((1, 1, 30001, 3), {"kernel_size": (3, 2), **SAME}),
    "series": ((1, 1, 200003), {"kernel_size": (4,), **SAME}),
    "channels": ((1, 4099, 5, 6), {"kernel_size": (3, 3), "stride": 2, "padding": 1}),
    "batch": ((3001, 2, 4, 4), {"kernel_size": (2, 2), "stride": 2}),
    "volume": ((1, 2, 37, 41, 67), {"kernel_size": (3, 3, 3), "stride": 2, "padding": 1}),
    "dilation": ((1, 1, 150, 400), {"kernel_size": (3, 3), "dilation": (60, 170), **SAME}),
    "dilated-series": ((1, 2, 50000), {"kernel_size": (2,), "stride": 1, "dilation": 20000, "padding": "causal"}),
    "stride": ((1, 2, 300, 1000), {"kernel_size": (2, 3), "stride": (70, 97)}),
    "padding": ((1, 2, 5, 9), {"kernel_size": (2, 2), "stride": 1, "padding": ((70, 90), (300, 150))}),
}
LARGE = LARGE_WINDOWS | LARGE_INPUTS


def alternating_layout(*numbers):
    """Whether channels lie last. It flips with each number, so that two seeds cover both layouts of every case."""
    return sum(numbers) % 2 == 1


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("case", LARGE)
@pytest.mark.parametrize("seed", geometry.seeds(1))
def test_pools(name, case, seed):
    rng = geometry.generator(name, case, seed)
    channels_last = alternating_layout(list(LARGE).index(case), name == "max_pool", seed)
    shape, axes = geometry.in_layout(LARGE[case][0], channels_last)
    options = {**LARGE[case][1], "axes": axes}
    trials.pool(rng, name, shape, options, "float32", "dense", geometry.values)
    trials.pool_backward(rng, name, shape, options, "float32", "dense")


@pytest.mark.parametrize("case", LARGE)
@pytest.mark.parametrize("seed", geometry.seeds(1))
def test_other_pools_and_dtypes(case, seed):
    rng = geometry.generator(case, seed)
    name = geometry.pick(rng, ("max_pool", "min_pool", "avg_pool", "lp_pool"))
    shape, axes = geometry.in_layout(LARGE[case][0], geometry.pick(rng, (False, True)))
    trials.pool(rng, name, shape, {**LARGE[case][1], "axes": axes}, geometry.pick(rng, geometry.POOL_DTYPES[name][1:]))


@pytest.mark.parametrize("case", [case for case in LARGE if case != "blocks"])
@pytest.mark.parametrize("seed", geometry.seeds(1))
def test_convolution(case, seed):
    channels_last = alternating_layout(list(LARGE).index(case), seed)
    shape, options = LARGE[case][0], {**LARGE[case][1], "channel_axis": -1 if channels_last else None}
    weight_shape = (shape[1], 1, *options.pop("kernel_size"))
    shape, _ = geometry.in_layout(shape, channels_last)
    trials.conv_backward(geometry.generator(case, channels_last), shape, weight_shape, options, "float32", "dense")


@pytest.mark.parametrize("name", ["adaptive_max_pool", "adaptive_avg_pool"])
@pytest.mark.parametrize(
    ("shape", "output_size"),
    [
        ((1, 2, 301, 407), (7, 6)),
        ((1, 2, 301, 407), (1, 1)),
        ((2, 2051, 7, 7), (1, 1)),
        ((1, 2, 100003), (1000,)),
        ((1, 3, 9, 11), (150, 200)),
    ],
    ids=str,
)
def test_adaptive_pools(name, shape, output_size, channels_last):
    rng = geometry.generator(name, shape, output_size, channels_last)
    shape, axes = geometry.in_layout(shape, channels_last)
    trials.pool(rng, name, shape, {"output_size": output_size, "axes": axes}, "float32", "dense", geometry.values)
    trials.pool_backward(rng, name, shape, {"output_size": output_size, "axes": axes}, "float32", "dense")


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("size", [15, 63])
def test_image_filters(dtype, size):
    """Too many taps to gather at once, so the reference takes one axis at a time."""
    x = geometry.values(geometry.generator(dtype, size), (210, 300), dtype)

    def separably(name, array, **options):
        for axis in (0, 1):
            array = reference.pool(name, array, kernel_size=(size,), axes=axis, **SAME, **options)
        return array

    for name in ("max_pool", "min_pool"):
        accuracy.assert_exact(getattr(slidewin, name)(x, size, **SAME), separably(name, x), dtype)
    blurred, sums = slidewin.avg_pool(x, size, **SAME), separably("avg_pool", x.astype(float), divisor_override=1)
    if dtype == "uint8":
        accuracy.assert_exact(blurred, np.rint(sums / size**2), dtype)
    else:
        accuracy.assert_rounded(blurred, sums / size**2, separably("avg_pool", abs(x)), size**2, dtype)


def test_a_window_too_large_for_one_tile():
    x = geometry.values(geometry.generator(), (1000, 2000), "uint8")
    sums, counts = x.astype(np.int64), np.ones(x.shape, np.int64)
    for axis, length in enumerate(x.shape):
        starts, ends = (np.clip(np.arange(length) + shift, 0, length) for shift in (-500, 501))
        totals = (np.insert(each.cumsum(axis), 0, 0, axis) for each in (sums, counts))
        sums, counts = (each.take(ends, axis) - each.take(starts, axis) for each in totals)
    accuracy.assert_exact(slidewin.avg_pool(x, 1001, **SAME, count_include_pad=False), np.rint(sums / counts), "uint8")
