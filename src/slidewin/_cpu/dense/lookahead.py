"""Prefetching what the next piece of work will read, a line with each step of the micro-kernel.

Staging and packing read many short runs, which hardware prefetchers miss, and have no arithmetic to hide the wait.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Generic, NamedTuple

from slidewin._core import Shape, minimum, opaque
from slidewin._cpu.dense.problem import Correlation
from slidewin._cpu.jit import LINE, Builder, Int, Pointer, Value

LEAST_COST, LEAST_BYTES = 100_000, 1 << 20
"""A kernel that costs less, and an image that is smaller, are likely to find their data in the cache."""

_LEVELS = 3
_LEAST_RUN = 3 * LINE
_MOST_LINES = 6144
"""More lines would push the present work out of the second-level cache."""


class Footprint(NamedTuple, Generic[Int]):
    """A footprint is a nest of loops over runs of bytes."""

    counts: tuple[Int, ...]
    strides: tuple[Int, ...]
    run: Int


NOTHING = Footprint((0,) * _LEVELS, (0,) * _LEVELS, 0)


@opaque
def footprint_of(loops: Sequence[tuple[int, int]], itemsize: int, is_wanted: bool) -> Footprint[int]:
    """Returns what these (count, stride) loops reach, or nothing if they go backwards, or reach too little or much."""
    if not is_wanted:
        return NOTHING
    run = itemsize
    outer: list[tuple[int, int]] = []
    for stride, count in sorted([(stride, count) for count, stride in loops if count != 1 and stride]):
        if stride < 0 or count == 0:
            return NOTHING
        if stride <= run + LINE:
            run += (count - 1) * stride
        elif outer and stride == math.prod(outer[-1]):
            outer[-1] = outer[-1][0] * count, outer[-1][1]
        else:
            outer.append((count, stride))
    if run < _LEAST_RUN or len(outer) > _LEVELS:
        return NOTHING
    counts, strides = zip(*[(1, 0)] * (_LEVELS - len(outer)), *reversed(outer), strict=True)
    footprint = Footprint(counts, strides, run)
    return footprint if _most_lines(footprint) <= _MOST_LINES else NOTHING


def x_footprint(problem: Correlation, extents: Shape, channels: int, is_wanted: bool) -> Footprint[int]:
    """Returns what a tile of these extents reads of x."""
    loops = [(channels, problem.x.strides.channel), (2, problem.x.strides.partner)]
    for axis, outputs, step in zip(problem.axes, extents, problem.x.strides.positions, strict=True):
        span = minimum(axis.length, (outputs - 1) * axis.stride + axis.extent)
        loops.append((outputs, axis.stride * step) if axis.size == 1 else (span, step))
    return footprint_of(loops, problem.x.itemsize, is_wanted)


def _most_lines(footprint: Footprint[int]) -> int:
    return math.prod(footprint.counts) * ((footprint.run + 2 * LINE - 2) // LINE)


def has_any(footprints: Sequence[Footprint[Value]]) -> Value:
    return reduce(operator.or_, [footprint.run for footprint in footprints]).differs(0)


def queue_bytes(footprints: Iterable[Footprint[int]]) -> int:
    return 8 * sum(map(_most_lines, footprints)) + LINE


class Lookahead:
    """Keeps one thread's queue of the addresses of lines."""

    def __init__(self, k: Builder, queue: Pointer) -> None:
        self._k, self._queue = k, queue
        self._head, self._tail = k.variable(queue.address), k.variable(queue.address)

    def restart(self) -> None:
        self._head.value = self._tail.value = self._queue.address

    def add(self, start: Pointer, footprint: Footprint[Value]) -> None:
        k, lanes = self._k, self._k.target.vector_bytes // 8
        levels = [(count, [stride]) for count, stride in zip(footprint.counts, footprint.strides, strict=True)]
        with k.nest([start.address], *levels) as (_, (address,)):
            first = address & -LINE
            lines = (address + footprint.run - first + LINE - 1) >> (LINE.bit_length() - 1)
            tail = Pointer(self._tail.value, "int64")
            with k.loop(lines, step=lanes) as (line,):
                k.store(tail.at(line), k.iota(lanes, "int64") * LINE + (first + line * LINE))
            self._tail.value = tail.at(lines).address

    def stretches(self, steps: Value) -> Iterator[tuple[Value, Callable[[], None]]]:
        """Cuts a loop in two. Yields the step that each part ends before, and what to do at each of its steps."""
        yield self._k.minimum(steps, (self._tail.value - self._head.value) >> 3), self._prefetch
        yield steps, lambda: None

    def _prefetch(self) -> None:
        head = Pointer(self._head.value, "int64")
        self._k.prefetch(Pointer(head[0], "uint8"))
        self._head.value = self._k.opaque(head.at(1).address)
