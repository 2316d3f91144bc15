"""From an operation to its program."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from slidewin._core import Layout, Program
from slidewin._cuda import correlation, correlation_backward, pooling, unpooling
from slidewin._cuda.launch import KernelCall
from slidewin._ops.base import Operation
from slidewin._ops.conv import Conv, ConvGradient
from slidewin._ops.pool import Pool, PoolGradient
from slidewin._ops.unpool import Unpool

LOWERINGS: dict[type[Operation], Callable[..., None]] = {
    Pool: pooling.lower_pool,
    PoolGradient: pooling.lower_pool_gradient,
    Unpool: unpooling.lower_unpool,
    Conv: correlation.lower_depthwise,
    ConvGradient: correlation_backward.lower_depthwise_gradient,
}
"""Each takes a program, the operation, its inputs and its results, and appends launches."""


def lower(op: Operation, inputs: Sequence[Layout], results: Sequence[Layout]) -> Program[KernelCall]:
    program: Program[KernelCall] = Program(inputs, results)
    if any(0 not in result.shape for result in results):
        LOWERINGS[type(op)](program, op, program.inputs, program.results)
    return program
