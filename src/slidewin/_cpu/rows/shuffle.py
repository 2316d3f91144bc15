"""Lowers a shuffle to one copy, over the factors of its axes."""

from __future__ import annotations

from slidewin._core import ITEMSIZE, Buffer, Loop, Shape
from slidewin._cpu.jit import CpuProgram
from slidewin._cpu.rows.copy import plan_copy
from slidewin._graph.step import Step
from slidewin._ops.shuffle import Shuffle


def lower_shuffle(program: CpuProgram, step: Step[Shuffle]) -> None:
    op, (x,), y = step.op, step.inputs, step.output
    strides = zip(_factor_strides(op, op.source, x), _factor_strides(op, op.target, y), strict=True)
    if ITEMSIZE[op.dtype]:  # a NumPy string may have no characters
        program.launch(plan_copy(program.target, op.dtype, list(map(Loop, op.factors, strides))), x, y)


def _factor_strides(op: Shuffle, axes: tuple[Shape, ...], array: Buffer) -> list[int]:
    strides = [0] * len(op.factors)
    for axis, stride in zip(axes, array.strides, strict=True):
        for factor in reversed(axis):
            strides[factor] = stride
            stride *= op.factors[factor]
    return strides
