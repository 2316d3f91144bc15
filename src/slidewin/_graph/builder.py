"""The builder writes a network down step by step, and chooses the layout of each step's output.

A dense convolution gives channels-last, and every other step keeps the layout of its largest input. So after its first
convolution a network has one layout throughout. `layers`, `norms` and `shapes` build larger things from these steps.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

from slidewin._core import Buffer, DType, Form, Layout, Shape, views, with_sizes
from slidewin._graph.constants import Constants
from slidewin._graph.network import Network
from slidewin._graph.step import Fusion, Step, arithmetic_for
from slidewin._ops.base import Operation
from slidewin._ops.elementary import Copy, Fill, Pointwise, Sum
from slidewin._ops.formulas import Formula, parts_of

_LEAST_TRANSPOSED = 64
"""An operand of so many elements is worth a copy into the output's layout. Fewer are gathered."""

MISFIT = "the shapes do not fit"
"""For this reason, no other library could do it either."""

Item = TypeVar("Item")


class UnsupportedError(ValueError):
    """No network of ours can do this. The message gives the reason."""


def require(condition: object, reason: str = MISFIT) -> None:
    if not condition:
        raise UnsupportedError(reason)


class _Padding(NamedTuple):
    x: Buffer
    before: Shape
    after: Shape
    value: float
    names: tuple[str, ...]


class _Made(Generic[Item]):
    """This remembers what has been made of some arrays. A dict would hash their sizes, which a recording must not."""

    def __init__(self) -> None:
        self._by_numbers: dict[Hashable, list[tuple[tuple[Buffer, ...], Item]]] = defaultdict(list)

    def find(self, arrays: tuple[Buffer, ...], how: Hashable = None) -> Item | None:
        found = self._by_numbers.get((how, *[array.number for array in arrays]), ())
        return next((item for sources, item in found if sources == arrays), None)

    def add(self, item: Item, arrays: tuple[Buffer, ...], how: Hashable = None) -> Item:
        self._by_numbers[how, *[array.number for array in arrays]].append((arrays, item))
        return item


