"""Which kernels run a convolution and its gradients: the tile engine's for a depthwise one, else the dense ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from slidewin._core.dtypes import arithmetic_type
from slidewin._core.memory import Form
from slidewin._core.program import Buffer, Program
from slidewin._core.window import Axis, Window
from slidewin._cpu.dense.lowering import lower_correlation, lower_weight_gradient
from slidewin._cpu.depthwise import is_per_channel, lower_depthwise, lower_depthwise_gradient
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target
from slidewin._cpu.kernels.clear import lower_clear
from slidewin._cpu.loops.epilogue import Fusion, activation_of
from slidewin._cpu.loops.pack_once import PackOnce
from slidewin._cpu.winograd import best_tile_size, lower_winograd
from slidewin._ops.conv import Conv, ConvGradient
from slidewin._ops.formulas import X, operand, substituted

DENSE_FROM, CHANNELS_LAST_DENSE_FROM = 8, 9
"""From these multipliers on, each channel of a depthwise convolution is a dense one."""
MOST_DENSE_TAPS = 1 << 16
"""For more, the dense kernels would need too much scratch, and the depthwise ones have totals in float64."""


def runs_depthwise(op: Conv) -> bool:
    if op.channels > 1 or op.transposed:
        return op.channels == op.filters == 1
    dense_from = CHANNELS_LAST_DENSE_FROM if op.order[-1] == op.channel_dim else DENSE_FROM
    return op.filters < dense_from or op.window.taps > MOST_DENSE_TAPS


def lower_conv(
    program: Program[KernelPlan], target: Target, op: Conv, inputs: Sequence[Buffer], results: Sequence[Buffer]
) -> None:
    lower_fused_conv(program, target, op, inputs, results[0], activation_of(op.activation))


def lower_conv_gradient(
    program: Program[KernelPlan], target: Target, op: ConvGradient, inputs: Sequence[Buffer], results: Sequence[Buffer]
) -> None:
    conv, (dy, x, weight, *_), (dx, dweight, dbias) = op.conv, inputs, op.arrange(results)
    if 0 in dy.shape:
        for result in results:
            lower_clear(program, target, result)
        return
    if runs_depthwise(conv) and not conv.transposed:
        lower_depthwise_gradient(program, target, op, inputs, results)
        return
    dz = dy  # the gradient of the activation's input
    if conv.activation is not None:
        dz = program.temporary(Form(arithmetic_type(conv.dtype), conv.out_shape, conv.order))
        lower_fused_conv(program, target, conv, inputs[1:], dz, activation_of(conv.activation, dy))
    adjoint = replace(conv, has_bias=False, activation=None, transposed=not conv.transposed)
    if dx is not None:
        lower_fused_conv(program, target, adjoint, [dz, weight], dx, Fusion())
    if dweight is not None and runs_depthwise(conv):
        of_weight = ConvGradient(adjoint, wants_x=False, wants_weight=True, wants_bias=False)
        lower_depthwise_gradient(program, target, of_weight, [x, dz, weight], [dweight])
    elif dweight is not None:
        under_window, per_filter = (dz, x) if conv.transposed else (x, dz)
        lower_weight_gradient(program, target, conv, under_window, per_filter, dweight)
    if dbias is not None:
        adding = ConvGradient(_identity_on_result(conv), wants_x=False, wants_weight=False, wants_bias=True)
        lower_depthwise_gradient(program, target, adding, [dz, dz, weight], [dbias])  # it does not read the weight


def lower_fused_conv(
    program: Program[KernelPlan],
    target: Target,
    op: Conv,
    inputs: Sequence[Buffer],
    y: Buffer,
    fusion: Fusion,
    pack_once: PackOnce | None = None,
) -> Buffer | None:
    """`fusion` takes the place of the activation. Gives any partial sums of y's channels."""
    if runs_depthwise(op):
        return lower_depthwise(program, target, op, inputs, y, fusion, pack_once)
    x, weight, *bias = inputs
    if bias:
        strides = tuple([bias[0].strides[0] if dim == op.channel_dim else 0 for dim in range(len(y.shape))])
        formula = substituted(fusion.formula, {X: X + operand(len(fusion.operands))})
        operands = *fusion.operands, bias[0]._replace(shape=y.shape, strides=strides)
        fusion = fusion._replace(formula=formula, operands=operands)
    if pack_once is not None and (size := best_tile_size(target, op, x, y, fusion)):
        lower_winograd(program, target, op, (x, weight, y), fusion, pack_once, size)
        return None
    return lower_correlation(program, target, op, (x, weight, y), fusion, backwards=op.transposed, pack_once=pack_once)


def packed_parameters(op: Conv, inputs: Sequence[Buffer], fusion: Fusion) -> list[Buffer]:
    """Those that must never change, if `lower_fused_conv` is to pack them once."""
    if not runs_depthwise(op):
        return [inputs[1]]
    return [*inputs[1:], *[array for array in fusion.operands if is_per_channel(op, array)]]


def _identity_on_result(op: Conv) -> Conv:
    """A depthwise convolution of one tap, whose bias has the same gradient."""
    shape, dims = op.out_shape, op.window.dims
    window = Window(shape, dims, tuple([Axis(shape[dim], shape[dim]) for dim in dims]))
    return Conv(window, op.dtype, op.order, op.channel_dim, groups=op.out_channels, filters=1, has_bias=True)
