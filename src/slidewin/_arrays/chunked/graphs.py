"""A result is described axis by axis, and a block's tasks are made only when Dask asks for that block.

So a call on 32 x 32 x 32 chunks works out 3 x 33 edges, and none of the 863,352 tasks of a filter.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise, product
from typing import NamedTuple, cast

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef
from dask.typing import Key

from slidewin._arrays.chunked.blocks import Block, NumPyDType, Overlaps, Stretch, cut, native, on_joined, overlaps_of
from slidewin._arrays.ndarrays import Array
from slidewin._core import Axis, Shape, ceil_div


class Division(NamedTuple):
    """One dimension of a result is divided into blocks at these `edges`, which count units of `unit` outputs.

    `stretch` is given the two edges of a block. It travels to the scheduler, so it must be picklable.
    """

    edges: Sequence[int]
    unit: int
    stretch: Callable[[int, int], Stretch]

    @property
    def sizes(self) -> Shape:
        return tuple((stop - first) * self.unit for first, stop in pairwise(self.edges))


def edges_of(sizes: Shape) -> list[int]:
    return [0, *accumulate(sizes)]


def edges_in_units(sizes: Shape, unit: int) -> list[int]:
    """Returns chunks' edges in `unit`s, once each has moved up to a multiple of that. Empty chunks go."""
    return sorted({ceil_div(edge, unit) for edge in edges_of(sizes)}) if any(sizes) else [0, 0]


def side_by_side(edges: Sequence[int], unit: int = 1) -> Division:
    """Returns a division whose blocks read just the positions that they give."""
    return Division(edges, unit, partial(_in_place, unit))


def _in_place(unit: int, first: int, stop: int) -> Stretch:
    return Stretch(Axis(stop - first, stop - first), [range(first * unit, stop * unit)])


class BlockLayer(Layer):
    """Each block of this layer is `function` of its `Block`, of its joined input, and of its part of each parameter.

    The parameters are divided along their first axis as `channel_dim` is. Errors call the input `operand`.
    """

    has_legacy_tasks = False  # Dask would otherwise make every task to find that out

    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        x: da.Array,
        divisions: Sequence[Division],
        parameters: Sequence[da.Array],
        channel_dim: int,
        operand: str,
    ) -> None:
        super().__init__()
        self.name = name
        self._divisions = divisions
        self._channel_dim = channel_dim
        self._source = _key_name(x)
        self._source_edges = list(map(edges_of, x.chunks))
        self._parameters = [(_key_name(array), (0,) * (array.ndim - 1)) for array in parameters]
        self._cut = partial(cut, operand, native(x.dtype))
        self._join = partial(on_joined, function, native(x.dtype))

    def _along(self, dim: int, number: int) -> tuple[Stretch, Overlaps]:
        division = self._divisions[dim]
        stretch = division.stretch(*division.edges[number : number + 2])
        return stretch, overlaps_of(stretch, self._source_edges[dim])

    def _tasks_of(self, indices: Iterable[Shape]) -> tuple[dict[Key, Task], dict[Key, set[Key]]]:
        """Returns the tasks of these blocks, and the keys of other layers that each block reads."""
        along, piece_name = cache(self._along), f"piece-{self.name}"
        tasks: dict[Key, Task] = {}
        needs: dict[Key, set[Key]] = {}
        for index in indices:
            key: Key = (self.name, *index)
            block, overlaps = zip(*map(along, range(len(index)), index), strict=True)
            chunks = cast(list[Key], list(product([self._source], *overlaps)))
            pieces = cast(list[Key], list(product([piece_name], *zip(index), *overlaps)))
            # Cutting is a task of its own, so that only a halo travels between workers and its chunk can be freed.
            for piece, chunk, parts in zip(pieces, chunks, product(*map(dict.values, overlaps)), strict=True):
                tasks[piece] = Task(piece, partial(self._cut, parts), TaskRef(chunk))
            parameters: list[Key] = [(name, index[self._channel_dim], *zeros) for name, zeros in self._parameters]
            tasks[key] = Task(key, partial(self._join, block, overlaps), *map(TaskRef, [*pieces, *parameters]))
            needs[key] = {*chunks, *parameters}
        return tasks, needs

    def _indices(self) -> Iterator[Shape]:
        return product(*(range(len(each.edges) - 1) for each in self._divisions))

    @cached_property
    def _all_tasks(self) -> dict[Key, Task]:
        return self._tasks_of(self._indices())[0]

    def __getitem__(self, key: Key) -> Task:
        return self._all_tasks[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._all_tasks)

    def __len__(self) -> int:
        counts = [
            [len(self._along(dim, number)[1]) for number in range(len(division.edges) - 1)]
            for dim, division in enumerate(self._divisions)
        ]
        return math.prod(map(len, counts)) + math.prod(map(sum, counts))

    def is_materialized(self) -> bool:
        return "_all_tasks" in vars(self)

    def get_output_keys(self) -> set[Key]:
        return {(self.name, *index) for index in self._indices()}

    def cull(self, keys: set[Key], all_hlg_keys: Collection[Key]) -> tuple[Layer, dict[Key, set[Key]]]:
        indices = [cast(Shape, key[1:]) for key in keys if isinstance(key, tuple) and key[0] == self.name]
        tasks, needs = self._tasks_of(tuple(map(int, index)) for index in sorted(indices))  # some may be NumPy's
        return MaterializedLayer(tasks, self.annotations), needs

    def clone(self, keys: set[Key], seed: Hashable, bind_to: Key | None = None) -> tuple[Layer, bool]:
        """Dask's `clone` renames the arguments of a task only if that is written as a tuple."""
        tasks = {key: (task.func, *(each.key for each in task.args)) for key, task in self.items()}
        return MaterializedLayer(tasks).clone(keys | set(tasks), seed, bind_to)


