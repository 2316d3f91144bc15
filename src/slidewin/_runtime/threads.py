"""Who runs a kernel: PyTorch's OpenMP team for tensors, a pool of our own otherwise."""

from __future__ import annotations

import contextlib
import ctypes
import math
import operator
import os
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

MAX_THREADS = 1024


class Team(NamedTuple):
    size: int
    cycles_per_thread: int
    """This is the least work for which one more thread is worth waking."""
    parallel: int = 0
    """This is the address of GOMP_parallel, or 0 for our own pool."""
    thread_number: int = 0
    """This is the address of omp_get_thread_num."""


_OWN_CYCLES = 40_000
_OPENMP_CYCLES = 24_000


class _State(threading.local):
    alone = False


_state = _State()
_chosen: int | None = None
_forked = False


def set_num_threads(n: int) -> None:
    """Use up to `n` threads for NumPy arrays. Tensors follow `torch.set_num_threads`.

    >>> before = get_num_threads()
    >>> set_num_threads(1)
    >>> get_num_threads()
    1
    >>> set_num_threads(before)
    """
    global _chosen
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n={n!r} must be an integer")
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"n={n!r} must be from 1 to {MAX_THREADS}")
    _chosen = operator.index(n)


def get_num_threads() -> int:
    """Returns the most threads that a call on NumPy arrays uses.

    It starts as the least of OMP_NUM_THREADS, the CPUs that the process may run on and its container's quota.

    >>> get_num_threads() >= 1
    True
    """
    return _chosen or _default_threads()


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """Keep this thread's calls on this thread, for callers that are workers themselves."""
    before, _state.alone = _state.alone, True
    try:
        yield
    finally:
        _state.alone = before


def own_team() -> Team:
    return _own_team(1 if _state.alone else _chosen or _default_threads())


@cache
def _own_team(size: int) -> Team:
    return Team(size, _OWN_CYCLES)


@cache
def openmp_team(library: str, size: int) -> Team:
    """Returns the OpenMP team that `library` is linked to, or our own pool if it has none or a fork has broken it."""
    size = min(size, MAX_THREADS)
    if not _forked:
        with contextlib.suppress(OSError, AttributeError):
            runtime = ctypes.CDLL(library, mode=os.RTLD_NOLOAD)
            functions = runtime.GOMP_parallel, runtime.omp_get_thread_num
            return Team(size, _OPENMP_CYCLES, *(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions))
    return _own_team(size)


@cache
def _default_threads() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, MAX_THREADS]
    with contextlib.suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0]))
    return min(limit for limit in [*limits, *cpu_quotas()] if limit > 0)


def cpu_quotas(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> Iterator[int]:
    """Returns the CPU quotas of this process's control group and its ancestors, in whole cores."""
    groups = {Path()}
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            groups.update([group, *group.parents])
    for group in groups:
        for files in (
            [root / group / "cpu.max"],
            [root / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")],
        ):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _after_fork() -> None:
    global _forked
    _forked = True
    openmp_team.cache_clear()
    _own_team.cache_clear()
    _default_threads.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
