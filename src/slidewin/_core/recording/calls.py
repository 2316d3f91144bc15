"""Whole calls in a recording, and the tuples, lists, dicts and dataclasses in which symbols travel to and from them."""

from __future__ import annotations

import dataclasses
import math
import operator
import os
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, ParamSpec, TypeVar

import numpy as np

from slidewin._core.recording.symbols import Function, Recording, Symbol, recorded

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Rebuild = Callable[[tuple[Any, ...]], object]

under_way: set[Recording] = set()
"""These recordings are being made, on any thread. While there are none, no argument can hold a symbol."""
if hasattr(os, "register_at_fork"):  # the threads that were making them are gone
    os.register_at_fork(after_in_child=under_way.clear)


def taken_apart(value: Any) -> tuple[Rebuild, Sequence[object]] | None:
    """Returns what makes such a container from a tuple of its parts, and those parts. None means that it is none."""
    kind: type = type(value)
    if kind is dict:
        return partial(_dict_of, tuple(value)), list(value.values())
    method = _method_for(kind)
    return method and (method[0], method[1](value))


@cache
def _method_for(kind: type) -> tuple[Rebuild, Function] | None:
    """Returns how to rebuild the containers of a type, and how to list their parts."""
    if kind in (tuple, list):
        return kind, tuple
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return partial(tuple.__new__, kind), tuple
    if not dataclasses.is_dataclass(kind):
        return None
    names = [field.name for field in dataclasses.fields(kind) if field.init]
    return lambda parts: kind(*parts), lambda value: [getattr(value, name) for name in names]


def _dict_of(keys: tuple[object, ...], values: tuple[object, ...]) -> dict[object, object]:
    return dict(zip(keys, values, strict=True))


def bytes_in_tables(value: object) -> int:
    """Returns the bytes of all the tables that a value holds, such as a filter's weights."""
    if isinstance(value, (bytes, array, np.ndarray)):
        return len(value) if isinstance(value, bytes) else value.itemsize * np.size(value)
    container = taken_apart(value)
    return sum(map(bytes_in_tables, container[1])) if container else 0


def replaced(value: Any, change: Function) -> Any:
    """Returns the value with `change` applied to all in it that is no container. What stays the same is not copied."""
    container = taken_apart(value)
    if container is None:
        return change(value)
    rebuild, parts = container
    changed = tuple([replaced(part, change) for part in parts])
    return value if all(map(operator.is_, changed, parts)) else rebuild(changed)


def pinned(value: Result) -> Result:
    """Returns the value without symbols. A recording goes on for this value alone, as it must for a schedule."""
    return replaced(value, lambda each: each.pin() if type(each) is Symbol else each) if under_way else value


def gathered(value: object) -> Any:
    """Returns one symbol for a container that holds any, and otherwise a constant."""
    if type(value) is Symbol:
        return value.value if value.is_pinned else value
    container = taken_apart(value)
    if container is None:
        return value
    rebuild, old = container
    parts = list(map(gathered, old))
    if Symbol not in map(type, parts):
        return value if all(map(operator.is_, parts, old)) else rebuild(tuple(parts))
    if dataclasses.is_dataclass(value):
        return _call(type(value), *parts)
    if rebuild is list:
        return recorded(f"[{'{}, ' * len(parts)}]", lambda *values: list(values), *parts)
    together = recorded(f"({'{}, ' * len(parts)})", lambda *values: values, *parts)
    return together if rebuild is tuple else _call(rebuild, together)


def _call(function: Function, *arguments: object) -> Any:
    return recorded(f"{{}}({'{}, ' * len(arguments)})", operator.call, function, *arguments)


def called(function: Function, *arguments: object) -> Any:
    """Records a call as one line, and returns its result with a symbol in the place of each item of its tuples."""
    result = _call(function, *map(gathered, arguments))
    if type(result) is not Symbol or not (result.value is None or isinstance(result.value, tuple)):
        return result
    pinned(recorded("type({})", type, result))
    return _spread(result)


def _spread(symbol: Any) -> Any:
    """Guards fix the types and the lengths, which a planner can tell without touching a symbol."""
    value = symbol.value if type(symbol) is Symbol else None
    if value is None:
        return None if type(symbol) is Symbol else symbol
    if not isinstance(value, tuple):
        return symbol
    types = recorded("(*map(type, {}),)", lambda items: tuple(map(type, items)), symbol)
    pinned(types)
    items = [_spread(recorded("{}[{}]", operator.getitem, symbol, place)) for place in range(len(value))]
    return tuple.__new__(type(value), items)


def opaque(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Marks a function that recordings do not look into. Each replay calls it, so its branches leave no guards.

    Its result must depend on its positional arguments alone. It may be None or tuples of any structure, which guards
    then fix. Any other result, such as a number or a table, must always have the same type.
    """

    def call(*arguments: object) -> Any:
        return called(function, *arguments) if under_way else function(*arguments)  # type: ignore[call-arg,arg-type]

    call.__doc__ = function.__doc__
    return call  # type: ignore[return-value]


gcd, sqrt = opaque(math.gcd), opaque(math.sqrt)
