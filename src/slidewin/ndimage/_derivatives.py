"""Edge filters, Laplacians and the magnitude of a gradient."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from slidewin._ops.filter import FilterRecipe, Pass
from slidewin._ops.formulas import Formula, operand, sqrt
from slidewin.ndimage._call import Array, Axes, FilterCall, Output, PerAxis, axis_window, filtered, per_axis
from slidewin.ndimage._linear import gaussian_recipe
from slidewin.ndimage._terms import Term, combined


class GaussianOptions(TypedDict, total=False):
    truncate: float
    radius: PerAxis[int | None]


def sobel(
    input: ArrayLike, axis: int = -1, output: Output = None, mode: PerAxis[str] = "reflect", cval: float = 0.0
) -> Array:
    """Takes the difference of each element's neighbours along an axis, and smooths the others by 1, 2, 1.

    >>> sobel([[0, 1, 4], [0, 1, 4]])
    array([[ 4, 16, 12],
           [ 4, 16, 12]])
    """
    return filtered(_edges, input, output, cval, axis, mode, 2)


def prewitt(
    input: ArrayLike, axis: int = -1, output: Output = None, mode: PerAxis[str] = "reflect", cval: float = 0.0
) -> Array:
    """Does what `sobel` does, but smooths by 1, 1, 1."""
    return filtered(_edges, input, output, cval, axis, mode, 1)


def laplace(
    input: ArrayLike, output: Output = None, mode: PerAxis[str] = "reflect", cval: float = 0.0, *, axes: Axes = None
) -> Array:
    """Returns the sum of the second differences along the axes.

    >>> laplace([0, 0, 1, 0, 0])
    array([ 0,  1, -2,  1,  0])
    """
    call, weights = FilterCall(input, output, cval), _weights(1, -2, 1)
    terms = [[call.line("weighted", dim, 3, 0, border, weights)] for dim, border in _with_modes(call, axes, mode)]
    return _over_axes(call, terms, _add_up)


def gaussian_laplace(
    input: ArrayLike,
    sigma: PerAxis[float],
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: float = 0.0,
    *,
    axes: Axes = None,
    **kwargs: Unpack[GaussianOptions],
) -> Array:
    """Returns the sum of a Gaussian's second derivatives. It takes the `truncate` and `radius` of `gaussian_filter`."""
    call = FilterCall(input, output, cval)
    dims, sigmas = call.axes(axes), [0.0] * len(call.shape)
    for dim, each in zip(dims if len(dims) < len(sigmas) else sorted(dims), per_axis(sigma, len(dims)), strict=True):
        sigmas[dim] = each
    return _over_axes(call, _gaussian_derivatives(call, 2, sigmas, mode, dims, **kwargs), _add_up)


def gaussian_gradient_magnitude(
    input: ArrayLike,
    sigma: PerAxis[float],
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: float = 0.0,
    *,
    axes: Axes = None,
    **kwargs: Unpack[GaussianOptions],
) -> Array:
    """Returns the length of the vector of a Gaussian's first derivatives. As in SciPy, all axes are smoothed."""
    call = FilterCall(input, output, cval)
    return _over_axes(call, _gaussian_derivatives(call, 1, sigma, mode, axes, **kwargs), _take_length)


def _weights(*weights: float) -> bytes:
    return np.array(weights, np.float64).tobytes()


def _with_modes(call: FilterCall, axes: Axes, mode: PerAxis[str]) -> Iterator[tuple[int, str]]:
    dims = call.axes(axes)
    modes: list[str] = per_axis(mode, len(dims))
    return zip(dims, modes, strict=True)


def _edges(call: FilterCall, axis: int, mode: PerAxis[str], middle: int) -> FilterRecipe:
    along, windows = call.axis(axis), [axis_window(dim, 3, 0, border) for dim, border in _with_modes(call, None, mode)]
    smoothing = [Pass((each.dim,), values=_weights(1, middle, 1)) for each in windows if each.dim != along]
    return call.recipe("weighted", windows, [Pass((along,), values=_weights(-1, 0, 1)), *smoothing])


def _gaussian_derivatives(
    call: FilterCall,
    order: int,
    sigma: PerAxis[float],
    mode: PerAxis[str],
    axes: Axes,
    *,
    truncate: float = 4.0,
    radius: PerAxis[int | None] = None,
) -> list[Term]:
    """An axis's mode holds for all the passes of its own term."""
    rank = len(call.shape)
    sigmas, radii = per_axis(sigma, rank), per_axis(radius, rank)
    return [
        [gaussian_recipe(call, None, sigmas, [order * (each == dim) for each in range(rank)], border, radii, truncate)]
        for dim, border in _with_modes(call, axes, mode)
    ]


def _over_axes(call: FilterCall, terms: Sequence[Term], combine: Callable[[list[Formula]], Formula]) -> Array:
    """Without an axis, SciPy copies the input."""
    if not terms:
        return call.run(call.recipe("max", [], []))
    return combined(call, terms, combine(list(map(operand, range(len(terms))))))


def _add_up(terms: list[Formula]) -> Formula:
    return reduce(operator.add, terms)


def _take_length(terms: list[Formula]) -> Formula:
    return sqrt(_add_up([term * term for term in terms]))
