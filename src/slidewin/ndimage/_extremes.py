"""The maximum and minimum filters, and grey morphology."""

from __future__ import annotations

import math
import warnings
from typing import Literal, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from slidewin._arrays.masks import unmasked
from slidewin._core import FLOATS
from slidewin._core.dtypes import wrapped
from slidewin._ops.filter import FilterRecipe, Pass
from slidewin.ndimage._call import Array, Axes, FilterCall, Output, PerAxis, filtered, mirrored, per_axis


class Element(NamedTuple):
    """A structuring element is the window as its caller describes it."""

    size: PerAxis[int] | None
    footprint: ArrayLike | None
    structure: ArrayLike | None
    mode: PerAxis[str]
    cval: float
    origin: PerAxis[int]
    axes: Axes


def maximum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Array:
    """Returns the largest element of each window along one axis.

    >>> maximum_filter1d([3, 1, 4, 1, 5, 2], 3)
    array([3, 4, 4, 5, 5, 5])
    """
    return filtered(FilterCall.line, input, output, cval, "max", axis, size, origin, mode)


def minimum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Array:
    """Returns the smallest element of each window along one axis."""
    return filtered(FilterCall.line, input, output, cval, "min", axis, size, origin, mode)


def maximum_filter(
    input: ArrayLike,
    size: PerAxis[int] | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: float = 0.0,
    origin: PerAxis[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Returns the largest element of each window, which is a box of `size` or the true taps of a `footprint`."""
    return _extreme("max", input, output, checked(Element(size, footprint, None, mode, cval, origin, axes)))


def minimum_filter(
    input: ArrayLike,
    size: PerAxis[int] | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: float = 0.0,
    origin: PerAxis[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Returns the smallest element of each window, which is a box of `size` or the true taps of a `footprint`."""
    return _extreme("min", input, output, checked(Element(size, footprint, None, mode, cval, origin, axes)))


def grey_erosion(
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
    """Returns the least, over each window, of its elements less the heights in `structure`."""
    return _eroded(input, output, checked(Element(size, footprint, structure, mode, cval, origin, axes)))


def grey_dilation(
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
    """Returns the greatest, over each window turned round, of its elements plus the heights in `structure`."""
    return _dilated(input, output, checked(Element(size, footprint, structure, mode, cval, origin, axes)))


def grey_opening(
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
    """Erodes and then dilates, which removes bright spots that the window does not fit into."""
    element = checked(Element(size, footprint, structure, mode, cval, origin, axes))
    return _dilated(_eroded(input, None, element), output, element)


def grey_closing(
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
    """Dilates and then erodes, which fills dark spots that the window does not fit into."""
    element = checked(Element(size, footprint, structure, mode, cval, origin, axes))
    return _eroded(_dilated(input, None, element), output, element)


def checked(element: Element) -> Element:
    if element.footprint is None and element.structure is None:
        return element
    if element.size is not None and element.footprint is not None:
        warnings.warn("ignoring size because footprint is set", UserWarning, stacklevel=3)
    footprint = None if element.footprint is None else unmasked("footprint", element.footprint)
    structure = None if element.structure is None else unmasked("structure", element.structure)
    return element._replace(footprint=footprint, structure=structure)


def _check_given(element: Element) -> None:
    if element.size is None and element.footprint is None and element.structure is None:
        raise ValueError("size, footprint, or structure must be specified")


def _eroded(input: ArrayLike, output: Output, element: Element) -> Array:
    return _extreme("min", input, output, eroding(element))


def _dilated(input: ArrayLike, output: Output, element: Element) -> Array:
    return _extreme("max", input, output, dilating(element, FilterCall(input, None, 0.0)))


def eroding(element: Element) -> Element:
    """Returns the window whose minimum is the erosion."""
    _check_given(element)
    return element._replace(structure=None if element.structure is None else -np.asarray(element.structure, np.float64))


def dilating(element: Element, call: FilterCall) -> Element:
    """Returns the window whose maximum is the dilation."""
    _check_given(element)
    footprint, structure = (None if each is None else np.flip(each) for each in (element.footprint, element.structure))
    rank = len(call.axes(element.axes))
    taps = structure if footprint is None else footprint
    sizes: list[int] = per_axis(cast(PerAxis[int], element.size) if taps is None else taps.shape, rank)
    origins = list(map(mirrored, per_axis(element.origin, rank), sizes))
    return element._replace(footprint=footprint, structure=structure, origin=origins)


def _extreme(kind: Literal["max", "min"], input: ArrayLike, output: Output, element: Element) -> Array:
    size, footprint, structure, mode, cval, origin, axes = element
    if footprint is None and structure is None and size is not None:
        return filtered(FilterCall.box, input, output, cval, kind, axes, size, origin, mode)
    call = FilterCall(input, output, cval)
    return call.run(extreme_recipe(call, kind, element))


def extreme_recipe(call: FilterCall, kind: Literal["max", "min"], element: Element) -> FilterRecipe:
    size, footprint, structure, mode, _, origin, axes = element
    if footprint is None and structure is None:
        if size is None:
            raise RuntimeError("no footprint provided: give size or footprint")
        return call.box(kind, axes, size, origin, mode)
    heights = None if structure is None else np.asarray(structure, np.float64)
    mask = np.ones_like(heights, np.bool_) if footprint is None else np.asarray(footprint, np.bool_)
    if not mask.any():
        raise ValueError("All-zero footprint is not supported.")
    if heights is None and mask.all():
        return call.box(kind, axes, mask.shape, origin, mode)
    windows = call.windows_of(call.axes(axes), mask.shape, origin, mode, "footprint")
    if heights is not None and heights.shape != mask.shape:
        raise RuntimeError(f"structure array has incorrect shape: {heights.shape}, beside a footprint of {mask.shape}")
    values = heights.tobytes() if heights is not None and heights.any() else None
    dims = tuple([each.dim for each in windows])
    recipe = call.recipe(kind, windows, [Pass(dims, mask.tobytes(), values)])
    return recipe._replace(constant=repr(cval_in_input_type(call)))


def cval_in_input_type(call: FilterCall) -> float:
    """With a footprint, SciPy first converts `cval` to the type of the input."""
    if call.dtype == "float32":
        with np.errstate(over="ignore"):
            return float(np.float32(call.cval))
    if call.dtype in FLOATS or not math.isfinite(call.cval):
        return call.cval
    return wrapped(int(call.cval), call.dtype)
