"""Gathering and scattering by tensors of indices, and finding such indices."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from slidewin.onnx._graph import Array, Node, Value

_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _scattered(x: Array, index: tuple[Array, ...], updates: Array, reduction: str) -> Value:
    if reduction not in ("none", *_REDUCTIONS):
        return NotImplemented
    y, shape = x.copy(), (*np.broadcast_shapes(*map(np.shape, index)), *x.shape[len(index) :])
    if updates.shape != shape:
        raise ValueError(f"its updates have shape {updates.shape}, but its indices select {shape}")
    if reduction == "none":
        y[index] = updates
    else:
        _REDUCTIONS[reduction].at(y, index, updates)
    return y


def _scatter_nd(_: Node, x: Array, indices: Array, updates: Array, reduction: str = "none") -> Value:
    return _scattered(x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


def _scatter_elements(
    _: Node, x: Array, indices: Array, updates: Array, axis: int = 0, reduction: str = "none"
) -> Value:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return _scattered(x, tuple(index), updates, reduction)


def _gather_nd(_: Node, x: Array, indices: Array, batch_dims: int = 0) -> Array:
    samples = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return x[(*samples, *np.moveaxis(indices, -1, 0), ...)]


def _top_k(_: Node, x: Array, k: Array | int, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """Of equal values, the one with the lower index comes first."""
    count, length = np.asarray(k).item(), x.shape[axis]
    if not 0 <= count <= length:
        raise ValueError(f"it cannot take {count} of {length} elements")
    rows = np.moveaxis(x, axis, -1)
    keys = rows if not largest else -rows if rows.dtype.kind not in "iu" else ~rows
    indices = np.empty((*rows.shape[:-1], count), np.int64)
    for row in np.ndindex(rows.shape[:-1]) if count else ():
        last = np.partition(keys[row], count - 1)[count - 1]
        (candidates,) = np.nonzero(~(keys[row] > last))
        indices[row] = candidates[np.argsort(keys[row][candidates], kind="stable")[:count]]
    indices = np.moveaxis(indices, -1, axis)
    return np.take_along_axis(x, indices, axis), indices


LINES: dict[str, Callable[..., Value]] = {
    "ScatterND": _scatter_nd,
    "ScatterElements": _scatter_elements,
    "Scatter": _scatter_elements,
    "GatherND": _gather_nd,
    "TopK": _top_k,
}
