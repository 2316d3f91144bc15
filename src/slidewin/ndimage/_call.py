"""What all the filters share: SciPy's arguments and its types of error, and the way from them to an operation."""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from slidewin._arrays import ndarrays
from slidewin._arrays.masks import unmasked
from slidewin._core import DType, Shape, cache
from slidewin._core.borders import Mode
from slidewin._core.dtypes import DTYPES
from slidewin._ops.arguments import MAX_WINDOW
from slidewin._ops.filter import AxisWindow, FilterRecipe, Kind, Pass

if TYPE_CHECKING:
    import dask.array

Item = TypeVar("Item")
Array: TypeAlias = NDArray[Any]
"""If the input is a Dask array, so is the result."""
Output: TypeAlias = Array | DTypeLike | None
Axes: TypeAlias = int | Iterable[int] | None
PerAxis: TypeAlias = Item | Iterable[Item]
Reader: TypeAlias = Callable[..., FilterRecipe]

_MODES: dict[str, Mode] = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "grid-wrap": "wrap",
    "constant": "constant",
    "grid-constant": "constant",
}
"""The keys are SciPy's names, and the values NumPy's."""


class _Known(NamedTuple):
    """The cache holds this for the arguments of a call, so that other arrays skip reading them."""

    recipe: FilterRecipe
    nbytes: int


def filtered(read: Reader, input: ArrayLike, output: Output, cval: float, *arguments: object) -> Array:
    """Runs the filter that `read(call, *arguments)` gives. It sees the input's rank and dtype, but not its sizes."""
    key = None
    if type(input) is np.ndarray and output is None:
        key = read, cache.quick_key((cval, *arguments)), input.ndim, input.dtype
        if known := cache.find(key):
            return ndarrays.run_filter(known.recipe, input)
    call = FilterCall(input, output, cval)
    recipe = read(call, *arguments)
    if key and key[1] and key[1] == cache.exact_key((cval, *arguments)) and call.is_plain:
        nbytes = sum([len(each.values or b"") + len(each.footprint or b"") for each in recipe.passes])
        cache.find_or_add(key, lambda: _Known(recipe, nbytes))
    return call.run(recipe)


