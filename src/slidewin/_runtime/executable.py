"""A program with its kernels compiled. Running it is one native call, on one team of threads."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache

from slidewin._core import reuse, round_up
from slidewin._core.arena import Arena
from slidewin._cpu.jit import LINE
from slidewin._runtime import compiler
from slidewin._runtime.machine import host_target
from slidewin._runtime.thread_pool import shared_pool
from slidewin._runtime.threads import Team
from slidewin._runtime.worker import CallWord, work

_FAILED_BYTE = 8 * CallWord.FAILED
_NO_WORKSPACE: reuse.Workspace = (0, -1, reuse.fresh_bytes(0))


@dataclass(slots=True)
class Executable:
    """The `linker` makes an executable of a program."""

    table: array[int]
    """The `worker` describes its format."""
    address: int = field(compare=False)
    nbytes: int
    kernels: tuple[compiler.Kernel, ...]
    """Their code would be unmapped if a cache evicted them and nothing held them."""
    arrays: int
    """The program has so many inputs and results."""
    arena: Arena
    repeats: tuple[tuple[int, int], ...]
    """Each repeat has so many launches and turns."""
    scratch: int
    pitch: int
    """A row of counters takes so many bytes."""
    tasks: int
    cycles: int
    alone: struct.Struct = field(compare=False)
    """This packs a call for one thread."""
    worker: compiler.Kernel

    def run(self, team: Team, addresses: Sequence[int]) -> int:
        """Takes the addresses of the inputs and the results. Returns non-zero if a kernel met a bad index."""
        size, cycles_per_thread, parallel, thread_number = team
        threads = self.cycles // cycles_per_thread
        if threads < 2 or size < 2 or self.tasks < 2:
            threads = busy_threads = 1
        elif not parallel:
            threads = busy_threads = min(threads, size, self.tasks)
        else:  # all of the team: libgomp ends the threads that a smaller one leaves out, and must start them again
            threads, busy_threads = size, min(size, self.tasks)
        temporaries, pitch = self.arena.nbytes, self.pitch
        if self.repeats:
            temporaries, pitch = self._needs_of_repeats(busy_threads)
        needed = temporaries + busy_threads * self.scratch
        workspaces = reuse.workspaces
        try:
            workspace = workspaces.pop()
        except IndexError:
            workspace = _NO_WORKSPACE
        is_new = workspace[1] < needed
        if is_new:
            workspace = reuse.new_workspace(needed)
        # The worker writes to the call, which is safe because these bytes are new and nobody else has them.
        worker, call, scratch = self.worker, None, workspace[0] + temporaries
        if threads > 1:
            layout, team_word = call_layout(self.arrays, pitch, threads), parallel or shared_pool().mailbox
            who = threads, thread_number, worker.address, team_word
            call = layout.pack(self.address, *who, pitch, scratch, workspace[0], *addresses)
            if parallel:
                worker.call(call)
            elif not shared_pool().run(threads, call):
                call = None
        if call is None:
            call = self.alone.pack(self.address, 1, 0, 0, 0, self.pitch, scratch, workspace[0], *addresses)
            worker.call(call)
        if not is_new or reuse.is_worth_keeping(workspace):
            workspaces.append(workspace)
        return call[_FAILED_BYTE]

    def _needs_of_repeats(self, threads: int) -> tuple[int, int]:
        """Returns the bytes of the temporaries, and of a row of counters."""
        temporaries = self.arena.size_for([min(turns, threads) for _, turns in self.repeats])
        counters = sum([(launches + 1) * (turns % threads) for launches, turns in self.repeats])
        return temporaries, self.pitch + round_up(8 * counters, LINE)


def counters_offset(arrays: int) -> int:
    """Returns where the counters begin in a call."""
    return 8 * (CallWord.ADDRESSES + 1 + arrays) + LINE


@lru_cache(maxsize=256)
def call_layout(arrays: int, pitch: int, threads: int) -> struct.Struct:
    """Packs a call's words from TABLE to the last address, and zeroes the rest."""
    words = CallWord.ADDRESSES + 1 + arrays - CallWord.TABLE
    return struct.Struct(f"{8 * CallWord.TABLE}x{words}Q{LINE + (1 + threads) * pitch}x")


@cache
def load_worker() -> compiler.Kernel:
    return compiler.load(compiler.Source(host_target(), work, None, ""), None)
