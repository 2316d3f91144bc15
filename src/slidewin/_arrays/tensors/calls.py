"""The start of a call on tensors. A repeated one goes straight to its program."""

from __future__ import annotations

from torch import Tensor, is_grad_enabled

from slidewin._arrays.tensors.internals import hidden_from_dynamo, is_any_autocast_enabled
from slidewin._arrays.tensors.kinds import describe, is_observed
from slidewin._arrays.tensors.programs import TensorProgram
from slidewin._arrays.tensors.routes import Returned, finish, route
from slidewin._core.cache import find, quick_key
from slidewin._ops.base import Function


@hidden_from_dynamo
def call(function: Function, arguments: tuple[object, ...], inputs: tuple[Tensor, ...], out: Tensor | None) -> Returned:
    if not (is_observed() or (function.follows_autocast and is_any_autocast_enabled())):
        tensors = inputs if out is None else (*inputs, out)
        if described := describe(tensors):
            program: TensorProgram | None = find(
                (function, quick_key(arguments), out is None, is_grad_enabled(), described[0])
            )
            if program is not None:
                return finish(program, tensors, described[1])
    return route(function, arguments, out, *inputs)
