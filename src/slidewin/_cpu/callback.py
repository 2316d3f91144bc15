"""A launch that calls back into Python, on the thread that started the program. With it the others can be timed."""

from __future__ import annotations

from slidewin._cpu.jit import Builder, Frame, KernelPlan, Target, Value
from slidewin._cpu.jit.frame import FrameWord


def call_back(k: Builder, frame: Frame, schedule: None, args: tuple[Value, Value]) -> None:
    with k.when(k.frame[FrameWord.THREAD].equals(0)):
        k.call_address(*args)


def plan_callback(target: Target, function: int, argument: int) -> KernelPlan:
    return KernelPlan(target, call_back, None, (function, argument), scratch=0, tasks=1, cycles=0)
