"""Filters of images, volumes and series, each beside the call that a NumPy user would otherwise make."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np

import slidewin
from slidewin._bench import floor, peers
from slidewin._bench.case import Shape, joined
from slidewin._bench.job import Job, Request
from slidewin._bench.results import OURS, OURS_OUT, ResultRow, WrongResult
from slidewin._bench.timing import Contender
from slidewin._bench.trial import Array

ImageFilter = Callable[[Array, Array], Array]
"""A filter takes x, and the array for the result or None."""

_FRAME = 1080, 1920
_VOLUME = 128, 192, 192
_SERIES = (4_000_000,)
_WINDOWS = 3, 5, 15, 51, 201, 1001
_SHARE_OF_NANS = 0.01
_FLOAT_TOLERANCE = 1e-3  # for values up to 1, since the peers keep running sums

_function = cache(resolve_name)  # a module is imported only if a case needs it


class ImageCase(NamedTuple):
    name: str
    what: str
    family: str
    shape: Shape
    ours: ImageFilter
    peer: str
    theirs: ImageFilter
    dtypes: tuple[str, ...] = ("uint8", "float32")
    levels: int = 0
    """Integer results may differ from the peer's by this much."""
    prepare: Callable[[Array], Array] = np.asarray


def image_cases() -> list[ImageCase]:
    return [*_beside_scipy(), *_beside_opencv(), *_beside_bottleneck(), *_views()]


def image_jobs(request: Request, case: ImageCase) -> Iterator[Job]:
    """Yields a job for each dtype. These cases have their own layouts, and no backward pass."""
    has_peer = bool({case.peer, "all"} & set(request.peers or ["all"])) and peers.installed(case.peer)
    for dtype in case.dtypes:
        if dtype in (request.dtypes or case.dtypes) and "forward" in (request.directions or ["forward"]):
            row = ResultRow(case.name, case.what, "", dtype, "forward", family=case.family)
            yield Job(case.name, [row], partial(_contenders, case, has_peer, request.threads))


def _contenders(case: ImageCase, has_peer: bool, threads: int, row: ResultRow) -> Iterator[Contender]:
    """Checks our result against the peer's."""
    is_float = "float" in row.dtype
    values = np.random.default_rng(0).random(case.shape) * (1 if is_float else np.iinfo(row.dtype).max)
    x = case.prepare(values.astype(row.dtype))
    y = case.ours(x, None)
    row.bytes = x.nbytes + y.nbytes
    for name, out in (OURS, None), (OURS_OUT, y):
        case.ours(x, out)
        yield Contender(name, partial(case.ours, x, out), "slidewin")
    if has_peer:
        theirs = partial(case.theirs, x, np.empty_like(y))
        expected = theirs().astype(np.float64)
        if not np.allclose(y, expected, rtol=0, atol=_FLOAT_TOLERANCE if is_float else case.levels, equal_nan=True):
            raise WrongResult(f"it differs from the peer's result by {np.nanmax(abs(y - expected)):.3g}")
        yield Contender(case.peer, theirs, "slidewin" if case.peer == "copying" else case.peer)
    yield from floor.copies(row.bytes, "numpy", threads)


def _filter(name: str, **options: object) -> ImageFilter:
    """Returns a call of the function that has this name, which is written "module:function"."""
    keyword = "output" if "ndimage" in name else "out"
    return lambda x, out: _function(name)(x, **options, **{keyword: out})


def _beside_scipy() -> Iterator[ImageCase]:
    weights = np.random.default_rng(0).dirichlet(np.ones(35)).reshape(5, 7)
    disk = np.hypot(*np.ogrid[-5:6, -5:6]) <= 5
    calls: list[tuple[str, str, str, dict[str, object]]] = [
        ("gaussian", "gaussian_filter", "sigma 2", {"sigma": 2}),
        ("uniform", "uniform_filter", "size 9", {"size": 9}),
        ("maximum", "maximum_filter", "size 9", {"size": 9}),
        ("correlate", "correlate", "5x7", {"weights": weights, "axes": (-2, -1)}),
        ("erosion", "grey_erosion", "disk of radius 5", {"footprint": disk, "axes": (-2, -1)}),
    ]
    for kind, shape in ("image", _FRAME), ("volume", _VOLUME):
        for name, function, window, options in calls:
            ours, theirs = (_filter(f"{package}.ndimage:{function}", **options) for package in ("slidewin", "scipy"))
            what, dtypes = f"{function} {joined(shape)} {window}", ("uint8", "uint16", "float32")
            yield ImageCase(f"ndimage-{name}-{kind}", what, "scipy.ndimage", shape, ours, "scipy", theirs, dtypes)


