"""The two transforms of Winograd's convolution, for channels-last images. Lanes are channels.

One reads overlapping tiles of x, and writes a row of products' factors for each. The other reads such rows of summed
products, and writes tiles of y. Both must move each row once, at about four multiply-adds for each of its vectors.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, NamedTuple

from slidewin._core.dtypes import DType
from slidewin._cpu.jit import access
from slidewin._cpu.jit.builder import Builder, tree_reduce
from slidewin._cpu.jit.frame import Frame, Int, fail, quotient
from slidewin._cpu.jit.values import Operand, Pointer, Value
from slidewin._cpu.loops.epilogue import Epilogue, finish
from slidewin._ops.winograd import Matrix, transforms

ROWS, IMAGE = range(2)
"""A launch's operands. Those of the epilogue follow the image."""


class TransformSchedule(NamedTuple):
    size: int
    """Of a tile of y."""
    dtype: DType
    lanes: int
    epilogue: Epilogue | None = None


class TransformArguments(NamedTuple, Generic[Int]):
    tasks: Int
    first_tile: Int
    tiles: Int
    tile_counts: tuple[Int, ...]
    """Down and across a sample."""
    lengths: tuple[Int, ...]
    before: tuple[Int, ...]
    channels: Int
    row_pitch: Int
    strides: tuple[tuple[Int, ...], ...]
    """Of each image: along the samples, channels, height and width."""


class _Tile(NamedTuple):
    row: Pointer
    sample: Value
    top: Value
    left: Value

    def corner(self, image: Pointer, strides: Sequence[Value]) -> Pointer:
        return image + self.sample * strides[0] + self.top * strides[2] + self.left * strides[3]


@contextmanager
def _each_tile(
    k: Builder, frame: Frame, schedule: TransformSchedule, args: TransformArguments[Value]
) -> Iterator[_Tile]:
    down, across = args.tile_counts
    with frame.tasks(args.tasks) as task:
        first, end = (quotient(number * args.tiles, args.tasks) for number in (task, task + 1))
        rows = frame.pointer(ROWS, schedule.dtype) + first * args.row_pitch
        with k.loop(end - first, (args.first_tile + first, 1), (rows, args.row_pitch)) as (_, number, row):
            band = quotient(number, across)
            sample = quotient(band, down)
            top, left = (band - sample * down) * schedule.size, (number - band * across) * schedule.size
            yield _Tile(row, sample, top - args.before[0], left - args.before[1])


def _times(k: Builder, matrix: Matrix, vectors: Sequence[Value]) -> list[Value]:
    results = []
    for row in matrix:
        terms = [(vector, float(factor)) for vector, factor in zip(vectors, row, strict=True) if factor]
        (vector, factor), *others = sorted(terms, key=lambda term: term[1] != 1)
        total = vector if factor == 1 else vector * factor
        for vector, factor in others:
            total = k.multiply_add(vector, factor, total)
        results.append(total)
    return results


def transform_input(k: Builder, frame: Frame, schedule: TransformSchedule, args: TransformArguments[Value]) -> None:
    """Its scratch holds a pixel of zeros, which is read in the place of padding."""
    matrix, (strides,), lanes = transforms(schedule.size).input, args.strides, schedule.lanes
    zeros, side = frame.scratch.of(schedule.dtype), range(len(matrix))
    access.zero(k, zeros, args.channels)
    with _each_tile(k, frame, schedule, args) as tile:
        corner = tile.corner(frame.pointer(IMAGE, schedule.dtype), strides)

        def address(down: int, across: int) -> Value:
            places = zip((tile.top + down, tile.left + across), args.lengths, strict=True)
            is_inside = [place.to("uint64") < length.to("uint64") for place, length in places]
            pixel = corner + strides[2] * down + strides[3] * across
            return k.select(is_inside[0] & is_inside[1], pixel.address, zeros.address)

        pixels = [[Pointer(address(down, across), schedule.dtype) for down in side] for across in side]
        with k.loop(args.channels, step=lanes) as (channel,):
            count, columns = k.minimum(args.channels - channel, lanes), []
            for column in pixels:
                loaded = access.load_each(k, [pixel.at(channel) for pixel in column], lanes, count, None)
                columns.append(_times(k, matrix, loaded))
            places = k.ladder(tile.row.at(channel), args.channels * zeros.itemsize, range(len(side) ** 2))
            for row in zip(*columns, strict=True):
                access.store_each(k, [next(places) for _ in side], _times(k, matrix, row), count, None)


def transform_output(k: Builder, frame: Frame, schedule: TransformSchedule, args: TransformArguments[Value]) -> None:
    """It fails the call if a sum is not finite, since that has then spread over its tile."""
    size, dtype, lanes, epilogue = schedule
    assert epilogue is not None
    matrix, side = transforms(size).output, size + 2
    with _each_tile(k, frame, schedule, args) as tile:
        corners = [
            tile.corner(frame.pointer(IMAGE + number, output.dtype), strides)
            for number, (output, strides) in enumerate(zip(epilogue.outputs, args.strides, strict=True))
        ]
        height, last = k.minimum(args.lengths[0] - tile.top, size), args.lengths[1] - tile.left - 1
        # A column past the edge goes to the last one's place, before that one does.
        lefts = [k.minimum(last, column) for column in reversed(range(size))]
        probe = k.variable(0, dtype, lanes)
        with k.loop(args.channels, step=lanes) as (channel,):
            count = k.minimum(args.channels - channel, lanes)
            sources = k.ladder(tile.row.at(channel), args.channels * tile.row.itemsize, range(side * side))
            rows = [
                _times(k, matrix, access.load_each(k, [next(sources) for _ in range(side)], lanes, count, None))
                for _ in range(side)
            ]
            columns = [_times(k, matrix, column) for column in zip(*rows, strict=True)]
            sums = k.spill([value for row in zip(*reversed(columns), strict=True) for value in row])
            starts = [corner + channel * strides[1] for corner, strides in zip(corners, args.strides, strict=True)]
            pitches: list[Operand] = [size * lanes * sums.itemsize, *[strides[2] for strides in args.strides]]
            with k.nest([sums, *starts], (height, pitches)) as (_, (row, *starts)):
                values = [k.load(row.at(column * lanes), lanes) for column in range(size)]
                probe.value += tree_reduce(Value.__add__, values)
                places = [
                    [start + left * strides[3] for left in lefts] if output.moves_with_pixels else [start]
                    for start, strides, output in zip(starts, args.strides, epilogue.outputs, strict=True)
                ]
                finish(k, epilogue, values, places, [strides[1] for strides in args.strides], count)
        with k.when(k.any(~(abs(probe.value) < math.inf))):
            fail(k)
