"""Runs a graph stage by stage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np

from slidewin._explain.clocked import Clocked
from slidewin._explain.stopwatch import LeftStep, Stopwatch
from slidewin._runtime.executable import Team
from slidewin._runtime.threads import running_on
from slidewin.onnx._control import CONTROL_FLOW, is_control_flow
from slidewin.onnx._graph import Graph, Node, Value
from slidewin.onnx._numpy import in_numpy
from slidewin.onnx._region import Call, Declined, Region, RegionProgram
from slidewin.onnx._stages import sized_values, stages_of
from slidewin.onnx._weights import Weights


class Timeline(Stopwatch):
    def __init__(self, team: Team) -> None:
        super().__init__(team, "NumPy", between="checking the feeds")
        self._programs: dict[object, tuple[RegionProgram, Clocked | None]] = {}

    def run_region(self, region: Region, call: Call, team: Team) -> Mapping[str, Value]:
        key = region, *call[:-1]
        if key not in self._programs:
            self._programs[key] = region.clocked(call, team)
        program, clocked = self._programs[key]
        if clocked is None:
            return program.run(call.arrays, team)
        with self.clocking(clocked):
            return program.run(call.arrays, team)


class _InNumPy(NamedTuple):
    node: Node
    reason: str


_Part = Region | _InNumPy


def _copied(value: Value) -> Value:
    if isinstance(value, list):
        return list(map(_copied, value))
    if isinstance(value, np.ndarray):
        return np.array(value, object if value.dtype.kind in "US" else None, order="C")
    return value


class Runner:
    """A runner runs one graph's regions and NumPy nodes in order. It keeps no call's state, so threads share it."""

    def __init__(self, graph: Graph, weights: Weights) -> None:
        self.graph, self._weights, self._sized = graph, weights, sized_values(graph)
        self._subgraphs = {
            each: Runner(each, weights)
            for node in filter(is_control_flow, graph.nodes)
            for each in node.subgraphs.values()
        }
        self._splits: dict[tuple[Region, Declined], list[_Part]] = {}
        self._parts: list[tuple[_Part, list[str]]] = []
        """Each part comes with the names of the values that can be freed once it has run."""
        needed = {*graph.outputs, *graph.constants}
        for nodes, reasons in reversed(stages_of(graph, self._sized)):
            for part in reversed(list(map(_InNumPy, nodes, reasons))) if reasons else self._regions(nodes, needed):
                reads = part.inputs if isinstance(part, Region) else part.node.reads
                self._parts.append((part, [name for name in reads if name not in needed]))
                needed.update(reads)
        self._parts.reverse()

    def _regions(self, nodes: Sequence[Node], kept: set[str]) -> list[_Part]:
        made = {name for node in nodes for name in node.outputs}
        return [Region(nodes, made & kept, self.graph, self._sized, self._weights)] if nodes else []

    def run(self, feeds: Mapping[str, Value], timeline: Timeline | None = None, owned: bool = False) -> list[Value]:
        """Results that are to be `owned` share no memory with a feed, a constant or each other."""
        values, team, fresh = {**self.graph.constants, **feeds}, self._weights.team(), set[str]()
        for part, finished in self._parts:
            waiting = [part]
            while waiting:
                if isinstance(part := waiting.pop(), Region):
                    waiting += self._run_region(part, values, fresh, timeline)[::-1]
                else:
                    with running_on(team):
                        self._run_node(part, values, timeline)
            for name in finished:
                del values[name]
        return [_copied(values[name]) if owned and name not in fresh else values[name] for name in self.graph.outputs]

    def prepare(self, feeds: Mapping[str, Value]) -> None:
        """Plans the first region for feeds like these, if it reads no others, and none by its value."""
        region, _ = self._parts[0] if self._parts else (None, None)
        call = region.describe([feeds.get(name) for name in region.inputs]) if isinstance(region, Region) else None
        if isinstance(region, Region) and call and not any(call.outline):
            region.program_for(call, self._weights.team())

    def _run_region(
        self, region: Region, values: dict[str, Value], fresh: set[str], timeline: Timeline | None
    ) -> list[_Part]:
        """Returns what must run in its place, if it cannot run as one program. What kernels write is `fresh`."""
        call, team = region.describe([values[name] for name in region.inputs]), self._weights.team()
        if call is None:
            return self._without_kernels(region, values)
        program = region.program_for(call, team)
        if isinstance(program, Declined):
            return self._split(region, program)
        values |= timeline.run_region(region, call, team) if timeline else program.run(call.arrays, team)
        fresh.update([result.name for result in program.results])
        return []

    def _without_kernels(self, region: Region, values: Mapping[str, Value]) -> list[_Part]:
        others = {name for name in region.inputs if type(values[name]) is not np.ndarray}
        for place, node in enumerate(region.nodes):
            if others.intersection(node.reads):
                return self._split(region, Declined(place, "an input is no tensor"))
        return [_InNumPy(node, "too small to gain") for node in region.nodes]

    def _split(self, region: Region, declined: Declined) -> list[_Part]:
        if (region, declined) not in self._splits:
            before, (node, *after) = region.nodes[: declined.place], region.nodes[declined.place :]
            later = {*region.kept, *[name for each in (node, *after) for name in each.reads]}
            self._splits[region, declined] = [
                *self._regions(before, later),
                _InNumPy(node, declined.reason),
                *self._regions(after, set(region.kept)),
            ]
        return self._splits[region, declined]

    def _run_node(self, part: _InNumPy, values: dict[str, Value], timeline: Timeline | None) -> None:
        node, start = part.node, perf_counter()
        inputs = [values[name] if name else None for name in node.inputs]

        def run_subgraph(graph: Graph, *arguments: Value) -> list[Value]:
            feeds = {name: values[name] for name in graph.captured} | dict(zip(graph.inputs, arguments, strict=True))
            return self._subgraphs[graph].run(feeds, timeline if node.operator == "If" else None)

        if is_control_flow(node):
            with node.blamed():
                results = CONTROL_FLOW[node.operator](run_subgraph, *inputs, **node.attributes)
        else:
            results = in_numpy(node, inputs, values)
        values.update(zip(node.outputs, results, strict=False))
        if timeline and node.operator != "If":
            step = LeftStep(node.operator, getattr(results[0], "shape", None), part.reason)
            timeline.record(node, step, perf_counter() - start)