def array_of(
    name: str,
    function: Callable[..., object],
    x: da.Array,
    divisions: Sequence[Division],
    dtype: NumPyDType,
    parameters: Sequence[da.Array] = (),
    channel_dim: int = 0,
    operand: str = "x",
) -> da.Array:
    """Returns the array whose blocks are those of a `BlockLayer`."""
    layer = BlockLayer(name, function, x, divisions, parameters, channel_dim, operand)
    graph = HighLevelGraph.from_collections(name, layer, [x, *parameters])  # type: ignore[list-item]
    chunks, meta = tuple(each.sizes for each in divisions), meta_of(x.ndim, dtype)
    if not da.array_expr_enabled():
        return da.Array(graph, name, chunks, meta=meta)
    # With query planning, a graph becomes an array only as a persisted one does.
    from_graph, _ = da.zeros(0).__dask_postpersist__()
    return from_graph(_NamedGraph(name, graph), meta, chunks, sorted(layer.get_output_keys()), name)


class _NamedGraph(HighLevelGraph):
    """This graph is known by its result's name, so that the query planner need not make and hash all its tasks."""

    def __init__(self, name: str, graph: HighLevelGraph) -> None:
        super().__init__(graph.layers, graph.dependencies)
        self._name = name

    def __dask_tokenize__(self) -> str:
        return self._name


def rechunked(operand: str, array: da.Array, divisions: Sequence[Division]) -> da.Array:
    """Dask's own `rechunk` makes all its tasks at once, and would hide a chunk that is longer than declared."""
    name = f"{operand}-{tokenize(array, [each.sizes for each in divisions])}"
    return array_of(name, _unchanged, array, divisions, array.dtype, operand=operand)


def _unchanged(block: Block, x: Array) -> Array:
    return x


def by_groups(named: dict[str, da.Array], edges: Sequence[int]) -> list[da.Array]:
    """These parameters have equally many rows for each group of channels, and are cut at these edges between groups."""
    parameters = []
    for operand, array in named.items():
        rows = side_by_side(edges, unit=array.shape[0] // max(1, edges[-1]))
        parameters.append(rechunked(operand, array, [rows, *(side_by_side([0, size]) for size in array.shape[1:])]))
    return parameters


def meta_of(ndim: int, dtype: NumPyDType) -> Array:
    """Returns the `meta` of a result, which is in native byte order."""
    return np.empty((0,) * ndim, native(dtype))


def _key_name(array: da.Array) -> str:
    """Returns what an array's blocks are called in its graph. With query planning that is not its `name`."""
    return next(flatten(array.__dask_keys__()))[0] if da.array_expr_enabled() else array.name
