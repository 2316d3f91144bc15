"""The least time that a step could take on this machine: that of a copy of its bytes, or of its multiply-adds."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from slidewin._api import conv
from slidewin._arrays import ndarrays
from slidewin._core import ITEMSIZE, DType, views
from slidewin._graph.step import Step
from slidewin._ops.elementary import Copy
from slidewin._runtime.executable import Team
from slidewin._runtime.threads import running_on

_SIDE = 768
_LEAST_COPY_BITS, _MOST_COPY_BITS = 20, 26
"""A smaller copy would measure its call."""


def floor_of(step: Step, team: Team) -> float:
    nbytes = sum([views.distinct_elements(array) * ITEMSIZE[array.dtype] for array in {*step.reads, *step.outputs}])
    bits = min(max(nbytes.bit_length(), _LEAST_COPY_BITS), _MOST_COPY_BITS)
    moving = nbytes * _seconds_per_byte(1 << bits, team)
    if not step.op.multiply_adds:
        return moving
    return max(moving, step.op.multiply_adds * _seconds_per_multiply_add(step.compute, team))


def _least_seconds(call: Callable[[], object], team: Team) -> float:
    with running_on(team):
        return min(timeit.repeat(call, number=1, repeat=10))


@cache
def _seconds_per_byte(nbytes: int, team: Team) -> float:
    """Half are read and half written."""
    source = np.ones(nbytes // 8, np.float32)
    copy = Copy(source.shape, "float32", (0,))
    (destination,) = ndarrays.run(copy, source)
    return _least_seconds(partial(ndarrays.run_into, destination, copy, source), team) / nbytes


@cache
def _seconds_per_multiply_add(dtype: DType, team: Team) -> float:
    """This is the pace of our own large matrix product."""
    a, b = np.ones((2, _SIDE, _SIDE), dtype)
    return _least_seconds(partial(conv, a, b[..., None], channel_axis=-1), team) / _SIDE**3
