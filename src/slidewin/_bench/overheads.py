"""The startup and streams suites, which measure what a repeated call on one large shape does not show."""

from __future__ import annotations

import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import NamedTuple

import numpy as np

import slidewin
from slidewin._bench import probes, streams
from slidewin._bench.job import Job, Request
from slidewin._bench.results import OURS, OURS_OUT, ResultRow
from slidewin._bench.timing import Contender, duel
from slidewin._bench.trial import Storage

_PROCESSES = 3
_MODELS = ("mobilenet_v3_large", "lraspp_mobilenet_v3_large")
_CROPS = 2000
_ROUNDS = 15


class OverheadCase(NamedTuple):
    name: str
    what: str
    contenders: Callable[[ResultRow], Iterable[Contender] | None]
    layout: str = ""


def overhead_jobs(request: Request, case: OverheadCase) -> Iterator[Job]:
    row = ResultRow(case.name, case.what, case.layout)
    yield Job(row.label, [row], case.contenders, partial(duel, rounds=_ROUNDS))


def startup_cases(request: Request) -> Iterator[OverheadCase]:
    def case(name: str, what: str, probe: Callable[[str], float], argument: str) -> OverheadCase:
        def measure(row: ResultRow) -> None:
            times = [probes.run(probe, argument, threads=request.threads) for _ in range(_PROCESSES)]
            row.seconds[OURS] = statistics.median(times)

        return OverheadCase(name, what, measure)

    yield case("first-call", "import and first call with an empty cache", probes.first_call, "first")
    for name, what, probe in (
        ("sizes", "300 image sizes with an empty cache", probes.many_sizes),
        ("compile", "compiling a 31x31 convolution", probes.compile_31x31),
    ):
        for layout in "first", "last":
            yield case(f"{name}-{layout}", f"{what}, channels-{layout}", probe, layout)
    yield case("overhead-numpy", "a cached call on a tiny NumPy array", probes.call_overhead, "numpy")
    if find_spec("torch"):
        yield case("overhead-tensor", "a cached call on a tiny tensor", probes.call_overhead, "tensor")


def stream_cases(request: Request) -> Iterator[OverheadCase]:
    yield OverheadCase("crops", "5x5 dilation of uint8 RGB crops near 200x200, each of a new size", _crops)

    def case(name: str, what: str, probe: Callable[..., streams.Seconds], *arguments: str) -> OverheadCase:
        layout = arguments[1] if len(arguments) > 1 else ""
        return OverheadCase(name, what, partial(_with_warm_disk_cache, request.threads, probe, arguments), layout)

    for name in streams.FILTERS:
        what = f"{streams.CROPS} float32 crops of 20 to 120 pixels a side"
        yield case(f"crops-{name}", what, streams.filter_on_crops, name)
    for name, layout in product(("pool", "depthwise", "dense"), ("first", "last")):
        what = f"3x3, on {streams.LAYER_CALLS} such sizes with {streams.CHANNELS} channels"
        yield case(f"new-{name}", what, streams.layer_on_new_sizes, name, layout)
    if find_spec("torchvision"):
        what = f"{streams.NETWORK_CALLS} images of 128 to 320 pixels, back end with dynamic shapes"
        yield case("new-mobilenet_v2", what, streams.network_on_new_sizes, "mobilenet_v2")
    for count in 500, 2000, 5000:
        what = f"3x3 max pooling of {count} small shapes in rotation"
        yield OverheadCase(f"rotation-{count}", what, partial(_rotation, count))
    for kind in ("numpy", "tensor") if find_spec("torch") else ("numpy",):
        for batch in 1, 4, 16:
            what = f"depthwise 3x3 on {batch}x64x112x112, allocating its result"
            yield OverheadCase(f"fresh-{kind}-{batch}", what, partial(_fresh_results, kind, batch))
    for name in _MODELS if find_spec("torchvision") else ():
        for layout in "first", "last":
            what = f"{streams.REQUESTS} images of 128 to 520 pixels, drop-in on"
            yield case(name, what, streams.drop_in_on_new_sizes, name, layout)


def _crops(row: ResultRow) -> None:
    """Takes the mean, since a few calls pay for the plans that the others share. Another image loads the kernels."""
    image = np.random.default_rng(0).integers(0, 256, (250, 250, 3), np.uint8)
    for height in range(140, 150):
        slidewin.max_pool(image[:height], (5, 5), 1, "same", channel_axis=-1)
    total = 0.0
    for size in random.Random(0).sample(range(100 * 100), _CROPS):
        crop = image[: 150 + size // 100, : 150 + size % 100].copy()
        start = time.perf_counter()
        slidewin.max_pool(crop, (5, 5), 1, "same", channel_axis=-1)
        total += time.perf_counter() - start
    row.seconds[OURS] = total / _CROPS


def _rotation(count: int, row: ResultRow) -> None:
    memory = np.ones(3 * 100 * 100, np.float32)
    shapes = [(3, 20 + size // 80, 20 + size % 80) for size in random.Random(count).sample(range(80 * 80), count)]
    images = [np.ndarray(shape, np.float32, memory) for shape in shapes]
    laps = []
    for _ in range(7):
        start = time.perf_counter()
        for image in images:
            slidewin.max_pool(image, (3, 3), 2, 1)
        laps.append(time.perf_counter() - start)
    row.seconds[OURS] = statistics.median(laps[4:]) / count


def _fresh_results(kind: str, batch: int, row: ResultRow) -> list[Contender]:
    adopt = Storage("cpu" if kind == "tensor" else "numpy", "first").adopt
    x, weight = (adopt(np.ones(shape, np.float32), "float32") for shape in ((batch, 64, 112, 112), (64, 1, 3, 3)))
    convolve = partial(slidewin.depthwise_conv, x, weight, padding=1)
    out = convolve()  # as well aligned as any result
    return [Contender(OURS_OUT, partial(convolve, out=out)), Contender(OURS, convolve)]


def _with_warm_disk_cache(
    threads: int, probe: Callable[..., streams.Seconds], arguments: tuple[str, ...], row: ResultRow
) -> None:
    """Fills an empty disk cache with kernels in one process, and times a second one."""
    with tempfile.TemporaryDirectory() as cache:
        run = partial(probes.run, probe, *arguments, threads=threads, SLIDEWIN_CACHE_DIR=cache)
        run()
        row.kernels = len(os.listdir(cache))
        row.seconds = run()
