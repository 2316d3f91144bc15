"""Every pool, forward and backward, against the reference and PyTorch."""

import numpy as np
import pytest
import torch

import accuracy
import geometry
import pytorch_peer
import slidewin
import trials

EVERY_DTYPE = [(name, dtype) for name, dtypes in geometry.POOL_DTYPES.items() for dtype in dtypes]
COMMON_WINDOWS = {
    "3/2": {"kernel_size": 3, "stride": 2, "padding": 1},
    "3/1": {"kernel_size": 3, "stride": 1, "padding": 1},
}


@pytest.mark.parametrize(("name", "dtype"), EVERY_DTYPE)
@pytest.mark.parametrize("seed", geometry.seeds(1))
def test_every_dtype(name, dtype, seed):
    rng = geometry.generator(name, dtype, seed)
    trials.pool(rng, name, *geometry.pool_case(rng, name), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", geometry.POOL_DTYPES)
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("seed", geometry.seeds(1))
def test_every_rank(name, rank, channels_last, seed):
    rng = geometry.generator(name, rank, channels_last, seed)
    trials.pool(rng, name, *geometry.pool_case(rng, name, rank, channels_last), "float32")


@pytest.mark.parametrize("name", geometry.POOL_DTYPES)
@pytest.mark.parametrize("dtype", geometry.FLOATS)
@pytest.mark.parametrize("seed", geometry.seeds(1))
def test_gradients(name, dtype, channels_last, seed):
    rng = geometry.generator("gradient", name, dtype, channels_last, seed)
    trials.pool_backward(rng, name, *geometry.pool_case(rng, name, channels_last=channels_last), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("layout", geometry.LAYOUTS)
def test_every_stride_pattern(name, layout, channels_last):
    shape, axes = geometry.in_layout((2, 11, 9, 21), channels_last)
    rng, options = geometry.generator(name, layout, channels_last), {**COMMON_WINDOWS["3/2"], "axes": axes}
    x = geometry.arranged(rng, geometry.hard_values(rng, shape, "float32"), layout)
    accuracy.check_pool(name, x, options, getattr(slidewin, name)(x, **options))
    if layout in trials.OUT_LAYOUTS:
        trials.pool(rng, name, shape, options, "float32", layout)
    if layout in geometry.TENSOR_LAYOUTS:
        trials.pool_backward(rng, name, shape, options, "float32", layout)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "window"), [("max_pool", "3/2"), ("avg_pool", "3/1")])
def test_sizes_at_the_lanes_edges(name, window, channels_last):
    rng = geometry.generator(name, window, channels_last)
    for size in (1, *geometry.LANE_EDGES):
        shape, axes = geometry.in_layout((2, size, 5, 6) if channels_last else (1, 3, 5, size), channels_last)
        options = {**COMMON_WINDOWS[window], "axes": axes}
        trials.pool(rng, name, shape, options, "float32", "dense")
        trials.pool_backward(rng, name, shape, options, "float32", "dense")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float16", "float64"])
def test_lane_edges_of_other_widths(dtype, channels_last):
    rng = geometry.generator(dtype, channels_last)
    for size in (15, 16, 17, 63, 64, 65, 127, 129):
        shape, axes = geometry.in_layout((2, size, 5, 6) if channels_last else (1, 3, 5, size), channels_last)
        trials.pool(rng, "max_pool", shape, {**COMMON_WINDOWS["3/2"], "axes": axes}, dtype, "dense")


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("axes", [(0,), (2,), (0, 2), (3, 1), (4, 0, 2), (-1, -5)], ids=str)
def test_windows_on_any_axes(name, axes):
    rng = geometry.generator(name, axes)
    options = {"kernel_size": (3, 2, 2)[: len(axes)], "stride": (2, 1, 2)[: len(axes)], "padding": 1, "axes": axes}
    trials.pool(rng, name, (5, 4, 6, 3, 9), options, "float32")
    trials.pool_backward(rng, name, (5, 4, 6, 3, 9), options, "float32")


@pytest.mark.parametrize("name", ["max_pool", "min_pool"])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0), (0, 2, 1)], ids=str)
def test_ties_and_nans_follow_the_logical_order_whatever_the_memory(name, order):
    x = geometry.generator(name).choice(np.array([0, 1, np.nan], np.float32), (9, 10, 11), p=[0.48, 0.48, 0.04])
    x = np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))
    options = {"kernel_size": (2, 3, 2), "stride": 1}
    for view in (x, x[::-1, :, ::-1]):
        accuracy.check_pool(name, view, options, *getattr(slidewin, name)(view, **options, return_indices=True))


@pytest.mark.parametrize("name", pytorch_peer.POOLS)
@pytest.mark.parametrize("seed", geometry.seeds(3))
def test_equal_to_pytorch(name, channels_last, seed):
    rng = geometry.generator("pytorch", name, channels_last, seed)
    shape, options = pytorch_peer.shared_case(rng, name)
    if "max" in name:
        x = geometry.to_tensor(geometry.hard_values(rng, shape, geometry.pick(rng, geometry.FLOATS)))
        options["return_indices"] = True
    else:
        x = geometry.to_tensor(geometry.coarse_values(rng, shape, "float64"))
    expected = pytorch_peer.pool(name, x.double(), **options)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    found = getattr(slidewin, name)(x, **options)
    if "max" in name:
        accuracy.assert_exact(found[0], expected[0])
        assert torch.equal(found[1], expected[1])
    else:
        # The sums are exact, which leaves up to three divisions on either side.
        accuracy.assert_rounded(found, expected.numpy(), 2, 6)
