"""From a convolution's arrays to correlations, and their launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from slidewin._core import Axis, Buffer, Form, contiguous
from slidewin._cpu.dense.forward_plan import plan_forward
from slidewin._cpu.dense.phases import Phases, phases_of, with_fewest_taps
from slidewin._cpu.dense.problem import BATCH, UNIT_AXIS, Correlation, D, Image, Strides, WeightStrides
from slidewin._cpu.dense.weight_gradient_plan import launch_weight_gradient
from slidewin._cpu.jit import CpuProgram, KernelPlan
from slidewin._cpu.loops.channel_sums import partial_sums_of
from slidewin._graph.step import Fusion
from slidewin._ops.conv import Conv

Pack = Callable[[KernelPlan, Sequence[Buffer], Form], Buffer]

_NO_PHASES = (0, 0, 0)


def lower_correlation(
    program: CpuProgram, op: Conv, arrays: tuple[Buffer, Buffer, Buffer], fusion: Fusion, pack: Pack | None = None
) -> Buffer | None:
    """`arrays` are the source, the weight and the destination. Returns any partial sums of the destination's channels.

    A constant weight is packed once, and so is any for which the caller says how to `pack` it.
    """
    backwards, pack_once = op.transposed, pack or (program.pack_once if program.is_constant(arrays[1]) else None)
    source, weight, destination = arrays
    outputs = [destination, *fusion.operands]
    problem = _correlation(op, source, weight, outputs, fusion, backwards)
    pieces = _backwards(problem) if backwards else [_Piece(problem, 0, [0] * len(outputs))]
    can_sum = op.gives_means and not backwards and partial_sums_of(destination, problem.compute, tiles=1) is not None
    partial_sums = None
    for piece in pieces:
        simple = piece.problem.simplified()
        sums_channels = can_sum and simple.axes[BATCH] == problem.axes[BATCH]
        plan = plan_forward(program.target, simple, packs_once=pack_once is not None, sums_channels=sums_channels)
        if plan.summed_tiles and (form := partial_sums_of(destination, problem.compute, plan.summed_tiles)):
            partial_sums = program.temporary(form)
        weights = weight._replace(offset=weight.offset + piece.weight_offset)
        if pack_once is not None:
            assert plan.packing is not None
            weights = pack_once(plan.packing, [weights], contiguous("uint8", (plan.packed_bytes,)))
        moved = [
            each._replace(offset=each.offset + offset) for each, offset in zip(outputs, piece.offsets, strict=True)
        ]
        program.launch(plan.kernel, source, weights, fusion.x_scale, partial_sums, *moved)
    return partial_sums


def lower_dense_weight_gradient(program: CpuProgram, op: Conv, x: Buffer, dy: Buffer, result: Buffer) -> None:
    """The window slides over `x`, and `dy` has a channel for each filter."""
    problem = _correlation(op, x, result, [dy], Fusion(), backwards=False).simplified()
    launch_weight_gradient(program, problem, x, dy, result)


def _correlation(
    op: Conv, source: Buffer, weight: Buffer, outputs: Sequence[Buffer], fusion: Fusion, backwards: bool
) -> Correlation:
    """`backwards`, its axes are still those of the convolution."""
    window, channel_dim = op.window, op.channel_dim
    has_batch, missing = len(window.shape) == len(window.dims) + 2, 3 - len(window.dims)
    batch = window.shape[0] if has_batch else 1

    def image(array: Buffer, channels: int) -> Image:
        steps = array.strides
        positions = steps[0] if has_batch else 0, *[0] * missing, *[steps[dim] for dim in window.dims]
        return Image(array.dtype, Strides(channels * steps[channel_dim], steps[channel_dim], positions, _NO_PHASES))

    filters, channels, (by_filter, by_channel, *by_tap) = op.filters, op.channels, weight.strides
    by_group = filters * by_filter
    if backwards:
        filters, channels, by_filter, by_channel = channels, filters, by_channel, by_filter
    return Correlation(
        axes=(Axis(batch, batch), *[UNIT_AXIS] * missing, *window.axes),
        groups=op.groups,
        filters=filters,
        channels=channels,
        x=image(source, channels),
        weight_dtype=op.dtype,
        weight=WeightStrides(by_group, by_filter, by_channel, (*[0] * missing, *by_tap), _NO_PHASES),
        outputs=tuple([image(output, filters) for output in outputs]),
        epilogue=fusion.formula,
        x_scale=fusion.x_scale and image(fusion.x_scale, channels),
        sizes_vary=op.sizes_vary,
    )


class _Piece(NamedTuple):
    problem: Correlation
    weight_offset: int
    offsets: Sequence[int]
    """In each output."""


def _backwards(problem: Correlation) -> list[_Piece]:
    problem = problem._replace(axes=(problem.axes[0], *map(with_fewest_taps, problem.axes[D:])))
    choices, is_covered = zip(*map(phases_of, problem.axes[D:]), strict=True)
    pieces = [_of_phases(problem, phases) for phases in product(*choices)]
    if not all(is_covered):  # first everything gets the epilogue of an empty sum
        axes = tuple([Axis(axis.length, axis.length) for axis in problem.axes])
        nowhere = Image(problem.compute, Strides(0, 0, (0,) * len(axes), _NO_PHASES))
        empty = problem._replace(axes=axes, channels=0, x=nowhere, x_scale=None)
        pieces.insert(0, _Piece(empty, 0, [0] * len(problem.outputs)))
    return pieces


def _of_phases(problem: Correlation, phases: Sequence[Phases]) -> _Piece:
    weight, strides = problem.weight, [1, *[axis.stride for axis in problem.axes[D:]]]
    outputs, offsets = [], []
    for dtype, old in problem.outputs:
        positions = tuple([step * stride for step, stride in zip(old.positions, strides, strict=True)])
        outputs.append(Image(dtype, Strides(old.group, old.channel, positions, old.positions[D:])))
        offsets.append(sum([each.first * step for each, step in zip(phases, old.positions[D:], strict=True)]))
    by_tap = list(zip(phases, weight.taps, strict=True))
    piece = problem._replace(
        axes=(problem.axes[0], *[each.axis for each in phases]),
        weight=weight._replace(taps=tuple([each.tap_step * step for each, step in by_tap]), phases=weight.taps),
        outputs=tuple(outputs),
        phases=tuple([each.width for each in phases]),
        flipped=True,
    )
    if phases[-1].width > problem.filters:
        piece = _with_phases_as_filters(piece)
    return _Piece(piece, sum([each.first_tap * step for each, step in by_tap]), offsets)


def _with_phases_as_filters(problem: Correlation) -> Correlation:
    """The phases along W swap parts with the filters, for a large stride and few of those."""
    weight = problem.weight
    outputs = [
        Image(dtype, old._replace(channel=old.phases[-1], phases=(*old.phases[:-1], old.channel)))
        for dtype, old in problem.outputs
    ]
    return problem._replace(
        filters=problem.phases[-1],
        phases=(*problem.phases[:-1], problem.filters),
        weight=weight._replace(filter=weight.phases[-1], phases=(*weight.phases[:-1], weight.filter)),
        outputs=tuple(outputs),
    )
