"""Results get the strides that were traced. For a few functions, tracing gives others than the CPU's kernels do."""

from __future__ import annotations

import inspect

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx import GraphModule, Node
from torch.nn import functional

from slidewin._arrays.tensors.internals import has_transforms

_FOLLOW_THEIR_INPUT = (
    torch.batch_norm,
    torch.group_norm,
    torch.channel_shuffle,
    functional.batch_norm,
    functional.group_norm,
)


_INSTANCE_NORM = inspect.signature(functional.instance_norm)


def keep_instance_norms_whole(module: GraphModule) -> None:
    """Rewrites Dynamo's graph. Tracing would make each a batch norm of one sample, which must be channels-first."""
    for node in module.graph.find_nodes(op="call_function", target=functional.instance_norm):
        call = _INSTANCE_NORM.bind(*node.args, **node.kwargs)
        call.apply_defaults()
        x, running_mean, running_var, weight, bias, uses_own_statistics, _, eps = call.args
        if uses_own_statistics is True and running_mean is running_var is None and x.meta["example_value"].is_cpu:
            node.target, node.args, node.kwargs = _instance_norm, (x, weight, bias, eps), {}


def _instance_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return torch.group_norm(x, x.shape[1], weight, bias, eps).contiguous()


def correct_formats(module: GraphModule) -> None:
    """Rewrites Dynamo's graph. Within a region, a change of format costs nothing."""
    for node in list(module.graph.nodes):
        if node.op == "call_function" and node.args and _follows_its_input(node):
            users = list(node.users)
            with module.graph.inserting_after(node):
                corrected = module.graph.call_function(_in_format_of, (node.args[0], node))
            corrected.meta = dict(node.meta)
            for user in users:
                user.replace_input_with(node, corrected)


def _follows_its_input(node: Node) -> bool:
    if node.target in (functional.pad, torch._C._nn.pad):
        mode = node.args[2] if len(node.args) > 2 else node.kwargs.get("mode")
        return mode in ("reflect", "replicate")
    return node.target in _FOLLOW_THEIR_INPUT


def _in_format_of(x: Tensor, result: Tensor) -> Tensor:
    return result.contiguous(memory_format=suggest_memory_format(x)) if x.is_cpu and not has_transforms() else result
