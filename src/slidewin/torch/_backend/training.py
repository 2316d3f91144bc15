"""From AOTAutograd's joint graph to a forward and a backward graph, with little to carry from one to the other.

After a convolution, a batch norm and an activation, only the convolution's output and some vectors are saved. The
backward graph computes the rest again, where it fuses with what reads it.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import cast

from functorch.compile import default_partition
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from slidewin._arrays.tensors.versions import unsupported
from slidewin.torch._backend import functions
from slidewin.torch._backend.joint import call_before, dense_like, has_kernels, simplify
from slidewin.torch._backend.pointwise_rules import COMPARISONS
from slidewin.torch._backend.rules import (
    LAYERS,
    POINTWISE,
    VIEWS,
    aten,
    hint,
    is_number,
    reason_to_decline,
    tensors_of,
    traced_order,
)
from slidewin.torch._backend.saved import ANY_ORDER, SAVED

_PASS = "partitioner_tag"
"""Under this key of a node's `meta`, AOTAutograd notes the pass to which it belongs."""
_EXTREMES = aten.amax.default, aten.amin.default


def forward_and_backward(
    joint: GraphModule, inputs: tuple[Sequence[object], Sequence[object]], *, num_fwd_outputs: int, **options: object
) -> tuple[GraphModule, GraphModule]:
    """`inputs` are those of the forward pass, and the gradients of its results."""
    if {"is_forward", "is_backward"}.isdisjoint([node.meta.get(_PASS) for node in joint.graph.nodes]):
        raise unsupported(f"its joint graphs no longer tell the two passes apart by {_PASS!r}")
    simplify(joint.graph, len(inputs[0]), num_fwd_outputs)
    _copy_small_parts(joint.graph)
    _compute_again(joint.graph, num_fwd_outputs)
    forward, backward = default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    _mark_saved(forward.graph, backward.graph, num_fwd_outputs)
    return forward, backward


def _is_view(node: Node) -> bool:
    return (cast(Node, node.args[0]) if node.target is operator.getitem else node).target in VIEWS


def _base(node: Node) -> Node:
    while _is_view(node):
        node = cast(Node, node.args[0])
    return node


def _reached(starts: Iterable[Node], following: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Returns the starts and all that follows from them. A chain of operators may be longer than Python can recurse."""
    found, waiting = set(starts), list(starts)
    while waiting:
        new = set(following(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def _readers(node: Node) -> set[Node]:
    """Returns the nodes that use it, directly or through views."""
    views = _reached([node], lambda each: filter(_is_view, each.users))
    return {user for view in views for user in view.users} - views


def _elements(node: Node) -> int:
    return math.prod(map(hint, tensors_of(node)[0].shape))


def _passes(graph: Graph) -> tuple[list[Node], list[Node]]:
    """Returns the nodes of the forward pass, and those of the backward pass that read elements."""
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


def _compute_again(graph: Graph, forward_outputs: int) -> None:
    """The backward pass gets copies of the views, and of the pointwise operators that need nothing new to be saved."""
    forward, backward = _passes(graph)
    repeatable = _repeatable(forward, backward, _returned(graph, forward_outputs))
    order = {node: place for place, node in enumerate(forward)}
    copies: dict[Node, Node] = {}

    def uncopied_sources(node: Node) -> list[Node]:
        return [source for source in node.all_input_nodes if source in repeatable and source not in copies]

    for reader in backward:
        for node in sorted(_reached(uncopied_sources(reader), uncopied_sources), key=order.__getitem__):
            with graph.inserting_before(reader):
                copies[node] = graph.node_copy(node, lambda source: copies.get(source, source))
            copies[node].meta[_PASS] = "is_backward"
            copies[node].meta.pop("recompute", None)
        for source in reader.all_input_nodes:
            if source in copies:
                reader.replace_input_with(source, copies[source])


def _returned(graph: Graph, forward_outputs: int) -> set[Node]:
    """Returns the nodes whose memory the caller gets."""
    results = cast(Sequence[Node | None], graph.output_node().args[0])
    return {_base(node) for node in results[:forward_outputs] if isinstance(node, Node)}


def _repeatable(forward: Sequence[Node], backward: Sequence[Node], returned: set[Node]) -> set[Node]:
    """Returns the nodes that the backward pass may compute again. What it compares is saved, even in a checkpoint."""
    compared = _compared(backward)
    exact = compared | {node for node in forward if node.target in POINTWISE and _needs_exact_bits(node)}
    for node in compared:
        if "recompute" in node.meta:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    available = {_base(source) for node in backward for source in node.all_input_nodes}
    changeable = returned - available
    repeatable: set[Node] = set()
    for node in forward:
        if node.op != "call_function" or _base(node).op != "call_function":
            continue
        if _is_view(node):
            repeatable.add(node)
        elif _is_cheap(node) and node not in exact and _needs_nothing_new(node, available, changeable):
            repeatable.add(node)
            available.add(node)
    return repeatable


def _is_cheap(node: Node) -> bool:
    return node.target in POINTWISE and reason_to_decline(node) is None


def _compared(backward: Sequence[Node]) -> set[Node]:
    """Returns the values of the forward pass that reach a comparison of two tensors, as in the gradient of `amax`.

    Computed again, such a value might round otherwise, and no longer equal the extreme that was found in it.
    """
    later = set(backward)
    comparisons = [node for node in backward if node.target in COMPARISONS and len(node.all_input_nodes) > 1]
    reached = _reached(comparisons, lambda node: node.all_input_nodes if node in later else ())
    return {_base(node) for node in reached} - later


def _needs_exact_bits(node: Node) -> bool:
    """Whether a gradient may count on its very bits, as those of `logsumexp` and of `exp(x - x.amax())` do."""
    readers = [each for each in _readers(node) if each.op != "output" and each.meta.get(_PASS) == "is_forward"]
    return any([each.target in _EXTREMES or reason_to_decline(each) is not None for each in readers])


def _needs_nothing_new(node: Node, available: set[Node], changeable: set[Node]) -> bool:
    """Whether it reads one tensor of its own size, which is available, and nothing that a caller may change.

    That is an input, or a result that the backward pass has no other need of.
    """
    sources = [source for source in node.all_input_nodes if not is_number(source)]
    large = {_base(source) for source in sources if _elements(source) == _elements(node)}
    is_ours = [base.op == "call_function" and base not in changeable for base in map(_base, sources)]
    return len(large) == 1 and large <= available and all(is_ours)


def _mark_saved(forward: Graph, backward: Graph, forward_outputs: int) -> None:
    """Marks the saved tensors that nobody sees but our kernels."""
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
    views = _reached([node], lambda each: filter(_is_view, each.users))
    users = [user for view in views for user in view.users if user.target is not operator.getitem]
    return all([reason_to_decline(user) is None for user in users])
