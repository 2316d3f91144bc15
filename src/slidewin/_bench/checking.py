"""The right answer to a trial, and how far a result may lie from it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from slidewin._bench.naive import naive
from slidewin._bench.trial import Array, Trial

_EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_KINKS = {"relu": (0,), "relu6": (0, 6), "hardswish": (-3, 3)}


class _Sum(NamedTuple):
    """Each value of a result is such a sum, which bounds its rounding error."""

    terms: int
    """There are no terms if values are only moved."""
    least_scale: float = 0.0
    """The least scale matters where a result has so few values that all may happen to be near zero."""


_EXACT = _Sum(0)


class Answer:
    """The answer is PyTorch's for tensors, in float32 or better, and the naive one in float64 for NumPy arrays."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        right, self.statistics = _reference(trial)
        self.parts = _as_tuple(right)
        self.bounds = [self._bound(part, summed) for part, summed in zip(self.parts, self._sums(), strict=False)]

    def fault(self, result: Array, slack: float = 1) -> str | None:
        """Returns what is wrong with `result`, if anything, when it is allowed `slack` times our own error."""
        parts = _as_tuple(result)
        if len(parts) != len(self.parts):
            return f"gave {len(parts)} results instead of {len(self.parts)}"
        for number, (part, right, bound) in enumerate(zip(parts, self.parts, self.bounds, strict=True)):
            if fault := self._difference(part, right, bound * slack):
                return f"result {number} {fault}"
        return None

    def statistics_fault(self, forward: Callable[..., object]) -> str | None:
        """Returns what is wrong, if anything, with the running statistics that one call of `forward` leaves."""
        if not self.statistics:
            return None
        case, statistics = self.trial.case, copy.deepcopy(self.trial.statistics)
        forward(*self.trial.operands, **statistics)
        summed = _Sum(case.values_per_statistic, 1.0) if case.training else _EXACT
        for name, right in self.statistics.items():
            if fault := self._difference(statistics[name], right, self._bound(right, summed)):
                return f"{name} {fault}"
        return None

    def _sums(self) -> list[_Sum]:
        """Returns the sums of y and its indices, or of the gradients of x, the weight and the bias."""
        case = self.trial.case
        taps = math.prod(case.window)
        forward = input_gradient = _EXACT
        if case.family == "convolution":
            fan_in = taps * case.in_shape[1] // case.groups
            forward, input_gradient = _Sum(fan_in, fan_in**-0.5), _Sum(taps * case.out // case.groups)
        elif case.family == "pooling":
            forward = _EXACT if case.reduction in ("max", "min") else _Sum(taps, taps**-0.5)
            input_gradient = _Sum(taps)
        elif case.family == "norm":
            forward = input_gradient = _Sum(case.values_per_statistic, 1.0)
        uses = case.uses_per_weight, math.prod(case.out_shape) // case.out_shape[1]
        backward = [input_gradient, *(_Sum(terms, terms**0.5) for terms in uses)]
        return {"forward": [forward, _EXACT], "backward": backward, "both": [forward, *backward]}[self.trial.direction]

    def _bound(self, right: Array, summed: _Sum) -> float:
        """Allows one rounding to the dtype and a random walk of roundings in the sum, at the largest value's scale."""
        if not summed.terms:
            return 0.0
        dtype = self.trial.dtype
        scale = max(float(right.max()), -float(right.min()), summed.least_scale)
        summing = _EPSILON["float64" if dtype == "float64" else "float32"] * (16 + 4 * math.sqrt(summed.terms)) * scale
        return summing + (_EPSILON[dtype] * scale if dtype in _EPSILON else 0.5)

    @np.errstate(invalid="ignore")
    def _difference(self, part: Array, right: Array, bound: float) -> str | None:
        storage = self.trial.storage
        if part.ndim == right.ndim + 1 and part.shape[2] == 1:
            part = part[:, :, 0]  # a 1-D trial was run as 2-D
        if tuple(part.shape) != tuple(right.shape):
            return f"has shape {tuple(part.shape)} instead of {tuple(right.shape)}"
        if isinstance(part, np.ndarray):
            right = np.asarray(right)
        if right.ndim > 2:
            part, right = storage.in_memory_order(part), storage.in_memory_order(right)
        errors = [0.0]
        for mine, theirs in _pieces(part, right, 1 << 26 if storage.device == "cuda" else 1 << 19):
            error = float(abs(mine - theirs).max())
            if math.isnan(error):  # equal infinities, as in a window that holds only padding
                error = float(abs(mine - theirs)[mine != theirs].sum())
            errors.append(error)
        return None if np.max(errors) <= bound else f"is off by {np.max(errors):.3g}, where {bound:.3g} is allowed"


def _pieces(a: Array, b: Array, most: int) -> Iterator[tuple[Array, Array]]:
    """Yields matching parts of two arrays, small enough for their difference to stay in cache."""
    row = math.prod(a.shape[1:])
    step = max(1, most // row)
    for start in range(0, len(a), step):
        if row > most:
            yield from _pieces(a[start], b[start], most)
        else:
            yield a[start : start + step], b[start : start + step]


def _reference(trial: Trial) -> tuple[Array, dict[str, Array]]:
    """Returns the right result, and the running statistics after one call."""
    case, on_arrays = trial.case, trial.storage.device == "numpy"
    in_float64 = on_arrays or case.family == "norm"  # PyTorch's float32 norms lose digits

    def widened(array: Array) -> Array:
        if array is None or str(array.dtype).endswith("64"):
            return array
        return array.astype(np.float64) if on_arrays else array.double() if in_float64 else array.float()

    operands = tuple(map(widened, trial.operands))
    before = {name: widened(array) for name, array in trial.statistics.items()}
    after = copy.deepcopy(before)
    if on_arrays:
        return naive(case, *operands, **after), after
    import torch

    from slidewin._bench.peers.pytorch import function

    has_kinks = trial.gradient is not None and case.activation in _KINKS
    if after or has_kinks:
        sums = function(replace(case, activation=None))(*operands, **after)
    # Rounding decides which side of a kink a sum falls on, so no gradient is sent through those near one.
    for kink in _KINKS[str(case.activation)] if has_kinks else ():
        trial.gradient.masked_fill_((sums - kink).abs() < 1e-3, 0)
    wide = replace(trial, operands=operands, gradient=widened(trial.gradient), statistics=before)
    with torch.backends.cudnn.flags(enabled=False):  # its transforms lose digits
        return wide.timed_call(function(case))(), after


def _as_tuple(result: Array) -> tuple[Array, ...]:
    return tuple(result) if isinstance(result, tuple) else (result,)
