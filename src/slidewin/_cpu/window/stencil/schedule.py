"""What a stencil kernel is compiled for, and the run-time arguments that it reads.

Sizes, pitches and padding are arguments, so any stream of image sizes meets a bounded number of schedules.
An argument is an int or a table when planned, and a run-time value or a pointer inside a kernel.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Generic, Literal, NamedTuple

from slidewin._cpu.jit import Int, Scalar, Table, Value
from slidewin._cpu.jit.access import Spacing
from slidewin._cpu.loops.grid import COLUMNS, DEPTH, ROWS, Dim, Grid

WINDOW_DIMS = (DEPTH, ROWS, COLUMNS)
CHANNEL_BLOCK = -1
"""The last of a dimension's advances counts blocks of channels, each with weights of its own."""

TraversalKind = Literal["channels_in_place", "staged_channels", "staged_rows", "staged_strips"]
"""These are the four ways through a problem.

                        a vector holds            a block's vectors lie   and are read from
    channels_in_place   one pixel's channels      one above the other     the input, as no border cuts them
    staged_channels     one pixel's channels      one above the other     a copy of the tile in scratch
    staged_rows         a stretch of a flat row   one above the other     such a copy
    staged_strips       a stretch of a flat row   side by side            such a copy
"""
FLAT_KINDS = ("staged_rows", "staged_strips")
"""These take a row as one run of W * C elements, in which neighbouring taps lie C apart."""

Tail = Literal["whole", "masked", "steps_back"]
"""The last vector of a run is always whole, or is masked, or moves back to end on the last channel.

Masks can cost half as much again as the whole block. Stepping back needs a vector's worth of channels, read in place.
"""

Position = tuple[Value, Value, Value]
"""A position counts along D, H and W. W counts elements where a vector spans pixels, and pixels where it does not."""


