"""States a convolution, or a gradient of one, as correlations, and launches their kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from slidewin._core import ITEMSIZE, Axis, Buffer, Form, arithmetic_type, contiguous
from slidewin._cpu.dense.forward_plan import plan_forward
from slidewin._cpu.dense.phases import Subproblem, backwards
from slidewin._cpu.dense.problem import BATCH, NO_PHASES, UNIT_AXIS, Correlation, Image, Strides, WeightStrides
from slidewin._cpu.dense.weight_gradient_plan import launch_weight_gradient
from slidewin._cpu.jit import CpuProgram, KernelPlan, Target
from slidewin._cpu.loops.channel_sums import partial_sums_of
from slidewin._graph.step import Fusion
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
    problem = _correlation(program.target, op, source, weight, outputs, fusion)
    pieces = backwards(problem) if op.transposed else [Subproblem(problem, 0, [0] * len(outputs))]
    can_sum = op.gives_means and not op.transposed and bool(partial_sums_of(destination, problem.compute, tiles=1))
    partial_sums = None
    for piece in pieces:
        simple = piece.problem.simplified()
        sums_channels = can_sum and simple.axes[BATCH] == problem.axes[BATCH]
        plan = plan_forward(program.target, simple, packs_once=pack_once is not None, sums_channels=sums_channels)
        if plan.summed_tiles and (form := partial_sums_of(destination, problem.compute, plan.summed_tiles)):
            partial_sums = program.temporary(form)
        weights = weight._replace(offset=weight.offset + piece.weight_offset)
        if pack_once and plan.packing:
            packing, nbytes = plan.packing
            weights = pack_once(packing, [weights], contiguous("uint8", (nbytes,)))
        offsets = zip(outputs, piece.output_offsets, strict=True)
        moved = [each._replace(offset=each.offset + offset) for each, offset in offsets]
        program.launch(plan.kernel, source, fusion.x_scale, weights, partial_sums, *moved)
    return partial_sums


def lower_dense_weight_gradient(program: CpuProgram, op: Conv, x: Buffer, dy: Buffer, result: Buffer) -> None:
    """The window slides over `x`, and `dy` has a channel for each filter."""
    problem = _correlation(program.target, op, x, result, [dy], Fusion()).simplified()
    launch_weight_gradient(program, problem, x, dy, result)


def _correlation(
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
        lanes=target.vector_bytes // ITEMSIZE[compute],
        epilogue=fusion.formula,
        x_scale=fusion.x_scale and image(fusion.x_scale, channels),
        sizes_vary=op.sizes_vary,
    )
