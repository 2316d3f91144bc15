"""States a convolution, or a gradient of one, as correlations, and launches their kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product

from slidewin._core import ITEMSIZE, Axis, Buffer, Form, Loop, arithmetic_type, contiguous, views
from slidewin._core.loops import merged
from slidewin._cpu.dense.few_rows import plan_few_rows
from slidewin._cpu.dense.forward_plan import plan_forward
from slidewin._cpu.dense.padding import without_padded_taps
from slidewin._cpu.dense.pairs import with_paired_channels, with_paired_pixels
from slidewin._cpu.dense.phases import Subproblem, backwards
from slidewin._cpu.dense.problem import BATCH, NO_PHASES, UNIT_AXIS, Correlation, Image, Strides, WeightStrides
from slidewin._cpu.dense.weight_gradient_plan import launch_weight_gradient
from slidewin._cpu.jit import CpuProgram, KernelPlan, Target
from slidewin._cpu.loops.channel_sums import partial_sums_of
from slidewin._cpu.rows.copy import lower_copy
from slidewin._graph.step import Fusion, Step
from slidewin._ops.attention import BatchedProduct
from slidewin._ops.conv import Conv

Pack = Callable[[KernelPlan, Sequence[Buffer], Form], Buffer]


def lower_correlation(
    program: CpuProgram, op: Conv, arrays: tuple[Buffer, Buffer, Buffer], fusion: Fusion, pack: Pack | None = None
) -> Buffer | None:
    """`arrays` are the source, the weight and the destination. Returns any partial sums of the destination's channels.

    A constant weight is packed once, and so is any for which the caller says how to `pack` it.
    """
    source, weight, destination = arrays
    pack_once = pack or (program.pack_once if program.is_constant(weight) else None)
    outputs = [destination, *fusion.operands]
    problem = correlation_of(program.target, op, source, weight, outputs, fusion)
    pieces = backwards(problem) if op.transposed else [Subproblem(problem, 0, [0] * len(outputs))]
    parts = [part for piece in pieces for part in without_padded_taps(piece)]
    if len(parts) > len(pieces) and not views.is_contiguous_along(source, op.channel_dim):  # their rows are short
        copy = program.temporary(Form(source.dtype, source.shape, views.order_with_innermost(source, op.channel_dim)))
        lower_copy(program, source, copy)
        return lower_correlation(program, op, (copy, weight, destination), fusion, pack)
    has_taps_inside = not any([views.is_contiguous_along(weight, dim) for dim in (0, 1)])
    if len(parts) > len(pieces) and not pack_once and has_taps_inside:
        order = views.order_with_innermost(weight, int(op.transposed))  # the filters' axis
        copy = program.temporary(Form(weight.dtype, weight.shape, order))
        lower_copy(program, weight, copy)  # or each part would gather its taps as it packs
        return lower_correlation(program, op, (source, copy, destination), fusion, pack)
    can_sum = op.gives_means and not op.transposed and len(parts) == 1
    sums_channels = can_sum and bool(partial_sums_of(destination, problem.compute, tiles=1))
    for piece in parts:
        partial_sums = _launch(program, piece, (source, fusion.x_scale, weight, *outputs), pack_once, sums_channels)
    return partial_sums


def _launch(
    program: CpuProgram,
    piece: Subproblem,
    arrays: tuple[Buffer, Buffer | None, Buffer, *tuple[Buffer, ...]],
    pack_once: Pack | None,
    sums_channels: bool,
) -> Buffer | None:
    """`arrays` are the source, its scale, the weight and the outputs."""
    source, scale, weight, *outputs = arrays
    problem, partial_sums = piece.problem.simplified(), None
    weight = weight._replace(offset=weight.offset + piece.weight_offset)
    offsets = zip(outputs, piece.output_offsets, strict=True)
    outputs = [each._replace(offset=each.offset + offset) for each, offset in offsets]
    has_plain_weight = pack_once in (None, program.pack_once)  # a caller's own packing gives panels in the sums' type
    if has_plain_weight and (kernel := plan_few_rows(program.target, problem, bool(pack_once))):
        program.launch(kernel, source, weight, *outputs)
        return None
    if has_plain_weight:
        problem = with_paired_channels(program.target, problem)
    sums_channels &= problem.axes[BATCH] == piece.problem.axes[BATCH]
    plan = plan_forward(program.target, problem, packs_once=pack_once is not None, sums_channels=sums_channels)
    if plan.summed_tiles and (form := partial_sums_of(outputs[0], problem.compute, plan.summed_tiles)):
        partial_sums = program.temporary(form)
    if pack_once and plan.packing:
        packing, nbytes = plan.packing
        weight = pack_once(packing, [weight], contiguous("uint8", (nbytes,)))
    program.launch(plan.kernel, source, scale, weight, partial_sums, *outputs)
    return partial_sums


def lower_batched_product(program: CpuProgram, step: Step[BatchedProduct]) -> None:
    """The longest run of the batch becomes a correlation's groups. Each index along any other takes a launch."""
    op, (a, b), outputs = step.op, step.inputs, [step.output, *step.operands]
    arrays, compute, (rows, columns) = [a, b, *outputs], arithmetic_type(op.dtype), op.shape[-2:]
    batch = [Loop(size, tuple([each.strides[dim] for each in arrays])) for dim, size in enumerate(op.shape[:-2])]
    *others, groups = sorted(merged(batch), key=lambda loop: loop.extent) or [Loop(1, (0,) * len(arrays))]

    def image(array: Buffer, by_group: int) -> Image:
        return Image(array.dtype, Strides(by_group, array.strides[-1], (0, 0, 0, array.strides[-2]), NO_PHASES))

    problem = Correlation(
        axes=(*[UNIT_AXIS] * 3, Axis(rows, rows)),
        groups=groups.extent,
        filters=columns,
        channels=op.terms,
        x=image(a, groups.strides[0]),
        weight_dtype=op.dtype,
        weight=WeightStrides(groups.strides[1], b.strides[-1], b.strides[-2], (0, 0, 0), NO_PHASES),
        outputs=tuple(map(image, outputs, groups.strides[2:])),
        compute=compute,
        operands=compute,
        lanes=program.target.vector_bytes // ITEMSIZE[compute],
        epilogue=step.formula,
        sizes_vary=op.sizes_vary,
    )
    with program.set_aside() as launches:
        _launch(program, Subproblem(problem, 0, [0] * len(outputs)), (a, None, b, *outputs), None, False)
    ((kernel, operands),) = launches  # nothing is packed beforehand, and those that are given are the `arrays`
    for index in product(*[range(loop.extent) for loop in others]):
        moves = iter(
            [sum([at * loop.strides[n] for at, loop in zip(index, others, strict=True)]) for n in range(len(arrays))]
        )
        program.launch(kernel, *[each and each._replace(offset=each.offset + next(moves)) for each in operands])


