"""A region of a graph at run time: one program for each set of sizes and strides, run by one native call."""

from __future__ import annotations

import copy
import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import cast

import torch
from torch import Tensor, get_num_threads
from torch.fx import Graph, GraphModule, Node

from slidewin._arrays.tensors.kinds import check_storage, describe, is_observed, layout_of
from slidewin._arrays.tensors.lookup import look_up, recall
from slidewin._arrays.tensors.memory import Blueprint, new_tensor
from slidewin._core.memory import Form, contiguous
from slidewin._core.program import Buffer
from slidewin._core.window import round_up
from slidewin._cpu.jit.executable import Executable
from slidewin._cpu.jit.frame import LINE
from slidewin._cpu.jit.target import host_target
from slidewin._cpu.jit.threads import Team, openmp_team
from slidewin._network import views
from slidewin._network.builder import NetworkBuilder
from slidewin._network.graph import Network
from slidewin._network.lowering import Lowered
from slidewin._network.passes import optimised
from slidewin._network.residents import Residents
from slidewin.torch._backend import interpolation, layer_rules, norm_rules, pointwise_rules, view_rules  # noqa: F401 (they register their rules)
from slidewin.torch._backend.functions import in_order
from slidewin.torch._backend.rules import (
    Unsupported,
    Value,
    apply_rule,
    is_number,
    require,
    tensors_of,
    traced_layout,
    traced_order,
)

Argument = Tensor | int | float

ANY_ORDER = "slidewin_any_order"
"""In the `meta` of a tensor that only regions read. It keeps the layout in which it was computed."""
SAVED = "slidewin_saved"
"""In the `meta` of a tensor that leaves a forward graph only for the backward one."""


def team() -> Team:
    return openmp_team(torch._C.__file__, get_num_threads())


