"""A 3x3 convolution as a transform of x, a matrix product for each point, and a transform back.

It takes up to four times fewer multiply-adds, for up to four times as many bytes of weights. A fourth launch sums
plainly those few tiles in which a value would reach beyond its own windows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from slidewin._core import ITEMSIZE, Axis, Buffer, Form, Window, contiguous, views
from slidewin._core.program import Launch
from slidewin._cpu.dense.lowering import correlation_of, lower_correlation
from slidewin._cpu.dense.weights import Panels
from slidewin._cpu.dense.winograd import tiles
from slidewin._cpu.dense.winograd.plain import plan_plain_sum
from slidewin._cpu.dense.winograd.transforms import OutputArguments, TransformSchedule, transform_output
from slidewin._cpu.dense.winograd.weights import plan_weight_transform
from slidewin._cpu.jit import CpuProgram, KernelPlan
from slidewin._cpu.loops.epilogue import Epilogue, Output
from slidewin._cpu.loops.moves import spacing_of
from slidewin._cpu.loops.pieces import PieceLowering
from slidewin._graph.step import Fusion, Step
from slidewin._ops.conv import Conv
from slidewin._ops.winograd import TAPS, points_of


def lower_winograd(program: CpuProgram, step: Step[Conv], size: int) -> None:
    is_flipped, step = step.op.transposed, _as_correlation(step) if step.op.transposed else step
    op, (x, weight), y, target = step.op, step.inputs, step.output, program.target
    plain = correlation_of(target, op, x, weight, [y], Fusion())._replace(flipped=is_flipped)
    pieces = tiles.pieces_of(step, size)
    all_factors, all_sums = (tiles.rows_for(program, pieces, size, each.shape[1]) for each in (x, y))
    before_pieces, kernels, packed = program.launches, list[KernelPlan](), list[Buffer]()

    def pack(packing: KernelPlan, _: Sequence[Buffer], form: Form) -> Buffer:
        """Weights that may change are transformed in each call, but once for all pieces."""
        kernel = plan_weight_transform(target, plain, size, cast(Panels[int], packing.arguments))
        if program.is_constant(weight):
            return program.pack_once(kernel, [weight], form)
        if kernel not in kernels:
            kernels.append(kernel)
            packed.append(program.temporary(form))
            before_pieces.append(Launch(kernel, (weight, packed[-1])))
        return packed[kernels.index(kernel)]

    def lower_products(program: CpuProgram, products: Step[Conv]) -> None:
        transformed = Buffer(weight.number, *contiguous(products.op.dtype, products.op.weight_shape).layout())
        lower_correlation(program, products.op, (products.inputs[0], transformed, products.output), Fusion(), pack)

    def lower_piece(program: CpuProgram, piece: Step[Conv]) -> None:
        x, outputs, count = piece.inputs[0], piece.outputs + piece.operands, tiles.count_in(piece.output, size)
        factors, sums = (rows.narrowed(0, 0, count) for rows in (all_factors, all_sums))
        margins, source = sums.narrowed(1, points_of(size) * y.shape[1], y.shape[1]), tiles.padded_image(piece)
        epilogue = Epilogue(piece.formula, (Output(y.dtype, "unit"), *map(_operand, piece.operands)))
        rows, strides = tiles.tile_rows(piece.output, size, sums), tuple([each.strides for each in outputs])
        program.launch(
            tiles.plan_input_transform(target, piece.output, size, factors, source, x.shape[1], "x and margin"),
            factors,
            x,
        )
        multiply(Step(tiles.products(op, count, size), (factors,), (sums,)))
        tasks, cost = tiles.tasks_and_cost(target, sums)
        schedule = TransformSchedule(size, op.dtype, plain.lanes, epilogue)
        arguments = OutputArguments(tasks, rows, y.shape[1], strides)
        program.launch(KernelPlan(target, transform_output, schedule, arguments, 0, tasks, cost), sums, *outputs)
        program.launch(plan_plain_sum(target, plain, schedule, rows, source, strides), margins, x, weight, *outputs)

    multiply, lower = PieceLowering(program, lower_products), PieceLowering(program, lower_piece)
    for piece in pieces:
        lower(piece)


def _as_correlation(step: Step[Conv]) -> Step[Conv]:
    """A transposed convolution of stride 1 is a plain one, with filters and channels exchanged and the taps flipped."""
    op, (x, weight) = step.op, step.inputs
    axes = [
        Axis(each.outputs, each.length, TAPS, before=TAPS - 1 - each.before, after=TAPS - 1 - each.after)
        for each in op.window.axes
    ]
    plain = replace(op, window=Window(x.shape, op.window.dims, tuple(axes)), transposed=False)
    plain = replace(plain, filters=op.channels, channels=op.filters)
    return step._replace(op=plain, inputs=(x, views.permuted(weight, (1, 0, 2, 3))))


def _operand(array: Buffer) -> Output:
    return Output(array.dtype, spacing_of(array.strides[1], ITEMSIZE[array.dtype]), any(array.strides[2:]))
