"""What all rules share. A rule gives the operation with the same result as a call of PyTorch's, or declines the call.

Arguments arrive as the user wrote them. Whatever PyTorch might refuse is declined, so that it raises its own error.
A rule's parameters are named as in PyTorch's schema, which `_compatibility` checks, and have their defaults, because
the dispatcher leaves those out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from slidewin._arrays.tensors.kinds import DTYPE_NAMES, layout_of
from slidewin._core.dtypes import FLOATS
from slidewin._core.memory import Form
from slidewin._ops.conv import Conv
from slidewin._ops.norm import Norm
from slidewin._ops.pool import Pool
from slidewin._ops.shuffle import Shuffle
from slidewin.torch import _formats

IRREGULAR = "arguments that PyTorch may refuse"
AMBIGUOUS = "strides that leave the result's layout open"
TOO_SMALL = "too small to gain"
NO_GAIN = "PyTorch is as fast"
RELAYOUT = "a change of layout that PyTorch makes faster"
NOT_PLAIN = "an empty, meta, fake, negated or subclassed tensor"
OBSERVED = "under a trace, transform or dispatch mode"
HOOKED = "under saved-tensor hooks, as in checkpointing"
MIXED_DEVICES = "tensors on different devices"

Sizes = Sequence[int]
Forward = TypeVar("Forward", Pool, Conv, Norm, Shuffle)


class Declined(Exception):
    """The call, or a graph's operator, is PyTorch's to run. The message is the reason."""


def require(condition: object, reason: str = IRREGULAR) -> None:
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


def checked_on(
    check: Callable[..., Forward], tensors: Sequence[Tensor], *arguments: object, **options: object
) -> Forward:
    """For a check that takes the layouts of float tensors first."""
    require_float(tensors[0])
    return checked(check, [layout_of(tensor) for tensor in tensors], *arguments, **options)


def per_axis(sizes: Sizes, rank: int) -> list[int]:
    require(len(sizes) in (1, rank) and max(sizes) < 2**31)
    return list(sizes) * (rank // len(sizes))


def in_order(op: Forward, channels_last: bool) -> Forward:
    order = _formats.order(len(op.order), channels_last)
    return op if order == op.order else replace(op, order=order)
