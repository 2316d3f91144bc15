"""Adds up partial sums that tables locate, in a fixed order and in float64.

A depthwise weight's gradient needs this, since it leaves its terms in the order of its lanes and taps, and a channel
may have several lanes. Partial sums that strides can reach are added by `lower_sums`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple

import numpy as np

from slidewin._core import DType, ceil_div, opaque, round_up
from slidewin._core.window import Integers
from slidewin._cpu.jit import Builder, Frame, Int, KernelPlan, Pointer, Table, Target, Value, access
from slidewin._cpu.jit.frame import Numbers
from slidewin._cpu.jit.numerics import narrow

_ELEMENTS_PER_TASK = 1024
_CYCLES_PER_TERM = 3
_MOST_LANES = 8


class Terms(NamedTuple):
    """Each result that is wanted has a table of where its terms lie in one array of totals.

    A table has a column for each element, and -1 where a row has no term. Each term recurs in every slot.
    """

    places: Sequence[Integers | None]
    slots: int
    slot_pitch: int


class TermTable(NamedTuple, Generic[Int, Table]):
    places: Table
    rows: Int
    row_pitch: Int
    slots: Int
    slot_pitch: Int


class ResultTerms(NamedTuple, Generic[Int, Table]):
    elements: Int
    terms: tuple[TermTable[Int, Table], ...]
    """There is a table for each array of totals."""


def add_partial_sums(
    k: Builder, frame: Frame, dtype: DType, destinations: Sequence[ResultTerms[Value, Pointer] | None]
) -> None:
    lanes = k.target.vector_bytes // 8
    with frame.tasks() as task:
        first = task * _ELEMENTS_PER_TASK
        for number, destination in enumerate(destinations):
            if destination is None:
                continue
            with k.loop(k.minimum(destination.elements - first, _ELEMENTS_PER_TASK), step=lanes) as (done,):
                element, total = first + done, k.variable(0, "float64", lanes)
                for array, terms in enumerate(destination.terms, len(destinations)):
                    totals = frame.pointer(array, "float64")
                    with k.loop(terms.rows, (terms.places.at(element), 8 * terms.row_pitch)) as (_, row):
                        places = k.load(row, lanes)
                        with k.loop(terms.slots, (totals, 8 * terms.slot_pitch)) as (_, slot):
                            total.value += k.select(places < 0, 0, access.gather(k, slot, k.maximum(places, 0) * 8))
                count = k.minimum(destination.elements - element, lanes)
                access.store(k, frame.pointer(number, dtype).at(element), narrow(total.value, dtype), count)


def plan_partial_sums(target: Target, dtype: DType, sources: Sequence[Terms]) -> KernelPlan:
    """Returns a kernel whose operands are the dense results, and then the totals that each of `sources` describes."""
    destinations: list[ResultTerms[int, Numbers] | None] = []
    tasks = cycles = 0
    for tables in zip(*(source.places for source in sources), strict=True):
        terms = tuple(
            _term_table(table, source) for table, source in zip(tables, sources, strict=True) if table is not None
        )
        elements = 0 if tables[0] is None else tables[0].shape[1]
        destinations.append(ResultTerms(elements, terms) if terms else None)
        tasks = max(tasks, ceil_div(elements, _ELEMENTS_PER_TASK))
        cycles += sum(_CYCLES_PER_TERM * elements * each.rows * each.slots for each in terms)
    return KernelPlan(target, add_partial_sums, dtype, tuple(destinations), scratch=0, tasks=tasks, cycles=cycles)


def _term_table(places: Integers, source: Terms) -> TermTable[int, Numbers]:
    rows, elements = places.shape
    pitch = round_up(elements, _MOST_LANES)
    return TermTable(_padded(places, pitch), rows, pitch, source.slots, source.slot_pitch)


@opaque
def _padded(places: Integers, pitch: int) -> Integers:
    padded = np.full((len(places), pitch), -1, np.int64)
    padded[:, : places.shape[1]] = places
    return padded
