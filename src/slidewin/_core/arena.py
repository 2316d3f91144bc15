"""Where a program's temporaries lie in one block of memory. Those that are never in use together share their places.

Each takes the lowest gap that holds it, so the block stays small and its start stays in the cache.
"""

from __future__ import annotations

from bisect import insort
from collections.abc import Container

from slidewin._core.program import Kernel, Program
from slidewin._core.reuse import PAGE
from slidewin._core.window import round_up


def lay_out_temporaries(program: Program[Kernel], elsewhere: Container[int] = ()) -> tuple[list[int], int]:
    """The offset of each, and the bytes of the block. One is in use from the first launch that names it to the last.

    The buffers whose numbers are in `elsewhere` need no place.
    """
    offsets, size = [0] * len(program.temporaries), 0
    if not offsets:
        return offsets, size
    first_number = len(program.inputs) + len(program.results)
    lifetimes: dict[int, list[int]] = {}
    for time, launch in enumerate(program.launches):
        for operand in launch.operands:
            if operand is not None and operand.number >= first_number and operand.number not in elsewhere:
                lifetimes.setdefault(operand.number - first_number, [time, time])[1] = time

    in_use: list[tuple[int, int, int]] = []  # the start, the end and the last launch of each, by start
    for number, (first, last) in lifetimes.items():
        in_use = [each for each in in_use if each[2] >= first]
        needed, start = round_up(program.temporaries[number].nbytes, PAGE), 0
        for other_start, other_end, _ in in_use:
            if start + needed <= other_start:
                break
            start = other_end
        insort(in_use, (start, start + needed, last))
        offsets[number], size = start, max(size, start + needed)
    return offsets, size
