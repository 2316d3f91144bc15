"""The public functions use these private parts of PyTorch. Importing this fails clearly if one is missing."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from slidewin._arrays.tensors.versions import private_names, unsupported

Callback = TypeVar("Callback", bound=Callable[..., object])

with private_names():
    from torch._subclasses.fake_tensor import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor

    dispatch_modes = torch._C._len_torch_dispatch_stack
    has_transforms = torch._C._are_functorch_transforms_active
    is_tracing = torch._C._is_tracing
    is_any_autocast_enabled = torch._C._is_any_autocast_enabled
    is_zero_tensor = Tensor._is_zerotensor
    has_storage = torch._C._has_storage
    empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
    TensorGuards = torch._C._dynamo.guards.TensorGuards
    increment_version = torch._C._increment_version
    lazy_clone = torch._lazy_clone
    forward_mode = torch.autograd.forward_ad

    _is_key_included = torch._C._dispatch_tls_is_dispatch_key_included
    _PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
    _top_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
    _set_frame_strategy = torch._C._dynamo.eval_frame.set_code_exec_strategy
    _FrameStrategy = torch._C._dynamo.eval_frame._FrameExecStrategy
    _SKIP_FRAME = torch._C._dynamo.eval_frame._FrameAction.SKIP
    _READ_ON_EACH_CALL = forward_mode._current_level, TensorGuards.check

PLACEHOLDERS = FakeTensor, FunctionalTensor
"""These stand for a tensor while a graph is recorded."""


def has_tangent(tensor: object) -> bool:
    """An open level of forward mode must change no other call, which checkpointing may repeat once it has closed."""
    return not isinstance(tensor, Tensor) or forward_mode.unpack_dual(tensor).tangent is not None


def has_saved_tensor_hooks() -> bool:
    return _top_saved_tensor_hooks(True) is not None


def is_before_dispatch() -> bool:
    """Returns whether a tracer sits above the dispatcher, as `make_fx(pre_dispatch=True)` does."""
    return _is_key_included(_PRE_DISPATCH)


def guard_for(*tensors: Tensor) -> Callable[..., bool]:
    """Returns a quick test of whether other tensors have these ones' shapes, strides, dtypes and dispatch keys."""
    try:
        return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except TypeError as error:
        raise unsupported("the arguments of torch._C._dynamo.guards.TensorGuards have changed") from error


def hidden_from_dynamo(function: Callback) -> Callback:
    """Acts as `torch.compiler.disable` on a callback, without its cost per call or the import of the compiler."""
    try:
        _set_frame_strategy(function.__code__, _FrameStrategy(_SKIP_FRAME, _SKIP_FRAME))
    except TypeError as error:
        raise unsupported("the arguments of torch._C._dynamo.eval_frame.set_code_exec_strategy have changed") from error
    return function
