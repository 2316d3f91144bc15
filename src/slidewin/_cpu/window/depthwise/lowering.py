"""The launches of a depthwise convolution, forwards or transposed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from slidewin._core import Array, Axis, Buffer, DType, Form, contiguous
from slidewin._cpu.dense.phases import phases_of
from slidewin._cpu.jit import CpuProgram, KernelPlan
from slidewin._cpu.loops.channel_sums import partial_sums_of
from slidewin._cpu.loops.grid import DEPTH, INNER, PLANES
from slidewin._cpu.window.depthwise.kernel import LONG_SUM, WEIGHT, ConvConstants, plan_conv
from slidewin._cpu.window.depthwise.packing import pack_all, plan_blocks
from slidewin._cpu.window.depthwise.planning import per_channel, plan_stencil
from slidewin._cpu.window.stencil.planner import StencilPlan
from slidewin._cpu.window.stencil.traversal import MOST_BAND_UPSAMPLING
from slidewin._cpu.window.transposed import plan_transposed
from slidewin._graph.step import Fusion
from slidewin._ops.conv import Conv
from slidewin._ops.formulas import Formula, operand, substituted


def lower_depthwise(
    program: CpuProgram, op: Conv, inputs: Sequence[Buffer], y: Buffer, fusion: Fusion, pieces: int = 1
) -> Buffer | None:
    """Returns any partial sums of y's channels. The call may be one of so many `pieces` of a larger one."""
    if (axis := _axis_to_split(op, y)) is not None:
        _lower_phases(program, op, inputs, y, fusion, axis, pieces)
        return None
    x, *parameters = inputs
    epilogue, vectors, images = _sorted_operands(op, fusion)
    parameters += vectors
    arrays: list[Array] = [x, y, *[per_channel(op, each.dtype, each.strides[0]) for each in parameters], *images]
    stencil, groups = plan_stencil(program.target, op, arrays, pieces)
    is_packed = groups is None and program.is_constant(*parameters)
    packer, blocks = plan_blocks(stencil, (op if groups is None else groups).window.dims, parameters)
    operands: list[Buffer | None] = [x, y, *parameters, *images]
    if is_packed:
        packed = contiguous("uint8", (stencil.channel_blocks * blocks.block_bytes,))
        operands[WEIGHT : WEIGHT + len(parameters)] = [None] * len(parameters)
        packing = KernelPlan(program.target, pack_all, packer, blocks, scratch=0, tasks=1, cycles=0)
        operands[WEIGHT] = program.pack_once(packing, parameters, packed)
    sums_form = _partial_sums(stencil, y) if op.gives_means and groups is None else None
    constants = ConvConstants(
        packer,
        is_packed=is_packed,
        has_bias=op.has_bias,
        epilogue=epilogue,
        sums_channels=sums_form is not None,
        is_long=op.window.taps > LONG_SUM,
    )
    plan = plan_conv(stencil, op, constants, blocks)
    partial_sums = sums_form and program.temporary(sums_form)
    program.launch(plan if groups is None else plan_transposed(groups, plan, written=(1,)), *operands, partial_sums)
    return partial_sums


def _axis_to_split(op: Conv, y: Buffer) -> int | None:
    """Returns the number of an axis whose stride, run backwards, is so long that a block would multiply zeros.

    The innermost axis stays whole, so that every launch writes whole rows.
    """
    dims, axes = op.window.dims, op.window.axes
    outermost_first = sorted(range(len(dims)), key=lambda number: -abs(y.strides[dims[number]]))
    for number in outermost_first[:-1] if op.transposed else ():
        axis = axes[number]
        if axis.dilation == 1 and MOST_BAND_UPSAMPLING < axis.stride <= axis.size:
            return number
    return None


def _lower_phases(
    program: CpuProgram, op: Conv, inputs: Sequence[Buffer], y: Buffer, fusion: Fusion, number: int, pieces: int
) -> None:
    """Each phase of this axis is a transposed convolution of stride 1, with some of the taps, into some of y's rows."""
    (x, weight, *bias), dim, axis = inputs, op.window.dims[number], op.window.axes[number]
    for phases in phases_of(axis)[0]:
        rows, taps = phases.axis.outputs, phases.axis.size
        own = Axis(rows, axis.outputs, taps, before=taps - 1 - phases.axis.before, after=taps - 1)
        phase = replace(op, window=op.window.resized(dim, own), gives_means=False)
        for step in range(phases.width):
            own_weight = weight.narrowed(2 + number, phases.first_tap + step, taps, axis.stride)
            own_y, *operands = (
                each.narrowed(dim, phases.first + step, rows, axis.stride) for each in (y, *fusion.operands)
            )
            own_inputs, own_fusion = [x, own_weight, *bias], Fusion(fusion.formula, tuple(operands))
            lower_depthwise(program, phase, own_inputs, own_y, own_fusion, pieces=pieces * axis.stride)


def _sorted_operands(op: Conv, fusion: Fusion) -> tuple[Formula, list[Buffer], list[Buffer]]:
    """Returns the renumbered epilogue, its operands that are packed with the weight, and then its other operands."""
    vectors, images, dim = {}, {}, op.channel_dim
    for number, array in enumerate(fusion.operands):
        if not any(array.strides[:dim] + array.strides[dim + 1 :]):  # it has one value for each channel
            vectors[number] = array._replace(shape=(array.shape[dim],), strides=(array.strides[dim],))
        else:
            images[number] = array
    renumbering = {operand(old): operand(new) for new, old in enumerate([*vectors, *images])}
    return substituted(fusion.formula, renumbering), list(vectors.values()), list(images.values())


def _partial_sums(stencil: StencilPlan, y: Buffer) -> Form | None:
    """Returns the form of the channels' partial sums, if each tile is some pixels and channels of one sample."""
    if (stencil.extents[PLANES], stencil.extents[INNER]) != y.shape[:2] or stencil.sizes[PLANES] > 1:
        return None
    if stencil.channel_dims != [len(stencil.extents) + INNER] or stencil.problem.outer[:-1]:
        return None
    return partial_sums_of(y, cast(DType, stencil.requirements.compute), math.prod(stencil.counts[DEPTH:INNER]))
