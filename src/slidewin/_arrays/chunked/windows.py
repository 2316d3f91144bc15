"""In a pool, a convolution or a filter, a block of the result reads its own chunk and the halo that its windows reach.

As for the cutter, the operation says what a range of its outputs needs (`dependence`), and makes the smaller operation
that gives them (`resized`). The cutter itself does not serve, since it makes views of arrays that lie in memory.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from operator import getitem
from typing import cast

import dask.array as da
import numpy as np
from dask.base import tokenize

from slidewin._arrays import ndarrays
from slidewin._arrays.chunked.blocks import Block, Stretch, run
from slidewin._arrays.chunked.graphs import Division, array_of, by_groups, edges_of, meta_of, rechunked, side_by_side
from slidewin._arrays.ndarrays import Array
from slidewin._core import Axis, Shape, borders, ceil_div
from slidewin._core.borders import Mode
from slidewin._core.segments import Segment, segment_of
from slidewin._core.window import counting
from slidewin._ops.bordered import Bordered
from slidewin._ops.conv import Conv
from slidewin._ops.filter import Filter
from slidewin._ops.pool import Pool
from slidewin._ops.statistics import Statistic
from slidewin._ops.unpool import Unpool

Windowed = Pool | Conv | Statistic | Bordered | Filter


def slide(function: str, op: Windowed, x: da.Array, named: dict[str, da.Array]) -> da.Array | tuple[da.Array, da.Array]:
    """Returns the result, and the indices if `op` has any. A convolution has `named` parameters."""
    divisions = [_division(op, dim, edges_of(sizes)) for dim, sizes in enumerate(x.chunks)]
    cut_dims = [dim for dim in range(x.ndim) if (needs := op.dependence(dim)) and needs.cuts_parameters]
    channel_dim = cut_dims[0] if cut_dims else 0  # any will do where there are no parameters
    parameters = by_groups(named, divisions[channel_dim].edges)
    name = f"{function}-{tokenize(x, *named.values(), repr(op))}"
    y, *indices = op.results()
    dtype = x.dtype if y.dtype == ndarrays.dtype_name(x.dtype) else np.dtype(y.dtype)
    if not indices:
        return array_of(name, partial(_run_block, op), x, divisions, dtype, parameters, channel_dim)
    pairs = array_of(name, partial(_run_with_indices, op), x, divisions, dtype)
    return (
        da.map_blocks(getitem, pairs, 0, name=f"values-{name}", meta=meta_of(x.ndim, dtype)),
        da.map_blocks(getitem, pairs, 1, name=f"indices-{name}", meta=meta_of(x.ndim, np.dtype(np.int64))),
    )


def filtered(op: Filter, x: da.Array) -> da.Array:
    return cast(da.Array, slide(f"{op.kind}_filter", op, x, {}))


def _division(op: Windowed, dim: int, edges: list[int]) -> Division:
    """Divides a dimension near these edges between the input's chunks, so that aligned blocks read no neighbour."""
    dependence = op.dependence(dim)
    axis = dependence.axis if dependence else op.window.axis_along(dim)
    if axis.adaptive:
        return Division([0, axis.outputs], 1, partial(_stretch, axis, None, 1))
    if dependence is None:  # the axis of a transposed convolution slides over its result
        cuts = {edge * axis.stride for edge in edges if 0 < edge < axis.outputs and edge * axis.stride < axis.length}
        return Division([0, *sorted(cuts), axis.length], 1, partial(_transposed_stretch, axis))
    # Along a convolution's channels the axis counts groups, so an edge that cuts a group moves up to its end.
    inputs_per_index = edges[-1] // axis.length if axis.length else 1
    outputs_per_index = op.results()[0].shape[dim] // max(1, axis.outputs)
    step = inputs_per_index * axis.stride
    # Windows that lie wholly in padding stay with the nearest that do not.
    first_inside = max(0, (axis.before - axis.extent) // axis.stride + 1)
    stop_inside = min(axis.outputs, ceil_div(axis.before + axis.length, axis.stride))
    cuts = {cut for edge in edges if first_inside < (cut := ceil_div(edge, step)) < stop_inside}
    stretch = partial(_stretch, axis, dependence.border, inputs_per_index)
    return Division([0, *sorted(cuts), axis.outputs], outputs_per_index, stretch)


def _stretch(whole: Axis, border: Mode | None, inputs_per_index: int, first: int, stop: int) -> Stretch:
    """Returns the stretch that gives the outputs from `first` up to `stop`. Borders are those of the whole array."""
    is_whole = stop - first == whole.outputs
    segment = Segment(0, whole) if is_whole else segment_of(whole, first, stop)
    if border == "wrap" and not is_whole and whole.length > 1:
        return _wrapped(*segment, whole.length)
    if border is not None and border != "wrap":
        segment = borders.with_repeated(segment, whole.length, border)
    origin, axis = segment
    return Stretch(axis, [range(origin * inputs_per_index, (origin + axis.length) * inputs_per_index)])


def _wrapped(origin: int, axis: Axis, length: int) -> Stretch:
    """A block at one end reads its padding from the other end, and not all that lies between."""
    runs = borders.runs(origin - axis.before, origin + axis.length + axis.after, length, "wrap").tolist()
    return Stretch(borders.padded(axis), [range(first, first + stop - start) for start, stop, first, _ in runs])


def _transposed_stretch(axis: Axis, low: int, high: int) -> Stretch:
    """A stretch has the windows that reach it. If it begins between windows, it also has the one before."""
    start, end = low + axis.before, high + axis.before  # counted from the first window's first tap
    first_to_reach = max(0, ceil_div(start - axis.extent + 1, axis.stride))
    first = min(first_to_reach, start // axis.stride, axis.outputs - 1)
    count = min(ceil_div(end, axis.stride), axis.outputs) - first
    before, stride = start - first * axis.stride, axis.stride if count > 1 else 1
    part = axis._replace(length=high - low, outputs=count, stride=stride, before=before)
    return Stretch(part._replace(after=part.overhang), [range(first, first + count)])


def unpool(op: Unpool, x: da.Array, indices: da.Array) -> da.Array:
    check_whole_planes("max_unpool", x, op.dims)
    chunks = [(op.out_shape[dim],) if dim in op.dims else sizes for dim, sizes in enumerate(x.chunks)]
    name, meta = f"max_unpool-{tokenize(x, indices, repr(op))}", meta_of(x.ndim, x.dtype)
    if indices.chunks != x.chunks:
        indices = rechunked("indices", indices, [side_by_side(edges_of(sizes)) for sizes in x.chunks])
    return da.map_blocks(partial(_unpool_block, op), x, indices, name=name, chunks=chunks, meta=meta)


def check_whole_planes(function: str, x: da.Array, dims: Shape) -> None:
    if any(x.numblocks[dim] > 1 for dim in dims):
        raise ValueError(
            f"{function} cannot be done lazily across the chunks of a Dask array's window axes; "
            f"pass x.rechunk({dict.fromkeys(dims, -1)}) or x.compute() (input shape {x.shape}, blocks {x.numblocks})"
        )


# What follows runs in tasks.


def _run_block(op: Windowed, block: Block, x: Array, *parameters: Array) -> ndarrays.Returned:
    for dim, each in enumerate(block):
        op = op.resized(dim, each.axis)
    return run(op, x, *parameters)


def _run_with_indices(op: Windowed, block: Block, x: Array) -> tuple[Array, Array]:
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
