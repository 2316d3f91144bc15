"""Copying a tile into scratch, with its borders resolved."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from slidewin._cpu.jit import LINE, Builder, Frame, Operand, Pointer, Scalar, Value, access, tree_reduce
from slidewin._cpu.jit.builder import Variable
from slidewin._cpu.jit.numerics import ones_where_nan
from slidewin._cpu.jit.values import same_width_integer
from slidewin._cpu.loops.grid import COLUMNS, DEPTH, INNER, PLANES, ROWS, Place, Tile
from slidewin._cpu.window.stencil.blocks import Block, Row
from slidewin._cpu.window.stencil.schedule import Input, Position, StencilArguments, StencilSchedule

WINDOW_DIMS = (DEPTH, ROWS, COLUMNS)
_UNROLLED_VECTORS = 4
_SHORT_RUN = 3
"""Steps in a run, up to which the loop over runs is better inside."""


class FoldedTap(NamedTuple):
    offset: Operand = 0
    is_real: Value | None = None
    """Given where it may lie in padding. The offset is then that of the nearest element."""
    is_new: bool = True
    """No earlier window has read it."""


class StagedRun(NamedTuple):
    """Elements that are staged in one go."""

    source: Pointer
    destination: Pointer
    position: Position
    taps: Sequence[FoldedTap]


class Stretch(NamedTuple):
    """The real part of a tile along one axis: `length` source positions from `start`, staged from slot `slot`."""

    start: Value
    slot: Value
    length: Value


def stretches_of(k: Builder, args: StencilArguments[Value, Pointer], place: Place) -> list[Stretch]:
    stretches = []
    for dim, reach in zip(WINDOW_DIMS, args.reaches, strict=True):
        first = place.indices[dim] * reach.advance - reach.lead
        start = k.maximum(first, 0)
        stretches.append(Stretch(start, start - first, k.minimum(first + reach.slots, reach.length) - start))
    return stretches


def source_offset(schedule: StencilSchedule, args: StencilArguments[Value, Pointer], place: Place, array: int) -> Value:
    """Bytes from the start of a staged array to a tile's first real element."""
    starts = [stretch.start for stretch in stretches_of(place.k, args, place)]
    for axis, (fold, source) in enumerate(zip(schedule.folded, args.folded, strict=True)):
        if fold is not None and source is not None:
            starts[axis] = place.k.maximum(starts[axis] * fold.stride - source.lead, 0)
    strides = [args.dims[dim].strides[array] for dim in WINDOW_DIMS]
    return sum(map(operator.mul, starts, strides), place.offset(array))


