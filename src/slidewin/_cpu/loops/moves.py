"""Moving a block of elements between two layouts, in vectors: into scratch, out of it, and for packing weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from slidewin._core import ITEMSIZE, DType
from slidewin._cpu.jit import Builder, Operand, Pointer, Value, access
from slidewin._cpu.jit.builder import Level
from slidewin._cpu.jit.numerics import PAIR, as_pairs, widen
from slidewin._cpu.jit.transpose import transposed

Spacing = access.Spacing | Literal["double"]
"""A "double" stride is two elements, so that two loads and a shuffle read a vector."""
Write = Callable[[Value, Sequence[Pointer], Value | None], None]
"""A writer takes a vector, where it belongs in each array after the source, and how many of its lanes count."""
_Read = Callable[..., list[Value]]

# Each is the cost of reading one vector, in multiply-adds of vectors.
COPY_COST = 3
TRANSPOSE_COST = 7
_DOUBLE_COST = 5
_STRIDED_LANE_COST = 2


def spacing_of(stride: int, itemsize: int) -> Spacing:
    return "double" if stride == 2 * itemsize else access.spacing_of(stride, itemsize)


class Style(NamedTuple):
    """The source is read along the columns, as the vectors are written, or along the rows and then transposed."""

    spacing: Spacing
    transposes: bool = False

    def cost(self, lanes: int) -> float:
        if self.transposes:
            return TRANSPOSE_COST
        return {"double": _DOUBLE_COST, "any": _STRIDED_LANE_COST * lanes}.get(self.spacing, COPY_COST)


def style_of(itemsize: int, column_stride: int, row_stride: int, rows: int, lanes: int) -> Style:
    """Returns the cheaper style. A transposition costs as much for a few rows as for a square."""
    spacing = spacing_of(column_stride, itemsize)
    is_worth_transposing = rows * _STRIDED_LANE_COST >= TRANSPOSE_COST or rows >= lanes
    if spacing == "any" and row_stride == itemsize and is_worth_transposing:
        return Style("unit", transposes=True)
    return Style(spacing)


def load_each(
    k: Builder, places: Sequence[Pointer], lanes: int, count: Value | None, spacing: Spacing, stride: Operand
) -> list[Value]:
    """Reads a vector at each place. The lanes past `count` hold zeros, or other elements of the array."""
    if spacing == "zero":
        return [k.value(k.load(place), place.dtype, lanes) for place in places]
    if spacing != "double":
        return access.load_each(k, places, lanes, count, stride if spacing == "any" else None)
    if count is None:
        picks = [*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)]
        return [k.shuffle([k.load(place, lanes), k.load(place.at(lanes - 1), lanes)], picks) for place in places]
    halves = []
    for start in (0, lanes):
        starts = [place.at(start) for place in places]
        halves.append(access.load_each(k, starts, lanes, k.clamp(2 * count - 1 - start, 0, lanes), None))
    return [k.shuffle(pair, range(0, 2 * lanes, 2)) for pair in zip(*halves, strict=True)]


def read_each(
    places: Sequence[Pointer], vector: Value, count: Value | None, spacing: Spacing, stride: Operand, partner: Operand
) -> list[Value]:
    """Reads vectors like `vector`. For pairs, each float is joined with the one that lies `partner` bytes on."""
    values = load_each(vector.k, places, vector.lanes, count, spacing, stride)
    if vector.dtype != PAIR or places[0].dtype == PAIR:
        return [widen(value, vector.dtype) for value in values]
    partners = load_each(vector.k, [place + partner for place in places], vector.lanes, count, spacing, stride)
    return list(map(as_pairs, values, partners))


def store_each(
    k: Builder,
    places: Sequence[Pointer],
    values: Sequence[Value],
    count: Value | None,
    spacing: Spacing,
    stride: Operand,
) -> None:
    if spacing == "double" and k.target.has_masks:
        for place, value in zip(places, values, strict=True):
            access.store_every_other(k, place, value, count)
    else:
        access.store_each(k, places, values, count, None if spacing == "unit" else stride)


def steps_of(arrays: Sequence[tuple[DType, Spacing]], strides: Sequence[Operand]) -> list[Operand]:
    """Returns the strides, as constants where their spacings fix them."""
    elements = {"zero": 0, "unit": 1, "double": 2}
    return [
        stride if spacing == "any" else elements[spacing] * ITEMSIZE[dtype]
        for (dtype, spacing), stride in zip(arrays, strides, strict=True)
    ]


def joined(k: Builder, levels: Sequence[Level], keep_strides: bool = False) -> list[Level]:
    """Returns the same nest, with the last level taking over each of the others that continues it in every array.

    A last level with a count of 1 takes over the next one and its strides, unless the code must `keep_strides`.
    """
    count, strides = k.value(levels[-1][0]), [k.value(stride) for stride in levels[-1][1]]
    others: list[Level] = []
    for outer_count, outer_strides in reversed(levels[:-1]):
        pairs = list(zip(outer_strides, strides, strict=True))
        is_single, continues = count.equals(1) & int(not keep_strides), k.value(1, "mask")
        for outer, inner in pairs:
            continues &= (inner * count).equals(outer)
        strides = [k.select(is_single, outer, inner) for outer, inner in pairs]
        others.insert(0, (k.select(is_single | continues, 1, outer_count), outer_strides))
        count = k.select(is_single | continues, count * outer_count, count)
    return [*others, (count, strides)]


def move(
    k: Builder,
    style: Style,
    starts: Sequence[Pointer],
    levels: Sequence[Level],
    vector: Value,
    write: Write,
    partner: Operand = 0,
) -> None:
    """Reads the first of `starts` as `read_each` does. The last two levels are the rows and the columns."""
    *outer, rows, columns = [(k.value(count).held(), [_held(step) for step in steps]) for count, steps in levels]
    lane_stride = (rows if style.transposes else columns)[1][0]
    read = partial(read_each, vector=vector, spacing=style.spacing, stride=lane_stride, partner=partner)
    with k.nest(starts, *outer) as (_, corners):
        (_transpose if style.transposes else _copy)(k, corners, rows, columns, vector.lanes, read, write)


def _held(stride: Operand) -> Operand:
    return stride.held() if isinstance(stride, Value) else stride


def _moved(places: Sequence[Pointer], strides: Sequence[Operand], steps: Operand) -> list[Pointer]:
    return [place + stride * steps for place, stride in zip(places, strides, strict=True)]


def _copy(
    k: Builder, corners: Sequence[Pointer], rows: Level, columns: Level, lanes: int, read: _Read, write: Write
) -> None:
    count, strides = k.value(columns[0]), columns[1]
    whole, rest = count >> (lanes.bit_length() - 1), count & (lanes - 1)
    advances = [stride * lanes for stride in strides]

    def one_vector(places: Sequence[Pointer], taken: Value | None) -> None:
        (value,) = read(places[:1], count=taken)
        write(value, places[1:], taken)

    tails = [advance * whole for advance in advances]
    with k.nest(corners, rows) as (_, row):
        with k.nest(row, (whole, advances)) as (_, places):
            one_vector(places, None)
        with k.when(rest > 0):
            one_vector(_moved(row, tails, 1), rest)


def _transpose(
    k: Builder, corners: Sequence[Pointer], rows: Level, columns: Level, lanes: int, read: _Read, write: Write
) -> None:
    (row_count, row_strides), (column_count, column_strides) = rows, columns
    with k.loop(column_count, step=lanes) as (left,), k.loop(row_count, step=lanes) as (top,):
        height, width = k.minimum(row_count - top, lanes), k.minimum(column_count - left, lanes)
        source, *places = _moved(_moved(corners, row_strides, top), column_strides, left)
        sources, last = [source], source + column_strides[0] * (width - 1)
        for column in range(1, lanes):  # past the edge, the last column is read again
            address = k.select(width > column, (sources[-1] + column_strides[0]).address, last.address)
            sources.append(Pointer(address, source.dtype))
        for row, value in enumerate(transposed(k, read(sources, count=height))):
            with k.when(height > row):
                write(value, places, width)
            places = [Pointer(k.opaque(place.address), place.dtype) for place in _moved(places, row_strides[1:], 1)]
