"""How a kernel meets its caller: `void kernel(frame)`, entered once by each thread.

The frame holds what changes from call to call. The plan holds what the shapes fix: a kernel's
arguments, a nest of tuples whose leaves are ints, floats and tables, flattened into one block of words.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache
from itertools import count
from typing import TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from slidewin._core import opaque
from slidewin._core.window import Integers, offsets_of
from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.values import Operand, Pointer, Scalar, Value


class FrameWord:
    """These are the indices of the frame's words.

    COUNTERS is the address of the first thread's count of claimed tasks. FAILED and RANGE_ERROR are the addresses of
    two flags, which all the launches of a call share. THREADS is the number that share the kernel's tasks. THREAD is
    this one's number in its team, even if it has the tasks to itself.
    """

    PLAN, THREADS, THREAD, COUNTERS, COUNTER_PITCH, SCRATCH, FAILED, RANGE_ERROR, OPERANDS = range(9)


MOST_OPERANDS = 16
LINE = 64
"""A cache line has so many bytes."""
_INTS = frozenset([int])
_MOST_LISTED = 16
"""A replay computes so many offsets faster than NumPy does."""

Arguments = tuple[object, ...]
Numbers = NDArray[np.generic] | list[int]
"""A table is an array, or a short list of words. A replay fills such a list in without NumPy."""

# An argument is a number or an array when it is planned, and a run-time value or a pointer inside its kernel.
Int = TypeVar("Int", int, Value)
Float = TypeVar("Float", float, Value)
Table = TypeVar("Table", Numbers, Pointer)


def pack(arguments: Arguments) -> tuple[bytes, str]:
    """Returns the plan for these arguments, and a signature of their structure. A plan holds no address."""
    words: list[object] = []
    tables: list[tuple[int, Numbers]] = []
    parts: list[str] = []

    def walk(items: Arguments) -> None:
        parts.append("(")
        for item in items:
            if type(item) is int:
                words.append(item)
                parts.append("#")
            elif isinstance(item, tuple):
                if _INTS.issuperset(map(type, item)):  # as most are
                    words.extend(item)
                    parts.append(f"({'#' * len(item)})")
                else:
                    walk(item)
            elif item is None:
                parts.append("-")
            elif isinstance(item, (np.ndarray, list)):
                tables.append((len(words), item))
                words.append(0)
                parts.append(f"#{_type_of(item)}")
            else:
                words.append(item)
                parts.append("." if isinstance(item, float) else "#")
        parts.append(")")

    walk(arguments)
    signature = "".join(parts)
    formats = _formats_of(signature)
    for slot, table in tables:
        if isinstance(table, list):
            words[slot] = 8 * len(words)
            words += table
            formats += "q" * len(table)
    size, arrays = 8 * len(words), []
    for slot, table in tables:
        if not isinstance(table, list):
            arrays.append(_in_whole_words(table))
            words[slot] = size
            size += length_of(arrays[-1])
    plan = packed(formats, *words)
    return joined([plan, *arrays]) if arrays else plan, signature


@lru_cache(maxsize=1024)
def _formats_of(signature: str) -> str:
    """A signature has "#" for each word that is an integer, and "." for each that is a float."""
    return "".join(["q" if sign == "#" else "d" for sign in signature if sign in "#."])


def table_of_offsets(indices: Integers, strides: Sequence[int]) -> Numbers:
    """Returns the offset of each row of indices."""
    if len(indices) > _MOST_LISTED:
        return offsets_of(indices, strides)
    return [sum(map(operator.mul, strides, row)) for row in indices.tolist()]


def rows_in(table: Numbers) -> int:
    return len(table) if isinstance(table, list) else length_of(table)


def _type_of(table: Numbers) -> Scalar:
    return "int64" if isinstance(table, list) else _name_of(table.dtype)


@cache
def _name_of(dtype: np.dtype[np.generic]) -> Scalar:
    return cast(Scalar, dtype.name)


packed, joined, length_of = opaque(struct.pack), opaque(b"".join), opaque(len)
_bytes_of = opaque(np.ndarray.tobytes)


def _in_whole_words(table: NDArray[np.generic]) -> bytes:
    data = _bytes_of(table)
    return data if table.dtype.itemsize == 8 else data + opaque(bytes)(-length_of(data) % 8)


class Frame:
    """A kernel finds its operands, its thread's scratch and its tasks here."""

    def __init__(self, k: Builder) -> None:
        self.k = k
        self._plan = Pointer(k.frame[FrameWord.PLAN], "int64")
        self.scratch = Pointer(k.frame[FrameWord.SCRATCH], "uint8")

    def _word(self, base: Pointer, slot: int, dtype: Scalar = "int64") -> Value:
        return Value(self.k, lambda: self.k.load(base.at(slot).of(dtype), constant=True), dtype)

    def pointer(self, number: int, dtype: Scalar) -> Pointer:
        """Returns the address of the launch's operand that has this number."""
        return Pointer(self._word(self.k.frame, FrameWord.OPERANDS + number), dtype)

    def unpack(self, arguments: Arguments) -> object:
        """Returns `arguments` with each number replaced by its run-time value, and each table by a pointer."""
        slots = count()

        def walk(item: object) -> object:
            if isinstance(item, tuple):
                items = [walk(part) for part in item]
                return item._make(items) if hasattr(item, "_make") else tuple(items)
            if item is None:
                return None
            word = self._word(self._plan, next(slots), "float64" if isinstance(item, float) else "int64")
            if isinstance(item, (np.ndarray, list)):
                return Pointer(Value(self.k, lambda: self._plan.address + word, "int64"), _type_of(item))
            return word

        return walk(arguments)

    def nested(self, pointers: Mapping[int, Pointer], scratch: Operand) -> Frame:
        """Returns the frame of a kernel that runs inside this one, on other arrays and on scratch from that offset."""
        return _NestedFrame(self.k, pointers, self.scratch + scratch)

    def tasks(self, total: Operand, backwards: Value | None = None) -> AbstractContextManager[Value]:
        """Loops over the numbers of the tasks that this thread claims."""
        return shared_tasks(self.k, self.k.frame, total, backwards)


