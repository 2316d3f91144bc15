"""From a program to its executable: loading the kernels, placing the temporaries, and writing the worker's table."""

from __future__ import annotations

import math
from array import array
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from slidewin._core import Program, maximum, opaque, pinned, round_up
from slidewin._core.arena import Place, lay_out_temporaries
from slidewin._core.reuse import PAGE
from slidewin._cpu.jit import KernelPlan
from slidewin._cpu.jit.frame import MOST_OPERANDS, joined, length_of, pack, packed
from slidewin._runtime import compiler
from slidewin._runtime.claims import claim, yield_address
from slidewin._runtime.executable import Executable, counters_offset
from slidewin._runtime.machine import host_target
from slidewin._runtime.worker import LaunchWord, OperandWord, SegmentWord, TableWord, work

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
    backwards: bool
    only_if: int


def loaded(plan: KernelPlan | LoadedPlan) -> LoadedPlan:
    if isinstance(plan, LoadedPlan):
        return plan
    words, signature = pack(plan.arguments)
    source = compiler.Source(plan.target.for_code(), plan.generator, pinned(plan.schedule), signature)
    kernel = compiler.load(source, plan.arguments)
    cycles = math.trunc(plan.cycles)
    return LoadedPlan(kernel, kernel.address, words, plan.scratch, plan.tasks, cycles, plan.backwards, plan.only_if)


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

    launches, segments = program.launches, program.segments()
    private = {repeat.launches: area[1] for repeat, area in zip(program.repeats, arena.private_areas, strict=True)}
    launch_words = [LaunchWord.OPERANDS + OperandWord.WORDS * len(launch.operands) for launch in launches]
    end = 8 * (TableWord.FIRST_SEGMENT + SegmentWord.FIRST_LAUNCH * len(segments) + sum(launch_words))
    words: list[int] = []
    plans: dict[int, tuple[LoadedPlan, int]] = {}
    scratch, tasks, cycles = 0, 1, 0
    for span, turns, advances, own in segments:
        words += turns, len(span), SegmentWord.FIRST_LAUNCH + sum(launch_words[span.start : span.stop])
        for given, operands in launches[span.start : span.stop]:
            assert len(operands) <= MOST_OPERANDS
            if id(given) not in plans:
                plans[id(given)] = (plan := loaded(given)), end
                end += length_of(plan.words)
            plan, plan_offset = plans[id(given)]
            words += plan.address, plan_offset, plan.tasks, plan.backwards, plan.only_if, len(operands)
            for operand in operands:
                if operand is None:
                    words += _WORKSPACE, 0, 0, 0
                    continue
                number, (address, offset) = operand.number, places[operand.number]
                per_turn, per_copy = advances.get(number, 0), private[span] if number in own else 0
                words += address, offset + operand.offset, per_turn, per_copy
            scratch, tasks = maximum(scratch, plan.scratch), maximum(tasks, plan.tasks * turns)
            cycles += plan.cycles * turns

    scratch, worker = round_up(scratch, PAGE), compiler.load_routine(work)
    pitch = round_up(8 * (len(launches) + len(segments)), host_target().line_bytes)
    functions = worker.address, compiler.load_routine(claim).address, yield_address()
    header = *functions, len(segments), counters_offset(arrays), pitch, scratch
    head = packed(f"{len(header) + len(words)}q", *header, *words)
    table = _as_array("q", joined([head, *[plan.words for plan, _ in plans.values()]]))
    return Executable(
        table=table,
        address=_buffer_of(table)[0],
        nbytes=end,
        kernels=tuple([plan.kernel for plan, _ in plans.values()]),
        arrays=arrays,
        arena=arena._replace(offsets=()),  # the table has them
        turns=tuple([each.turns for each in program.repeats]),
        scratch=scratch,
        pitch=pitch,
        tasks=tasks,
        cycles=cycles,
        worker=worker,
    )


_as_array, _buffer_of = opaque(array), opaque(array.buffer_info)
