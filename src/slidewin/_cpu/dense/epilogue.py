"""From finished sums to y: a pointwise formula of the sums and of other arrays, rounding, and the store."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from slidewin._core.dtypes import DType
from slidewin._cpu.dense import moves
from slidewin._cpu.dense.moves import Spacing
from slidewin._cpu.dense.problem import Correlation, W
from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.formulas import emit
from slidewin._cpu.jit.numerics import narrow, widen
from slidewin._cpu.jit.values import Operand, Pointer, Value
from slidewin._ops.formulas import Formula, Variable


class Output(NamedTuple):
    """y, or an operand that is broadcast against it."""

    dtype: DType
    spacing: Spacing
    """Of a vector's lanes."""
    moves_with_pixels: bool


class Epilogue(NamedTuple):
    formula: Formula | None
    variables: tuple[Variable, ...]
    outputs: tuple[Output, ...]
    along_channels: bool
    """Whether the lanes of its vectors are channels. Otherwise they are pixels."""


def epilogue_of(problem: Correlation, along_channels: bool) -> Epilogue:
    outputs = []
    for image in problem.outputs:
        step = image.strides.channel if along_channels else image.strides.positions[W]
        outputs.append(Output(image.dtype, moves.spacing_of(step, image.itemsize), any(image.strides.positions)))
    return Epilogue(problem.epilogue, problem.variables, tuple(outputs), along_channels)


def finish(
    k: Builder,
    epilogue: Epilogue,
    sums: Sequence[Value],
    places: Sequence[Sequence[Pointer]],
    strides: Sequence[Operand],
    count: Value | None,
) -> None:
    """For several vectors at once. Each output has a place for each of them, or one for all, and a lane's stride."""
    dtype, lanes, (y, *operands) = sums[0].dtype, sums[0].lanes, epilogue.outputs
    variables: list[dict[str, Value]] = [{"x": value} for value in sums]
    for name, operand, at, stride in zip(epilogue.variables, operands, places[1:], strides[1:], strict=True):
        loaded = [widen(value, dtype) for value in moves.load_each(k, at, lanes, count, operand.spacing, stride)]
        for number, known in enumerate(variables):
            known[name] = loaded[number % len(loaded)]
    if epilogue.formula is not None:
        sums = [emit(epilogue.formula, **known) for known in variables]
    moves.store_each(k, places[0], [narrow(value, y.dtype) for value in sums], count, y.spacing, strides[0])
