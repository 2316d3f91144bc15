"""Calls that differ only in their sizes form a family, whose recorded paths plan each new member."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import fields, replace
from functools import cache
from itertools import islice
from typing import TypeVar

from slidewin._core import Axis, Layout, Window
from slidewin._core.recording.replay import family_of
from slidewin._ops.base import Function, Operation

Plan = TypeVar("Plan")


def for_layouts(
    key: Hashable, plan: Callable[[Sequence[Layout], Sequence[int]], Plan], layouts: Sequence[Layout], *numbers: int
) -> Plan:
    """Returns `plan(layouts, numbers)`. The key must tell apart all else that the plan depends on."""
    outline, sizes = [key, len(numbers)], list(numbers)
    for dtype, shape, strides, _ in layouts:
        outline += dtype, len(shape)
        sizes += shape + strides

    def plan_for(given: Sequence[int]) -> Plan:
        if given is sizes:
            return plan(layouts, numbers)
        rest = iter(given[len(numbers) :])
        return plan([_resized_layout(layout, rest) for layout in layouts], given[: len(numbers)])

    return family_of(tuple(outline)).planned(plan_for, sizes)


def _resized_layout(layout: Layout, sizes: Iterator[int]) -> Layout:
    rank = len(layout.shape)
    return Layout(layout.dtype, tuple(islice(sizes, rank)), tuple(islice(sizes, rank)))


def key_of_call(function: Function, literals: bytes, layouts: Sequence[Layout], *others: Hashable) -> Hashable:
    """Returns the key for a call of a public function. Each shape of weight has a family of its own."""
    weight = layouts[1].shape if "weight" in function.operands[1 : min(2, len(layouts))] else None
    return function, literals, weight, others


def for_operation(
    key: Hashable, op: Operation, plan: Callable[[Operation, Sequence[Layout]], Plan], layouts: Sequence[Layout]
) -> Plan:
    """Plans an operation that has been made already. Its sizes are in its `window` or its `shape`."""
    sizes: list[int] = []
    outline = _outline(op, sizes)
    return for_layouts((key, outline), lambda layouts, given: plan(_resized(op, iter(given)), layouts), layouts, *sizes)


@cache
def _field_names(kind: type) -> list[str]:
    return [field.name for field in fields(kind)]


def _outline(op: Operation, sizes: list[int]) -> Hashable:
    """Returns all of an operation but its sizes, which it appends to the list."""
    outline: list[Hashable] = [type(op)]
    for name in _field_names(type(op)):
        value = getattr(op, name)
        if name == "shape":
            sizes += value
            value = len(value)
        elif name == "window":
            sizes += value.shape
            for axis in value.axes:
                sizes += axis[:-1]
            value = len(value.shape), value.dims, *map(_outline_of_axis, value.axes)
        elif Operation in type(value).__mro__:
            value = _outline(value, sizes)
        outline.append(value)
    return tuple(outline)


def _outline_of_axis(axis: Axis) -> Hashable:
    """The taps of an adaptive or a global window follow the length. Other windows each have a family."""
    return axis.adaptive if axis.adaptive or axis.outputs == 1 else (axis.size, axis.stride, axis.dilation)


def _resized(op: Operation, sizes: Iterator[int]) -> Operation:
    """Returns the operation with the next sizes in the places from which `_outline` took them."""
    changes: dict[str, object] = {}
    for name in _field_names(type(op)):
        value = getattr(op, name)
        if name == "shape":
            changes[name] = tuple(islice(sizes, len(value)))
        elif name == "window":
            shape = tuple(islice(sizes, len(value.shape)))
            axes = [Axis._make([*islice(sizes, len(axis) - 1), axis.adaptive]) for axis in value.axes]
            changes[name] = Window(shape, value.dims, tuple(axes))
        elif isinstance(value, Operation):
            changes[name] = _resized(value, sizes)
    return replace(op, **changes)  # type: ignore[type-var]
