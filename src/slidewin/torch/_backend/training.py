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
from torch import Tensor
from torch._prims_common import is_contiguous_or_false
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import Argument

from slidewin._core.dtypes import arithmetic_type
from slidewin.torch._backend import functions
from slidewin.torch._backend.layer_rules import MAX_POOLS
from slidewin.torch._backend.rules import (
    LAYERS,
    POINTWISE,
    VIEWS,
    Unsupported,
    aten,
    hint,
    is_number,
    reason_to_decline,
    tensors_of,
    traced_layout,
    traced_order,
)
from slidewin.torch._backend.saved import ANY_ORDER, SAVED

_PASS = "partitioner_tag"
"""In a node's `meta`, AOTAutograd's word for the pass to which it belongs."""


def forward_and_backward(
    joint: GraphModule, inputs: Sequence[object], *, num_fwd_outputs: int, **options: object
) -> tuple[GraphModule, GraphModule]:
    _split_batch_norms(joint.graph)
    _drop_unread_statistics(joint.graph)
    _drop_indices(joint.graph)
    _drop_restriding(joint.graph)
    _order_gradients(joint.graph, num_fwd_outputs)
    _copy_small_parts(joint.graph)
    _compute_again(joint.graph)
    forward, backward = default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    _mark_saved(forward.graph, backward.graph, num_fwd_outputs)
    return forward, backward


def _calls(graph: Graph, *targets: object) -> list[Node]:
    return [node for node in graph.nodes if node.target in targets]


def _call_before(place: Node, function: object, *args: Argument, value: object) -> Node:
    """A new node, which belongs to the same operator and pass. `value` stands for its result."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(function, args)  # type: ignore[arg-type]
    node.meta = place.meta | {"val": value}
    node.meta.pop("tensor_meta", None)
    return node


def _replace(old: Node, function: object, *args: Argument) -> None:
    old.replace_all_uses_with(_call_before(old, function, *args, value=old.meta["val"]))
    old.graph.erase_node(old)


def _split_batch_norms(graph: Graph) -> None:
    """Into the statistics, and a pointwise operator that can be computed again."""
    for norm in _calls(graph, aten._native_batch_norm_legit_functional.default, aten._native_batch_norm_legit.no_stats):
        results = [user for user in norm.users if user.args[1] == 0]
        if len(results) != 1 or reason_to_decline(norm) is not None:
            continue
        (y,), (x, weight, bias, *_), (traced, vector, *_) = results, norm.args, tensors_of(norm)
        if traced_layout(vector).dtype != arithmetic_type(traced_layout(traced).dtype):  # the statistics are rounded
            continue
        mean, inverse_deviation = (_call_before(y, operator.getitem, norm, n, value=vector) for n in (1, 2))
        for user in list(norm.users):
            if user.args[1] in (1, 2) and user not in (mean, inverse_deviation):
                user.replace_all_uses_with(mean if user.args[1] == 1 else inverse_deviation)
                graph.erase_node(user)
        both = _call_before(y, functions.scale_and_shift, inverse_deviation, weight, bias, value=(vector, vector))
        scale, shift = (_call_before(y, operator.getitem, both, n, value=vector) for n in (0, 1))
        _replace(y, functions.normalised, x, mean, scale, shift)


def _drop_unread_statistics(graph: Graph) -> None:
    """A batch norm's gradient gets the running statistics and those of the batch, and reads only one pair."""
    for node in _calls(graph, aten.native_batch_norm_backward.default):
        if tensors_of(node)[0].is_cpu:
            dy, x, weight, running_mean, running_var, mean, inverse_deviation, is_training, *options = node.args
            read = (None, None, mean, inverse_deviation) if is_training else (running_mean, running_var, None, None)
            node.args = dy, x, weight, *read, is_training, *options


