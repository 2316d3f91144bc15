"""Many threads, forks, and the limits on our own threads."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import accuracy
import fresh
import geometry
import slidewin
from slidewin._runtime import compiler, system

pytestmark = pytest.mark.slow

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def pool_ramp(size, kind=np.asarray):
    """Enough work for several threads, with an answer that is quick to check."""
    x = np.arange(1500 * 1000, dtype=np.float32).reshape(1500, 1000)
    accuracy.assert_exact(slidewin.max_pool(kind(x), size, 1), x[size - 1 :, size - 1 :])


def race(callers):
    """All callers meet the same kernels for the first time together, while those are evicted from memory."""
    compiler.MAX_LOADED = 1
    sys.setswitchinterval(1e-5)
    slidewin.set_num_threads(3)
    barrier = threading.Barrier(callers)

    def call(caller):
        rng = geometry.generator(caller)
        barrier.wait()
        for size in (2, 3, 4):
            x = geometry.hard_values(rng, (3, 20 + caller, 40), "float32")
            weight, options = geometry.values(rng, (3, 1, size, size), "float32"), {"kernel_size": (size, size)}
            accuracy.check_pool("max_pool", x, options, *slidewin.max_pool(x, **options, return_indices=True))
            accuracy.check_conv(x, weight, None, {}, slidewin.depthwise_conv(x, weight))
            pool_ramp(size)

    with ThreadPoolExecutor(callers) as executor:
        return len(list(executor.map(call, range(callers))))


def test_many_threads_compile_and_run_at_once(tmp_path):
    assert fresh.run(race, 8, SLIDEWIN_CACHE_DIR=tmp_path) == 8


def test_many_threads_share_one_plan_forward_and_backward():
    import torch

    def step(caller):
        rng = geometry.generator(caller % 6)
        shapes = [(2, 16, 56, 56), (16, 1, 3, 3)]
        leaves = [geometry.to_tensor(geometry.values(rng, shape, "float32")).requires_grad_() for shape in shapes]
        y = slidewin.max_pool(slidewin.depthwise_conv(*leaves, padding=1), 3, 2, 1)
        return y, *torch.autograd.grad(y, leaves, y.detach())

    expected = [step(caller) for caller in range(6)]
    with ThreadPoolExecutor(6) as executor:
        for caller, results in enumerate(executor.map(step, range(48))):
            for found, wanted in zip(results, expected[caller % 6], strict=True):
                accuracy.assert_same_bits(found, wanted)


def in_a_child(function):
    """The exit code of a fork that calls `function`. An alarm ends one that hangs."""
    child = os.fork()
    if child == 0:
        signal.alarm(fresh.PATIENCE // 4)
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def fork_after_use(use_tensors):
    kind = np.asarray
    if use_tensors:
        import torch

        torch.set_num_threads(2)
        kind = torch.from_numpy
    slidewin.set_num_threads(2)
    pool_ramp(2, kind)
    code = in_a_child(lambda: (pool_ramp(2, kind), pool_ramp(3, kind)))
    pool_ramp(4, kind)
    return code


@needs_fork
@pytest.mark.parametrize("use_tensors", [False, True], ids=["arrays", "tensors"])
def test_fork_after_use(use_tensors, tmp_path):
    assert fresh.run(fork_after_use, use_tensors, SLIDEWIN_CACHE_DIR=tmp_path) == 0


def fork_during_a_compile():
    build, compiling, forking = compiler.build_module, threading.Event(), threading.Event()

    def build_once_the_fork_has_begun(*arguments):
        compiling.set()
        forking.wait()
        return build(*arguments)

    compiler.build_module = build_once_the_fork_has_begun
    os.register_at_fork(before=forking.set)  # runs before the hooks that were registered earlier
    with ThreadPoolExecutor(1) as executor:
        other = executor.submit(pool_ramp, 2)
        compiling.wait()
        code = in_a_child(lambda: (pool_ramp(2), pool_ramp(3)))
        other.result()
    return code


@needs_fork
def test_fork_during_a_compile(tmp_path):
    assert fresh.run(fork_during_a_compile, SLIDEWIN_CACHE_DIR=tmp_path) == 0


def exit_during_calls():
    running = threading.Event()

    def call_for_ever():
        while True:
            slidewin.max_pool(np.ones((1500, 1000), np.float32), 2, 1)
            running.set()

    threading.Thread(target=call_for_ever, daemon=True).start()
    return running.wait()


def test_the_interpreter_may_exit_during_a_call():
    assert fresh.run(exit_during_calls)


def threads_used(cpus=None):
    if cpus:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cpus])
    pool_ramp(3)
    return slidewin.get_num_threads(), threading.active_count()


def test_omp_num_threads_is_respected():
    assert fresh.run(threads_used, OMP_NUM_THREADS=1) == [1, 1]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_affinity_is_respected():
    assert fresh.run(threads_used, 1, OMP_NUM_THREADS=8) == [1, 1]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000"}, [2]),
        ({"cpu.max": "max 100000"}, []),
        ({"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "50000 100000"}, [1, 3]),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, [4]),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_container_quotas(tmp_path, files, cores):
    for name, text in {"membership": "0::/pod/job", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert sorted(system.cpu_quotas(tmp_path, tmp_path / "membership")) == cores


def distinct_results_when_denormals_are_flushed(use_tensors):
    """The other thread has started before the caller's mode changes, and so has not inherited it."""
    import torch

    torch.set_num_threads(2)
    slidewin.set_num_threads(2)
    x = np.full((1500, 1000), 1e-40, np.float32)

    def count_zeros():
        y = slidewin.avg_pool(torch.from_numpy(x) if use_tensors else x, 2, 1)
        return float((np.asarray(y).view(np.int32) == 0).mean())

    shares = [{count_zeros()}]
    for flushes in (True, False):
        if torch.set_flush_denormal(flushes):
            shares.append({count_zeros() for _ in range(20)})
    return list(map(sorted, shares))


@pytest.mark.parametrize("use_tensors", [False, True], ids=["arrays", "tensors"])
def test_every_thread_follows_the_callers_float_mode(use_tensors):
    assert fresh.run(distinct_results_when_denormals_are_flushed, use_tensors) == [[0], [1], [0]]
