"""A program with its kernels compiled. Running it is one native call, on one team of threads."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from slidewin._core import Shape, reuse
from slidewin._core.arena import Arena
from slidewin._cpu.jit.frame import Flag
from slidewin._runtime import compiler
from slidewin._runtime.claims import rows_for
from slidewin._runtime.worker import CallWord, CounterRow

Start = Callable[[bytes], object]
"""This native function takes a call, and returns when that is done."""

_FAILED_BYTE = 8 * Flag.FAILED
_NO_WORKSPACE: reuse.Workspace = (0, -1, reuse.fresh_bytes(0))
_MARGIN = 128
"""So many bytes keep the counters off the cache lines of the words that all threads read."""


class Team(ABC):
    """A team is the threads that run programs."""

    size: int
    address: int = 0
    """The team's own words lie here."""

    @abstractmethod
    def threads_for(self, executable: Executable) -> int:
        """Returns how many threads would repay their cost."""

    @abstractmethod
    def starter(self, threads: int) -> Start:
        """Returns the function that runs a call on so many threads, of which there are several."""

    def enlist(self, executable: Executable) -> tuple[int, Start]:
        """A program asks this once, and keeps the answer for as long as it runs on this team."""
        threads = self.threads_for(executable)
        return threads, self.starter(threads) if threads > 1 else executable.worker.call


class _RunSettings(NamedTuple):
    """These settings say how a program runs on one team: on how many threads, and with how much memory."""

    team: Team
    threads: int
    start: Start
    layout: struct.Struct
    temporary_bytes: int
    workspace_bytes: int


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
    turns: tuple[int, ...]
    """Each repeat has so many turns."""
    scratch: int
    pitch: int
    """A row of counters takes so many bytes."""
    tasks: int
    """No more threads than these can be busy at once."""
    cycles: int
    worker: compiler.Kernel
    settings: _RunSettings | None = field(default=None, compare=False)
    """The settings of the last run serve again for as long as the team stays the same."""

    def run(self, team: Team, addresses: Sequence[int]) -> int:
        """Takes the addresses of the inputs and the results. Returns non-zero if a kernel met a bad index."""
        settings = self.settings
        if settings is None or settings.team is not team:
            settings = self.settings = self._settings_for(team)
        _, threads, start, layout, temporaries, needed = settings
        workspaces = reuse.workspaces
        try:
            workspace = workspaces.pop()
        except IndexError:
            workspace = _NO_WORKSPACE
        is_new = workspace[1] < needed
        if is_new:
            workspace = reuse.new_workspace(needed)
        # The worker writes to the call, which is safe because these bytes are new and nobody else has them.
        scratch = workspace[0] + temporaries
        call = layout.pack(self.address, threads, team.size, team.address, scratch, workspace[0], *addresses)
        start(call)
        if not is_new or reuse.is_worth_keeping(workspace):
            workspaces.append(workspace)
        return call[_FAILED_BYTE]

    def _settings_for(self, team: Team) -> _RunSettings:
        threads, start = team.enlist(self)
        temporaries = (
            self.arena.size_for([min(turns, threads) for turns in self.turns]) if self.turns else self.arena.nbytes
        )
        layout = _call_layout(self.arrays, self.pitch, threads, self.turns)
        return _RunSettings(team, threads, start, layout, temporaries, temporaries + threads * self.scratch)


def counters_offset(arrays: int) -> int:
    """Returns where the counters begin in a call."""
    return 8 * (CallWord.ADDRESSES + 1 + arrays) + _MARGIN


@lru_cache(maxsize=256)
def _call_layout(arrays: int, pitch: int, threads: int, turns: Shape) -> struct.Struct:
    """Packs a call's words from TABLE to the last address, and zeroes the rest. It also serves fewer threads.

    The turns that threads share have a share for each thread between them, and each may round its part up by one.
    Each turn also has the first `CounterRow`s, and a counter for its last group of shares.
    """
    words = CallWord.ADDRESSES + 1 + arrays - CallWord.TABLE
    at_once = min(max(turns, default=1), threads)
    rows = rows_for(threads + at_once) + at_once * (CounterRow.SHARES + 1)
    return struct.Struct(f"{8 * CallWord.TABLE}x{words}Q{_MARGIN + rows * pitch}x")
