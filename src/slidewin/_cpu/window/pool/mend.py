"""Computes again those results of a pool whose sum or powers have left the range of their type.

The quick kernels add and square without care, and the CPU's flags tell if that overflowed or underflowed. Only then
does this kernel look through the results for any that may be spoilt, and compute each such one from its own window, in
float64 and at a safe scale. All others keep their bits, so no result depends on data outside its window.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Generic, Literal, NamedTuple

from slidewin._core import (
    ITEMSIZE,
    Axis,
    Buffer,
    DType,
    Loop,
    arithmetic_type,
    as_float,
    ceil_div,
    maximum,
    minimum,
    sqrt,
)
from slidewin._core.borders import Mode
from slidewin._cpu.jit import Builder, CpuProgram, Float, Frame, Int, KernelPlan, Value, access, numerics
from slidewin._cpu.jit.frame import Flag
from slidewin._cpu.jit.range_errors import plan_watch
from slidewin._cpu.loops.grid import Dim, Grid, each_tile
from slidewin._cpu.loops.problem import Slide, axes_of, canonical, unit_slide
from slidewin._cpu.reducers.mapped import powers_may_leave_range, wide_power
from slidewin._cpu.window.pool.epilogue import FIRST_OPERAND, PoolEpilogue
from slidewin._cpu.window.pool.window_taps import StridedArray, TapAxis, WindowTaps, tap_axis
from slidewin._ops.pool import Pool

Method = Literal["sum", "marks", "squares", "powers", "slopes"]
"""It mends a sum or an average, one with an epilogue, a Euclidean norm, another p-norm, or a p-norm's gradient."""

Border = tuple[Mode, float]
"""A border has a mode and a constant."""

SOURCE, RESULT, NORMS, X = range(4)
"""These are the arrays. Only the gradient of a p-norm has the last two, and its source is dy."""

_AXES = 4
"""The kernel has three axes for the window, and one for the channels."""
_TILE_ELEMENTS = 4096
_CYCLES_TO_CHECK_A_RESULT = 0.5
_SUM_SCALE = 2.0**-64
"""No window has enough taps to make a sum overflow at this scale."""
_LEADING_BITS = -(1 << 33)
"""These bits keep 20 digits of a float64, whose product with a divisor is then exact."""
_LEAST_NORMAL = {"float32": 2.0**-126, "float64": 2.0**-1022}
_DIGITS = {"float32": 24, "float64": 53}


class MendSchedule(NamedTuple):
    method: Method
    dtypes: tuple[DType, ...]
    result_spacing: access.Spacing
    backward: bool
    mode: Mode | None
    skips_nan: bool
    epilogue: PoolEpilogue | None


class MendArguments(NamedTuple, Generic[Int, Float]):
    grid: Grid[Int]
    axes: tuple[TapAxis[Int], ...]
    constant: Float
    divisor: Float
    """The divisor is 0 where each window counts its own."""
    fewest_values: Float
    p: Float
    least_safe_norm: Float
    """A Euclidean norm above this has lost nothing to underflow."""


def mend(k: Builder, frame: Frame, schedule: MendSchedule, args: MendArguments[Value, Value]) -> None:
    method, dtypes, dims = schedule.method, schedule.dtypes, args.grid.dims[-_AXES:]
    lanes = k.target.vector_bytes // ITEMSIZE["float64"]
    step = access.step_of(schedule.result_spacing, dims[-1].strides[RESULT], ITEMSIZE[dtypes[RESULT]])
    with each_tile(k, frame, args.grid) as tile:
        arrays = [
            StridedArray(frame.pointer(array, dtype) + tile.offset(array), [dim.strides[array] for dim in dims])
            for array, dtype in enumerate(dtypes)
        ]
        *outer, top, left = (tile.origin(dim) for dim in range(-_AXES, 0))
        width = tile.size(-1)
        with k.loop(tile.size(-2), (top, 1)) as (_, row), k.loop(width, step=lanes) as (done,):
            corner, count = [*outer, row, left + done], k.minimum(width - done, lanes)
            place = arrays[RESULT].at(corner)
            stored = access.load(k, place, lanes, count, step)
            quick = numerics.widen(stored, "float64")
            with k.when(k.any(_may_be_spoilt(method, quick, args) & k.first_lanes(count, lanes))):
                indices = [*corner[:-1], k.minimum(k.iota(lanes, "int64"), count - 1) + corner[-1]]
                constant = numerics.widen(numerics.cast(args.constant, dtypes[SOURCE]), "float64")
                sources = [arrays[SOURCE], arrays[NORMS]] if method == "slopes" else [arrays[SOURCE]]
                taps = WindowTaps(k, args.axes, indices, sources, schedule.backward, schedule.mode, constant)
                if method == "slopes":
                    x = access.load(k, arrays[X].at(corner), lanes, count, arrays[X].strides[-1])
                    careful = _norm_gradient(taps, numerics.widen(x, "float64"), args.p)
                elif schedule.epilogue is not None:
                    others = arrays[FIRST_OPERAND:]
                    operands = [access.load(k, each.at(corner), lanes, count, each.strides[-1]) for each in others]
                    careful = schedule.epilogue.value_of(_sum(taps, False, args), operands)
                elif method == "sum":
                    careful = _sum(taps, schedule.skips_nan, args)
                else:
                    careful = _norm(taps, schedule, args, quick)
                changes = _may_be_spoilt(method, quick, args) & ~(quick.is_nan() & careful.is_nan())
                mended = k.select(changes, numerics.cast(careful, dtypes[RESULT]), stored)
                access.store(k, place, mended, count, step)


