"""The rules for norms and shuffles. `rules` says what a rule is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from slidewin._arrays.tensors.kinds import DTYPE_NAMES, layout_of
from slidewin._arrays.tensors.versions import version
from slidewin._core import FLOATS, Layout
from slidewin._core.memory import dense_strides
from slidewin._ops import shuffle
from slidewin._ops.norm import Norm, NormGradient
from slidewin._ops.shuffle import Shuffle
from slidewin.torch import _aten
from slidewin.torch._aten import checked, require
from slidewin.torch._dropin.formats import is_dense, is_only_channels_last, looks_channels_last
from slidewin.torch._dropin.rules import AMBIGUOUS, in_order, optional_layout, require_form

_SHUFFLED_DTYPES = (*FLOATS, "bool", "uint8", "int8", "int16", "int32", "int64", "complex64", "complex128")
"""PyTorch has kernels for these."""
_STRIDED_GROUP_NORM_SINCE = (2, 14)
"""Earlier versions may refuse an x that their `group_norm` would have copied first."""


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Norm:
    parameters = {"running_mean": running_mean, "running_var": running_var, "weight": weight, "bias": bias}
    op = _aten.batch_norm(layout_of(x), training, momentum, eps, **_layouts(**parameters))
    if training:
        op = _with_statistics(op)
    is_all_dense = is_dense(x) and all(each is None or each.is_contiguous() for each in parameters.values())
    return in_order(op, is_only_channels_last(x) if is_all_dense else looks_channels_last(x))


def untracked_batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> Norm:
    return batch_norm(x, weight, bias, None, None, training, momentum, eps)


def batch_norm_backward(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    save_mean: Tensor | None,
    save_invstd: Tensor | None,
    train: bool,
    eps: float,
    output_mask: Sequence[bool],
) -> NormGradient:
    # Whichever statistics the forward pass used are checked as its parameters, whose dtype and shape they have.
    mean, spread = (save_mean, save_invstd) if train else (running_mean, running_var)
    op = _aten.batch_norm(
        layout_of(x), False, 0.0, eps, **_layouts(running_mean=mean, running_var=spread, weight=weight)
    )
    if train:
        require(eps > 0)
        op = replace(op, training=True, has_running=False)
    require_form(op.results()[0], grad_out)
    are_alike = is_dense(x) and is_dense(grad_out) and looks_channels_last(x) == looks_channels_last(grad_out)
    op = in_order(_with_statistics(op), is_only_channels_last(x) if are_alike else looks_channels_last(x))
    return _gradient(op, output_mask, from_variance=not train)


def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, N: int, C: int, HxW: int, group: int, eps: float
) -> Norm:
    op = _aten.group_norm(layout_of(x), optional_layout(weight), optional_layout(bias), group, eps)
    require((op.samples, op.channels, op.positions) == (N, C, HxW))
    channels_last = looks_channels_last(x)
    op = in_order(_with_statistics(op), channels_last)
    if is_dense(x, channels_last):  # then PyTorch copies its strides, even those of axes of size 1
        require(x.stride() == dense_strides(op.shape, op.order), AMBIGUOUS)
    else:
        require(version() >= _STRIDED_GROUP_NORM_SINCE)
    return op


def group_norm_backward(
    grad_out: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    output_mask: Sequence[bool],
) -> NormGradient:
    op = group_norm(x, weight, None, N, C, HxW, group, eps=0.0)  # which `rstd` includes already
    for form, tensor in zip(op.results(), (grad_out, mean, rstd), strict=True):
        require_form(form, tensor)
    return _gradient(op, output_mask)


def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Norm:
    """It is a group norm with a group for each channel. PyTorch's result is always contiguous."""
    require(running_mean is None and running_var is None, "running statistics")
    require(use_input_stats and x.ndim > 2 and eps > 0)
    op = _aten.group_norm(layout_of(x), optional_layout(weight), optional_layout(bias), x.shape[1], eps)
    require(op.positions > 1, AMBIGUOUS)  # the strides of the gradient would follow those of dy
    return in_order(op, channels_last=False)


def channel_shuffle(x: Tensor, groups: int) -> Shuffle:
    require(x.ndim > 2)
    return _shuffle(shuffle.channel_shuffle, x, groups)


def pixel_shuffle(x: Tensor, upscale_factor: int) -> Shuffle:
    require(x.ndim == 4 or not looks_channels_last(x))
    return _shuffle(shuffle.pixel_shuffle, x, upscale_factor)


def pixel_unshuffle(x: Tensor, downscale_factor: int) -> Shuffle:
    require(x.ndim == 4 or not looks_channels_last(x))
    return _shuffle(shuffle.pixel_unshuffle, x, downscale_factor)


def _layouts(**tensors: Tensor | None) -> dict[str, Layout | None]:
    return {name: optional_layout(tensor) for name, tensor in tensors.items()}


def _with_statistics(op: Norm) -> Norm:
    return replace(op, statistics_dtype=op.parameter_dtype)


def _gradient(op: Norm, output_mask: Sequence[bool], from_variance: bool = False) -> NormGradient:
    require(any(output_mask))
    wants_x, wants_weight, wants_bias = output_mask
    require(op.has_weight or not wants_weight)
    return NormGradient(op, wants_x, wants_weight, wants_bias, from_variance)


def _shuffle(check: Callable[..., Shuffle], x: Tensor, number: int) -> Shuffle:
    dtype = DTYPE_NAMES[x.dtype]
    require(dtype in _SHUFFLED_DTYPES, f"dtype {dtype}")
    return in_order(checked(check, [layout_of(x)], number), looks_channels_last(x))
