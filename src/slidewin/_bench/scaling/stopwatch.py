"""Teams that measure the programs that they are given."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slidewin._cpu.jit import Builder, Pointer
from slidewin._cpu.jit.frame import NO_TASK, FrameWord
from slidewin._runtime import clock, compiler
from slidewin._runtime.claims import claim_into
from slidewin._runtime.executable import Executable, Start, Team
from slidewin._runtime.worker import CallWord, LaunchWord, OperandWord, SegmentWord, TableWord


class Segment(NamedTuple):
    turns: int
    launches: int
    most_tasks: int
    """All its launches have so many tasks in a turn, unless some are left out."""


class ProgramLog(NamedTuple):
    """A log has an entry for each task in the order of one thread, and after each launch an entry for `NO_TASK`."""

    threads: int
    """The real team would have run the program on so many."""
    segments: list[Segment]
    tasks: NDArray[np.int64]
    seconds: NDArray[np.float64]


class _LogWord:
    """A log's entries, each a time and a task, follow these words. COUNT says how many there are."""

    IS_COLD, COUNT, ENTRIES = range(3)


def claim_and_log(k: Builder, *_: object) -> None:
    """Takes the place of `claim`. If the log is cold, it sends a kernel back after each task, to be entered anew."""
    frame = k.frame
    log = Pointer(Pointer(frame[FrameWord.FLAGS], "int64")[CallWord.TEAM], "int64")
    is_in_kernel = frame[FrameWord.TASK] > NO_TASK
    frame[FrameWord.TASK] = NO_TASK
    with k.when(~is_in_kernel | log[_LogWord.IS_COLD].equals(0)):
        claim_into(k, frame)
        with k.when(~is_in_kernel | (frame[FrameWord.TASK] > NO_TASK)):
            entry = log.at(_LogWord.ENTRIES + 2 * log[_LogWord.COUNT])
            entry[0], entry[1] = clock.ticks(k), frame[FrameWord.TASK]
            log[_LogWord.COUNT] += 1


class _Measuring(Team):
    """Programs are planned as for the `real` team."""

    def __init__(self, real: Team) -> None:
        self.real, self.size = real, real.size

    def threads_for(self, executable: Executable) -> int:
        return self.real.threads_for(executable)

    def starter(self, threads: int) -> Start:
        return self.real.starter(threads)


class ProgramTimer(_Measuring):
    """It runs programs on the real team, and adds up their `seconds`."""

    seconds = 0.0

    def enlist(self, executable: Executable) -> tuple[int, Start]:
        threads, start = self.real.enlist(executable)
        self.address = self.real.address
        return threads, partial(self._time, start)

    def _time(self, start: Start, call: bytes) -> None:
        before = time.perf_counter()
        start(call)
        self.seconds += time.perf_counter() - before


class TaskTimer(_Measuring):
    """It runs programs on this thread alone, and keeps their `logs`.

    A *cold* task has a kernel's whole set-up to itself, as a thread's first has. Otherwise each follows the one before.
    """

    def __init__(self, real: Team, is_cold: bool) -> None:
        super().__init__(real)
        self._is_cold = is_cold
        self.logs: list[ProgramLog] = []

    def enlist(self, executable: Executable) -> tuple[int, Start]:
        return 1, partial(self._run, executable)

    def _run(self, executable: Executable, call: bytes) -> None:
        segments, table = list(segments_of(executable)), np.array(executable.table, np.int64)
        table[TableWord.CLAIM] = compiler.load_routine(claim_and_log).address
        entries = sum([each.turns * (each.most_tasks + each.launches) for each in segments])
        log = np.full(_LogWord.ENTRIES + 2 * entries, 0, np.int64)  # unlike `zeros`, this leaves no page to fault in
        log[_LogWord.IS_COLD] = self._is_cold
        words = ctypes.cast(ctypes.c_char_p(call), ctypes.POINTER(ctypes.c_int64))
        words[CallWord.TABLE], words[CallWord.TEAM] = table.ctypes.data, log.ctypes.data
        executable.worker.call(call)
        ticks, tasks = log[_LogWord.ENTRIES :].reshape(-1, 2)[: log[_LogWord.COUNT]].T
        seconds = np.diff(ticks, append=ticks[-1:]) * clock.seconds_per_tick()
        self.logs.append(ProgramLog(self.threads_for(executable), segments, tasks, seconds))


def segments_of(executable: Executable) -> Iterator[Segment]:
    table, start = executable.table, TableWord.FIRST_SEGMENT
    for _ in range(table[TableWord.SEGMENTS]):
        launch, tasks = start + SegmentWord.FIRST_LAUNCH, 0
        for _ in range(table[start + SegmentWord.LAUNCHES]):
            tasks += table[launch + LaunchWord.TASKS]
            launch += LaunchWord.OPERANDS + OperandWord.WORDS * table[launch + LaunchWord.OPERAND_COUNT]
        yield Segment(table[start + SegmentWord.TURNS], table[start + SegmentWord.LAUNCHES], tasks)
        start = launch
