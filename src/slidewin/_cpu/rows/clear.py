"""Filling a dense array with zeros."""

from __future__ import annotations

from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, Buffer, ceil_div
from slidewin._core.memory import reach
from slidewin._cpu.jit import Builder, CpuProgram, Frame, Int, KernelPlan, Value, access

_BYTES_PER_TASK = 64 << 10
_BYTES_PER_CYCLE = 16


class ClearArguments(NamedTuple, Generic[Int]):
    tasks: Int
    nbytes: Int


def clear(k: Builder, frame: Frame, schedule: None, args: ClearArguments[Value]) -> None:
    with frame.tasks(args.tasks) as task:
        first = task * _BYTES_PER_TASK
        access.zero(k, frame.pointer(0, "uint8") + first, k.minimum(args.nbytes - first, _BYTES_PER_TASK))


def lower_clear(program: CpuProgram, buffer: Buffer) -> None:
    if 0 not in buffer.shape:
        nbytes = reach(buffer.shape, buffer.strides, ITEMSIZE[buffer.dtype])[1]
        tasks = ceil_div(nbytes, _BYTES_PER_TASK)
        arguments, cycles = ClearArguments(tasks, nbytes), nbytes / _BYTES_PER_CYCLE
        program.launch(
            KernelPlan(program.target, clear, None, arguments, scratch=0, tasks=tasks, cycles=cycles), buffer
        )
