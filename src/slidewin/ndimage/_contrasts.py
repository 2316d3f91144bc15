"""Top-hats, and the morphological gradient and Laplacian: differences between erosions, dilations and the input."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from slidewin._core import DType
from slidewin._ops.filter import FilterRecipe
from slidewin._ops.formulas import Formula, operand
from slidewin.ndimage._call import Array, Axes, FilterCall, Output, PerAxis
from slidewin.ndimage._extremes import Element, checked, dilating, eroding, extreme_recipe
from slidewin.ndimage._terms import Term, combined

_A, _B, _C = map(operand, range(3))


def white_tophat(
    input: ArrayLike,
    size: PerAxis[int] | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: float = 0.0,
    origin: PerAxis[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Returns the input less its opening: the bright spots that the window does not fit into.

    >>> white_tophat([5, 5, 9, 5, 5], 3)
    array([0, 0, 4, 0, 0])
    """
    call = FilterCall(input, output, cval)
    element = checked(Element(size, footprint, structure, mode, cval, origin, axes))
    erosion, dilation = _erosion_and_dilation(call, element)
    return combined(call, [[], _chained(erosion, dilation)], _difference(call))


def black_tophat(
    input: ArrayLike,
    size: PerAxis[int] | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: float = 0.0,
    origin: PerAxis[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Returns the closing less the input: the dark spots that the window does not fit into."""
    call = FilterCall(input, output, cval)
    element = checked(Element(size, footprint, structure, mode, cval, origin, axes))
    erosion, dilation = _erosion_and_dilation(call, element)
    return combined(call, [_chained(dilation, erosion), []], _difference(call))


def morphological_gradient(
    input: ArrayLike,
    size: PerAxis[int] | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: float = 0.0,
    origin: PerAxis[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Returns the dilation less the erosion. As in SciPy, an `output` that is no array is ignored."""
    call = FilterCall(input, output if isinstance(output, np.ndarray) else None, cval)
    element = checked(Element(size, footprint, structure, mode, cval, origin, axes))
    erosion, dilation = _erosion_and_dilation(call, element)
    return combined(call, [[_keeping_type(dilation)], [erosion]], _A - _B)


def morphological_laplace(
    input: ArrayLike,
    size: PerAxis[int] | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: float = 0.0,
    origin: PerAxis[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Returns the dilation plus the erosion, less twice the input. An `output` that is no array is ignored."""
    call = FilterCall(input, output if isinstance(output, np.ndarray) else None, cval)
    element = checked(Element(size, footprint, structure, mode, cval, origin, axes))
    erosion, dilation = _erosion_and_dilation(call, element)
    return combined(call, [[_keeping_type(dilation)], [erosion], []], _A + _B - _C - _C)


def _erosion_and_dilation(call: FilterCall, element: Element) -> tuple[FilterRecipe, FilterRecipe]:
    return extreme_recipe(call, "min", eroding(element)), extreme_recipe(call, "max", dilating(element, call))


def _keeping_type(recipe: FilterRecipe) -> FilterRecipe:
    return recipe._replace(result=recipe.dtype)


def _chained(first: FilterRecipe, second: FilterRecipe) -> Term:
    """SciPy's bools are bytes, so between the two filters they can hold the sum of a bool and a height."""
    between: DType = "uint8" if first.dtype == "bool" else first.dtype
    return first._replace(result=between), second._replace(dtype=between)


def _difference(call: FilterCall) -> Formula:
    """Returns the formula that subtracts two terms. The difference of two bools is whether they differ."""
    return (_A < _B) | (_A > _B) if call.dtype == call.result == "bool" else _A - _B
