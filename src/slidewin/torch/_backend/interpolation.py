"""`interpolate` as one operator. Left as it is, tracing would take it apart into indexing and arithmetic."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Protocol, cast

import numpy as np
import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx import GraphModule, Node
from torch.nn import functional

from slidewin._core.dtypes import FLOATS, DType, arithmetic_type
from slidewin._core.program import Buffer
from slidewin._network import views
from slidewin._ops.resample import Interpolation, Resample, interpolation, transposed
from slidewin.torch._backend.rules import LAYERS, Site, aten, rule_for
from slidewin.torch._rules import require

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

_BACKWARDS: dict[tuple[Interpolation, int], torch._ops.OpOverload] = {
    **{("nearest", rank): getattr(aten, f"upsample_nearest{rank}d_backward").default for rank in (1, 2, 3)},
    **{
        ("nearest-exact", rank): getattr(aten, f"_upsample_nearest_exact{rank}d_backward").default for rank in (1, 2, 3)
    },
    ("linear", 1): aten.upsample_linear1d_backward.default,
    ("linear", 2): aten.upsample_bilinear2d_backward.default,
    ("linear", 3): aten.upsample_trilinear3d_backward.default,
    ("cubic", 2): aten.upsample_bicubic2d_backward.default,
}
"""By mode and rank."""


def _backward_in_pytorch(
    dy: Tensor, shape: Sequence[int], mode: str, align: bool, scales: Sequence[float] | None
) -> Tensor:
    corners = [] if mode.startswith("nearest") else [align]
    dx = _BACKWARDS[_MODES[mode], dy.ndim - 2](dy, dy.shape[2:], shape, *corners, *(scales or ()))
    return dx.contiguous(memory_format=suggest_memory_format(dy))


def _traced_backward(dy: Tensor, shape: Sequence[int], *_: object) -> Tensor:
    """Most of PyTorch's own operators for this cannot be traced with symbolic sizes."""
    return torch.empty(shape, dtype=dy.dtype, device=dy.device, memory_format=suggest_memory_format(dy))


_library.define("interpolate_backward(Tensor dy, SymInt[] shape, str mode, bool align, float[]? scales) -> Tensor")
_library.impl("interpolate_backward", _backward_in_pytorch, "CompositeExplicitAutograd")
torch.library.register_fake("slidewin::interpolate_backward", _traced_backward, lib=_library)
_INTERPOLATE_BACKWARD = torch.ops.slidewin.interpolate_backward.default


class _Context(Protocol):
    arguments: tuple[object, ...]


def _remember(
    ctx: _Context, inputs: tuple[Tensor, object, Sequence[float] | None, str, bool, bool], output: Tensor
) -> None:
    x, _, factors, mode, align, recompute = inputs
    ctx.arguments = x.shape, mode, bool(align), None if recompute else factors


def _differentiate(ctx: _Context, dy: Tensor) -> tuple[Tensor | None, ...]:
    return _INTERPOLATE_BACKWARD(dy, *ctx.arguments), *[None] * 5


torch.library.register_autograd(_INTERPOLATE, _differentiate, setup_context=_remember, lib=_library)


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
    return x.is_cpu and x.is_floating_point() and isinstance(x, torch._subclasses.FakeTensor)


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
    lengths = x.shape[2:]
    sizes = size or [int(length * factor) for length, factor in zip(lengths, factors or (), strict=True)]
    require(min(sizes) > 0, "a tensor is empty")
    return _resampled(site, x, _tables(x.dtype, lengths, sizes, mode, bool(align), None if recompute else factors))


@rule_for(_INTERPOLATE_BACKWARD, among=LAYERS)
def _interpolate_backward(
    site: Site, dy: Buffer, shape: Sequence[int], mode: str, align: bool, scales: Sequence[float] | None
) -> Buffer:
    ops = [transposed(op, shape[op.dim]) for op in _tables(dy.dtype, shape[2:], dy.shape[2:], mode, align, scales)]
    require(all(ops), "it skips elements, or enlarges very much")
    return _resampled(site, dy, cast(list[Resample], ops))


def _tables(
    dtype: DType,
    lengths: Sequence[int],
    sizes: Sequence[int],
    mode: str,
    align: bool,
    scales: Sequence[float] | None,
) -> list[Resample]:
    """One for each axis that changes."""
    require(dtype in FLOATS, "it resamples a mask")
    compute = arithmetic_type(dtype)
    real, ops = np.dtype(compute).type, []
    for dim, (length, outputs) in enumerate(zip(lengths, sizes, strict=True), 2):
        step = 1 / scales[dim - 2] if scales else float(real(length) / real(outputs))
        # With 10 outputs of 10 at a factor of 1.05, some of them copy, and others step by 1 / 1.05.
        require(
            step == length / outputs or outputs not in (length, 2 * length), "PyTorch's kernels disagree on this scale"
        )
        if outputs != length:
            ops.append(interpolation(dim, length, outputs, _MODES[mode], step, align, compute))
    return ops


def _resampled(site: Site, x: Buffer, ops: list[Resample]) -> Buffer:
    """The axes that shrink come first, and then the innermost, whose lanes may have to be gathered."""
    shape, dtype, order = x.shape, x.dtype, views.order_of(x)
    ops = sorted(ops, key=lambda op: (op.indices.shape[1] > shape[op.dim], -order.index(op.dim)))
    for op in ops:
        x = site.builder.resample(op, x, dtype if op is ops[-1] else arithmetic_type(dtype))
    return x
