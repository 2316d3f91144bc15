"""Tensors run on PyTorch's threads."""

from __future__ import annotations

import torch
from torch import get_num_threads

from slidewin._runtime.executable import Team
from slidewin._runtime.threads import openmp_team, team_of

_LIBRARY = torch._C.__file__


def team() -> Team:
    return team_of(_LIBRARY, get_num_threads())


def team_of_size(size: int) -> Team:
    return openmp_team(_LIBRARY, size)
