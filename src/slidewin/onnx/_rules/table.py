"""A rule writes one of ONNX's operators into a network, or says why it cannot.

It gets the node's inputs and then its attributes, by name. So `axes` may be either, as it is in different opsets. A
node with an attribute that its rule does not name runs in NumPy.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

from slidewin._core import FLOATS, Buffer, DType, Shape
from slidewin._graph.builder import NetworkBuilder
from slidewin.onnx._graph import Node

Sizes = Sequence[int]
Function = Callable[..., Buffer | Sequence[Buffer]]
SomeFunction = TypeVar("SomeFunction", bound=Function)
Integers = Literal["declined", "moved", "read"]
"""This says what a rule does with inputs of 8-bit integers, which a network holds as float32.

"declined" leaves the node to NumPy. With "moved", the results are integers of the same type, as those of a reshape
are. With "read", the rule sees to the types itself, as a cast does.
"""

ALL = sys.maxsize
CARRIED: tuple[DType, ...] = ("int8", "uint8")
"""Kernels compute with these as float32."""
KERNEL_TYPES = (*FLOATS, "bool", *CARRIED)


class Site(NamedTuple):
    """A site is what a rule gets besides its arguments: the builder, the node, and what is known of its inputs."""

    builder: NetworkBuilder
    node: Node
    shapes: Sequence[Shape | None]
    literals: Sequence[float | None]
    """An input that is a constant, small multiple of 1/8 has its value here, and a rule may write it into a formula.

    Other numbers stay arrays, since each distinct formula compiles a kernel of its own.
    """
    carried: dict[str, DType]
    """These values are integers of these types, in arrays of float32."""


class Rule(NamedTuple):
    arrays: int
    """So many of the first inputs come as arrays. The others must be known, and come as tuples of numbers."""
    is_layer: bool
    """Whether it runs on our kernels even for small or constant tensors."""
    integers: Integers


FUNCTIONS: dict[str, Function] = {}
RULES: dict[str, Rule] = {}


def rule_for(
    *operators: str, arrays: int = ALL, is_layer: bool = False, integers: Integers = "declined"
) -> Callable[[SomeFunction], SomeFunction]:
    def register(function: SomeFunction) -> SomeFunction:
        FUNCTIONS.update(dict.fromkeys(operators, function))
        RULES.update(dict.fromkeys(operators, Rule(arrays, is_layer, integers)))
        return function

    return register


def dim_of(x: Buffer, axis: int, extra: int = 0) -> int:
    """Returns the axis counted from the front, in the array with so many `extra` axes."""
    rank = len(x.shape) + extra
    if not -rank <= axis < rank:
        raise ValueError(f"the axis {axis} is out of range for a tensor of shape {x.shape}")
    return axis % rank


def dims_of(x: Buffer, axes: Sizes, extra: int = 0) -> list[int]:
    dims = [dim_of(x, axis, extra) for axis in axes]
    if len(set(dims)) < len(dims):
        raise ValueError(f"the axes {tuple(axes)} repeat one")
    return dims
