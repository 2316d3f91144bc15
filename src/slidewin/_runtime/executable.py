"""A program with its kernels compiled. Running it is one native call, on one team of threads."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

from slidewin._core import Program, reuse, round_up
from slidewin._core.arena import Arena, Place, lay_out_temporaries
from slidewin._core.program import Repeat
from slidewin._core.reuse import PAGE
from slidewin._cpu.jit import LINE, KernelPlan
from slidewin._cpu.jit.frame import MOST_OPERANDS, pack
from slidewin._runtime import compiler
from slidewin._runtime.machine import host_target
from slidewin._runtime.thread_pool import shared_pool
from slidewin._runtime.threads import Team
from slidewin._runtime.worker import CallWord, LaunchWord, OperandWord, SegmentWord, TableWord, work

_FAILED_BYTE = 8 * CallWord.FAILED
_WORKSPACE = 0
"""The workspace has this place among a call's addresses. It holds the temporaries, and then each thread's scratch."""
_NO_CONSTANTS: Mapping[int, int] = {}
_NONE_DONATED: Mapping[int, Place] = {}
_NO_WORKSPACE: reuse.Workspace = (0, -1, reuse.fresh_bytes(0))


class Executable:
    """It holds its kernels, whose code would else be unmapped when a cache evicts them."""

    __slots__ = (
        "_address",
        "_alone",
        "_arena",
        "_arrays",
        "_cycles",
        "_kernels",
        "_pitch",
        "_repeats",
        "_scratch",
        "_table",
        "_tasks",
        "_worker",
        "nbytes",
    )  # fmt: skip

    def __init__(
        self,
        program: Program[KernelPlan],
        constants: Mapping[int, int] = _NO_CONSTANTS,
        donated: Mapping[int, Place] = _NONE_DONATED,
    ) -> None:
        """`constants` has the address of each temporary that the caller has filled, and keeps for as long as it runs.

        `donated` has the place of each that lies in the memory of inputs.
        """
        self._arrays = len(program.inputs) + len(program.results)
        arena = lay_out_temporaries(program, constants.keys() | donated.keys())
        places = [(1 + number, 0) for number in range(self._arrays)] + [(_WORKSPACE, each) for each in arena.offsets]
        for number, (array_number, offset) in donated.items():
            places[number] = 1 + array_number, offset
        for number, address in constants.items():
            places[number] = 1 + self._arrays, address  # in a call, the word after the last address is 0

        launches, segments = program.launches, _segments(program, arena)
        launch_words = [LaunchWord.OPERANDS + OperandWord.WORDS * len(launch.operands) for launch in launches]
        plans_start = 8 * (TableWord.FIRST_SEGMENT + SegmentWord.FIRST_LAUNCH * len(segments) + sum(launch_words))
        words: list[int] = []
        plans = bytearray()
        loaded: dict[int, tuple[compiler.Kernel, int]] = {}
        scratch, self._tasks, self._cycles = 0, 1, 0
        for (span, turns, advances, own), private_bytes in segments:
            words += turns, len(span), SegmentWord.FIRST_LAUNCH + sum(launch_words[span.start : span.stop])
            for plan, operands in launches[span.start : span.stop]:
                assert len(operands) <= MOST_OPERANDS
                if id(plan) not in loaded:
                    packed, signature = pack(plan.arguments)
                    source = compiler.Source(plan.target, plan.generator, plan.schedule, signature)
                    loaded[id(plan)] = compiler.load(source, plan.arguments), plans_start + len(plans)
                    plans += packed
                kernel, plan_offset = loaded[id(plan)]
                words += kernel.address, plan_offset, len(operands)
                for operand in operands:
                    if operand is None:
                        words += _WORKSPACE, 0, 0, 0
                        continue
                    number, (address, offset) = operand.number, places[operand.number]
                    per_turn, per_copy = advances.get(number, 0), private_bytes if number in own else 0
                    words += address, offset + operand.offset, per_turn, per_copy
                scratch, self._tasks = max(scratch, plan.scratch), max(self._tasks, plan.tasks, turns)
                self._cycles += int(plan.cycles) * turns

        self._kernels = [kernel for kernel, _ in loaded.values()]
        self._arena = arena._replace(offsets=[])  # the table has them
        self._repeats = [(len(each.launches), each.turns) for each in program.repeats]
        self._scratch, self._pitch = round_up(scratch, PAGE), round_up(8 * (len(launches) + len(segments)), LINE)
        header = [len(segments), len(launches), self._tasks, _counters_offset(self._arrays), self._scratch]
        self._table = array("q", struct.pack(f"{plans_start // 8}q", *header, *words) + plans)
        self._address = self._table.buffer_info()[0]
        self._alone = _call_layout(self._arrays, self._pitch, 1)
        self._worker = _worker()
        self.nbytes = 8 * len(self._table)

    def run(self, team: Team, addresses: Sequence[int]) -> int:
        """Takes the addresses of the inputs and the results. Returns non-zero if a kernel met a bad index."""
        size, cycles_per_thread, parallel, thread_number = team
        threads = self._cycles // cycles_per_thread
        if threads < 2 or size < 2 or self._tasks < 2:
            threads = busy_threads = 1
        elif not parallel:
            threads = busy_threads = min(threads, size, self._tasks)
        else:  # all of the team: libgomp ends the threads that a smaller one leaves out, and must start them again
            threads, busy_threads = size, min(size, self._tasks)
        temporaries, pitch = self._arena.nbytes, self._pitch
        if self._repeats:
            temporaries, pitch = self._needs_of_repeats(busy_threads)
        needed = temporaries + busy_threads * self._scratch
        workspaces = reuse.workspaces
        try:
            workspace = workspaces.pop()
        except IndexError:
            workspace = _NO_WORKSPACE
        is_new = workspace[1] < needed
        if is_new:
            workspace = reuse.new_workspace(needed)
        # The worker writes to the call, which is safe because these bytes are new and nobody else has them.
        worker, call, scratch = self._worker, None, workspace[0] + temporaries
        if threads > 1:
            layout, team_word = _call_layout(self._arrays, pitch, threads), parallel or shared_pool().mailbox
            who = threads, thread_number, worker.address, team_word
            call = layout.pack(self._address, *who, pitch, scratch, workspace[0], *addresses)
            if parallel:
                worker.call(call)
            elif not shared_pool().run(threads, call):
                call = None
        if call is None:
            call = self._alone.pack(self._address, 1, 0, 0, 0, self._pitch, scratch, workspace[0], *addresses)
            worker.call(call)
        if not is_new or reuse.is_worth_keeping(workspace):
            workspaces.append(workspace)
        return call[_FAILED_BYTE]

    def _needs_of_repeats(self, threads: int) -> tuple[int, int]:
        """Returns the bytes of the temporaries, and of a row of counters."""
        temporaries = self._arena.size_for([min(turns, threads) for _, turns in self._repeats])
        counters = sum([(launches + 1) * (turns % threads) for launches, turns in self._repeats])
        return temporaries, self._pitch + round_up(8 * counters, LINE)


def _segments(program: Program[KernelPlan], arena: Arena) -> list[tuple[Repeat, int]]:
    """Returns the repeats, and the launches between as repeats of one turn, each with its turn's private bytes."""
    segments: list[tuple[Repeat, int]] = []
    done = 0
    for repeat, (_, private_bytes) in zip(program.repeats, arena.private_areas, strict=True):
        segments += (_once(range(done, repeat.launches.start)), 0), (repeat, private_bytes)
        done = repeat.launches.stop
    segments.append((_once(range(done, len(program.launches))), 0))
    return [each for each in segments if each[0].launches]


def _once(launches: range) -> Repeat:
    return Repeat(launches, 1, {}, frozenset())


def _counters_offset(arrays: int) -> int:
    return 8 * (CallWord.ADDRESSES + 1 + arrays) + LINE


@lru_cache(maxsize=256)
def _call_layout(arrays: int, pitch: int, threads: int) -> struct.Struct:
    """Packs a call's words from TABLE to the last address, and zeroes the rest."""
    words = CallWord.ADDRESSES + 1 + arrays - CallWord.TABLE
    return struct.Struct(f"{8 * CallWord.TABLE}x{words}Q{LINE + (1 + threads) * pitch}x")


@cache
def _worker() -> compiler.Kernel:
    return compiler.load(compiler.Source(host_target(), work, None, ""), None)
