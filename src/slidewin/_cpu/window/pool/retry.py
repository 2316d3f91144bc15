"""Any kernel, run only if an earlier launch of its call has failed: the exact way, after a quick one was tried."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from slidewin._cpu.jit import Builder, Frame, KernelPlan
from slidewin._cpu.jit.frame import Arguments, has_failed
from slidewin._cpu.jit.kernel import Generator


class RetrySchedule(NamedTuple):
    generator: Generator
    inner: Hashable


def retry(k: Builder, frame: Frame, schedule: RetrySchedule, arguments: Arguments) -> None:
    with k.when(has_failed(k)):
        schedule.generator(k, frame, schedule.inner, arguments)


def plan_retry(inner: KernelPlan) -> KernelPlan:
    return inner._replace(generator=retry, schedule=RetrySchedule(inner.generator, inner.schedule))