def lower_dense_weight_gradient(program: CpuProgram, op: Conv, x: Buffer, dy: Buffer, result: Buffer) -> None:
    """The window slides over `x`, and `dy` has a channel for each filter."""
    problem = correlation_of(program.target, op, x, result, [dy], Fusion()).simplified()
    launch_weight_gradient(program, with_paired_pixels(program.target, problem), x, dy, result)


def correlation_of(
    target: Target, op: Conv, source: Buffer, weight: Buffer, outputs: Sequence[Buffer], fusion: Fusion
) -> Correlation:
    """If `op` is transposed, the axes are still those of the plain convolution, which `backwards` turns round."""
    window, channel_dim = op.window, op.channel_dim
    has_batch, missing = len(window.shape) == len(window.dims) + 2, 3 - len(window.dims)
    batch = window.shape[0] if has_batch else 1

    def image(array: Buffer, channels: int) -> Image:
        steps = array.strides
        positions = steps[0] if has_batch else 0, *[0] * missing, *[steps[dim] for dim in window.dims]
        return Image(array.dtype, Strides(channels * steps[channel_dim], steps[channel_dim], positions, NO_PHASES))

    filters, channels, (by_filter, by_channel, *by_tap) = op.filters, op.channels, weight.strides
    by_group, compute = filters * by_filter, arithmetic_type(op.dtype)
    if op.transposed:
        filters, channels, by_filter, by_channel = channels, filters, by_channel, by_filter
    return Correlation(
        axes=(Axis(batch, batch), *[UNIT_AXIS] * missing, *window.axes),
        groups=op.groups,
        filters=filters,
        channels=channels,
        x=image(source, channels),
        weight_dtype=op.dtype,
        weight=WeightStrides(by_group, by_filter, by_channel, (*[0] * missing, *by_tap), NO_PHASES),
        outputs=tuple([image(output, filters) for output in outputs]),
        compute=compute,
        operands=compute,
        lanes=target.vector_bytes // ITEMSIZE[compute],
        epilogue=fusion.formula,
        x_scale=fusion.x_scale and image(fusion.x_scale, channels),
        sizes_vary=op.sizes_vary,
    )
