"""Times each step of a compiled model, where it stands in the model, so that it meets the caches as it always does."""

from __future__ import annotations

import operator
import statistics
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import groupby
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves

from slidewin._core import Buffer
from slidewin._core.memory import address_of
from slidewin._graph.step import Step
from slidewin._runtime import clock
from slidewin._runtime.linker import link, loaded
from slidewin._runtime.machine import host_target
from slidewin.torch._backend.floor import floor_of
from slidewin.torch._backend.partition import REASON
from slidewin.torch._backend.region import Argument, Region, RegionProgram
from slidewin.torch._backend.rules import name_of
from slidewin.torch._explanation import Explanation
from slidewin.torch._explanation import Step as TimedStep

TIMELINE: ContextVar[Timeline | None] = ContextVar("slidewin_timeline", default=None)
"""While there is one, graphs run through it."""

_WARM_UPS, _LEAST_RUNS, _MOST_RUNS, _SECONDS = 2, 3, 25, 1.0


def run_graph(module: GraphModule, arguments: Sequence[object]) -> object:
    timeline = TIMELINE.get()
    return module.forward(*arguments) if timeline is None else timeline.run(module, arguments)


class _PyTorchStep(NamedTuple):
    """This step is left to PyTorch."""

    name: str
    shape: tuple[int, ...] | None
    reason: str


_OUTSIDE = _PyTorchStep("Python", None, "Dynamo's guards, and code that it did not trace")
_DECLINED_REGION = _PyTorchStep("region", None, "no program for these tensors")


class _Clocked:
    """This copy of a region's program reads the clock after each step, and at the start of each turn of a loop.

    A step without a name, such as the arithmetic on a norm's statistics, counts toward the one before it.
    """

    def __init__(self, region: Region, arguments: Sequence[Argument]) -> None:
        built, lowered, constants = region.lower(arguments)
        self.steps, program = built.network.steps, lowered.program
        self._listed = [place for place, step in enumerate(self.steps) if step.names or step.op.is_copy] or [0]
        self._segments: list[tuple[list[int], NDArray[np.int64]]] = []
        """Each has the places of its steps, and a row of readings for each turn."""
        places = [self._listed[max(0, bisect_right(self._listed, owner) - 1)] for owner in lowered.step_of_launch]
        launches, segments, reading = program.launches, program.segments(), loaded(clock.plan_reading(host_target()))
        program.launches, program.repeats = [], []
        for segment in segments:
            steps = [(place, list(run)) for place, run in groupby(segment.launches, places.__getitem__)]
            readings = np.zeros((segment.turns, 1 + len(steps)), np.int64)
            self._segments.append(([place for place, _ in steps], readings))
            row, first = Buffer(program.bytes_for(readings.nbytes), "int64", (), ()), len(program.launches)
            constants[row.number] = address_of(readings)
            program.launch(reading, row)
            for column, (_, numbers) in enumerate(steps, 1):
                program.launches += [launches[number] for number in numbers]
                program.launch(reading, row._replace(offset=column * readings.itemsize))
            if segment.turns > 1:
                advances = {**segment.advances, row.number: readings.strides[0]}
                program.repeats.append(
                    segment._replace(launches=range(first, len(program.launches)), advances=advances)
                )
        self._compiled = RegionProgram(link(program, constants), built.results, built.numbers)

    def run(self, addresses: list[int]) -> tuple[Sequence[object], dict[int, float]]:
        """Also gives the seconds of each step, by its place. Turns that run at once share the time that passes."""
        tick, start = clock.seconds_per_tick(), clock.now()
        results, seconds = self._compiled.run(addresses), dict.fromkeys(self._listed, 0.0)
        for places, readings in self._segments:
            spent, end = np.maximum(np.diff(readings).sum(axis=0), 1), int(readings.max())
            for place, share in zip(places, spent / spent.sum(), strict=True):
                seconds[place] += float(share) * max(end - start, 1) * tick
            start = end
        return results, seconds


