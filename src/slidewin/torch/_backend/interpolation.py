"""`interpolate` as one operator. Left as it is, tracing would take it apart into indexing and arithmetic."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Protocol, cast

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from slidewin._core.dtypes import FLOATS, DType, arithmetic_type
from slidewin._core.program import Buffer
from slidewin._network import views
from slidewin._ops.resample import Interpolation, Resample, interpolation, transposed
from slidewin.torch._backend.rules import LAYERS, Site, aten, require, rule_for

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


class _Context(Protocol):
    call: tuple[torch._ops.OpOverload, list[object]]


def _remember(
    ctx: _Context, inputs: tuple[Tensor, object, Sequence[float] | None, str, bool, bool], output: Tensor
) -> None:
    x, _, factors, mode, align, recompute = inputs
    rank = x.ndim - 2
    corners = [] if mode.startswith("nearest") else [bool(align)]
    scales = factors if factors and not recompute else [None] * rank
    ctx.call = _BACKWARDS[_MODES[mode], rank], [output.shape[2:], x.shape, *corners, *scales]


def _differentiate(ctx: _Context, dy: Tensor) -> tuple[Tensor | None, ...]:
    backward, arguments = ctx.call
    return backward(dy, *arguments), *[None] * 5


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
    scales = factors if factors and not recompute else [None] * len(lengths)
    return _resampled(site, x, _tables(x.dtype, lengths, sizes, _MODES[mode], bool(align), scales))


def _interpolate_backward(
    mode: Interpolation, site: Site, dy: Buffer, sizes: Sequence[int], shape: Sequence[int], *options: float | None
) -> Buffer:
    """The options are whether corners are aligned, if the mode has that choice, and then any scales."""
    require(dy.shape == (*shape[:2], *sizes), "the shapes do not fit")
    align, *scales = (False, *options) if mode.startswith("nearest") else options
    scales += [None] * (len(sizes) - len(scales))
    ops = [transposed(op, shape[op.dim]) for op in _tables(dy.dtype, shape[2:], sizes, mode, bool(align), scales)]
    require(all(ops), "it skips elements, or enlarges very much")
    return _resampled(site, dy, cast(list[Resample], ops))


for (_mode, _), _backward in _BACKWARDS.items():
    rule_for(_backward, among=LAYERS)(partial(_interpolate_backward, _mode))


def _tables(
    dtype: DType,
    lengths: Sequence[int],
    sizes: Sequence[int],
    mode: Interpolation,
    align: bool,
    scales: Sequence[float | None],
) -> list[Resample]:
    """One for each axis that changes."""
    require(dtype in FLOATS, "it resamples a mask")
    compute = arithmetic_type(dtype)
    real, ops = np.dtype(compute).type, []
    for dim, (length, outputs, scale) in enumerate(zip(lengths, sizes, scales, strict=True), 2):
        step = 1 / scale if scale else float(real(length) / real(outputs))
        # With 10 outputs of 10 at a factor of 1.05, some of them copy, and others step by 1 / 1.05.
        require(
            step == length / outputs or outputs not in (length, 2 * length), "PyTorch's kernels disagree on this scale"
        )
        if outputs != length:
            ops.append(interpolation(dim, length, outputs, mode, step, align, compute))
    return ops


def _resampled(site: Site, x: Buffer, ops: list[Resample]) -> Buffer:
    """The axes that shrink come first, and then the innermost, whose lanes may have to be gathered."""
    shape, dtype, order = x.shape, x.dtype, views.order_of(x)
    ops = sorted(ops, key=lambda op: (op.indices.shape[1] > shape[op.dim], -order.index(op.dim)))
    for op in ops:
        x = site.builder.resample(op, x, dtype if op is ops[-1] else arithmetic_type(dtype))
    return x
