"""y = epilogue(exp(x - max x) / Σ exp(x - max x)), with a maximum and a sum for each row of x.

It must read x once and write y once: the later passes over a row find it in the cache. A NaN need not win the maximum,
since it spoils the sum anyway.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from slidewin._core import arithmetic_type
from slidewin._cpu.jit import Builder, CpuProgram, Frame, Pointer, Value, access
from slidewin._cpu.jit.numerics import exp, widen
from slidewin._cpu.loops.grid import Grid
from slidewin._cpu.rows import walk
from slidewin._cpu.rows.along_rows import RowSchedule, lower_along_rows
from slidewin._graph.step import Step
from slidewin._ops.softmax import Softmax

_CYCLES_PER_VECTOR = 20


def softmax(k: Builder, frame: Frame, schedule: RowSchedule, args: tuple[Grid[Value]]) -> None:
    x, lanes, epilogue = schedule
    compute = arithmetic_type(x.dtype)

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
        peak = k.value(peaks.lane(0), compute, lanes)

        def add(first: Value, count: Value | None) -> None:
            total.value += exp(load(start.at(first), count) - peak).to("float64")

        access.each_vector(k, row.length, lanes, add)
        (totals,) = k.reduce_each(lambda a, b: (a[0] + b[0],), [(total.value,)])
        scale = k.value(1 / totals.lane(0).to(compute), compute, lanes)

        def share(places: Sequence[Pointer], count: Value | None) -> Value:
            """As a square, the exponential reaches the smallest floats, whose logarithms a model may take."""
            root = exp((load(places[0], count) - peak) * 0.5)
            return root * scale * root

        walk.finish_row(k, row, epilogue, lanes, share)


def lower_softmax(program: CpuProgram, step: Step[Softmax]) -> None:
    lower_along_rows(program, step, softmax, _CYCLES_PER_VECTOR)