def _may_be_spoilt(method: Method, result: Value, args: MendArguments[Value, Value]) -> Value:
    if method == "marks":
        return result.is_nan()
    is_infinite = abs(result).equals(math.inf)
    if method == "sum":  # whose parts may have overflowed in both directions
        return is_infinite | result.is_nan()
    return is_infinite | (result <= args.least_safe_norm) if method == "squares" else is_infinite


def _sum(taps: WindowTaps, skips_nan: bool, args: MendArguments[Value, Value]) -> Value:
    """Returns a sum or an average. Each addition's rounding error is kept, so that a long window stays precise."""
    k, lanes = taps.k, taps.indices[-1].lanes
    total, errors, count = (k.variable(0, "float64", lanes) for _ in range(3))
    with taps.each() as tap:
        term, is_counted = tap.elements[0] * _SUM_SCALE, tap.is_counted
        if skips_nan:
            term, is_counted = k.select(term.is_nan(), 0, term), tap.is_real & ~term.is_nan()
        earlier = total.value
        total.value = later = earlier + term
        added = later - earlier
        errors.value += (earlier - (later - added)) + (term - added)
        count.value += is_counted.to("float64")
    divisor = k.select(k.value(args.divisor, "float64", lanes).equals(0), count.value, args.divisor)
    is_missing = count.value < args.fewest_values
    return k.select(is_missing, math.nan, _quotient(total.value, errors.value, divisor) / _SUM_SCALE)


def _quotient(total: Value, error: Value, divisor: Value) -> Value:
    """Returns (total + error) / divisor, without rounding the sum first. So the mean of equal values is that value."""
    plain = total / divisor
    leading = (plain.bits_as("int64") & _LEADING_BITS).bits_as("float64")
    remainder = total - leading * divisor + error
    return total.k.select(abs(plain) < math.inf, leading + remainder / divisor, plain)


def _norm(taps: WindowTaps, schedule: MendSchedule, args: MendArguments[Value, Value], quick: Value) -> Value:
    """Returns a p-norm, from magnitudes divided by their largest. A small one that lost no term stays `quick`."""
    k, lanes, is_euclidean = taps.k, quick.lanes, schedule.method == "squares"
    largest, has_lost_term = k.variable(0, "float64", lanes), k.variable(0, "mask", lanes)
    with taps.each() as tap:
        magnitude = abs(tap.elements[0])
        largest.value = k.maximum(magnitude, largest.value)
        if is_euclidean:
            has_lost_term.value |= _square_underflows(magnitude.to(arithmetic_type(schedule.dtypes[SOURCE])))
    is_spoilt = (has_lost_term.value | quick.equals(math.inf)) & (largest.value < math.inf)

    def rescaled() -> list[Value]:
        unit = k.select((largest.value > 0) & (args.p > 1), largest.value, 1)  # a lower power stays in range
        total = k.variable(0, "float64", lanes)
        with taps.each() as tap:
            ratio = abs(tap.elements[0]) / unit
            total.value += ratio * ratio if is_euclidean else wide_power(ratio, args.p)
        root = k.intrinsic("sqrt", total.value) if is_euclidean else wide_power(total.value, 1 / args.p)
        return [k.select(is_spoilt, unit * root, quick)]

    return k.branch(k.any(is_spoilt), rescaled, lambda: [quick])[0]


def _square_underflows(magnitude: Value) -> Value:
    """Returns whether the square loses digits, which it keeps at a larger scale."""
    bound = math.sqrt(_LEAST_NORMAL[magnitude.dtype])
    square, scaled = magnitude * magnitude, magnitude * (1 / bound)
    is_inexact = (square * (1 / bound) * (1 / bound)).differs(scaled * scaled) | square.equals(0)
    return (magnitude > 0) & (magnitude < bound) & is_inexact


def _norm_gradient(taps: WindowTaps, x: Value, p: Value) -> Value:
    """Returns the sum of dy sign(x) (|x| / y)^(p - 1) over the windows that hold x."""
    k, magnitude = taps.k, abs(x)
    total, logarithm = k.variable(0, "float64", x.lanes), numerics.log(magnitude)
    with taps.each() as tap, k.when(k.any(tap.is_real)):
        dy, y = tap.elements
        ratio = magnitude / y
        is_normal = ratio >= _LEAST_NORMAL["float64"]
        found = numerics.log(k.select(is_normal, ratio, y))
        root = numerics.exp(k.select(is_normal, found, logarithm - found) * ((p - 1) * 0.5))
        total.value += k.select(y.equals(0), 0, dy * root * root)
    return k.select(x < 0, -total.value, total.value)


