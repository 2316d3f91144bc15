"""The interpreter exits cleanly whatever its daemon threads are doing, and the package works until the end."""

import subprocess
import sys
import textwrap

import pytest

import fresh

COMMON = """
import atexit, gc, itertools, threading, time
import numpy as np

def pool(size):
    import slidewin
    return slidewin.max_pool(np.arange(99.0), size)[0]

def at_the_last_collection(function):
    # Leaves garbage whose `__del__` calls `function`, after the exit handlers have run and daemons have stopped.
    gc.set_threshold(0)
    garbage = type("Garbage", (), {"__del__": lambda self: function()})()
    garbage.cycle = garbage
"""

DAEMON_IN_LLVM = """
import llvmlite.binding

inside, emit = threading.Event(), llvmlite.binding.TargetMachine.emit_object

def emit_slowly(machine, module):
    if threading.current_thread().daemon and not inside.is_set():
        with llvmlite.binding.ffi.lib._lock:
            inside.set()
            for _ in range(20):
                emit(machine, module.clone())
            print("compiled", flush=True)
    return emit(machine, module)

llvmlite.binding.TargetMachine.emit_object = emit_slowly
threading.Thread(target=pool, args=[2], daemon=True).start()
inside.wait()
"""
"""Leaves a daemon thread in the middle of a long compile, the first of the two that its call needs."""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the parts of a script with an empty kernel cache. Gives the words that it printed."""
    monkeypatch.setenv("SLIDEWIN_CACHE_DIR", str(tmp_path))

    def run(*parts):
        command = [sys.executable, "-X", "faulthandler", "-c", "".join(map(textwrap.dedent, [COMMON, *parts]))]
        process = subprocess.run(command, capture_output=True, text=True, timeout=fresh.PATIENCE)
        assert (process.returncode, process.stderr) == (0, "")
        return process.stdout.split()

    return run


def test_exit_waits_for_a_compile(run):
    assert run(DAEMON_IN_LLVM) == ["compiled"]


def test_exit_does_not_wait_for_daemons_that_compile_for_ever(run):
    script = """
        def compile_for_ever(dtype):
            import slidewin
            for size in itertools.count(2):
                slidewin.depthwise_conv(np.ones((16, 99, 99), dtype), np.ones((16, 1, size, size), dtype))

        print(pool(2))
        for dtype in ("float16", "float32", "float64"):
            threading.Thread(target=compile_for_ever, args=[dtype], daemon=True).start()
        time.sleep(0.2)
    """
    assert run(script) == ["1.0"]


def test_exit_while_a_daemons_kernel_uses_its_scratch(run):
    """Its workspace must outlive all that Python frees under it."""
    script = """
        import slidewin

        slidewin.set_num_threads(1)
        x, running = np.ones((4, 3000, 3000), np.float32), threading.Event()

        def call_for_ever():
            while True:
                slidewin.avg_pool(x, (61, 61), 1, "same")
                running.set()

        threading.Thread(target=call_for_ever, daemon=True).start()
        print(running.wait())
        time.sleep(0.02)
    """
    assert run(script) == ["True"]


def test_a_finalizer_compiles_after_a_daemon_has(run):
    assert run("at_the_last_collection(lambda: print(pool(3)))", DAEMON_IN_LLVM) == ["compiled", "2.0"]


def test_a_finalizer_has_work_for_several_threads(run):
    """No thread can start by then, and Python 3.11 waits for ever for one that was asked to."""
    script = """
        import slidewin

        slidewin.set_num_threads(2)
        print(pool(2))
        at_the_last_collection(lambda: print(slidewin.max_pool(np.ones((1500, 1000)), 2, 1).min()))
    """
    assert run(script) == ["1.0", "1.0"]


@pytest.mark.parametrize("imports", ["", "import slidewin\n"], ids=["before_import", "after_import"])
def test_an_exit_handler_compiles(run, imports):
    assert sorted(run(imports, "atexit.register(lambda: print(pool(3)))", DAEMON_IN_LLVM)) == ["2.0", "compiled"]


def test_an_exit_handler_waits_for_a_daemon_that_compiles(run):
    """As one does that drains a worker's queue. It is registered first, so it runs after the package's own."""
    script = """
        go = threading.Event()
        worker = threading.Thread(target=lambda: go.wait() and print(pool(3)), daemon=True)
        worker.start()
        atexit.register(lambda: (go.set(), worker.join()))
        print(pool(2))
    """
    assert run(script) == ["1.0", "2.0"]


def test_dropping_the_exit_handlers_is_no_exit(run):
    """The children of multiprocessing drop them."""
    script = """
        print(pool(2))
        atexit._clear()
        worker = threading.Thread(target=lambda: print(pool(3)))
        worker.start()
        worker.join()
    """
    assert run(script) == ["1.0", "2.0"]
