"""Unpooling computes y[j] = x[the last i with indices[i] = j], or 0.

Bytes: x, the indices and y once each, and three passes over `writers`, which holds that last i for each element of y.
A plain scatter would leave the winner among duplicates to chance, while a maximum is the same in any order.
An index outside the plane is skipped: it is `Unpool.check_values` that reports one.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl

from slidewin._core import DType, Form, with_sizes
from slidewin._core.memory import dense_strides
from slidewin._cuda.elementwise import launch_per_element, lower_fill
from slidewin._cuda.lanes import Lanes, dot, inside, lanes_over, locate, unravel
from slidewin._cuda.launch import NARROW_LIMIT, THREADS, CudaProgram, element_strides
from slidewin._graph.step import Step
from slidewin._ops.unpool import Unpool


@triton.jit
def last_writers_kernel(
    indices: tl.tensor,
    writers: tl.tensor,
    index_strides: tl.tuple,
    plane_strides: tl.tuple,
    pitches: tl.tuple,
    plane_size: tl.tensor,
    step: tl.tensor,
    lanes: Lanes,
) -> None:
    """`plane_strides` lead to a plane of `writers`, whose elements are `step` apart. `pitches` give a flat position."""
    place, live = locate(lanes, THREADS)
    index = tl.load(indices + dot(place, index_strides), live, 0)
    writer = writers + dot(place, plane_strides) + index * step
    position = dot(place, pitches).to(writers.dtype.element_ty)
    tl.atomic_max(writer, position, live & inside(index, plane_size), sem="relaxed")


@triton.jit
def unpool_kernel(
    x: tl.tensor,
    writers: tl.tensor,
    y: tl.tensor,
    plane_strides: tl.tuple,
    x_strides: tl.tuple,
    writer_strides: tl.tuple,
    y_strides: tl.tuple,
    plane: Lanes,
    lanes: Lanes,
) -> None:
    """`plane_strides` lead to a plane of x, and `plane` unravels a flat position in it."""
    place, live = locate(lanes, THREADS)
    position = tl.load(writers + dot(place, writer_strides), live, 0).to(place[0].dtype)
    offset = dot(place, plane_strides) + dot(unravel(position, plane), x_strides)
    tl.store(y + dot(place, y_strides), tl.load(x + offset, live & (position >= 0), 0), live)


def _writers_form(op: Unpool, positions: int) -> Form:
    """Returns a form in y's order, but with the unpooled axes together, so that a flat index has one stride."""
    order: list[int] = []
    for dim in op.order:
        if dim == op.dims[-1]:
            order += op.dims
        elif dim not in op.dims:
            order.append(dim)
    dtype: DType = "int32" if positions < NARROW_LIMIT else "int64"
    return Form(dtype, op.out_shape, tuple(order))


def lower_unpool(program: CudaProgram, step: Step[Unpool]) -> None:
    op, y = step.op, step.output
    x, indices = step.inputs
    if 0 in x.shape:
        lower_fill(program, y, 0)
        return
    plane = lanes_over(op.shape, op.dims[::-1])
    writers = program.temporary(_writers_form(op, plane.total))
    lower_fill(program, writers, -1)

    x_strides, writer_strides = element_strides(x), element_strides(writers)
    zeros, lengths = [0] * len(op.dims), tuple(op.shape[dim] for dim in op.dims)
    pitches = with_sizes((0,) * len(op.shape), op.dims, dense_strides(lengths, tuple(range(len(lengths)))))
    to_plane = with_sizes(writer_strides, op.dims, zeros)
    recording = element_strides(indices), to_plane, pitches, math.prod(op.sizes), writer_strides[op.dims[-1]]
    launch_per_element(program, last_writers_kernel, (indices, writers), *recording, over=indices)

    gathering = with_sizes(x_strides, op.dims, zeros), x_strides, writer_strides, element_strides(y), plane
    launch_per_element(program, unpool_kernel, (x, writers, y), *gathering, over=y)
