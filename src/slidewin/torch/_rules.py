"""What all rules share. A rule gives the operation with the same result as a call of PyTorch's, or declines the call.

Arguments arrive as the user wrote them. Whatever PyTorch might refuse is declined, so that it raises its own error.
A rule's parameters are named as in PyTorch's schema, which `_compatibility` checks, and have their defaults, because
the dispatcher leaves those out.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from slidewin._arrays.tensors.kinds import DTYPE_NAMES
from slidewin._core.dtypes import FLOATS
from slidewin._core.memory import Form
from slidewin._ops.conv import Conv
from slidewin._ops.norm import Norm
from slidewin._ops.pool import Pool
from slidewin._ops.shuffle import Shuffle
from slidewin.torch import _formats

NOT_DEPTHWISE = "not depthwise"
IRREGULAR = "arguments that PyTorch may refuse"
AMBIGUOUS = "strides that leave the result's layout open"
TOO_SMALL = "too small to gain"
RELAYOUT = "a change of layout that PyTorch makes faster"
NOT_PLAIN = "an empty, meta, fake, negated or subclassed tensor"
OBSERVED = "under a trace, transform or dispatch mode"
HOOKED = "under saved-tensor hooks, as in checkpointing"
MIXED_DEVICES = "tensors on different devices"

Forward = TypeVar("Forward", Pool, Conv, Norm, Shuffle)


class Declined(Exception):
    """The call is PyTorch's to run. The message is the reason."""


def require(condition: bool, reason: str = IRREGULAR) -> None:
    if not condition:
        raise Declined(reason)


def require_float(x: Tensor) -> None:
    dtype = DTYPE_NAMES[x.dtype]
    require(dtype in FLOATS, f"dtype {dtype}")


def require_form(form: Form, tensor: Tensor | None) -> None:
    """For a backward operator, which is given what stands for each result of the forward one."""
    require(tensor is not None and tensor.shape == form.shape and DTYPE_NAMES[tensor.dtype] == form.dtype)


def checked(check: Callable[..., Forward], *arguments: object, **options: object) -> Forward:
    """The operation that one of our own checks makes. What that refuses is declined."""
    try:
        return check(*arguments, **options)
    except (TypeError, ValueError):
        raise Declined(IRREGULAR) from None


def in_order(op: Forward, channels_last: bool) -> Forward:
    order = _formats.order(len(op.order), channels_last)
    return op if order == op.order else replace(op, order=order)
