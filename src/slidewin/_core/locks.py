"""Locks that no vanished thread can leave locked, after a fork or at exit."""

from __future__ import annotations

import os
import threading

_locks: list[threading.RLock] = []


def fork_safe_lock() -> threading.RLock:
    """A fork waits for it. It is reentrant, since a finaliser may make a call on a thread that holds it."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        renew = lock._at_fork_reinit  # type: ignore[attr-defined]
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=renew)
    _locks.append(lock)
    return lock


def hold_all() -> None:
    """For the exiting thread, before daemons are stopped. Upper layers make their locks later, and take them first."""
    for lock in reversed(_locks):
        lock.acquire()
