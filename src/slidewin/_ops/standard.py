"""The pieces from which operations build their forms in standard operators. Importing this imports PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from slidewin._core import Axis, Shape, Window
from slidewin._core.borders import Mode, sources
from slidewin._core.window import Integers, counting
from slidewin._ops import formulas

_SKIPPED = 2**61
"""This is added to the index of an element that must lose ties."""
_SQUARES_UNIT = 2.0**600
"""Scaled by this, a float64 whose square overflows or underflows has one that does neither."""


def gradients_of(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], needed: Sequence[bool], dy: Tensor
) -> list[Tensor | None]:
    """Returns the `needed` gradients of `function(*inputs)`, themselves differentiable if gradients are enabled."""
    create_graph = torch.is_grad_enabled()

    def of_wanted(*wanted: Tensor) -> Tensor:
        given = iter(wanted)
        return function(*[next(given) if need else tensor for tensor, need in zip(inputs, needed, strict=True)])

    with torch.enable_grad():
        # One input may be computed from another. Aliases keep that path out of these partial derivatives.
        aliases = [_alias(tensor) for tensor in compress(inputs, needed)]
        if (y := of_wanted(*aliases)).requires_grad:
            found = iter(torch.autograd.grad(y, aliases, dy, create_graph=create_graph))
        else:  # a transform of `torch.func` hides the history of tensors from outside it
            found = iter(torch.func.vjp(of_wanted, *aliases)[1](dy, create_graph=create_graph))
    return [next(found) if need else None for need in needed]


def _alias(tensor: Tensor) -> Tensor:
    """A tensor that a kernel has made in the backward pass has no history."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool:
        return False, True
    return (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def in_order(x: Tensor, order: Shape) -> Tensor:
    """Returns `x` with its axes in `order` in memory."""
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


# Formulas


def _power(x: Tensor, exponent: float) -> Tensor:
    """Returns a power whose derivatives at zero are zero."""
    is_zero = x == 0
    return x.masked_fill(is_zero, 1).pow(exponent).masked_fill(is_zero, 0)


def root(x: Tensor) -> Tensor:
    return _power(x, 0.5)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "where": torch.where,
    "at_least": torch.clamp_min,
    "at_most": torch.clamp_max,
    "multiply_add": lambda a, b, c: a * b + c,
    "exp": torch.exp,
    "sqrt": root,
    "power": _power,
    "normal_cdf": torch.special.ndtr,
}


def evaluate(formula: formulas.Formula, **variables: Tensor | float) -> Tensor:
    return formulas.evaluate(formula, _FUNCTIONS, **variables)


# Windows


def each_axis(window: Window) -> list[tuple[int, Axis, Integers]]:
    """Returns each dimension with its axis, in concrete sizes, and its outputs. The innermost comes first."""
    axes = [Axis._make(map(int, axis)) for axis in window.axes]
    return [(dim, axis, counting(axis.outputs)) for dim, axis in zip(window.dims, axes, strict=True)][::-1]


def along(table: NDArray[np.generic], dim: int, like: Tensor) -> Tensor:
    """Returns a table as a tensor that broadcasts against `like`, its first axis at `dim`."""
    return torch.tensor(table.reshape(table.shape + (1,) * (like.ndim - dim - table.ndim)), device=like.device)


def pad(window: Window, mode: Mode, constant: float, x: Tensor) -> Tensor:
    for dim, axis, _ in each_axis(window):
        indices = sources(counting(-axis.before, axis.length + axis.after), axis.length, mode)
        if mode == "constant":  # which then has the last index
            filler = torch.tensor(constant, dtype=x.dtype, device=x.device).expand(
                *x.shape[:dim], 1, *x.shape[dim + 1 :]
            )
            x, indices = torch.cat([x, filler], dim), indices % (axis.length + 1)
        x = x.index_select(dim, torch.tensor(indices, device=x.device))
    return x


def _patches(x: Tensor, dim: int, axis: Axis, outputs: Integers) -> Tensor:
    """Splits `dim` into outputs and taps. Each window's real taps come first, and the last one repeats."""
    first, count = axis.real_taps(outputs)
    taps = first[:, None] + np.minimum(counting(max(1, count.max())), count[:, None] - 1)
    positions = (axis.starts(outputs)[:, None] + taps * axis.dilation).clip(0, axis.length - 1)
    picked = x.index_select(dim, torch.tensor(positions.ravel(), device=x.device))
    return picked.reshape(*x.shape[:dim], *positions.shape, *x.shape[dim + 1 :])  # batched gradients lack `unflatten`