def _beside_opencv() -> Iterator[ImageCase]:
    def opencv(function: str, arguments: tuple[object, ...], x: Array, out: Array) -> Array:
        _function("cv2:setNumThreads")(slidewin.get_num_threads())
        return _function(f"cv2:{function}")(x, *arguments, out)

    # OpenCV's blur rounds a reciprocal. Its Gaussian has weights of 8 bits and rounds, where SciPy's truncates twice.
    functions = ("blur", "blur", 1), ("dilate", "dilate", 0), ("gaussian", "GaussianBlur", 4)
    shapes = ("grey", _FRAME), ("rgb", (*_FRAME, 3))
    for (name, function, levels), (kind, shape), size in itertools.product(functions, shapes, _WINDOWS):
        window = {"kernel_size": size, "stride": 1, "padding": size // 2, "axes": (0, 1)}
        sigma = 0.3 * (size // 2 - 1) + 0.8  # as OpenCV documents it
        gaussian = {"sigma": sigma, "radius": size // 2, "mode": "mirror", "axes": (0, 1)}
        ours, arguments = {
            "blur": (_filter("slidewin:avg_pool", **window, pad_mode="reflect"), ((size, size),)),
            "dilate": (_filter("slidewin:max_pool", **window), (np.ones((size, size), np.uint8),)),
            "gaussian": (_filter("slidewin.ndimage:gaussian_filter", **gaussian), ((size, size), sigma)),
        }[name]
        what, theirs = f"{function} {joined(shape)} k{size}x{size}", partial(opencv, function, arguments)
        yield ImageCase(
            f"cv-{name}-{kind}-{size}", what, f"cv2.{function}", shape, ours, "opencv", theirs, levels=levels
        )


def _beside_bottleneck() -> Iterator[ImageCase]:
    def bottleneck(name: str, size: int, x: Array, out: Array) -> Array:
        return _function(f"bottleneck:move_{name}")(x, size, min_count=1)

    def with_nans(x: Array) -> Array:
        return np.where(np.random.default_rng(1).random(x.shape) < _SHARE_OF_NANS, x.dtype.type(math.nan), x)

    case = partial(ImageCase, dtypes=("float64", "float32"), prepare=with_nans)
    for (name, pool), size in itertools.product((("mean", "avg_pool"), ("max", "max_pool")), (10, 100, 1000, 10_000)):
        what = f"move_{name} {joined(_SERIES)} k{size}, {_SHARE_OF_NANS:.0%} NaN"
        ours = _filter(f"slidewin:{pool}", kernel_size=size, stride=1, padding="causal", skipna=True)
        theirs = partial(bottleneck, name, size)
        yield case(f"move-{name}-{size}", what, "bottleneck", _SERIES, ours, "bottleneck", theirs)


def _views() -> Iterator[ImageCase]:
    def on_a_copy(function: ImageFilter, x: Array, out: Array) -> Array:
        return function(np.ascontiguousarray(x), out)

    calls = {
        "halve": _filter("slidewin:avg_pool", kernel_size=2, axes=(0, 1)),
        "dilate": _filter("slidewin:max_pool", kernel_size=3, stride=1, padding=1, axes=(0, 1)),
        "gaussian": _filter("slidewin.ndimage:gaussian_filter", sigma=1, axes=(0, 1)),
    }
    views = ("bgr", 3, "[..., ::-1]", lambda x: x[..., ::-1]), ("rgba", 4, "[..., :3]", lambda x: x[..., :3])
    for (kind, channels, index, view), (name, ours) in itertools.product(views, calls.items()):
        shape, theirs = (*_FRAME, channels), partial(on_a_copy, ours)
        what = f"{name} {joined(shape)}{index}"
        yield ImageCase(f"view-{kind}-{name}", what, "views", shape, ours, "copying", theirs, prepare=view)
