"""A region of a graph at run time: one program for each set of sizes and strides, run by one native call."""

from __future__ import annotations

import copy
import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import cast

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from slidewin._arrays.operands import BrokenOperandError
from slidewin._arrays.tensors.kinds import check_storage, describe, is_observed, layout_of
from slidewin._arrays.tensors.lookup import look_up, recall
from slidewin._arrays.tensors.threads import team
from slidewin._core import Buffer, Layout, views
from slidewin._core.arena import places_in_donated_inputs
from slidewin._core.locks import fork_safe_lock
from slidewin._cpu.constants import ConstantMemory
from slidewin._cpu.network import Lowered
from slidewin._graph.builder import NetworkBuilder
from slidewin._graph.constants import Constants
from slidewin._graph.network import Network
from slidewin._graph.passes.order import optimised
from slidewin._ops import patterns
from slidewin._runtime.executable import Executable
from slidewin._runtime.linker import link
from slidewin._runtime.machine import host_target
from slidewin.torch._aten import Declined, require
from slidewin.torch._backend import (  # noqa: F401 (they register their rules)
    attention_rules,
    interpolation_rules,
    layer_rules,
    norm_rules,
    pointwise_rules,
    view_rules,
)
from slidewin.torch._backend.rules import (
    Value,
    apply_rule,
    is_number,
    tensors_of,
    traced_layout,
    traced_order,
)
from slidewin.torch._backend.saved import (
    ANY_ORDER,
    DONATED,
    SAVED,
    SPACING,
    ResultAllocator,
    donated_places,
    restore_traced_order,
)

Argument = Tensor | int | float
Described = Layout | int | float
"""This is all that planning may know of an argument."""

_planning = fork_safe_lock()
"""A fork waits for planning, or else its child would never collect garbage again."""


@contextmanager
def _without_collection() -> Iterator[None]:
    """Planning makes many objects that live just long enough to bring on a full collection.

    With a traced graph on the heap, that takes far longer than the planning.
    """
    with _planning:
        was_enabled = gc.isenabled()
        if was_enabled:
            gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


class RegionNetwork:
    """This is the network that a region becomes for some arguments."""

    def __init__(self, graph: Graph, constants: Constants, arguments: Sequence[Described]) -> None:
        """The graph's first inputs are the constants. Raises `Declined` if a rule declines these sizes."""
        inputs = graph.find_nodes(op="placeholder")
        fixed, variables = inputs[: -len(arguments)], inputs[-len(arguments) :]
        _check_as_traced(variables, arguments)
        sizes = [size for node in variables for tensor in tensors_of(node) for size in tensor.shape]
        builder = NetworkBuilder(constants, sizes_vary=any([isinstance(size, torch.SymInt) for size in sizes]))
        builder.network.cache_bytes = host_target().cache_budget
        values: dict[Node, Value] = {node: builder.constant(number) for number, node in enumerate(fixed)}
        for node, argument in zip(variables, arguments, strict=True):
            values[node] = builder.input(argument) if isinstance(argument, Layout) else argument
        outputs = cast(Sequence[Node], graph.output_node().args[0])
        tensors = {node for node in outputs if not is_number(node)}
        self.results = ResultAllocator()
        for node in graph.nodes:
            if node.op == "call_function":
                values[node] = apply_rule(builder, node, values)
            if node in tensors:  # they are listed in the order in which they are computed
                self._add_result(builder, node, cast(Buffer, values[node]))
        self.numbers = [values[node] for node in outputs if is_number(node)]
        self.network: Network = optimised(builder.network)

    def _add_result(self, builder: NetworkBuilder, node: Node, array: Buffer) -> None:
        keeps_order = node.meta[ANY_ORDER]
        order = views.order_of(array) if keeps_order else traced_order(tensors_of(node)[0])
        builder.names = ("copy",)
        form = builder.result(array, order)
        self.results.add(form, is_saved=keeps_order and SAVED in node.meta)


def _described(argument: Argument | Layout) -> Described:
    if not isinstance(argument, Tensor):
        return argument
    require(describe([argument]) is not None, "a tensor is not plain")
    return traced_layout(argument)  # which declines what has no kernels


def _locate(constants: Sequence[Tensor], number: int) -> int:
    require(describe([constants[number]]) is not None, "a tensor is not plain")
    check_storage(constants[number])
    return constants[number].data_ptr()


