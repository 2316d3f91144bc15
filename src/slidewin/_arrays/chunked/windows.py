"""Pools, convolutions and filters. A block of the result reads its own chunk, and the halo that its windows reach."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from slidewin._arrays import ndarrays
from slidewin._arrays.chunked.blocks import Parameters, Work, edges_of, graph_of, in_units, run
from slidewin._arrays.chunked.graphs import array_of, item_of, meta_of
from slidewin._arrays.ndarrays import Array
from slidewin._core import Axis, Shape, Window, borders, ceil_div
from slidewin._core.borders import Mode
from slidewin._core.segments import Segment, split
from slidewin._core.window import counting
from slidewin._ops.bordered import Bordered
from slidewin._ops.conv import Conv
from slidewin._ops.filter import Filter
from slidewin._ops.pool import Pool
from slidewin._ops.unpool import Unpool


def pool(op: Pool, border: Bordered | None, x: da.Array) -> da.Array | tuple[da.Array, da.Array]:
    grid = _Grid(x, op.window, modes=_modes_of(border))
    name, dtype = f"{op.reduction}_pool-{tokenize(x, repr(border or op))}", np.dtype(op.result or x.dtype)
    if op.argmax is None:
        graph = grid.graph(name, lambda block: (partial(_run_block, replace(op, window=block.window), border),))
        return array_of(graph, name, grid.chunks, dtype)
    graph = grid.graph(name, lambda block: (partial(_pool_with_indices, op, border, block),))
    return item_of(graph, name, 0, grid.chunks, dtype), item_of(graph, name, 1, grid.chunks, np.dtype(np.int64))


def filtered(op: Filter, x: da.Array) -> da.Array:
    grid, name = _Grid(x, op.window, modes=op.modes), f"{op.kind}_filter-{tokenize(x, repr(op))}"
    graph = grid.graph(name, lambda block: (partial(_run_block, replace(op, window=block.window), None),))
    return array_of(graph, name, grid.chunks, np.dtype(op.result))


def _modes_of(border: Bordered | None) -> Sequence[Mode]:
    return () if border is None else (border.mode,) * len(border.inner.window.dims)


def unpool(op: Unpool, x: da.Array, indices: da.Array) -> da.Array:
    check_whole_planes("max_unpool", x, op.dims)
    chunks = [(op.out_shape[dim],) if dim in op.dims else sizes for dim, sizes in enumerate(x.chunks)]
    name, meta = f"max_unpool-{tokenize(x, indices, repr(op))}", meta_of(x.ndim, x.dtype)
    return da.map_blocks(partial(_unpool_block, op), x, indices.rechunk(x.chunks), name=name, chunks=chunks, meta=meta)


def conv(op: Conv, border: Bordered | None, x: da.Array, named: dict[str, da.Array]) -> da.Array:
    """A block holds whole groups, so an edge between chunks that cuts a group moves up to its end."""
    inputs, outputs = (op.filters, op.channels) if op.transposed else (op.channels, op.filters)
    groups = in_units(x.chunks[op.channel_dim], inputs)
    channels = [
        Segment(first * inputs, Axis(count * op.channels, count * op.filters))
        for first, count in zip(edges_of(groups), groups, strict=False)
    ]
    grid = _Grid(x, op.window, op.transposed, {op.channel_dim: channels}, _modes_of(border))
    rows = {"weight": op.filters, "bias": outputs}
    parameters = [
        Parameters({key: array}, tuple(count * rows[key] for count in groups)) for key, array in named.items()
    ]
    name = f"{'conv_transpose' if op.transposed else 'conv'}-{tokenize(x, *named.values(), repr(border or op))}"

    def work(block: _Block) -> Work:
        at = block.place[op.channel_dim]
        part = replace(op, window=block.window, groups=groups[at])
        return (partial(_run_block, part, border), *(key for each in parameters for key in each.keys(at)))

    graph = grid.graph(name, work, [array for each in parameters for array in each.arrays])
    return array_of(graph, name, grid.chunks, x.dtype)


def check_whole_planes(function: str, x: da.Array, dims: Shape) -> None:
    if any(x.numblocks[dim] > 1 for dim in dims):
        raise ValueError(
            f"{function} cannot be done lazily across the chunks of a Dask array's window axes; "
            f"pass x.rechunk({dict.fromkeys(dims, -1)}) or x.compute() (input shape {x.shape}, blocks {x.numblocks})"
        )


class _Block(NamedTuple):
    """The block of the result at `place`, which is `window` over these ranges of the input, end to end."""

    place: Shape
    reads: tuple[Sequence[range], ...]
    window: Window


class _Grid:
    """The blocks of a result. An axis without a window is one with a window of a single tap, unless it is `given`.

    If `transposed`, the window slides over the result and the input has an element for each of its outputs.
    `modes` are those of the window's borders, which belong to the whole array.
    """

    def __init__(
        self,
        x: da.Array,
        window: Window,
        transposed: bool = False,
        given: dict[int, list[Segment]] | None = None,
        modes: Sequence[Mode] = (),
    ) -> None:
        self._x, self._dims = x, window.dims
        self._segments = [split(Axis(sum(sizes), sum(sizes)), edges_of(sizes)) for sizes in x.chunks]
        for dim, axis in zip(window.dims, window.axes, strict=True):
            self._segments[dim] = (_split_transposed if transposed else split)(axis, edges_of(x.chunks[dim]))
        for dim, segments in (given or {}).items():
            self._segments[dim] = segments
        for dim, mode in zip(window.dims, modes, strict=False):
            if mode != "wrap":
                self._segments[dim] = [borders.with_repeated(each, x.shape[dim], mode) for each in self._segments[dim]]
        read, written = attrgetter("length"), attrgetter("outputs")
        if transposed:
            read, written = written, read
        self._reads = [[[range(origin, origin + read(axis))] for origin, axis in each] for each in self._segments]
        self.chunks = tuple(tuple(written(axis) for _, axis in each) for each in self._segments)
        for dim, mode in zip(window.dims, modes, strict=False):
            if mode == "wrap" and len(self._segments[dim]) > 1 and x.shape[dim] > 1:
                self._read_round(dim, x.shape[dim])

    def _read_round(self, dim: int, length: int) -> None:
        """A block at one end reads its padding from the other."""
        for number, (origin, axis) in enumerate(self._segments[dim]):
            runs = borders.runs(origin - axis.before, origin + axis.length + axis.after, length, "wrap").tolist()
            self._reads[dim][number] = [range(first, first + stop - start) for start, stop, first, _ in runs]
            self._segments[dim][number] = Segment(origin - axis.before, borders.padded(axis))

    def graph(self, name: str, work: Callable[[_Block], Work], others: Sequence[da.Array] = ()) -> HighLevelGraph:
        return graph_of(name, self._x, self._reads, lambda index: work(self._block(index)), others)

    def _block(self, index: Shape) -> _Block:
        axes = [self._segments[dim][at].axis for dim, at in enumerate(index)]
        reads = tuple(self._reads[dim][at] for dim, at in enumerate(index))
        shape = tuple(axis.length for axis in axes)
        return _Block(index, reads, Window(shape, self._dims, tuple(axes[dim] for dim in self._dims)))


def _split_transposed(axis: Axis, boundaries: Sequence[int]) -> list[Segment]:
    """Cuts a transposed convolution's result at the input's boundaries times the stride.

    A segment has the windows that reach it. If it begins between windows, it also has the one before.
    """
    cuts = sorted({boundary * axis.stride for boundary in boundaries if 0 < boundary < axis.outputs})
    segments = []
    for low, high in pairwise([0, *(cut for cut in cuts if cut < axis.length), axis.length]):
        start, end = low + axis.before, high + axis.before  # counted from the first window's first tap
        first_to_reach = max(0, ceil_div(start - axis.extent + 1, axis.stride))
        first = min(first_to_reach, start // axis.stride, axis.outputs - 1)
        count = min(ceil_div(end, axis.stride), axis.outputs) - first
        before, stride = start - first * axis.stride, axis.stride if count > 1 else 1
        part = axis._replace(length=high - low, outputs=count, stride=stride, before=before)
        segments.append(Segment(first, part._replace(after=part.overhang)))
    return segments


def _run_block(op: Pool | Conv | Filter, border: Bordered | None, x: Array, *parameters: Array) -> Array:
    return run(op, x, *parameters, border=border)[0]


def _unpool_block(op: Unpool, x: object, indices: object) -> Array:
    values = ndarrays.as_array("x", x)
    return run(replace(op, shape=values.shape), values, ndarrays.as_operand("indices", indices, values.dtype))[0]


def _pool_with_indices(op: Pool, border: Bordered | None, block: _Block, x: Array) -> tuple[Array, Array]:
    """Indices are moved from the block's plane to that of the whole input."""
    y, found = run(replace(op, window=block.window), x, border=border)
    local = found.astype(np.int64, copy=False)
    indices, rest, step = np.zeros_like(local), local, 1
    for dim in reversed(op.window.dims):
        rest, position = np.divmod(rest, x.shape[dim])
        indices += np.concatenate([counting(each.start, each.stop) for each in block.reads[dim]])[position] * step
        step *= op.window.shape[dim]
    indices[local < 0] = -1
    return y, indices
