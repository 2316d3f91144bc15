"""Small tables in scratch, with an entry for each group, channel or lane, and the ways from one of those to another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from slidewin._core import DType, round_up
from slidewin._cpu.jit import LINE, Builder, Operand, Pointer, Target, Value
from slidewin._cpu.jit.numerics import narrow

MOST_TABLES = 60
_SLACK = 32
"""Whole vectors may read and overwrite so many entries past a table's end."""


def pitch_for(entries: int) -> int:
    """Returns the bytes from table to table: an odd number of lines, which fall in different sets of the cache."""
    return round_up(8 * (entries + _SLACK), 2 * LINE) + LINE


def table_lanes(target: Target) -> int:
    return target.vector_bytes // 8


@dataclass(frozen=True)
class Tables:
    """These are `count` tables of one length and dtype, which lie `pitch` bytes apart."""

    first: Pointer
    count: int
    pitch: Value

    def __iter__(self) -> Iterator[Pointer]:
        return (self.first + self.pitch * number for number in range(self.count))

    def moved(self, offset: Value) -> Tables:
        return replace(self, first=self.first + offset)

    def load(self, entry: Operand, lanes: int | None = None) -> list[Value]:
        k = self.pitch.k
        return [k.load(table.at(entry), lanes or table_lanes(k.target)) for table in self]

    def store(self, entry: Operand, vectors: Sequence[Value]) -> None:
        for table, vector in zip(self, vectors, strict=True):
            self.pitch.k.store(table.at(entry), narrow(vector, table.dtype))

    def add(self, entry: Operand, vectors: Sequence[Value]) -> None:
        self.store(entry, list(map(Value.__add__, self.load(entry, vectors[0].lanes), vectors)))


class TableSpace:
    """Hands out tables, and fills them from others. A function may return its argument if there is nothing to do."""

    def __init__(self, k: Builder, scratch: Pointer, pitch: Value) -> None:
        self.k, self.lanes = k, table_lanes(k.target)
        self._scratch, self._pitch, self._taken = scratch, pitch, 0

    def new(self, count: int, dtype: DType = "float64") -> Tables:
        tables = Tables(self._scratch.of(dtype) + self._pitch * self._taken, count, self._pitch)
        self._taken += count
        assert self._taken <= MOST_TABLES
        return tables

    def each_vector(self, entries: Operand) -> AbstractContextManager[tuple[Value]]:
        return self.k.loop(entries, step=self.lanes)

    def zeros(self, count: int, entries: Operand) -> Tables:
        tables = self.new(count)
        with self.each_vector(entries) as (entry,):
            tables.store(entry, [self.k.value(0, "float64", self.lanes)] * count)
        return tables

    def spread(self, tables: Tables, entries: Value, times: Value) -> Tables:
        """Turns a b into a a a b b b. Each store's excess is overwritten by the next."""
        k, spread = self.k, self._new_unless_once(tables, times)
        lanes = k.target.vector_bytes // tables.first.itemsize
        with k.when(times > 1), k.loop(entries, (k.value(0), times)) as (entry, first):
            vectors = [k.value(value, value.dtype, lanes) for value in tables.load(entry, 1)]
            with k.loop(times, step=lanes) as (done,):
                spread.store(first + done, vectors)
        return spread

    def fold(self, tables: Tables, entries: Value, times: Value) -> Tables:
        """Sums the neighbouring entries that `spread` would have made from one."""
        k, lanes, folded = self.k, self.lanes, self._new_unless_once(tables, times)
        with k.when(times > 1), self._each_pair(tables, folded) as (source, target):
            with self.each_vector(entries) as (entry,):
                starts = [source.at(k.minimum(entry + lane, entries - 1) * times) for lane in range(lanes)]
                sums = [k.variable(0, "float64", lanes) for _ in starts]
                with self.each_vector(times) as (done,):
                    is_inside = k.first_lanes(k.minimum(times - done, lanes), lanes, "float64")
                    for total, start in zip(sums, starts, strict=True):
                        total.value = k.add_where(is_inside, total.value, k.load(start.at(done), lanes))
                (totals,) = k.reduce_each(lambda a, b: (a[0] + b[0],), [(total.value,) for total in sums])
                k.store(target.at(entry), totals)
        return folded

    def repeat(self, tables: Tables, entries: Value, times: Value) -> None:
        """Turns a b into a b a b a b, in place."""
        with self.k.loop(times - 1, (entries.held(), entries)) as (_, first), self.each_vector(entries) as (entry,):
            tables.store(first + entry, tables.load(entry))

    def add_repeats(self, tables: Tables, entries: Value, times: Value) -> Tables:
        """Sums the entries that `repeat` would have made from one."""
        k, added = self.k, self._new_unless_once(tables, times)
        with k.when(times > 1), self._each_pair(tables, added) as (source, target):
            with self.each_vector(entries) as (entry,):
                total = k.variable(0, "float64", self.lanes)
                with k.loop(times, (source.at(entry), 8 * entries)) as (_, term):
                    total.value += k.load(term, self.lanes)
                k.store(target.at(entry), total.value)
        return added

    def _new_unless_once(self, tables: Tables, times: Value) -> Tables:
        address = self.k.select(times > 1, self.new(tables.count).first.address, tables.first.address)
        return replace(tables, first=Pointer(address, tables.first.dtype))

    @contextmanager
    def _each_pair(self, sources: Tables, targets: Tables) -> Iterator[tuple[Pointer, Pointer]]:
        cursors = (sources.first, sources.pitch), (targets.first, targets.pitch)
        with self.k.loop(sources.count, *cursors) as (_, source, target):
            yield source, target
