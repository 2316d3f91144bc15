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
| a footprint of equal weights | one that adds up `nested_runs`, and one that writes the sums |
| several terms | each term's own, in a buffer of its own; their last steps run together, and write the result |
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from slidewin._core import FLOATS, ITEMSIZE, DType, Shape, ceil_div, gcd, pinned, with_sizes
from slidewin._core.window import Integers, counting, integers
from slidewin._cpu.filters.arithmetic import Arithmetic, Floats, tolerance
from slidewin._cpu.filters.geometry import FilterGeometry
from slidewin._cpu.filters.nested_runs import Link, chains_of, runs_of
from slidewin._cpu.filters.schedule import Shortcuts
from slidewin._ops.filter import Pass

# Each cost is for one vector, as measured on Zen 3.
_CYCLES_PER_STEP = 1.6
_CYCLES_PER_TAP = 0.6
_CYCLES_PER_SCAN = 5.0
_CYCLES_PER_BUFFER = 1.0
"""Each further buffer shrinks the tile."""
_CYCLES_PER_ROW_SCAN = 6.0
_MOST_DIRECT_TAPS = 8
"""Up to this size, one step that reads every tap is about as cheap as a scan or several steps."""
_LEAST_RUNNING_SUM = 5
_LEAST_SCAN_LANES = 8
_MOST_PREFIX_CHANNELS = 4
_MOST_TWIN_VECTORS = 3
"""With a lag of 1 vector, twins take 18 loads for a block in place of 32. With 3, as for RGB, they take 22."""
_SYMMETRY_SLACK = 2.0**-52
"""SciPy lets the weights of a pair differ by this much. Only integer results follow it there."""
_RADICES = (2, 3, 4, 5, 6)


class TapList(NamedTuple):
    """The first tap comes first, then twin pairs, other pairs to add, pairs to subtract, and single taps."""

    buffers: Integers
    offsets: Integers
    """This has a row for each tap, with an entry for each dimension."""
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

    def tolerance(self, source: DType) -> float:
        """Returns the most by which the weighted sum of integers is off in float32. A pair has one weight."""
        assert self.values is not None
        if not (self.sums or self.differences):
            return tolerance(source, self.values)
        weights = np.append(self.values[0], self.values[1::2])
        return tolerance(source, weights, np.minimum(counting(len(weights)) + 1, 2))


class TileStep(NamedTuple):
    taps: TapList
    destination: int
    halo: Shape
    """The results must reach so far beyond the tile, for the later steps."""
    along: int
    scan: int = 0
    """If not 0, the step is a scan, in place, that joins so many rows or vectors."""
    divisor: int = 0
    """If not 0, the step ends a pass, and its results are finalized with this."""
    links: Sequence[Link] = ()
    """If there are any, the step adds up nested runs."""
    exact: TapList | None = None
    """If the step's one tap is such a sum, and its results are checked, these are the taps of the whole footprint."""
    run_ends: TapList | None = None
    """These are then the first and the last tap of each of the footprint's runs."""

    @property
    def cycles(self) -> float:
        if self.scan:
            return _CYCLES_PER_ROW_SCAN if self.scans_row else _CYCLES_PER_SCAN
        return _cycles(len(self.taps.buffers))

    @property
    def scans_row(self) -> bool:
        return self.scan > 0 and self.along == len(self.halo) - 1


class Growth(NamedTuple):
    """A step makes windows of this size from so many `parts` of the step before, and `rest` single elements."""

    window: int
    parts: int
    rest: int = 0
    scans: bool = False


def _cycles(taps: int) -> float:
    return _CYCLES_PER_STEP + _CYCLES_PER_TAP * taps


def shortcuts_for(arithmetic: Arithmetic, channels: int, lanes: int) -> Shortcuts:
    if arithmetic.method == "fused" and ITEMSIZE[arithmetic.result] < 8:
        lag = lanes * channels // gcd(lanes, channels)
        return Shortcuts(lanes, twin_lag=pinned(lag) if lag <= _MOST_TWIN_VECTORS * lanes else 0)
    if arithmetic.adds_integers:
        return Shortcuts(lanes, prefix_channels=pinned(channels) if channels <= _MOST_PREFIX_CHANNELS else 0)
    return Shortcuts(max(lanes, _LEAST_SCAN_LANES))


def running_rows(geometry: FilterGeometry, passes: Sequence[Pass], arithmetic: Arithmetic) -> int:
    """Returns the size of the first pass if staging carries it out, as a running sum of rows, and otherwise 0."""
    *outer, rows, _ = geometry.dimensions
    if not arithmetic.adds_integers or passes[0].dims != (rows.dim,) or any([each.axis.size > 1 for each in outer]):
        return 0
    return rows.axis.size if rows.axis.size >= _LEAST_RUNNING_SUM else 0


