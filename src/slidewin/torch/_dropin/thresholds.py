"""Which calls would not gain. Work is the number of outputs times the taps of a window, and size the elements of x."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from slidewin._core import ITEMSIZE, Axis, Shape, ceil_div
from slidewin._cpu.jit.access import STREAM_FROM
from slidewin._cpu.jit.transpose import MOST_SIDE
from slidewin._ops.base import Operation
from slidewin._ops.conv import Conv, ConvGradient
from slidewin._ops.norm import Norm, NormGradient
from slidewin._ops.pool import Pool, PoolGradient
from slidewin._ops.shuffle import Shuffle
from slidewin._runtime.machine import host_target
from slidewin.torch._aten import TOO_SMALL
from slidewin.torch._dropin.conv_rules import kind_of
from slidewin.torch._dropin.rules import NO_GAIN, RELAYOUT

MIN_MAX_POOL_WORK = 32_768
MIN_1D_MAX_POOL_WORK = 131_072  # PyTorch vectorises this, unless it needs a gradient
MIN_AVG_POOL_WORK, MIN_3D_AVG_POOL_WORK = 32_768, 65_536
MIN_GLOBAL_AVG_POOL_WORK = 1_048_576  # PyTorch runs this as `mean`, which is fast
LONG_MEAN = 128  # with so many taps, and channels-last as many channels, `mean` runs at the speed of memory
MIN_CHANNELS_LAST_MAX_POOL_WORK = 262_144  # PyTorch vectorises these, and not the channels-first ones
MIN_CHANNELS_LAST_AVG_POOL_WORK = 2_097_152
MIN_CHANNELS_LAST_INDEXED_POOL_WORK = 4_194_304  # both sides spend their time on writing the indices
MIN_VECTOR_CHANNELS = 8  # with fewer, PyTorch's channels-last pools are as slow as its others

# A max pool's gradient is cheap, so that Python's share of a backward pass is large.
MIN_TRAINING_MAX_POOL_WORK, MIN_CHANNELS_LAST_TRAINING_MAX_POOL_WORK = 163_840, 1_048_576
MIN_MAX_GRADIENT_SIZE = 3_145_728
WORK_OF_A_PLANAR_OUTPUT = 16
"""Channels-first, PyTorch takes as long over each output of a max pool as over so many taps, or elements of dx."""

MIN_CONV_WORK = 4_096  # multiply-adds
MIN_LONE_CONV_WORK = {"one-channel": 32_768, "dense": 131_072, "pointwise": 393_216}
"""For one sample and one group, PyTorch has a route with little overhead."""
MOST_PLAIN_PRODUCT_SIZE = 20_480  # up to this size of x, that route for a pointwise layer is one matrix product
MIN_WIDE_GROUP = 16  # channels
MIN_WIDE_CONV_REACH, MIN_NARROW_CONV_REACH = 0.72, 0.15
EVEN_FILTERS, LEAST_EVEN_WORK = range(32, 128, 16), 16_000_000
"""PyTorch's channels-last kernels keep up with ours for so many filters and multiply-adds. AVX2's need a stride too."""
MOST_CONV_LAUNCHES = 64
MOST_TRANSPOSED_PLANE = 16_384

MIN_EVAL_BATCH_NORM_SIZE = 1_572_864  # it gains a little from a third of this, but less than a new size costs to plan
MIN_TRAINING_BATCH_NORM_SIZE = 65_536
MIN_CHANNELS_LAST_TRAINING_BATCH_NORM_SIZE = 524_288  # an (N, C) input is channels-last
MIN_GROUP_NORM_SIZE = 1_048_576
MIN_GROUP_NORM_PLANE = 256
MIN_INSTANCE_NORM_SIZE = 4_096
MIN_CHANNEL_SHUFFLE_BYTES = STREAM_FROM // 2  # PyTorch runs this as fast as a copy, until ours passes the caches by
MIN_CHANNEL_SHUFFLE_SIZE = MIN_CHANNEL_SHUFFLE_BYTES // 8
MIN_PIXEL_SHUFFLE_SIZE = 8_192
MIN_CHANNELS_LAST_PIXEL_SHUFFLE_SIZE = 131_072
MANY_SHUFFLED_CHANNELS = 128  # channels-last, PyTorch's pixel shuffle is then as fast as its channel shuffle


class LeastSize(NamedTuple):
    """No call of an operator gains on a smaller x, which a gate can see for itself."""

    size: int = 0
    flag: str | None = None
    """This is an argument that makes it `size_with_flag` instead."""
    size_with_flag: int = 0


def for_batch_norm(flag: str) -> LeastSize:
    return LeastSize(MIN_EVAL_BATCH_NORM_SIZE, flag, MIN_TRAINING_BATCH_NORM_SIZE)


def is_small_global_average(operator: str, x: Tensor, others: tuple[object, ...]) -> bool:
    """This is known without checking the call. Squeeze-and-excite makes many such, of new shapes at each new size."""
    is_global = operator == "adaptive_avg_pool2d" and others == ([1, 1],)
    return is_global and x.is_floating_point() and x.numel() < MIN_GLOBAL_AVG_POOL_WORK


def reason_to_pass_on(operator: str, op: Operation, x: Tensor, may_train: bool) -> str | None:
    """Returns None for a call that gains. If it `may_train`, our autograd function would run its backward pass."""
    if isinstance(op, (Conv, ConvGradient)):
        reason = reason_to_pass_on_convolution(op)
    elif is_too_small(operator, op, x) or (may_train and _is_too_small_to_train(op, x)):
        reason = TOO_SMALL
    else:
        reason = NO_GAIN if _is_fast_mean(operator, op, x) else None
    return reason or (RELAYOUT if transposes_slowly(op, x.stride()) else None)


def reason_to_pass_on_convolution(op: Conv | ConvGradient) -> str | None:
    """Gates remember the answer, so it may depend on nothing but the operation."""
    conv = op.conv if isinstance(op, ConvGradient) else op
    kind, is_lone = kind_of(conv), conv.window.shape[0] == 1
    if conv.multiply_adds < (MIN_LONE_CONV_WORK.get(kind, MIN_CONV_WORK) if is_lone else MIN_CONV_WORK):
        return TOO_SMALL
    if conv.channels == conv.filters == 1 or kind == "depthwise":
        return None
    if conv.dtype == "float16" or conv.dtype in host_target().matrix_unit_types:  # PyTorch may not have to widen
        return NO_GAIN
    if kind == "pointwise" and host_target().is_outrun_in_product(conv.dtype, conv.multiply_adds // conv.groups):
        return NO_GAIN
    if kind == "dense" and op is conv and _suits_pytorch(conv):
        return NO_GAIN
    is_small_product = conv.dtype == "float32" and math.prod(conv.in_shape) <= MOST_PLAIN_PRODUCT_SIZE
    if kind == "pointwise" and is_lone and is_small_product:
        return TOO_SMALL
    backwards = op.wants_x and not conv.transposed if isinstance(op, ConvGradient) else conv.transposed
    axes, is_wide = conv.window.axes, min(conv.channels, conv.filters) >= MIN_WIDE_GROUP
    reach = math.prod(map(_share_inside, axes))
    if backwards:
        if math.prod([min(axis.size, axis.stride) for axis in axes if axis.dilation > 1]) > MOST_CONV_LAUNCHES:
            return NO_GAIN
        # A lone window wastes nothing, but each of its taps reads a wide weight by itself, which is as slow.
        spread = [axis for axis in axes if is_wide or axis.outputs > 1 or axis.dilation > 1]
        reach *= math.prod([min(1.0, axis.outputs * axis.stride / axis.length) for axis in spread])
    return NO_GAIN if reach < (MIN_WIDE_CONV_REACH if is_wide else MIN_NARROW_CONV_REACH) else None


def _suits_pytorch(conv: Conv) -> bool:
    """Whether oneDNN reads x in place and fills its vectors, so that both sides run at the CPU's limit."""
    is_channels_last = conv.order[-1] == conv.channel_dim and len(conv.window.axes) > 1
    is_large = conv.channels >= MIN_WIDE_GROUP and conv.multiply_adds >= LEAST_EVEN_WORK
    fills_vectors = conv.dtype == "float32" and conv.filters in EVEN_FILTERS
    targets = ("avx512", "avx2") if conv.window.axes[-1].stride > 1 else ("avx512",)
    return is_channels_last and is_large and fills_vectors and host_target().name in targets


