"""The last stage of the parameters' gradients computes gradient[k, t] = the sum over s of slots[s, t, k].

A slot holds a warp's sums for the weight and then those for the bias. A few hundred entries cannot occupy a GPU, so
a first level adds each group of slots in a thread block of its own, and a second adds the groups.

Bytes: the slots and the gradients, once each. The sums are in float64 and in a fixed order, so they are repeatable.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import triton
import triton.language as tl

from slidewin._core import Buffer, Shape, ceil_div, contiguous
from slidewin._core.memory import reach as span
from slidewin._cuda.lanes import Lanes, block_number, dot, lanes_over, unravel
from slidewin._cuda.launch import WARP, CudaProgram, KernelCall, element_strides, fixed

ENTRIES = tl.constexpr(WARP)
"""A thread block takes so many entries of each slot."""
SLOTS_AT_ONCE = 32
"""A thread block adds so many slots in each step. They make one group."""
MOST_STEPS = 4
"""The second level adds so many groups of slots sooner than a first level could be launched."""


class Gradient(NamedTuple):
    """A gradient's `entries` lie in each slot from `first` on, with the channels innermost."""

    first: int
    entries: Lanes
    strides: Shape


@triton.jit
def _load_group(slots: tl.tensor, shape: tl.tuple, first: tl.tensor, entry: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Returns some entries of `size` slots, in float64, with zeros outside the `shape` of all the slots."""
    slot = first + tl.arange(0, size)[:, None]
    mask = (slot < shape[0]) & (entry < shape[1])[None, :]
    return tl.load(slots + slot * shape[1] + entry[None, :], mask, 0).to(tl.float64)


@triton.jit
def add_groups_kernel(slots: tl.tensor, groups: tl.tensor, shape: tl.tuple, blocks: Lanes, size: tl.constexpr) -> None:
    group, part = unravel(block_number(blocks), blocks)
    entry = part * ENTRIES + tl.arange(0, ENTRIES)
    totals = tl.sum(_load_group(slots, shape, group * size, entry, size), 0)
    tl.store(groups + group * shape[1] + entry, totals, entry < shape[1])


@triton.jit
def _store_share(pointer: tl.tensor, gradient: Gradient, entry: tl.tensor, totals: tl.tensor) -> None:
    """Writes those of the totals that belong to this gradient. Only float64 keeps more than float32's digits."""
    number = entry - gradient.first
    if pointer.dtype.element_ty != tl.float64:
        totals = totals.to(tl.float32)
    place = unravel(tl.maximum(number, 0), gradient.entries)
    belongs = (number >= 0) & (number < gradient.entries.total)
    tl.store(pointer + dot(place, gradient.strides), totals.to(pointer.dtype.element_ty), belongs)


@triton.jit
def add_slots_kernel(
    slots: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    shape: tl.tuple,
    of_weight: Gradient,
    of_bias: Gradient,
    size: tl.constexpr,
) -> None:
    entry = tl.program_id(0).to(shape[1].dtype) * ENTRIES + tl.arange(0, ENTRIES)  # type: ignore[attr-defined]
    sums = tl.full((size, ENTRIES), 0, tl.float64)
    for first in range(0, shape[0], size):
        sums += _load_group(slots, shape, first, entry, size)
    totals = tl.sum(sums, 0)
    if dweight is not None:
        _store_share(dweight, of_weight, entry, totals)
    if dbias is not None:
        _store_share(dbias, of_bias, entry, totals)


def entry_count(gradient: Buffer | None) -> int:
    return math.prod(gradient.shape) if gradient else 0


def lower_add_slots(program: CudaProgram, slots: Buffer, dweight: Buffer | None, dbias: Buffer | None) -> None:
    """Sets the gradients to the sums of the rows of `slots`."""
    count, entries = slots.shape
    parts, size = ceil_div(entries, ENTRIES.value), fixed(SLOTS_AT_ONCE)
    ends = [span(each.shape, element_strides(each))[1] for each in (dweight, dbias) if each]
    reach = max((count + SLOTS_AT_ONCE) * entries, *ends)
    if count > MOST_STEPS * SLOTS_AT_ONCE:
        groups = program.temporary(contiguous("float64", (ceil_div(count, SLOTS_AT_ONCE), entries)))
        blocks = lanes_over((groups.shape[0], parts), [1, 0])
        program.add(KernelCall(add_groups_kernel, (slots, groups), (slots.shape, blocks, size), blocks.total, reach))
        slots = groups
    arguments = (slots.shape, _placed(dweight, 0), _placed(dbias, entry_count(dweight)), size)
    program.add(KernelCall(add_slots_kernel, (slots, dweight, dbias), arguments, parts, reach))


def _placed(gradient: Buffer | None, first: int) -> Gradient | None:
    if gradient is None:
        return None
    entries = lanes_over(gradient.shape, [0, *range(len(gradient.shape) - 1, 1, -1)])
    return Gradient(first, entries, element_strides(gradient))
