"""Stores one number that comes with the plan. As a constant of a formula, each value would take a kernel of its own."""

from __future__ import annotations

from slidewin._core.dtypes import DType
from slidewin._core.program import Buffer, Program
from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import Frame
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.numerics import narrow
from slidewin._cpu.jit.target import Target
from slidewin._cpu.jit.values import Value


def store_number(k: Builder, frame: Frame, dtype: DType, args: tuple[Value]) -> None:
    with frame.tasks(1):
        k.store(frame.pointer(0, dtype), narrow(args[0], dtype))


def lower_number(program: Program[KernelPlan], target: Target, value: float, y: Buffer) -> None:
    program.launch(KernelPlan(target, store_number, y.dtype, (float(value),), scratch=0, tasks=1, cycles=0), y)
