"""From AOTAutograd's joint graph to a forward and a backward graph, with little to carry from one to the other.

After a convolution, a batch norm and an activation, only the convolution's output and some vectors are saved. The
backward graph computes the rest again, where it fuses with what reads it.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import cast

from functorch.compile import default_partition
from torch.fx import Graph, GraphModule, Node

from slidewin.torch._backend import functions
from slidewin.torch._backend.joint import call_before, dense_like, has_kernels, simplify
from slidewin.torch._backend.rules import (
    LAYERS,
    POINTWISE,
    VIEWS,
    hint,
    is_number,
    reason_to_decline,
    tensors_of,
    traced_order,
)
from slidewin.torch._backend.saved import ANY_ORDER, SAVED

_PASS = "partitioner_tag"
"""In a node's `meta`, AOTAutograd's word for the pass to which it belongs."""


def forward_and_backward(
    joint: GraphModule, inputs: Sequence[object], *, num_fwd_outputs: int, **options: object
) -> tuple[GraphModule, GraphModule]:
    simplify(joint.graph, num_fwd_outputs)
    _copy_small_parts(joint.graph)
    _compute_again(joint.graph)
    forward, backward = default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    _mark_saved(forward.graph, backward.graph, num_fwd_outputs)
    return forward, backward


def _is_view(node: Node) -> bool:
    return (cast(Node, node.args[0]) if node.target is operator.getitem else node).target in VIEWS


def _base(node: Node) -> Node:
    return _base(cast(Node, node.args[0])) if _is_view(node) else node


def _elements(node: Node) -> int:
    return math.prod(map(hint, tensors_of(node)[0].shape))


def _passes(graph: Graph) -> tuple[list[Node], list[Node]]:
    """The nodes of the forward pass, and those of the backward pass that read elements."""
    nodes = list(graph.nodes)
    end = max([place for place, node in enumerate(nodes) if node.meta.get(_PASS) == "is_forward"], default=0) + 1
    later = [node for node in nodes[end:-1] if node.meta.get(_PASS) != "must_be_in_forward"]
    return nodes[:end], [node for node in later if not is_number(node)]


def _copy_small_parts(graph: Graph) -> None:
    """If the backward pass reads no more than half of a tensor, as of one that is split, it gets a copy of that."""
    forward, backward = _passes(graph)
    is_backward, parts = set(backward), defaultdict[Node, list[Node]](list)
    for node in forward:
        if not is_backward.isdisjoint(node.users):
            parts[_base(node)].append(node)
    for base, (part, *others) in parts.items():
        if others or part is base or base.op != "call_function" or "recompute" in part.meta:
            continue
        if has_kernels(base) and has_kernels(part) and 2 * _elements(part) <= _elements(base):
            (traced,), order = tensors_of(part), traced_order(tensors_of(part)[0])
            readers = [user for user in part.users if user in is_backward]
            if all([user.target in LAYERS for user in readers]):  # a view would count on its strides
                copy = call_before(part, functions.in_order, part, order, value=dense_like(traced, order))
                part.append(copy)
                for user in readers:
                    user.replace_input_with(part, copy)


def _compute_again(graph: Graph) -> None:
    """The backward pass gets copies of the views, and of the pointwise operators that need nothing new to be saved."""
    forward, backward = _passes(graph)
    available = {_base(source) for node in backward for source in node.all_input_nodes}
    repeated: set[Node] = set()
    for node in forward:
        if node.op != "call_function" or _base(node).op != "call_function":
            continue
        if _is_view(node):
            repeated.add(node)
        elif node.target in POINTWISE and reason_to_decline(node) is None and _needs_nothing_new(node, available):
            repeated.add(node)
            available.add(node)
    copies: dict[Node, Node] = {}

    def again(node: Node) -> Node:
        if node in repeated and node not in copies:
            copies[node] = graph.node_copy(node, again)
            copies[node].meta[_PASS] = "is_backward"
            copies[node].meta.pop("recompute", None)
        return copies.get(node, node)

    for node in backward:
        with graph.inserting_before(node):
            for source in node.all_input_nodes:
                if source in repeated:
                    node.replace_input_with(source, again(source))


def _needs_nothing_new(node: Node, available: set[Node]) -> bool:
    """Whether it reads one tensor of its own size, which is available, and no input, which a caller may change."""
    sources = [source for source in node.all_input_nodes if not is_number(source)]
    large = {_base(source) for source in sources if _elements(source) == _elements(node)}
    return len(large) == 1 and large <= available and all([_base(source).op == "call_function" for source in sources])


def _mark_saved(forward: Graph, backward: Graph, forward_outputs: int) -> None:
    """The saved tensors that nobody sees but our kernels."""
    results = cast(Sequence[Node | None], forward.output_node().args[0])
    seen = {
        _base(node)
        for place, node in enumerate(results)
        if isinstance(node, Node) and (place < forward_outputs or _is_view(node))
    }
    arrivals = {node.name: node for node in backward.find_nodes(op="placeholder")}
    for node in results[forward_outputs:]:
        if node is None or node in seen or node.op != "call_function" or node.name not in arrivals:
            continue
        if len(tensors_of(node)) == 1 and has_kernels(node) and _is_read_only_by_rules(arrivals[node.name]):
            node.meta[SAVED] = True
            arrivals[node.name].meta |= {SAVED: True, ANY_ORDER: True}


def _is_read_only_by_rules(node: Node) -> bool:
    for user in node.users:
        if user.target is not operator.getitem and reason_to_decline(user) is not None:
            return False
        if _is_view(user) and not _is_read_only_by_rules(user):
            return False
    return True
