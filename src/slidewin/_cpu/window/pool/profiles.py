"""Numbers that vary along an axis only near its ends, such as an average's divisor, in tables that stay small."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from slidewin._core import Axis, ceil_div, opaque
from slidewin._core.window import Integers, counting
from slidewin._cpu.jit import Builder, Int, Pointer, Scalar, Table, Value
from slidewin._cpu.jit.frame import Numbers
from slidewin._cpu.window.stencil.placement import Placement
from slidewin._cpu.window.stencil.schedule import Position

_MOST_RUN = 512
"""A row of a block has at most so many elements."""

Given = TypeVar("Given")
Values = Callable[[Given, Axis, Integers], Integers]
"""This gives a number for each of some outputs of an axis."""


class Profile(NamedTuple, Generic[Int, Table]):
    """A profile holds the two ends of the axis, with one block's worth of the constant middle between them."""

    table: Table
    head: Int
    tail: Int
    last: Int


def plan_profiles(
    placement: Placement, values: Values[Given], given: Sequence[Given], dtype: Scalar, spans_pixels: bool
) -> tuple[Profile[int, Numbers], ...]:
    """Returns tables of `values` along D, H and W, each with what is `given` for it. Vectors may span pixels."""
    repeats = (1, 1, placement.extents[-1] if spans_pixels else 1)
    axes = zip(placement.slides, given, repeats, strict=True)
    return tuple([_profile(slide.axis, values, own, dtype, repeat) for slide, own, repeat in axes])


@opaque
def _profile(axis: Axis, values: Values[Given], given: Given, dtype: Scalar, repeat: int) -> Profile[int, Numbers]:
    """Returns the profile of `values` at each output of `axis`, each `repeat` times over."""
    head = min(axis.outputs, ceil_div(axis.before, axis.stride))
    tail = axis.outputs - ceil_div(axis.overhang, axis.stride)
    middle = ceil_div(_MOST_RUN, repeat)
    if tail - head <= middle:
        head, tail, middle = axis.outputs, axis.outputs, 0
    outputs = counting(head + middle + axis.outputs - tail)
    outputs[head + middle :] += tail - head - middle
    size = len(outputs) * repeat
    table = np.ones(size + _MOST_RUN, dtype)
    table[:size] = values(given, axis, outputs).repeat(repeat)
    return Profile(table, head * repeat, (tail - middle) * repeat, size)


def read_profiles(
    k: Builder,
    profiles: Sequence[Profile[Value, Pointer]],
    position: Position,
    lanes: int,
    below: int = 0,
    right: int = 0,
) -> list[Value]:
    """Returns the D and H profiles' values, and `lanes` of the W profile's, within a block of a position."""
    values = []
    for (table, head, tail, last), index, width, beyond in zip(
        profiles, position, (1, 1, lanes), (0, below, right), strict=True
    ):
        entry = k.minimum(k.minimum(index, head) + k.maximum(index - tail, 0), last)
        values.append(k.load(table.at(entry).at(beyond), width, constant=True))
    return values
