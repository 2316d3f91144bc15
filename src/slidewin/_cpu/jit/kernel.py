"""A kernel as a program holds it: planned, and not yet compiled."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import Arguments, Flag, Frame
from slidewin._runtime.machine import Target

Generator = Callable[[Builder, Frame, Any, Any], None]
"""A generator emits a kernel, given its schedule (constants) and its arguments (run-time values)."""


class KernelPlan(NamedTuple):
    target: Target
    generator: Generator
    schedule: Hashable
    """The code depends on the schedule, and on the structure of the arguments but not on their values."""
    arguments: Arguments
    scratch: int
    """Each thread needs so many bytes of its own."""
    tasks: int
    cycles: float
    """This estimate of all the tasks' time on one core decides how many threads are woken."""
    backwards: bool = False
    """Whether each thread takes its share of the tasks from the end, to start on what it has cached."""
    only_if: int = Flag.ALWAYS
    """The launch may be left out unless an earlier one has raised this flag. Running it all the same does no harm."""
