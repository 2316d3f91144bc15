"""What lies beyond the ends of an axis, in the terms of `numpy.pad`. Every border is resolved from `sources`."""

from __future__ import annotations

from typing import Literal, NamedTuple, get_args

import numpy as np

from slidewin._core.recording import maximum, minimum, opaque
from slidewin._core.segments import Segment
from slidewin._core.window import Axis, Integers, counting, integers

Mode = Literal["reflect", "symmetric", "edge", "wrap", "constant"]
MODES: tuple[Mode, ...] = get_args(Mode)
CONSTANT = -1
"""This stands in the place of an element's index where the padding is a constant."""


class Run(NamedTuple):
    """The positions from `start` up to `stop` hold the elements `first`, `first + step` and so on, or a constant."""

    start: int
    stop: int
    first: int
    step: int


def sources(positions: Integers, length: int, mode: Mode) -> Integers:
    """Returns the element of an axis that each position repeats."""
    if mode == "constant":
        return np.where((positions >= 0) & (positions < length), positions, CONSTANT)
    if mode == "edge" or length == 1:
        return np.minimum(np.maximum(positions, 0), length - 1)
    if mode == "wrap":
        return positions % length
    repeats_edge = int(mode == "symmetric")
    period = 2 * (length - 1 + repeats_edge)
    return np.minimum(positions % period, (-repeats_edge - positions) % period)


def runs(start: int, stop: int, length: int, mode: Mode) -> Integers:
    """Returns the `Run`s that cover these positions, as the rows of a table."""
    near = near_runs(start, stop, length, mode)
    return far_runs(start, stop, length, mode) if near is None else integers(near)


def near_runs(start: int, stop: int, length: int, mode: Mode) -> list[Run] | None:
    """Returns the runs by arithmetic alone if each border is at most one, as it mostly is, and otherwise None."""
    if start >= 0 and stop <= length:
        return [Run(start, stop, start, 1)]
    longest = _longest_run(start, stop, length, mode)
    if not (length > 1 and -longest <= start <= 0 and length <= stop <= length + longest):
        return None
    first_before, first_after, step = {
        "constant": (CONSTANT, CONSTANT, 0),
        "edge": (0, length - 1, 0),
        "wrap": (length + start, 0, 1),
        "symmetric": (-start - 1, length - 1, -1),
        "reflect": (-start, length - 2, -1),
    }[mode]
    found = Run(start, 0, first_before, step), Run(0, length, 0, 1), Run(length, stop, first_after, step)
    return [run for run in found if run.start < run.stop]


def _longest_run(start: int, stop: int, length: int, mode: Mode) -> int:
    if mode in ("constant", "edge") or length <= 1:
        return maximum(stop, length) - minimum(start, 0)  # one run on each side
    return length - 1 if mode == "reflect" else length


@opaque
def far_runs(start: int, stop: int, length: int, mode: Mode, shift: int = 0) -> Integers:
    """Returns the table of `runs` for any border, with its positions raised by `shift`."""
    longest = _longest_run(start, stop, length, mode)
    turns = np.concatenate([counting(0, start, -longest)[::-1], counting(length, stop, longest)])
    edges = np.concatenate([[start], turns[(turns > start) & (turns < stop)], [stop]]).astype(np.int64)
    starts, stops = edges[:-1], edges[1:]
    firsts = sources(starts, length, mode)
    steps = sources(np.minimum(starts + 1, stops - 1), length, mode) - firsts
    return np.stack([starts + shift, stops + shift, firsts, steps], axis=1)


def runs_of_padding(axis: Axis, mode: Mode) -> list[Run]:
    """Returns the runs that repeat elements. They are found on a short axis, so the length may be symbolic."""
    reach = int(max(axis.before, axis.after)) + 1
    length = 2 * reach if axis.length >= 2 * reach else int(axis.length)

    def moved(position: int) -> int:
        return position + axis.length - length if position >= reach else position

    found = map(Run._make, runs(-int(axis.before), length + int(axis.after), length, mode).tolist())
    return [
        Run(moved(start), moved(start) + stop - start, moved(first), step)
        for start, stop, first, step in found
        if start != 0 and first != CONSTANT
    ]


def padded(axis: Axis) -> Axis:
    """Returns the same windows, once the padding has been made part of the input."""
    return axis._replace(length=axis.before + axis.length + axis.after, before=0, after=0)


def is_crossed(axis: Axis) -> bool:
    """Whether the axis has padding beyond either end of its input."""
    return axis.before > 0 or axis.after > 0


def with_repeated(segment: Segment, length: int, mode: Mode) -> Segment:
    """Grows a segment of an axis of this length to hold what its padding repeats. Other padding turns negative."""
    low, axis = segment
    high = grown_high = low + axis.length
    grown_low = low
    if mode == "wrap" and max(axis.before, axis.after) > 0:
        grown_low, grown_high = 0, length
    elif mode in ("reflect", "symmetric"):
        grown_low = max(0, min(low, length - axis.after - 1)) if axis.after > 0 else low
        grown_high = min(length, max(high, axis.before + 1)) if axis.before > 0 else high
    before, after = axis.before - (low - grown_low), axis.after - (grown_high - high)
    return Segment(grown_low, axis._replace(length=grown_high - grown_low, before=before, after=after))
