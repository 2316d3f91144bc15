"""What a model says of itself, its inputs and its outputs, and the check of a call's feeds against that."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

import numpy as np
from google.protobuf.message import Message
from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto, helper

from slidewin._arrays.ndarrays import as_array
from slidewin._ops.arguments import MAX_RESULT
from slidewin.onnx._graph import Array, ModelError, Value

SomeMessage = TypeVar("SomeMessage", bound=Message)
Size = int | str | None
"""A size is fixed, symbolic or unknown."""


def copied(message: SomeMessage) -> SomeMessage:
    """Any part of a parsed file keeps all of its memory alive, and a copy does not."""
    return type(message).FromString(message.SerializeToString())


@dataclass(frozen=True)
class NodeArg:
    """It describes an input or an output. Its type is written as in `tensor(float)`."""

    name: str
    type: str
    shape: list[Size]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(proto: ModelProto) -> ModelMetadata:
    graph, custom = proto.graph, {entry.key: entry.value for entry in proto.metadata_props}
    return ModelMetadata(
        proto.producer_name, graph.name, proto.domain, proto.doc_string, graph.doc_string, proto.model_version, custom
    )


def sizes_of(kind: TypeProto) -> list[Size] | None:
    """Returns None if the rank is unknown."""
    if not kind.tensor_type.HasField("shape"):
        return None
    return [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in kind.tensor_type.shape.dim]


def _name_of(kind: TypeProto) -> str:
    def element(number: int) -> str:
        return str(TensorProto.DataType.Name(number)).lower()

    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_name_of(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_name_of(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(kind.map_type.key_type)},{_name_of(kind.map_type.value_type)})"
    return f"tensor({element(kind.tensor_type.elem_type)})"


def described(name: str, kind: TypeProto) -> NodeArg:
    return NodeArg(name, _name_of(kind), sizes_of(kind) or [])


class _Expectation:
    """It checks the feeds of one input. What it needs of the type is read once, since that is slow."""

    def __init__(self, name: str, kind: TypeProto) -> None:
        self._name, self._kind, self._sizes = name, kind.WhichOneof("value"), sizes_of(kind)
        self.type, self.is_optional = kind, self._kind == "optional_type"
        if self._kind == "tensor_type":
            self._dtype = helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
        elif self._kind in ("sequence_type", "optional_type"):
            self._item = _Expectation(name, getattr(kind, self._kind).elem_type)

    def checked(self, feed: object) -> Value:
        if self._kind == "tensor_type":
            return self._tensor(feed)
        if self._kind == "sequence_type":
            if not isinstance(feed, (list, tuple)):
                raise TypeError(f"the input {self._name!r} must be a list, not {type(feed).__name__}")
            return list(map(self._item.checked, feed))
        return self._item.checked(feed) if self.is_optional and feed is not None else feed

    def placeholder(self) -> Array | None:
        """Returns zeros, which take no memory until they are read, if the input has only one shape."""
        if self._sizes is None or not all([isinstance(size, int) for size in self._sizes]):
            return None
        shape = cast(list[int], self._sizes)
        if math.prod(shape) > MAX_RESULT:
            raise ModelError(f"the input {self._name!r} has shape {shape}, past the limit of {MAX_RESULT} elements")
        try:
            return np.zeros(shape, self._dtype)
        except MemoryError as error:
            raise ModelError(f"the input {self._name!r} has shape {shape}: {error}") from None

    def _tensor(self, feed: object) -> Array:
        name = self._name
        if isinstance(feed, list):
            try:
                feed = np.array(feed, self._dtype)
            except (ValueError, TypeError, OverflowError) as error:
                raise ValueError(
                    f"the input {name!r} is a list that makes no array of {self._dtype}: {error}"
                ) from None
        if not isinstance(feed, (np.ndarray, np.generic)):
            raise TypeError(f"the input {name!r} must be a NumPy array, not {type(feed).__name__}")
        array = as_array(f"the input {name!r}", feed)
        if self._dtype.hasobject and array.dtype.kind in "US":
            array = array.astype(str).astype(object)
        if array.dtype != self._dtype:
            raise TypeError(f"the input {name!r} has dtype {array.dtype}, but the model takes {self._dtype}")
        if self._sizes is None:
            return array
        if array.ndim != len(self._sizes):
            problem = f"has {array.ndim} dimensions, of shape {array.shape}"
            raise ValueError(f"the input {name!r} {problem}, but the model takes {len(self._sizes)}: {self._sizes}")
        for axis, (size, expected) in enumerate(zip(array.shape, self._sizes, strict=True)):
            if size != expected and isinstance(expected, int):
                problem = f"has size {size} along axis {axis}, but the model takes {expected}"
                raise ValueError(f"the input {name!r} {problem}: shape {array.shape} against {self._sizes}")
        return array


class Signature(NamedTuple):
    inputs: Mapping[str, _Expectation]
    defaults: Mapping[str, _Expectation]
    """These inputs are initializers too, and so need no feed."""
    outputs: Mapping[str, TypeProto]

    def placeholders(self) -> dict[str, Array | None]:
        return {name: each.placeholder() for name, each in self.inputs.items()}

    def checked(self, feeds: Mapping[str, object]) -> dict[str, Value]:
        if not isinstance(feeds, Mapping):
            raise TypeError(f"the feeds must be a dict from names to arrays, not {type(feeds).__name__}")
        values = {}
        for name, feed in feeds.items():
            expectation = self.inputs.get(name) or self.defaults.get(name)
            if expectation is None:
                raise ValueError(f"the model has no input {name!r}; its inputs are {list(self.inputs)}")
            values[name] = expectation.checked(feed)
        for name, expectation in self.inputs.items():
            if name not in values and not expectation.is_optional:
                raise ValueError(f"the input {name!r} is missing; the model's inputs are {list(self.inputs)}")
            values.setdefault(name, None)
        return values


def signature_of(
    inputs: Iterable[ValueInfoProto],
    declared: Iterable[ValueInfoProto],
    inferred: Iterable[ValueInfoProto],
    defaults: Container[str],
) -> Signature:
    """The outputs have the types that are `declared`, with any sizes that were `inferred`."""
    outputs = {}
    for said, found in zip(declared, inferred, strict=True):
        kind = outputs[said.name] = copied(found.type)
        names, sizes = sizes_of(said.type), sizes_of(kind)
        if names is not None and sizes is None:
            kind.CopyFrom(said.type)
        for dim, size in enumerate(sizes or ()):
            if isinstance(size, str) and names is not None and len(names) == len(sizes or ()):
                kind.tensor_type.shape.dim[dim].CopyFrom(said.type.tensor_type.shape.dim[dim])
    expectations = {value.name: _Expectation(value.name, value.type) for value in inputs}
    return Signature(
        {name: each for name, each in expectations.items() if name not in defaults},
        {name: each for name, each in expectations.items() if name in defaults},
        outputs,
    )
