"""`interpolate` as one operator. Left as it is, tracing would take it apart into indexing and arithmetic."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, cast

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx import GraphModule, Node
from torch.fx.node import Argument
from torch.nn import functional

from slidewin._arrays.tensors.internals import has_tangent
from slidewin._ops.resample import Interpolation
from slidewin.torch._backend.rules import aten

_Options = tuple[Sequence[int] | None, Sequence[float] | None, str, bool | None, bool | None]

MODES: dict[str, Interpolation] = {
    "nearest": "nearest",
    "nearest-exact": "nearest-exact",
    "linear": "linear",
    "bilinear": "linear",
    "trilinear": "linear",
    "bicubic": "cubic",
}
_ATEN_NAMES = {
    **{("nearest", rank): f"upsample_nearest{rank}d" for rank in (1, 2, 3)},
    **{("nearest-exact", rank): f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)},
    ("linear", 1): "upsample_linear1d",
    ("bilinear", 2): "upsample_bilinear2d",
    ("trilinear", 3): "upsample_trilinear3d",
    ("bicubic", 2): "upsample_bicubic2d",
}
"""Each mode and rank has its own operator in ATen, and another for its gradient."""
_SIGNATURE = inspect.signature(functional.interpolate)
_Arguments = tuple[Argument, ...]
"""These are the arguments of `interpolate`, in its order."""


def _from_function(*args: object, **kwargs: object) -> _Arguments:
    call = _SIGNATURE.bind(*args, **kwargs)
    call.apply_defaults()
    return call.args


def _from_operator(mode: str, x: object, size: object, *options: object) -> _Arguments:
    """An exported model calls these. Those for the nearest element have no `align_corners`."""
    align, factors = (None, *options)[-2:]
    return _from_function(x, size, factors, mode, align)


_SPELLINGS: dict[object, Callable[..., _Arguments]] = {
    functional.interpolate: _from_function,
    functional.upsample: _from_function,
    functional.upsample_nearest: _from_function,
    functional.upsample_bilinear: partial(_from_function, mode="bilinear", align_corners=True),
    **{getattr(aten, name).vec: partial(_from_operator, mode) for (mode, _), name in _ATEN_NAMES.items()},
}
"""These are the functions that interpolate, each with what reads its arguments."""

_library = torch.library.Library("slidewin", "FRAGMENT")


def _define(schema: str, eager: Callable[..., Tensor], traced: Callable[..., Tensor]) -> torch._ops.OpOverload:
    """A dual tensor goes to PyTorch's own operators, which carry its tangent. Other derivatives are `_Resize`'s."""

    def in_autograd(keys: torch.DispatchKeySet, x: Tensor, *options: object) -> Tensor:
        if has_tangent(x):
            return eager(x, *options)
        return operator.redispatch(keys & torch._C._after_autograd_keyset, x, *options)

    name = _library.define(schema)
    operator = getattr(torch.ops.slidewin, name).default
    _library.impl(name, eager, "CompositeExplicitAutograd")
    _library.impl(name, in_autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(f"slidewin::{name}", traced, lib=_library)
    return operator


INTERPOLATE = _define(
    "interpolate(Tensor x, SymInt[]? size, float[]? factors, str mode, bool? align, bool? recompute) -> Tensor",
    functional.interpolate,
    functional.interpolate,
)


def _backward_in_pytorch(
    dy: Tensor, shape: Sequence[int], mode: str, align: bool, scales: Sequence[float] | None
) -> Tensor:
    corners = [] if mode.startswith("nearest") else [align]
    backward = getattr(aten, f"{_ATEN_NAMES[mode, dy.ndim - 2]}_backward").default
    dx = backward(dy, dy.shape[2:], shape, *corners, *(scales or ()))
    return dx.contiguous(memory_format=suggest_memory_format(dy))


def _traced_backward(dy: Tensor, shape: Sequence[int], *_: object) -> Tensor:
    """Most of PyTorch's own operators for this cannot be traced with symbolic sizes."""
    return torch.empty(shape, dtype=dy.dtype, device=dy.device, memory_format=suggest_memory_format(dy))


