"""Wherever a pool's result is within the range of its type, no sum or power on the way to it may spoil it."""

import ml_dtypes
import numpy as np
import pytest
import torch

import accuracy
import geometry
import option_reference
import range_trials
import slidewin
from geometry import to_tensor
from range_trials import WIDE_FLOATS, extreme_values
from slidewin._core import cache, reuse
from slidewin._cpu.jit.frame import Flag
from slidewin._cpu.window.pool import choice
from slidewin._runtime import executable, linker
from slidewin._runtime.threads import single_threaded

STEM = {"kernel_size": (3, 3), "stride": (2, 2), "padding": (1, 1), "dilation": (1, 1)}


def in_standard_operators(function, x):
    return torch.func.vmap(function)(x[None])[0]


@pytest.mark.parametrize("dtype", WIDE_FLOATS)
def test_the_average_of_the_lowest_value_is_that_value(dtype):
    x = np.ones((12, 21), geometry.dtype_of(dtype))
    x[:6] = ml_dtypes.finfo(x.dtype).min
    expected = x[::3, ::3]
    accuracy.assert_same_bits(slidewin.avg_pool(x, 3), expected)
    accuracy.assert_same_bits(slidewin.adaptive_avg_pool(x, (4, 5)), expected[:, :5])
    y = in_standard_operators(lambda x: slidewin.avg_pool(x, 3), to_tensor(x))
    accuracy.assert_rounded(y, expected.astype(float), expected.astype(float), roundings=2)


@pytest.mark.parametrize(
    ("dtype", "value", "p"),
    [
        ("float32", 1e20, 2),
        ("float32", 1e-30, 2),
        ("float32", 1e-4, 100),
        ("float32", 1e4, 100),
        ("float16", 1e-4, 100),
        ("float32", 0.5, 1e300),
        ("float64", 8e307, 2),
        ("float64", 1e-308, 2),
        ("float64", 1e308, 3),
        ("float64", 1e307, 0.5),
        ("float64", 1e-310, 0.5),
    ],
)
def test_the_norm_of_a_constant(dtype, value, p):
    x = torch.full((4, 6), value, dtype=getattr(torch, dtype))
    expected = (x[:2, :3].double() * 4 ** (1 / p)).to(x.dtype)
    tolerance = max(1e-12, torch.finfo(x.dtype).eps)
    for y in slidewin.lp_pool(x, 2, p=p), in_standard_operators(lambda x: slidewin.lp_pool(x, 2, p=p), x):
        torch.testing.assert_close(y, expected, rtol=tolerance, atol=0)


def test_a_sum_whose_parts_overflow_in_both_directions():
    x = np.float32([3e38, 3e38, -3e38, -2e38, 3e38, 3e38, 3e38, 3e38, np.inf, -3e38, -3e38, -3e38])
    np.testing.assert_allclose(slidewin.sum_pool(x, 4), [1e38, np.inf, np.inf], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("seed", geometry.seeds(12))
@pytest.mark.parametrize("name", ["avg_pool", "sum_pool", "lp_pool"])
def test_random_windows_borders_and_layouts(name, seed):
    rng = geometry.generator("range", name, seed)
    dtype = geometry.pick(rng, WIDE_FLOATS)
    shape, options = option_reference.random_call(rng, name, dtype)
    options.pop("dtype", None)
    if "pad_value" in options:
        options["pad_value"] = geometry.pick(rng, (0, 1e-30, -3e38))
    if name == "lp_pool":
        options["p"] = geometry.pick(rng, (2, 2, 1, 1.5, 7, 100))
    x = extreme_values(rng, shape, dtype, 0.05 if options.get("skipna") else 0)
    function = getattr(slidewin, name)
    range_trials.check(name, x, options, function(x, **options))
    range_trials.check(name, x, options, in_standard_operators(lambda x: function(x, **options), to_tensor(x)))
    range_trials.pool(rng, name, shape, options, dtype, geometry.pick(rng, geometry.LAYOUTS))


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("avg_pool", (2, 19, 11, 33), {**STEM, "count_include_pad": False}),
        ("lp_pool", (2, 19, 11, 33), STEM),
        ("avg_pool", (2, 32, 7, 7), {"kernel_size": (3, 3), "stride": 1}),
        ("avg_pool", (1, 2, 12, 90), {"kernel_size": (9, 9), "stride": 1, "padding": 4}),
        ("avg_pool", (1, 3, 11, 33), {**STEM, "pad_mode": "reflect", "skipna": True}),
        ("adaptive_avg_pool", (2, 17, 11, 13), {"output_size": (3, 9)}),
        ("adaptive_avg_pool", (1, 2, 300, 300), {"output_size": (1, 1)}),
    ],
    ids=["tiles", "squares", "short rows", "filter", "pieces", "boxes", "long pool"],
)
def test_each_kernel(name, size, options, channels_last):
    shape, axes = geometry.in_layout(size, channels_last)
    for seed in range(3):
        range_trials.pool(geometry.generator(name, size, seed), name, shape, {**options, "axes": axes}, "float32")


