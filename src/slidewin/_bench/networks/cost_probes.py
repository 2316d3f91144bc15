"""What the network-costs suite runs in fresh processes. A request is a model's name, a batch size and more words."""

from __future__ import annotations

import ctypes
import gc
import itertools
import random
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypedDict

import torch
import torch._dynamo
from torch import Tensor, nn

from slidewin._bench import probes
from slidewin._bench.networks import architectures, training
from slidewin._bench.networks.agreement import Reference
from slidewin._bench.networks.cases import WORST
from slidewin._bench.networks.speed import compiled
from slidewin._bench.peers import pytorch
from slidewin._bench.results import OURS
from slidewin._core.reuse import release_memory
from slidewin._cpu.constants import ConstantMemory

_SIDES = range(128, 321)
_TRACED_SIZE = (224, 232)  # Dynamo would take equal sides to be always equal
_CALLS = 5


class NewSizes(TypedDict):
    seconds: dict[str, float]
    memory: dict[str, int]
    graphs: int


class PeakMemory(TypedDict):
    peak: int
    weights: int
    packed: int


class TrainingMemory(TypedDict):
    peak: int
    """The most bytes that steps need, with their gradients and all that is kept for reuse."""
    setup: int
    """What the first step leaves behind besides: graphs, plans and code."""


def first_call(request: str) -> float:
    """Seconds from torch.compile to the first result, for our back end or for "compile", which is Inductor."""
    name, batch, side = request.split()
    network = architectures.build(name)
    x = network.input(int(batch))
    start = time.perf_counter()
    if side != OURS:
        next(pytorch.compiled_network(network.model, x, torch.get_num_threads()))
        return time.perf_counter() - start
    with torch.inference_mode():
        run = compiled(network.model, freeze=True)
        run(x)
        seconds = time.perf_counter() - start
        Reference(network.model, x, network.input(int(batch))).check(run, "frozen")
    return seconds


def first_step(request: str) -> float:
    """As `first_call`, to the end of the first training step."""
    name, batch, side = request.split()
    network = architectures.build(name)
    x = network.input(int(batch))
    start = time.perf_counter()
    outcome = training.outcome_of(training.step_for(side, network.model, x))
    seconds = time.perf_counter() - start
    if side == OURS:
        training.check(outcome, training.outcome_of(training.step_for("torch", network.model, x)))
    return seconds


def new_sizes(request: str) -> NewSizes:
    """The first call at each of many image sizes, and resident bytes after the counts of sizes in the request."""
    name, batch, *counts = request.split()
    network = architectures.build(name)
    others = [size for size in itertools.product(_SIDES, repeat=2) if size != _TRACED_SIZE]
    sizes = random.Random(0).sample(others, max(map(int, counts)))

    def image(size: tuple[int, ...]) -> Tensor:
        return torch.randn(int(batch), *network.sample_shape[:-2], *size)

    torch._dynamo.config.fail_on_recompile_limit_hit = True  # or eager would be timed in our name
    run = compiled(network.model, freeze=True, dynamic=True)
    times: list[float] = []
    with torch.inference_mode():
        run(image(_TRACED_SIZE))
        memory = {"0": _status_bytes("VmRSS")}
        for x in map(image, sizes):
            start = time.perf_counter()
            run(x)
            times.append(time.perf_counter() - start)
            if str(len(times)) in counts:
                memory[str(len(times))] = _status_bytes("VmRSS")
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        Reference(network.model, image(sizes[0]), image(sizes[-1])).check(run, "with dynamic shapes")
    return {"seconds": {OURS: statistics.median(times), WORST: max(times)}, "memory": memory, "graphs": graphs}


def peak_memory(request: str) -> PeakMemory:
    """The most resident bytes that inference adds, for our back end or for "torch", once the first call is over.

    The baseline holds the model, the input, the loaded compiler, and for us what Dynamo keeps of a trace. So what
    counts is what the back end keeps or needs: packed weights, buffers and code.
    """
    name, batch, side = request.split()
    network = architectures.build(name)
    model, x = network.model, network.input(int(batch))
    with torch.inference_mode():
        compiled(nn.Conv2d(3, 4, 3).eval(), freeze=True)(torch.randn(1, 3, 8, 8))
        baseline = _resident_after_trace(model, x, "aot_eager")
        if side == OURS:
            # Even a reset leaves megabytes of each trace. From the third on, every trace leaves about as much.
            second, third = (_resident_after_trace(model, x, "eager") for _ in range(2))
            baseline = third + max(0, third - second)
        run = compiled(model, freeze=True) if side == OURS else model
        peak = _peak_after_first(partial(run, x)) - baseline
        packed = _packed_bytes() if side == OURS else 0  # the check's second input may be traced, and packed, anew
        Reference(model, x, network.input(int(batch))).check(run, "frozen")
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return {"peak": peak, "weights": weights, "packed": packed}


def peak_memory_of_training(request: str) -> TrainingMemory:
    """For our back end or for "torch"."""
    name, batch, side = request.split()
    network = architectures.build(name)
    training.step_for(OURS, nn.Conv2d(3, 4, 3), torch.randn(1, 3, 8, 8))()
    step = training.step_for(side, network.model, network.input(int(batch)))

    def resident_when_idle() -> int:
        step.model.zero_grad()
        release_memory()
        _release_freed_memory()
        return _status_bytes("VmRSS")

    before = resident_when_idle()
    step()
    after = resident_when_idle()
    return {"peak": _peak_after_first(step) - after, "setup": after - before}


def _peak_after_first(call: Callable[[], object]) -> int:
    call()
    _release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak
    for _ in range(_CALLS):
        call()
    return _status_bytes("VmHWM")


def _packed_bytes() -> int:
    return sum(each.nbytes for each in gc.get_objects() if type(each) is ConstantMemory)


def _resident_after_trace(model: nn.Module, x: Tensor, backend: str) -> int:
    torch.compile(model, backend=backend)(x)
    torch.compiler.reset()
    _release_freed_memory()
    return _status_bytes("VmRSS")


def _release_freed_memory() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _status_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"^{field}:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    return int(kilobytes) * 1024


if __name__ == "__main__":
    probes.serve(globals())
