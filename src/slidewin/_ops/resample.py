"""Which elements of an axis each output is made of, for interpolation and for the padding that repeats elements.

Interpolation follows PyTorch in computing positions in the type of the arithmetic. To find the nearest element, it then
rounds them to float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slidewin._core import DType, Form, opaque, with_sizes
from slidewin._core.borders import sources
from slidewin._core.window import Integers, counting
from slidewin._ops.base import Dependence, OnShape, are_floats
from slidewin._ops.formulas import Formula

Interpolation = Literal["nearest", "nearest-exact", "linear", "cubic"]
Floats = NDArray[np.floating]

_CUBIC_SHARPNESS = -0.75
"""This is the parameter of Keys's kernel."""
_MOST_TAPS = 64
"""A gradient may have so many taps, which are all written out in its kernel."""


class Taps(NamedTuple):
    """Each of the `outputs` along `dim` is a weighted sum of so many `terms`."""

    dim: int
    outputs: int
    terms: int
    indices: Integers
    weights: Floats
    """Both tables have a row for each tap, and a column for each output."""

    @staticmethod
    def of(dim: int, indices: Integers, weights: Floats) -> Taps:
        return Taps(dim, indices.shape[1], len(indices), indices, weights)


@dataclass(frozen=True, slots=True)
class Resample(OnShape):
    """It is linear, so its gradient is the resampling by the `transposed` taps."""

    taps: Taps
    result: DType

    def results(self) -> tuple[Form, ...]:
        return (Form(self.result, with_sizes(self.shape, (self.taps.dim,), (self.taps.outputs,)), self.order),)

    def dependence(self, dim: int) -> Dependence | None:
        return None if dim == self.taps.dim else self.index_for_index(dim)

    def takes_epilogue(self, formula: Formula, dtypes: Sequence[DType]) -> bool:
        return are_floats(dtypes)


def picking(dim: int, indices: Integers) -> Taps:
    return Taps.of(dim, indices[None], np.ones((1, len(indices)), np.float64))


@opaque
def transposed(forward: Taps, length: int) -> Taps | None:
    """Returns the taps for the gradient of an input of this length, or None if an element has none or very many.

    An element with fewer taps than the others repeats its last, whose weight is shared out by halving. A weight of 0
    would turn an infinity into a NaN.
    """
    order = np.argsort(forward.indices, axis=None, kind="stable")
    counts = np.bincount(forward.indices.ravel(), minlength=length)
    if not 0 < counts.min() <= counts.max() <= _MOST_TAPS:
        return None
    taps = counting(counts.max())[:, None]
    entries = order[np.cumsum(counts) - counts + np.minimum(taps, counts - 1)]
    halvings = np.maximum(np.minimum(taps + 1, len(taps) - 1) - (counts - 1), 0)
    return Taps.of(forward.dim, entries % forward.outputs, forward.weights.ravel()[entries] * 0.5**halvings)


@opaque
def repeating_edges(dim: int, length: int, before: int, after: int, reflects: bool) -> Taps:
    return picking(dim, sources(counting(-before, length + after), length, "reflect" if reflects else "edge"))


@opaque
def interpolation(
    dim: int, length: int, outputs: int, mode: Interpolation, step: float, aligns_corners: bool, compute: DType
) -> Taps:
    """Outputs lie `step` elements apart, unless the corners are aligned."""
    real = np.dtype(compute).type
    numbers = counting(outputs).astype(real)
    if mode in ("nearest", "nearest-exact"):
        places = (numbers + real(0.5 * (mode == "nearest-exact"))) * real(step)
        return picking(dim, np.minimum(places.astype(np.float32).astype(np.int64), length - 1))
    if aligns_corners:
        places = numbers * (real(length - 1) / real(max(1, outputs - 1))) * (outputs > 1)
    else:
        places = (numbers + real(0.5)) * real(step) - real(0.5)
    if mode == "linear":
        places = np.maximum(places, 0)
    lower = np.minimum(np.floor(places), length - 1)
    fraction = (places - lower).clip(0, 1).astype(np.float64)
    taps = _taps_around(lower.astype(np.int64), 2 if mode == "linear" else 4)
    weights = np.stack([1 - fraction, fraction]) if mode == "linear" else _cubic_weights(fraction)
    return Taps.of(dim, taps.clip(0, length - 1), weights)


def _taps_around(lower: Integers, taps: int) -> Integers:
    return lower + counting(1 - taps // 2, 1 + taps // 2)[:, None]


def _cubic_weights(fraction: Floats) -> Floats:
    return cubic_filter(np.stack([1 + fraction, fraction, 1 - fraction, 2 - fraction]), _CUBIC_SHARPNESS)


def cubic_filter(distances: Floats, a: float) -> Floats:
    """Returns Keys's kernel with the parameter `a`."""
    near = ((a + 2) * distances - (a + 3)) * distances**2 + 1
    far = a * (((distances - 5) * distances + 8) * distances - 4)
    return np.where(distances <= 1, near, np.where(distances <= 2, far, 0))