def fail(k: Builder) -> None:
    """Says that the kernel has met a value that it cannot handle. The call then returns a status that is not zero."""
    Pointer(k.frame[FrameWord.FAILED], "int64")[0] = 1


def has_failed(k: Builder) -> Value:
    """Whether an earlier launch of this call has failed."""
    return Pointer(k.frame[FrameWord.FAILED], "int64")[0].differs(0)


@contextmanager
def shared_tasks(k: Builder, frame: Pointer, total: Operand, backwards: Value | None = None) -> Iterator[Value]:
    """Runs each of `total` tasks on some thread.

    A thread starts on its own share, whose data it probably still caches, and then helps the others. Where
    `backwards` holds, each share is taken from its end.
    """
    threads = frame[FrameWord.THREADS]
    with k.loop(threads) as (visited,):
        owner = frame[FrameWord.THREAD] + visited
        owner -= quotient(owner, threads) * threads
        first, end = (quotient(total * share, threads) for share in (owner, owner + 1))
        claimed = Pointer(frame[FrameWord.COUNTERS], "int64") + owner * frame[FrameWord.COUNTER_PITCH]
        task = k.variable(first + k.atomic("add", claimed, 1))
        with k.repeat_while(lambda: task.value < end):
            yield task.value if backwards is None else k.select(backwards, first + end - 1 - task.value, task.value)
            task.value = first + k.atomic("add", claimed, 1)


class _NestedFrame(Frame):
    def __init__(self, k: Builder, pointers: Mapping[int, Pointer], scratch: Pointer) -> None:
        self.k, self.scratch, self._pointers = k, scratch, pointers

    def pointer(self, number: int, dtype: Scalar) -> Pointer:
        return self._pointers[number].of(dtype)

    @contextmanager
    def tasks(self, total: Operand, backwards: Value | None = None) -> Iterator[Value]:
        with self.k.loop(total) as (task,):
            yield task


def quotient(a: Value, b: Value) -> Value:
    """Returns a // b for operands that are not negative, by the cheaper unsigned division."""
    return (a.to("uint64") // b.to("uint64")).to("int64")
