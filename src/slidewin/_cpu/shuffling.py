"""A shuffle as a program: one copy, over the factors of its axes."""

from __future__ import annotations

from collections.abc import Sequence

from slidewin._core.dtypes import ITEMSIZE
from slidewin._core.program import Buffer, Program
from slidewin._core.window import Shape
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target
from slidewin._cpu.kernels.copy import plan_copy
from slidewin._cpu.loops.problem import Loop
from slidewin._ops.shuffle import Shuffle


def lower_shuffle(
    program: Program[KernelPlan], target: Target, op: Shuffle, inputs: Sequence[Buffer], results: Sequence[Buffer]
) -> None:
    (x,), (y,) = inputs, results
    strides = zip(_factor_strides(op, op.source, x), _factor_strides(op, op.target, y), strict=True)
    if ITEMSIZE[op.dtype]:  # a NumPy string may have no characters
        program.launch(plan_copy(target, op.dtype, list(map(Loop, op.factors, strides))), x, y)


def _factor_strides(op: Shuffle, axes: tuple[Shape, ...], array: Buffer) -> list[int]:
    strides = [0] * len(op.factors)
    for axis, stride in zip(axes, array.strides, strict=True):
        for factor in reversed(axis):
            strides[factor] = stride
            stride *= op.factors[factor]
    return strides
