"""The two transforms of Winograd's convolution, for channels-last images. Lanes are channels.

One reads overlapping tiles of x, and writes a row of products' factors for each. The other reads such rows of summed
products, and writes tiles of y. Both must move each row once, at about four multiply-adds for each of its vectors.
A row has all channels for each point of the tile, and then for its margin.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Final, Generic, Literal, NamedTuple

from slidewin._core import DType
from slidewin._cpu.jit import Builder, Frame, Int, Operand, Pointer, Value, access, quotient, tree_reduce
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.loops.epilogue import Epilogue, finish
from slidewin._ops.winograd import BLOCK, MOST_CONTRAST, Matrix, points_of, transforms

ROWS, IMAGE = range(2)
"""These are a launch's operands. Those of the epilogue follow the image."""

ARITHMETIC: Final = "float32"
"""The rows have this type, also for images of 16 bits. In bfloat16, the method would magnify errors too much."""

Role = Literal["x and margin", "x and energy", "dy and energy"]
"""This says which tiles an input's transform takes, and what it adds to guard them."""


class TransformSchedule(NamedTuple):
    size: int
    """A tile of y is so many pixels high and wide."""
    dtype: DType
    """The images have this type."""
    lanes: int
    epilogue: Epilogue | None = None
    role: Role = "x and margin"


class TileRows(NamedTuple, Generic[Int]):
    """One launch works on these tiles of y, each of which has a row."""

    tiles: Int
    tile_counts: tuple[Int, ...]
    """A sample has so many tiles down and across."""
    lengths: tuple[Int, ...]
    """They are the height and the width of y."""
    row_pitch: Int


class PaddedImage(NamedTuple, Generic[Int]):
    """The pixels of x lie within these lengths, after so much padding."""

    lengths: tuple[Int, ...]
    before: tuple[Int, ...]
    strides: tuple[Int, ...]
    """The strides are those of the samples, channels, height and width."""


class InputArguments(NamedTuple, Generic[Int]):
    tasks: Int
    piece: TileRows[Int]
    channels: Int
    source: PaddedImage[Int]


class OutputArguments(NamedTuple, Generic[Int]):
    tasks: Int
    piece: TileRows[Int]
    channels: Int
    strides: tuple[tuple[Int, ...], ...]
    """They are the strides of y, and of each operand of the epilogue."""


class Position(NamedTuple):
    sample: Value
    top: Value
    left: Value

    def moved(self, down: Operand, across: Operand) -> Position:
        return Position(self.sample, self.top + down, self.left + across)

    def place_in(self, image: Pointer, strides: Sequence[Value]) -> Pointer:
        return image + self.sample * strides[0] + self.top * strides[2] + self.left * strides[3]


def corner_of(piece: TileRows[Value], number: Value, size: int) -> Position:
    """Returns the first output of the tile that has this number."""
    down, across = piece.tile_counts
    band = quotient(number, across)
    sample = quotient(band, down)
    return Position(sample, (band - sample * down) * size, (number - band * across) * size)


@contextmanager
def each_row(
    k: Builder, rows: Pointer, piece: TileRows[Value], part: Value, parts: Value
) -> Iterator[tuple[Value, Pointer]]:
    """Yields the number and the row of each tile in one of so many `parts` of the piece."""
    first, end = (quotient(number * piece.tiles, parts) for number in (part, part + 1))
    cursors = (first, 1), (rows + first * piece.row_pitch, piece.row_pitch)
    with k.loop(end - first, *cursors) as (_, number, row):
        yield number, row


class PaddedWindows:
    """Finds the pixels of x from the start of one output's window on. A pixel of `zeros` stands in for padding."""

    def __init__(self, k: Builder, x: Pointer, source: PaddedImage[Value], output: Position, zeros: Pointer) -> None:
        self._k, self._source, self._zeros = k, source, zeros
        self._first = output.moved(-source.before[0], -source.before[1])
        self._start = self._first.place_in(x, source.strides)

    def at(self, down: Operand, across: Operand) -> Pointer:
        (height, width), strides, pixel = self._source.lengths, self._source.strides, self._first.moved(down, across)
        is_inside = (pixel.top.to("uint64") < height.to("uint64")) & (pixel.left.to("uint64") < width.to("uint64"))
        place = self._start + strides[2] * down + strides[3] * across
        return Pointer(self._k.select(is_inside, place.address, self._zeros.address), place.dtype)


