"""The cutter splits a step into smaller steps of the same operation, each of which gives one box of the result.

Take a 3x3 convolution with padding 1, over 100 rows. Its rows 40 to 60 need the input's rows 39 to 61, no padding above
or below, and all of the weight. So that piece is a convolution of 22 rows into 20, on views of the same arrays.

The operation says which box it needs (`Operation.dependence`), and all else is done here. Pieces bound the size of
temporaries, keep a border's slow code to a thin frame, and let neighbouring steps take turns in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

from slidewin._core import Buffer, Shape, borders, ceil_div, maximum, round_up, views, with_sizes
from slidewin._core.segments import Segment, segment_of, split
from slidewin._graph.step import Fusion, Op, Step
from slidewin._ops.base import Dependence

_LEAST_OUTPUTS_PER_HALO = 4
"""Neighbouring pieces both read the halo between them, so a piece is at least so many times as long."""
_LEAST_ROW = 256
"""A cut leaves so many elements along the innermost dimension, so that vectors stay full."""
_LEAST_INTERIOR = 7 / 8
"""This share of the outputs along each axis must read no padding, for the others to be worth a frame of thin boxes."""


class Piece(NamedTuple, Generic[Op]):
    step: Step[Op]
    origin: Shape
    """The piece's first input begins at this index of the whole step's. An argmax counts from here."""


def whole(step: Step[Op]) -> Piece[Op]:
    return Piece(step, (0,) * len((step.reads or step.outputs)[0].shape))


def part(step: Step[Op], dim: int, outputs: range) -> Step[Op]:
    """Returns the step that gives these outputs along a dimension that has no border."""
    dependence = step.op.dependence(dim)
    assert dependence is not None
    return _narrowed(step, dim, dependence, outputs.start, segment_of(dependence.axis, outputs.start, outputs.stop))


def first_part(step: Step[Op], dim: int, parts: int) -> Step[Op]:
    """Returns the first of so many equal parts along a dimension."""
    dependence = step.op.dependence(dim)
    assert dependence is not None
    return _narrowed(step, dim, dependence, 0, segment_of(dependence.axis, 0, dependence.axis.outputs // parts))


def cut(piece: Piece[Op], dim: int, firsts: Sequence[int]) -> list[Piece[Op]]:
    """Cuts before each of these outputs along a dimension, if the operation allows that."""
    step, origin = piece
    dependence = step.op.dependence(dim)
    if dependence is None:
        return [piece]
    axis, pieces, first = dependence.axis, [], 0
    segments = split(axis, [output * axis.stride for output in firsts])
    if len(segments) == 1:
        return [piece]
    for segment in segments:
        if dependence.border is not None:
            segment = borders.with_repeated(segment, axis.length, dependence.border)
        moved = with_sizes(origin, (dim,), [origin[dim] + segment.origin])
        pieces.append(Piece(_narrowed(step, dim, dependence, first, segment), moved))
        first += segment.axis.outputs
    return pieces


def _narrowed(step: Step[Op], dim: int, dependence: Dependence, first: int, segment: Segment) -> Step[Op]:
    """Returns the step that gives a segment's outputs, which begin at `first`."""
    axis, (formula, operands, x_scale) = dependence.axis, step.fusion

    def read(array: Buffer) -> Buffer:
        return _slice(array, dim, segment.origin, segment.axis.length, axis.length)

    def written(array: Buffer, along: int = dim) -> Buffer:
        return _slice(array, along, first, segment.axis.outputs, axis.outputs)

    images, parameters = _parted(step.inputs, dependence.parameters)
    results, sums = _parted(step.outputs, dependence.sums)
    if dependence.cuts_parameters:
        parameters = tuple([written(each, along=0) for each in parameters])
    return step._replace(
        op=step.op.resized(dim, segment.axis),
        inputs=(*map(read, images), *parameters),
        outputs=(*map(written, results), *sums),
        fusion=Fusion(formula, tuple(map(written, operands)), x_scale and read(x_scale)),
    )


def _parted(arrays: tuple[Buffer, ...], last: int) -> tuple[tuple[Buffer, ...], tuple[Buffer, ...]]:
    return arrays[: len(arrays) - last], arrays[len(arrays) - last :]


def _slice(array: Buffer, dim: int, start: int, count: int, total: int) -> Buffer:
    """Takes `count` of `total` equal shares. A share has several elements where it is a group of channels."""
    share = array.shape[dim] // total
    return array.narrowed(dim, start * share, count * share)


def elements_read(step: Step[Op]) -> int:
    """Returns the size of the box that a step reads of its first input, with the padding of any border."""
    sizes = list(step.inputs[0].shape)
    for dim in range(len(sizes)):
        if (dependence := step.op.dependence(dim)) and dependence.border:
            sizes[dim] = borders.padded(dependence.axis).length
    return math.prod(sizes)


def bounded(piece: Piece[Op], dims: Sequence[int], room: int, multiple: int = 1) -> Iterator[Piece[Op]]:
    """Cuts along `dims`, in their order, into pieces that read about `room` elements, as far as halos stay small.

    Along a window, each piece but the last has a `multiple` of outputs.
    """
    elements = elements_read(piece.step)
    if not dims or elements <= room:
        yield piece
        return
    dim, pieces = dims[0], [piece]
    if dependence := piece.step.op.dependence(dim):
        axis, is_innermost = dependence.axis, dim == views.order_of(piece.step.inputs[0])[-1]
        least = max(_LEAST_OUTPUTS_PER_HALO * (axis.extent - 1) // axis.stride, _LEAST_ROW if is_innermost else 1)
        count = ceil_div(axis.outputs, maximum(least, axis.outputs * room // elements))
        size = round_up(ceil_div(axis.outputs, count), multiple if axis.size > 1 else 1)
        pieces = cut(piece, dim, [size * number for number in range(1, ceil_div(axis.outputs, size))])
    for smaller in pieces:
        is_small_enough = len(pieces) > 1 and elements_read(smaller.step) <= 2 * room
        yield from bounded(smaller, () if is_small_enough else dims[1:], room, multiple)


def framed(piece: Piece[Op], order: Shape) -> list[Piece[Op]]:
    """Returns the box that reads no border and the thin ones around it, or just `piece` if they would not be thin."""
    interiors = {}
    for dim in order:
        dependence = piece.step.op.dependence(dim)
        if dependence and dependence.border and borders.is_crossed(axis := dependence.axis):
            last = (axis.length + axis.before - axis.extent) // axis.stride
            interiors[dim] = range(ceil_div(axis.before, axis.stride), last + 1)
            has_short_rows = dim == order[-1] and axis.length < _LEAST_ROW
            if has_short_rows or len(interiors[dim]) < _LEAST_INTERIOR * axis.outputs:
                return [piece]
    frame = []
    for dim, interior in interiors.items():
        pieces = cut(piece, dim, [interior.start, interior.stop])
        piece = max(pieces, key=lambda each: each.step.output.shape[dim])
        frame += [each for each in pieces if each is not piece]
    return [piece, *frame]
