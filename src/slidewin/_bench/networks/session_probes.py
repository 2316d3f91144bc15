"""The script of the fresh processes in which a session, ours or ONNX Runtime's, starts up or meets new sizes.

It imports slidewin only if that is the side to be timed.
"""

from __future__ import annotations

import json
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path

import numpy as np

Inputs = Mapping[str, tuple[Sequence[int], str]]
"""Each input has its shape and its dtype."""

WIDTHS = 500
_NARROWEST = 8
"""The narrowest input is so many times narrower than the one that is given."""


def _run_of(module: str, path: str, threads: int) -> Callable[..., object]:
    runtime = import_module(module)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run


def first_result(module: str, path: str, inputs: Inputs, threads: int) -> list[float]:
    """Returns the time of day at the first result, and the most bytes that were resident until then."""
    _run_of(module, path, threads)(None, {name: np.ones(*each) for name, each in inputs.items()})
    (kilobytes,) = re.findall(r"^VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    return [time.time(), int(kilobytes) * 1024]


def new_widths(module: str, path: str, inputs: Inputs, threads: int) -> list[float]:
    """Each call has a new length of its first input's last axis. Returns the mean of all, and of the later half."""
    run, times = _run_of(module, path, threads), []
    feeds = {name: np.ones(*each) for name, each in inputs.items()}
    name, widest = next(iter(feeds.items()))
    widths = range(widest.shape[-1] // _NARROWEST, widest.shape[-1])
    run(None, feeds)
    for width in random.Random(0).sample(widths, min(WIDTHS, len(widths))):
        feeds[name], start = widest[..., :width].copy(), time.perf_counter()
        run(None, feeds)
        times.append(time.perf_counter() - start)
    return [statistics.fmean(times), statistics.fmean(times[len(times) // 2 :])]


if __name__ == "__main__":
    probe = {"first_result": first_result, "new_widths": new_widths}[sys.argv[1]]
    print(json.dumps(probe(*json.loads(sys.argv[2]))))
