"""One launch of the filter kernel: the size of its tiles, and its steps as tables."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np

from slidewin._core import FLOATS, ITEMSIZE, DType, Loop, Shape, Window, borders, ceil_div, round_up
from slidewin._core.dtypes import wrapped
from slidewin._core.window import integers
from slidewin._cpu.filters.arithmetic import Arithmetic, Floats, as_elements
from slidewin._cpu.filters.geometry import DESTINATION, SOURCE, Dimension, FilterGeometry
from slidewin._cpu.filters.kernel import filter_tiles
from slidewin._cpu.filters.schedule import (
    ROWS_AHEAD,
    Counted,
    FilterArguments,
    FilterSchedule,
    RowCopy,
    RunningSum,
    Staged,
    StepRow,
)
from slidewin._cpu.filters.steps import TileStep, running_rows, shortcuts_for, steps_for
from slidewin._cpu.jit import LINE, KernelPlan, Target
from slidewin._cpu.jit.frame import Numbers
from slidewin._cpu.jit.values import BITS
from slidewin._cpu.loops.grid import Dim, Grid
from slidewin._cpu.reducers.partial import whole_of
from slidewin._cpu.reducers.sums import RoundedMean
from slidewin._ops.filter import Pass

_BLOCK_VECTORS = 4
_WEIGHTED_BLOCK_VECTORS = 8
"""So many sums side by side hide the latency of a multiply-add."""
_LEAST_RUNNING_TASKS = 8
_WORK_PER_START = 3
"""A running sum that passes to another thread starts afresh. A task outweighs that by so much, given enough work."""

# These costs were measured on Zen 3.
_CYCLES_PER_STAGED_VECTOR = 2.0
_CYCLES_PER_WRITTEN_VECTOR = 1.5
_CYCLES_PER_MEMORY_BYTE = 0.1
_CYCLES_PER_ROW = 15
_CYCLES_PER_CUT_ROW = 120
"""A row that tiles cut starts a new stream from memory."""
_CYCLES_PER_TILE = 200
_SLOWDOWNS = (28 << 10, 0.95), (256 << 10, 1.0), (1 << 20, 1.15), (2 << 20, 1.4), (math.inf, 2.0)
"""A tile that takes up to so much scratch is so much slower. That keeps most tiles within 256 KiB."""
_NEAR_BYTES = 24 << 10
_FAR_TAP_SLOWDOWN = 1.6
"""The last step is so much slower if the rows that it joins take more than `_NEAR_BYTES`."""
_SHARED_FROM_CYCLES = 50_000
_IDLE_TILES = 3
"""A launch that is long enough to be shared loses about so many tiles' time while the threads finish."""


