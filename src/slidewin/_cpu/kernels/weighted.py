"""The loop that every stencil with a value per tap shares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from slidewin._cpu.jit.values import Pointer
from slidewin._cpu.stencil.blocks import Block

Rows = Iterator[tuple[Pointer, Sequence[tuple[int, int]]]]
"""Each staged row's address, with the (output, tap) pairs that it serves."""


def each_band(block: Block, values: Pointer, step: int) -> Iterator[tuple[list[Pointer], Rows]]:
    """Inside a run-time loop over each kind of band: its taps' places in `values`, `step` bytes apart, and its rows."""
    for band, entries in zip(block.schedule.bands, block.args.entries, strict=True):
        uses = band.uses(block.schedule.height)
        with block.k.loop(entries.number, (values, band.size * step)) as (entry, first):
            places = block.rows(entries.offsets[entry], list(uses))
            yield [first + tap * step for tap in range(band.size)], zip(places, uses.values(), strict=True)
        values = values + entries.number * (band.size * step)
