"""From a kernel's finished values to y: a pointwise formula of them and of other arrays, rounding, and the store."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from slidewin._core import Buffer, DType
from slidewin._cpu.jit import Builder, Operand, Pointer, Value
from slidewin._cpu.jit.formulas import emit
from slidewin._cpu.jit.numerics import narrow, widen
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.moves import Spacing
from slidewin._graph.step import Fusion
from slidewin._ops.activations import ACTIVATIONS, ActivationName
from slidewin._ops.formulas import DY, Formula, operand, substituted

_CYCLES_PER_ARRAY = 3


def cycles_per_vector(fusion: Fusion) -> int:
    """This rough estimate decides how many threads are woken."""
    return _CYCLES_PER_ARRAY * (1 + len(fusion.operands)) + fusion.formula.size // 2


def activation_of(name: ActivationName | None, dy: Buffer | None = None) -> Fusion:
    """Returns the epilogue that applies an activation. With `dy`, it gives the gradient of its input instead."""
    if name is None:
        return Fusion()
    if dy is None:
        return Fusion(ACTIVATIONS[name].value)
    return Fusion(substituted(ACTIVATIONS[name].gradient, {DY: operand(0)}), (dy,))


class Output(NamedTuple):
    """This describes y, or an operand of the epilogue, which is walked in step with y."""

    dtype: DType
    spacing: Spacing
    """The lanes of a vector lie this far apart."""
    moves_with_pixels: bool = True


class Epilogue(NamedTuple):
    formula: Formula
    outputs: tuple[Output, ...]


def finish(
    k: Builder,
    epilogue: Epilogue,
    values: Sequence[Value],
    places: Sequence[Sequence[Pointer]],
    strides: Sequence[Operand],
    count: Value | None,
) -> None:
    """Applies the epilogue to several vectors, and stores the first `count` lanes of each.

    Each output has a place for each vector, or one for all, and the stride of its lanes. The first output is y.
    """
    dtype, lanes, (y, *operands) = values[0].dtype, values[0].lanes, epilogue.outputs
    loaded = [
        [widen(value, dtype) for value in moves.load_each(k, at, lanes, count, output.spacing, stride)]
        for output, at, stride in zip(operands, places[1:], strides[1:], strict=True)
    ]
    results = [
        emit(epilogue.formula, *[each[number % len(each)] for each in loaded], x=value)
        for number, value in enumerate(values)
    ]
    moves.store_each(k, places[0], [narrow(value, y.dtype) for value in results], count, y.spacing, strides[0])
