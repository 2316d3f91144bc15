"""Attention, which never holds more scores than those of a tile of queries and a block of keys.

    scores[key][query] = score(Σ_e k[key][e] * q[query][e])
    sums[column][query] += Σ_key v[key][column] * exp(scores[key][query] - peak[query])

Lanes are queries throughout. So both products are the micro-kernel's, which broadcasts k and v from where they lie, and
the softmax never looks across lanes. When a block raises a query's peak, its earlier sums shrink to match (Milakov and
Gimelshein 2018, "Online normalizer calculation for softmax").
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, Buffer, DType, Form, Loop, arithmetic_type, ceil_div, minimum, views
from slidewin._cpu.dense.micro import Accumulators, MicroKernel, rows_of
from slidewin._cpu.dense.pairs import in_pairs, multiplies_in_pairs
from slidewin._cpu.jit import LINE, Builder, CpuProgram, Frame, Int, KernelPlan, Pointer, Value, access, quotient
from slidewin._cpu.jit.formulas import emit
from slidewin._cpu.jit.numerics import PAIR, as_pairs, exp, log
from slidewin._cpu.loops import moves
from slidewin._cpu.loops.epilogue import Epilogue, Output, finish
from slidewin._cpu.loops.grid import Dim, Grid, Tile, each_tile
from slidewin._cpu.loops.moves import Style, spacing_of
from slidewin._cpu.rows.pointwise import lower_pointwise
from slidewin._cpu.rows.softmax import finite_peak, reciprocal_of_sum
from slidewin._graph.step import Fusion, Step
from slidewin._ops.attention import Attention
from slidewin._ops.formulas import Formula, operand

Q, K, V, LOGS, OPERANDS = range(5)
"""These are a launch's operands. Those of the score come next, then y, and then those of the epilogue."""

_COLUMNS = 3
_KEYS = 96
"""A block has so many. Its scores then stay in the first-level cache, beside the tile's queries and sums."""
_CYCLES_PER_SCORE = 12
"""This is for a vector's softmax. Each multiply-add takes half a cycle."""


class Read(NamedTuple):
    """This says how an array is moved into vectors of queries."""

    dtype: DType
    style: Style


class AttentionSchedule(NamedTuple):
    micro: MicroKernel
    queries: Read
    score: Formula
    score_operands: tuple[Read, ...]
    is_causal: bool
    is_safe: bool
    gives_logs: bool
    epilogue: Epilogue
    stores_queries: bool
    """Whether the lanes of y's vectors are queries. Otherwise the sums are transposed."""


class AttentionArguments(NamedTuple, Generic[Int]):
    grid: Grid[Int]
    """It covers the batch, and then the tiles of queries."""
    queries: Int
    keys: Int
    depth: Int
    """A query has so many elements, or pairs."""
    width: Int
    strides: tuple[tuple[Int, ...], ...]
    """Each operand has the strides of its matrices' rows and columns here."""


def attend(k: Builder, frame: Frame, schedule: AttentionSchedule, args: AttentionArguments[Value]) -> None:
    micro = schedule.micro
    with each_tile(k, frame, args.grid) as tile:
        vectors, tiles, number = (
            quotient(args.queries + micro.lanes - 1, k.value(micro.lanes)),
            args.grid.dims[-1].tiles,
            tile.indices[-1],
        )
        if schedule.is_causal:  # long and short tiles take turns, so that the threads' shares are even
            number = k.select((number & 1) > 0, number >> 1, tiles - 1 - (number >> 1))
        first, end = (quotient(each * vectors, tiles) * micro.lanes for each in (number, number + 1))
        queries = _Queries(frame, schedule, args, tile, first, k.minimum(end, args.queries) - first)
        queries.start()
        for columns in micro.each_width(k, queries.count):
            queries.meet_keys(columns)
        queries.write()


