"""What the filter kernel is compiled for, and the arguments that it reads. Sizes, steps and borders are arguments."""

from __future__ import annotations

from typing import Generic, Literal, NamedTuple

from slidewin._core import ITEMSIZE, DType
from slidewin._cpu.filters.geometry import SOURCE, FilterGeometry, PixelLayout
from slidewin._cpu.jit import Int, Pointer, Table, Value
from slidewin._cpu.loops.grid import Grid
from slidewin._cpu.reducers.base import Reducer
from slidewin._ops.filter import Terms
from slidewin._ops.formulas import Formula

SLACK = 256
"""No block has more lanes."""
ROWS_AHEAD = 3
"""Staging prefetches so many rows ahead. The list of rows has room for as many more."""


Method = Literal["combine", "heights", "fused", "unfused", "checked"]
"""A step joins its taps in one of these ways.

    combine  by the reducer
    heights  by the reducer, once each tap's height has been added
    fused    as a weighted sum, with multiply-adds
    unfused  as a weighted sum, with SciPy's own roundings
    checked  as "fused", and again as "unfused" wherever that could truncate to another integer
"""


class Shortcuts(NamedTuple):
    """A launch's steps may take these ways to a lower cost."""

    scan_lanes: int
    """A scan along a row takes so many elements at once."""
    prefix_channels: int = 0
    """If not 0, that scan gives prefix sums, of pixels that have so many channels."""
    twin_lag: int = 0
    """If not 0, taps of a row that lie so many elements apart share most of a block's loads.

    The lag is a whole number both of vectors and of pixels. Weighing such taps together changes the order of the sum,
    which a result that is narrower than the sum all but never shows.
    """


class StagingSchedule(NamedTuple):
    reducer: Reducer
    """It maps the source's elements to what is staged."""
    source: DType
    constant_type: DType
    pixel: PixelLayout | None
    is_dense: bool
    has_dense_pixels: bool
    """Whether a row of the source is one run of elements, and whether a pixel is."""
    cleared_lanes: int
    """If not 0, rows are padded with zeros to a multiple of so many lanes."""

    @staticmethod
    def of(
        geometry: FilterGeometry, source: DType, reducer: Reducer, constant_type: DType, cleared_lanes: int
    ) -> StagingSchedule:
        itemsize = ITEMSIZE[source]
        density = geometry.is_dense(SOURCE, itemsize), geometry.channels.strides[SOURCE] == itemsize
        return StagingSchedule(reducer, source, constant_type, geometry.pixel(itemsize), *density, cleared_lanes)


class FilterSchedule(NamedTuple):
    """The fields that `Arithmetic` also has mean what they do there."""

    staging: StagingSchedule
    method: Method
    result: DType
    lanes: int
    """A block has so many elements."""
    shortcuts: Shortcuts
    completion: tuple[DType, Formula] | None
    """These are the type of the counts and the formula of a `Completion`."""
    terms: Terms | None
    rounds_passes: bool
    needs_no_correction: bool
    """Whether multiplying by the divisor's reciprocal rounds as dividing does."""

    @property
    def is_weighted(self) -> bool:
        return self.method not in ("combine", "heights")

    @property
    def reducer(self) -> Reducer:
        return self.staging.reducer


class Staged(NamedTuple, Generic[Int, Table]):
    """Along a dimension, a tile stages `slots` positions from its origin on. The runs count from the first padding."""

    slots: Int
    pitch: Int
    run_count: Int
    runs: Table


class RowCopy(NamedTuple):
    """A row goes to `destination`, an offset in scratch. In a running sum, it first meets the row at `base`."""

    source: Value
    destination: Value
    base: Value
    sign: Value
    """It is 0 to add the row to that one, and -1 to subtract it."""


class RunningSum(NamedTuple, Generic[Int]):
    rows: Int
    state: Int
    """At this offset in scratch lies the sum of all but the last row of the next window. A spare row follows."""


class Completion(NamedTuple):
    """A pool that skips NaNs gives y as a formula of the total, which is x, and of the count and two numbers.

    The counts have dense rows, and can be read for `SLACK` elements past their end.
    """

    formula: Formula
    count_type: DType
    numbers: tuple[float, float]


class Counted(NamedTuple, Generic[Int]):
    """Along such a dimension, an average counts only the taps inside the input."""

    length: Int
    before: Int
    size: Int


class StepRow(NamedTuple, Generic[Int]):
    """A `TileStep`'s row in the table of steps starts so. A count and a stride follow for each of rank + 1 loops."""

    first_tap: Int
    twins: Int
    sums: Int
    differences: Int
    singles: Int
    subtracts: Int
    destination: Int
    scan: Int
    scans_row: Int
    divisor: Int
    tolerance_bits: Int
    first_exact_tap: Int
    exact_singles: Int
    """A checked sum is taken again over these taps. They differ from its own only if that adds up runs."""


class StagingArguments(NamedTuple, Generic[Int, Table]):
    staged: tuple[Staged[Int, Table], ...]
    channels: Int
    channel_stride: Int
    row_table: Int
    """A tile's `RowCopy`s are listed at this offset in scratch."""
    running: RunningSum[Int] | None
    constant: Table
    constant_terms: Int
    """A constant border holds so many times the constant. If this is 0, it holds the identity."""
    numbers: Table
    """The reducer's parameter comes first, and then the numbers of any completion."""
    term_buffers: tuple[Int, ...] = ()
    """Terms have further buffers at these offsets in scratch."""


class FilterArguments(NamedTuple, Generic[Int, Table]):
    grid: Grid[Int]
    staging: StagingArguments[Int, Table]
    step_count: Int
    steps: Table
    offsets: Table
    values: Table
    exact_values: Table
    """These are the taps' weights or heights again, in float64."""
    links: tuple[Int, Table] | None
    """If the first step adds up nested runs, these are the number of its links and their table."""
    run_ends: tuple[Int, Int] | None
    """If their sums are checked, there are so many runs, and `offsets` lists their ends from this entry on."""
    lookahead: Int
    """The first element that earlier tiles do not read lies so many bytes from a tile's corner in the source."""
    counted: tuple[Counted[Int], ...] | None


Arguments = FilterArguments[Value, Pointer]
