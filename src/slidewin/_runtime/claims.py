"""How threads share out tasks, and how they wait.

The tasks are cut into equal *shares*, each with a counter on a cache line of its own. A thread starts on its own share,
whose data it probably still caches, and then goes round the others. It reads a counter before it adds to it, so only a
race wastes an atomic operation. After a few empty shares it pauses its round, so that it can report what it has done.

Reports to one counter would queue up. So each *group* of a few shares has its own, and the thread that completes a
group reports that to the counter for all.
"""

from __future__ import annotations

import sys
from functools import cache

from slidewin._cpu.jit import Builder, Int, Operand, Pointer, Value, quotient
from slidewin._cpu.jit.frame import MOST_OPERANDS, NO_TASK, FrameWord
from slidewin._runtime.system import address_of_function, system_library

SHARES_PER_GROUP = 8
EMPTY_SHARES_PER_CLAIM = 2
SPINS_PER_CLAIM = 4
"""A thread that waits goes on with its round after so many spins."""
_SPINS_PER_YIELD = 64
"""These take one to three microseconds. A longer wait may be for a thread that needs this very core."""


class ClaimWord:
    """These words of a frame follow its operands, and say how far a thread has come in its round.

    The first share's counter is at COUNTERS. The others follow PITCH bytes apart, and then those of the groups. The
    thread is at this SHARE, with UNSEEN shares to go. It has yet to report so many CLAIMED tasks, all of one GROUP.
    """

    _FIRST = FrameWord.OPERANDS + MOST_OPERANDS
    TASKS, BACKWARDS, SHARES, COUNTERS, PITCH, SHARE, UNSEEN, CLAIMED, GROUP, END = range(_FIRST, _FIRST + 10)


def begin_round(frame: Pointer, tasks: Value, shares: Value, own_share: Operand, counters: Pointer) -> None:
    frame[ClaimWord.TASKS], frame[ClaimWord.COUNTERS] = tasks, counters.address
    frame[ClaimWord.SHARES], frame[ClaimWord.UNSEEN], frame[ClaimWord.SHARE] = shares, shares, own_share
    frame[ClaimWord.CLAIMED] = 0


def claim(k: Builder, *_: object) -> None:
    """Kernels call this function with their frame."""
    claim_into(k, k.frame)


def claim_into(k: Builder, frame: Pointer) -> None:
    """Puts the thread's next task in its frame, or `NO_TASK`."""
    task, empty_shares = k.variable(NO_TASK), k.variable(0)

    def goes_on() -> Value:
        must_report = (frame[ClaimWord.CLAIMED] > 0) & _group_of(frame[ClaimWord.SHARE]).differs(frame[ClaimWord.GROUP])
        is_patient = empty_shares.value < EMPTY_SHARES_PER_CLAIM
        return (task.value < 0) & (frame[ClaimWord.UNSEEN] > 0) & is_patient & ~must_report

    with k.repeat_while(goes_on):
        share = frame[ClaimWord.SHARE]
        first, end, counter = _first_task(frame, share), _first_task(frame, share + 1), _counter(frame, share)
        taken = k.variable(k.load_shared(counter))
        with k.when(first + taken.value < end):
            taken.value = k.atomic("add", counter, 1)
        with k.either(first + taken.value < end) as (found, empty):
            with found:
                task.value = k.select(frame[ClaimWord.BACKWARDS] > 0, end - 1 - taken.value, first + taken.value)
                frame[ClaimWord.CLAIMED] += 1
                frame[ClaimWord.GROUP] = _group_of(share)
            with empty:
                empty_shares.value += 1
        with k.when(first + taken.value + 1 >= end):
            frame[ClaimWord.SHARE] = k.select((share + 1).equals(frame[ClaimWord.SHARES]), 0, share + 1)
            frame[ClaimWord.UNSEEN] -= 1
    frame[FrameWord.TASK] = task.value


def report(k: Builder, frame: Pointer, done: Pointer) -> Value:
    """Counts the thread's claimed tasks as done. Returns whether all now are. `done` counts those of whole groups."""
    group, shares, claimed = frame[ClaimWord.GROUP], frame[ClaimWord.SHARES], frame[ClaimWord.CLAIMED]
    frame[ClaimWord.CLAIMED] = 0
    first_share = group * SHARES_PER_GROUP
    tasks = _first_task(frame, k.minimum(first_share + SHARES_PER_GROUP, shares)) - _first_task(frame, first_share)
    is_over = k.variable((k.atomic("add", _counter(frame, shares + group), claimed) + claimed).equals(tasks))
    with k.when(is_over.value & (shares > SHARES_PER_GROUP)):
        is_over.value = (k.atomic("add", done, tasks) + tasks).equals(frame[ClaimWord.TASKS])
    return is_over.value


def rows_for(shares: Int) -> Int:
    """Returns how many counters so many shares and their groups have, or one more."""
    return shares + shares // SHARES_PER_GROUP + 1


def _first_task(frame: Pointer, share: Value) -> Value:
    return quotient(frame[ClaimWord.TASKS] * share, frame[ClaimWord.SHARES])


def _group_of(share: Value) -> Value:
    return share // SHARES_PER_GROUP


def _counter(frame: Pointer, number: Value) -> Pointer:
    return Pointer(frame[ClaimWord.COUNTERS], "int64") + number * frame[ClaimWord.PITCH]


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
    return address_of_function(system_library(), "SwitchToThread" if sys.platform == "win32" else "sched_yield")
