"""Walking arrays of one shape row by row. A row runs along the axis that is contiguous in the first of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from slidewin._core import ITEMSIZE, Array, DType, Loop, ceil_div, round_up, select
from slidewin._core.loops import loops_of, merged
from slidewin._cpu.jit import LINE, Builder, Frame, Operand, Pointer, Value, access
from slidewin._cpu.loops.epilogue import Epilogue, Output, finish
from slidewin._cpu.loops.grid import Dim, Grid, each_tile
from slidewin._cpu.loops.moves import spacing_of, steps_of
from slidewin._ops.formulas import Formula

TILE_ELEMENTS = 4096
_LEAST_LOOPS = 4
"""A nest gets loops of one turn up to this depth, so that shapes share kernels."""


class Row(NamedTuple):
    starts: list[Pointer]
    """The row begins at these places, one in each array."""
    length: Value
    strides: Sequence[Operand]


def loops_in_order(arrays: Sequence[Array], dims: Sequence[int] | None = None) -> list[Loop]:
    """Returns the loops over these axes, or all, from the outermost in the first array to the innermost."""
    loops = loops_of(arrays[0].shape, (), arrays)
    chosen = loops.values() if dims is None else [loops[dim] for dim in dims]
    return merged(sorted(chosen, key=lambda loop: -loop.strides[0]))


def deepened(loops: Sequence[Loop], arrays: int) -> list[Loop]:
    return [*[Loop(1, (0,) * arrays)] * (_LEAST_LOOPS - len(loops)), *loops]


def grid_of_rows(
    loops: Sequence[Loop],
    cycles: float,
    threads: int,
    cuts_rows: bool = True,
    least_rows: int = 1,
    elements: int = TILE_ELEMENTS,
) -> Grid[int]:
    """A tile is a piece of a long row, or some short ones."""
    *outer, rows, columns = loops
    width = columns.extent
    if cuts_rows:
        piece = round_up(ceil_div(width, ceil_div(width, elements)), LINE)
        width = select(width > elements, piece, width)
    height = round_up(ceil_div(rows.extent, ceil_div(rows.extent * width, elements)), least_rows)
    return Grid.of([*map(Dim.cut, outer), Dim.cut(rows, height), Dim.cut(columns, width)], cycles, threads)


def vectors_in(loops: Sequence[Loop], lanes: int) -> int:
    return math.prod([loop.extent for loop in loops[:-1]]) * ceil_div(loops[-1].extent, lanes)


def outputs_along(row: Loop, dtypes: Sequence[DType]) -> tuple[Output, ...]:
    """Describes the first arrays, which have these types, as a row walks them."""
    return tuple(
        Output(dtype, spacing_of(stride, ITEMSIZE[dtype]) if row.extent > 1 else "unit")
        for dtype, stride in zip(dtypes, row.strides, strict=False)
    )


def epilogue_along(row: Loop, formula: Formula, outputs: Sequence[Array]) -> Epilogue:
    return Epilogue(formula, outputs_along(row, [array.dtype for array in outputs]))


def pointers_to(frame: Frame, arrays: Sequence[Output]) -> list[Pointer]:
    return [frame.pointer(number, array.dtype) for number, array in enumerate(arrays)]


@contextmanager
def each_row(
    k: Builder, frame: Frame, grid: Grid[Value], starts: Sequence[Pointer], arrays: Sequence[Output]
) -> Iterator[Row]:
    rows, columns = grid.dims[-2:]
    with each_tile(k, frame, grid) as tile:
        corners = [start + tile.offset(number) for number, start in enumerate(starts)]
        length, pitches = tile.size(-1).held(), [stride.held() for stride in rows.strides]
        strides = steps_of([(array.dtype, array.spacing) for array in arrays], columns.strides)
        with k.nest(corners, (tile.size(-2), pitches)) as (_, places):
            yield Row(places, length, strides)


def finish_row(
    k: Builder, row: Row, epilogue: Epilogue, lanes: int, value_at: Callable[[Sequence[Pointer], Value | None], Value]
) -> None:
    """The epilogue's outputs are the first arrays. `value_at` takes a vector's place in the others, and its count."""
    outputs = len(epilogue.outputs)

    def one_vector(first: Value, count: Value | None) -> None:
        places = [start + first * stride for start, stride in zip(row.starts, row.strides, strict=True)]
        value = value_at(places[outputs:], count)
        finish(k, epilogue, [value], [[place] for place in places[:outputs]], row.strides[:outputs], count)

    access.each_vector(k, row.length, lanes, one_vector)
