"""From a network to one program."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, cast

from slidewin._core.memory import Form, contiguous
from slidewin._core.program import Buffer, Program, Repeat
from slidewin._cpu.convolution import lower_conv_gradient, lower_fused_conv, packed_parameters
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target
from slidewin._cpu.kernels.channel_means import lower_channel_means
from slidewin._cpu.kernels.copy import lower_copy
from slidewin._cpu.kernels.layer_norm import lower_layer_norm
from slidewin._cpu.kernels.mend import lower_mend_of_means
from slidewin._cpu.kernels.number import lower_number
from slidewin._cpu.kernels.pointwise import lower_pointwise
from slidewin._cpu.kernels.resample import lower_resample
from slidewin._cpu.kernels.sums import lower_sums, sum_of_operands
from slidewin._cpu.loops.pack_once import Transform
from slidewin._cpu.norms import lower_norm, lower_norm_gradient
from slidewin._cpu.pooling import lower_pool, lower_pool_gradient
from slidewin._network import parts, views
from slidewin._network.graph import (
    BatchLoop,
    Copy,
    LayerNorm,
    Network,
    Number,
    Pointwise,
    Step,
    Sum,
    Uses,
    arithmetic_for,
)
from slidewin._ops.conv import Conv, ConvGradient
from slidewin._ops.norm import Norm, NormGradient
from slidewin._ops.pool import Pool, PoolGradient, adaptive_pool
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
        self.step_of_launch: list[int] = []
        """For each launch, the place of its step."""
        self._numbers = {storage: number for number, storage in enumerate(variables + network.results)}
        done = 0
        for loop in network.loops:
            self._lower_each(range(done, loop.places.start))
            self._lower_loop(loop)
            done = loop.places.stop
        self._lower_each(range(done, len(network.steps)))

    def _in_program(self, array: Buffer) -> Buffer:
        storage = array.number
        if storage not in self._numbers:
            self._numbers[storage] = number = self._new_temporary(self._network.storages[storage].bounds[1])
            if storage in self._constants:
                self.residents[number] = storage
        return array._replace(number=self._numbers[storage])

    def _new_temporary(self, nbytes: int) -> int:
        """Gives its number."""
        return self.program.temporary(contiguous("uint8", (nbytes,))).number

    def _lower_each(self, places: range) -> None:
        for place in places:
            self._lower(place, self._network.steps[place].with_arrays(self._in_program))

    def _lower_loop(self, loop: BatchLoop) -> None:
        """The first turn is planned. The others repeat its launches, further on in each array."""
        program, steps = self.program, {place: self._network.steps[place] for place in loop.places}
        spans = dict([span for step in steps.values() for span in parts.spans_of(step)])
        first_launch, first_number, advances = len(program.launches), program.array_count, {}
        for storage, span in spans.items():
            users = self._uses.readers[storage] | self._uses.writers[storage]
            if span and self._uses.is_temporary(storage) and users <= steps.keys():
                self._numbers[storage] = self._new_temporary(span // loop.turns)
            else:
                advances[self._in_program(self._network.whole(storage)).number] = span // loop.turns
        totals: dict[int, Step] = {}
        for place, step in steps.items():
            part = parts.first_part(step, loop.turns).with_arrays(self._in_program)
            if parts.accumulates(step):
                part, totals[place] = self._with_slots(part, loop.turns)
                advances |= {slots.number: slots.strides[0] for slots in totals[place].operands}
            self._lower(place, part)
        own = frozenset(range(first_number, program.array_count)).difference(advances, self.residents)
        program.repeats.append(Repeat(range(first_launch, len(program.launches)), loop.turns, advances, own))
        for place, total in totals.items():
            self._lower(place, total)

    def _with_slots(self, part: Step, turns: int) -> tuple[Step, Step]:
        """The step, writing to the first of a slot for each turn, and a step that adds up the slots."""
        all_slots, first_slots, totals = [], [], []
        for array in part.writes:
            order = 0, *[dim + 1 for dim in views.order_of(array)]
            slots = self.program.temporary(Form(array.dtype, (turns, *array.shape), order))
            all_slots.append(slots)
            first_slots.append(slots._replace(shape=array.shape, strides=slots.strides[1:]))
            totals.append(views.broadcast(array, (1, *array.shape)))
        formula = sum_of_operands(len(totals))
        total = Step(Sum(), (), totals[0], arithmetic_for(*totals), formula=formula, operands=tuple(all_slots))
        return part.with_writes(first_slots), total.with_writes(totals)

    @cached_property
    def _uses(self) -> Uses:
        return Uses(self._network)

    def _lower(self, place: int, step: Step) -> None:
        program, target, work, y = self.program, self._target, step.work, step.output
        match work:
            case Conv():
                self._lower_conv(step, work)
            case Pool():
                lower_pool(program, target, work, step.inputs, step.writes)
            case Norm():
                lower_norm(program, target, work, step.inputs, step.writes)
            case ConvGradient():
                lower_conv_gradient(program, target, work, [*step.inputs, y], [y])  # it does not read the weight
            case PoolGradient():
                lower_pool_gradient(program, target, work, step.inputs, [y])
            case NormGradient():
                lower_norm_gradient(program, target, work, step.inputs, step.writes)
            case LayerNorm():
                lower_layer_norm(program, target, work.eps, step.inputs[0], y, step.fusion)
            case Resample():
                lower_resample(program, target, work, step.inputs[0], y, step.fusion)
            case Pointwise():
                lower_pointwise(program, target, step.compute, y, step.fusion)
            case Sum():
                lower_sums(program, target, step.compute, step.writes, step.fusion)
            case Number():
                lower_number(program, target, work.value, y)
            case Copy():
                lower_copy(program, target, step.inputs[0], y)
            case _:
                raise AssertionError(f"a pass must first replace {work}")
        self.step_of_launch += [place] * (len(program.launches) - len(self.step_of_launch))

    def _lower_conv(self, step: Step, op: Conv) -> None:
        is_fixed = all([each.number in self.residents for each in packed_parameters(op, step.inputs, step.fusion)])
        y, pack_once = step.output, self._pack_once if is_fixed else None
        partial_sums = lower_fused_conv(self.program, self._target, op, step.inputs, y, step.fusion, pack_once)
        if not step.extra_outputs:
            return
        (means,), pool = step.extra_outputs, adaptive_pool([y.layout()], "avg", (1,) * len(op.window.dims))
        if partial_sums is None:
            lower_pool(self.program, self._target, replace(pool, sizes_vary=op.sizes_vary), [y], [means])
            return
        lower_channel_means(self.program, self._target, partial_sums, means, math.prod(y.shape[2:]))
        lower_mend_of_means(self.program, self._target, pool, y, means)

    def _pack_once(
        self, kernel: KernelPlan, parameters: Sequence[Buffer], form: Form, transform: Transform | None = None
    ) -> Buffer:
        packed = self.program.temporary(form)
        views_of_constants = [each._replace(number=cast(int, self.residents[each.number])) for each in parameters]
        self.residents[packed.number] = PackingJob(kernel, tuple(views_of_constants), form, transform)
        return packed
