"""Cuts a graph into regions, each of which becomes one program, and the operators that PyTorch runs between them.

Operators join the open region in their order, until one of PyTorch's needs a value from it. A view belongs to nobody:
it is taken again wherever it is used. So a region gives only tensors that own their memory. Those that PyTorch or the
caller sees have the strides that were traced, and views of them are what they would have been.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from typing import cast

import torch
from torch.fx import Graph, GraphModule, Node

from slidewin._runtime.machine import host_target
from slidewin.torch._aten import TOO_SMALL
from slidewin.torch._backend.region import Region
from slidewin.torch._backend.rules import (
    LAYERS,
    VIEWS,
    aten,
    hint,
    is_number,
    reason_to_decline,
    tensors_of,
    traced_layout,
)
from slidewin.torch._backend.saved import ANY_ORDER, DONATED, SAVED, restore_traced_order

REASON = "slidewin_reason"
"""A node that PyTorch runs has its reason under this key of its `meta`."""
_UNLISTED = ""
"""The reason for what is no operator of the model's, such as arithmetic on sizes."""
LEAST_ELEMENTS = 1 << 14
"""A region without a layer is worth its call only if its operators give at least so many elements."""
_DEEPEST_VIEW = 64
"""Chains of views are followed by recursion, which this bounds."""


class _Partition:
    def __init__(self, graph: Graph) -> None:
        self.views: dict[Node, int] = {}
        """Each view has here the number of views that lead from its base to it."""
        self.reasons: dict[Node, str] = {}
        self.pieces: list[Node | list[Node]] = []
        """Each piece is a node for PyTorch, or the members of a region. They run in this order."""
        self._open: dict[Node, None] = {}
        for node in graph.nodes:
            self._assign(node)

    def sources(self, node: Node) -> Iterator[Node]:
        """Returns the nodes that it reads, directly or through views."""
        for source in node.all_input_nodes:
            yield from self.sources(source) if source in self.views else [source]

    def is_seen_only_by_regions(self, node: Node) -> bool:
        seen_by = [reader for reader in self.readers(node) if reader in self.reasons]
        return not seen_by or (node.meta.get(SAVED, False) and all([reader.op == "output" for reader in seen_by]))

    def readers(self, node: Node) -> Iterator[Node]:
        for user in node.users:
            yield from self.readers(user) if user in self.views else [user]

    def _assign(self, node: Node) -> None:
        reads_region = any([source in self._open for source in self.sources(node)])
        depth = 1 + max([self.views.get(source, 0) for source in node.all_input_nodes], default=0)
        picks_a_result = node.target is operator.getitem
        if picks_a_result and node.args[0] in self.views:
            self.views[node] = depth
        elif node.op != "call_function":
            self._leave(node, _UNLISTED, closes=node.op == "output")
        elif picks_a_result or is_number(node):
            if reads_region and _is_computable(node):
                self._open[node] = None
            else:
                self._leave(node, _UNLISTED, closes=reads_region)
        elif (reason := reason_to_decline(node) or _reason_to_keep_in_place(node) or _faster_product(node)) is not None:
            self._leave(node, reason, closes=reads_region or _may_write(node))
        elif node.target in VIEWS and depth > _DEEPEST_VIEW:
            self._leave(node, "it ends a long chain of views", closes=reads_region)
        elif node.target in VIEWS:
            self.views[node] = depth
        else:
            self._open[node] = None

    def _leave(self, node: Node, reason: str, closes: bool) -> None:
        """Leaves the node to PyTorch. Unless it `closes` the open region, it runs before that."""
        if closes:
            self._close()
        self.reasons[node] = reason
        self.pieces.append(node)

    def _close(self) -> None:
        members, self._open = self._open, {}
        inputs = [source for node in members for source in self.sources(node) if source not in members]
        if _is_worth_a_call(members) and any([tensors_of(node) and node.op != "get_attr" for node in inputs]):
            self.pieces.append(list(members))
        else:
            self.pieces += members
            self.reasons |= dict.fromkeys(members, TOO_SMALL)


