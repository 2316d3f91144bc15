"""Calls that differ only in their sizes have one pattern. It keeps the paths that plan them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple, TypeVar

from slidewin._core.recording.calls import bytes_in_tables
from slidewin._core.recording.paths import Path, record

Plan = TypeVar("Plan")

MOST_BYTES = 32 << 20
"""When all patterns and their paths take more, most are forgotten."""
_BYTES_PER_PATTERN = 4 << 10
_MOST_MISSES = 32

_FREE_RECORDINGS, _FREE_BYTES = 8, 4 << 20
"""A pattern's first paths are recorded on trust, up to either limit. The bytes stand for about two seconds."""

# Later ones must be paid for by replays. These sums count the time of planning once without a path.
_RECORDING_COST = 8
_MOST_CREDIT = 64 * _RECORDING_COST
_CREDIT_PER_MISS = 1 / 32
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


class Pattern:
    """Threads may share a pattern without a lock. At worst, they record the same path twice."""

    def __init__(self, nbytes: int = 0) -> None:
        self._paths: _Paths | None = None
        self._plans = self._recordings = 0
        self._credit = 0.0
        self._misses: set[Hashable] = set()
        self.nbytes = nbytes

    def replayed(self, sizes: Sequence[object]) -> Any:
        """Returns the plan for these sizes if a path serves them, and otherwise None."""
        paths = self._paths
        if paths is not None and list(compress(sizes, paths.is_fixed)) == paths.fixed:
            _, _, plan = _follow(paths.branches, list(compress(sizes, paths.varies)))
            self._credit += plan is not None
            return plan
        return None

    def planned(self, plan: Callable[[Sequence[Any]], Plan], sizes: Sequence[object]) -> Plan:
        """Returns `plan(sizes)`, which is not None, and depends on nothing else that differs within the pattern."""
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
        is_wanted = bool(varying) and (way_out is None or self._has_missed((id(branches), way_out)))
        if self._can_afford(is_wanted) and (path := _checked_path(plan_varying, varying, planned)):
            branches[way_out] = path
            self.nbytes += path.nbytes
            _count(path.nbytes)
        return planned

    @property
    def has_paths(self) -> bool:
        return self._paths is not None and bool(self._paths.branches)

    def _has_missed(self, place: Hashable) -> bool:
        """Whether an earlier size also lacked a path here. An odd size, or one that is pinned, is not worth its own."""
        has_missed = place in self._misses
        if len(self._misses) >= _MOST_MISSES:
            self._misses.clear()
        self._misses.add(place)
        return has_missed

    def _can_afford(self, is_wanted: bool) -> bool:
        """Counts a plan that had no path, and pays for a recording if one is wanted and the credit allows."""
        self._plans += 1
        self._credit = min(self._credit + _CREDIT_PER_MISS, _MOST_CREDIT)
        if not is_wanted or self._plans <= _PLANS_BEFORE_RECORDING or self.nbytes > MOST_BYTES // 4:
            return False
        cost = 0 if self._recordings < _FREE_RECORDINGS and self.nbytes < _FREE_BYTES else _RECORDING_COST
        if self._credit < cost:
            return False
        self._credit -= cost
        self._recordings += 1
        return True


def _follow(branches: dict[Hashable, Path], sizes: Sequence[object]) -> tuple[dict[Hashable, Path], Hashable, Any]:
    """Runs paths until one gives a plan. Returns the table and the key where a further path belongs, and any plan."""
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


_patterns: dict[Hashable, Pattern] = {}
_nbytes = 0
find_pattern = _patterns.get


def pattern_of(key: Hashable) -> Pattern:
    if (pattern := _patterns.get(key)) is None:
        pattern = Pattern(_BYTES_PER_PATTERN + bytes_in_tables(key))
        _count(pattern.nbytes)
        _patterns[key] = pattern
    return pattern


def _count(nbytes: int) -> None:
    """Calls whose arguments never come again, such as ever new weights, do not cost the others their paths."""
    global _nbytes
    _nbytes += nbytes
    if _nbytes > MOST_BYTES:
        useful = {key: pattern for key, pattern in _patterns.copy().items() if pattern.has_paths}
        forget()
        if (kept := sum([pattern.nbytes for pattern in useful.values()])) <= MOST_BYTES // 2:
            _patterns.update(useful)
            _nbytes = kept


def forget() -> None:
    global _nbytes
    _patterns.clear()
    _nbytes = 0
