"""Vectors that are partial or strided in memory. No byte outside the elements asked for is touched."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import LINE
from slidewin._cpu.jit.values import Operand, Pointer, Value, ir_suffix, ir_type

Spacing = Literal["unit", "zero", "any"]
"""This much is known of a stride when the kernel is compiled: it is one element, it is 0, or it may be anything."""

PREFETCH_FROM = 12 << 20
"""A kernel that reads and writes fewer bytes is likely to find them in a cache.

The last level is shared, in a virtual machine with strangers too, so its size would say little.
"""
IN_PLACE_PREFETCH_FROM = 32 << 20
"""Where blocks read long runs as they lie, the hardware keeps up with the last level. Prefetching gets in its way."""
STREAM_FROM = 24 << 20
"""If a kernel reads and writes more bytes, no cache would hold the result beside the inputs.

Copies and most norms read memory in order, and with vectors of a whole line prefetch only from here on.
"""
_LONG_FILL = 2048
"""From so many bytes on, a string instruction repays its slow start."""


def prefetch_limit(vector_bytes: int, limit: int) -> int:
    """Returns the bytes from which a kernel that reads in order prefetches. Vectors under a line need it sooner."""
    return limit if vector_bytes == LINE else min(limit, PREFETCH_FROM)


def spacing_of(stride: int, itemsize: int) -> Spacing:
    if stride == itemsize:
        return "unit"
    return "zero" if stride == 0 else "any"


def step_of(spacing: Spacing, stride: Operand, itemsize: int) -> Operand:
    """Returns the stride in bytes, as a constant where the spacing fixes it."""
    if spacing == "any":
        return stride
    return itemsize if spacing == "unit" else 0


def load(k: Builder, pointer: Pointer, lanes: int, count: Value | None = None, step: Operand | None = None) -> Value:
    """Reads the first `count` lanes (0 to `lanes`; all if None), `step` bytes apart. The other lanes are zero."""
    return load_each(k, [pointer], lanes, count, step)[0]


def store(k: Builder, pointer: Pointer, value: Value, count: Value | None = None, step: Operand | None = None) -> None:
    """Writes the first `count` lanes of `value`, `step` bytes apart."""
    store_each(k, [pointer], [value], count, step)


def load_each(
    k: Builder, pointers: Sequence[Pointer], lanes: int, count: Value | None, step: Operand | None
) -> list[Value]:
    """Does `load` at several places, which share the branches that a count may need."""

    def whole() -> list[Value]:
        return [k.load(pointer, lanes) for pointer in pointers]

    if lanes > 1 and step is not None and _is_strided(pointers[0], step):
        return [_load_strided(k, pointer, lanes, count, step) for pointer in pointers]
    if count is None or lanes == 1:
        return whole()
    dtype = pointers[0].dtype
    if pointers[0].itemsize < k.target.masked_load_from:
        return k.branch(count >= lanes, whole, lambda: _load_pieces(k, pointers, lanes, count))
    mask, zeros = k.first_lanes(count, lanes, dtype), k.value(0, dtype, lanes)
    name = f"masked.load.{ir_suffix(dtype, lanes)}.p0"
    return [k.compute(k.call(zeros.type, name, pointer, "i32 1", mask, zeros), dtype, lanes) for pointer in pointers]


def store_each(
    k: Builder, pointers: Sequence[Pointer], values: Sequence[Value], count: Value | None, step: Operand | None
) -> None:
    lanes, pairs = values[0].lanes, list(zip(pointers, values, strict=True))
    if lanes > 1 and step is not None and _is_strided(pointers[0], step):
        spilled = k.spill(values)
        with k.loop(lanes if count is None else count) as (lane,):
            for number, pointer in enumerate(pointers):
                k.store(pointer + lane * step, spilled[lane + number * lanes])
    elif count is None or lanes == 1:
        for pointer, value in pairs:
            k.store(pointer, value)
    elif k.target.has_masks:
        mask = k.first_lanes(count, lanes)
        for pointer, value in pairs:
            k.emit(k.call("void", f"masked.store.{ir_suffix(value.dtype, lanes)}.p0", value, pointer, "i32 1", mask))
    else:
        with k.either(count >= lanes) as (whole, partial):
            with whole:
                store_each(k, pointers, values, None, step)
            with partial:
                _store_pieces(k, pointers, values, count)


def store_every_other(k: Builder, pointer: Pointer, value: Value, count: Value | None) -> None:
    """Writes the lanes two elements apart, and leaves those in between. The target must have masks."""
    lanes = value.lanes
    for half in (0, 1):
        picks = [(half * lanes + place) // 2 for place in range(lanes)]
        mask = k.constants([1 - place % 2 for place in range(lanes)], "mask")
        if count is not None:
            mask &= k.constants(picks, "int32") < count
        name, spread = f"masked.store.{ir_suffix(value.dtype, lanes)}.p0", k.shuffle([value], picks)
        k.emit(k.call("void", name, spread, pointer.at(half * lanes), "i32 1", mask))


def stream(k: Builder, pointer: Pointer, vectors: Sequence[Value], ahead: Operand) -> None:
    """Stores neighbouring vectors. If they are whole lines, those are not read first, and do not stay in the caches.

    An ordinary store first reads its line from memory. Where one is needed, this prefetches so many bytes `ahead`.
    """
    lanes = vectors[0].lanes
    is_whole = len(vectors) * lanes * pointer.itemsize % LINE == 0
    with k.either((pointer.address & LINE - 1).equals(0) & k.value(is_whole, "mask"), likely=True) as (lines, others):
        with lines:
            for number, vector in enumerate(vectors):
                k.store_past_caches(pointer.at(number * lanes), vector)
        with others:
            for number, vector in enumerate(vectors):
                if number * lanes * pointer.itemsize % LINE == 0:
                    k.prefetch(pointer.at(number * lanes) + ahead)
                k.store(pointer.at(number * lanes), vector)


def each_vector(k: Builder, run: Operand, lanes: int, emit: Callable[[Value, Value | None], None]) -> None:
    """Calls `emit(first, count)` for the whole vectors of a run, whose count is None, and then for its tail."""
    whole = k.value(run) & -lanes
    with k.loop(whole, step=lanes) as (first,):
        emit(first, None)
    with k.when(whole < run):
        emit(whole, run - whole)


def zero(k: Builder, pointer: Pointer, run: Operand) -> None:
    """Clears a run of elements. Where it can, a long one takes the instruction that does not read lines first."""
    lanes, size = k.target.vector_bytes // pointer.itemsize, k.value(run) * pointer.itemsize
    if k.target.string_fill is not None:
        with k.when(size >= _LONG_FILL):
            k.emit(f"call {k.target.string_fill}({pointer.address}, {size}, i64 0)")
        run = k.select(size >= _LONG_FILL, 0, run)
    zeros = k.value(0, pointer.dtype, lanes)
    each_vector(k, run, lanes, lambda first, count: store(k, pointer.at(first), zeros, count))


def _is_strided(pointer: Pointer, step: Operand) -> bool:
    return not (isinstance(step, int) and step == pointer.itemsize)


def gather(k: Builder, base: Pointer, offsets: Value) -> Value:
    """Reads the elements at so many bytes from `base`. 32-bit offsets take half the instructions of 64-bit ones."""
    lanes, dtype = offsets.lanes, base.dtype
    pointers = f"<{lanes} x ptr> {k.assign(f'getelementptr i8, {base}, {offsets}')}"
    name, type_ = f"masked.gather.{ir_suffix(dtype, lanes)}.v{lanes}p0", ir_type(dtype, lanes)
    everywhere = k.value(1, "mask", lanes)
    return k.compute(k.call(type_, name, pointers, "i32 1", everywhere, f"{type_} poison"), dtype, lanes)


def _load_strided(k: Builder, pointer: Pointer, lanes: int, count: Value | None, step: Operand) -> Value:
    def read() -> Value:
        if isinstance(step, int) and step == 0:
            return k.value(k.load(pointer), pointer.dtype, lanes)
        index = k.iota(lanes, "int64")
        return gather(k, pointer, (index if count is None else k.minimum(index, count - 1)) * step)

    if count is None:
        return read()
    some = k.branch(count > 0, lambda: [read()], lambda: [k.value(0, pointer.dtype, lanes)])[0]
    return k.select(k.first_lanes(count, lanes, pointer.dtype), some, 0)


def _load_pieces(k: Builder, pointers: Sequence[Pointer], lanes: int, count: Value) -> list[Value]:
    """Reads fewer than `lanes` elements, as a piece for each set bit of `count`, from the end backwards."""
    tails = [k.value(0, pointer.dtype) for pointer in pointers]
    while (size := tails[0].lanes) < lanes:
        grown = [k.variable(_joined(k, tail, k.value(0, tail.dtype, size))) for tail in tails]
        with k.when((count & size).differs(0)):
            for register, pointer, tail in zip(grown, pointers, tails, strict=True):
                register.value = _joined(k, k.load(pointer.at(count & -2 * size), size), tail)
        tails = [register.value for register in grown]
    return tails


def _joined(k: Builder, low: Value, high: Value) -> Value:
    if low.lanes > 1:
        return k.shuffle([low, high], range(2 * low.lanes))
    return k.compute(f"insertelement {k.value(low, low.dtype, 2)}, {high}, i32 1", low.dtype, 2)


def _store_pieces(k: Builder, pointers: Sequence[Pointer], values: Sequence[Value], count: Value) -> None:
    while size := values[0].lanes // 2:
        rests = [k.variable(k.shuffle([value], range(size))) for value in values]
        with k.when((count & size).differs(0)):
            for rest, pointer, value in zip(rests, pointers, values, strict=True):
                k.store(pointer.at(count & -2 * size), rest.value)
                rest.value = k.shuffle([value], range(size, 2 * size))
        values = [rest.value for rest in rests]
