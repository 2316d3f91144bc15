"""Timing of several contenders in alternating rounds, so that a change in the machine's speed meets them all."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

Times = dict[Any, float]
"""Times are the seconds of a call, by the name of the contender."""

_WARM_UP = 0.005  # seconds of calls that are not timed, where the caches are cold and the threads asleep
_VERY_SLOW = 2.0  # seconds a call, at which one repeat is enough
_SHORT_TURN = 0.05  # seconds, the longest turn of a duel
_BEATEN_AT_ONCE, _BEATEN = 3, 1.3  # times the best variant's time, past which one drops out after one turn, or later
_OVERTIME = 4  # times its share of seconds, past which a contender stops


@dataclass
class Contender:
    """A contender is one way to do a job. Those with the same `name` are variants, and the fastest stands for all."""

    name: Any
    call: Callable[[], object]
    team: str | None = None
    """Contenders of one team wake the same worker threads."""
    setting: Callable[[], AbstractContextManager[object]] = nullcontext
    """The setting is entered around each turn, outside the timing."""
    stopwatch: Callable[[], float] | None = None
    """The stopwatch gives the seconds of one call, where the host's clock cannot tell."""
    turns: list[float] = field(default_factory=list)
    spent: float = 0.0

    def take_turn(self, seconds: float) -> None:
        """Calls for this long, and at least once, and notes the median."""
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


def race(contenders: Sequence[Contender], seconds: float, rounds: int = 5) -> Times:
    """Returns the median of the best turn of each name. Each contender runs for about `seconds` in all."""
    best: Times = {}
    several_teams = len({contender.team for contender in contenders} - {None}) > 1
    awake: str | None = None
    with no_collection():
        for number in range(rounds):
            for contender in contenders if number % 2 == 0 else reversed(contenders):
                if number and _has_run_enough(contender, best[contender.name], seconds):
                    continue
                if several_teams and contender.team and contender.team != awake:
                    let_threads_sleep()
                awake = contender.team or awake
                contender.take_turn(seconds / rounds)
                best[contender.name] = min(best.get(contender.name, float("inf")), contender.turns[-1])
    return best


def duel(contenders: Sequence[Contender], seconds: float, rounds: int) -> Times:
    """Returns the times of two contenders that may differ by less than the machine's speed does.

    They take short turns for at least `rounds`, and `seconds` each. The first gets its median, and the second that
    times the median ratio of the two within a round.
    """
    first, second = contenders
    with no_collection():
        while len(first.turns) < rounds or first.spent < seconds:
            for contender in (first, second) if len(first.turns) % 2 == 0 else (second, first):
                contender.take_turn(turn_length(seconds, rounds))
    ratio = statistics.median(b / a for a, b in zip(first.turns, second.turns, strict=True))
    return {first.name: statistics.median(first.turns), second.name: statistics.median(first.turns) * ratio}


def turn_length(seconds: float, rounds: int) -> float:
    return min(seconds / rounds, _SHORT_TURN)


def warm_up(call: Callable[[], object]) -> None:
    end = time.perf_counter() + _WARM_UP
    while time.perf_counter() < end:
        call()


def _has_run_enough(contender: Contender, best_variant: float, seconds: float) -> bool:
    fastest = min(contender.turns)
    if len(contender.turns) == 1:
        return fastest > max(_VERY_SLOW, seconds) or fastest > _BEATEN_AT_ONCE * best_variant
    return contender.spent > _OVERTIME * seconds or fastest > _BEATEN * best_variant


def let_threads_sleep() -> None:
    """Waits until the process is idle: worker threads spin after a call, and would slow the next team."""
    for _ in range(30):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


@contextmanager
def no_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
