"""All that the explicit functions use of PyTorch's private parts, each with what stands in if it is missing."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from slidewin._core.window import Shape

Found = TypeVar("Found")
Callback = TypeVar("Callback", bound=Callable[..., object])


def _private(path: str, stand_in: Found) -> Found:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return stand_in


def _maybe(*_: object) -> bool:
    """If we cannot ask whether something is watching, it may be, and standard operators are right in any case."""
    return True


def _empty_strided(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _has_storage(tensor: Tensor) -> bool:
    try:
        return tensor.data_ptr() >= 0
    except RuntimeError:
        return False


class _Missing(Tensor):
    """Without its class, a placeholder is taken for any other wrapper."""


class _UnknownForwardMode:
    _current_level = 0


dispatch_modes: Callable[[], int] = _private("_C._len_torch_dispatch_stack", _maybe)
has_function_modes: Callable[[], bool] = _private("_C._is_torch_function_mode_enabled", _maybe)
has_transforms: Callable[[], bool] = _private("_C._are_functorch_transforms_active", _maybe)
is_tracing: Callable[[], bool] = _private("_C._is_tracing", _maybe)
is_any_autocast_enabled: Callable[[], bool] = _private("_C._is_any_autocast_enabled", _maybe)
is_zero_tensor: Callable[[Tensor], bool] = _private("Tensor._is_zerotensor", lambda tensor: tensor.data_ptr() == 0)
has_storage: Callable[[Tensor], bool] = _private("_C._has_storage", _has_storage)
empty_on_cpu = _private("_C._dynamo.guards._empty_strided_cpu", _empty_strided)
TensorGuards: Any = _private("_C._dynamo.guards.TensorGuards", None)
increment_version = _private("_C._increment_version", torch.autograd.graph.increment_version)
lazy_clone: Callable[[Tensor], Tensor] = torch._lazy_clone
forward_mode = (
    torch.autograd.forward_ad if hasattr(torch.autograd.forward_ad, "_current_level") else _UnknownForwardMode
)

PLACEHOLDERS = (
    _private("_subclasses.fake_tensor.FakeTensor", _Missing),
    _private("_subclasses.functional_tensor.FunctionalTensor", _Missing),
)
"""What stands for a tensor while a graph is recorded."""

_is_key_included: Callable[[object], bool] = _private("_C._dispatch_tls_is_dispatch_key_included", _maybe)
_PRE_DISPATCH = _private("_C.DispatchKey.PreDispatch", None)


def has_tangent(tensor: object) -> bool:
    """An open level of forward mode must change no other call, which checkpointing may repeat once it has closed."""
    if forward_mode is _UnknownForwardMode or not isinstance(tensor, Tensor):
        return True
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_before_dispatch() -> bool:
    """Whether a tracer sits above the dispatcher, as `make_fx(pre_dispatch=True)` does. It has a function mode too."""
    return _PRE_DISPATCH is None or _is_key_included(_PRE_DISPATCH)


def hidden_from_dynamo(function: Callback) -> Callback:
    """`torch.compiler.disable` for a callback, without its cost per call or the import of the compiler."""
    try:
        frames = operator.attrgetter("_C._dynamo.eval_frame")(torch)
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return torch.compiler.disable(function)
    return function
