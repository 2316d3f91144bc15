"""From a filter or a pool to launches. Passes share one while their halos leave a tile enough room in the cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import pairwise
from typing import NamedTuple

from slidewin._core import ITEMSIZE, Array, Axis, Buffer, DType, Form, Shape, Window, axis_order, maximum, with_sizes
from slidewin._core.borders import Mode
from slidewin._cpu.filters import arithmetic
from slidewin._cpu.filters.arithmetic import Arithmetic
from slidewin._cpu.filters.geometry import DESTINATION, FilterGeometry, geometry_of
from slidewin._cpu.filters.planner import FilterPlan
from slidewin._cpu.filters.schedule import Completion
from slidewin._cpu.filters.tiles import SMALL_PLANE
from slidewin._cpu.jit import LINE, CpuProgram, Target
from slidewin._cpu.loops.pieces import PieceLowering
from slidewin._cpu.rows.copy import lower_copy
from slidewin._graph import cutter
from slidewin._graph.step import Step
from slidewin._ops.bordered import NO_BORDER, Bordered, without_border
from slidewin._ops.filter import Filter, Pass
from slidewin._ops.pool import Pool

_BAND_BYTES = 32 << 20
"""A temporary between launches holds at most this much, unless its band would then be mostly halo."""
_LEAST_OUTPUTS_PER_HALO = 2
_SMALL_WINDOW = 16
"""Two passes up to this size share a launch without a search, if a row is long enough to fill vectors."""
_LONG_ROW = 32
_SMALL_PLANE_WINDOW, _SHORT_ROW = 25, 16
"""These replace `_SMALL_WINDOW` and `_LONG_ROW` on a small plane, where a second launch would cost much of the time."""
_SMALL_VOLUME = 1 << 19
"""A volume of so many elements takes less time to filter than to search for its best launches."""
_MOST_COLOURS = 8
"""An inner axis of up to this size would make rows too short to fill vectors, so the pixels make the rows instead."""

WindowStep = Step[Filter | Pool | Bordered]


class _Work(NamedTuple):
    """This is what all the bands of a step have in common."""

    modes: dict[int, Mode]
    """Each dimension of the window has its border here."""
    passes: Sequence[Pass]
    arithmetic_of: Callable[[int, int], Arithmetic]
    """It gives the arithmetic for a launch of the passes from the first number up to the second."""
    has_terms: bool = False
    """Terms all read one staged tile, and so share a launch."""


def lower_filter(program: CpuProgram, step: Step[Filter]) -> None:
    op = step.op
    if op.result == "bool" and op.kind == "weighted" and len(op.passes) > 1:  # SciPy's bools are bytes between passes
        sums = program.temporary(Form("uint8", step.output.shape, op.order))
        lower_filter(program, Step(replace(op, result="uint8"), step.inputs, (sums,)))
        copy = Filter(Window(sums.shape, (), ()), "uint8", op.order, "bool", (), "0")
        lower_filter(program, Step(copy, (sums,), step.outputs))
        return

    def arithmetic_of(start: int, stop: int) -> Arithmetic:
        return arithmetic.of_filter(op, op.passes[start:stop], op.result if start else op.dtype)

    modes = dict(zip(op.window.dims, op.modes, strict=True))
    _lower(program, _Work(modes, op.passes, arithmetic_of, op.terms is not None), step)


def lower_pool_as_filter(
    program: CpuProgram, step: Step[Pool | Bordered], completion: Completion | None = None
) -> None:
    """The pool has a stride and a dilation of 1, and no argmax. A `completion` reads the step's one operand."""
    op, (x,) = without_border(step.op), step.inputs
    mode, constant = step.op.border if isinstance(step.op, Bordered) else NO_BORDER
    window = op.window.without_identities()
    dims = [dim for dim in axis_order(x.shape, x.strides) if dim in window.dims]

    def arithmetic_of(start: int, stop: int) -> Arithmetic:
        is_last = stop == len(dims)
        computing = arithmetic.of_pool(op, constant, window.along(dims[:start]).taps, start == 0, is_last)
        return computing._replace(counts_inside=counts_inside, completion=completion) if is_last else computing

    counts_inside = op.definition.divides and op.divisor_varies
    _lower(program, _Work(dict.fromkeys(dims, mode), [Pass((dim,)) for dim in dims], arithmetic_of), step)


