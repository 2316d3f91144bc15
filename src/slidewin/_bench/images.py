"""A filter of an image, a volume or a series, timed beside the call that a NumPy user would otherwise make."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np

from slidewin._bench import floor, peers
from slidewin._bench.case import Shape
from slidewin._bench.job import Job, Request
from slidewin._bench.results import OURS, OURS_OUT, ResultRow, WrongResult
from slidewin._bench.timing import Contender
from slidewin._bench.trial import Array

ImageFilter = Callable[[Array, Array], Array]
"""A filter takes x, and the array for the result or None."""

_FLOAT_TOLERANCE = 1e-3  # for values up to 1, since the peers keep running sums

function_named = cache(resolve_name)  # a module is imported only if a case needs it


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
    photograph: str | None = None
    """This names an image of scikit-image's, whose grey levels take the place of random ones."""
    peer_drifts: bool = False
    """Whether the peer's running sums drift in float32, so that the answer must come from its run in float64."""


def image_jobs(request: Request, case: ImageCase) -> Iterator[Job]:
    """Yields a job for each dtype. These cases have their own layouts, and no backward pass."""
    has_peer = bool({case.peer, "all"} & set(request.peers or ["all"])) and peers.installed(case.peer)
    for dtype in case.dtypes if case.photograph is None or find_spec("skimage") else ():
        if dtype in (request.dtypes or case.dtypes) and "forward" in (request.directions or ["forward"]):
            row = ResultRow(case.name, case.what, "", dtype, "forward", family=case.family)
            yield Job(case.name, [row], partial(_contenders, case, has_peer, request.threads))


def _contenders(case: ImageCase, has_peer: bool, threads: int, row: ResultRow) -> Iterator[Contender]:
    """Checks our result against the peer's."""
    is_float = "float" in row.dtype
    values = np.random.default_rng(0).random(case.shape) if case.photograph is None else _photograph(case)
    if row.dtype == "bool":
        values = values > np.median(values)
    x = case.prepare((values * (1 if is_float or row.dtype == "bool" else np.iinfo(row.dtype).max)).astype(row.dtype))
    y = case.ours(x, None)
    row.bytes = x.nbytes + y.nbytes
    for name, out in (OURS, None), (OURS_OUT, y):
        case.ours(x, out)
        yield Contender(name, partial(case.ours, x, out), "slidewin")
    if has_peer:
        theirs = partial(case.theirs, x, np.empty_like(y))
        expected = (case.theirs(x.astype(np.float64), None) if case.peer_drifts else theirs()).astype(np.float64)
        if not np.allclose(y, expected, rtol=0, atol=_FLOAT_TOLERANCE if is_float else case.levels, equal_nan=True):
            raise WrongResult(f"it differs from the peer's result by {np.nanmax(abs(y - expected)):.3g}")
        yield Contender(case.peer, theirs, "slidewin" if case.peer == "copying" else case.peer)
    yield from floor.copies(row.bytes, "numpy", threads)


def _photograph(case: ImageCase) -> Array:
    """Returns its middle, mirrored to fill the shape if need be. A volume's planes are shifted copies."""
    grey = function_named("skimage:img_as_float")(function_named(f"skimage.data:{case.photograph}")())
    grey = grey.mean(axis=2) if grey.ndim == 3 else grey
    planes, rows, columns = (1, *case.shape)[-3:]
    grey = np.pad(
        grey,
        [(0, max(0, size - has)) for size, has in zip((rows + planes, columns), grey.shape, strict=True)],
        "reflect",
    )
    top = (len(grey) - rows - planes) // 2
    return np.stack([grey[top + plane : top + plane + rows, :columns] for plane in range(planes)]).reshape(case.shape)


def filter_named(name: str, **options: object) -> ImageFilter:
    """Returns a call of the function that has this name, which is written "module:function"."""
    keyword = "output" if "ndimage" in name else "out"
    return lambda x, out: function_named(name)(x, **options, **{keyword: out})
