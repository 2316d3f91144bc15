"""Times each step of a compiled model, where it stands in the model, so that it meets the caches as it always does."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from time import perf_counter

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves

from slidewin._arrays.tensors.threads import team
from slidewin._explain.clocked import Clocked
from slidewin._explain.stopwatch import LeftStep, Stopwatch
from slidewin._explain.table import Explanation
from slidewin.torch._backend.partition import REASON
from slidewin.torch._backend.region import Argument, Region, RegionProgram
from slidewin.torch._backend.rules import name_of

TIMELINE: ContextVar[Timeline | None] = ContextVar("slidewin_timeline", default=None)
"""While there is one, graphs run through it."""


def run_graph(module: GraphModule, arguments: Sequence[object]) -> object:
    timeline = TIMELINE.get()
    return module.forward(*arguments) if timeline is None else timeline.run(module, arguments)


_DECLINED_REGION = LeftStep("region", None, "no program for these tensors")


class Timeline(Stopwatch):
    def __init__(self) -> None:
        super().__init__(team(), "PyTorch", between="Dynamo's guards, and code that it did not trace")
        self._clocked: dict[RegionProgram, tuple[Clocked, RegionProgram]] = {}

    def explain(self, call: Callable[[], object]) -> Explanation:
        token = TIMELINE.set(self)
        try:
            return super().explain(call)
        finally:
            TIMELINE.reset(token)

    def run(self, module: GraphModule, arguments: Sequence[object]) -> object:
        with self.inside(module):
            return _TimedInterpreter(module, self).run(*arguments)

    def run_region(self, region: Region, arguments: Sequence[Argument]) -> Sequence[object]:
        found, start = region.find(arguments), perf_counter()
        if found is None:
            results = region(*arguments)
            self.record(region, _DECLINED_REGION, perf_counter() - start)
            return results
        compiled, addresses = found
        if compiled not in self._clocked:
            built, lowered, constants = region.lower(arguments)
            clocked = Clocked(lowered, constants)
            self._clocked[compiled] = clocked, RegionProgram(clocked.executable, built.results, built.numbers)
        clocked, program = self._clocked[compiled]
        with self.clocking(clocked):
            return program.run(addresses)

    def record_node(self, node: Node, result: object, seconds: float) -> None:
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        shape = tuple(first.shape) if isinstance(first, Tensor) else None
        self.record(node, LeftStep(name_of(node), shape, node.meta[REASON]), seconds)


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
