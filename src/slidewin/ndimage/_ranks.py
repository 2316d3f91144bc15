"""The median, percentile and rank filters."""

from __future__ import annotations

import math
import operator
import warnings

import numpy as np
from numpy.typing import ArrayLike

from slidewin._arrays.masks import unmasked
from slidewin._core import FLOATS
from slidewin._ops.arguments import MAX_WINDOW
from slidewin._ops.filter import FilterRecipe, Pass
from slidewin.ndimage._call import Array, Axes, FilterCall, Output, PerAxis, filtered, per_axis
from slidewin.ndimage._extremes import Element, cval_in_input_type, extreme_recipe


def median_filter(
    input: ArrayLike,
    size: PerAxis[int] | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: PerAxis[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Returns the middle element of each window, or of an even number the upper of the two.

    >>> median_filter([3, 1, 9, 1, 5, 2], 3)
    array([3, 3, 1, 5, 2, 2])
    """
    return _ranked(input, output, None, 50, Element(size, footprint, None, mode, cval, origin, axes))


def percentile_filter(
    input: ArrayLike,
    percentile: float,
    size: PerAxis[int] | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: PerAxis[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Returns the element of each window that has this percentage of them below it. A negative one counts from 100."""
    return _ranked(input, output, None, percentile, Element(size, footprint, None, mode, cval, origin, axes))


def rank_filter(
    input: ArrayLike,
    rank: int,
    size: PerAxis[int] | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: PerAxis[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Returns the element of each window that has this index once the window is sorted. -1 is the largest."""
    return _ranked(input, output, operator.index(rank), 0, Element(size, footprint, None, mode, cval, origin, axes))


def _ranked(input: ArrayLike, output: Output, rank: int | None, percentile: float, element: Element) -> Array:
    if element.footprint is None:
        return filtered(_recipe, input, output, element.cval, rank, percentile, *element)
    if element.size is not None:
        warnings.warn("ignoring size because footprint is set", UserWarning, stacklevel=3)
    call = FilterCall(input, output, element.cval)
    return call.run(_recipe(call, rank, percentile, *element))


def _recipe(call: FilterCall, rank: int | None, percentile: float, *fields: object) -> FilterRecipe:
    element = Element._make(fields)
    dims = call.axes(element.axes)
    mask = _mask_of(element, len(dims))
    if mask.ndim != len(dims) or not mask.size:
        raise RuntimeError(f"footprint.ndim ({mask.ndim}) must match len(axes) ({len(dims)}), and no axis be empty")
    taps = int(np.count_nonzero(mask))
    rank = _rank_at(percentile, taps) if rank is None else rank + taps * (rank < 0)
    if not 0 <= rank < taps:
        raise RuntimeError(f"rank not within filter footprint size, which is {taps}")
    if rank in (0, taps - 1):
        return extreme_recipe(call, "max" if rank else "min", _in_order(element, dims, call)._replace(footprint=mask))
    windows = call.windows_of(dims, mask.shape, element.origin, element.mode, "footprint")
    recipe = call.recipe("rank", windows, [Pass(tuple(sorted(dims)), mask.tobytes(), rank=rank)])
    return recipe._replace(constant=repr(_cval(call)))


def _cval(call: FilterCall) -> float:
    """SciPy converts it to the input's type, but for a series of integers to int64."""
    is_widened = len(call.shape) == 1 and call.dtype not in (*FLOATS, "int64", "uint64")
    return int(call.cval) if is_widened and math.isfinite(call.cval) else cval_in_input_type(call)


def _mask_of(element: Element, rank: int) -> Array:
    if element.footprint is not None:
        footprint = unmasked("footprint", element.footprint)
        _check_extent(footprint.shape)
        return footprint != 0
    if element.size is None:
        raise RuntimeError("no footprint or filter size provided")
    sizes = tuple(map(operator.index, per_axis(element.size, rank)))
    _check_extent(sizes)
    return np.ones(sizes, np.bool_)


def _check_extent(sizes: tuple[int, ...]) -> None:
    if math.prod(sizes) > MAX_WINDOW:
        raise ValueError(f"a window of shape {sizes} exceeds the limit of {MAX_WINDOW} elements")


def _rank_at(percentile: float, taps: int) -> int:
    share = percentile + 100.0 if percentile < 0 else percentile
    if share < 0 or share > 100:
        raise RuntimeError(f"invalid percentile: {percentile} is not from -100 to 100")
    return taps - 1 if share == 100 else int(float(taps) * share / 100.0)


def _in_order(element: Element, dims: tuple[int, ...], call: FilterCall) -> Element:
    """A footprint's axes stand for `dims` in ascending order. Only with fewer than all do origins follow `axes`."""
    ascending = sorted(range(len(dims)), key=dims.__getitem__)
    order = ascending if len(dims) < len(call.shape) else range(len(dims))
    origins, modes = per_axis(element.origin, len(dims)), element.mode
    if not isinstance(modes, str):
        listed: list[str] = per_axis(modes, len(dims))
        modes = [listed[number] for number in ascending]
    return element._replace(size=None, mode=modes, origin=[origins[number] for number in order], axes=sorted(dims))
