"""The one cache between a call and its kernels. Its keys describe calls, and its values are programs, ready to run.

When it is full, a random entry goes. Were it the oldest, a rotation of one shape too many would never hit.
"""

from __future__ import annotations

import marshal
import random
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from slidewin._core.locks import fork_safe_lock
from slidewin._core.recording import replay

MAX_ENTRIES = 2560
"""Under a stream of new shapes, memory stops growing here. An entry takes 2 to 10 kB of Python objects."""
MAX_BYTES = 64 << 20

_LITERALS = frozenset([int, bool, float, str, type(None)])


class Entry(Protocol):
    @property
    def nbytes(self) -> int: ...


Cached = TypeVar("Cached", bound=Entry)

_entries: dict[Hashable, Entry] = {}
_keys: list[Hashable] = []
_nbytes = 0
_chance = random.Random(0)
_lock = fork_safe_lock()

find: Callable[[Hashable], Any] = _entries.get
"""This is the entry under a key, or None. Each kind of key has its own type of entry."""


def find_or_add(key: Hashable, make: Callable[[], Cached]) -> Cached:
    known = _entries.get(key)
    return add(key, make()) if known is None else cast(Cached, known)


def add(key: Hashable, entry: Cached) -> Cached:
    """Returns the entry. A key of None stands for a call that cannot be recognised, whose entry is not kept."""
    global _nbytes
    with _lock:
        if key is not None and key not in _entries:
            while _keys and (len(_keys) >= MAX_ENTRIES or _nbytes + entry.nbytes > MAX_BYTES):
                _evict(int(_chance.random() * len(_keys)))
            _entries[key] = entry
            _keys.append(key)
            _nbytes += entry.nbytes
    return entry


def clear() -> None:
    """Forgets all programs, and the recorded paths that would give them again."""
    replay.forget()
    with _lock:
        while _keys:
            _evict(-1)


def _evict(place: int) -> None:
    global _nbytes
    _keys[place], _keys[-1] = _keys[-1], _keys[place]
    _nbytes -= _entries.pop(_keys.pop()).nbytes


def quick_key(arguments: tuple[object, ...]) -> bytes | None:
    """Returns a key for `find` that takes lists, and tells 1 from 1.0 and True. Only Python's literals can hit."""
    try:
        return marshal.dumps(arguments, 2)  # type: ignore[arg-type]
    except ValueError:
        return None


def exact_key(arguments: tuple[object, ...]) -> bytes | None:
    """Returns a key for `find_or_add`: that of the literals that mean the same as `arguments`, if any do."""
    try:
        return quick_key(tuple([each if type(each) in _LITERALS else _literal(each) for each in arguments]))
    except TypeError:
        return None


def _literal(value: object) -> object:
    if type(value) in _LITERALS:
        return value
    if isinstance(value, list):
        return [_literal(item) for item in value]
    if isinstance(value, (tuple, range)) or (isinstance(value, np.ndarray) and value.ndim > 0):
        return tuple([_literal(item) for item in value])
    if isinstance(value, (np.integer, np.bool_, np.float32, np.float64)):
        return value.item()
    raise TypeError
