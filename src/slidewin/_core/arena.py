"""Where a program's temporaries lie in one block of memory. Those that are never in use together share their places.

Each takes the lowest gap that holds it, so the block stays small and its start stays in the cache.
"""

from __future__ import annotations

import math
from bisect import insort
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from slidewin._core.program import Kernel, Program
from slidewin._core.recording import maximum, opaque
from slidewin._core.reuse import PAGE
from slidewin._core.window import round_up

Lifetimes = dict[int, list[int]]
"""These are the first and the last launch of each array, in the order of the first."""
Place = tuple[int, int]
"""This is the number of an input, and an offset from its start."""


class Arena(NamedTuple):
    offsets: tuple[int, ...]
    nbytes: int
    private_areas: tuple[tuple[int, int], ...]
    """For each repeat, this is the start and the size of one turn's temporaries. Other threads' copies follow them."""

    def size_for(self, turns_at_once: Sequence[int]) -> int:
        ends = [
            start + turns * nbytes for (start, nbytes), turns in zip(self.private_areas, turns_at_once, strict=True)
        ]
        return max([self.nbytes, *ends])


def lay_out_temporaries(program: Program[Kernel], elsewhere: Container[int] = ()) -> Arena:
    """Returns the offset of each temporary in one block. Those whose numbers are in `elsewhere` get no place there."""
    if not program.temporaries:
        return Arena((), 0, ((0, 0),) * len(program.repeats))
    sizes = _sizes(program)
    lifetimes = {
        number: life for number, life in _lifetimes(program).items() if number in sizes and number not in elsewhere
    }
    per_repeat = [
        {number: lifetimes.pop(number) for number in list(lifetimes) if number in repeat.own}
        for repeat in program.repeats
    ]
    offsets = _lowest_gaps(lifetimes, sizes)
    ends = {number: offset + sizes[number] for number, offset in offsets.items()}
    private_areas = []
    for repeat, own in zip(program.repeats, per_repeat, strict=True):
        live = [number for number, (first, last) in lifetimes.items() if first <= repeat.launches[0] <= last]
        start = _last([ends[number] for number in live])
        in_area = _lowest_gaps(own, sizes)
        offsets |= {number: start + offset for number, offset in in_area.items()}
        private_areas.append((start, _last([offset + sizes[number] for number, offset in in_area.items()])))
    return Arena(tuple([offsets.get(number, 0) for number in sizes]), _last(ends.values()), tuple(private_areas))


def _last(ends: Iterable[int]) -> int:
    return reduce(maximum, ends, 0)


def places_in_donated_inputs(program: Program[Kernel], offsets: Mapping[int, int], spacing: int) -> dict[int, Place]:
    """Returns places for the temporaries that fit where donated inputs lie, after those have last been read.

    The inputs are dense, and lie at these offsets in one block. Each owns the bytes up to a multiple of `spacing`.
    """
    lifetimes, sizes = _lifetimes(program), _sizes(program)
    in_use, end = [], 0
    for number, start in sorted(offsets.items(), key=lambda each: each[1]):
        in_use.append((end, start, len(program.launches)))  # whatever lies between them
        end = start + round_up(program.inputs[number].layout().bounds[1], spacing)
        last_read = lifetimes[number][1] if number in lifetimes else -1
        in_use.append((start, end, last_read))
    own = {number for repeat in program.repeats for number in repeat.own}
    shared = {number: life for number, life in lifetimes.items() if number in sizes and number not in own}
    first = min(offsets)
    found = _lowest_gaps(shared, sizes, [(low, high, last) for low, high, last in in_use if low < high], end)
    return {number: (first, offset - offsets[first]) for number, offset in found.items()}


def _sizes(program: Program[Kernel]) -> dict[int, int]:
    first_number = len(program.inputs) + len(program.results)
    return {number: round_up(form.nbytes, PAGE) for number, form in enumerate(program.temporaries, first_number)}


def _lifetimes(program: Program[Kernel]) -> Lifetimes:
    """An array that a repeat names is in use throughout it, unless it is a turn's own."""
    repeats = {time: repeat for repeat in program.repeats for time in repeat.launches}
    lifetimes: Lifetimes = {}
    for time, launch in enumerate(program.launches):
        repeat = repeats.get(time)
        for operand in launch.operands:
            if operand is not None:
                times = repeat.launches if repeat and operand.number not in repeat.own else (time,)
                lifetimes.setdefault(operand.number, [times[0], times[0]])[1] = times[-1]
    return lifetimes


def _lowest_gaps(
    lifetimes: Lifetimes, sizes: Mapping[int, int], in_use: Sequence[tuple[int, int, int]] = (), limit: float = math.inf
) -> dict[int, int]:
    """Returns the offsets of those that end within the limit. `in_use` has starts, ends and last launches, by start."""
    offsets = _gaps_for([(*life, sizes[number]) for number, life in lifetimes.items()], in_use, limit)
    return {number: offset for number, offset in zip(lifetimes, offsets, strict=True) if offset is not None}


@opaque
def _gaps_for(
    arrays: Sequence[tuple[int, ...]], in_use: Sequence[tuple[int, int, int]], limit: float
) -> tuple[int | None, ...]:
    """Returns each offset, or None beyond the limit. An array is given by its first launch, its last and its size."""
    offsets: list[int | None] = []
    for first, last, size in arrays:
        in_use = [each for each in in_use if each[2] >= first]
        start = 0
        for other_start, other_end, _ in in_use:
            if start + size <= other_start:
                break
            start = other_end
        fits = start + size <= limit
        if fits:
            insort(in_use, (start, start + size, last))
        offsets.append(start if fits else None)
    return tuple(offsets)
