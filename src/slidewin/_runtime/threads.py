"""How many threads of our own pool run a call on NumPy arrays."""

from __future__ import annotations

import contextlib
import operator
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cache

from slidewin._runtime.executable import Team
from slidewin._runtime.system import usable_cores
from slidewin._runtime.thread_pool import MAX_THREADS, pool_team


class _Override(threading.local):
    """Where a thread has a team here, that runs its calls on arrays and on tensors."""

    team: Team | None = None


override = _Override()
forks = 0
"""This process is so many forks away from the one that imported slidewin."""
_chosen: Team | None = None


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
    On macOS and Linux, cores that the system rates as much slower than the others are not counted.

    >>> get_num_threads() >= 1
    True
    """
    return (_chosen or _default_team()).size


@contextlib.contextmanager
def running_on(team: Team) -> Iterator[None]:
    """Gives this thread's calls to that team."""
    before, override.team = override.team, team
    try:
        yield
    finally:
        override.team = before


def single_threaded() -> AbstractContextManager[None]:
    """Keeps this thread's calls on this thread, for callers that are workers themselves."""
    return running_on(pool_team(1))


def own_team() -> Team:
    return override.team or _chosen or _default_team()


@cache
def _default_team() -> Team:
    limits = [usable_cores(), MAX_THREADS]
    with contextlib.suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0]))
    return pool_team(min(limit for limit in limits if limit > 0))


def _after_fork() -> None:
    global forks
    forks += 1
    _default_team.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
