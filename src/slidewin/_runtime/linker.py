"""From a program to its executable: loading the kernels, placing the temporaries, and writing the worker's table."""

from __future__ import annotations

import math
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from slidewin._core import Program, maximum, opaque, pinned, round_up
from slidewin._core.arena import Arena, Place, lay_out_temporaries
from slidewin._core.program import Repeat
from slidewin._core.reuse import PAGE
from slidewin._cpu.jit import LINE, KernelPlan
from slidewin._cpu.jit.frame import MOST_OPERANDS, joined, length_of, pack, packed
from slidewin._runtime import compiler
from slidewin._runtime.executable import Executable, call_layout, counters_offset, load_worker
from slidewin._runtime.worker import LaunchWord, OperandWord, SegmentWord, TableWord

Plan = TypeVar("Plan", bound="KernelPlan | LoadedPlan")

_WORKSPACE = 0
"""The workspace has this place among a call's addresses. It holds the temporaries, and then each thread's scratch."""
_NO_CONSTANTS: Mapping[int, int] = {}
_NONE_DONATED: Mapping[int, Place] = {}


class LoadedPlan(NamedTuple):
    """This is a `KernelPlan` whose kernel has been loaded at an address, and whose arguments have been packed."""

    kernel: compiler.Kernel
    address: int
    words: bytes
    scratch: int
    tasks: int
    cycles: int


def loaded(plan: KernelPlan | LoadedPlan) -> LoadedPlan:
    if isinstance(plan, LoadedPlan):
        return plan
    words, signature = pack(plan.arguments)
    source = compiler.Source(plan.target, plan.generator, pinned(plan.schedule), signature)
    kernel = compiler.load(source, plan.arguments)
    return LoadedPlan(kernel, kernel.address, words, plan.scratch, plan.tasks, math.trunc(plan.cycles))


def link(
    program: Program[Plan],
    constants: Mapping[int, int] = _NO_CONSTANTS,
    donated: Mapping[int, Place] = _NONE_DONATED,
) -> Executable:
    """`constants` has the address of each temporary that the caller has filled, and keeps for as long as it runs.

    `donated` has the place of each that lies in the memory of inputs.
    """
    arrays = len(program.inputs) + len(program.results)
    arena = lay_out_temporaries(program, constants.keys() | donated.keys())
    places = [(1 + number, 0) for number in range(arrays)] + [(_WORKSPACE, each) for each in arena.offsets]
    for number, (array_number, offset) in donated.items():
        places[number] = 1 + array_number, offset
    for number, address in constants.items():
        places[number] = 1 + arrays, address  # in a call, the word after the last address is 0

    launches, segments = program.launches, _segments(program.repeats, len(program.launches), arena)
    launch_words = [LaunchWord.OPERANDS + OperandWord.WORDS * len(launch.operands) for launch in launches]
    end = 8 * (TableWord.FIRST_SEGMENT + SegmentWord.FIRST_LAUNCH * len(segments) + sum(launch_words))
    words: list[int] = []
    plans: dict[int, tuple[LoadedPlan, int]] = {}
    scratch, tasks, cycles = 0, 1, 0
    for (span, turns, advances, own), private_bytes in segments:
        words += turns, len(span), SegmentWord.FIRST_LAUNCH + sum(launch_words[span.start : span.stop])
        for given, operands in launches[span.start : span.stop]:
            assert len(operands) <= MOST_OPERANDS
            if id(given) not in plans:
                plans[id(given)] = (plan := loaded(given)), end
                end += length_of(plan.words)
            plan, plan_offset = plans[id(given)]
            words += plan.address, plan_offset, len(operands)
            for operand in operands:
                if operand is None:
                    words += _WORKSPACE, 0, 0, 0
                    continue
                number, (address, offset) = operand.number, places[operand.number]
                per_turn, per_copy = advances.get(number, 0), private_bytes if number in own else 0
                words += address, offset + operand.offset, per_turn, per_copy
            scratch, tasks = maximum(scratch, plan.scratch), maximum(tasks, maximum(plan.tasks, turns))
            cycles += plan.cycles * turns

    scratch = round_up(scratch, PAGE)
    header = len(segments), len(launches), tasks, counters_offset(arrays), scratch
    head = packed(f"{len(header) + len(words)}q", *header, *words)
    table = _as_array("q", joined([head, *[plan.words for plan, _ in plans.values()]]))
    pitch = round_up(8 * (len(launches) + len(segments)), LINE)
    return Executable(
        table=table,
        address=_buffer_of(table)[0],
        nbytes=end,
        kernels=tuple([plan.kernel for plan, _ in plans.values()]),
        arrays=arrays,
        arena=arena._replace(offsets=()),  # the table has them
        repeats=tuple([(len(each.launches), each.turns) for each in program.repeats]),
        scratch=scratch,
        pitch=pitch,
        tasks=tasks,
        cycles=cycles,
        alone=call_layout(arrays, pitch, 1),
        worker=load_worker(),
    )


_as_array, _buffer_of = opaque(array), opaque(array.buffer_info)


def _segments(repeats: Sequence[Repeat], launches: int, arena: Arena) -> list[tuple[Repeat, int]]:
    """Returns the repeats, and the launches between as repeats of one turn, each with its turn's private bytes."""
    segments: list[tuple[Repeat, int]] = []
    done = 0
    for repeat, (_, private_bytes) in zip(repeats, arena.private_areas, strict=True):
        segments += (_once(range(done, repeat.launches.start)), 0), (repeat, private_bytes)
        done = repeat.launches.stop
    segments.append((_once(range(done, launches)), 0))
    return [each for each in segments if each[0].launches]


def _once(launches: range) -> Repeat:
    return Repeat(launches, 1, {}, frozenset())
