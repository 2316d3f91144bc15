"""The mean of a flat area of integers is whole, so only SciPy's own roundings say whether it is truncated to one less.

Repeating those takes every tap of a large footprint. But they depend on nothing else than the area's level. So a tile
remembers the result for each level, and checks the footprint's runs for flatness, a vector of taps at a time.
"""

from __future__ import annotations

from collections.abc import Callable

from slidewin._cpu.filters.schedule import Arguments
from slidewin._cpu.jit import Builder, Pointer, Value, access

_LEVELS = 64
"""So many levels are remembered, each in the slot that its lowest bits name."""
_NO_LEVEL = 1 << 30
"""An empty slot holds this, which no element of 16 bits can be."""


class FlatAreas:
    """This is one tile's memory of levels and their results."""

    def __init__(self, k: Builder, args: Arguments) -> None:
        assert args.run_ends is not None
        self._k, (self._runs, first_end) = k, args.run_ends
        self._ends = args.offsets.at(first_end)
        self._levels, self._results = (k.spill([k.value(_NO_LEVEL, "int32", _LEVELS)]) for _ in range(2))

    def results(self, windows: Pointer, is_wanted: Value, summed: Callable[[], Value]) -> Value:
        """Returns what `summed` gives for a vector of windows, in the lanes that are wanted. At least one is."""
        k, lanes = self._k, is_wanted.lanes
        numbers = k.iota(lanes)
        (first,) = k.reduce_each(lambda a, b: (k.minimum(a[0], b[0]),), [(k.select(is_wanted, numbers, lanes),)])
        (last,) = k.reduce_each(lambda a, b: (k.maximum(a[0], b[0]),), [(k.select(is_wanted, numbers, 0),)])
        first, last = first.to("int64"), last.to("int64")
        element = k.load(windows.at(first) + self._ends[0])
        is_flat, level = self._all_equal(windows.at(first), last - first, element), element.to("int32")
        slot = (level & (_LEVELS - 1)).to("int64")

        def remembering() -> list[Value]:
            results = summed()
            with k.when(is_flat):
                self._levels[slot], self._results[slot] = level, k.spill([results])[first]
            return [results]

        is_known = is_flat & self._levels[slot].equals(level)
        return k.branch(is_known, lambda: [k.value(self._results[slot], "int32", lanes)], remembering)[0]

    def _all_equal(self, window: Pointer, others: Value, element: Value) -> Value:
        """Returns whether this window and so many others after it hold nothing but one element."""
        k, lanes = self._k, self._k.target.vector_bytes // window.itemsize
        spread = k.variable(0, window.dtype, lanes)
        with k.loop(self._runs, (self._ends, 16)) as (_, ends), k.when(~k.any(spread.value > 0)):
            start = window + ends[0]

            def compare(first: Value, count: Value | None) -> None:
                distance = abs(k.load(start.at(first), lanes) - element)
                spread.value += distance if count is None else k.select(k.first_lanes(count, lanes), distance, 0)

            access.each_vector(k, (ends[1] - ends[0]) // window.itemsize + others + 1, lanes, compare)
        return ~k.any(spread.value > 0)
