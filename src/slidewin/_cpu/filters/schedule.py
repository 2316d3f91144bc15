"""What the filter kernel is compiled for, and the arguments that it reads. Sizes, steps and borders are arguments."""

from __future__ import annotations

from typing import Generic, NamedTuple

from slidewin._core.dtypes import DType
from slidewin._cpu.filters.arithmetic import Method
from slidewin._cpu.filters.geometry import Pixel
from slidewin._cpu.jit.frame import Int, Table
from slidewin._cpu.jit.values import Pointer, Value
from slidewin._cpu.loops.grid import Grid
from slidewin._cpu.reducers.base import Reducer


class FilterSchedule(NamedTuple):
    reducer: Reducer
    method: Method
    source: DType
    result: DType
    constant_type: DType
    lanes: int
    """Of a block: the few vectors that a step handles at once."""
    pixel: Pixel | None
    is_dense: bool
    has_dense_pixels: bool
    rounds_passes: bool
    needs_no_correction: bool


class Staged(NamedTuple, Generic[Int, Table]):
    """Along a dimension, a tile stages `slots` positions from its origin on. The runs count from the first padding."""

    slots: Int
    pitch: Int
    run_count: Int
    runs: Table


class Counted(NamedTuple, Generic[Int]):
    """A dimension along which an average counts only the taps inside the input."""

    length: Int
    before: Int
    size: Int


class StepRow(NamedTuple, Generic[Int]):
    """The start of a step's row in their table. A count and a stride follow for each loop, the innermost last."""

    first_tap: Int
    sums: Int
    differences: Int
    singles: Int
    destination: Int
    scan: Int
    divisor: Int
    tolerance_bits: Int


class FilterArguments(NamedTuple, Generic[Int, Table]):
    grid: Grid[Int]
    staged: tuple[Staged[Int, Table], ...]
    channels: Int
    channel_stride: Int
    row_table: Int
    """Where in scratch the addresses of a tile's rows are listed."""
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
    parameter: Table


Arguments = FilterArguments[Value, Pointer]
