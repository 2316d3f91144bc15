"""Which kernels run a depthwise convolution and its gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from slidewin._core.dtypes import ITEMSIZE, DType, arithmetic_type
from slidewin._core.memory import Form, Layout, contiguous
from slidewin._core.program import Buffer, Program
from slidewin._core.window import Axis, Window, with_sizes
from slidewin._cpu.dense.phases import phases_of
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target
from slidewin._cpu.kernels.clear import lower_clear
from slidewin._cpu.kernels.depthwise import LONG_SUM, WEIGHT, ConvConstants, plan_conv
from slidewin._cpu.kernels.depthwise_packing import CHANNEL_NUMBERS, plan_blocks, plan_pack_all
from slidewin._cpu.kernels.depthwise_weights import Sums, plan_sums, transposed_sums
from slidewin._cpu.kernels.partial_sums import plan_partial_sums
from slidewin._cpu.kernels.transposed import plan_transposed
from slidewin._cpu.loops.channel_sums import partial_sums_of
from slidewin._cpu.loops.epilogue import Fusion, activation_of
from slidewin._cpu.loops.grid import DEPTH, INNER, PLANES
from slidewin._cpu.loops.groups import BUSY_LANES, Groups, grouped
from slidewin._cpu.loops.pack_once import PackOnce
from slidewin._cpu.loops.problem import Array, Loop, axes_of, canonical
from slidewin._cpu.pooling import lower_pool
from slidewin._cpu.stencil.planner import StencilPlan
from slidewin._cpu.stencil.traversal import MOST_BAND_UPSAMPLING, Requirements
from slidewin._ops.conv import Conv, ConvGradient
from slidewin._ops.formulas import Formula, operand, substituted
from slidewin._ops.pool import Pool

_MOST_REPEATED = 8
_MOST_CONVERSIONS, _MOST_EMULATED_CONVERSIONS = 7, 3
"""Of a 16-bit element that is read where it lies, with and without an instruction for that."""
_HEAVY_TAPS = 25
_BUSY_LANES_IF_LIGHT, _BUSY_LANES_IF_HEAVY = 0.75, 0.9
"""In place of `BUSY_LANES` where there are no masks, and a short row is stored piece by piece. Measured with AVX2."""
_TEMPORARY_ELEMENTS = 1 << 20
"""A backward pass that needs temporaries takes so much of the batch at a time, or one sample."""


def lower_depthwise(
    program: Program[KernelPlan],
    target: Target,
    op: Conv,
    inputs: Sequence[Buffer],
    y: Buffer,
    fusion: Fusion,
    pack_once: PackOnce | None = None,
    pieces: int = 1,
) -> Buffer | None:
    """Gives any partial sums of y's channels. The call may be one of so many `pieces` of a larger one."""
    if (axis := _axis_to_split(op, y)) is not None:
        _lower_phases(program, target, op, inputs, y, fusion, axis, pieces)
        return None
    x, *parameters = inputs
    epilogue, vectors, images = _sorted_operands(op, fusion)
    parameters += vectors
    arrays: list[Array] = [x, y, *[_per_channel(op, each.dtype, each.strides[0]) for each in parameters], *images]
    groups = _groups(target, op, arrays)
    if groups is not None:
        op, arrays, pieces, pack_once = _of_group(op, groups), groups.arrays, pieces * groups.count, None
    stencil = _stencil(
        target, op, arrays, pieces=pieces, in_plane_groups=groups is not None, sums_channels=fusion.sums_channels
    )
    packer, blocks = plan_blocks(stencil, op.window.dims, parameters)
    operands: list[Buffer | None] = [x, y, *parameters, *images]
    if pack_once is not None:
        packed = contiguous("uint8", (stencil.channel_blocks * blocks.nbytes,))
        operands[WEIGHT : WEIGHT + len(parameters)] = [None] * len(parameters)
        operands[WEIGHT] = pack_once(plan_pack_all(target, packer, blocks), parameters, packed)
    sums_form = _partial_sums(stencil, y) if fusion.sums_channels and groups is None else None
    constants = ConvConstants(
        packer,
        is_packed=pack_once is not None,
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
    """The number of one whose stride, run backwards, is too long for a block. Its kernel would multiply zeros.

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
    program: Program[KernelPlan],
    target: Target,
    op: Conv,
    inputs: Sequence[Buffer],
    y: Buffer,
    fusion: Fusion,
    number: int,
    pieces: int,
) -> None:
    """Each phase of this axis is a transposed convolution of stride 1, with some of the taps, into some of y's rows."""
    (x, weight, *bias), dim, axis = inputs, op.window.dims[number], op.window.axes[number]
    for phases in phases_of(axis)[0]:
        rows, taps = phases.axis.outputs, phases.axis.size
        own = Axis(rows, axis.outputs, taps, before=taps - 1 - phases.axis.before, after=taps - 1)
        axes = *op.window.axes[:number], own, *op.window.axes[number + 1 :]
        phase = replace(op, window=Window(with_sizes(op.window.shape, (dim,), (rows,)), op.window.dims, axes))
        for step in range(phases.width):
            own_weight = weight.narrowed(2 + number, phases.first_tap + step, taps, axis.stride)
            own_y, *operands = (
                each.narrowed(dim, phases.first + step, rows, axis.stride) for each in (y, *fusion.operands)
            )
            own_inputs, own_fusion = [x, own_weight, *bias], Fusion(fusion.formula, tuple(operands))
            lower_depthwise(program, target, phase, own_inputs, own_y, own_fusion, pieces=pieces * axis.stride)


def is_per_channel(op: Conv, array: Buffer) -> bool:
    """Such an operand of the epilogue is packed with the weight."""
    return not any(array.strides[: op.channel_dim] + array.strides[op.channel_dim + 1 :])


def _sorted_operands(op: Conv, fusion: Fusion) -> tuple[Formula, list[Buffer], list[Buffer]]:
    """The epilogue, renumbered: first its operands with one value for each channel, as vectors, and then the others."""
    vectors, images, dim = {}, {}, op.channel_dim
    for number, array in enumerate(fusion.operands):
        if is_per_channel(op, array):
            vectors[number] = array._replace(shape=(array.shape[dim],), strides=(array.strides[dim],))
        else:
            images[number] = array
    renumbering = {operand(old): operand(new) for new, old in enumerate([*vectors, *images])}
    return substituted(fusion.formula, renumbering), list(vectors.values()), list(images.values())


def _partial_sums(stencil: StencilPlan, y: Buffer) -> Form | None:
    """Where a tile is some pixels and channels of one sample."""
    if (stencil.extents[PLANES], stencil.extents[INNER]) != y.shape[:2] or stencil.sizes[PLANES] > 1:
        return None
    if stencil.channel_dims != [len(stencil.extents) + INNER] or stencil.problem.outer[:-1]:
        return None
    return partial_sums_of(y, cast(DType, stencil.requirements.compute), math.prod(stencil.counts[DEPTH:INNER]))


def lower_depthwise_gradient(
    program: Program[KernelPlan],
    target: Target,
    op: ConvGradient,
    inputs: Sequence[Buffer],
    results: Sequence[Buffer],
) -> None:
    (dy, x, *parameters), (dx, dweight, dbias) = inputs, op.arrange(results)
    batch, step = x.shape[0], _samples_at_once(op)
    first = _Backward(program, target, op, step, dy, x, parameters, dx)
    pieces = [first]
    for start in range(0, batch - step + 1, step):
        first.launch(start)
    if rest := batch % step:
        pieces.append(_Backward(program, target, op, rest, dy, x, parameters, dx, larger=first))
        pieces[-1].launch(batch - rest)
    if dweight or dbias:
        terms = [piece.sums.terms(op.wants_weight, op.wants_bias) for piece in pieces]
        program.launch(
            plan_partial_sums(target, op.conv.dtype, terms), dweight, dbias, *[piece.totals for piece in pieces]
        )


def _samples_at_once(op: ConvGradient) -> int:
    """An input without a batch axis is one piece, whatever its first axis is."""
    conv, shape = op.conv, op.conv.window.shape
    has_batch = len(shape) == len(conv.window.dims) + 2
    needs_temporary = conv.activation is not None or (conv.filters > 1 and op.wants_x)
    if not (has_batch and needs_temporary):
        return shape[0]
    sample = max(math.prod(conv.out_shape[1:]), conv.filters * math.prod(shape[1:]))
    return min(shape[0], max(1, _TEMPORARY_ELEMENTS // sample))


class _Backward:
    """The backward pass of so many samples at a time. Its kernels are planned once, and launched for each such piece.

    `dz` is the gradient of the activation's input. With a multiplier, each output channel's share of dx is computed
    apart, and the shares are then pooled. The gradients of the parameters add up in `totals`.
    """

    def __init__(
        self,
        program: Program[KernelPlan],
        target: Target,
        op: ConvGradient,
        samples: int,
        dy: Buffer,
        x: Buffer,
        parameters: Sequence[Buffer],
        dx: Buffer | None,
        larger: _Backward | None = None,
    ) -> None:
        """A `larger` piece lends its temporaries."""
        conv, self._pieces = op.conv, x.shape[0] // samples
        if samples < x.shape[0]:
            conv = replace(conv, window=conv.window._replace(shape=(samples, *x.shape[1:])))
            dy, x, dx = dy.samples(0, samples), x.samples(0, samples), dx and dx.samples(0, samples)
        self._program, self._sliced = program, {buffer.number for buffer in (dy, x, dx) if buffer}
        self._temporaries: list[Buffer] = []
        self._lent = larger._temporaries if larger else []
        self._piece: Program[KernelPlan] = Program((), ())
        dz = dy
        if conv.activation is not None:
            dz = self._temporary(Form(arithmetic_type(conv.dtype), conv.out_shape, conv.order))
            fusion = activation_of(conv.activation, dy)
            lower_depthwise(self._piece, target, conv, [x, *parameters], dz, fusion, pieces=self._pieces)
        if dx is not None and conv.filters == 1:
            self._correlate_backwards(target, conv, dz, parameters[0], dx)
        elif dx is not None:
            adding = _sum_of_shares(conv)
            shares = self._temporary(adding.inputs()[0])
            self._correlate_backwards(target, conv, dz, parameters[0], shares)
            lower_pool(self._piece, target, adding, [shares], [dx])
        if op.wants_weight or op.wants_bias:
            self.sums = _plan_sums(target, conv, x, dz, op.wants_weight, self._pieces)
            self.totals = program.temporary(contiguous("float64", (self.sums.size,)))
            lower_clear(program, target, self.totals)
            self._piece.launch(self.sums.kernel, x, dz, self.totals)

    def launch(self, first_sample: int) -> None:
        def moved(buffer: Buffer | None) -> Buffer | None:
            if buffer is None or buffer.number not in self._sliced:
                return buffer
            return buffer.samples(first_sample, buffer.shape[0])

        for plan, operands in self._piece.launches:
            self._program.launch(plan, *map(moved, operands))

    def _correlate_backwards(self, target: Target, conv: Conv, dz: Buffer, weight: Buffer, dx: Buffer) -> None:
        adjoint = replace(conv, has_bias=False, activation=None, transposed=True)
        lower_depthwise(self._piece, target, adjoint, [dz, weight], dx, Fusion(), pieces=self._pieces)

    def _temporary(self, form: Form) -> Buffer:
        if self._lent:
            buffer = Buffer(self._lent[len(self._temporaries)].number, *form.layout())
        else:
            buffer = self._program.temporary(form)
        self._temporaries.append(buffer)
        return buffer


def _sum_of_shares(op: Conv) -> Pool:
    shape, dim, copies = op.window.shape, op.channel_dim, op.filters
    axis = Axis(op.out_channels, shape[dim], copies, copies if shape[dim] > 1 else 1)
    window = Window(with_sizes(shape, (dim,), (axis.length,)), (dim,), (axis,))
    return Pool(window, arithmetic_type(op.dtype), op.order, "avg", divisor=1)


def _plan_sums(target: Target, op: Conv, x: Array, dz: Array, wants_weight: bool, pieces: int) -> Sums:
    arrays = [x, dz, _per_channel(op, op.dtype, 1)]
    groups = _groups(target, op, arrays)
    if groups is None:
        return plan_sums(_stencil(target, op, arrays, for_weights=True, pieces=pieces), wants_weight)
    inner = _stencil(
        target,
        _of_group(op, groups),
        groups.arrays,
        for_weights=True,
        pieces=pieces * groups.count,
        in_plane_groups=True,
    )
    return transposed_sums(groups, plan_sums(inner, wants_weight, slots=1))


def _per_channel(op: Conv, dtype: DType, stride: int) -> Layout:
    """A parameter, which has no shape here, and moves only with the channel."""
    strides = [0] * len(op.window.shape)
    strides[op.channel_dim] = stride
    return Layout(dtype, (), tuple(strides))


def _groups(target: Target, op: Conv, arrays: Sequence[Array]) -> Groups | None:
    if op.filters > 1:
        return None
    busy = BUSY_LANES
    if not target.has_masks:
        busy = _BUSY_LANES_IF_HEAVY if op.window.taps >= _HEAVY_TAPS else _BUSY_LANES_IF_LIGHT
    return grouped(target, op.window, arrays, arrays[1].shape[op.window.dims[-1]], busy)


def _of_group(op: Conv, groups: Groups) -> Conv:
    return replace(op, window=groups.window, channel_dim=1, groups=groups.window.shape[1])


def _rereads(target: Target, dtype: DType) -> float:
    if dtype == arithmetic_type(dtype):
        return math.inf
    return _MOST_CONVERSIONS if dtype == "bfloat16" or target.converts_float16 else _MOST_EMULATED_CONVERSIONS


def _stencil(
    target: Target,
    op: Conv,
    arrays: Sequence[Array],
    *,
    for_weights: bool = False,
    pieces: int = 1,
    in_plane_groups: bool = False,
    sums_channels: bool = False,
) -> StencilPlan:
    """`arrays` are the source, the destination, the parameters, and then those that blocks read in place."""
    window, dim, copies, backward = op.window, op.channel_dim, op.filters, op.transposed
    arrays = [array if array.shape else _per_channel(op, "int64", 1) for array in arrays]
    by_dim, slides = axes_of(window, arrays)
    channels = Loop(op.groups * op.filters, by_dim.pop(dim).strides)
    loops = list(by_dim.values())
    inner, repeat = None, 1
    if backward or copies == 1:
        loops.append(channels)
    elif copies <= _MOST_REPEATED and window.shape[dim] > 1 and channels.strides[0] == ITEMSIZE[op.dtype]:
        inner, repeat = channels, copies
    else:
        per_input_channel = channels.strides[0], *(stride * copies for stride in channels.strides[1:])
        loops += [Loop(window.shape[dim], per_input_channel), Loop(copies, (0, *channels.strides[1:]))]
    problem = canonical(loops, slides, arrays, backward=backward, follow_source=for_weights, inner=inner)
    requirements = Requirements(
        arithmetic_type(op.dtype),
        outputs=tuple([number for number, array in enumerate(arrays) if number and array.shape]),
        weighted=True,
        sums_outputs=for_weights,
        channel=CHANNEL_NUMBERS,
        repeat=repeat,
        rereads=_rereads(target, op.dtype),
        sizes_vary=op.sizes_vary,
        streamed=() if for_weights or sums_channels else (1,),
    )
    return StencilPlan(target, problem, requirements, pieces, in_plane_groups)
