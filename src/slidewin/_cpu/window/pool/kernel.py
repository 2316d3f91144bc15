"""The tile engine pools fixed windows, and gives the gradient of an average, which is the same sum run backwards.

    y[o] = epilogue(finalize(combine(map(x[o * stride + t * dilation - before]) for t in taps)))

It must read x and write y once. Rows are reduced first, and neighbouring outputs share them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from functools import reduce as reduce_in_order
from itertools import groupby
from typing import Generic, NamedTuple

from slidewin._cpu.jit import Builder, Float, Frame, Int, KernelPlan, Operand, Pointer, Table, Value, tree_reduce
from slidewin._cpu.jit.builder import Fold, Item, Variable
from slidewin._cpu.jit.numerics import Divisor, divide
from slidewin._cpu.reducers.base import Reducer
from slidewin._cpu.window.pool.argmax import Argmax, entry_argmax, finish_argmax, plan_argmax
from slidewin._cpu.window.pool.divisors import Divisors, divisor_at, plan_divisors
from slidewin._cpu.window.pool.epilogue import PoolEpilogue
from slidewin._cpu.window.stencil.blocks import OutputBlock, TapSource
from slidewin._cpu.window.stencil.in_place import InPlace
from slidewin._cpu.window.stencil.padding import fill_buffer
from slidewin._cpu.window.stencil.passes import read_piece, run_passes
from slidewin._cpu.window.stencil.planner import StencilPlan
from slidewin._cpu.window.stencil.prefetch import Prefetcher
from slidewin._cpu.window.stencil.schedule import Position, StencilArguments, StencilSchedule
from slidewin._cpu.window.stencil.staging import Stage
from slidewin._cpu.window.stencil.walk import Walk
from slidewin._ops.pool import Pool


class PoolConstants(NamedTuple):
    reducer: Reducer
    divides_elements: bool
    """Whether staging divides each element, as the gradient of an average does."""
    needs_no_correction: bool
    epilogue: PoolEpilogue | None
    operands_vary: tuple[bool, ...]
    """Whether each operand of the epilogue may differ between a block's vectors. One for each channel does not."""


class PoolArguments(NamedTuple, Generic[Int, Float, Table]):
    parameter: Float
    divisors: Divisors[Int, Float, Table] | None
    argmax: Argmax[Int, Table] | None


def pool(
    k: Builder,
    frame: Frame,
    constants: tuple[StencilSchedule, PoolConstants],
    arguments: tuple[StencilArguments[Value, Pointer], PoolArguments[Value, Value, Pointer]],
) -> None:
    (schedule, (reducer, divides_elements, needs_no_correction, epilogue, operands_vary)) = constants
    args, extra = arguments

    def divisor(position: Position, lanes: int, *within: int) -> Divisor:
        assert extra.divisors is not None
        return divisor_at(k, extra.divisors, reducer.divisor_type, needs_no_correction, position, lanes, *within)

    def mapped(element: Value) -> Value:
        return reducer.map(element, extra.parameter)

    def staged(element: Value, position: Position) -> Value:
        lanes = element.lanes if schedule.inputs[0].dense else 1
        return divide(mapped(element), divisor(position, lanes)) if divides_elements else mapped(element)

    # x86's max may drop a NaN, and so may tracking an argmax. Tiles or blocks that hold one take a careful path.
    watches = reducer.loses_nan and (extra.argmax is not None or not k.target.max_keeps_nan)
    source: TapSource
    if schedule.borders is None:
        watch = (lambda value: value) if watches else None
        source = Stage(
            k,
            frame,
            schedule,
            args,
            0,
            reducer.compute,
            fill=reducer.identity,
            convert=staged,
            watch=watch,
            fold=reducer.combine_staged,
        )
    else:
        source = InPlace(k, frame, schedule, args, 0, fill=reducer.padding(k), convert=mapped)
    scratch = frame.scratch.of(reducer.compute)
    tap_type = None if extra.argmax is None else extra.argmax.entries.dtype
    if tap_type is not None and args.passes is not None:
        fill_buffer(k, scratch.of(tap_type) + args.passes.twin, args.buffer_bytes, 0)
    walk = Walk(frame, source)
    with walk.each_tile() as tile:
        has_nan = source.load(tile)

        def by_care(emit: Callable[[bool], Sequence[Value]]) -> Sequence[Value]:
            if has_nan is None:
                return emit(False)
            return k.branch(~has_nan, lambda: emit(False), lambda: emit(True), likely=True)

        def passes(careful: bool) -> list[Value]:
            if args.passes is not None:
                run_passes(k, scratch, args.passes, schedule.lanes, tap_type, partial(reducer.merge, careful=careful))
            return []

        by_care(passes)
        with walk.each_block(tile) as block:
            reduce = partial(_reduce_block, block, reducer, extra.argmax)
            results = _retry_on_nan(block, reduce) if watches and schedule.borders else by_care(reduce)
            totals = results[: schedule.height]
            if extra.argmax is not None:
                block.store(1, finish_argmax(block, reducer, extra.argmax, totals, results[schedule.height :]))
            divisors = [
                divisor(*block.profile_place(row)) if reducer.divides else None for row in range(schedule.height)
            ]
            values = [reducer.finalize(total, by, extra.parameter) for total, by in zip(totals, divisors, strict=True)]
            if epilogue is not None:
                operands = [
                    block.load(output) if varies else block.load(output)[:1] * schedule.height
                    for output, varies in enumerate(operands_vary, 1)
                ]
                values = epilogue.apply(values, operands, block.count)
            block.store(0, values)


