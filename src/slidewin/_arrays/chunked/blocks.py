"""Two kinds of task make a block of a result: one cuts pieces from a chunk, and one joins and uses the pieces."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, pairwise, product
from typing import NamedTuple, TypeVar

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.typing import Key

from slidewin._arrays import ndarrays
from slidewin._arrays.chunked.graphs import NumPyDType, array_of, key_name, native
from slidewin._arrays.ndarrays import Array
from slidewin._arrays.operands import BrokenOperandError
from slidewin._core import Shape, axis_order, ceil_div
from slidewin._ops.bordered import Bordered
from slidewin._ops.conv import Conv
from slidewin._ops.filter import Filter
from slidewin._ops.norm import Norm
from slidewin._ops.pool import Pool
from slidewin._ops.shuffle import Shuffle
from slidewin._ops.unpool import Unpool
from slidewin._runtime.threads import single_threaded

Reads = Sequence[Sequence[range]]
"""Along one axis, each block has the ranges of the array that, end to end, make its input."""
Work = tuple[Callable[..., object], *tuple[Key, ...]]
"""A block's work is a function of its input, and then the keys of its further arguments."""
Slices = tuple[slice, ...]
Result = TypeVar("Result")


def edges_of(sizes: Shape) -> list[int]:
    return [0, *accumulate(sizes)]


def in_units(sizes: Shape, unit: int = 1) -> Shape:
    """Returns chunks' sizes in `unit`s, once each edge has moved up to a multiple of that. Empty chunks go."""
    edges = sorted({ceil_div(edge, unit) for edge in edges_of(sizes)})
    return tuple(stop - start for start, stop in pairwise(edges)) or (0,)


def consecutive(sizes: Shape) -> Reads:
    """Returns the reads of blocks of these sizes that lie side by side."""
    return [[range(start, stop)] for start, stop in pairwise(edges_of(sizes))]


def graph_of(
    name: str,
    array: da.Array,
    reads: Sequence[Reads],
    work: Callable[[Shape], Work],
    others: Sequence[da.Array] = (),
    operand: str = "x",
) -> HighLevelGraph:
    """`work` is given each block's index, and may name keys of `others`. Errors call the array `operand`."""
    overlaps = [
        [list(_overlaps(ranges, edges)) for ranges in blocks]
        for blocks, edges in zip(reads, map(edges_of, array.chunks), strict=True)
    ]
    lengths = [[sum(map(len, ranges)) for ranges in blocks] for blocks in reads]
    source_name, chunks, dtype = key_name(array), array.chunks, native(array.dtype)
    tasks: dict[Key, object] = {}
    for index in np.ndindex(*map(len, reads)):
        sources: dict[Shape, list[Slices]] = defaultdict(list)
        targets: dict[Shape, list[Slices]] = defaultdict(list)
        for along_each_axis in product(*_at(index, overlaps)):
            chunk, source, target = zip(*along_each_axis, strict=True)
            sources[chunk].append(source)
            targets[chunk].append(target)
        # Cutting is a task of its own, so that only a halo travels between workers and its chunk can be freed.
        cuts: dict[Key, object] = {
            (f"piece-{name}", *index, *chunk): (
                partial(_cut, operand, _at(chunk, chunks), dtype, slices),
                (source_name, *chunk),
            )
            for chunk, slices in sources.items()
        }
        function, *arguments = work(index)
        join = partial(_on_joined, function, _at(index, lengths), dtype, list(chain(*targets.values())))
        tasks.update(cuts)
        tasks[(name, *index)] = (join, list(cuts), *arguments)
    return HighLevelGraph.from_collections(name, tasks, [array, *others])  # type: ignore[list-item]


class Parameters:
    """These arrays have equally many rows for each group of channels, and are cut into blocks of so many `groups`."""

    def __init__(self, named: dict[str, da.Array], groups: Shape) -> None:
        self.arrays = [_rechunked(operand, array, groups) for operand, array in named.items()]
        self._names = [(key_name(array), array.ndim) for array in self.arrays]

    def keys(self, channel_block: int) -> list[Key]:
        return [(name, channel_block, *[0] * (ndim - 1)) for name, ndim in self._names]


def _rechunked(operand: str, array: da.Array, groups: Shape) -> da.Array:
    """Dask's own `rechunk` would hide a chunk that is longer than declared."""
    rows = array.shape[0] // max(1, sum(groups))
    chunks = (tuple(count * rows for count in groups), *((size,) for size in array.shape[1:]))
    name = f"{operand}-{tokenize(array, chunks)}"
    graph = graph_of(name, array, list(map(consecutive, chunks)), lambda index: (np.asarray,), operand=operand)
    return array_of(graph, name, chunks, array.dtype)


def _at(index: Shape, per_axis: Sequence[Sequence[Result]]) -> tuple[Result, ...]:
    return tuple(entries[at] for entries, at in zip(per_axis, index, strict=True))


class _Overlap(NamedTuple):
    """Along one axis, the part `source` of the input's chunk number `chunk` is the part `target` of a block's input."""

    chunk: int
    source: slice
    target: slice


def _overlaps(ranges: Sequence[range], edges: list[int]) -> Iterator[_Overlap]:
    filled = 0
    for read in ranges:
        for chunk in range(bisect_right(edges, read.start) - 1, bisect_left(edges, read.stop)):
            start, stop = max(read.start, edges[chunk]), min(read.stop, edges[chunk + 1])
            if start < stop:
                source = slice(start - edges[chunk], stop - edges[chunk])
                yield _Overlap(chunk, source, slice(filled, filled + stop - start))
                filled += stop - start


# What follows runs in tasks.


def _cut(operand: str, shape: Shape, dtype: NumPyDType, sources: list[Slices], chunk: object) -> list[Array]:
    """Dask takes an array's shape and dtype on trust, so they are checked here."""
    array = chunk if isinstance(chunk, np.ndarray) else ndarrays.as_array(operand, chunk)
    if (array.shape, native(array.dtype)) != (shape, dtype):
        raise BrokenOperandError(
            f"a chunk of {operand} gave shape {array.shape} and dtype {array.dtype}, "
            f"where its Dask array declares {shape} and {dtype}"
        )
    pieces = [ndarrays.as_array(operand, array[source]) for source in sources]
    # A small piece is copied, since a view would keep its whole chunk alive.
    return [piece.copy("K") if 2 * piece.size <= array.size else piece for piece in pieces]


def _on_joined(
    function: Callable[..., Result],
    shape: Shape,
    dtype: NumPyDType,
    targets: list[Slices],
    cuts: list[list[Array]],
    *arguments: Array,
) -> Result:
    pieces = list(chain(*cuts))
    if len(pieces) == 1:
        return function(pieces[0], *arguments)
    joined = np.empty_like(max(pieces, key=np.size), shape=shape) if pieces else np.empty(shape, dtype)
    for piece, target in zip(pieces, targets, strict=True):
        joined[target] = piece
    return function(joined, *arguments)


def run(op: Pool | Conv | Bordered | Unpool | Norm | Shuffle | Filter, x: Array, *others: Array) -> ndarrays.Returned:
    """The scheduler runs a task on every core, and accounts for memory. So this takes one thread, and keeps none.

    The result is laid out as x is, except that a filter's keeps the order that the filter names.
    """
    order = axis_order(x.shape, x.strides)
    if isinstance(op, Bordered):
        op = replace(op, inner=replace(op.inner, order=order))
    elif not isinstance(op, Filter):
        op = replace(op, order=order)
    with single_threaded():
        results = ndarrays.run(op, x, *others, reuses_memory=False)
    return results[0] if len(results) == 1 else tuple(results)
