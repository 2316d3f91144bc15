"""The steps that carry out a launch's passes on any tile.

A step reads its taps at offsets that are never negative, so it can overwrite the buffer that it reads.

| Window | Steps |
|---|---|
| short, or weighted | one |
| long | windows that grow some fourfold with each step |
| long, across rows | a scan: van Herk's running totals from both ends of each stretch, at a cost that is flat |
| longer, along a row | windows as long as a vector, a scan of those, and a step for what remains |
| a sum of integers along a row | prefix sums, and their differences |
| a sum of integers, first and across rows | none: staging keeps a running sum |
| a footprint | windows of a few lengths, each in a buffer of its own, and then those that cover each run of taps |
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from slidewin._core import FLOATS, ITEMSIZE, Shape, ceil_div, with_sizes
from slidewin._core.window import Integers, counting, integers
from slidewin._cpu.filters.arithmetic import Arithmetic, Floats, tolerance
from slidewin._cpu.filters.geometry import Geometry
from slidewin._cpu.jit.values import is_float
from slidewin._ops.filter import Pass

# For a vector, as measured on Zen 3.
_CYCLES_PER_STEP = 1.6
_CYCLES_PER_TAP = 0.6
_CYCLES_PER_SCAN = 5.0
_CYCLES_PER_BUFFER = 1.0
"""Each further buffer shrinks the tile."""
_CYCLES_PER_ROW_SCAN = 6.0
_MOST_DIRECT_TAPS = 8
_LEAST_RUNNING_SUM = 5
_LEAST_SCAN_LANES = 8
_MOST_PREFIX_CHANNELS = 4
_MOST_TWIN_VECTORS = 3
"""With a lag of 1 vector, twins take 18 loads for a block in place of 32. With 3, as for RGB, they take 22."""
_SYMMETRY_SLACK = 2.0**-52
"""By which SciPy lets the weights of a pair differ. Only integer results follow it there."""
_RADICES = (2, 3, 4, 5, 6)


class Taps(NamedTuple):
    """The first tap, then twin pairs, other pairs that are added, pairs that are subtracted, and single taps."""

    buffers: Integers
    offsets: Integers
    """A row for each tap, with an entry for each dimension."""
    values: Floats | None = None
    twins: int = 0
    """Twins are two added pairs along a row. The second's taps lie `Shortcuts.twin_lag` inside the first's."""
    sums: int = 0
    differences: int = 0
    subtracts: bool = False
    """Whether there are just two taps, and the second is subtracted."""

    @property
    def singles(self) -> int:
        return len(self.buffers) - 1 - 4 * self.twins - 2 * (self.sums + self.differences) - self.subtracts


class Step(NamedTuple):
    taps: Taps
    destination: int
    halo: Shape
    """How far its results must reach beyond the tile, for the later steps."""
    along: int
    scan: int = 0
    """If not 0, it is a scan, in place, that joins so many rows or vectors."""
    divisor: int = 0
    """If not 0, its results are finalized."""
    tolerance: float = 0.0

    @property
    def cycles(self) -> float:
        if self.scan:
            return _CYCLES_PER_ROW_SCAN if self.scans_row else _CYCLES_PER_SCAN
        return _cycles(len(self.taps.buffers))

    @property
    def scans_row(self) -> bool:
        return self.scan > 0 and self.along == len(self.halo) - 1


class Growth(NamedTuple):
    """A step that makes windows of this size from so many of the step before, and from `rest` single elements."""

    window: int
    parts: int
    rest: int = 0
    scans: bool = False


def _cycles(taps: int) -> float:
    return _CYCLES_PER_STEP + _CYCLES_PER_TAP * taps


class Shortcuts(NamedTuple):
    """Ways to a lower cost. Only integers may be subtracted."""

    scan_lanes: int
    prefix_channels: int = 0
    """If not 0, a row's pixels have so many channels, and it can be turned into prefix sums."""
    running_rows: int = 0
    """If not 0, staging carries out the first pass, which has this size."""
    twin_lag: int = 0
    """If not 0, taps of a row that lie so many elements apart share most of a block's loads.

    The lag is a whole number both of vectors and of pixels. Weighing such taps together changes the order of the sum,
    which a result that is narrower than the sum all but never shows.
    """


