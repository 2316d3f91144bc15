"""The rules for pools. `rules` says what a rule is."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from slidewin._arrays.tensors.kinds import layout_of
from slidewin._core.window import counting
from slidewin._ops.pool import Pool, PoolGradient
from slidewin.torch import _aten
from slidewin.torch._aten import Declined, Sizes, require
from slidewin.torch._dropin import formats
from slidewin.torch._dropin.rules import AMBIGUOUS, in_order, require_form, with_parameters_of

MaxPoolOptions = tuple[Sizes, Sizes, Sizes, Sizes, bool]
AvgPoolOptions = tuple[Sizes, Sizes, Sizes, bool, bool, int | None]


@with_parameters_of(_aten.max_pool)
def max_pool(rank: int, x: Tensor, *options: *MaxPoolOptions) -> Pool:
    op = _aten.max_pool(rank, layout_of(x), *options)
    if any(axis.dilation > 1 and not axis.real_taps(counting(axis.outputs))[1].all() for axis in op.window.axes):
        raise Declined("a window that lies wholly in padding")  # PyTorch gives it an index
    if rank > 1:
        return _in_pytorchs_order(op, x, keeps_channels_last=True)
    # With a gradient, PyTorch runs this as a 2-D pool of one row; without, as a loop over contiguous rows.
    as_image = x.is_cuda or (x.requires_grad and torch.is_grad_enabled())
    return in_order(op, as_image and formats.looks_channels_last(x.detach().unsqueeze(-2)))


@with_parameters_of(_aten.max_pool)
def max_pool_with_indices(rank: int, x: Tensor, *options: *MaxPoolOptions) -> Pool:
    return replace(max_pool(rank, x, *options), argmax="int64")


@with_parameters_of(_aten.avg_pool)
def avg_pool(rank: int, x: Tensor, *options: *AvgPoolOptions) -> Pool:
    op = _aten.avg_pool(rank, layout_of(x), *options)
    if rank == 3:
        require(all(axis.size <= axis.length for axis in op.window.axes))
        require(x.is_cuda or x.element_size() > 2, f"dtype {op.dtype}")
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


def _adaptive_pool(reduction: str, rank: int, x: Tensor, output_size: Sizes) -> Pool:
    op = _aten.adaptive_pool(reduction, rank, layout_of(x), output_size)
    return replace(op, argmax="int64") if reduction == "max" else op


def _in_pytorchs_order(op: Pool, x: Tensor, keeps_channels_last: bool) -> Pool:
    if x.ndim == 4 and len(op.window.axes) == 3:  # one volume, which PyTorch may read as channels-last in two ways
        require(not formats.looks_channels_last(x) and (x.is_contiguous() or x.stride(0) != 1), AMBIGUOUS)
    return in_order(op, keeps_channels_last and formats.looks_channels_last(x))


def _fitting(op: Pool, *tensors: Tensor) -> Pool:
    for form, tensor in zip(op.results(), tensors, strict=True):
        require_form(form, tensor)
    return op