class Timeline:
    def __init__(self) -> None:
        self._times: dict[Hashable, tuple[Step | _PyTorchStep, list[float]]] = {}
        self._visits: Counter[Hashable] = Counter()
        """They are counted for one call of the model, which may come to a graph more than once."""
        self._clocked: dict[RegionProgram, _Clocked] = {}
        self._last = perf_counter()

    def explain(self, call: Callable[[], object]) -> Explanation:
        """Each step's time is its median over some calls."""
        for _ in range(_WARM_UPS):
            self._time(call)
        self._times.clear()
        runs, end = 0, perf_counter() + _SECONDS
        while runs < _LEAST_RUNS or (runs < _MOST_RUNS and perf_counter() < end):
            self._time(call)
            runs += 1
        return Explanation([_described(step, statistics.median(times)) for step, times in self._times.values()])

    def run(self, module: GraphModule, arguments: Sequence[object]) -> object:
        self._record(module, _OUTSIDE, perf_counter() - self._last)
        results = _TimedInterpreter(module, self).run(*arguments)
        self._last = perf_counter()
        return results

    def run_region(self, region: Region, arguments: Sequence[Argument]) -> Sequence[object]:
        found, start = region.find(arguments), perf_counter()
        if found is not None:
            return self._run_clocked(region, arguments, *found)
        results = region(*arguments)
        self._record(region, _DECLINED_REGION, perf_counter() - start)
        return results

    def _run_clocked(
        self, region: Region, arguments: Sequence[Argument], compiled: RegionProgram, addresses: list[int]
    ) -> Sequence[object]:
        if compiled not in self._clocked:
            self._clocked[compiled] = _Clocked(region, arguments)
        clocked = self._clocked[compiled]
        results, by_place = clocked.run(addresses)
        for place, seconds in by_place.items():
            self._record((compiled, place), clocked.steps[place], seconds)
        return results

    def record_node(self, node: Node, result: object, seconds: float) -> None:
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        shape = tuple(first.shape) if isinstance(first, Tensor) else None
        self._record(node, _PyTorchStep(name_of(node), shape, node.meta[REASON]), seconds)

    def _time(self, call: Callable[[], object]) -> None:
        self._visits.clear()
        token, self._last = TIMELINE.set(self), perf_counter()
        try:
            call()
        finally:
            TIMELINE.reset(token)
        self._record(None, _OUTSIDE, perf_counter() - self._last)

    def _record(self, key: Hashable, step: Step | _PyTorchStep, seconds: float) -> None:
        self._visits[key] += 1
        self._times.setdefault((key, self._visits[key]), (step, []))[1].append(seconds)


class _TimedInterpreter(Interpreter):
    """Views and arithmetic on sizes are not listed."""

    def __init__(self, module: GraphModule, timeline: Timeline) -> None:
        super().__init__(module)
        self._timeline = timeline

    def run_node(self, node: Node) -> object:
        if node.op == "call_module":
            return self._timeline.run_region(
                self.fetch_attr(str(node.target)), self.fetch_args_kwargs_from_env(node)[0]
            )
        if not node.meta.get(REASON) or node.target is operator.getitem or isinstance(node.target, str):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        start = perf_counter()
        result = node.target(*args, **kwargs)
        self._timeline.record_node(node, result, perf_counter() - start)
        return result


def _described(step: Step | _PyTorchStep, seconds: float) -> TimedStep:
    if isinstance(step, _PyTorchStep):
        return TimedStep((step.name,), step.shape, seconds, None, step.reason)
    shape = (step.operands[0] if step.op.sums_formula else step.output).shape
    return TimedStep(step.names or ("copy",), shape, seconds, floor_of(step), "")


def explain_model(model: Callable[..., object], inputs: Sequence[object], freeze: bool) -> Explanation:
    """Past its limit of recompiles, Dynamo would silently run the model eagerly."""
    limit = torch._dynamo.config.accumulated_recompile_limit
    compiled = torch.compile(model, backend="slidewin", options={"freeze": freeze})
    with torch._dynamo.config.patch(recompile_limit=limit):
        if isinstance(model, torch.nn.Module) and model.training and torch.is_grad_enabled() and not freeze:
            return _explain_training(model, partial(compiled, *inputs), inputs)
        with torch.no_grad():
            return Timeline().explain(partial(compiled, *inputs))


def _explain_training(model: torch.nn.Module, call: Callable[[], object], inputs: Sequence[object]) -> Explanation:
    """It leaves the model's gradients and buffers as they were."""

    def needing_gradients(values: object) -> list[Tensor]:
        return [each for each in tree_leaves(values) if isinstance(each, Tensor) and each.requires_grad]

    def step() -> None:
        results, leaves = needing_gradients(call()), needing_gradients([*model.parameters(), *inputs])
        if results and leaves:
            torch.autograd.grad(results, leaves, list(map(torch.ones_like, results)), allow_unused=True)

    kept = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        return Timeline().explain(step)
    finally:
        for buffer, value in kept:
            buffer.data.copy_(value)
