"""Locks that no vanished thread can leave locked, after a fork or at exit."""

from __future__ import annotations

import os
import threading

_locks: list[threading.RLock] = []


def fork_safe_lock() -> threading.RLock:
    """Returns a lock that a fork waits for. It is reentrant, since a finaliser may run while its thread holds it."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        renew = lock._at_fork_reinit  # type: ignore[attr-defined]
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=renew)
    _locks.append(lock)
    return lock


def hold_all() -> None:
    """Takes every lock for good. The exiting thread calls this, so that no daemon is stopped while it holds one.

    The newest lock goes first: upper layers make theirs later, and take them before those of lower layers.
    """
    for lock in reversed(_locks):
        lock.acquire()
