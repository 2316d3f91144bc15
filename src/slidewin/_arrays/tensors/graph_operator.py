"""On the second route, one operator, `slidewin::run`, stands for any operation while a graph is recorded.

The operation travels as a text of its constants, and a list of its integers, which may be symbolic.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from slidewin._arrays.tensors.internals import hidden_from_dynamo
from slidewin._arrays.tensors.kinds import DTYPES
from slidewin._arrays.tensors.programs import run_program
from slidewin._core import Axis, Window
from slidewin._core.memory import dense_strides
from slidewin._core.window import adaptive_axis
from slidewin._ops.base import OPERATIONS, Operation

_INTEGER = "#"


def run_operator(op: Operation, inputs: Sequence[Tensor]) -> list[Tensor]:
    sizes: list[int] = []
    return torch.ops.slidewin.run.default(json.dumps(_encode(op, sizes)), sizes, list(inputs))


def _encode(value: object, sizes: list[int]) -> object:
    """A record becomes its type's name and its fields, and an integer moves to `sizes`."""
    if isinstance(value, Operation):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]  # type: ignore[arg-type]
        return [type(value).__name__, *(_encode(field, sizes) for field in fields)]
    if isinstance(value, tuple):
        return [type(value).__name__, *(_encode(item, sizes) for item in value)]
    if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
        sizes.append(value)  # type: ignore[arg-type]
        return _INTEGER
    return value


def _decode(code: object, sizes: Iterator[int]) -> object:
    if not isinstance(code, list):
        return next(sizes) if code == _INTEGER else code
    name, fields = code[0], tuple([_decode(field, sizes) for field in code[1:]])
    if name == "tuple":
        return fields
    if name == "Axis":
        axis = Axis._make(fields)
        return adaptive_axis(axis.length, axis.outputs) if axis.adaptive else axis  # its size was only a bound
    return Window._make(fields) if name == "Window" else OPERATIONS[name](*fields)


def operation(text: str, sizes: Sequence[int]) -> Operation:
    """Returns the operation that these arguments of our operator stand for."""
    op = _decode(json.loads(text), iter(sizes))
    assert isinstance(op, Operation)
    return op


_concrete_operation = lru_cache(maxsize=1024)(operation)


@hidden_from_dynamo
def _kernel(text: str, sizes: list[int], inputs: list[Tensor]) -> list[Tensor]:
    return run_program(_concrete_operation(text, tuple(sizes)), inputs)


def _empty_results(text: str, sizes: list[int], inputs: list[Tensor]) -> list[Tensor]:
    return [
        inputs[0].new_empty_strided(form.shape, dense_strides(form.shape, form.order), dtype=DTYPES[form.dtype])
        for form in operation(text, sizes).results()
    ]


_library = torch.library.Library("slidewin", "FRAGMENT")
_library.define("run(str operation, SymInt[] sizes, Tensor[] inputs) -> Tensor[]")
_library.impl("run", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("slidewin::run", _empty_results, lib=_library)
