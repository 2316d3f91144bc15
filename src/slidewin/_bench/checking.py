"""The right answer to a problem, and how far a result may lie from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slidewin._bench.cases import Case, ConvCase, NormCase, PoolCase
from slidewin._bench.naive import naive
from slidewin._bench.problem import Problem

_EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_KINKS = {"relu": (0,), "relu6": (0, 6), "hardswish": (-3, 3)}


class _Sum(NamedTuple):
    """What each value of a result is, for bounding its rounding error."""

    terms: int
    """0 if values are only moved."""
    least_scale: float = 0.0
    """Matters where a result has so few values that all may happen to be near zero."""


_EXACT = _Sum(0)


class Answer:
    """PyTorch's results for tensors, in float32 or better (a norm's in float64); naive ones in float64 for arrays."""

    def __init__(self, problem: Problem[Case]) -> None:
        self.problem = problem
        self.parts = _as_tuple(_reference(problem))
        self.bounds = [self._bound(part, summed) for part, summed in zip(self.parts, self._sums(), strict=False)]

    def fault(self, result: Any, slack: float = 1) -> str | None:
        """What is wrong with `result`, if anything, when it is allowed `slack` times our own error."""
        parts = _as_tuple(result)
        if len(parts) != len(self.parts):
            return f"gave {len(parts)} results instead of {len(self.parts)}"
        for number, (part, right, bound) in enumerate(zip(parts, self.parts, self.bounds, strict=True)):
            if part.ndim == right.ndim + 1 and part.shape[2] == 1:
                part = part[:, :, 0]  # a 1-D problem was run as 2-D
            if tuple(part.shape) != tuple(right.shape):
                return f"result {number} has shape {tuple(part.shape)} instead of {tuple(right.shape)}"
            with np.errstate(invalid="ignore"):
                error = self._largest_error(part, right)
            if not error <= bound * slack:
                return f"result {number} is off by {error:.3g}, where {bound * slack:.3g} is allowed"
        return None

    def statistics_fault(self, forward: Callable[..., object]) -> str | None:
        """What is wrong, if anything, with the running statistics that one call of `forward` leaves."""
        problem = self.problem
        if not (isinstance(problem.case, NormCase) and problem.statistics):
            return None
        statistics = problem.copy_statistics()
        forward(*problem.operands, **statistics)
        for name, right in _statistics_after_a_call(problem).items():
            error = self._largest_error(statistics[name], right)
            bound = self._bound(
                right, _Sum(problem.case.values_per_statistic, 1.0) if problem.case.training else _EXACT
            )
            if not error <= bound:
                return f"{name} is off by {error:.3g}, where {bound:.3g} is allowed"
        return None

    def _sums(self) -> list[_Sum]:
        """For each part that the result may have: y and its indices, or the gradients of x, the weight and the bias."""
        case = self.problem.case
        per_output = math.prod(case.out_shape) // case.out_shape[1]
        per_weight = per_output
        if isinstance(case, ConvCase):
            taps = math.prod(case.kernel)
            fan_in, fan_out = taps * case.inputs_per_group, taps * case.outputs_per_group
            forward, input_gradient = _Sum(fan_in, fan_in**-0.5), _Sum(fan_out)
            per_weight = case.operation.multiply_adds // math.prod(case.weight_shape)
        elif isinstance(case, PoolCase):
            taps = case.operation.window.taps
            forward = _EXACT if case.reduction in ("max", "min") else _Sum(taps, taps**-0.5)
            input_gradient = _Sum(taps)
        elif isinstance(case, NormCase):
            forward = input_gradient = _Sum(case.values_per_statistic, 1.0)
        else:
            forward = input_gradient = _EXACT
        backward = [input_gradient, _Sum(per_weight, per_weight**0.5), _Sum(per_output, per_output**0.5)]
        parts = {"forward": [forward, _EXACT], "backward": backward, "both": [forward, *backward]}
        return parts[self.problem.direction]

    def _bound(self, right: Any, summed: _Sum) -> float:
        """One rounding to the dtype and a random walk of roundings in the sum, at the scale of the largest value."""
        if not summed.terms:
            return 0.0
        dtype = self.problem.dtype
        scale = max(float(right.max()), -float(right.min()), summed.least_scale)
        summing = _EPSILON["float64" if dtype == "float64" else "float32"] * (16 + 4 * math.sqrt(summed.terms)) * scale
        return summing + (_EPSILON[dtype] * scale if dtype in _EPSILON else 0.5)

    def _largest_error(self, part: Any, right: Any) -> float:
        storage = self.problem.storage
        if isinstance(part, np.ndarray) and not isinstance(right, np.ndarray):
            right = right.numpy()
        if right.ndim > 2:
            part, right = storage.in_memory_order(part), storage.in_memory_order(right)
        errors = [0.0]
        for mine, theirs in _pieces(part, right, 1 << 26 if storage.device == "cuda" else 1 << 19):
            error = float(abs(mine - theirs).max())
            if math.isnan(error):  # equal infinities, as in a window that holds only padding
                error = float(abs(mine - theirs)[mine != theirs].sum())
            errors.append(error)
        return float(np.max(errors))


def _pieces(a: Any, b: Any, most: int) -> Iterator[tuple[Any, Any]]:
    """Matching parts of two arrays, small enough for their difference to stay in cache."""
    row = math.prod(a.shape[1:])
    step = max(1, most // row)
    for start in range(0, len(a), step):
        if row > most:
            yield from _pieces(a[start], b[start], most)
        else:
            yield a[start : start + step], b[start : start + step]


def _reference(problem: Problem[Case]) -> Any:
    if problem.storage.device == "numpy":
        return naive(problem.case, *problem.operands, **_in_float64(problem.statistics))
    return _from_pytorch(problem)


def _statistics_after_a_call(problem: Problem[Case]) -> dict[str, Any]:
    statistics = _in_float64(problem.statistics)
    if problem.storage.device == "numpy":
        naive(problem.case, *problem.operands, **statistics)
    else:
        from slidewin._bench.peers.pytorch import function

        function(problem.case)(*(operand.double() for operand in problem.operands), **statistics)
    return statistics


def _in_float64(statistics: dict[str, Any]) -> dict[str, Any]:
    """Copies, which may be updated."""
    return {
        name: array.astype(np.float64) if isinstance(array, np.ndarray) else array.double().clone()
        for name, array in statistics.items()
    }


def _from_pytorch(problem: Problem[Case]) -> Any:
    import torch

    from slidewin._bench.peers.pytorch import function

    case = problem.case
    wide = torch.float64 if isinstance(case, NormCase) else torch.float32  # its float32 norms lose digits

    def widened(tensor: Any) -> Any:
        return tensor if tensor is None or tensor.dtype in (torch.float64, torch.int64) else tensor.to(wide)

    operands = tuple(map(widened, problem.operands))
    if problem.gradient is not None and case.activation in _KINKS:
        # Rounding decides which side of a kink a sum falls on, so no gradient is sent through those near one.
        sums = function(replace(case, activation=None))(*operands, **_in_float64(problem.statistics))
        for kink in _KINKS[case.activation]:
            problem.gradient.masked_fill_((sums - kink).abs() < 1e-3, 0)
    gradient, statistics = widened(problem.gradient), _in_float64(problem.statistics)
    call = replace(problem, operands=operands, gradient=gradient, statistics=statistics).timed_call
    with torch.backends.cudnn.flags(enabled=False):  # its transforms lose digits
        return call(function(case))()


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple) else (result,)
