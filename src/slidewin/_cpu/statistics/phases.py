"""A dilated window of stride 1 reads only elements that are equal modulo the dilation, which form a *phase*.

With the phases along a dimension of their own, the window has no gaps, and a tile holds only what its windows read.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from slidewin._core import Axis, Buffer, Window, ceil_div, pinned, views
from slidewin._graph.step import Step
from slidewin._ops.statistics import Statistic

_LEAST_DILATION = 4


def without_dilation(step: Step[Statistic]) -> Iterator[Step[Statistic]]:
    """Neighbouring phases share a step as far as they have the same length and padding."""
    op, (x,), y = step.op, step.inputs, step.output
    axes = zip(op.window.dims, op.window.axes, strict=True)
    dilated = [
        (dim, axis) for dim, axis in axes if axis.stride == 1 and _LEAST_DILATION <= axis.dilation <= axis.length
    ]
    if not dilated:
        yield step
        return
    dim, (length, outputs, size, _, dilation, before, *_) = pinned(dilated[0])
    edges = {0, before % dilation, outputs % dilation, (length + before) % dilation, dilation}
    for first, stop in pairwise(sorted([min(edge, outputs) for edge in edges])):
        if first == stop:
            continue
        behind, first_read = divmod(first - before, dilation)
        axis = Axis(ceil_div(length - first_read, dilation), ceil_div(outputs - first, dilation), size, before=-behind)
        source = _phases(x, dim, first_read, axis.length, dilation, stop - first)
        result = _phases(y, dim, first, axis.outputs, dilation, stop - first)
        window = Window(source.shape, op.window.dims, op.window.resized(dim, axis._replace(after=axis.overhang)).axes)
        yield from without_dilation(
            Step(replace(op, window=window, order=views.order_of(result)), (source,), (result,))
        )


def _phases(array: Buffer, dim: int, first: int, length: int, dilation: int, count: int) -> Buffer:
    phase = array.narrowed(dim, first, length, dilation)
    return phase._replace(shape=(*phase.shape, count), strides=(*phase.strides, array.strides[dim]))
