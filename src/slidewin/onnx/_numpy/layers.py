"""Pools that give or take indices, and the old Hardmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from slidewin._api import max_pool
from slidewin.onnx._graph import Array, Node, Value
from slidewin.onnx._numpy.tensors import integers, within_limit

Sizes = Sequence[int]
_NAMED_PADDING = {"SAME_UPPER": "same", "SAME_LOWER": "same_lower", "VALID": "valid"}


def padding_of(auto_pad: str, pads: Sizes) -> str | int | list[tuple[int, int]]:
    """The standard lists the padding before every axis, and then that after every axis."""
    if auto_pad not in ("NOTSET", ""):
        return _NAMED_PADDING[auto_pad]
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)) or 0


def _max_pool(
    _: Node,
    x: Array,
    kernel_shape: Sizes,
    strides: Sizes | int = 1,
    pads: Sizes = (),
    dilations: Sizes | int = 1,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Value:
    """Its indices count through the whole tensor."""
    if len(kernel_shape) > 3:
        return NotImplemented
    window = kernel_shape, strides, padding_of(auto_pad, pads), dilations
    y, indices = max_pool(x, *window, ceil_mode=bool(ceil_mode), return_indices=True)  # type: ignore[misc,arg-type]
    if storage_order:
        indices = np.ravel_multi_index(np.unravel_index(indices, x.shape[2:]), x.shape[2:], order="F")
    planes = np.arange(math.prod(x.shape[:2]), dtype=np.int64).reshape(*x.shape[:2], *[1] * len(kernel_shape))
    return y, indices + planes * math.prod(x.shape[2:])


def _max_unpool(
    _: Node,
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Sizes,
    strides: Sizes = (),
    pads: Sizes = (),
) -> Array:
    """As in ONNX Runtime, which PyTorch's exporter counts on, the indices count through the whole result."""
    rank = len(kernel_shape)
    axes = zip(x.shape[2:], kernel_shape, strides or [1] * rank, strict=True)
    spans = [(length - 1) * stride + size - sum(pads[dim::rank]) for dim, (length, size, stride) in enumerate(axes)]
    y = np.zeros(within_limit((*x.shape[:2], *spans) if output_shape is None else integers(output_shape)), x.dtype)
    y.reshape(-1)[indices] = x
    return y


def _hardmax(node: Node, x: Array, axis: int = 1) -> Value:
    """Before opset 13, all axes from `axis` on count as one."""
    if node.opset >= 13 or not x.size:
        return NotImplemented
    rows = x.reshape(math.prod(x.shape[:axis]), -1)
    return (np.arange(rows.shape[1]) == rows.argmax(1)[:, None]).astype(x.dtype).reshape(x.shape)


LINES: dict[str, Callable[..., Value]] = {
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
    "Hardmax": _hardmax,
}
