"""From a filter or a pool to launches. Passes share one while their halos leave a tile enough room in the cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple, cast

from slidewin._core import ITEMSIZE, Array, Buffer, Form, Shape, Window, axis_order, with_sizes
from slidewin._core.borders import Mode
from slidewin._cpu.filters import arithmetic
from slidewin._cpu.filters.arithmetic import Arithmetic
from slidewin._cpu.filters.geometry import DESTINATION, Geometry, geometry_of
from slidewin._cpu.filters.planner import FilterPlan
from slidewin._cpu.filters.schedule import Completion, Counted
from slidewin._cpu.jit import LINE, CpuProgram, Target
from slidewin._cpu.loops.replay import PieceLowering
from slidewin._cpu.rows.copy import lower_copy
from slidewin._graph import cutter
from slidewin._graph.step import Step
from slidewin._ops.bordered import Bordered
from slidewin._ops.filter import Filter, Pass
from slidewin._ops.pool import Pool

_BAND_BYTES = 32 << 20
_LEAST_OUTPUTS_PER_HALO = 2
_SMALL_WINDOW = 16
"""Passes up to this size always share a launch, if a row is long enough to fill vectors."""
_LONG_ROW = 32
_MOST_COLOURS = 8
_NO_BORDER: tuple[Mode, None] = "constant", None


@dataclass(frozen=True)
class _Work:
    window: Window
    modes: Mapping[int, Mode]
    passes: Sequence[Pass]
    arithmetic_of: Callable[[int, int], Arithmetic]
    """For a launch of the passes from the first number up to the second."""
    counts_inside: bool = False
    parameter: float = 0.0
    completion: Completion | None = None
    counts: tuple[Buffer, ...] = ()
    """One array, if there is a completion."""


def lower_filter(program: CpuProgram, step: Step[Filter]) -> None:
    op = step.op

    def arithmetic_of(start: int, stop: int) -> Arithmetic:
        return arithmetic.of_filter(op, op.passes[start:stop], op.result if start else op.dtype)

    modes = dict(zip(op.window.dims, op.modes, strict=True))
    _lower(program, _Work(op.window, modes, op.passes, arithmetic_of), step)


def lower_pool_as_filter(
    program: CpuProgram, step: Step[Pool | Bordered], completion: Completion | None = None
) -> None:
    """The pool has a stride and a dilation of 1, and no argmax. A `completion` reads the step's one operand."""
    op, (x,) = cast(Pool, step.op.inner if isinstance(step.op, Bordered) else step.op), step.inputs
    mode, constant = step.op.border if isinstance(step.op, Bordered) else _NO_BORDER
    window = op.window.without_identities()
    dims = [dim for dim in axis_order(x.shape, x.strides) if dim in window.dims]

    def arithmetic_of(start: int, stop: int) -> Arithmetic:
        return arithmetic.of_pool(op, constant, window.along(dims[:start]).taps, start == 0, stop == len(dims))

    counts_inside = op.definition.divides and op.divisor_varies
    modes, passes = dict.fromkeys(dims, mode), [Pass((dim,)) for dim in dims]
    _lower(program, _Work(window, modes, passes, arithmetic_of, counts_inside, op.p, completion, step.operands), step)


