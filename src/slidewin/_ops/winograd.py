"""Winograd's minimal filtering F(m, 3): m neighbouring outputs of a window of 3, from m + 2 products.

    y = OUTPUT ((WEIGHT w) * (INPUT x))

Each product is that of two polynomials at one point, the last point being infinity. In two dimensions each matrix is
applied along both axes, so a tile of 4x4 takes 36 products for each channel and filter, and not 144.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

TAPS = 3
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""By m. With these for 4, rounding errors are less than half of what the usual 1 and 2 give."""
TILE_SIZES = tuple(_POINTS)


class Transforms(NamedTuple):
    input: Matrix
    weight: Matrix
    output: Matrix


@cache
def transforms(size: int) -> Transforms:
    points = _POINTS[size]
    lagrange = [polynomial.polyfromroots([other for other in points if other != point]) for point in points]
    scales = [polynomial.polyval(point, each) for point, each in zip(points, lagrange, strict=True)] + [1.0]
    rows = [[*each, 0.0] for each in lagrange] + [list(polynomial.polyfromroots(points))]

    def powers(count: int) -> Matrix:
        finite = [[point**power for power in range(count)] for point in points]
        return np.array([*finite, [0] * (count - 1) + [1]], np.float64)

    return Transforms(np.array(rows, np.float64), powers(TAPS) / np.array(scales, np.float64)[:, None], powers(size).T)


@dataclass(frozen=True)
class WeightTransform:
    size: int

    def __call__(self, weight: NDArray[np.generic]) -> NDArray[np.generic]:
        """From filters, channels and 3x3 taps to products, filters and channels."""
        matrix = transforms(self.size).weight
        taps = weight.reshape(-1, TAPS * TAPS).astype(np.float64)
        return np.stack([np.einsum("wt,t->w", taps, row).astype(weight.dtype) for row in np.kron(matrix, matrix)])
