"""In a pool, a convolution or a filter, a block of the result reads its own chunk and the halo that its windows reach.

As for the cutter, the operation says what a range of its outputs needs (`dependence`), and makes the smaller operation
that gives them (`resized`). The cutter itself does not serve, since it makes views of arrays that lie in memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple, cast

import dask.array as da
import numpy as np
from dask.base import tokenize

from slidewin._arrays import ndarrays
from slidewin._arrays.chunked.blocks import Parameters, Work, edges_of, graph_of, run
from slidewin._arrays.chunked.graphs import array_of, item_of, meta_of
from slidewin._arrays.ndarrays import Array
from slidewin._core import Axis, Shape, borders, ceil_div
from slidewin._core.segments import split
from slidewin._core.window import counting
from slidewin._ops.bordered import Bordered
from slidewin._ops.conv import Conv
from slidewin._ops.filter import Filter
from slidewin._ops.pool import Pool
from slidewin._ops.unpool import Unpool

Windowed = Pool | Conv | Bordered | Filter


class _Stretch(NamedTuple):
    """Along one dimension, a block gives so many `outputs`, by sliding `axis` over these `reads`, end to end."""

    axis: Axis
    reads: Sequence[range]
    outputs: int


def slide(function: str, op: Windowed, x: da.Array, named: dict[str, da.Array]) -> da.Array | tuple[da.Array, da.Array]:
    """Returns the result, and the indices if `op` has any. A convolution has `named` parameters."""
    stretches = [_stretches(op, dim, edges_of(sizes)) for dim, sizes in enumerate(x.chunks)]
    cut_dims = [dim for dim in range(x.ndim) if (needs := op.dependence(dim)) and needs.cuts_parameters]
    channel_dim = cut_dims[0] if cut_dims else 0  # any will do where there are no parameters
    parameters = Parameters(named, groups=tuple(each.axis.length for each in stretches[channel_dim]))
    y, *indices = op.results()

    def work(index: Shape) -> Work:
        block = [stretches[dim][at] for dim, at in enumerate(index)]
        return partial(_run_with_indices if indices else _run_block, op, block), *parameters.keys(index[channel_dim])

    name = f"{function}-{tokenize(x, *named.values(), repr(op))}"
    graph = graph_of(name, x, [[each.reads for each in along] for along in stretches], work, parameters.arrays)
    chunks = tuple(tuple(each.outputs for each in along) for along in stretches)
    dtype = x.dtype if y.dtype == ndarrays.dtype_name(x.dtype) else np.dtype(y.dtype)
    if not indices:
        return array_of(graph, name, chunks, dtype)
    return item_of(graph, name, 0, chunks, dtype), item_of(graph, name, 1, chunks, np.dtype(np.int64))


def filtered(op: Filter, x: da.Array) -> da.Array:
    return cast(da.Array, slide(f"{op.kind}_filter", op, x, {}))


def _stretches(op: Windowed, dim: int, edges: list[int]) -> list[_Stretch]:
    """Cuts a dimension near these edges between the input's chunks. Borders are those of the whole array."""
    dependence = op.dependence(dim)
    if dependence is None:
        axis = op.window.axis_along(dim)
        if axis.adaptive:
            return [_Stretch(axis, [range(axis.length)], axis.outputs)]
        return _transposed_stretches(axis, edges)
    whole, border = dependence.axis, dependence.border
    # Along a convolution's channels the axis counts groups, so an edge that cuts a group moves up to its end.
    inputs_per_index = edges[-1] // whole.length if whole.length else 1
    outputs_per_index = op.results()[0].shape[dim] // max(1, whole.outputs)
    segments = split(whole, [ceil_div(edge, inputs_per_index) for edge in edges])
    if border == "wrap" and len(segments) > 1 and whole.length > 1:
        return [_wrapped(origin, axis, whole.length) for origin, axis in segments]
    if border is not None and border != "wrap":
        segments = [borders.with_repeated(segment, whole.length, border) for segment in segments]
    stretches = []
    for origin, axis in segments:
        read = range(origin * inputs_per_index, (origin + axis.length) * inputs_per_index)
        stretches.append(_Stretch(axis, [read], axis.outputs * outputs_per_index))
    return stretches