def _share_inside(axis: Axis) -> float:
    """Returns the share of the taps that lie inside the input. We multiply by the padding, which PyTorch skips."""
    return 1 - (_taps_outside(axis, axis.before) + _taps_outside(axis, axis.overhang)) / (axis.outputs * axis.size)


def _taps_outside(axis: Axis, padding: int) -> int:
    """Counts the taps of all windows that lie in the padding of one side."""
    overlaps = range(padding, 0, -axis.dilation)[: axis.size]
    return sum([min(axis.outputs, ceil_div(overlap, axis.stride)) for overlap in overlaps])


def is_too_small(operator: str, op: Operation, x: Tensor) -> bool:
    """Whether a pool, norm or shuffle is too small to gain. Most gradients are judged as their forward pass is."""
    forward = _forward_of(op)
    if isinstance(forward, (Norm, Shuffle)):
        return x.numel() < _least_size(operator, forward, x.stride(1) == 1 < x.shape[1])
    assert isinstance(forward, Pool)
    outputs, in_vectors = math.prod(forward.out_shape), _is_pooled_in_vectors(forward, x)
    if op is not forward and forward.reduction == "max":
        return x.numel() + (0 if in_vectors else WORK_OF_A_PLANAR_OUTPUT * outputs) < MIN_MAX_GRADIENT_SIZE
    return outputs * forward.window.taps < _least_work(forward, in_vectors)


