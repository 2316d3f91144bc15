"""Winograd's minimal filtering F(m, 3): m neighbouring outputs of a window of 3, from m + 2 products.

    y = OUTPUT ((WEIGHT w) * (INPUT x))

Each product is that of two polynomials at one point, the last point being infinity. In two dimensions each matrix is
applied along both axes, so a tile of 4x4 takes 36 products for each channel and filter, and not 144.

The method mixes all pixels of a tile, so an output's rounding error follows the whole tile and not its own window. One
more product, the *margin*, tells where that matters. With |w| the largest magnitude among a channel's 3x3 weights:

    margin[filter] = Σ_channel |w| (MOST_CONTRAST * mean |x| of the quietest block - mean |x| of the tile)

A *block* is the 2x2 pixels that the windows of 2x2 neighbouring outputs share, so every window holds one. Where the
margin is finite and not negative, what the tile adds to a filter's error is therefore bounded by what each of its
windows holds, in the channels that this filter reads. Elsewhere the tile must be summed plainly.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

TAPS = 3
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""Each m has these points. With those for 4, rounding errors are less than half of what the usual 1 and 2 give."""
TILE_SIZES = tuple(_POINTS)
BLOCK = 2
MOST_CONTRAST = 32
"""The bound on errors grows with it. At 16, some layers of a trained ResNet-18 sum 8% of a photograph plainly."""


def points_of(size: int) -> int:
    """A tile of this size has so many products. Its margin follows them."""
    return (size + TAPS - 1) ** 2


class Transforms(NamedTuple):
    """The transforms of x and y are each two sparse matrices, applied in turn.

    A point and its negative share the even and the odd part of a polynomial, which saves a quarter of the operations.
    """

    input: tuple[Matrix, Matrix]
    weight: Matrix
    output: tuple[Matrix, Matrix]


@cache
def transforms(size: int) -> Transforms:
    points = _POINTS[size]
    lagrange = [polynomial.polyfromroots([other for other in points if other != point]) for point in points]
    scales = [polynomial.polyval(point, each) for point, each in zip(points, lagrange, strict=True)] + [1.0]
    rows = [[*each, 0.0] for each in lagrange] + [list(polynomial.polyfromroots(points))]

    def powers(count: int) -> Matrix:
        finite = [[point**power for power in range(count)] for point in points]
        return np.array([*finite, [0] * (count - 1) + [1]], np.float64)

    weight = powers(TAPS) / np.array(scales, np.float64)[:, None]
    return Transforms(_factored_input(np.array(rows, np.float64), points), weight, _factored_output(powers(size).T))


def _factored_input(matrix: Matrix, points: Sequence[float]) -> tuple[Matrix, Matrix]:
    """The rows of the points p and -p are `even + p * odd` and `even - p * odd`."""
    parts, join = matrix.copy(), np.eye(len(matrix))
    for first in range(1, len(points), 2):
        pair, point = slice(first, first + 2), points[first]
        positive, negative = matrix[pair]
        parts[pair] = (positive + negative) / 2, (positive - negative) / (2 * point)
        join[pair, pair] = [[1, point], [1, -point]]
    return parts, join


def _factored_output(matrix: Matrix) -> tuple[Matrix, Matrix]:
    """An even power takes the sum of the products at p and -p, and an odd power their difference."""
    products = matrix.shape[1]
    split, powers = np.eye(products), matrix.copy()
    for first in range(1, products - 1, 2):
        pair = slice(first, first + 2)
        split[pair, pair] = [[1, 1], [1, -1]]
        powers[:, pair] = matrix[:, pair] @ split[pair, pair] / 2
    return split, powers
