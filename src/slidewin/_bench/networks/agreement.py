"""Whether a network's outputs agree with eager PyTorch's."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from slidewin._bench.results import WrongResult

TOLERANCE = 1e-3
"""The tolerance is relative to an output's norm, or in a detection to the largest value of each field."""

_MATCHED_SHARE = 0.9  # of detections: a near-tie can change which boxes are suppressed, and which make the cut


class Reference:
    """A reference has eager's outputs for two inputs, so that a stale or overwritten result cannot pass."""

    def __init__(self, model: Callable[[Tensor], object], first: Tensor, last: Tensor) -> None:
        self.model, self.inputs = model, (first, last)
        self.outputs = model(first), model(last)
        if not all(tensor.numel() and tensor.isfinite().all() for tensor in tensors(self.outputs)):
            raise ValueError("nothing can be checked, as eager's output is empty or not finite")
        if not difference(*self.outputs):
            raise ValueError("nothing can be checked, as eager's output hardly depends on the input")

    def check(self, model: Callable[[Tensor], object], how: str) -> None:
        """Raises WrongResult unless the model, compiled as `how` says, gives the same."""
        outputs = [model(x) for x in self.inputs]
        for x, output, expected in zip(self.inputs, outputs, self.outputs, strict=True):
            if (fault := difference(output, expected)) and not self._agrees_in_float64(x, output, expected):
                raise WrongResult(f"{how}, {fault}")

    def _agrees_in_float64(self, x: Tensor, output: object, expected: object) -> bool:
        """On some inputs a network magnifies rounding, and then it may be eager's result that is off."""
        if not (isinstance(self.model, nn.Module) and isinstance(expected, Tensor)):
            return False
        return not difference(output, copy.deepcopy(self.model).double()(x.double()).to(expected.dtype))


def difference(actual: object, expected: object) -> str | None:
    """Returns how two outputs differ, if by more than rounding. `actual` may be a runtime's flat list of arrays."""
    got, wanted = list(tensors(actual)), list(tensors(expected))
    if len(got) != len(wanted):
        return f"there are {len(got)} outputs instead of {len(wanted)}"
    if isinstance(expected, list) and isinstance(expected[0], dict):  # a detector's fields, for each image
        fields = len(expected[0])
        images = [slice(start, start + fields) for start in range(0, len(wanted), fields)]
        faults = (_detection_difference(got[image], wanted[image]) for image in images)
        return next(filter(None, faults), None)
    return next(filter(None, map(_tensor_difference, got, wanted)), None)


def tensors(value: object) -> Iterator[Tensor]:
    """Yields the tensors and arrays in nested dictionaries, lists and tuples, in order."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)
    elif isinstance(value, Tensor | np.ndarray):
        yield torch.as_tensor(value)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm().clamp_min(1e-30))


def _tensor_difference(actual: Tensor, expected: Tensor) -> str | None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"an output is {actual.dtype} {list(actual.shape)} instead of {expected.dtype} {list(expected.shape)}"
    error = relative_error(actual, expected)
    return None if error <= TOLERANCE else f"an output is off by {error:.3g} of its norm"


def _detection_difference(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
    """Nearly every detection on either side must have a twin in box, score and label on the other, in any order."""
    counts = len(actual[0]), len(expected[0])
    twins = torch.ones(counts, dtype=torch.bool)
    for got, wanted in zip(actual, expected, strict=True) if all(counts) else ():
        got, wanted = (field.reshape(len(field), -1).double() for field in (got, wanted))
        twins &= torch.cdist(got, wanted, p=float("inf")) <= TOLERANCE * wanted.abs().max()
        twins &= got.isfinite().all(dim=1, keepdim=True)  # this distance passes over NaN
    matched = int(min(twins.any(dim=0).sum(), twins.any(dim=1).sum()))
    return None if matched >= _MATCHED_SHARE * max(counts) else f"only {matched} of {max(counts)} detections agree"
