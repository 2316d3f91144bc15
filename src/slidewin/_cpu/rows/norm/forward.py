"""Batch and group norm:  y = activation((x - mean) / sqrt(variance + eps) * weight + bias).

It must read x and write y. In training it first reads x for the statistics, which are gathered in float64.
New running statistics go to temporaries, since they may also be the weight or the bias.
"""

from __future__ import annotations

import math

from slidewin._core import arithmetic_type
from slidewin._cpu.jit import Builder, Frame, Value, formulas
from slidewin._cpu.rows.norm.sweep import Vectors
from slidewin._cpu.rows.norm.tables import Tables
from slidewin._cpu.rows.norm.task import NormArguments, NormSchedule, NormTask, Operands, each_task, normalised
from slidewin._ops.activations import ACTIVATIONS

_BITS_TO_SPARE = {"float64": 3, "float32": 14, "float16": 14, "bfloat16": 14}
"""A float64 variance may lose this many bits to cancellation."""
_LEAST_FLOAT32_VARIANCE = 2.0**-100
"""Below this, squares may have underflowed."""
_MOST_FURTHER_PASSES = 2
"""The second pass is for a huge constant, whose first mean may be off by a last place that outweighs eps."""


def norm(k: Builder, frame: Frame, schedule: NormSchedule, args: NormArguments[Value, Value]) -> None:
    def output(vectors: Vectors, coefficients: Vectors) -> Value:
        y = normalised(vectors[0], coefficients)
        return y if schedule.activation is None else formulas.emit(ACTIVATIONS[schedule.activation].value, x=y)

    with each_task(k, frame, schedule, args) as task, task.each_sample():
        moments = task.partial_sums(3) if schedule.training else None
        if moments is not None:
            with k.when(args.launch.sums > 0):
                _gather_moments(task, moments.moved(task.part * task.next_part))
        with k.when(args.launch.writes > 0):
            sweep = task.sweep(schedule.writing, args.writing, task.channels)
            coefficients = task.once_per_block(lambda: sweep.expanded(_coefficients(task, moments)))
            sweep.write([Operands.X], Operands.RESULT, [coefficients], output)


def _coefficients(task: NormTask, moments: Tables | None) -> Tables:
    """Returns each channel's coefficients. A block's first part also stores the statistics that are wanted."""
    statistics = task.given_statistics() if moments is None else _merge(task, moments)
    with task.k.when(task.part.equals(0)):
        _save_statistics(task, statistics)
    return task.coefficients(task.for_each_channel(statistics))


def _gather_moments(task: NormTask, moments: Tables) -> None:
    """Stores each group's count, mean and sum of squared deviations, over this task's part.

    One pass gives the sums of x and of its squares. That is enough unless the mean dwarfs the deviation, or squares
    leave the range of their type. Such groups are summed again, wholly in float64, about the mean that was found.
    """
    k, space, dtype = task.k, task.space, task.schedule.dtype
    sweep = task.sweep(task.schedule.summing, task.args.summing, task.groups)
    count = k.value(sweep.positions, "float64", space.lanes)
    share = k.value(1 / sweep.positions.to("float64"), "float64", space.lanes)
    pivots, settled, is_poor = space.zeros(1, task.groups), space.zeros(1, task.groups), k.variable(0, "mask")

    def settle(sums: Tables, least_variance: float) -> None:
        is_poor.value = 0
        with space.each_vector(task.groups) as (entry,):
            (total, squares), (pivot,), (flag,) = sums.load(entry), pivots.load(entry), settled.load(entry)
            offset, was_good = total * share, flag > 0
            about_mean = squares - total * offset
            found = count, pivot + offset, k.maximum(0, about_mean)
            moments.store(entry, [k.select(was_good, *both) for both in zip(moments.load(entry), found, strict=True)])
            is_precise = about_mean >= squares * 2.0 ** -_BITS_TO_SPARE[dtype]
            is_in_range = (squares < math.inf) & (about_mean * share + task.args.eps >= least_variance)
            is_good = was_good | (is_precise & is_in_range)
            settled.store(entry, [is_good.to("float64")])
            pivots.store(entry, [k.select(abs(offset) < math.inf, pivot + offset, 0)])
            is_poor.value |= k.any(~is_good & k.first_lanes(k.minimum(task.groups - entry, space.lanes), space.lanes))

    settle(sweep.sums([Operands.X], [], 2, arithmetic_type(dtype), _add_moments, _about_zero), _LEAST_FLOAT32_VARIANCE)
    with k.loop(_MOST_FURTHER_PASSES), k.when(is_poor.value):
        settle(sweep.sums([Operands.X], [sweep.expanded(pivots)], 2, "float64", _add_moments), 0)


def _add_moments(vectors: Vectors, pivot: Vectors, sums: Vectors) -> Vectors:
    deviation = vectors[0].to("float64") - pivot[0] if pivot else vectors[0]
    return sums[0] + deviation, deviation.k.multiply_add(deviation, deviation, sums[1])


def _about_zero(centre: Value, terms: Value, sums: Vectors) -> Vectors:
    """Returns the sums of x and of its squares, given those of the deviations from a centre."""
    total = centre.k.multiply_add(centre, terms, sums[0])
    return total, centre.k.multiply_add(centre, total + sums[0], sums[1])


def _merge(task: NormTask, moments: Tables) -> Tables:
    """Returns each group's mean and inverse deviation over all parts, and updates the running statistics."""
    k, space, args = task.k, task.space, task.args
    statistics, share = space.new(2), 1 / args.values
    with space.each_vector(task.groups) as (entry,):
        pivot = moments.load(entry)[1]
        total, squares = (k.variable(0, "float64", space.lanes) for _ in range(2))
        with task.each_part(moments) as part:
            count, part_mean, _ = part.load(entry)
            total.value += count * (part_mean - pivot)
        mean = pivot + total.value * share
        with task.each_part(moments) as part:
            count, part_mean, part_squares = part.load(entry)
            squares.value += part_squares + count * (part_mean - mean) * (part_mean - mean)
        statistics.store(entry, [mean, task.inverse_deviation(squares.value * share)])
        if task.has(Operands.NEW_MEAN):
            with k.when(task.part.equals(0)):
                _update_running(task, entry, Operands.MEAN, Operands.NEW_MEAN, mean)
                _update_running(task, entry, Operands.SPREAD, Operands.NEW_VARIANCE, squares.value / (args.values - 1))
    return statistics


def _update_running(task: NormTask, entry: Value, old: Operands, new: Operands, found: Value) -> None:
    momentum = task.args.momentum
    running = task.statistic(old, entry) * (1 - momentum) + found * momentum
    task.store(new, task.first_group + entry, task.groups - entry, running)


def _save_statistics(task: NormTask, statistics: Tables) -> None:
    """Stores the statistics that the backward pass reads."""
    if task.has(Operands.USED_MEAN):
        first = task.sample * task.args.partition.groups + task.first_group
        with task.space.each_vector(task.groups) as (entry,):
            mean, inverse_deviation = statistics.load(entry)
            task.store(Operands.USED_MEAN, first + entry, task.groups - entry, mean)
            task.store(Operands.USED_INVERSE_DEVIATION, first + entry, task.groups - entry, inverse_deviation)
