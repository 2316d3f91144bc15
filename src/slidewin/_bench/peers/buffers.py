"""What ONNX Runtime and OpenVINO share: the problems that they take, and the buffers that are bound to them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slidewin._bench.cases import ConvCase, PoolCase, WindowCase
from slidewin._bench.problem import Problem


class Buffers(NamedTuple):
    """NumPy views of a problem. A channels-last model takes and gives (N, *spatial, C), between two transposes."""

    source: NDArray[np.generic]
    target: NDArray[np.generic]
    result: NDArray[np.generic]
    """`target`, indexed (N, C, *spatial)."""
    parameters: list[NDArray[np.generic]]
    to_first: list[int] | None
    to_last: list[int] | None


def buffers(problem: Problem[WindowCase]) -> Buffers | None:
    """None for a problem that these runtimes cannot take as it stands."""
    case, storage = problem.case, problem.storage
    if problem.dtype not in ("float32", "float16") or not _has_operator(case):
        return None
    x, *parameters = map(np.asarray, problem.operands)
    y = np.asarray(problem.result_buffer())
    spatial = range(1, case.rank + 1)
    last = storage.layout == "last"
    to_first = [0, case.rank + 1, *spatial] if last else None
    to_last = [0, *(dim + 1 for dim in spatial), 1] if last else None
    return Buffers(storage.in_memory_order(x), storage.in_memory_order(y), y, parameters, to_first, to_last)


def _has_operator(case: WindowCase) -> bool:
    if isinstance(case, ConvCase):
        return case.channels is None
    assert isinstance(case, PoolCase)
    is_dilated_sum = case.reduction in ("avg", "lp") and max(case.dilation) > 1
    return not (case.op in ("min_pool", "max_unpool") or case.return_indices or is_dilated_sum)


def window_attributes(case: WindowCase) -> tuple[list[int], list[int]]:
    """Kernel and stride, which an adaptive pool has too if its windows are evenly spaced."""
    if not isinstance(case, PoolCase) or case.slides:
        return list(case.kernel), list(case.stride)
    sizes = [axis.size for axis in case.operation.window.axes]
    return sizes, sizes
