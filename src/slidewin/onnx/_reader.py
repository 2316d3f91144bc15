"""Reads a model's file, which is untrusted, and checks all that can be checked before any input is known."""

from __future__ import annotations

import graphlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.inliner import inline_local_functions

from slidewin.onnx._graph import Array, Graph, ModelError, Node
from slidewin.onnx._signature import ModelMetadata, Signature, copied, metadata_of, signature_of
from slidewin.onnx._tensors import array_of

Source = str | bytes | os.PathLike[str]

_MOST_INFERRED = 64
"""Inference of shapes sees the values of tensors of up to so many elements. It knows larger ones by their type."""
_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}
"""A Constant node gives a number or a list in an attribute such as `value_ints`."""


class Model(NamedTuple):
    graph: Graph
    signature: Signature
    metadata: ModelMetadata


def read(source: Source, fixed_sizes: Mapping[str, int]) -> Model:
    if not isinstance(source, (str, os.PathLike, bytes, bytearray)):
        raise TypeError(f"a model must be given as a path or as bytes, not as {type(source).__name__}")
    path = None if isinstance(source, (bytes, bytearray)) else Path(source).absolute()
    try:
        return _checked(_parsed(path.read_bytes() if path else bytes(source)), path, fixed_sizes)  # type: ignore[arg-type]
    except OSError:
        raise
    except Exception as error:  # ONNX's checker and its inference raise errors of many types
        raise ModelError(f"{path or 'the model'} is not a valid ONNX model: {error}") from error


def _parsed(content: bytes) -> ModelProto:
    if content.startswith(b"version https://git-lfs"):
        raise ModelError("it is only a Git LFS pointer to the model")
    if content[4:8] == b"ORTM":
        raise ModelError("it is in ONNX Runtime's own format")
    try:
        proto = ModelProto.FromString(content)
    except DecodeError:
        raise ModelError("it is truncated, or another kind of file") from None
    if not proto.graph.output:
        raise ModelError("it has no graph with outputs")
    return proto


def _checked(proto: ModelProto, path: Path | None, fixed_sizes: Mapping[str, int]) -> Model:
    """The checks see a copy without the weights, since each of them serialises the model."""
    for value in *proto.graph.input, *proto.graph.output:
        for size in value.type.tensor_type.shape.dim:
            if size.dim_param in fixed_sizes:
                size.dim_value = fixed_sizes[size.dim_param]
            elif size.dim_value < 0:  # some exporters write -1 for any size
                size.Clear()
    declared = list(map(copied, proto.graph.input)), list(map(copied, proto.graph.output))
    constants = _taken_constants(proto.graph, path)
    defaults = {value.name for value in declared[0]} & constants.keys()
    _declare(proto.graph, constants, defaults)
    for graph in _all_graphs(proto.graph):
        _sort(graph)
        _normalise(graph, path)
    for opset in proto.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    proto.ir_version = onnx.IR_VERSION  # an older one allows less, and tools that edit a model forget to raise it
    _check(proto)
    proto = inline_local_functions(proto) if proto.functions else proto
    proto = _inferred(proto)
    opsets = {opset.domain: opset.version for opset in proto.opset_import}
    signature = signature_of(*declared, proto.graph.output, defaults)
    whole = _graph_of(proto.graph, opsets)
    return Model(
        replace(whole, inputs=tuple(signature.inputs), constants={**whole.constants, **constants}),
        signature,
        metadata_of(proto),
    )


def _taken_constants(graph: GraphProto, path: Path | None) -> dict[str, Array]:
    """Removes the initializers and the Constant nodes, and returns their values."""
    pairs = [(tensor.name, array_of(tensor, path)) for tensor in graph.initializer]
    pairs += [(tensor.values.name, array_of(tensor, path)) for tensor in graph.sparse_initializer]
    del graph.initializer[:], graph.sparse_initializer[:]
    for place in reversed(range(len(graph.node))):
        node = graph.node[place]
        if _operator_of(node) == "Constant":
            if (len(node.attribute), len(node.output)) != (1, 1):
                raise ModelError(f"the Constant node {node.name!r} must have one attribute and one output")
            pairs.append((node.output[0], _constant_of(node.attribute[0], path)))
            del graph.node[place]
    if len(dict(pairs)) < len(pairs):
        raise ModelError("two of its constants have the same name")
    return dict(pairs)


def _constant_of(attribute: AttributeProto, path: Path | None) -> Array:
    if attribute.name in ("value", "sparse_value"):
        return array_of(helper.get_attribute_value(attribute), path)
    kind = attribute.name.removeprefix("value_").removesuffix("s")
    return np.array(_attribute_of(attribute, {}), _CONSTANT_TYPES[kind])


