"""Dask arrays. Each block of the result is one task, which joins the pieces that its windows read and runs on them."""

from __future__ import annotations

import itertools
import math
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from slidewin import _cpu as cpu
from slidewin._arrays import ndarrays
from slidewin._arrays.ndarrays import Array, dtype_name
from slidewin._core.operations import Conv, Pool
from slidewin._core.requests import ConvRequest, PoolRequest, UnpoolRequest, resolve
from slidewin._core.spans import Span, split
from slidewin._core.window import Axis, Shape, Window

Slices = tuple[slice, ...]
Chunks = tuple[Shape, ...]


def pool(request: PoolRequest, x: da.Array, out: Any) -> Any:
    dtype = _check_lazy(request.function, x, out)
    op = resolve(request, x.shape, dtype_name(dtype))
    if request.adaptive:
        _check_whole_planes(request.function, x, op.window.dims)
    grid = _Grid(x, op.window)
    name = f"{request.function}-{tokenize(x, repr(op), request.return_indices)}"
    local = cache(lambda window: replace(op, window=window))  # equal blocks share an operation, and so a plan

    def work(block: _Block) -> tuple[Any, ...]:
        if request.return_indices:
            return (partial(_pool_with_indices, local(block.window), block.origin, x.shape),)
        return (partial(ndarrays.run_pool, local(block.window), False),)

    graph = grid.graph(name, work)
    if not request.return_indices:
        return _array(graph, name, grid.chunks, dtype)
    return _item(graph, name, 0, grid.chunks, dtype), _item(graph, name, 1, grid.chunks, np.dtype(np.int64))


def unpool(request: UnpoolRequest, x: da.Array, indices: Any, out: Any) -> Any:
    dtype = _check_lazy("max_unpool", x, out)
    indices = _as_lazy("indices", indices, ndarrays.as_array)
    op = resolve(request, x.shape, dtype_name(dtype), indices.shape, dtype_name(indices.dtype))
    _check_whole_planes("max_unpool", x, op.dims)
    chunks = [(op.out_shape[dim],) if dim in op.dims else sizes for dim, sizes in enumerate(x.chunks)]
    run = partial(_on_one_thread, partial(ndarrays.unpool, request, out=None))
    name = f"max_unpool-{tokenize(x, indices, repr(op))}"
    return da.map_blocks(run, x, indices.rechunk(x.chunks), name=name, chunks=chunks, meta=_meta(x.ndim, dtype))


def conv(request: ConvRequest, x: da.Array, weight: Any, bias: Any, out: Any) -> Any:
    dtype = _check_lazy("depthwise_conv", x, out)
    as_parameter = partial(ndarrays.as_parameter, dtype=dtype)
    weight = _as_lazy("weight", weight, as_parameter)
    bias = None if bias is None else _as_lazy("bias", bias, as_parameter)
    op = ndarrays.resolve_conv(request, x, weight, bias)
    grid = _Grid(x, op.window)
    channels = tuple(size * op.multiplier for size in grid.chunks[op.channel_dim])
    parameters = [array.rechunk((channels, *array.shape[1:])) for array in (weight, bias) if array is not None]
    name = f"depthwise_conv-{tokenize(x, *parameters, repr(op))}"
    local = cache(lambda window: replace(op, window=window))

    def work(block: _Block) -> tuple[Any, ...]:
        keys = [(array.name, block.place[op.channel_dim], *[0] * (array.ndim - 1)) for array in parameters]
        return (partial(_conv, local(block.window)), *keys)

    chunks = tuple(channels if dim == op.channel_dim else sizes for dim, sizes in enumerate(grid.chunks))
    return _array(grid.graph(name, work, *parameters), name, chunks, dtype)


def _check_known(name: str, array: da.Array) -> None:
    ndarrays.as_array(name, array._meta)
    if any(math.isnan(size) for size in array.shape):
        raise ValueError(f"{name} has unknown chunk sizes, in shape {array.shape}; call {name}.compute_chunk_sizes()")


def _check_lazy(function: str, x: da.Array, out: Any) -> np.dtype[Any]:
    """Returns the result's dtype."""
    _check_known("x", x)
    if out is not None:
        raise TypeError(
            f"{function} of a Dask array is lazy and cannot write to out; "
            f"pass the result to dask.array.store (input shape {x.shape})"
        )
    return np.dtype(x.dtype).newbyteorder("=")


def _check_whole_planes(function: str, x: da.Array, dims: Shape) -> None:
    if any(x.numblocks[dim] > 1 for dim in dims):
        raise ValueError(
            f"{function} cannot be done lazily across the chunks of a Dask array's window axes; "
            f"pass x.rechunk({dict.fromkeys(dims, -1)}) or x.compute() (input shape {x.shape}, blocks {x.numblocks})"
        )


def _as_lazy(name: str, value: Any, as_array: Callable[[str, Any], Array]) -> da.Array:
    if not isinstance(value, da.Array):
        return da.from_array(as_array(name, value), chunks=-1)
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


def _pieces(span: Span, edges: list[int]) -> Iterator[_Piece]:
    low, high = span.origin, span.origin + span.axis.length
    for chunk in range(bisect_right(edges, low) - 1, bisect_left(edges, high)):
        start, stop = max(low, edges[chunk]), min(high, edges[chunk + 1])
        if start < stop:
            yield _Piece(chunk, slice(start - edges[chunk], stop - edges[chunk]), slice(start - low, stop - low))


