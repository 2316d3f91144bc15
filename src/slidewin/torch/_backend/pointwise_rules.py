"""The table from PyTorch's pointwise operators to our elementwise functions, which take the same arguments."""

from __future__ import annotations

from functools import partial
from typing import cast

import torch
from torch.fx import Node

from slidewin._core import Buffer, arithmetic_type
from slidewin._graph import elementwise, shapes
from slidewin.torch._aten import require
from slidewin.torch._backend.rules import POINTWISE, Site, aten, is_number, rule_for

_OPERATORS = {
    **{name: f"{name}.Tensor {name}.Scalar" for name in ("add", "sub", "rsub", "mul", "div", "masked_fill")},
    **{name: f"{name}.Tensor {name}.Scalar" for name in elementwise.COMPARISONS},
    "pow": "pow.Tensor_Scalar",
    "clamp": "clamp clamp.Tensor clamp_min clamp_min.Tensor maximum",
    "minimum": "clamp_max clamp_max.Tensor minimum",
    "leaky_relu": "leaky_relu _prelu_kernel",
    "slope_backward": "",
    "where": "where.self",
    "dropout_backward": "native_dropout_backward",
    "sign": "sgn sign",
    "and": "logical_and bitwise_and.Tensor",
    "or": "logical_or bitwise_or.Tensor",
    "not": "logical_not bitwise_not",
}
"""These functions stand for the operators that are listed. Every other stands for the operator of its own name."""


def _operators_for(function: str) -> list[object]:
    names = [name.partition(".") for name in _OPERATORS.get(function, function).split()]
    return [getattr(getattr(aten, packet), overload or "default") for packet, _, overload in names]


def _pointwise(function: str, site: Site, *args: object, **kwargs: object) -> Buffer:
    varying = [node.meta["val"] for node in site.node.all_input_nodes if is_number(node)]
    require(all([isinstance(each, torch.SymInt) for each in varying]), "a number in it changes from call to call")
    require(isinstance(args[0], Buffer), "its first argument is a number")

    def with_size_as_array(argument: object, traced: object) -> object:
        """As a constant of the formula, each size would take a kernel of its own."""
        is_size = isinstance(traced, Node) and isinstance(argument, int)
        dtype = arithmetic_type(cast(Buffer, args[0]).dtype)
        return site.builder.number(cast(int, argument), dtype) if is_size else argument

    options = {name: with_size_as_array(argument, site.node.kwargs[name]) for name, argument in kwargs.items()}
    arguments = map(with_size_as_array, args, site.node.args)
    return elementwise.elementwise(site.builder, function, site.dtype, *arguments, **options)


@rule_for(aten._to_copy.default, among=POINTWISE)
def _to_copy(site: Site, x: Buffer, pin_memory: bool | None = None, **_: object) -> Buffer:
    require(not pin_memory, "it pins memory")
    return shapes.cast(site.builder, x, site.dtype)


@rule_for(aten._prelu_kernel_backward.default)
def _prelu_backward(site: Site, dy: Buffer, x: Buffer, weight: Buffer) -> tuple[Buffer, Buffer]:
    """The weight's gradient has yet to be summed."""
    dx = elementwise.elementwise(site.builder, "leaky_relu_backward", site.dtype, dy, x, weight)
    return dx, elementwise.elementwise(site.builder, "slope_backward", site.dtype, dy, x)


for _function in elementwise.ARITHMETIC | elementwise.COMPARISONS | elementwise.LOGIC:
    rule_for(*_operators_for(_function), among=POINTWISE)(partial(_pointwise, _function))
COMPARISONS = {target for function in elementwise.COMPARISONS for target in _operators_for(function)}
