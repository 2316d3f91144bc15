"""Checking and timing one case: our calls, the peers' and the floor, side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import slidewin
from slidewin._bench import floor, peers
from slidewin._bench.cases import Case, NormCase
from slidewin._bench.checking import Answer
from slidewin._bench.problem import Problem, Storage, make_problem
from slidewin._bench.results import MULTIPLY, OURS, OURS_OUT, Row, described
from slidewin._bench.timing import Contender, race

_PEER_SLACK = 16  # peers may sum in 16 bits, or keep running sums


@dataclass(frozen=True)
class Method:
    device: str
    """Where operands live: "numpy", "cpu" or "cuda"."""
    threads: int
    seconds: float
    peers: Sequence[str]


def measure_case(case: Case, layout: str, dtypes: Sequence[str], direction: str, method: Method) -> list[Row]:
    """A row for each dtype. All dtypes share one race, so that their ratios are as steady as the leads."""
    if "compile" in method.peers:
        import torch

        torch.compiler.reset()  # or it would stop compiling a function that it has met too often
    rows: list[Row] = []
    contenders: list[Contender] = []
    for dtype in dtypes:
        moved = case.bytes_moved(dtype, direction)
        row = Row(case.name, str(case), layout, dtype, direction, moved, case.flops(direction), family=case.family)
        problem = make_problem(case, Storage(method.device, layout), dtype, direction, method.threads)
        contenders += [
            replace(contender, name=(len(rows), contender.name)) for contender in _contenders(problem, method, row)
        ]
        rows.append(row)
    contenders.sort(key=lambda contender: contender.team or "")  # a change of team costs a pause
    for (number, name), seconds in race(contenders, method.seconds).items():
        rows[number].seconds[name] = seconds
    for row in rows:
        if row.flops and not row.failed and method.device != "cuda":
            row.seconds[MULTIPLY] = row.flops / floor.multiply_rate(row.dtype, method.threads)
    return rows


def _contenders(problem: Problem[Case], method: Method, row: Row) -> list[Contender]:
    """Everything to be timed, already run once; nothing if our result is wrong.

    A peer that fails is left out, and one whose result differs is timed all the same. `row` gets a note of either.
    """
    try:
        answer = Answer(problem)
    except (RuntimeError, ValueError) as error:
        row.notes[OURS] = f"not run, as PyTorch gave no answer to check by (--numpy needs none). {described(error)}"
        return []
    contenders = []
    try:
        if fault := answer.statistics_fault(_our_function(problem.case)):
            row.notes[OURS] = f"wrong: {fault}"
            return []
        for ours in _ours(problem):
            if fault := answer.fault(ours.call()):
                row.notes[OURS] = f"wrong: {fault}"
                return []
            contenders.append(_ready(ours, problem, row))
    except Exception as error:
        row.notes[OURS] = described(error)
        return []
    # Then PyTorch's call is the one that gave the answer. A norm's came from float64, and 1-D has a second variant.
    torch_gave_answer = (
        (problem.dtype, method.device) == ("float32", "cpu")
        and not isinstance(problem.case, NormCase)
        and problem.case.rank > 1
    )
    for name in method.peers:
        is_reference = name == "torch" and torch_gave_answer
        try:
            for peer in peers.contenders(name, problem):
                if not is_reference and (fault := answer.fault(peer.call(), _PEER_SLACK)):
                    row.notes[name] = f"timed, though {fault}"
                contenders.append(_ready(peer, problem, row))
        except Exception as error:
            row.notes[name] = described(error)
    return contenders + [_ready(copy, problem, row) for copy in floor.copies(row.bytes, method.device, method.threads)]


def _our_function(case: Case) -> Callable[..., object]:
    """slidewin's function, taking the operands by position."""
    function = partial(getattr(slidewin, case.op), **case.keywords)
    if isinstance(case, NormCase):
        return lambda x, weight, bias, **others: function(x, weight=weight, bias=bias, **others)
    return function


def _ours(problem: Problem[Case]) -> Iterator[Contender]:
    function = _our_function(problem.case)
    team = "slidewin" if problem.storage.device == "numpy" else "pytorch"
    yield Contender(OURS, problem.timed_call(function), team)
    if problem.direction == "forward" and problem.storage.device != "cuda":  # a replayed graph allocates nothing
        yield Contender(OURS_OUT, problem.timed_call(partial(function, out=problem.result_buffer())), team)


def _ready(contender: Contender, problem: Problem[Case], row: Row) -> Contender:
    """On a GPU, capture the call and note what launching it costs."""
    if problem.storage.device != "cuda":
        return contender
    from slidewin._bench import gpu

    stopwatch, name = gpu.replay_stopwatch(contender.call), str(contender.name)
    row.launch[name] = min(gpu.launch_cost(contender.call), row.launch.get(name, float("inf")))
    return replace(contender, stopwatch=stopwatch)
