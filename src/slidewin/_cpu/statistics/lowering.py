"""From a rank filter or a `Statistic` to launches, and the choice among the kernels for ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial

from slidewin._core import FLOATS, ITEMSIZE, Buffer, DType, Form, Shape, Window, axis_order, ceil_div
from slidewin._core.borders import Mode
from slidewin._cpu.filters.arithmetic import holds
from slidewin._cpu.filters.geometry import DESTINATION, FilterGeometry, geometry_of
from slidewin._cpu.jit import CpuProgram, KernelPlan, Target
from slidewin._cpu.rows.copy import lower_copy
from slidewin._cpu.statistics import network
from slidewin._cpu.statistics.footprints import WindowTaps
from slidewin._cpu.statistics.histogram import plan_histogram
from slidewin._cpu.statistics.keys import Selection, Wanted, keys_of
from slidewin._cpu.statistics.phases import without_dilation
from slidewin._cpu.statistics.sliding import plan_sliding
from slidewin._cpu.statistics.spread import Values, plan_spread
from slidewin._cpu.statistics.tiles import TileWork
from slidewin._cpu.window.gathering import gathering, pieces_of
from slidewin._graph import cutter
from slidewin._graph.step import Step
from slidewin._ops.bordered import NO_BORDER, Bordered, without_border
from slidewin._ops.filter import RankFilter, number_in
from slidewin._ops.statistics import Statistic

_OUTPUTS_PER_SQUARED_TAP = 4
"""Each footprint has a network of its own. With fewer outputs than this, compiling that would never pay."""
_WIDEST_ROW, _MOST_STAGED = 64, 1 << 18
"""A staged row has at least a vector, or a pixel, of up to so many elements. A window may take so many of those."""
_LEAST_INTERIOR = 0.5
"""A box that has this share of the outputs, and reads no padding, gets a launch of its own and so a faster kernel."""


def lower_rank_filter(program: CpuProgram, step: Step[RankFilter]) -> None:
    op, (only,) = step.op, step.op.passes
    constant = number_in(op.constant) if "constant" in op.modes else 0
    compared: DType = op.dtype if op.dtype in FLOATS or holds(op.dtype, constant) else "float64"
    selection = Selection(keys_of(compared), op.result, "filter")

    def plan(geometry: FilterGeometry) -> KernelPlan:
        footprint = WindowTaps.of(geometry, only.footprint)
        work = TileWork(geometry, op.dtype, op.result, selection.keys, constant)
        wanted = Wanted(footprint.size, only.rank, fraction=0.0, q=0.0, fewest_values=1)
        return _cheapest(program.target, work, selection, wanted, footprint)

    _launch(program, op.window, dict(zip(op.window.dims, op.modes, strict=True)), step.inputs[0], step.output, plan)


def lower_statistic(program: CpuProgram, step: Step[Statistic | Bordered]) -> None:
    op = without_border(step.op)
    if isinstance(step.op, Bordered) and any([axis.passes_padding for axis in op.window.axes]):
        # A tile has only one kind of border, and here padding that is left out follows another.
        lower = gathering(program, _lower_without_border, op.dtype, gathers_all=False)
        for piece in pieces_of(step, op.dtype, cuts_all=False):
            lower(piece.step)
    elif isinstance(step.op, Bordered):
        _lower_whole(program, step)
    else:
        is_framed = not (op.is_spread or op.skips_nan) and op.window.taps <= network.MOST_TAPS
        for part in without_dilation(Step(op, step.inputs, step.outputs)):
            for piece in _interior_and_frame(cutter.whole(part)) if is_framed else [cutter.whole(part)]:
                _lower_without_border(program, piece.step)


def _lower_without_border(program: CpuProgram, step: Step[Statistic]) -> None:
    """`gathering` needs a function of this narrower type."""
    _lower_whole(program, step)


def _interior_and_frame(whole: cutter.Piece[Statistic]) -> list[cutter.Piece[Statistic]]:
    window = whole.step.op.window
    interiors = {
        dim: (max(0, ceil_div(axis.before, axis.stride)), (axis.length + axis.before - axis.extent) // axis.stride + 1)
        for dim, axis in zip(window.dims, window.axes, strict=True)
        if axis.before > 0 or axis.overhang
    }
    shares = [max(0, stop - start) / window.axis_along(dim).outputs for dim, (start, stop) in interiors.items()]
    if math.prod(shares) <= _LEAST_INTERIOR:
        return [whole]
    interior, frame = whole, []
    for dim, edges in interiors.items():
        pieces = cutter.cut(interior, dim, edges)
        interior = max(pieces, key=lambda each: each.step.output.shape[dim])
        frame += [each for each in pieces if each is not interior]
    return [interior, *frame]


def _lower_whole(program: CpuProgram, step: Step[Statistic | Bordered]) -> None:
    op = without_border(step.op)
    mode, constant = step.op.border if isinstance(step.op, Bordered) else NO_BORDER
    plan = partial(_plan_statistic, program.target, op, constant)
    _launch(program, op.window, dict.fromkeys(op.window.dims, mode), step.inputs[0], step.output, plan)


def _plan_statistic(target: Target, op: Statistic, constant: float | None, geometry: FilterGeometry) -> KernelPlan:
    reducer = Values(op.dtype, op.skips_nan) if op.is_spread else keys_of(op.dtype)
    work = TileWork(geometry, op.dtype, op.result, reducer, constant)
    if op.is_spread:
        return plan_spread(target, work, op)
    footprint = WindowTaps.of(geometry, None)
    rank, fraction = divmod((footprint.size - 1) * op.parameter, 1)
    is_counted = op.skips_nan or work.leaves_out_padding or op.fewest_values > footprint.size
    selection = Selection(
        keys_of(op.dtype),
        op.result,
        "median" if op.reduction == "median" else "quantile",
        interpolates=is_counted or fraction > 0,
        is_counted=is_counted,
        skips_nan=op.skips_nan,
    )
    wanted = Wanted(footprint.size, int(rank), fraction, op.parameter, min(op.fewest_values, footprint.size + 1))
    return _cheapest(target, work, selection, wanted, footprint)


def _cheapest(
    target: Target, work: TileWork, selection: Selection, wanted: Wanted[int, float], footprint: WindowTaps
) -> KernelPlan:
    plans = [
        plan_sliding(target, work, selection, wanted, footprint),
        plan_histogram(target, work, selection, wanted),
    ]
    geometry = work.geometry
    outputs = math.prod([each.axis.outputs for each in geometry.dimensions]) * geometry.channels.extent
    is_small = wanted.taps <= network.MOST_TAPS and outputs >= _OUTPUTS_PER_SQUARED_TAP * wanted.taps**2
    tells_nans_from_padding = selection.is_counted and not selection.skips_nan  # which a network cannot
    if is_small and not tells_nans_from_padding:
        taps = tuple(map(tuple, footprint.taps().tolist()))
        plans.append(network.plan_network(target, work, selection, wanted, taps))
    return min(filter(None, plans), key=lambda plan: plan.cycles)


def _order_for(window: Window, x: Buffer) -> Shape:
    """Returns x's own order, unless a large window would have to be staged for many channels or a whole vector."""
    order, extents = axis_order(x.shape, x.strides), [window.axis_along(dim).extent for dim in range(len(x.shape))]
    last = next((dim for dim in reversed(order) if x.shape[dim] > 1), order[-1])
    row = min(_WIDEST_ROW, max(_WIDEST_ROW // 4, x.shape[last]))
    if extents[last] >= row or math.prod(extents) // extents[last] * row <= _MOST_STAGED:
        return order
    return tuple(sorted(order, key=extents.__getitem__))


def _launch(
    program: CpuProgram,
    window: Window,
    modes: Mapping[int, Mode],
    x: Buffer,
    y: Buffer,
    plan: Callable[[FilterGeometry], KernelPlan],
) -> None:
    """The kernels write only dense rows. If y has none in their order of axes, a copy follows."""
    order, destination = _order_for(window, x), y
    geometry = geometry_of(window, modes, [x, y], order)
    if not geometry.is_dense(DESTINATION, ITEMSIZE[y.dtype]):
        destination = program.temporary(Form(y.dtype, y.shape, order))
        geometry = geometry_of(window, modes, [x, destination], order)
    program.launch(plan(geometry), x, destination)
    if destination is not y:
        lower_copy(program, destination, y)
