"""A call is checked from what its Dask arrays declare, without computing any of them."""

from __future__ import annotations

import math

import dask.array as da
import numpy as np

from slidewin._arrays import ndarrays
from slidewin._arrays.chunked import norms, shuffles, windows
from slidewin._arrays.chunked.blocks import NumPyDType, native
from slidewin._core import Layout
from slidewin._core.memory import dense_strides
from slidewin._ops.base import Function
from slidewin._ops.bordered import Bordered
from slidewin._ops.conv import Conv
from slidewin._ops.norm import Norm
from slidewin._ops.options import ADAPTIVE_AVG_POOL
from slidewin._ops.pool import ADAPTIVE_POOL, Pool
from slidewin._ops.shuffle import Shuffle
from slidewin._ops.statistics import Statistic
from slidewin._ops.unpool import Unpool


def call(
    function: Function, arguments: tuple[object, ...], operands: tuple[da.Array, ...], out: object
) -> da.Array | tuple[da.Array, da.Array]:
    x = operands[0]
    check_known("x", x)
    if out is not None:
        raise TypeError(
            "the result for a Dask array is lazy and cannot be written to out; "
            f"pass the result to dask.array.store (input shape {x.shape})"
        )
    named = zip(function.operands[1:], operands[1:], strict=False)
    others = {name: _as_lazy(name, each, native(x.dtype)) for name, each in named}
    op = function.check([_dense_layout(each) for each in (x, *others.values())], *arguments)
    if isinstance(op, Norm):
        return norms.norm(function.check.__name__, op, x, others)
    if isinstance(op, Shuffle):
        return shuffles.shuffle(function.check.__name__, op, x)
    if isinstance(op, Unpool):
        return windows.unpool(op, x, others["indices"])
    assert isinstance(op, (Pool, Conv, Statistic, Bordered))
    inner = op.inner if isinstance(op, Bordered) else op
    if isinstance(inner, Conv):
        return windows.slide("conv_transpose" if inner.transposed else "conv", op, x, others)
    if function in (ADAPTIVE_POOL, ADAPTIVE_AVG_POOL):
        windows.check_whole_planes(f"adaptive_{inner.reduction}_pool", x, inner.window.dims)
    return windows.slide(f"{inner.reduction}_pool", op, x, others)


def check_known(name: str, array: da.Array) -> None:
    if isinstance(array._meta, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array of shape {array.shape}, whose mask would be lost; "
            f"pass dask.array.ma.filled({name}, ...)"
        )
    ndarrays.as_array(name, array._meta)
    if any(math.isnan(size) for size in array.shape):
        raise ValueError(f"{name} has unknown chunk sizes, in shape {array.shape}; call {name}.compute_chunk_sizes()")


def _as_lazy(name: str, value: object, dtype: NumPyDType) -> da.Array:
    if not isinstance(value, da.Array):
        return da.from_array(ndarrays.as_operand(name, value, dtype), chunks=-1)
    check_known(name, value)
    return value


def _dense_layout(array: da.Array) -> Layout:
    """Returns a stand-in, since only chunks have strides."""
    strides = dense_strides(array.shape, tuple(range(array.ndim)), array.dtype.itemsize)
    return Layout(ndarrays.dtype_name(native(array.dtype)), array.shape, strides)
