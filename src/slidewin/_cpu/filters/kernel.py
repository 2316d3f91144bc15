"""The filter kernel. It must read x and write y once; a tile's halo is read again by its neighbours."""

from __future__ import annotations

from slidewin._core import FLOATS, DType
from slidewin._cpu.filters.flat_areas import FlatAreas
from slidewin._cpu.filters.geometry import COUNTS, DESTINATION, SOURCE
from slidewin._cpu.filters.nested_runs import add_chains
from slidewin._cpu.filters.scans import Finish, run_scan, unchanged
from slidewin._cpu.filters.schedule import Arguments, Counted, FilterSchedule, StepRow
from slidewin._cpu.filters.staging import Stager
from slidewin._cpu.filters.taps import StepTaps
from slidewin._cpu.jit import LINE, Builder, Frame, Pointer, Value, access, quotient
from slidewin._cpu.jit.builder import Level
from slidewin._cpu.jit.formulas import emit
from slidewin._cpu.jit.numerics import Divisor, cast, widen
from slidewin._cpu.jit.values import is_float
from slidewin._cpu.loops.grid import Tile, each_tile
from slidewin._ops.formulas import Formula


def filter_tiles(k: Builder, frame: Frame, schedule: FilterSchedule, args: Arguments) -> None:
    stager = Stager(k, frame, schedule.staging, args.staging, args.grid)
    scratch = frame.scratch.of(schedule.reducer.compute)
    rank, order = len(args.staging.staged), list(range(len(args.staging.staged)))
    row_bytes = 8 * (len(StepRow._fields) + 2 * (rank + 1))
    terms = schedule.terms.number if schedule.terms else 1
    if args.staging.running is not None:  # a tile then follows the one above it
        order.append(order.pop(-2))
    with each_tile(k, frame, args.grid, order) as tile:
        stager.load(tile)
        with k.loop(args.step_count - terms, (args.steps, row_bytes)) as (_, row):
            step, loops = _read_step(row, rank + 1)
            if args.links is not None:
                _add_nested_runs(k, schedule, args, scratch, step, loops)
            elif schedule.is_weighted:
                _run_step(k, schedule, args, scratch, step, loops)
            elif schedule.method == "combine":
                with k.either(step.scan > 0) as (scans, joins):
                    with scans:
                        finish = _finisher(k, schedule, args, step)
                        with k.nest([scratch + step.destination], *loops[:-1]) as (_, (place,)):
                            run_scan(k, schedule, step, place, loops[-1], finish)
                    with joins:
                        _run_step(k, schedule, args, scratch, step, loops)
        last_rows = [args.steps + (args.step_count - terms + term) * row_bytes for term in range(terms)]
        _write_tile(k, frame, schedule, args, tile, [_read_step(row, 0)[0] for row in last_rows])


def _read_step(row: Pointer, depth: int) -> tuple[StepRow[Value], list[Level]]:
    fields = len(StepRow._fields)
    loops: list[Level] = [(row[at], [row[at + 1]]) for at in range(fields, fields + 2 * depth, 2)]
    return StepRow(*[row[field] for field in range(fields)]), loops


def _divisor_of(schedule: FilterSchedule, step: StepRow[Value]) -> Divisor:
    dtype = schedule.reducer.divisor_type
    reciprocal = (1 / step.divisor.to("float64")).to(dtype) if is_float(dtype) else None
    return Divisor(step.divisor.to(dtype), reciprocal, schedule.needs_no_correction)


def _finisher(k: Builder, schedule: FilterSchedule, args: Arguments, step: StepRow[Value]) -> Finish:
    """A step that ends a pass may have to divide its totals, and round them to the result's type."""
    reducer, divisor = schedule.reducer, _divisor_of(schedule, step)

    def rounded(total: Value) -> Value:
        return widen(cast(reducer.finalize(total, divisor, args.staging.numbers[0]), schedule.result), reducer.compute)

    def rounded_at_the_end(total: Value) -> Value:
        return k.branch(step.divisor > 0, lambda: [rounded(total)], lambda: [total])[0]

    if not schedule.rounds_passes:
        return unchanged
    return rounded if schedule.is_weighted else rounded_at_the_end  # a weighted step is a whole pass


def _run_step(
    k: Builder, schedule: FilterSchedule, args: Arguments, scratch: Pointer, step: StepRow[Value], loops: list[Level]
) -> None:
    taps, finish = StepTaps(k, schedule, args, step), _finisher(k, schedule, args, step)
    with k.nest([scratch], *loops) as (_, (place,)):
        k.store(place + step.destination, finish(taps.total(place)))


def _add_nested_runs(
    k: Builder, schedule: FilterSchedule, args: Arguments, scratch: Pointer, step: StepRow[Value], loops: list[Level]
) -> None:
    sums, span = scratch + step.destination, k.value(schedule.lanes * scratch.itemsize)
    for dim, staged in zip(args.grid.dims, args.staging.staged, strict=True):
        span += (dim.size - 1) * staged.pitch
    span += args.staging.staged[-1].pitch - scratch.itemsize
    access.zero(k, sums.of("uint8"), span)
    with k.nest([scratch], *loops) as (_, (place,)):
        add_chains(k, place, schedule.lanes, args, sums, span)


