"""One block of a step: its taps, joined by the schedule's method."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache

from slidewin._core import FLOATS
from slidewin._cpu.filters.flat_areas import FlatAreas
from slidewin._cpu.filters.schedule import Arguments, FilterSchedule, StepRow
from slidewin._cpu.jit import Builder, Pointer, Value
from slidewin._cpu.jit.values import BITS, is_float


class StepTaps:
    def __init__(
        self,
        k: Builder,
        schedule: FilterSchedule,
        args: Arguments,
        step: StepRow[Value],
        flat_areas: FlatAreas | None = None,
    ) -> None:
        self.k, self.schedule, self._args, self.step = k, schedule, args, step
        self._offsets = args.offsets.at(step.first_tap)
        self._values = args.values.of(schedule.reducer.compute).at(step.first_tap)
        self._exact_values = args.exact_values.at(step.first_tap)
        self._flat_areas = flat_areas

    def total(self, place: Pointer) -> Value:
        method, lanes = self.schedule.method, self.schedule.lanes
        if method == "combine":
            total = self._combined(lambda tap: self._load(place, tap, lanes), self.step.singles)
            if not self.schedule.shortcuts.prefix_channels:
                return total
            subtracts = self.step.subtracts > 0
            return self.k.branch(subtracts, lambda: [total - self._load(place, 1, lanes)], lambda: [total])[0]
        if method == "heights":
            return self._with_heights(place)
        total = self._weighted(place, lanes, self._values, fuses=method != "unfused")
        return self._checked(place, total) if method == "checked" else total

    def _load(self, place: Pointer, tap: Value | int, lanes: int) -> Value:
        return self.k.load(place + self._offsets[tap], lanes)

    def _combined(self, term: Callable[[Value | int], Value], others: Value, first: Value | int = 0) -> Value:
        total = self.k.variable(term(first))
        with self.k.loop(others) as (tap,):
            total.value = self.schedule.reducer.combine(total.value, term(tap + 1), careful=True)
        return total.value

    def _with_heights(self, place: Pointer) -> Value:
        """Beside integers, SciPy adds the first height as it is. The others are truncated, and wrap round."""
        k, schedule, singles = self.k, self.schedule, self.step.singles

        def raised(tap: Value | int) -> Value:
            return self._load(place, tap, schedule.lanes) + self._values[tap]

        if is_float(schedule.reducer.compute):
            return self._combined(raised, singles)
        element, height = self._load(place, 0, schedule.lanes), self._exact_values[0]
        if BITS[element.dtype] == 64 and schedule.result not in FLOATS:
            below = height.to("int64") - (height.to("int64").to("float64") > height).to("int64")
            first = element.to("int128") + below.to("int128")
            first += ((first < 0) & (below.to("float64") < height)).to("int128")  # toward zero
        else:
            first = element.to("float64") + height
        others = self._combined(raised, singles, first=k.minimum(singles, 1)).to(first.dtype)
        return k.select(singles > 0, schedule.reducer.combine(first, others, careful=True), first)

    def _weighted(self, place: Pointer, lanes: int, weights: Pointer, fuses: bool) -> Value:
        k, step = self.k, self.step

        def element(tap: Value | int) -> Value:
            return self._load(place, tap, lanes).to(weights.dtype)

        def add(term: Value, tap: Value) -> None:
            weight = weights[tap]
            total.value = k.multiply_add(term, weight, total.value) if fuses else total.value + term * weight

        total, first = k.variable(element(0) * weights[0]), k.value(1)
        if self.schedule.shortcuts.twin_lag:
            with k.loop(step.twins, (first, 4)) as (_, tap):
                total.value = self._with_twins(total.value, place, tap)
            first += 4 * step.twins
        for count, join in ((step.sums, operator.add), (step.differences, operator.sub)):
            with k.loop(count, (first, 2)) as (_, tap):
                add(join(element(tap), element(tap + 1)), tap)
            first += 2 * count
        with k.loop(step.singles, (first, 1)) as (_, tap):
            add(element(tap), tap)
        return total.value

    def _with_twins(self, total: Value, place: Pointer, tap: Value) -> Value:
        """Adds two pairs to `total`. The inner pair reads the outer pair's vectors, moved along by a few."""
        k, lanes = self.k, min(total.lanes, self.k.target.vector_bytes // place.itemsize)
        left, right = place + self._offsets[tap], place + self._offsets[tap + 1]
        lag = self.schedule.shortcuts.twin_lag
        outer_weight, inner_weight = (k.value(self._values[at], total.dtype, lanes) for at in (tap, tap + 2))

        @cache
        def vector(side: Pointer, first: int) -> Value:
            return k.load(side.at(first), lanes)

        totals = {}
        for first in sorted(range(0, total.lanes, lanes), key=lambda first: first % lag):  # so few vectors stay live
            part = k.shuffle([total], range(first, first + lanes))
            part = k.multiply_add(vector(left, first) + vector(right, first), outer_weight, part)
            totals[first] = k.multiply_add(vector(left, first + lag) + vector(right, first - lag), inner_weight, part)
            k.keep_order()
        return k.shuffle([totals[first] for first in sorted(totals)], range(total.lanes))

    def _checked(self, place: Pointer, total: Value) -> Value:
        """Truncates the sums. A vector with one within the tolerance of an integer is summed again, in float64."""
        k, step = self.k, self.step
        tolerance = step.tolerance_bits.bits_as("float64").to(total.dtype)
        low, high = (total - tolerance).to("int32"), (total + tolerance).to("int32")

        def exactly() -> list[Value]:
            # Chains leave so many taps that four sums must run side by side.
            lanes = min(total.lanes, k.target.vector_bytes // (2 if self._args.links else 4))
            taps = StepTaps(
                k, self.schedule, self._args, step._replace(first_tap=step.first_exact_tap, singles=step.exact_singles)
            )
            lows, highs = k.spill([low]), k.spill([high])
            with k.loop(total.lanes, step=lanes) as (first,):
                least = k.load(lows.at(first), lanes)
                is_doubtful, windows = least.differs(k.load(highs.at(first), lanes)), place.at(first)

                def summed() -> Value:
                    return taps._weighted(windows, lanes, taps._exact_values, fuses=False).to("int32")

                with k.when(k.any(is_doubtful)):
                    exact = self._flat_areas.results(windows, is_doubtful, summed) if self._flat_areas else summed()
                    k.store(lows.at(first), k.select(is_doubtful, exact, least))
            return [k.load(lows, total.lanes)]

        return k.branch(k.are_equal(low, high), lambda: [low], exactly, likely=True)[0]
