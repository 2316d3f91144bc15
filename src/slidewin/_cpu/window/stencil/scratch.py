"""All that follows from a tile's sizes: its buffers in scratch, and the tables that point into them."""

from __future__ import annotations

from slidewin._core import Shape, ceil_div, gcd, round_up, select
from slidewin._cpu.jit import LINE
from slidewin._cpu.jit.frame import Numbers, rows_in
from slidewin._cpu.window.stencil.blocking import Blocking
from slidewin._cpu.window.stencil.passes import PASS_VECTORS, PassPlan
from slidewin._cpu.window.stencil.schedule import Entries
from slidewin._cpu.window.stencil.taps import entry_offsets, entry_steps, progressions
from slidewin._cpu.window.stencil.tile_layout import TileLayout

_BUFFER_MULTIPLE = 4 * LINE


class Scratch:
    """This lays out a tile of these `sizes`. Where passes track the winner, `argmax_steps` number the taps."""

    def __init__(self, blocking: Blocking, sizes: Shape, argmax_steps: Shape) -> None:
        traversal = blocking.traversal
        requirements, (depth, rows, columns) = traversal.requirements, traversal.stencils
        self.layout = layout = TileLayout(blocking, (1, 1, 1, 1, sizes[4]) if traversal.in_place else sizes)

        self.origin = 0
        """This offset puts the first real element of each row at the start of a vector."""
        if traversal.flat:
            padding = max(0, columns.lead) // columns.split * layout.pixel_pitch
            self.origin = select(layout.phase_pitch > LINE, -padding % (traversal.lanes * traversal.itemsize), 0)
        self.staged_bytes = round_up(self.origin + layout.nbytes + layout.chunk_bytes, _BUFFER_MULTIPLE)

        spare = blocking.spare_rows * layout.row_pitch + (max(PASS_VECTORS, blocking.height) + 2) * LINE
        self.buffer_bytes = round_up(self.staged_bytes + spare, _BUFFER_MULTIPLE)

        self.pass_plan: PassPlan | None = None
        buffers = len(requirements.inputs)
        if traversal.uses_passes:
            axes = progressions(traversal, layout, argmax_steps)
            self.pass_plan = PassPlan(axes, requirements.overlap, self.origin, layout.nbytes, self.buffer_bytes)
            tables: list[Numbers] = [[self.pass_plan.address(piece) for piece in self.pass_plan.final]]
            buffers = self.pass_plan.buffers * (1 + requirements.with_argmax)
        else:
            tables = entry_offsets(traversal, layout, self.origin)
        self.nbytes = buffers * (LINE if traversal.in_place else self.buffer_bytes)
        self.passes = None if self.pass_plan is None else self.pass_plan.arguments()
        self.entries: tuple[Entries[int, Numbers], ...] = tuple(
            Entries(rows_in(table), table, int(tops[0]) * rows.dilation, len(tops), entry_steps(traversal, len(tops)))
            for table, tops in zip(tables, blocking.bands.tops, strict=True)
        )
        self.tap_counts = depth.size, rows.size, columns.size

        channels, lanes = sizes[4], traversal.lanes
        self.period = channels // gcd(channels, lanes) if traversal.flat else ceil_div(channels, lanes)
        """A row's pattern of channels repeats after so many vectors."""
        self.inputs = tuple([layout.input(array, channels >= traversal.channels) for array in requirements.inputs])
        self.pitches = layout.plane_pitch, layout.slice_pitch, layout.row_pitch, layout.pixel_pitch
        source_pitches = (
            layout.slice_pitch * depth.upsampling,
            layout.row_pitch * blocking.row_upsampling,
            layout.pixel_pitch * columns.upsampling,
        )
        self.reaches = [
            (size * each.stride // each.upsampling, each.lead // each.upsampling, slots, pitch)
            for each, size, slots, pitch in zip(
                traversal.stencils, sizes[1:4], layout.slots, source_pitches, strict=True
            )
        ]
        """This has each axis's `Reach`, but for its length."""
