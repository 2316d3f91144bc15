"""A graph of tasks becomes a Dask array here, with or without query planning."""

from __future__ import annotations

import operator
from collections.abc import Mapping

import dask.array as da
import numpy as np
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.typing import Key

from slidewin._arrays.ndarrays import Array
from slidewin._core import Shape

Chunks = tuple[Shape, ...]
NumPyDType = np.dtype[np.generic]


def native(dtype: NumPyDType) -> NumPyDType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def meta_of(ndim: int, dtype: NumPyDType) -> Array:
    """Returns the `meta` of a result, which is in native byte order."""
    return np.empty((0,) * ndim, native(dtype))


def key_name(array: da.Array) -> str:
    """Returns what an array's blocks are called in its graph. With query planning that is not its `name`."""
    return next(flatten(array.__dask_keys__()))[0]


def array_of(graph: HighLevelGraph, name: str, chunks: Chunks, dtype: NumPyDType) -> da.Array:
    meta = meta_of(len(chunks), dtype)
    if not da.array_expr_enabled():
        return da.Array(graph, name, chunks, meta=meta)
    # With query planning, a graph becomes an array only as a persisted one does.
    from_graph, _ = da.zeros(0).__dask_postpersist__()
    return from_graph(dict(graph), meta, chunks, [(name, *index) for index in np.ndindex(*map(len, chunks))], name)


def item_of(graph: HighLevelGraph, pairs: str, item: int, chunks: Chunks, dtype: NumPyDType) -> da.Array:
    """Returns the array of one half of each block of the layer `pairs`."""
    name = f"{('values', 'indices')[item]}-{pairs}"
    tasks: dict[Key, object] = {
        (name, *index): (operator.getitem, (pairs, *index), item) for index in np.ndindex(*map(len, chunks))
    }
    layers: dict[str, Mapping[Key, object]] = {**graph.layers, name: tasks}
    return array_of(HighLevelGraph(layers, {**graph.dependencies, name: {pairs}}), name, chunks, dtype)
