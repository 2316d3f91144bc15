"""Measurements that need a fresh process. This file is also their script, so it imports nothing heavy at the top."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

Outcome = TypeVar("Outcome")

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def run(probe: Callable[..., Outcome], *arguments: object, threads: int, **settings: str) -> Outcome:
    """Returns `probe(*arguments)` from a new interpreter, which has these environment variables and an empty cache.

    The probe's file is run as a script, and must then call `serve`.
    """
    with tempfile.TemporaryDirectory() as empty:
        variables = environment() | dict.fromkeys(_THREAD_VARIABLES, str(threads)) | {"SLIDEWIN_CACHE_DIR": empty}
        command = [sys.executable, "-P", probe.__code__.co_filename, probe.__name__, json.dumps(arguments)]
        done = subprocess.run(command, env=variables | settings, capture_output=True, text=True)
    if done.returncode:
        errors = re.findall(r"^[\w.]+: .*", done.stderr, re.MULTILINE)  # the last goes first, as a note is cut short
        cause = errors[-1] if errors else ""
        raise RuntimeError(f"{probe.__name__} failed with status {done.returncode}: {cause}\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def environment() -> dict[str, str]:
    """Returns the environment variables with which a new interpreter imports this copy of slidewin."""
    paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def serve(probes: Mapping[str, Callable[..., object]]) -> None:
    print(json.dumps(probes[sys.argv[1]](*json.loads(sys.argv[2]))))


def matrix_product(dtype: str) -> float:
    import numpy as np

    size = 1536
    a, b, c = np.ones((3, size, size), dtype)
    return 2 * size**3 / min(timeit.repeat(lambda: np.matmul(a, b, out=c), number=1, repeat=10))


def first_call(layout: str) -> float:
    """Times importing NumPy and slidewin, and pooling ResNet-18's first activation."""
    start = time.perf_counter()
    import slidewin

    slidewin.max_pool(_ones(64, 112, 112, layout), 3, 2, 1)
    return time.perf_counter() - start


def many_sizes(layout: str) -> float:
    """Times pooling 300 colour images, each of another size, compiling included."""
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
    """Times the first 31x31 convolution of a process, on an input too small for its run to count."""
    import numpy as np

    import slidewin

    x, weight = _ones(16, 64, 64, layout), np.ones((16, 1, 31, 31), np.float32)
    return timeit.timeit(lambda: slidewin.depthwise_conv(x, weight, padding=15), number=1)


def call_overhead(kind: str) -> float:
    """Times a repeated call on a tiny "numpy" array or "tensor", allocation included."""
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
    serve(globals())
