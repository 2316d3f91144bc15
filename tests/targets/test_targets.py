"""Every kernel family and dtype on every instruction set, whichever the host has."""

import itertools

import numpy as np
import pytest

import accuracy
import filter_trials
import geometry
import range_trials
import reference
import slidewin
import trials
from geometry import FLOATS, INTEGERS, to_tensor
from slidewin import ndimage
from slidewin._cpu.jit.range_errors import watch
from slidewin._runtime import claims, clock, compiler, openmp, thread_pool, worker
from slidewin._runtime.machine import TARGETS, host_target
from targets.symbols import undefined_symbols

torch = pytest.importorskip("torch")

FAMILIES = {"pool", "max_backward", "box_pool", "box_backward", "scatter", "gather", "transposed", "spread"}
FAMILIES |= {"convolve", "weight_gradient", "clear", "add_partial_sums"}
NORMS_AND_SHUFFLES = {"norm", "norm_backward", "copy"}
ROUTINES = [worker.work, claims.claim, thread_pool.lead, thread_pool.serve, clock.read_clock]
ROUTINES += [openmp.start_gnu, openmp.start_on_windows, openmp.member]
STEM = {"kernel_size": (3, 3), "stride": 2, "padding": 1}
LARGE = {"kernel_size": (9, 11), "stride": 1, "padding": "same"}
ADAPTIVE = {"output_size": (2, 3)}
CHANNELS = (19, 3, 37, 16)


def families_of(kernels):
    """The names of these plans' or sources' generators, and of those that a `watch` runs."""
    return {(each.schedule if each.generator is watch else each).generator.__name__ for each in kernels}


