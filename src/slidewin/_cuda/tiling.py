"""The register-tiled kernels follow a schedule that is worked out here, before compiling.

A thread owns a tile of *targets*, some rows by some columns by a vector of channels, and reads each *source* under it
once. Forward, the targets are outputs and the sources are inputs; backward it is the other way round. Either way the
kernel receives tables that say which tap joins which source to which target, so that it holds no index arithmetic.
Taps beyond those that are unrolled take further *rounds* of a run-time loop.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl

from slidewin._core import ITEMSIZE, Axis, Shape, ceil_div
from slidewin._cuda.geometry import CHANNEL, DEPTH, HEIGHT, WIDTH, Operands, WindowGeometry, present
from slidewin._cuda.lanes import Lanes
from slidewin._cuda.launch import (
    ACCESS_BYTES,
    WARP,
    Integer,
    element_strides,
    fixed,
    next_power_of_two,
)
from slidewin._cuda.schedule import Schedule

MAX_UNROLLED = 49
MAX_UNROLLED_AXIS = 32
"""A round unrolls so many taps in all and along one axis, since compile time grows with the square of the code."""
MAX_PHASES = 4
"""A backward tile can hold the pattern of taps of a stride up to this."""
SMALL_WINDOW = 25
BACKWARD_REGISTERS = 128
"""The gradients of windows with up to so many taps are held to these, which leave 16 warps on a multiprocessor."""
SECTOR_BYTES = 32
ENOUGH_THREADS = 132 * 8 * WARP
"""These are eight warps on each multiprocessor of an H100. Smaller problems get smaller tiles."""


class AxisTiling(NamedTuple):
    """Along one axis, tile i has its sources around (i * step + origin + round * jump) / divisor, if that is whole."""

    tile: tl.constexpr
    step: tl.constexpr
    origin: int
    first_round: Integer
    end_round: Integer
    taps: tl.constexpr
    jump: tl.constexpr
    divisor: tl.constexpr


class Patch(NamedTuple):
    """A patch lies around a corner. Its `rows` are (depth, height) offsets, each read as `runs` of (column, count).

    Runs lie in blocks of `alignment` columns. A row that `is_contiguous` is written as one run.
    """

    lengths: Shape
    rows: tuple[tuple[tl.constexpr, ...], ...]
    runs: tuple[tuple[tl.constexpr, ...], ...]
    alignment: tl.constexpr
    vector: tl.constexpr
    is_contiguous: bool = False


class RegisterTiling(NamedTuple):
    """`row_taps[source row][target row]` is a row of the window, `column_sources[target column][tap]` is one of
    the columns that a source row's runs hold, and either is -1 where there is none."""

    axes: tuple[AxisTiling, ...]
    source: Patch
    target: Patch
    row_taps: tuple[tuple[tl.constexpr, ...], ...]
    column_sources: tuple[tuple[tl.constexpr, ...], ...]


class TileGrid(NamedTuple):
    """These tiles cover a problem: `counts` along each window axis, of `vector` channels each."""

    tiling: RegisterTiling
    counts: Shape
    vector: int
    lanes: Lanes
    reach: int


def unrolled_taps(axes: Sequence[Axis], backward: bool) -> Shape:
    """Returns how many taps of each axis a round covers. That divides the axis's size, so that no tap needs a test."""
    taps, budget = [], MAX_UNROLLED
    for axis in reversed(axes):
        choices = [count for count in range(1, min(budget, MAX_UNROLLED_AXIS) + 1) if axis.size % count == 0]
        if backward:
            in_phase = [count for count in choices if count == axis.size or count * axis.dilation % axis.stride == 0]
            choices = in_phase if in_phase and axis.stride <= MAX_PHASES else [1]
        taps.append(choices[-1])
        budget //= choices[-1]
    return tuple(reversed(taps))


def _phases(axis: Axis, taps: int, backward: bool) -> int:
    """Returns how many targets pass before the pattern of taps repeats, or 0 if each thread must test for itself."""
    if not backward or axis.stride == 1:
        return 1
    repeats = taps == axis.size or taps * axis.dilation % axis.stride == 0
    return axis.stride if repeats and axis.stride <= MAX_PHASES else 0


def _useful_rounds(axis: Axis, taps: int) -> tuple[int, int]:
    """Returns the range of rounds with a tap that some output has inside the input."""
    first = max(0, ceil_div(axis.before - (axis.outputs - 1) * axis.stride, axis.dilation))
    end = min(axis.size, ceil_div(axis.before + axis.length, axis.dilation))
    return first // taps, ceil_div(end, taps)


