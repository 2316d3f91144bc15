"""With `freeze`, whatever depends only on a model's parameters and buffers is computed once for each model.

They arrive as arguments, and two models of one class share a graph. So each call tells its model by the identity of the
parameters, among which batch norm's statistics count here. Any other buffer that is found changed or replaced is state
rather than a weight, and is an argument from then on.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Collection, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from slidewin._arrays.tensors.kinds import check_storage
from slidewin.torch._backend.partition import partitioned
from slidewin.torch._backend.rules import VIEWS, name_of, tensors_of
from slidewin.torch._picking import picker

Arguments = Sequence[object]

_version = operator.attrgetter("_version")


class _FrozenModel:
    def __init__(self, module: GraphModule, arguments: Arguments, parameters: list[int], buffers: list[int]) -> None:
        frozen = {*parameters, *buffers}
        self.module = partitioned(folded(module, {place: cast(Tensor, arguments[place]) for place in frozen}))
        self.pick_variables = picker([place for place in range(len(arguments)) if place not in frozen])
        self.weak_parameters: list[weakref.ref[Tensor]] = []
        self._places, self._pick = buffers, picker(buffers)
        self._buffers = self._pick(arguments)
        self._versions = list(map(_version, self._buffers))

    def is_current(self, arguments: Arguments) -> bool:
        buffers = self._pick(arguments)
        return all(map(operator.is_, buffers, self._buffers)) and list(map(_version, buffers)) == self._versions

    def unchanged_buffers(self, arguments: Arguments) -> list[int]:
        known = zip(self._places, self._buffers, self._versions, strict=True)
        return [place for place, buffer, version in known if arguments[place] is buffer and _version(buffer) == version]


class FrozenGraph:
    def __init__(self, module: GraphModule, places: list[int], arguments: Arguments) -> None:
        """`places` are those of the `arguments` that are frozen."""
        self._module = module
        nodes = module.graph.find_nodes(op="placeholder")
        self._parameters = [place for place in places if _is_weight(nodes[place], arguments[place])]
        self._buffers = sorted(set(places).difference(self._parameters))
        self._pick = picker(self._parameters)
        self._models: dict[tuple[int, ...], _FrozenModel] = {}

    def select(self, arguments: Arguments) -> tuple[GraphModule, Arguments]:
        """The module for this call's model, and its arguments."""
        key = tuple(map(id, self._pick(arguments)))
        model = self._models.get(key)
        if model is None or not model.is_current(arguments):
            buffers = self._watchable(arguments) if model is None else model.unchanged_buffers(arguments)
            model = self._models[key] = _FrozenModel(self._module, arguments, self._parameters, buffers)
            forget = partial(_forget, self._models, key)
            model.weak_parameters += [weakref.ref(parameter, forget) for parameter in self._pick(arguments)]
        return model.module, model.pick_variables(arguments)

    def _watchable(self, arguments: Arguments) -> list[int]:
        """An inference tensor does not count its changes."""
        return [place for place in self._buffers if not cast(Tensor, arguments[place]).is_inference()]


def _is_weight(node: Node, tensor: object) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or {name_of(user) for user in node.users} == {"batch_norm"}


def _forget(models: dict[tuple[int, ...], _FrozenModel], key: tuple[int, ...], _: object) -> None:
    models.pop(key, None)


def folded(module: GraphModule, frozen: dict[int, Tensor]) -> GraphModule:
    """Without the `frozen` arguments. Each tensor that depends on no other is an attribute."""
    nodes, returned = list(module.graph.nodes), _returned(module.graph)
    values: dict[Node, object] = {}
    for place, tensor in frozen.items():
        check_storage(tensor)
        values[nodes[place]] = tensor.data  # which does not keep the parameter itself alive
    graph, attributes = Graph(), dict[str, object]()
    copies: dict[Node, Node] = {}

    def copy(node: Node) -> Node:
        if node not in copies:
            attributes[node.name], copies[node] = values[node], graph.get_attr(node.name)
            copies[node].meta = node.meta
        return copies[node]

    for node in nodes:
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif node in values:
            continue
        elif node not in returned and _is_foldable(node, values):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)  # type: ignore[arg-type,type-var]
            values[node] = node.target(*args, **kwargs)
        else:
            copies[node] = graph.node_copy(node, copy)
    return GraphModule(attributes, graph)


def _is_foldable(node: Node, known: Collection[Node]) -> bool:
    if not tensors_of(node) or not all([source in known for source in node.all_input_nodes]):
        return False
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.target is operator.getitem
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    return node.target.namespace in ("aten", "slidewin") and not is_random and not node.target._schema.is_mutable


def _returned(graph: Graph) -> set[Node]:
    """The nodes whose memory a caller gets, and may write to. Each call must make them anew."""
    found, waiting = set(), list(graph.output_node().all_input_nodes)
    while waiting:
        node = waiting.pop()
        found.add(node)
        if node.target is operator.getitem or node.target in VIEWS or getattr(node.target, "is_view", False):
            waiting.append(cast(Node, node.args[0]))
    return found


def frozen_places(module: GraphModule) -> list[int]:
    """Of the parameters and buffers that the graph, which is being compiled, does not write to."""
    facts = torch._guards.TracingContext.get().fw_metadata
    assert facts is not None
    if len(facts.input_info) != len(module.graph.find_nodes(op="placeholder")):  # some are tokens of side effects
        return []
    inputs = {place: facts.input_info[place] for place in facts.static_input_indices}
    return [
        place
        for place, use in inputs.items()
        if not (use.mutates_data or use.mutates_metadata or use.mutates_storage_metadata)
    ]
