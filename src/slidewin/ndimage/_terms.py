"""Results that combine several filters of one input, element by element.

They are made a band at a time, so that the terms stay in the cache. The terms are combined by NumPy's own arithmetic in
the result's type, as in SciPy, so integers wrap round alike.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, cast

import numpy as np

from slidewin._arrays import ndarrays
from slidewin._core import axis_order, reuse
from slidewin._ops.filter import FilterRecipe
from slidewin.ndimage._call import Array, FilterCall

if TYPE_CHECKING:
    import dask.array

Term = Sequence[FilterRecipe]
"""A term is the input after these filters, one after the other."""
Combine = Callable[..., object]
"""It takes the array for the result, and then the terms, which it does not change."""

_BAND_BYTES = 1 << 20
_LEAST_ROWS_PER_HALO = 8


def combined(call: FilterCall, terms: Sequence[Term], combine: Combine) -> Array:
    x, dtype = call.x if call.shape else call.x[None], call.result_type
    combine(np.empty(0, dtype), *[np.empty(0, _type_of(term, call)) for term in terms])  # which may refuse the types
    if call.is_lazy:
        return _lazily(cast("dask.array.Array", x), terms, combine, dtype).reshape(call.shape)
    out = call.out
    is_direct = out is not None and not np.may_share_memory(out, x)
    y = cast(Array, out).reshape(x.shape) if is_direct and call.shape else _new_array(x.shape, dtype)
    dim = axis_order(x.shape, x.strides)[0]
    for band, read in _bands(x, dim, terms):
        inside = (slice(None),) * dim + (slice(band.start - read.start, band.stop - read.start),)
        slab = x[(slice(None),) * dim + (read,)]
        values = [reduce(lambda array, recipe: ndarrays.run_filter(recipe, array), term, slab) for term in terms]
        with np.errstate(all="ignore"):
            combine(y[(slice(None),) * dim + (band,)], *[each[inside] for each in values])
    if out is None:
        return y.reshape(call.shape)
    if not (is_direct and call.shape):
        out[...] = y.reshape(call.shape)
    return out


def _type_of(term: Term, call: FilterCall) -> np.dtype[np.generic]:
    return call.result_type if term and term[-1].result == call.result else call.x.dtype


def _new_array(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    nbytes = int(np.prod(shape)) * dtype.itemsize
    return (
        np.empty(shape, dtype) if nbytes < reuse.REUSED_FROM else np.ndarray(shape, dtype, reuse.allocate_bytes(nbytes))
    )


def _bands(x: Array, dim: int, terms: Sequence[Term]) -> list[tuple[slice, slice]]:
    """Returns each band along a dimension, and what it reads. A false border reaches only what lies between the two."""
    length = x.shape[dim]
    windows = [[each for recipe in term for each in recipe.windows if each.dim == dim] for term in terms]
    if x.nbytes <= _BAND_BYTES or any([each.mode == "wrap" for chain in windows for each in chain]):
        return [(slice(0, length), slice(0, length))]
    halo = max([sum([max(each.before, each.size - 1 - each.before) for each in chain]) for chain in windows])
    count = max(1, length // max(1, _LEAST_ROWS_PER_HALO * 2 * halo, length * _BAND_BYTES // x.nbytes))
    rows = -(-length // count)
    bands = [slice(start, min(start + rows, length)) for start in range(0, length, rows)]
    return [(band, slice(max(0, band.start - halo), min(length, band.stop + halo))) for band in bands]


def _lazily(x: dask.array.Array, terms: Sequence[Term], combine: Combine, dtype: np.dtype[np.generic]) -> Array:
    import dask.array

    from slidewin._arrays.chunked import windows

    if not x.size:
        return cast(Array, x.astype(dtype))
    values = [
        reduce(lambda array, recipe: windows.filtered(recipe.for_shape(x.shape), array), term, x) for term in terms
    ]
    dims, meta = tuple(range(x.ndim)), np.empty((0,) * x.ndim, dtype)
    operands = [part for each in values for part in (each, dims)]
    return cast(Array, dask.array.blockwise(partial(_combine_blocks, combine, dtype), dims, *operands, meta=meta))


def _combine_blocks(combine: Combine, dtype: np.dtype[np.generic], *blocks: Array) -> Array:
    out = np.empty(blocks[0].shape, dtype)
    with np.errstate(all="ignore"):
        combine(out, *blocks)
    return out
