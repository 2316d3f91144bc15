"""Runs any kernel only if an earlier launch of its call has failed, as the exact way after a quick one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from slidewin._cpu.jit import CpuProgram
from slidewin._cpu.jit.frame import Flag


@contextmanager
def retrying(program: CpuProgram) -> Iterator[None]:
    with program.set_aside() as launches:
        yield
    for plan, operands in launches:
        program.launch(plan._replace(only_if=Flag.FAILED), *operands)