def _check_as_traced(inputs: Sequence[Node], arguments: Sequence[Described]) -> None:
    """No guard watches a saved tensor, which `.data` or a hook can make another."""
    symbols: dict[str, int] = {}
    for node, tensor in zip(inputs, arguments, strict=True):
        if not isinstance(tensor, Layout):
            continue
        (traced,) = tensors_of(node)
        expected = [
            symbols.setdefault(str(size), actual) if isinstance(size, torch.SymInt) else size
            for size, actual in zip(traced.shape, tensor.shape, strict=False)
        ]
        if len(tensor.shape) != traced.ndim or list(tensor.shape) != expected:
            raise BrokenOperandError(
                f"a tensor of shape {tuple(tensor.shape)} does not fit the others: "
                "it may have been changed since the forward pass"
            )


class RegionProgram:
    """It keeps no more than a call needs, since the cache may hold one for each of a thousand sizes."""

    __slots__ = ("__weakref__", "executable", "nbytes", "numbers", "results")

    def __init__(self, executable: Executable | None, results: ResultAllocator, numbers: list[Value]) -> None:
        self.executable, self.results, self.numbers = executable, results, numbers
        self.nbytes = 0 if executable is None else executable.nbytes

    def run(self, addresses: list[int]) -> list[object]:
        assert self.executable is not None
        tensors = self.results.allocate()
        self.executable.run(team(), addresses + [tensor.data_ptr() for tensor in tensors])
        return [*tensors, *self.numbers]


class Region(torch.nn.Module):
    """Its graph takes the constants, the other tensors and then numbers. It gives tensors and then numbers."""

    def __init__(self, graph: Graph, constants: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.constants = graph, constants
        self._numbered = Constants([layout_of(tensor) for tensor in constants])
        self.memory = ConstantMemory(self._numbered, partial(_locate, constants), team)
        inputs = graph.find_nodes(op="placeholder")[len(constants) :]
        self._tensor_count = sum([not is_number(node) for node in inputs])
        self._donated = [number for number, node in enumerate(inputs) if node.meta.get(DONATED)]
        self._token = object()
        """It stands for this region in the cache of programs, which must not keep it, and so its weights, alive."""

    def __call__(self, *arguments: Argument) -> Sequence[object]:
        """It has no hooks, and so saves the time that looking for them takes."""
        found = self.find(arguments)
        return self._in_pytorch(*self.constants, *arguments) if found is None else found[0].run(found[1])

    def find(self, arguments: Sequence[Argument]) -> tuple[RegionProgram, list[int]] | None:
        """Returns the program and the tensors' addresses, or None if PyTorch must run this call."""
        tensors = cast(Sequence[Tensor], arguments[: self._tensor_count])
        if is_observed(tensors, by_modes=False):
            return None
        donated = donated_places(tensors, self._donated)
        label = self._token, donated, *arguments[self._tensor_count :]
        found = recall(label, tensors) or look_up(label, tensors, partial(self._compile, arguments, dict(donated)))
        return None if found is None or found[0].executable is None else found

    def lower(self, arguments: Sequence[Argument | Layout]) -> tuple[RegionNetwork, Lowered, dict[int, int]]:
        """Returns the network for these arguments, its program, and the addresses of that program's constants."""
        built, target = RegionNetwork(self.graph, self._numbered, list(map(_described, arguments))), host_target()
        lowered = Lowered(built.network, target.for_threads(team().size))
        return built, lowered, self.memory.addresses_for(lowered.program, target)

    @_without_collection()
    def _compile(self, arguments: Sequence[Argument], donated: dict[int, int]) -> RegionProgram:
        numbers = cast(Sequence[int], arguments[self._tensor_count :])

        def plan(layouts: Sequence[Layout], sizes: Sequence[int]) -> tuple[Executable, ResultAllocator, list[Value]]:
            built, lowered, constants = self.lower([*layouts, *sizes[: len(numbers)]])
            offsets = dict(zip(donated, sizes[len(numbers) :], strict=True))
            places = places_in_donated_inputs(lowered.program, offsets, SPACING) if donated else {}
            return link(lowered.program, constants, places), built.results, built.numbers

        try:
            layouts = cast(list[Layout], list(map(_described, arguments[: self._tensor_count])))
            key = self._token, team().size, *donated, *map(type, numbers)
            return RegionProgram(*patterns.for_layouts(key, plan, layouts, *numbers, *donated.values()))
        except Declined:
            return RegionProgram(None, ResultAllocator(), [])

    @cached_property
    def _in_pytorch(self) -> GraphModule:
        """Its views count on the strides that were traced."""
        module = GraphModule({}, copy.deepcopy(self.graph))
        for node in module.graph.find_nodes(op="placeholder"):
            if node.meta.get(ANY_ORDER):
                restore_traced_order(node)
        module.recompile()
        return module
