"""What a stencil kernel is compiled for, and the run-time arguments that it reads.

Sizes, pitches and padding are arguments, so any stream of image sizes meets a bounded number of schedules.
An argument is an int or a table when planned, and a run-time value or a pointer inside a kernel.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Generic, NamedTuple

from slidewin._cpu.jit import Int, Scalar, Table, Value
from slidewin._cpu.jit.access import Spacing
from slidewin._cpu.loops.grid import Dim, Grid

Position = tuple[Value, Value, Value]
"""Along D, H and W. W counts elements where a vector spans pixels, and pixels where it does not."""


class Band(NamedTuple):
    """Vertical taps that are handled together in registers, so that neighbouring outputs share their loads."""

    size: int
    stride: int = 1
    upsampling: int = 1
    dilation: int = 1
    shift: int = 0

    def reads(self, output: int) -> list[tuple[int, int]]:
        """The (tap, staged row) pairs of one row of a block."""
        places = [output * self.stride + self.shift + tap * self.dilation for tap in range(self.size)]
        return [(tap, place // self.upsampling) for tap, place in enumerate(places) if place % self.upsampling == 0]

    @lru_cache(maxsize=1024)  # noqa: B019
    def uses(self, outputs: int) -> dict[int, list[tuple[int, int]]]:
        """For each staged row that a block reads, from the top, the (output, tap) pairs that it serves."""
        found: dict[int, list[tuple[int, int]]] = {}
        for output in range(outputs):
            for tap, row in self.reads(output):
                found.setdefault(row, []).append((output, tap))
        return dict(sorted(found.items()))


class Input(NamedTuple):
    """How one array is read through a window."""

    array: int
    dtype: Scalar
    spacing: Spacing
    lanes: int
    dense: bool
    """A row is one run of elements, rather than a run for each pixel."""
    group: int = 1
    """Elements per pixel, where a dense row's pixels are shuffled apart for a stride."""
    repeat: int = 1
    """Copies of each channel."""


class Output(NamedTuple):
    """How an array that is shaped like the result is reached."""

    array: int
    dtype: Scalar
    spacing: Spacing


class Steps(NamedTuple):
    """As in `tiling.Stencil`. An axis that is run backwards through a stride is not dilated."""

    stride: int
    dilation: int
    upsampling: int
    shift: int


class Folded(NamedTuple):
    """An axis whose taps are reduced as they are staged, so that blocks see one tap and a stride of 1."""

    size: int
    stride: int
    is_padded: bool


class Borders(NamedTuple):
    """What reading in place needs. An axis that has one tap and no padding has no steps."""

    depth: Steps | None
    columns: Steps | None
    above: int
    """Rows at the top of a block's reads that may lie in padding."""
    below: int
    has_bands: bool
    """More than one, along H."""


class StencilSchedule(NamedTuple):
    compute: Scalar
    lanes: int
    planar: bool
    flat: bool
    """A row of pixels is one run of lanes. Otherwise each pixel has vectors of its own."""
    height: int
    """Vectors in a block."""
    wide: bool
    """They lie side by side in one row, rather than one above the other."""
    bands: tuple[Band, ...]
    unrolled: int
    """The number of entries, if it is compiled in, or 0."""
    split: int
    """Stride phases of a staged row."""
    upsampling: int
    """Staged pixels per source pixel, all but the first zero: a stride, run backwards."""
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    ragged: bool
    """The last vector of a run may be partial."""
    steps_back: bool
    """Instead, it moves back to end on the last channel. Masks can cost half as much again as the whole block."""
    borders: Borders | None
    """None where tiles are staged."""
    folded: tuple[Folded | None, ...]
    """Along D and H."""
    prefetches_staging: bool
    """With folded axes, staging takes longer than the blocks. So it asks for the next tile's input itself."""
    requests: tuple[int, ...]
    """Prefetches per entry, for each input and output."""
    order: tuple[int, ...]
    """The dimensions, from the one whose tiles change slowest."""


class Reach(NamedTuple, Generic[Int]):
    """Along a window axis, tile i stages `slots` source positions from `i * advance - lead`."""

    length: Int
    advance: Int
    lead: Int
    slots: Int
    pitch: Int


class FoldedSource(NamedTuple, Generic[Int]):
    """What lies behind a folded axis: so many elements, after so much padding."""

    length: Int
    lead: Int


class Entries(NamedTuple, Generic[Int, Table]):
    """Where in scratch the top tap of each band lies, for the tile's first output."""

    number: Int
    offsets: Table
    first_row: Int
    """Of the first band. This and the rest serve to read in place."""
    bands: Int
    steps: tuple[Int, ...]
    """From one entry to the next, along D, H and W."""


class Passes(NamedTuple, Generic[Int, Table]):
    """Rows of (destination, bytes, first source, sources), and of each source's (offset, number)."""

    number: Int
    table: Table
    sources: Table
    twin: Int
    """Bytes from a value to the number of its tap."""


class TileAxis(NamedTuple, Generic[Int]):
    """A tile's dimension either lengthens its runs, by `run_step` bytes an element, or counts them and has a pitch."""

    run_step: Int
    stride: Int
    pitch: Int


class TileCopies(NamedTuple, Generic[Int]):
    """An output whose tiles are built in scratch, at `first` and `second` in turn. The grid has the strides there."""

    queue: Int
    first: Int
    second: Int
    share: Int
    """Lines that leave after each block."""
    axes: tuple[TileAxis[Int], ...]


class StencilArguments(NamedTuple, Generic[Int, Table]):
    grid: Grid[Int]
    pitches: tuple[Int, ...]
    """Bytes in scratch from one step of the block loops to the next, for planes, D, H and W."""
    reaches: tuple[Reach[Int], ...]
    folded: tuple[FoldedSource[Int] | None, ...]
    origin: Int
    """Where the first input's tile starts in scratch."""
    buffer_bytes: Int
    """From one input's buffer to the next."""
    staged_bytes: Int
    row_pitch: Int
    phase_pitch: Int
    period: Int
    """Columns after which a row's pattern of channels repeats."""
    entries: tuple[Entries[Int, Table], ...]
    tap_counts: tuple[Int, ...]
    prefetches: Table
    passes: Passes[Int, Table] | None
    copies: tuple[TileCopies[Int] | None, ...]
    """For each output that is written past the caches."""

    @property
    def dims(self) -> tuple[Dim[Int], ...]:
        return self.grid.dims


CHANNEL_BLOCK = -1
"""The last of a dimension's advances counts blocks of channels, each with weights of its own."""
PASS_VECTORS = 8
