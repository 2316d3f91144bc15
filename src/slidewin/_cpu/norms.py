"""Norms and their gradients as programs: how they are cut into blocks, parts and slots."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from slidewin._core.dtypes import ITEMSIZE
from slidewin._core.memory import contiguous
from slidewin._core.program import Buffer, Program
from slidewin._core.window import ceil_div, counting, round_up
from slidewin._cpu.jit.compiler import Generator
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target
from slidewin._cpu.kernels.clear import lower_clear
from slidewin._cpu.kernels.copy import lower_copy
from slidewin._cpu.kernels.norm import norm
from slidewin._cpu.kernels.norm_backward import norm_backward
from slidewin._cpu.kernels.norm_block import (
    ARRAYS,
    MOST_SUMS,
    VECTORS,
    Blocks,
    Launch,
    NormArguments,
    NormSchedule,
    Operands,
)
from slidewin._cpu.kernels.partial_sums import Terms, plan_partial_sums
from slidewin._cpu.loops.problem import Loop, loops_of
from slidewin._cpu.loops.sweep import LONGEST_ROW, SweepLoops, arrange, lanes_of, plan_sweep
from slidewin._cpu.loops.tables import MOST_TABLES, pitch_for
from slidewin._ops.norm import Norm, NormGradient

_TASK_BYTES = 48 << 10
"""Of x. A task of this size hides its overhead, and leaves enough of them to balance."""
_LEAST_TASK_BYTES = 12 << 10
_CACHED_BYTES = 256 << 10
"""Of x, in a block that is still in the second-level cache when it is read again."""
_SHORTEST_ROW_BYTES = 512
"""Narrower pieces of rows defeat prefetching."""
_MOST_RUNS = 64
"""Channels in a block, along runs."""
_ENOUGH_BLOCKS = 16
_MOST_PARTS = _MOST_SLOTS = 64
_POSITIONS_PER_MERGE = 32
"""Each part merges the sums of all parts. This many positions for each keep that cheap."""
_CYCLES_PER_VECTOR = 4
_PREFETCH_FROM = 12 << 20

Buffers = dict[Operands, Buffer]


class _Sweeps(NamedTuple):
    summing: SweepLoops | None
    writing: SweepLoops | None
    sums_groups: bool
    """Whether the first treats a whole group as one channel."""


def lower_norm(
    program: Program[KernelPlan], target: Target, op: Norm, inputs: Sequence[Buffer], results: Sequence[Buffer]
) -> None:
    if 0 in op.shape:
        for statistic in results[1:]:
            lower_clear(program, target, statistic)
        return
    keeps, updates = op.statistics_dtype is not None, bool(op.updated)
    read = Operands.X, *compress(VECTORS, (op.has_running, op.has_running, op.has_weight, op.has_bias))
    kept = Operands.USED_MEAN, Operands.USED_INVERSE_DEVIATION, Operands.NEW_MEAN, Operands.NEW_VARIANCE
    written = Operands.RESULT, *compress(kept, (keeps, keeps, updates, updates))
    buffers = dict(zip((*read, *written), (*inputs, *results), strict=True))
    _match_layouts(program, target, buffers)
    summing = _arrange(target, op, buffers, Operands.X, by_groups=True) if op.training else None
    sweeps = _Sweeps(summing, _arrange(target, op, buffers, Operands.RESULT), sums_groups=True)
    _launch(program, target, op, norm, buffers, sweeps, from_variance=True)


def lower_norm_gradient(
    program: Program[KernelPlan], target: Target, op: NormGradient, inputs: Sequence[Buffer], results: Sequence[Buffer]
) -> None:
    forward = op.norm
    if 0 in forward.shape:
        for gradient in results:
            lower_clear(program, target, gradient)
        return
    read = Operands.DY, Operands.X, *compress(VECTORS, (True, True, forward.has_weight, forward.has_bias))
    wanted = op.wants_x, op.wants_weight, op.wants_bias
    written = compress((Operands.RESULT, Operands.DWEIGHT, Operands.DBIAS), wanted)
    buffers = dict(zip((*read, *written), (*inputs, *results), strict=True))
    _match_layouts(program, target, buffers)
    loops = _arrange(target, forward, buffers, Operands.RESULT if op.wants_x else Operands.X)
    sums = forward.training or op.wants_weight or op.wants_bias
    sweeps = _Sweeps(loops if sums else None, loops if op.wants_x else None, sums_groups=False)
    _launch(program, target, forward, norm_backward, buffers, sweeps, op.from_variance)


def _match_layouts(program: Program[KernelPlan], target: Target, buffers: Buffers) -> None:
    """An input that is contiguous along another axis than the result is transposed into that, and read from there."""
    if Operands.RESULT not in buffers:
        return
    result = buffers[Operands.RESULT]
    for name in (Operands.DY, Operands.X):
        if name in buffers and _contiguous_dim(buffers[name]) not in (None, _contiguous_dim(result)):
            lower_copy(program, target, buffers[name], result)
            buffers[name] = result
            return


def _contiguous_dim(array: Buffer) -> int | None:
    for dim, (size, stride) in enumerate(zip(array.shape, array.strides, strict=True)):
        if size > 1 and stride == ITEMSIZE[array.dtype]:
            return dim
    return None


def _arrays(buffers: Mapping[Operands, Buffer]) -> list[Buffer]:
    """x stands in for those that are absent."""
    return [buffers.get(name, buffers[Operands.X]) for name in ARRAYS]


def _arrange(target: Target, op: Norm, buffers: Buffers, leader: Operands, by_groups: bool = False) -> SweepLoops:
    loops = loops_of(op.shape, (), _arrays({Operands.X: buffers[Operands.X]} if by_groups else buffers))
    channel, positions = loops[op.channel_dim], [loops[dim] for dim in op.position_dims]
    if by_groups:
        size = op.channels // op.groups
        positions.append(Loop(size, channel.strides))
        channel = Loop(op.groups, tuple([stride * size for stride in channel.strides]))
    return arrange(channel, positions, leader, lanes_of(target, op.dtype))


def _groups_in_a_block(op: Norm, loops: SweepLoops, lanes: int, rereads: bool) -> int:
    itemsize, group_size = ITEMSIZE[op.dtype], op.channels // op.groups
    channel_bytes = op.positions * itemsize
    if loops.plane is None:
        channels = min(_MOST_RUNS, _task_bytes(op) // channel_bytes)
        multiple = lanes if channels >= lanes and group_size == 1 else 1
    else:
        channels = LONGEST_ROW // loops.plane.extent
        narrowest = ceil_div(_SHORTEST_ROW_BYTES, loops.plane.extent * itemsize)
        if rereads and op.samples < _ENOUGH_BLOCKS and narrowest * channel_bytes <= _CACHED_BYTES:
            channels = min(channels, max(narrowest, _task_bytes(op) // channel_bytes))
        multiple = lanes // math.gcd(lanes, group_size * loops.plane.extent)
    blocks = ceil_div(op.groups, max(1, channels // group_size))
    groups = ceil_div(op.groups, blocks)
    return min(op.groups, round_up(groups, multiple) if 2 * groups > multiple else groups)


def _task_bytes(op: Norm) -> int:
    return min(_TASK_BYTES, max(_LEAST_TASK_BYTES, math.prod(op.shape) * ITEMSIZE[op.dtype] // _ENOUGH_BLOCKS))


def _launch(
    program: Program[KernelPlan],
    target: Target,
    op: Norm,
    kernel: Generator,
    buffers: Buffers,
    sweeps: _Sweeps,
    from_variance: bool,
) -> None:
    lanes, group_size, sums = lanes_of(target, op.dtype), op.channels // op.groups, sweeps.summing is not None
    leading = sweeps.writing or sweeps.summing
    assert leading is not None
    groups = _groups_in_a_block(op, leading, lanes, rereads=sums)
    channels, per_sample = groups * group_size, ceil_div(op.groups, groups)

    block_bytes = channels * op.positions * ITEMSIZE[op.dtype]
    parts = 1
    if op.samples * per_sample < _ENOUGH_BLOCKS:
        parts = min(_MOST_PARTS // (op.samples * per_sample), block_bytes // _task_bytes(op))
        parts = max(1, min(parts, math.isqrt(op.positions // _POSITIONS_PER_MERGE) if sums else parts))
    samples_per_slot = max(1, _task_bytes(op) // block_bytes)
    wants_totals = Operands.DWEIGHT in buffers or Operands.DBIAS in buffers
    if wants_totals:
        samples_per_slot = max(samples_per_slot, ceil_div(op.samples, ceil_div(_MOST_SLOTS, per_sample)))
    slots = ceil_div(op.samples, samples_per_slot)

    far = tuple([int(name) for name in ARRAYS if name in buffers])
    if len(far) * math.prod(op.shape) * ITEMSIZE[op.dtype] < _PREFETCH_FROM:
        far = ()
    is_reread_from_cache = sums and parts == 1 and block_bytes <= _CACHED_BYTES
    still_far = far[-1:] if is_reread_from_cache else far
    summed = groups if sweeps.sums_groups else channels
    summing = sweeps.summing and plan_sweep(target, op.dtype, sweeps.summing, summed, parts, far, sweeps.sums_groups)
    writing = sweeps.writing and plan_sweep(target, op.dtype, sweeps.writing, channels, parts, still_far, False)
    entries = max(channels, summing.entries if summing else 0, writing.entries if writing else 0)
    blocks = Blocks(
        per_sample, groups, op.groups, group_size, op.samples, samples_per_slot, pitch_for(entries), pitch_for(summed)
    )
    schedule = NormSchedule(
        op.dtype,
        operands=tuple([buffers[name].dtype if name in buffers else None for name in Operands]),
        vector_spacing="unit" if all([_is_dense(buffers[name]) for name in VECTORS if name in buffers]) else "any",
        activation=op.activation,
        training=op.training,
        from_variance=from_variance,
        knows_eps=not op.per_sample,
        summing=summing and summing.schedule,
        writing=writing and writing.schedule,
    )

    summed_parts = summing.arguments.parts if summing else 1
    written_parts = writing.arguments.parts if writing else 1
    passes = [(written_parts, sums, True)]
    if summing and max(summed_parts, written_parts) > 1:
        passes = [(summed_parts, True, False), (written_parts, False, True)]
        size = op.samples * per_sample * summed_parts * MOST_SUMS * blocks.partial_pitch
        buffers[Operands.PARTIAL_SUMS] = program.temporary(contiguous("uint8", (size,)))
    if wants_totals and slots > 1:
        buffers[Operands.TOTALS] = program.temporary(contiguous("float64", (slots, 2, op.channels)))

    sample_strides = [array.strides[0] for array in _arrays(buffers)]
    channel_strides = [array.strides[op.channel_dim] for array in _arrays(buffers)]
    for vector in map(buffers.get, VECTORS):
        sample_strides.append(vector.strides[0] if vector and len(vector.shape) > 1 else 0)
        channel_strides.append(vector.strides[-1] if vector else 0)
    vectors = math.prod(op.shape) / lanes + op.samples * op.channels
    for pass_parts, does_sum, does_write in passes:
        launch = Launch(slots * per_sample * pass_parts, pass_parts, int(does_sum), int(does_write), int(sums and not does_sum))
        arguments = NormArguments(
            launch,
            blocks,
            tuple(sample_strides),
            tuple(channel_strides),
            values=float(op.positions * group_size),
            eps=op.eps,
            momentum=op.momentum,
            summing=summing and summing.arguments,
            writing=writing and writing.arguments,
        )
        cycles = _CYCLES_PER_VECTOR * vectors * (does_sum + does_write)
        plan = KernelPlan(target, kernel, schedule, arguments, MOST_TABLES * blocks.table_pitch, launch.tasks, cycles)
        program.launch(plan, *map(buffers.get, Operands))
    if Operands.TOTALS in buffers:
        _add_slots(program, target, op, buffers)


def _is_dense(vector: Buffer) -> bool:
    return vector.shape[-1] == 1 or vector.strides[-1] == ITEMSIZE[vector.dtype]


def _add_slots(program: Program[KernelPlan], target: Target, op: Norm, buffers: Buffers) -> None:
    gradients, totals = [buffers.get(Operands.DWEIGHT), buffers.get(Operands.DBIAS)], buffers[Operands.TOTALS]
    rows = counting(2 * op.channels).reshape(2, 1, op.channels)
    places = [None if gradient is None else row for gradient, row in zip(gradients, rows, strict=True)]
    terms = Terms(places, slots=totals.shape[0], slot_pitch=2 * op.channels)
    program.launch(plan_partial_sums(target, op.parameter_dtype, [terms]), *gradients, totals)