class _Grid:
    """The blocks of a result. An axis without a window is one with a window of a single tap."""

    def __init__(self, x: Any, window: Window) -> None:
        self._x, self._dims = x, window.dims
        axes = dict(zip(window.dims, window.axes, strict=True))
        edges = [[0, *itertools.accumulate(sizes)] for sizes in x.chunks]
        self._spans = [split(axes.get(dim, Axis(size, size)), edges[dim]) for dim, size in enumerate(x.shape)]
        self._pieces = [[list(_pieces(span, edges[dim])) for span in spans] for dim, spans in enumerate(self._spans)]
        self.chunks = tuple(tuple(span.axis.outputs for span in spans) for spans in self._spans)

    def graph(self, name: str, work: Callable[[_Block], tuple[Any, ...]], *others: Any) -> HighLevelGraph:
        """`work(block)` is a function of the block's input, then the keys in `others` of its further arguments."""
        tasks: dict[Any, Any] = {}
        for index in np.ndindex(*map(len, self._spans)):
            block = self._block(index)
            keys, targets = [], []
            # Cutting is a task of its own, so that only a halo travels between workers and its chunk can be freed.
            for pieces in itertools.product(*(self._pieces[dim][at] for dim, at in enumerate(index))):
                chunk, source, target = zip(*pieces, strict=True)
                keys.append((f"piece-{name}", *index, *chunk))
                targets.append(target)
                tasks[keys[-1]] = (partial(_cut, source), (self._x.name, *chunk))
            function, *arguments = work(block)
            run = partial(_run_block, function, block.window.shape, self._x.dtype, targets)
            tasks[(name, *index)] = (run, keys, *arguments)
        return HighLevelGraph.from_collections(name, tasks, [self._x, *others])

    def _block(self, index: Shape) -> _Block:
        origin, axes = zip(*(self._spans[dim][at] for dim, at in enumerate(index)), strict=True)
        shape = tuple(axis.length for axis in axes)
        return _Block(index, origin, Window(shape, self._dims, tuple(axes[dim] for dim in self._dims)))


def _meta(ndim: int, dtype: np.dtype[Any]) -> Array:
    return np.empty((0,) * ndim, dtype)


def _array(graph: HighLevelGraph, name: str, chunks: Chunks, dtype: np.dtype[Any]) -> da.Array:
    return da.Array(graph, name, chunks, meta=_meta(len(chunks), dtype))


def _item(graph: HighLevelGraph, pairs: str, item: int, chunks: Chunks, dtype: np.dtype[Any]) -> da.Array:
    """One half of each block of the layer `pairs`."""
    name = f"{('values', 'indices')[item]}-{pairs}"
    tasks = {(name, *index): (operator.getitem, (pairs, *index), item) for index in np.ndindex(*map(len, chunks))}
    layers: dict[str, Any] = {**graph.layers, name: tasks}
    return _array(HighLevelGraph(layers, {**graph.dependencies, name: {pairs}}), name, chunks, dtype)


def _cut(source: Slices, chunk: Any) -> Array:
    """A small piece is copied, since a view would keep its whole chunk alive."""
    piece = ndarrays.as_array("x", chunk[source])
    return piece.copy("K") if 2 * piece.size <= chunk.size else piece


def _run_block(
    function: Callable[..., Any],
    shape: Shape,
    dtype: np.dtype[Any],
    targets: list[Slices],
    pieces: list[Array],
    *arguments: Any,
) -> Any:
    for piece, target in zip(pieces, targets, strict=True):
        _check_chunk("x", piece, tuple(part.stop - part.start for part in target), dtype_name(dtype))
    if len(pieces) == 1:
        return _on_one_thread(function, pieces[0], *arguments)
    x = np.empty_like(max(pieces, key=np.size), shape=shape) if pieces else np.empty(shape, dtype.newbyteorder("="))
    for piece, target in zip(pieces, targets, strict=True):
        x[target] = piece
    return _on_one_thread(function, x, *arguments)


def _check_chunk(name: str, chunk: Any, shape: Shape, dtype: str) -> Array:
    """Dask takes an array's shape and dtype on trust, and the kernel was planned for those."""
    array = ndarrays.as_array(name, chunk)
    if (array.shape, dtype_name(array.dtype)) != (shape, dtype):
        raise ValueError(
            f"a chunk of {name} gave shape {array.shape} and dtype {array.dtype}, "
            f"where its Dask array declares {shape} and {dtype}"
        )
    return array


def _on_one_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """The scheduler already runs a task on every core."""
    with cpu.single_threaded():
        return function(*arguments)


def _conv(op: Conv, x: Array, weight: Any, bias: Any = None) -> Any:
    channels, kernel = op.out_shape[op.channel_dim], [axis.size for axis in op.window.axes]
    weight = _check_chunk("weight", weight, (channels, 1, *kernel), op.dtype)
    return ndarrays.run_conv(op, x, weight, None if bias is None else _check_chunk("bias", bias, (channels,), op.dtype))


def _pool_with_indices(op: Pool, origin: Shape, whole: Shape, x: Array) -> tuple[Array, Array]:
    """Indices are moved from the block's plane to that of the `whole` input."""
    y, local = ndarrays.run_pool(op, True, x)
    indices, rest, step = np.zeros_like(local), local, 1
    for dim in reversed(op.window.dims):
        rest, position = np.divmod(rest, x.shape[dim])
        indices += (position + origin[dim]) * step
        step *= whole[dim]
    indices[local < 0] = -1
    return y, indices
