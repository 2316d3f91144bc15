"""The loop that every stencil with a value per tap shares."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from slidewin._cpu.jit import Builder, Frame, Pointer, Scalar, Value
from slidewin._cpu.jit.numerics import widen
from slidewin._cpu.window.stencil.blocks import OutputBlock, TapRow, TapSource
from slidewin._cpu.window.stencil.in_place import InPlace
from slidewin._cpu.window.stencil.schedule import Position, StencilArguments, StencilSchedule
from slidewin._cpu.window.stencil.staging import Stage

Rows = Iterator[tuple[TapRow, Sequence[tuple[int, int]]]]
"""This gives each row, for a source to `read`, with the (output, tap) pairs that it serves."""


def each_band(block: OutputBlock, values: Pointer, step: int) -> Iterator[tuple[list[Pointer], Rows]]:
    """Emits a loop for each kind of band. Gives its taps' places in `values`, `step` bytes apart, and its rows."""
    for kind, band in enumerate(block.schedule.bands):
        with block.source.entries(block, kind) as (entry, places):
            first, uses = values + entry * (band.size * step), band.uses(block.schedule.height)
            yield [first + tap * step for tap in range(band.size)], zip(places, uses.values(), strict=True)
        values = values + block.args.entries[kind].number * (band.size * step)


def summed_source(
    k: Builder,
    frame: Frame,
    schedule: StencilSchedule,
    args: StencilArguments[Value, Pointer],
    watch: Callable[[Value], Value] | None = None,
    number: int = 0,
    dtype: Scalar | None = None,
) -> TapSource:
    """Returns an input that is padded with zeros, in the type of the sums unless `dtype` is given."""

    def convert(element: Value, *_: Position) -> Value:
        return widen(element, dtype or schedule.compute)

    if schedule.borders is not None:
        return InPlace(k, frame, schedule, args, number, k.value(0, schedule.inputs[number].dtype), convert)
    return Stage(k, frame, schedule, args, number, dtype or schedule.compute, 0, convert, watch)
