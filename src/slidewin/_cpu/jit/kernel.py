"""A kernel as a program holds it: planned, and not yet compiled."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import Arguments, Frame
from slidewin._runtime.machine import Target

Generator = Callable[[Builder, Frame, Any, Any], None]
"""Emits a kernel, given its schedule (constants) and its arguments (run-time values)."""


class KernelPlan(NamedTuple):
    target: Target
    generator: Generator
    schedule: Hashable
    """What its code depends on."""
    arguments: Arguments
    """What that code reads when it runs."""
    scratch: int
    """Bytes for each thread."""
    tasks: int
    cycles: float