class Band(NamedTuple):
    """A band's vertical taps are handled together in registers, so that neighbouring outputs share their loads."""

    size: int
    stride: int = 1
    upsampling: int = 1
    dilation: int = 1
    shift: int = 0

    def reads(self, output: int) -> list[tuple[int, int]]:
        """Returns the (tap, staged row) pairs of one row of a block."""
        places = [output * self.stride + self.shift + tap * self.dilation for tap in range(self.size)]
        return [(tap, place // self.upsampling) for tap, place in enumerate(places) if place % self.upsampling == 0]

    @lru_cache(maxsize=1024)  # noqa: B019
    def uses(self, outputs: int) -> dict[int, list[tuple[int, int]]]:
        """Returns, for each staged row that a block reads, from the top, the (output, tap) pairs that it serves."""
        found: dict[int, list[tuple[int, int]]] = {}
        for output in range(outputs):
            for tap, row in self.reads(output):
                found.setdefault(row, []).append((output, tap))
        return dict(sorted(found.items()))


class StencilInput(NamedTuple):
    """An input is read through the window. The fields from `lanes` on say how `runs` stages it."""

    array: int
    dtype: Scalar
    spacing: Spacing
    repeat: int
    """Each channel is staged so many times over."""
    lanes: int
    dense: bool
    """Whether a whole row is one run. Otherwise each pixel is a run of its own."""
    group: int = 1
    """Where a dense row's pixels are shuffled apart for a stride, each has so many elements."""
    split: int = 1
    upsampling: int = 1

    @property
    def chunk_reads(self) -> int:
        return self.lanes * self.group * self.split

    @property
    def chunk_writes(self) -> int:
        """A chunk writes so many elements to each stride phase."""
        return self.lanes * self.group * self.upsampling * self.repeat


class StencilOutput(NamedTuple):
    array: int
    dtype: Scalar
    spacing: Spacing


class Folded(NamedTuple):
    """A folded axis has its taps reduced as they are staged, so that blocks see one tap and a stride of 1."""

    size: int
    stride: int
    is_padded: bool


class AxisSteps(NamedTuple):
    """These fields of a `Stencil` are compiled in. An axis that is run backwards through a stride is not dilated."""

    stride: int
    dilation: int
    upsampling: int
    shift: int


class Borders(NamedTuple):
    """Reading in place needs these. An axis that has one tap and no padding has no steps."""

    depth: AxisSteps | None
    columns: AxisSteps | None
    above: int
    """So many rows at the top of a block's reads may lie in padding, and `below` at the bottom."""
    below: int
    has_bands: bool
    """Whether H has more than one band."""


class StencilSchedule(NamedTuple):
    kind: TraversalKind
    compute: Scalar
    lanes: int
    planar: bool
    """Whether a pixel has just one element, as in channels-first."""
    tail: Tail
    height: int
    """A block has so many vectors."""
    bands: tuple[Band, ...]
    unrolled: int
    """This is the number of entries if it is compiled in, and otherwise 0."""
    split: int
    """A staged row has so many stride phases."""
    inputs: tuple[StencilInput, ...]
    outputs: tuple[StencilOutput, ...]
    borders: Borders | None
    """It is None where tiles are staged."""
    folded: tuple[Folded | None, ...]
    """These are the folds along D and H."""
    prefetches_staging: bool
    """Whether staging asks for the next tile's input itself. With folded axes it takes longer than the blocks."""
    requests: tuple[int, ...]
    """Each entry makes so many prefetches for each input and output."""
    order: tuple[int, ...]
    """This lists the dimensions, from the one whose tiles change slowest."""

    @property
    def flat(self) -> bool:
        return self.kind in FLAT_KINDS

    @property
    def wide(self) -> bool:
        return self.kind == "staged_strips"


class Reach(NamedTuple, Generic[Int]):
    """Along a window axis, tile i stages `slots` source positions from `i * advance - lead`."""

    length: Int
    advance: Int
    lead: Int
    slots: Int
    pitch: Int


class FoldedSource(NamedTuple, Generic[Int]):
    """The source of a folded axis has `length` elements, after `lead` of padding."""

    length: Int
    lead: Int


class Entries(NamedTuple, Generic[Int, Table]):
    """The entries of one kind of band have their top taps at these `offsets`, for the tile's first output."""

    number: Int
    offsets: Table
    first_row: Int
    """The first band starts at this row. This field and those below serve to read in place."""
    bands: Int
    steps: tuple[Int, ...]
    """The entry's number grows by these with each step along D, H and W."""


class Passes(NamedTuple, Generic[Int, Table]):
    """`table` has rows of (destination, bytes, first source, sources), and `sources` of (offset, tap number)."""

    number: Int
    table: Table
    sources: Table
    twin: Int
    """So many bytes lie between a value and the number of its tap."""


class TileAxis(NamedTuple, Generic[Int]):
    """A tile's dimension either lengthens its runs, by `run_step` bytes an element, or counts them and has a pitch."""

    run_step: Int
    stride: Int
    pitch: Int


class TileCopies(NamedTuple, Generic[Int]):
    """An output's tiles are built in scratch, at `first` and `second` by turns. The grid has the strides there."""

    queue: Int
    first: Int
    second: Int
    share: Int
    """So many lines leave after each block."""
    axes: tuple[TileAxis[Int], ...]


class StencilArguments(NamedTuple, Generic[Int, Table]):
    grid: Grid[Int]
    pitches: tuple[Int, ...]
    """The block loops over planes, D, H and W move on by so many bytes in the first input, or in its buffer."""
    reaches: tuple[Reach[Int], ...]
    folded: tuple[FoldedSource[Int] | None, ...]
    origin: Int
    """The first input's tile starts here in scratch."""
    buffer_bytes: Int
    """So many bytes lie between one input's buffer and the next."""
    staged_bytes: Int
    row_pitch: Int
    phase_pitch: Int
    period: Int
    """A row's pattern of channels repeats after so many vectors."""
    entries: tuple[Entries[Int, Table], ...]
    tap_counts: tuple[Int, ...]
    prefetches: Table
    passes: Passes[Int, Table] | None
    copies: tuple[TileCopies[Int] | None, ...]
    """Each output that is written past the caches has these."""

    @property
    def dims(self) -> tuple[Dim[Int], ...]:
        return self.grid.dims
