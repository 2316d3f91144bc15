"""Correlation, convolution, and the Gaussian and uniform filters."""

from __future__ import annotations

import numbers

import numpy as np
from numpy.typing import ArrayLike, NDArray

from slidewin._arrays.masks import unmasked
from slidewin._ops.filter import AxisWindow, FilterRecipe, Pass
from slidewin._ops.gaussian import gaussian_weights
from slidewin.ndimage._call import (
    Array,
    Axes,
    FilterCall,
    Output,
    PerAxis,
    axis_window,
    filtered,
    mirrored,
    per_axis,
    refuse_complex,
)

_LEAST_SIGMA = 1e-15
"""Up to this sigma, `gaussian_filter` leaves an axis alone."""


def correlate1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Array:
    """Returns the weighted sum of each element's neighbours along one axis.

    >>> correlate1d([1, 2, 4, 8], [-1, 0, 1])
    array([1, 3, 6, 4])
    """
    call, values = FilterCall(input, output, cval), _line_of_weights(weights)
    return call.run(call.line("weighted", axis, len(values), origin, mode, values.tobytes()))


def convolve1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Array:
    """Does `correlate1d` with the weights reversed."""
    values = _line_of_weights(weights)
    return correlate1d(input, values[::-1], axis, output, mode, cval, mirrored(origin, len(values)))


def correlate(
    input: ArrayLike,
    weights: ArrayLike,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: PerAxis[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Returns the weighted sum of each element's neighbours. A tap whose weight is 0 is not read."""
    call, values = FilterCall(input, output, cval), _weights(weights)
    return _weighted(call, call.windows_of(call.axes(axes), values.shape, origin, mode, "weights"), values)


def convolve(
    input: ArrayLike,
    weights: ArrayLike,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: PerAxis[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Does `correlate` with the weights reversed along every axis."""
    call, values = FilterCall(input, output, cval), _weights(weights)
    windows = call.windows_of(call.axes(axes), values.shape, origin, mode, "weights")
    return _weighted(call, [each._replace(before=each.size - 1 - each.before) for each in windows], np.flip(values))


def gaussian_filter1d(
    input: ArrayLike,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Array:
    """Filters an axis with a Gaussian, or its derivative of some `order`, out to `radius` or `truncate` sigmas."""
    return filtered(_gaussian_line, input, output, cval, axis, sigma, order, mode, radius, truncate)


def gaussian_filter(
    input: ArrayLike,
    sigma: PerAxis[float],
    order: PerAxis[int] = 0,
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: PerAxis[int | None] = None,
    axes: Axes = None,
) -> Array:
    """Applies `gaussian_filter1d` along each axis whose sigma is not 0.

    >>> gaussian_filter([0.0, 0.0, 1.0, 0.0, 0.0], 0.5).round(3)
    array([0.   , 0.106, 0.787, 0.106, 0.   ])
    """
    return filtered(gaussian_recipe, input, output, cval, axes, sigma, order, mode, radius, truncate)


def uniform_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Array:
    """Returns the mean of each window along one axis. Integer results are truncated."""
    return filtered(FilterCall.line, input, output, cval, "mean", axis, size, origin, mode)


def uniform_filter(
    input: ArrayLike,
    size: PerAxis[int] = 3,
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: float = 0.0,
    origin: PerAxis[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Applies `uniform_filter1d` along each axis."""
    return filtered(FilterCall.box, input, output, cval, "mean", axes, size, origin, mode)


def _weights(weights: ArrayLike) -> NDArray[np.float64]:
    values = unmasked("weights", weights)
    refuse_complex("weights", values.dtype)
    return values.astype(np.float64, copy=False)


def _line_of_weights(weights: ArrayLike) -> NDArray[np.float64]:
    values = _weights(weights)
    if values.ndim != 1 or not len(values):
        raise RuntimeError(f"no filter weights given: they must have one axis and a tap, but have shape {values.shape}")
    return values


def _weighted(call: FilterCall, windows: list[AxisWindow], weights: NDArray[np.float64]) -> Array:
    footprint = np.asarray(weights != 0)
    if not footprint.any():
        return call.zeros()
    dims = tuple([each.dim for each in windows])
    return call.run(call.recipe("weighted", windows, [Pass(dims, footprint.tobytes(), weights.tobytes())]))


def gaussian_recipe(
    call: FilterCall,
    axes: Axes,
    sigma: PerAxis[float],
    order: PerAxis[int],
    mode: PerAxis[str],
    radius: PerAxis[int | None],
    truncate: float,
) -> FilterRecipe:
    dims = call.axes(axes)
    rank = len(dims)
    sigmas, orders = per_axis(sigma, rank), per_axis(order, rank)
    modes: list[str] = per_axis(mode, rank)
    options = zip(dims, sigmas, orders, modes, per_axis(radius, rank), strict=True)
    passes = [_gaussian_pass(*each, truncate) for each in options if each[1] > _LEAST_SIGMA]
    return call.recipe("weighted", [window for window, _ in passes], [weights for _, weights in passes])


def _gaussian_line(call: FilterCall, axis: int, *options: *tuple[float, int, str, int | None, float]) -> FilterRecipe:
    window, weights = _gaussian_pass(call.axis(axis), *options)
    return call.recipe("weighted", [window], [weights])


def _gaussian_pass(
    dim: int, sigma: float, order: int, mode: str, radius: int | None, truncate: float
) -> tuple[AxisWindow, Pass]:
    reach = int(truncate * float(sigma) + 0.5) if radius is None else radius
    if not isinstance(reach, numbers.Integral) or reach < 0:
        raise ValueError(f"Radius must be a nonnegative integer, but is {reach!r}")
    if order < 0:
        raise ValueError(f"order must be non-negative, but is {order}")
    window = axis_window(dim, 2 * int(reach) + 1, 0, mode)
    return window, Pass((dim,), values=gaussian_weights(sigma, order, int(reach)))
