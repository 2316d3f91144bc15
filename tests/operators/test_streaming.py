"""Huge windows, norms and shuffles prefetch, and write whole aligned lines past the caches. Here small ones do."""

import numpy as np
import pytest

import accuracy
import geometry
import reference
import slidewin
import trials
from slidewin._core import cache
from slidewin._core.loops import Loop
from slidewin._cpu import lowering
from slidewin._cpu.rows import copy
from slidewin._cpu.rows.norm import lowering as norms
from slidewin._cpu.window.stencil import planner
from slidewin._runtime.machine import TARGETS, host_target

OFFSETS = (0, 1, 4, 16, 32)
"""Bytes from the start of a line."""


@pytest.fixture(autouse=True)
def everything_is_huge(monkeypatch):
    for module in (norms, copy):
        monkeypatch.setattr(module, "STREAM_FROM", 0)
    for name in ("_STREAMED_FROM", "_STREAMED_TRAFFIC", "PREFETCH_FROM", "IN_PLACE_PREFETCH_FROM"):
        monkeypatch.setattr(planner, name, 0)
    monkeypatch.setattr(planner, "_MOST_STREAMED_CYCLES", np.inf)
    cache.clear()
    yield
    cache.clear()


def poisoned_at(offset, shape, dtype):
    poison = geometry.poisoned(shape, dtype)
    memory = np.zeros(poison.nbytes + 128, np.uint8)
    out = np.ndarray(shape, poison.dtype, memory, -memory.ctypes.data % 64 + offset)
    out[...] = poison
    return out


@pytest.fixture
def write_backs(monkeypatch):
    """For each result that was to go past the caches, whether it did."""
    plans, plan = [], planner.plan_write_back
    monkeypatch.setattr(planner, "plan_write_back", lambda *a, **k: plans.append(plan(*a, **k)) or plans[-1])
    return plans


@pytest.mark.parametrize("size", [(2, 35, 37, 45), (1, 400, 23, 19)], ids=str)
def test_windows(size, channels_last, write_backs):
    """The last tiles are smaller than a block, along rows and channels."""
    (shape, axes), rng = geometry.in_layout(size, channels_last), geometry.generator(size)
    x, weight = geometry.values(rng, shape, "float32"), geometry.values(rng, (size[1], 1, 3, 3), "float32")
    options = {"padding": 1, "channel_axis": -1 if channels_last else 1}
    for offset in OFFSETS:
        out = poisoned_at(offset, shape, "float32")
        accuracy.check_conv(x, weight, None, options, slidewin.depthwise_conv(x, weight, **options, out=out))
        out[...] = 0
        assert not out.base.any()
    pool = {"kernel_size": (3, 3), "stride": 2, "padding": 1, "axes": axes}
    trials.pool(rng, "max_pool", shape, pool, "float32", "dense")
    trials.pool_backward(rng, "avg_pool", shape, pool, "float32", "dense")
    assert write_backs[0] is not None


@pytest.mark.parametrize("channels", [1153, 1185])
def test_a_vector_of_narrow_sums_steps_back_over_several_lines_of_a_wide_result(channels, write_backs, monkeypatch):
    """LLVM splits AVX-512's vectors, if this CPU's are narrower."""
    wide = host_target()._replace(vector_bytes=64, registers=32, masked_load_from=1, vector_constraint=None)
    monkeypatch.setattr(lowering, "host_target", lambda: wide)
    x = geometry.generator(channels).integers(0, 255, (3, 122, 3, channels), np.uint8)
    rows = x.sum(2, keepdims=True, dtype=np.int64)
    accuracy.assert_exact(slidewin.sum_pool(x, 3, 1, axes=(1, 2)), rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:])
    assert write_backs[0] is not None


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
