"""From a network to one program."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from slidewin._core.memory import Form, contiguous
from slidewin._core.program import Buffer, Program
from slidewin._cpu.convolution import lower_fused_conv, packed_parameters
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target
from slidewin._cpu.kernels.channel_means import lower_channel_means
from slidewin._cpu.kernels.copy import lower_copy
from slidewin._cpu.kernels.layer_norm import lower_layer_norm
from slidewin._cpu.kernels.pointwise import lower_pointwise
from slidewin._cpu.kernels.resample import lower_resample
from slidewin._cpu.loops.pack_once import Transform
from slidewin._cpu.norms import lower_norm
from slidewin._cpu.pooling import lower_pool
from slidewin._network.graph import Copy, LayerNorm, Network, Pointwise, Step
from slidewin._ops.conv import Conv
from slidewin._ops.norm import Norm
from slidewin._ops.pool import Pool, adaptive_pool
from slidewin._ops.resample import Resample


class PackingJob(NamedTuple):
    """A kernel to run once. Its parameters are views of the network's constants, and its result is the last operand."""

    kernel: KernelPlan
    parameters: tuple[Buffer, ...]
    result: Form
    transform: Transform | None


class Lowered:
    """The program's inputs are the network's, less the constants.

    Some of its temporaries must be filled before it runs. `residents` says by number with what: the result of a
    packing, or the constant of that storage.
    """

    def __init__(self, network: Network, target: Target, constants: Container[int]) -> None:
        self._network, self._target, self._constants = network, target, constants
        variables = [storage for storage in network.inputs if storage not in constants]
        layouts = ([network.storages[storage] for storage in each] for each in (variables, network.results))
        self.program: Program[KernelPlan] = Program(*layouts)
        self.residents: dict[int, PackingJob | int] = {}
        self.ends: list[int] = []
        """For each step, the number of launches up to its last."""
        self._numbers = {storage: number for number, storage in enumerate(variables + network.results)}
        for step in network.steps:
            self._lower(step.with_arrays(self._in_program))
            self.ends.append(len(self.program.launches))

    def _in_program(self, array: Buffer) -> Buffer:
        storage = array.number
        if storage not in self._numbers:
            nbytes = self._network.storages[storage].bounds[1]
            self._numbers[storage] = number = self.program.temporary(contiguous("uint8", (nbytes,))).number
            if storage in self._constants:
                self.residents[number] = storage
        return array._replace(number=self._numbers[storage])

    def _lower(self, step: Step) -> None:
        program, target, work, y = self.program, self._target, step.work, step.output
        match work:
            case Conv():
                self._lower_conv(step, work)
            case Pool():
                lower_pool(program, target, work, step.inputs, [y])
            case Norm():
                lower_norm(program, target, work, step.inputs, [y])
            case LayerNorm():
                lower_layer_norm(program, target, work.eps, step.inputs[0], y, step.fusion)
            case Resample():
                lower_resample(program, target, work, step.inputs[0], y, step.fusion)
            case Pointwise():
                lower_pointwise(program, target, step.compute, y, step.fusion)
            case Copy():
                lower_copy(program, target, step.inputs[0], y)
            case _:
                raise AssertionError(f"a pass must first replace {work}")

    def _lower_conv(self, step: Step, op: Conv) -> None:
        is_fixed = all([each.number in self.residents for each in packed_parameters(op, step.inputs, step.fusion)])
        y, pack_once = step.output, self._pack_once if is_fixed else None
        partial_sums = lower_fused_conv(self.program, self._target, op, step.inputs, y, step.fusion, pack_once)
        if step.means is None:
            return
        if partial_sums is not None:
            lower_channel_means(self.program, self._target, partial_sums, step.means, math.prod(y.shape[2:]))
            return
        pool = adaptive_pool([y.layout()], "avg", (1,) * len(op.window.dims))
        lower_pool(self.program, self._target, replace(pool, sizes_vary=op.sizes_vary), [y], [step.means])

    def _pack_once(
        self, kernel: KernelPlan, parameters: Sequence[Buffer], form: Form, transform: Transform | None = None
    ) -> Buffer:
        packed = self.program.temporary(form)
        views_of_constants = [each._replace(number=cast(int, self.residents[each.number])) for each in parameters]
        self.residents[packed.number] = PackingJob(kernel, tuple(views_of_constants), form, transform)
        return packed
