"""Lowers a norm or its gradient to one or two launches of its kernel."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from itertools import compress

from slidewin._core import (
    ITEMSIZE,
    Buffer,
    Loop,
    Shape,
    arithmetic_type,
    as_float,
    ceil_div,
    contiguous,
    maximum,
    views,
)
from slidewin._core.loops import loops_of
from slidewin._cpu.jit import CpuProgram, KernelPlan, Target
from slidewin._cpu.jit.access import PREFETCH_FROM, STREAM_FROM, prefetch_limit
from slidewin._cpu.rows.clear import lower_clear
from slidewin._cpu.rows.copy import lower_copy
from slidewin._cpu.rows.norm.backward import norm_backward
from slidewin._cpu.rows.norm.forward import norm
from slidewin._cpu.rows.norm.partition import Partition, partition_norm, stays_in_cache
from slidewin._cpu.rows.norm.sweep_plan import SweepPlan, SweepPlanner
from slidewin._cpu.rows.norm.tables import MOST_TABLES, pitch_for
from slidewin._cpu.rows.norm.task import ARRAYS, MOST_SUMS, VECTORS, NormArguments, NormLaunch, NormSchedule, Operands
from slidewin._cpu.rows.sums import lower_sums, sum_of_operands
from slidewin._graph.step import Fusion, Step
from slidewin._ops.activations import ACTIVATION_NAMES, ACTIVATIONS
from slidewin._ops.norm import Norm, NormGradient

_CYCLES_PER_VECTOR, _CYCLES_PER_COSTLY_ACTIVATION = 6, 16
"""These were measured in the second-level cache. They decide only how many threads are woken."""

Buffers = dict[Operands, Buffer]


def lower_norm(program: CpuProgram, step: Step[Norm]) -> None:
    op = step.op
    if step.formula in ACTIVATION_NAMES:
        op = replace(op, activation=ACTIVATION_NAMES[step.formula])
    if 0 in op.shape:
        for statistic in step.outputs[1:]:
            lower_clear(program, statistic)
        return
    keeps, updates = op.statistics_dtype is not None, bool(op.updated)
    read = Operands.X, *compress(VECTORS, (op.has_running, op.has_running, op.has_weight, op.has_bias))
    kept = Operands.USED_MEAN, Operands.USED_INVERSE_DEVIATION, Operands.NEW_MEAN, Operands.NEW_VARIANCE
    written = Operands.RESULT, *compress(kept, (keeps, keeps, updates, updates))
    buffers = dict(zip((*read, *written), (*step.inputs, *step.outputs), strict=True))

    _match_layouts(program, buffers)
    sweeps = _sweeps_of_channels(program.target, op, buffers)
    partition, parts = partition_norm(op, sweeps, sums=op.training, sums_samples=False)
    channels = partition.groups_per_block * partition.group_size
    prefetched, streamed = _prefetched_and_streamed(sweeps, op, buffers, parts)
    summing = None
    if op.training:
        by_groups = _sweeps_of_groups(program.target, op, buffers[Operands.X])
        summing = by_groups.plan_moments(partition.groups_per_block, parts, prefetched)
        if parts == 1 and stays_in_cache(program.target, op, channels):
            prefetched = tuple([array for array in prefetched if array != Operands.X])
    writing = sweeps.plan(channels, parts, prefetched, streamed, has_activation=bool(op.activation))
    _launch(program, op, buffers, partition, summing, writing)


def lower_norm_gradient(program: CpuProgram, step: Step[NormGradient]) -> None:
    gradient, op = step.op, step.op.norm
    if 0 in op.shape:
        for result in step.outputs:
            lower_clear(program, result)
        return
    read = Operands.DY, Operands.X, *compress(VECTORS, (True, True, op.has_weight, op.has_bias))
    wanted = gradient.wants_x, gradient.wants_weight, gradient.wants_bias
    written = compress((Operands.RESULT, Operands.DWEIGHT, Operands.DBIAS), wanted)
    buffers = dict(zip((*read, *written), (*step.inputs, *step.outputs), strict=True))

    _match_layouts(program, buffers)
    sweeps = _sweeps_of_channels(program.target, op, buffers)
    wants_parameters = gradient.wants_weight or gradient.wants_bias
    sums = op.training or wants_parameters
    partition, parts = partition_norm(op, sweeps, sums, sums_samples=wants_parameters)
    channels = partition.groups_per_block * partition.group_size
    prefetched, streamed = _prefetched_and_streamed(sweeps, op, buffers, parts)
    stores_dz = sums and gradient.wants_x and _has_costly_activation(op) and _result_can_hold_dz(buffers)
    sweep = sweeps.plan(channels, parts, prefetched, None if stores_dz else streamed, bool(op.activation))
    summing, writing = sweep if sums else None, sweep if gradient.wants_x else None
    _launch(program, op, buffers, partition, summing, writing, gradient.from_variance, stores_dz)


def _result_can_hold_dz(buffers: Buffers) -> bool:
    """Whether dx neither holds a copy of x, nor would round dz."""
    result = buffers[Operands.RESULT]
    return result != buffers[Operands.X] and result.dtype == arithmetic_type(result.dtype)


def _has_costly_activation(op: Norm) -> bool:
    return op.activation is not None and ACTIVATIONS[op.activation].is_costly


def _match_layouts(program: CpuProgram, buffers: Buffers) -> None:
    """An input that is contiguous along another axis than the result is transposed into that, and read from there."""
    if Operands.RESULT not in buffers:
        return
    result = buffers[Operands.RESULT]
    for name in (Operands.DY, Operands.X):
        if name in buffers and views.lane_dim(buffers[name]) not in (None, views.lane_dim(result)):
            lower_copy(program, buffers[name], result)
            buffers[name] = result
            return


def _arrays(buffers: Buffers) -> list[Buffer]:
    """Returns the `ARRAYS`, with x in the place of any that is absent."""
    return [buffers.get(name, buffers[Operands.X]) for name in ARRAYS]


def _prefetched_and_streamed(
    sweeps: SweepPlanner, op: Norm, buffers: Buffers, parts: int
) -> tuple[tuple[int, ...], int | None]:
    """Returns the numbers of the arrays to prefetch, and that of the one to write past the caches."""
    present = tuple([int(name) for name in ARRAYS if name in buffers])
    traffic = len(present) * math.prod(op.shape) * ITEMSIZE[op.dtype]
    is_written_once = Operands.RESULT in buffers and _arrays(buffers).count(buffers[Operands.RESULT]) == 1
    streamed = Operands.RESULT if is_written_once and traffic >= STREAM_FROM else None
    prefetch_from = prefetch_limit(sweeps.target.vector_bytes, STREAM_FROM)
    if op.training and parts > 1:  # two launches read x, which the hardware follows along runs but not along rows
        prefetch_from = STREAM_FROM if sweeps.plane is None else PREFETCH_FROM
    return present if traffic >= prefetch_from else (), streamed


def _sweeps_of_channels(target: Target, op: Norm, buffers: Buffers) -> SweepPlanner:
    loops = loops_of(op.shape, (), _arrays(buffers))
    positions = [loops[dim] for dim in op.position_dims]
    return SweepPlanner(target, op.dtype, loops[op.channel_dim], positions, leader=Operands.RESULT)


def _sweeps_of_groups(target: Target, op: Norm, x: Buffer) -> SweepPlanner:
    """Statistics need no sum for each channel, so their sweep takes a whole group for one."""
    loops, size = loops_of(op.shape, (), [x] * len(ARRAYS)), op.channels // op.groups
    strides = loops[op.channel_dim].strides
    group = Loop(op.groups, tuple([stride * size for stride in strides]))
    positions = [*[loops[dim] for dim in op.position_dims], Loop(size, strides)]
    return SweepPlanner(target, op.dtype, group, positions, leader=Operands.X)


def _launch(
    program: CpuProgram,
    op: Norm,
    buffers: Buffers,
    partition: Partition[int],
    summing: SweepPlan | None,
    writing: SweepPlan | None,
    from_variance: bool = True,
    stores_dz: bool = False,
) -> None:
    are_dense = all([views.is_contiguous_along(buffers[name], -1) for name in VECTORS if name in buffers])
    schedule = NormSchedule(
        op.dtype,
        operands=tuple([buffers[name].dtype if name in buffers else None for name in Operands]),
        vector_spacing="unit" if are_dense else "any",
        activation=op.activation,
        training=op.training,
        from_variance=from_variance,
        knows_eps=not op.per_sample,
        stores_dz=stores_dz,
        summing=summing and summing.schedule,
        writing=writing and writing.schedule,
    )
    groups, channels = partition.groups_per_block, partition.groups_per_block * partition.group_size
    kernel, sums_per_block = (norm_backward, channels) if Operands.DY in buffers else (norm, groups)
    table_pitch = pitch_for(reduce(maximum, [sweep.entries for sweep in (summing, writing) if sweep], channels))
    partial_pitch = pitch_for(sums_per_block)

    slots = ceil_div(op.samples, partition.samples_per_slot)
    summed_parts, written_parts = (sweep.arguments.parts if sweep else 1 for sweep in (summing, writing))
    launches = [NormLaunch(written_parts, sums=int(summing is not None), writes=1)]
    if summing and maximum(summed_parts, written_parts) > 1:
        launches = [NormLaunch(summed_parts, sums=1, writes=0), NormLaunch(written_parts, sums=0, writes=1)]
        size = op.samples * partition.blocks_per_sample * summed_parts * MOST_SUMS * partial_pitch
        buffers[Operands.PARTIAL_SUMS] = program.temporary(contiguous("uint8", (size,)))
    if (Operands.DWEIGHT in buffers or Operands.DBIAS in buffers) and slots > 1:
        buffers[Operands.TOTALS] = program.temporary(contiguous("float64", (slots, 2, op.channels)))

    lanes = program.target.vector_bytes // ITEMSIZE[arithmetic_type(op.dtype)]
    vectors = math.prod(op.shape) / lanes + op.samples * op.channels
    for number, launch in enumerate(launches):
        arguments = NormArguments(
            launch,
            partition,
            table_pitch,
            partial_pitch,
            *_sample_and_channel_strides(op, buffers),
            values=as_float(op.positions * partition.group_size),
            eps=op.eps,
            momentum=op.momentum,
            summing=summing and summing.arguments,
            writing=writing and writing.arguments,
        )
        per_vector = _CYCLES_PER_VECTOR * (launch.sums + launch.writes)
        if launch.writes and _has_costly_activation(op):
            per_vector += _CYCLES_PER_COSTLY_ACTIVATION
        scratch, tasks = MOST_TABLES * table_pitch, slots * partition.blocks_per_sample * launch.parts
        plan = KernelPlan(program.target, kernel, schedule, arguments, scratch, tasks, per_vector * vectors)
        program.launch(plan._replace(backwards=number > 0), *map(buffers.get, Operands))
    if Operands.TOTALS in buffers:
        _add_slots(program, buffers)


def _sample_and_channel_strides(op: Norm, buffers: Buffers) -> tuple[Shape, Shape]:
    samples = [array.strides[0] for array in _arrays(buffers)]
    channels = [array.strides[op.channel_dim] for array in _arrays(buffers)]
    for vector in map(buffers.get, VECTORS):
        samples.append(vector.strides[0] if vector and len(vector.shape) > 1 else 0)
        channels.append(vector.strides[-1] if vector else 0)
    return tuple(samples), tuple(channels)


def _add_slots(program: CpuProgram, buffers: Buffers) -> None:
    gradients, terms = [], []
    for row, name in enumerate((Operands.DWEIGHT, Operands.DBIAS)):
        if name in buffers:
            gradients.append(buffers[name])
            terms.append(buffers[Operands.TOTALS].narrowed(1, row, 1))
    lower_sums(program, "float64", gradients, Fusion(sum_of_operands(len(terms)), tuple(terms)))