def _drop_indices(graph: Graph) -> None:
    """A max pool's gradient finds the winners again, in x, which it gets anyway."""
    for name in MAX_POOLS:
        for node in _calls(graph, getattr(aten, f"{name}_backward").default):
            dy, x, *options, indices = node.args
            pool = cast(Node, indices).args[0] if cast(Node, indices).target is operator.getitem else None
            if isinstance(pool, Node) and pool.target is getattr(aten, name).default and _has_kernels(cast(Node, x)):
                _replace(node, functions.max_pool_backward, name, dy, x, *(options or pool.args[1:]))
                if not cast(Node, indices).users:
                    graph.erase_node(cast(Node, indices))


def _drop_restriding(graph: Graph) -> None:
    """A global pool restrides axes of one element. The gradient of that is traced as a scatter into zeros."""
    for scatter in _calls(graph, aten.as_strided_scatter.default):
        memory, source, *_ = cast(Sequence[Node], scatter.args)
        views = list(scatter.users)
        if source.target is not aten.copy.default or any(
            [view.target is not aten.as_strided.default for view in views]
        ):
            continue
        written, gradient = cast(Sequence[Node], source.args[:2])
        is_same_place = written.target is aten.as_strided.default and written.args == (memory, *scatter.args[2:])
        if is_same_place and all([_is_all_in_order(each, memory) for each in (written, gradient, *views)]):
            for view in views:
                _replace(view, aten.reshape.default, gradient, view.args[1])


def _is_all_in_order(node: Node, memory: Node) -> bool:
    """Whether it has as many elements as the memory, and any view of that is contiguous."""
    (tensor,), (whole,) = tensors_of(node), tensors_of(memory)
    is_contiguous = node.target is not aten.as_strided.default or is_contiguous_or_false(tensor)
    return is_contiguous and statically_known_true(tensor.numel() == whole.numel())


def _has_kernels(node: Node) -> bool:
    try:
        return traced_layout(tensors_of(node)[0]).dtype != "bool"
    except Unsupported:
        return False


def _order_gradients(graph: Graph, forward_outputs: int) -> None:
    """Each gets the layout of its input. The last outputs are one for each input of the forward pass."""
    output, inputs = (
        graph.output_node(),
        [node for node in graph.find_nodes(op="placeholder") if "primals" in node.name],
    )
    results = list(cast(Sequence[Node | None], output.args[0]))
    if len(results) != forward_outputs + len(inputs):
        return
    for place, x in enumerate(inputs, forward_outputs):
        gradient = results[place]
        if gradient is None or not (_has_kernels(x) and _has_kernels(gradient)):
            continue
        (wanted,), (traced,) = tensors_of(x), tensors_of(gradient)
        if _telling_order(wanted) != _telling_order(traced):
            order = traced_order(wanted)
            results[place] = _call_before(output, functions.in_order, gradient, order, value=_dense_like(traced, order))
    output.update_arg(0, results)


def _dense_like(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor.new_empty([tensor.shape[dim] for dim in order]).permute([*map(order.index, range(len(order)))])


def _telling_order(tensor: Tensor) -> list[int]:
    return [dim for dim in traced_order(tensor) if hint(tensor.shape[dim]) > 1]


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
        if _has_kernels(base) and _has_kernels(part) and 2 * _elements(part) <= _elements(base):
            (traced,), order = tensors_of(part), traced_order(tensors_of(part)[0])
            readers = [user for user in part.users if user in is_backward]
            if all([user.target in LAYERS for user in readers]):  # a view would count on its strides
                copy = _call_before(part, functions.in_order, part, order, value=_dense_like(traced, order))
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
        if len(tensors_of(node)) == 1 and _has_kernels(node) and _is_read_only_by_rules(arrivals[node.name]):
            node.meta[SAVED] = True
            arrivals[node.name].meta |= {SAVED: True, ANY_ORDER: True}


def _is_read_only_by_rules(node: Node) -> bool:
    for user in node.users:
        if user.target is not operator.getitem and reason_to_decline(user) is not None:
            return False
        if _is_view(user) and not _is_read_only_by_rules(user):
            return False
    return True