def shortcuts_for(geometry: Geometry, passes: Sequence[Pass], arithmetic: Arithmetic, lanes: int) -> Shortcuts:
    *outer, rows, _ = geometry.dimensions
    reducer, channels = arithmetic.reducer, geometry.channels.extent
    if arithmetic.method == "fused" and ITEMSIZE[arithmetic.result] < 8:
        lag = math.lcm(lanes, channels)
        return Shortcuts(lanes, twin_lag=lag if lag <= _MOST_TWIN_VECTORS * lanes else 0)
    if arithmetic.method != "combine" or reducer.overlap or is_float(reducer.compute):
        return Shortcuts(max(lanes, _LEAST_SCAN_LANES))
    is_first = passes[0].dims == (rows.dim,) and all([each.axis.size == 1 for each in outer])
    running = rows.axis.size if is_first and rows.axis.size >= _LEAST_RUNNING_SUM else 0
    return Shortcuts(lanes, channels if channels <= _MOST_PREFIX_CHANNELS else 0, running)


def steps_for(
    geometry: Geometry, passes: Sequence[Pass], sizes: dict[int, int], arithmetic: Arithmetic, shortcuts: Shortcuts
) -> list[Step]:
    """`sizes` has the window's for each dimension of the array. The last step is no scan."""
    plan, running = _Steps(geometry, arithmetic, shortcuts), shortcuts.running_rows
    if running:
        plan.summed_in_staging(running)
    for each in passes[1:] if running else passes:
        shape = tuple([sizes[dim] for dim in each.dims])
        if each.footprint is not None:
            plan.footprint(each, shape)
        elif each.values is not None:
            plan.weighted_line(each.dims[0], np.frombuffer(each.values))
        else:
            plan.box(each.dims[0], shape[0])
    if not plan.steps:
        plan.copy(divisor=1)
    elif (last := plan.steps[-1]).scan:  # a copy writes the result, and so takes over the division
        plan.steps[-1] = last._replace(divisor=0)
        plan.copy(last.divisor)
    if not arithmetic.rounds_passes:
        plan.steps[-1] = plan.steps[-1]._replace(divisor=arithmetic.divisor)
    return plan.steps


