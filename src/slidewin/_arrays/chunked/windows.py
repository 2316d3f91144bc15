"""Pools and convolutions. A block of the result reads its own chunk, and a halo as far as its windows reach."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from slidewin._arrays import ndarrays
from slidewin._arrays.chunked.blocks import Parameters, Work, edges_of, graph_of, run
from slidewin._arrays.chunked.graphs import array_of, item_of, meta_of
from slidewin._arrays.ndarrays import Array
from slidewin._core.segments import split
from slidewin._core.window import Axis, Shape, Window
from slidewin._ops.conv import Conv
from slidewin._ops.pool import Pool
from slidewin._ops.unpool import Unpool


def pool(op: Pool, x: da.Array) -> da.Array | tuple[da.Array, da.Array]:
    grid, name = _Grid(x, op.window), f"{op.reduction}_pool-{tokenize(x, repr(op))}"
    if op.argmax is None:
        graph = grid.graph(name, lambda block: (partial(_pool_block, op, block.window),))
        return array_of(graph, name, grid.chunks, x.dtype)
    graph = grid.graph(name, lambda block: (partial(_pool_with_indices, op, block),))
    return item_of(graph, name, 0, grid.chunks, x.dtype), item_of(graph, name, 1, grid.chunks, np.dtype(np.int64))


def unpool(op: Unpool, x: da.Array, indices: da.Array) -> da.Array:
    check_whole_planes("max_unpool", x, op.dims)
    chunks = [(op.out_shape[dim],) if dim in op.dims else sizes for dim, sizes in enumerate(x.chunks)]
    name, meta = f"max_unpool-{tokenize(x, indices, repr(op))}", meta_of(x.ndim, x.dtype)
    return da.map_blocks(partial(_unpool_block, op), x, indices.rechunk(x.chunks), name=name, chunks=chunks, meta=meta)


def depthwise(op: Conv, x: da.Array, named: dict[str, da.Array]) -> da.Array:
    grid = _Grid(x, op.window)
    channels = tuple(size * op.filters for size in grid.chunks[op.channel_dim])
    parameters = Parameters(named, channels)
    name = f"depthwise_conv-{tokenize(x, *named.values(), repr(op))}"

    def work(block: _Block) -> Work:
        return (partial(_convolve_block, op, block.window), *parameters.keys(block.place[op.channel_dim]))

    chunks = tuple(channels if dim == op.channel_dim else sizes for dim, sizes in enumerate(grid.chunks))
    return array_of(grid.graph(name, work, parameters.arrays), name, chunks, x.dtype)


def check_whole_planes(function: str, x: da.Array, dims: Shape) -> None:
    if any(x.numblocks[dim] > 1 for dim in dims):
        raise ValueError(
            f"{function} cannot be done lazily across the chunks of a Dask array's window axes; "
            f"pass x.rechunk({dict.fromkeys(dims, -1)}) or x.compute() (input shape {x.shape}, blocks {x.numblocks})"
        )


class _Block(NamedTuple):
    """The block of the result at `place`, which is `window` over the input from `origin` on."""

    place: Shape
    origin: Shape
    window: Window


class _Grid:
    """The blocks of a result. An axis without a window is one with a window of a single tap."""

    def __init__(self, x: da.Array, window: Window) -> None:
        self._x, self._dims = x, window.dims
        axes = dict(zip(window.dims, window.axes, strict=True))
        self._segments = [
            split(axes.get(dim, Axis(size, size)), edges_of(x.chunks[dim])) for dim, size in enumerate(x.shape)
        ]
        self.chunks = tuple(tuple(segment.axis.outputs for segment in segments) for segments in self._segments)

    def graph(self, name: str, work: Callable[[_Block], Work], others: Sequence[da.Array] = ()) -> HighLevelGraph:
        reads = [[[range(origin, origin + axis.length)] for origin, axis in segments] for segments in self._segments]
        return graph_of(name, self._x, reads, lambda index: work(self._block(index)), others)

    def _block(self, index: Shape) -> _Block:
        origin, axes = zip(*(self._segments[dim][at] for dim, at in enumerate(index)), strict=True)
        shape = tuple(axis.length for axis in axes)
        return _Block(index, origin, Window(shape, self._dims, tuple(axes[dim] for dim in self._dims)))


def _pool_block(op: Pool, window: Window, x: Array) -> Array:
    return run(replace(op, window=window), x)[0]


def _unpool_block(op: Unpool, x: object, indices: object) -> Array:
    values = ndarrays.as_array("x", x)
    return run(replace(op, shape=values.shape), values, ndarrays.as_operand("indices", indices, values.dtype))[0]


def _convolve_block(op: Conv, window: Window, x: Array, *parameters: Array) -> Array:
    return run(replace(op, window=window, groups=x.shape[op.channel_dim] // op.channels), x, *parameters)[0]


def _pool_with_indices(op: Pool, block: _Block, x: Array) -> tuple[Array, Array]:
    """Indices are moved from the block's plane to that of the whole input."""
    y, found = run(replace(op, window=block.window), x)
    local = found.astype(np.int64, copy=False)
    indices, rest, step = np.zeros_like(local), local, 1
    for dim in reversed(op.window.dims):
        rest, position = np.divmod(rest, x.shape[dim])
        indices += (position + block.origin[dim]) * step
        step *= op.window.shape[dim]
    indices[local < 0] = -1
    return y, indices
