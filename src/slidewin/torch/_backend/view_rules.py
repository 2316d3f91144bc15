"""Rules for the operators that move elements and compute nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, product
from typing import cast

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from slidewin._core import Buffer, Shape, ceil_div, opaque, views, with_sizes
from slidewin._graph import shapes
from slidewin._graph.elementwise import constant
from slidewin._ops.resample import Taps, repeating_edges
from slidewin._ops.shuffle import Shuffle, channel_shuffle, pixel_shuffle, pixel_unshuffle
from slidewin.torch._aten import checked, require
from slidewin.torch._backend import functions
from slidewin.torch._backend.rules import POINTWISE, VIEWS, Site, aten, dim_of, rule_for, tensors_of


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
    rest = math.prod(x.shape) // max(1, -math.prod(sizes))
    return site.builder.reshape(x, tuple([size if size >= 0 else rest for size in sizes]))


@rule_for(aten.unsqueeze.default, among=VIEWS)
def _unsqueeze(site: Site, x: Buffer, dim: int) -> Buffer:
    dim = dim_of(x, dim, extra=1)
    return site.builder.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


@rule_for(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, among=VIEWS)
def _squeeze(site: Site, x: Buffer, dim: Sequence[int] | int | None = None) -> Buffer:
    if dim is None:
        dim = range(len(x.shape))
    named = [dim] if isinstance(dim, int) else dim
    return shapes.squeeze(site.builder, x, [dim_of(x, each) for each in named])


@rule_for(aten.expand.default, among=VIEWS)
def _expand(site: Site, x: Buffer, sizes: Sequence[int], implicit: bool = False) -> Buffer:
    old = (1,) * (len(sizes) - len(x.shape)) + x.shape
    shape = tuple([own if size == -1 else size for own, size in zip(old, sizes, strict=True)])
    return shapes.expand(x, shape)


@rule_for(aten.permute.default, among=VIEWS)
def _permute(site: Site, x: Buffer, dims: Sequence[int]) -> Buffer:
    return views.permuted(x, dims)


@rule_for(aten.transpose.int, aten.t.default, among=VIEWS)
def _transpose(site: Site, x: Buffer, dim0: int = 0, dim1: int = -1) -> Buffer:
    swapped = {dim_of(x, dim0): dim_of(x, dim1), dim_of(x, dim1): dim_of(x, dim0)}
    return views.permuted(x, [swapped.get(dim, dim) for dim in range(len(x.shape))])


@rule_for(aten.slice.Tensor, among=VIEWS)
def _slice(
    site: Site, x: Buffer, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Buffer:
    first, count = _taken(x.shape[dim], start, end, step)
    return x.narrowed(dim_of(x, dim), first, count, step if count > 1 else 1)


@opaque
def _taken(length: int, start: int | None, end: int | None, step: int = 1) -> tuple[int, int]:
    """Returns the first index of a slice, and how many it has."""
    taken = range(length)[start:end:step]
    return taken.start, len(taken)


@rule_for(aten.select.int, among=VIEWS)
def _select(site: Site, x: Buffer, dim: int, index: int) -> Buffer:
    require(-x.shape[dim] <= index < x.shape[dim], "the index is out of range")
    return _squeeze(site, x.narrowed(dim_of(x, dim), index % x.shape[dim], 1), dim)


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
    return site.builder.concatenate(
        [shapes.cast(site.builder, part, site.dtype) for part in parts], dim_of(parts[0], dim)
    )


@rule_for(aten.stack.default)
def _stack(site: Site, parts: Sequence[Buffer], dim: int = 0) -> Buffer:
    return _cat(site, [_unsqueeze(site, part, dim) for part in parts], dim)


@rule_for(aten.copy.default)
def _copy(site: Site, old: Buffer, new: Buffer, non_blocking: bool = False) -> Buffer:
    return _expand(site, shapes.cast(site.builder, new, site.dtype), old.shape)


@rule_for(aten.slice_scatter.default)
def _slice_scatter(
    site: Site, x: Buffer, new: Buffer, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Buffer:
    """This operator is an assignment to a slice."""
    require(step == 1, "the slice has a step")
    first, count = _taken(x.shape[dim], start, end)
    parts = _slice(site, x, dim, None, first), new, _slice(site, x, dim, first + count)
    return _cat(site, [part for part in parts if 0 not in part.shape], dim)


@rule_for(aten.slice_backward.default)
def _slice_backward(site: Site, dy: Buffer, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> Buffer:
    require(step == 1, "the slice has a step")
    (first, count), zeros = _taken(shape[dim], start, end), (0,) * len(shape)
    before, after = (with_sizes(zeros, (dim,), [side]) for side in (first, shape[dim] - first - count))
    return shapes.pad(site.builder, dy, before, after, 0)


@rule_for(aten.select_backward.default)
def _select_backward(site: Site, dy: Buffer, shape: Sequence[int], dim: int, index: int) -> Buffer:
    start = index % shape[dim]
    return _slice_backward(site, _unsqueeze(site, dy, dim), shape, dim, start, start + 1, 1)


def _shuffle(check: Callable[..., Shuffle], site: Site, x: Buffer, number: int) -> Buffer:
    return shapes.shuffle(site.builder, checked(check, [x.layout()], number), x)


def _sides(x: Buffer, pads: Sequence[int]) -> tuple[Shape, Shape]:
    """Returns the padding before and after each axis. PyTorch lists the last axis first."""
    before, after = ((0,) * (len(x.shape) - len(pads) // 2) + tuple(pads[side::2][::-1]) for side in (0, 1))
    return before, after


@rule_for(aten.constant_pad_nd.default)
def _constant_pad(site: Site, x: Buffer, pads: Sequence[int], value: float = 0) -> Buffer:
    require(x.dtype != "bool" and not any([isinstance(each, Node) for each in site.node.args[2:]]), "its value varies")
    return shapes.pad(site.builder, x, *_sides(x, pads), constant(value))


def _repeating_pad(reflects: bool, site: Site, x: Buffer, pads: Sequence[int]) -> Buffer:
    return shapes.resample(site.builder, x, _edge_tables(reflects, x, pads))


def _repeating_pad_backward(reflects: bool, site: Site, dy: Buffer, x: Buffer, pads: Sequence[int]) -> Buffer:
    return shapes.resample_gradient(site.builder, dy, x.shape, _edge_tables(reflects, x, pads))


def _edge_tables(reflects: bool, x: Buffer, pads: Sequence[int]) -> list[Taps]:
    require(min(pads) >= 0, "it crops")
    sides = enumerate(zip(*_sides(x, pads), strict=True))
    return [repeating_edges(dim, x.shape[dim], *both, reflects) for dim, both in sides if any(both)]


for _check in channel_shuffle, pixel_shuffle, pixel_unshuffle:
    rule_for(getattr(aten, _check.__name__).default)(partial(_shuffle, _check))
for _kind, _rank in product(("reflection", "replication"), (1, 2, 3)):
    for _suffix, _rule in ("", _repeating_pad), ("_backward", _repeating_pad_backward):
        rule_for(getattr(aten, f"{_kind}_pad{_rank}d{_suffix}").default)(partial(_rule, _kind == "reflection"))
