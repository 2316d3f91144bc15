"""The table of suites, and how a request becomes a list of jobs."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from slidewin._bench import peers
from slidewin._bench.case import Case, listed_cases
from slidewin._bench.image_cases import image_cases
from slidewin._bench.images import ImageCase, image_jobs
from slidewin._bench.job import Job, Request
from slidewin._bench.layers import drop_in_jobs, layer_jobs
from slidewin._bench.networks import cases as networks
from slidewin._bench.networks import jobs as network_jobs
from slidewin._bench.networks.single_layers import layer_sweep_cases, layer_sweep_jobs
from slidewin._bench.overheads import overhead_jobs, startup_cases, stream_cases
from slidewin._bench.scaling import jobs as scaling
from slidewin._bench.sweeps import conv_sweep_cases, sweep_cases

_UNCOMPILED = ("torch", "onnxruntime", "openvino")
_COMPILED = ("torch", "compile", "onnxruntime", "openvino")


class Suite(NamedTuple):
    about: str
    cases: Callable[[Request], Iterable[Any]]
    """A case is of any type that has a `name`, and that the suite's `jobs` takes."""
    jobs: Callable[[Request, Any], Iterable[Job]] = layer_jobs
    peers: tuple[str, ...] = ("torch",)
    seconds: float = 0.2
    directions: tuple[str, ...] = ("forward",)
    kinds: Mapping[str, Sequence[str]] = {}
    """A pattern that is the name of a kind stands for its cases."""
    keeps_freed_memory: bool = True
    """Whether the allocator is told to keep freed memory. It is not, where the cost of allocating is measured."""
    runs_apart: bool = False
    """Whether jobs run in a second process, so that even a crash costs only the job that caused it."""


def _listed(*suites: str) -> Callable[[Request], list[Case]]:
    return lambda request: listed_cases(*suites)


def _large_jobs(request: Request, case: Case | ImageCase) -> Iterator[Job]:
    return layer_jobs(request, case) if isinstance(case, Case) else image_jobs(request, case)


_sweep = partial(Suite, directions=("forward", "backward"))
_overheads = partial(Suite, jobs=overhead_jobs, seconds=0.5, keeps_freed_memory=False)

