"""Plans `spread`: the windows that each place meets, the tiles, and their rows in scratch."""

from __future__ import annotations

import math
import operator
from functools import cached_property
from typing import Literal

import numpy as np

from slidewin._core import (
    ITEMSIZE,
    Axis,
    DType,
    Loop,
    arithmetic_type,
    ceil_div,
    maximum,
    minimum,
    opaque,
    pinned,
    round_up,
    select,
)
from slidewin._core.window import Integers, counting
from slidewin._cpu.jit import KernelPlan, Target, access
from slidewin._cpu.jit.frame import Numbers
from slidewin._cpu.loops.grid import Dim, Grid
from slidewin._cpu.loops.problem import Problem, fitted_lanes
from slidewin._cpu.window.pool.boxes import divisor_factors, factors_along
from slidewin._cpu.window.pool.spread import Meetings, Rows, SpreadArguments, SpreadSchedule, spread
from slidewin._ops.pool import Pool, TapCounting

_MOST_SHARING = 9
"""Each window that a place meets keeps a pointer and a digit in registers."""
_LONGEST_AXIS = 1 << 14
"""The tables grow with each axis."""
_MOST_ROW_ELEMENTS = 1 << 16
"""Scratch holds whole rows: a short one, a ring of up to 16 wide ones, and as many again for an argmax."""
_ROW_ELEMENTS = 1024
"""Channels are cut, and short rows go in batches, so that about so many elements pass through a stage at a time."""
_LEAST_CHANNELS = 64
"""Fewer would make runs too short to stream from memory."""
_MOST_BATCH = 16
_TILE_ELEMENTS = 1 << 15
_LEAST_ROWS_PER_HALO = 8

# These cycles were measured with AVX-512. They are for each vector of a stage, each of its terms, and each row.
_PER_VECTOR, _PER_TERM, _PER_LAST_TERM, _PER_ROW = 3.5, 3.5, 1.75, 4.0
_LONG_ROW_SLOWDOWN = 1.5
"""A row of more than twice `_ROW_ELEMENTS` outgrows the first-level cache, or is read in short runs of channels."""
_BYTES_PER_CYCLE = 12
_NO_DIGIT = 2**31
"""No argmax of 8 or 16 bits comes near this."""

Columns = Literal["shifted", "pixels", "broadcast"]
"""The stage along W takes one of these forms.

    shifted     the stride is 1, so a whole row is one place, and each tap reads the short row at an offset
    pixels      a place is a pixel, and lanes are its channels
    broadcast   a place is a vector of pixels, to all of which each window offers its gradient
"""


