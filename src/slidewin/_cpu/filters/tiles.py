"""How a filter's tiles lie in scratch, what they cost, and which size is best.

A small plane follows a rule. For any other array there is a search, once for each class of sizes.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from slidewin._core import Shape, ceil_div, gcd, minimum, opaque, round_up, select
from slidewin._cpu.loops.grid import SEARCHED_FROM, rounded_for_search

SMALL_PLANE = 1 << 16
"""A plane of so many elements, with its border, takes less time to filter than to search for."""
_ROWS_OF_A_SHARE = 16
"""If threads share a small plane, each takes about so many rows at a time, or half its halo."""

# These costs were measured on Zen 3.
CYCLES_PER_STAGED_VECTOR = 2.0
_CYCLES_PER_WRITTEN_VECTOR = 1.5
_CYCLES_PER_MEMORY_BYTE = 0.1
_CYCLES_PER_ROW = 15
_CYCLES_PER_CUT_ROW = 120
"""A row that tiles cut starts a new stream from memory."""
_CYCLES_PER_TILE = 200
_SLOWDOWNS = (28 << 10, 0.95), (256 << 10, 1.0), (1 << 20, 1.15), (2 << 20, 1.4), (math.inf, 2.0)
"""A tile that takes up to so much scratch is so much slower. That keeps most tiles within 256 KiB."""
_NEAR_BYTES = 24 << 10
_FAR_TAP_SLOWDOWN = 1.6
"""The last step is so much slower if the rows that it joins take more than `_NEAR_BYTES`."""
_SHARED_FROM_CYCLES = 50_000
_IDLE_TILES = 3
"""A launch that is long enough to be shared loses about so many tiles' time while the threads finish."""


