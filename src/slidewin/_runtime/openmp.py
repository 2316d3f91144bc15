"""Runs programs on the OpenMP team of another library. A pool of our own would fight its spinning threads."""

from __future__ import annotations

import ctypes
import os
import sys
from array import array

from slidewin._cpu.jit import Builder, Pointer
from slidewin._runtime import compiler
from slidewin._runtime.executable import Executable, Start, Team
from slidewin._runtime.system import address_of_function, system_library
from slidewin._runtime.worker import CallWord, join, publish_float_mode

_WINDOWS_RUNTIME = "libiomp5md.dll"
_WAKE_CYCLES = 22_000, 1_000
"""Starting and joining a team that spins costs so many cycles, and so many more for each of its threads."""
_WAKE_CYCLES_IF_ASLEEP = 150_000, 15_000
"""The same costs, if each thread must be woken by the system, and the caller then waits for the last of them."""


class _TeamWord:
    """These are the addresses of functions. FORK has each thread of the team call MEMBER with our call."""

    FORK, MEMBER, THREAD_NUMBER = range(3)


def start_gnu(k: Builder, *_: object) -> None:
    """Starts all of the team: libgomp ends the threads that a smaller one leaves out, and must start them again."""
    call, team = k.frame, Pointer(k.frame[CallWord.TEAM], "int64")
    publish_float_mode(k, call)
    k.call_address(team[_TeamWord.FORK], team[_TeamWord.MEMBER], call.address, call[CallWord.TEAM_SIZE], k.value(0))


def start_on_windows(k: Builder, *_: object) -> None:
    """Uses the entry that Microsoft's compiler calls. It takes a condition and a count of arguments."""
    call, team = k.frame, Pointer(k.frame[CallWord.TEAM], "int64")
    publish_float_mode(k, call)
    k.call_address(team[_TeamWord.FORK], k.value(1), k.value(1), team[_TeamWord.MEMBER], call.address)


def member(k: Builder, *_: object) -> None:
    call, team = k.frame, Pointer(k.frame[CallWord.TEAM], "int64")
    thread = k.call_address(team[_TeamWord.THREAD_NUMBER]).to("int32").to("int64")
    with k.when(thread < call[CallWord.THREADS]):
        join(k, call, thread)


class OpenMpTeam(Team):
    def __init__(self, library: str, size: int) -> None:
        """Raises OSError or AttributeError unless the `library` has been loaded with an OpenMP runtime."""
        if sys.platform == "win32":
            runtime, fork, self._starter = _loaded_on_windows(_WINDOWS_RUNTIME), "_vcomp_fork", start_on_windows
        else:
            runtime, fork, self._starter = ctypes.CDLL(library, mode=os.RTLD_NOLOAD), "GOMP_parallel", start_gnu
        functions = address_of_function(runtime, fork), 0, address_of_function(runtime, "omp_get_thread_num")
        self._words = array("Q", functions)
        self.size, self.address = size, self._words.buffer_info()[0]
        fixed, per_thread = _WAKE_CYCLES_IF_ASLEEP if sleeps_at_once(runtime) else _WAKE_CYCLES
        self._wake_cycles = fixed + size * per_thread

    def threads_for(self, executable: Executable) -> int:
        threads = min(self.size, executable.tasks)
        return threads if executable.cycles * (threads - 1) >= self._wake_cycles * threads else 1

    def starter(self, threads: int) -> Start:
        self._words[_TeamWord.MEMBER] = compiler.load_routine(member).address
        return compiler.load_routine(self._starter).call


def sleeps_at_once(runtime: ctypes.CDLL) -> bool:
    """Whether the team's threads sleep between calls, as LLVM's and Intel's do on CPUs with two kinds of core."""
    if hasattr(runtime, "kmp_get_blocktime"):
        return bool(runtime.kmp_get_blocktime() == 0)
    spins = os.environ.get("GOMP_SPINCOUNT", "").strip()
    return spins == "0" if spins else os.environ.get("OMP_WAIT_POLICY", "").strip().lower() == "passive"


def _loaded_on_windows(name: str) -> ctypes.CDLL:
    handle = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_wchar_p)(("GetModuleHandleW", system_library()))(name)
    if not handle:
        raise OSError(f"{name} has not been loaded")
    return ctypes.CDLL(name, handle=handle)
