"""Copying and filling, for any strides: target[i] = source[i], or a constant.

Bytes: the source and the target, once each. A thread moves one element.
"""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl

from slidewin._core import ITEMSIZE, Buffer, Program, axis_order, ceil_div
from slidewin._core.memory import reach
from slidewin._cuda.lanes import Lanes, dot, lanes_over, locate
from slidewin._cuda.launch import WARP, KernelCall, add_launch, element_strides, fixed

WARPS = 4


def launch_per_element(
    program: Program[KernelCall],
    kernel: triton.JITFunction,
    operands: Sequence[Buffer | None],
    arguments: tuple[object, ...],
    over: Buffer,
) -> None:
    """One thread for each element of `over`. The kernel's last parameters are the lanes and a block's threads."""
    lanes = lanes_over(over.shape, axis_order(over.shape, over.strides)[::-1])
    threads = WARPS * WARP
    ends = [reach(buffer.shape, buffer.strides)[1] // ITEMSIZE[buffer.dtype] for buffer in operands if buffer]
    blocks = ceil_div(lanes.total, threads)
    arguments = (*arguments, lanes, fixed(threads))
    add_launch(program, kernel, operands, arguments, blocks=blocks, warps=WARPS, reach=max(lanes.total, *ends))


@triton.jit
def copy_kernel(
    source: tl.tensor,
    target: tl.tensor,
    source_strides: tl.tuple,
    target_strides: tl.tuple,
    lanes: Lanes,
    threads: tl.constexpr,
) -> None:
    place, live = locate(lanes, threads)
    tl.store(target + dot(place, target_strides), tl.load(source + dot(place, source_strides), live, 0), live)


@triton.jit
def fill_kernel(target: tl.tensor, strides: tl.tuple, value: tl.constexpr, lanes: Lanes, threads: tl.constexpr) -> None:
    place, live = locate(lanes, threads)
    tl.store(target + dot(place, strides), tl.full((threads, 1), value, target.dtype.element_ty), live)


def lower_copy(program: Program[KernelCall], source: Buffer, target: Buffer) -> None:
    strides = element_strides(source), element_strides(target)
    launch_per_element(program, copy_kernel, (source, target), strides, over=target)


def lower_fill(program: Program[KernelCall], target: Buffer, value: int) -> None:
    launch_per_element(program, fill_kernel, (target,), (element_strides(target), fixed(value)), over=target)
