"""A family is all the calls that differ only in their sizes. It keeps the paths that plan them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from slidewin._core.recording import calls
from slidewin._core.recording.paths import Path, record
from slidewin._core.recording.symbols import Symbol

Plan = TypeVar("Plan")

MOST_BYTES = 32 << 20
"""When all families and their paths take more, they are forgotten and recorded anew."""
_BYTES_PER_FAMILY = 2 << 10

# A family records only what its replays have paid for. These sums count the time of planning once without a path.
_RECORDING_COST = 8
_FIRST_CREDIT, _MOST_CREDIT = 5 * _RECORDING_COST, 64 * _RECORDING_COST
_CREDIT_PER_MISS = 1 / 16
_PLANS_BEFORE_RECORDING = 2
"""A model of fixed size has a few layers that differ only in their sizes. They are no stream."""


class _Paths(NamedTuple):
    """These paths take the sizes that vary. They hold the `fixed` others as constants."""

    varies: tuple[bool, ...]
    is_fixed: tuple[bool, ...]
    fixed: list[object]
    branches: dict[Hashable, Path]
    """The first path is filed under None."""


def _no_paths(sizes: Sequence[object], varies: tuple[bool, ...]) -> _Paths:
    is_fixed = tuple(map(operator.not_, varies))
    return _Paths(varies, is_fixed, list(compress(sizes, is_fixed)), {})


def _widened(old: _Paths | None, sizes: Sequence[object]) -> _Paths:
    """A size varies once it has been seen to change. Only integers are ever taken to be fixed."""
    if old is None:
        return _no_paths(sizes, tuple([type(size) is not int for size in sizes]))
    fixed, pairs = iter(old.fixed), zip(sizes, old.varies, strict=True)
    return _no_paths(sizes, tuple([varies or size != next(fixed) for size, varies in pairs]))


class Family:
    """Threads may share a family without a lock. At worst, they record the same path twice."""

    def __init__(self) -> None:
        self._paths: _Paths | None = None
        self._plans = 0
        self._credit: float = _FIRST_CREDIT

    def replayed(self, sizes: Sequence[object]) -> Any:
        """Returns the plan for these sizes if a path serves them, and otherwise None."""
        paths = self._paths
        if paths is not None and list(compress(sizes, paths.is_fixed)) == paths.fixed:
            _, _, plan = _follow(paths.branches, list(compress(sizes, paths.varies)))
            self._credit += plan is not None
            return plan
        return None

    def planned(self, plan: Callable[[Sequence[Any]], Plan], sizes: Sequence[object]) -> Plan:
        """Returns `plan(sizes)`, which is not None, and depends on nothing else that differs within the family."""
        paths = self._paths
        if paths is None or list(compress(sizes, paths.is_fixed)) != paths.fixed:
            paths = self._paths = _widened(paths, sizes)
        varying = list(compress(sizes, paths.varies))
        branches, way_out, replayed = _follow(paths.branches, varying)
        if replayed is not None:
            self._credit += 1
            return replayed

        def plan_varying(*varying: object) -> Plan:
            given = iter(varying)
            return plan([next(given) if varies else size for size, varies in zip(sizes, paths.varies, strict=True)])

        planned = plan(sizes)
        if self._should_record() and varying and (path := _checked_path(plan_varying, varying, planned)):
            branches[way_out] = path
            _count(path.nbytes)
        return planned

    def _should_record(self) -> bool:
        self._plans += 1
        self._credit = min(self._credit + _CREDIT_PER_MISS, _MOST_CREDIT)
        if self._plans <= _PLANS_BEFORE_RECORDING or self._credit < _RECORDING_COST:
            return False
        self._credit -= _RECORDING_COST
        return True


def _follow(branches: dict[Hashable, Path], sizes: Sequence[object]) -> tuple[dict[Hashable, Path], Hashable, Any]:
    """Returns the plan last, or None and before it the place where a path for these sizes belongs."""
    way_out = plan = None
    while plan is None and (path := branches.get(way_out)):
        branches, (way_out, plan) = path.branches, path.run(*sizes)
    return branches, way_out, plan


def _checked_path(plan: Callable[..., object], sizes: Sequence[object], planned: object) -> Path | None:
    """Returns None unless the path gives the plan. A planner may hand a symbol to a library that cannot take one."""
    with suppress(Exception):
        path = record(plan, sizes)
        if path.run(*sizes) == (None, planned):
            return path
    return None


_families: dict[Hashable, Family] = {}
_nbytes = 0
find_family = _families.get


def family_of(key: Hashable) -> Family:
    if (family := _families.get(key)) is None:
        _count(_BYTES_PER_FAMILY)
        family = _families[key] = Family()
    return family


def _count(nbytes: int) -> None:
    global _nbytes
    _nbytes += nbytes
    if _nbytes > MOST_BYTES:
        forget()


def forget() -> None:
    global _nbytes
    _families.clear()
    _nbytes = 0


class _Slot:
    """A slot takes the place of a symbol in the arguments of a `separate` function."""

    def __init__(self, number: int, kind: type) -> None:
        self.number, self.key = number, (_Slot, number, kind)


def separate(function: Callable[calls.Parameters, Plan]) -> Callable[calls.Parameters, Plan]:
    """Marks an `opaque` function that has paths of its own.

    A network's layers then each choose their path by themselves. In one recording, each mixture would need a path.
    """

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
        family = family_of((function, _key_of(outline)))
        return calls.called(_plan_separately, family, partial(_filled_in, function, outline), *symbols.values())

    call.__doc__ = function.__doc__
    return call  # type: ignore[return-value]


def _plan_separately(family: Family, plan: Callable[[Sequence[object]], Plan], *sizes: object) -> Plan:
    return family.planned(plan, sizes)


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
