"""Vectors that are partial or strided in memory. No byte outside the elements asked for is touched."""

from __future__ import annotations

from typing import Literal

from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.values import Operand, Pointer, Value, ir_suffix, ir_type

Spacing = Literal["unit", "zero", "any"]
"""What is known of a stride when the kernel is compiled."""


def spacing_of(stride: int, itemsize: int) -> Spacing:
    return "unit" if stride == itemsize else "zero" if stride == 0 else "any"


def step_of(spacing: Spacing, stride: Operand, itemsize: int) -> Operand:
    """The stride in bytes: a constant where the spacing fixes it."""
    return {"unit": itemsize, "zero": 0, "any": stride}[spacing]


def load(k: Builder, pointer: Pointer, lanes: int, count: Operand = None, step: Operand = None) -> Value:
    """The first `count` lanes (0 to `lanes`; all if None), `step` bytes apart. The others are zero."""
    if lanes == 1:
        return k.load(pointer)
    if step is not None and not (isinstance(step, int) and step == pointer.itemsize):
        return _load_strided(k, pointer, lanes, count, step)
    if count is None:
        return k.load(pointer, lanes)
    dtype = pointer.dtype
    if pointer.itemsize < k.target.masked_load_from:
        return k.branch(
            count >= lanes, lambda: [k.load(pointer, lanes)], lambda: [_load_pieces(k, pointer, lanes, count)]
        )[0]
    mask, zeros = k.first_lanes(count, lanes, dtype), k.value(0, dtype, lanes)
    return k.compute(
        k.call(zeros.type, f"masked.load.{ir_suffix(dtype, lanes)}.p0", pointer, "i32 1", mask, zeros), dtype, lanes
    )


def store(k: Builder, pointer: Pointer, value: Value, count: Operand = None, step: Operand = None) -> None:
    """The first `count` lanes of `value`, `step` bytes apart."""
    lanes = value.lanes
    if lanes > 1 and step is not None and not (isinstance(step, int) and step == pointer.itemsize):
        with k.loop(lanes if count is None else count, (k.spill(value), pointer.itemsize), (pointer, step)) as (
            _,
            lane,
            place,
        ):
            k.store(place, k.load(lane))
    elif count is None or lanes == 1:
        k.store(pointer, value)
    elif k.target.has_masks:
        mask = k.first_lanes(count, lanes)
        k.emit(k.call("void", f"masked.store.{ir_suffix(value.dtype, lanes)}.p0", value, pointer, "i32 1", mask))
    else:
        with k.either(count >= lanes) as (whole, partial):
            with whole:
                k.store(pointer, value)
            with partial:
                _store_pieces(k, pointer, value, count)


def gather(k: Builder, addresses: Value, dtype: str) -> Value:
    lanes = addresses.lanes
    pointers = f"<{lanes} x ptr> {k.assign(f'inttoptr {addresses} to <{lanes} x ptr>')}"
    name, type_ = f"masked.gather.{ir_suffix(dtype, lanes)}.v{lanes}p0", ir_type(dtype, lanes)
    return k.compute(k.call(type_, name, pointers, "i32 1", k.value(1, "mask", lanes), f"{type_} poison"), dtype, lanes)


def _load_strided(k: Builder, pointer: Pointer, lanes: int, count: Operand, step: Operand) -> Value:
    def read() -> Value:
        if isinstance(step, int) and step == 0:
            return k.value(k.load(pointer), pointer.dtype, lanes)
        index = k.iota(lanes, "int64")
        return gather(
            k, (index if count is None else k.minimum(index, count - 1)) * step + pointer.address, pointer.dtype
        )

    if count is None:
        return read()
    some = k.branch(count > 0, lambda: [read()], lambda: [k.value(0, pointer.dtype, lanes)])[0]
    return k.select(k.first_lanes(count, lanes, pointer.dtype), some, 0)


def _load_pieces(k: Builder, pointer: Pointer, lanes: int, count: Value) -> Value:
    """Fewer than `lanes` elements, as a piece for each set bit of `count`, from the end backwards."""
    tail = k.value(0, pointer.dtype, 1)
    size = 1
    while size < lanes:
        zeros = k.value(0, pointer.dtype, size)
        grown = k.variable(_joined(k, tail, zeros))
        with k.when((count & size).differs(0)):
            grown.value = _joined(k, k.load(pointer.at(count & -2 * size), size), tail)
        tail, size = grown.value, 2 * size
    return tail


def _joined(k: Builder, low: Value, high: Value) -> Value:
    if low.lanes > 1:
        return k.shuffle([low, high], range(2 * low.lanes))
    return k.compute(f"insertelement {k.value(low, low.dtype, 2)}, {high}, i32 1", low.dtype, 2)


def _store_pieces(k: Builder, pointer: Pointer, value: Value, count: Value) -> None:
    while value.lanes > 1:
        size = value.lanes // 2
        rest = k.variable(k.shuffle([value], range(size)))
        with k.when((count & size).differs(0)):
            k.store(pointer.at(count & -2 * size), rest.value)
            rest.value = k.shuffle([value], range(size, 2 * size))
        value = rest.value
