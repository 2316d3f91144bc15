"""The kind of a call's first array decides who runs it. A framework is touched only if the user has imported it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from slidewin._arrays import ndarrays
from slidewin._ops.base import Function

Caller = Callable[[Function, tuple[object, ...], tuple[Any, ...], Any], Any]
"""A caller takes a function, its other arguments, its operands and `out`."""

_seen: dict[str, ModuleType] = {}
"""The frameworks are kept here for finalisers at exit, when `sys.modules` has been emptied."""


def caller_for(x: object) -> Caller:
    if type(x) is np.ndarray:
        return ndarrays.call
    torch = sys.modules.get("torch") or _seen.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        if torch.compiler.is_dynamo_compiling():
            from slidewin._arrays.tensors.dynamo import call_in_graph

            return call_in_graph
        return _tensor_caller()
    dask = sys.modules.get("dask.array")
    if dask is not None and isinstance(x, dask.Array):
        import slidewin._arrays.chunked as chunked

        return chunked.call
    return ndarrays.call


@cache
def _tensor_caller() -> Caller:
    from slidewin._arrays.tensors.calls import call

    _seen["torch"] = sys.modules["torch"]
    return call
