"""The costs that do not depend on an array's size: importing, compiling, and one call's overhead."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

from slidewin._bench import probes
from slidewin._bench.results import Row

_PROCESSES = 3


class StartupCase(NamedTuple):
    name: str
    what: str
    probe: Callable[[str], float]
    argument: str


def startup_cases() -> list[StartupCase]:
    sizes, kernel = "300 image sizes with an empty cache", "compiling a 31x31 convolution"
    cases = [
        StartupCase("first-call", "import and first call with an empty cache", probes.first_call, "first"),
        StartupCase("sizes-first", f"{sizes}, channels-first", probes.many_sizes, "first"),
        StartupCase("sizes-last", f"{sizes}, channels-last", probes.many_sizes, "last"),
        StartupCase("compile-first", f"{kernel}, channels-first", probes.compile_31x31, "first"),
        StartupCase("compile-last", f"{kernel}, channels-last", probes.compile_31x31, "last"),
        StartupCase("overhead-numpy", "a cached call on a tiny NumPy array", probes.call_overhead, "numpy"),
    ]
    if find_spec("torch"):
        cases.append(StartupCase("overhead-tensor", "a cached call on a tiny tensor", probes.call_overhead, "tensor"))
    return cases


def measure_startup(case: StartupCase, threads: int) -> list[Row]:
    seconds = statistics.median(probes.run(case.probe, case.argument, threads) for _ in range(_PROCESSES))
    return [Row(case.name, case.what, seconds={"slidewin": seconds})]