def _zero_padded_patches(x: Tensor, dim: int, axis: Axis, outputs: Integers) -> Tensor:
    """Returns what `_patches` does, with zeros after each window's real taps."""
    patches, count = _patches(x, dim, axis, outputs), axis.real_taps(outputs)[1]
    is_real = counting(max(1, count.max())) < count[:, None]
    return patches if is_real.all() else torch.where(along(is_real, dim, patches), patches, 0)


def all_taps(window: Window, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each window's taps along one more axis, the last, and which of them lie inside the input."""
    is_real = x.new_ones([size if dim in window.dims else 1 for dim, size in enumerate(x.shape)], dtype=torch.bool)
    for dim, axis in zip(window.dims, window.axes, strict=True):
        x, is_real = _unfolded(x, dim, axis), _unfolded(is_real, dim, axis)
    return x.flatten(len(window.shape)), is_real.flatten(len(window.shape))


def _unfolded(x: Tensor, dim: int, axis: Axis) -> Tensor:
    """Adds a last axis of taps, with zeros for the padding. The length may be symbolic."""
    padded = functional.pad(x, [*[0, 0] * (x.ndim - 1 - dim), axis.before, axis.overhang]).narrow(dim, 0, axis.span)
    starts, taps = (torch.arange(count, device=x.device) for count in (axis.outputs, axis.size))
    picked = padded.index_select(dim, (starts[:, None] * axis.stride + taps * axis.dilation).flatten())
    return picked.reshape(*x.shape[:dim], axis.outputs, axis.size, *x.shape[dim + 1 :]).movedim(dim + 1, -1)


def window_sums(window: Window, x: Tensor) -> Tensor:
    for dim, axis, outputs in each_axis(window):
        x = _zero_padded_patches(x, dim, axis, outputs).sum(dim + 1)
    return x


def window_sums_in_range(window: Window, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the sums of a float64 `x`, and the unit of each: 1, or a power of two if the plain sum is not finite."""
    unit = 2.0 ** math.prod([axis.size for _, axis, _ in each_axis(window)]).bit_length()
    plain, scaled = window_sums(window, x), window_sums(window, x / unit)
    is_finite = plain.isfinite()
    return torch.where(is_finite, plain, scaled), torch.where(is_finite, 1, plain.new_full((), unit))


def euclidean_norms(window: Window, x: Tensor) -> Tensor:
    """Returns the norms in float64, which holds the square of any narrower float.

    Squares of float64 are summed at three scales, and each window takes the one that keeps its sum in range. Unlike
    `window_norms`, this gives a row of zeros its second derivative.
    """
    if x.dtype != torch.float64:
        return _power(window_sums(window, x.double().square()), 0.5)
    total = window_sums(window, x * x)  # the gradient of `square` doubles x, which may overflow
    is_huge, is_tiny = total == math.inf, total < 1 / _SQUARES_UNIT
    of_huge = window_sums(window, (x / _SQUARES_UNIT).square())
    of_tiny = window_sums(window, (x.clamp(-1, 1) * _SQUARES_UNIT).square())
    root = _power(torch.where(is_huge, of_huge, torch.where(is_tiny, of_tiny, total)), 0.5)
    return torch.where(is_huge, root * _SQUARES_UNIT, torch.where(is_tiny, root / _SQUARES_UNIT, root))


def window_norms(window: Window, x: Tensor, p: float) -> Tensor:
    """Takes the p-norms one axis after another. Each patch is divided by its largest magnitude, so no power tops 1."""
    x = x.abs()
    for dim, axis, outputs in each_axis(window):
        patches = _zero_padded_patches(x, dim, axis, outputs)
        largest = patches.detach().amax(dim + 1)
        unit = torch.where((largest > 0) & (largest < math.inf), largest, 1)
        x = _power(_power(patches / unit.unsqueeze(dim + 1), p).sum(dim + 1), 1 / p) * unit
    return x


def window_argmax(window: Window, x: Tensor, largest: bool, is_value: Tensor | None = None) -> Tensor:
    """Returns the index of each window's last NaN or else its first extreme, or -1 for a window wholly in padding.

    Elements where `is_value` is false lose to all others. A window of such alone gives the index of one of them.
    """
    if x.dtype == torch.uint64:
        x = x.to(torch.int64) ^ -(2**63)  # PyTorch cannot order wide unsigned integers; this keeps their order
    elif not x.is_floating_point():
        x = x.to(torch.int64)
    indices = flat_positions(x, window.dims)
    if is_value is not None:
        lowest, highest = limits(x.dtype)
        x = x.where(is_value, lowest if largest else highest)
        indices = indices + ~is_value * _SKIPPED
    for dim, axis, outputs in each_axis(window):
        patches, candidates = _patches(x, dim, axis, outputs), _patches(indices, dim, axis, outputs)
        x = patches.amax(dim + 1) if largest else patches.amin(dim + 1)
        first = torch.where(patches == x.unsqueeze(dim + 1), candidates, 2**62).amin(dim + 1)
        last_nan = torch.where(patches.isnan(), candidates, -1).amax(dim + 1)
        indices = torch.where(last_nan >= 0, last_nan, first)
    for dim, axis, outputs in each_axis(window):
        indices = torch.where(along(axis.real_taps(outputs)[1] > 0, dim, indices), indices, -1)
    return indices if is_value is None else torch.where(indices >= _SKIPPED, indices - _SKIPPED, indices)


def integer_means(window: Window, x: Tensor, divisor: Tensor | int, result: torch.dtype) -> Tensor:
    """Divides each window's exact sum, which is held as two digits in base 2^32, by long division."""
    base, wide = 2**32, x.to(torch.int64)
    high, low = wide >> 32, wide & (base - 1)
    if x.dtype == torch.uint64:  # whose top bit is no sign
        high = high & (base - 1)
    high, low = window_sums(window, high), window_sums(window, low)
    divisor = divisor + torch.zeros_like(low)
    high, low, divisor = high * divisor.sign(), low * divisor.sign(), divisor.abs().clamp_min(1)
    high, low = high + (low >> 32), low & (base - 1)
    high, low = high // divisor, high % divisor * base + low
    low, remainder = low // divisor, low % divisor
    low = low + (2 * remainder + (low & 1) > divisor)  # to nearest, ties to even
    high, low = high + (low >> 32), low & (base - 1)
    mean = high * base + low
    for limit, sign in zip(limits(result), (-1, 1), strict=True):  # saturate
        excess = torch.where(high == limit // base, low - limit % base, high - limit // base)
        mean = mean.masked_fill(excess * sign > 0, limit if limit < 2**63 else -1)
    return mean.to(result)


# Planes


def take(x: Tensor, dims: Shape, indices: Tensor, missing: float) -> Tensor:
    """Returns the elements of each plane at flat `indices`, with `missing` for -1."""
    planes, flat = flat_planes(x, dims), flat_planes(indices, dims)
    if planes.shape[-1] == 0:
        planes = functional.pad(planes, (0, 1))
    fill = planes.new_full((), missing)
    if x.dtype in (torch.uint16, torch.uint32, torch.uint64):  # not every version can gather these
        planes, fill = planes.to(torch.int64), fill.to(torch.int64)
    taken = torch.where(flat < 0, fill, planes.gather(-1, flat.clamp_min(0))).to(x.dtype)
    return unflattened(taken, dims, [indices.shape[dim] for dim in dims])


def flat_positions(x: Tensor, dims: Shape) -> Tensor:
    """Returns each element's index in its plane, broadcast over the other axes."""
    shape = [size if dim in dims else 1 for dim, size in enumerate(x.shape)]
    return torch.arange(math.prod(shape), device=x.device).view(shape)


def flat_planes(x: Tensor, dims: Shape) -> Tensor:
    """Returns `x` with `dims` moved to the end and merged."""
    outer = [dim for dim in range(x.ndim) if dim not in dims]
    return x.permute(*outer, *dims).reshape(*[x.shape[dim] for dim in outer], math.prod([x.shape[dim] for dim in dims]))


def unflattened(planes: Tensor, dims: Shape, sizes: Sequence[int]) -> Tensor:
    x = planes.reshape(*planes.shape[:-1], *sizes)
    order = [dim for dim in range(x.ndim) if dim not in dims] + list(dims)
    return x.permute([order.index(dim) for dim in range(x.ndim)])
