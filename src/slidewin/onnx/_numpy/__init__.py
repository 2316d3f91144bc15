"""Runs one node in NumPy: by a few lines of our own if there are any, and otherwise by `onnx.reference`.

We have lines for what a model needs at every load or size, since the reference takes long to import and to call, and
for the operators that it computes in Python's loops or only in part.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
from onnx import NodeProto, TypeProto, helper

from slidewin.onnx._graph import ModelError, Node, Value
from slidewin.onnx._numpy import boxes, indexing, layers, recurrent, resize, sampling, tensors

LINES: dict[str, Callable[..., Value]] = {
    name: line
    for module in (tensors, indexing, layers, resize, sampling, boxes, recurrent)
    for name, line in module.LINES.items()
}
"""These are our own NumPy functions, by operator. Each takes the node, its inputs and its attributes.

It returns a value or a tuple of them, or `NotImplemented` to leave the node to the reference.
"""

_SUMMING = ("Reduce", "Sum", "Mean", "Einsum", "LpNormalization", "GlobalLpPool")
"""The operators that begin like this add many terms, and give the type of their first input."""

_references: weakref.WeakKeyDictionary[Node, dict[Hashable, Callable[..., list[Value]]]] = weakref.WeakKeyDictionary()


def in_numpy(node: Node, inputs: Sequence[Value], outer: Mapping[str, Value] | None = None) -> list[Value]:
    """Returns a value for each output. No input is changed, but an output may be a view of one.

    A node with subgraphs finds among the `outer` values what those read.
    """
    line = node.function_in(LINES)
    with node.blamed(), np.errstate(all="ignore"):
        results = line(node, *inputs, **node.attributes) if line else NotImplemented
        if results is NotImplemented:
            is_summing = node.operator.startswith(_SUMMING)
            results = _in_wide_type(node, inputs) if is_summing else _by_reference(node, inputs, outer or {})
        results = list(results) if isinstance(results, tuple) else [results]
        if len(results) < len(node.outputs):
            raise ValueError(f"it gives only {len(results)} outputs")
    return [np.asarray(each) if isinstance(each, np.generic) else each for each in results[: len(node.outputs)]]


def _in_wide_type(node: Node, inputs: Sequence[Value]) -> tuple[Value, ...]:
    """The reference would keep its running sums in 16 bits, and take no logarithm of integers."""
    dtype = wide = inputs[0].dtype
    if dtype.name in ("float16", "bfloat16") or (dtype.kind in "iu" and "Log" in node.operator):
        wide = np.float64
    alike = len(inputs) if node.operator in ("Sum", "Mean", "Einsum") else 1
    widened = [*[each.astype(wide, copy=False) for each in inputs[:alike]], *inputs[alike:]]
    return tuple([np.asarray(each, dtype) for each in _by_reference(node, widened, {})])


def _by_reference(node: Node, inputs: Sequence[Value], outer: Mapping[str, Value]) -> tuple[Value, ...]:
    feeds = {name: value for name, value in zip(node.inputs, inputs, strict=True) if name}
    feeds |= {name: outer[name] for name in node.reads if name not in feeds}
    key = tuple([(each.dtype, each.ndim) if isinstance(each, np.ndarray) else None for each in feeds.values()])
    known = _references.setdefault(node, {})
    if key not in known:
        known[key] = _reference_for(node, feeds)
    results = iter(known[key](None, feeds))
    return tuple([next(results) if name else None for name in node.outputs])


def check_known(node: Node) -> None:
    """Raises ModelError if nothing can run the node. Any other trouble may come only from its lack of inputs."""
    if node.function_in(LINES) is None:
        try:
            _reference_for(node, dict.fromkeys(node.reads))
        except ModelError:
            raise
        except Exception:
            return


def _reference_for(node: Node, feeds: dict[str, Value]) -> Callable[..., list[Value]]:
    """An operator that the standard defines by others may need the types of its inputs."""
    from onnx.reference import ReferenceEvaluator

    def type_of(value: Value) -> TypeProto:
        if not isinstance(value, np.ndarray):
            return TypeProto()
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)

    proto = NodeProto.FromString(node.serialised)
    inputs = [helper.make_value_info(name, type_of(value)) for name, value in feeds.items()]
    outputs = [helper.make_value_info(name, TypeProto()) for name in node.outputs if name]
    try:
        graph = helper.make_graph([proto], "node", inputs, outputs)
        return ReferenceEvaluator(graph, opsets=dict(node.opsets)).run  # type: ignore[return-value]
    except NotImplementedError as error:
        raise ModelError(f"{node} cannot run: neither slidewin nor onnx.reference has its operator") from error
