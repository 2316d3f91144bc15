"""One of PyTorch's own calls, with the drop-in off and on."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from slidewin._bench.cases import Case
from slidewin._bench.checking import Answer
from slidewin._bench.problem import Storage, make_problem
from slidewin._bench.results import OURS, Row
from slidewin._bench.timing import Contender, duel

_ROUNDS = 7
_WARM_UP = 0.005  # seconds


def measure_drop_in(case: Case, layout: str, dtype: str, direction: str, threads: int, seconds: float) -> list[Row]:
    """No row, if the drop-in leaves all of the call to PyTorch."""
    import slidewin.torch
    from slidewin._bench.peers.pytorch import function

    problem = make_problem(case, Storage("cpu", layout), dtype, direction, threads)
    row = Row(case.name, str(case), layout, dtype, direction, family=case.family)
    with slidewin.torch.enabled():
        call = problem.timed_call(function(case))  # which, for a backward pass, runs the forward one
        result = call()
    if not any(record.ran for record in slidewin.torch.report()):
        return []
    if fault := Answer(problem).fault(result):
        row.notes[OURS] = f"wrong: {fault}"
        return [row]
    off = _warmed("torch", problem.timed_call(function(case)), nullcontext)
    row.seconds = duel(off, _warmed(OURS, call, slidewin.torch.enabled), seconds, _ROUNDS)
    return [row]


def _warmed(name: str, call: Callable[[], object], setting: Callable[[], AbstractContextManager[None]]) -> Contender:
    """Switching takes longer than a turn, and leaves the caches cold and the threads asleep."""

    @contextmanager
    def warm() -> Iterator[None]:
        with setting():
            end = time.perf_counter() + _WARM_UP
            while time.perf_counter() < end:
                call()
            yield

    return Contender(name, call, setting=warm)
