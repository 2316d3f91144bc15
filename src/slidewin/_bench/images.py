"""Filters of images, volumes and series, each beside the call that a NumPy user would otherwise make."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

import slidewin
from slidewin import ndimage
from slidewin._bench import floor
from slidewin._bench.cases.text import joined
from slidewin._bench.results import OURS, OURS_OUT, Row, described
from slidewin._bench.timing import Contender, race
from slidewin._core import Shape
from slidewin.ndimage._call import Array

Filter = Callable[[Array, Array | None], Array]
"""Takes x, and the array for the result if there is one."""

_FRAME = 1080, 1920
_VOLUME = 128, 192, 192
_SERIES = (4_000_000,)
_WINDOWS = 3, 5, 15, 51, 201, 1001
_SHARE_OF_NANS = 0.01
_FLOAT_TOLERANCE = 1e-3
"""Of values up to 1. The peers keep running sums."""


class ImageCase(NamedTuple):
    name: str
    what: str
    family: str
    shape: Shape
    dtypes: tuple[str, ...]
    ours: Filter
    peer: str
    theirs: Filter
    levels: int = 0
    """By which integer results may differ."""
    prepare: Callable[[Array], Array] = np.asarray


def image_cases() -> list[ImageCase]:
    return [*_beside_scipy(), *_beside_opencv(), *_beside_bottleneck(), *_views()]


def _beside_scipy() -> list[ImageCase]:
    def theirs(function: str, options: dict[str, object], x: Array, out: Array | None) -> Array:
        import scipy.ndimage

        return getattr(scipy.ndimage, function)(x, output=out, **options)

    weights = np.random.default_rng(0).dirichlet(np.ones(35)).reshape(5, 7)
    disk = np.hypot(*np.ogrid[-5:6, -5:6]) <= 5
    calls: list[tuple[str, str, dict[str, object]]] = [
        ("gaussian_filter", "sigma 2", {"sigma": 2}),
        ("uniform_filter", "size 9", {"size": 9}),
        ("maximum_filter", "size 9", {"size": 9}),
        ("correlate", "5x7", {"weights": weights, "axes": (-2, -1)}),
        ("grey_erosion", "disk of radius 5", {"footprint": disk, "axes": (-2, -1)}),
    ]
    return [
        ImageCase(
            f"ndimage-{function.removesuffix('_filter').removeprefix('grey_')}-{kind}",
            f"{function} {joined(shape)} {what}",
            "scipy.ndimage",
            shape,
            ("uint8", "uint16", "float32"),
            _into("output", getattr(ndimage, function), **options),
            "scipy",
            partial(theirs, function, options),
        )
        for kind, shape in (("image", _FRAME), ("volume", _VOLUME))
        for function, what, options in calls
    ]


def _beside_opencv() -> list[ImageCase]:
    def theirs(function: str, size: int, x: Array, out: Array | None) -> Array:
        import cv2

        cv2.setNumThreads(slidewin.get_num_threads())
        if function == "dilate":
            return cv2.dilate(x, np.ones((size, size), np.uint8), out)
        if function == "blur":
            return cv2.blur(x, (size, size), out)
        return cv2.GaussianBlur(x, (size, size), _sigma(size), out)

    def ours(function: str, size: int) -> Filter:
        window = {"kernel_size": size, "stride": 1, "padding": size // 2, "axes": (0, 1)}
        if function == "dilate":
            return _into("out", slidewin.max_pool, **window)
        if function == "blur":
            return _into("out", slidewin.avg_pool, **window, pad_mode="reflect")
        return _into(
            "output", ndimage.gaussian_filter, sigma=_sigma(size), radius=size // 2, mode="mirror", axes=(0, 1)
        )

    # OpenCV's blur rounds a reciprocal. Its Gaussian has weights of 8 bits and rounds, where SciPy's truncates twice.
    levels = {"blur": 1, "dilate": 0, "GaussianBlur": 4}
    names = {"blur": "blur", "dilate": "dilate", "GaussianBlur": "gaussian"}
    return [
        ImageCase(
            f"cv-{names[function]}-{kind}-{size}",
            f"{function} {joined(shape)} k{size}x{size}",
            f"cv2.{function}",
            shape,
            ("uint8", "float32"),
            ours(function, size),
            "opencv",
            partial(theirs, function, size),
            levels[function],
        )
        for function in levels
        for kind, shape in (("grey", _FRAME), ("rgb", (*_FRAME, 3)))
        for size in _WINDOWS
    ]


def _sigma(size: int) -> float:
    """The one that OpenCV documents for a size."""
    return 0.3 * (size // 2 - 1) + 0.8


def _beside_bottleneck() -> list[ImageCase]:
    def theirs(function: str, size: int, x: Array, out: Array | None) -> Array:
        import bottleneck

        return getattr(bottleneck, function)(x, size, min_count=1)

    def with_nans(x: Array) -> Array:
        return np.where(np.random.default_rng(1).random(x.shape) < _SHARE_OF_NANS, x.dtype.type(math.nan), x)

    return [
        ImageCase(
            f"{function.replace('_', '-')}-{size}",
            f"{function} {joined(_SERIES)} k{size}, {_SHARE_OF_NANS:.0%} NaN",
            "bottleneck",
            _SERIES,
            ("float64", "float32"),
            _into("out", pool, kernel_size=size, stride=1, padding="causal", skipna=True),
            "bottleneck",
            partial(theirs, function, size),
            prepare=with_nans,
        )
        for function, pool in (("move_mean", slidewin.avg_pool), ("move_max", slidewin.max_pool))
        for size in (10, 100, 1000, 10_000)
    ]


def _views() -> list[ImageCase]:
    def on_a_copy(function: Filter, x: Array, out: Array | None) -> Array:
        return function(np.ascontiguousarray(x), out)

    calls = {
        "halve": _into("out", slidewin.avg_pool, kernel_size=2, axes=(0, 1)),
        "dilate": _into("out", slidewin.max_pool, kernel_size=3, stride=1, padding=1, axes=(0, 1)),
        "gaussian": _into("output", ndimage.gaussian_filter, sigma=1, axes=(0, 1)),
    }
    views = {"bgr": (3, "[..., ::-1]", lambda x: x[..., ::-1]), "rgba": (4, "[..., :3]", lambda x: x[..., :3])}
    return [
        ImageCase(
            f"view-{kind}-{name}",
            f"{name} {joined((*_FRAME, channels))}{index}",
            "views",
            (*_FRAME, channels),
            ("uint8", "float32"),
            function,
            "copying",
            partial(on_a_copy, function),
            prepare=view,
        )
        for kind, (channels, index, view) in views.items()
        for name, function in calls.items()
    ]


def _into(keyword: str, function: Callable[..., object], **options: object) -> Filter:
    return lambda x, out: np.asarray(function(x, **options, **{keyword: out}))


def measure_image(case: ImageCase, dtypes: Sequence[str], has_peer: bool, threads: int, seconds: float) -> list[Row]:
    return [_measure(case, dtype, has_peer, threads, seconds) for dtype in dtypes]


def _measure(case: ImageCase, dtype: str, has_peer: bool, threads: int, seconds: float) -> Row:
    """Our result is checked against the peer's."""
    rng = np.random.default_rng(0)
    x = case.prepare((rng.random(case.shape) * (1 if "float" in dtype else np.iinfo(dtype).max)).astype(dtype))
    row = Row(case.name, case.what, "", dtype, "forward", family=case.family)
    try:
        y = case.ours(x, None)
    except Exception as error:
        row.notes[OURS] = described(error)
        return row
    row.bytes = x.nbytes + y.nbytes
    contenders = [
        Contender(name, partial(case.ours, x, out), "slidewin") for name, out in ((OURS, None), (OURS_OUT, y))
    ]
    if has_peer:
        theirs = partial(case.theirs, x, np.empty_like(y))
        expected, most = theirs().astype(np.float64), _FLOAT_TOLERANCE if "float" in dtype else case.levels
        if not np.allclose(y, expected, rtol=0, atol=most, equal_nan=True):
            row.notes[OURS] = f"wrong: it differs from the peer's result by {np.nanmax(abs(y - expected)):.3g}"
            return row
        contenders.append(Contender(case.peer, theirs, "slidewin" if case.peer == "copying" else case.peer))
    contenders += floor.copies(row.bytes, "numpy", threads)
    for contender in contenders[:2]:
        contender.call()
    row.seconds = race(contenders, seconds)
    return row