def steps_for(
    geometry: FilterGeometry, passes: Sequence[Pass], arithmetic: Arithmetic, shortcuts: Shortcuts, running: int
) -> list[TileStep]:
    """Returns the steps that follow staging, which sums so many `running` rows. The last step is no scan."""
    plan = _StepList(geometry, arithmetic, shortcuts)
    if arithmetic.terms is not None:
        plan.terms(passes, arithmetic.terms.number)
        return plan.steps
    if running:
        plan.summed_in_staging(running)
    for each in passes[1:] if running else passes:
        if each.footprint is not None:
            plan.footprint(each)
        elif each.values is not None:
            plan.weighted_line(each.dims[0], np.frombuffer(each.values))
        else:
            plan.box(each.dims[0])
    if not plan.steps:
        plan.copy(divisor=1)
    elif (last := plan.steps[-1]).scan:  # a copy writes the result, and so takes over the division
        plan.steps[-1] = last._replace(divisor=0)
        plan.copy(last.divisor)
    if not arithmetic.rounds_passes:
        plan.steps[-1] = plan.steps[-1]._replace(divisor=arithmetic.divisor)
    return plan.steps


class _StepList:
    def __init__(self, geometry: FilterGeometry, arithmetic: Arithmetic, shortcuts: Shortcuts) -> None:
        self.steps: list[TileStep] = []
        self._arithmetic, self._shortcuts = arithmetic, shortcuts
        self._numbers = {each.dim: number for number, each in enumerate(geometry.dimensions)}
        self._sizes = {each.dim: each.axis.size for each in geometry.dimensions}
        self._halo = tuple([each.axis.size - 1 for each in geometry.dimensions])
        self._row, self._channels = len(self._halo) - 1, geometry.channels.extent
        self._buffer = 0

    def terms(self, passes: Sequence[Pass], number: int) -> None:
        """A term's first step reads the staged tile, in buffer 0, and any others work in a buffer of the term's own.

        Along a dimension that only other terms filter, it reads the middle of each window.
        """
        length, staged_halo, last_steps = len(passes) // number, self._halo, []
        for term in range(number):
            own = passes[term * length :][:length]
            filtered = {self._numbers.get(each.dims[0]) for each in own}
            self._halo = tuple([halo * (along in filtered) for along, halo in enumerate(staged_halo)])
            self._buffer = number - 1 - term if length > 1 else 0  # the last may overwrite the staged tile
            middle, first = (integers(staged_halo) - self._halo) // 2, len(self.steps)
            for each in own:
                self.weighted_line(each.dims[0], np.frombuffer(each.values or b""))
            taps = self.steps[first].taps
            taps = taps._replace(buffers=np.zeros_like(taps.buffers), offsets=taps.offsets + middle)
            self.steps[first] = self.steps[first]._replace(taps=taps)
            last_steps.append(self.steps.pop())
        self.steps += last_steps

    def _append(self, taps: TapList, along: int, scan: int = 0, divisor: int = 0) -> None:
        self.steps.append(TileStep(taps, self._buffer, self._halo, along, scan, divisor))

    def copy(self, divisor: int) -> None:
        self._append(self._line(self._row, [(self._buffer, 0)]), self._row, divisor=divisor)

    def summed_in_staging(self, size: int) -> None:
        self._halo = with_sizes(self._halo, (self._row - 1,), (0,))
        if self._arithmetic.rounds_passes:
            self.copy(divisor=size)

    def box(self, dim: int) -> None:
        along, size = self._numbers.get(dim, self._row), self._sizes.get(dim, 1)
        if along != self._row:
            self._grow(along, [Growth(size, size, scans=size > _MOST_DIRECT_TAPS)])
        elif self._shortcuts.prefix_channels and size > _MOST_DIRECT_TAPS:
            self._by_prefix_sums(size)
        else:
            self._grow(along, _growths_along_row(size, self._arithmetic.reducer.overlap, self._shortcuts.scan_lanes))
        if self._arithmetic.rounds_passes:
            self.steps[-1] = self.steps[-1]._replace(divisor=size)

    def _by_prefix_sums(self, size: int) -> None:
        row, buffer = self._row, self._buffer
        beyond = with_sizes(self._halo, (row,), (size,))  # the sum of a whole row lies one pixel past it
        self.steps.append(TileStep(self._line(row, [(buffer, 0)]), buffer, beyond, row, scan=size))
        self._halo = with_sizes(self._halo, (row,), (0,))
        self._append(self._line(row, [(buffer, size), (buffer, 0)])._replace(subtracts=True), row)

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
            self._append(self._line(along, places), along, scan=parts if scans else 0)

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
        taps = TapList(
            np.full(size, self._buffer, np.int64),
            offsets,
            weights[order],
            twins=twins,
            sums=half - 2 * twins if is_even else 0,
            differences=half if is_odd else 0,
        )
        self._halo = with_sizes(self._halo, (along,), (self._halo[along] + 1 - size,))
        self._append(taps, along, divisor=1)

    def footprint(self, window: Pass) -> None:
        moving = [dim for dim in window.dims if self._sizes.get(dim, 1) > 1]
        mask = np.frombuffer(window.footprint or b"", np.bool_).reshape([self._sizes[dim] for dim in moving])
        numbers = [self._numbers[dim] for dim in moving]
        offsets = np.zeros((np.count_nonzero(mask), len(self._halo)), np.int64)
        offsets[:, numbers] = np.argwhere(mask)
        along = max(numbers, default=self._row)
        if window.values is None:
            taps = self._covering(offsets, along)
        else:
            taps = TapList(np.zeros(len(offsets), np.int64), offsets, np.frombuffer(window.values)[mask.ravel()])
        if self._arithmetic.adds_runs:
            self._by_nested_runs(taps, along)
            return
        self._halo = (0,) * len(self._halo)
        self._append(taps, along, divisor=1)

    def _by_nested_runs(self, taps: TapList, along: int) -> None:
        """Floats are weighed as they are read, so that no sum overflows. Integers are weighed last, and stay exact."""
        assert taps.values is not None
        is_checked, (links, buffers, offsets) = self._arithmetic.method == "checked", chains_of(taps.offsets, along)
        first, last = (1.0, taps.values[0]) if is_checked else (taps.values[0], 1.0)
        chained = TapList(buffers, offsets, np.full(len(buffers), first, np.float64))
        across = max([number for number, halo in enumerate(self._halo) if halo and number != along], default=along)
        self.steps.append(TileStep(chained, 1, with_sizes(self._halo, (along,), (0,)), across, links=links))
        sums = self._line(along, [(1, 0)])._replace(values=np.full(1, last, np.float64))
        writing = TileStep(sums, 1, (0,) * len(self._halo), along)
        if is_checked:
            writing = writing._replace(exact=taps, run_ends=_run_ends(taps.offsets, self._row))
        self.steps.append(writing)

    def _covering(self, offsets: Integers, along: int) -> TapList:
        """Appends steps that grow windows, and returns those that cover each run of taps. They may overlap."""
        starts, lengths = runs_of(offsets, along)
        windows = _best_windows(lengths)
        for buffer, (window, grown) in enumerate(pairwise(windows)):
            taps = self._line(along, [(buffer, offset) for offset in range(0, grown, window)])
            halo = with_sizes(self._halo, (along,), (self._halo[along] + 1 - grown,))
            self.steps.append(TileStep(taps, buffer + 1, halo, along))
        buffers = np.searchsorted(windows, lengths, "right") - 1
        sizes = integers(windows)[buffers]
        counts = -(-lengths // sizes)
        run = np.repeat(counting(len(counts)), counts)
        part = counting(len(run)) - (np.cumsum(counts) - counts)[run]
        covering = starts[run]
        covering[:, along] += np.minimum(part * sizes[run], (lengths - sizes)[run])
        return TapList(buffers[run], covering)

    def _line(self, along: int, places: Sequence[tuple[int, int]]) -> TapList:
        """Returns taps along one dimension. Each place is a buffer and an offset."""
        offsets = np.zeros((len(places), len(self._halo)), np.int64)
        buffers, offsets[:, along] = integers(places).T
        return TapList(buffers, offsets)


def _run_ends(offsets: Integers, along: int) -> TapList:
    starts, lengths = runs_of(offsets, along)
    ends = np.repeat(starts, 2, axis=0)
    ends[1::2, along] += lengths - 1
    return TapList(np.zeros(len(ends), np.int64), ends)


def _twins_first(count: int, lag: int) -> tuple[Integers, int]:
    """Returns an order for so many pairs that starts with twins, and the number of twins.

    A pair's twin has its taps `lag` further in. They may have passed the middle, and so have changed sides.
    """
    single, twins = dict.fromkeys(range(count)), list[int]()
    for outer in range(count):
        inner = count - abs(count - outer - lag)
        if outer != inner and outer in single and inner in single:
            twins += outer, inner
            del single[outer], single[inner]
    return integers([*twins, *single]), len(twins) // 2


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


def _best_windows(lengths: Integers) -> list[int]:
    """Returns the powers of a radix that cover runs of these lengths most cheaply."""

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
