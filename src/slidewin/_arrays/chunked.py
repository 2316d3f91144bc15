"""Dask arrays. Each block of the result is one task, which joins the pieces that its windows read and runs on them."""

from __future__ import annotations

import itertools
import math
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.typing import Key

from slidewin._arrays import ndarrays
from slidewin._arrays.ndarrays import Array, dtype_name
from slidewin._arrays.operands import BrokenOperandError
from slidewin._core.memory import Layout, axis_order
from slidewin._core.segments import Segment, split
from slidewin._core.window import Axis, Shape, Window
from slidewin._cpu.jit.threads import single_threaded
from slidewin._ops.base import Function
from slidewin._ops.depthwise import Depthwise
from slidewin._ops.pool import ADAPTIVE_POOL, Pool
from slidewin._ops.unpool import Unpool

Slices = tuple[slice, ...]
Chunks = tuple[Shape, ...]
DType = np.dtype[np.generic]
Result = TypeVar("Result")
_Task = tuple[Callable[..., object], *tuple[Key, ...]]


def call(
    function: Function, arguments: tuple[object, ...], operands: tuple[da.Array, ...], out: object
) -> da.Array | tuple[da.Array, da.Array]:
    x = operands[0]
    _check_known("x", x)
    if out is not None:
        raise TypeError(
            "the result for a Dask array is lazy and cannot be written to out; "
            f"pass the result to dask.array.store (input shape {x.shape})"
        )
    dtype = np.dtype(x.dtype).newbyteorder("=")
    others = [_as_lazy(name, each, dtype) for name, each in zip(function.operands[1:], operands[1:], strict=False)]
    op = function.check(
        [Layout(dtype_name(each.dtype), each.shape, (0,) * each.ndim) for each in (x, *others)], *arguments
    )
    if isinstance(op, Unpool):
        return _unpool(op, dtype, x, *others)
    if isinstance(op, Depthwise):
        return _depthwise(op, dtype, x, others)
    assert isinstance(op, Pool)
    if function is ADAPTIVE_POOL:
        _check_whole_planes(f"adaptive_{op.reduction}_pool", x, op.window.dims)
    return _pool(op, dtype, x)


def _pool(op: Pool, dtype: DType, x: da.Array) -> da.Array | tuple[da.Array, da.Array]:
    grid, name = _Grid(x, op.window), f"{op.reduction}_pool-{tokenize(x, repr(op))}"
    if op.argmax is None:
        return _array(
            grid.graph(name, lambda block: (partial(_pool_block, op, block.window),)), name, grid.chunks, dtype
        )
    graph = grid.graph(name, lambda block: (partial(_pool_with_indices, op, block),))
    return _item(graph, name, 0, grid.chunks, dtype), _item(graph, name, 1, grid.chunks, np.dtype(np.int64))


def _unpool(op: Unpool, dtype: DType, x: da.Array, indices: da.Array) -> da.Array:
    _check_whole_planes("max_unpool", x, op.dims)
    chunks = [(op.out_shape[dim],) if dim in op.dims else sizes for dim, sizes in enumerate(x.chunks)]
    name, meta = f"max_unpool-{tokenize(x, indices, repr(op))}", _meta(x.ndim, dtype)
    return da.map_blocks(partial(_unpool_block, op), x, indices.rechunk(x.chunks), name=name, chunks=chunks, meta=meta)


def _depthwise(op: Depthwise, dtype: DType, x: da.Array, parameters: list[da.Array]) -> da.Array:
    grid = _Grid(x, op.window)
    channels = tuple(size * op.multiplier for size in grid.chunks[op.channel_dim])
    parameters = [array.rechunk((channels, *array.shape[1:])) for array in parameters]
    name = f"depthwise_conv-{tokenize(x, *parameters, repr(op))}"

    sources = [(_name(array), array.ndim) for array in parameters]

    def work(block: _Block) -> _Task:
        keys: list[Key] = [(source, block.place[op.channel_dim], *[0] * (ndim - 1)) for source, ndim in sources]
        return (partial(_convolve_block, op, block.window), *keys)

    chunks = tuple(channels if dim == op.channel_dim else sizes for dim, sizes in enumerate(grid.chunks))
    return _array(grid.graph(name, work, *parameters), name, chunks, dtype)


