"""The launches of a depthwise convolution's gradients. `dz` is the gradient of the activation's input.

With a multiplier, each output channel's share of dx is computed apart, and the shares are then pooled.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from slidewin._core import Axis, Buffer, Form, Window, arithmetic_type, contiguous, with_sizes
from slidewin._cpu.jit import CpuProgram
from slidewin._cpu.loops.epilogue import activation_of
from slidewin._cpu.loops.pieces import PieceLowering
from slidewin._cpu.rows.clear import lower_clear
from slidewin._cpu.window.depthwise.lowering import lower_depthwise
from slidewin._cpu.window.depthwise.partial_sums import plan_partial_sums
from slidewin._cpu.window.depthwise.weight_gradient import GradientSums, plan_sums
from slidewin._cpu.window.pool.lowering import lower_pool
from slidewin._graph import cutter
from slidewin._graph.step import Fusion, Step
from slidewin._ops.conv import Conv, ConvGradient
from slidewin._ops.pool import Pool

_TEMPORARY_ELEMENTS = 1 << 20
"""A backward pass that needs temporaries takes so much of the batch at a time, or one sample."""


class _Totals:
    """The gradients of the weight and the bias add up in float64 totals, over any number of pieces."""

    def __init__(self, program: CpuProgram, dweight: Buffer | None, dbias: Buffer | None) -> None:
        self._program, self._dweight, self._dbias = program, dweight, dbias
        self._totals: list[tuple[GradientSums, Buffer]] = []

    def add(self, op: Conv, x: Buffer, dz: Buffer, pieces: int = 1) -> None:
        if self._dweight or self._dbias:
            sums = plan_sums(self._program.target, op, x, dz, self._dweight is not None, pieces)
            totals = self._program.temporary(contiguous("float64", (sums.size,)))
            self._program.launch(sums.kernel, x, dz, totals)
            self._totals.append((sums, totals))

    @contextmanager
    def summing(self) -> Iterator[None]:
        """The totals are cleared before the launches that are made inside, and added up after them."""
        program, dweight, dbias = self._program, self._dweight, self._dbias
        with program.set_aside() as launches:
            yield
        for _, totals in self._totals:
            lower_clear(program, totals)
        program.launches += launches
        if result := dweight or dbias:
            terms = [sums.terms(dweight is not None, dbias is not None) for sums, _ in self._totals]
            plan = plan_partial_sums(program.target, result.dtype, terms)
            program.launch(plan, dweight, dbias, *[totals for _, totals in self._totals])


def lower_depthwise_gradient(program: CpuProgram, step: Step[ConvGradient]) -> None:
    batch, samples = step.inputs[1].shape[0], _samples_at_once(step.op)
    totals = _Totals(program, *step.op.arrange(step.outputs)[1:])

    def lower_piece(program: CpuProgram, piece: Step[ConvGradient]) -> None:
        conv, (dy, x, *parameters) = piece.op.conv, piece.inputs
        dz, pieces = dy, batch // x.shape[0]
        if conv.activation is not None:
            dz = program.temporary(Form(arithmetic_type(conv.dtype), conv.out_shape, conv.order))
            lower_depthwise(program, conv, [x, *parameters], dz, activation_of(conv.activation, dy), pieces)
        if piece.op.wants_x:
            _lower_input_gradient(program, conv, dz, parameters[0], piece.output, pieces)
        totals.add(conv, x, dz, pieces)

    lower = PieceLowering(program, lower_piece)
    with totals.summing():
        for piece in cutter.cut(cutter.whole(step), 0, range(samples, batch, samples)):
            lower(piece.step)


def lower_depthwise_weight_gradient(program: CpuProgram, op: Conv, x: Buffer, dz: Buffer, dweight: Buffer) -> None:
    totals = _Totals(program, dweight, None)
    with totals.summing():
        totals.add(op, x, dz)


def lower_bias_gradient(program: CpuProgram, op: Conv, dz: Buffer, dbias: Buffer) -> None:
    """Any convolution's bias has the gradient that it would have in a depthwise one of one tap, from dz to dz."""
    shape, dims, totals = op.out_shape, op.window.dims, _Totals(program, None, dbias)
    window = Window(shape, dims, tuple([Axis(shape[dim], shape[dim]) for dim in dims]))
    with totals.summing():
        totals.add(Conv(window, op.dtype, op.order, op.channel_dim, groups=op.out_channels, filters=1), dz, dz)


def _lower_input_gradient(program: CpuProgram, op: Conv, dz: Buffer, weight: Buffer, dx: Buffer, pieces: int) -> None:
    if op.filters == 1:
        lower_depthwise(program, op.adjoint(), [dz, weight], dx, Fusion(), pieces)
        return
    shape, dim, copies = op.window.shape, op.channel_dim, op.filters
    axis = Axis(op.out_channels, shape[dim], copies, copies if shape[dim] > 1 else 1)
    window = Window(with_sizes(shape, (dim,), (axis.length,)), (dim,), (axis,))
    adding = Pool(window, arithmetic_type(op.dtype), op.order, "avg", divisor=1)
    shares = program.temporary(adding.inputs()[0])
    lower_depthwise(program, op.adjoint(), [dz, weight], shares, Fusion(), pieces)
    lower_pool(program, Step(adding, (shares,), (dx,)))


def _samples_at_once(op: ConvGradient) -> int:
    """Returns the samples in a piece. An input without a batch axis is one piece, whatever its first axis is."""
    conv, shape = op.conv, op.conv.window.shape
    has_batch = len(shape) == len(conv.window.dims) + 2
    needs_temporary = conv.activation is not None or (conv.filters > 1 and op.wants_x)
    if not (has_batch and needs_temporary):
        return shape[0]
    sample = max(math.prod(conv.out_shape[1:]), conv.filters * math.prod(shape[1:]))
    return min(shape[0], max(1, _TEMPORARY_ELEMENTS // sample))