def _lower(program: CpuProgram, work: _Work, step: WindowStep) -> None:
    """Large temporaries hold one band of the result at a time."""
    launches = _Launches(program.target, work, step)
    if launches.temporary_bytes <= _BAND_BYTES:
        launches.append_to(program)
        return

    def lower_band(program: CpuProgram, band: WindowStep) -> None:
        _Launches(program.target, work, band).append_to(program)

    dim, lower = _band_dim(step.inputs[0], step.output, launches.temporary_bytes), PieceLowering(program, lower_band)
    axis = step.op.window.axis_along(dim)
    size = max(1, axis.outputs * _BAND_BYTES // launches.temporary_bytes, _LEAST_OUTPUTS_PER_HALO * (axis.size - 1))
    for band in cutter.cut(cutter.whole(step), dim, range(size, axis.outputs, size)):
        lower(band.step)


def _band_dim(x: Buffer, y: Buffer, temporary_bytes: int) -> int:
    """Bands cut the outermost dimension of x, or the next if a band would hold only parts of y's cache lines."""
    outermost, *others = [dim for dim in axis_order(x.shape, x.strides) if y.shape[dim] > 1]
    stride = abs(y.strides[outermost])
    run_bytes = max(1, y.shape[outermost] * _BAND_BYTES // temporary_bytes) * stride
    return others[0] if others and run_bytes < LINE else outermost


def _colours_as_planes(order: Shape, window: Window) -> Shape:
    """Returns the same order of axes, unless a window along a few colours would leave rows that short."""
    moving = window.without_identities().dims
    dims = [dim for dim in order if window.shape[dim] > 1 or dim in moving]
    if len(dims) < 2:
        return order
    *_, pixels, colours = dims
    if colours not in moving or window.shape[colours] > _MOST_COLOURS or window.shape[pixels] < _LONG_ROW:
        return order
    return *[dim for dim in order if dim != pixels], pixels


def _is_short(axis: Axis) -> bool:
    return axis.size <= min(_SMALL_WINDOW, axis.length)


class _Launches:
    """Finds the cheapest way to deal the passes out. Each launch takes those from a `start` up to a `stop`.

    The launches work in x's order of axes, and write only dense rows. If y has none in that order, a copy follows.
    """

    def __init__(self, target: Target, work: _Work, step: WindowStep) -> None:
        self._target, self._work = target, work
        self._x, self._y, self._counts = step.inputs[0], step.output, step.operands
        self._window = step.op.window.along(list(work.modes))
        self._order = axis_order(self._x.shape, self._x.strides)
        if work.passes and not self._counts:
            self._order = _colours_as_planes(self._order, self._window)
        self._launch, count = cache(self._planned), len(work.passes)
        if count <= 1 or work.has_terms or self._is_small():
            cuts = [0, count]
        else:
            cuts = self._cuts_of_small_volume() or self._cheapest_cuts()
        self._launches = [self._launch(start, stop) for start, stop in pairwise(cuts)]
        self.temporary_bytes = reduce(maximum, [form.nbytes for _, form in self._launches if form is not None], 0)

    def append_to(self, program: CpuProgram) -> None:
        source = self._x
        for number, (plan, temporary) in enumerate(self._launches, 1):
            destination = self._y if temporary is None else program.temporary(temporary)
            counts = self._counts if number == len(self._launches) else ()
            program.launch(plan.kernel_plan(self._window), source, destination, *counts)
            source = destination
        if source is not self._y:
            lower_copy(program, source, self._y)

    def _is_small(self) -> bool:
        """Whether the passes share one launch, without a search. The first then also runs over each row's halo."""
        window, count = self._window, len(self._work.passes)
        if count > 2 or not self._work.arithmetic_of(0, count).chains:
            return False
        row, has_channels = window.axis_along(self._order[-1]), self._order[-1] not in window.dims
        staged = math.prod(with_sizes(window.shape, window.dims, [axis.span for axis in window.axes]))
        if staged <= SMALL_PLANE and (has_channels or row.length >= _SHORT_ROW):
            return row.size <= _SMALL_PLANE_WINDOW or 2 * row.size <= row.length
        return (has_channels or row.length >= _LONG_ROW) and all(map(_is_short, window.axes))

    def _cuts_of_small_volume(self) -> list[int] | None:
        """Returns None if the cuts must be searched for.

        The pass across the slices has a launch of its own, and the other two share one if their windows are short.
        """
        window, dims = self._window, [each.dims for each in self._work.passes]
        if len(dims) != 3 or len(window.shape) != 3 or math.prod(window.shape) > _SMALL_VOLUME:
            return None
        if any([window.shape[dim] <= _MOST_COLOURS for dim in self._order[1:]]):
            return None
        if any([axis.size > _SMALL_WINDOW for axis in window.axes]):
            return [0, 1, 2, 3]
        if dims[0] == self._order[:1] and self._work.arithmetic_of(1, 3).chains:
            return [0, 1, 3]
        return [0, 2, 3] if dims[2] == self._order[:1] and self._work.arithmetic_of(0, 2).chains else None

    def _cheapest_cuts(self) -> list[int]:
        cycles, cuts = {0: 0.0}, {0: [0]}  # of the cheapest way to run the first so many passes
        for stop in range(1, len(self._work.passes) + 1):
            starts = [start for start in range(stop - 1) if self._work.arithmetic_of(start, stop).chains]
            plans = {start: self._launch(start, stop)[0] for start in [*starts, stop - 1]}
            choices = [(cycles[start] + plan.cycles, [*cuts[start], stop]) for start, plan in plans.items()]
            cycles[stop], cuts[stop] = min(choices)
        return cuts[len(self._work.passes)]

    def _window_of(self, start: int, stop: int) -> Window:
        """A filter without passes pads all its axes at once."""
        dims = [dim for each in self._work.passes[start:stop] for dim in each.dims]
        return self._window.along(dims) if dims else self._window

    def _form_after(self, stop: int, dtype: DType) -> Form:
        return Form(dtype, self._window_of(0, stop).out_shape, self._order)

    def _planned(self, start: int, stop: int) -> tuple[FilterPlan, Form | None]:
        """Returns a launch, and the temporary that it writes unless it writes y."""
        work, is_last = self._work, stop == len(self._work.passes)
        computing, window = work.arithmetic_of(start, stop), self._window_of(start, stop)
        source: Array = self._form_after(start, computing.source).layout() if start else self._x
        counts = self._counts if is_last else ()
        kept = self._window.dims if computing.counts_inside else ()

        def writing(destination: Array) -> FilterGeometry:
            return geometry_of(window, work.modes, [source, destination, *counts], self._order, kept)

        temporary = None
        geometry = writing(self._y) if is_last else None
        if geometry is None or not geometry.is_dense(DESTINATION, ITEMSIZE[self._y.dtype]):
            temporary = self._form_after(stop, computing.result)
            geometry = writing(temporary.layout())
        return FilterPlan(self._target, geometry, computing, work.passes[start:stop]), temporary