def _check_known(name: str, array: da.Array) -> None:
    ndarrays.as_array(name, array._meta)
    if any(math.isnan(size) for size in array.shape):
        raise ValueError(f"{name} has unknown chunk sizes, in shape {array.shape}; call {name}.compute_chunk_sizes()")


def _check_whole_planes(function: str, x: da.Array, dims: Shape) -> None:
    if any(x.numblocks[dim] > 1 for dim in dims):
        raise ValueError(
            f"{function} cannot be done lazily across the chunks of a Dask array's window axes; "
            f"pass x.rechunk({dict.fromkeys(dims, -1)}) or x.compute() (input shape {x.shape}, blocks {x.numblocks})"
        )


def _as_lazy(name: str, value: object, dtype: DType) -> da.Array:
    if not isinstance(value, da.Array):
        return da.from_array(ndarrays.as_operand(name, value, dtype), chunks=-1)
    _check_known(name, value)
    return value


class _Block(NamedTuple):
    """The block of the result at `place`, which is `window` over the input from `origin` on."""

    place: Shape
    origin: Shape
    window: Window


class _Piece(NamedTuple):
    """Along one axis: the part `source` of the input's chunk number `chunk` is the part `target` of a block's input."""

    chunk: int
    source: slice
    target: slice


def _pieces(segment: Segment, edges: list[int]) -> Iterator[_Piece]:
    low, high = segment.origin, segment.origin + segment.axis.length
    for chunk in range(bisect_right(edges, low) - 1, bisect_left(edges, high)):
        start, stop = max(low, edges[chunk]), min(high, edges[chunk + 1])
        if start < stop:
            yield _Piece(chunk, slice(start - edges[chunk], stop - edges[chunk]), slice(start - low, stop - low))


class _Grid:
    """The blocks of a result. An axis without a window is one with a window of a single tap."""

    def __init__(self, x: da.Array, window: Window) -> None:
        self._x, self._dims = x, window.dims
        axes = dict(zip(window.dims, window.axes, strict=True))
        edges = [[0, *itertools.accumulate(sizes)] for sizes in x.chunks]
        self._segments = [split(axes.get(dim, Axis(size, size)), edges[dim]) for dim, size in enumerate(x.shape)]
        self._pieces = [
            [list(_pieces(segment, edges[dim])) for segment in segments] for dim, segments in enumerate(self._segments)
        ]
        self.chunks = tuple(tuple(segment.axis.outputs for segment in segments) for segments in self._segments)

    def graph(self, name: str, work: Callable[[_Block], _Task], *others: da.Array) -> HighLevelGraph:
        """`work(block)` is a function of the block's input, then the keys in `others` of its further arguments."""
        tasks: dict[Key, object] = {}
        source_name = _name(self._x)
        for index in np.ndindex(*map(len, self._segments)):
            block = self._block(index)
            keys, targets = [], []
            # Cutting is a task of its own, so that only a halo travels between workers and its chunk can be freed.
            for pieces in itertools.product(*(self._pieces[dim][at] for dim, at in enumerate(index))):
                chunk, source, target = zip(*pieces, strict=True)
                keys.append((f"piece-{name}", *index, *chunk))
                targets.append(target)
                tasks[keys[-1]] = (partial(_cut, source), (source_name, *chunk))
            function, *arguments = work(block)
            run = partial(_run_block, function, block.window.shape, self._x.dtype, targets)
            tasks[(name, *index)] = (run, keys, *arguments)
        return HighLevelGraph.from_collections(name, tasks, [self._x, *others])  # type: ignore[list-item]

    def _block(self, index: Shape) -> _Block:
        origin, axes = zip(*(self._segments[dim][at] for dim, at in enumerate(index)), strict=True)
        shape = tuple(axis.length for axis in axes)
        return _Block(index, origin, Window(shape, self._dims, tuple(axes[dim] for dim in self._dims)))


def _meta(ndim: int, dtype: DType) -> Array:
    return np.empty((0,) * ndim, dtype)


def _name(array: da.Array) -> str:
    """What its blocks are called in its graph. With query planning that is not its `name`."""
    return next(flatten(array.__dask_keys__()))[0]


