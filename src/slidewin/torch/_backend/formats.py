"""Results get the strides that were traced. For a few functions, tracing gives others than the CPU's kernels do."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx import GraphModule
from torch.nn import functional

_FOLLOW_THEIR_INPUT = {
    *(torch.batch_norm, torch.group_norm, torch.channel_shuffle, torch._C._nn.pad),
    *(functional.batch_norm, functional.group_norm, functional.pad),
}


def correct_formats(module: GraphModule) -> None:
    """In Dynamo's graph. Within a region, a change of format costs nothing."""
    for node in list(module.graph.nodes):
        if node.op == "call_function" and node.target in _FOLLOW_THEIR_INPUT and node.args:
            users = list(node.users)
            with module.graph.inserting_after(node):
                corrected = module.graph.call_function(_in_format_of, (node.args[0], node))
            corrected.meta = dict(node.meta)
            for user in users:
                user.replace_input_with(node, corrected)


def _in_format_of(x: Tensor, result: Tensor) -> Tensor:
    return result.contiguous(memory_format=suggest_memory_format(x)) if x.is_cpu else result
