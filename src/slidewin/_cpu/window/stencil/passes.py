"""Large windows in O(log size) per element: passes over the staged tile that each reduce a few taps.

Four taps make a window of 4, four of those a window of 16, and so on, one axis after another. Nothing is
ever subtracted, so a NaN or a huge value reaches only the windows that hold it, and long sums are blocked.
Where the winning tap is tracked, each buffer has a twin that holds its number within the partial window.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from itertools import count
from typing import NamedTuple

from slidewin._core import ceil_div, minimum
from slidewin._core.window import integers
from slidewin._cpu.jit import Builder, Operand, Pointer, Scalar, Value
from slidewin._cpu.jit.builder import Fold, Item
from slidewin._cpu.jit.frame import Numbers
from slidewin._cpu.window.stencil.schedule import Passes

PASS_VECTORS = 8
"""A pass reduces so many vectors at a time, which may run over the end of the tile."""
_RADICES = (2, 3, 4, 5, 6)
_LOADS_PER_PASS = 3
"""A pass's store and loop cost as much as so many loads."""

_DESTINATION, _BYTES, _FIRST_SOURCE, _SOURCES = range(4)
_OFFSET, _TAP_NUMBER = range(2)
_PASS_WORDS, _SOURCE_WORDS = 4, 2


class PartialWindow(NamedTuple):
    """A partial window lies at `offset` for the tile's first output, and its first tap has this `number`."""

    buffer: int
    offset: int
    number: int = 0

    def moved(self, step: PartialWindow, times: int = 1) -> PartialWindow:
        return PartialWindow(self.buffer, self.offset + times * step.offset, self.number + times * step.number)


class Progressions(NamedTuple):
    """An axis's taps form a run in each stride phase, which has a first tap and a count. All have one step."""

    runs: Sequence[tuple[PartialWindow, int]]
    step: PartialWindow


class PassPlan:
    """This plans the passes that reduce these axes. The last few pieces, `final`, are left to the blocks."""

    def __init__(
        self, axes: Sequence[Progressions], overlap: bool, origin: int = 0, size: int = 0, buffer_bytes: int = 0
    ) -> None:
        self._overlap, self._buffer_bytes = overlap, buffer_bytes
        self._rows: list[tuple[int, int, int, int]] = []
        self._sources: list[tuple[int, int]] = []
        self._ends = {0: origin + size}  # of the valid data in each live buffer
        self.buffers = 1
        self.final = [PartialWindow(0, origin)]
        for axis in axes:
            base = self.final[0] if len(self.final) == 1 else self._add_pass(self.final, keep=False)
            self.final = self._reduce(axis, base)
        self.loads, self.stores = len(self._sources), len(self._rows)

    def arguments(self) -> Passes[int, Numbers]:
        tables = integers(self._rows), integers(self._sources)
        return Passes(len(self._rows), *tables, self.buffers * self._buffer_bytes)

    def address(self, piece: PartialWindow) -> int:
        return piece.buffer * self._buffer_bytes + piece.offset

    def _add_pass(self, pieces: Sequence[PartialWindow], keep: bool) -> PartialWindow:
        """Combines pieces into a free buffer, or over themselves. Buffer 0 keeps its padding for the next tile."""
        free = (number for number in count(1) if number not in self._ends)
        buffer = next(free) if keep or pieces[0].buffer == 0 else pieces[0].buffer
        size = reduce(minimum, [self._ends[piece.buffer] - piece.offset for piece in pieces])
        self._rows.append((buffer * self._buffer_bytes, size, len(self._sources), len(pieces)))
        self._sources += [(self.address(piece), piece.number) for piece in pieces]
        self._ends = {**(self._ends if keep else {}), buffer: size}
        self.buffers = max(self.buffers, buffer + 1)
        return PartialWindow(buffer, 0)

    def _reduce(self, axis: Progressions, base: PartialWindow) -> list[PartialWindow]:
        levels = [(1, base)]
        for radix in _cheapest(tuple(taps for _, taps in axis.runs), self._overlap)[1]:
            size, base = levels[-1]
            if size * radix > min(taps for _, taps in axis.runs):
                break
            pieces = [base.moved(axis.step, tap * size) for tap in range(radix)]
            is_needed_later = not self._overlap and any(taps % (size * radix) for _, taps in axis.runs)
            levels.append((size * radix, self._add_pass(pieces, keep=is_needed_later)))
        pieces = []
        for start, taps in axis.runs:
            done = 0
            for size, base in reversed(levels):
                while done + size <= taps or (self._overlap and done < taps):
                    pieces.append(base.moved(start).moved(axis.step, min(done, taps - size)))
                    done += size
        return pieces


@lru_cache(maxsize=4096)
def _cheapest(counts: tuple[int, ...], overlap: bool) -> tuple[int, tuple[int, ...]]:
    """Returns the fewest loads that reduce runs of so many taps, and the radices of the passes that take them."""
    best: tuple[int, tuple[int, ...]] = sum(counts), ()
    for radix in (radix for radix in _RADICES if radix <= min(counts)):
        remaining = tuple(ceil_div(taps, radix) if overlap else taps // radix for taps in counts)
        loads, radices = _cheapest(remaining, overlap)
        left_over = 0 if overlap else sum(taps % radix for taps in counts)
        best = min(best, (loads + left_over + radix + _LOADS_PER_PASS, (radix, *radices)))
    return best


def read_piece(
    k: Builder, place: Pointer, lanes: int, passes: Passes[Value, Pointer], tap_type: Scalar | None, number: Operand
) -> Item:
    """Loads partial windows and, given a `tap_type`, the numbers of their winning taps, counted on from `number`."""
    values = k.load(place, lanes)
    return (values,) if tap_type is None else (values, k.load(place.of(tap_type) + passes.twin, lanes) + number)


def run_passes(
    k: Builder,
    scratch: Pointer,
    passes: Passes[Value, Pointer],
    lanes: int,
    tap_type: Scalar | None,
    combine: Callable[[Item, Item], Item],
) -> None:
    width, vectors = lanes * scratch.itemsize, PASS_VECTORS // (1 if tap_type is None else 2)
    with k.loop(passes.number, (passes.table, 8 * _PASS_WORDS)) as (_, row):
        destination = scratch + row[_DESTINATION]
        first, more = passes.sources.at(_SOURCE_WORDS * row[_FIRST_SOURCE]), row[_SOURCES] - 1
        with k.loop(row[_BYTES], step=vectors * width) as (offset,):

            def read(source: Pointer) -> list[Item]:
                start, number = scratch + offset + source[_OFFSET], source[_TAP_NUMBER]
                return [
                    read_piece(k, start + vector * width, lanes, passes, tap_type, number) for vector in range(vectors)
                ]

            totals = Fold(k, combine, read(first))
            with k.loop(more, (first.at(_SOURCE_WORDS), 8 * _SOURCE_WORDS)) as (_, source):
                totals.add(read(source))
            for vector, (values, *taps) in enumerate(totals.items):
                k.store(destination + offset + vector * width, values)
                for numbers in taps:
                    k.store(destination + offset + passes.twin + vector * width, numbers)
