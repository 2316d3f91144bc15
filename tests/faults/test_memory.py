"""Memory and compiled code stay bounded, whatever is asked for."""

import gc
import itertools
import mmap
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import fresh
import geometry
import slidewin
from operations import conv_op, pool_op
from slidewin._core import reuse
from slidewin._core.recording import replay
from slidewin._cpu.lowering import lower
from slidewin._cpu.window.pool import lowering as pools
from slidewin._runtime import disk_cache
from slidewin._runtime.threads import single_threaded

pytestmark = pytest.mark.slow

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MIB = 1 << 20
TINY = np.ones((1, 1, 4, 4), np.float32)
WEIGHT = np.ones((1, 1, 3, 3), np.float32)
ABSURD = {
    "window": lambda: slidewin.max_pool(TINY, 10**9, padding="same"),
    "window past 64 bits": lambda: slidewin.avg_pool(TINY, 10**30, padding=10**30),
    "product of windows": lambda: slidewin.max_pool(TINY, 10**5, padding="same"),
    "dilation": lambda: slidewin.max_pool(TINY, 2, 1, "same", 10**12),
    "padding": lambda: slidewin.max_pool(TINY, 2, padding=10**12),
    "result of padding": lambda: slidewin.avg_pool(TINY, 2, 1, padding=10**7),
    "adaptive result": lambda: slidewin.adaptive_avg_pool(TINY, 10**9),
    "result past 64 bits": lambda: slidewin.adaptive_max_pool(TINY, (1, 2**64)),
    "unpooled result": lambda: slidewin.max_unpool(TINY, np.zeros(TINY.shape, int), 2**32),
    "convolution's padding": lambda: slidewin.depthwise_conv(TINY, WEIGHT, padding=10**9),
    "convolution's dilation": lambda: slidewin.depthwise_conv(TINY, WEIGHT, padding="same", dilation=2**40),
}
# Within the limits, and with small results: each with the sum of its result.
EXTREME = {
    "long window": (lambda: slidewin.max_pool(TINY, (2**24,), 1, "same"), 16),
    "square window": (lambda: slidewin.avg_pool(TINY, 4095, 1, "same", divisor_override=1), 256),
    "dilation": (lambda: slidewin.max_pool(TINY, (3,), 1, "same", 2**22), 16),
    "stride over padding": (lambda: slidewin.avg_pool(TINY, 1, 2**24, 2**24), 1),
    "convolution's dilation": (lambda: slidewin.depthwise_conv(TINY, WEIGHT, padding="same", dilation=2000), 16),
    "convolution's stride": (lambda: slidewin.depthwise_conv(TINY, WEIGHT, stride=2**24, padding=2**24), 9),
}


def process_bytes(field):
    """Field 0 is the address space, and field 1 the resident memory."""
    return int(Path("/proc/self/statm").read_text().split()[field]) * mmap.PAGESIZE


def cap_memory():
    import resource

    slidewin.set_num_threads(1)
    slidewin.max_pool(TINY, 2)
    cap = process_bytes(0) + 512 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))


def refusals():
    cap_memory()
    messages = {}
    for name, call in ABSURD.items():
        with pytest.raises(ValueError) as caught:
            call()
        messages[name] = str(caught.value)
    with pytest.raises(MemoryError):  # a result that is allowed, but too large for this process
        slidewin.adaptive_avg_pool(TINY, (1, 2**32))
    return messages


@linux_only
def test_absurd_sizes_are_refused_under_a_memory_cap():
    for name, message in fresh.run(refusals).items():
        assert "limit" in message, name
        assert str(TINY.shape) in message, name


def extreme_sums():
    cap_memory()
    return {name: float(call().sum()) for name, (call, _) in EXTREME.items()}


@linux_only
def test_sizes_within_the_limits_run_under_a_memory_cap():
    assert fresh.run(extreme_sums) == {name: total for name, (_, total) in EXTREME.items()}


def largest_kernels(sizes):
    """The size of the largest file in the cache, after each window size."""
    largest = []
    for size in sizes:
        x = np.ones((1, size + 40, size + 40), np.float32)
        slidewin.max_pool(x, (size, size), 1, return_indices=True)
        slidewin.avg_pool(x, (size, size), 1)
        slidewin.depthwise_conv(x, np.ones((1, 1, size, size), np.float32))
        largest.append(max(file.stat().st_size for file in disk_cache.directory().iterdir()))
    return largest


def test_code_does_not_grow_with_the_window(tmp_path):
    modest, large = fresh.run(largest_kernels, [41, 401], SLIDEWIN_CACHE_DIR=tmp_path)
    assert large < 2 * modest


def growth_over_different_calls():
    """The growth of resident memory over the last 7,500 of 10,000 calls, and the kernels that all of them needed."""
    image = np.ones((3, 110, 110), np.float32)
    sizes = geometry.generator().permutation(list(itertools.product(range(10, 110), repeat=2)))
    resident = []
    for batch in np.split(sizes, [2500]):
        for height, width in batch:
            assert slidewin.max_pool(image[:, :height, :width], (3, 3), 2, 1).all()
        gc.collect()
        resident.append(process_bytes(1))
    return resident[1] - resident[0], len(disk_cache.entries())


@linux_only
def test_ten_thousand_different_calls(tmp_path):
    growth, kernels = fresh.run(growth_over_different_calls, SLIDEWIN_CACHE_DIR=tmp_path)
    assert growth < 4 * MIB  # about 500 bytes a call, which is less than any plan
    assert kernels <= 24


