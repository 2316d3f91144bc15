"""These kernels copy and fill, for any strides: target[i] = source[i], or a constant.

Bytes: the source and the target, once each. A thread moves one element.
"""

from __future__ import annotations

import triton
import triton.language as tl

from slidewin._core import Buffer, axis_order
from slidewin._core.memory import reach
from slidewin._cuda.lanes import Lanes, dot, lanes_over, locate
from slidewin._cuda.launch import THREADS, CudaProgram, KernelCall, element_strides, fixed


def launch_per_element(
    program: CudaProgram, kernel: triton.JITFunction, operands: tuple[Buffer, ...], *arguments: object, over: Buffer
) -> None:
    """Gives each element of `over` a thread. The kernel's last parameter is the lanes."""
    lanes = lanes_over(over.shape, axis_order(over.shape, over.strides)[::-1])
    ends = [reach(buffer.shape, element_strides(buffer))[1] - 1 for buffer in operands]
    program.add(KernelCall(kernel, operands, (*arguments, lanes), lanes.blocks, reach=max(lanes.total, *ends)))


@triton.jit
def copy_kernel(
    source: tl.tensor, target: tl.tensor, source_strides: tl.tuple, target_strides: tl.tuple, lanes: Lanes
) -> None:
    place, live = locate(lanes, THREADS)
    tl.store(target + dot(place, target_strides), tl.load(source + dot(place, source_strides), live, 0), live)


@triton.jit
def fill_kernel(target: tl.tensor, strides: tl.tuple, value: tl.constexpr, lanes: Lanes) -> None:
    place, live = locate(lanes, THREADS)
    tl.store(target + dot(place, strides), tl.full((THREADS, 1), value, target.dtype.element_ty), live)


def lower_copy(program: CudaProgram, source: Buffer, target: Buffer) -> None:
    strides = element_strides(source), element_strides(target)
    launch_per_element(program, copy_kernel, (source, target), *strides, over=target)


def lower_fill(program: CudaProgram, target: Buffer, value: int) -> None:
    launch_per_element(program, fill_kernel, (target,), element_strides(target), fixed(value), over=target)
