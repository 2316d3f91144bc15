"""A region at run time: one program for each set of sizes and strides, run by one native call."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from onnx import TypeProto

from slidewin._arrays.ndarrays import aligned_array, dtype_name
from slidewin._core import Buffer, DType, Layout, Shape, cache, opaque, views
from slidewin._core.memory import address_of
from slidewin._cpu.network import Lowered
from slidewin._explain.clocked import Clocked
from slidewin._graph.builder import UnsupportedError
from slidewin._graph.passes.order import optimised
from slidewin._ops import patterns
from slidewin._runtime.executable import Executable, Team
from slidewin._runtime.linker import link
from slidewin._runtime.machine import host_target
from slidewin.onnx._graph import DTYPES, Array, Graph, Node, Value
from slidewin.onnx._known import Known, has_items
from slidewin.onnx._rules import RULES
from slidewin.onnx._rules.table import CARRIED, KERNEL_TYPES
from slidewin.onnx._signature import sizes_of
from slidewin.onnx._tracer import Tracer
from slidewin.onnx._weights import Weights

LEAST_ELEMENTS = 1 << 14
"""A region without a layer runs in NumPy if its inputs have fewer elements, as those of a detector's last steps do."""
_MOST_BY_VALUE = 32
"""An input of up to so many elements may be an operator's argument, whose value planning must know."""


class Declined(NamedTuple):
    """At some sizes, the node at this place of a region must run in NumPy."""

    place: int
    reason: str
    nbytes: int = 0


class _Table(NamedTuple):
    """This is a known tensor in a form that can be compared."""

    dtype: np.dtype[Any]
    shape: Shape
    content: bytes

    def array(self) -> Array:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape)


@opaque
def _table_of(known: Known, for_kernels: bool) -> _Table:
    array = known.array()
    array = array.astype(np.float32) if for_kernels and array.dtype.name in CARRIED else array
    return _Table(array.dtype, array.shape, array.tobytes())


class _Result(NamedTuple):
    name: str
    layout: Layout
    nbytes: int
    integers: DType | None
    """Its floats stand for integers of this type."""

    def allocated(self) -> Array:
        return aligned_array(self.layout.shape, DTYPES[self.layout.dtype], self.layout.strides, self.nbytes)

    def finished(self, array: Array) -> Array:
        if self.integers is None:
            return array
        with np.errstate(invalid="ignore"):  # a NaN that has been quantised may become any integer
            return array.astype(self.integers)


@dataclass(slots=True)
class RegionProgram:
    executable: Executable | None
    """There is none if all results follow from the sizes."""
    tables: tuple[_Table, ...]
    """The program reads these after the region's inputs."""
    results: tuple[_Result, ...]
    known: tuple[tuple[str, _Table], ...]

    @property
    def nbytes(self) -> int:
        tables = *self.tables, *[table for _, table in self.known]
        return sum([len(table.content) for table in tables], self.executable.nbytes if self.executable else 0)

    def run(self, inputs: Sequence[Array], team: Team) -> dict[str, Array]:
        values = {name: table.array() for name, table in self.known}
        if self.executable is None:
            return values
        tables, arrays = [table.array() for table in self.tables], [result.allocated() for result in self.results]
        self.executable.run(team, list(map(address_of, (*inputs, *tables, *arrays))))
        return values | {
            result.name: result.finished(array) for result, array in zip(self.results, arrays, strict=True)
        }


class Call(NamedTuple):
    """This is all that planning may know of a region's inputs, and the arrays that its kernels will read."""

    outline: tuple[Hashable, ...]
    """An input that planning knows by its value has its dtype, shape and bytes here, and any other has None.

    For a few integers, such as a shape, the bytes are None and the values are in `numbers`, so that calls which
    differ only in those can share a recorded plan.
    """
    signature: patterns.Signature
    numbers: tuple[int, ...]
    arrays: list[Array]


