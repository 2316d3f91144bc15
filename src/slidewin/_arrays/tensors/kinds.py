"""These functions tell which tensors a kernel may read, and what in PyTorch is watching a call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from slidewin._arrays.operands import BrokenOperandError
from slidewin._arrays.tensors.internals import (
    PLACEHOLDERS,
    dispatch_modes,
    forward_mode,
    has_storage,
    has_tangent,
    has_transforms,
    is_before_dispatch,
    is_tracing,
    is_zero_tensor,
)
from slidewin._core import DType, Layout, Shape
from slidewin._core.dtypes import register
from slidewin._core.memory import WIDEST_ALIGNMENT, reach


def _name_of(dtype: torch.dtype) -> DType:
    """An operation's checks refuse the names that it cannot take. A quantized tensor is more than its bytes."""
    name = str(dtype).removeprefix("torch.")
    return cast(DType, name) if name.startswith("q") else register(name, dtype.itemsize)


DTYPE_NAMES = {dtype: _name_of(dtype) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

ORDINARY = (Tensor, torch.nn.Parameter)


def describe(tensors: Sequence[Tensor]) -> tuple[tuple[object, ...], list[int]] | None:
    """Returns all that a program depends on, and the addresses; or None unless every tensor is plain.

    A plain tensor's values lie in memory just as its address and strides say.
    """
    signature: list[object] = []
    addresses = []
    try:
        for tensor in tensors:
            if type(tensor) not in ORDINARY or tensor.is_neg() or tensor.is_conj():
                return None
            address = tensor.data_ptr()
            if not address and (tensor.numel() or tensor.is_meta):
                return None
            place = tensor.is_cpu or (tensor.device, address % WIDEST_ALIGNMENT)
            signature += tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, place
            addresses.append(address)
    except RuntimeError:  # it has no storage, or no strides
        return None
    return tuple(signature), addresses


def _shape_of(tensor: Tensor) -> Shape:
    """Sizes may be symbolic. Under `jit.trace` they come as tensors."""
    shape = tuple(tensor.shape)
    return tuple(map(int, shape)) if shape and isinstance(shape[0], Tensor) else shape


def layout_of(tensor: Tensor, address: int = 0) -> Layout:
    shape, itemsize = _shape_of(tensor), tensor.itemsize
    strides = tuple([stride * itemsize for stride in tensor.stride()])
    return Layout(DTYPE_NAMES[tensor.dtype], shape, strides, math.gcd(address, WIDEST_ALIGNMENT))


def span_of(tensor: Tensor) -> int:
    """Returns the bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return reach(_shape_of(tensor), tensor.stride())[1] * tensor.itemsize


def check_storage(tensor: Tensor) -> None:
    """PyTorch lets a storage shrink under its tensors."""
    if has_transforms():
        tensor = torch.func.debug_unwrap(tensor)
    if has_storage(tensor) and not (is_wrapper(tensor) or tensor.is_meta):
        needed = int(tensor.storage_offset()) * tensor.itemsize + span_of(tensor)
        held = tensor.untyped_storage().nbytes()
        if held < needed and 0 not in _shape_of(tensor):
            raise BrokenOperandError(
                f"a tensor of shape {tuple(tensor.shape)} needs {needed} bytes, but its storage holds only {held}"
            )


def resolved(tensor: Tensor) -> Tensor:
    """Returns the tensor with any pending negation or conjugation carried out."""
    if not (tensor.is_neg() or tensor.is_conj()):
        return tensor
    check_storage(tensor)
    return tensor.resolve_conj().resolve_neg()


def check_memory(tensors: Sequence[Tensor]) -> None:
    """Checks operands that may have been moved or resized since their operation was made."""
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        raise BrokenOperandError(f"the operands have been moved to different devices: {devices}")
    for tensor in tensors:
        check_storage(tensor)


def is_observed(tensors: Sequence[Tensor], by_modes: bool = True) -> bool:
    """Whether a transform, a tracer or a dispatch mode needs to know of a call. Only modes understand our operator."""
    return bool(
        (by_modes and dispatch_modes())
        or has_transforms()
        or is_tracing()
        or is_before_dispatch()
        or (forward_mode._current_level >= 0 and any(map(has_tangent, tensors)))
    )


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass gives PyTorch's operators a meaning of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def needs_standard_operators(tensors: Sequence[Tensor]) -> bool:
    if is_observed(tensors, by_modes=False) or torch.compiler.is_exporting():
        return True
    for tensor in tensors:
        if type(tensor) not in ORDINARY:
            if isinstance(tensor, PLACEHOLDERS):
                continue
            if is_wrapper(tensor):
                return True
        if not has_storage(tensor) or is_zero_tensor(tensor):
            return True
    return False
