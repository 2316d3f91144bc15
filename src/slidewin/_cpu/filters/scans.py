"""The steps whose cost does not grow with the window. Each works in place, along one line of vectors."""

from __future__ import annotations

from collections.abc import Callable

from slidewin._core import ceil_div
from slidewin._cpu.filters.schedule import FilterSchedule, StepRow
from slidewin._cpu.jit import Builder, Operand, Pointer, Value
from slidewin._cpu.jit.builder import Level
from slidewin._cpu.jit.values import is_float
from slidewin._cpu.reducers.base import Reducer

Finish = Callable[[Value], Value]
"""Such a function turns the totals of whole windows into what a step stores for them."""


def unchanged(total: Value) -> Value:
    return total


def run_scan(
    k: Builder, schedule: FilterSchedule, step: StepRow[Value], start: Pointer, line: Level, finish: Finish
) -> None:
    """Only a scan across rows can end a pass, so only that one calls `finish`."""
    lanes, channels = schedule.shortcuts.scan_lanes, schedule.shortcuts.prefix_channels
    with k.either(step.scans_row > 0) as (along_row, across_rows):
        with along_row:
            if channels:
                _prefix_sums(k, channels, lanes, start, line[0])
            else:
                _van_herk(k, schedule.reducer, lanes, start, line, step.scan, unchanged)
        with across_rows:
            _van_herk(k, schedule.reducer, schedule.lanes, start, line, step.scan, finish)


def _van_herk(
    k: Builder, reducer: Reducer, lanes: int, start: Pointer, line: Level, size: Value, finish: Finish
) -> None:
    """A window is the end of one stretch of its size and the start of the next. Nothing is subtracted."""
    outputs, (pitch,) = line
    identity, rounds = k.value(reducer.identity, start.dtype, lanes), is_float(start.dtype) and not reducer.overlap
    chunk = k.intrinsic("sqrt", size.to("float64")).to("int64") + 8 if rounds else size

    def combine(a: Value, b: Value) -> Value:
        return reducer.combine(a, b, careful=True)

    def each_total(count: Value, first: Pointer, step: Operand, use: Callable[[Pointer, Value], None]) -> None:
        """A float sum goes in chunks, so that its error grows only with the root of the size."""
        earlier = k.variable(identity)
        with k.loop(count, (first, step * chunk), step=chunk) as (done, head):
            total = k.variable(identity)
            with k.loop(k.minimum(chunk, count - done), (head, step)) as (_, place):
                total.value = combine(total.value, k.load(place, lanes))
                use(place, earlier.value + total.value if rounds else total.value)
            earlier.value = combine(earlier.value, total.value)

    def complete(entering: Pointer, total: Value) -> None:
        window = entering + back
        k.store(window, finish(combine(k.load(window, lanes), total)))

    back = pitch * (1 - size)
    with k.loop(outputs, (start, pitch * size), step=size) as (first, stretch):
        each_total(size, stretch + pitch * (size - 1), -pitch, k.store)
        if finish is not unchanged:
            k.store(stretch, finish(k.load(stretch, lanes)))  # the first window is the stretch itself
        each_total(k.minimum(size, outputs - first) - 1, stretch + pitch * size, pitch, complete)


def _prefix_sums(k: Builder, channels: int, lanes: int, row: Pointer, vectors: Operand) -> None:
    """Each integer becomes the sum of those before it in its channel. Two such sums differ by a window's.

    Windows of pixels double until they span whole vectors. The sum from one such span earlier then completes them.
    With 8 lanes and 3 channels, sums of 2, 4 and 8 pixels come from lags of 3, 6 and 12 lanes, and the last lag is 24.
    """
    lags = [channels << doubling for doubling in range(lanes.bit_length())]
    pasts = [[k.variable(0, row.dtype, lanes) for _ in range(ceil_div(lag, lanes))] for lag in lags]
    with k.loop(vectors, (row, lanes * row.itemsize)) as (_, place):
        total = element = k.load(place, lanes)
        for lag, past in zip(lags, pasts, strict=True):
            stream = [*[vector.value for vector in past], total]
            first = len(past) * lanes - lag
            total += k.shuffle(stream, range(first, first + lanes))
            for vector, value in zip(past, [*stream[1:-1], total if lag == lags[-1] else stream[-1]], strict=True):
                vector.value = value
        k.store(place, total - element)
