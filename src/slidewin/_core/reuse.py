"""Memory that is kept between calls, because the page faults of a large fresh result cost more than its kernel.

A result is made on a block that we hold too. Once nothing else refers to the block, it serves the next result of its
size. A size is kept only from its second request on, so that a stream of new sizes leaves nothing behind.
"""

from __future__ import annotations

import operator
import sys
import weakref
from collections import deque
from typing import Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from slidewin._core.locks import fork_safe_lock
from slidewin._core.memory import address_of
from slidewin._core.window import round_up

REUSED_FROM = 2 << 20
"""Bytes. The C library recycles smaller blocks well, and hands out the one that is likeliest to be in the cache."""
DEFAULT_LIMIT = 512 << 20
MOST_BLOCKS = 32
PAGE = 4096
KEPT_WORKSPACE = 2 << 20
"""The largest workspace that waits for the next call, whatever size that needs."""

Memory = TypeVar("Memory")
Bytes = NDArray[np.uint8]


def references_to(value: object) -> int:
    """Strong and weak ones, and a constant number that counting them takes."""
    return sys.getrefcount(value) + weakref.getweakrefcount(value)


class Block(Generic[Memory]):
    """A subclass allocates `memory`, an object that every array on it refers to."""

    memory: Memory

    def __init__(self, size: int) -> None:
        self.size = size

    def references(self) -> int:
        return references_to(self.memory)

    def is_intact(self) -> bool:
        """Whether its users have left it as it was allocated."""
        return True

    def serves(self, size: int) -> bool:
        return size == self.size


class ArrayBlock(Block[Bytes]):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.memory = fresh_bytes(size)

    def is_intact(self) -> bool:
        """It is a result's `base`, which can be made read-only, resized, or given another shape, strides or dtype."""
        array = self.memory
        return array.flags.writeable and (array.shape, array.strides, array.dtype) == ((self.size,), (1,), np.uint8)


class WorkspaceBlock(ArrayBlock):
    def serves(self, size: int) -> bool:
        """So programs that take turns, as a forward and a backward pass do, need only one."""
        return size <= self.size


Workspace = tuple[int, int, Bytes]
"""An address on a page's boundary, the bytes from there on, and what owns them."""

workspaces: list[Workspace] = []
"""Those that no call is using. A call returns its own to the list that it began with, which may be gone by then."""

_kept: list[tuple[Block[object], int]] = []
"""Each block with its `references` when idle, the least recently used first."""
_recent_requests: deque[tuple[type, int]] = deque(maxlen=2 * MOST_BLOCKS)
_limit = DEFAULT_LIMIT
_lock = fork_safe_lock()


def allocate(kind: type[Block[Memory]], size: int) -> Memory:
    """Memory that nothing else refers to. It is not handed out again while the caller, or any array, holds it."""
    with _lock:
        for place in reversed(range(len(_kept))):
            kept, idle = _kept[place]
            if type(kept) is kind and kept.serves(size) and kept.references() == idle and kept.is_intact():
                memory = cast(Memory, kept.memory)
                _kept.append(_kept.pop(place))
                return memory
        will_keep = (kind, size) in _recent_requests and size <= _limit
        _recent_requests.append((kind, size))
        _make_room(size if will_keep else 0)
        block = kind(size)
        if will_keep:
            _kept[:] = [(old, idle) for old, idle in _kept if not _is_superseded(old, idle, block)]
            _kept.append((block, block.references()))  # type: ignore[arg-type]
        return block.memory


def _is_superseded(old: Block[object], idle: int, new: Block[Memory]) -> bool:
    return type(old) is type(new) and new.serves(old.size) and old.references() == idle


def fresh_bytes(size: int) -> Bytes:
    return np.empty(size, np.uint8)  # NumPy itself asks for huge pages


def allocate_bytes(size: int, kind: type[ArrayBlock] = ArrayBlock) -> Bytes:
    """At least `size` bytes. Large sizes are rounded up by at most an eighth, so that similar ones share blocks."""
    if size < REUSED_FROM:
        return fresh_bytes(size)
    return allocate(kind, round_up(size, 1 << (size.bit_length() - 4)))


def new_workspace(size: int) -> Workspace:
    memory = fresh_bytes(size + PAGE) if size <= KEPT_WORKSPACE else allocate_bytes(size + PAGE, WorkspaceBlock)
    return round_up(address_of(memory), PAGE), size, memory


def is_worth_keeping(workspace: Workspace) -> bool:
    _, size, _ = workspace
    return size <= KEPT_WORKSPACE and _limit > 0


def _make_room(size: int) -> None:
    """A block that is forgotten while in use lives on with its users."""
    _kept[:] = [(block, idle) for block, idle in _kept if block.is_intact()]
    while _kept and (len(_kept) + bool(size) > MOST_BLOCKS or sum(block.size for block, _ in _kept) + size > _limit):
        del _kept[0]


def _drop_workspaces() -> None:
    """Those of calls that are under way too."""
    global workspaces
    dropped, workspaces = workspaces, []
    dropped.clear()


def set_reuse_limit(nbytes: int) -> None:
    """Keep at most `nbytes` of large results' memory for later calls. 0 switches reuse off.

    >>> before = get_reuse_limit()
    >>> set_reuse_limit(0)
    >>> get_reuse_limit()
    0
    >>> set_reuse_limit(before)
    """
    global _limit
    if isinstance(nbytes, bool) or not hasattr(nbytes, "__index__"):
        raise TypeError(f"nbytes={nbytes!r} must be an integer")
    if operator.index(nbytes) < 0:
        raise ValueError(f"nbytes={nbytes!r} must not be negative")
    with _lock:
        _limit = operator.index(nbytes)
        _make_room(0)
        _drop_workspaces()


def get_reuse_limit() -> int:
    """The most bytes that are kept for reuse. It starts at 512 MiB.

    >>> get_reuse_limit() >= 0
    True
    """
    return _limit


def release_memory() -> None:
    """Give up all memory that is kept for reuse. Results that are still in use stay valid.

    >>> release_memory()
    """
    with _lock:
        _kept.clear()
        _recent_requests.clear()
        _drop_workspaces()
