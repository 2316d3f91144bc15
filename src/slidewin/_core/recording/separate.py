"""A function that is called in a recording may have paths of its own.

A network's layers then each choose their path by themselves. In one recording, each mixture of their choices would need
a path, and one layer that cannot be recorded would hold up all the others.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from slidewin._core.recording import calls
from slidewin._core.recording.replay import Pattern, Plan, pattern_of
from slidewin._core.recording.symbols import Symbol


class _Slot:
    """A slot takes the place of a symbol in the arguments of a `separate` function."""

    def __init__(self, number: int, kind: type) -> None:
        self.number, self.key = number, (_Slot, number, kind)


def separate(function: Callable[calls.Parameters, Plan]) -> Callable[calls.Parameters, Plan]:
    """Marks an `opaque` function that has paths of its own. Calls that differ only in their symbols share them."""

    def call(*arguments: object) -> Any:
        if not calls.under_way:
            return function(*arguments)  # type: ignore[call-arg,arg-type]
        symbols: dict[str, Symbol] = {}
        slots: dict[str, _Slot] = {}

        def as_slot(value: object) -> object:
            if type(value) is not Symbol or value.is_pinned:
                return value.value if type(value) is Symbol else value
            symbols[value.name] = value
            return slots.setdefault(value.name, _Slot(len(slots), type(value.value)))

        outline = calls.replaced(arguments, as_slot)
        if not symbols:
            return function(*outline)  # type: ignore[call-arg]
        pattern = pattern_of((function, _key_of(outline)))
        made, key = next(iter(symbols.values())).recording.calls, (pattern, *symbols)
        if key not in made:  # a network repeats its blocks
            made[key] = calls.called(
                _plan_separately, pattern, partial(_filled_in, function, outline), *symbols.values()
            )
        return made[key]

    call.__doc__ = function.__doc__
    return call  # type: ignore[return-value]


def _plan_separately(pattern: Pattern, plan: Callable[[Sequence[object]], Plan], *sizes: object) -> Plan:
    return pattern.planned(plan, sizes)


def _filled_in(function: Callable[..., Plan], outline: tuple[object, ...], sizes: Sequence[object]) -> Plan:
    return function(*calls.replaced(outline, lambda each: sizes[each.number] if type(each) is _Slot else each))


def _key_of(value: object) -> Hashable:
    """Returns a key that tells 1 from 1.0 and True, and the two zeros from each other."""
    if container := calls.taken_apart(value):
        keys = tuple(value) if isinstance(value, dict) else ()
        kind: type = type(value)
        return kind, keys, *map(_key_of, container[1])
    if isinstance(value, (int, float)):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return value.key if isinstance(value, _Slot) else value
