"""A kernel bound to its plan: all that is left for a call is to pack a frame and wake the threads."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidewin._core.window import round_up
from slidewin._cpu.jit import compiler
from slidewin._cpu.jit.frame import STATUS, frame_layout, pack
from slidewin._cpu.jit.pool import shared_pool
from slidewin._cpu.jit.target import Target
from slidewin._cpu.jit.threads import Team

PAGE = 4096
KEPT_SCRATCH = 4 << 20
"""The most scratch per thread that is kept between calls."""


class _Workspace(threading.local):
    kept: tuple[NDArray[np.uint8] | None, int, int] = (None, 0, 0)


_workspace = _Workspace()


def aligned_buffer(size: int) -> tuple[NDArray[np.uint8], int]:
    """A buffer to hold on to, and the address of `size` bytes in it that start on a page."""
    buffer = np.empty(size + PAGE, np.uint8)
    return buffer, round_up(buffer.ctypes.data, PAGE)


class Launch:
    """Called with a team and the arrays' addresses. Returns non-zero if the kernel met a bad index."""

    def __init__(
        self,
        target: Target,
        generator: compiler.Generator,
        schedule: Hashable,
        arguments: Any,
        *,
        scratch: int,
        tasks: int,
        cycles: float,
    ) -> None:
        self.plan, signature = pack(arguments)
        self.source = compiler.Source(target, generator, schedule, signature)
        self.nbytes = self.plan.nbytes
        self.scratch = round_up(scratch, PAGE)
        self._kernel = compiler.load(self.source, arguments)
        self._address = self.plan.ctypes.data
        self._tasks, self._cycles = tasks, int(cycles)

    def __call__(self, team: Team, *pointers: int) -> int:
        size, cycles_per_thread, parallel, thread_number = team
        threads = min(size, self._tasks, self._cycles // cycles_per_thread) or 1
        if parallel is not None and threads > 1:
            threads = size  # libgomp ends the threads that a smaller team leaves out, and must start them again
        buffer, scratch, room = _workspace.kept
        if room < threads * self.scratch:
            buffer, scratch = aligned_buffer(threads * self.scratch)
            if self.scratch <= KEPT_SCRATCH:
                _workspace.kept = buffer, scratch, threads * self.scratch
        pool = shared_pool() if threads > 1 and parallel is None else None
        team_words = (1, 0, 0) if threads == 1 else (threads, thread_number, pool.mailbox if pool else 0)
        # The kernel writes to the frame, which is safe because these bytes are new and nobody else has them.
        frame = frame_layout(threads, len(pointers)).pack(
            self._address, self._kernel.address, *team_words, scratch, self.scratch, *pointers
        )
        if threads == 1:
            self._kernel.call(frame)
        elif pool is None:
            parallel(self._kernel.address, frame, threads, 0)
        else:
            pool.run(self._kernel, frame, threads)
        return frame[8 * STATUS]
