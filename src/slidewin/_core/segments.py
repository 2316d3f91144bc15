"""Cuts a window's axis into segments of outputs, each of which can be computed from one stretch of the input."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from slidewin._core.recording import minimum
from slidewin._core.window import Axis, ceil_div


class Segment(NamedTuple):
    """Over the `axis.length` inputs from `origin` on, `axis` gives the same values and divisors as the whole did."""

    origin: int
    axis: Axis


def split(axis: Axis, boundaries: Sequence[int]) -> list[Segment]:
    """Returns segments that follow these boundaries in the input, so aligned blocks read no neighbour.

    An adaptive axis stays whole, and windows that lie wholly in padding stay with the nearest that do not.
    """
    cuts = [cut for cut, _ in groupby(sorted([ceil_div(boundary, axis.stride) for boundary in boundaries]))]
    cuts = [cut for cut in cuts if 0 < cut < axis.outputs and _start(axis, cut) < axis.length and _end(axis, cut) > 0]
    if axis.adaptive or not cuts:
        return [Segment(0, axis)]
    return [segment_of(axis, first, stop) for first, stop in pairwise([0, *cuts, axis.outputs])]


def _start(axis: Axis, first: int) -> int:
    """Returns where the outputs from `first` on begin to read."""
    return first * axis.stride - axis.before


def _end(axis: Axis, stop: int) -> int:
    """Where the outputs before `stop` have finished reading."""
    return _start(axis, stop - 1) + axis.extent


def segment_of(axis: Axis, first: int, stop: int) -> Segment:
    """Returns the segment that gives the outputs from `first` up to `stop`."""
    start, end = _start(axis, first), _end(axis, stop)
    low, high = max(start, 0), minimum(end, axis.length + min(axis.after, 0))
    after = minimum(end - high, max(axis.after, 0))  # the rest is ceil mode's overhang, which must not pass for padding
    stride = axis.stride if stop - first > 1 else 1
    part = axis._replace(length=high - low, outputs=stop - first, stride=stride, before=low - start, after=after)
    return Segment(low, part)