INTERPOLATE_BACKWARD = _define(
    "interpolate_backward(Tensor dy, SymInt[] shape, str mode, bool align, float[]? scales) -> Tensor",
    _backward_in_pytorch,
    _traced_backward,
)


@dataclass(frozen=True)
class _Resizing:
    """It interpolates planes of some lengths, or does the transpose of that. Both are linear, and take any batch."""

    lengths: Sequence[int]
    size: Sequence[int] | None
    factors: Sequence[float] | None
    mode: str
    align: bool | None
    recompute: bool | None
    is_transposed: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        if not self.is_transposed:
            return INTERPOLATE(x, self.size, self.factors, self.mode, self.align, self.recompute)
        scales = None if self.recompute else self.factors
        return INTERPOLATE_BACKWARD(x, [*x.shape[:2], *self.lengths], self.mode, bool(self.align), scales)


class _ResizeContext(Protocol):
    resizing: _Resizing


class _Resize(torch.autograd.Function):
    """While a graph is traced, it gives the operators their derivatives, in both modes and under `torch.func`."""

    @staticmethod
    def forward(x: Tensor, resizing: _Resizing) -> Tensor:
        return resizing(x)

    @staticmethod
    def setup_context(ctx: _ResizeContext, inputs: tuple[Tensor, _Resizing], output: Tensor) -> None:
        _, ctx.resizing = inputs

    @staticmethod
    def backward(ctx: _ResizeContext, dy: Tensor) -> tuple[Tensor, None]:
        return _Resize.apply(dy, replace(ctx.resizing, is_transposed=not ctx.resizing.is_transposed)), None

    @staticmethod
    def jvp(ctx: _ResizeContext, tangent: Tensor, _: None) -> Tensor:
        return _Resize.apply(tangent, ctx.resizing)

    @staticmethod
    def vmap(info: object, dims: tuple[int, None], x: Tensor, resizing: _Resizing) -> tuple[Tensor, int]:
        batches = x.movedim(dims[0], 0)
        return _Resize.apply(batches.flatten(0, 1), resizing).unflatten(0, batches.shape[:2]), 0


def _resize(x: Tensor, *options: *_Options) -> Tensor:
    return _Resize.apply(x, _Resizing(x.shape[2:], *options))


def keep_interpolation_whole(module: GraphModule) -> None:
    """Replaces each interpolation in Dynamo's graph with an operator of ours, which tracing leaves whole."""
    for node in module.graph.nodes:
        if node.op != "call_function" or node.target not in _SPELLINGS:
            continue
        if node.kwargs and isinstance(node.target, torch._ops.OpOverload):
            continue
        x, size, factors, mode, align, recompute, antialias = _SPELLINGS[node.target](*node.args, **node.kwargs)
        traced, result = (cast(Node, each).meta["example_value"] for each in (x, node))
        if antialias or mode not in MODES or not _is_plain(traced) or result.dtype != traced.dtype:
            continue
        sizes, scales = (_per_axis(each, traced.ndim - 2) for each in (size, factors))
        has_plain_sizes = all([isinstance(_traced(each), (int, torch.SymInt)) for each in sizes or ()])
        if has_plain_sizes and all([isinstance(each, (int, float)) for each in scales or ()]):
            node.target, node.args, node.kwargs = _resize, (x, sizes, scales, mode, align, recompute), {}


def _is_plain(x: Tensor) -> bool:
    is_traced = isinstance(torch.func.debug_unwrap(x), torch._subclasses.FakeTensor)
    return x.is_cpu and x.is_floating_point() and is_traced


def _traced(argument: object) -> object:
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def _per_axis(argument: object, rank: int) -> list[Node | float] | None:
    if argument is None:
        return None
    if isinstance(argument, Node) and argument.target is torch.Size:
        argument = argument.args[0]
    return list(argument) if isinstance(argument, (list, tuple)) else [argument] * rank  # type: ignore[list-item]
