"""A copy between two arrays of one shape and any strides. Every shuffle is one, and so is a change of layout.

It must read and write each element once. It moves a *box* at a time: just enough of each axis that the box is made of
whole vectors in both arrays. Between the loads and the stores, their lanes are rearranged in registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, Buffer, DType, Loop, Shape, ceil_div, maximum, minimum, opaque, pinned
from slidewin._core.loops import loops_of, merged
from slidewin._cpu.jit import LINE, Builder, CpuProgram, Frame, Int, KernelPlan, Pointer, Target, Value, access
from slidewin._cpu.jit.access import STREAM_FROM, prefetch_limit
from slidewin._cpu.jit.permute import permute
from slidewin._cpu.jit.values import UNSIGNED
from slidewin._cpu.loops.balance import tasks_for_threads
from slidewin._cpu.loops.grid import Dim, Grid, each_tile
from slidewin._cpu.rows import walk

SOURCE, DESTINATION = range(2)

_MOST_VECTORS = 24
"""A box has at most so many vectors. With more, spills and compiling cost more than wide vectors gain."""
_LONGEST_RUN = 4
"""A run grows up to so many vectors, so that none of them overlap."""
_TILE_BYTES = 32 << 10
_PREFETCH_BYTES = 1024
_LONG_ROW_BYTES = 4096
"""From this length a ragged row gains by streaming. Its last store waits for a line that has just left for memory."""
_CYCLES_PER_VECTOR = 6


class CopySchedule(NamedTuple):
    """The schedule describes a box. An element is moved as one or more words of up to 8 bytes."""

    word: DType
    lanes: int
    extents: Shape
    contiguous: tuple[Shape, Shape]
    """Each array lists here the axes of the box that form a run of neighbouring words, the outermost first."""
    prefetches: bool
    streams: bool
    """Whether it writes past the caches. Its runs in the destination are then a whole number of vectors."""

    def run(self, array: int) -> int:
        return math.prod([self.extents[axis] for axis in self.contiguous[array]])

    def vectors(self, array: int) -> list[list[Shape]]:
        """Returns the indices of each vector's words. The last vector of a run steps back to end with it."""
        inside = self.contiguous[array]
        axes = [axis for axis in range(len(self.extents)) if axis not in inside] + list(inside)
        points = product(*[range(self.extents[axis]) for axis in axes])
        words = [tuple([point[axes.index(axis)] for axis in range(len(axes))]) for point in points]
        run = self.run(array)
        starts = [min(start, run - self.lanes) for start in range(0, run, self.lanes)]
        return [words[first + start :][: self.lanes] for first in range(0, len(words), run) for start in starts]


class CopyArguments(NamedTuple, Generic[Int]):
    grid: Grid[Int]
    steps: tuple[Int, ...]
    """The box has these extents along the dimensions of the grid."""
    box_strides: tuple[tuple[Int, ...], ...]
    """Each axis of the box has its stride in each array here."""
    ahead: tuple[Int, ...]
    """A box prefetches the one so many bytes ahead."""


def copy(k: Builder, frame: Frame, box: CopySchedule, args: CopyArguments[Value]) -> None:
    with each_tile(k, frame, args.grid) as tile, ExitStack() as nest:
        corners = [frame.pointer(array, box.word) for array in (SOURCE, DESTINATION)]
        levels = []  # all is found before the nest begins, since its inner loops may be very short
        for number, (dim, step) in enumerate(zip(args.grid.dims, args.steps, strict=True)):
            origin, strides = tile.origin(number).held(), [stride.held() for stride in dim.strides]
            corners = [corner + origin * stride for corner, stride in zip(corners, strides, strict=True)]
            levels.append((tile.size(number).held(), step.held(), (dim.extent - step - origin).held(), strides))
        for size, step, last, strides in levels:
            (done,) = nest.enter_context(k.loop(size, step=step))
            index = k.minimum(done, last)  # the last box steps back to end on the edge
            corners = [corner + index * stride for corner, stride in zip(corners, strides, strict=True)]
        _copy_box(k, box, corners, args)


def _copy_box(k: Builder, box: CopySchedule, corners: Sequence[Pointer], args: CopyArguments[Value]) -> None:
    def address(array: int, index: Shape) -> Pointer:
        pointer, offset = corners[array], 0
        for axis, position in enumerate(index):
            if axis not in box.contiguous[array] and position:
                pointer += args.box_strides[axis][array] * position
        for axis in box.contiguous[array]:
            offset = offset * box.extents[axis] + index[axis]
        if box.prefetches and offset * pointer.itemsize % LINE == 0 and not (box.streams and array == DESTINATION):
            k.prefetch(pointer.at(offset) + args.ahead[array])
        return pointer.at(offset)

    read, written = box.vectors(SOURCE), box.vectors(DESTINATION)
    loaded = [k.load(address(SOURCE, words[0]), box.lanes) for words in read]
    lane_of = {word: (number, place) for number, words in enumerate(read) for place, word in enumerate(words)}
    rearranged = permute(k, loaded, [[lane_of[word] for word in words] for words in written])
    if box.streams:
        per_run = box.run(DESTINATION) // box.lanes
        for first in range(0, len(written), per_run):
            start = address(DESTINATION, written[first][0])
            access.stream(k, start, rearranged[first:][:per_run], args.ahead[DESTINATION])
        return
    for words, vector in zip(written, rearranged, strict=True):
        k.store(address(DESTINATION, words[0]), vector)


