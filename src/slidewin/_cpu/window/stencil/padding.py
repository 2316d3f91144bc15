"""The part of a staged tile that is real, and the padding around it.

A buffer is filled once. Its padding is written again only when a tile leaves uncovered some place that the tile before
wrote to, so interior tiles pay nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

from slidewin._cpu.jit import Builder, Operand, Pointer, Value, tree_reduce
from slidewin._cpu.loops.grid import PLANES, Place
from slidewin._cpu.window.stencil.schedule import WINDOW_DIMS, StencilArguments, StencilSchedule


class RealSpan(NamedTuple):
    """Along one axis, a tile has `length` real positions from the source's `start`, which are staged from `slot`."""

    start: Value
    slot: Value
    length: Value


def real_spans(args: StencilArguments[Value, Pointer], tile: Place) -> list[RealSpan]:
    """Returns a tile's spans along D, H and W."""
    k, spans = tile.k, []
    for dim, reach in zip(WINDOW_DIMS, args.reaches, strict=True):
        first = tile.indices[dim] * reach.advance - reach.lead
        start = k.maximum(first, 0)
        spans.append(RealSpan(start, start - first, k.minimum(first + reach.slots, reach.length) - start))
    return spans


def source_offset(schedule: StencilSchedule, args: StencilArguments[Value, Pointer], tile: Place, array: int) -> Value:
    """Returns the bytes from the start of an input to a tile's first real element."""
    starts = [span.start for span in real_spans(args, tile)]
    for axis, (fold, source) in enumerate(zip(schedule.folded, args.folded, strict=True)):
        if fold is not None and source is not None:
            starts[axis] = tile.k.maximum(starts[axis] * fold.stride - source.lead, 0)
    strides = [args.dims[dim].strides[array] for dim in WINDOW_DIMS]
    return sum(map(operator.mul, starts, strides), tile.offset(array))


def fill_buffer(k: Builder, buffer: Pointer, size: Operand, fill: float) -> None:
    """Fills at least `size` bytes, and at most four vectors more."""
    width = k.target.vector_bytes
    with k.loop(size, step=4 * width) as (offset,):
        for vector in range(4):
            k.store(buffer + offset + vector * width, k.value(fill, buffer.dtype, width // buffer.itemsize))


class StagedPadding:
    """This keeps `fill` in all of a buffer that lies outside the box which the current tile writes."""

    def __init__(self, k: Builder, args: StencilArguments[Value, Pointer], buffer: Pointer, fill: float) -> None:
        self._k, self._args, self._buffer, self._fill = k, args, buffer, fill
        self._starts = [k.variable(2**62) for _ in WINDOW_DIMS]
        self._ends = [k.variable(-(2**62)) for _ in (*WINDOW_DIMS, PLANES)]

    def prepare(self, tile: Place, spans: Sequence[RealSpan]) -> None:
        """Restores what the last tile wrote outside this one's box. Often only some rows need that."""
        k, args = self._k, self._args
        starts = [span.slot for span in spans]
        ends = [*(span.slot + span.length for span in spans), tile.size(PLANES)]
        front, top, left = [new > old.value for new, old in zip(starts, self._starts, strict=True)]
        back, bottom, right, planes = [new < old.value for new, old in zip(ends, self._ends, strict=True)]
        with k.either(tree_reduce(operator.or_, [front, left, back, right, planes])) as (everything, only_rows):
            with everything:
                fill_buffer(k, self._buffer, args.staged_bytes, self._fill)
            with only_rows, k.when(top | bottom):
                self._fill_rows_outside(starts[1], ends[1], planes=ends[3])
        for old, new in zip([*self._starts, *self._ends], [*starts, *ends], strict=True):
            old.value = new

    def _fill_rows_outside(self, start: Value, end: Value, planes: Value) -> None:
        k, args = self._k, self._args
        depth, rows, _ = args.reaches
        top, bottom = k.minimum(start, rows.slots) * rows.pitch, k.maximum(end, 0) * rows.pitch
        levels = (planes, (args.pitches[0],)), (depth.slots, (depth.pitch,))
        with k.nest([self._buffer + args.origin], *levels) as (_, (first_row,)):
            fill_buffer(k, first_row, top, self._fill)
            fill_buffer(k, first_row + bottom, rows.slots * rows.pitch - bottom, self._fill)
