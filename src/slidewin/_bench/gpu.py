"""Timing on a CUDA device: replays of a captured graph, with the cost of launching measured apart."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable

import torch

_REPLAY_SECONDS = 1e-3
_MOST_CALLS = 32
_LAUNCHES = 9


def prepare() -> None:
    """Puts all later work on one side stream.

    The default stream cannot be captured, and a backward pass runs on the stream of its forward pass, so the
    two must share the stream that is captured.
    """
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    torch.cuda.set_stream(torch.cuda.Stream())


def release() -> None:
    """Hands back the memory of graphs that are no longer held."""
    gc.collect()
    torch.cuda.empty_cache()


def launch_cost(call: Callable[[], object]) -> float:
    """Returns the seconds that the host spends in a call, with the device idle so that no queue can fill."""
    samples = []
    for _ in range(_LAUNCHES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return statistics.median(samples)


def replay_stopwatch(call: Callable[[], object]) -> Callable[[], float]:
    """Captures `call`, several times over if it is short, and returns what times one call on the device."""
    for _ in range(3):  # compiling and autotuning cannot be captured
        once = _device_seconds(call)
    calls = max(1, min(_MOST_CALLS, int(_REPLAY_SECONDS / once)))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(calls):
            call()

    def stopwatch() -> float:
        graph.replay()  # keeps the device busy while the timed replay is launched
        return _device_seconds(graph.replay) / calls

    return stopwatch


def _device_seconds(call: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return max(start.elapsed_time(end) / 1000, 1e-9)
