"""The CPU's own clock, by which machine code times itself."""

from __future__ import annotations

import time
from functools import cache

import numpy as np

from slidewin._cpu.jit import Builder, Frame, KernelPlan, Target, Value
from slidewin._runtime import compiler

_CALIBRATION_SECONDS = 0.02


def ticks(k: Builder) -> Value:
    return k.compute(k.call("i64", "readcyclecounter"), "int64")


def store_ticks(k: Builder, frame: Frame, schedule: None, arguments: tuple[()]) -> None:
    with frame.tasks():
        frame.pointer(0, "int64")[0] = ticks(k)


def plan_reading(target: Target) -> KernelPlan:
    """Returns a kernel that stores the time in its operand. Between launches, it adds no barrier."""
    return KernelPlan(target, store_ticks, None, (), scratch=0, tasks=1, cycles=0)


def read_clock(k: Builder, *_: object) -> None:
    k.frame[0] = ticks(k)


def now() -> int:
    word = np.zeros(1, np.int64)
    compiler.load_routine(read_clock).call(word.ctypes.data_as(compiler.FRAME_POINTER))
    return int(word[0])


@cache
def seconds_per_tick() -> float:
    now()  # which may have to be compiled
    first, start = now(), time.perf_counter()
    time.sleep(_CALIBRATION_SECONDS)
    last, end = now(), time.perf_counter()
    return (end - start) / (last - first)
