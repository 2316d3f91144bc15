"""Tensors run on PyTorch's threads."""

from __future__ import annotations

import contextlib
import os
from functools import cache

import torch
from torch import get_num_threads

from slidewin._runtime import threads
from slidewin._runtime.executable import Team
from slidewin._runtime.openmp import OpenMpTeam
from slidewin._runtime.thread_pool import MAX_THREADS, pool_team
from slidewin._runtime.threads import override


def team() -> Team:
    return override.team or team_of_size(get_num_threads())


@cache
def team_of_size(size: int) -> Team:
    """Returns PyTorch's OpenMP team, or our own pool if it has none or a fork has broken it."""
    size = min(size, MAX_THREADS)
    if not threads.forks:
        with contextlib.suppress(OSError, AttributeError):
            return OpenMpTeam(torch._C.__file__, size)
    return pool_team(size)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=team_of_size.cache_clear)