def _lower(program: CpuProgram, work: _Work, step: Step[Filter | Pool | Bordered]) -> None:
    """Large temporaries hold one band of the result at a time."""
    (x,), y = step.inputs, step.output
    launches = _Launches(program.target, work, x, y)
    if launches.temporary_bytes <= _BAND_BYTES:
        launches.append_to(program)
        return

    def lower_band(program: CpuProgram, band: Step[Filter | Pool | Bordered]) -> None:
        own = replace(work, window=band.op.window.along(work.window.dims), counts=band.operands)
        _Launches(program.target, own, band.inputs[0], band.output).append_to(program)

    dim, lower = _band_dim(x, y, launches.temporary_bytes), PieceLowering(program, lower_band)
    axis = work.window.axis_along(dim)
    size = max(1, axis.outputs * _BAND_BYTES // launches.temporary_bytes, _LEAST_OUTPUTS_PER_HALO * (axis.size - 1))
    for band in cutter.cut(cutter.whole(step), dim, range(size, axis.outputs, size)):
        lower(band.step)


def _band_dim(x: Buffer, y: Buffer, temporary_bytes: int) -> int:
    """Bands cut the outermost dimension of x, or the next if a band would hold only parts of y's cache lines."""
    outermost, *others = [dim for dim in axis_order(x.shape, x.strides) if y.shape[dim] > 1]
    stride = abs(y.strides[outermost])
    run_bytes = max(1, y.shape[outermost] * _BAND_BYTES // temporary_bytes) * stride
    return others[0] if others and run_bytes < LINE else outermost


def _order_for(work: _Work, x: Buffer) -> Shape:
    """That of x, unless a window along a few colours would leave rows that short. The colours then become planes."""
    order = axis_order(x.shape, x.strides)
    moving = work.window.without_identities().dims if work.passes else ()
    dims = [dim for dim in order if x.shape[dim] > 1 or dim in moving]
    if len(dims) < 2 or work.counts:
        return order
    *_, pixels, colours = dims
    if colours not in moving or x.shape[colours] > _MOST_COLOURS or x.shape[pixels] < _LONG_ROW:
        return order
    return *[dim for dim in order if dim != pixels], pixels


class _Launch(NamedTuple):
    geometry: Geometry
    plan: FilterPlan
    temporary: Form | None
    """What it writes, unless that is y. The kernel writes only dense rows."""


class _Launches:
    """The cheapest way to deal the passes out."""

    def __init__(self, target: Target, work: _Work, x: Buffer, y: Buffer) -> None:
        self._target, self._work, self._x, self._y = target, work, x, y
        self._order, self._launch = _order_for(work, x), cache(self._planned)
        count = len(work.passes)
        self._groups = list(pairwise([0, count] if count <= 1 or self._is_small() else self._cheapest_cuts()))
        """For each launch, the number of its first pass and of the one after its last."""
        temporaries = [self._launch(*group).temporary for group in self._groups]
        self.temporary_bytes = max([form.nbytes for form in temporaries if form is not None], default=0)

    def append_to(self, program: CpuProgram) -> None:
        work, source = self._work, self._x
        for start, stop in self._groups:
            (geometry, plan, temporary), is_last = self._launch(start, stop), stop == len(work.passes)
            destination = self._y if temporary is None else program.temporary(temporary)
            counted = self._counted(geometry) if work.counts_inside and is_last else None
            kernel = plan.kernel_plan(counted, work.parameter, work.completion if is_last else None)
            program.launch(kernel, source, destination, *self._counts_for(stop))
            source = destination
        if source is not self._y:
            lower_copy(program, source, self._y)

    def _counts_for(self, stop: int) -> tuple[Buffer, ...]:
        return self._work.counts if stop == len(self._work.passes) else ()

    def _is_small(self) -> bool:
        work = self._work
        is_short = self._order[-1] in work.window.dims and self._x.shape[self._order[-1]] < _LONG_ROW
        is_small = (
            all([axis.size <= min(_SMALL_WINDOW, axis.length) for axis in work.window.axes]) and len(work.passes) <= 2
        )
        return is_small and not is_short and work.arithmetic_of(0, len(work.passes)).chains

    def _cheapest_cuts(self) -> list[int]:
        cycles, cuts = {0: 0.0}, {0: [0]}  # of the cheapest way to run the first so many passes
        for stop in range(1, len(self._work.passes) + 1):
            starts = [
                start for start in range(stop) if start == stop - 1 or self._work.arithmetic_of(start, stop).chains
            ]
            cycles[stop], cuts[stop] = min(
                [(cycles[start] + self._launch(start, stop).plan.cycles, [*cuts[start], stop]) for start in starts]
            )
        return cuts[len(self._work.passes)]

    def _dims(self, start: int, stop: int) -> list[int]:
        """A filter without passes pads all its axes at once."""
        return [dim for each in self._work.passes[start:stop] for dim in each.dims] or list(self._work.window.dims)

    def _shape_after(self, stop: int) -> Shape:
        window = self._work.window.along(self._dims(0, stop))
        return with_sizes(self._x.shape, window.dims, [axis.outputs for axis in window.axes])

    def _planned(self, start: int, stop: int) -> _Launch:
        work, is_last = self._work, stop == len(self._work.passes)
        computing, window = work.arithmetic_of(start, stop), work.window.along(self._dims(start, stop))
        source: Array = Form(computing.source, self._shape_after(start), self._order).layout() if start else self._x
        kept = work.window.dims if work.counts_inside and is_last else ()

        def writing(destination: Array) -> Geometry:
            return geometry_of(window, work.modes, [source, destination, *self._counts_for(stop)], self._order, kept)

        temporary = None
        geometry = writing(self._y) if is_last else None
        if geometry is None or not geometry.is_dense(DESTINATION, ITEMSIZE[self._y.dtype]):
            temporary = Form(computing.result, self._shape_after(stop), self._order)
            geometry = writing(temporary.layout())
        sizes = {dim: axis.size for dim, axis in zip(window.dims, window.axes, strict=True)}
        return _Launch(
            geometry, FilterPlan(self._target, geometry, computing, work.passes[start:stop], sizes), temporary
        )

    def _counted(self, geometry: Geometry) -> tuple[Counted[int], ...]:
        axes = dict(zip(self._work.window.dims, self._work.window.axes, strict=True))
        counted = [each.axis if each.dim is None else axes[each.dim] for each in geometry.dimensions]
        return tuple([Counted(axis.length, axis.before, axis.size) for axis in counted])
