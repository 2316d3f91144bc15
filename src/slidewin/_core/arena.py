"""Where a program's temporaries lie in one block of memory. Those that are never in use together share their places.

Each takes the lowest gap that holds it, so the block stays small and its start stays in the cache.
"""

from __future__ import annotations

from bisect import insort
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from slidewin._core.program import Kernel, Program
from slidewin._core.reuse import PAGE
from slidewin._core.window import round_up


class Arena(NamedTuple):
    offsets: list[int]
    nbytes: int
    rooms: list[tuple[int, int]]
    """For each repeat, where the temporaries of a turn start, and their bytes. Those of further turns would follow."""

    def size_for(self, turns_at_once: Sequence[int]) -> int:
        ends = [start + turns * nbytes for (start, nbytes), turns in zip(self.rooms, turns_at_once, strict=True)]
        return max([self.nbytes, *ends])


def lay_out_temporaries(program: Program[Kernel], elsewhere: Container[int] = ()) -> Arena:
    """One is in use from the first launch that names it to the last, and throughout a repeat unless it is a turn's own.

    The buffers whose numbers are in `elsewhere` need no place.
    """
    if not program.temporaries:
        return Arena([], 0, [(0, 0)] * len(program.repeats))
    first_number = len(program.inputs) + len(program.results)
    repeats = {time: repeat for repeat in program.repeats for time in repeat.launches}
    lifetimes: dict[int, list[int]] = {}
    for time, launch in enumerate(program.launches):
        repeat = repeats.get(time)
        for operand in launch.operands:
            if operand is not None and operand.number >= first_number and operand.number not in elsewhere:
                times = repeat.launches if repeat and operand.number not in repeat.own else (time,)
                lifetimes.setdefault(operand.number, [times[0], times[0]])[1] = times[-1]

    sizes = {number: round_up(program.temporaries[number - first_number].nbytes, PAGE) for number in lifetimes}
    owns = [{each: lifetimes.pop(each) for each in list(lifetimes) if each in repeat.own} for repeat in program.repeats]
    offsets = _lowest_gaps(lifetimes, sizes, 0)
    ends, rooms = {number: offset + sizes[number] for number, offset in offsets.items()}, []
    for repeat, own in zip(program.repeats, owns, strict=True):
        in_use = [number for number, (first, last) in lifetimes.items() if first <= repeat.launches[0] <= last]
        start = max([ends[number] for number in in_use], default=0)
        offsets |= _lowest_gaps(own, sizes, start)
        rooms.append((start, max([offsets[number] + sizes[number] - start for number in own], default=0)))
    in_order = [offsets.get(number, 0) for number in range(first_number, program.array_count)]
    return Arena(in_order, max(ends.values(), default=0), rooms)


def _lowest_gaps(lifetimes: Mapping[int, Sequence[int]], sizes: Mapping[int, int], bottom: int) -> dict[int, int]:
    """The offsets of temporaries that come in the order of their first use."""
    offsets = {}
    in_use: list[tuple[int, int, int]] = []  # the start, the end and the last launch of each, by start
    for number, (first, last) in lifetimes.items():
        in_use = [each for each in in_use if each[2] >= first]
        start = bottom
        for other_start, other_end, _ in in_use:
            if start + sizes[number] <= other_start:
                break
            start = other_end
        insort(in_use, (start, start + sizes[number], last))
        offsets[number] = start
    return offsets