class _Queries:
    """This is a tile of queries. Each row of its scratch has a lane for each of them."""

    def __init__(
        self,
        frame: Frame,
        schedule: AttentionSchedule,
        args: AttentionArguments[Value],
        tile: Tile,
        first: Value,
        count: Value,
    ) -> None:
        self._k, self._frame, self._schedule, self._args, self._tile = frame.k, frame, schedule, args, tile
        self._first, self.count, self._micro = first, count, schedule.micro
        scratch = frame.scratch.of(schedule.micro.dtype)
        self._pitch = _COLUMNS * schedule.micro.lanes * scratch.itemsize
        self._peaks, self._totals, self._scores = scratch, scratch + self._pitch, scratch + 2 * self._pitch
        self._staged = [
            self._scores + (1 + number) * _KEYS * self._pitch for number in range(len(schedule.score_operands))
        ]
        self._queries = self._scores.of(self._micro.operands) + (1 + len(self._staged)) * _KEYS * self._pitch
        self._sums = self._queries.of(scratch.dtype) + args.depth * self._pitch
        self._zeros = frame.k.value(0, scratch.dtype, schedule.micro.lanes)

    def _matrix(self, number: int, dtype: DType) -> Pointer:
        return self._frame.pointer(number, dtype) + self._tile.offset(number)

    def _stage(self, number: int, read: Read, first: Value, count: Value, place: Pointer) -> None:
        """Takes so many columns of an operand's matrix, from the `first` on, and gives each a row of scratch."""
        k, (by_query, by_column) = self._k, self._args.strides[number]
        source = self._matrix(number, read.dtype) + self._first * by_query + first * by_column
        levels = (count, (by_column, self._pitch)), (self.count, (by_query, place.itemsize))
        vector = k.value(0, place.dtype, self._micro.lanes)
        moves.move(k, read.style, [source, place], levels, vector, lambda value, at, _: k.store(at[0], value))

    def start(self) -> None:
        k = self._k
        self._stage(Q, self._schedule.queries, k.value(0), self._args.depth, self._queries)
        access.zero(k, self._sums.of("uint8"), self._args.width * self._pitch)
        self._store(self._peaks, [self._zeros - math.inf] * _COLUMNS)
        self._store(self._totals, [self._zeros] * _COLUMNS)

    def _load(self, row: Pointer, columns: int) -> list[Value]:
        return [self._k.load(row.at(column * self._micro.lanes), self._micro.lanes) for column in range(columns)]

    def _store(self, row: Pointer, vectors: Sequence[Value]) -> None:
        for column, vector in enumerate(vectors):
            self._k.store(row.at(column * self._micro.lanes), vector)

    def _product(
        self, rows: Sequence[Pointer], stride: Value, steps: Value, vectors: Pointer, columns: int
    ) -> Accumulators:
        k, sums = self._k, Accumulators(self._k, len(rows), columns, self._micro.dtype, self._micro.lanes)
        rows = [Pointer(k.opaque(row.address), row.dtype) for row in rows]
        with k.loop(steps, (k.value(0), stride.held()), (vectors, self._pitch)) as (_, offset, place):
            moved = k.opaque(offset)
            k.prefetch(rows[0] + moved + 2 * LINE)
            sums.step((k.load(row + moved) for row in rows), self._load(place, columns))
        return sums

    def meet_keys(self, columns: int) -> None:
        k, args, micro = self._k, self._args, self._micro
        keys = k.minimum(args.keys, self._first + self.count) if self._schedule.is_causal else args.keys
        with k.loop(keys, step=_KEYS) as (first,):
            count = k.minimum(keys - first, _KEYS)
            (by_key, by_depth), (by_value, by_column) = args.strides[K], args.strides[V]
            block, values = self._matrix(K, micro.operands) + first * by_key, self._matrix(V, micro.operands)
            values += (first >> 1 if micro.operands == PAIR else first) * by_value
            with rows_of(k, count, micro.rows) as rows:
                scores = self._product(
                    [block + row * by_key for row in rows], by_depth, args.depth, self._queries, columns
                )
                scores.store([self._scores + row * self._pitch for row in rows])
            shrinking = k.spill(self._to_exponentials(self._finish_scores(first, count, columns), count))
            shares, steps = self._to_pairs(count, columns) if micro.operands == PAIR else (self._scores, count)
            with rows_of(k, args.width, micro.rows) as rows:
                sums = self._product([values + row * by_column for row in rows], by_value, steps, shares, columns)
                places, factors = [self._sums + row * self._pitch for row in rows], self._load(shrinking, columns)
                totals = [
                    list(map(k.multiply_add, self._load(place, columns), factors, new))
                    for place, new in zip(places, sums.values, strict=True)
                ]
                for place, total in zip(places, totals, strict=True):  # the last rows may be the same
                    self._store(place, total)

    def _finish_scores(self, first: Value, count: Value, columns: int) -> list[Value]:
        """Applies the score's formula and the causal mask to a block, and returns the new peaks."""
        k, schedule, lanes = self._k, self._schedule, self._micro.lanes
        for number, (read, place) in enumerate(zip(schedule.score_operands, self._staged, strict=True), OPERANDS):
            self._stage(number, read, first, count, place)
        peaks = list(map(k.variable, self._load(self._peaks, columns)))
        with k.loop(count, (k.value(0), self._pitch)) as (key, offset):
            for column, peak in enumerate(peaks):
                place, *operands = [(each + offset).at(column * lanes) for each in (self._scores, *self._staged)]
                score = emit(schedule.score, *[k.load(each, lanes) for each in operands], x=k.load(place, lanes))
                if schedule.is_causal:
                    too_early = k.clamp(first + key - self._first - column * lanes, 0, lanes)
                    score = k.select(k.first_lanes(too_early, lanes, score.dtype), -math.inf, score)
                k.store(place, score)
                peak.value = k.maximum(score, peak.value)
        return [peak.value for peak in peaks]

    def _to_exponentials(self, peaks: Sequence[Value], count: Value) -> list[Value]:
        """Returns the factors by which the sums of earlier blocks shrink."""
        k, columns, subtracted = self._k, len(peaks), list(map(finite_peak, peaks))
        factors = [exp(old - new) for old, new in zip(self._load(self._peaks, columns), subtracted, strict=True)]
        self._store(self._peaks, peaks)
        totals = [k.variable(self._zeros) for _ in peaks]
        with k.loop(count, (self._scores, self._pitch)) as (_, row):
            shares = [exp(score - peak) for score, peak in zip(self._load(row, columns), subtracted, strict=True)]
            self._store(row, shares)
            for total, share in zip(totals, shares, strict=True):
                total.value += share
        earlier = self._load(self._totals, columns)
        self._store(self._totals, list(map(k.multiply_add, earlier, factors, [total.value for total in totals])))
        return factors

    def _to_pairs(self, count: Value, columns: int) -> tuple[Pointer, Value]:
        """Joins each two rows of exponentials, in place. Returns the rows of pairs, and their number."""
        k, pairs, steps = self._k, self._scores.of(PAIR), (count + 1) >> 1
        with k.when(count < 2 * steps):
            self._store(self._scores + count * self._pitch, [self._zeros] * columns)
        with k.loop(steps, (self._scores, 2 * self._pitch), (pairs, self._pitch)) as (_, row, place):
            self._store(place, list(map(as_pairs, self._load(row, columns), self._load(row + self._pitch, columns))))
        return pairs, steps

    def write(self) -> None:
        k, schedule, args, lanes = self._k, self._schedule, self._args, self._micro.lanes
        with k.loop(self.count, step=lanes) as (query,):
            total = k.load(self._totals.at(query), lanes)
            scale = reciprocal_of_sum(total, schedule.is_safe)
            with k.loop(args.width, (self._sums.at(query), self._pitch)) as (_, place):
                k.store(place, k.load(place, lanes) * scale)
            if schedule.gives_logs:
                logs = finite_peak(k.load(self._peaks.at(query), lanes)) + k.select(total.equals(0), 0, log(total))
                place = self._matrix(LOGS, self._micro.dtype).at(self._first + query)
                access.store(k, place, logs, k.minimum(self.count - query, lanes))
        first_output = OPERANDS + len(schedule.score_operands)
        by_query, by_column = zip(*args.strides[first_output:], strict=True)
        outputs = [
            self._matrix(first_output + number, output.dtype) + self._first * by_query[number]
            for number, output in enumerate(schedule.epilogue.outputs)
        ]
        levels = [(args.width, (self._pitch, *by_column)), (self.count, (self._sums.itemsize, *by_query))]
        levels, lane_strides = (levels, by_query) if schedule.stores_queries else (levels[::-1], by_column)

        def write(value: Value, at: Sequence[Pointer], count: Value | None) -> None:
            finish(k, schedule.epilogue, [value], [[place] for place in at], lane_strides, count)

        moves.move(k, Style("unit", not schedule.stores_queries), [self._sums, *outputs], levels, self._zeros, write)


