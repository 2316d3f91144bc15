"""Writes a network down step by step, and chooses the layout of each step's output.

A dense convolution gives channels-last, and every other step keeps the layout of its largest input. So after its first
convolution a network has one layout throughout.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from slidewin._core.dtypes import DType
from slidewin._core.memory import Form, Layout
from slidewin._core.program import Buffer
from slidewin._core.window import Shape, with_sizes
from slidewin._cpu.convolution import runs_depthwise
from slidewin._network import views
from slidewin._network.graph import Copy, LayerNorm, Network, Number, Pad, Pointwise, Step, Sum, Work, arithmetic_for
from slidewin._ops.conv import Conv, ConvGradient
from slidewin._ops.formulas import Formula, parts_of
from slidewin._ops.norm import Norm, NormGradient
from slidewin._ops.pool import Pool, PoolGradient
from slidewin._ops.resample import Resample

_LEAST_TRANSPOSED = 64
"""Elements of an operand that is worth a copy into the output's layout. Fewer are gathered."""


class MisfitError(ValueError):
    """The shapes of a step's arrays do not fit each other."""


def _check_fit(condition: bool) -> None:
    if not condition:
        raise MisfitError("the shapes do not fit")


class NetworkBuilder:
    def __init__(self, sizes_vary: bool = False) -> None:
        self._sizes_vary = sizes_vary
        self.network = Network()
        self.names: tuple[str, ...] = ()
        """For the next step."""
        self._concatenations: dict[tuple[int, tuple[Buffer, ...]], Buffer] = {}
        self._copies: dict[tuple[Buffer, Shape], Buffer] = {}
        self._numbers: dict[tuple[str, DType], Buffer] = {}

    def input(self, layout: Layout) -> Buffer:
        array = self.network.add_storage(layout)
        self.network.inputs.append(array.number)
        return array

    def result(self, array: Buffer, order: Shape) -> Form:
        """Its copy goes wherever `placement` can make the array's producer write to the result."""
        form = Form(array.dtype, array.shape, order)
        result = self.network.temporary(form)
        self.network.results.append(result.number)
        self.copy(array, result)
        return form

    def conv(self, op: Conv, inputs: Sequence[Buffer]) -> Buffer:
        order = views.order_of(inputs[0])
        is_one_pixel = views.distinct_elements(inputs[0]) == op.in_shape[op.channel_dim]
        if is_one_pixel or not runs_depthwise(op):
            order = *[dim for dim in range(len(order)) if dim != op.channel_dim], op.channel_dim
        return self._add(
            replace(op, order=order, sizes_vary=self._sizes_vary), inputs, Form(op.dtype, op.out_shape, order)
        )

    def weight_gradient(self, op: Conv, dy: Buffer, x: Buffer) -> Buffer:
        conv = replace(op, has_bias=False, sizes_vary=self._sizes_vary)
        gradient = ConvGradient(conv, wants_x=False, wants_weight=True, wants_bias=False)
        return self._add(gradient, [dy, x], *gradient.results())

    def pool(self, op: Pool, x: Buffer) -> Buffer:
        return self._add(replace(op, sizes_vary=self._sizes_vary), [x], *op.results())

    def pool_gradient(self, op: Pool, dy: Buffer, x: Buffer) -> Buffer:
        """A maximum finds its winners again, in x."""
        op, inputs = replace(op.for_training(), sizes_vary=self._sizes_vary), [dy]
        if op.argmax is not None:
            inputs += self.operation(op, [x])[1:]
        return self._add(PoolGradient(op), inputs, *op.inputs())

    def operation(self, op: Pool | Norm | NormGradient, inputs: Sequence[Buffer]) -> list[Buffer]:
        """All of its results."""
        _check_fit([each.shape for each in inputs] == [each.shape for each in op.inputs()])
        output, *extra = map(self.network.temporary, op.results())
        self._append(Step(op, tuple(inputs), output, arithmetic_for(*inputs), extra_outputs=tuple(extra)))
        return [output, *extra]

    def layer_norm(self, x: Buffer, eps: float, dtype: DType) -> Buffer:
        last = len(x.shape) - 1
        order = *[dim for dim in views.order_of(x) if dim != last], last
        source = x if views.lane_dim(x) == last else self.in_order(x, order)
        return self._add(LayerNorm(eps), [source], Form(dtype, x.shape, order))

    def resample(self, op: Resample, x: Buffer, dtype: DType) -> Buffer:
        shape = with_sizes(x.shape, (op.dim,), op.indices.shape[1:])
        return self._add(op, [x], Form(dtype, shape, views.order_of(x)))

    def pad(self, x: Buffer, before: Shape, after: Shape, value: float) -> Buffer:
        shape = tuple(map(sum, zip(x.shape, before, after, strict=True)))
        return self._add(Pad(before, value), [x], Form(x.dtype, shape, views.order_of(x)))

    def pointwise(self, formula: Formula, operands: Sequence[Buffer], dtype: DType, rounds: bool = False) -> Buffer:
        """Along an axis on which no operand changes, the result is computed once and broadcast."""
        whole = np.broadcast_shapes(*[array.shape for array in operands])
        operands = list(map(views.without_repeats, operands))
        shape = np.broadcast_shapes(*[array.shape for array in operands])
        spread = [views.broadcast(array, shape) for array in operands]
        output = self.network.temporary(Form(dtype, shape, self._order_among(spread)))
        matched = [views.broadcast(self.with_lanes_of(output, array), shape) for array in operands]
        compute = arithmetic_for(output, *matched)
        self._append(Step(Pointwise(), (), output, compute, formula=formula, operands=tuple(matched), rounds=rounds))
        return output if shape == whole else views.broadcast(output, whole)

    def sums(self, formula: Formula, operands: Sequence[Buffer], dims: Sequence[int], dtype: DType) -> list[Buffer]:
        """Of the formula, or of each of a pair. They keep the summed axes. The first operand has the whole shape."""
        first = operands[0]
        _check_fit(np.broadcast_shapes(*[array.shape for array in operands]) == first.shape)
        form = Form(dtype, with_sizes(first.shape, tuple(dims), [1] * len(dims)), views.order_of(first))
        output, *extra = [self.network.temporary(form) for _ in parts_of(formula)]
        matched = [views.broadcast(self.with_lanes_of(first, array), first.shape) for array in operands]
        step = Step(Sum(), (), output, arithmetic_for(output, *matched), formula=formula, operands=tuple(matched))
        self._append(step.with_writes([output, *extra]))
        return [output, *extra]

    def number(self, value: float, dtype: DType) -> Buffer:
        """For a number that differs from layer to layer, or from size to size, while the kernel stays the same."""
        key = float(value).hex(), dtype  # which tells the two zeros apart
        if key not in self._numbers:
            with self.unnamed():
                self._numbers[key] = self._add(Number(value), [], Form(dtype, (), ()))
        return self._numbers[key]

    @contextmanager
    def unnamed(self) -> Iterator[None]:
        """For steps that only prepare the one that is to have the names."""
        names, self.names = self.names, ()
        yield
        self.names = names

    def concatenate(self, parts: Sequence[Buffer], dim: int) -> Buffer:
        """One that begins with all the parts of an earlier one, as in a DenseNet, takes that one's place whole."""
        all_parts = tuple(parts)
        for count in reversed(range(2, len(parts) + 1)):
            if earlier := self._concatenations.get((dim, all_parts[:count])):
                parts = [earlier, *parts[count:]]
                break
        if len(parts) == 1:
            return parts[0]
        shape = with_sizes(parts[0].shape, (dim,), [sum([part.shape[dim] for part in parts])])
        output, start = self.network.temporary(Form(parts[0].dtype, shape, self._order_among(parts))), 0
        for part in parts:
            self.copy(part, output.narrowed(dim, start, part.shape[dim]))
            start += part.shape[dim]
        self._concatenations[dim, all_parts] = output
        return output

    def reshape(self, array: Buffer, shape: Shape) -> Buffer:
        """If it takes a copy, the axes that are joined come together where the outermost of them was."""
        _check_fit(math.prod(shape) == math.prod(array.shape))
        if view := views.reshaped(array, shape):
            return view
        groups = [joined for joined, _ in views.reshape_groups(array.shape, shape)]
        groups.sort(key=lambda joined: -max([array.strides[dim] for dim in joined]))
        single = [dim for dim, size in enumerate(array.shape) if size == 1]
        return self.reshape(self.in_order(array, (*single, *[dim for joined in groups for dim in joined])), shape)

    def in_order(self, array: Buffer, order: Shape) -> Buffer:
        """A dense copy."""
        if (array, order) not in self._copies:
            self._copies[array, order] = self._add(Copy(), [array], Form(array.dtype, array.shape, order))
        return self._copies[array, order]

    def copy(self, source: Buffer, destination: Buffer) -> None:
        self._append(Step(Copy(), (source,), destination, arithmetic_for(source)))

    def with_lanes_of(self, leader: Buffer, operand: Buffer) -> Buffer:
        """The operand, copied if it moves along the leader's contiguous axis and is not contiguous there itself."""
        lanes, missing = views.lane_dim(leader), len(leader.shape) - len(operand.shape)
        spread = views.broadcast(operand, (1,) * missing + operand.shape)
        if lanes is None or not spread.strides[lanes] or views.lane_dim(spread) in (lanes, None):
            return operand
        if views.distinct_elements(operand) < _LEAST_TRANSPOSED:
            return operand
        with self.unnamed():
            return self.in_order(operand, tuple([dim - missing for dim in views.order_of(leader) if dim >= missing]))

    def _order_among(self, arrays: Sequence[Buffer]) -> Shape:
        """That of the one that spans most axes. Of those, ours come before inputs, and later before earlier ones."""

        def precedence(array: Buffer) -> tuple[int, bool, int]:
            axes = sum([size > 1 and stride > 0 for size, stride in zip(array.shape, array.strides, strict=True)])
            return axes, array.number not in self.network.inputs, array.number

        return views.order_of(max(arrays, key=precedence))

    def _add(self, work: Work, inputs: Sequence[Buffer], form: Form) -> Buffer:
        output = self.network.temporary(form)
        self._append(Step(work, tuple(inputs), output, arithmetic_for(*inputs or [output])))
        return output

    def _append(self, step: Step) -> None:
        assert math.prod(step.output.shape) > 0
        self.network.steps.append(step._replace(names=self.names))
        self.names = ()
