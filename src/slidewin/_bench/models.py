"""Whole models, with the drop-in off and on."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from slidewin._bench.results import OURS, Row
from slidewin._bench.timing import Contender, duel

if TYPE_CHECKING:
    from torch.autograd.profiler_util import FunctionEvent

    from slidewin._bench.networks.training import Outcome

_ROUNDS = 15
_PROFILES = 3


@dataclass(frozen=True)
class ModelCase:
    name: str
    direction: str = "forward"
    """Inference is "forward", and a training step is "both"."""
    layout: str = "first"
    batch: int | None = None
    compiled: bool = False

    @property
    def samples(self) -> int:
        return self.batch or (1 if self.direction == "forward" else 4)

    def __str__(self) -> str:
        work = "inference" if self.direction == "forward" else "training step"
        return f"{work}, batch {self.samples}{', compiled' * self.compiled}"


MODELS = (
    ModelCase("googlenet"),
    ModelCase("squeezenet1_1"),
    ModelCase("shufflenet_v2_x1_0"),
    ModelCase("resnet18"),
    ModelCase("mobilenet_v2"),
    ModelCase("mobilenet_v3_large"),
    ModelCase("efficientnet_b0"),
    ModelCase("mobilenet_v2", "both"),
    ModelCase("mobilenet_v3_large", "both"),
    ModelCase("efficientnet_b0", "both"),
    ModelCase("resnet50", layout="last"),
    ModelCase("s3d"),
)


def measure_model(case: ModelCase, seconds: float) -> list[Row]:
    import torch

    import slidewin.torch
    from slidewin._bench.networks import agreement, training

    row = Row(case.name, str(case), case.layout, "float32", case.direction)
    step = _step(case)
    sides = [Contender("torch", step), Contender(OURS, step, setting=slidewin.torch.enabled)]
    outcomes = []
    for side in sides:
        with side.setting():
            torch.manual_seed(0)  # for the same dropout
            outcomes.append(step())
    try:
        training.check(outcomes[1], outcomes[0])
    except agreement.WrongResult as error:
        row.notes[OURS] = str(error)
        return [row]
    row.seconds = duel(sides[0], sides[1], seconds, _ROUNDS)
    profiles = [[_profile(side) for side in sides] for _ in range(_PROFILES)]
    for kind in sorted({kind for pair in profiles for profile in pair for kind in profile}):
        row.operators[kind] = [statistics.median(pair[side][kind] for pair in profiles) for side in (0, 1)]
    return [row]


def _step(case: ModelCase) -> Callable[[], Outcome]:
    """One inference or training step, which returns its output and any gradients."""
    import torch

    from slidewin._bench.networks import architectures, training

    network = architectures.build(case.name)
    model, x = network.model, network.input(case.samples)
    if case.layout == "last":
        x = architectures.to_channels_last(model, x)
    if case.compiled:
        torch.compiler.reset()
    run = torch.compile(model) if case.compiled else model

    def infer() -> Outcome:
        with torch.inference_mode():
            return {"output": run(x)}

    return infer if case.direction == "forward" else training.TrainingStep(model, run, x)


def _profile(side: Contender) -> dict[str, float]:
    """Seconds of one step in each kind of operator that the drop-in sees, and in everything else."""
    import torch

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
    """The outermost pools, convolutions and norms, under names that are the same with the drop-in off and on."""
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
