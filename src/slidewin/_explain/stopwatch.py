"""Times each step where it stands in a model, so that it meets the caches as it always does."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

from slidewin._explain import table
from slidewin._explain.clocked import Clocked
from slidewin._explain.floor import floor_of
from slidewin._graph.step import Step
from slidewin._runtime import clock
from slidewin._runtime.executable import Team

_WARM_UPS, _LEAST_RUNS, _MOST_RUNS, _SECONDS = 2, 3, 25, 1.0


class LeftStep(NamedTuple):
    """This step runs on no kernel of ours."""

    name: str
    shape: tuple[int, ...] | None
    reason: str


class Stopwatch:
    def __init__(self, team: Team, fallback: str, between: str) -> None:
        """The `fallback` runs the steps that are left, and `between` says what Python does outside the graphs."""
        self._team, self._fallback, self._python = team, fallback, LeftStep("Python", None, between)
        self._times: dict[Hashable, tuple[Step | LeftStep, list[float]]] = {}
        self._visits: Counter[Hashable] = Counter()
        """They are counted for one call of the model, which may come to a graph more than once."""
        self._last = perf_counter()

    def explain(self, call: Callable[[], object]) -> table.Explanation:
        """Each step's time is its median over some calls."""
        for _ in range(_WARM_UPS):
            self._time(call)
        self._times.clear()
        runs, end = 0, perf_counter() + _SECONDS
        while runs < _LEAST_RUNS or (runs < _MOST_RUNS and perf_counter() < end):
            self._time(call)
            runs += 1
        steps = [self._described(step, statistics.median(times)) for step, times in self._times.values()]
        return table.Explanation(steps, self._fallback)

    @contextmanager
    def inside(self, graph: Hashable) -> Iterator[None]:
        """The time before and after a graph is Python's."""
        self.record(graph, self._python, perf_counter() - self._last)
        yield
        self._last = perf_counter()

    @contextmanager
    def clocking(self, clocked: Clocked) -> Iterator[None]:
        """Records the steps of the one run of this program that is made inside."""
        start = clock.now()
        yield
        for place, seconds in clocked.seconds_since(start).items():
            self.record((clocked, place), clocked.steps[place], seconds)

    def record(self, key: Hashable, step: Step | LeftStep, seconds: float) -> None:
        self._visits[key] += 1
        self._times.setdefault((key, self._visits[key]), (step, []))[1].append(seconds)

    def _time(self, call: Callable[[], object]) -> None:
        self._visits.clear()
        self._last = perf_counter()
        call()
        self.record(None, self._python, perf_counter() - self._last)

    def _described(self, step: Step | LeftStep, seconds: float) -> table.Step:
        if isinstance(step, LeftStep):
            return table.Step((step.name,), step.shape, seconds, None, step.reason)
        shape = (step.operands[0] if step.op.sums_formula else step.output).shape
        return table.Step(step.names or ("copy",), shape, seconds, floor_of(step, self._team), "")