def lower_attention(program: CpuProgram, step: Step[Attention]) -> None:
    op, (q, k, v, *operands), y, target = step.op, step.inputs, step.output, program.target
    compute, (*_, queries, width) = arithmetic_type(op.dtype), op.shape
    lanes = target.vector_bytes // ITEMSIZE[compute]
    if multiplies_in_pairs(target, q.dtype, k.dtype, v.dtype) and op.depth and op.terms:
        rows, columns = len(op.shape) - 2, len(op.shape) - 1
        if op.is_causal:  # or the last value that a query reads could be paired with one that none may
            v = v.narrowed(rows, 0, minimum(queries, op.terms))
        q, k, v = in_pairs(program, q, columns), in_pairs(program, k, columns), in_pairs(program, v, rows)
    else:
        k, v = _widened(program, k), _widened(program, v)

    def read(array: Buffer) -> Read:
        *_, by_query, by_column = array.strides
        return Read(array.dtype, moves.style_of(ITEMSIZE[array.dtype], by_query, by_column, array.shape[-1], lanes))

    outputs, stores_queries = [y, *step.operands], views.lane_dim(y) == len(y.shape) - 2
    lane_strides = [each.strides[-2 if stores_queries else -1] for each in outputs]
    spacings = [spacing_of(stride, ITEMSIZE[each.dtype]) for each, stride in zip(outputs, lane_strides, strict=True)]
    schedule = AttentionSchedule(
        MicroKernel(compute, k.dtype, lanes, False, rows=target.registers // 4, widths=tuple(range(_COLUMNS, 0, -1))),
        read(q),
        op.score,
        tuple(map(read, operands)),
        op.is_causal,
        op.is_safe,
        op.gives_logs,
        Epilogue(step.formula, tuple(map(Output, [each.dtype for each in outputs], spacings))),
        stores_queries,
    )
    arrays = [q, k, v, step.outputs[-1], *operands, *outputs]
    tiles = Loop(ceil_div(queries, _COLUMNS * lanes), (0,) * len(arrays))
    batch = [Loop(size, tuple([each.strides[dim] for each in arrays])) for dim, size in enumerate(op.shape[:-2])]
    cycles = op.multiply_adds / lanes * (0.5 + _CYCLES_PER_SCORE / (op.depth + width))
    grid = Grid.of(list(map(Dim.cut, [*batch, tiles])), cycles, target.threads)
    arguments = AttentionArguments(
        grid, queries, op.terms, q.shape[-1], width, tuple([each.strides[-2:] for each in arrays])
    )
    scratch = (2 + (1 + len(operands)) * _KEYS + op.depth + width) * _COLUMNS * target.vector_bytes
    program.launch(KernelPlan(target, attend, schedule, arguments, scratch, grid.tasks, cycles), *arrays)


def _widened(program: CpuProgram, array: Buffer) -> Buffer:
    compute = arithmetic_type(array.dtype)
    if compute == array.dtype:
        return array
    distinct = views.without_repeats(array)
    wide = program.temporary(Form(compute, distinct.shape, views.order_of(distinct)))
    lower_pointwise(program, compute, wide, Fusion(operand(0), (distinct,)))
    return views.broadcast(wide, array.shape)
