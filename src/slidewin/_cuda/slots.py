"""The second stage of a parameter's gradient computes gradient[k, t] = the sum over s of slots[s, t, k].

Bytes: the slots and the gradient, once each. The sum is in float64 and in a fixed order, so it is repeatable.
"""

from __future__ import annotations

import triton
import triton.language as tl

from slidewin._core import Buffer, ceil_div
from slidewin._cuda.lanes import Lanes, block_number, dot, lanes_over, unravel
from slidewin._cuda.launch import WARP, CudaProgram, KernelCall, element_strides, fixed

SLOTS_AT_ONCE = 32
"""A thread block adds so many slots in each step, for a warp's width of entries."""


@triton.jit
def add_slots_kernel(
    slots: tl.tensor, gradient: tl.tensor, strides: tl.tuple, entries: Lanes, count: tl.tensor, at_once: tl.constexpr
) -> None:
    entry = block_number(entries) * 32 + tl.arange(0, 32)
    sums = tl.full((at_once, 32), 0, tl.float64)
    for first in range(0, count, at_once):
        slot = first + tl.arange(0, at_once)[:, None]
        mask = (slot < count) & (entry < entries.total)[None, :]
        sums += tl.load(slots + slot * entries.total + entry[None, :], mask, 0).to(tl.float64)
    totals = tl.sum(sums, 0).to(slots.dtype.element_ty).to(gradient.dtype.element_ty)
    tl.store(gradient + dot(unravel(entry, entries), strides), totals, entry < entries.total)


def lower_add_slots(program: CudaProgram, slots: Buffer, gradient: Buffer) -> None:
    """Sets `gradient` to the sum of the rows of `slots`, in which the channels are innermost."""
    count, shape, strides = slots.shape[0], gradient.shape, element_strides(gradient)
    entries = lanes_over(shape, [0, *range(len(shape) - 1, 1, -1)])
    arguments = (strides, entries, count, fixed(SLOTS_AT_ONCE))
    end = sum(size * stride for size, stride in zip(shape, strides, strict=True))
    reach = max(end, (count + SLOTS_AT_ONCE) * entries.total)
    program.add(KernelCall(add_slots_kernel, (slots, gradient), arguments, ceil_div(entries.total, WARP), reach))
