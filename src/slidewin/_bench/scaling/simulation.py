"""Replays measured tasks on any number of threads. It follows `_runtime/worker.py` and `claims.py` step by step.

Each thread is a generator, which yields before it touches what threads share. The one whose clock is earliest goes on.
"""

from __future__ import annotations

import heapq
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slidewin._bench.scaling.costs import SPIN, TRANSFER, WAKE_UP
from slidewin._runtime.claims import EMPTY_SHARES_PER_CLAIM, SHARES_PER_GROUP, SPINS_PER_CLAIM


class Launch(NamedTuple):
    """Each task takes its `warm` seconds if it follows the one before on a thread, and otherwise its `cold` ones."""

    cold: Sequence[float]
    warm: Sequence[float]

    @property
    def alone(self) -> float:
        return sum(self.cold[:1]) + sum(self.warm[1:])


Turn = Sequence[Launch]
Segment = Sequence[Turn]


class Outcome(NamedTuple):
    seconds: float
    atomics: int
    """These are all the atomic operations of the launches, but for those that claimed a task."""
    barriers: int


@dataclass
class _Word:
    """A word has a cache line to itself. The core that wrote it last `holds` that, until another reads it."""

    value: int = 0
    holder: int | None = None
    free_at: float = 0


@dataclass
class _Work:
    """This is a shared launch with the tiny ones that follow it, or the turns that threads take whole."""

    tasks: Launch
    threads: int
    serial_seconds: float = 0
    done: _Word = field(default_factory=_Word)
    over_at: float | None = None
    waiting: list[_Thread] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.count = len(self.tasks.cold)
        self.counters = [_Word() for _ in range(min(self.threads, self.count))]
        self.groups = [_Word() for _ in self.counters[::SHARES_PER_GROUP]]

    def first_task(self, share: int) -> int:
        return self.count * min(share, len(self.counters)) // len(self.counters)


Steps = Generator["_Work | None", None, None]
"""A thread yields some work to sleep until that is over, and None to let earlier threads go first."""


def simulate(segments: Sequence[Segment], threads: int) -> Outcome:
    if threads == 1:
        return Outcome(sum([launch.alone for turns in segments for turn in turns for launch in turn]), 0, 0)
    phases = [phase for turns in segments for phase in _phases_of(turns, threads)]
    team, joined = [_Thread(number, threads) for number in range(threads)], _Word()
    steps = [thread.run(phases, joined) for thread in team]
    queue = [(thread.clock, thread.number) for thread in team]
    while queue:
        thread = team[heapq.heappop(queue)[1]]
        for awaited in steps[thread.number]:
            if awaited is None:
                heapq.heappush(queue, (thread.clock, thread.number))
            else:
                awaited.waiting.append(thread)
            break
        while thread.released:
            waiter = thread.released.pop()
            heapq.heappush(queue, (waiter.clock, waiter.number))
    barriers = sum([len(chain) for phase in phases for chain in phase])
    return Outcome(joined.free_at + TRANSFER, sum([thread.atomics for thread in team]), barriers)


def _phases_of(turns: Segment, threads: int) -> Iterator[list[list[_Work]]]:
    """A phase has chains of work that run side by side: one of the whole turns, or one for each turn that is left."""
    whole = len(turns) // threads * threads
    if whole:
        seconds = [sum([launch.alone for launch in turn]) for turn in turns[:whole]]
        yield [[_Work(Launch(seconds, seconds), threads)]]
    if left := turns[whole:]:
        yield [_chain_of(turn, -(-threads // len(left))) for turn in left]


def _chain_of(turn: Turn, threads: int) -> list[_Work]:
    chain: list[_Work] = []
    for launch in turn:
        if chain and len(launch.cold) <= 1:
            chain[-1].serial_seconds += launch.alone
        elif launch.cold:
            chain.append(_Work(launch, threads))
    return chain


class _Thread:
    def __init__(self, number: int, team: int) -> None:
        self.number, self._team, self.clock, self.atomics = number, team, WAKE_UP + number * TRANSFER, 0
        self.released: list[_Thread] = []
        """It has just ended the work that these were waiting for."""
        self._share = self._unseen = self._claimed = self._group = 0

    def run(self, phases: Sequence[Sequence[Sequence[_Work]]], joined: _Word) -> Steps:
        for chains in phases:
            first = self.number * len(chains) // self._team
            for chain in [*chains[first:], *chains[:first]]:
                for work in chain:
                    yield from self._take_part(work)
        yield None
        self._add(joined, 1)

    def _take_part(self, work: _Work) -> Steps:
        seat, shares = self.number % work.threads, len(work.counters)
        self._share, self._unseen = seat % shares, shares
        self.clock += 0 if seat < shares else (SPINS_PER_CLAIM - 1) * SPIN
        yield None
        while self._unseen and (work.over_at is None or self.clock < work.over_at):
            previous = None
            while (task := (yield from self._claim(work))) is not None:
                self.clock += work.tasks.warm[task] if previous == task - 1 else work.tasks.cold[task]
                previous = task
                yield None
            if self._claimed:
                yield from self._report(work)
            else:
                self.clock += SPINS_PER_CLAIM * SPIN
            yield None
        if work.over_at is None:
            yield work
        else:
            self.clock = max(self.clock, work.over_at)

    def _claim(self, work: _Work) -> Generator[None, None, int | None]:
        shares, empty_shares = len(work.counters), 0
        while empty_shares < EMPTY_SHARES_PER_CLAIM and self._unseen:
            counter, group = work.counters[self._share], self._share // SHARES_PER_GROUP
            if self._claimed and group != self._group:
                break
            first, end = work.first_task(self._share), work.first_task(self._share + 1)
            task = first + counter.value
            if counter.holder != self.number:
                counter.holder = None
                self.clock += TRANSFER
                yield None
            if task < end:
                task = first + self._add(counter, 1)
                self.atomics += task >= end
            if task + 1 >= end:
                self._share, self._unseen = (self._share + 1) % shares, self._unseen - 1
            if task < end:
                self._claimed, self._group = self._claimed + 1, group
                return task
            empty_shares += 1
        return None

    def _report(self, work: _Work) -> Steps:
        claimed, self._claimed, first_share = self._claimed, 0, self._group * SHARES_PER_GROUP
        tasks = work.first_task(first_share + SHARES_PER_GROUP) - work.first_task(first_share)
        self.atomics += 1
        if self._add(work.groups[self._group], claimed) + claimed < tasks:
            return
        if len(work.groups) > 1:
            yield None
            self.atomics += 1
            if self._add(work.done, tasks) + tasks < work.count:
                return
        # The word that says that the work is over has to come to this thread, and then go to the others.
        self.atomics += 1
        self.clock += work.serial_seconds + TRANSFER
        work.over_at = self.clock + TRANSFER + SPIN
        for thread in work.waiting:
            thread.clock = max(thread.clock, work.over_at)
        self.released += work.waiting

    def _add(self, word: _Word, amount: int) -> int:
        if word.holder != self.number:
            word.holder = self.number
            self.clock = word.free_at = max(self.clock, word.free_at) + TRANSFER
        word.value += amount
        return word.value - amount