def _shape_and_axes(turn):
    """Channels-first, channels-last, and channels-last with few channels, in turn."""
    return geometry.in_layout((2, CHANNELS[turn // 2 % 4], 11, 21), turn % 2 == 1)


def _forward(rng, name, options, dtype, turn, indices=False):
    shape, axes = _shape_and_axes(turn)
    x, options = geometry.hard_values(rng, shape, dtype), {**options, "axes": axes}
    if not indices:
        accuracy.check_pool(name, x, options, getattr(slidewin, name)(to_tensor(x), **options))
        return
    y, places = getattr(slidewin, name)(to_tensor(x), **options, return_indices=True)
    accuracy.check_pool(name, x, options, y, places)
    expected = reference.unpool(geometry.to_array(y), places.numpy(), (11, 21), axes)
    restored = slidewin.max_unpool(y.requires_grad_(dtype in FLOATS), places, (11, 21), axes=axes)
    accuracy.assert_exact(restored.detach(), expected)
    if restored.requires_grad:  # only the values that were kept get a gradient, and they give the same plane
        (kept,) = torch.autograd.grad(restored, y, restored.detach())
        accuracy.assert_exact(slidewin.max_unpool(kept, places, (11, 21), axes=axes), expected)


def exercise_floats(dtype):
    rng, first = geometry.generator("targets", dtype), FLOATS.index(dtype)
    _forward(rng, "min_pool", STEM, dtype, first)
    _forward(rng, "max_pool", LARGE, dtype, first + 1)
    _forward(rng, "max_pool", STEM, dtype, first + 2, indices=True)
    _forward(rng, "lp_pool", {**STEM, "p": (2, 3)[first % 2]}, dtype, first + 3)
    trained = [
        ("max_pool", STEM),
        ("avg_pool", {**STEM, "count_include_pad": False}),
        ("adaptive_max_pool", ADAPTIVE),
        ("adaptive_avg_pool", ADAPTIVE),
    ]
    for turn, (name, options) in enumerate(trained, first):
        shape, axes = _shape_and_axes(turn)
        x = to_tensor(geometry.values(rng, shape, dtype)).requires_grad_()
        y = getattr(slidewin, name)(x, **options, axes=axes)
        accuracy.check_pool(name, x, {**options, "axes": axes}, y)
        dy = to_tensor(geometry.values(rng, y.shape, dtype))
        y.backward(dy)
        accuracy.check_pool_backward(name, x, {**options, "axes": axes}, dy, x.grad)
    for turn, (size, stride, activation) in enumerate([(3, 2, "silu"), (9, 1, None)], first):
        shape, axes = _shape_and_axes(turn)
        channel = -1 if turn % 2 else 1
        options = {"stride": stride, "padding": size // 2, "activation": activation, "channel_axis": channel}
        trials.conv_backward(rng, shape, (shape[channel], 1, size, size), options, dtype, "dense")
    trials.conv_backward(rng, (2, 19, 6, 1), (19, 1, 3, 1), {"padding": "same"}, dtype, "dense")  # across planes
    for sizes, kernel in ((1, 19, 6, 7, 21), (4, 4, 3)), ((1, 16, 16, 32), (2, 2)):  # spread, and by the tile engine
        shape, axes = geometry.in_layout(sizes, first % 2 == 1)
        x, options = (
            to_tensor(geometry.hard_values(rng, shape, dtype)),
            {"kernel_size": kernel, "stride": 1, "axes": axes},
        )
        y = slidewin.max_pool(x.requires_grad_(), **options)
        y.backward(dy := to_tensor(geometry.values(rng, y.shape, dtype)))
        accuracy.check_pool_backward("max_pool", x, options, dy, x.grad)
    trials.pool_backward(rng, "avg_pool", (2, 3, 9, 8), {"kernel_size": (9, 8)}, dtype, "dense")  # as one box
    trials.pool_backward(rng, "max_pool", (3, 7, 20, 1), {"kernel_size": (3, 1), "stride": 1}, dtype, "dense")


def exercise_integers():
    for turn, dtype in enumerate((*INTEGERS, "bool")):
        rng = geometry.generator("targets", dtype)
        _forward(rng, ("max_pool", "min_pool")[turn % 2], STEM, dtype, turn // 2, indices=turn % 3 == 0)
        if dtype != "bool":
            _forward(rng, *[("avg_pool", STEM), ("adaptive_avg_pool", ADAPTIVE)][turn % 2], dtype, turn // 2 + 1)


def exercise_norms_and_shuffles(dtype):
    rng = geometry.generator("targets", "norms", dtype)
    calls = [((2, 19, 5, 7), {"training": True, "activation": "gelu"}), ((2, 6, 11, 21), {"num_groups": 2})]
    for turn, (shape, options) in enumerate(calls, FLOATS.index(dtype)):
        shape, axis = geometry.in_layout(shape, turn % 2 == 1)[0], -1 if turn % 2 else 1
        trials.norm_backward(rng, shape, {**options, "channel_axis": axis}, dtype, "dense", given=("weight", "bias"))
    trials.shuffle_backward(rng, "pixel_shuffle", (2, 8, 3, 21), 2, dtype, "dense")
    trials.shuffle_backward(rng, "channel_shuffle", (2, 5, 57), 3, dtype, "dense", channel_axis=-1)


def exercise_convolutions(dtype, layouts=(False, True)):
    """The layers take the `layouts` in turn."""
    layers = [
        ((2, 19, 5, 7), 37, (1, 1), {"activation": "hardswish"}),
        ((2, 19, 5, 11), 21, (3, 3), {"stride": 2, "padding": 1}),
        ((1, 20, 5, 19), 20, (3, 3), {"groups": 5, "padding": 1}),
        ((2, 9, 3, 11), 19, (3, 4), {"stride": 2, "padding": 1, "output_padding": 1}),
    ]
    for (*sizes, options), channels_last in zip(layers, itertools.cycle(layouts)):
        case = geometry.layer(*sizes, channels_last, **options)
        trials.conv_backward(geometry.generator("targets", case), *case, dtype, "dense")


def exercise(kind):
    exercise_integers() if kind == "integers" else exercise_floats(kind)


@pytest.mark.emulated
@pytest.mark.parametrize("kind", [*FLOATS, "integers"])
@pytest.mark.parametrize(("name", "cpu"), [("neon", "neoverse-n1"), ("sse2", "qemu64")])
def test_under_qemu(emulate, name, cpu, kind):
    plans = emulate(TARGETS[name], cpu)
    exercise(kind)
    families = families_of(plans)
    assert families >= ({"pool", "box_pool", "scatter"} if kind == "integers" else FAMILIES)


@pytest.mark.emulated
@pytest.mark.parametrize(("name", "cpu", "dtype"), [("neon", "neoverse-n1", "float32"), ("sse2", "qemu64", "bfloat16")])
def test_norms_and_shuffles_under_qemu(emulate, name, cpu, dtype):
    plans = emulate(TARGETS[name], cpu)
    exercise_norms_and_shuffles(dtype)
    assert plans


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("name", "cpu"), [("neon", "neoverse-n1"), ("sse2", "qemu64")])
def test_convolutions_under_qemu(emulate, name, cpu, dtype):
    plans = emulate(TARGETS[name], cpu)
    exercise_convolutions(dtype, (False, True) if dtype in ("float32", "float16") else (True, False))
    if dtype == "float32":
        exercise_convolutions(dtype, (True, False))
    assert plans


@pytest.mark.emulated
@pytest.mark.parametrize(("name", "cpu", "channels"), [("neon", "neoverse-n1", 3), ("sse2", "qemu64", 1)])
def test_filters_under_qemu(emulate, name, cpu, channels):
    plans = emulate(TARGETS[name], cpu)
    filter_trials.check_pools(channels)
    filter_trials.check_filters(channels)
    assert {"filter_tiles", "reindex"} <= families_of(plans)


def exercise_range(dtype):
    """Each method of `mend`. The first two rest on the CPU's status flags."""
    rng, window = geometry.generator("targets", "range"), {**STEM, "axes": (2, 3)}
    for name, options in [("avg_pool", {}), ("lp_pool", {}), ("lp_pool", {"p": 100})]:
        range_trials.pool(rng, name, (2, 5, 11, 21), window | options, dtype, convert=to_tensor)
    range_trials.norm_gradient(rng, (2, 5, 11, 21), window, dtype)


@pytest.mark.emulated
@pytest.mark.parametrize(("name", "cpu", "dtype"), [("neon", "neoverse-n1", "float32"), ("sse2", "qemu64", "float64")])
def test_range_under_qemu(emulate, name, cpu, dtype):
    plans = emulate(TARGETS[name], cpu)
    exercise_range(dtype)
    assert "mend" in families_of(plans)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["float32", "bfloat16", "integers"])
@pytest.mark.parametrize("name", ["avx512", "avx2"])
def test_schedule_on_this_host(use_target, name, kind):
    """LLVM splits vectors that are wider than the host's, so any CPU can check a schedule's logic."""
    host = host_target()
    if host.name == name:
        pytest.skip("every other test runs this schedule")
    use_target(
        TARGETS[name]._replace(
            triple=host.triple,
            cpu=host.cpu,
            features=host.features,
            converts_float16=host.converts_float16,
            vector_constraint=None,
        )
    )
    exercise(kind)
    if kind == "float32":
        exercise_range(kind)
        exercise_norms_and_shuffles(kind)
        exercise_convolutions(kind)
        filter_trials.check_pools(channels=3)
        filter_trials.check_filters(channels=1)


on_every_system = pytest.mark.parametrize(
    ("name", "triple"),
    [
        ("avx512", "x86_64-unknown-linux-gnu"),
        ("neon", "arm64-apple-macosx11.0.0"),
        ("avx2", "x86_64-apple-macosx11.0.0"),
        ("sse2", "x86_64-pc-windows-msvc"),
        ("neon", "aarch64-pc-windows-msvc"),
    ],
)


def symbols_needed(source, arguments=None):
    return undefined_symbols(compiler.compile_object(source, arguments))


def taking_a_sine(k, *_):
    """LLVM leaves that to the C library."""
    values = k.frame.of("float64")
    values[0] = k.intrinsic("sin", values[0])


@on_every_system
def test_a_call_to_a_library_is_seen(name, triple):
    source = compiler.Source(TARGETS[name]._replace(triple=triple), taking_a_sine, None, "")
    assert symbols_needed(source) == ["_sin" if "apple" in triple else "sin"]


@on_every_system
@pytest.mark.parametrize("generator", ROUTINES)
def test_the_threads_need_no_symbol(name, triple, generator):
    assert symbols_needed(compiler.Source(TARGETS[name]._replace(triple=triple), generator, None, "")) == []


@pytest.mark.slow
@on_every_system
def test_no_kernel_needs_a_symbol(compile_only, name, triple):
    target = TARGETS[name]._replace(triple=triple)
    kernels = compile_only(target)
    x = torch.zeros(2, 5, 11, 21, dtype=torch.float16, requires_grad=True)
    weight = torch.zeros(5, 1, 3, 3, dtype=torch.float16, requires_grad=True)
    slidewin.depthwise_conv(x, weight, activation="silu").sum().backward()
    for y in (
        slidewin.max_pool(x.bfloat16(), **STEM),
        slidewin.adaptive_max_pool(x, 2),
        slidewin.adaptive_avg_pool(x, 2),
        slidewin.adaptive_avg_pool(x, 1),
        slidewin.max_pool(x.repeat(1, 1, 4, 4), (2, 2), 1),
    ):
        y.sum().backward()
    slidewin.lp_pool(x.detach(), 2, p=3)
    slidewin.max_pool(torch.zeros(20, 8, 1), (2, 1), 1)
    slidewin.avg_pool(np.zeros((9, 9), np.int64), 2)
    slidewin.max_unpool(x, torch.zeros(x.shape, dtype=torch.int64), (22, 42)).sum().backward()
    assert families_of(kernels) == FAMILIES
    slidewin.pixel_shuffle(slidewin.group_norm(x[:, :4], 2, activation="gelu"), 2).sum().backward()
    statistics = torch.zeros(21), torch.ones(21)
    for training in (True, False):
        slidewin.batch_norm(x, *statistics, training=training, activation="silu", channel_axis=-1).sum().backward()
    slidewin.channel_shuffle(x.detach(), 3, channel_axis=-1)
    assert families_of(kernels) == FAMILIES | NORMS_AND_SHUFFLES
    for source, arguments in kernels.items():
        assert symbols_needed(source, arguments) == [], source


@pytest.mark.slow
@on_every_system
def test_no_mending_needs_a_symbol(compile_only, name, triple):
    kernels = compile_only(TARGETS[name]._replace(triple=triple))
    x = torch.zeros(9, 9, dtype=torch.bfloat16, requires_grad=True)
    slidewin.avg_pool(x.detach(), 3, 1, 1, pad_mode="reflect")
    for p in (2, 100):
        slidewin.lp_pool(x, 3, p=p).sum().backward()
    assert "mend" in families_of(kernels)
    for source, arguments in kernels.items():
        assert symbols_needed(source, arguments) == [], source


@pytest.mark.slow
@on_every_system
def test_no_filter_needs_a_symbol(compile_only, name, triple):
    kernels = compile_only(TARGETS[name]._replace(triple=triple))
    wide = np.zeros((3, 40), np.uint64)
    ndimage.uniform_filter(wide, 9)
    ndimage.grey_dilation(wide, structure=[[0.5, 1]])
    ndimage.correlate(wide, [[0.5, 1]])
    ndimage.gaussian_filter(wide.astype(np.uint8), 1)
    slidewin.avg_pool(wide.astype(np.float16), 9, 1, 4, pad_mode="edge")
    slidewin.max_pool(wide, 2, 2, 1, pad_mode="edge", return_indices=True)
    for dtype in np.uint8, np.uint64, np.float16:
        for size in 2, 17:
            slidewin.quantile_pool(np.zeros((40, 90), dtype), size, q=0.3)
            slidewin.median_pool(np.zeros((40, 90), dtype), size, 1, skipna=True)
    slidewin.std_pool(wide.astype(np.float16), (2, 30), 1)
    ndimage.binary_erosion(wide, iterations=2)
    assert len(kernels) > 16
    for source, arguments in kernels.items():
        assert symbols_needed(source, arguments) == [], source


@pytest.mark.slow
@on_every_system
def test_no_dense_kernel_needs_a_symbol(compile_only, name, triple):
    kernels = compile_only(TARGETS[name]._replace(triple=triple))
    x, weight = (torch.zeros(shape, dtype=torch.float16, requires_grad=True) for shape in [(2, 5, 4, 21), (5, 5, 3, 3)])
    slidewin.conv(x, weight, padding=1, activation="silu").sum().backward()
    assert kernels
    for source, arguments in kernels.items():
        assert symbols_needed(source, arguments) == [], source


@pytest.mark.emulated
@pytest.mark.parametrize(("name", "cpu"), [("neon", "neoverse-n1"), ("sse2", "qemu64"), ("avx2", "Haswell")])
def test_a_network_under_qemu(emulator_for, monkeypatch, name, cpu):
    from networks import check_every_kernel

    target = TARGETS[name]
    plans = check_every_kernel(monkeypatch, target, emulator_for(target, cpu).run)
    for plan in {(plan.generator, plan.schedule): plan for plan in plans}.values():
        source = compiler.Source(target, plan.generator, plan.schedule, "")
        assert symbols_needed(source, plan.arguments) == [], source