class FilterTiles(NamedTuple):
    """This is all that the cost of a launch depends on, but for the `sizes` of a tile that the methods take."""

    outputs: Shape
    halo: Shape
    channels: int
    lanes: int
    """A block has so many elements, in so many `vectors`."""
    vectors: int
    itemsize: int
    """The arithmetic has this size of element."""
    source_itemsize: int
    result_itemsize: int
    buffers: int
    has_running_sum: bool
    steps: tuple[tuple[Shape, float], ...]
    """Each step has its halo here, and its cycles for a vector."""
    rows_of_last_step: int
    """The last step joins so many rows. A single one counts as none, since it is read in order."""

    @property
    def block_bytes(self) -> int:
        return self.lanes * self.itemsize

    def blocks(self, pixels: int) -> int:
        return ceil_div(pixels * self.channels, self.lanes)

    def slots(self, sizes: Shape) -> list[int]:
        """Returns the sizes of a staged tile. Odd ones spread the taps of a window over the sets of the cache."""
        slots = [size + halo for size, halo in zip(sizes, self.halo, strict=True)]
        for number in range(1, len(slots) - 1):
            if any(self.halo[:number]):
                slots[number] |= 1
        return slots

    def pitches(self, sizes: Shape) -> list[int]:
        """Returns the bytes of a buffer, and then the pitch along each dimension."""
        slots = self.slots(sizes)
        blocks = self.blocks(slots[-1])
        if any(self.halo[:-1]):
            blocks |= 1
        pitches = [blocks * self.block_bytes, self.channels * self.itemsize]
        for count in reversed(slots[:-1]):
            pitches.insert(0, pitches[0] * count)
        return [pitches[0] + self.block_bytes, *pitches[1:]]  # a row's last block reads on into the next

    def scratch(self, sizes: Shape) -> int:
        pitches = self.pitches(sizes)
        return self.buffers * pitches[0] + (2 * pitches[-2] if self.has_running_sum else 0)

    def best(self) -> tuple[float, Shape]:
        """Returns the cycles of the launch, and the sizes of its tiles."""
        *planes, rows, pixels = self.outputs
        is_plane = all([count == 1 for count in planes]) and rows > 1
        if is_plane and (rows + self.halo[-2]) * (pixels + self.halo[-1]) * self.channels <= SMALL_PLANE:
            share = max(_ROWS_OF_A_SHARE, self.halo[-2] // 2)
            cycles, shared_rows = self._cycles(self.outputs), ceil_div(rows, ceil_div(rows, share))
            return cycles, (*planes, select(cycles > _SHARED_FROM_CYCLES, shared_rows, rows), pixels)
        outputs = math.prod(self.outputs)
        size_class = self.outputs
        if outputs * self.channels < SEARCHED_FROM:
            size_class = tuple(map(rounded_for_search, self.outputs))
        cycles, sizes = _searched(self._replace(outputs=size_class))
        return cycles * outputs / math.prod(size_class), self._evened(sizes)

    def search(self) -> tuple[float, Shape]:
        """Doubles whichever side gains most, and keeps the best tile on the way."""
        largest = self.outputs
        if self.has_running_sum:
            largest = *[1] * (len(largest) - 2), *largest[-2:]
        sizes = self._evened((1,) * len(self.outputs))
        best, misses = (self._slowed(self._cycles(sizes), sizes), sizes), 0
        while misses < 2 and sizes != largest:
            grown = [self._doubled(sizes, number) for number, size in enumerate(sizes) if size < largest[number]]
            cycles, sizes = min([(self._cycles(each), each) for each in grown])
            candidate = self._slowed(cycles, sizes), sizes
            misses = misses + 1 if candidate >= best and self.scratch(sizes) > _SLOWDOWNS[1][0] else 0
            best = min(best, candidate)
        return best

    def _doubled(self, sizes: Shape, number: int) -> Shape:
        """A side that is short beside its halo catches up at once."""
        size = max(2 * sizes[number], self.halo[number] // 2)
        doubled = self._evened((*sizes[:number], size, *sizes[number + 1 :]))
        return doubled if doubled != sizes else self._evened((*sizes[:number], 2 * size, *sizes[number + 1 :]))

    def _evened(self, sizes: Shape) -> Shape:
        """Returns sizes for no more tiles than these give, all about as large, with rows of whole blocks."""
        *outer, row = [ceil_div(count, ceil_div(count, size)) for count, size in zip(self.outputs, sizes, strict=True)]
        return *outer, minimum(self.outputs[-1], round_up(row, self.lanes // gcd(self.lanes, self.channels)))

    def _count(self, sizes: Shape) -> int:
        return math.prod(map(ceil_div, self.outputs, sizes))

    def _cycles(self, sizes: Shape) -> float:
        def vectors(halo: Shape) -> int:
            *rows, pixels = [size + extra for size, extra in zip(sizes, halo, strict=True)]
            return math.prod(rows) * self.blocks(pixels) * self.vectors

        slots, (*earlier, (last_halo, last_cycles)) = self.slots(sizes), self.steps
        rows = math.prod(slots[:-1]) + math.prod(sizes[:-1])
        per_row = _CYCLES_PER_ROW if sizes[-1] == self.outputs[-1] else _CYCLES_PER_CUT_ROW
        cycles: float = _CYCLES_PER_TILE + rows * per_row
        cycles += vectors(self.halo) * CYCLES_PER_STAGED_VECTOR * (2 if self.has_running_sum else 1)
        cycles += sum([vectors(halo) * per_vector for halo, per_vector in earlier])
        is_far = self.rows_of_last_step * self.blocks(slots[-1]) * self.block_bytes > _NEAR_BYTES
        cycles += vectors(last_halo) * (
            _CYCLES_PER_WRITTEN_VECTOR + last_cycles * select(is_far, _FAR_TAP_SLOWDOWN, 1.0)
        )
        moved = math.prod(slots) * self.source_itemsize + math.prod(sizes) * self.result_itemsize
        return self._count(sizes) * (cycles + moved * self.channels * _CYCLES_PER_MEMORY_BYTE)

    def _slowed(self, cycles: float, sizes: Shape) -> float:
        scratch = self.scratch(sizes)
        slowdown = next(factor for most, factor in _SLOWDOWNS if scratch <= most)
        idle_share = _IDLE_TILES / self._count(sizes) if cycles > _SHARED_FROM_CYCLES else 0
        return cycles * slowdown * (1 + idle_share)


_searched = opaque(lru_cache(maxsize=1024)(FilterTiles.search))