SUITES = {
    "stem": Suite(
        "ResNet-18's pooling layer (the default)",
        lambda request: _matching(listed_cases("max"), ["resnet-stem-1", "resnet-stem-10"], {}),
        peers=_UNCOMPILED,
        seconds=0.5,
    ),
    "max": Suite("max pooling", _listed("max"), peers=_COMPILED),
    "pool": Suite("the pooling layers of well-known networks", _listed("pool"), peers=_COMPILED),
    "depthwise": Suite("depthwise convolution", _listed("depthwise"), peers=_UNCOMPILED, seconds=0.15),
    "options": Suite(
        "indices, unpooling, dilation, multipliers, activations and slices", _listed("options"), peers=_UNCOMPILED
    ),
    "workloads": Suite(
        "max, pool, depthwise and options together (the default on a GPU)",
        _listed("max", "pool", "depthwise", "options"),
        peers=_COMPILED,
    ),
    "conv": Suite("pointwise, dense, grouped and transposed convolution", _listed("conv"), peers=_UNCOMPILED),
    "norm": Suite("batch norm and group norm", _listed("norm")),
    "shuffle": Suite("channel shuffle and the pixel shuffles", _listed("shuffle")),
    "large": Suite(
        "images, volumes and series, beside SciPy, OpenCV and bottleneck",
        lambda request: [*listed_cases("large"), *image_cases()],
        _large_jobs,
        peers=("opencv", "scipy", "bottleneck", "copying"),
        seconds=0.3,
    ),
    "sweep": _sweep(
        "320 seeded random calls, forward and backward", lambda request: sweep_cases(request.seed), seconds=0.02
    ),
    "conv-sweep": _sweep(
        "60 seeded random calls like those of conv, forward and backward",
        lambda request: conv_sweep_cases(request.seed),
        seconds=0.05,
    ),
    "layer-sweep": Suite(
        "conv-sweep, rarer convolutions, attention and products under the back end, beside eager PyTorch",
        layer_sweep_cases,
        layer_sweep_jobs,
        seconds=0.1,
    ),
    "drop-in": Suite(
        "the calls of both sweeps that the drop-in takes, off and on",
        lambda request: sweep_cases(request.seed) + conv_sweep_cases(request.seed),
        drop_in_jobs,
        seconds=0.04,
        directions=("forward", "both"),
    ),
    "models": Suite(
        "torchvision models, with the drop-in off and on", network_jobs.model_cases, network_jobs.model_jobs, seconds=6
    ),
    "networks": Suite(
        "inference and training under our torch.compile back end, beside others",
        network_jobs.network_cases,
        network_jobs.network_jobs,
        peers=_COMPILED,
        seconds=2,
        runs_apart=True,
    ),
    "bfloat16": Suite(
        "the same networks in bfloat16, beside themselves in float32, eager PyTorch and OpenVINO",
        network_jobs.bfloat16_cases,
        network_jobs.bfloat16_jobs,
        peers=("torch", "openvino"),
        seconds=2,
        runs_apart=True,
    ),
    "network-costs": Suite(
        "the back end's first call, new image sizes, and memory",
        network_jobs.cost_cases,
        network_jobs.cost_jobs,
        peers=("torch", "compile"),
        keeps_freed_memory=False,
    ),
    "zoo": Suite(
        f"{len(networks.KINDS)} architectures of all kinds under the back end, beside eager PyTorch",
        network_jobs.zoo_cases,
        network_jobs.zoo_jobs,
        seconds=0.5,
        kinds=networks.ZOO,
        runs_apart=True,
    ),
    "scaling": Suite(
        "max, depthwise and networks on 1, 2, 4 and more threads, and simulated beyond the cores",
        scaling.scaling_cases,
        scaling.scaling_jobs,
        peers=_UNCOMPILED,
        kinds=scaling.KINDS,
        runs_apart=True,
    ),
    "startup": _overheads("importing, compiling and the overhead of a call", startup_cases),
    "streams": _overheads("new shapes, many shapes in rotation, and results that are allocated", stream_cases),
    "own": Suite(
        "the case that --shape and its neighbours describe",
        lambda request: [request.own],
        peers=(*_UNCOMPILED, "opencv", "scipy"),
        seconds=0.5,
    ),
}


def jobs(request: Request) -> list[Job]:
    """Returns the jobs to run, and sets the allocator for them. Raises ValueError if the request cannot be met."""
    suite = SUITES[request.suite]
    if request.device == "cuda" and suite.jobs is not layer_jobs:
        raise ValueError(f"the {request.suite} suite runs only on the CPU")
    if suite.keeps_freed_memory:
        peers.keep_freed_memory()
    request = replace(request, usual_seconds=suite.seconds, usual_peers=suite.peers, usual_directions=suite.directions)
    cases = _matching(list(suite.cases(request)), request.patterns, suite.kinds)
    return [job for case in cases for job in suite.jobs(request, case)]


def _matching(cases: Sequence[Any], patterns: Sequence[str], kinds: Mapping[str, Sequence[str]]) -> list[Any]:
    """A pattern is the name of a kind of cases, or failing that a glob, or failing that a part of their names."""
    names = [case.name for case in cases]
    picked = set() if patterns else set(names)
    for pattern in patterns:
        matches = [name for name in names if name in kinds.get(pattern, ())]
        matches = matches or fnmatch.filter(names, pattern) or [name for name in names if pattern in name]
        if not matches:
            raise ValueError(f"no case matches {pattern!r}; the cases are {', '.join(dict.fromkeys(names))}")
        picked.update(matches)
    return [case for case in cases if case.name in picked]