@contextmanager
def _without_collection() -> Iterator[None]:
    """Planning makes many objects that live just long enough to bring on a full collection.

    With a traced graph on the heap, that takes far longer than the planning.
    """
    was_enabled = gc.isenabled()
    if was_enabled:
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Results:
    """A region's new tensors. Those that are saved go together, so they share one block, which the next step reuses."""

    __slots__ = ("_blueprints", "_saved_bytes")

    def __init__(self) -> None:
        self._blueprints: list[tuple[Blueprint, int | None]] = []
        """Each with any offset in that block."""
        self._saved_bytes = 0

    def add(self, form: Form, is_saved: bool) -> None:
        self._blueprints.append((Blueprint.of(form), self._saved_bytes if is_saved else None))
        if is_saved:
            self._saved_bytes += round_up(form.nbytes, LINE)

    def allocate(self) -> list[Tensor]:
        if not self._saved_bytes:
            return [new_tensor(blueprint) for blueprint, _ in self._blueprints]
        block = new_tensor(Blueprint.of(contiguous("uint8", (self._saved_bytes,))))
        return [
            new_tensor(each)
            if offset is None
            else block.view(each.dtype).as_strided(each.shape, each.strides, offset // each.dtype.itemsize)
            for each, offset in self._blueprints
        ]


class RegionNetwork:
    """A region as a network, for some arguments."""

    def __init__(self, graph: Graph, arguments: Sequence[Argument]) -> None:
        """Raises `Unsupported` if a rule declines these sizes."""
        inputs = graph.find_nodes(op="placeholder")
        sizes = [size for node in inputs for tensor in tensors_of(node) for size in tensor.shape]
        builder = NetworkBuilder(sizes_vary=any([isinstance(size, torch.SymInt) for size in sizes]))
        values: dict[Node, Value] = {}
        for node, argument in zip(inputs, arguments, strict=True):
            values[node] = _input(builder, argument) if isinstance(argument, Tensor) else argument
        for node in graph.nodes:
            if node.op == "call_function":
                values[node] = apply_rule(builder, node, values)
        self.results = Results()
        self.numbers: list[Value] = []
        for node in cast(Sequence[Node], graph.output_node().args[0]):
            if is_number(node):
                self.numbers.append(values[node])
                continue
            array, keeps_order = cast(Buffer, values[node]), node.meta[ANY_ORDER]
            builder.names = ("copy",)
            form = builder.result(array, views.order_of(array) if keeps_order else traced_order(tensors_of(node)[0]))
            self.results.add(form, is_saved=keeps_order and SAVED in node.meta)
        self.network: Network = optimised(builder.network)


def _input(builder: NetworkBuilder, tensor: Tensor) -> Buffer:
    require(describe([tensor]) is not None, "a tensor is not plain")
    traced_layout(tensor)
    return builder.input(layout_of(tensor))


class RegionProgram:
    """It keeps no more than a call needs, since the cache may hold one for each of a thousand sizes."""

    __slots__ = ("__weakref__", "executable", "nbytes", "numbers", "results")

    def __init__(self, executable: Executable | None, results: Results, numbers: list[Value]) -> None:
        self.executable, self.results, self.numbers = executable, results, numbers
        self.nbytes = 0 if executable is None else executable.nbytes

    def run(self, addresses: list[int]) -> list[object] | None:
        """None if a kernel has met a value that it would not pass on as PyTorch does."""
        assert self.executable is not None
        tensors = self.results.allocate()
        has_failed = self.executable.run(team(), addresses + [tensor.data_ptr() for tensor in tensors])
        return None if has_failed else [*tensors, *self.numbers]


class Region(torch.nn.Module):
    """Its graph takes the constants, the other tensors and then numbers. It gives tensors and then numbers."""

    def __init__(self, graph: Graph, constants: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.constants, self.residents = graph, constants, Residents()
        self._tensor_count = sum([not is_number(node) for node in graph.find_nodes(op="placeholder")]) - len(constants)
        self._token = object()
        """Stands for this region in the cache of programs, which must not keep it, and so its weights, alive."""

    def __call__(self, *arguments: Argument) -> Sequence[object]:
        """It has no hooks, and so saves the time that looking for them takes."""
        found = self.find(arguments)
        results = None if found is None else found[0].run(found[1])
        return self._in_pytorch(*self.constants, *arguments) if results is None else results

    def find(self, arguments: Sequence[Argument]) -> tuple[RegionProgram, list[int]] | None:
        """The program and the tensors' addresses, or None if PyTorch must run this call."""
        tensors = cast(Sequence[Tensor], arguments[: self._tensor_count])
        label = self._token, *arguments[self._tensor_count :]
        if is_observed(tensors, by_modes=False):
            return None
        found = recall(label, tensors) or look_up(label, tensors, partial(self._compile, arguments))
        return None if found is None or found[0].executable is None else found

    def lower(self, arguments: Sequence[Argument]) -> tuple[RegionNetwork, Lowered, dict[int, int]]:
        """Also gives the addresses of the program's residents."""
        written = RegionNetwork(self.graph, [*self.constants, *arguments])
        lowered = Lowered(written.network, host_target(), range(len(self.constants)))
        return written, lowered, self.residents.addresses_for(lowered, self._locate, team())

    @_without_collection()
    def _compile(self, arguments: Sequence[Argument]) -> RegionProgram:
        try:
            written, lowered, residents = self.lower(arguments)
        except Unsupported:
            return RegionProgram(None, Results(), [])
        return RegionProgram(Executable(lowered.program, residents), written.results, written.numbers)

    def _locate(self, constant: int) -> int:
        check_storage(self.constants[constant])
        return self.constants[constant].data_ptr()

    @cached_property
    def _in_pytorch(self) -> GraphModule:
        """Its views count on the strides that were traced."""
        module = GraphModule({}, copy.deepcopy(self.graph))
        for node in module.graph.find_nodes(op="placeholder"):
            if node.meta.get(ANY_ORDER):
                users = list(node.users)
                with module.graph.inserting_before(min(users)):
                    restored = module.graph.call_function(in_order, (node, traced_order(tensors_of(node)[0])))
                for user in users:
                    user.replace_input_with(node, restored)
        module.recompile()
        return module
