"""Memory that is kept between calls, because the page faults of a large fresh result cost more than its kernel.

A block of memory is lent to one owner at a time: an object that every array on the block keeps alive. The block serves
the next result only once that owner has died. A size is kept from its second request on, so that a stream of new sizes
leaves nothing behind.
"""

from __future__ import annotations

import operator
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from slidewin._core.locks import fork_safe_lock
from slidewin._core.memory import address_of
from slidewin._core.window import round_up

REUSED_FROM = 2 << 20
"""Memory is kept from so many bytes on. The C library recycles smaller blocks well, and keeps them in the cache."""
DEFAULT_LIMIT = 512 << 20
MOST_BLOCKS = 32
PAGE = 4096
KEPT_WORKSPACE = 2 << 20
"""This is the largest workspace that waits for the next call, whatever size that needs."""

Bytes = NDArray[np.uint8]


class Block(ABC):
    """A block is memory that can be lent. Each kind has a method that gives None while the last owner is alive."""

    @abstractmethod
    def __init__(self, size: int) -> None:
        self.size = size

    def is_intact(self) -> bool:
        """Whether its borrowers have left the memory as it was allocated."""
        return True

    def serves(self, size: int) -> bool:
        return size == self.size


class _Loan:
    """A loan is the owner of a block's memory for one array, which has it as its base. So do that array's views."""

    __slots__ = ("__array_interface__", "__weakref__", "_memory")

    def __init__(self, memory: Bytes) -> None:
        self._memory = memory
        self.__array_interface__ = {"data": (address_of(memory), False), "shape": memory.shape, "typestr": "|u1"}


class ArrayBlock(Block):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._memory = fresh_bytes(size)
        self._owner: Callable[[], _Loan | None] = lambda: None

    def lend(self) -> Bytes | None:
        if self._owner() is not None:
            return None
        owner = _Loan(self._memory)
        self._owner = weakref.ref(owner)
        return np.asarray(owner, np.uint8)


class WorkspaceBlock(ArrayBlock):
    def serves(self, size: int) -> bool:
        """Any smaller need is served too, so a forward and a backward pass that take turns share one block."""
        return size <= self.size


SomeBlock = TypeVar("SomeBlock", bound=Block)
Borrowed = TypeVar("Borrowed")

Workspace = tuple[int, int, Bytes]
"""This is an address on a page's boundary, the bytes from there on, and what owns them."""

workspaces: list[Workspace] = []
"""No call is using these. A call returns its own to the list that it began with, which may be gone by then."""

_kept: list[Block] = []
"""The least recently used block comes first."""
_recent_requests: deque[tuple[type, int]] = deque(maxlen=2 * MOST_BLOCKS)
_limit = DEFAULT_LIMIT
_lock = fork_safe_lock()
_is_lending = False


def borrow(kind: type[SomeBlock], size: int, lend: Callable[[SomeBlock], Borrowed | None]) -> Borrowed:
    """Gives what `lend` makes of a block that has no owner: a kept one, or else a new one."""
    global _is_lending
    with _lock:
        if _is_lending:  # a finaliser or a signal handler has interrupted this thread's own search
            return cast(Borrowed, lend(kind(size)))
        try:
            _is_lending = True
            for block in _kept[::-1]:
                if type(block) is kind and block.serves(size) and (borrowed := lend(block)) is not None:
                    _kept.sort(key=lambda each: each is block)
                    return borrowed
            return cast(Borrowed, lend(_new_block(kind, size)))
        finally:
            _is_lending = False


def _new_block(kind: type[SomeBlock], size: int) -> SomeBlock:
    """If the block is kept, it replaces the smaller ones whose requests it can serve."""
    will_keep = (kind, size) in _recent_requests and size <= _limit
    _recent_requests.append((kind, size))
    _make_room(size if will_keep else 0)
    block = kind(size)
    if will_keep:
        _kept[:] = [old for old in _kept if not (type(old) is kind and old.size < size and block.serves(old.size))]
        _kept.append(block)
    return block


def fresh_bytes(size: int) -> Bytes:
    return np.empty(size, np.uint8)  # NumPy itself asks for huge pages


def allocate_bytes(size: int, kind: type[ArrayBlock] = ArrayBlock) -> Bytes:
    """Returns at least `size` bytes. Large sizes are rounded up by at most an eighth, so similar ones share blocks."""
    if size < REUSED_FROM:
        return fresh_bytes(size)
    return borrow(kind, round_up(size, 1 << (size.bit_length() - 4)), kind.lend)


def new_workspace(size: int) -> Workspace:
    memory = fresh_bytes(size + PAGE) if size <= KEPT_WORKSPACE else allocate_bytes(size + PAGE, WorkspaceBlock)
    return round_up(address_of(memory), PAGE), size, memory


def is_worth_keeping(workspace: Workspace) -> bool:
    _, size, _ = workspace
    return size <= KEPT_WORKSPACE and _limit > 0


def _make_room(size: int) -> None:
    """A block that is forgotten while it is lent lives on with its owner."""
    _kept[:] = [block for block in _kept if block.is_intact()]
    while _kept and (len(_kept) + bool(size) > MOST_BLOCKS or sum(block.size for block in _kept) + size > _limit):
        del _kept[0]


def _drop_workspaces() -> None:
    """Drops the kept workspaces, and those of the calls that are under way."""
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
    """Returns the most bytes that are kept for reuse. It starts at 512 MiB.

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
