"""Who runs a program: PyTorch's OpenMP team for tensors, and a pool of our own otherwise."""

from __future__ import annotations

import contextlib
import operator
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cache

from slidewin._runtime.executable import Team
from slidewin._runtime.openmp import OpenMpTeam
from slidewin._runtime.system import usable_cores
from slidewin._runtime.thread_pool import MAX_THREADS, pool_team


class _State(threading.local):
    team: Team | None = None


_state = _State()
_chosen: Team | None = None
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
    _chosen = pool_team(operator.index(n))


def get_num_threads() -> int:
    """Returns the most threads that a call on NumPy arrays uses.

    It starts as the least of OMP_NUM_THREADS, the CPUs that the process may run on and its container's quota.
    Efficiency cores are not counted.

    >>> get_num_threads() >= 1
    True
    """
    return (_chosen or _default_team()).size


@contextlib.contextmanager
def running_on(team: Team) -> Iterator[None]:
    """Gives this thread's calls to that team."""
    before, _state.team = _state.team, team
    try:
        yield
    finally:
        _state.team = before


def single_threaded() -> AbstractContextManager[None]:
    """Keeps this thread's calls on this thread, for callers that are workers themselves."""
    return running_on(pool_team(1))


def own_team() -> Team:
    return _state.team or _chosen or _default_team()


def team_of(library: str, size: int) -> Team:
    return _state.team or openmp_team(library, size)


@cache
def openmp_team(library: str, size: int) -> Team:
    """Returns the OpenMP team that `library` is linked to, or our own pool if it has none or a fork has broken it."""
    size = min(size, MAX_THREADS)
    if not _forked:
        with contextlib.suppress(OSError, AttributeError):
            return OpenMpTeam(library, size)
    return pool_team(size)


@cache
def _default_team() -> Team:
    limits = [usable_cores(), MAX_THREADS]
    with contextlib.suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0]))
    return pool_team(min(limit for limit in limits if limit > 0))


def _after_fork() -> None:
    global _forked
    _forked = True
    openmp_team.cache_clear()
    _default_team.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