def _is_too_small_to_train(op: Operation, x: Tensor) -> bool:
    """Whether a max pool would lose more in our autograd function's backward pass than it gains forward."""
    if not (isinstance(op, Pool) and op.reduction == "max"):
        return False
    outputs = math.prod(op.out_shape)
    if _is_pooled_in_vectors(op, x):
        return outputs * op.window.taps < MIN_CHANNELS_LAST_TRAINING_MAX_POOL_WORK
    return outputs * (op.window.taps + WORK_OF_A_PLANAR_OUTPUT) < MIN_TRAINING_MAX_POOL_WORK


def _is_fast_mean(operator: str, op: Operation, x: Tensor) -> bool:
    """Whether PyTorch runs a global average as fast as memory allows."""
    if not (isinstance(op, Pool) and operator.startswith("adaptive_avg_pool") and ITEMSIZE[op.dtype] >= 4):
        return False
    has_long_runs = op.window.taps >= LONG_MEAN and (x.stride(1) != 1 or x.shape[1] >= LONG_MEAN)
    return has_long_runs and all(axis.outputs == 1 for axis in op.window.axes)


def _is_pooled_in_vectors(op: Pool, x: Tensor) -> bool:
    """Whether PyTorch takes its channels-last kernel, and has channels enough for a vector."""
    is_batched = x.ndim == len(op.window.dims) + 2
    return is_batched and x.stride(1) == 1 and x.shape[1] >= MIN_VECTOR_CHANNELS


def transposes_slowly(op: Operation, strides: Shape) -> bool:
    """Across layouts we gather few or large planes. That loses into channels-last, and in a 1-D max pool."""
    if not isinstance(op, (Pool, Conv)) or (isinstance(op, Conv) and kind_of(op) != "depthwise"):
        return False
    shape, order = op.window.shape, op.order
    if len(shape) != len(op.window.dims) + 2 or shape[1] == 1 or (strides[1] == 1) == (order[-1] == 1):
        return False
    if shape[1] >= MOST_SIDE and math.prod(shape[2:]) <= MOST_TRANSPOSED_PLANE:
        return False
    return order[-1] == 1 or (isinstance(op, Pool) and op.reduction == "max" and len(shape) == 3)


def _forward_of(op: Operation) -> Operation:
    if isinstance(op, PoolGradient):
        return op.pool
    return op.norm if isinstance(op, NormGradient) else op


def _least_size(operator: str, op: Norm | Shuffle, channels_last: bool) -> float:
    has_long_pixels = channels_last and op.inputs()[0].shape[1] >= MANY_SHUFFLED_CHANNELS
    if operator == "channel_shuffle" or (operator == "pixel_shuffle" and has_long_pixels):
        return max(MIN_CHANNEL_SHUFFLE_SIZE, MIN_CHANNEL_SHUFFLE_BYTES // ITEMSIZE[op.dtype])
    if isinstance(op, Shuffle):
        return MIN_CHANNELS_LAST_PIXEL_SHUFFLE_SIZE if channels_last else MIN_PIXEL_SHUFFLE_SIZE
    if operator == "instance_norm":
        return MIN_INSTANCE_NORM_SIZE
    if op.per_sample:
        return MIN_GROUP_NORM_SIZE if op.positions >= MIN_GROUP_NORM_PLANE else math.inf
    if op.training:
        return MIN_CHANNELS_LAST_TRAINING_BATCH_NORM_SIZE if channels_last else MIN_TRAINING_BATCH_NORM_SIZE
    return MIN_EVAL_BATCH_NORM_SIZE


def _least_work(op: Pool, channels_last: bool) -> int:
    is_global = all(axis.outputs == 1 for axis in op.window.axes)
    if op.reduction == "avg" and is_global:
        return MIN_GLOBAL_AVG_POOL_WORK
    if channels_last and op.argmax and not (op.window.adaptive or is_global):
        return MIN_CHANNELS_LAST_INDEXED_POOL_WORK
    if channels_last:
        return MIN_CHANNELS_LAST_MAX_POOL_WORK if op.reduction == "max" else MIN_CHANNELS_LAST_AVG_POOL_WORK
    if op.reduction == "max":
        return MIN_1D_MAX_POOL_WORK if len(op.window.axes) == 1 else MIN_MAX_POOL_WORK
    return MIN_3D_AVG_POOL_WORK if len(op.window.axes) == 3 else MIN_AVG_POOL_WORK