def _declare(graph: GraphProto, constants: Mapping[str, Array], inputs: set[str]) -> None:
    """Gives the graph its small constants back, and the others as inputs. Some are `inputs` already."""
    for name, array in constants.items():
        if array.size <= _MOST_INFERRED:
            graph.initializer.append(numpy_helper.from_array(array, name))
        elif name not in inputs:
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(helper.make_tensor_value_info(name, element, array.shape))


def _all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _all_graphs(attribute.g)


def _names_read(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        if attribute.HasField("g"):
            own = {name for inner in attribute.g.node for name in inner.output}
            names = [name for inner in attribute.g.node for name in _names_read(inner)]
            yield from {*names, *[value.name for value in attribute.g.output]} - own


def _sort(graph: GraphProto) -> None:
    """The standard asks for nodes in the order of their use, but tools that edit a model often append them."""
    writers = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    needs = {
        place: sorted({writers[name] for name in _names_read(node) if name in writers})
        for place, node in enumerate(graph.node)
    }
    if all([earlier < place for place in needs for earlier in needs[place]]):
        return
    try:
        nodes = [copied(graph.node[place]) for place in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        raise ModelError("its nodes form a cycle") from None
    del graph.node[:]
    graph.node.extend(nodes)


def _normalise(graph: GraphProto, path: Path | None) -> None:
    """Reads the external data of subgraphs and attributes, and spells nodes in one way."""
    tensors = [attribute.t for node in graph.node for attribute in node.attribute if attribute.HasField("t")]
    for tensor in *graph.initializer, *tensors:
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(array_of(tensor, path), tensor.name))
    for node in graph.node:
        node.domain = "" if node.domain == "ai.onnx" else node.domain
        if node.op_type == "MeanVarianceNormalization" and not node.attribute:  # inference would lose the default
            node.attribute.append(helper.make_attribute("axes", [0, 2, 3]))


def _check(proto: ModelProto) -> None:
    """The checker sees a copy without what it refuses and runtimes accept, such as an input of unknown rank."""
    checked = copied(proto)
    checked.graph.name = "model"
    del checked.metadata_props[:]
    checked.opset_import.append(helper.make_opsetid("deprecated", 1))
    for node in [node for graph in _all_graphs(checked.graph) for node in graph.node]:
        node.domain = "deprecated" if node.op_type == "GroupNormalization" else node.domain
    for value in *checked.graph.input, *checked.graph.output:
        if value.type.WhichOneof("value") in ("tensor_type", None) and value in checked.graph.output:
            value.type.tensor_type.elem_type = value.type.tensor_type.elem_type or TensorProto.FLOAT
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.shape.SetInParent()
    onnx.checker.check_model(checked)


def _inferred(proto: ModelProto) -> ModelProto:
    """The shapes that an exporter noted go stale when users change an input's sizes. They are then left out."""
    infer = partial(onnx.shape_inference.infer_shapes, check_type=True, strict_mode=True)
    with suppress(onnx.shape_inference.InferenceError):
        return infer(proto)
    for graph in _all_graphs(proto.graph):
        for value in *graph.value_info, *graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    return infer(proto)


def _graph_of(proto: GraphProto, opsets: Mapping[str, int]) -> Graph:
    constants = _taken_constants(proto, None)
    types = {value.name: copied(value.type) for value in (*proto.value_info, *proto.output, *proto.input)}
    inputs = tuple([value.name for value in proto.input if value.name not in constants])
    nodes = [node_of(node, opsets) for node in proto.node]
    return Graph(inputs, tuple([value.name for value in proto.output]), nodes, constants, types)


def _operator_of(proto: NodeProto) -> str:
    return proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"


def node_of(proto: NodeProto, opsets: Mapping[str, int]) -> Node:
    serialised = proto.SerializeToString()
    attributes = {attribute.name: _attribute_of(attribute, opsets) for attribute in proto.attribute}
    inputs, outputs = (_without_trailing_blanks(list(names)) for names in (proto.input, proto.output))
    return Node(_operator_of(proto), inputs, outputs, attributes, opsets, serialised, proto.name)


def _without_trailing_blanks(names: list[str]) -> tuple[str, ...]:
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _attribute_of(attribute: AttributeProto, opsets: Mapping[str, int]) -> object:
    def plain(value: object) -> object:
        if isinstance(value, list):
            return tuple(map(plain, value))
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if isinstance(value, GraphProto):
            return _graph_of(value, opsets)
        if isinstance(value, (TensorProto, onnx.SparseTensorProto)):
            return array_of(value, None)
        return copied(value) if isinstance(value, onnx.TypeProto) else value

    return plain(helper.get_attribute_value(attribute))
