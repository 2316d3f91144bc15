"""Spares a graph with dynamic shapes the guards that only choose among PyTorch's own convolutions.

At batch 1, tracing asks of each convolution whether its input is large enough for oneDNN. Every layer thus leaves a
guard with a threshold of its own, and a stream of sizes would be traced again and again, until Dynamo gave up.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeGuard, statically_known_true

_ONEDNN_FROM = 20480
"""Elements, in PyTorch's `use_mkldnn`."""


def drop_convolution_guards(module: GraphModule) -> None:
    """For Dynamo's graph, once it is compiled. That choice decides whether a volume stays channels-last."""
    traced = [node.meta.get("example_value") for node in module.graph.nodes]
    mode = torch._guards.TracingContext.get().fake_mode
    has_volumes = any([isinstance(each, Tensor) and each.ndim == 5 and _is_not_contiguous(each) for each in traced])
    if mode is not None and mode.shape_env is not None and not has_volumes:
        mode.shape_env.guards[:] = [guard for guard in mode.shape_env.guards if not _chooses_a_convolution(guard)]


def _is_not_contiguous(volume: Tensor) -> bool:
    return not statically_known_true(volume.stride(-1) == 1)


def _chooses_a_convolution(guard: ShapeGuard) -> bool:
    return _ONEDNN_FROM in guard.expr.args and "conv" in str(guard.sloc.framework_loc)