def test_one_axis_at_a_time(monkeypatch):
    monkeypatch.setattr(choice, "MOST_SCRATCH", 0)
    monkeypatch.setattr(choice, "_beats_boxes", lambda plan: True)
    options = {"kernel_size": (5, 5), "stride": 1, "dilation": 2, "axes": (0, 1)}
    cache.clear()
    range_trials.pool(geometry.generator("separable"), "avg_pool", (30, 41), options, "float32")
    cache.clear()


@pytest.mark.parametrize("options", [{}, {"p": 2}, {"p": 100}], ids=str)
def test_no_result_depends_on_values_outside_its_window_or_on_the_threads(options):
    function = slidewin.lp_pool if options else slidewin.avg_pool
    rng = geometry.generator("far away")
    x = rng.standard_normal((8, 200, 203)).astype(np.float32)
    x[:, :50] = rng.uniform(0.5, 1, x[:, :50].shape) * (1e-17 if options.get("p") == 2 else 1)
    plain = function(x, **STEM, **options)
    x[:, 150:170], x[:, 170:] = -3e38, 1e-30
    results = []
    for threads in (1, 2, 5):
        slidewin.set_num_threads(threads)
        results.append(function(x, **STEM, **options))
        accuracy.assert_same_bits(results[-1][:, :75], plain[:, :75])
        accuracy.assert_same_bits(results[-1], results[0])
    range_trials.check(function.__name__, x[:1], {**STEM, **options, "axes": (1, 2)}, results[0][:1])


@pytest.mark.parametrize("options", [{}, {"skipna": True}, {"p": 2}, {"p": 7}], ids=str)
def test_zeros_and_nans_take_no_second_pass(monkeypatch, options, channels_last):
    """Nor does an overflow that the calling thread had before."""
    shape, axes = geometry.in_layout((2, 19, 11, 33), channels_last)
    rng, function = geometry.generator("ordinary"), slidewin.lp_pool if "p" in options else slidewin.avg_pool
    x = np.maximum(rng.standard_normal(shape), 0).astype(np.float32)
    x[rng.random(shape) < 0.05], x[0, :5], x[1, 5, 5, 5] = np.nan, 0, np.inf
    statuses, run = [], executable.Executable.run

    def run_after_range_errors(self, team, addresses):
        assert [factor * factor for factor in (1e200, 1e-200)] == [np.inf, 0]
        statuses.append(run(self, team, addresses))

    monkeypatch.setattr(executable, "_FAILED_BYTE", 8 * Flag.RANGE_ERROR)
    monkeypatch.setattr(executable.Executable, "run", run_after_range_errors)
    cache.clear()
    for each in (x, np.full_like(x, 3e38 if options.get("p") != 7 else 1e-44)):
        function(each, **STEM, **options, axes=axes)
    cache.clear()
    assert statuses == [0, 1]


def test_what_earlier_tiles_leave_in_scratch_takes_no_second_pass(monkeypatch):
    """The filter kernel sums beyond a row's end, where leftovers would grow from tile to tile until they overflow."""
    x, statuses, run = geometry.generator("leftovers").random((512, 56, 70), np.float32), [], executable.Executable.run
    monkeypatch.setattr(executable, "_FAILED_BYTE", 8 * Flag.RANGE_ERROR)
    monkeypatch.setattr(executable.Executable, "run", lambda *arguments: statuses.append(run(*arguments)))
    slidewin.release_memory()
    monkeypatch.setattr(reuse, "fresh_bytes", lambda size: np.zeros(size, np.uint8))
    with single_threaded():
        slidewin.avg_pool(x, (9, 9), 1, "same", pad_mode="edge", axes=(1, 2))
    assert statuses == [0]


