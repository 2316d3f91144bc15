"""One of PyTorch's own calls, with the drop-in off and on."""

from __future__ import annotations

from slidewin._bench.cases import Case
from slidewin._bench.checking import Answer
from slidewin._bench.problem import Storage, make_problem
from slidewin._bench.results import OURS, Row
from slidewin._bench.timing import Contender, duel

_ROUNDS = 7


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
    off = Contender("torch", problem.timed_call(function(case)))
    off.call()
    row.seconds = duel(off, Contender(OURS, call, setting=slidewin.torch.enabled), seconds, _ROUNDS)
    return [row]
