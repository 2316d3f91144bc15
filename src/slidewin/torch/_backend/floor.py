"""The least time that a step could take on this machine: that of a copy of its bytes, or of its multiply-adds."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from functools import cache, partial

import torch

from slidewin._api import conv
from slidewin._core import ITEMSIZE, DType, views
from slidewin._graph.step import Step

_SIDE = 768
_LEAST_COPY_BITS, _MOST_COPY_BITS = 20, 26
"""A smaller copy would measure its call."""


def floor_of(step: Step) -> float:
    threads = torch.get_num_threads()
    nbytes = sum([views.distinct_elements(array) * ITEMSIZE[array.dtype] for array in {*step.reads, *step.outputs}])
    bits = min(max(nbytes.bit_length(), _LEAST_COPY_BITS), _MOST_COPY_BITS)
    moving = nbytes * _seconds_per_byte(1 << bits, threads)
    if not step.op.multiply_adds:
        return moving
    return max(moving, step.op.multiply_adds * _seconds_per_multiply_add(step.compute, threads))


def _least_seconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=10))


@cache
def _seconds_per_byte(nbytes: int, threads: int) -> float:
    """Half are read and half written."""
    source, destination = (torch.ones(nbytes // 8, dtype=torch.float32, device="cpu") for _ in range(2))
    return _least_seconds(partial(destination.copy_, source)) / nbytes


@cache
def _seconds_per_multiply_add(dtype: DType, threads: int) -> float:
    """In PyTorch's matrix product or in ours, whichever is faster."""
    a, b = (torch.ones(_SIDE, _SIDE, dtype=getattr(torch, dtype), device="cpu") for _ in range(2))
    with torch.autocast("cpu", enabled=False):
        products = partial(torch.mm, a, b), partial(conv, a, b[..., None], channel_axis=-1)
        return min(map(_least_seconds, products)) / _SIDE**3
