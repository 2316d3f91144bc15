"""Stores one number that comes with the plan. As a constant of a formula, each value would take a kernel of its own."""

from __future__ import annotations

from slidewin._core import Buffer, DType, as_float, contiguous, views
from slidewin._cpu.jit import Builder, CpuProgram, Frame, KernelPlan, Value
from slidewin._cpu.jit.numerics import narrow
from slidewin._cpu.rows.pointwise import lower_pointwise
from slidewin._graph.step import Fusion, Step
from slidewin._ops.elementary import Fill
from slidewin._ops.formulas import X


def store_number(k: Builder, frame: Frame, dtype: DType, args: tuple[Value]) -> None:
    with frame.tasks():
        k.store(frame.pointer(0, dtype), narrow(args[0], dtype))


def lower_number(program: CpuProgram, value: float, y: Buffer) -> None:
    program.launch(
        KernelPlan(program.target, store_number, y.dtype, (as_float(value),), scratch=0, tasks=1, cycles=0), y
    )


def number_like(program: CpuProgram, value: float, dtype: DType, like: Buffer) -> Buffer:
    """Returns a new number, broadcast against an array."""
    number = program.temporary(contiguous(dtype, ()))
    lower_number(program, value, number)
    return views.broadcast(number, like.shape)


def lower_fill(program: CpuProgram, step: Step[Fill]) -> None:
    if step.output.shape:  # x is 0 in this formula, and adding the value to it would lose the sign of a zero
        lower_pointwise(program, step.compute, step.output, Fusion((X + 1) * step.op.value))
    else:
        lower_number(program, step.op.value, step.output)
