"""The size of a tile. It depends on the shape and on the kernel's costs, and never on the threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from slidewin._core import Axis, Shape, ceil_div, opaque, pinned, round_up
from slidewin._cpu.loops.grid import rounded_for_search

_CYCLES_PER_TILE, _CYCLES_PER_ROW, _CYCLES_PER_CUT_ROW = 300, 30, 120
_SLOWDOWN = 0.12
"""A tile's time grows with this power of its bytes, once they outgrow the kernel's cache."""
_IDLE_TILES = 4
"""Threads lose about so many tiles' time while they finish."""
_MOST_BYTES, _MOST_GROWTH = 16 << 20, 2.5
"""A tile takes at most so many bytes, or so many times those of a single window."""


class Costs(NamedTuple):
    """These are a kernel's cycles and bytes. A *plane* is what a tile holds along the window's own dimensions."""

    per_input: float
    per_output: float
    bytes_per_input: int
    cached_bytes: int
    per_row: float = 0
    """Each row of outputs takes so many more, as for a vector that is only partly used."""
    per_plane: float = 0
    per_output_and_input: float = 0
    """Each output takes so many cycles more for each input of its plane."""
    bytes_per_input_of_a_plane: int = 0
    bytes_per_column: int = 0
    height: int = 1
    """A tile's rows are a multiple of this."""


class _Search(NamedTuple):
    outputs: Shape
    windows: tuple[tuple[int, int], ...]
    """Each dimension has its window's extent and stride."""
    channels: int
    costs: Costs

    def best(self) -> tuple[float, Shape]:
        """Doubles whichever side gains most. Returns the cycles of an output in the best tile on the way, and that."""
        sizes = *[1] * (len(self.outputs) - 2), self.costs.height, 1
        best, most_bytes = (self._score(sizes), sizes), max(_MOST_BYTES, _MOST_GROWTH * self._bytes(sizes))
        while grown := [each for each in self._grown(sizes) if self._bytes(each) <= most_bytes]:
            score, sizes = min([(self._score(each), each) for each in grown])
            best = min(best, (score, sizes))
        return self._cycles(best[1]), best[1]

    def _grown(self, sizes: Shape) -> list[Shape]:
        return [
            (*sizes[:dim], min(2 * size, outputs), *sizes[dim + 1 :])
            for dim, (size, outputs) in enumerate(zip(sizes, self.outputs, strict=True))
            if size < outputs
        ]

    def _slots(self, sizes: Shape) -> list[int]:
        return [(size - 1) * stride + extent for size, (extent, stride) in zip(sizes, self.windows, strict=True)]

    def _of_a_plane(self, counts: Sequence[int]) -> int:
        return math.prod([count for count, (extent, _) in zip(counts, self.windows, strict=True) if extent > 1])

    def _bytes(self, sizes: Shape) -> int:
        slots, costs = self._slots(sizes), self.costs
        staged = math.prod(slots) * self.channels * costs.bytes_per_input
        return staged + self._of_a_plane(slots) * costs.bytes_per_input_of_a_plane + slots[-1] * costs.bytes_per_column

    def _cycles(self, sizes: Shape) -> float:
        slots, costs = self._slots(sizes), self.costs
        per_row = _CYCLES_PER_ROW if sizes[-1] >= self.outputs[-1] else _CYCLES_PER_CUT_ROW
        staging = _CYCLES_PER_TILE + math.prod(slots[:-1]) * (per_row + slots[-1] * self.channels * costs.per_input)
        in_plane = costs.per_plane / self._of_a_plane(sizes) + costs.per_output_and_input * self._of_a_plane(slots)
        return (
            (staging + math.prod(sizes[:-1]) * costs.per_row) / (math.prod(sizes) * self.channels)
            + in_plane
            + costs.per_output
        )

    def _score(self, sizes: Shape) -> float:
        slowdown = max(1, self._bytes(sizes) / self.costs.cached_bytes) ** _SLOWDOWN
        return float(self._cycles(sizes) * slowdown * (1 + _IDLE_TILES * math.prod(sizes) / math.prod(self.outputs)))


_searched = opaque(lru_cache(maxsize=1024)(_Search.best))


def best_tile(axes: Sequence[Axis], channels: int, costs: Costs) -> tuple[float, Shape]:
    """Returns the cycles of all outputs, and the sizes of even tiles."""
    windows = pinned(tuple([(axis.extent, axis.stride) for axis in axes]))
    outputs = [axis.outputs for axis in axes]
    cycles, sizes = _searched(_Search(tuple(map(rounded_for_search, outputs)), windows, channels, costs))
    *planes, rows, pixels = [ceil_div(count, ceil_div(count, size)) for count, size in zip(outputs, sizes, strict=True)]
    return cycles * math.prod(outputs) * channels, (*planes, round_up(rows, costs.height), pixels)
