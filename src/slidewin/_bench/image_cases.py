"""The cases of the `large` suite that have calls of their own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

import slidewin
from slidewin._bench.case import Shape, joined
from slidewin._bench.images import ImageCase, ImageFilter, filter_named, function_named
from slidewin._bench.trial import Array

_FRAME = 1080, 1920
_VOLUME = 128, 192, 192
_SERIES = (4_000_000,)
_RANKED_IMAGE, _RANKED_VOLUME = (512, 1024), (32, 128, 128)
"""These are smaller, since SciPy takes some microseconds for each output."""
_WINDOWS = 3, 5, 15, 51, 201, 1001
_SHARE_OF_NANS = 0.01
_THREE_TYPES = "uint8", "uint16", "float32"
_CONTENTS = ("random", None), ("photo", "hubble_deep_field"), ("flat", "shepp_logan_phantom")
"""The photograph is a noisy dark sky, and the phantom has large areas of one level."""


def image_cases() -> list[ImageCase]:
    filters = *_beside_scipy(), *_beside_opencv(), *_beside_bottleneck(), *_views()
    return [*filters, *_ranks(), *_opencvs_medians_and_disks(), *_morphology_and_derivatives()]


def _with_scipy(name: str, family: str, function: str, shape: Shape, window: str, **options: object) -> ImageCase:
    ours, theirs = (filter_named(f"{package}.ndimage:{function}", **options) for package in ("slidewin", "scipy"))
    return ImageCase(name, f"{function} {joined(shape)} {window}", family, shape, ours, "scipy", theirs, _THREE_TYPES)


def _ball(radius: int, rank: int = 2) -> Array:
    return np.linalg.norm(np.indices((2 * radius + 1,) * rank) - radius, axis=0) <= radius


def _opencv(function: str, arguments: tuple[object, ...], x: Array, out: Array) -> Array:
    function_named("cv2:setNumThreads")(slidewin.get_num_threads())
    return function_named(f"cv2:{function}")(x, *arguments, out)


def _with_each_content(case: ImageCase) -> list[ImageCase]:
    return [case._replace(name=f"{case.name}-{content}", photograph=name) for content, name in _CONTENTS]


def _ranks() -> Iterator[ImageCase]:
    image, volume = _RANKED_IMAGE, _RANKED_VOLUME
    windows: list[tuple[str, Shape, Array]] = [
        (f"box-{size}", image, np.ones((size, size))) for size in (3, 5, 7, 11, 21, 41)
    ]
    windows += [(f"disk-{radius}", image, _ball(radius)) for radius in (3, 10)]
    windows += [(f"cube-{size}", volume, np.ones((size,) * 3)) for size in (3, 7)]
    for name, shape, footprint in windows:
        case = _with_scipy(f"median-{name}", "ranks", "median_filter", shape, name, footprint=footprint)
        yield from _with_each_content(case)
    case = _with_scipy("percentile-box-15", "ranks", "percentile_filter", image, "10%, size 15", percentile=10, size=15)
    yield from _with_each_content(case)


def _opencvs_medians_and_disks() -> Iterator[ImageCase]:
    for size in 3, 5, 7, 11, 15, 21, 41, 151:
        ours = filter_named("slidewin.ndimage:median_filter", size=size, mode="nearest", axes=(0, 1))
        what, theirs = f"medianBlur {joined(_FRAME)} k{size}x{size}", partial(_opencv, "medianBlur", (size,))
        dtypes = _THREE_TYPES if size <= 5 else ("uint8",)  # OpenCV has no others
        case = ImageCase(f"cv-median-{size}", what, "cv2.medianBlur", _FRAME, ours, "opencv", theirs, dtypes)
        yield from _with_each_content(case)
        if size in (3, 7, 41):
            shape, what = (*_FRAME, 3), what.replace(" k", "x3 k")
            yield case._replace(name=f"cv-median-rgb-{size}", what=what, shape=shape)
    weights = _ball(25) / _ball(25).sum()
    ours, what = filter_named("slidewin.ndimage:correlate", weights=weights, mode="mirror"), "mean, disk of radius 25"
    theirs = partial(_opencv, "filter2D", (-1, weights))
    case = ImageCase("cv-disk", f"filter2D {joined(_FRAME)} {what}", "cv2.filter2D", _FRAME, ours, "opencv", theirs)
    yield from _with_each_content(case._replace(levels=1))  # OpenCV rounds, and SciPy truncates


def _morphology_and_derivatives() -> Iterator[ImageCase]:
    for kind, shape in ("image", _FRAME), ("volume", _VOLUME):
        ball, mask = _ball(3, len(shape)), np.random.default_rng(1).random(shape) < 0.8
        binary: list[tuple[str, str, str, dict[str, object]]] = [
            ("erosion", "binary_erosion", "cross", {}),
            ("opening", "binary_opening", "radius 3", {"structure": ball}),
            ("repeated", "binary_dilation", "cross, 10 times", {"iterations": 10}),
            ("masked", "binary_dilation", "cross, in a mask, to the end", {"iterations": 0, "mask": mask}),
        ]
        for name, function, window, options in binary:
            case = _with_scipy(f"binary-{name}-{kind}", "binary morphology", function, shape, window, **options)
            yield from _with_each_content(case._replace(dtypes=("bool",)))[:2]
        others: list[tuple[str, str, dict[str, object]]] = [
            ("sobel", "", {}),
            ("laplace", "", {}),
            ("gaussian_laplace", "sigma 2", {"sigma": 2}),
            ("gaussian_gradient_magnitude", "sigma 2", {"sigma": 2}),
            ("white_tophat", "size 15", {"size": 15}),
            ("morphological_gradient", "size 3", {"size": 3}),
        ]
        for function, window, options in others:
            is_grey = "size" in options
            family, dtypes = ("top-hats", _THREE_TYPES) if is_grey else ("derivatives", ("float32", "float64"))
            name = f"{'contrast' if is_grey else 'derivative'}-{function}-{kind}"
            yield _with_scipy(name, family, function, shape, window, **options)._replace(dtypes=dtypes)


def _beside_scipy() -> Iterator[ImageCase]:
    weights = np.random.default_rng(0).dirichlet(np.ones(35)).reshape(5, 7)
    calls: list[tuple[str, str, str, dict[str, object]]] = [
        ("gaussian", "gaussian_filter", "sigma 2", {"sigma": 2}),
        ("uniform", "uniform_filter", "size 9", {"size": 9}),
        ("maximum", "maximum_filter", "size 9", {"size": 9}),
        ("correlate", "correlate", "5x7", {"weights": weights, "axes": (-2, -1)}),
        ("erosion", "grey_erosion", "disk of radius 5", {"footprint": _ball(5), "axes": (-2, -1)}),
    ]
    for kind, shape in ("image", _FRAME), ("volume", _VOLUME):
        for name, function, window, options in calls:
            yield _with_scipy(f"ndimage-{name}-{kind}", "scipy.ndimage", function, shape, window, **options)


def _beside_opencv() -> Iterator[ImageCase]:
    # OpenCV's blur rounds a reciprocal. Its Gaussian has weights of 8 bits and rounds, where SciPy's truncates twice.
    functions = ("blur", "blur", 1), ("dilate", "dilate", 0), ("gaussian", "GaussianBlur", 4)
    shapes = ("grey", _FRAME), ("rgb", (*_FRAME, 3))
    for (name, function, levels), (kind, shape), size in itertools.product(functions, shapes, _WINDOWS):
        window = {"kernel_size": size, "stride": 1, "padding": size // 2, "axes": (0, 1)}
        sigma = 0.3 * (size // 2 - 1) + 0.8  # as OpenCV documents it
        gaussian = {"sigma": sigma, "radius": size // 2, "mode": "mirror", "axes": (0, 1)}
        ours, arguments = {
            "blur": (filter_named("slidewin:avg_pool", **window, pad_mode="reflect"), ((size, size),)),
            "dilate": (filter_named("slidewin:max_pool", **window), (np.ones((size, size), np.uint8),)),
            "gaussian": (filter_named("slidewin.ndimage:gaussian_filter", **gaussian), ((size, size), sigma)),
        }[name]
        what, theirs = f"{function} {joined(shape)} k{size}x{size}", partial(_opencv, function, arguments)
        yield ImageCase(
            f"cv-{name}-{kind}-{size}", what, f"cv2.{function}", shape, ours, "opencv", theirs, levels=levels
        )


def _beside_bottleneck() -> Iterator[ImageCase]:
    def bottleneck(name: str, size: int, x: Array, out: Array) -> Array:
        return function_named(f"bottleneck:move_{name}")(x, size, min_count=1)

    def with_nans(x: Array) -> Array:
        return np.where(np.random.default_rng(1).random(x.shape) < _SHARE_OF_NANS, x.dtype.type(math.nan), x)

    case = partial(ImageCase, dtypes=("float64", "float32"), prepare=with_nans, peer_drifts=True)
    pools = ("mean", "avg_pool"), ("max", "max_pool"), ("median", "median_pool"), ("std", "std_pool")
    for (name, pool), size in itertools.product(pools, (10, 100, 1000, 10_000)):
        what = f"move_{name} {joined(_SERIES)} k{size}, {_SHARE_OF_NANS:.0%} NaN"
        ours = filter_named(f"slidewin:{pool}", kernel_size=size, stride=1, padding="causal", skipna=True)
        theirs = partial(bottleneck, name, size)
        family = "bottleneck" if name in ("mean", "max") else f"bottleneck.move_{name}"
        yield case(f"move-{name}-{size}", what, family, _SERIES, ours, "bottleneck", theirs)


def _views() -> Iterator[ImageCase]:
    def on_a_copy(function: ImageFilter, x: Array, out: Array) -> Array:
        return function(np.ascontiguousarray(x), out)

    calls = {
        "halve": filter_named("slidewin:avg_pool", kernel_size=2, axes=(0, 1)),
        "dilate": filter_named("slidewin:max_pool", kernel_size=3, stride=1, padding=1, axes=(0, 1)),
        "gaussian": filter_named("slidewin.ndimage:gaussian_filter", sigma=1, axes=(0, 1)),
    }
    views = ("bgr", 3, "[..., ::-1]", lambda x: x[..., ::-1]), ("rgba", 4, "[..., :3]", lambda x: x[..., :3])
    for (kind, channels, index, view), (name, ours) in itertools.product(views, calls.items()):
        shape, theirs = (*_FRAME, channels), partial(on_a_copy, ours)
        what = f"{name} {joined(shape)}{index}"
        yield ImageCase(f"view-{kind}-{name}", what, "views", shape, ours, "copying", theirs, prepare=view)