class FilterPlan:
    def __init__(
        self, target: Target, geometry: FilterGeometry, arithmetic: Arithmetic, passes: Sequence[Pass]
    ) -> None:
        assert geometry.is_dense(DESTINATION, ITEMSIZE[arithmetic.result])
        self._target, self._geometry, self._arithmetic = target, geometry, arithmetic
        self._itemsize = BITS[arithmetic.reducer.compute] // 8
        vector = max(2, target.vector_bytes // self._itemsize)
        self._channels = geometry.channels.extent
        self._shortcuts = shortcuts_for(arithmetic, self._channels, vector)
        self._running_rows = running_rows(geometry, passes, arithmetic)
        self._steps = steps_for(geometry, passes, arithmetic, self._shortcuts, self._running_rows)
        self._outputs = tuple([each.axis.outputs for each in geometry.dimensions])
        *above, along_row = [each.axis.size - 1 for each in geometry.dimensions]
        self._halo = *above, max(along_row, *[step.halo[-1] for step in self._steps])
        self._largest = self._outputs
        if self._running_rows:
            outer = len(self._outputs) - 2
            self._halo, self._largest = (*[0] * outer, 0, self._halo[-1]), (*[1] * outer, *self._outputs[outer:])
        self._buffers = 1 + max([step.destination for step in self._steps])
        self._vectors = _BLOCK_VECTORS if arithmetic.method in ("combine", "heights") else _WEIGHTED_BLOCK_VECTORS
        if self._outputs[-1] * self._channels <= 2 * vector:
            self._vectors = 1
        self._lanes = vector * self._vectors
        self._block_bytes = self._lanes * self._itemsize
        self.cycles, self._sizes = self._search()

    # The tile

    def _search(self) -> tuple[float, Shape]:
        """Doubles whichever side gains most, and keeps the best tile on the way."""
        sizes = self._evened((1,) * len(self._outputs))
        best, misses = (self._slowed(self._cycles_of(sizes), sizes), sizes), 0
        while misses < 2 and sizes != self._largest:
            grown = [self._doubled(sizes, number) for number, size in enumerate(sizes) if size < self._largest[number]]
            cycles, sizes = min([(self._cycles_of(each), each) for each in grown])
            candidate = self._slowed(cycles, sizes), sizes
            misses = misses + 1 if candidate >= best and self._scratch_of(sizes) > _SLOWDOWNS[1][0] else 0
            best = min(best, candidate)
        return best

    def _doubled(self, sizes: Shape, number: int) -> Shape:
        """A side that is short beside its halo catches up at once."""
        size = max(2 * sizes[number], self._halo[number] // 2)
        doubled = self._evened((*sizes[:number], size, *sizes[number + 1 :]))
        return doubled if doubled != sizes else self._evened((*sizes[:number], 2 * size, *sizes[number + 1 :]))

    def _evened(self, sizes: Shape) -> Shape:
        """Returns sizes for no more tiles than these give, all about as large, with rows of whole blocks."""
        *outer, row = [ceil_div(count, ceil_div(count, size)) for count, size in zip(self._outputs, sizes, strict=True)]
        return *outer, min(self._outputs[-1], round_up(row, self._lanes // math.gcd(self._lanes, self._channels)))

    def _blocks(self, pixels: int) -> int:
        return ceil_div(pixels * self._channels, self._lanes)

    def _slots(self, sizes: Shape) -> list[int]:
        """Returns the sizes of a staged tile. Odd ones spread the taps of a window over the sets of the cache."""
        slots = [size + halo for size, halo in zip(sizes, self._halo, strict=True)]
        for number in range(1, len(slots) - 1):
            if any(self._halo[:number]) and slots[number] > 1:
                slots[number] |= 1
        return slots

    def _pitches(self, slots: Sequence[int]) -> list[int]:
        """Returns the bytes of a buffer, and then the pitch along each dimension."""
        blocks = self._blocks(slots[-1])
        if any(self._halo[:-1]):
            blocks |= 1
        pitches = [blocks * self._block_bytes, self._channels * self._itemsize]
        for count in reversed(slots[:-1]):
            pitches.insert(0, pitches[0] * count)
        return [pitches[0] + self._block_bytes, *pitches[1:]]  # a row's last block reads on into the next

    def _scratch_of(self, sizes: Shape) -> int:
        pitches = self._pitches(self._slots(sizes))
        return self._buffers * pitches[0] + (2 * pitches[-2] if self._running_rows else 0)

    def _tiles(self, sizes: Shape) -> int:
        return math.prod(map(ceil_div, self._outputs, sizes))

    def _cycles_of(self, sizes: Shape) -> float:
        def vectors(halo: Shape) -> int:
            *rows, pixels = [size + extra for size, extra in zip(sizes, halo, strict=True)]
            return math.prod(rows) * self._blocks(pixels) * self._vectors

        slots, (*earlier, last) = self._slots(sizes), self._steps
        rows = math.prod(slots[:-1]) + math.prod(sizes[:-1])
        per_row = _CYCLES_PER_ROW if sizes[-1] == self._outputs[-1] else _CYCLES_PER_CUT_ROW
        cycles: float = _CYCLES_PER_TILE + rows * per_row
        cycles += vectors(self._halo) * _CYCLES_PER_STAGED_VECTOR * (2 if self._running_rows else 1)
        cycles += sum([vectors(step.halo) * step.cycles for step in earlier])
        is_far = self._rows_of_last_step * self._blocks(slots[-1]) * self._block_bytes > _NEAR_BYTES
        cycles += vectors(last.halo) * (_CYCLES_PER_WRITTEN_VECTOR + last.cycles * (_FAR_TAP_SLOWDOWN if is_far else 1))
        moved = math.prod(slots) * ITEMSIZE[self._arithmetic.source]
        moved += math.prod(sizes) * ITEMSIZE[self._arithmetic.result]
        return self._tiles(sizes) * (cycles + moved * self._channels * _CYCLES_PER_MEMORY_BYTE)

    @cached_property
    def _rows_of_last_step(self) -> int:
        """The last step joins so many rows. A single one counts as none, since it is read in order."""
        rows = math.prod((self._steps[-1].taps.offsets[:, :-1].max(axis=0) + 1).tolist())
        return rows if rows > 1 else 0

    def _slowed(self, cycles: float, sizes: Shape) -> float:
        scratch = self._scratch_of(sizes)
        slowdown = next(factor for most, factor in _SLOWDOWNS if scratch <= most)
        idle_share = _IDLE_TILES / self._tiles(sizes) if cycles > _SHARED_FROM_CYCLES else 0
        return cycles * slowdown * (1 + idle_share)

    # The arguments

    def kernel_plan(self, whole: Window) -> KernelPlan:
        """The `whole` window also has the axes that earlier launches have summed."""
        arithmetic, dimensions = self._arithmetic, self._geometry.dimensions
        slots = self._slots(self._sizes)
        buffer_bytes, *pitches = self._pitches(slots)
        grid = self._grid(slots)
        taps = [step.taps for step in self._steps]
        offsets = np.concatenate([each.buffers * buffer_bytes + each.offsets @ integers(pitches) for each in taps])
        values = np.concatenate([np.zeros(0), *[each.values for each in taps if each.values is not None]])
        firsts = accumulate([len(each.buffers) for each in taps], initial=0)
        rows = [self._row_of(*each, buffer_bytes, pitches) for each in zip(self._steps, firsts, strict=False)]
        row_table = round_up(self._scratch_of(self._sizes), LINE)
        numbers = arithmetic.completion.numbers if arithmetic.completion else ()
        arguments: FilterArguments[int, Numbers] = FilterArguments(
            grid=grid,
            staged=tuple(map(_staged, dimensions, grid.dims, slots, pitches)),
            channels=self._channels,
            channel_stride=self._geometry.channels.strides[SOURCE],
            row_table=row_table,
            running=RunningSum(self._running_rows, self._buffers * buffer_bytes) if self._running_rows else None,
            constant=as_elements([0 if arithmetic.constant is None else arithmetic.constant], arithmetic.constant_type),
            constant_terms=0 if arithmetic.constant is None else arithmetic.constant_terms,
            step_count=len(rows),
            steps=integers(rows),
            offsets=offsets.astype(np.int64),
            values=self._in_arithmetic(values),
            exact_values=values,
            lookahead=sum([(axis.size - 1 - axis.before) * strides[SOURCE] for axis, _, strides, _ in dimensions]),
            counted=tuple([_counted(each, whole) for each in dimensions]) if arithmetic.counts_inside else None,
            numbers=np.array([arithmetic.parameter, *numbers], np.float64),
        )
        listed = math.prod(slots[:-1]) * (2 if self._running_rows else 1) + self._running_rows
        scratch = row_table + 8 * len(RowCopy._fields) * (listed + ROWS_AHEAD)
        return KernelPlan(self._target, filter_tiles, self._schedule(), arguments, scratch, grid.tasks, self.cycles)

    def _grid(self, slots: Sequence[int]) -> Grid[int]:
        loops = [Loop(each.axis.outputs, each.strides) for each in self._geometry.dimensions]
        grid = Grid.of(list(map(Dim.cut, loops, self._sizes)), self.cycles)
        if not self._running_rows:
            return grid
        start = self._running_rows * self._blocks(slots[-1]) * self._vectors * _CYCLES_PER_STAGED_VECTOR
        most_tasks = max(_LEAST_RUNNING_TASKS, int(self.cycles / start / _WORK_PER_START))
        return grid._replace(tasks=min(grid.tasks, most_tasks))

    def _row_of(self, step: TileStep, first_tap: int, buffer_bytes: int, pitches: Sequence[int]) -> list[int]:
        """The innermost loop runs along the window, so that its taps stay in the nearest cache."""
        *counts, pixels = [size + halo for size, halo in zip(self._sizes, step.halo, strict=True)]
        loops = [*zip(counts, pitches, strict=False), (self._blocks(pixels), self._block_bytes)]
        if step.scans_row:
            loops[-1:] = self._along_row(pixels)
        else:
            loops = [(1, 0), *loops[: step.along], *loops[step.along + 1 :], loops[step.along]]
        tolerance = step.taps.tolerance(self._arithmetic.source) if self._arithmetic.method == "checked" else 0.0
        row = StepRow(
            first_tap=first_tap,
            twins=step.taps.twins,
            sums=step.taps.sums,
            differences=step.taps.differences,
            singles=step.taps.singles,
            subtracts=int(step.taps.subtracts),
            destination=step.destination * buffer_bytes,
            scan=step.scan,
            scans_row=int(step.scans_row),
            divisor=step.divisor,
            tolerance_bits=int(np.float64(tolerance).view(np.int64)),
        )
        return [*row, *[number for loop in loops for number in loop]]

    def _along_row(self, pixels: int) -> list[tuple[int, int]]:
        """Prefix sums go through a row in order. Otherwise each vector of a stretch of pixels has a scan of its own."""
        lanes, channels = self._shortcuts.scan_lanes, self._channels
        vector_bytes = lanes * self._itemsize
        if self._shortcuts.prefix_channels:
            return [(1, 0), (ceil_div(pixels * channels, lanes), vector_bytes)]
        return [(channels, vector_bytes), (ceil_div(pixels, lanes), channels * vector_bytes)]

    def _in_arithmetic(self, values: Floats) -> Numbers:
        """Heights beside integers wrap round, as they do in SciPy."""
        if not len(values):
            return values
        compute: DType = self._arithmetic.reducer.compute  # type: ignore[assignment]
        if compute in FLOATS:
            return as_elements(values, compute)
        return as_elements([wrapped(int(value), compute) for value in np.nan_to_num(values).tolist()], compute)

    def _schedule(self) -> FilterSchedule:
        arithmetic, geometry, completion = self._arithmetic, self._geometry, self._arithmetic.completion
        itemsize, divisor = ITEMSIZE[arithmetic.source], arithmetic.divisor
        return FilterSchedule(
            reducer=arithmetic.reducer,
            method=arithmetic.method,
            source=arithmetic.source,
            result=arithmetic.result,
            constant_type=arithmetic.constant_type,
            lanes=self._lanes,
            shortcuts=self._shortcuts,
            pixel=geometry.pixel(itemsize),
            is_dense=geometry.is_dense(SOURCE, itemsize),
            has_dense_pixels=geometry.channels.strides[SOURCE] == itemsize,
            completion=None if completion is None else (completion.count_type, completion.formula),
            rounds_passes=arithmetic.rounds_passes,
            needs_no_correction=isinstance(whole_of(arithmetic.reducer), RoundedMean) and divisor % 2 == 1,
        )


def _staged(dimension: Dimension, dim: Dim[int], slots: int, pitch: int) -> Staged[int, Numbers]:
    axis = dimension.axis
    end = (dim.tiles - 1) * dim.size + max(slots, dim.size + axis.size - 1)
    runs = borders.runs(-axis.before, end - axis.before, axis.length, dimension.mode)
    runs[:, :2] += axis.before
    return Staged(slots, pitch, len(runs), runs)


def _counted(dimension: Dimension, whole: Window) -> Counted[int]:
    axis = dimension.axis if dimension.dim is None else whole.axis_along(dimension.dim)
    return Counted(axis.length, axis.before, axis.size)
