"""Writes a run of nodes into a network, for one set of sizes."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import cast

import numpy as np

from slidewin._arrays.ndarrays import dtype_name
from slidewin._core import FLOATS, Buffer, DType, Layout, contiguous, views
from slidewin._graph.builder import MISFIT, NetworkBuilder, UnsupportedError, require
from slidewin._runtime.machine import host_target
from slidewin.onnx import _known
from slidewin.onnx._graph import DTYPES, Array, ModelError, Node
from slidewin.onnx._known import Known
from slidewin.onnx._numpy.tensors import within_limit
from slidewin.onnx._rules.table import CARRIED, FUNCTIONS, KERNEL_TYPES, RULES, Site
from slidewin.onnx._stages import can_be_folded
from slidewin.onnx._weights import Weights

Traced = Buffer | Known
Scope = MutableMapping[str, Traced]

_MOST_NUMBERS = 4096
"""An input that a rule takes as numbers, such as the indices of a Gather, may have so many."""


_BY_SAMPLE = {name for name, rule in RULES.items() if rule.is_layer} - {"MatMul", "Gemm", "Attention"}


class _Constants(dict[str, Traced]):
    """This scope finds a graph's constants when they are first read."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays

    def __missing__(self, name: str) -> Traced:
        return self.setdefault(name, Known.of(self._arrays[name], is_constant=True))


def _literal(value: Traced | None) -> float | None:
    """Returns the value if it is a constant, small multiple of 1/8, as the 6 and the 0.5 of activations are."""
    if not isinstance(value, Known) or not value.is_constant or math.prod(value.shape) != 1:
        return None
    (number,) = value.numbers() if dtype_name(value.dtype) in FLOATS else (None,)
    return number if number is not None and abs(number) <= 256 and number % 0.125 == 0 else None


class Tracer:
    def __init__(self, weights: Weights, constants: Mapping[str, Array], sizes_vary: bool) -> None:
        self._weights, self.builder = weights, NetworkBuilder(weights.numbered, sizes_vary)
        self.builder.network.cache_bytes = host_target().cache_budget
        self.values: Scope = _Constants(constants)
        self.carried: dict[str, DType] = {}
        """These values are integers of these types, in arrays of float32."""
        self.tables: list[Known] = []
        """Kernels read these known values, which are further inputs of the network."""
        self._arrays: dict[int, tuple[Known, Buffer]] = {}

    def add_input(self, name: str, layout: Layout) -> None:
        if layout.dtype in CARRIED:
            self.carried[name], layout = layout.dtype, layout._replace(dtype="float32")
        self.values[name] = self.builder.input(layout)

    def trace(self, node: Node, scope: Scope) -> None:
        """Raises UnsupportedError if the node must run in NumPy."""
        for name in node.outputs:  # a branch of an earlier If may have had such a name too
            self.carried.pop(name, None)
        try:
            inputs = [scope[name] if name else None for name in node.inputs]
            results = self._results_of(node, inputs, scope)
        except UnsupportedError as error:
            if str(error) != MISFIT:
                raise
            shapes = [scope[name].shape for name in node.inputs if name]
            raise ModelError(f"{node} cannot take inputs of the shapes {shapes}") from None
        except Exception:
            with node.blamed():
                raise
        require(len(results) >= len(node.outputs), "more than its first output is used")
        scope.update(zip(node.outputs, results, strict=False))

    def _results_of(self, node: Node, inputs: Sequence[Traced | None], scope: Scope) -> Sequence[Traced]:
        if node.operator in ("Shape", "Size"):
            return [_known.of_shape(node, cast(Traced, inputs[0]).shape)]
        if node.operator == "If":
            return self._branch(node, self._numbers(inputs[0])[0], scope)
        are_known = all([each is None or (isinstance(each, Known) and each.content is not None) for each in inputs])
        if are_known and can_be_folded(node):
            return _known.evaluated(node, cast(Sequence[Known], inputs))
        if node.operator in _BY_SAMPLE and inputs[0] and inputs[0].shape[:1] == (0,):
            return self._without_samples(node, inputs[0], inputs[1:])
        return self._by_rule(node, inputs)

    def _without_samples(self, node: Node, x: Traced, others: Sequence[Traced | None]) -> list[Known]:
        """A detector that finds nothing has an empty batch. One sample, which is never computed, tells the shapes."""
        dtype = x.dtype if isinstance(x, Buffer) else dtype_name(x.dtype)
        require(dtype in FLOATS, "a tensor is empty")
        sample = views.broadcast(self.builder.number(0, dtype), (1, *x.shape[1:]))
        results = self._by_rule(node, [sample, *others])
        return [Known(DTYPES[dtype], (0, *each.shape[1:]), np.empty(0, DTYPES[dtype])) for each in results]

    def _branch(self, node: Node, condition: object, scope: Scope) -> list[Traced]:
        graph = node.subgraphs["then_branch" if condition else "else_branch"]
        inner = ChainMap[str, Traced]({}, _Constants(graph.constants), scope)
        for each in graph.nodes:
            self.trace(each, inner)
        require(self.carried.keys().isdisjoint(graph.outputs), "a branch gives 8-bit integers")
        return [inner[name] for name in graph.outputs]

    def _by_rule(self, node: Node, inputs: Sequence[Traced | None]) -> Sequence[Buffer]:
        function = node.function_in(FUNCTIONS)
        if function is None:
            raise UnsupportedError("no kernel for this operator")
        rule = RULES[node.operator]
        arrays = [
            each and self._array(name, each) for name, each in zip(node.inputs, inputs[: rule.arrays], strict=False)
        ]
        numbers = [each and self._numbers(each) for each in inputs[rule.arrays :]]
        carried = {self.carried.get(name) for name in node.inputs[: rule.arrays]}
        is_moved = rule.integers == "moved" and len(carried) == 1
        require(carried == {None} or is_moved or rule.integers == "read", "it computes with integers")
        shapes = [each and each.shape for each in inputs]
        site = Site(self.builder, node, shapes, list(map(_literal, inputs)), self.carried)
        self.builder.names = (node.operator,)
        given = function(site, *arrays, *numbers, **node.attributes)
        results = [given] if isinstance(given, Buffer) else given
        for array in results:
            require(0 not in within_limit(array.shape), "a tensor is empty")
        if is_moved and (dtype := carried.pop()):
            self.carried.update(dict.fromkeys(node.outputs, dtype))
        return results

    def _numbers(self, value: Traced | None) -> tuple[float, ...]:
        if not isinstance(value, Known) or value.content is None:
            raise UnsupportedError("an argument depends on the data")
        require(math.prod(value.shape) <= _MOST_NUMBERS, "an argument is too long")
        return value.numbers()

    def _array(self, name: str, value: Traced) -> Buffer:
        require(0 not in value.shape, "a tensor is empty")
        if isinstance(value, Buffer):
            return value
        dtype = dtype_name(value.dtype)
        require(dtype in KERNEL_TYPES, f"a tensor has dtype {dtype}")
        if dtype in CARRIED:
            self.carried[name], dtype = dtype, "float32"
        if id(value) not in self._arrays:
            if value.is_constant:
                array = self.builder.constant(self._weights.number_of(cast(Array, value.content), dtype))
            else:
                array = self.builder.input(contiguous(dtype, value.shape).layout())
                self.tables.append(value)
            self._arrays[id(value)] = value, array
        return self._arrays[id(value)][1]
