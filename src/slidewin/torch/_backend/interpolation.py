"""`interpolate` as one operator. Left as it is, tracing would take it apart into indexing and arithmetic."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from slidewin._core.dtypes import FLOATS, arithmetic_type
from slidewin._core.program import Buffer
from slidewin._network import views
from slidewin._ops.resample import Interpolation, interpolation
from slidewin.torch._backend.rules import LAYERS, Site, require, rule_for

_MODES: dict[str, Interpolation] = {
    "nearest": "nearest",
    "nearest-exact": "nearest-exact",
    "linear": "linear",
    "bilinear": "linear",
    "trilinear": "linear",
    "bicubic": "cubic",
}
_SIGNATURE = inspect.signature(functional.interpolate)

_library = torch.library.Library("slidewin", "FRAGMENT")
_library.define(
    "interpolate(Tensor x, SymInt[]? size, float[]? factors, str mode, bool? align, bool? recompute) -> Tensor"
)
_library.impl("interpolate", functional.interpolate, "CompositeExplicitAutograd")
torch.library.register_fake("slidewin::interpolate", functional.interpolate, lib=_library)
_INTERPOLATE = torch.ops.slidewin.interpolate.default


def keep_interpolation_whole(module: GraphModule) -> None:
    """In Dynamo's graph."""
    for node in module.graph.find_nodes(op="call_function", target=functional.interpolate):
        call = _SIGNATURE.bind(*node.args, **node.kwargs)
        call.apply_defaults()
        x, size, factors, mode, align, recompute, antialias = call.args
        traced, result = (each.meta["example_value"] for each in (x, node))
        if antialias or mode not in _MODES or not _is_plain(traced) or result.dtype != traced.dtype:
            continue
        sizes, scales = (_per_axis(each, traced.ndim - 2) for each in (size, factors))
        has_plain_sizes = all([isinstance(_traced(each), (int, torch.SymInt)) for each in sizes or ()])
        if has_plain_sizes and all([isinstance(each, (int, float)) for each in scales or ()]):
            node.target, node.args, node.kwargs = _INTERPOLATE, (x, sizes, scales, mode, align, recompute), {}


def _is_plain(x: Tensor) -> bool:
    return x.is_cpu and x.is_floating_point() and not x.requires_grad and isinstance(x, torch._subclasses.FakeTensor)


def _traced(argument: object) -> object:
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def _per_axis(argument: object, rank: int) -> list[Node | float] | None:
    if argument is None:
        return None
    if isinstance(argument, Node) and argument.target is torch.Size:
        argument = argument.args[0]
    return list(argument) if isinstance(argument, (list, tuple)) else [argument] * rank  # type: ignore[list-item]


@rule_for(_INTERPOLATE, among=LAYERS)
def _interpolate(
    site: Site,
    x: Buffer,
    size: Sequence[int] | None,
    factors: Sequence[float] | None,
    mode: str,
    align: bool | None,
    recompute: bool | None,
) -> Buffer:
    """One axis at a time. Those that shrink come first, and then the innermost, whose lanes may have to be gathered."""
    lengths, dtype, compute = x.shape[2:], x.dtype, arithmetic_type(x.dtype)
    sizes = size or [int(length * factor) for length, factor in zip(lengths, factors or (), strict=True)]
    require(dtype in FLOATS and min(sizes) > 0, "a tensor is empty")
    real, ops = np.dtype(compute).type, []
    for dim, (length, outputs) in enumerate(zip(lengths, sizes, strict=True), 2):
        step = 1 / factors[dim - 2] if factors and not recompute else float(real(length) / real(outputs))
        # With 10 outputs of 10 at a factor of 1.05, some of them copy, and others step by 1 / 1.05.
        require(
            step == length / outputs or outputs not in (length, 2 * length), "PyTorch's kernels disagree on this scale"
        )
        if outputs != length:
            ops.append(interpolation(dim, length, outputs, _MODES[mode], step, bool(align), compute))
    order = views.order_of(x)
    ops.sort(key=lambda op: (op.indices.shape[1] > lengths[op.dim - 2], -order.index(op.dim)))
    for op in ops:
        x = site.builder.resample(op, x, dtype if op is ops[-1] else compute)
    return x
