"""From a kernel's finished values to y: a pointwise formula of them and of other arrays, rounding, and the store."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from slidewin._core.dtypes import DType
from slidewin._core.program import Buffer
from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.formulas import emit
from slidewin._cpu.jit.frame import MOST_OPERANDS
from slidewin._cpu.jit.numerics import narrow, widen
from slidewin._cpu.jit.values import Operand, Pointer, Value
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.moves import Spacing
from slidewin._ops.activations import ACTIVATIONS, ActivationName
from slidewin._ops.formulas import DY, Formula, X, operand, size_of, substituted

MOST_FUSED_OPERANDS = MOST_OPERANDS - 6
"""A kernel has at most six arrays of its own."""
_CYCLES_PER_ARRAY = 3


class Fusion(NamedTuple):
    """What a kernel does besides its own work. Each array has y's shape, and stride 0 where it is broadcast."""

    formula: Formula = X
    """Gives y from the kernel's value, which it calls x, and from the `operands`."""
    operands: tuple[Buffer, ...] = ()
    x_scale: Buffer | None = None
    """Of a dense convolution, and with the shape of its x. It multiplies x, but not the padding."""
    sums_channels: bool = False
    """Asks a convolution for partial sums of y's channels. It may decline."""

    @property
    def cycles_per_vector(self) -> int:
        """Roughly. It decides how many threads are woken."""
        return _CYCLES_PER_ARRAY * (1 + len(self.operands)) + size_of(self.formula) // 2


def activation_of(name: ActivationName | None, dy: Buffer | None = None) -> Fusion:
    """With `dy`, it gives the gradient of the activation's input instead of its value."""
    if name is None:
        return Fusion()
    if dy is None:
        return Fusion(ACTIVATIONS[name].value)
    return Fusion(substituted(ACTIVATIONS[name].gradient, {DY: operand(0)}), (dy,))


class Output(NamedTuple):
    """y, or an array that is walked in step with it."""

    dtype: DType
    spacing: Spacing
    """Of a vector's lanes."""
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
    """For several vectors at once. Each output has a place for each of them, or one for all, and a lane's stride."""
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