def _write_tile(
    k: Builder, frame: Frame, schedule: FilterSchedule, args: Arguments, tile: Tile, steps: list[StepRow[Value]]
) -> None:
    """Runs the last step of each term. It also prefetches the next tile's source, and the result's next row."""
    reducer, lanes, (*outer, columns) = schedule.reducer, schedule.lanes, args.grid.dims
    flat_areas = None if args.run_ends is None else FlatAreas(k, args)
    terms = [StepTaps(k, schedule, args, step, flat_areas) for step in steps]
    divisor, parameter = _divisor_of(schedule, steps[0]), args.staging.numbers[0]
    starts = [
        frame.scratch.of(reducer.compute),
        frame.pointer(SOURCE, schedule.staging.source) + tile.upcoming.offset(SOURCE) + args.lookahead,
        frame.pointer(DESTINATION, schedule.result) + tile.offset(DESTINATION),
    ]
    if schedule.completion is not None:
        starts.append(frame.pointer(COUNTS, schedule.completion[0]) + tile.offset(COUNTS))
    rows: list[Level] = [
        (tile.size(number), [args.staging.staged[number].pitch, *dim.strides]) for number, dim in enumerate(outer)
    ]
    run = (tile.size(-1) * args.staging.channels).held()
    ahead = quotient(abs(columns.strides[SOURCE]) * lanes, args.staging.channels) * k.select(
        columns.strides[SOURCE] < 0, -1, 1
    )
    spare = k.spill([k.value(0, schedule.result, lanes)])
    with k.nest(starts, *rows) as (indices, (staged, upcoming, row, *counts)):
        with k.loop(run, (upcoming, ahead), step=lanes) as (done, line):
            for offset in range(0, lanes * line.itemsize, LINE):
                k.prefetch(line + offset)
            for offset in range(0, lanes * row.itemsize, LINE):
                k.prefetch(row.at(done) + offset + outer[-1].strides[DESTINATION])
            first = k.maximum(k.minimum(done, run - lanes), 0)  # the last block steps back, if the row is that long
            if args.counted is not None:
                divisor = _counting_divisor(k, schedule, args.counted, args.staging.channels, tile, indices, first)
            values = (reducer.finalize(taps.total(staged.at(first)), divisor, parameter) for taps in terms)
            if schedule.terms is None:
                (y,) = values
            else:
                y = emit(schedule.terms.formula, *[cast(value, schedule.result) for value in values])
            if schedule.completion is not None:
                y = _completed(schedule.completion[1], y, k.load(counts[0].at(first), lanes), args.staging.numbers)
            place = Pointer(k.select(run >= lanes, row.at(first).address, spare.address), row.dtype)
            k.store(place, cast(y, schedule.result))
        with k.when(run < lanes):
            width = min(lanes, k.target.vector_bytes // row.itemsize)
            access.each_vector(
                k, run, width, lambda at, count: access.store(k, row.at(at), k.load(spare.at(at), width), count)
            )


def _completed(formula: Formula, total: Value, count: Value, numbers: Pointer) -> Value:
    compute: DType = "float64" if total.dtype == "float64" else "float32"
    operands = [widen(each, compute) for each in (count, numbers[1], numbers[2])]
    return emit(formula, *operands, x=widen(total, compute))


def _counting_divisor(
    k: Builder,
    schedule: FilterSchedule,
    counted: tuple[Counted[Value], ...],
    channels: Value,
    tile: Tile,
    indices: list[Value],
    first: Value,
) -> Divisor:
    """Counts the taps inside the input, for the block from element `first` of a row. Integers get at least 1."""
    dtype, (*outer, (length, before, size)) = schedule.reducer.divisor_type, counted
    rows = k.value(1)
    for number, (axis, index) in enumerate(zip(outer, indices, strict=True)):
        start = tile.origin(number) + index - axis.before
        rows *= k.maximum(k.minimum(start + axis.size, axis.length) - k.maximum(start, 0), 0)
    pixel = quotient(first, channels)
    elements = k.iota(schedule.lanes, "float32") + ((first - pixel * channels).to("float32") + 0.5)
    pixels = (elements * (1 / channels.to("float32"))).to("int32")
    start, bound = tile.origin(-1) + pixel - before, size + schedule.lanes
    outside_before = k.maximum(k.clamp(-start, -bound, bound).to("int32") - pixels, 0)
    before_end = k.minimum(k.clamp(length - start, -bound, bound).to("int32") - pixels, size)
    count = k.maximum(before_end - outside_before, 0).to(dtype) * rows.to(dtype)
    return Divisor(count if schedule.result in FLOATS else k.maximum(count, 1))
