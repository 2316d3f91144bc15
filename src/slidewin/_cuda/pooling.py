"""Which kernel pools: register tiles for small fixed windows, and loops for the rest."""

from __future__ import annotations

import math
from functools import lru_cache

import torch

from slidewin._core.dtypes import FLOATS
from slidewin._core.operations import Pool
from slidewin._cuda import pool_looped, pool_looped_backward, pool_tiled, pool_tiled_backward
from slidewin._cuda.frame import pool_frame
from slidewin._cuda.launch import Launch, Operand, describe, describe_optional
from slidewin._cuda.tiling import MAX_PHASES, unrolled_taps

MAX_TILED_SIZE = 9


def _is_tiled(op: Pool, backward: bool) -> bool:
    window = op.window
    if window.adaptive or op.reduction == "lp" or (op.reduction == "avg" and op.dtype not in FLOATS):
        return False
    if all(axis.outputs == 1 for axis in window.axes):
        return False
    small = all(axis.size <= MAX_TILED_SIZE and axis.stride <= MAX_PHASES for axis in window.axes)
    return small and math.prod(unrolled_taps(window.axes, backward)) == window.taps


@lru_cache(maxsize=1024)
def plan(op: Pool, x: Operand, y: Operand, marks: Operand | None) -> Launch | pool_looped.Plan:
    if op.reduction == "avg" and op.dtype in ("int64", "uint64"):
        raise TypeError(
            f"x has dtype {op.dtype}, but on CUDA averages take floats and integers of up to 32 bits "
            f"(input shape {op.window.shape})"
        )
    frame = pool_frame(op.window, [x], [y, marks])
    return pool_tiled.plan(op, frame) if _is_tiled(op, backward=False) else pool_looped.plan(op, frame)


@lru_cache(maxsize=1024)
def plan_backward(op: Pool, dy: Operand, marks: Operand | None, dx: Operand) -> Launch:
    kernel = pool_tiled_backward if _is_tiled(op, backward=True) else pool_looped_backward
    return kernel.plan(op, pool_frame(op.window, [dx], [dy, marks]))


def pool(op: Pool, x: torch.Tensor, y: torch.Tensor, marks: torch.Tensor | None) -> None:
    """Reduce `x` into `y`, and mark where each extreme came from."""
    plan(op, describe(x), describe(y), describe_optional(marks))(x, y, marks)


def pool_backward(op: Pool, dy: torch.Tensor, marks: torch.Tensor | None, dx: torch.Tensor) -> None:
    """The input's gradient: of max or min from `marks`, or of an average."""
    plan_backward(op, describe(dy), describe_optional(marks), describe(dx))(dy, marks, dx)