def lower_copy(program: CpuProgram, source: Buffer, destination: Buffer) -> None:
    loops = loops_of(source.shape, (), [source, destination]).values()
    program.launch(plan_copy(program.target, source.dtype, list(loops)), source, destination)


def plan_copy(target: Target, dtype: DType, loops: Sequence[Loop]) -> KernelPlan:
    itemsize = ITEMSIZE[dtype]
    word = math.gcd(itemsize, 8)
    loops = [*loops, Loop(itemsize // word, (word, word))]
    loops = walk.deepened(merged(sorted(loops, key=lambda loop: -abs(loop.strides[DESTINATION]))), 2)
    lanes, steps, runs = _fit_box(loops, word, target.shuffle_bytes(word) // word)
    boxed = [axis for axis, step in enumerate(steps) if step > 1]
    in_source, in_destination = (tuple([boxed.index(axis) for axis in run]) for run in runs)
    nbytes = word * math.prod([loop.extent for loop in loops])
    box = CopySchedule(
        UNSIGNED[8 * word],
        lanes,
        extents=tuple([steps[axis] for axis in boxed]),
        contiguous=(in_source, in_destination),
        prefetches=2 * nbytes >= prefetch_limit(target.vector_bytes, STREAM_FROM),
        streams=2 * nbytes >= STREAM_FROM and _gains_by_streaming(loops, steps, runs[DESTINATION], word),
    )

    # An axis that the box holds whole needs no loop, and goes outside those that do.
    order = sorted(range(len(loops)), key=lambda axis: steps[axis] < loops[axis].extent)
    dims: list[Dim[int]] = []
    cycles = _CYCLES_PER_VECTOR * nbytes / (word * lanes)
    tile_bytes = minimum(_TILE_BYTES, nbytes // tasks_for_threads(target.threads, cycles))
    boxes = maximum(1, tile_bytes // (word * math.prod(steps)))
    for axis in reversed(order):
        count = ceil_div(loops[axis].extent, steps[axis])
        taken = ceil_div(count, maximum(1, count // boxes))
        dims.insert(0, Dim.cut(loops[axis], taken * steps[axis]))
        boxes = maximum(1, boxes // taken)
    inner = order[-1]
    advances = [stride * steps[inner] for stride in loops[inner].strides]
    ahead = tuple([advance * ceil_div(_PREFETCH_BYTES, maximum(1, abs(advance))) for advance in advances])
    grid = Grid.of(dims, cycles, target.threads)
    box_strides = tuple([loops[axis].strides for axis in boxed])
    arguments = CopyArguments(grid, tuple([steps[axis] for axis in order]), box_strides, ahead)
    return KernelPlan(target, copy, box, arguments, scratch=0, tasks=grid.tasks, cycles=cycles)


def _gains_by_streaming(loops: Sequence[Loop], steps: Sequence[int], run: Shape, word: int) -> bool:
    """Whether boxes write whole lines, in rows of the destination that either end with a line or are long.

    The last box of a ragged row steps back into a line that has just gone past the caches, and waits for memory.
    """
    box_bytes = word * math.prod([steps[axis] for axis in run])
    row_bytes = word * math.prod([loops[axis].extent for axis in run])
    return box_bytes % LINE == 0 and (row_bytes % LINE == 0 or row_bytes >= _LONG_ROW_BYTES)


def _fit_box(loops: Sequence[Loop], word: int, lanes: int) -> tuple[int, list[int], list[Shape]]:
    """Returns the most lanes for which there is a box, its extent along each loop, and each array's run of loops."""
    chains = [_contiguous_loops(loops, array, word) for array in (SOURCE, DESTINATION)]
    while lanes > 1:
        steps = [1] * len(loops)
        for chain in chains:
            extents = pinned(_run_of_vectors(tuple([loops[axis].extent for axis in chain]), lanes))
            for axis, extent in zip(chain, extents, strict=False):
                steps[axis] = max(steps[axis], extent)
        runs = [_contiguous_in_box(chain, loops, steps) for chain in chains]
        lengths = [math.prod([steps[axis] for axis in run]) for run in runs]
        vectors = max([math.prod(steps) // length * ceil_div(length, lanes) for length in lengths])
        if min(lengths) >= lanes and vectors <= _MOST_VECTORS:
            return lanes, steps, runs
        lanes //= 2
    return 1, [1] * len(loops), [(), ()]


def _contiguous_loops(loops: Sequence[Loop], array: int, word: int) -> list[int]:
    """Returns the loops that walk an array word by word, the innermost first."""
    chain: list[int] = []
    run, moving = word, [axis for axis, loop in enumerate(loops) if loop.extent > 1]
    while found := [axis for axis in moving if loops[axis].strides[array] == run]:
        chain.append(found[-1])
        run *= loops[chain[-1]].extent
    return chain


@opaque
def _run_of_vectors(extents: Shape, lanes: int) -> Shape:
    """Returns how much of each of these contiguous loops fills a vector, or better a whole number of vectors."""
    taken, run = [], 1
    for extent in extents:
        exact = lanes // math.gcd(run, lanes)
        is_exact = exact <= extent and run * exact <= _LONGEST_RUN * lanes
        taken.append(exact if is_exact else min(extent, ceil_div(lanes, run)))
        run *= taken[-1]
        if run >= lanes:
            break
    return tuple(taken)


def _contiguous_in_box(chain: Sequence[int], loops: Sequence[Loop], steps: Sequence[int]) -> Shape:
    run: Shape = ()
    for axis in chain:
        if steps[axis] > 1:
            run = axis, *run
        if steps[axis] < loops[axis].extent:
            break
    return run
