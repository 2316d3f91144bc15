"""Values that follow from constants and sizes alone. They are computed when a size is planned, and not at each call.

Planning may be recorded, and the sizes are then symbols. A few integers, such as a shape, are kept one by one, so that
the usual arithmetic on them is recorded too. Any other node is a call that each replay makes.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from slidewin._core import Shape, opaque, pinned
from slidewin.onnx._graph import Array, Node
from slidewin.onnx._numpy import in_numpy

MOST_ITEMS = 8
"""A tensor of up to so many elements may be a shape."""
INT64 = np.dtype(np.int64)

_ON_ITEMS = frozenset(["Identity", "Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Add", "Sub", "Mul"])
_INDEX_TYPES: dict[int, np.dtype[Any]] = {TensorProto.INT32: np.dtype(np.int32), TensorProto.INT64: INT64}


class Known(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape
    content: tuple[int, ...] | Array | None
    """It is None for an input that no kernel can read, of which only the shape is known."""
    is_constant: bool = False
    """Whether the content is one of the model's own arrays, and so the same at every size."""

    @staticmethod
    def of(array: Array, is_constant: bool = False) -> Known:
        return Known(
            array.dtype, array.shape, tuple(array.ravel().tolist()) if has_items(array) else array, is_constant
        )

    def array(self) -> Array:
        return np.asarray(self.content, self.dtype).reshape(self.shape)

    def numbers(self) -> tuple[Any, ...]:
        """Returns all its elements, as Python's integers or floats."""
        if isinstance(self.content, tuple):
            return self.content
        return _elements(self) if self.dtype.kind == "i" else pinned(_elements(self))


def has_items(array: Array) -> bool:
    return array.size <= MOST_ITEMS and array.dtype in _INDEX_TYPES.values()


@opaque
def _elements(known: Known) -> tuple[float, ...]:
    array = known.array().ravel()
    return tuple((array if array.dtype.kind in "biu" else array.astype(float)).tolist())


def of_shape(node: Node, shape: Shape) -> Known:
    """Returns the result of a Shape or a Size node."""
    if node.operator == "Size":
        return Known(INT64, (), (math.prod(shape),))
    sizes = shape[node.attributes.get("start") : node.attributes.get("end")]
    return Known(INT64, (len(sizes),), sizes)


def evaluated(node: Node, inputs: Sequence[Known | None]) -> list[Known]:
    given = [each for each in inputs if each is not None]
    are_items = given and all([isinstance(each.content, tuple) for each in given])
    if are_items and (result := _on_items(node, inputs, given[0])):
        return [result]
    return [each._replace(dtype=pinned(each.dtype)) for each in _on_arrays(node, list(map(_weakly, inputs)))]


def _on_items(node: Node, inputs: Sequence[Known | None], first: Known) -> Known | None:
    """Returns None unless NumPy can do this on an array of Python's objects."""
    if node.operator == "Cast" and node.attributes["to"] in _INDEX_TYPES:
        return _if_in_range(Known(_INDEX_TYPES[node.attributes["to"]], first.shape, first.content))
    if node.operator == "Div":
        if not all([item >= 0 for each in inputs if each for item in each.numbers()]):
            return None
    elif node.operator not in _ON_ITEMS:
        return None
    (result,) = in_numpy(node, [each and np.array(each.content, object).reshape(each.shape) for each in inputs])
    items = np.asarray(result, object)
    known = Known(first.dtype, items.shape, tuple(items.ravel().tolist()))
    return _if_in_range(known) if node.operator in ("Add", "Sub", "Mul") else known


def _if_in_range(known: Known) -> Known | None:
    """Python's integers would not wrap round."""
    limits = np.iinfo(known.dtype)
    return known if all([limits.min <= item <= limits.max for item in known.numbers()]) else None


def _weakly(known: Known | None) -> Known | weakref.ref[Array] | None:
    """A recorded path holds the arguments of its calls, and must not keep a model's weights alive."""
    is_array = known and known.is_constant and isinstance(known.content, np.ndarray)
    return weakref.ref(known.content) if known and is_array else known  # type: ignore[arg-type]


@opaque
def _on_arrays(node: Node, inputs: Sequence[Known | weakref.ref[Array] | None]) -> tuple[Known, ...]:
    results = in_numpy(node, [each.array() if isinstance(each, Known) else each and each() for each in inputs])
    return tuple([Known.of(np.zeros(0) if each is None else each) for each in results])