@contextmanager
def mending(
    program: CpuProgram,
    op: Pool,
    source: Buffer,
    result: Buffer,
    *,
    border: Border | None = None,
    backward: bool = False,
) -> Iterator[None]:
    """Watches the launches that are added inside, which compute `op` or its gradient, and then mends their result."""
    method = _method_for(op, backward)
    if method is None:
        yield
        return
    with program.set_aside() as launches:
        yield
    plans = {id(plan): plan for plan, _ in launches}  # pieces that share a plan must go on sharing it
    watched = {key: plan_watch(plan, minds_underflow=method == "squares") for key, plan in plans.items()}
    program.launches += [each._replace(kernel=watched[id(each.kernel)]) for each in launches]
    most_tasks = reduce(maximum, [plan.tasks for plan in plans.values()])
    lower_mend(program, op, method, (source, result), most_tasks, border=border, backward=backward, is_watched=True)


def lower_mend_of_means(program: CpuProgram, op: Pool, x: Buffer, means: Buffer) -> None:
    """Mends a global average that was summed by the kernel that wrote x, which is not watched."""
    if op.sums_may_overflow:
        lower_mend(program, op, "sum", (x, means), most_tasks=1)


def _method_for(op: Pool, backward: bool) -> Method | None:
    """Returns None if nothing can leave its range on the way to a result that is within it."""
    if op.sums_may_overflow:
        divides_first = backward and (op.window.adaptive or op.divisor_varies)
        return None if divides_first else "sum"
    if op.reduction == "l2" and op.dtype != "float16":
        return "squares"
    return "powers" if powers_may_leave_range(op) else None


def lower_mend(
    program: CpuProgram,
    op: Pool,
    method: Method,
    arrays: Sequence[Buffer],
    most_tasks: int,
    *,
    border: Border | None = None,
    backward: bool = False,
    is_watched: bool = False,
    epilogue: PoolEpilogue | None = None,
) -> None:
    """With no more tasks than the launches before, the kernel asks for no more threads and no more scratch.

    If those launches note their range errors, it `is_watched`. If not, the results must always be looked through.
    """
    loops, slides = axes_of(op.window.without_identities(), arrays)
    problem = canonical(loops.values(), slides, arrays, backward=backward)
    channels = Slide(Axis(problem.inner.extent, problem.inner.extent), problem.inner.strides)
    windowed = problem.three_slides()
    four = (unit_slide(len(arrays)), *windowed) if problem.planar else (*windowed, channels)

    extents = [slide.axis.length if backward else slide.axis.outputs for slide in four]
    width = minimum(extents[-1], _TILE_ELEMENTS)
    dims = [Dim.cut(loop) for loop in [problem.unit_loop()] * (2 - len(problem.outer)) + list(problem.outer)]
    for slide, extent, size in zip(four, extents, (1, 1, ceil_div(_TILE_ELEMENTS, width), width), strict=True):
        dims.append(Dim.cut(Loop(extent, slide.strides), size)._replace(advances=(0,) * len(arrays)))
    tiles = math.prod([dim.tiles for dim in dims])
    grid = Grid(minimum(tiles, most_tasks), tiles, tuple(dims))

    counts_own = not backward and op.definition.divides and op.divisor is None
    divisor = op.divisor or (op.window.taps if op.definition.divides else 1)
    mode, constant = border or (None, 0)
    compute = op.float_arithmetic
    arguments = MendArguments(
        grid,
        axes=tuple([tap_axis(slide.axis, op.count_include_pad) for slide in four]),
        constant=float(constant),
        divisor=0.0 if counts_own else as_float(divisor),
        fewest_values=float(op.fewest_values if op.skips_nan else 0),
        p=op.p,
        least_safe_norm=sqrt(_LEAST_NORMAL[compute] * 2.0 ** _DIGITS[compute] * op.window.taps),
    )
    spacing = access.spacing_of(four[-1].strides[RESULT], ITEMSIZE[arrays[RESULT].dtype])
    schedule = MendSchedule(method, problem.dtypes, spacing, backward, mode, op.skips_nan, epilogue)
    # A kernel that waits for a flag seldom runs, so no thread should wake for it.
    cycles = 0 if is_watched else math.prod(arrays[RESULT].shape) * _CYCLES_TO_CHECK_A_RESULT
    plan = KernelPlan(program.target, mend, schedule, arguments, 0, grid.tasks, cycles)
    program.launch(plan._replace(only_if=Flag.RANGE_ERROR) if is_watched else plan, *arrays)
