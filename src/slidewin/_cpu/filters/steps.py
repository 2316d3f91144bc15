"""The steps that carry out a launch's passes on any tile.

A step reads its taps at offsets that are never negative, so it can overwrite the buffer that it reads.

| Window | Steps |
|---|---|
| short, or weighted | one |
| long, across rows | a scan: van Herk's running totals from both ends of each stretch, at a cost that is flat |
| long, along a row | windows that grow some fourfold with each step |
| a footprint | windows of a few lengths, each in a buffer of its own, and then those that cover each run of taps |
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from slidewin._core.window import Integers, Shape, ceil_div, counting, integers, with_sizes
from slidewin._cpu.filters.arithmetic import Arithmetic, Floats, tolerance
from slidewin._cpu.filters.geometry import Geometry
from slidewin._ops.filter import Pass

# For a vector, as measured on Zen 3.
_CYCLES_PER_STEP = 1.6
_CYCLES_PER_TAP = 0.6
_CYCLES_PER_SCAN = 5.0
_CYCLES_PER_BUFFER = 1.0
"""Each further buffer shrinks the tile."""
_MOST_DIRECT_TAPS = 8
_RADICES = (2, 3, 4, 5, 6)


class Taps(NamedTuple):
    """The first tap, then pairs that are added, pairs that are subtracted, and single taps."""

    buffers: Integers
    offsets: Integers
    """A row for each tap, with an entry for each dimension."""
    values: Floats | None = None
    sums: int = 0
    differences: int = 0

    @property
    def singles(self) -> int:
        return len(self.buffers) - 1 - 2 * (self.sums + self.differences)


class Step(NamedTuple):
    taps: Taps
    destination: int
    halo: Shape
    """How far its results must reach beyond the tile, for the later steps."""
    along: int
    scan: int = 0
    """If not 0, it is a scan of windows of this size, in place."""
    divisor: int = 0
    """If not 0, its results are finalized."""
    tolerance: float = 0.0

    @property
    def cycles(self) -> float:
        return _CYCLES_PER_SCAN if self.scan else _cycles(len(self.taps.buffers))


def _cycles(taps: int) -> float:
    return _CYCLES_PER_STEP + _CYCLES_PER_TAP * taps


def steps_for(geometry: Geometry, passes: Sequence[Pass], sizes: dict[int, int], arithmetic: Arithmetic) -> list[Step]:
    """`sizes` has the window's for each dimension of the array. The last step is no scan."""
    plan = _Steps(geometry, arithmetic)
    for each in passes:
        shape = tuple([sizes[dim] for dim in each.dims])
        if each.footprint is not None:
            plan.footprint(each, shape)
        elif each.values is not None:
            plan.weighted_line(each.dims[0], np.frombuffer(each.values))
        else:
            plan.box(each.dims[0], shape[0])
    if not plan.steps or plan.steps[-1].scan:
        plan.copy(divisor=1)
    if not arithmetic.rounds_passes:
        plan.steps[-1] = plan.steps[-1]._replace(divisor=arithmetic.divisor)
    return plan.steps


class _Steps:
    def __init__(self, geometry: Geometry, arithmetic: Arithmetic) -> None:
        self.steps: list[Step] = []
        self._arithmetic = arithmetic
        self._numbers = {each.dim: number for number, each in enumerate(geometry.dimensions)}
        self._halo = tuple([each.axis.size - 1 for each in geometry.dimensions])
        self._row = len(self._halo) - 1
        self._buffer = 0

    def copy(self, divisor: int) -> None:
        taps = self._line(self._row, [(self._buffer, 0)])
        self.steps.append(Step(taps, self._buffer, self._halo, self._row, divisor=divisor))

    def box(self, dim: int, size: int) -> None:
        along, source = self._numbers.get(dim, self._row), self._buffer
        if along != self._row and size > _MOST_DIRECT_TAPS:
            self._halo = with_sizes(self._halo, (along,), (0,))
            self.steps.append(Step(self._line(along, [(source, 0)]), source, self._halo, along, scan=size))
            if self._arithmetic.rounds_passes:
                self.copy(divisor=size)
            return
        growth = _growth(size, self._arithmetic.reducer.overlap)
        keeps_source = any([rest for _, _, rest in growth[1:]])
        halo, window = self._halo[along], 1
        for grown, radix, rest in growth:
            places = [(self._buffer, min(part * window, grown - rest - window)) for part in range(radix)]
            places += [(source, grown - rest + tap) for tap in range(rest)]
            self._buffer, window = 1 - source if keeps_source else source, grown
            self._halo = with_sizes(self._halo, (along,), (halo + 1 - grown,))
            divisor = size if grown == size and self._arithmetic.rounds_passes else 0
            self.steps.append(Step(self._line(along, places), self._buffer, self._halo, along, divisor=divisor))

    def weighted_line(self, dim: int, weights: Floats) -> None:
        """The order of the sum is SciPy's, which decides how it truncates: symmetric taps pair up, from the outside."""
        along, size, half = self._numbers.get(dim, self._row), len(weights), len(weights) // 2
        is_even = size % 2 == 1 and bool((weights == weights[::-1]).all())
        is_odd = size % 2 == 1 and not is_even and bool((weights[:half] == -weights[:half:-1]).all())
        order = np.roll(counting(size), 1)
        if is_even or is_odd:
            order = np.append(half, np.stack([counting(half), size - 1 - counting(half)], axis=1))
        offsets = np.zeros((size, len(self._halo)), np.int64)
        offsets[:, along] = order
        taps = Taps(np.full(size, self._buffer, np.int64), offsets, weights[order], half * is_even, half * is_odd)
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


@lru_cache(maxsize=4096)
def _growth(size: int, may_overlap: bool) -> tuple[tuple[int, int, int], ...]:
    """Each step's window, the windows of the step before that it joins, and the single elements that it adds."""
    if size <= _MOST_DIRECT_TAPS:
        return ((size, size, 0),)
    choices = []
    for radix in _RADICES:
        part = ceil_div(size, radix) if may_overlap else size // radix
        choices.append((*_growth(part, may_overlap), (size, radix, max(0, size - radix * part))))
    return min(choices, key=lambda growth: sum([_cycles(radix + rest) for _, radix, rest in growth]))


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
