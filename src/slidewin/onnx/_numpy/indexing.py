"""Gathering and scattering by tensors of indices."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from slidewin.onnx._graph import Array, Node, Value

_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _scattered(x: Array, index: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    y = x.copy()
    if reduction == "none":
        y[index] = updates
    else:
        _REDUCTIONS[reduction].at(y, index, updates)
    return y


def _scatter_nd(_: Node, x: Array, indices: Array, updates: Array, reduction: str = "none") -> Array:
    return _scattered(x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


def _scatter_elements(
    _: Node, x: Array, indices: Array, updates: Array, axis: int = 0, reduction: str = "none"
) -> Array:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return _scattered(x, tuple(index), updates, reduction)


def _gather_nd(_: Node, x: Array, indices: Array, batch_dims: int = 0) -> Array:
    samples = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return x[(*samples, *np.moveaxis(indices, -1, 0), ...)]


LINES: dict[str, Callable[..., Value]] = {
    "ScatterND": _scatter_nd,
    "ScatterElements": _scatter_elements,
    "Scatter": _scatter_elements,
    "GatherND": _gather_nd,
}
