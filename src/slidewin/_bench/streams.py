"""Streams of calls, each at a size that the process has not seen. This file is the script of their fresh processes.

Each gives mean seconds, so the few calls that record a path or load a kernel are counted too.
"""

from __future__ import annotations

import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from typing import TypeVar

import numpy as np

import slidewin
from slidewin import ndimage
from slidewin._bench import probes
from slidewin._bench.results import BEYOND, OURS, REPEATED

Image = TypeVar("Image")
Seconds = dict[str, float]

CROPS, LAYER_CALLS, REQUESTS, NETWORK_CALLS = 300, 2000, 100, 500
FILTERS = {"gaussian": 2, "uniform": 5, "maximum": 5}
"""Each filter has its sigma or its size here."""
CHANNELS = 32
_CROP_SIDES, _IMAGE_SIDES = range(20, 121), range(128, 321)
_CALLS_PER_LAP = 20


def _sizes(sides: range, count: int) -> list[tuple[int, ...]]:
    return random.Random(0).sample(list(itertools.product(sides, repeat=2)), count)


def _seconds(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def filter_on_crops(name: str) -> Seconds:
    """Times a filter beside SciPy's. An earlier call of each, on a larger crop, pays for what it imports."""
    functions = {OURS: getattr(ndimage, f"{name}_filter")}
    if find_spec("scipy"):
        import scipy.ndimage

        functions["scipy"] = getattr(scipy.ndimage, f"{name}_filter")
    image = np.random.default_rng(0).random((128, 128), np.float32)
    for function in functions.values():
        function(image, FILTERS[name])
    crops, totals = [image[:height, :width].copy() for height, width in _sizes(_CROP_SIDES, CROPS)], {}
    for side, function in functions.items():
        totals[side] = statistics.fmean([_seconds(function, crop, FILTERS[name]) for crop in crops])
    return totals


def layer_on_new_sizes(name: str, layout: str) -> Seconds:
    axis = -1 if layout == "last" else 1
    depthwise, dense = (np.ones((CHANNELS, channels, 3, 3), np.float32) for channels in (1, CHANNELS))
    call = {
        "pool": lambda x: slidewin.max_pool(x, (3, 3), 2, 1, channel_axis=axis),
        "depthwise": lambda x: slidewin.depthwise_conv(x, depthwise, padding=1, channel_axis=axis),
        "dense": lambda x: slidewin.conv(x, dense, padding=1, channel_axis=axis),
    }[name]
    memory = np.ones(CHANNELS * 128 * 128, np.float32)

    def image(size: tuple[int, ...]) -> object:
        return np.ndarray((1, *size, CHANNELS) if layout == "last" else (1, CHANNELS, *size), np.float32, memory)

    call(image((128, 128)))
    return _beyond_the_run(call, map(image, _sizes(_CROP_SIDES, LAYER_CALLS)))


def network_on_new_sizes(name: str) -> Seconds:
    import torch
    from torchvision import models

    from slidewin._bench.networks.speed import compiled

    torch._dynamo.config.fail_on_recompile_limit_hit = True  # or eager would be timed in our name
    call = compiled(models.get_model(name).eval(), freeze=True, dynamic=True)
    with torch.inference_mode():
        call(torch.randn(1, 3, 324, 332))  # Dynamo would take equal sides to be always equal
        return _beyond_the_run(call, (torch.randn(1, 3, *size) for size in _sizes(_IMAGE_SIDES, NETWORK_CALLS)))


def _beyond_the_run(call: Callable[[Image], object], images: Iterator[Image]) -> Seconds:
    """Each lap of a few new sizes is run again at once. So both laps find their data and the machine alike."""
    new: list[float] = []
    repeated: list[float] = []
    while lap := list(itertools.islice(images, _CALLS_PER_LAP)):
        for times in new, repeated:
            times += [_seconds(call, image) for image in lap]
    return {OURS: statistics.fmean(new), REPEATED: statistics.fmean(repeated), BEYOND: _median_excess(new, repeated)}


def _median_excess(longer: Sequence[float], shorter: Sequence[float]) -> float:
    return statistics.median([a - b for a, b in zip(longer, shorter, strict=True)])


def drop_in_on_new_sizes(name: str, layout: str) -> Seconds:
    """Times a torchvision model with the drop-in off and on.

    oneDNN plans for each new shape too, and remembers. So each side has sizes of its own: the other's, transposed.
    """
    import torch
    from torchvision import models

    import slidewin.torch

    options = {"weights_backbone": None} if name in models.list_models(models.segmentation) else {}
    memory_format = torch.channels_last if layout == "last" else torch.contiguous_format
    model = models.get_model(name, **options).eval().to(memory_format=memory_format)
    sizes, totals = random.Random(1), {"torch": 0.0, OURS: 0.0}
    for request in range(-1, REQUESTS):  # the first is not timed, as it pays for what both sides import
        height, width = sizes.randint(128, 520), sizes.randint(128, 520)
        for side in ("torch", OURS) if request % 2 else (OURS, "torch"):
            shape = (height, width) if side == OURS else (width, height)
            x = torch.randn(1, 3, *shape).contiguous(memory_format=memory_format)
            with slidewin.torch.enabled() if side == OURS else nullcontext(), torch.inference_mode():
                totals[side] += _seconds(model, x) * (request >= 0)
    return {side: total / REQUESTS for side, total in totals.items()}


if __name__ == "__main__":
    probes.serve(globals())
