"""Sorting networks that give some ranks of a few windows, one below the other.

The windows share most of their taps. Those that all share are sorted once, and what can then no longer be a wanted rank
is dropped. Each half of the windows merges in the taps that it shares, and so on down to single windows (Adams 2021,
"Fast median filters using separable sorting networks"). A comparison that no result needs is never made.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from slidewin._core import Shape

Tap = Shape
"""A tap has an offset along each dimension. The last but one counts rows."""


class Wire(NamedTuple):
    """A wire is the smaller or the larger result of a comparison, or else a tap, which has no comparison."""

    comparison: int | None
    source: bool | Tap
    """This is the tap, or whether the wire is the larger result."""


class SortingNetwork(NamedTuple):
    comparisons: list[tuple[Wire, Wire]]
    results: list[list[Wire]]
    """Each window has its wanted ranks here, in ascending order."""
    needed: frozenset[Wire]
    """These are the wires on which the results depend."""


class _Builder:
    def __init__(self) -> None:
        self.numbers: dict[tuple[Wire, Wire], int] = {}

    def merged(self, a: Sequence[Wire], b: Sequence[Wire]) -> list[Wire]:
        """This is Batcher's odd-even merge of two sorted lists. An equal comparison is made only once."""
        if not a or not b:
            return list(a or b)
        if len(a) == len(b) == 1:
            number = self.numbers.setdefault((a[0], b[0]), len(self.numbers))
            return [Wire(number, False), Wire(number, True)]
        even, odd = self.merged(a[::2], b[::2]), self.merged(a[1::2], b[1::2])
        pairs = min(len(odd), len(even) - 1)
        middle = [wire for at in range(pairs) for wire in self.merged([odd[at]], [even[at + 1]])]
        return [even[0], *middle, *odd[pairs:], *even[pairs + 1 :]]

    def all_merged(self, lists: Sequence[Sequence[Wire]]) -> list[Wire]:
        if len(lists) <= 1:
            return list(lists[0]) if lists else []
        half = len(lists) // 2
        return self.merged(self.all_merged(lists[:half]), self.all_merged(lists[half:]))

    def sorted_taps(self, taps: Iterable[Tap]) -> list[Wire]:
        """Each row is sorted by itself first, so that other windows can use it too."""
        return self.all_merged([self.all_merged([[Wire(None, tap)] for tap in row]) for row in rows_of(taps)])

    def selected(self, windows: Sequence[frozenset[Tap]], ranks: range, core: Sequence[Wire]) -> list[list[Wire]]:
        """Each window still has these taps to meet. The `ranks` count among those and the sorted `core`."""
        shared = frozenset.intersection(*windows)
        core, rests = self.merged(core, self.sorted_taps(shared)), [window - shared for window in windows]
        dropped = max(0, ranks.start - len(rests[0]))
        core, ranks = core[dropped : ranks.stop], range(ranks.start - dropped, ranks.stop - dropped)
        if len(windows) == 1:
            return [list(core)]
        half = len(windows) // 2
        return self.selected(rests[:half], ranks, core) + self.selected(rests[half:], ranks, core)


def rows_of(taps: Iterable[Tap]) -> list[tuple[Tap, ...]]:
    return [tuple(row) for _, row in groupby(sorted(taps), key=lambda tap: tap[:-1])]


def windows_below(taps: Iterable[Tap], height: int, stride: int) -> list[frozenset[Tap]]:
    """Returns the taps of so many windows, each `stride` rows below the one before."""
    return [frozenset([(*tap[:-2], tap[-2] + row * stride, tap[-1]) for tap in taps]) for row in range(height)]


@lru_cache(maxsize=8)
def network_for(taps: tuple[Tap, ...], ranks: range, height: int, stride: int) -> SortingNetwork:
    builder = _Builder()
    results = builder.selected(windows_below(taps, height, stride), ranks, core=())
    comparisons = list(builder.numbers)
    needed = {wire for wires in results for wire in wires}
    for number in reversed(range(len(comparisons))):
        if Wire(number, False) in needed or Wire(number, True) in needed:
            needed.update(comparisons[number])
    return SortingNetwork(comparisons, results, frozenset(needed))
