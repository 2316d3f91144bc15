"""Huge norms and shuffles prefetch, and write whole aligned lines past the caches. Here small ones do."""

import numpy as np
import pytest

import accuracy
import geometry
import reference
import slidewin
import trials
from slidewin._core import cache
from slidewin._cpu import norms
from slidewin._cpu.jit.target import TARGETS
from slidewin._cpu.kernels import copy
from slidewin._cpu.loops.problem import Loop

OFFSETS = (0, 1, 4, 16, 32)
"""Bytes from the start of a line."""


@pytest.fixture(autouse=True)
def everything_is_huge(monkeypatch):
    for module in (norms, copy):
        monkeypatch.setattr(module, "STREAM_FROM", 0)
        monkeypatch.setattr(module, "PREFETCH_FROM", 0)
    cache.clear()
    yield
    cache.clear()


def poisoned_at(offset, shape, dtype):
    poison = geometry.poisoned(shape, dtype)
    memory = np.zeros(poison.nbytes + 128, np.uint8)
    out = np.ndarray(shape, poison.dtype, memory, -memory.ctypes.data % 64 + offset)
    out[...] = poison
    return out


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_norms(dtype, channels_last):
    for size in [(2, 32, 16, 16), (3, 21, 9, 13), (1, 3, 200, 200)]:
        shape, rng = geometry.in_layout(size, channels_last)[0], geometry.generator(size)
        options = {"training": True, "channel_axis": -1 if channels_last else 1}
        operands = trials.norm_operands(rng, shape, options, dtype, ("weight", "bias"))
        for offset in OFFSETS:
            y = slidewin.batch_norm(**operands, **options, out=poisoned_at(offset, shape, dtype))
            accuracy.check_norm(operands, options, y)
        trials.norm_step(operands, options, geometry.values(rng, shape, dtype))


@pytest.mark.parametrize("name", ["channel_shuffle", "pixel_shuffle", "pixel_unshuffle"])
def test_shuffles(name, channels_last):
    for size in [(2, 64, 4, 64), (1, 36, 6, 70), (1, 4, 2, 2062), (1, 4124, 2, 2)]:
        shape, axis = geometry.in_layout(size, channels_last)[0], -1 if channels_last else None
        x = geometry.values(geometry.generator(size), shape, "float32")
        expected = reference.shuffle(name, x, 2, axis).astype("float32")
        for offset in OFFSETS:
            y = getattr(slidewin, name)(x, 2, channel_axis=axis, out=poisoned_at(offset, expected.shape, "float32"))
            accuracy.assert_same_bits(y, expected)


@pytest.mark.parametrize(("row", "streams"), [(64, True), (70, False), (1030, True)])
def test_short_ragged_rows_stay_in_the_caches(row, streams):
    loops = [Loop(9, (8 * row, 4 * row)), Loop(row, (4, 4))]
    assert copy.plan_copy(TARGETS["avx512"], "float32", loops).schedule.streams == streams
