"""Pools and their gradients take register tiles for small fixed windows, and loops for the rest."""

from __future__ import annotations

import math

from slidewin._core import FLOATS
from slidewin._cuda import pool_looped, pool_looped_backward, pool_tiled, pool_tiled_backward
from slidewin._cuda.geometry import pool_geometry
from slidewin._cuda.launch import CudaProgram
from slidewin._cuda.tiling import MAX_PHASES, unrolled_taps
from slidewin._graph.step import Step
from slidewin._ops.pool import Pool, PoolGradient

MAX_TILED_SIZE = 9
"""The sources under a tile of a longer window would not fit in a thread's registers."""


def _is_tiled(op: Pool, backward: bool) -> bool:
    window, reduction = op.window, op.definition
    sums_integers = reduction.combine == "sum" and op.dtype not in FLOATS
    if window.adaptive or not reduction.is_plain or reduction.in_float64 or sums_integers:
        return False
    if all(axis.outputs == 1 for axis in window.axes):
        return False
    small = all(axis.size <= MAX_TILED_SIZE and axis.stride <= MAX_PHASES for axis in window.axes)
    return small and math.prod(unrolled_taps(window.axes, backward)) == window.taps


def lower_pool(program: CudaProgram, step: Step[Pool]) -> None:
    op = step.op
    if op.definition.combine == "sum" and op.dtype in ("int64", "uint64"):
        raise TypeError(
            f"x has dtype {op.dtype}, but on CUDA averages take floats and integers of up to 32 bits "
            f"(input shape {op.window.shape})"
        )
    argmax = step.outputs[1] if op.argmax else None
    lower = pool_tiled.lower if _is_tiled(op, backward=False) else pool_looped.lower
    lower(program, op, pool_geometry(op.window, step.inputs, (step.output, argmax)))


def lower_pool_gradient(program: CudaProgram, step: Step[PoolGradient]) -> None:
    pool, reduction = step.op.pool, step.op.pool.definition
    is_average = reduction.is_plain and reduction.combine == "sum" and reduction.divides
    is_norm = pool.reduction in ("l2", "lp")
    if pool.argmax is None and not (is_average or is_norm):
        problem = "has no kernel: it takes an argmax, an average or a p-norm"
        raise ValueError(f"the gradient of a {pool.reduction!r} pool {problem}")
    dy, dx = step.inputs[0], step.output
    argmax = step.inputs[1] if pool.argmax else None
    if _is_tiled(pool, backward=True):
        pool_tiled_backward.lower(program, pool, pool_geometry(pool.window, (dx,), (dy, argmax)))
    else:
        y, x = step.inputs[1:] if is_norm else (None, None)
        pool_looped_backward.lower(program, pool, pool_geometry(pool.window, (dx, x), (dy, argmax, y)))
