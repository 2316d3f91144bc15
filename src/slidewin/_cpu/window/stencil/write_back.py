"""Large results, written past the caches.

An ordinary store first reads its line from memory, which is a third of a stencil's traffic. That is saved only if a
whole aligned line is written at once, and a block's vectors lie in many lines. So blocks fill a copy of their tile in
scratch, in the result's order. Its *runs* of neighbouring bytes then leave in whole lines, a few after each block of
the next tile. In one burst they would gain nothing, since no reads would be under way meanwhile.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import NamedTuple

from slidewin._core import Shape, ceil_div, round_up
from slidewin._cpu.jit import LINE, Frame, Pointer, Value, access
from slidewin._cpu.loops.grid import PLANES, ROWS, Tile
from slidewin._cpu.window.stencil.schedule import TileAxis, TileCopies

_LEAST_RUN = 1024
_LEAST_ALIGNED_RUN = 256
"""Runs must have so many bytes. The lines at a run's ends are read after all, unless they are aligned."""
_QUEUED_BYTES = 16
"""The queue holds a line's addresses in scratch and in the result."""


class WriteBackPlan(NamedTuple):
    copies: TileCopies[int]
    pitches: Shape
    """A copy has these strides along a tile's five dimensions."""
    end: int
    """Its part of scratch ends here."""


def plan_write_back(
    sizes: Sequence[int],
    strides: Sequence[int],
    itemsize: int,
    *,
    most_bytes: int,
    start: int,
    blocks: int,
    lanes: int,
    rows_back: int,
) -> WriteBackPlan | None:
    """Returns the plan for tiles of these `sizes` and `blocks` in an array of these `strides`, if it would gain.

    A block may begin before its tile, by some of its `lanes` and by `rows_back`. What it writes there is dropped.
    """
    dims = sorted([dim for dim, size in enumerate(sizes) if size > 1], key=lambda dim: abs(strides[dim]))
    pitches, tile_bytes = [0] * len(sizes), itemsize
    for dim in dims:
        pitches[dim], tile_bytes = tile_bytes, tile_bytes * sizes[dim]
    in_run = list(takewhile(lambda dim: strides[dim] == pitches[dim], dims))
    if not in_run or tile_bytes > most_bytes:
        return None
    longest, between_runs = in_run[-1], dims[len(in_run) :]
    run = sizes[longest] * pitches[longest]
    is_aligned = run % LINE == 0 and all(strides[dim] % LINE == 0 for dim in between_runs)
    if run < (_LEAST_ALIGNED_RUN if is_aligned else _LEAST_RUN):
        return None
    axes = [TileAxis(0, 0, 0)] * len(sizes)
    axes[longest] = TileAxis(run_step=pitches[longest], stride=0, pitch=0)
    for dim in between_runs:
        axes[dim] = TileAxis(run_step=0, stride=strides[dim], pitch=pitches[dim])

    lines = ceil_div(tile_bytes, LINE)
    before = round_up(rows_back * pitches[ROWS] + lanes * itemsize, LINE)
    copy_bytes = before + (lines + 1) * LINE
    first = start + round_up(lines * _QUEUED_BYTES, LINE) + before
    copies = TileCopies(start, first, first + copy_bytes, share=ceil_div(lines, blocks), axes=tuple(axes))
    return WriteBackPlan(copies, tuple(pitches), end=first - before + 2 * copy_bytes)


class WriteBack:
    """This holds one output's two copies, and the queue of the lines that the last tile has left in one of them."""

    def __init__(self, frame: Frame, args: TileCopies[Value]) -> None:
        k = self._k = frame.k
        self._args, self._scratch = args, frame.scratch
        self._queue = frame.scratch.of("int64") + args.queue
        self._copy = k.variable(args.first)
        self._next, self._end = k.variable(0), k.variable(0)

    @contextmanager
    def tile_in_scratch(self, result: Pointer, tile: Tile) -> Iterator[Pointer]:
        """Gives the place in scratch that stands for `result`, the tile's first element."""
        k, axes = self._k, self._args.axes
        sizes = [tile.size(dim) for dim in range(PLANES, 0)]
        run = sum((size * axis.run_step for size, axis in zip(sizes, axes, strict=True)), k.value(0))
        levels = []
        for size, axis in zip(sizes, axes, strict=True):
            counts_runs = axis.pitch > 0
            levels.append((k.select(counts_runs, size, 1), (axis.pitch, axis.stride)))
        starts = [self._scratch + self._copy.value, result.of("uint8")]
        with k.nest(starts, *levels) as (_, (_, destination)):
            for end in (destination, destination + run):
                with k.when((end.address & LINE - 1).differs(0)):
                    k.prefetch(end)
        yield starts[0].of(result.dtype)
        self.write_all()
        self._next.value = self._end.value = self._queue.address
        with k.nest(starts, *levels) as (_, (source, destination)):
            self._enqueue(source, destination, run)
        self._copy.value = k.select(self._copy.value.equals(self._args.first), self._args.second, self._args.first)

    def write_share(self) -> None:
        """Writes so many lines that the queue is empty by the tile's end."""
        self._write_until(self._k.minimum(self._next.value + self._args.share * _QUEUED_BYTES, self._end.value))

    def write_all(self) -> None:
        self._write_until(self._end.value)

    def _write_until(self, end: Value) -> None:
        k, width = self._k, self._k.target.vector_bytes
        with k.repeat_while(lambda: self._next.value < end):
            queued = Pointer(self._next.value, "int64")
            source, destination = Pointer(queued[0], "uint8"), Pointer(queued[1], "uint8")
            for offset in range(0, LINE, width):
                k.store_past_caches(destination + offset, k.load(source + offset, width))
            self._next.value += _QUEUED_BYTES

    def _enqueue(self, source: Pointer, destination: Pointer, size: Value) -> None:
        """Queues a run's whole lines. Its ends are stored at once."""
        k = self._k
        head = k.minimum(-destination.address & LINE - 1, size)
        whole = (size - head) & -LINE
        with k.loop(whole, (source + head, LINE), (destination + head, LINE), step=LINE) as (_, read, written):
            queued = Pointer(self._end.value, "int64")
            queued[0], queued[1] = read.address, written.address
            self._end.value += _QUEUED_BYTES
        for first, count in ((k.value(0), head), (head + whole, size - head - whole)):
            with k.when(count > 0):
                access.store(k, destination + first, k.load(source + first, LINE), count)
