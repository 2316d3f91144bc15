"""Rewrites of the graph in which AOTAutograd has traced both passes, so that more of it suits our rules."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch._prims_common import is_contiguous_or_false
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import Argument

from slidewin._core import arithmetic_type
from slidewin.torch._aten import Declined
from slidewin.torch._backend import functions
from slidewin.torch._backend.layer_rules import MAX_POOLS
from slidewin.torch._backend.rules import (
    aten,
    hint,
    reason_to_decline,
    tensors_of,
    traced_layout,
    traced_order,
)


def simplify(graph: Graph, forward_inputs: int, forward_outputs: int) -> None:
    _split_batch_norms(graph)
    _drop_unread_statistics(graph)
    _split_batch_norms_in_eval(graph)
    _drop_indices(graph)
    _drop_restriding(graph)
    _order_gradients(graph, forward_inputs, forward_outputs)


def _calls(graph: Graph, *targets: object) -> list[Node]:
    return [node for node in graph.nodes if node.target in targets]


def call_before(place: Node, function: object, *args: Argument, value: object) -> Node:
    """Returns a new node, which belongs to the same operator and pass. `value` stands for its result."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(function, args)  # type: ignore[arg-type]
    node.meta = place.meta | {"val": value}
    node.meta.pop("tensor_meta", None)
    return node


def _replace(old: Node, function: object, *args: Argument) -> None:
    old.replace_all_uses_with(call_before(old, function, *args, value=old.meta["val"]))
    old.graph.erase_node(old)


def _split_batch_norms(graph: Graph) -> None:
    """Each norm in training becomes its statistics, and a pointwise operator that can be computed again."""
    for norm in _calls(graph, aten._native_batch_norm_legit_functional.default, aten._native_batch_norm_legit.no_stats):
        results = [user for user in norm.users if user.args[1] == 0]
        if len(results) != 1 or reason_to_decline(norm) is not None:
            continue
        (y,) = results
        x, weight, bias = norm.args[:3]
        traced, vector = tensors_of(norm)[:2]
        if traced_layout(vector).dtype != arithmetic_type(traced_layout(traced).dtype):  # the statistics are rounded
            continue
        mean, inverse_deviation = (call_before(y, operator.getitem, norm, n, value=vector) for n in (1, 2))
        for user in list(norm.users):
            if user.args[1] in (1, 2) and user not in (mean, inverse_deviation):
                user.replace_all_uses_with(mean if user.args[1] == 1 else inverse_deviation)
                graph.erase_node(user)
        both = call_before(y, functions.scale_and_shift, inverse_deviation, weight, bias, value=(vector, vector))
        scale, shift = (call_before(y, operator.getitem, both, n, value=vector) for n in (0, 1))
        _replace(y, functions.normalised, x, mean, scale, shift)


def _split_batch_norms_in_eval(graph: Graph) -> None:
    """Each becomes a scale and a shift, and a pointwise operator that can be computed again."""
    for norm in _calls(graph, aten._native_batch_norm_legit_no_training.default):
        for unread in [user for user in norm.users if user.args[1] != 0 and not user.users]:
            graph.erase_node(unread)
        if len(norm.users) != 1 or reason_to_decline(norm) is not None:
            continue
        (y,), (x, weight, bias, mean, variance, _, eps) = norm.users, norm.args
        (traced,) = tensors_of(cast(Node, mean))
        vector = traced.new_empty(traced.shape, dtype=torch.promote_types(traced.dtype, torch.float32))
        both = call_before(y, functions.folded_scale_and_shift, weight, bias, mean, variance, eps, value=(vector,) * 2)
        scale, shift = (call_before(y, operator.getitem, both, n, value=vector) for n in (0, 1))
        _replace(y, functions.normalised, x, None, scale, shift)
        graph.erase_node(norm)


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
            dy, x, *options, indices = cast(Sequence[Node], node.args)
            pool = indices.args[0] if indices.target is operator.getitem else None
            if isinstance(pool, Node) and pool.target is getattr(aten, name).default and has_kernels(x):
                _replace(node, functions.max_pool_backward, name, dy, x, *(options or pool.args[1:]))
                if not indices.users:
                    graph.erase_node(indices)


def _drop_restriding(graph: Graph) -> None:
    """A global pool restrides axes of one element. The gradient of that is traced as a scatter into zeros."""
    for scatter in _calls(graph, aten.as_strided_scatter.default):
        memory, source, *_ = cast(Sequence[Node], scatter.args)
        views = list(scatter.users)
        if source.target is not aten.copy.default or {view.target for view in views} != {aten.as_strided.default}:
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


def has_kernels(node: Node) -> bool:
    try:
        return traced_layout(tensors_of(node)[0]).dtype != "bool"
    except Declined:
        return False


def _order_gradients(graph: Graph, forward_inputs: int, forward_outputs: int) -> None:
    """Each gets the layout of its input. The last outputs are one for each input of the forward pass."""
    output = graph.output_node()
    inputs = graph.find_nodes(op="placeholder")[:forward_inputs]
    results = list(cast(Sequence[Node | None], output.args[0]))
    if len(results) != forward_outputs + len(inputs):
        return
    for place, x in enumerate(inputs, forward_outputs):
        gradient = results[place]
        if gradient is None or not (has_kernels(x) and has_kernels(gradient)):
            continue
        (wanted,), (traced,) = tensors_of(x), tensors_of(gradient)
        if _order_without_unit_axes(wanted) != _order_without_unit_axes(traced):
            order = traced_order(wanted)
            results[place] = call_before(output, functions.in_order, gradient, order, value=dense_like(traced, order))
    output.update_arg(0, results)


def dense_like(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor.new_empty([tensor.shape[dim] for dim in order]).permute([*map(order.index, range(len(order)))])


def _order_without_unit_axes(tensor: Tensor) -> list[int]:
    return [dim for dim in traced_order(tensor) if hint(tensor.shape[dim]) > 1]
