"""The network-costs suite: the first call, new image sizes, and memory. Each figure comes from a fresh process."""

from __future__ import annotations

import ctypes
import gc
import itertools
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch._dynamo
from torch import Tensor, nn

import slidewin
from slidewin._bench import probes
from slidewin._bench.job import Request
from slidewin._bench.networks import architectures, training
from slidewin._bench.networks.agreement import Reference
from slidewin._bench.networks.cases import (
    FIRST_CALL,
    NEW_SIZES,
    PACKED,
    PEER_TITLES,
    SETUP,
    WEIGHTS,
    WORST,
    NetworkCase,
)
from slidewin._bench.networks.speed import compiled
from slidewin._bench.peers import pytorch
from slidewin._bench.results import OURS, ResultRow

SIZE_COUNTS = (0, 100, 500, 1000)
"""Resident memory is read after so many distinct sizes."""

_SIDES = range(128, 321)
_TRACED_SIZE = (224, 232)  # Dynamo would take equal sides to be always equal
_CALLS = 5
# Freed tensors go back to the system, page by page, so that resident memory is what is in use.
_EXACT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536", "THP_MEM_ALLOC_ENABLE": "0"}


def measure_cost(request: Request, case: NetworkCase, peer_names: Sequence[str], row: ResultRow) -> None:
    def run(probe: Callable[..., probes.Outcome], *arguments: object, **settings: str) -> probes.Outcome:
        return probes.run(probe, case.model, case.batch, *arguments, threads=request.threads, **settings)

    def with_empty_caches(side: str) -> float:
        with tempfile.TemporaryDirectory() as empty:
            inductor = {"TORCHINDUCTOR_CACHE_DIR": empty, "TORCHINDUCTOR_COMPILE_THREADS": str(request.threads)}
            return run(first_step if case.trains else first_call, side, **inductor)

    if case.cost == FIRST_CALL:
        row.seconds[OURS] = with_empty_caches(OURS)
        if "compile" in peer_names:
            with row.noting_failure(PEER_TITLES["compile"]):
                row.seconds["compile"] = with_empty_caches("compile")
    elif case.cost == NEW_SIZES:
        row.seconds, row.memory, row.graphs = run(new_sizes, SIZE_COUNTS)
    else:
        for side in (OURS, "torch") if "torch" in peer_names else (OURS,):
            if case.trains:
                row.memory |= run(peak_memory_of_training, side, **_EXACT_MEMORY)
            else:
                row.memory |= run(peak_memory, side, side == OURS and not request.against, **_EXACT_MEMORY)


def first_call(name: str, batch: int, side: str) -> float:
    """Returns the seconds from torch.compile to the first result, for our back end or for Inductor ("compile")."""
    network = architectures.build(name)
    x = network.input(batch)
    start = time.perf_counter()
    if side != OURS:
        next(pytorch.compiled_network(network.model, x, torch.get_num_threads()))
        return time.perf_counter() - start
    with torch.inference_mode():
        run = compiled(network.model, freeze=True)
        run(x)
        seconds = time.perf_counter() - start
        Reference(network.model, x, network.input(batch)).check(run, "frozen")
    return seconds


def first_step(name: str, batch: int, side: str) -> float:
    """Returns the seconds from torch.compile to the end of the first training step."""
    network = architectures.build(name)
    x = network.input(batch)
    start = time.perf_counter()
    outcome = training.outcome_of(training.step_for(side, network.model, x))
    seconds = time.perf_counter() - start
    if side == OURS:
        training.check(outcome, training.outcome_of(training.step_for("torch", network.model, x)))
    return seconds


def new_sizes(name: str, batch: int, counts: list[int]) -> tuple[dict[str, float], dict[str, int], int]:
    """Returns the seconds of a first call at a size, resident bytes after each count of sizes, and the graphs."""
    network = architectures.build(name)
    others = [size for size in itertools.product(_SIDES, repeat=2) if size != _TRACED_SIZE]
    sizes = random.Random(0).sample(others, max(counts))

    def image(size: tuple[int, ...]) -> Tensor:
        return torch.randn(batch, *network.sample_shape[:-2], *size)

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
            if len(times) in counts:
                memory[str(len(times))] = _status_bytes("VmRSS")
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        Reference(network.model, image(sizes[0]), image(sizes[-1])).check(run, "with dynamic shapes")
    return {OURS: statistics.median(times), WORST: max(times)}, memory, graphs


def peak_memory(name: str, batch: int, side: str, counts_packed: bool) -> dict[str, int]:
    """Returns the most resident bytes that inference adds after its first call, for our back end or for "torch".

    The baseline holds the model, the input, the loaded compiler, and for us what Dynamo keeps of a trace. So what
    counts is what the back end keeps or needs: packed weights, buffers and code.
    """
    network = architectures.build(name)
    model, x = network.model, network.input(batch)
    with torch.inference_mode():
        compiled(nn.Conv2d(3, 4, 3).eval(), freeze=True)(torch.randn(1, 3, 8, 8))
        baseline = _resident_after_trace(model, x, "aot_eager")
        if side == OURS:
            # Even a reset leaves megabytes of each trace. From the third on, every trace leaves about as much.
            second, third = (_resident_after_trace(model, x, "eager") for _ in range(2))
            baseline = third + max(0, third - second)
        run = compiled(model, freeze=True) if side == OURS else model
        peak = _peak_after_first(partial(run, x)) - baseline
        packed = {PACKED: _packed_bytes()} if counts_packed else {}  # the check's second input may be packed anew
        Reference(model, x, network.input(batch)).check(run, "frozen")
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return {side: peak, WEIGHTS: weights, **packed}


def peak_memory_of_training(name: str, batch: int, side: str) -> dict[str, int]:
    """Returns the most bytes that steps need, with their gradients and all that is kept for reuse.

    The set-up is what the first step leaves behind besides: graphs, plans and code.
    """
    network = architectures.build(name)
    training.step_for(OURS, nn.Conv2d(3, 4, 3), torch.randn(1, 3, 8, 8))()
    step = training.step_for(side, network.model, network.input(batch))

    def resident_when_idle() -> int:
        step.model.zero_grad()
        slidewin.release_memory()
        _release_freed_memory()
        return _status_bytes("VmRSS")

    before = resident_when_idle()
    step()
    after = resident_when_idle()
    return {side: _peak_after_first(step) - after, f"{side}, {SETUP}": after - before}


def _peak_after_first(call: Callable[[], object]) -> int:
    call()
    _release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak
    for _ in range(_CALLS):
        call()
    return _status_bytes("VmHWM")


def _packed_bytes() -> int:
    from slidewin._cpu.constants import ConstantMemory  # no public name tells, so --against does not ask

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
