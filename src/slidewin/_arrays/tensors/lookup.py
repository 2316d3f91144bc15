"""These functions find the program for some tensors in the cache. A `label` tells apart all else but the threads.

Asking each tensor for its shape, strides and dtype costs more than a small kernel. So a call that comes a second time
leaves a guard of PyTorch's, which checks all that at once, and also which transforms and tracers are active.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, get_num_threads

from slidewin._arrays.tensors.internals import guard_for
from slidewin._arrays.tensors.kinds import ORDINARY, check_storage, describe, span_of
from slidewin._arrays.tensors.threads import team
from slidewin._core import cache
from slidewin._core.cache import Cached
from slidewin._core.memory import WIDEST_ALIGNMENT
from slidewin._runtime.threads import override

_MOST_GUARDS = 8
"""A miss tries every guard of its label and number of elements, so further calls are described each time instead."""


class _Guard(NamedTuple):
    fits: Callable[..., bool]
    extents: list[tuple[int, int, int]]
    """Each tensor has its number, its item size, and the bytes that its storage must hold from its offset on."""
    remainders: list[int] | None
    """A CUDA program depends on these, of the addresses by the widest alignment."""
    entry: Callable[[], cache.Entry | None]
    """This reference is weak, so that the cache alone decides what is kept."""


_guards: dict[Hashable, list[_Guard]] = {}
"""The newest guard comes first. A list is replaced and never changed, since other threads may be reading it."""


def recall(label: Hashable, tensors: Sequence[Tensor]) -> tuple[Any, list[int]] | None:
    """Returns what `look_up` would, if a guard recognises the call. It does not see dispatch modes or forward mode."""
    addresses = []
    try:
        for tensor in tensors:
            if type(tensor) not in ORDINARY or tensor.is_nested:  # a guard aborts on a tensor without strides
                return None
            addresses.append(tensor.data_ptr())
    except RuntimeError:  # it has no storage
        return None
    threads = override.team.size if override.team else get_num_threads()  # which is quicker than asking the team
    for fits, extents, remainders, entry in _guards.get((label, len(tensors), tensors[0].numel(), threads), ()):
        is_aligned_alike = remainders is None or remainders == _remainders(addresses)
        if is_aligned_alike and fits(*tensors) and (found := entry()) is not None:
            for number, itemsize, span in extents:
                tensor = tensors[number]
                if tensor.untyped_storage().nbytes() - tensor.storage_offset() * itemsize < span:
                    return None
            return found, addresses
    return None


def look_up(
    label: Hashable, tensors: Sequence[Tensor], make: Callable[[], Cached], unread: int = 0
) -> tuple[Cached, list[int]] | None:
    """Returns the cache's entry and the addresses, or None unless the tensors are plain. A None label is not kept.

    The last `unread` tensors count only for their layouts, and may have lost their memory.
    """
    read = tensors[: len(tensors) - unread]
    described = describe(tensors)
    if described is None:
        return None
    for tensor in read:
        check_storage(tensor)
    signature, addresses = described
    key = label and (label, signature, team().size)
    entry: Cached | None = cache.find(key)
    if entry is None:
        return cache.find_or_add(key, make), addresses
    if all(addresses):
        _leave_guard(label, tensors, read, entry)
    return entry, addresses


def _remainders(addresses: list[int]) -> list[int]:
    return [address % WIDEST_ALIGNMENT for address in addresses]


def _leave_guard(label: Hashable, tensors: Sequence[Tensor], read: Sequence[Tensor], entry: cache.Entry) -> None:
    key = label, len(tensors), tensors[0].numel(), team().size
    others = _guards.get(key, [])
    has_duplicates = len(set(map(id, tensors))) < len(tensors)  # which a guard never accepts
    if len(others) >= _MOST_GUARDS or has_duplicates or recall(label, tensors) is not None:
        return
    extents = [(number, tensor.itemsize, span_of(tensor)) for number, tensor in enumerate(read)]
    on_cpu = all([tensor.is_cpu for tensor in tensors])
    remainders = None if on_cpu else _remainders([tensor.data_ptr() for tensor in tensors])
    guard = _Guard(guard_for(*tensors), extents, remainders, weakref.ref(entry, partial(_drop_orphans, _guards, key)))
    _guards[key] = [guard, *_guards.get(key, [])]


def _drop_orphans(guards: dict[Hashable, list[_Guard]], key: Hashable, _: object) -> None:
    if alive := [guard for guard in guards.pop(key, []) if guard.entry() is not None]:
        guards[key] = alive