def _is_computable(node: Node) -> bool:
    """Whether a region can evaluate a node that gives a number, or that picks one of several results."""
    if node.target is aten.sym_size.int:
        return reason_to_decline(node) is None
    is_plain_python = not isinstance(node.target, torch._ops.OperatorBase)
    return node.target is operator.getitem or (is_plain_python and all(map(is_number, node.all_input_nodes)))


def _reason_to_keep_in_place(node: Node) -> str | None:
    """A view must be taken before an assignment to `.data` gives its base other memory."""
    users = [user.target for source in node.all_input_nodes for user in source.users]
    return "its tensor gets other memory" if node.target in VIEWS and aten.set_.source_Tensor in users else None


def _faster_product(node: Node) -> str | None:
    """Returns the reason to leave a matrix product to PyTorch, if that is faster at the traced sizes.

    The product's rule cannot decide this: it is asked again at each new size, and would then decline its whole region.
    """
    if node.target not in (aten.mm.default, aten.addmm.default):
        return None
    a, b = (traced_layout(tensors_of(cast(Node, each))[0]) for each in node.args[-2:])
    is_outrun = host_target().is_outrun_in_product(a.dtype, math.prod(a.shape) * b.shape[1])
    return "this CPU has a matrix unit, which only PyTorch's library uses" if is_outrun else None


def _may_write(node: Node) -> bool:
    return not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable


def _is_worth_a_call(members: Iterable[Node]) -> bool:
    if any([node.target in LAYERS for node in members]):
        return True
    return sum([math.prod(map(hint, each.shape)) for node in members for each in tensors_of(node)]) >= LEAST_ELEMENTS


class _Copier:
    """A copier fills a new graph with nodes of the old one. A view is copied when it is first read."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}

    def copy(self, node: Node) -> Node:
        if node not in self.copies:
            self.copies[node] = self.graph.node_copy(node, self.copy)
        return self.copies[node]


def partitioned(module: GraphModule) -> GraphModule:
    """Its regions are submodules. A tensor that is an attribute of `module` must never change."""
    partition, outer = _Partition(module.graph), _Copier()
    attributes = {node.target: _attribute(module, node) for node in module.graph.find_nodes(op="get_attr")}
    for piece in partition.pieces:
        if isinstance(piece, Node):
            if piece.op != "get_attr":
                outer.copy(piece).meta[REASON] = partition.reasons[piece]
            continue
        name = f"region{len(attributes)}"
        attributes[name], inputs, outputs = _region(module, partition, piece)
        call = outer.graph.call_module(name, tuple(map(outer.copy, inputs)))
        for number, output in enumerate(outputs):
            outer.copies[output] = outer.graph.call_function(operator.getitem, (call, number))
    for node in module.graph.find_nodes(op="placeholder"):
        if node.meta.get(ANY_ORDER) and not partition.is_seen_only_by_regions(node):
            restore_traced_order(outer.copies[node])
    return GraphModule(attributes, outer.graph)


def _region(module: GraphModule, partition: _Partition, nodes: list[Node]) -> tuple[Region, list[Node], list[Node]]:
    """Returns the region, and the old graph's nodes that are its inputs and outputs. Tensors come before numbers."""
    members = set(nodes)
    sources = dict.fromkeys([source for node in nodes for source in partition.sources(node) if source not in members])
    constants = [node for node in sources if node.op == "get_attr"]
    inputs = sorted([node for node in sources if node.op != "get_attr"], key=is_number)
    outputs = sorted([node for node in nodes if not members.issuperset(partition.readers(node))], key=is_number)
    for node in outputs:
        node.meta[ANY_ORDER] = not is_number(node) and partition.is_seen_only_by_regions(node)
    inner = _Copier()
    for node in constants + inputs:
        inner.copies[node] = inner.graph.placeholder(node.name)
        is_donated = node.op == "placeholder" and SAVED in node.meta and members.issuperset(partition.readers(node))
        inner.copies[node].meta = node.meta | {DONATED: is_donated}
    for node in nodes:
        inner.copy(node)
    inner.graph.output(tuple(map(inner.copy, outputs)))
    return Region(inner.graph, [cast(torch.Tensor, _attribute(module, node)) for node in constants]), inputs, outputs


def _attribute(module: GraphModule, node: Node) -> object:
    return operator.attrgetter(cast(str, node.target))(module)
