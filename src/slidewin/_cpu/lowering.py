"""The CPU's table of lowerings, which serves single calls and the steps of networks alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from slidewin._core import Layout
from slidewin._cpu.convolution import lower_conv, lower_conv_gradient, lower_weight_gradient
from slidewin._cpu.dense.attention import lower_attention
from slidewin._cpu.dense.lowering import lower_batched_product
from slidewin._cpu.filters.lowering import lower_filter
from slidewin._cpu.jit import CpuProgram
from slidewin._cpu.rows.bits import lower_bit_morphology
from slidewin._cpu.rows.copy import lower_copy
from slidewin._cpu.rows.layer_norm import lower_layer_norm
from slidewin._cpu.rows.norm.lowering import lower_norm, lower_norm_gradient
from slidewin._cpu.rows.number import lower_fill
from slidewin._cpu.rows.pointwise import lower_pointwise
from slidewin._cpu.rows.resample import lower_resample
from slidewin._cpu.rows.shuffle import lower_shuffle
from slidewin._cpu.rows.softmax import lower_softmax
from slidewin._cpu.rows.sums import lower_sums
from slidewin._cpu.statistics.lowering import lower_rank_filter, lower_statistic
from slidewin._cpu.window.pool.choice import lower_pool_gradient, lower_unpool, lower_unpool_gradient, lower_winners
from slidewin._cpu.window.pool.lowering import lower_pool
from slidewin._graph.step import Fusion, Step
from slidewin._ops.attention import Attention, BatchedProduct
from slidewin._ops.base import Operation
from slidewin._ops.bits import BitMorphology
from slidewin._ops.bordered import Bordered
from slidewin._ops.conv import Conv, ConvGradient, WeightGradient
from slidewin._ops.elementary import Combination, Copy, Fill, Pointwise, Sum
from slidewin._ops.filter import Filter, RankFilter
from slidewin._ops.layer_norm import LayerNorm
from slidewin._ops.norm import Norm, NormGradient
from slidewin._ops.pool import Pool, PoolGradient, Winners
from slidewin._ops.resample import Resample
from slidewin._ops.shuffle import Shuffle
from slidewin._ops.softmax import Softmax
from slidewin._ops.statistics import Statistic
from slidewin._ops.unpool import Unpool, UnpoolGradient
from slidewin._runtime.machine import host_target

LOWERINGS: dict[type[Operation], Callable[[CpuProgram, Step], None]] = {
    Pool: lower_pool,
    PoolGradient: lower_pool_gradient,
    Winners: lower_winners,
    Unpool: lower_unpool,
    UnpoolGradient: lower_unpool_gradient,
    Filter: lower_filter,
    RankFilter: lower_rank_filter,
    Statistic: lower_statistic,
    BitMorphology: lower_bit_morphology,
    Conv: lower_conv,
    ConvGradient: lower_conv_gradient,
    WeightGradient: lower_weight_gradient,
    Bordered: lambda program, step: LOWERINGS[type(step.op.inner)](program, step),
    Norm: lower_norm,
    NormGradient: lower_norm_gradient,
    LayerNorm: lower_layer_norm,
    Softmax: lower_softmax,
    BatchedProduct: lower_batched_product,
    Attention: lower_attention,
    Resample: lower_resample,
    Shuffle: lower_shuffle,
    Fill: lower_fill,
    Copy: lambda program, step: lower_copy(program, step.inputs[0], step.output),
    Pointwise: lambda program, step: lower_pointwise(program, step.compute, step.output, step.fusion),
    Combination: lambda program, step: lower_pointwise(
        program, step.op.dtype, step.output, Fusion(step.op.formula, step.inputs)
    ),
    Sum: lambda program, step: lower_sums(program, step.compute, step.outputs, step.fusion),
}
"""Each function appends a step's launches to a program."""


def lower_step(program: CpuProgram, step: Step) -> None:
    LOWERINGS[type(step.op)](program, step)


def lower(op: Operation, inputs: Sequence[Layout], results: Sequence[Layout], threads: int = 1) -> CpuProgram:
    """Returns the program of a single call, with enough tasks for so many threads.

    If the last results of `op` are updates, and have no layouts here, the program copies them into its inputs.
    """
    program = CpuProgram(host_target().for_threads(threads), inputs, results)
    if any([0 not in result.shape for result in results]):
        updates = [program.temporary(form) for form in op.results()[len(results) :]] if op.updated else []
        lower_step(program, Step(op, tuple(program.inputs), (*program.results, *updates)))
        for update, number in zip(updates, op.updated, strict=False):
            lower_copy(program, update, program.inputs[number])
    return program
