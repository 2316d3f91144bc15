"""A schedule holds the choices of a lowering that change its speed and none of its bits. `tuning` times them all.

Each result adds its taps in the window's row-major order whatever the tile, and the compiler may not fuse a product
with a sum on its own. The tiles of a weight's gradient and the pieces of a long window decide the order of a sum, so
they are no part of a schedule.
"""

from __future__ import annotations

from typing import NamedTuple


class Schedule(NamedTuple):
    shrinks_tiles_by: int = 1
    """Smaller tiles reload more of their neighbours' sources, but more threads fit on a multiprocessor."""
    narrows_vectors: bool = False
    """Where the weights of a full vector of channels do not fit in registers, a thread takes either fewer channels, or
    one row of the window at a time. The first reads each source once, and the second has the widest accesses."""
    fuses_dx: bool = True
    """Whether the pass for a weight's gradient also gives dx where it can. That saves reading dy again."""


DEFAULT = Schedule()
SCHEDULES = (DEFAULT, Schedule(shrinks_tiles_by=2), Schedule(narrows_vectors=True), Schedule(fuses_dx=False))
"""Each costs a first call some seconds of compiling, unless it gives the same kernels as an earlier one."""
