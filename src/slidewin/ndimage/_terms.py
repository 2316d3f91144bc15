"""Results that are a formula of several filters of one input, element by element.

Where the terms can share a staged tile, they are one filter. Others are made a band at a time, so that they stay in the
cache. As in SciPy, the formula has NumPy's arithmetic in the terms' own types, so integers wrap round.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, cast

import numpy as np

from slidewin._arrays import ndarrays
from slidewin._core import ITEMSIZE, DType, axis_order, borders, ceil_div, reuse
from slidewin._core.dtypes import INTEGERS
from slidewin._core.segments import segment_of
from slidewin._ops.elementary import Combination
from slidewin._ops.filter import AxisWindow, Filter, FilterRecipe, Terms
from slidewin._ops.formulas import Formula, evaluate
from slidewin._runtime.threads import own_team, single_threaded
from slidewin.ndimage._call import Array, FilterCall

if TYPE_CHECKING:
    import dask.array

Term = Sequence[FilterRecipe]
"""A term is the input after these filters, one after the other."""

_BAND_BYTES = 1 << 20
"""A band holds about so many bytes of the input for each thread."""
_LEAST_ROWS_PER_HALO = 4
_MOST_SHARED_ROWS, _MOST_SHARED_TAPS = 128, 1 << 14
"""A window that spans more rows of memory, or has more taps, needs several launches, or its tiles are mostly halo."""
_MOST_PIXEL_CHANNELS = 4
"""In estimating the rows that a window spans, an axis of up to this size is taken for the channels of a pixel."""


def combined(call: FilterCall, terms: Sequence[Term], formula: Formula) -> Array:
    """The formula's operands are the terms."""
    if recipe := _as_one_filter(call, terms, formula):
        return call.run(recipe)
    x, dtype = call.x if call.shape else call.x[None], call.result_type
    types = [dtype if term and term[-1].result == call.result else x.dtype for term in terms]
    _in_numpy(formula, np.empty(0, dtype), *[np.empty(0, each) for each in types])  # which may refuse the types
    if call.is_lazy:
        return _lazily(cast("dask.array.Array", x), terms, formula, dtype).reshape(call.shape)
    out = None if call.out is None else np.atleast_1d(call.out)
    y = _new_array(x, dtype) if out is None or np.may_share_memory(out, x) else out
    if len(bands := _bands(x, terms)) <= 1:
        _combine(formula, y, *[reduce(lambda x, recipe: ndarrays.run_filter(recipe, x), term, x) for term in terms])
    else:
        filters = [[recipe.for_shape(x.shape) for recipe in term] for term in terms]
        for band in bands:
            _combine(formula, y[band.start : band.stop], *[_rows_of(term, x, band) for term in filters])
    if out is not None and y is not out:
        out[...] = y
    return y.reshape(call.shape) if call.out is None else call.out


def _as_one_filter(call: FilterCall, terms: Sequence[Term], formula: Formula) -> FilterRecipe | None:
    """Returns None unless the terms find the same borders, which no pass changes, and float64 holds their values."""
    if not all([len(term) == 1 and term[0].kind == "weighted" and term[0].passes for term in terms]):
        return None
    recipes = [recipe for (recipe,) in terms]
    assert len({len(recipe.passes) for recipe in recipes}) == 1
    windows = sorted({window for recipe in recipes for window in recipe.windows})
    has_same_borders = len({window.dim for window in windows}) == len(windows)
    keeps_borders = call.cval == 0 or all([window.mode != "constant" for window in windows])
    is_held = call.result not in INTEGERS or (call.dtype == call.result and ITEMSIZE[call.result] <= 4)
    fits = _fit_one_tile(call, windows)
    if not (has_same_borders and keeps_borders and is_held and fits and _suits_kernels(formula, call.result)):
        return None
    passes = [each for recipe in recipes for each in recipe.passes]
    return call.recipe("weighted", windows, passes)._replace(terms=Terms(formula, len(terms)))


