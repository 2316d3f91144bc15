"""CUDA's table of lowerings."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from slidewin._core import Layout
from slidewin._cuda.correlation import lower_conv
from slidewin._cuda.correlation_backward import lower_conv_gradient
from slidewin._cuda.launch import CudaProgram
from slidewin._cuda.pooling import lower_pool, lower_pool_gradient
from slidewin._cuda.schedule import DEFAULT, Schedule
from slidewin._cuda.unpooling import lower_unpool
from slidewin._graph.step import Step
from slidewin._ops.base import Operation
from slidewin._ops.conv import Conv, ConvGradient
from slidewin._ops.pool import Pool, PoolGradient
from slidewin._ops.unpool import Unpool

LOWERINGS: dict[type[Operation], Callable[[CudaProgram, Step], None]] = {
    Pool: lower_pool,
    PoolGradient: lower_pool_gradient,
    Unpool: lower_unpool,
    Conv: lower_conv,
    ConvGradient: lower_conv_gradient,
}
"""Each function appends a step's launches to a program. A convolution must be depthwise, and no step has a fusion."""


def lower(
    op: Operation, inputs: Sequence[Layout], results: Sequence[Layout], schedule: Schedule = DEFAULT
) -> CudaProgram:
    """Returns the program of a single call."""
    program = CudaProgram(inputs, results, schedule)
    if any(0 not in result.shape for result in results):
        LOWERINGS[type(op)](program, Step(op, tuple(program.inputs), tuple(program.results)))
    return program
