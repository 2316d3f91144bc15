"""How threads share out tasks, and how they wait.

The tasks are cut into equal *shares*, each with a counter on a cache line of its own. A thread starts on its own share,
whose data it probably still caches, and then goes round the others. It reads a counter before it adds to it, so only a
race wastes an atomic operation. After a few empty shares it pauses its round, so that it can say what it has done.
"""

from __future__ import annotations

import ctypes
import sys
from functools import cache

from slidewin._cpu.jit import Builder, Operand, Pointer, Value, quotient
from slidewin._cpu.jit.frame import MOST_OPERANDS, NO_TASK, FrameWord

EMPTY_SHARES_PER_CLAIM = 2
SPINS_PER_CLAIM = 4
"""A thread that waits goes on with its round after so many spins."""
_SPINS_PER_YIELD = 64
"""These take one to three microseconds. A longer wait may be for a thread that needs this very core."""


class ClaimWord:
    """These words of a frame follow its operands, and say how far a thread has come in its round.

    The first share's counter is at COUNTERS, and the others follow PITCH bytes apart. The thread is at this SHARE, with
    UNSEEN shares to go, and has CLAIMED so many tasks that it has yet to report.
    """

    _FIRST = FrameWord.OPERANDS + MOST_OPERANDS
    TASKS, BACKWARDS, SHARES, COUNTERS, PITCH, SHARE, UNSEEN, CLAIMED, END = range(_FIRST, _FIRST + 9)


def begin_round(frame: Pointer, tasks: Value, shares: Value, own_share: Operand, counters: Pointer) -> None:
    frame[ClaimWord.TASKS], frame[ClaimWord.COUNTERS] = tasks, counters.address
    frame[ClaimWord.SHARES], frame[ClaimWord.UNSEEN], frame[ClaimWord.SHARE] = shares, shares, own_share
    frame[ClaimWord.CLAIMED] = 0


def claim(k: Builder, *_: object) -> None:
    """Kernels call this function with their frame."""
    claim_into(k, k.frame)


def claim_into(k: Builder, frame: Pointer) -> None:
    """Puts the thread's next task in its frame, or `NO_TASK`."""
    tasks, shares = frame[ClaimWord.TASKS], frame[ClaimWord.SHARES]
    task, empty_shares = k.variable(NO_TASK), k.variable(0)

    def goes_on() -> Value:
        return (task.value < 0) & (empty_shares.value < EMPTY_SHARES_PER_CLAIM) & (frame[ClaimWord.UNSEEN] > 0)

    with k.repeat_while(goes_on):
        share = frame[ClaimWord.SHARE]
        first, end = (quotient(tasks * number, shares) for number in (share, share + 1))
        counter = Pointer(frame[ClaimWord.COUNTERS], "int64") + share * frame[ClaimWord.PITCH]
        taken = k.variable(k.load_shared(counter))
        with k.when(first + taken.value < end):
            taken.value = k.atomic("add", counter, 1)
        with k.either(first + taken.value < end) as (found, empty):
            with found:
                task.value = k.select(frame[ClaimWord.BACKWARDS] > 0, end - 1 - taken.value, first + taken.value)
                frame[ClaimWord.CLAIMED] += 1
            with empty:
                empty_shares.value += 1
        with k.when(first + taken.value + 1 >= end):
            frame[ClaimWord.SHARE] = k.select((share + 1).equals(shares), 0, share + 1)
            frame[ClaimWord.UNSEEN] -= 1
    frame[FrameWord.TASK] = task.value


class Wait:
    """A wait spins, and now and then offers its core to other threads, by the function that `yield_address` gave."""

    def __init__(self, k: Builder, yield_core: Value) -> None:
        self._k, self._yield_core, self.spins = k, yield_core, k.variable(0)

    def spin(self) -> None:
        self._k.pause()
        self.spins.value += 1
        with self._k.when((self.spins.value % _SPINS_PER_YIELD).equals(0)):
            self._k.call_address(self._yield_core)


@cache
def yield_address() -> int:
    if sys.platform == "win32":
        return address_of_function(ctypes.windll.kernel32, "SwitchToThread")
    return address_of_function(ctypes.CDLL(None), "sched_yield")


def address_of_function(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0
