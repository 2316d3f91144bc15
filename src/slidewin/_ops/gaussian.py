"""The weights of a Gaussian `Filter`. A derivative is the bell times one of Hermite's polynomials."""

from __future__ import annotations

from functools import lru_cache

import numpy as np


def gaussian_weights(sigma: float, order: int, radius: int) -> bytes:
    """Returns 2 radius + 1 float64s for a correlation. As in SciPy, sigma is squared in its own type."""
    return _weights(float(sigma), float(-0.5 / (sigma * sigma)), order, radius)


@lru_cache(maxsize=32)
def _weights(sigma: float, sharpness: float, order: int, radius: int) -> bytes:
    offsets = np.arange(-radius, radius + 1, dtype=np.float64)
    bell = np.exp(sharpness * offsets**2)
    polynomial = np.polynomial.hermite_e.hermeval(offsets / sigma, [0] * order + [1]) / sigma**order
    return (bell / bell.sum() * polynomial).tobytes()