def fill_buffer(k: Builder, buffer: Pointer, size: Operand, fill: float) -> None:
    """At least `size` bytes, and at most four vectors more."""
    width = k.target.vector_bytes
    with k.loop(size, step=4 * width) as (offset,):
        for vector in range(4):
            k.store(buffer + offset + vector * width, k.value(fill, buffer.dtype, width // buffer.itemsize))


class Stage:
    """A `TapSource` that copies one input's tiles to a buffer in scratch.

    Whatever lies outside a tile's real elements holds `fill`. It is written again only when a tile leaves
    uncovered some place that the one before wrote to. `fold` reduces the taps of folded axes, given which are real.
    """

    def __init__(
        self,
        k: Builder,
        frame: Frame,
        schedule: StencilSchedule,
        args: StencilArguments[Value, Pointer],
        number: int,
        dtype: Scalar,
        fill: float,
        convert: Callable[[Value, Position], Value],
        watch: Callable[[Value], Value] | None = None,
        fold: Callable[[Sequence[Value], Sequence[Value | None]], Value] | None = None,
    ) -> None:
        self.k, self.schedule, self.args = k, schedule, args
        self.input: Input = schedule.inputs[number]
        self.dtype, self.fill, self.convert, self.watch = dtype, fill, convert, watch
        self.fold = fold
        self.source = frame.pointer(self.input.array, self.input.dtype)
        self._distance = args.buffer_bytes * number if number else 0
        self.buffer = frame.scratch.of(dtype) + self._distance
        fill_buffer(k, self.buffer, args.buffer_bytes, fill)
        self._written = [k.variable(2**62) for _ in WINDOW_DIMS], [k.variable(-(2**62)) for _ in range(4)]
        self._watched: Variable | None = None
        self._ahead: Value | None = None
        """From an element to the one that takes its place in the next tile."""

    def load(self, tile: Tile) -> Value | None:
        """Stage a tile. With `watch`, says whether that made a NaN of any element."""
        k, args = self.k, self.args
        depth, rows, columns = stretches = stretches_of(k, args, tile)
        self._uncover(
            [stretch.slot for stretch in stretches],
            [*(stretch.slot + stretch.length for stretch in stretches), tile.size(PLANES)],
        )
        if self.watch is not None:
            self._watched = k.variable(0, same_width_integer(self.dtype), self.input.lanes)
        strides = [dim.strides[self.input.array] for dim in args.dims]
        steps = [0 if fold else strides[dim] for dim, fold in zip((DEPTH, ROWS), self.schedule.folded, strict=True)]
        source = self.source + tile.offset(self.input.array) + columns.start * strides[COLUMNS]
        source += depth.start * steps[0] + rows.start * steps[1]
        slots = (depth.slot, rows.slot, columns.slot // self.schedule.split)
        destination = self.buffer + sum(
            (slot * reach.pitch for slot, reach in zip(slots, args.reaches, strict=True)), args.origin
        )
        if self.schedule.prefetches_staging:
            now, upcoming = (
                source_offset(self.schedule, args, each, self.input.array) for each in (tile, tile.upcoming)
            )
            self._ahead = upcoming - now
        slices = (
            (tile.size(PLANES), (strides[PLANES], args.pitches[0])),
            (depth.length, (steps[0], args.reaches[0].pitch)),
        )
        channels = args.dims[INNER].extent

        @contextmanager
        def each_row() -> Iterator[StagedRun]:
            with k.nest([source, destination], *slices) as ((_, d), starts):
                taps = self._folded_taps(DEPTH, depth.start + d, [FoldedTap()])
                with k.nest(starts, (rows.length, (steps[1], args.reaches[1].pitch))) as ((h,), (row, staged)):
                    position = depth.start + d, rows.start + h, columns.start * channels
                    yield StagedRun(row, staged, position, self._folded_taps(ROWS, rows.start + h, taps))

        @contextmanager
        def each_pixel() -> Iterator[StagedRun]:
            split = self.schedule.split
            phases = (1 if split == 1 else k.minimum(split, columns.length), (strides[COLUMNS], args.phase_pitch))
            with each_row() as row, k.nest([row.source, row.destination], phases) as ((phase,), (first, staged)):
                cursors = (first, strides[COLUMNS] * split), (staged, args.reaches[2].pitch)
                with k.loop(columns.length - phase, *cursors, step=split) as (w, pixel, place):
                    yield StagedRun(pixel, place, (*row.position[:2], columns.start + phase + w), row.taps)

        elements = k.maximum(columns.length, 0) * channels if self.input.dense else tile.size(INNER)
        lane_stride = strides[COLUMNS if self.schedule.planar else INNER]
        self._copy(
            each_row if self.input.dense else each_pixel,
            elements // self.input.repeat,
            access.step_of(self.input.spacing, lane_stride, source.itemsize),
        )
        if self._watched is None:
            return None
        is_nan = self._watched.value < 0
        return is_nan if is_nan.lanes == 1 else k.any(is_nan)

    def start(self, tile: Place) -> Pointer:
        return self.buffer

    @contextmanager
    def entries(self, block: Block, kind: int) -> Iterator[tuple[Value, Iterator[Row]]]:
        number, offsets, *_ = self.args.entries[kind]
        with self.k.loop(number, (offsets, offsets.itemsize)) as (entry, offset):
            rows = list(self.schedule.bands[kind].uses(self.schedule.height))
            yield entry, map(Row, block.rows(offset[0], rows))

    def read(self, block: Block, row: Row) -> Value:
        return self.k.load(row.place.of(self.dtype) + self._distance, self.schedule.lanes)

    def _folded_taps(self, dim: int, output: Value, taps: Sequence[FoldedTap]) -> Sequence[FoldedTap]:
        """Each of `taps` with each tap of this output's window, if `dim` is folded."""
        k, fold, source = self.k, self.schedule.folded[dim - DEPTH], self.args.folded[dim - DEPTH]
        if fold is None or source is None:
            return taps
        found = []
        for number in range(fold.size):
            element, is_real = output * fold.stride - source.lead + number, None
            if fold.is_padded:
                element, is_real = k.clamp(element, 0, source.length - 1), element.to("uint64") < source.length
            offset = element * self.args.dims[dim].strides[self.input.array]
            for tap in taps:
                both = [each for each in (is_real, tap.is_real) if each is not None]
                found.append(
                    FoldedTap(
                        k.opaque(offset + tap.offset),
                        tree_reduce(operator.and_, both) if both else None,
                        tap.is_new and number >= fold.size - fold.stride,
                    )
                )
        return found

    def _uncover(self, lows: Sequence[Value], highs: Sequence[Value]) -> None:
        """The box is along D, H and W, and for `highs` also planes. Often only rows need filling."""
        k, args, (old_lows, old_highs) = self.k, self.args, self._written
        low = [new > old.value for new, old in zip(lows, old_lows, strict=True)]
        high = [new < old.value for new, old in zip(highs, old_highs, strict=True)]
        with k.either(tree_reduce(operator.or_, [low[0], low[2], high[0], *high[2:]])) as (everything, rows):
            with everything:
                fill_buffer(k, self.buffer, args.staged_bytes, self.fill)
            with rows, k.when(low[1] | high[1]):
                depth, (*_, slots, pitch) = args.reaches[:2]
                top, bottom = k.minimum(lows[1], slots) * pitch, k.maximum(highs[1], 0) * pitch
                levels = (highs[3], (args.pitches[0],)), (depth.slots, (depth.pitch,))
                with k.nest([self.buffer + args.origin], *levels) as (_, (first_row,)):
                    fill_buffer(k, first_row, top, self.fill)
                    fill_buffer(k, first_row + bottom, slots * pitch - bottom, self.fill)
        for old, new in zip([*old_lows, *old_highs], [*lows, *highs], strict=True):
            old.value = new

    def _copy(self, each_run: Callable[[], AbstractContextManager[StagedRun]], elements: Value, step: Operand) -> None:
        """All runs' whole vectors, then all their tails, so that no loop tests for an edge."""
        k, layout = self.k, self.input
        split, upsampling = (self.schedule.split, self.schedule.upsampling) if layout.dense else (1, 1)
        taken = layout.lanes * layout.group * split
        given = layout.lanes * layout.group * upsampling * layout.repeat
        size = self.buffer.itemsize
        whole = k.value(0)
        if taken > 1:
            whole = k.select(elements > _SHORT_RUN * taken, elements // taken * taken, 0)
            with k.when(whole > 0), each_run() as run:
                together = max(1, _UNROLLED_VECTORS * layout.lanes // max(taken, given))
                parts: list[tuple[Value | int, Value, int]] = [(0, whole, 1)]
                if together > 1:  # an unrolled loop, and then a plain one for the rest
                    bulk = whole // (together * taken) * (together * taken)
                    parts = [(0, bulk, together), (bulk, whole, 1)]
                for start, end, times in parts:
                    cursors = (
                        (run.source + start * step, step * taken * times),
                        (run.destination + start // taken * given * size, given * size * times),
                    )
                    with k.loop(end - start, *cursors, step=taken * times) as (done, read, written):
                        moved = []
                        for turn in range(times):
                            part = run._replace(
                                source=read + step * (turn * taken), destination=written.at(turn * given)
                            )
                            moved += self._move(part, step, done + start + turn * taken, None)
                        self._look_for_nans(moved)
                        self._prefetch(run._replace(source=read), taken * times)
        with k.loop(elements - whole, (whole, taken), step=taken) as (_, done):
            left = elements - done
            for first in range(0, taken, layout.lanes):  # computed here, the masks stay out of the loops over runs
                k.first_lanes(k.clamp(left - first, 0, layout.lanes), layout.lanes, self.dtype)
            with each_run() as run:
                destination = run.destination + done // taken * given * size
                part = run._replace(source=run.source + done * step, destination=destination)
                self._look_for_nans(self._move(part, step, done, left))
                self._prefetch(part, taken)

    def _prefetch(self, run: StagedRun, elements: int) -> None:
        if self._ahead is not None:
            for tap in filter(operator.attrgetter("is_new"), run.taps):
                for offset in range(0, elements * run.source.itemsize, LINE):
                    self.k.prefetch(run.source + tap.offset + self._ahead + offset)

    def _look_for_nans(self, vectors: Sequence[Value]) -> None:
        if self._watched is not None and self.watch is not None:
            self._watched.value = ones_where_nan(self._watched.value, list(map(self.watch, vectors)))

    def _move(self, run: StagedRun, step: Operand, done: Value, left: Value | None) -> list[Value]:
        """Stages the run's first vectors, and gives them as they were converted."""
        k, layout, lanes = self.k, self.input, self.input.lanes
        split, upsampling = (self.schedule.split, self.schedule.upsampling) if layout.dense else (1, 1)
        converted, vectors = [], []
        for first in range(0, lanes * layout.group * split, lanes):
            count = None if left is None else k.clamp(left - first, 0, lanes)
            where = (*run.position[:2], run.position[2] + done + first) if layout.dense else run.position
            places = [run.source + tap.offset + step * first for tap in run.taps]
            taps = [self.convert(loaded, where) for loaded in access.load_each(k, places, lanes, count, step)]
            vector = (
                taps[0] if self.fold is None or len(taps) == 1 else self.fold(taps, [tap.is_real for tap in run.taps])
            )
            converted.append(vector)
            if count is not None and layout.dense:
                vector = k.select(k.first_lanes(count, lanes, self.dtype), vector, self.fill)
            vectors.append(vector)
        filler = k.value(self.fill, self.dtype, lanes)
        for phase in range(split):
            picks = _arrangement(lanes, layout.group, split, phase, upsampling, layout.repeat)
            for first in range(0, len(picks), lanes):
                if split == 1 and len(picks) == lanes:
                    vector = vectors[0]
                else:
                    vector = k.shuffle([*vectors, filler], picks[first : first + lanes])
                # A dense row's last vector runs over into padding, with `fill`; a pixel's would hit its neighbour.
                count = None if left is None or layout.dense else k.clamp(left * layout.repeat - first, 0, lanes)
                access.store(k, (run.destination + self.args.phase_pitch * phase).at(first), vector, count)
        return converted


def _arrangement(lanes: int, group: int, split: int, phase: int, upsampling: int, repeat: int) -> list[int]:
    """For each staged element of one phase, the loaded element that it is, or one past them all for `fill`."""
    picks: list[int] = []
    for pixel in range(phase, lanes * split, split):
        picks += [pixel * group + channel for channel in range(group) for _ in range(repeat)]
        picks += [lanes * group * split] * (group * (upsampling - 1))
    return picks
