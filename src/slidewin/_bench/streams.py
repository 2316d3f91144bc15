"""What a repeated call on one shape does not show: new shapes, many shapes in rotation, and fresh results."""

from __future__ import annotations

import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

import slidewin
from slidewin._bench import probes
from slidewin._bench.results import OURS, OURS_OUT, Row
from slidewin._bench.timing import Contender, duel

_MODELS = ("mobilenet_v3_large", "lraspp_mobilenet_v3_large")
_CROPS = 2000
_ROUNDS = 15


class StreamCase(NamedTuple):
    name: str
    what: str
    measure: Callable[[Row, int], None]
    """Fills the row in, on so many threads."""
    layout: str = ""


def stream_cases() -> list[StreamCase]:
    cases = [StreamCase("crops", "5x5 dilation of uint8 RGB crops near 200x200, each of a new size", _crops)]
    for count in (500, 2000, 5000):
        what = f"3x3 max pooling of {count} small shapes in rotation"
        cases.append(StreamCase(f"rotation-{count}", what, partial(_rotation, count)))
    for kind in ("numpy", "tensor") if find_spec("torch") else ("numpy",):
        for batch in (1, 4, 16):
            what = f"depthwise 3x3 on {batch}x64x112x112, allocating its result"
            cases.append(StreamCase(f"fresh-{kind}-{batch}", what, partial(_fresh_results, kind, batch)))
    for name in _MODELS if find_spec("torchvision") else ():
        for layout in ("first", "last"):
            cases.append(StreamCase(name, "100 images of 128 to 520 pixels, drop-in on", _requests, layout))
    return cases


def measure_stream(case: StreamCase, threads: int) -> list[Row]:
    row = Row(case.name, case.what, case.layout)
    case.measure(row, threads)
    return [row]


def _crops(row: Row, threads: int) -> None:
    """The mean, since a few calls pay for the plans that the others share. Another image has loaded the kernels."""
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


def _rotation(count: int, row: Row, threads: int) -> None:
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


def _fresh_results(kind: str, batch: int, row: Row, threads: int) -> None:
    arrays = [np.ones(shape, np.float32) for shape in ((batch, 64, 112, 112), (64, 1, 3, 3))]
    if kind == "tensor":
        import torch

        arrays = [torch.from_numpy(array) for array in arrays]  # type: ignore[misc]
    x, weight = arrays
    convolve = partial(slidewin.depthwise_conv, x, weight, padding=1)
    out = convolve()  # as well aligned as any result
    row.seconds = duel(Contender(OURS_OUT, partial(convolve, out=out)), Contender(OURS, convolve), 0.5, _ROUNDS)


def _requests(row: Row, threads: int) -> None:
    """One process fills an empty disk cache, and a second one is timed on other sizes."""
    with tempfile.TemporaryDirectory() as cache:
        probes.run(probes.model_on_new_sizes, f"{row.name} {row.layout} 0", threads, cache)
        row.kernels = len(os.listdir(cache))
        times = probes.run(probes.model_on_new_sizes, f"{row.name} {row.layout} 1", threads, cache)
    row.seconds["torch"], row.seconds[OURS] = times
