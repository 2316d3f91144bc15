"""The contenders of the models suite: a whole model, with the drop-in off and on."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import cast

import torch
from torch.autograd.profiler_util import FunctionEvent

import slidewin.torch
from slidewin._bench.job import Request
from slidewin._bench.networks import architectures, training
from slidewin._bench.networks.cases import NetworkCase
from slidewin._bench.results import OURS, ResultRow
from slidewin._bench.timing import Contender

_PROFILES = 3


def off_and_on(request: Request, case: NetworkCase, compiled: bool, row: ResultRow) -> list[Contender]:
    """Checks that the two sides agree, and notes their time in each kind of operator."""
    step = _step(case, compiled)
    sides = [Contender("torch", step), Contender(OURS, step, setting=slidewin.torch.enabled)]
    outcomes = []
    for side in sides:
        with side.setting():
            torch.manual_seed(0)  # for the same dropout
            outcomes.append(step())
    training.check(outcomes[1], outcomes[0])
    profiles = [] if request.against else [[_profile(side) for side in sides] for _ in range(_PROFILES)]
    for kind in sorted({kind for pair in profiles for profile in pair for kind in profile}):
        row.operators[kind] = [statistics.median(pair[side][kind] for pair in profiles) for side in (0, 1)]
    return sides


def _step(case: NetworkCase, compiled: bool) -> Callable[[], training.Outcome]:
    """Returns one inference or training step, which gives its output and any gradients."""
    network = architectures.build(case.model)
    model, x = network.model, network.input(case.batch)
    if case.layout == "last":
        x = architectures.to_channels_last(model, x)
    run = torch.compile(model) if compiled else model

    def infer() -> training.Outcome:
        with torch.inference_mode():
            return {"output": run(x)}

    return training.TrainingStep(model, run, x) if case.trains else infer


def _profile(side: Contender) -> dict[str, float]:
    """Returns the seconds of one step in each kind of operator that the drop-in sees, and in everything else."""
    with side.setting(), torch.autograd.profiler.profile(record_shapes=True) as profile:
        with torch.autograd.profiler.record_function("step"):
            side.call()
    step = next(event for event in profile.function_events if event.name == "step")
    seconds: dict[str, float] = defaultdict(float)
    for kind, event in _operators(step.cpu_children):
        seconds[kind] += event.cpu_time_total / 1e6
    seconds["the rest"] = step.cpu_time_total / 1e6 - sum(seconds.values())
    return seconds


def _operators(events: Iterable[FunctionEvent]) -> Iterator[tuple[str, FunctionEvent]]:
    """Yields the outermost pools, convolutions and norms, under names that the drop-in does not change."""
    for event in events:
        name = event.name.lower()
        if name in ("aten::convolution", "aten::convolution_backward"):
            backward = name.endswith("backward")
            shapes = cast(list[list[int]], event.input_shapes)
            x, weight, *_ = shapes[1:] if backward else shapes  # backward, dy comes first
            kind = "depthwise convolution" if weight[1] == 1 and x[1] > 1 else "dense convolution"
            yield f"{kind} backward" if backward else kind, event
        elif "pool" in name:
            yield "pooling backward" if "backward" in name else name.removeprefix("aten::"), event
        elif any(norm in name for norm in ("batch_norm", "group_norm", "instance_norm")):
            yield "norm backward" if "backward" in name else "norm", event
        else:
            yield from _operators(event.cpu_children)
