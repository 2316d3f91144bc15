"""What operations lower to. Most of these only plan, so their shapes can be large."""

import random

import numpy as np
import pytest
import torch

import accuracy
import geometry
import slidewin
import trials
from operations import conv_op, pool_op, unpool_op
from slidewin._core import cache
from slidewin._core.memory import Form
from slidewin._cpu import depthwise
from slidewin._cpu.jit.frame import pack
from slidewin._cpu.lowering import lower
from slidewin._cpu.stencil import planner
from slidewin._ops.depthwise import DepthwiseGradient
from slidewin._ops.pool import PoolGradient


@pytest.fixture(autouse=True)
def _no_programs_from_other_settings():
    cache.clear()
    yield
    cache.clear()


def plans_of(op, channels_last=False):
    def laid_out(form):
        is_activation = channels_last and len(form.shape) == 4 and form.shape[1] > 1
        return (Form(form.dtype, form.shape, (0, 2, 3, 1)) if is_activation else form).layout()

    return [plan for plan, _ in lower(op, [*map(laid_out, op.inputs())], [*map(laid_out, op.results())]).launches]


@pytest.mark.parametrize(
    ("name", "shape", "size", "dilation"),
    [
        ("avg_pool", (30, 256, 256), 31, 1),
        ("avg_pool", (1000, 4000), 1001, 1),
        ("avg_pool", (600, 4000), 1501, 1),
        ("max_pool", (4096, 4096), 501, 2),
        ("min_pool", (3000, 3000), 301, 5),
    ],
)
def test_a_huge_window_is_still_reduced_in_passes(name, shape, size, dilation):
    options = {"kernel_size": (size,) * len(shape), "stride": 1, "padding": "same", "dilation": dilation}
    op = pool_op(name, shape, "float32", options)
    for each in [op, PoolGradient(op)] if name == "avg_pool" else [op]:
        (plan,) = plans_of(each)
        assert plan.arguments[0].passes is not None


def test_a_window_longer_than_its_axis_in_passes():
    x = geometry.values(geometry.generator(), (6, 40, 50), "float32")
    options = {"kernel_size": (13, 13, 13), "stride": 1, "padding": "same"}
    accuracy.check_pool("avg_pool", x, options, slidewin.avg_pool(x, **options))


def test_no_plan_depends_on_the_number_of_threads():
    ops = [unpool_op((1, 64, 300, 300), "float32", (600, 600)), unpool_op((1, 1, 50, 50), "float32", (4000, 4000))]
    packed = []
    for threads in (1, 64):
        slidewin.set_num_threads(threads)
        packed.append([pack(plan.arguments) for op in ops for plan in plans_of(op, channels_last=True)])
    assert packed[0] == packed[1]


def test_a_stream_of_image_sizes_shares_few_kernels(channels_last):
    """The layers of a mobile network, as (channels, size, stride, reduction of the image)."""
    layers = [(16, 3, 1, 2), (64, 3, 2, 2), (72, 3, 1, 4), (72, 5, 2, 4), (120, 5, 1, 8), (240, 3, 2, 8)]
    layers += [(200, 3, 1, 16), (672, 3, 1, 16), (672, 5, 2, 16), (960, 5, 1, 32)]
    sizes, kernels = random.Random(0), set()
    for _ in range(100):
        height, width = sizes.randint(128, 520), sizes.randint(128, 520)
        for channels, size, stride, reduction in layers:
            shape = 1, channels, -(-height // reduction), -(-width // reduction)
            op = conv_op(shape, (channels, 1, size, size), "float32", {"stride": stride, "padding": size // 2}, False)
            kernels |= {(plan.schedule, pack(plan.arguments)[1]) for plan in plans_of(op, channels_last)}
    assert len(kernels) <= 18


@pytest.mark.parametrize("rows", [6, 8, 10, 12, 13])
def test_the_block_heights_that_only_large_calls_get(monkeypatch, channels_last, rows):
    monkeypatch.setattr(planner, "_TAILORED_FROM", 0)
    rng, (shape, axes) = geometry.generator(rows), geometry.in_layout((1, 32, rows, 2 * rows), channels_last)
    trials.pool(rng, "max_pool", shape, {"kernel_size": 3, "stride": 1, "padding": 1, "axes": axes}, "float32", "dense")
    options = {"padding": 1, "stride": (1, 2), "channel_axis": -1 if channels_last else 1}
    trials.conv(rng, shape, (32, 1, 3, 3), options, "float32", "dense")


@pytest.mark.parametrize(("batch", "dtype"), [(7, "float32"), (6, "bfloat16")])
def test_a_backward_pass_in_pieces_of_the_batch(monkeypatch, channels_last, batch, dtype):
    """Each piece is five launches on the same temporaries, and the last piece may be smaller."""
    monkeypatch.setattr(depthwise, "_TEMPORARY_ELEMENTS", 3 * 10 * 40 * 50)
    (shape, _), weight_shape = geometry.in_layout((batch, 5, 40, 50), channels_last), (10, 1, 3, 3)
    options = {"padding": 1, "activation": "relu6", "channel_axis": -1 if channels_last else 1}
    assert len(plans_of(DepthwiseGradient(conv_op(shape, weight_shape, dtype, options), True, True, True))) > 8
    for threads in (1, 5):
        torch.set_num_threads(threads)
        trials.conv_backward(geometry.generator(batch), shape, weight_shape, options, dtype, "dense")


def test_a_program_of_many_launches_on_our_own_threads():
    x = geometry.values(geometry.generator(), (2, 2000, 1500), "float32")
    results = []
    for threads in (1, 2, 7) * 5:
        slidewin.set_num_threads(threads)
        results.append(slidewin.adaptive_avg_pool(x, (1, 1)))
        slidewin.adaptive_avg_pool(-x, (1, 1))  # leaves other partial sums behind
    assert len(plans_of(pool_op("adaptive_avg_pool", x.shape, "float32", {"output_size": (1, 1)}))) == 2
    assert len({result.tobytes() for result in results}) == 1
    np.testing.assert_allclose(results[0].ravel(), x.mean((1, 2), np.float64), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("weight_shape", [(1, 1, 100_000), (2, 1, 320, 320)], ids=str)
def test_a_convolution_of_very_many_taps_is_summed_in_blocks(weight_shape, channels_last):
    shape, _ = geometry.in_layout((1, weight_shape[0], *(size + 20 for size in weight_shape[2:])), channels_last)
    x, weight = np.full(shape, 0.1, np.float32), np.ones(weight_shape, np.float32)
    y = slidewin.depthwise_conv(x, weight, channel_axis=-1 if channels_last else 1)
    np.testing.assert_allclose(y, weight[0].size * float(x.flat[0]), rtol=3e-6)
