"""Large windows in O(log size) per element: passes over the staged tile that each reduce a few taps.

Four taps make a window of 4, four of those a window of 16, and so on, one axis after another. Nothing is
ever subtracted, so a NaN or a huge value reaches only the windows that hold it, and long sums are blocked.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.values import Pointer, Value
from slidewin._cpu.stencil.schedule import PASS_VECTORS, Passes

_RADIX = 4
_FEW = 5


class Progressions(NamedTuple):
    """An axis's taps, as byte offsets: a (start, count) for each stride phase, with one step."""

    runs: Sequence[tuple[int, int]]
    step: int


class Program:
    """The passes that reduce these axes. The last few taps are left to the blocks, at the offsets `final`."""

    def __init__(self, axes: Sequence[Progressions], overlap: bool, origin: int, size: int, buffer_bytes: int) -> None:
        self._overlap, self._buffer_bytes = overlap, buffer_bytes
        self._rows: list[tuple[int, int, int, int]] = []
        self._sources: list[int] = []
        self._ends = {0: origin + size}  # of the valid data in each live buffer
        self.buffers = 1
        pieces = [(0, origin)]
        for axis in axes:
            pieces = self._reduce(axis, *(pieces[0] if len(pieces) == 1 else self._add(pieces, keep=False)))
        self.final = [self._address(piece) for piece in pieces]
        self.loads = len(self._sources)
        self.stores = len(self._rows)

    def arguments(self) -> Passes:
        return Passes(len(self._rows), np.array(self._rows, np.int64), np.array(self._sources, np.int64))

    def _address(self, piece: tuple[int, int]) -> int:
        return piece[0] * self._buffer_bytes + piece[1]

    def _add(self, pieces: Sequence[tuple[int, int]], keep: bool) -> tuple[int, int]:
        """Combine (buffer, offset) pieces into a free buffer. Buffer 0 keeps its padding for the next tile."""
        buffer = next(number for number in count(1) if number not in self._ends)
        size = min(self._ends[source] - offset for source, offset in pieces)
        self._rows.append((buffer * self._buffer_bytes, size, len(self._sources), len(pieces)))
        self._sources += map(self._address, pieces)
        self._ends = {**(self._ends if keep else {}), buffer: size}
        self.buffers = max(self.buffers, buffer + 1)
        return buffer, 0

    def _reduce(self, axis: Progressions, buffer: int, base: int) -> list[tuple[int, int]]:
        longest = max(taps for _, taps in axis.runs)
        levels = [(1, buffer, base)]
        while longest > levels[-1][0] * (_FEW if len(axis.runs) == 1 else 3):
            size, buffer, base = levels[-1]
            radix = min(_RADIX, round(math.sqrt(longest / size)))
            pieces = [(buffer, base + tap * size * axis.step) for tap in range(radix)]
            levels.append((size * radix, *self._add(pieces, keep=not self._overlap)))
        pieces = []
        for start, taps in axis.runs:
            done = 0
            for size, buffer, base in reversed(levels):
                while done + size <= taps or (self._overlap and done < taps):
                    pieces.append((buffer, base + start + min(done, taps - size) * axis.step))
                    done += size
        return pieces


def run_passes(
    k: Builder, scratch: Pointer, passes: Passes, lanes: int, combine: Callable[[Value, Value], Value]
) -> None:
    width = lanes * scratch.itemsize
    with k.loop(passes.number, (passes.table, 32)) as (_, row):
        target, sources, more = scratch + row[0], passes.sources.at(row[2]), row[3] - 1
        with k.loop(row[1], step=PASS_VECTORS * width) as (offset,):

            def read(source: Value) -> list[Value]:
                start = scratch + offset + source
                return [k.load(start + vector * width, lanes) for vector in range(PASS_VECTORS)]

            totals = [k.variable(vector) for vector in read(sources[0])]
            with k.loop(more) as (number,):
                for total, vector in zip(totals, read(sources[number + 1]), strict=True):
                    total.value = combine(total.value, vector)
            for number, total in enumerate(totals):
                k.store(target + offset + number * width, total.value)
