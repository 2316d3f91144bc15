"""y = epilogue(exp(x - max x) / Σ exp(x - max x)), or its logarithm, with a maximum and a sum along one axis of x.

It must read x once and write y once: the later passes find it in the cache. A NaN need not win the maximum, since it
spoils the sum anyway. The axis is either that of the rows, or each lane goes along it by itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import cast

from slidewin._core import arithmetic_type
from slidewin._cpu.jit import LINE, Builder, CpuProgram, Frame, Pointer, Value, access
from slidewin._cpu.jit.numerics import exp, log, widen
from slidewin._cpu.loops.epilogue import finish
from slidewin._cpu.loops.grid import Grid
from slidewin._cpu.rows import walk
from slidewin._cpu.rows.along_rows import RowSchedule, lower_along_rows
from slidewin._graph.step import Step
from slidewin._ops.softmax import Kind, Softmax

_CYCLES_PER_VECTOR = 20


def finite_peak(largest: Value) -> Value:
    """Returns what to subtract before the exponential. Where all is -inf, the exponentials then add up to 0."""
    return largest.k.select(largest.equals(-math.inf), 0, largest)


def reciprocal_of_sum(total: Value, is_safe: bool) -> Value:
    return total.k.select(total.equals(0), 0, 1 / total) if is_safe else 1 / total


def _finisher(kind: Kind, peak: Value, total: Value) -> Callable[[Value], Value]:
    """As a square, the exponential reaches the smallest floats, whose logarithms a model may take."""
    if kind == "log":
        logarithm = log(total).to(peak.dtype)
        return lambda x: x - peak - logarithm
    scale = reciprocal_of_sum(total.to(peak.dtype), kind == "safe")

    def share(x: Value) -> Value:
        root = exp((x - peak) * 0.5)
        return root * scale * root

    return share


def softmax(k: Builder, frame: Frame, schedule: RowSchedule, args: tuple[Grid[Value]]) -> None:
    lanes, compute = schedule.lanes, arithmetic_type(schedule.x.dtype)

    def load(place: Pointer, count: Value | None) -> Value:
        """Lanes past the row's end hold -inf, whose exponential is 0."""
        vector = widen(access.load(k, place, lanes, count), compute)
        return vector if count is None else k.select(k.first_lanes(count, lanes, compute), vector, -math.inf)

    with walk.each_row(k, frame, args[0], walk.pointers_to(frame, schedule.arrays), schedule.arrays) as row:
        start, largest, total = row.starts[-1], k.variable(-math.inf, compute, lanes), k.variable(0, "float64", lanes)

        def compare(first: Value, count: Value | None) -> None:
            largest.value = k.maximum(load(start.at(first), count), largest.value)

        access.each_vector(k, row.length, lanes, compare)
        (peaks,) = k.reduce_each(lambda a, b: (k.maximum(a[0], b[0]),), [(largest.value,)])
        peak = finite_peak(peaks.lane(0))

        def add(first: Value, count: Value | None) -> None:
            total.value += exp(load(start.at(first), count) - peak).to("float64")

        access.each_vector(k, row.length, lanes, add)
        (totals,) = k.reduce_each(lambda a, b: (a[0] + b[0],), [(total.value,)])
        result_of = _finisher(cast(Kind, schedule.variant), peak, totals.lane(0))
        walk.finish_row(k, row, schedule.epilogue, lanes, lambda places, count: result_of(load(places[0], count)))


def softmax_across(
    k: Builder, frame: Frame, schedule: RowSchedule, args: tuple[Grid[Value], Value, tuple[Value, ...]]
) -> None:
    """The last arguments are the length of the axis, and each array's stride along it."""
    (grid, length, strides), lanes, compute = args, schedule.lanes, arithmetic_type(schedule.x.dtype)

    def one_column(row: walk.Row, first: Value, count: Value | None) -> None:
        starts = [start + first * stride for start, stride in zip(row.starts, row.strides, strict=True)]
        largest, total = k.variable(-math.inf, compute, lanes), k.variable(0, "float64", lanes)

        def load(place: Pointer) -> Value:
            return widen(access.load(k, place, lanes, count), compute)

        with k.loop(length, (starts[-1], strides[-1])) as (_, place):
            largest.value = k.maximum(load(place), largest.value)
        peak = finite_peak(largest.value)
        with k.loop(length, (starts[-1], strides[-1])) as (_, place):
            k.prefetch(place + 2 * LINE)
            total.value += exp(load(place) - peak).to("float64")
        result_of = _finisher(cast(Kind, schedule.variant), peak, total.value)
        with k.nest(starts, (length, strides)) as (_, (*outputs, place)):
            finish(
                k, schedule.epilogue, [result_of(load(place))], [[each] for each in outputs], row.strides[:-1], count
            )

    with walk.each_row(k, frame, grid, walk.pointers_to(frame, schedule.arrays), schedule.arrays) as row:
        access.each_vector(k, row.length, lanes, partial(one_column, row))


def lower_softmax(program: CpuProgram, step: Step[Softmax]) -> None:
    op = step.op
    if op.dim == op.contiguous_dim:
        lower_along_rows(program, step, softmax, _CYCLES_PER_VECTOR, variant=op.kind)
    else:
        lower_along_rows(program, step, softmax_across, _CYCLES_PER_VECTOR, variant=op.kind, across=op.dim)
