"""How a kernel meets its caller: `void kernel(frame)`, entered by each thread that has claimed a task.

The frame holds what changes from call to call. The plan holds what the shapes fix: a kernel's
arguments, a nest of tuples whose leaves are ints, floats and tables, flattened into one block of words.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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

    FLAGS is the address of the call's `Flag`s. The thread has claimed this TASK, and the function at CLAIM, given the
    frame, puts the next one there.
    """

    PLAN, SCRATCH, FLAGS, TASK, CLAIM, OPERANDS = range(6)


class Flag:
    """These are the indices of the flags that all the launches of a call share."""

    FAILED, RANGE_ERROR, COUNT = range(3)
    ALWAYS = -1
    """A launch that waits for no flag has this in the place of one."""


NO_TASK = -1
MOST_OPERANDS = 16
LINE = 64
"""Memory is laid out and prefetched in steps of so many bytes: the widest vector, and the shortest cache line."""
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

    def nested(self, pointers: Mapping[int, Pointer], scratch: Operand, tasks: Value) -> Frame:
        """Returns the frame of a kernel that runs inside this one, on other arrays and on scratch from that offset."""
        return _NestedFrame(self.k, pointers, self.scratch + scratch, tasks)

    @contextmanager
    def tasks(self) -> Iterator[Value]:
        """Loops over the numbers of the tasks that this thread claims, of as many as the `KernelPlan` has."""
        k, frame = self.k, self.k.frame
        task = k.variable(frame[FrameWord.TASK])
        with k.repeat_while(lambda: task.value > NO_TASK):
            yield task.value
            k.call_address(frame[FrameWord.CLAIM], frame.address)
            task.value = frame[FrameWord.TASK]


def raise_flag(k: Builder, flag: int) -> None:
    Pointer(k.frame[FrameWord.FLAGS], "int64")[flag] = 1


def fail(k: Builder) -> None:
    """Says that the kernel has met a value that it cannot handle. The call then returns a status that is not zero."""
    raise_flag(k, Flag.FAILED)


class _NestedFrame(Frame):
    def __init__(self, k: Builder, pointers: Mapping[int, Pointer], scratch: Pointer, tasks: Value) -> None:
        self.k, self.scratch, self._pointers, self._tasks = k, scratch, pointers, tasks

    def pointer(self, number: int, dtype: Scalar) -> Pointer:
        return self._pointers[number].of(dtype)

    @contextmanager
    def tasks(self) -> Iterator[Value]:
        with self.k.loop(self._tasks) as (task,):
            yield task


def quotient(a: Value, b: Value) -> Value:
    """Returns a // b for operands that are not negative, by the cheaper unsigned division."""
    return (a.to("uint64") // b.to("uint64")).to("int64")
