"""Our own threads. After a call they spin in machine code for about 100 µs, and then sleep in Python.

A call is posted with a number of vacancies. Helpers that are awake take one each; the caller works too,
withdraws the vacancies that are left, and waits only for those that were taken. So a slow waker never delays it.
"""

from __future__ import annotations

import contextlib
import os
import queue
import sys
import threading

import numpy as np

from slidewin._cpu.jit import Builder, Pointer
from slidewin._runtime import compiler
from slidewin._runtime.machine import host_target
from slidewin._runtime.worker import CallWord, publish_float_mode

_VACANCIES, _CALL, _FINISHED = 0, 1, 16  # words of the mailbox
_SPINS = 2000


def lead(k: Builder, *_: object) -> None:
    mailbox, vacancies = Pointer(k.frame[CallWord.TEAM], "int64"), k.frame[CallWord.THREADS] - 1
    publish_float_mode(k, k.frame)
    mailbox[_CALL], mailbox[_FINISHED] = k.frame.address, 0
    k.atomic("xchg", mailbox.at(_VACANCIES), vacancies)
    k.call_address(k.frame[CallWord.WORKER], k.frame.address, k.value(0))
    taken = vacancies - k.maximum(k.atomic("xchg", mailbox.at(_VACANCIES), 0), 0)
    with k.repeat_while(lambda: k.load_shared(mailbox.at(_FINISHED)) < taken):
        k.pause()


def serve(k: Builder, *_: object) -> None:
    """Its frame is the mailbox."""
    mailbox, idle = k.frame, k.variable(0)
    with k.repeat_while(lambda: idle.value < _SPINS):
        k.pause()
        idle.value += 1
        with k.when(k.load_shared(mailbox.at(_VACANCIES)) > 0):
            index = k.atomic("sub", mailbox.at(_VACANCIES), 1)
            with k.when(index > 0):
                call = Pointer(mailbox[_CALL], "int64")
                k.call_address(call[CallWord.WORKER], call.address, index)
                k.atomic("add", mailbox.at(_FINISHED), 1)
                idle.value = 0


class ThreadPool:
    def __init__(self) -> None:
        self._mailbox = np.zeros(2 * _FINISHED, np.int64)
        self.mailbox = self._mailbox.ctypes.data
        self._lead, self._serve = (
            compiler.load(compiler.Source(host_target(), role, None, ""), None) for role in (lead, serve)
        )
        self._busy = threading.Lock()
        self._helpers = 0
        self._asleep: list[queue.SimpleQueue[None]] = []

    def run(self, threads: int, call: bytes) -> bool:
        """Does nothing, and returns False, while another call has the helpers."""
        if self._busy.locked() or sys.is_finalizing():  # Python 3.11 would wait for ever for a new thread
            return False
        with self._busy:
            while self._helpers - len(self._asleep) < threads - 1 and self._add_helper():
                pass
            self._lead.call(call)
        return True

    def _add_helper(self) -> bool:
        if self._asleep:
            self._asleep.pop().put(None)
            return True
        with contextlib.suppress(RuntimeError):  # no thread can be started
            threading.Thread(target=self._help, name="slidewin", daemon=True).start()
            self._helpers += 1
            return True
        return False

    def _help(self) -> None:
        alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        while True:
            self._serve.call(self._mailbox.ctypes.data_as(compiler.FRAME_POINTER))
            if self._mailbox[_VACANCIES] <= 0:  # or else a caller took it for awake while it was waiting for the GIL
                self._asleep.append(alarm)
                alarm.get()


_pools: list[ThreadPool] = []


def shared_pool() -> ThreadPool:
    if not _pools:
        _pools.append(ThreadPool())
    return _pools[0]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)