def _transformed(k: Builder, matrices: Sequence[Matrix], vectors: list[Value]) -> list[Value]:
    for matrix in matrices:
        vectors = [_weighted_sum(k, vectors, factors) for factors in matrix]
    return vectors


def transformed_tile(k: Builder, matrices: Sequence[Matrix], tile: Sequence[Value]) -> Iterator[Value]:
    """Applies the matrices along both axes of a square, row by row."""
    side = math.isqrt(len(tile))
    columns = [_transformed(k, matrices, list(tile[across::side])) for across in range(side)]
    for row in zip(*columns, strict=True):
        yield from _transformed(k, matrices, list(row))


def _weighted_sum(k: Builder, vectors: Sequence[Value], factors: Sequence[float]) -> Value:
    """The sum starts from a term whose factor is 1, if there is one, which saves a multiplication."""
    terms = [(vector, float(factor)) for vector, factor in zip(vectors, factors, strict=True) if factor]
    (vector, factor), *others = sorted(terms, key=lambda term: term[1] != 1)
    total = vector if factor == 1 else vector * factor
    for vector, factor in others:
        total = k.multiply_add(vector, factor, total)
    return total


class _Margin:
    """Computes a tile's factor of the margin, for a vector of channels.

    It sums magnitudes as the tile's columns are loaded, and keeps few vectors: the transform needs all the registers.
    """

    def __init__(self, k: Builder, size: int, handicaps: Mapping[tuple[int, int], Value]) -> None:
        self._k, self._size, self._handicaps = k, size, handicaps
        self._halves: list[Value] = []
        """They are the shares of the previous column in each of its blocks."""
        self._tile: Value | None = None
        self._quietest: Value | None = None

    def add_column(self, across: int, pixels: Sequence[Value]) -> None:
        magnitudes, starts = list(map(abs, pixels)), _block_starts(self._size)
        shares = [magnitudes[top] + magnitudes[top + 1] for top in starts]
        terms = [magnitudes[0], magnitudes[-1], *([] if self._tile is None else [self._tile])]
        if across in starts:
            self._halves, shares = shares, []
        elif across - 1 in starts:
            shares = list(map(Value.__add__, self._halves, shares))
            for top, block in zip(starts, shares, strict=True):
                self._add_block(block, self._handicaps.get((top, across - 1)))
        self._tile = tree_reduce(Value.__add__, [*terms, *shares])

    def _add_block(self, block: Value, handicap: Value | None) -> None:
        block = block if handicap is None else block + handicap
        self._quietest = block if self._quietest is None else self._k.minimum(self._quietest, block)

    def factor(self) -> Value:
        assert self._tile is not None and self._quietest is not None
        return self._k.multiply_add(self._quietest, MOST_CONTRAST * points_of(self._size) / BLOCK**2, -self._tile)


class _Energy:
    """Computes the sum of a tile's squares, for a vector of channels."""

    def __init__(self, k: Builder) -> None:
        self._k, self._columns = k, list[Value]()

    def add_column(self, across: int, pixels: Sequence[Value]) -> None:
        first, *others = pixels
        squares = reduce(lambda total, pixel: self._k.multiply_add(pixel, pixel, total), others, first * first)
        self._columns = [tree_reduce(Value.__add__, [*self._columns, squares])]

    def factor(self) -> Value:
        return self._columns[0]


def _block_starts(size: int) -> range:
    """Returns where the blocks begin, along either axis of a tile."""
    return range(1, size, BLOCK)


def _handicaps(k: Builder, schedule: TransformSchedule, outputs: Sequence[Value]) -> dict[tuple[int, int], Value]:
    """Returns infinity for each block that lies past the `outputs` that are left down and across y, and else 0."""
    starts, zero = _block_starts(schedule.size), k.value(0, ARITHMETIC)
    _first, *others = itertools.product(starts, starts)
    return {(top, left): k.select((outputs[0] >= top) & (outputs[1] >= left), zero, math.inf) for top, left in others}


