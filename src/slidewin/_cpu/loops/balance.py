"""Cuts work finer, so that many threads share it evenly.

A plan is first made for few threads, which fixes its kernel and the order of its sums. On more, its tiles are cut
further, but only along dimensions over which nothing is summed. So results have the same bits on any number.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from slidewin._core import Shape, ceil_div, maximum, minimum, opaque, select
from slidewin._runtime.machine import FEW_THREADS

_TASKS_PER_THREAD = 12
"""With so many, a thread waits for the last task during some 4% of a launch, whatever their number."""
_LEAST_TASK_CYCLES = 1500
"""A thread gains from no less work than this, since it must also claim it and report it."""
_CYCLES_PER_TILE = 250

_SLACK = 0.4
"""Tasks differ in time by about this share, however equal they are."""
_EXACT_UNITS, _KEPT_BITS = 64, 3
"""One search serves all like sizes. Past so many units, a size keeps only its first few bits."""
_MOST_CANDIDATES = 4096


def tasks_for_threads(threads: int, cycles: float) -> int:
    """Returns into how many tasks work of any grain should be cut for more than a few threads, and otherwise 1."""
    if threads <= FEW_THREADS:
        return 1
    tasks = maximum(1, minimum(_TASKS_PER_THREAD * threads, math.trunc(cycles / _LEAST_TASK_CYCLES)))
    return select(tasks > threads, tasks - tasks % threads, tasks)


class Span(NamedTuple):
    """A span is one dimension of some work, whose tiles have this `size`. They may shrink to a multiple of `unit`."""

    extent: int
    size: int
    unit: int
    overhead: float = 0
    """Each further cut costs as much as so many more elements would, such as a halo."""
    is_kept: bool = False
    """Whether a thread pays the overhead only for its first tile."""


class _SpanClass(NamedTuple):
    """This is all that a search knows of a span. Its overhead is in units."""

    units: int
    tiles: int
    overhead: float
    is_kept: bool


@opaque
def finer_cut(threads: int, cycles: float, spans: Sequence[Span], repeats: int = 1) -> tuple[float, Shape]:
    """Returns the fewest cycles in which the threads can finish, and the size along each span that gives those.

    The work takes so many `cycles` on one thread, and in it all of the spans recur `repeats` times.
    """
    counts = [ceil_div(span.extent, span.size) for span in spans]
    if repeats * math.prod(counts) >= _TASKS_PER_THREAD * threads or cycles < 2 * _LEAST_TASK_CYCLES:
        return cycles / threads, tuple([span.size for span in spans])
    classes = list(map(_class_of, spans, counts))
    share, best = _best_counts(threads, _rounded(math.trunc(cycles)), tuple(classes), repeats)
    sizes = [
        span.size if new == old else min(span.size, ceil_div(span.extent, span.unit * new) * span.unit)
        for span, old, new in zip(spans, counts, best, strict=True)
    ]
    return share * cycles, tuple(sizes)


def _class_of(span: Span, tiles: int) -> _SpanClass:
    unit = min(span.unit, span.size)
    units = _rounded(ceil_div(span.extent, unit)) if unit < span.size else tiles
    return _SpanClass(units, tiles, round(span.overhead / unit, 1), span.is_kept)


def _rounded(units: int) -> int:
    step = 1 if units <= _EXACT_UNITS else 1 << units.bit_length() - _KEPT_BITS
    return ceil_div(units, step) * step


@lru_cache(maxsize=4096)
def _best_counts(threads: int, cycles: int, spans: tuple[_SpanClass, ...], repeats: int) -> tuple[float, Shape]:
    """Returns the share of the cycles that the busiest thread takes, and the tiles along each span.

    Threads take at most the time of as many largest tiles as the busiest has, and at most one such more than the mean.
    """
    growth = ceil_div(_TASKS_PER_THREAD * threads, repeats * math.prod([span.tiles for span in spans]))
    limit = round(_MOST_CANDIDATES ** (1 / max(1, sum([span.units > span.tiles for span in spans]))))
    options = [_counts_to_try(span.units, span.tiles, min(span.units, span.tiles * growth), limit) for span in spans]
    tiles = math.prod(np.ix_(*options), start=np.full(1, repeats, np.float64))
    largest, total = np.full(1, cycles / repeats, np.float64), np.full(1, cycles, np.float64)
    for counts, (units, _, overhead, is_kept) in zip(np.ix_(*options), spans, strict=True):
        paid = overhead * np.minimum(1, threads / tiles) if is_kept else overhead
        largest = largest * (-(-units // counts) + paid) / units
        total = total * (units + counts * paid) / units
    largest, total = largest + _CYCLES_PER_TILE, total + tiles * _CYCLES_PER_TILE
    times = np.minimum(np.ceil(tiles / threads) * largest, total / threads + largest) + _SLACK * largest
    best = np.unravel_index(np.argmin(times), times.shape)
    return float(times[best]) / cycles, tuple([counts[index] for counts, index in zip(options, best, strict=True)])


def _counts_to_try(units: int, least: int, most: int, limit: int) -> list[int]:
    """Returns about `limit` ascending counts at most, each of which cuts the units into nearly equal tiles."""
    counts = sorted({least} | {ceil_div(units, ceil_div(units, count)) for count in range(least + 1, most + 1)})
    counts = [count for count in counts if count >= least]
    return counts if len(counts) <= limit else counts[: limit // 2] + counts[limit // 2 :: 2 * len(counts) // limit]
