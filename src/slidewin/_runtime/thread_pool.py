"""Our own threads. They live in machine code, and never need the GIL. After a call they spin, and then they sleep.

A caller posts its call on a board, with a number of vacancies. Helpers that are awake take one each. The caller works
too, withdraws the vacancies that are left, and waits only for those that were taken. So a slow waker never delays it.
Callers that come at once each post their part of the team.

The caller wakes two sleepers, and so does each helper that still finds a vacancy. So a long call has all its threads
after a few doublings, and a short one pays for no more than two.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from slidewin._core.locks import fork_safe_lock
from slidewin._cpu.jit import Builder, Pointer, Value, quotient
from slidewin._runtime import compiler
from slidewin._runtime.claims import Wait, yield_address
from slidewin._runtime.executable import Executable, Start, Team
from slidewin._runtime.system import address_of_function
from slidewin._runtime.worker import CallWord, join, publish_float_mode

MAX_THREADS = 1024
_CYCLES_PER_THREAD = 40_000
"""This is the least work for which one more thread is worth having."""
_SPINS_BEFORE_SLEEP = 2000
"""These take about 100 µs."""
_WAKES = 2
_APART = 16
"""Words that different threads write lie so far apart, which is the longest cache line of any target."""


class _BoardWord:
    """The first three are addresses of functions. All the calls together have WANTED so many helpers.

    So many SLOTS have ever been in use. Each helper has a word that says whether it is ASLEEP, and then one of LOCKS.
    """

    YIELD, ACQUIRE, RELEASE, SLOTS = range(4)
    CALLERS, WANTED, ASLEEP = _APART, 2 * _APART, 3 * _APART
    LOCKS = ASLEEP + MAX_THREADS
    FIRST_SLOT = LOCKS + MAX_THREADS


class _SlotWord:
    """A slot holds one posted call."""

    VACANCIES, CALL = range(2)
    IS_TAKEN, FINISHED, WORDS = _APART, _APART + 1, 2 * _APART


def lead(k: Builder, *_: object) -> None:
    call = k.frame
    board = Pointer(call[CallWord.TEAM], "int64")
    callers = k.atomic("add", board.at(_BoardWord.CALLERS), 1) + 1
    fair_part = quotient(call[CallWord.TEAM_SIZE] + (callers >> 1), callers)
    vacancies = k.clamp(fair_part, 1, call[CallWord.THREADS]) - 1
    call[CallWord.THREADS] = vacancies + 1
    with k.either(vacancies > 0) as (with_helpers, alone):
        with with_helpers, _posted(k, board, call, vacancies):
            join(k, call, k.value(0))
        with alone:
            join(k, call, k.value(0))
    k.atomic("sub", board.at(_BoardWord.CALLERS), 1)


@contextlib.contextmanager
def _posted(k: Builder, board: Pointer, call: Pointer, vacancies: Value) -> Iterator[None]:
    """Fewer callers than `MAX_THREADS` can have vacancies at once, so there is always a free slot."""
    number = k.variable(0)
    with k.repeat_while(lambda: k.atomic("xchg", _slot(board, number.value).at(_SlotWord.IS_TAKEN), 1) > 0):
        number.value = (number.value + 1) % MAX_THREADS
    slot = _slot(board, number.value)
    with k.when(k.load_shared(board.at(_BoardWord.SLOTS)) <= number.value):
        k.atomic("max", board.at(_BoardWord.SLOTS), number.value + 1)
    publish_float_mode(k, call)
    slot[_SlotWord.CALL], slot[_SlotWord.FINISHED] = call.address, 0
    k.atomic("xchg", slot.at(_SlotWord.VACANCIES), vacancies)
    k.atomic("add", board.at(_BoardWord.WANTED), vacancies)
    _wake_some(k, board)
    yield
    taken = vacancies - k.maximum(k.atomic("xchg", slot.at(_SlotWord.VACANCIES), 0), 0)
    k.atomic("sub", board.at(_BoardWord.WANTED), vacancies)
    wait = Wait(k, board[_BoardWord.YIELD])
    with k.repeat_while(lambda: k.load_shared(slot.at(_SlotWord.FINISHED)) < taken):
        wait.spin()
    k.atomic("xchg", slot.at(_SlotWord.IS_TAKEN), 0)


def serve(k: Builder, *_: object) -> None:
    """Its frame has the board's address and the helper's number. It never returns."""
    board, number = Pointer(k.frame[0], "int64"), k.frame[1]
    wait = Wait(k, board[_BoardWord.YIELD])
    with k.repeat_while(lambda: k.value(True, "mask")):
        with _each_vacancy(k, board, number) as slot:
            thread = k.atomic("sub", slot.at(_SlotWord.VACANCIES), 1)
            with k.when(thread > 0):
                _wake_some(k, board)
                join(k, Pointer(slot[_SlotWord.CALL], "int64"), thread)
                k.atomic("add", slot.at(_SlotWord.FINISHED), 1)
                wait.spins.value = 0
        wait.spin()
        with k.when(wait.spins.value >= _SPINS_BEFORE_SLEEP):
            k.atomic("xchg", board.at(_BoardWord.ASLEEP + number), 1)
            # A caller that has just posted may have taken this helper for awake. Then it wakes itself, or another.
            with _each_vacancy(k, board, number):
                _wake_some(k, board)
            k.call_address(board[_BoardWord.ACQUIRE], board[_BoardWord.LOCKS + number], k.value(1))
            wait.spins.value = 0


def _slot(board: Pointer, number: Value) -> Pointer:
    return board.at(_BoardWord.FIRST_SLOT + number * _SlotWord.WORDS)


@contextlib.contextmanager
def _each_vacancy(k: Builder, board: Pointer, helper: Value) -> Iterator[Pointer]:
    """Loops over the slots that have a vacancy. Only the first helpers look, so that the others fall asleep."""
    with k.when(helper < k.load_shared(board.at(_BoardWord.WANTED))):
        with k.loop(k.load_shared(board.at(_BoardWord.SLOTS))) as (number,):
            slot = _slot(board, number)
            with k.when(k.load_shared(slot.at(_SlotWord.VACANCIES)) > 0):
                yield slot


def _wake_some(k: Builder, board: Pointer) -> None:
    woken = k.variable(0)
    with k.loop(k.minimum(k.load_shared(board.at(_BoardWord.WANTED)), MAX_THREADS)) as (helper,):
        asleep = board.at(_BoardWord.ASLEEP + helper)
        with k.when((woken.value < _WAKES) & (k.load_shared(asleep) > 0)), k.when(k.atomic("xchg", asleep, 0) > 0):
            k.call_address(board[_BoardWord.RELEASE], board[_BoardWord.LOCKS + helper])
            woken.value += 1


class _Pool:
    """A helper sleeps on one of Python's own locks, which are the same on every system and do without the GIL."""

    def __init__(self) -> None:
        self._board = np.zeros(_BoardWord.FIRST_SLOT + MAX_THREADS * _SlotWord.WORDS, np.int64)
        self._board[_BoardWord.YIELD] = yield_address()
        self._board[_BoardWord.ACQUIRE] = address_of_function(ctypes.pythonapi, "PyThread_acquire_lock")
        self._board[_BoardWord.RELEASE] = address_of_function(ctypes.pythonapi, "PyThread_release_lock")
        self.address: int = self._board.ctypes.data
        self._lead, self._serve = compiler.load_routine(lead), compiler.load_routine(serve)
        self._helpers = 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_threads)

    def run(self, vacancies: int, most_helpers: int, call: bytes) -> None:
        """Starts helpers for these vacancies, beside those of the calls under way."""
        if self._helpers < most_helpers:
            wanted = min(most_helpers, vacancies + self._board.item(_BoardWord.WANTED))
            if self._helpers < wanted:
                self._start_helpers(wanted)
        self._lead.call(call)

    def _start_helpers(self, wanted: int) -> None:
        """If the system refuses one, the next call tries again. As it exits, Python 3.11 would wait for ever."""
        with _lock:
            while self._helpers < wanted and not sys.is_finalizing():
                self._helpers += 1  # first, so that no interrupt can give two helpers one number
                try:
                    threading.Thread(target=self._help, args=[self._helpers - 1], name="slidewin", daemon=True).start()
                except RuntimeError:
                    self._helpers -= 1
                    return

    def _forget_threads(self) -> None:
        self._board[_BoardWord.SLOTS :] = 0
        self._helpers = 0

    def _help(self, number: int) -> None:
        lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
        ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(self._board.item(_BoardWord.ACQUIRE))(lock, 0)
        self._board[_BoardWord.LOCKS + number] = lock
        self._serve.call(np.array([self.address, number], np.int64).tobytes())


_shared_pool = cache(_Pool)
_lock = fork_safe_lock()


class PoolTeam(Team):
    """Teams of all sizes draw on one pool."""

    def __init__(self, size: int) -> None:
        self.size = size

    def threads_for(self, executable: Executable) -> int:
        return max(1, min(self.size, executable.tasks, executable.cycles // _CYCLES_PER_THREAD))

    def starter(self, threads: int) -> Start:
        with _lock:
            pool = _shared_pool()
        self.address = pool.address
        return partial(pool.run, threads - 1, self.size - 1)


pool_team = cache(PoolTeam)
