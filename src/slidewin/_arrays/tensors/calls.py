"""A call on tensors starts here. A repeated one goes straight to its program."""

from __future__ import annotations

from torch import Tensor, is_grad_enabled

from slidewin._arrays.tensors.internals import dispatch_modes, forward_mode, hidden_from_dynamo, is_any_autocast_enabled
from slidewin._arrays.tensors.lookup import recall
from slidewin._arrays.tensors.routes import Returned, finish, route
from slidewin._core.cache import exact_key, quick_key
from slidewin._ops.base import Function


@hidden_from_dynamo
def call(function: Function, arguments: tuple[object, ...], inputs: tuple[Tensor, ...], out: Tensor | None) -> Returned:
    is_cast = function.follows_autocast and is_any_autocast_enabled()
    if not (is_cast or dispatch_modes() or forward_mode._current_level >= 0):
        tensors = inputs if out is None else (*inputs, out)
        literals = quick_key(arguments) or exact_key(arguments)
        if found := recall((function, literals, out is None, is_grad_enabled()), tensors):
            return finish(found[0], tensors, found[1])
    return route(function, arguments, out, *inputs)