def _axis_tiling(
    axis: Axis, tile: int, taps: int, backward: bool, alignment: int
) -> tuple[AxisTiling, list[list[int | None]], int]:
    """Returns an axis's tiling, each target's source offset for each tap, and the alignment that the sources keep."""
    rounds, stride, dilation = axis.size // taps, axis.stride, axis.dilation
    jump = taps * dilation if rounds > 1 else 0
    offsets: list[list[int | None]]
    if not backward:
        step, divisor = tile * stride, 1
        alignment = math.gcd(alignment, step, jump)
        phase = -axis.before % alignment
        origin = -axis.before - phase
        offsets = [[phase + target * stride + tap * dilation for tap in range(taps)] for target in range(tile)]
    elif _phases(axis, taps, backward):
        step, jump, divisor = tile // stride, -jump // stride, 1
        alignment = math.gcd(alignment, step, jump)
        origin, phase = divmod(axis.before, stride * alignment)
        origin *= alignment
        distances = [[phase + target - tap * dilation for tap in range(taps)] for target in range(tile)]
        offsets = [[None if distance % stride else distance // stride for distance in row] for row in distances]
    else:  # one target and one tap a round, which the kernel tests against the stride
        step, jump, divisor = 1, -jump, stride
        origin, alignment, offsets = axis.before, 1, [[0]]
    first_round, end_round = fixed((0, 1)) if rounds == 1 else _useful_rounds(axis, taps)
    along = AxisTiling(
        tile=fixed(tile),
        step=fixed(step),
        origin=origin,
        first_round=first_round,
        end_round=end_round,
        taps=fixed(taps),
        jump=fixed(jump),
        divisor=fixed(divisor),
    )
    return along, offsets, alignment


def _runs(columns: Sequence[int], alignment: int) -> tuple[tuple[int, int], ...]:
    """Returns the narrowest aligned access that covers the wanted columns of each aligned block."""
    runs = []
    for _, group in itertools.groupby(columns, lambda column: column // alignment):
        wanted = list(group)
        count = 1 << (wanted[0] ^ wanted[-1]).bit_length()
        runs.append((wanted[0] // count * count, count))
    return tuple(runs)


def patch(lengths: Shape, offsets: Sequence[Sequence[int]], alignment: int, vector: int) -> Patch:
    """Returns the patch that holds every combination of the three axes' `offsets`, its rows in the order given."""
    rows = tuple(itertools.product(*offsets[:WIDTH]))
    return Patch(lengths[:3], *fixed((rows, _runs(offsets[WIDTH], alignment), alignment, vector)))


def _tile(geometry: WindowGeometry, taps: Shape, backward: bool, run: int, budget: int) -> Shape:
    """Returns the shape of a tile with about `budget` targets, whose columns can be moved `run` at a time."""
    phases = [_phases(axis, count, backward) for axis, count in zip(geometry.axes, taps, strict=True)]
    extents = geometry.in_shape if backward else geometry.out_shape
    tile = [max(1, count) for count in phases]

    def grow(axis: int, most: int) -> None:
        while phases[axis] and 2 * tile[axis] <= min(most, next_power_of_two(extents[axis])):
            if 2 * math.prod(tile) > budget:
                return
            tile[axis] *= 2

    width = geometry.axes[WIDTH]
    shares_columns = width.dilation == 1 and taps[WIDTH] > width.stride
    columns = 4 if taps[WIDTH] > 3 else 2
    if geometry.channels_last:
        whole_sectors = geometry.others[0] * geometry.itemsize >= SECTOR_BYTES
        if whole_sectors:
            grow(WIDTH, columns)
        is_long_row = taps[WIDTH] > 8 or geometry.axes[HEIGHT].size > 1  # a round of one row gains only from columns
        grow(HEIGHT, 1 if taps[HEIGHT] == 1 and is_long_row else 4)
        if whole_sectors:
            grow(WIDTH, 16)
    else:
        if phases[WIDTH] in (1, 2, 4):
            tile[WIDTH] = math.lcm(tile[WIDTH], run)
        if shares_columns:
            grow(WIDTH, 8 if taps[WIDTH] > 8 else columns)
        if HEIGHT not in geometry.order[:1] or WIDTH not in geometry.order:
            grow(HEIGHT, 8)
    return tuple(tile)


def _reach(geometry: WindowGeometry, sources: Operands) -> int:
    """Returns a bound on every offset, those of a corner outside its tensor and of the steps from there included.

    The two are added to a pointer one after the other, so an overflow in one is not undone by the other.
    """
    margins = [max(axis.before, axis.extent - 1) for axis in geometry.axes]
    return geometry.reach + max(
        sum(margin * stride for margin, stride in zip(margins, element_strides(operand), strict=False))
        for operand in present(sources)
    )


def _taps_and_vector(
    geometry: WindowGeometry, vector: int, registers: float, backward: bool, narrows: bool
) -> tuple[Shape, int]:
    """Returns the taps of a round and the channels of a vector, such that a value for each fits in the `registers`."""
    taps = unrolled_taps(geometry.axes, backward)

    def fits() -> bool:
        return vector * ceil_div(geometry.itemsize, 4) * math.prod(taps) <= registers

    if vector > 1 and not (fits() or narrows) and taps[WIDTH] == geometry.axes[WIDTH].size:
        taps = 1, 1, taps[WIDTH]
    while vector > 1 and not fits():
        vector //= 2
    return taps, vector


def backward_register_limit(geometry: WindowGeometry) -> int | None:
    is_small = math.prod(axis.size for axis in geometry.axes) <= SMALL_WINDOW
    return BACKWARD_REGISTERS if is_small and geometry.itemsize <= 4 else None


def choose_tiles(
    geometry: WindowGeometry,
    registers: int,
    schedule: Schedule,
    *,
    backward: bool,
    tap_registers: float = math.inf,
    min_threads: int = ENOUGH_THREADS,
) -> TileGrid:
    """Returns tiles for a geometry. The choice rests on a few thresholds, so that all sizes share a few variants.

    A thread has so many 32-bit `registers` for its targets, or half of them if fewer than `min_threads` would start.
    A convolution has `tap_registers` more for a value of each unrolled tap and channel.
    """
    sources, targets = (geometry.outputs, geometry.inputs) if backward else (geometry.inputs, geometry.outputs)
    source_shape, target_shape = present(sources)[0].shape, present(targets)[0].shape
    words = ceil_div(geometry.itemsize, 4)
    widest = ACCESS_BYTES // max(ITEMSIZE[operand.dtype] for operand in present(sources))
    vector = min(geometry.channel_width(), widest)
    taps, vector = _taps_and_vector(geometry, vector, tap_registers, backward, schedule.narrows_vectors)
    source_run, target_run = 1, 1
    if not geometry.channels_last:
        source_run = min(geometry.access_width(WIDTH, sources), widest)
        target_run = geometry.access_width(WIDTH, targets)

    budget = registers // words
    if math.prod(target_shape) < budget * min_threads:
        budget //= 2
    budget //= schedule.shrinks_tiles_by
    run = max(target_run, source_run // (1 if backward else next_power_of_two(geometry.axes[WIDTH].stride)))
    tile = _tile(geometry, taps, backward, run, max(1, budget // vector))

    along_axes = [
        _axis_tiling(geometry.axes[axis], tile[axis], taps[axis], backward, source_run if axis == WIDTH else 1)
        for axis in (DEPTH, HEIGHT, WIDTH)
    ]
    axes, offsets, alignments = zip(*along_axes, strict=True)
    reached = [sorted({offset for row in table for offset in row if offset is not None}) for table in offsets]
    if backward:  # so that each target meets its rows of taps in ascending order, as it does from round to round
        reached[:WIDTH] = [each[::-1] for each in reached[:WIDTH]]
    source = patch(source_shape, reached, alignments[WIDTH], vector)
    target = patch(target_shape, [range(size) for size in tile], math.gcd(target_run, tile[WIDTH]), vector)
    unit_stride = not geometry.channels_last and all(element_strides(each)[WIDTH] == 1 for each in present(targets))
    target = target._replace(is_contiguous=unit_stride and tile[WIDTH].bit_count() == 1)

    def window_row(source_row: Shape, target_row: Shape) -> int:
        rows = list(itertools.product(*(table[index] for table, index in zip(offsets, target_row, strict=False))))
        return rows.index(source_row) if source_row in rows else -1

    target_rows = list(itertools.product(*map(range, tile[:WIDTH])))
    row_taps = tuple(tuple(window_row(row, to) for to in target_rows) for row in itertools.product(*reached[:WIDTH]))
    held = [first + index for first, count in _runs(reached[WIDTH], alignments[WIDTH]) for index in range(count)]
    columns = tuple(tuple(-1 if offset is None else held.index(offset) for offset in row) for row in offsets[WIDTH])
    counts = tuple(map(ceil_div, target_shape[:CHANNEL], tile))
    tiling = RegisterTiling(axes, source, target, fixed(row_taps), fixed(columns))
    return TileGrid(tiling, counts, vector, geometry.lanes(counts, vector), _reach(geometry, sources))