class NetworkBuilder:
    def __init__(self, constants: Constants | None = None, sizes_vary: bool = False) -> None:
        self.network, self.sizes_vary = Network(sizes_vary=sizes_vary), sizes_vary
        self.names: tuple[str, ...] = ()
        """The next step gets these names."""
        self._constants = constants or Constants()
        self._concatenations, self._copies, self._reshapes = _Made[Buffer](), _Made[Buffer](), _Made[Buffer]()
        self._numbers: list[tuple[float, Buffer]] = []
        self._paddings = _Made[_Padding]()

    def input(self, layout: Layout) -> Buffer:
        array = self.network.add_storage(layout)
        self.network.inputs.append(array.number)
        return array

    def constant(self, number: int) -> Buffer:
        array = self.network.add_storage(self._constants.layouts[number])
        self.network.constants[array.number] = number
        return array

    def result(self, array: Buffer, order: Shape) -> Form:
        """Copies the array to a new result. The copy goes if `placement` can make its producer write there."""
        form = Form(array.dtype, array.shape, order)
        result = self.network.temporary(form)
        self.network.results.append(result.number)
        self.copy(array, result)
        return form

    def apply(self, op: Operation, *inputs: Buffer) -> tuple[Buffer, ...]:
        """Adds a step of any operation, and returns its results. It takes in its input's padding if it can."""
        require([(each.dtype, each.shape) for each in inputs] == [form[:2] for form in op.inputs()])
        padding = self._paddings.find(inputs[:1]) if inputs else None
        if padding and (absorbing := op.with_padding(padding.before, padding.after, padding.value)):
            op, inputs, self.names = absorbing, (padding.x, *inputs[1:]), padding.names + self.names
        if op.contiguous_dim is not None and not views.is_contiguous_along(inputs[0], op.contiguous_dim):
            with self.unnamed():
                inputs = self.in_order(inputs[0], op.inputs()[0].order), *inputs[1:]
        outputs = tuple(map(self.network.temporary, op.results()))
        self._append(Step(op, inputs, outputs, compute=arithmetic_for(*inputs or outputs)))
        return outputs

    def pointwise(self, formula: Formula, operands: Sequence[Buffer], dtype: DType, rounds: bool = False) -> Buffer:
        """Along an axis on which no operand changes, the result is computed once and broadcast."""
        whole = _broadcast_shape(operands)
        operands = list(map(views.without_repeats, operands))
        shape = _broadcast_shape(operands)
        spread = [views.broadcast(array, shape) for array in operands]
        op = Pointwise(shape, dtype, self._order_among(spread))
        output = Buffer(0, *op.results()[0].layout())
        is_constant = all(map(self._is_whole_constant, operands))
        if not is_constant:
            output = self.network.add_storage(output.layout())
            spread = [views.broadcast(self.with_lanes_of(output, array), shape) for array in operands]
        step = Step(op, (), (output,), Fusion(formula, tuple(spread)), arithmetic_for(output, *operands), rounds=rounds)
        if is_constant:
            output = self._folded(step)
        else:
            self._append(step)
        return output if shape == whole else views.broadcast(output, whole)

    def _is_whole_constant(self, array: Buffer) -> bool:
        """A part of one might be another part at each size, and its folded results would pile up."""
        return array.number in self.network.constants and views.covers(array, self.network.whole(array.number))

    def _folded(self, step: Step) -> Buffer:
        operands = [array._replace(number=self.network.constants[array.number]) for array in step.operands]
        return self.constant(self._constants.folded(step._replace(fusion=Fusion(step.formula, tuple(operands)))))

    def sums(self, formula: Formula, operands: Sequence[Buffer], dims: Sequence[int], dtype: DType) -> list[Buffer]:
        """Sums the formula, or each of a pair, and keeps the summed axes. The first operand has the whole shape."""
        first = operands[0]
        require(_broadcast_shape(operands) == first.shape)
        op = Sum(first.shape, dtype, views.order_of(first), tuple(dims), len(parts_of(formula)))
        outputs = list(map(self.network.temporary, op.results()))
        matched = tuple([views.broadcast(self.with_lanes_of(first, array), first.shape) for array in operands])
        self._append(Step(op, (), tuple(outputs), Fusion(formula, matched), arithmetic_for(*outputs, *matched)))
        return outputs

    def number(self, value: float, dtype: DType) -> Buffer:
        """Returns an array without axes, for a number that may differ while the kernel that reads it stays the same."""
        for number, array in self._numbers:
            if value != 0 and number == value and array.dtype == dtype:  # the two zeros are equal, but not the same
                return array
        with self.unnamed():
            (array,) = self.apply(Fill((), dtype, (), value))
        self._numbers.append((value, array))
        return array

    @contextmanager
    def unnamed(self) -> Iterator[None]:
        """The steps that are added inside only prepare the one that is to have the names."""
        names, self.names = self.names, ()
        yield
        self.names = names

    def pad(self, x: Buffer, before: Shape, after: Shape, value: float) -> Buffer:
        """Fills each border with a constant, and copies x. These steps go unread if a window takes the padding in."""
        shape = tuple(map(sum, zip(x.shape, before, after, strict=True)))
        order, names = views.order_of(x), self.names
        inside = padded = self.network.temporary(Form(x.dtype, shape, order))
        for dim, size in enumerate(x.shape):
            for border in inside.narrowed(dim, 0, before[dim]), inside.narrowed(dim, before[dim] + size, after[dim]):
                if border.shape[dim]:
                    self._append(
                        Step(Fill(border.shape, x.dtype, order, value), (), (border,), Fusion(), arithmetic_for(x))
                    )
                    self.names = names
            inside = inside.narrowed(dim, before[dim], size)
        self.copy(x, inside)
        self._paddings.add(_Padding(x, before, after, value, names), (padded,))
        return padded

    def concatenate(self, parts: Sequence[Buffer], dim: int) -> Buffer:
        """If the parts begin with all those of an earlier concatenation, as in a DenseNet, that one is copied whole."""
        first, *others = [with_sizes(part.shape, (dim,), [1]) for part in parts]
        require(all([other == first for other in others]))
        all_parts = tuple(parts)
        for count in reversed(range(2, len(parts) + 1)):
            if earlier := self._concatenations.find(all_parts[:count], dim):
                parts = [earlier, *parts[count:]]
                break
        if len(parts) == 1:
            return parts[0]
        shape = with_sizes(parts[0].shape, (dim,), [sum([part.shape[dim] for part in parts])])
        output, start = self.network.temporary(Form(parts[0].dtype, shape, self._order_among(parts))), 0
        for part in parts:
            self.copy(part, output.narrowed(dim, start, part.shape[dim]))
            start += part.shape[dim]
        return self._concatenations.add(output, all_parts, dim)

    def reshape(self, array: Buffer, shape: Shape) -> Buffer:
        """If it takes a copy, the axes that are joined come together where the outermost of them was."""
        require(math.prod(shape) == math.prod(array.shape))
        original = self.before_reshape(array)
        if view := views.reshaped(original, shape) or views.reshaped(array, shape):
            return view
        groups = [joined for joined, _ in views.reshape_groups(array.shape, shape)]
        groups.sort(key=lambda joined: -max([array.strides[dim] for dim in joined]))
        single = [dim for dim, size in enumerate(array.shape) if size == 1]
        copy = self.reshape(self.in_order(array, (*single, *[dim for joined in groups for dim in joined])), shape)
        self._reshapes.add(original, (copy,))
        return copy

    def before_reshape(self, array: Buffer) -> Buffer:
        """If a reshape has copied this array from another, returns that one. A copy that goes unread is dropped."""
        return self._reshapes.find((array,)) or array

    def in_order(self, array: Buffer, order: Shape) -> Buffer:
        """Returns a dense copy whose axes lie in this order."""
        if earlier := self._copies.find((array,), order):
            return earlier
        return self._copies.add(self.apply(Copy(array.shape, array.dtype, order), array)[0], (array,), order)

    def copy(self, source: Buffer, destination: Buffer) -> None:
        op = Copy(source.shape, source.dtype, views.order_of(destination))
        self._append(Step(op, (source,), (destination,), compute=arithmetic_for(source)))

    def with_lanes_of(self, leader: Buffer, operand: Buffer) -> Buffer:
        """Returns the operand, copied if it moves along the leader's contiguous axis and is not contiguous there."""
        if (operand.shape, operand.strides) == (leader.shape, leader.strides):
            return operand
        lanes, missing = views.lane_dim(leader), len(leader.shape) - len(operand.shape)
        spread = views.broadcast(operand, (1,) * missing + operand.shape)
        if lanes is None or not spread.strides[lanes] or views.lane_dim(spread) in (lanes, None):
            return operand
        if views.distinct_elements(operand) < _LEAST_TRANSPOSED:
            return operand
        with self.unnamed():
            return self.in_order(operand, tuple([dim - missing for dim in views.order_of(leader) if dim >= missing]))

    def _order_among(self, arrays: Sequence[Buffer]) -> Shape:
        """Follows the array that spans most axes. Of those, ours come before inputs, and later before earlier ones."""

        if len(arrays[0].shape) < 2:
            return views.order_of(arrays[0])

        def precedence(array: Buffer) -> tuple[int, bool, int]:
            axes = sum([size > 1 and stride > 0 for size, stride in zip(array.shape, array.strides, strict=True)])
            is_given = array.number in self.network.constants or array.number in self.network.inputs
            return axes, not is_given, array.number

        return views.order_of(max(arrays, key=precedence))

    def _append(self, step: Step) -> None:
        assert math.prod(step.output.shape) > 0
        self.network.steps.append(step._replace(names=self.names))
        self.names = ()


def _broadcast_shape(arrays: Sequence[Buffer]) -> Shape:
    distinct = [array.shape for array in arrays if array.shape != arrays[0].shape]
    if not distinct:
        return arrays[0].shape
    distinct.append(arrays[0].shape)
    rank = max(map(len, distinct))
    shapes = [(1,) * (rank - len(shape)) + shape for shape in distinct]
    whole = tuple(map(max, zip(*shapes, strict=True)))
    require(all([size in (1, largest) for shape in shapes for size, largest in zip(shape, whole, strict=True)]))
    return whole