def _wrapped(origin: int, axis: Axis, length: int) -> _Stretch:
    """A block at one end reads its padding from the other end, and not all that lies between."""
    runs = borders.runs(origin - axis.before, origin + axis.length + axis.after, length, "wrap").tolist()
    reads = [range(first, first + stop - start) for start, stop, first, _ in runs]
    return _Stretch(borders.padded(axis), reads, axis.outputs)


def _transposed_stretches(axis: Axis, edges: Sequence[int]) -> list[_Stretch]:
    """Cuts a transposed convolution's result, over which `axis` slides, at the input's edges times the stride.

    A stretch has the windows that reach it. If it begins between windows, it also has the one before.
    """
    cuts = sorted({edge * axis.stride for edge in edges if 0 < edge < axis.outputs})
    stretches = []
    for low, high in pairwise([0, *(cut for cut in cuts if cut < axis.length), axis.length]):
        start, end = low + axis.before, high + axis.before  # counted from the first window's first tap
        first_to_reach = max(0, ceil_div(start - axis.extent + 1, axis.stride))
        first = min(first_to_reach, start // axis.stride, axis.outputs - 1)
        count = min(ceil_div(end, axis.stride), axis.outputs) - first
        before, stride = start - first * axis.stride, axis.stride if count > 1 else 1
        part = axis._replace(length=high - low, outputs=count, stride=stride, before=before)
        stretches.append(_Stretch(part._replace(after=part.overhang), [range(first, first + count)], high - low))
    return stretches


def unpool(op: Unpool, x: da.Array, indices: da.Array) -> da.Array:
    check_whole_planes("max_unpool", x, op.dims)
    chunks = [(op.out_shape[dim],) if dim in op.dims else sizes for dim, sizes in enumerate(x.chunks)]
    name, meta = f"max_unpool-{tokenize(x, indices, repr(op))}", meta_of(x.ndim, x.dtype)
    return da.map_blocks(partial(_unpool_block, op), x, indices.rechunk(x.chunks), name=name, chunks=chunks, meta=meta)


def check_whole_planes(function: str, x: da.Array, dims: Shape) -> None:
    if any(x.numblocks[dim] > 1 for dim in dims):
        raise ValueError(
            f"{function} cannot be done lazily across the chunks of a Dask array's window axes; "
            f"pass x.rechunk({dict.fromkeys(dims, -1)}) or x.compute() (input shape {x.shape}, blocks {x.numblocks})"
        )


# What follows runs in tasks.


def _run_block(op: Windowed, block: Sequence[_Stretch], x: Array, *parameters: Array) -> ndarrays.Returned:
    for dim, each in enumerate(block):
        op = op.resized(dim, each.axis)
    return run(op, x, *parameters)


def _run_with_indices(op: Windowed, block: Sequence[_Stretch], x: Array) -> tuple[Array, Array]:
    """Indices are moved from the block's plane to that of the whole input."""
    y, found = _run_block(op, block, x)
    local = found.astype(np.int64, copy=False)
    indices, rest, step = np.zeros_like(local), local, 1
    for dim in reversed(op.window.dims):
        rest, position = np.divmod(rest, x.shape[dim])
        indices += np.concatenate([counting(each.start, each.stop) for each in block[dim].reads])[position] * step
        step *= op.window.shape[dim]
    indices[local < 0] = -1
    return y, indices


def _unpool_block(op: Unpool, x: object, indices: object) -> ndarrays.Returned:
    values = ndarrays.as_array("x", x)
    return run(replace(op, shape=values.shape), values, ndarrays.as_operand("indices", indices, values.dtype))
