"""Serves borders and scattered views to kernels that know neither.

The input is *gathered* into a dense, padded temporary, one cache-sized piece at a time, and only where that is needed.
So a large result is cut into a box that reads no border, which runs in place, and thin pieces around it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import cast

from slidewin._core import ITEMSIZE, Buffer, DType, Window, borders, minimum, views
from slidewin._cpu.filters.geometry import SOURCE, geometry_of
from slidewin._cpu.filters.lowering import lower_filter
from slidewin._cpu.jit import CpuProgram
from slidewin._cpu.loops.pieces import PieceLowering
from slidewin._graph import cutter
from slidewin._graph.cutter import Piece
from slidewin._graph.step import Step
from slidewin._ops.bordered import Bordered, Inner
from slidewin._ops.conv import Conv
from slidewin._ops.filter import Filter
from slidewin._ops.pool import Pool
from slidewin._ops.statistics import Statistic

_PIECE_BYTES = 4 << 20
_MOST_PIECES = 512
"""A vast array gets larger pieces, so that its program stays small."""
_MOST_GATHERED_BYTES = 64 << 20
"""A view's smallest piece may take so much. Adaptive and global windows cannot be cut."""
_LEAST_GATHERED = 1 << 14
"""For a view of fewer elements, planning one more launch costs more than it gains."""
_LEAST_SHARE_READ = 1 / 16
"""The windows must read this share of a view's elements, for gathering them all to pay."""
_LEAST_PIXEL_BYTES = 16
"""A narrower pixel fills no vector."""


def is_worth_gathering(window: Window, x: Buffer) -> bool:
    """Returns whether x is scattered, its pieces would be small, and the windows read enough of them."""
    if 0 in x.strides or not _is_scattered(window, x) or math.prod(x.shape) < _LEAST_GATHERED:
        return False
    least = [axis.length if axis.adaptive else minimum(axis.length, axis.extent) for axis in window.axes]
    channels = geometry_of(window, {}, [x], views.order_of(x)).channels.extent
    share = math.prod([minimum(1.0, axis.size * axis.outputs / axis.length) for axis in window.axes])
    return math.prod(least) * channels * ITEMSIZE[x.dtype] <= _MOST_GATHERED_BYTES and share >= _LEAST_SHARE_READ


def _is_scattered(window: Window, x: Buffer) -> bool:
    """Returns whether no vector can be loaded from x as it lies, as in `image[..., ::-1]` and `rgba[..., :3]`."""
    itemsize, order = ITEMSIZE[x.dtype], [dim for dim in views.order_of(x) if x.shape[dim] > 1]
    if not order or x.strides[order[-1]] != itemsize:
        return bool(order)
    if x.shape[order[-1]] * itemsize >= _LEAST_PIXEL_BYTES and order[-1] not in window.dims:
        return False
    geometry = geometry_of(window, {}, [x], tuple(order))
    return geometry.channels.extent * itemsize < _LEAST_PIXEL_BYTES and not geometry.is_dense(SOURCE, itemsize)


def pieces_of(step: Step, dtype: DType, cuts_all: bool) -> Iterator[Piece]:
    """Yields pieces that fit the cache in this dtype. Unless it `cuts_all`, a box without a border stays whole."""
    whole, order, elements = cutter.whole(step), views.order_of(step.inputs[0]), cutter.elements_read(step)
    room = max(_PIECE_BYTES // ITEMSIZE[dtype], elements // _MOST_PIECES)
    for box in [whole] if cuts_all or elements <= room else cutter.framed(whole, order):
        stays_whole = not cuts_all and not any(map(borders.is_crossed, box.step.op.window.axes))
        yield from [box] if stays_whole else cutter.bounded(box, order, room)


def gathering(
    program: CpuProgram, lower: Callable[[CpuProgram, Step[Inner]], None], dtype: DType, gathers_all: bool
) -> PieceLowering[Inner | Bordered]:
    """Returns what lowers a piece. It hands `lower` an operation without a border, on an input of this dtype."""

    def lower_piece(program: CpuProgram, step: Step[Inner | Bordered]) -> None:
        (x, *parameters), op = step.inputs, step.op
        padding = _padding(op, x, dtype)
        if isinstance(op, Bordered):
            op = cast(Inner, op.on_padded)
        if gathers_all or dtype != x.dtype or any([axis.before > 0 or axis.overhang for axis in padding.window.axes]):
            source, x = x, program.temporary(padding.results()[0])
            lower_filter(program, Step(padding, (source,), (x,)))
        else:
            for dim, axis in zip(padding.window.dims, padding.window.axes, strict=True):
                x = x.narrowed(dim, -axis.before, axis.outputs)
        lower(program, Step(replace(op, dtype=dtype), (x, *parameters), step.outputs, step.fusion))

    return PieceLowering(program, lower_piece)


def _padding(op: Pool | Conv | Statistic | Bordered, x: Buffer, dtype: DType) -> Filter:
    """Returns the filter that copies what `op` reads of x and of its border."""
    if not isinstance(op, Bordered):
        return Filter(Window(x.shape, (), ()), x.dtype, views.order_of(x), dtype, (), "0")
    padding = op.padding()
    window = padding.window.along([dim for dim in op.window.dims if not padding.window.axis_along(dim).is_identity])
    return replace(padding, window=window, order=views.order_of(x), result=dtype, modes=(op.mode,) * len(window.dims))
