"""A run of any suite from start to finish: each job with its progress, and the results."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import slidewin
from slidewin._bench import machine, peers
from slidewin._bench.against import Versions
from slidewin._bench.bench import Bench, Worker
from slidewin._bench.job import Request
from slidewin._bench.networks.cases import NETWORK_SUITES
from slidewin._bench.results import AGAINST, OURS, ResultRow, Results
from slidewin._bench.suites import SUITES
from slidewin._bench.table import figure


def run(request: Request, command: str) -> Results:
    *_, results = run_by_jobs(request, command)
    return results


def run_by_jobs(request: Request, command: str) -> Iterator[Results]:
    """Yields the results so far: before the first job, and after each."""
    bench = Bench(request)
    versions = {"slidewin": slidewin.__version__}
    measure: Callable[[int], list[ResultRow]] = bench.measure
    rows: list[ResultRow] = []
    with ExitStack() as cleanup:
        if request.against:
            both = Versions(request, cleanup)
            measure = partial(both.measure, seconds=bench.seconds)
            versions[AGAINST] = both.other_name
        elif SUITES[request.suite].runs_apart:
            worker = Worker(request)
            cleanup.callback(worker.stop)
            measure = partial(worker.call, Bench.measure)
        for number, job in enumerate(bench.jobs):
            yield _results(request, command, versions, rows)
            print(f"[{number + 1}/{len(bench.jobs)}] {job.label}: ", end="", file=sys.stderr, flush=True)
            try:
                measured = measure(number)
            except ChildProcessError as error:
                measured = [replace(row, notes={OURS: str(error)}) for row in job.rows]
            print("; ".join(map(_progress, measured)) or "left to PyTorch", file=sys.stderr, flush=True)
            rows += measured
    yield _results(request, command, versions, rows)


def _results(request: Request, command: str, ours: dict[str, str], rows: list[ResultRow]) -> Results:
    versions = dict(ours)
    if request.suite in NETWORK_SUITES:
        versions["PyTorch"] = peers.version("torch")
        versions |= {name: machine.package_version(name) for name in ("torchvision", "timm") if find_spec(name)}
    for name, peer in peers.PEERS.items():
        if name not in ("compile", "copying") and any(name in row.seconds or name in row.scaling for row in rows):
            versions[peer.title] = peers.version(name)
    if request.device == "cuda":
        versions["Triton"] = machine.package_version("triton")
    return Results(request.suite, command, machine.hardware(request.device, request.threads), versions, list(rows))


def _progress(row: ResultRow) -> str:
    if row.failed:
        return f"FAILED, {row.notes[OURS]}"
    is_memory = OURS in row.memory
    parts = [f"{row.memory[OURS] / 2**20:.1f} MB" if is_memory else f"{figure(row.seconds[OURS] * 1e3)} ms"]
    if row.floor:
        parts.append(f"{figure(row.in_place / row.floor)}x the floor")
    if lead := row.gain(OURS) or row.lead:
        parts.append(f"lead {figure(lead)}x")
    return f"{row.dtype} {', '.join(parts)}".lstrip()
