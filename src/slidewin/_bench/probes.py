"""Measurements that need a fresh process. This file is also their script, so it imports nothing heavy at the top."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def run(probe: Callable[[str], float], argument: str, threads: int) -> float:
    """`probe(argument)` in a new interpreter, whose kernel cache is empty."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    with tempfile.TemporaryDirectory() as cache:
        settings = dict.fromkeys(_THREAD_VARIABLES, str(threads)) | {"SLIDEWIN_CACHE_DIR": cache, "PYTHONPATH": path}
        command = [sys.executable, "-P", __file__, probe.__name__, argument]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{probe.__name__} failed with status {done.returncode}:\n{done.stderr}")
    return float(done.stdout)


def matrix_product(dtype: str) -> float:
    import numpy as np

    size = 1536
    a, b, c = np.ones((3, size, size), dtype)
    return 2 * size**3 / min(timeit.repeat(lambda: np.matmul(a, b, out=c), number=1, repeat=10))


def first_call(layout: str) -> float:
    """Importing NumPy and slidewin, and pooling ResNet-18's first activation."""
    start = time.perf_counter()
    import slidewin

    slidewin.max_pool(_ones(64, 112, 112, layout), 3, 2, 1)
    return time.perf_counter() - start


def many_sizes(layout: str) -> float:
    """Pooling 300 colour images, each of another size, compiling included."""
    import random

    import slidewin

    total = 0.0
    for size in random.Random(0).sample(range(512 * 512), 300):
        image = _ones(3, 16 + size // 512, 16 + size % 512, layout)
        start = time.perf_counter()
        slidewin.max_pool(image, 3, 2, 1)
        total += time.perf_counter() - start
    return total


def compile_31x31(layout: str) -> float:
    """The first 31x31 convolution of a process, on an input too small for its run to count."""
    import numpy as np

    import slidewin

    x, weight = _ones(16, 64, 64, layout), np.ones((16, 1, 31, 31), np.float32)
    return timeit.timeit(lambda: slidewin.depthwise_conv(x, weight, padding=15), number=1)


def call_overhead(kind: str) -> float:
    """A repeated call on a tiny "numpy" array or "tensor", allocation included."""
    import slidewin

    x = _ones(1, 4, 4, "first")
    if kind == "tensor":
        import torch

        x = torch.from_numpy(x)
    return min(timeit.repeat(lambda: slidewin.max_pool(x, 2), number=500, repeat=20)) / 500


def _ones(channels: int, height: int, width: int, layout: str) -> Any:
    import numpy as np

    if layout == "first":
        return np.ones((1, channels, height, width), np.float32)
    return np.ones((1, height, width, channels), np.float32).transpose(0, 3, 1, 2)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](sys.argv[2]))
