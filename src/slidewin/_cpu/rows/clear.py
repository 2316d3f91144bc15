"""Fills a dense array with zeros."""

from __future__ import annotations

from slidewin._core import Buffer, ceil_div
from slidewin._cpu.jit import Builder, CpuProgram, Frame, KernelPlan, Value, access

_BYTES_PER_TASK = 64 << 10
_BYTES_PER_CYCLE = 16


def clear(k: Builder, frame: Frame, schedule: None, args: tuple[Value]) -> None:
    (nbytes,) = args
    with frame.tasks() as task:
        first = task * _BYTES_PER_TASK
        access.zero(k, frame.pointer(0, "uint8") + first, k.minimum(nbytes - first, _BYTES_PER_TASK))


def lower_clear(program: CpuProgram, buffer: Buffer) -> None:
    if nbytes := buffer.layout().bounds[1]:
        tasks, cycles = ceil_div(nbytes, _BYTES_PER_TASK), nbytes / _BYTES_PER_CYCLE
        program.launch(KernelPlan(program.target, clear, None, (nbytes,), 0, tasks, cycles), buffer)