class SpreadPlan:
    """Only a plan that `is_possible` gives a kernel."""

    def __init__(self, target: Target, problem: Problem, op: Pool) -> None:
        self._target, self._problem, self._op = target, problem, op
        self._compute = arithmetic_type(op.dtype)
        self._axes = depth, rows, columns = [slide.axis for slide in problem.three_slides()]
        self._form: Columns = "broadcast" if problem.planar else "pixels"
        if op.argmax and columns.stride == 1 and not columns.adaptive:
            self._form = "shifted"
        run = problem.inner.extent * (1 if self._form == "pixels" else columns.length)
        self._lanes = lanes = fitted_lanes(target.vector_bytes, ITEMSIZE[self._compute], run)
        along_row = columns.size if self._form == "shifted" else _sharing(columns, lanes if problem.planar else 1)
        self._sharing = _sharing(depth, 1), _sharing(rows, 1), along_row

    @property
    def is_possible(self) -> bool:
        slides, op = self._problem.three_slides(), self._op
        if any(
            [
                axis.dilation > 1 or axis.length > _LONGEST_AXIS or min(axis.before, axis.after) < 0
                for axis in self._axes
            ]
        ):
            return False
        if any([count > _MOST_SHARING for count in self._sharing]) or self._widest_row() > _MOST_ROW_ELEMENTS:
            return False
        if op.argmax is None:
            return self._problem.planar
        steps = self._axes[1].size * self._axes[2].size, self._axes[2].size, 1
        is_row_major = all(
            [each.axis.size == 1 or each.tap_step == step for each, step in zip(slides, steps, strict=True)]
        )
        return op.argmax != "int64" and is_row_major

    @cached_property
    def cycles(self) -> float:
        """Returns the time of computing, without that of memory."""
        (depth, rows, columns), channels = self._axes, self._problem.inner.extent
        short, wide = (ceil_div(width * channels, self._lanes) for width in (columns.outputs, columns.length))
        spread = columns.length * ceil_div(channels, self._lanes) if self._form == "pixels" else wide
        first = short * (_PER_VECTOR + _PER_TERM * self._sharing[0]) + _PER_ROW
        second = spread * (_PER_VECTOR + _PER_TERM * self._sharing[2]) + _PER_ROW
        last = wide * (_PER_VECTOR + _PER_LAST_TERM * self._sharing[1]) + _PER_ROW
        slices = self._problem.planes // channels * depth.length
        slowdown = select(columns.length * channels > 2 * _ROW_ELEMENTS, _LONG_ROW_SLOWDOWN, 1.0)
        return slices * (rows.outputs * (first + second) + rows.length * last) * slowdown

    def kernel_plan(self) -> KernelPlan:
        lanes, (depth, rows, columns) = self._lanes, self._axes
        channels, sharing = self._channels_of_a_tile(), pinned(self._sharing)
        width = columns.length * channels
        places, place_size = {
            "shifted": (1, width),
            "pixels": (columns.length, channels),
            "broadcast": (ceil_div(columns.length, lanes), lanes),
        }[self._form]

        lead = round_up((columns.size - 1) * channels, lanes) if self._form == "shifted" else 0
        size, batch = ITEMSIZE[self._compute], maximum(1, minimum(_MOST_BATCH, _ROW_ELEMENTS // width))
        read = self._widest_row() if self._form == "shifted" else columns.outputs * channels
        short = Rows(lead * size, (lead + round_up(read, lanes) + lanes) * size)
        wide = Rows(batch * short.pitch, (round_up(width, lanes) + lanes) * size)
        ring = _power_of_two_from(batch + sharing[1] - 1)
        gradient_bytes = wide.start + ring * wide.pitch

        column_step, row_step = _transposing_steps(columns.size)
        slice_taps, column_span = rows.size * columns.size, rows.size * row_step
        source_rows, row_digits = self._meetings(rows, sharing[1], row_step, never=_NO_DIGIT)
        meetings = (
            self._meetings(depth, sharing[0], slice_taps, never=_NO_DIGIT),
            Meetings(_in_ring(source_rows, ring, wide), row_digits),
            self._meetings_along_row(channels * size, sharing[2], column_step, never=column_span),
        )
        grid, cycles = self._grid(channels)
        arguments: SpreadArguments[int, Numbers] = SpreadArguments(
            grid=grid,
            meetings=meetings,
            first_rows=_every(source_rows, sharing[1]),
            end_rows=_windows_begun(rows),
            divisors=None if self._op.argmax else self._divisors(),
            slice_taps=slice_taps,
            column_step=column_step,
            column_span=column_span,
            source_width=columns.outputs,
            places=places,
            place_bytes=place_size * size,
            batch=batch,
            short=short,
            wide=wide,
            ring_mask=ring - 1,
            to_digits=gradient_bytes,
        )
        scratch = gradient_bytes * (2 if self._op.argmax else 1)
        return KernelPlan(self._target, spread, self._schedule(channels), arguments, scratch, grid.tasks, cycles)

    def _widest_row(self) -> int:
        """Returns the elements of a row in scratch. A shifted row is also read beyond its last window."""
        columns = self._axes[2]
        return maximum(columns.outputs, columns.before + columns.length) * self._channels_of_a_tile()

    def _channels_of_a_tile(self) -> int:
        channels = self._problem.inner.extent
        wanted = maximum(_LEAST_CHANNELS, _ROW_ELEMENTS // self._axes[2].length)
        return minimum(channels, round_up(ceil_div(channels, maximum(1, channels // wanted)), self._lanes))

    def _grid(self, channels: int) -> tuple[Grid[int], float]:
        """The kernel finds its own way along the window's axes, which therefore have no advances."""
        problem, (_, rows, columns) = self._problem, self._axes
        least = _LEAST_ROWS_PER_HALO * (self._sharing[1] - 1) * ceil_div(rows.length, rows.outputs)
        height = maximum(least, ceil_div(_TILE_ELEMENTS, columns.length * channels))
        sizes = 1, ceil_div(rows.length, maximum(1, rows.length // height)), columns.length
        dims = [Dim.cut(loop) for loop in [problem.unit_loop()] * (2 - len(problem.outer)) + list(problem.outer)]
        for slide, size in zip(problem.three_slides(), sizes, strict=True):
            dim = Dim.cut(Loop(slide.axis.length, slide.strides), size)
            dims.append(dim._replace(advances=(0,) * len(slide.strides)))
        dims.append(Dim.cut(problem.inner, channels))
        written = problem.planes * math.prod([axis.length for axis in self._axes]) * ITEMSIZE[self._op.dtype]
        cycles = self.cycles + written / _BYTES_PER_CYCLE
        return Grid.of(dims, cycles, self._target.threads), cycles

    def _meetings(self, axis: Axis, sharing: int, step: int, never: int, span: int = 1) -> Meetings[Numbers]:
        """An average has no digits but 0 and 1."""
        return Meetings(*_meetings_along(axis, sharing, span, *((step, never) if self._op.argmax else (0, 1))))

    def _meetings_along_row(self, pitch: int, sharing: int, step: int, never: int) -> Meetings[Numbers]:
        columns = self._axes[2]
        if self._form == "shifted":
            return Meetings([(columns.before - tap) * pitch for tap in range(sharing)], _digits(sharing, step))
        windows, digits = self._meetings(columns, sharing, step, never, self._lanes if self._form == "broadcast" else 1)
        return Meetings(_scaled(windows, pitch), digits)

    def _divisors(self) -> tuple[Numbers, ...]:
        factors = zip(self._axes, divisor_factors(self._op), strict=True)
        return tuple([_padded_factors(axis, factor, self._lanes, self._compute) for axis, factor in factors])

    def _schedule(self, channels: int) -> SpreadSchedule:
        problem, inner = self._problem, self._problem.inner
        pixel_strides = problem.three_slides()[2].strides
        lane_strides = pixel_strides if problem.planar else inner.strides
        spacings = map(access.spacing_of, lane_strides, [ITEMSIZE[dtype] for dtype in problem.dtypes])
        has_no_gaps = all([pixel == channels * lane for pixel, lane in zip(pixel_strides, lane_strides, strict=True)])
        return SpreadSchedule(
            dtypes=problem.dtypes,
            spacings=tuple(spacings),
            lanes=self._lanes,
            sharing=pinned(self._sharing),
            planar=problem.planar,
            has_dense_rows=has_no_gaps and bool(channels == inner.extent),
            broadcasts=self._form == "broadcast",
        )


def _transposing_steps(width: int) -> tuple[int, int]:
    """A slice's taps are numbered by rows, but the stage along W needs the column as their leading digit.

    One multiplication that wraps round at 2³² does that. With a width of 3, the first step is 1,431,655,766, and three
    of those are 2³² + 2. So the tap in row r and column c becomes c * 1,431,655,766 + 2 r, and the second step is 2.
    A window has fewer than 2¹⁵ taps, so the rows of one column never reach the next.
    """
    column_step = 2**32 // width + 1
    return column_step, column_step * width - 2**32


def _sharing(axis: Axis, span: int) -> int:
    """Returns the most windows that meet so many neighbouring inputs."""
    if axis.adaptive:
        return minimum(axis.outputs, ceil_div(span * axis.outputs, axis.length) + 1)
    return minimum(axis.outputs, ceil_div(span + axis.size - 1, axis.stride))


@opaque
def _meetings_along(axis: Axis, sharing: int, span: int, step: int, never: int) -> tuple[Integers, Numbers]:
    """Returns the windows of each place of `span` inputs, and for each input a digit: its tap's, or `never`."""
    outputs = counting(axis.outputs)
    starts, (first_real, real) = axis.starts(outputs), axis.real_taps(outputs)
    ends = starts + first_real + real
    inputs = counting(round_up(axis.length, span)).reshape(-1, 1, span)
    firsts = np.searchsorted(np.maximum.accumulate(ends), inputs[:, :, :1], side="right")
    wanted = firsts + counting(sharing)[:, None]
    windows = np.minimum(wanted, axis.outputs - 1)
    holds = (wanted == windows) & (starts[windows] <= inputs) & (inputs < ends[windows])
    digits = np.where(holds, (inputs - starts[windows]) * step, never)
    return np.where(holds.any(axis=2, keepdims=True), windows, windows[:, :1]).ravel(), digits.astype(np.uint32).ravel()


@opaque
def _windows_begun(axis: Axis) -> Integers:
    """Returns how many windows begin no later than each input, and than the place after the last."""
    return np.searchsorted(axis.starts(counting(axis.outputs)), counting(axis.length + 1), "right").astype(np.int64)


@opaque
def _in_ring(rows: Numbers, ring: int, wide: Rows[int]) -> Integers:
    return wide.start + np.mod(rows, ring) * wide.pitch


@opaque
def _every(entries: Numbers, step: int) -> Numbers:
    return entries[::step]


@opaque
def _digits(taps: int, step: int) -> Numbers:
    return (counting(taps) * step).astype(np.uint32)


@opaque
def _padded_factors(axis: Axis, factor: TapCounting | int, lanes: int, dtype: DType) -> Numbers:
    return np.append(factors_along(axis, factor), [1] * lanes).astype(dtype)


_scaled = opaque(operator.mul)


@opaque
def _power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()
