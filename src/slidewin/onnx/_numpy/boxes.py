"""What detectors do with boxes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from slidewin._core import ceil_div
from slidewin.onnx._graph import Array, Node, Value
from slidewin.onnx._numpy.tensors import within_limit

_BLOCK, _MOST_PAIRS = 256, 1 << 17
"""So many boxes are compared with each other at once, and so many pairs stay in the cache."""


def _overlap_too_much(a: Array, b: Array, threshold: float) -> Array:
    """Compares each box of `a` with each of `b`. Their rows are the two lower and the two upper coordinates."""
    first, second = a[:, :, None], b[:, None]
    sides = np.maximum(np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]), 0)
    shared, areas = sides[0] * sides[1], [np.prod(each[2:] - each[:2], axis=0) for each in (first, second)]
    return shared / (areas[0] + areas[1] - shared) > threshold


def _survivors(corners: Array, waiting: Array, most: int, threshold: float) -> list[int]:
    """The best of the `waiting` boxes comes first. Returns those that no better survivor overlaps too much."""
    kept: list[int] = []
    while len(waiting) and len(kept) < most:
        block, waiting = waiting[:_BLOCK], waiting[_BLOCK:]
        overlaps = np.triu(_overlap_too_much(corners.take(block, 1), corners.take(block, 1), threshold), 1)
        is_dropped = np.zeros(len(block), bool)
        for place in np.flatnonzero(overlaps.any(axis=1)):
            if not is_dropped[place]:
                is_dropped |= overlaps[place]
        kept += (block := block[~is_dropped]).tolist()
        if len(waiting) and len(kept) < most:
            parts = np.array_split(waiting, ceil_div(len(waiting) * len(block), _MOST_PAIRS))
            hit = [
                _overlap_too_much(corners.take(block, 1), corners.take(part, 1), threshold).any(axis=0)
                for part in parts
            ]
            waiting = waiting[~np.concatenate(hit)]
    return kept


def _clusters(corners: Array) -> list[Array]:
    """Returns the numbers of boxes that lie apart from all others, as those of each class are made to."""
    order = np.argsort(corners[0])
    are_apart = np.maximum.accumulate(corners[2, order])[:-1] < corners[0, order[1:]]
    cuts = np.flatnonzero(are_apart) + 1
    return list(map(np.sort, np.split(order, cuts[np.diff(cuts // _BLOCK, prepend=0) > 0])))


def _non_max_suppression(
    _: Node,
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    overlap: Array | None = None,
    least_score: Array | None = None,
    center_point_box: int = 0,
) -> Array:
    if boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    first, second = np.moveaxis(boxes[..., :2], 1, 2), np.moveaxis(boxes[..., 2:], 1, 2)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    all_corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=1)
    count, threshold = (0 if each is None else each.item() for each in (most, overlap))
    are_good = np.ones(scores.shape, bool) if least_score is None else scores > least_score.item()
    selected = []
    for sample, kind in np.argwhere(are_good.any(axis=2)):
        (good,) = np.nonzero(are_good[sample, kind])
        ranked = good[np.argsort(-scores[sample, kind, good], kind="stable")]
        corners = np.ascontiguousarray(all_corners[sample][:, ranked])
        kept = [box for cluster in _clusters(corners) for box in _survivors(corners, cluster, count, threshold)]
        selected += [(sample, kind, box) for box in ranked[sorted(kept)[: max(0, count)]].tolist()]
    return np.array(selected, np.int64).reshape(-1, 3)


def _bin_weights(start: Array, extent: Array, bins: int, ratio: int, length: int) -> tuple[slice, Array]:
    """Returns a stretch of one axis, and the share of each of its elements in the average of each bin."""
    samples = ratio if ratio > 0 else max(0, math.ceil(extent / bins))
    within_limit((bins, samples, length))
    steps = np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / max(1, samples)
    places = start + steps.astype(start.dtype) * (extent / bins)
    is_inside, places = (places >= -1) & (places <= length), places.clip(0, length - 1)
    first, last = int(places.min(initial=length - 1)), math.ceil(places.max(initial=0))
    weights = np.maximum(1 - np.abs(places[..., None] - np.arange(first, last + 1, dtype=places.dtype)), 0)
    return slice(first, max(first, last + 1)), (weights * is_inside[..., None]).sum(axis=1) / max(1, samples)


def _roi_align(
    node: Node,
    x: Array,
    boxes: Array,
    samples: Array,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    coordinate_transformation_mode: str = "half_pixel",
) -> Value:
    """An average of bilinear samples is separable: a matrix for the rows, and one for the columns."""
    if mode != "avg":
        return NotImplemented
    is_centred = node.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    corners = boxes.astype(np.promote_types(x.dtype, np.float32)) * spatial_scale - 0.5 * is_centred
    pixels = np.ascontiguousarray(np.moveaxis(x, 1, -1), corners.dtype)
    y = np.empty(within_limit((len(boxes), output_height, output_width, x.shape[1])), x.dtype)
    for box, sample, result in zip(corners, samples, y, strict=True):
        width, height = box[2:] - box[:2] if is_centred else np.maximum(box[2:] - box[:2], 1)
        rows, by_row = _bin_weights(box[1], height, output_height, sampling_ratio, x.shape[2])
        columns, by_column = _bin_weights(box[0], width, output_width, sampling_ratio, x.shape[3])
        result[...] = by_column @ np.tensordot(by_row, pixels[sample, rows, columns], 1)
    return np.moveaxis(y, -1, 1)


def _max_roi_pool(_: Node, x: Array, boxes: Array, pooled_shape: Sequence[int], spatial_scale: float = 1) -> Array:
    """Each box begins with the number of its sample. A bin that lies outside the image gives 0."""

    def bins(first: int, last: int, count: int) -> list[slice]:
        edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(count))
        return [
            slice(max(0, first + math.floor(low)), max(0, first + math.ceil(high))) for low, high in pairwise(edges)
        ]

    y = np.zeros(within_limit((len(boxes), x.shape[1], *pooled_shape)), x.dtype)
    for box, result in zip(boxes, y, strict=True):
        left, top, right, bottom = [int(each + math.copysign(0.5, each)) for each in box[1:] * spatial_scale]
        rows, columns = bins(top, bottom, pooled_shape[0]), bins(left, right, pooled_shape[1])
        for row, column in np.ndindex(*pooled_shape):
            window = x[int(box[0]), :, rows[row], columns[column]]
            result[:, row, column] = window.max(axis=(1, 2)) if window.size else 0
    return y


LINES: dict[str, Callable[..., Value]] = {
    "NonMaxSuppression": _non_max_suppression,
    "RoiAlign": _roi_align,
    "MaxRoiPool": _max_roi_pool,
}
