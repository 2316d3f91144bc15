"""What the drop-in's rules share. A rule gives the operation that has PyTorch's result and layout, or declines.

`_aten` reads the arguments. A rule's parameters are named as in PyTorch's schema, which `compatibility` checks.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import TypeVar

from torch import Tensor

from slidewin._arrays.tensors.kinds import DTYPE_NAMES, layout_of
from slidewin._core import Form, Layout
from slidewin._ops.conv import Conv
from slidewin._ops.norm import Norm
from slidewin._ops.pool import Pool
from slidewin._ops.shuffle import Shuffle
from slidewin.torch._aten import require
from slidewin.torch._dropin import formats

AMBIGUOUS = "strides that leave the result's layout open"
NO_GAIN = "PyTorch is as fast"
RELAYOUT = "a change of layout that PyTorch makes faster"
NOT_PLAIN = "an empty, meta, fake, negated or subclassed tensor"
OBSERVED = "under a trace, transform or dispatch mode"
HOOKED = "under saved-tensor hooks, as in checkpointing"
MIXED_DEVICES = "tensors on different devices"
UNTIMED = "on CUDA, and not timed"
FAILED = "on CUDA, where the kernels have failed"
IN_PARTS = "on CUDA, and timed by its forward and backward parts"

Forward = TypeVar("Forward", Pool, Conv, Norm, Shuffle)


def with_parameters_of(reader: Callable[..., Forward]) -> Callable[[Callable[..., Forward]], Callable[..., Forward]]:
    """Marks a rule that hands its arguments on to a reader, whose signature `compatibility` then checks."""
    return wraps(reader, assigned=())


def optional_layout(tensor: Tensor | None) -> Layout | None:
    return None if tensor is None else layout_of(tensor)


def require_form(form: Form, tensor: Tensor | None) -> None:
    """Checks what a backward operator is given in the place of one of the forward operator's results."""
    require(tensor is not None and tensor.shape == form.shape and DTYPE_NAMES[tensor.dtype] == form.dtype)


def in_order(op: Forward, channels_last: bool) -> Forward:
    order = formats.order(len(op.order), channels_last)
    return op if order == op.order else replace(op, order=order)
