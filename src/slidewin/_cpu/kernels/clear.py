"""Filling a dense array with zeros."""

from __future__ import annotations

from typing import Generic, NamedTuple

from slidewin._core.dtypes import ITEMSIZE
from slidewin._core.memory import reach
from slidewin._core.program import Buffer, Program
from slidewin._core.window import ceil_div
from slidewin._cpu.jit import access
from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import Frame, Int
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target
from slidewin._cpu.jit.values import Value

_BYTES_PER_TASK = 64 << 10
_BYTES_PER_CYCLE = 16


class ClearArguments(NamedTuple, Generic[Int]):
    tasks: Int
    nbytes: Int


def clear(k: Builder, frame: Frame, schedule: None, args: ClearArguments[Value]) -> None:
    with frame.tasks(args.tasks) as task:
        first = task * _BYTES_PER_TASK
        access.zero(k, frame.pointer(0, "uint8") + first, k.minimum(args.nbytes - first, _BYTES_PER_TASK))


def lower_clear(program: Program[KernelPlan], target: Target, buffer: Buffer) -> None:
    if 0 not in buffer.shape:
        nbytes = reach(buffer.shape, buffer.strides, ITEMSIZE[buffer.dtype])[1]
        tasks = ceil_div(nbytes, _BYTES_PER_TASK)
        arguments, cycles = ClearArguments(tasks, nbytes), nbytes / _BYTES_PER_CYCLE
        program.launch(KernelPlan(target, clear, None, arguments, scratch=0, tasks=tasks, cycles=cycles), buffer)