def lowered(op):
    return lower(op, *([form.layout() for form in forms] for forms in (op.inputs(), op.results())))


HUGE_WINDOWS = {
    "filter": lambda more: conv_op((1, 1, 200_000), (1, 1, 100_000 + more), "float32", {}),
    "square": lambda more: conv_op((1, 1, 400, 400), (1, 1, 300, 300 + more), "float32", {}),
    "column": lambda more: conv_op((1, 1, 200_000, 20), (1, 1, 100_000 + more, 1), "float32", {}),
    "pool": lambda more: pool_op(
        "max_pool", (200_000, 20), "float32", {"kernel_size": (99_000 + more, 2), "stride": 1}
    ),
}


@pytest.mark.parametrize("op", HUGE_WINDOWS.values(), ids=HUGE_WINDOWS)
def test_planning_keeps_no_table_of_a_huge_window(op):
    lowered(op(0))
    tracemalloc.start()
    try:
        for more in range(1, 9):
            lowered(op(more))
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < MIB / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["numpy", "tensor"])
def test_only_threads_that_can_get_a_task_have_scratch(monkeypatch, kind):
    import torch

    monkeypatch.setattr(pools, "_LONG_WINDOW", 302)  # the tile engine makes it one launch, with few and large tiles
    x, options = np.ones((500, 600), np.float32), {"kernel_size": (301, 301), "stride": 1, "padding": "same"}
    ((plan, _),) = lowered(pool_op("max_pool", x.shape, "float32", options)).launches
    sizes, margin = [], 16 * plan.scratch
    memory = np.zeros(plan.tasks * plan.scratch + MIB + margin, np.uint8)

    def new_workspace(size):
        sizes.append(size)
        return -(-memory.ctypes.data // reuse.PAGE) * reuse.PAGE, size, memory

    monkeypatch.setattr(reuse, "new_workspace", new_workspace)
    threads = torch if kind == "tensor" else slidewin
    before = threads.get_num_threads()
    slidewin.release_memory()
    try:
        threads.set_num_threads(16)
        assert slidewin.max_pool(torch.from_numpy(x) if kind == "tensor" else x, **options).all()
    finally:
        threads.set_num_threads(before)
        slidewin.release_memory()
    assert 1 < plan.tasks < 16
    assert sizes == [pytest.approx(plan.tasks * plan.scratch, abs=plan.tasks * reuse.PAGE)]
    assert not memory[-margin:].any()


def peak_bytes(function):
    """Of arrays and Python objects, with no scratch left from earlier calls."""
    slidewin.release_memory()
    tracemalloc.start()
    try:
        single_threaded()(function)()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def tensor_bytes(function):
    """All that PyTorch's allocator hands out meanwhile."""
    import torch

    slidewin.release_memory()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    return sum(max(0, event.nbytes()) for event in profile.kineto_results.events() if event.name() == "[memory]")


STEPS = {
    "max": lambda x, weight: slidewin.max_pool(x, 3, 2, 1),
    "box": lambda x, weight: slidewin.avg_pool(x, 15, 1, "same"),
    "adaptive": lambda x, weight: slidewin.adaptive_avg_pool(x, 7),
    "conv": lambda x, weight: slidewin.depthwise_conv(x, weight, padding=1, activation="relu"),
    "batch norm": lambda x, weight: slidewin.batch_norm(x, training=True, activation="relu"),
    "group norm": lambda x, weight: slidewin.group_norm(x, 2, activation="relu"),
    "shuffle": lambda x, weight: slidewin.pixel_shuffle(x, 2),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
def test_scratch_does_not_grow_with_the_batch(step, channels_last, monkeypatch):
    import torch

    monkeypatch.setattr(replay, "_PLANS_BEFORE_RECORDING", float("inf"))  # a recording takes memory too, once

    def train(batch):
        layout = torch.channels_last if channels_last else torch.contiguous_format
        leaves = [torch.ones(batch, 16, 40, 40).contiguous(memory_format=layout), torch.ones(16, 1, 3, 3)]
        y = STEPS[step](*(leaf.requires_grad_() for leaf in leaves))
        y.backward(y.detach())

    train(61), train(601)  # compiling takes memory too
    assert peak_bytes(lambda: train(600)) < peak_bytes(lambda: train(60)) + MIB / 4


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
def test_a_training_step_allocates_no_tensor_but_its_results(step, channels_last):
    import torch

    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.ones(200, 16, 40, 40).contiguous(memory_format=layout).requires_grad_()
    weight, results = torch.ones(16, 1, 3, 3, requires_grad=True), []

    def train():
        y = STEPS[step](x, weight)
        results.extend([y, *torch.autograd.grad(y, [x, weight][: 1 + (step == "conv")], y.detach())])

    allocated = tensor_bytes(train)
    needed = sum(result.nbytes for result in results) + results[0].numel() * (step == "max")  # and a byte of argmax
    assert needed <= allocated < needed + MIB / 4


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
def test_a_sliced_input_is_neither_copied_nor_padded(step, channels_last):
    whole = np.ones(geometry.in_layout((40, 20, 100, 110), channels_last)[0], np.float32)
    x, weight = (np.moveaxis(whole, -1, 1) if channels_last else whole)[:, 2:18, 1:, :-3], WEIGHT.repeat(16, 0)
    result = STEPS[step](x, weight).nbytes
    assert peak_bytes(lambda: STEPS[step](x, weight)) < result + x.nbytes / 8
