"""Runs any kernel only if an earlier launch of its call has failed, as the exact way after a quick one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from slidewin._cpu.jit import Builder, CpuProgram, Frame
from slidewin._cpu.jit.frame import Arguments, has_failed
from slidewin._cpu.jit.kernel import Generator


class RetrySchedule(NamedTuple):
    generator: Generator
    inner: Hashable


def retry(k: Builder, frame: Frame, schedule: RetrySchedule, arguments: Arguments) -> None:
    with k.when(has_failed(k)):
        schedule.generator(k, frame, schedule.inner, arguments)


@contextmanager
def retrying(program: CpuProgram) -> Iterator[None]:
    with program.set_aside() as launches:
        yield
    for plan, operands in launches:
        program.launch(plan._replace(generator=retry, schedule=RetrySchedule(plan.generator, plan.schedule)), *operands)
