"""Binary morphology. One plain step is a minimum or maximum filter. Anything more runs on packed bits."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from slidewin._arrays.bits import Morphology, iterated
from slidewin._arrays.masks import unmasked
from slidewin._ops.filter import AxisWindow, Pass
from slidewin._runtime.threads import single_threaded
from slidewin.ndimage._call import Array, Axes, FilterCall, Output, PerAxis, mirrored, per_axis

if TYPE_CHECKING:
    import dask.array


class _Options(NamedTuple):
    structure: ArrayLike | None
    iterations: int
    mask: ArrayLike | None
    border_value: int
    origin: PerAxis[int]
    axes: Axes


def generate_binary_structure(rank: int, connectivity: int) -> Array:
    """Returns the neighbours, in a box of side 3, that differ from the centre along at most `connectivity` axes.

    >>> generate_binary_structure(2, 1).astype(int)
    array([[0, 1, 0],
           [1, 1, 1],
           [0, 1, 0]])
    """
    if rank < 1:
        return np.array(True)
    return cast(Array, (np.indices((3,) * rank) != 1).sum(axis=0) <= max(1, connectivity))


def binary_erosion(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    mask: ArrayLike | None = None,
    output: Output = None,
    border_value: int = 0,
    origin: PerAxis[int] = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Array:
    """Keeps the elements whose window is all true. Only those in `mask` change.

    With `iterations` below 1, it repeats until nothing changes. `brute_force` has no effect.

    >>> binary_erosion([0, 1, 1, 1, 0]).astype(int)
    array([0, 0, 1, 0, 0])
    """
    return _morphed(input, output, _Options(structure, iterations, mask, border_value, origin, axes), grows=False)


def binary_dilation(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    mask: ArrayLike | None = None,
    output: Output = None,
    border_value: int = 0,
    origin: PerAxis[int] = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Array:
    """Sets the elements whose window, turned round, holds a true one. The options are those of `binary_erosion`."""
    return _morphed(input, output, _Options(structure, iterations, mask, border_value, origin, axes), grows=True)


def binary_opening(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    output: Output = None,
    origin: PerAxis[int] = 0,
    mask: ArrayLike | None = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Array:
    """Erodes and then dilates, which removes the objects that the structure does not fit into."""
    options = _Options(structure, iterations, mask, border_value, origin, axes)
    return _morphed(_morphed(input, None, options, grows=False), output, options, grows=True)


def binary_closing(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    output: Output = None,
    origin: PerAxis[int] = 0,
    mask: ArrayLike | None = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Array:
    """Dilates and then erodes, which fills the holes that the structure does not fit into."""
    options = _Options(structure, iterations, mask, border_value, origin, axes)
    return _morphed(_morphed(input, None, options, grows=True), output, options, grows=False)


def _morphed(input: ArrayLike, output: Output, options: _Options, grows: bool) -> Array:
    """As in SciPy, an `output` that is no array is ignored."""
    try:
        iterations = operator.index(options.iterations)
    except TypeError:
        raise TypeError(f"iterations parameter should be an integer, not {options.iterations!r}") from None
    border, output = bool(operator.index(options.border_value)), output if isinstance(output, np.ndarray) else np.bool_
    call = FilterCall(input, output, float(border))
    windows, structure = _windows(call, options, grows)
    mask = None if options.mask is None else _checked_mask(call, options.mask)
    x = call.x if call.dtype == "bool" else call.x != 0
    if iterations == 1 and mask is None and structure.any():
        call, dims = FilterCall(x, output, float(border)), tuple([each.dim for each in windows])
        passes = [Pass((dim,)) for dim in dims] if structure.all() else [Pass(dims, structure.tobytes())]
        return call.run(call.recipe("max" if grows else "min", windows, passes))
    taps = np.zeros((np.count_nonzero(structure), max(1, len(call.shape))), np.int64)
    taps[:, [each.dim for each in windows]] = np.argwhere(structure) - [each.before for each in windows]
    morphology = Morphology(taps, grows, border, iterations)
    if call.is_lazy:
        return _lazily(morphology, cast("dask.array.Array", x), mask)
    y = iterated(morphology, x, mask)
    if call.out is None:
        return y
    call.out[...] = y
    return call.out


def _windows(call: FilterCall, options: _Options, grows: bool) -> tuple[Sequence[AxisWindow], Array]:
    dims = call.axes(options.axes)
    given = generate_binary_structure(len(dims), 1) if options.structure is None else options.structure
    structure, origins = np.asarray(unmasked("structure", given) != 0), per_axis(options.origin, len(dims))
    if structure.ndim != len(dims):
        raise RuntimeError(f"structure and input must have same dimensionality: {structure.ndim} is not {len(dims)}")
    if grows:
        structure, origins = np.flip(structure), list(map(mirrored, origins, structure.shape))
    return call.windows_of(dims, structure.shape, origins, "constant", "structure"), structure


def _checked_mask(call: FilterCall, mask: ArrayLike) -> Array:
    checked = FilterCall(mask if call.is_lazy else unmasked("mask", mask), None, 0.0)
    if checked.shape != call.shape:
        raise RuntimeError(f"mask and input must have equal sizes, but have {checked.shape} and {call.shape}")
    return checked.x if checked.dtype == "bool" else checked.x != 0


def _lazily(morphology: Morphology, x: dask.array.Array, mask: Array | None) -> Array:
    """A block reads as far as all the steps reach. Until nothing changes, that is the whole array."""
    import dask.array

    from slidewin._arrays.chunked.windows import check_whole_planes

    reaches = abs(morphology.taps).max(axis=0, initial=0).tolist()[: x.ndim]
    if morphology.iterations < 1:
        check_whole_planes("morphology until nothing changes", x, tuple(np.flatnonzero(reaches).tolist()))
    depths = [max(0, morphology.iterations) * reach for reach in reaches]
    chunks = x.chunks
    x = x.rechunk({dim: -1 for dim, depth in enumerate(depths) if depth >= x.shape[dim] > 0})
    depth = {dim: each if x.numblocks[dim] > 1 else 0 for dim, each in enumerate(depths)}
    masks = [] if mask is None else [dask.array.asarray(mask).rechunk(x.chunks)]
    run, meta = partial(_on_one_thread, morphology), np.empty((0,) * x.ndim, np.bool_)
    return cast(Array, dask.array.map_overlap(run, x, *masks, depth=depth, boundary="none", meta=meta).rechunk(chunks))


def _on_one_thread(morphology: Morphology, x: Array, mask: Array | None = None) -> Array:
    with single_threaded():
        return iterated(morphology, x, mask)
