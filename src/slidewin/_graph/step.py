"""A step is an operation on particular arrays. A single call is one step, and a network is a list of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from slidewin._core import Buffer, DType
from slidewin._ops.base import Operation
from slidewin._ops.formulas import Formula, X

Op = TypeVar("Op", bound=Operation, covariant=True)

MOST_FUSED_OPERANDS = 10
"""With a kernel's own six arrays, these fill the operands of a launch."""


class Fusion(NamedTuple):
    """A fusion is the pointwise work that a step does besides its operation. A broadcast array has stride 0."""

    formula: Formula = X
    """This epilogue gives the first output from the operation's own value, which it calls x, and from the operands."""
    operands: tuple[Buffer, ...] = ()
    """They have the shape of that output."""
    x_scale: Buffer | None = None
    """It has the shape of the first input, and multiplies that input but not its padding."""


class Step(NamedTuple, Generic[Op]):
    op: Op
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    fusion: Fusion = Fusion()
    compute: DType = "float32"
    """In a network, this is the type of its formula's arithmetic, which no pass changes."""
    names: tuple[str, ...] = ()
    """These are the names of the model's operators that it stands for."""
    rounds: bool = False
    """If the model asks for the rounding to the output's dtype, no pass may fuse that away."""

    @property
    def output(self) -> Buffer:
        return self.outputs[0]

    @property
    def formula(self) -> Formula:
        return self.fusion.formula

    @property
    def operands(self) -> tuple[Buffer, ...]:
        return self.fusion.operands

    @property
    def reads(self) -> tuple[Buffer, ...]:
        _, operands, x_scale = self.fusion
        return self.inputs + operands if x_scale is None else (*self.inputs, *operands, x_scale)

    def with_arrays(self, change: Callable[[Buffer], Buffer]) -> Step[Op]:
        formula, operands, x_scale = self.fusion
        fusion = Fusion(formula, tuple(map(change, operands)), x_scale and change(x_scale))
        inputs, outputs = tuple(map(change, self.inputs)), tuple(map(change, self.outputs))
        return Step(self.op, inputs, outputs, fusion, self.compute, self.names, self.rounds)


def arithmetic_for(*arrays: Buffer) -> DType:
    """Returns the type in which a new step computes with these arrays."""
    return "float64" if any([array.dtype == "float64" for array in arrays]) else "float32"
