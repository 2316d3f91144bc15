"""A back end for graphs: each function is an operator of PyTorch's, which calls the device's own when it runs.

The operators write into results that the caller allocates, so shapes, strides and gradients are recorded by the
same code that serves eager calls. An operation travels as a string of constants and a list of symbolic sizes.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from slidewin._arrays.tensors import devices
from slidewin._arrays.tensors.kinds import hidden_from_dynamo
from slidewin._arrays.tensors.results import advise_huge_pages
from slidewin._core.operations import Conv, Pool, Unpool
from slidewin._core.window import Axis, Shape, Window, adaptive_axis

_AXIS_SIZES = [field.name for field in dataclasses.fields(Axis) if field.name != "adaptive"]

_library = torch.library.Library("slidewin", "FRAGMENT")


def _encode(op: Pool | Conv | Unpool) -> tuple[str, list[int]]:
    if isinstance(op, Unpool):
        return json.dumps(["Unpool", len(op.shape), op.dims, [], [op.dtype]]), [*op.shape, *op.sizes]
    window, *options = (getattr(op, field.name) for field in dataclasses.fields(op))
    adaptive = [axis.adaptive for axis in window.axes]
    constants = json.dumps([type(op).__name__, len(window.shape), window.dims, adaptive, options], default=int)
    return constants, [*window.shape, *(getattr(axis, name) for axis in window.axes for name in _AXIS_SIZES)]


@lru_cache(maxsize=1024)
def _decode(constants: str, sizes: Shape) -> Pool | Conv | Unpool:
    kind, ndim, dims, adaptive, options = json.loads(constants)
    shape, rest = sizes[:ndim], sizes[ndim:]
    if kind == "Unpool":
        return Unpool(shape, options[0], tuple(dims), rest)
    rows: list[Any] = [rest[start : start + len(_AXIS_SIZES)] for start in range(0, len(rest), len(_AXIS_SIZES))]
    axes = [adaptive_axis(*row[:2]) if flag else Axis(*row) for row, flag in zip(rows, adaptive, strict=True)]
    return (Pool if kind == "Pool" else Conv)(Window(shape, tuple(dims), tuple(axes)), *options)


def _operator(name: str, inputs: str, results: str) -> Callable[..., None]:
    first_result = inputs.count("Tensor")

    @hidden_from_dynamo
    def kernel(constants: str, sizes: list[int], *tensors: Tensor) -> None:
        for result in tensors[first_result:]:
            advise_huge_pages(result)
        getattr(devices.backend_for(tensors[0]), name)(_decode(constants, tuple(sizes)), *tensors)

    _library.define(f"{name}(str constants, SymInt[] sizes, {inputs}, {results}) -> ()")
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"slidewin::{name}", lambda *_: None, lib=_library)
    operator = getattr(torch.ops.slidewin, name).default
    return lambda op, *tensors: operator(*_encode(op), *tensors)


pool = _operator("pool", "Tensor x", "Tensor(a!) y, Tensor(b!)? marks")
pool_backward = _operator("pool_backward", "Tensor dy, Tensor? marks", "Tensor(a!) dx")
unpool = _operator("unpool", "Tensor x, Tensor indices", "Tensor(a!) y")
conv = _operator("conv", "Tensor x, Tensor weight, Tensor? bias", "Tensor(a!) y")
conv_backward = _operator(
    "conv_backward",
    "Tensor x, Tensor weight, Tensor? bias, Tensor dy",
    "Tensor(a!)? dx, Tensor(b!)? dweight, Tensor(c!)? dbias",
)
