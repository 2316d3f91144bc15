"""The rules for convolutions. `rules` says what a rule is.

PyTorch picks one of its implementations, a *backend*, and converts x and the weight to the format that this prefers.
The backend then reads the format of its results off those two tensors. The conversion leaves alone a tensor that
fits already, as one with axes of size 1 may fit both formats, so the two readings need not agree.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from slidewin._arrays.tensors.kinds import layout_of
from slidewin._core import Shape
from slidewin._ops.conv import Conv, ConvGradient
from slidewin.torch import _aten
from slidewin.torch._aten import ConvOptions, Sizes, per_axis, require
from slidewin.torch._dropin import formats
from slidewin.torch._dropin.rules import AMBIGUOUS, in_order, optional_layout, require_form

ConvKind = Literal["transposed", "depthwise", "one-channel", "grouped", "pointwise", "dense"]

# Backends, by name.
_BY_GROUP = ("Slow2d", "SlowDilated2d", "SlowTranspose2d")
"""They run on one group at a time, and the results are concatenated."""
_LIKE_THE_WEIGHT = ("Slow2d", "SlowTranspose2d")
"""They give the weight's gradient the format that the converted weight looks to have."""
_NNPACK = "NnpackSpatial"
NAMED_BACKENDS = (*_BY_GROUP, *_LIKE_THE_WEIGHT, _NNPACK)
"""`compatibility` checks that PyTorch still has backends of these names."""


class _Choice(NamedTuple):
    """This is what PyTorch makes of a call. A 1-D convolution is a 2-D one of one row."""

    backend: str
    channels_last: bool
    x: Tensor
    weight: Tensor


def kind_of(op: Conv) -> ConvKind:
    """Depthwise and one-channel convolutions may have any number of filters for each channel."""
    if op.transposed:
        return "transposed"
    if op.channels == 1:
        return "depthwise" if op.groups > 1 else "one-channel"
    if op.groups > 1:
        return "grouped"
    return "pointwise" if op.window.taps == 1 else "dense"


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
) -> Conv:
    return _forward(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups)[0]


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
    output_mask: list[bool],
) -> ConvGradient:
    require(any(output_mask))
    op, choice = _forward(x, weight, None, stride, padding, dilation, transposed, output_padding, groups)
    require_form(op.results()[0], grad_output)
    if choice.backend == _NNPACK:  # which leaves the gradients to a backend that does know channels-last
        operands = choice.x, choice.weight
        require(not any(each.is_contiguous() and formats.looks_channels_last(each) for each in operands), AMBIGUOUS)
    wants_x, wants_weight, wants_bias = output_mask
    return ConvGradient(op, wants_x, wants_weight, wants_bias, weight_order=_weight_order(op, choice))


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *options: *ConvOptions) -> tuple[Conv, _Choice]:
    op = _aten.convolution(layout_of(x), layout_of(weight), optional_layout(bias), *options)
    (stride, padding, dilation, transposed, output_padding, groups), rank = options, x.ndim - 2
    stride, padding, dilation, output_padding = (
        per_axis(each, rank) for each in (stride, padding, dilation, output_padding)
    )
    require(not x.is_cuda or kind_of(op) == "depthwise", "on CUDA, and not depthwise")

    if rank == 1:
        x = x.detach() if x.is_contiguous() else x.new_empty(x.shape)  # which stands for PyTorch's copy
        x, weight = x.unsqueeze(2), weight.detach().unsqueeze(2)
        stride, padding, dilation, output_padding = [1, *stride], [0, *padding], [1, *dilation], [0, *output_padding]
    backend = torch._C._select_conv_backend(
        x, weight, None, stride, padding, dilation, transposed, output_padding, groups
    )
    memory_format = torch._C._conv_determine_backend_memory_format(x, weight, backend)  # type: ignore[attr-defined]
    choice = _Choice(backend.name, memory_format != torch.contiguous_format, x, weight)  # type: ignore[attr-defined]
    stays = _stays_channels_last if choice.channels_last else _stays_channels_first
    require(stays(op, choice), AMBIGUOUS)
    return in_order(op, choice.channels_last), choice


def _stays_channels_first(op: Conv, choice: _Choice) -> bool:
    """With unusual strides on its axes of size 1, a contiguous x may look channels-last once cut into groups."""
    x = choice.x
    if op.groups == 1 or choice.backend not in (*_BY_GROUP, _NNPACK) or not x.is_contiguous():
        return True
    return not formats.looks_channels_last(x.detach().narrow(1, 0, x.shape[1] // op.groups))


def _stays_channels_last(op: Conv, choice: _Choice) -> bool:
    """Whether y and the gradient of x are sure to have the format that x and the weight are converted to."""
    if choice.x.is_cuda:
        return len(op.window.axes) > 1 and any(axis.outputs > 1 for axis in op.window.axes)
    has_scalar_groups = op.groups > 1 and op.groups in (math.prod(op.in_shape[1:]), math.prod(op.out_shape[1:]))
    if has_scalar_groups and choice.backend in _BY_GROUP:  # one element to a sample never looks channels-last
        return False
    return _converts_to_channels_last(choice.x) or _converts_to_channels_last(choice.weight)


def _converts_to_channels_last(tensor: Tensor) -> bool:
    """Whether it looks channels-last after a conversion to that format."""
    if formats.is_dense(tensor, channels_last=True):
        return formats.looks_channels_last(tensor)
    return math.prod(tensor.shape[1:]) > 1


def _weight_order(op: Conv, choice: _Choice) -> Shape:
    if choice.channels_last and choice.backend in _LIKE_THE_WEIGHT and not _converts_to_channels_last(choice.weight):
        require(op.channels == 1 or op.window.taps == 1)  # or else that backend refuses the gradient that it has made
        return formats.order(len(op.order), channels_last=False)
    return op.order
