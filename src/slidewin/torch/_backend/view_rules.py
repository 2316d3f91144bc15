"""Rules for the operators that move elements and compute nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, product
from typing import cast

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from slidewin._core.program import Buffer
from slidewin._core.window import ceil_div, with_sizes
from slidewin._network import views
from slidewin._network.builder import NetworkBuilder
from slidewin._ops.resample import Resample, repeating_edges, transposed
from slidewin.torch._backend import functions
from slidewin.torch._backend.pointwise_rules import cast_to, constant
from slidewin.torch._backend.rules import POINTWISE, VIEWS, Site, aten, rule_for, tensors_of
from slidewin.torch._rules import require


def dim_of(array: Buffer, dim: int, extra: int = 0) -> int:
    return dim % max(1, len(array.shape) + extra)


def reshape(builder: NetworkBuilder, x: Buffer, sizes: Sequence[int]) -> Buffer:
    elements = math.prod(x.shape)
    shape = tuple([size if size >= 0 else elements // max(1, -math.prod(sizes)) for size in sizes])
    return builder.reshape(x, shape)


@rule_for(aten.lift_fresh_copy.default, functions.in_order)
@rule_for(aten.clone.default, among=POINTWISE)
@rule_for(aten.alias.default, aten.detach.default, among=VIEWS)
def _same(site: Site, x: Buffer, order: object = None, memory_format: object = None) -> Buffer:
    """Nothing in a network is written twice, and a result gets its traced strides."""
    return x


@rule_for(aten.as_strided.default, among=VIEWS)
def _as_strided(site: Site, x: Buffer, *_: object) -> Buffer:
    """A global pool restrides the axes of one element."""
    before, after = (tensors_of(node)[0] for node in (cast(Node, site.node.args[0]), site.node))
    axes = zip(before.shape, after.shape, before.stride(), after.stride(), strict=False)
    is_same = [
        statically_known_true(old == new) and (statically_known_true(old == 1) or statically_known_true(a == b))
        for old, new, a, b in axes
    ]
    has_offset = len(site.node.args) > 3 or site.node.kwargs
    require(before.ndim == after.ndim and all(is_same) and not has_offset, "it addresses memory directly")
    return x


@rule_for(aten.reshape.default)
@rule_for(aten.view.default, aten._unsafe_view.default, among=VIEWS)
def _view(site: Site, x: Buffer, sizes: Sequence[int]) -> Buffer:
    return reshape(site.builder, x, sizes)


@rule_for(aten.unsqueeze.default, among=VIEWS)
def _unsqueeze(site: Site, x: Buffer, dim: int) -> Buffer:
    dim = dim_of(x, dim, extra=1)
    return site.builder.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


@rule_for(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, among=VIEWS)
def squeeze(site: Site, x: Buffer, dim: Sequence[int] | int | None = None) -> Buffer:
    if dim is None:
        dim = range(len(x.shape))
    named = [dim] if isinstance(dim, int) else dim
    dims = [dim_of(x, each) for each in named]
    return site.builder.reshape(x, tuple([size for each, size in enumerate(x.shape) if size > 1 or each not in dims]))


@rule_for(aten.expand.default, among=VIEWS)
def _expand(site: Site, x: Buffer, sizes: Sequence[int], implicit: bool = False) -> Buffer:
    old = (1,) * (len(sizes) - len(x.shape)) + x.shape
    shape = tuple([own if size == -1 else size for own, size in zip(old, sizes, strict=True)])
    require(all([own in (1, size) for own, size in zip(old, shape, strict=True)]), "the shapes do not fit")
    return views.broadcast(x, shape)


@rule_for(aten.permute.default, among=VIEWS)
def _permute(site: Site, x: Buffer, dims: Sequence[int]) -> Buffer:
    return views.permuted(x, dims)


@rule_for(aten.transpose.int, aten.t.default, among=VIEWS)
def transpose(site: Site, x: Buffer, dim0: int = 0, dim1: int = -1) -> Buffer:
    swapped = {dim_of(x, dim0): dim_of(x, dim1), dim_of(x, dim1): dim_of(x, dim0)}
    return views.permuted(x, [swapped.get(dim, dim) for dim in range(len(x.shape))])


@rule_for(aten.slice.Tensor, among=VIEWS)
def _slice(
    site: Site, x: Buffer, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Buffer:
    taken = range(x.shape[dim])[start:end:step]
    return x.narrowed(dim_of(x, dim), taken.start, len(taken), step if len(taken) > 1 else 1)


@rule_for(aten.select.int, among=VIEWS)
def _select(site: Site, x: Buffer, dim: int, index: int) -> Buffer:
    require(-x.shape[dim] <= index < x.shape[dim], "the index is out of range")
    return squeeze(site, x.narrowed(dim_of(x, dim), index % x.shape[dim], 1), dim)


@rule_for(aten.unbind.int, among=VIEWS)
def _unbind(site: Site, x: Buffer, dim: int = 0) -> list[Buffer]:
    return [_select(site, x, dim, index) for index in range(x.shape[dim])]


@rule_for(aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default, among=VIEWS)
@rule_for(aten.split.Tensor, aten.split_with_sizes.default, among=VIEWS)
def _split(site: Site, x: Buffer, sizes: Sequence[int] | int, dim: int = 0) -> list[Buffer]:
    if isinstance(sizes, int):
        sizes = [sizes] * ceil_div(x.shape[dim], sizes)
    return [_slice(site, x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


@rule_for(aten.cat.default)
def _cat(site: Site, parts: Sequence[Buffer], dim: int = 0) -> Buffer:
    dim = dim_of(parts[0], dim)
    require(len({with_sizes(part.shape, (dim,), [1]) for part in parts}) == 1, "the shapes do not fit")
    return site.builder.concatenate([cast_to(site, part) for part in parts], dim)


@rule_for(aten.stack.default)
def _stack(site: Site, parts: Sequence[Buffer], dim: int = 0) -> Buffer:
    return _cat(site, [_unsqueeze(site, part, dim) for part in parts], dim)


@rule_for(aten.copy.default)
def _copy(site: Site, old: Buffer, new: Buffer, non_blocking: bool = False) -> Buffer:
    return _expand(site, cast_to(site, new), old.shape)


@rule_for(aten.slice_scatter.default)
def _slice_scatter(
    site: Site, x: Buffer, new: Buffer, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Buffer:
    """An assignment to a slice."""
    require(step == 1, "the slice has a step")
    taken = range(x.shape[dim])[start:end]
    parts = _slice(site, x, dim, None, taken.start), new, _slice(site, x, dim, taken.stop)
    return _cat(site, [part for part in parts if 0 not in part.shape], dim)


@rule_for(aten.slice_backward.default)
def _slice_backward(site: Site, dy: Buffer, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> Buffer:
    require(step == 1, "the slice has a step")
    taken, zeros = range(shape[dim])[start:end], (0,) * len(shape)
    if len(taken) == shape[dim]:
        return dy
    before, after = (with_sizes(zeros, (dim,), [count]) for count in (taken.start, shape[dim] - taken.stop))
    return site.builder.pad(dy, before, after, 0)


@rule_for(aten.select_backward.default)
def _select_backward(site: Site, dy: Buffer, shape: Sequence[int], dim: int, index: int) -> Buffer:
    start = index % shape[dim]
    return _slice_backward(site, _unsqueeze(site, dy, dim), shape, dim, start, start + 1, 1)


@rule_for(aten.channel_shuffle.default)
def _channel_shuffle(site: Site, x: Buffer, groups: int) -> Buffer:
    grouped = reshape(site.builder, x, (x.shape[0], groups, -1, *x.shape[2:]))
    return reshape(site.builder, transpose(site, grouped, 1, 2), x.shape)


@rule_for(aten.pixel_shuffle.default)
def _pixel_shuffle(site: Site, x: Buffer, factor: int) -> Buffer:
    *batch, _, height, width = x.shape
    split = reshape(site.builder, x, (math.prod(batch), -1, factor, factor, height, width))
    return reshape(
        site.builder, views.permuted(split, (0, 1, 4, 2, 5, 3)), (*batch, -1, height * factor, width * factor)
    )


@rule_for(aten.pixel_unshuffle.default)
def _pixel_unshuffle(site: Site, x: Buffer, factor: int) -> Buffer:
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    split = reshape(site.builder, x, (-1, channels, height, factor, width, factor))
    return reshape(site.builder, views.permuted(split, (0, 1, 3, 5, 2, 4)), (*batch, -1, height, width))


def _cropped(x: Buffer, pads: Sequence[int]) -> tuple[Buffer, list[int], list[int]]:
    """x less any negative padding, and the padding before and after each axis. PyTorch lists the last axis first."""
    before, after = ([0] * (len(x.shape) - len(pads) // 2) + list(pads[side::2][::-1]) for side in (0, 1))
    for dim, sides in enumerate(zip(before, after, strict=True)):
        start, rest = (max(0, -side) for side in sides)
        require(start + rest < x.shape[dim], "a tensor is empty")
        x = x.narrowed(dim, start, x.shape[dim] - start - rest)
    return x, [max(0, side) for side in before], [max(0, side) for side in after]


@rule_for(aten.constant_pad_nd.default)
def _constant_pad(site: Site, x: Buffer, pads: Sequence[int], value: float = 0) -> Buffer:
    require(x.dtype != "bool" and not any([isinstance(each, Node) for each in site.node.args[2:]]), "its value varies")
    x, before, after = _cropped(x, pads)
    return site.builder.pad(x, tuple(before), tuple(after), constant(value)) if any(before + after) else x


def _repeating_pad(reflects: bool, site: Site, x: Buffer, pads: Sequence[int]) -> Buffer:
    for op in _edge_tables(reflects, x, pads):
        x = site.builder.resample(op, x, x.dtype)
    return x


def _repeating_pad_backward(reflects: bool, site: Site, dy: Buffer, x: Buffer, pads: Sequence[int]) -> Buffer:
    for op in _edge_tables(reflects, x, pads):
        backward = transposed(op, x.shape[op.dim])
        require(backward and dy.shape[op.dim] == op.indices.shape[1], "it pads very much")
        dy = site.builder.resample(cast(Resample, backward), dy, dy.dtype)
    return dy


def _edge_tables(reflects: bool, x: Buffer, pads: Sequence[int]) -> list[Resample]:
    require(min(pads) >= 0 and x.dtype != "bool", "it crops, or pads a mask")
    _, before, after = _cropped(x, pads)
    dims = [dim for dim in reversed(views.order_of(x)) if before[dim] or after[dim]]
    return [repeating_edges(dim, x.shape[dim], before[dim], after[dim], reflects) for dim in dims]


for _kind, _rank in product(("reflection", "replication"), (1, 2, 3)):
    for _suffix, _rule in ("", _repeating_pad), ("_backward", _repeating_pad_backward):
        rule_for(getattr(aten, f"{_kind}_pad{_rank}d{_suffix}").default)(partial(_rule, _kind == "reflection"))
