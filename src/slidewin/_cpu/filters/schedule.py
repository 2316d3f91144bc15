"""What the filter kernel is compiled for, and the arguments that it reads. Sizes, steps and borders are arguments."""

from __future__ import annotations

from typing import Generic, NamedTuple

from slidewin._core import DType
from slidewin._cpu.filters.arithmetic import Method
from slidewin._cpu.filters.geometry import Pixel
from slidewin._cpu.jit import Int, Pointer, Table, Value
from slidewin._cpu.jit.values import is_float
from slidewin._cpu.loops.grid import Grid
from slidewin._cpu.reducers.base import Reducer
from slidewin._ops.formulas import Formula

SLACK = 256
"""No block has more lanes."""
ROWS_AHEAD = 3
"""Of the one that is being staged, for prefetching. The list of rows has room for as many more."""


class FilterSchedule(NamedTuple):
    reducer: Reducer
    method: Method
    source: DType
    result: DType
    constant_type: DType
    lanes: int
    """Of a block: the few vectors that a step handles at once."""
    scan_lanes: int
    """Of a scan along a row."""
    prefix_channels: int
    """If not 0, that scan gives prefix sums of pixels of so many channels."""
    twin_lag: int
    """If not 0, a step may have twin pairs, which lie so many elements apart."""
    pixel: Pixel | None
    is_dense: bool
    has_dense_pixels: bool
    """Whether a row of the source is one run of elements, and whether a pixel is."""
    completion: tuple[DType, Formula] | None
    """The type of the counts, and what gives y from a total, its count and the `numbers`."""
    rounds_passes: bool
    """See `Arithmetic`."""
    needs_no_correction: bool
    """Whether multiplying by the divisor's reciprocal rounds as dividing does."""

    @property
    def is_weighted(self) -> bool:
        return self.method not in ("combine", "heights")

    @property
    def adds_floats(self) -> bool:
        return is_float(self.reducer.compute) and not self.reducer.overlap


class Staged(NamedTuple, Generic[Int, Table]):
    """Along a dimension, a tile stages `slots` positions from its origin on. The runs count from the first padding."""

    slots: Int
    pitch: Int
    run_count: Int
    runs: Table


class RowCopy(NamedTuple):
    """Its elements go to `destination`, an offset in scratch. In a running sum, they first meet the row at `base`."""

    source: Value
    destination: Value
    base: Value
    sign: Value
    """0 to add them, and -1 to subtract them."""


class RunningSum(NamedTuple, Generic[Int]):
    rows: Int
    state: Int
    """Where in scratch the sum of all but the last row of the next window lies. A spare row follows."""


class Completion(NamedTuple):
    """Of a pool that skips NaNs: y is a formula of the total, as x, and of the count and some numbers, as operands.

    The counts have dense rows, and can be read for `SLACK` elements past their end.
    """

    formula: Formula
    count_type: DType
    numbers: tuple[float, float]


class Counted(NamedTuple, Generic[Int]):
    """A dimension along which an average counts only the taps inside the input."""

    length: Int
    before: Int
    size: Int


class StepRow(NamedTuple, Generic[Int]):
    """The start of a step's row in their table. A count and a stride follow for each of rank + 1 loops."""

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


class FilterArguments(NamedTuple, Generic[Int, Table]):
    grid: Grid[Int]
    staged: tuple[Staged[Int, Table], ...]
    channels: Int
    channel_stride: Int
    row_table: Int
    """Where in scratch a tile's `RowCopy`s are listed."""
    running: RunningSum[Int] | None
    constant: Table
    constant_terms: Int
    """0 where a constant border holds the identity."""
    step_count: Int
    steps: Table
    offsets: Table
    values: Table
    exact_values: Table
    """The same, in float64."""
    lookahead: Int
    """Bytes from a tile's corner in the source to the first element that the tiles before it do not read."""
    counted: tuple[Counted[Int], ...] | None
    numbers: Table
    """The reducer's parameter, and then those of any completion."""


Arguments = FilterArguments[Value, Pointer]
