"""For each of PyTorch's calls, the operation that gives the same result, or the reason that there is none.

Arguments arrive as the user wrote them. Whatever PyTorch might refuse is declined, so that it raises its own error.
Parameters are named as in PyTorch's schemas, which `_compatibility` checks, and have their defaults, because the
dispatcher leaves those out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from slidewin._arrays.tensors.kinds import DTYPE_NAMES, layout_of
from slidewin._core.dtypes import FLOATS
from slidewin._core.window import counting
from slidewin._ops import pool
from slidewin._ops.depthwise import Depthwise, DepthwiseGradient, depthwise
from slidewin._ops.pool import Pool, PoolGradient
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

Sizes = Sequence[int]
Checked = TypeVar("Checked", Pool, Depthwise)


class Declined(Exception):
    """The call is PyTorch's to run. The message is the reason."""


def max_pool(
    rank: int,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Pool:
    op = _checked(pool.fixed_pool, [x], "max", *_window(rank, x, kernel_size, stride, padding, dilation), ceil_mode)
    if any(axis.dilation > 1 and not axis.real_taps(counting(axis.outputs))[1].all() for axis in op.window.axes):
        raise Declined("a window that lies wholly in padding")  # PyTorch gives it an index
    if rank > 1:
        return _in_pytorchs_order(op, x, keeps_channels_last=True)
    # With a gradient, PyTorch runs this as a 2-D pool of one row; without, as a loop over contiguous rows.
    as_image = x.is_cuda or (x.requires_grad and torch.is_grad_enabled())
    return _in_order(op, as_image and _formats.looks_channels_last(x.detach().unsqueeze(-2)))


def max_pool_with_indices(
    rank: int,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Pool:
    return replace(max_pool(rank, x, kernel_size, stride, padding, dilation, ceil_mode), argmax="int64")


def avg_pool(
    rank: int,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Pool:
    window = _window(rank, x, kernel_size, stride, padding, (1,))
    op = _checked(pool.avg_pool, [x], count_include_pad, divisor_override, *window, ceil_mode)
    if rank == 3:
        _require(all(axis.size <= axis.length for axis in op.window.axes))
        _require(x.is_cuda or x.element_size() > 2, f"dtype {op.dtype}")
    return _in_pytorchs_order(op, x, keeps_channels_last=rank == 2)


def adaptive_avg_pool(rank: int, x: Tensor, output_size: Sizes) -> Pool:
    return _in_pytorchs_order(_adaptive_pool("avg", rank, x, output_size), x, keeps_channels_last=rank == 2)


def adaptive_or_global_avg_pool(rank: int, x: Tensor, output_size: Sizes) -> Pool:
    keeps_channels_last = rank == 2 or all(size == 1 for size in output_size)
    return _in_pytorchs_order(_adaptive_pool("avg", rank, x, output_size), x, keeps_channels_last)


def adaptive_max_pool(rank: int, x: Tensor, output_size: Sizes) -> Pool:
    return _in_pytorchs_order(_adaptive_pool("max", rank, x, output_size), x, keeps_channels_last=rank == 2)


def max_pool_backward(
    rank: int,
    grad_output: Tensor,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    indices: Tensor,
) -> PoolGradient:
    forward = max_pool_with_indices(rank, x, kernel_size, stride, padding, dilation, ceil_mode)
    return PoolGradient(_fitting(forward, grad_output, indices))


def avg_pool_backward(
    rank: int,
    grad_output: Tensor,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> PoolGradient:
    forward = avg_pool(rank, x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    return PoolGradient(_fitting(forward, grad_output))


def adaptive_avg_pool_backward(rank: int, grad_output: Tensor, x: Tensor) -> PoolGradient:
    return PoolGradient(_fitting(adaptive_avg_pool(rank, x, grad_output.shape[-rank:]), grad_output))


def adaptive_max_pool_backward(rank: int, grad_output: Tensor, x: Tensor, indices: Tensor) -> PoolGradient:
    return PoolGradient(_fitting(adaptive_max_pool(rank, x, grad_output.shape[-rank:]), grad_output, indices))


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    benchmark: bool = False,
    deterministic: bool = False,
    cudnn_enabled: bool = True,
    allow_tf32: bool = True,
) -> Depthwise:
    _require(not transposed, "a transposed convolution")
    _require(x.ndim == weight.ndim and 3 <= x.ndim <= 5)
    _require(groups == x.shape[1] and weight.shape[1] == 1, NOT_DEPTHWISE)
    rank = x.ndim - 2
    stride, padding, dilation = _per_axis(stride, rank), _per_axis(padding, rank), _per_axis(dilation, rank)
    _require(not any(_per_axis(output_padding, rank)))
    op = _checked(depthwise, [x, weight] if bias is None else [x, weight, bias], stride, padding, dilation)
    if rank == 1:  # PyTorch makes the input contiguous, and runs it as a 2-D convolution of one row
        unchanged = (x, weight) if x.is_contiguous() else (weight,)
        _require(not any(_formats.looks_channels_last(each.detach().unsqueeze(2)) for each in unchanged), AMBIGUOUS)
        return _in_order(op, channels_last=False)
    channels_last = _formats.convolves_channels_last(x, weight, stride, padding, dilation)
    _require(not channels_last or any(axis.outputs > 1 for axis in op.window.axes), AMBIGUOUS)
    return _in_order(op, channels_last)


def convolution_backward(
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    output_mask: Sequence[bool],
) -> DepthwiseGradient:
    _require(any(output_mask))
    conv = convolution(x, weight, None, stride, padding, dilation, transposed, output_padding, groups)
    wants_x, wants_weight, wants_bias = output_mask
    return DepthwiseGradient(_fitting(conv, grad_output), wants_x, wants_weight, wants_bias, weight_order=conv.order)


def _require(condition: bool, reason: str = IRREGULAR) -> None:
    if not condition:
        raise Declined(reason)


def _per_axis(sizes: Sizes, rank: int) -> list[int]:
    _require(len(sizes) in (1, rank) and max(sizes) < 2**31)
    return list(sizes) * (rank // len(sizes))


def _checked(
    check: Callable[..., Checked], tensors: Sequence[Tensor], *arguments: object, **options: object
) -> Checked:
    dtype = DTYPE_NAMES[tensors[0].dtype]
    _require(dtype in FLOATS, f"dtype {dtype}")
    try:
        return check([layout_of(tensor) for tensor in tensors], *arguments, **options)
    except (TypeError, ValueError):
        raise Declined(IRREGULAR) from None


def _window(rank: int, x: Tensor, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> tuple[Sizes, ...]:
    size, stride, padding, dilation = (_per_axis(sizes, rank) for sizes in (size, stride or size, padding, dilation))
    _require(x.ndim - rank in (1, 2) and all(2 * pad <= taps for pad, taps in zip(padding, size, strict=True)))
    return size, stride, padding, dilation


def _adaptive_pool(reduction: str, rank: int, x: Tensor, output_size: Sizes) -> Pool:
    _require(x.ndim - rank in (1, 2) and len(output_size) == rank)
    return _checked(pool.adaptive_pool, [x], reduction, tuple(output_size), return_indices=reduction == "max")


def _in_pytorchs_order(op: Pool, x: Tensor, keeps_channels_last: bool) -> Pool:
    if x.ndim == 4 and len(op.window.axes) == 3:  # one volume, which PyTorch may read as channels-last in two ways
        _require(not _formats.looks_channels_last(x) and (x.is_contiguous() or x.stride(0) != 1), AMBIGUOUS)
    return _in_order(op, keeps_channels_last and _formats.looks_channels_last(x))


def _in_order(op: Checked, channels_last: bool) -> Checked:
    order = _formats.order(len(op.order), channels_last)
    return op if order == op.order else replace(op, order=order)


def _fitting(op: Checked, *tensors: Tensor) -> Checked:
    """For a backward operator, which is given what stands for each result."""
    for form, tensor in zip(op.results(), tensors, strict=True):
        _require(tensor.shape == form.shape and DTYPE_NAMES[tensor.dtype] == form.dtype)
    return op
