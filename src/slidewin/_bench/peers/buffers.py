"""What ONNX Runtime and OpenVINO share: the trials that they take, and the buffers that are bound to them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slidewin._bench.case import Case
from slidewin._bench.trial import Trial


class Buffers(NamedTuple):
    """Buffers are NumPy views of a trial. A channels-last model takes and gives (N, *spatial, C), and transposes."""

    source: NDArray[np.generic]
    target: NDArray[np.generic]
    result: NDArray[np.generic]
    """The result is `target`, indexed (N, C, *spatial)."""
    parameters: list[NDArray[np.generic]]
    to_first: list[int] | None
    to_last: list[int] | None


def buffers(trial: Trial) -> Buffers | None:
    """Returns None for a trial that these runtimes cannot take as it stands."""
    case, storage = trial.case, trial.storage
    if trial.dtype not in ("float32", "float16") or not _has_operator(case):
        return None
    x, *parameters = map(np.asarray, trial.operands)
    y = np.asarray(trial.result_buffer())
    spatial = range(1, case.rank + 1)
    last = storage.layout == "last"
    to_first = [0, case.rank + 1, *spatial] if last else None
    to_last = [0, *(dim + 1 for dim in spatial), 1] if last else None
    return Buffers(storage.in_memory_order(x), storage.in_memory_order(y), y, parameters, to_first, to_last)


def _has_operator(case: Case) -> bool:
    is_dilated_sum = case.reduction in ("avg", "lp") and max(case.dilation) > 1
    return not (case.op in ("min_pool", "max_unpool") or case.return_indices or case.channels or is_dilated_sum)


def is_global(case: Case) -> bool:
    return not case.slides and max(case.kernel) == 1


def is_uneven(case: Case) -> bool:
    """Whether the case is an adaptive pool whose windows are not evenly spaced."""
    return not case.slides and any(length % size for length, size in zip(case.shape[2:], case.kernel, strict=True))


def window_attributes(case: Case) -> tuple[list[int], list[int]]:
    """Returns kernel and stride, which an adaptive pool has too if its windows are evenly spaced."""
    return list(case.window), list(case.stride if case.slides else case.window)
