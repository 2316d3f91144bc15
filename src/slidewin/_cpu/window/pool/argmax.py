"""The argmax says which tap won. Over fixed windows, max and min pooling write it beside their values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple

import numpy as np

from slidewin._core import Axis, opaque
from slidewin._core.window import Integers, integers
from slidewin._cpu.jit import Int, Operand, Pointer, Table, Value
from slidewin._cpu.jit.builder import Item
from slidewin._cpu.jit.frame import Numbers
from slidewin._cpu.jit.values import same_width_integer
from slidewin._cpu.loops.grid import COLUMNS
from slidewin._cpu.reducers.base import Reducer
from slidewin._cpu.window.pool.profiles import Profile, plan_profiles, read_profiles
from slidewin._cpu.window.stencil.blocks import OutputBlock
from slidewin._cpu.window.stencil.planner import StencilPlan
from slidewin._cpu.window.stencil.taps import tap_numbers

MOST_TAP_NUMBER = 2**29
"""The numbers of a window's taps stay below this, so that three times its negative fits in 32 bits."""


class Argmax(NamedTuple, Generic[Int, Table]):
    """A tap's number is its offset in the plane for an int64 argmax, and its place in the window for a narrow one."""

    entries: Table
    row_step: Int
    first_real: tuple[Profile[Int, Table], ...] | None
    origin: Int
    origin_steps: tuple[Int, ...]


def entry_argmax(block: OutputBlock, argmax: Argmax[Value, Pointer] | None, entry: Operand) -> Item:
    return () if argmax is None else (block.k.value(argmax.entries[entry], argmax.entries.dtype, block.schedule.lanes),)


def finish_argmax(
    block: OutputBlock, reducer: Reducer, argmax: Argmax[Value, Pointer], totals: Sequence[Value], taps: Sequence[Value]
) -> list[Value]:
    k, schedule = block.k, block.schedule
    results = []
    for row, (total, tap) in enumerate(zip(totals, taps, strict=True)):
        position = block.position(row)
        if argmax.first_real is not None:  # padding ties with elements that equal the identity, and must lose
            depth, rows, columns = read_profiles(k, argmax.first_real, *block.profile_place(row))
            tap = k.select(total.equals(reducer.identity), k.maximum(depth + rows + columns, -1), tap)
        if schedule.outputs[1].dtype == "int64":
            corner = (*position[:2], block.tile.origin(COLUMNS))
            origin = sum((index * step for index, step in zip(corner, argmax.origin_steps, strict=True)), argmax.origin)
            index = tap.to("int64") + (block.pixels(row, "int64") * argmax.origin_steps[2] + origin)
            tap = index if argmax.first_real is None else k.select(tap < 0, -1, index)
        results.append(tap)
    return results


def _first_real(step: int, axis: Axis, outputs: Integers) -> Integers:
    first, real = axis.real_taps(outputs)
    return np.where(real > 0, first * step, -MOST_TAP_NUMBER)


_converted = opaque(np.ndarray.astype)


def plan_argmax(plan: StencilPlan) -> Argmax[int, Numbers]:
    slides, steps, dtype = plan.placement.slides, plan.argmax_steps, same_width_integer(plan.requirements.compute)

    if (passes := plan.scratch.pass_plan) is None:
        entries = tap_numbers(plan.traversal, steps, whole_bands=False)
    else:
        entries = integers([piece.number for piece in passes.final])
    is_padded = any(slide.axis.before or slide.axis.overhang for slide in slides)
    return Argmax(
        entries=_converted(entries, dtype),
        row_step=steps[1],
        first_real=plan_profiles(plan.placement, _first_real, steps, dtype, plan.traversal.flat) if is_padded else None,
        origin=-sum(slide.axis.before * slide.index_step for slide in slides),
        origin_steps=tuple(slide.axis.stride * slide.index_step for slide in slides),
    )