def _retry_on_nan(block: OutputBlock, reduce: Callable[..., list[Value]]) -> list[Value]:
    """Reduces a block again, with care, if it met a NaN. In place, no staging has looked for one beforehand."""
    k = block.k
    seen = k.variable(0, block.schedule.compute, block.schedule.lanes)
    hopeful = reduce(False, seen)
    return k.branch(~k.any(seen.value.is_nan()), lambda: hopeful, lambda: reduce(True), likely=True)


def _reduce_block(
    block: OutputBlock,
    reducer: Reducer,
    argmax: Argmax[Value, Pointer] | None,
    careful: bool,
    seen: Variable | None = None,
) -> list[Value]:
    """Returns the block's values, followed by their taps' numbers if there is an argmax."""
    k, schedule, band = block.k, block.schedule, block.schedule.bands[0]
    if careful:  # the table of prefetches has room for one visit to each entry, and this may be a second
        block = replace(block, prefetcher=Prefetcher(k, (), (), block.args.prefetches))
    combine = partial(reducer.merge, careful=careful, ordered=block.args.passes is None)

    def numbered(item: Item, rows: int) -> Item:
        return item if argmax is None or band.size == 1 or not rows else (item[0], item[1] + argmax.row_step * rows)

    if schedule.borders is None:
        reduced = _reduce_rows(block, argmax, combine, unroll=not careful)
    else:
        reduced = _reduce_rows_in_place(block, reducer, argmax, combine, seen)
    rows = {row: numbered(item, row) for row, item in reduced.items()}
    # Repeated rows must come out the same in both blocks, so their sums cannot pair up by position.
    span = 2 if reducer.overlap or schedule.borders is None else 1

    @cache
    def pair(members: tuple[int, ...]) -> Item:
        return tree_reduce(combine, [rows[row] for row in members])

    items = []
    for output in range(schedule.height):
        reads = [row for _, row in band.reads(output)]
        pairs = [pair(tuple(members)) for _, members in groupby(reads, key=lambda row: row // span)]
        item = tree_reduce(combine, pairs) if pairs else (k.value(reducer.identity, schedule.compute, schedule.lanes),)
        items.append(numbered(item, -output * band.stride))
    return [value for part in zip(*items, strict=True) for value in part]


def _reduce_rows(
    block: OutputBlock, argmax: Argmax[Value, Pointer] | None, combine: Callable[[Item, Item], Item], unroll: bool
) -> dict[int, Item]:
    """Returns each staged row that the block reads, reduced over all entries."""
    k, schedule = block.k, block.schedule
    entries, passes = block.args.entries[0], block.args.passes
    rows = list(schedule.bands[0].uses(schedule.height))
    number_of = partial(entry_argmax, block, argmax)

    def column(entry: Operand) -> list[Item]:
        number, places = number_of(entry), block.rows(entries.offsets[entry], rows)
        if number and passes is not None:
            return [read_piece(k, place, schedule.lanes, passes, number[0].dtype, *number) for place in places]
        return [(k.load(place, schedule.lanes), *number) for place in places]

    if schedule.unrolled and unroll:
        taps = [(entries.offsets[entry], number_of(entry)) for entry in range(schedule.unrolled)]
        return {
            row: tree_reduce(combine, [(k.load(place + offset, schedule.lanes), *number) for offset, number in taps])
            for row, place in zip(rows, block.rows(0, rows), strict=True)
        }
    totals = Fold(k, combine, column(0))
    with k.loop(entries.number - 1) as (entry,):
        totals.add(column(entry + 1))
    return dict(zip(rows, totals.items, strict=True))


def _reduce_rows_in_place(
    block: OutputBlock,
    reducer: Reducer,
    argmax: Argmax[Value, Pointer] | None,
    combine: Callable[[Item, Item], Item],
    seen: Variable | None,
) -> dict[int, Item]:
    k, schedule = block.k, block.schedule
    rows = schedule.bands[0].uses(schedule.height)
    nothing = k.value(reducer.identity, schedule.compute, schedule.lanes), *entry_argmax(block, argmax, 0)
    totals = Fold(k, combine, [nothing] * len(rows))
    with block.source.entries(block, 0) as (entry, places):
        values, number = [block.source.read(block, place) for place in places], entry_argmax(block, argmax, entry)
        totals.add([(value, *number) for value in values])
        if seen is not None:
            ordered = [a.is_ordered_with(b) for a, b in zip(values[::2], [*values[1::2], values[-1]], strict=False)]
            seen.value = k.select(reduce_in_order(operator.and_, ordered), seen.value, math.nan)
    return dict(zip(rows, totals.items, strict=True))


def plan_pool(
    plan: StencilPlan, op: Pool, reducer: Reducer, divides_elements: bool = False, epilogue: PoolEpilogue | None = None
) -> KernelPlan:
    divisors, needs_no_correction = None, False
    if divides_elements or reducer.divides:
        divisors, needs_no_correction = plan_divisors(plan, op, reducer, divides_elements)
    extra = PoolArguments(op.p, divisors, plan_argmax(plan) if plan.requirements.with_argmax else None)
    operands_vary: tuple[bool, ...] = ()
    if epilogue is not None:
        slides, operands = plan.placement.slides, plan.requirements.outputs[1:]
        operands_vary = tuple([any([slide.strides[array] for slide in slides]) for array in operands])
    constants = PoolConstants(reducer, divides_elements, needs_no_correction, epilogue, operands_vary)
    return plan.with_kernel(pool, constants, extra)
