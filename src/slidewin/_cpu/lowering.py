"""From an operation to its program."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from slidewin._core.memory import Layout
from slidewin._core.program import Program
from slidewin._cpu import convolution, norms, pooling, shuffling, windows
from slidewin._cpu.filters.lowering import lower_filter
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import host_target
from slidewin._cpu.kernels.copy import lower_copy
from slidewin._ops.base import Operation
from slidewin._ops.bordered import Bordered
from slidewin._ops.conv import Conv, ConvGradient
from slidewin._ops.filter import Filter
from slidewin._ops.norm import Norm, NormGradient
from slidewin._ops.pool import Pool, PoolGradient, Winners
from slidewin._ops.shuffle import Shuffle
from slidewin._ops.unpool import Unpool, UnpoolGradient

LOWERINGS: dict[type[Operation], Callable[..., None]] = {
    Pool: windows.lower_window,
    Bordered: windows.lower_window,
    Filter: lower_filter,
    PoolGradient: pooling.lower_pool_gradient,
    Winners: pooling.lower_winners,
    Unpool: pooling.lower_unpool,
    UnpoolGradient: pooling.lower_unpool_gradient,
    Conv: windows.lower_window,
    ConvGradient: convolution.lower_conv_gradient,
    Norm: norms.lower_norm,
    NormGradient: norms.lower_norm_gradient,
    Shuffle: shuffling.lower_shuffle,
}
"""Each takes a program, the target, the operation, its inputs and its results, and appends launches."""


def lower(op: Operation, inputs: Sequence[Layout], results: Sequence[Layout]) -> Program[KernelPlan]:
    """If the last results of `op` are updates, and have no layouts here, the program copies them into its inputs."""
    program: Program[KernelPlan] = Program(inputs, results)
    if any([0 not in result.shape for result in results]):
        target = host_target()
        updates = [program.temporary(form) for form in op.results()[len(results) :]] if op.updated else []
        LOWERINGS[type(op)](program, target, op, program.inputs, program.results + updates)
        for update, number in zip(updates, op.updated, strict=False):
            lower_copy(program, target, update, program.inputs[number])
    return program
