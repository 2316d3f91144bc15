"""Noticing at no cost that a kernel's arithmetic has overflowed or underflowed.

The CPU keeps a sticky status flag for each. Zeros, infinities and NaNs in the data raise neither, so a kernel needs no
test in its loops: it is enough to clear the flags before it and to read them after it.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import Arguments, Flag, Frame, raise_flag
from slidewin._cpu.jit.kernel import Generator, KernelPlan
from slidewin._cpu.jit.registers import read_register, write_register


class WatchSchedule(NamedTuple):
    generator: Generator
    inner: Hashable
    minds_underflow: bool


def watch(k: Builder, frame: Frame, schedule: WatchSchedule, arguments: Arguments) -> None:
    """Runs a kernel, tells the later launches if it raised a flag, and leaves the thread's flags as they were."""
    status = k.target.float_status
    flags = status.overflow | (status.underflow if schedule.minds_underflow else 0)
    before = read_register(k, status.register)
    with k.when((before & flags).differs(0)):
        write_register(k, status.register, before & ~flags)
    k.keep_order()
    schedule.generator(k, frame, schedule.inner, arguments)
    k.keep_order()
    after = read_register(k, status.register)
    with k.when((after & flags).differs(0)):
        raise_flag(k, Flag.RANGE_ERROR)
    with k.when(((after ^ before) & flags).differs(0)):
        write_register(k, status.register, before)


def plan_watch(inner: KernelPlan, minds_underflow: bool) -> KernelPlan:
    """Returns the same kernel, run inside `watch`."""
    return inner._replace(generator=watch, schedule=WatchSchedule(inner.generator, inner.schedule, minds_underflow))
