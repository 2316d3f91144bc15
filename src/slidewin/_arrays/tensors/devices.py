"""The choice of a back end."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor
from torch._C import DispatchKey, _dispatch_tls_is_dispatch_key_excluded, _len_torch_dispatch_stack

from slidewin._arrays.tensors.kinds import ORDINARY, PLACEHOLDERS
from slidewin._core.backend import Backend


def backend_for(tensor: Tensor) -> Backend:
    """The kernels for this tensor's device, or operators that stand for them while a graph is recorded."""
    under_mode = _len_torch_dispatch_stack() and not _dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python)
    if not under_mode and (type(tensor) in ORDINARY or not isinstance(tensor, PLACEHOLDERS)):
        if tensor.is_cpu:
            return _load("slidewin._arrays.tensors.cpu")
        if tensor.is_cuda:
            return _load("slidewin._cuda")
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise TypeError(f"x is on {tensor.device}, but must be on the CPU or CUDA (input shape {tuple(tensor.shape)})")
    return _load("slidewin._arrays.tensors.recorded")


@cache
def _load(module: str) -> Any:
    return import_module(module)