def transform_input(k: Builder, frame: Frame, schedule: TransformSchedule, args: InputArguments[Value]) -> None:
    """Its scratch holds a pixel of zeros."""
    (size, dtype, lanes, _, role), piece, zeros = schedule, args.piece, frame.scratch.of(schedule.dtype)
    matrices, side = list(transforms(size).input), range(size + 2)
    if role == "dy and energy":
        matrices, side = [each.T for each in reversed(transforms(size).output)], range(size)
    access.zero(k, zeros, args.channels)
    with (
        frame.tasks() as task,
        each_row(k, frame.pointer(ROWS, ARITHMETIC), piece, task, args.tasks) as (number, factors),
    ):
        corner = corner_of(piece, number, size)
        handicaps = _handicaps(k, schedule, (piece.lengths[0] - corner.top, piece.lengths[1] - corner.left))
        windows = PaddedWindows(k, frame.pointer(IMAGE, dtype), args.source, corner, zeros)
        pixels = [[windows.at(down, across) for down in side] for across in side]
        with k.loop(args.channels, step=lanes) as (channel,):
            count, columns = k.minimum(args.channels - channel, lanes), []
            margin = _Margin(k, size, handicaps) if role == "x and margin" else _Energy(k)
            for across, column in enumerate(pixels):
                loaded = access.load_each(k, [pixel.at(channel) for pixel in column], lanes, count, None)
                loaded = [widen(vector, ARITHMETIC) for vector in loaded]
                columns.append(_transformed(k, matrices, loaded))
                margin.add_column(across, loaded)
            pitch = args.channels * factors.itemsize
            access.store(k, factors.at(channel) + pitch * points_of(size), margin.factor(), count)
            places = k.ladder(factors.at(channel), pitch, range(points_of(size)))
            for row in zip(*columns, strict=True):
                access.store_each(
                    k, [next(places) for _ in range(size + 2)], _transformed(k, matrices, list(row)), count, None
                )


def transform_output(k: Builder, frame: Frame, schedule: TransformSchedule, args: OutputArguments[Value]) -> None:
    """Where a sum is not finite, it makes the tile's margins negative: the plain sum might not overflow."""
    (size, _, lanes, epilogue, _), piece = schedule, args.piece
    assert epilogue is not None
    matrices, side = transforms(size).output, size + 2
    with (
        frame.tasks() as task,
        each_row(k, frame.pointer(ROWS, ARITHMETIC), piece, task, args.tasks) as (number, products),
    ):
        corner = corner_of(piece, number, size)
        corners = [
            corner.place_in(frame.pointer(IMAGE + operand, output.dtype), strides)
            for operand, (output, strides) in enumerate(zip(epilogue.outputs, args.strides, strict=True))
        ]
        height, last = k.minimum(piece.lengths[0] - corner.top, size), piece.lengths[1] - corner.left - 1
        # A column past the edge goes to the last one's place, before that one does.
        lefts = [k.minimum(last, column) for column in reversed(range(size))]
        probe = k.variable(0, ARITHMETIC, lanes)
        with k.loop(args.channels, step=lanes) as (channel,):
            count, rows = k.minimum(args.channels - channel, lanes), []
            sources = k.ladder(products.at(channel), args.channels * products.itemsize, range(points_of(size)))
            for _ in range(side):
                loaded = access.load_each(k, [next(sources) for _ in range(side)], lanes, count, None)
                rows.append(_transformed(k, matrices, loaded))
            columns = [_transformed(k, matrices, list(column)) for column in zip(*rows, strict=True)]
            sums = k.spill([value for row in zip(*reversed(columns), strict=True) for value in row])
            starts = [start + channel * strides[1] for start, strides in zip(corners, args.strides, strict=True)]
            pitches: list[Operand] = [size * lanes * sums.itemsize, *[strides[2] for strides in args.strides]]
            with k.nest([sums, *starts], (height, pitches)) as (_, (row, *starts)):
                values = [k.load(row.at(column * lanes), lanes) for column in range(size)]
                probe.value += tree_reduce(Value.__add__, values)
                places = [
                    [start + left * strides[3] for left in lefts] if output.moves_with_pixels else [start]
                    for start, strides, output in zip(starts, args.strides, epilogue.outputs, strict=True)
                ]
                finish(k, epilogue, values, places, [strides[1] for strides in args.strides], count)
        with k.when(k.any(~(abs(probe.value) < math.inf))), k.loop(args.channels, step=lanes) as (channel,):
            margins = products.at(args.channels * points_of(size) + channel)
            access.store(k, margins, k.value(-1, ARITHMETIC, lanes), k.minimum(args.channels - channel, lanes))
