"""The jobs of single layers: our calls beside the peers' and the floor, or PyTorch's with the drop-in off and on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import slidewin
from slidewin._bench import floor, peers
from slidewin._bench.case import Case
from slidewin._bench.checking import Answer
from slidewin._bench.job import Job, Request
from slidewin._bench.results import MULTIPLY, OURS, OURS_OUT, ResultRow, described, require_right
from slidewin._bench.timing import Contender, Times, duel, race, warm_up
from slidewin._bench.trial import Storage, Trial, make_trial

_PEER_SLACK = 16  # peers may sum in 16 bits, or keep running sums
_DROP_IN_ROUNDS = 7


def layer_jobs(request: Request, case: Case) -> Iterator[Job]:
    """Yields jobs in which all dtypes share one race, so that their ratios are as steady as the leads."""
    on_arrays, on_gpu = request.device == "numpy", request.device == "cuda"
    if on_arrays and set(request.directions) - {"forward"}:
        raise ValueError("NumPy arrays have no gradients: a backward pass needs PyTorch's tensors")
    directions = ("forward",) if on_arrays else request.directions or request.usual_directions
    if set(directions) - {"forward"} and not all("float" in dtype for dtype in request.dtypes):
        raise ValueError("integers have no gradients: a backward pass needs a floating-point dtype")
    case = case.on_gpu() if on_gpu else case
    dtypes = request.dtypes or case.dtypes
    groups = [[dtype] for dtype in dtypes] if on_gpu else [dtypes]  # together they may not fit a GPU
    for direction, layout, group in itertools.product(directions, request.layouts or case.layouts, groups):
        blank = ResultRow(case.name, str(case), layout, "", direction, flops=case.flops(direction), family=case.family)
        rows = [replace(blank, dtype=dtype, bytes=case.bytes_moved(dtype, direction)) for dtype in group]
        contenders = partial(checked_contenders, request, case, request.peers_for(direction))
        yield Job(f"{case.name} {layout} {direction}", rows, contenders, _race_by_team)


def drop_in_jobs(request: Request, case: Case) -> Iterator[Job]:
    if request.device != "cpu" or not all("float" in dtype for dtype in request.dtypes):
        raise ValueError("the drop-in suite needs PyTorch's tensors, of a floating-point dtype")
    directions = request.directions or request.usual_directions
    for direction, layout in itertools.product(directions, request.layouts or case.layouts):
        for dtype in request.dtypes or case.dtypes:
            row = ResultRow(case.name, str(case), layout, dtype, direction, family=case.family)
            contenders = partial(_off_and_on, request, case)
            yield Job(f"{row.label} {direction}", [row], contenders, partial(duel, rounds=_DROP_IN_ROUNDS))


def _race_by_team(contenders: Sequence[Contender], seconds: float) -> Times:
    return race(sorted(contenders, key=lambda contender: contender.team or ""), seconds)  # a change costs a pause


def _trial(request: Request, case: Case, row: ResultRow) -> Trial:
    return make_trial(case, Storage(request.device, row.layout), row.dtype, row.direction, request.threads)


def checked_contenders(
    request: Request, case: Case, peer_names: Sequence[str], row: ResultRow, with_floor: bool = True
) -> Iterator[Contender]:
    """Leaves out a peer that fails, and yields one whose result differs all the same. `row` gets a note of either."""
    trial = _trial(request, case, row)
    try:
        answer = Answer(trial)
    except (RuntimeError, ValueError) as error:
        row.notes[OURS] = f"not run, as PyTorch gave no answer to check by (--numpy needs none). {described(error)}"
        return
    ready = partial(_captured, row) if request.device == "cuda" else lambda contender: contender
    yield from map(ready, _ours(trial, answer))
    if request.against:
        return
    # Then PyTorch's call is the one that gave the answer. A norm's came from float64, and 1-D has a second variant.
    torch_gave_answer = (row.dtype, request.device) == ("float32", "cpu") and case.family != "norm" and case.rank > 1
    for name in peer_names:
        is_reference = name == "torch" and torch_gave_answer
        with row.noting_failure(name):
            for peer in peers.contenders(name, trial):
                if not is_reference and (fault := answer.fault(peer.call(), _PEER_SLACK)):
                    row.notes[name] = f"timed, though {fault}"
                yield ready(peer)
    if not with_floor:
        return
    yield from map(ready, floor.copies(row.bytes, request.device, request.threads))
    if row.flops and request.device != "cuda":
        row.seconds[MULTIPLY] = row.flops / floor.multiply_rate(row.dtype, request.threads)


def _ours(trial: Trial, answer: Answer) -> Iterator[Contender]:
    case, device = trial.case, trial.storage.device
    by_name = partial(getattr(slidewin, case.op), **case.keywords)

    def norm(x: object, weight: object, bias: object, **others: object) -> object:
        return by_name(x, weight=weight, bias=bias, **others)

    function: Callable[..., object] = norm if case.family == "norm" else by_name
    require_right(answer.statistics_fault(function))
    functions = {OURS: function}
    if trial.direction == "forward" and device != "cuda":  # a replayed graph allocates nothing
        functions[OURS_OUT] = partial(function, out=trial.result_buffer())
    for name, function in functions.items():
        call = trial.timed_call(function)
        require_right(answer.fault(call()))
        yield Contender(name, call, "slidewin" if device == "numpy" else "pytorch")


def _captured(row: ResultRow, contender: Contender) -> Contender:
    """Captures the call in a CUDA graph, and notes what launching it costs."""
    from slidewin._bench import gpu

    stopwatch, name = gpu.replay_stopwatch(contender.call), str(contender.name)
    row.launch[name] = min(gpu.launch_cost(contender.call), row.launch.get(name, float("inf")))
    return replace(contender, stopwatch=stopwatch)


def _off_and_on(request: Request, case: Case, row: ResultRow) -> Iterator[Contender]:
    """Yields nothing if the drop-in leaves all of the call to PyTorch, unless another version might take it."""
    import slidewin.torch
    from slidewin._bench.peers.pytorch import function

    trial = _trial(request, case, row)
    with slidewin.torch.enabled():
        call = trial.timed_call(function(case))  # which, for a backward pass, runs the forward one
        result = call()
    if request.against or any(record.ran for record in slidewin.torch.report()):
        require_right(Answer(trial).fault(result))
        yield _warmed("torch", trial.timed_call(function(case)), nullcontext)
        yield _warmed(OURS, call, slidewin.torch.enabled)


def _warmed(name: str, call: Callable[[], object], setting: Callable[[], AbstractContextManager[None]]) -> Contender:
    """Returns a contender that warms up before each turn, since switching the drop-in takes longer than a turn."""

    @contextmanager
    def warm() -> Iterator[None]:
        with setting():
            warm_up(call)
            yield

    return Contender(name, call, setting=warm)
