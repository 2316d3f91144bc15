"""From a filter or a pool to launches. Passes share one while their halos leave a tile enough room in the cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from slidewin._core.borders import Mode
from slidewin._core.dtypes import ITEMSIZE
from slidewin._core.memory import Form, axis_order
from slidewin._core.program import Buffer, Program
from slidewin._core.window import Shape, Window, with_sizes
from slidewin._cpu.filters import arithmetic
from slidewin._cpu.filters.arithmetic import Arithmetic
from slidewin._cpu.filters.geometry import DESTINATION, Geometry, geometry_of
from slidewin._cpu.filters.planner import FilterPlan
from slidewin._cpu.filters.schedule import Completion, Counted
from slidewin._cpu.jit.kernel import KernelPlan
from slidewin._cpu.jit.target import Target
from slidewin._cpu.kernels.copy import lower_copy
from slidewin._cpu.loops.problem import Array
from slidewin._cpu.loops.replay import Replays
from slidewin._ops.filter import Filter, Pass
from slidewin._ops.pool import Pool

_PIECE_BYTES = 32 << 20
"""Of a temporary between launches, unless one step along the outermost dimension takes more."""
_SMALL_WINDOW = 16
"""Passes up to this size always share a launch, if a row is long enough to fill vectors."""
_LONG_ROW = 32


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


def lower_filter(
    program: Program[KernelPlan], target: Target, op: Filter, inputs: Sequence[Buffer], results: Sequence[Buffer]
) -> None:
    def arithmetic_of(start: int, stop: int) -> Arithmetic:
        return arithmetic.of_filter(op, op.passes[start:stop], op.result if start else op.dtype)

    modes = dict(zip(op.window.dims, op.modes, strict=True))
    _lower(program, target, _Work(op.window, modes, op.passes, arithmetic_of), inputs[0], results[0])


def lower_pool_as_filter(
    program: Program[KernelPlan],
    target: Target,
    op: Pool,
    x: Buffer,
    y: Buffer,
    border: tuple[Mode, float] | None = None,
    completion: Completion | None = None,
) -> None:
    """For a stride and a dilation of 1, and no argmax. A `border` is a mode and its constant."""
    mode: Mode = "constant" if border is None else border[0]
    constant = None if border is None else border[1]
    window = op.window.without_identities()
    dims = [dim for dim in axis_order(x.shape, x.strides) if dim in window.dims]

    def arithmetic_of(start: int, stop: int) -> Arithmetic:
        return arithmetic.of_pool(op, constant, window.along(dims[:start]).taps, start == 0, stop == len(dims))

    counts_inside = op.definition.divides and op.divisor_varies
    modes, passes = dict.fromkeys(dims, mode), [Pass((dim,)) for dim in dims]
    work = _Work(window, modes, passes, arithmetic_of, counts_inside, op.p, completion)
    _lower(program, target, work, x, y)


def _lower(program: Program[KernelPlan], target: Target, work: _Work, x: Buffer, y: Buffer) -> None:
    order = axis_order(x.shape, x.strides)
    if not geometry_of(work.window, work.modes, [x, y], order).is_dense(DESTINATION, ITEMSIZE[y.dtype]):
        dense = program.temporary(Form(y.dtype, y.shape, order))
        _lower(program, target, work, x, dense)
        lower_copy(program, target, dense, y)
        return
    launches = _Launches(target, work, x, y)
    outermost = next((dim for dim in order if x.shape[dim] > 1), None)
    pieces = math.ceil(launches.temporary_bytes / _PIECE_BYTES)
    if pieces <= 1 or outermost is None or outermost in work.window.dims or work.completion:
        launches.append_to(program)
        return
    replays, size = Replays(program), max(1, x.shape[outermost] // pieces)
    for start in range(0, x.shape[outermost], size):
        count = min(size, x.shape[outermost] - start)
        parts = [each.narrowed(outermost, start, count) for each in (x, y)]
        if not replays.replay(count, parts):
            with replays.recording(count, parts):
                _Launches(target, work, *parts).append_to(program)


class _Launches:
    """The cheapest way to deal the passes out."""

    def __init__(self, target: Target, work: _Work, x: Buffer, y: Buffer) -> None:
        self._target, self._work, self._x, self._y = target, work, x, y
        self._order, self._plan = axis_order(x.shape, x.strides), cache(self._planned)
        count = len(work.passes)
        self._cuts = [0, count] if count <= 1 or self._is_small() else self._cheapest_cuts()
        self.temporary_bytes = max([self._form_after(*span).nbytes for span in self._spans[:-1]], default=0)

    @property
    def _spans(self) -> list[tuple[int, int]]:
        return list(pairwise(self._cuts))

    def append_to(self, program: Program[KernelPlan]) -> None:
        work, source = self._work, self._x
        for start, stop in self._spans:
            is_last = stop == len(work.passes)
            destination = self._y if is_last else program.temporary(self._form_after(start, stop))
            geometry, plan = self._plan(start, stop)
            counted = self._counted(geometry) if work.counts_inside and is_last else None
            kernel = plan.kernel_plan(counted, work.parameter, work.completion if is_last else None)
            program.launch(kernel, source, destination, *self._counts_for(stop))
            source = destination

    def _counts_for(self, stop: int) -> list[Buffer]:
        completion = self._work.completion
        return [completion.counts] if completion and stop == len(self._work.passes) else []

    def _is_small(self) -> bool:
        work = self._work
        is_short = self._order[-1] in work.window.dims and self._x.shape[self._order[-1]] < _LONG_ROW
        is_small = all([axis.size <= _SMALL_WINDOW for axis in work.window.axes]) and len(work.passes) <= 2
        return is_small and not is_short and work.arithmetic_of(0, len(work.passes)).chains

    def _cheapest_cuts(self) -> list[int]:
        best: list[tuple[float, list[int]]] = [(0, [0])]
        for stop in range(1, len(self._work.passes) + 1):
            starts = [
                start for start in range(stop) if start == stop - 1 or self._work.arithmetic_of(start, stop).chains
            ]
            best.append(min([(best[at][0] + self._plan(at, stop)[1].cycles, [*best[at][1], stop]) for at in starts]))
        return best[-1][1]

    def _dims(self, start: int, stop: int) -> list[int]:
        """A filter without passes pads all its axes at once."""
        return [dim for each in self._work.passes[start:stop] for dim in each.dims] or list(self._work.window.dims)

    def _shape_after(self, stop: int) -> Shape:
        window = self._work.window.along(self._dims(0, stop))
        return with_sizes(self._x.shape, window.dims, [axis.outputs for axis in window.axes])

    def _form_after(self, start: int, stop: int) -> Form:
        return Form(self._work.arithmetic_of(start, stop).result, self._shape_after(stop), self._order)

    def _planned(self, start: int, stop: int) -> tuple[Geometry, FilterPlan]:
        work, is_last = self._work, stop == len(self._work.passes)
        computing, window = work.arithmetic_of(start, stop), work.window.along(self._dims(start, stop))
        source: Array = Form(computing.source, self._shape_after(start), self._order).layout() if start else self._x
        destination: Array = self._y if is_last else self._form_after(start, stop).layout()
        kept = work.window.dims if work.counts_inside and is_last else ()
        geometry = geometry_of(window, work.modes, [source, destination, *self._counts_for(stop)], self._order, kept)
        sizes = {dim: axis.size for dim, axis in zip(window.dims, window.axes, strict=True)}
        return geometry, FilterPlan(self._target, geometry, computing, work.passes[start:stop], sizes)

    def _counted(self, geometry: Geometry) -> tuple[Counted[int], ...]:
        axes = dict(zip(self._work.window.dims, self._work.window.axes, strict=True))
        counted = [each.axis if each.dim is None else axes[each.dim] for each in geometry.dimensions]
        return tuple([Counted(axis.length, axis.before, axis.size) for axis in counted])
