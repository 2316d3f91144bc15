"""Caches for planning. Their entries are counted and not weighed, so none may hold the tables of a huge window."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Protocol, TypeVar, cast

_MOST_LISTED_TAPS = 1024
"""Only the cache of programs, which counts their bytes, holds the tables of more taps."""


class HasTaps(Hashable, Protocol):
    listed_taps: int


Function = TypeVar("Function", bound=Callable[..., object])


def remembered(entries: int) -> Callable[[Function], Function]:
    """Returns an `lru_cache` that is bypassed if the first argument lists many taps. Such kernels dwarf planning."""

    def decorate(function: Function) -> Function:
        cached = lru_cache(maxsize=entries)(function)

        def call(first: HasTaps, *others: Hashable) -> object:
            return (cached if first.listed_taps <= _MOST_LISTED_TAPS else function)(first, *others)

        return cast(Function, call)

    return decorate
