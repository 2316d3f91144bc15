"""Tests and times the CUDA kernels on this machine's GPU, within a time limit. `make gpu` runs this.

It runs `tests/cuda`, compiles the cases' kernels on all cores, and then times the cases, those with channels first
before those with channels last. The JSON file is rewritten after each step, and its remarks say what is missing.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

import slidewin
from slidewin._arrays.tensors.graph_operator import operation
from slidewin._arrays.tensors.kinds import layout_of
from slidewin._bench import machine, peers, runner, suites
from slidewin._bench.case import Case, listed_cases
from slidewin._bench.job import Request
from slidewin._bench.report import render
from slidewin._bench.results import Results
from slidewin._bench.trial import Storage, make_trial
from slidewin._cuda.launch import KernelCall
from slidewin._cuda.lowering import lower
from slidewin._cuda.schedule import SCHEDULES

TESTS = Path(__file__).parents[1] / "tests" / "cuda"
LAYOUTS, DTYPES, DIRECTIONS = ("first", "last"), ("float32", "float16"), ("forward", "backward")
TESTED_BY, COMPILED_BY, LAST_START = 0.3, 0.5, 0.93
"""Each step ends by this share of the time limit."""
NEED_HARDWARE = "not (test_compilation or test_executor or test_make_gpu)"
"""The other tests would show nothing new on a GPU."""
MOST_WORKERS = 12
"""Each holds a gigabyte of memory, and in the tests half a gigabyte of the GPU's."""


def cases() -> list[Case]:
    tables = [case for case in listed_cases("depthwise") if case.name.startswith("table-")]
    return tables + listed_cases("max", "pool")


def workers() -> int:
    return min(len(os.sched_getaffinity(0)), MOST_WORKERS)


def run_tests(selection: str, seconds: float) -> tuple[bool, list[str]]:
    """Returns whether all passed, and remarks that count the outcomes and name the failures."""
    command = [sys.executable, "-u", "-m", "pytest", TESTS, "-n", str(workers()), "-v", "--tb=line", "-k", selection]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes, text=True, process_group=0) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
            ending = output.strip().splitlines()[-1].strip("= ")
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, ending = process.communicate()[0], "their time ran out"
    outcomes = re.findall(r"%\] (PASSED|SKIPPED|FAILED|ERROR) (.*)", output)
    failures = [f"{outcome} {test.strip()}" for outcome, test in outcomes if outcome in ("FAILED", "ERROR")]
    if failures:
        print(output.partition("= FAILURES =")[2], file=sys.stderr)
    passed = sum(outcome == "PASSED" for outcome, _ in outcomes)
    return process.returncode == 0, [f"{passed} tests passed and {len(failures)} failed ({ending}).", *failures]


class Launches(TorchDispatchMode):
    """It collects the launches of every schedule, for the calls that are made on meta tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.by_variant: dict[str, KernelCall] = {}

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):  # type: ignore[no-untyped-def]
        results = function(*arguments, **keywords or {})
        if function is torch.ops.slidewin.run.default:
            op, layouts = operation(*arguments[:2]), [list(map(layout_of, each)) for each in (arguments[2], results)]
            for schedule in SCHEDULES:
                self.by_variant |= {call.variant: call for call, _ in lower(op, *layouts, schedule).launches}
        return results


def compile_case(target: GPUTarget, job: tuple[str, Case, str]) -> None:
    """Fills Triton's cache with the kernels that a case will ask for. This needs no GPU."""
    layout, case, dtype = job
    with Launches() as launches:
        for direction in DIRECTIONS:
            trial = make_trial(case.on_gpu(), Storage("meta", layout), dtype, direction, threads=1)
            trial.timed_call(partial(getattr(slidewin, case.op), **case.keywords))()
    for call in launches.by_variant.values():
        call.compile(target)


def compile_cases(chosen: Sequence[Case], seconds: float) -> None:
    target = triton.runtime.driver.active.get_current_target()
    jobs = list(itertools.product(LAYOUTS, chosen, DTYPES))
    with multiprocessing.get_context("spawn").Pool(workers()) as pool:
        compiling = pool.map_async(partial(compile_case, target), jobs, 1, error_callback=traceback.print_exception)
        compiling.wait(seconds)  # the first call of a case compiles whatever is left


def time_cases(requests: Sequence[Request], results: Results, path: Path, deadline: float) -> Results:
    remarks, total = results.remarks, sum(len(suites.jobs(request)) for request in requests)
    for request in requests:
        earlier = results.rows
        for so_far in runner.run_by_jobs(request, results.command):
            rows = earlier + so_far.rows
            versions = results.versions | so_far.versions
            results = replace(
                so_far, rows=rows, versions=versions, remarks=[*remarks, f"{len(rows)} of {total} cases were run."]
            )
            results.save(path)
            if time.monotonic() > deadline:
                return results
    return results


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("gpu.json"), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=530, help="the time limit (default: %(default)s)")
    parser.add_argument("--tests", default=NEED_HARDWARE, help="as for pytest -k")
    parser.add_argument("--only", nargs="+", choices=[case.name for case in cases()], metavar="CASE")
    options = parser.parse_args(arguments)
    start, limit = time.monotonic(), options.seconds
    if obstacle := machine.cuda_obstacle():
        parser.error(obstacle)
    peers.prepare_environment()
    os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)  # or each worker of the tests would have its own
    warnings.filterwarnings("error", "slidewin's kernels")  # so that standard operators are never timed as ours

    passed, remarks = run_tests(options.tests, TESTED_BY * limit)
    results = Results("workloads", "make gpu", machine.gpu(), {}, [], remarks)
    results.save(options.json)
    print(*remarks, sep="\n", flush=True)

    chosen = [case for case in cases() if not options.only or case.name in options.only]
    compile_cases(chosen, start + COMPILED_BY * limit - time.monotonic())
    request = Request("workloads", "cuda", 1, dtypes=DTYPES, directions=DIRECTIONS, peers=["torch"], seconds=0.05)
    requests = [replace(request, layouts=[layout], patterns=[case.name]) for layout in LAYOUTS for case in chosen]
    results = time_cases(requests, results, options.json, start + LAST_START * limit)
    print(render(results))
    return int(not passed or any(row.failed for row in results.rows))


if __name__ == "__main__":
    sys.exit(main())
