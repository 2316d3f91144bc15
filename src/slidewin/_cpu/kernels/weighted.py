"""The loop that every stencil with a value per tap shares."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import Frame
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.jit.values import Pointer, Value
from slidewin._cpu.stencil.blocks import Block
from slidewin._cpu.stencil.in_place import InPlace
from slidewin._cpu.stencil.schedule import Arguments, Schedule
from slidewin._cpu.stencil.staging import Stage

Rows = Iterator[tuple[Pointer, Sequence[tuple[int, int]]]]
"""Each staged row's address, with the (output, tap) pairs that it serves."""


def each_band(block: Block, values: Pointer, step: int) -> Iterator[tuple[list[Pointer], Rows]]:
    """Inside a run-time loop over each kind of band: its taps' places in `values`, `step` bytes apart, and its rows."""
    for kind, band in enumerate(block.schedule.bands):
        with block.source.entries(block, kind) as (entry, places):
            first, uses = values + entry * (band.size * step), band.uses(block.schedule.height)
            yield [first + tap * step for tap in range(band.size)], zip(places, uses.values(), strict=True)
        values = values + block.args.entries[kind].number * (band.size * step)


def summed_source(
    k: Builder, frame: Frame, schedule: Schedule, args: Arguments, watch: Callable[[Value], Value] | None = None
) -> Stage | InPlace:
    """The first feed, in the type of the sums and padded with zeros."""
    if schedule.borders is not None:
        return InPlace(
            k,
            frame,
            schedule,
            args,
            k.value(0, schedule.feeds[0].dtype),
            lambda element: widen(element, schedule.compute),
        )
    return Stage(
        k, frame, schedule, args, 0, schedule.compute, 0, lambda element, _: widen(element, schedule.compute), watch
    )
