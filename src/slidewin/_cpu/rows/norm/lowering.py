"""Norms and their gradients as programs: how they are cut into blocks, parts and slots."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress

from slidewin._core import ITEMSIZE, Buffer, Loop, Shape, arithmetic_type, ceil_div, contiguous, round_up
from slidewin._core.loops import loops_of
from slidewin._core.window import counting
from slidewin._cpu.jit import CpuProgram, KernelPlan, Target
from slidewin._cpu.jit.access import PREFETCH_FROM, STREAM_FROM
from slidewin._cpu.jit.kernel import Generator
from slidewin._cpu.rows.clear import lower_clear
from slidewin._cpu.rows.copy import lower_copy
from slidewin._cpu.rows.norm.backward import norm_backward
from slidewin._cpu.rows.norm.block import (
    ARRAYS,
    MOST_SUMS,
    VECTORS,
    Blocks,
    Launch,
    NormArguments,
    NormSchedule,
    Operands,
)
from slidewin._cpu.rows.norm.forward import norm
from slidewin._cpu.rows.norm.sweep import lanes_of
from slidewin._cpu.rows.norm.sweep_plan import LONGEST_ROW, SweepLoops, SweepPlan, SweepWork, arrange, plan_sweep
from slidewin._cpu.rows.norm.tables import MOST_TABLES, pitch_for
from slidewin._cpu.rows.partial_sums import Terms, plan_partial_sums
from slidewin._graph.step import Step
from slidewin._ops.activations import ACTIVATION_NAMES, ACTIVATIONS
from slidewin._ops.norm import Norm, NormGradient

_TASK_BYTES = 48 << 10
"""Of x. A task of this size hides its overhead, and leaves enough of them to balance."""
_LEAST_TASK_BYTES = 12 << 10
_CACHED_BYTES = 256 << 10
"""Of x, in a block that is still in the second-level cache when it is read again."""
_SHORTEST_ROW_BYTES = 256
_MOST_CUT_INTO_COLUMNS = 2 << 20
"""Bytes of x. Pieces of rows defeat prefetching, and so pay only within the second-level caches."""
_MOST_RUNS = 64
"""Channels in a block, along runs."""
_ENOUGH_BLOCKS, _ENOUGH_CACHED_BLOCKS = 16, 6
"""With fewer, blocks are cut into parts. One that fits the cache has more to lose from that."""
_MOST_PARTS = _MOST_SLOTS = 64
_POSITIONS_PER_MERGE = 32
"""Each thread merges the sums of all parts. This many positions for each keep that cheap."""
_CYCLES_PER_VECTOR, _CYCLES_PER_COSTLY_ACTIVATION = 6, 16
"""Measured in the second-level cache. They decide only how many threads are woken."""

Buffers = dict[Operands, Buffer]


def lower_norm(program: CpuProgram, step: Step[Norm]) -> None:
    op, inputs, results = step.op, step.inputs, step.outputs
    if step.formula in ACTIVATION_NAMES:
        op = replace(op, activation=ACTIVATION_NAMES[step.formula])
    if 0 in op.shape:
        for statistic in results[1:]:
            lower_clear(program, statistic)
        return
    keeps, updates = op.statistics_dtype is not None, bool(op.updated)
    read = Operands.X, *compress(VECTORS, (op.has_running, op.has_running, op.has_weight, op.has_bias))
    kept = Operands.USED_MEAN, Operands.USED_INVERSE_DEVIATION, Operands.NEW_MEAN, Operands.NEW_VARIANCE
    written = Operands.RESULT, *compress(kept, (keeps, keeps, updates, updates))
    buffers = dict(zip((*read, *written), (*inputs, *results), strict=True))
    _match_layouts(program, buffers)
    loops = _arrange(program.target, op, buffers, Operands.RESULT)
    partition = _Partition(program.target, op, buffers, loops, sums=op.training)
    summing = None
    if op.training:
        by_groups = _arrange(program.target, op, buffers, Operands.X, by_groups=True)
        summing = partition.plan(SweepWork(by_groups, partition.groups, partition.prefetched, sums_moments=True))
    work = SweepWork(loops, partition.channels, partition.prefetched_when_writing, has_activation=bool(op.activation))
    writing = partition.plan(work._replace(streamed=partition.streamed))
    schedule = _schedule(op, buffers, summing, writing, from_variance=True)
    _launch(program, norm, schedule, partition, summing, writing, summed=partition.groups)


def lower_norm_gradient(program: CpuProgram, step: Step[NormGradient]) -> None:
    op, inputs, results = step.op, step.inputs, step.outputs
    forward = op.norm
    if 0 in forward.shape:
        for gradient in results:
            lower_clear(program, gradient)
        return
    read = Operands.DY, Operands.X, *compress(VECTORS, (True, True, forward.has_weight, forward.has_bias))
    wanted = op.wants_x, op.wants_weight, op.wants_bias
    written = compress((Operands.RESULT, Operands.DWEIGHT, Operands.DBIAS), wanted)
    buffers = dict(zip((*read, *written), (*inputs, *results), strict=True))
    _match_layouts(program, buffers)
    loops = _arrange(program.target, forward, buffers, Operands.RESULT if op.wants_x else Operands.X)
    sums = forward.training or op.wants_weight or op.wants_bias
    partition = _Partition(program.target, forward, buffers, loops, sums)
    stores_dz = sums and op.wants_x and _is_costly(forward) and _result_can_hold_dz(buffers)
    work = SweepWork(loops, partition.channels, partition.prefetched, has_activation=bool(forward.activation))
    sweep = partition.plan(work._replace(streamed=None if stores_dz else partition.streamed))
    summing, writing = sweep if sums else None, sweep if op.wants_x else None
    schedule = _schedule(forward, buffers, summing, writing, op.from_variance)._replace(stores_dz=stores_dz)
    _launch(program, norm_backward, schedule, partition, summing, writing, summed=partition.channels)


def _result_can_hold_dz(buffers: Buffers) -> bool:
    """Not if it holds x, or would round."""
    result = buffers[Operands.RESULT]
    return result != buffers[Operands.X] and result.dtype == arithmetic_type(result.dtype)


def _is_costly(op: Norm) -> bool:
    return op.activation is not None and ACTIVATIONS[op.activation].is_costly


def _match_layouts(program: CpuProgram, buffers: Buffers) -> None:
    """An input that is contiguous along another axis than the result is transposed into that, and read from there."""
    if Operands.RESULT not in buffers:
        return
    result = buffers[Operands.RESULT]
    for name in (Operands.DY, Operands.X):
        if name in buffers and _contiguous_dim(buffers[name]) not in (None, _contiguous_dim(result)):
            lower_copy(program, buffers[name], result)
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


class _Partition:
    """Cuts a norm into blocks of so many `groups` and `channels`, each of about so many `parts`, and into slots."""

    def __init__(self, target: Target, op: Norm, buffers: Buffers, loops: SweepLoops, sums: bool) -> None:
        self.target, self.op, self.buffers = target, op, buffers
        nbytes = math.prod(op.shape) * ITEMSIZE[op.dtype]
        self._task_bytes = min(_TASK_BYTES, max(_LEAST_TASK_BYTES, nbytes // _ENOUGH_BLOCKS))
        arrays = tuple([int(name) for name in ARRAYS if name in buffers])
        traffic = len(arrays) * nbytes
        self.prefetched = arrays if traffic >= PREFETCH_FROM else ()
        is_written_once = Operands.RESULT in buffers and _arrays(buffers).count(buffers[Operands.RESULT]) == 1
        self.streamed = Operands.RESULT if is_written_once and traffic >= STREAM_FROM else None

        self.groups = self._groups_in_a_block(loops, sums)
        self.channels = self.groups * (op.channels // op.groups)
        self.in_a_sample = ceil_div(op.groups, self.groups)
        block_bytes = self.channels * op.positions * ITEMSIZE[op.dtype]
        is_reread_from_cache = sums and block_bytes <= _CACHED_BYTES
        blocks, self.parts = op.samples * self.in_a_sample, 1
        if blocks < (_ENOUGH_CACHED_BLOCKS if is_reread_from_cache else _ENOUGH_BLOCKS):
            most = math.isqrt(op.positions // _POSITIONS_PER_MERGE) if sums else _MOST_PARTS
            self.parts = max(1, min(most, _MOST_PARTS // blocks, block_bytes // self._task_bytes))
        self.prefetched_when_writing = self.prefetched
        if is_reread_from_cache and self.parts == 1:
            self.prefetched_when_writing = tuple([array for array in self.prefetched if array == Operands.RESULT])

        self.samples_per_slot = max(1, self._task_bytes // block_bytes)
        self.wants_totals = Operands.DWEIGHT in buffers or Operands.DBIAS in buffers
        if self.wants_totals:
            most_slots = ceil_div(_MOST_SLOTS, self.in_a_sample)
            self.samples_per_slot = max(self.samples_per_slot, ceil_div(op.samples, most_slots))
        self.slots = ceil_div(op.samples, self.samples_per_slot)

    def plan(self, work: SweepWork) -> SweepPlan:
        return plan_sweep(self.target, self.op.dtype, work, self.parts)

    def _groups_in_a_block(self, loops: SweepLoops, rereads: bool) -> int:
        op, lanes = self.op, lanes_of(self.target, self.op.dtype)
        itemsize, group_size = ITEMSIZE[op.dtype], op.channels // op.groups
        channel_bytes = op.positions * itemsize
        if loops.plane is None:
            channels = min(_MOST_RUNS, self._task_bytes // channel_bytes)
            multiple = lanes if channels >= lanes and group_size == 1 else 1
        else:
            channels = LONGEST_ROW // loops.plane.extent
            narrowest = ceil_div(_SHORTEST_ROW_BYTES, loops.plane.extent * itemsize)
            is_small = op.samples * op.channels * channel_bytes <= _MOST_CUT_INTO_COLUMNS
            if rereads and is_small and op.samples < _ENOUGH_BLOCKS and narrowest * channel_bytes <= _CACHED_BYTES:
                channels = min(channels, max(narrowest, self._task_bytes // channel_bytes))
            multiple = lanes // math.gcd(lanes, group_size * loops.plane.extent)
        blocks = ceil_div(op.groups, max(1, channels // group_size))
        groups = ceil_div(op.groups, blocks)
        return min(op.groups, round_up(groups, multiple) if 2 * groups > multiple else groups)


def _schedule(
    op: Norm, buffers: Buffers, summing: SweepPlan | None, writing: SweepPlan | None, from_variance: bool
) -> NormSchedule:
    return NormSchedule(
        op.dtype,
        operands=tuple([buffers[name].dtype if name in buffers else None for name in Operands]),
        vector_spacing="unit" if all([_is_dense(buffers[name]) for name in VECTORS if name in buffers]) else "any",
        activation=op.activation,
        training=op.training,
        from_variance=from_variance,
        knows_eps=not op.per_sample,
        stores_dz=False,
        summing=summing and summing.schedule,
        writing=writing and writing.schedule,
    )


def _launch(
    program: CpuProgram,
    kernel: Generator,
    schedule: NormSchedule,
    partition: _Partition,
    summing: SweepPlan | None,
    writing: SweepPlan | None,
    summed: int,
) -> None:
    """A block has `summed` sums of each kind."""
    target, op, buffers = partition.target, partition.op, partition.buffers
    group_size = op.channels // op.groups
    entries = max(partition.channels, *[sweep.entries for sweep in (summing, writing) if sweep])
    blocks = Blocks(
        in_a_sample=partition.in_a_sample,
        groups_each=partition.groups,
        groups=op.groups,
        group_size=group_size,
        samples=op.samples,
        samples_per_slot=partition.samples_per_slot,
        table_pitch=pitch_for(entries),
        partial_pitch=pitch_for(summed),
    )
    summed_parts, written_parts = (sweep.arguments.parts if sweep else 1 for sweep in (summing, writing))
    tasks = partition.slots * partition.in_a_sample
    launches = [Launch(tasks * written_parts, written_parts, sums=int(summing is not None), writes=1, backwards=0)]
    if summing and max(summed_parts, written_parts) > 1:
        launches = [
            Launch(tasks * summed_parts, summed_parts, sums=1, writes=0, backwards=0),
            Launch(tasks * written_parts, written_parts, sums=0, writes=1, backwards=1),
        ]
        size = op.samples * partition.in_a_sample * summed_parts * MOST_SUMS * blocks.partial_pitch
        buffers[Operands.PARTIAL_SUMS] = program.temporary(contiguous("uint8", (size,)))
    if partition.wants_totals and partition.slots > 1:
        buffers[Operands.TOTALS] = program.temporary(contiguous("float64", (partition.slots, 2, op.channels)))

    vectors = math.prod(op.shape) / lanes_of(target, op.dtype) + op.samples * op.channels
    for launch in launches:
        arguments = NormArguments(
            launch,
            blocks,
            *_sample_and_channel_strides(op, buffers),
            values=float(op.positions * group_size),
            eps=op.eps,
            momentum=op.momentum,
            summing=summing and summing.arguments,
            writing=writing and writing.arguments,
        )
        per_vector = _CYCLES_PER_VECTOR * (launch.sums + launch.writes)
        if launch.writes and _is_costly(op):
            per_vector += _CYCLES_PER_COSTLY_ACTIVATION
        scratch = MOST_TABLES * blocks.table_pitch
        plan = KernelPlan(target, kernel, schedule, arguments, scratch, launch.tasks, per_vector * vectors)
        program.launch(plan, *map(buffers.get, Operands))
    if Operands.TOTALS in buffers:
        _add_slots(program, op, buffers)


def _sample_and_channel_strides(op: Norm, buffers: Buffers) -> tuple[Shape, Shape]:
    samples = [array.strides[0] for array in _arrays(buffers)]
    channels = [array.strides[op.channel_dim] for array in _arrays(buffers)]
    for vector in map(buffers.get, VECTORS):
        samples.append(vector.strides[0] if vector and len(vector.shape) > 1 else 0)
        channels.append(vector.strides[-1] if vector else 0)
    return tuple(samples), tuple(channels)


def _is_dense(vector: Buffer) -> bool:
    return vector.shape[-1] == 1 or vector.strides[-1] == ITEMSIZE[vector.dtype]


def _add_slots(program: CpuProgram, op: Norm, buffers: Buffers) -> None:
    gradients, totals = [buffers.get(Operands.DWEIGHT), buffers.get(Operands.DBIAS)], buffers[Operands.TOTALS]
    rows = counting(2 * op.channels).reshape(2, 1, op.channels)
    places = [None if gradient is None else row for gradient, row in zip(gradients, rows, strict=True)]
    terms = Terms(places, slots=totals.shape[0], slot_pitch=2 * op.channels)
    program.launch(plan_partial_sums(program.target, op.parameter_dtype, [terms]), *gradients, totals)
