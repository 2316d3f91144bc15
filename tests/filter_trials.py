"""A call of each kind that the filter kernel serves, on any kind of array, checked without SciPy."""

import ml_dtypes
import numpy as np

import accuracy
import geometry
import slidewin
from option_reference import Pooled
from slidewin import ndimage

WINDOW = {"kernel_size": (11, 13), "stride": (1, 1), "padding": (5, 6), "dilation": (1, 1), "axes": (0, 1)}
POOLS = [
    ("avg_pool", "uint8", {"pad_mode": "reflect"}),
    ("sum_pool", "float32", {"pad_mode": "edge", "skipna": True, "min_count": 140}),
    ("min_pool", "float16", {"pad_mode": "wrap"}),
    ("max_pool", "float64", {"pad_mode": "symmetric", "stride": (2, 3), "return_indices": True}),
]


def windows_of(x, shape, mode="symmetric", **constant):
    """For each element, the window around it, as the last axes."""
    widths = [(size // 2, (size - 1) // 2) for size in shape]
    return np.lib.stride_tricks.sliding_window_view(np.pad(x, widths, mode, **constant), shape)


def bell(sigma):
    """A Gaussian out to four sigmas, which has yet to be divided by its sum."""
    radius = int(4 * sigma + 0.5)
    return np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)


def axis_by_axis(x, lines, dtype, mode="symmetric", cval=0):
    """Weighted means along the first axes, in float64. Each but the last is rounded to float32, then to `dtype`."""
    constant, exact = {"constant_values": cval} if mode == "constant" else {}, None
    for axis, line in enumerate(lines):
        x = (x if exact is None else exact.astype(np.float32).astype(dtype)).astype(np.float64)
        shape = [len(line) if each == axis else 1 for each in range(x.ndim)]
        exact = (windows_of(x, shape, mode, **constant).reshape(*x.shape, -1) * line).sum(-1) / line.sum()
    return exact


def assert_rounded_once(y, exact):
    """`y` is within half a unit in its last place of `exact`, but for float64's own roundings."""
    info = ml_dtypes.finfo(y.dtype)
    _, exponents = np.frexp(np.maximum(abs(exact), float(info.smallest_normal)))
    half_unit = np.ldexp(float(info.eps) / 4, exponents)
    if y.itemsize == 2:  # it is rounded by way of float32
        half_unit += np.ldexp(2.0**-25, exponents)
    np.testing.assert_array_less(abs(y.astype(np.float64) - exact), half_unit + 1e-14 * abs(exact).max())


def check_pools(channels, wrap=np.asarray):
    for name, dtype, options in POOLS:
        x, options = geometry.hard_values(geometry.generator(name), (12, 70, channels), dtype), WINDOW | options
        results = getattr(slidewin, name)(wrap(x), **options)
        Pooled(name, x, options).check(*(results if isinstance(results, tuple) else [results]))


def check_filters(channels):
    rng = geometry.generator("filters", channels)
    x = geometry.values(rng, (9, 70, channels), "uint8")
    x[:, :20] = 200
    taps, footprint = (
        windows_of(x.astype(np.int64), (3, 5, 1))[..., 0],
        np.array([[0, 1, 1, 1, 1], [1] * 5, [0] * 5]) > 0,
    )
    accuracy.assert_exact(ndimage.grey_erosion(x, footprint=footprint, axes=(0, 1)), taps[..., footprint].min(-1))
    accuracy.assert_exact(ndimage.uniform_filter(x, (3, 5, 1)), (taps.sum(-2) // 3).sum(-1) // 5)
    row = taps[..., 1, :]
    in_scipys_order = row[..., 2] * 0.4 + (row[..., 0] + row[..., 4]) * 0.1 + (row[..., 1] + row[..., 3]) * 0.2
    accuracy.assert_exact(ndimage.correlate1d(x, [0.1, 0.2, 0.4, 0.2, 0.1], 1), in_scipys_order.astype(np.uint8))
    floats = geometry.values(rng, (9, 70, channels), "float32")
    smooth = ndimage.gaussian_filter(floats, (1, 3, 0))
    assert_rounded_once(smooth, axis_by_axis(floats, [bell(1), bell(3)], np.float32))
    means = ndimage.uniform_filter(floats, (11, 5, 1))
    assert_rounded_once(means, axis_by_axis(floats, [np.ones(11), np.ones(5)], np.float32))