class FilterCall:
    """A call holds its checked input, `output` and `cval`. Its methods read the other arguments, and run it."""

    def __init__(self, input: ArrayLike, output: Output, cval: float) -> None:
        dask_array = sys.modules.get("dask.array")
        self.is_lazy = dask_array is not None and isinstance(input, dask_array.Array)
        if self.is_lazy:
            from slidewin._arrays.chunked.calls import check_known

            check_known("input", cast("dask.array.Array", input))
            self.x = cast(Array, input)
        else:
            self.x = ndarrays.as_array("input", unmasked("input", input))
        self.shape: Shape = self.x.shape
        self.dtype = _dtype_name("input", self.x.dtype)
        self.out: Array | None = None
        self.result_type = self.x.dtype.newbyteorder("=") if output is None else self._checked_output(output)
        self.result = _dtype_name("output", self.result_type)
        self.cval = _constant(cval)
        self.is_plain = self.x is input and bool(self.shape)
        """Whether kernels can read the input as it was given."""

    def _checked_output(self, output: Output) -> np.dtype[np.generic]:
        if isinstance(output, (type, np.dtype, str)):
            dtype = np.dtype(output)
            if isinstance(output, str) and dtype.kind not in "iufc":
                raise RuntimeError(f"output={output!r} must name a numeric dtype")
            return dtype
        if self.is_lazy:
            raise TypeError("the result for a Dask array is lazy, so output can only be a dtype")
        self.out = unmasked("output", output)
        if self.out.shape != self.shape:
            raise RuntimeError(f"output shape not correct: {self.out.shape}, for an input of shape {self.shape}")
        return self.out.dtype

    def axes(self, axes: Axes) -> Shape:
        if axes is None:
            return tuple(range(len(self.shape)))
        if not (np.isscalar(axes) or isinstance(axes, Iterable)):
            raise ValueError(f"axes must be an integer, an iterable of integers, or None, not {axes!r}")
        dims = tuple(map(self.axis, axes if isinstance(axes, Iterable) else [cast(int, axes)]))
        if len(set(dims)) < len(dims):
            raise ValueError(f"axes must be unique, but are {dims}")
        return dims

    def axis(self, axis: SupportsIndex) -> int:
        dim, rank = operator.index(axis), len(self.shape)
        if not -rank <= dim < rank:
            raise np.exceptions.AxisError(f"axis {dim} is out of range for an input of shape {self.shape}")
        return dim % rank

    def windows_of(
        self, dims: Shape, shape: Shape, origin: PerAxis[int], mode: PerAxis[str], name: str
    ) -> list[AxisWindow]:
        """Returns the windows of an array of taps, whose own axes stand for `dims` in ascending order."""
        if len(shape) != len(dims) or 0 in shape:
            raise RuntimeError(f"{name}.ndim ({len(shape)}) must match len(axes) ({len(dims)}), and no axis be empty")
        if not isinstance(mode, str) and isinstance(mode, Iterable):
            raise RuntimeError(f"A sequence of modes is not supported with {name} that is not separable")
        origins = per_axis(origin, len(dims))
        if len(dims) < len(self.shape):  # only then does SciPy's origin follow the order of `axes`
            origins = [each for _, each in sorted(zip(dims, origins, strict=True))]
        return [axis_window(*each, mode) for each in zip(sorted(dims), shape, origins, strict=True)]

    def box(self, kind: Kind, axes: Axes, size: PerAxis[int], origin: PerAxis[int], mode: PerAxis[str]) -> FilterRecipe:
        """Returns a filter with a pass for each axis along which the size is above 1."""
        dims = self.axes(axes)
        sizes, origins = per_axis(size, len(dims)), per_axis(origin, len(dims))
        modes: list[str] = per_axis(mode, len(dims))
        options = zip(dims, sizes, origins, modes, strict=True)
        windows = [axis_window(dim, int(taps), shift, border) for dim, taps, shift, border in options if taps > 1]
        return self.recipe(kind, windows, [Pass((each.dim,)) for each in windows])

    def line(
        self, kind: Kind, axis: int, size: int, origin: int, mode: str, weights: bytes | None = None
    ) -> FilterRecipe:
        """Returns a filter of one pass, along one axis."""
        window = axis_window(self.axis(axis), size, origin, mode)
        return self.recipe(kind, [window], [Pass((window.dim,), values=weights)])

    def zeros(self) -> Array:
        if self.is_lazy:  # the chunks of Dask's own zeros are read-only views of one element
            broadcast = cast("dask.array.Array", np.zeros_like(self.x, self.result_type))
            return cast(Array, broadcast.map_blocks(np.copy, order="C", dtype=self.result_type))
        if self.out is None:
            return np.zeros(self.shape, self.result_type)
        self.out[...] = 0
        return self.out

    def recipe(self, kind: Kind, windows: Sequence[AxisWindow], passes: Sequence[Pass]) -> FilterRecipe:
        if not self.shape:  # an array without axes has a window of one tap
            windows, passes = [AxisWindow(0, 1, 0, "edge")], [each._replace(dims=(0,)) for each in passes]
        return FilterRecipe(tuple(sorted(windows)), self.dtype, self.result, repr(self.cval), kind, tuple(passes))

    def run(self, recipe: FilterRecipe) -> Array:
        x = self.x if self.shape else self.x[None]
        if self.is_lazy:
            from slidewin._arrays.chunked import windows

            op = recipe.for_shape(x.shape)
            y = cast(Array, windows.filtered(op, cast("dask.array.Array", x))) if x.size else x.astype(op.result)
        elif self.out is None:
            y = ndarrays.run_filter(recipe, x)
        else:
            ndarrays.run_filter(recipe, x, self.out if self.shape else self.out[None])
            return self.out
        return (y if self.shape else y.reshape(())).astype(self.result_type, copy=False)


def _dtype_name(name: str, dtype: np.dtype[np.generic]) -> DType:
    refuse_complex(name, dtype)
    if (known := ndarrays.dtype_name(dtype)) not in DTYPES:
        raise RuntimeError(f"the data type of {name}, {dtype}, is not supported")
    return known


def refuse_complex(name: str, dtype: np.dtype[np.generic]) -> None:
    if dtype.kind == "c":
        raise TypeError(f"{name} is complex, which is not supported; filter the real and the imaginary part")


def _constant(cval: float) -> float:
    if type(cval) is float:
        return cval
    refuse_complex("cval", unmasked("cval", cval).dtype)
    if isinstance(cval, (str, bytes)):
        raise TypeError(f"cval must be a real number, not {cval!r}")
    return int(cval) if isinstance(cval, numbers.Integral) else float(cval)


def per_axis(value: PerAxis[Item], rank: int) -> list[Item]:
    if isinstance(value, (str, int, float)) or not np.iterable(value):
        return [cast(Item, value)] * rank
    items = list(cast(Iterable[Item], value))
    if len(items) != rank:
        raise RuntimeError(f"sequence argument must have length equal to input rank, {rank}, but is {value!r}")
    return items


def axis_window(dim: int, size: int, origin: int, mode: str) -> AxisWindow:
    if size < 1:
        raise RuntimeError(f"incorrect filter size: {size}")
    if size > MAX_WINDOW:
        raise ValueError(f"a filter of size {size} exceeds the limit of {MAX_WINDOW}")
    before = operator.index(size) // 2 + operator.index(origin)
    if not 0 <= before < size:
        raise ValueError(f"invalid origin: {origin} is not from {-(size // 2)} to {(size - 1) // 2}, for size {size}")
    if not isinstance(mode, str) or mode not in _MODES:
        raise RuntimeError(f"boundary mode not supported: {mode!r} is not one of {', '.join(_MODES)}")
    return AxisWindow(dim, int(size), before, _MODES[mode])


def mirrored(origin: int, size: int) -> int:
    """Returns the origin of a window that has been turned round."""
    return -origin - (1 - size % 2)