class Region:
    def __init__(
        self, nodes: Sequence[Node], kept: Collection[str], graph: Graph, sized: set[str], weights: Weights
    ) -> None:
        """`kept` names the values that are needed after the region, and `sized` those that follow from sizes alone."""
        self.nodes, self.kept, self._graph, self._weights = nodes, kept, graph, weights
        made = dict.fromkeys([name for node in nodes for name in node.outputs])
        read = dict.fromkeys([name for node in nodes for name in node.reads])
        self.inputs = [name for name in read if name not in made and name not in graph.constants]
        self._outputs = [name for name in made if name in kept]
        self._by_value = sized.intersection(self.inputs).union(*map(_arguments_of, nodes))
        self._has_layer = any(map(_has_layer, nodes))
        tensors = [name for name in self.inputs if name not in self._by_value]
        self._sizes_vary = not all([_has_fixed_samples(graph.types.get(name)) for name in tensors])
        self._token = object()
        """It stands for this region in the cache of programs, which must not keep it, and so its weights, alive."""

    def describe(self, inputs: Sequence[Value]) -> Call | None:
        """Returns None if the inputs are too small to repay a kernel, or if one is no array."""
        if not all([type(each) is np.ndarray for each in inputs]):
            return None
        if not self._has_layer and sum([each.size for each in inputs]) < LEAST_ELEMENTS:
            return None
        outline, signature, numbers, arrays = list[Hashable](), list[object](), list[int](), []
        for name, array in zip(self.inputs, inputs, strict=True):
            if name in self._by_value and array.size <= _MOST_BY_VALUE and not array.dtype.hasobject:
                outline.append((array.dtype, array.shape, None if has_items(array) else array.tobytes()))
                numbers += array.ravel().tolist() if has_items(array) else ()
                continue
            dtype = array.dtype
            if dtype_name(dtype) in KERNEL_TYPES:
                arrays.append(array := _readable(array))
            outline.append(None)
            signature += array.shape, array.strides, dtype
        return Call(tuple(outline), tuple(signature), tuple(numbers), arrays)

    def program_for(self, call: Call, team: Team) -> RegionProgram | Declined:
        def plan(layouts: Sequence[Layout], numbers: Sequence[int]) -> RegionProgram | Declined:
            traced = self._traced(call.outline, layouts, numbers)
            return traced if isinstance(traced, Declined) else self._program(traced, team)[0]

        label = self._token, team.size, call.outline
        key = label, call.signature, call.numbers
        return cache.find(key) or cache.add(key, patterns.for_signature(label, plan, call.signature, *call.numbers))

    def clocked(self, call: Call, team: Team) -> tuple[RegionProgram, Clocked | None]:
        """Returns a program that times its steps, for a call that is not declined."""
        shapes, strides, dtypes = (call.signature[column::3] for column in range(3))
        traced = self._traced(call.outline, list(map(Layout, dtypes, shapes, strides)), call.numbers)
        assert not isinstance(traced, Declined)
        program, lowered = self._program(traced, team)
        if lowered is None:
            return program, None
        clocked = Clocked(lowered, self._addresses_for(lowered))
        return replace(program, executable=clocked.executable), clocked

    def _traced(self, outline: Sequence[Any], layouts: Sequence[Layout], numbers: Sequence[int]) -> Tracer | Declined:
        tracer = Tracer(self._weights, self._graph.constants, self._sizes_vary)
        tensors, items = iter(layouts), iter(numbers)
        for name, entry in zip(self.inputs, outline, strict=True):
            if entry is not None:
                dtype, shape, content = entry
                has_numbers = content is None
                content = tuple(islice(items, int(np.prod(shape)))) if has_numbers else np.frombuffer(content, dtype)
                tracer.values[name] = Known(dtype, shape, content)
            elif dtype_name((layout := next(tensors)).dtype) in KERNEL_TYPES:
                tracer.add_input(name, layout._replace(dtype=dtype_name(layout.dtype)))
            else:
                tracer.values[name] = Known(np.dtype(layout.dtype), layout.shape, None)
        for place, node in enumerate(self.nodes):
            try:
                tracer.trace(node, tracer.values)
            except UnsupportedError as error:
                return Declined(place, str(error))
            for name in filter(self.kept.__contains__, node.outputs):
                value = tracer.values[name]
                if isinstance(value, Known) and (value.content is None or value.dtype.hasobject):
                    return Declined(place, f"a tensor has dtype {value.dtype}")
        return tracer

    def _program(self, tracer: Tracer, team: Team) -> tuple[RegionProgram, Lowered | None]:
        builder, results, known = tracer.builder, [], []
        for name in self._outputs:
            value = tracer.values[name]
            if isinstance(value, Buffer):
                builder.names = ("copy",)
                form = builder.result(value, self._order_of(name, value))
                results.append(_Result(name, form.layout(), form.nbytes, tracer.carried.get(name)))
            else:
                known.append((name, _table_of(value, False)))
        if not results:
            return RegionProgram(None, (), (), tuple(known)), None
        lowered = Lowered(optimised(builder.network), self._weights.target.for_threads(team.size))
        tables = tuple([_table_of(each, True) for each in tracer.tables])
        executable = link(lowered.program, self._addresses_for(lowered))
        return RegionProgram(executable, tables, tuple(results), tuple(known)), lowered

    def _order_of(self, name: str, array: Buffer) -> Shape:
        """The model's own outputs are in C's order, and the others stay as they lie."""
        return tuple(range(len(array.shape))) if name in self._graph.outputs else views.order_of(array)

    def _addresses_for(self, lowered: Lowered) -> dict[int, int]:
        return self._weights.memory.addresses_for(lowered.program, host_target())


def _readable(array: Array) -> Array:
    """Returns the array as kernels can read it."""
    if dtype_name(array.dtype) in CARRIED:
        return array.astype(np.float32)
    return array if array.flags.aligned and min(array.strides, default=0) >= 0 else array.copy()


def _arguments_of(node: Node) -> tuple[str, ...]:
    """Returns the inputs that its rule takes as numbers."""
    return node.inputs[RULES[node.operator].arrays :] if node.operator in RULES else ()


def _has_layer(node: Node) -> bool:
    inner = [each for graph in node.subgraphs.values() for each in graph.nodes]
    return (node.operator in RULES and RULES[node.operator].is_layer) or any(map(_has_layer, inner))


def _has_fixed_samples(kind: TypeProto | None) -> bool:
    """Whether all sizes but that of the batch are fixed."""
    sizes = kind and sizes_of(kind)
    return sizes is not None and all([isinstance(size, int) for size in sizes[1:]])
