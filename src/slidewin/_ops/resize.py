"""The taps of a resize as ONNX defines it: a rule for where each output lies, and a filter around that place.

Places are computed in float32, as ONNX Runtime does, so that a tie between two nearest elements falls alike.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from slidewin._core import opaque
from slidewin._core.window import counting
from slidewin._ops.resample import Floats, Taps, cubic_filter, picking

_HALF = np.float32(0.5)
NEAREST: dict[str, Callable[[Floats], Floats]] = {
    "round_prefer_floor": lambda places: np.ceil(places.astype(float) - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places.astype(float) + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
TRANSFORMATIONS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
)  # fmt: skip
RADII = {"linear": 1, "cubic": 2}


class Resizing(NamedTuple):
    mode: str
    """It is "nearest", or one of the `RADII`."""
    transformation: str
    nearest: str
    sharpness: float
    excludes_outside: bool
    antialiases: bool

    def stretch(self, scale: float) -> float:
        """Returns the factor by which the filter is widened."""
        return 1 / scale if self.antialiases and scale < 1 else 1


def _places(transformation: str, length: int, outputs: int, scale: np.float32) -> Floats:
    numbers = counting(outputs).astype(np.float32)
    if transformation == "asymmetric":
        return numbers / scale
    if transformation == "tf_half_pixel_for_nn":
        return (numbers + _HALF) / scale
    if outputs == 1 and transformation in ("align_corners", "pytorch_half_pixel"):
        return numbers
    if transformation == "align_corners":
        return numbers * np.float32(length - 1) / np.float32(outputs - 1)
    places = (numbers + _HALF) / scale - _HALF
    if transformation == "half_pixel_symmetric":
        return places + np.float32(length / 2 * (1 - outputs / (float(scale) * length)))
    return places


@opaque
def resizing_taps(dim: int, length: int, outputs: int, scale: float, resizing: Resizing) -> Taps:
    places = _places(resizing.transformation, length, outputs, np.float32(scale))
    if resizing.mode == "nearest":
        return picking(dim, NEAREST[resizing.nearest](places).clip(0, length - 1).astype(np.int64))
    stretch = resizing.stretch(scale)
    reach = math.ceil(RADII[resizing.mode] * stretch)
    taps = np.floor(places).astype(np.int64) + counting(1 - reach, 1 + reach)[:, None]
    distances = np.abs(taps - places.astype(float)) / stretch
    weights = np.maximum(1 - distances, 0) if resizing.mode == "linear" else cubic_filter(distances, resizing.sharpness)
    if resizing.excludes_outside:
        weights *= (taps >= 0) & (taps < length)
    return Taps.of(dim, taps.clip(0, length - 1), weights / weights.sum(axis=0))
