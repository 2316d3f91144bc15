"""A model's graph as plain Python, which holds on to none of the parsed file."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from onnx import TypeProto, helper

Array = NDArray[Any]
Value = Any
"""A value is an array, a list of values, a map, or None for one that is left out. Only its operator knows which."""


Function = TypeVar("Function", bound=Callable[..., object])

DTYPES = {dtype.name: dtype for dtype in map(helper.tensor_dtype_to_np_dtype, helper.get_all_tensor_dtypes())}
"""NumPy does not know bfloat16 by name alone."""


@lru_cache(maxsize=1024)
def _takes(function: Callable[..., object], inputs: int, attributes: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*[None] * (1 + inputs), **dict.fromkeys(attributes))
    except TypeError:
        return False
    return True


class ModelError(ValueError):
    """A model's file is damaged, or a node cannot compute with what it is given. The message names the cause."""


@dataclass(frozen=True, eq=False)
class Node:
    operator: str
    """It begins with its domain, unless that is the standard's own."""
    inputs: tuple[str, ...]
    """An optional input or output that is left out has an empty name."""
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    opsets: Mapping[str, int]
    """Each domain has its version here."""
    serialised: bytes
    """The reference implementation is made from this."""
    name: str = ""

    @property
    def opset(self) -> int:
        return self.opsets[""]

    @cached_property
    def subgraphs(self) -> dict[str, Graph]:
        return {name: each for name, each in self.attributes.items() if isinstance(each, Graph)}

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Returns its inputs, and what its subgraphs take from outside."""
        captured = [name for graph in self.subgraphs.values() for name in graph.captured]
        return tuple(dict.fromkeys([*filter(None, self.inputs), *captured]))

    def function_in(self, table: Mapping[str, Function]) -> Function | None:
        """Returns its operator's function, if that takes one more argument before these inputs and attributes."""
        function = table.get(self.operator)
        return function if function and _takes(function, len(self.inputs), tuple(self.attributes)) else None

    def __str__(self) -> str:
        return f"the {self.operator} node {self.name or next(filter(None, self.outputs), '')!r}"

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Whatever goes wrong inside is reported as a fault of this node."""
        try:
            yield
        except ModelError:
            raise
        except Exception as error:
            cause = error.__cause__ or error  # the reference wraps what went wrong in a list of types
            raise ModelError(f"{self} failed: {str(cause) or type(cause).__name__}") from error


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: Sequence[Node]
    """Each comes after those whose outputs it reads."""
    constants: Mapping[str, Array]
    types: Mapping[str, TypeProto] = field(default_factory=dict)
    """These are the types of the values for which they could be inferred."""

    @cached_property
    def captured(self) -> tuple[str, ...]:
        """Returns the names that it reads and that only the graphs around it define."""
        defined = {*self.inputs, *self.constants, *[name for node in self.nodes for name in node.outputs]}
        read = [*[name for node in self.nodes for name in node.reads], *self.outputs]
        return tuple([name for name in dict.fromkeys(read) if name not in defined])

    def rank_of(self, name: str) -> int | None:
        tensor = self.types.get(name, TypeProto()).tensor_type
        return len(tensor.shape.dim) if tensor.HasField("shape") else None

    def dtype_of(self, name: str) -> np.dtype[Any] | None:
        """Returns None if nothing is known, and `object` for what is no tensor."""
        if name in self.constants:
            return self.constants[name].dtype
        kind = self.types.get(name)
        if kind is None or not kind.WhichOneof("value"):
            return None
        if not kind.HasField("tensor_type"):
            return np.dtype(object)
        return helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type) if kind.tensor_type.elem_type else None
