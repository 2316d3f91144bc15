"""Locks that a forked child never inherits in a locked state."""

from __future__ import annotations

import os
import threading


def fork_safe_lock() -> threading.RLock:
    """A fork waits for it. It is reentrant, since a finaliser may make a call on a thread that holds it."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        renew = lock._at_fork_reinit  # type: ignore[attr-defined]
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=renew)
    return lock