def _array(graph: HighLevelGraph, name: str, chunks: Chunks, dtype: DType) -> da.Array:
    meta = _meta(len(chunks), dtype)
    if not da.array_expr_enabled():
        return da.Array(graph, name, chunks, meta=meta)
    # With query planning, a graph becomes an array only as a persisted one does.
    from_graph, _ = da.zeros(0).__dask_postpersist__()
    return from_graph(dict(graph), meta, chunks, [(name, *index) for index in np.ndindex(*map(len, chunks))], name)


def _item(graph: HighLevelGraph, pairs: str, item: int, chunks: Chunks, dtype: DType) -> da.Array:
    """One half of each block of the layer `pairs`."""
    name = f"{('values', 'indices')[item]}-{pairs}"
    tasks: dict[Key, object] = {
        (name, *index): (operator.getitem, (pairs, *index), item) for index in np.ndindex(*map(len, chunks))
    }
    layers: dict[str, Mapping[Key, object]] = {**graph.layers, name: tasks}
    return _array(HighLevelGraph(layers, {**graph.dependencies, name: {pairs}}), name, chunks, dtype)


def _cut(source: Slices, chunk: Array) -> Array:
    """A small piece is copied, since a view would keep its whole chunk alive."""
    piece = ndarrays.as_array("x", chunk[source])
    return piece.copy("K") if 2 * piece.size <= chunk.size else piece


def _run_block(
    function: Callable[..., Result],
    shape: Shape,
    dtype: DType,
    targets: list[Slices],
    pieces: list[Array],
    *arguments: Array,
) -> Result:
    for piece, target in zip(pieces, targets, strict=True):
        _check_chunk("x", piece, tuple(part.stop - part.start for part in target), dtype_name(dtype))
    if len(pieces) == 1:
        return function(pieces[0], *arguments)
    x = np.empty_like(max(pieces, key=np.size), shape=shape) if pieces else np.empty(shape, dtype.newbyteorder("="))
    for piece, target in zip(pieces, targets, strict=True):
        x[target] = piece
    return function(x, *arguments)


def _check_chunk(name: str, chunk: object, shape: Shape, dtype: str) -> Array:
    """Dask takes an array's shape and dtype on trust."""
    array = ndarrays.as_array(name, chunk)
    if (array.shape, dtype_name(array.dtype)) != (shape, dtype):
        raise BrokenOperandError(
            f"a chunk of {name} gave shape {array.shape} and dtype {array.dtype}, "
            f"where its Dask array declares {shape} and {dtype}"
        )
    return array


def _run(op: Pool | Depthwise | Unpool, x: Array, *others: Array) -> list[Array]:
    """The scheduler runs a task on every core, and accounts for memory. So this takes one thread, and keeps none."""
    with single_threaded():
        return ndarrays.run(replace(op, order=axis_order(x.shape, x.strides)), x, *others, reuses_memory=False)


def _pool_block(op: Pool, window: Window, x: Array) -> Array:
    return _run(replace(op, window=window), x)[0]


def _unpool_block(op: Unpool, x: object, indices: object) -> Array:
    values = ndarrays.as_array("x", x)
    return _run(replace(op, shape=values.shape), values, ndarrays.as_operand("indices", indices, values.dtype))[0]


def _convolve_block(op: Depthwise, window: Window, x: Array, *parameters: object) -> Array:
    op = replace(op, window=window)
    named = zip(("weight", "bias"), parameters, op.inputs()[1:], strict=False)
    return _run(op, x, *(_check_chunk(name, chunk, form.shape, form.dtype) for name, chunk, form in named))[0]


def _pool_with_indices(op: Pool, block: _Block, x: Array) -> tuple[Array, Array]:
    """Indices are moved from the block's plane to that of the whole input."""
    y, found = _run(replace(op, window=block.window), x)
    local = found.astype(np.int64, copy=False)
    indices, rest, step = np.zeros_like(local), local, 1
    for dim in reversed(op.window.dims):
        rest, position = np.divmod(rest, x.shape[dim])
        indices += (position + block.origin[dim]) * step
        step *= op.window.shape[dim]
    indices[local < 0] = -1
    return y, indices