def test_an_out_that_is_strided_or_overlaps_the_input():
    x = extreme_values(geometry.generator("out"), (9, 35), "float32")
    options = {"kernel_size": (3, 3), "stride": 1, "padding": 1, "axes": (0, 1)}
    wide, copy = np.full((9, 70), 7, np.float32), x.copy()
    range_trials.check("avg_pool", x, options, slidewin.avg_pool(x, **options, out=wide[:, ::2]))
    range_trials.check("avg_pool", x, options, slidewin.avg_pool(copy, **options, out=copy))
    assert (wide[:, 1::2] == 7).all()


@pytest.mark.parametrize("create_graph", [False, True], ids=["kernels", "standard"])
@pytest.mark.parametrize(
    ("dtype", "p"),
    [
        ("bfloat16", 2),
        ("float32", 2),
        ("float64", 2),
        ("float32", 100),
        ("float32", 1),
        ("float64", 1.5),
        ("float64", 0.7),
    ],
)
def test_the_gradient_of_a_norm(dtype, p, create_graph, channels_last):
    shape, axes = geometry.in_layout((2, 5, 9, 17), channels_last)
    for seed in range(4):
        rng = geometry.generator("norm gradient", dtype, p, seed)
        options = {**STEM, "p": p, "axes": axes}
        range_trials.norm_gradient(rng, shape, options, dtype, create_graph=create_graph)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_gradient_of_a_norm_when_dy_is_at_the_other_end_of_the_range(scale):
    x = torch.tensor([3 * scale, -4 * scale], requires_grad=True)
    (dx,) = torch.autograd.grad(slidewin.lp_pool(x, 2), x, torch.tensor([1 / scale]))
    torch.testing.assert_close(dx, torch.tensor([0.6 / scale, -0.8 / scale]), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("p", "beside"), [(0.5, np.inf), (2, 0), (2.5, 0), (9, 0)])
def test_an_infinite_element_shows_in_the_gradient_of_a_norm(p, beside):
    """A check for overflow, such as a gradient scaler's, must see it. The second infinity lies in no window."""
    x = torch.tensor([np.inf, 1, np.inf, 0, 2], requires_grad=True)
    slidewin.lp_pool(x, 2, 3, p=p).sum().backward()
    np.testing.assert_allclose(x.grad, [np.nan, beside, 0, 0, 1], rtol=1e-6)


def test_the_gradient_of_an_average(channels_last):
    shape, axes = geometry.in_layout((2, 19, 11, 33), channels_last)
    x, options = torch.zeros(shape, requires_grad=True), {**STEM, "axes": axes}
    y = slidewin.avg_pool(x, **options)
    dy = torch.full_like(y, -3e38)
    accuracy.check_pool_backward("avg_pool", x.detach(), options, dy, *torch.autograd.grad(y, x, dy))


@pytest.mark.slow
def test_the_steps_of_a_network_that_takes_a_few_samples_at_a_time(monkeypatch):
    from slidewin.torch._backend import region

    def model(x):
        pooled = torch.nn.functional.avg_pool2d(-x, 3, 1, 1)
        return pooled * 0.5, pooled.mean((2, 3)), torch.linalg.vector_norm(x * 1e-10, dim=1)

    programs = []
    monkeypatch.setattr(region.Region, "_in_pytorch", None)
    monkeypatch.setattr(region, "link", lambda program, *rest: programs.append(program) or linker.link(program, *rest))
    x = torch.rand(6, 16, 96, 96, generator=torch.Generator().manual_seed(0)) + 1
    x[1, :, :40], x[4, 3:] = 3.4e38, 3e38
    torch.compiler.reset()
    for actual, expected in zip(torch.compile(model, backend="slidewin")(x), model(x.double()), strict=True):
        torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=0)
    assert any(program.repeats for program in programs)


@pytest.mark.parametrize("p", [3, 4])
@pytest.mark.parametrize("value", [1e-45, 1e-30, 1, 1e30, 3e38])
def test_the_gradient_of_a_small_power_at_any_scale(p, value):
    x = torch.full((1, 1, 3, 3), value, dtype=torch.float32, requires_grad=True)
    slidewin.lp_pool(x, (3, 3), p=p).backward(torch.ones(1, 1, 1, 1))
    torch.testing.assert_close(x.grad, torch.full_like(x, 9 ** (1 / p - 1)))
