"""Numbers that vary along an axis only near its ends, such as an average's divisor, in tables that stay small."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from slidewin._core.window import Axis, Integers, ceil_div, counting
from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.values import Value
from slidewin._cpu.stencil.schedule import Position

_MOST_RUN = 512
"""Elements in a row of a block."""


class Profile(NamedTuple):
    """The two ends of the axis, with one block's worth of the constant middle between them."""

    table: Any
    head: Any
    tail: Any
    last: Any


def profile(axis: Axis, values: Callable[[Integers], Any], dtype: str, repeat: int = 1) -> Profile:
    """`values` at each output of `axis`, each `repeat` times over."""
    head = min(axis.outputs, ceil_div(axis.before, axis.stride))
    tail = axis.outputs - ceil_div(axis.overhang, axis.stride)
    middle = ceil_div(_MOST_RUN, repeat)
    if tail - head <= middle:
        head, tail, middle = axis.outputs, axis.outputs, 0
    outputs = np.concatenate([counting(head + middle), counting(tail, axis.outputs)])
    table = np.repeat(values(outputs), repeat)
    padded = np.concatenate([table, np.ones(_MOST_RUN, table.dtype)]).astype(dtype)
    return Profile(padded, head * repeat, (tail - middle) * repeat, table.size)


def read_profiles(
    k: Builder, profiles: Sequence[Profile], position: Position, lanes: int, below: int = 0, right: int = 0
) -> list[Value]:
    """The D and H profiles' values, and `lanes` of the W profile's, within a block of a position."""
    values = []
    for (table, head, tail, last), index, width, beyond in zip(
        profiles, position, (1, 1, lanes), (0, below, right), strict=True
    ):
        entry = k.minimum(k.minimum(index, head) + k.maximum(index - tail, 0), last)
        values.append(k.load(table.at(entry).at(beyond), width, constant=True))
    return values
