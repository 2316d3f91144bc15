"""Random inputs for an ONNX model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from slidewin._bench.case import Shape

if TYPE_CHECKING:
    from slidewin.onnx import NodeArg


Feeds = dict[str, NDArray[np.generic]]


def random_feeds(inputs: Sequence[NodeArg], shapes: Sequence[str], batch: int = 1) -> Feeds:
    """Each of the `shapes` is written as `x=1x3x640x640`. A symbolic first size needs none, and is the `batch`.

    Floats are normal, and any other tensor is all ones.
    """
    from onnx import TensorProto, helper

    given, feeds, names = dict(map(_parsed, shapes)), {}, [each.name for each in inputs]
    if len(inputs) == 1 and "" in given:
        given[names[0]] = given.pop("")
    if unknown := given.keys() - names:
        raise ValueError(f"the model has no input {unknown.pop()!r}; its inputs are {names}")
    for each in inputs:
        if not each.type.startswith("tensor("):
            raise ValueError(f"the input {each.name!r} is a {each.type}, for which no value can be made up")
        if each.name not in given and not all([isinstance(size, int) for size in each.shape[1:]]):
            raise ValueError(
                f"the input {each.name!r} has shape {each.shape}; give its sizes as --shape {each.name}=..."
            )
        shape = given.get(each.name) or [size if isinstance(size, int) else batch for size in each.shape]
        dtype = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(each.type[len("tensor(") : -1].upper()))
        values = np.random.default_rng(0).standard_normal(shape) if "float" in dtype.name else np.ones(shape)
        feeds[each.name] = values.astype(dtype)
    return feeds


def _parsed(text: str) -> tuple[str, Shape]:
    name, _, sizes = text.rpartition("=")
    if not all([size.isdigit() for size in sizes.split("x")]):
        raise ValueError(f"--shape {text} must be like x=1x3x640x640")
    return name, tuple(map(int, sizes.split("x")))
