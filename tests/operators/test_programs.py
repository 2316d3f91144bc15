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
from slidewin._cpu.filters.kernel import filter_tiles
from slidewin._cpu.jit.frame import pack
from slidewin._cpu.jit.range_errors import watch
from slidewin._cpu.lowering import lower
from slidewin._cpu.window.depthwise import gradients
from slidewin._cpu.window.pool import lowering as pools
from slidewin._cpu.window.pool.mend import mend
from slidewin._cpu.window.stencil import planner
from slidewin._cpu.window.stencil.tile_search import MOST_SCRATCH
from slidewin._ops.conv import ConvGradient
from slidewin._ops.formulas import Formula, P, X, exp, power, sqrt, where
from slidewin._ops.pool import PoolGradient
from slidewin._ops.reductions import REDUCTIONS, Reduction, reduction_named
from slidewin._runtime.linker import link


@pytest.fixture(autouse=True)
def _no_programs_from_other_settings():
    cache.clear()
    yield
    cache.clear()


def program_of(op, channels_last=False):
    def laid_out(form):
        is_activation = channels_last and len(form.shape) == 4 and form.shape[1] > 1
        return (Form(form.dtype, form.shape, (0, 2, 3, 1)) if is_activation else form).layout()

    return lower(op, [*map(laid_out, op.inputs())], [*map(laid_out, op.results())])


def quick_plans(program):
    """Without the launch that mends a pool, and without the `watch` around the others."""
    return [
        plan._replace(generator=plan.schedule.generator, schedule=plan.schedule.inner)
        if plan.generator is watch
        else plan
        for plan, _ in program.launches
        if plan.generator is not mend
    ]


def plans_of(op, channels_last=False):
    return quick_plans(program_of(op, channels_last))


@pytest.mark.parametrize(
    ("name", "shape", "size", "dilation"),
    [
        ("avg_pool", (30, 256, 256), 31, 1),
        ("avg_pool", (1000, 4000), 1001, 1),
        ("avg_pool", (600, 4000), 1501, 1),
        ("max_pool", (4096, 4096), 501, 2),
        ("min_pool", (3000, 3000), 301, 5),
        ("avg_pool", (8000, 8000), 2001, 2),
        ("lp_pool", (4096, 4096), 2001, 2),
        ("max_pool", (400, 400, 400), 255, 1),
    ],
)
def test_a_huge_window_is_reduced_in_passes_and_in_bounded_scratch(name, shape, size, dilation):
    options = {"kernel_size": (size,) * len(shape), "stride": 1, "padding": "same", "dilation": dilation}
    op = pool_op(name, shape, "float32", options)
    for each in [op, PoolGradient(op)] if name == "avg_pool" else [op]:
        program = program_of(each)
        assert all(plan.generator is filter_tiles or plan.arguments[0].passes for plan in quick_plans(program))
        assert all(plan.scratch <= MOST_SCRATCH for plan, _ in program.launches)
        assert sum(form.nbytes for form in program.temporaries) <= (len(shape) - 1) * op.inputs()[0].nbytes


def test_the_workspace_of_a_huge_window_does_not_grow_with_the_batch(channels_last):
    options = {"kernel_size": (1001, 1001), "stride": 1, "padding": "same"}
    few, many = (
        program_of(pool_op("avg_pool", (n, 32, 1000, 2000), "float32", options), channels_last) for n in (2, 9)
    )
    assert few.temporaries == many.temporaries != []
    assert all(plan.scratch <= MOST_SCRATCH for plan, _ in many.launches)


@pytest.mark.parametrize(("shape", "size"), [((4096, 4096), 127), ((40_000, 40_000), 401)])
def test_one_launch_where_temporaries_would_save_no_memory(monkeypatch, shape, size):
    monkeypatch.setattr(pools, "_LONG_WINDOW", size + 1)  # which keeps it on the tile engine
    assert len(plans_of(pool_op("avg_pool", shape, "float32", {"kernel_size": size, "stride": 1}))) == 1


def test_the_temporaries_of_a_vast_plane_hold_a_band():
    op = pool_op("avg_pool", (40_000, 40_000), "float32", {"kernel_size": 401, "stride": 1})
    assert link(program_of(op)).arena.nbytes < op.inputs()[0].nbytes / 20


@pytest.mark.parametrize(
    ("reduction", "message"),
    [
        (Reduction("product"), "combine='product'"),
        (Reduction("sum", map=exp(X)), "0 to 0"),
        (Reduction("sum", map=X / X), "0 to 0"),
        (Reduction("sum", map=sqrt(X - 1)), "0 to 0"),
        (Reduction("sum", map=power(abs(X) + 1, P)), "0 to 0"),
        (Reduction("sum", map=X + P - 1), "0 to 0"),
        (Reduction("max", map=abs(X - 1)), "0 to 0"),
        (Reduction("sum", map=Formula("tanh", (X,))), "uses 'tanh'"),
    ],
)
def test_a_reduction_that_no_kernel_could_compute_is_refused(monkeypatch, reduction, message):
    monkeypatch.setitem(REDUCTIONS, "odd", reduction)
    with pytest.raises(ValueError, match=message):
        reduction_named("odd")


@pytest.mark.parametrize("formula", [exp(X) - 1, where(X <= 0, 0, 1 / X), X * P])
def test_any_map_that_keeps_zero_is_accepted(monkeypatch, formula):
    monkeypatch.setitem(REDUCTIONS, "odd", Reduction("sum", map=formula))
    assert reduction_named("odd").map is formula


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
    monkeypatch.setattr(gradients, "_TEMPORARY_ELEMENTS", 3 * 10 * 40 * 50)
    (shape, _), weight_shape = geometry.in_layout((batch, 5, 40, 50), channels_last), (10, 1, 3, 3)
    options = {"padding": 1, "activation": "relu6", "channel_axis": -1 if channels_last else 1}
    assert len(plans_of(ConvGradient(conv_op(shape, weight_shape, dtype, options), True, True, True))) > 8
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
