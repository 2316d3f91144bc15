"""Cuts a window's result into boxes, each of which reads one box of the input or of its padding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slidewin._core import borders
from slidewin._core.segments import split
from slidewin._core.window import Axis, Shape, Window, ceil_div

_LEAST_OUTPUTS_PER_HALO = 4
_LEAST_ROW = 256
"""Elements that a cut leaves along the innermost dimension, so that vectors stay full."""
_LEAST_INTERIOR = 7 / 8
"""Of the outputs along each axis, for the others to be worth a frame of thin boxes."""


class Part(NamedTuple):
    """Along a dimension: `axis` slides over the positions from `start` on, and gives the outputs from `first` on."""

    first: int
    start: int
    axis: Axis

    def is_within(self, length: int) -> bool:
        return self.start >= 0 and self.start + self.axis.length <= length

    def cut(self, outputs: Sequence[int]) -> list[Part]:
        parts, first = [], self.first
        for origin, axis in split(self.axis, [output * self.axis.stride for output in outputs]):
            parts.append(Part(first, self.start + origin, axis))
            first += axis.outputs
        return parts


Piece = tuple[Part, ...]
"""With a part for each dimension of the array."""


def whole(window: Window, is_bordered: bool) -> Piece:
    """If it `is_bordered`, padding counts as input, and starts at a negative position."""
    parts = [Part(0, 0, Axis(size, size)) for size in window.shape]
    for dim, axis in zip(window.dims, window.axes, strict=True):
        parts[dim] = Part(0, -axis.before, borders.padded(axis)) if is_bordered else Part(0, 0, axis)
    return tuple(parts)


def elements_of(piece: Piece) -> int:
    return math.prod([part.axis.length for part in piece])


def is_inside(piece: Piece, shape: Shape) -> bool:
    return all([part.is_within(length) for part, length in zip(piece, shape, strict=True)])


def framed(piece: Piece, shape: Shape, order: Shape) -> list[Piece]:
    """The box that reads no padding and the thin ones around it, or just `piece` if they would not be thin."""
    interiors = {}
    for dim in order:
        part, length = piece[dim], shape[dim]
        if not part.is_within(length):
            axis = part.axis
            first, last = ceil_div(-part.start, axis.stride), (length - part.start - axis.extent) // axis.stride
            interiors[dim] = range(first, last + 1)
            if len(interiors[dim]) < _LEAST_INTERIOR * axis.outputs or (dim == order[-1] and length < _LEAST_ROW):
                return [piece]
    frame = []
    for dim, interior in interiors.items():
        cut = [_with_part(piece, dim, part) for part in piece[dim].cut([interior.start, interior.stop])]
        piece = max(cut, key=elements_of)
        frame += [each for each in cut if each is not piece]
    return [piece, *frame]


def bounded(piece: Piece, order: Shape, room: int) -> Iterator[Piece]:
    """In boxes of about `room` elements, as far as their halos stay small. Outer dimensions are cut first."""
    if not order or elements_of(piece) <= room:
        yield piece
        return
    dim, axis = order[0], piece[order[0]].axis
    least = max(_LEAST_OUTPUTS_PER_HALO * (axis.extent - 1) // axis.stride, _LEAST_ROW if len(order) == 1 else 1)
    size = max(least, axis.outputs * room // elements_of(piece))
    size = ceil_div(axis.outputs, ceil_div(axis.outputs, size))
    for part in piece[dim].cut(range(size, axis.outputs, size)):
        smaller = _with_part(piece, dim, part)
        yield from bounded(smaller, order[1:] if elements_of(smaller) > 2 * room else (), room)


def _with_part(piece: Piece, dim: int, part: Part) -> Piece:
    return *piece[:dim], part, *piece[dim + 1 :]
