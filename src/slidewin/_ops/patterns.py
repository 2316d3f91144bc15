"""Calls that differ only in their sizes have one pattern, whose recorded paths plan each new size."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import fields, replace
from functools import cache
from itertools import chain, islice
from typing import Any, TypeVar

from slidewin._core import Axis, Layout, Shape, Window
from slidewin._core.recording.replay import find_pattern, pattern_of
from slidewin._ops.base import Operation

Plan = TypeVar("Plan")
Planner = Callable[[Sequence[Layout], Sequence[int]], Plan]
Signature = tuple[Any, ...]
"""A signature has the shape, the strides and the dtype of one array after another."""


def _columns(signature: Signature) -> tuple[Signature, Signature, Signature]:
    """Returns the shapes, the strides and the dtypes."""
    return signature[::3], signature[1::3], signature[2::3]


def _outline_and_sizes(key: Hashable, signature: Signature) -> tuple[Hashable, Shape]:
    shapes, strides, dtypes = _columns(signature)
    return (key, dtypes, *map(len, shapes)), sum(shapes + strides, ())


def replayed(key: Hashable, signature: Signature) -> Any:
    """Returns what `for_signature` would if a path serves, and otherwise None. It adds no pattern for a new key."""
    outline, sizes = _outline_and_sizes(key, signature)
    pattern = find_pattern(outline)
    return pattern and pattern.replayed(sizes)


def for_signature(key: Hashable, plan: Planner[Plan], signature: Signature, *numbers: int) -> Plan:
    """Returns `plan(layouts, numbers)`, where the numbers are further sizes.

    The key must tell apart all else that the plan depends on. The layouts have the signature's own dtypes.
    """
    outline, sizes = _outline_and_sizes(key, signature)
    old_shapes, _, dtypes = _columns(signature)

    def plan_for(given: Sequence[int]) -> Plan:
        rest = iter(given)
        shapes = [tuple(islice(rest, len(old))) for old in old_shapes]
        strides = [tuple(islice(rest, len(old))) for old in old_shapes]
        return plan(list(map(Layout, dtypes, shapes, strides)), tuple(rest))

    return pattern_of(outline).planned(plan_for, sizes + numbers)


def for_layouts(key: Hashable, plan: Planner[Plan], layouts: Sequence[Layout], *numbers: int) -> Plan:
    signature = tuple(chain(*[(layout.shape, layout.strides, layout.dtype) for layout in layouts]))
    return for_signature((key, len(numbers)), plan, signature, *numbers)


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
    """The taps of an adaptive or a global window follow the length. Other windows each have a pattern."""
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