class _Steps:
    def __init__(self, geometry: Geometry, arithmetic: Arithmetic, shortcuts: Shortcuts) -> None:
        self.steps: list[Step] = []
        self._arithmetic, self._shortcuts = arithmetic, shortcuts
        self._numbers = {each.dim: number for number, each in enumerate(geometry.dimensions)}
        self._halo = tuple([each.axis.size - 1 for each in geometry.dimensions])
        self._row, self._channels = len(self._halo) - 1, geometry.channels.extent
        self._buffer = 0

    def copy(self, divisor: int) -> None:
        taps = self._line(self._row, [(self._buffer, 0)])
        self.steps.append(Step(taps, self._buffer, self._halo, self._row, divisor=divisor))

    def summed_in_staging(self, size: int) -> None:
        self._halo = with_sizes(self._halo, (self._row - 1,), (0,))
        if self._arithmetic.rounds_passes:
            self.copy(divisor=size)

    def box(self, dim: int, size: int) -> None:
        along, may_overlap = self._numbers.get(dim, self._row), self._arithmetic.reducer.overlap
        if along != self._row:
            self._grow(along, [Growth(size, size, scans=size > _MOST_DIRECT_TAPS)])
        elif self._shortcuts.prefix_channels and size > _MOST_DIRECT_TAPS:
            self._by_prefix_sums(size)
        else:
            self._grow(along, _growths_along_row(size, may_overlap, self._shortcuts.scan_lanes))
        if self._arithmetic.rounds_passes:
            self.steps[-1] = self.steps[-1]._replace(divisor=size)

    def _by_prefix_sums(self, size: int) -> None:
        row, buffer = self._row, self._buffer
        beyond = with_sizes(self._halo, (row,), (size,))  # the sum of a whole row lies one pixel past it
        self.steps.append(Step(self._line(row, [(buffer, 0)]), buffer, beyond, row, scan=size))
        self._halo = with_sizes(self._halo, (row,), (0,))
        taps = self._line(row, [(buffer, size), (buffer, 0)])._replace(subtracts=True)
        self.steps.append(Step(taps, buffer, self._halo, row))

    def _grow(self, along: int, growths: Sequence[Growth]) -> None:
        source = self._buffer
        keeps_source = any([growth.rest for growth in growths])
        halo, smaller = self._halo[along], 1
        for window, parts, rest, scans in growths:
            taps, last_start = 1 if scans else parts, window - rest - smaller
            places = [(self._buffer, min(tap * smaller, last_start)) for tap in range(taps)]
            places += [(source, window - rest + tap) for tap in range(rest)]
            self._buffer, smaller = 1 - source if keeps_source else source, window
            self._halo = with_sizes(self._halo, (along,), (halo + 1 - window,))
            self.steps.append(
                Step(self._line(along, places), self._buffer, self._halo, along, scan=parts if scans else 0)
            )

    def weighted_line(self, dim: int, weights: Floats) -> None:
        """The order of the sum is SciPy's, which decides how it truncates: symmetric taps pair up, from the outside."""
        along, size, half = self._numbers.get(dim, self._row), len(weights), len(weights) // 2
        left, right = weights[:half], weights[::-1][:half]
        slack = 0 if self._arithmetic.result in FLOATS else _SYMMETRY_SLACK
        with np.errstate(invalid="ignore", over="ignore"):
            is_even = size % 2 == 1 and bool((abs(left - right) <= slack).all())
            is_odd = size % 2 == 1 and not is_even and bool((abs(left + right) <= slack).all())
        order, pairs, twins = np.roll(counting(size), 1), counting(half), 0
        if is_even and along == self._row and self._shortcuts.twin_lag:
            pairs, twins = _twins_first(half, self._shortcuts.twin_lag // self._channels)
        if is_even or is_odd:
            order = np.append(half, np.stack([pairs, size - 1 - pairs], axis=1))
        offsets = np.zeros((size, len(self._halo)), np.int64)
        offsets[:, along] = order
        taps = Taps(
            np.full(size, self._buffer, np.int64),
            offsets,
            weights[order],
            twins=twins,
            sums=half - 2 * twins if is_even else 0,
            differences=half if is_odd else 0,
        )
        self._halo = with_sizes(self._halo, (along,), (self._halo[along] + 1 - size,))
        self._finish(taps, along)

    def footprint(self, window: Pass, shape: Shape) -> None:
        mask = np.frombuffer(window.footprint or b"", np.bool_).reshape(shape)
        offsets = np.zeros((np.count_nonzero(mask), len(self._halo)), np.int64)
        moving = [(self._numbers[dim], at) for at, dim in enumerate(window.dims) if shape[at] > 1]
        for (number, _), positions in zip(moving, np.argwhere(mask).T[[at for _, at in moving]], strict=True):
            offsets[:, number] = positions
        along = max([number for number, _ in moving], default=self._row)
        if window.values is None:
            taps = self._covering(offsets, along)
        else:
            taps = Taps(np.zeros(len(offsets), np.int64), offsets, np.frombuffer(window.values)[mask.ravel()])
        self._halo = (0,) * len(self._halo)
        self._finish(taps, along)

    def _finish(self, taps: Taps, along: int) -> None:
        step = Step(taps, self._buffer, self._halo, along, divisor=1)
        if self._arithmetic.method == "checked" and taps.values is not None:
            if taps.sums or taps.differences:
                weights = np.append(taps.values[0], taps.values[1::2])
                most = tolerance(self._arithmetic.source, weights, np.minimum(counting(len(weights)) + 1, 2))
            else:
                most = tolerance(self._arithmetic.source, taps.values)
            step = step._replace(tolerance=most)
        self.steps.append(step)

    def _covering(self, offsets: Integers, along: int) -> Taps:
        """For an extreme, whose windows may overlap."""
        starts, lengths = _runs_of(offsets, along)
        windows = _best_windows(lengths)
        for buffer, (window, grown) in enumerate(pairwise(windows)):
            taps = self._line(along, [(buffer, offset) for offset in range(0, grown, window)])
            halo = with_sizes(self._halo, (along,), (self._halo[along] + 1 - grown,))
            self.steps.append(Step(taps, buffer + 1, halo, along))
        buffers = np.searchsorted(windows, lengths, "right") - 1
        sizes = integers(windows)[buffers]
        counts = -(-lengths // sizes)
        run = np.repeat(counting(len(counts)), counts)
        part = counting(len(run)) - (np.cumsum(counts) - counts)[run]
        covering = starts[run]
        covering[:, along] += np.minimum(part * sizes[run], (lengths - sizes)[run])
        return Taps(buffers[run], covering)

    def _line(self, along: int, places: Sequence[tuple[int, int]]) -> Taps:
        """Each place is a buffer and an offset."""
        offsets = np.zeros((len(places), len(self._halo)), np.int64)
        buffers, offsets[:, along] = integers(places).T
        return Taps(buffers, offsets)


def _twins_first(count: int, lag: int) -> tuple[Integers, int]:
    """An order for so many pairs that starts with twins, which are `lag` pairs apart, and the number of those twins."""
    pairs = counting(count)
    outer = pairs[(pairs // lag % 2 == 0) & (pairs + lag < count)]
    twins = np.stack([outer, outer + lag], axis=1).ravel()
    return np.append(twins, np.delete(pairs, twins)), len(outer)


def _cycles_of(growths: Sequence[Growth]) -> float:
    return sum([_CYCLES_PER_ROW_SCAN if scans else _cycles(parts + rest) for _, parts, rest, scans in growths])


@lru_cache(maxsize=4096)
def _growths(size: int, may_overlap: bool) -> tuple[Growth, ...]:
    if size <= _MOST_DIRECT_TAPS:
        return (Growth(size, size),)
    choices = []
    for radix in _RADICES:
        part = ceil_div(size, radix) if may_overlap else size // radix
        choices.append((*_growths(part, may_overlap), Growth(size, radix, max(0, size - radix * part))))
    return min(choices, key=_cycles_of)


def _growths_along_row(size: int, may_overlap: bool, lanes: int) -> tuple[Growth, ...]:
    vectors, rest = divmod(size, lanes)
    if vectors < 2:
        return _growths(size, may_overlap)
    last = Growth(size, 2) if may_overlap else Growth(size, 1, rest)
    scanning = *_growths(lanes, may_overlap), Growth(vectors * lanes, vectors, scans=True), last
    return min(_growths(size, may_overlap), scanning, key=_cycles_of)


def _runs_of(offsets: Integers, along: int) -> tuple[Integers, Integers]:
    """The first tap and the length of each run of neighbours."""
    others = [offsets[:, number] for number in reversed(range(offsets.shape[1])) if number != along]
    offsets = offsets[np.lexsort([offsets[:, along], *others])]
    neighbour = counting(offsets.shape[1]) == along
    firsts = np.flatnonzero(np.append(True, (np.diff(offsets, axis=0) != neighbour).any(axis=1)))
    return offsets[firsts], np.diff(np.append(firsts, len(offsets)))


def _best_windows(lengths: Integers) -> list[int]:
    """The powers of a radix that cover runs of these lengths most cheaply."""

    def cycles(windows: list[int]) -> float:
        sizes = integers(windows)[np.searchsorted(windows, lengths, "right") - 1]
        growing = [_cycles(grown // window) + _CYCLES_PER_BUFFER for window, grown in pairwise(windows)]
        return sum(growing) + _cycles(int((-(-lengths // sizes)).sum()))

    longest, choices = int(lengths.max()), [[1]]
    for radix in _RADICES:
        windows = [1]
        while windows[-1] * radix <= longest:
            windows = [*windows, windows[-1] * radix]
            choices.append(windows)
    return min(choices, key=cycles)
