"""The axes of some arrays of one shape, as a nest of loops that walks them all together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from slidewin._core.memory import Layout
from slidewin._core.program import Buffer
from slidewin._core.window import Shape

Array = Buffer | Layout


class Loop(NamedTuple):
    """A loop is an axis that no window slides along, with its stride in each array."""

    extent: int
    strides: Shape


def loops_of(shape: Shape, dims: Shape, arrays: Sequence[Array]) -> dict[int, Loop]:
    """Returns the axes of `shape` other than `dims`, by dimension."""
    strides = zip(*[array.strides for array in arrays], strict=True)
    return {dim: Loop(shape[dim], each) for dim, each in enumerate(strides) if dim not in dims}


def merged(loops: Sequence[Loop]) -> list[Loop]:
    """Joins consecutive loops wherever every array steps through them as through one."""
    result: list[Loop] = []
    for loop in loops:
        if loop.extent == 1:
            continue
        if result and result[-1].strides == tuple([stride * loop.extent for stride in loop.strides]):
            loop = Loop(result.pop().extent * loop.extent, loop.strides)
        result.append(loop)
    return result
