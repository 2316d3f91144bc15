"""The cases and jobs of the scaling suite. A case is a layer or a network."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import slidewin
from slidewin._bench.case import Case, listed_cases
from slidewin._bench.job import Job, Request
from slidewin._bench.layers import checked_contenders, layer_jobs
from slidewin._bench.networks import jobs as network_jobs
from slidewin._bench.networks.cases import NETWORKS, PEER_TITLES, TRAINED, NetworkCase
from slidewin._bench.results import OURS, OURS_OUT, ResultRow
from slidewin._bench.scaling.costs import SIMULATED_THREADS
from slidewin._bench.timing import Contender, race

_LAYER_SUITES = "max", "depthwise"
KINDS = {suite: [case.name for case in listed_cases(suite)] for suite in _LAYER_SUITES}
KINDS["networks"] = [*NETWORKS, *TRAINED]

Contenders = Callable[[Request, ResultRow], Iterable[Contender]]
"""This function gives the checked contenders for the request's number of threads."""


def scaling_cases(request: Request) -> list[Case | NetworkCase]:
    if request.against:
        raise ValueError("--against does not go with the scaling suite")
    if request.own:
        return [request.own]
    if request.models or request.batches:
        return [*network_jobs.network_cases(request)]
    is_usual = set(request.dtypes) <= {"float32"} and not request.layouts and "backward" not in request.directions
    has_networks = is_usual and request.device == "cpu" and find_spec("torchvision")
    return [*listed_cases(*_LAYER_SUITES), *(network_jobs.network_cases(request) if has_networks else ())]


def scaling_jobs(request: Request, case: Case | NetworkCase) -> Iterator[Job]:
    contenders: Contenders
    if isinstance(case, NetworkCase):
        jobs, contenders = network_jobs.network_jobs(request, case), partial(_of_network, case)
        family = f"{'training steps' if case.trains else 'networks'}, batch {case.batch}"
    else:
        jobs, contenders = layer_jobs(request, case), partial(_of_layer, case)
        family = next((suite for suite in _LAYER_SUITES if case.name in KINDS[suite]), case.family)
    for job in jobs:
        yield Job(job.label, [replace(row, family=family) for row in job.rows], partial(_measure, request, contenders))


def _of_layer(case: Case, request: Request, row: ResultRow) -> Iterator[Contender]:
    contenders = checked_contenders(request, case, request.peers_for(row.direction), row, with_floor=False)
    return (each for each in contenders if each.name != OURS_OUT)


def _of_network(case: NetworkCase, request: Request, row: ResultRow) -> Iterator[Contender]:
    import torch

    from slidewin._bench.networks import speed

    torch._dynamo.config.recompile_limit = 64  # Dynamo compiles again for each number of threads
    peer_names = [name for name in request.peers_for(case.direction) if name in PEER_TITLES]
    if not case.trains:
        yield from speed.in_inference(case, peer_names, row, unfrozen_too=False)
        return
    for each in speed.in_training(case, peer_names, row):
        yield replace(each, call=partial(_with_one_dropout, each.call))


def _with_one_dropout(step: Callable[[], object]) -> object:
    import torch

    torch.default_generator.manual_seed(0)
    return step()


def _measure(request: Request, contenders_for: Contenders, row: ResultRow) -> None:
    from slidewin._bench.scaling.replay import programs_on_threads, team_for

    real = sorted({request.threads, *itertools.takewhile(request.threads.__gt__, (1 << n for n in itertools.count()))})
    seconds, contenders = request.seconds or request.usual_seconds, []
    for threads in real:
        with _on_threads(request.device, threads):
            for each in contenders_for(replace(request, threads=threads), row):
                setting = partial(_on_threads, request.device, threads, each.setting)
                contenders.append(replace(each, name=(each.name, threads), setting=setting))
    ours = next((each for each in contenders if each.name == (OURS, 1)), None)
    if ours is None:  # the row has a note
        return
    for (name, threads), time in race(sorted(contenders, key=lambda each: each.team or ""), seconds).items():
        row.scaling.setdefault(name, {})[str(threads)] = time
    simulated = sorted(set(request.simulated or SIMULATED_THREADS).difference(real))
    with ours.setting():
        teams = ([team_for(request.device, size) for size in sizes] for sizes in (real, simulated))
        row.scaling |= programs_on_threads(ours.call, next(teams), next(teams), seconds)
    row.seconds[OURS] = row.scaling[OURS][str(request.threads)]


@contextmanager
def _on_threads(
    device: str, threads: int, setting: Callable[[], AbstractContextManager[object]] = nullcontext
) -> Iterator[None]:
    library = import_module("torch") if device == "cpu" else slidewin
    before = library.get_num_threads()
    library.set_num_threads(threads)
    try:
        with setting():
            yield
    finally:
        library.set_num_threads(before)