def _fit_one_tile(call: FilterCall, windows: Sequence[AxisWindow]) -> bool:
    order = range(len(call.shape)) if call.is_lazy else axis_order(call.shape, call.x.strides)
    along_rows = [dim for dim in order if call.shape[dim] > _MOST_PIXEL_CHANNELS][-1:]
    rows = math.prod([window.size for window in windows if window.dim not in along_rows])
    return rows <= _MOST_SHARED_ROWS and math.prod([window.size for window in windows]) <= _MOST_SHARED_TAPS


def _suits_kernels(formula: Formula, dtype: DType) -> bool:
    """Returns whether kernels have NumPy's arithmetic, which leaves out short floats and the roots of integers."""
    return dtype in ("float32", "float64") or (dtype in INTEGERS and formula.name != "sqrt")


def _new_array(like: Array, dtype: np.dtype[np.generic]) -> Array:
    nbytes = like.size * dtype.itemsize
    return np.ndarray(like.shape, dtype, reuse.allocate_bytes(nbytes) if nbytes >= reuse.REUSED_FROM else None)


def _bands(x: Array, terms: Sequence[Term]) -> list[range]:
    """Cuts the first axis, which is the outermost in a new result."""
    halo = max([sum([each.size - 1 for recipe in term for each in recipe.windows if each.dim == 0]) for term in terms])
    least = max(1, _LEAST_ROWS_PER_HALO * halo, len(x) * _BAND_BYTES * own_team().size // max(1, x.nbytes))
    rows = max(1, ceil_div(len(x), max(1, len(x) // least)))
    return [range(start, min(start + rows, len(x))) for start in range(0, len(x), rows)]


def _rows_of(filters: Sequence[Filter], x: Array, rows: range) -> Array:
    """Returns these rows of x after the filters. Each filter gives only the rows that the next one reads."""
    if not filters:
        return x[rows.start : rows.stop]
    *earlier, last = filters
    whole, _, border, *_ = last.dependence(0)
    segment = segment_of(whole, rows.start, rows.stop)
    first, axis = borders.with_repeated(segment, len(x), border) if border else segment
    return ndarrays.run(last.resized(0, axis), _rows_of(earlier, x, range(first, first + axis.length)))[0]


def _combine(formula: Formula, out: Array, *terms: Array) -> None:
    dtype = ndarrays.dtype_name(out.dtype)
    if _suits_kernels(formula, dtype) and all([each.dtype == out.dtype for each in terms]):
        ndarrays.run_into(out, Combination(out.shape, dtype, tuple(range(out.ndim)), formula, len(terms)), *terms)
    else:
        _in_numpy(formula, out, *terms)


def _in_numpy(formula: Formula, out: Array, *terms: Array) -> None:
    with np.errstate(all="ignore"):
        value = evaluate(formula, {"sqrt": np.sqrt}, *terms)
        np.copyto(out, value, "unsafe" if formula.name == "sqrt" else "same_kind")


def _lazily(x: dask.array.Array, terms: Sequence[Term], formula: Formula, dtype: np.dtype[np.generic]) -> Array:
    import dask.array

    from slidewin._arrays.chunked import windows

    if not x.size:
        return cast(Array, x.astype(dtype))
    values = [reduce(lambda x, recipe: windows.filtered(recipe.for_shape(x.shape), x), term, x) for term in terms]
    dims, meta = tuple(range(x.ndim)), np.empty((0,) * x.ndim, dtype)
    operands = [part for each in values for part in (each, dims)]
    return cast(Array, dask.array.blockwise(partial(_combine_blocks, formula, dtype), dims, *operands, meta=meta))


def _combine_blocks(formula: Formula, dtype: np.dtype[np.generic], *blocks: Array) -> Array:
    out = np.empty(blocks[0].shape, dtype)
    with single_threaded():
        _combine(formula, out, *[ndarrays.as_array("input", each) for each in blocks])
    return out
