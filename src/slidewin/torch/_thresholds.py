"""Which calls are too small to gain. Work is the number of outputs times the taps of a window."""

from __future__ import annotations

import math

from slidewin._core.operations import Conv, Pool

MIN_MAX_POOL_WORK = 4_096
MIN_AVG_POOL_WORK = 16_384
MIN_GLOBAL_AVG_POOL_WORK = 262_144  # PyTorch runs this as `mean`, which is fast
MIN_CONV_WORK = 4_096


def is_too_small(op: Pool | Conv) -> bool:
    return math.prod(op.out_shape) * op.window.taps < _least_work(op)


def _least_work(op: Pool | Conv) -> int:
    if isinstance(op, Conv):
        return MIN_CONV_WORK
    if op.reduction == "max":
        return MIN_MAX_POOL_WORK
    return MIN_GLOBAL_AVG_POOL_WORK if all(axis.outputs == 1 for axis in op.window.axes) else MIN_AVG_POOL_WORK
