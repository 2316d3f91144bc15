"""Timing of several contenders in alternating rounds, so that a change in the machine's speed meets them all."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

ROUNDS = 5

_VERY_SLOW = 2.0  # seconds a call, at which one repeat is enough
_SHORT_TURN = 0.05  # seconds, the longest turn of a duel
_BEATEN_AT_ONCE, _BEATEN = 3, 1.3  # times the best variant's time, past which one drops out after one turn, or later
_OVERTIME = 4  # times its share of seconds, past which a contender stops


@dataclass
class Contender:
    """One way to do a job. Contenders with the same `name` are variants, and the fastest stands for them all."""

    name: Hashable
    call: Callable[[], object]
    team: str | None = None
    """Whose worker threads it wakes, if any."""
    setting: Callable[[], AbstractContextManager[object]] = nullcontext
    """Entered around each turn, outside the timing."""
    stopwatch: Callable[[], float] | None = None
    """Seconds for one call, where the host's clock cannot tell."""
    turns: list[float] = field(default_factory=list)
    spent: float = 0.0

    def take_turn(self, seconds: float) -> None:
        """Call for this long, and at least once, and note the median."""
        samples: list[float] = []
        sample = self.stopwatch or self._time_call
        with self.setting():
            start = time.perf_counter()
            while not samples or time.perf_counter() - start < seconds:
                samples.append(sample())
            self.spent += time.perf_counter() - start
        self.turns.append(statistics.median_low(samples))

    def _time_call(self) -> float:
        start = time.perf_counter()
        self.call()
        return time.perf_counter() - start


def race(contenders: Sequence[Contender], seconds: float, rounds: int = ROUNDS) -> dict[Any, float]:
    """Seconds a call for each name: the median of its best turn. Each contender runs for about `seconds` in all."""
    best: dict[Any, float] = {}
    several_teams = len({contender.team for contender in contenders} - {None}) > 1
    awake: str | None = None
    with _no_collection():
        for number in range(rounds):
            for contender in contenders if number % 2 == 0 else reversed(contenders):
                if number and _has_run_enough(contender, best[contender.name], seconds):
                    continue
                if several_teams and contender.team and contender.team != awake:
                    _let_threads_sleep()
                awake = contender.team or awake
                contender.take_turn(seconds / rounds)
                best[contender.name] = min(best.get(contender.name, float("inf")), contender.turns[-1])
    return best


def duel(first: Contender, second: Contender, seconds: float, rounds: int) -> dict[Any, float]:
    """Seconds a call, for two contenders that may differ by less than the machine's speed does.

    They take short turns for at least `rounds`, and `seconds` each. `first` gets its median, and `second` that
    times the median ratio of the two within a round.
    """
    with _no_collection():
        while len(first.turns) < rounds or first.spent < seconds:
            for contender in (first, second) if len(first.turns) % 2 == 0 else (second, first):
                contender.take_turn(min(seconds / rounds, _SHORT_TURN))
    ratio = statistics.median(b / a for a, b in zip(first.turns, second.turns, strict=True))
    return {first.name: statistics.median(first.turns), second.name: statistics.median(first.turns) * ratio}


def _has_run_enough(contender: Contender, best_variant: float, seconds: float) -> bool:
    fastest = min(contender.turns)
    if len(contender.turns) == 1:
        return fastest > max(_VERY_SLOW, seconds) or fastest > _BEATEN_AT_ONCE * best_variant
    return contender.spent > _OVERTIME * seconds or fastest > _BEATEN * best_variant


def _let_threads_sleep() -> None:
    """Wait until the process is idle: worker threads spin for a while after a call, and would slow the next team."""
    for _ in range(30):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


@contextmanager
def _no_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
