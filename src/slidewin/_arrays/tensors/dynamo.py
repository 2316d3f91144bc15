"""A call is one node of Dynamo's graph. Only Dynamo imports this, as it traces, so eager use never loads it.

The later stages of `torch.compile` run that node on placeholders, and so record our operator.
"""

from __future__ import annotations

import torch
from torch import Tensor

from slidewin._arrays.tensors.routes import Returned, route
from slidewin._ops.base import FUNCTIONS, Function


def call_in_graph(
    function: Function, arguments: tuple[object, ...], inputs: tuple[Tensor, ...], out: Tensor | None
) -> Returned:
    result = slidewin_call(function.name, arguments, out, *inputs)
    if out is None:
        return result
    return (out, *result[1:]) if isinstance(result, tuple) else out


@torch.compiler.allow_in_graph
def slidewin_call(name: str, arguments: tuple[object, ...], out: Tensor | None, *inputs: Tensor) -> Returned:
    return route(FUNCTIONS[name], arguments, out, *inputs)
