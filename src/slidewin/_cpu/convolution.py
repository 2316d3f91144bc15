"""Which family runs a convolution and its gradients: the tile engine if it is depthwise, else the dense kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from slidewin._core import ITEMSIZE, Buffer, Form, arithmetic_type, views
from slidewin._cpu.dense.lowering import lower_correlation, lower_dense_weight_gradient
from slidewin._cpu.dense.winograd.choice import best_tile_size
from slidewin._cpu.dense.winograd.lowering import lower_winograd
from slidewin._cpu.dense.winograd.weight_gradient import lower_winograd_weight_gradient
from slidewin._cpu.jit import CpuProgram, Target
from slidewin._cpu.loops.epilogue import activation_of
from slidewin._cpu.rows.clear import lower_clear
from slidewin._cpu.rows.sums import lower_sums
from slidewin._cpu.window.depthwise.gradients import (
    lower_bias_gradient,
    lower_depthwise_gradient,
    lower_depthwise_weight_gradient,
)
from slidewin._cpu.window.depthwise.lowering import lower_depthwise
from slidewin._cpu.window.gathering import gathering, is_worth_gathering, pieces_of
from slidewin._cpu.window.pool.lowering import lower_pool
from slidewin._cpu.window.pool.mend import lower_mend_of_means
from slidewin._graph.step import Fusion, Step
from slidewin._ops.bordered import Bordered, without_border
from slidewin._ops.conv import Conv, ConvGradient, WeightGradient
from slidewin._ops.formulas import X, operand, substituted
from slidewin._ops.pool import adaptive_pool

_LARGE_WINDOW = 25
"""From so many taps on, the depthwise kernel beats a dense one that has only one vector of filters."""


def lower_conv(program: CpuProgram, step: Step[Conv | Bordered]) -> None:
    op = without_border(step.op)
    may_gather = op.channels == 1 and not op.transposed and step.fusion.x_scale is None
    is_scattered = may_gather and is_worth_gathering(op.window, step.inputs[0])
    if is_scattered or isinstance(step.op, Bordered):
        lower = gathering(program, _lower_with_means, op.dtype, gathers_all=is_scattered)
        for piece in pieces_of(step, op.dtype, cuts_all=is_scattered):
            lower(piece.step)
    else:
        _lower_with_means(program, Step(op, step.inputs, step.outputs, step.fusion))


def _lower_with_means(program: CpuProgram, step: Step[Conv]) -> None:
    op, y = step.op, step.output
    fusion = step.fusion if op.activation is None else activation_of(op.activation)
    partial_sums = _lower_sums(program, op, step.inputs, y, fusion)
    if not op.gives_means:
        return
    means, pool = step.outputs[1], adaptive_pool([y.layout()], "avg", (1,) * len(op.window.dims))
    if partial_sums is None:
        lower_pool(program, Step(replace(pool, sizes_vary=op.sizes_vary), (y,), (means,)))
    else:
        totals = means._replace(shape=(*means.shape[:2], 1), strides=means.strides[:3])
        lower_sums(program, means.dtype, [totals], Fusion(operand(0), (partial_sums,)), 1 / math.prod(y.shape[2:]))
        lower_mend_of_means(program, pool, y, means)


def _lower_sums(program: CpuProgram, op: Conv, inputs: Sequence[Buffer], y: Buffer, fusion: Fusion) -> Buffer | None:
    """`fusion` takes the place of the activation. Returns the partial sums of y's channels, if the kernel left any."""
    if op.runs_depthwise or (fusion.x_scale is None and _starves_dense_kernel(program.target, op, (inputs[0], y))):
        return lower_depthwise(program, op, inputs, y, fusion)
    x, weight, *bias = inputs
    if bias:
        strides = tuple([bias[0].strides[0] if dim == op.channel_dim else 0 for dim in range(len(y.shape))])
        formula = substituted(fusion.formula, {X: X + operand(len(fusion.operands))})
        operands = *fusion.operands, bias[0]._replace(shape=y.shape, strides=strides)
        fusion = fusion._replace(formula=formula, operands=operands)
    size = best_tile_size(program.target, op, (x, y), "frozen" if program.is_constant(weight) else "changing")
    if size and fusion.x_scale is None:
        lower_winograd(program, Step(replace(op, has_bias=False, gives_means=False), (x, weight), (y,), fusion), size)
        return None
    return lower_correlation(program, op, (x, weight, y), fusion)


def _starves_dense_kernel(target: Target, op: Conv, arrays: Sequence[Buffer]) -> bool:
    """Whether a channel's filters fill at most one vector, so that the dense kernel loads x for each multiply-add.

    Over a large window the depthwise kernel shares those loads between rows, which repays its copies of each channel.
    """
    is_channels_last = all([views.is_contiguous_along(each, op.channel_dim) for each in arrays])
    has_multiplier = op.channels == 1 < op.groups and not op.transposed
    fills_one_vector = op.filters * ITEMSIZE[arithmetic_type(op.dtype)] <= target.vector_bytes
    return has_multiplier and fills_one_vector and op.window.taps >= _LARGE_WINDOW and is_channels_last


def lower_conv_gradient(program: CpuProgram, step: Step[ConvGradient]) -> None:
    """With a fused activation, it runs the convolution again, into a temporary of the result's size."""
    conv, (dy, x, weight, *_), (dx, dweight, dbias) = step.op.conv, step.inputs, step.op.arrange(step.outputs)
    if 0 in dy.shape:
        for result in step.outputs:
            lower_clear(program, result)
        return
    if conv.runs_depthwise and not conv.transposed:
        lower_depthwise_gradient(program, step)
        return
    dz = dy  # the gradient of the activation's input
    if conv.activation is not None:
        dz = program.temporary(Form(arithmetic_type(conv.dtype), conv.out_shape, conv.order))
        _lower_sums(program, conv, step.inputs[1:], dz, activation_of(conv.activation, dy))
    if dx is not None:
        _lower_sums(program, conv.adjoint(), [dz, weight], dx, Fusion())
    if dweight is not None:
        lower_weight_gradient(program, Step(WeightGradient(conv), (dz, x), (dweight,)))
    if dbias is not None:
        lower_bias_gradient(program, conv, dz, dbias)


def lower_weight_gradient(program: CpuProgram, step: Step[WeightGradient]) -> None:
    """A transposed convolution has the weight of its adjoint, for which x and dy swap parts."""
    conv, (dy, x) = step.op.conv, step.inputs
    lower = lower_depthwise_weight_gradient if conv.runs_depthwise else lower_dense_weight_gradient
    if conv.transposed:
        conv, dy, x = conv.adjoint(), x, dy
    if size := best_tile_size(program.target, conv, (x, dy), "gradient"):
        lower_winograd_weight_gradient(program, conv, x, dy, step.output, size)
    else:
        lower(program, conv, x, dy, step.output)
