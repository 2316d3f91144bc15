"""Borders, missing values, sums, the result's type, idle axes and views."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F

import accuracy
import geometry
import slidewin
from fence import Fence
from geometry import FLOATS, INTEGERS, pick, to_array, to_tensor
from operations import pool_op
from option_reference import MODES, Padded, Pooled, random_call
from slidewin._core import borders, cache
from slidewin._core.memory import Layout
from slidewin._cpu.filters import lowering
from slidewin._cpu.lowering import lower
from slidewin._cpu.window import gathering
from slidewin._cpu.window.pool import lowering as pools
from slidewin._graph import cutter

nan = np.nan
POOLS = ("max_pool", "min_pool", "avg_pool", "sum_pool", "lp_pool")


@pytest.fixture(params=[False, True], ids=["whole", "in pieces"])
def any_pieces(request, monkeypatch):
    """Small arrays are then cut up, and routed, as large ones are."""
    if request.param:
        for module, name, value in [
            (gathering, "_PIECE_BYTES", 1024),
            (gathering, "_LEAST_GATHERED", 1),
            (pools, "_LONG_ROW_BYTES", 1),
            (lowering, "_BAND_BYTES", 256),
            (cutter, "_LEAST_ROW", 4),
            (cutter, "_LEAST_INTERIOR", 0.1),
            (cutter, "_LEAST_OUTPUTS_PER_HALO", 1),
        ]:
            monkeypatch.setattr(module, name, value)
        cache.clear()
        request.addfinalizer(cache.clear)


def some_dtype(rng, name):
    floats = ("float32", "float32", *FLOATS)
    return pick(rng, floats if name == "lp_pool" or rng.random() < 0.6 else ("uint8", *INTEGERS, "bool"))


def with_nans(rng, shape, dtype, options):
    x = geometry.hard_values(rng, shape, dtype)
    if options.get("skipna") and dtype in FLOATS:
        x[rng.random(shape) < pick(rng, (0.1, 0.7))] = nan
    return x


def test_known_answers():
    binomial = np.outer(*[[1, 4, 6, 4, 1]] * 2)[None, None] / 256
    assert slidewin.depthwise_conv([[[1.0, 2], [3, 4]]], binomial, None, 2, 2, pad_mode="reflect").tolist() == [[[2.5]]]
    means = slidewin.avg_pool([2, nan, 4, 9, nan, nan, nan], 3, 1, skipna=True)
    accuracy.assert_exact(means, np.array([3, 6.5, 6.5, 9, nan]))
    accuracy.assert_exact(slidewin.sum_pool(np.full((2, 2), 200, np.uint8), 2), np.array([[800]]), np.int64)
    accuracy.assert_exact(slidewin.avg_pool(np.uint8([[0, 1], [1, 0]]), 2, dtype="float32"), np.array([[0.5]]), "f4")


@pytest.mark.parametrize("mode", MODES)
def test_runs_are_the_padding_of_numpy(mode):
    for length in (1, 2, 3, 7):
        padded = np.pad(np.arange(1, length + 1), 17, mode) - 1
        for start, stop in [(-17, length + 17), (-9, -2), (1, length + 4), (length + 3, length + 11), (0, length)]:
            runs = borders.runs(start, stop, length, mode).tolist()
            found = [first + step * at for low, high, first, step in runs for at in range(high - low)]
            assert found == padded[17 + start : 17 + stop].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("seed", geometry.seeds(5))
@pytest.mark.parametrize("name", POOLS)
def test_random_calls(name, seed, any_pieces):
    rng = geometry.generator("options", name, seed)
    dtype = some_dtype(rng, name)
    shape, options = random_call(rng, name, dtype)
    x = geometry.arranged(rng, with_nans(rng, shape, dtype, options), pick(rng, ("dense", *geometry.LAYOUTS)))
    function, expected = getattr(slidewin, name), Pooled(name, x, options)
    y = function(x, **options)
    expected.check(y)
    out = geometry.arranged(rng, geometry.poisoned(y.shape, y.dtype.name), pick(rng, ("dense", "sliced", "permuted")))
    expected.check(function(x, **options, out=Fence(at_end=seed % 2).array(out, writable=True)))
    if x.flags.writeable and x.dtype.isnative:
        expected.check(function(Fence(at_end=seed % 2).array(x), **options))
    if name in ("max_pool", "min_pool"):
        expected.check(*function(x, **options, return_indices=True))


@pytest.mark.slow
@pytest.mark.parametrize("seed", geometry.seeds(4))
@pytest.mark.parametrize("name", POOLS)
def test_dask_has_the_borders_of_the_whole(name, seed):
    rng = geometry.generator("lazy options", name, seed)
    dtype = pick(rng, ("float32", "float32" if name == "lp_pool" else "uint8"))
    shape, options = random_call(rng, name, dtype, elements=600)
    x = with_nans(rng, shape, dtype, options)
    lazy = da.from_array(x, [geometry.between(rng, -(-size // 4), size) for size in shape])
    if name in ("max_pool", "min_pool"):
        options["return_indices"] = True
    results = getattr(slidewin, name)(lazy, **options)
    results = results if isinstance(results, tuple) else (results,)
    computed = da.compute(*results, scheduler="synchronous")
    assert [each.dtype for each in results] == [each.dtype for each in computed]
    Pooled(name, x, options).check(*computed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", geometry.seeds(4))
@pytest.mark.parametrize("name", POOLS)
def test_gradients_and_standard_operators(name, seed):
    rng = geometry.generator("option gradients", name, seed)
    dtype = pick(rng, ("float32", "float64"))
    shape, options = random_call(rng, name, dtype, elements=600)
    if not np.isfinite(options.get("pad_value", 0)) and not options.get("skipna"):
        options["pad_value"] = 2
    x = geometry.coarse_values(rng, shape, dtype)
    x[rng.random(shape) < 0.3 * options.get("skipna", 0)] = nan
    expected, tensor = Pooled(name, x, options), to_tensor(x).requires_grad_()

    def function(x):
        return getattr(slidewin, name)(x, **options)

    y = function(tensor)
    dy = to_tensor(geometry.coarse_values(rng, y.shape, to_array(y).dtype.name))
    standard, pull_back = torch.func.vjp(function, tensor.detach())
    gradients = [
        torch.autograd.grad(y, tensor, dy, retain_graph=True, create_graph=again)[0] for again in (False, True)
    ]
    for found in (y, standard):
        expected.check(found)
    for found in (*gradients, *pull_back(dy)):
        assert found.dtype == tensor.dtype
        np.testing.assert_allclose(to_array(found), expected.gradient(to_array(dy)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", geometry.seeds(10))
@pytest.mark.parametrize("name", POOLS[:4])
def test_standard_operators_of_every_type(name, seed):
    rng = geometry.generator("standard options", name, seed)
    dtype = some_dtype(rng, name)
    shape, options = random_call(rng, name, dtype, elements=300)
    x = with_nans(rng, shape, dtype, options)
    if name in ("max_pool", "min_pool"):
        options["return_indices"] = True
    results = torch.func.vmap(lambda x: getattr(slidewin, name)(x, **options))(to_tensor(x)[None])
    Pooled(name, x, options).check(*[each[0] for each in (results if isinstance(results, tuple) else [results])])


@pytest.mark.parametrize("seed", geometry.seeds(5))
def test_depthwise_conv(seed, any_pieces):
    rng = geometry.generator("bordered conv", seed)
    shape, weight_shape, options = geometry.conv_case(rng, elements=1500)
    options |= {"pad_mode": MODES[seed % 5], "pad_value": 0.75}
    arrays = [geometry.coarse_values(rng, each, "float32") for each in (shape, weight_shape, weight_shape[:1])]
    end = len(shape) - bool(options["channel_axis"])
    padded = Padded(arrays[0], options, weight_shape[2:], range(end - len(weight_shape) + 2, end))
    ours, plain = ([to_tensor(each).requires_grad_() for each in (x, *arrays[1:])] for x in (arrays[0], padded.x))
    y = slidewin.depthwise_conv(*ours, **options)
    lazy = slidewin.depthwise_conv(da.from_array(arrays[0], [-(-size // 2) for size in shape]), *arrays[1:], **options)
    for found in (y, lazy.compute(scheduler="synchronous")):
        accuracy.check_conv(padded.x, *arrays[1:], padded.options, found)
    dy = to_tensor(geometry.coarse_values(rng, y.shape, "float32"))
    dx, *others = torch.autograd.grad(slidewin.depthwise_conv(*plain, **padded.options), plain, dy)
    for again in (False, True):
        found = torch.autograd.grad(y, ours, dy, retain_graph=True, create_graph=again)
        torch.testing.assert_close(found, (to_tensor(padded.folded(dx.numpy())).float(), *others), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("mode", "theirs"), [("reflect", "reflect"), ("edge", "replicate"), ("wrap", "circular")])
def test_in_a_graph_as_in_pytorch(mode, theirs):
    x, weight = torch.randn(2, 3, 9, 8, requires_grad=True), torch.randn(3, 1, 3, 3, requires_grad=True)

    def ours(x):
        y = slidewin.max_pool(slidewin.depthwise_conv(x, weight, padding=1, pad_mode=mode), 3, 1, 1, pad_mode=mode)
        return slidewin.sum_pool(y, 2, dtype=torch.float64, skipna=True)

    y = F.max_pool2d(F.pad(F.conv2d(F.pad(x, [1] * 4, theirs), weight, groups=3), [1] * 4, theirs), 3, 1)
    expected = F.avg_pool2d(y.double(), 2, divisor_override=1)
    found = torch.compile(ours, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (x, weight)) for each in (found, expected)))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "int64"])
@pytest.mark.parametrize("counts_padding", [False, True])
def test_long_windows(dtype, counts_padding):
    rng = geometry.generator("long", dtype)
    x = geometry.values(rng, (230, 250, 3), dtype) // (2**20 if dtype == "int64" else 1)
    y = slidewin.avg_pool(x, (201, 101), 1, (100, 50), count_include_pad=counts_padding, channel_axis=-1)

    def sums(values):
        table = np.pad(values, ((101, 100), (51, 50), (0, 0))).cumsum(0).cumsum(1)
        return table[201:, 101:] - table[:-201, 101:] - table[201:, :-101] + table[:-201, :-101]

    means = sums(x.astype(np.int64)) / (201 * 101 if counts_padding else sums(np.ones(x.shape, np.int64)))
    np.testing.assert_allclose(y, means if dtype == "float32" else np.rint(means), rtol=1e-6, atol=1e-6)


def test_a_huge_value_reaches_only_its_windows():
    x = np.ones((300, 300), np.float32)
    x[100, 100] = 1e30
    y = slidewin.avg_pool(x, 51, 1, 25, pad_mode="edge")
    y[75:126, 75:126] = 1
    assert (y == 1).all()


@pytest.mark.parametrize(
    ("dtype", "result"), [("bool", "float32"), ("uint8", "float64"), ("float32", "float64"), ("int16", "uint8")]
)
@pytest.mark.parametrize("size", [(1, 1), (7, 5)])
def test_the_type_of_an_adaptive_average(dtype, result, size):
    x = geometry.values(geometry.generator(dtype), (2, 300, 310), dtype)
    options = {"output_size": size, "axes": (1, 2), "dtype": result}
    Pooled("avg_pool", x, options).check(slidewin.adaptive_avg_pool(x, **options))


@pytest.mark.parametrize("name", POOLS[:4])
def test_skipping_over_one_large_box(name):
    options = {"kernel_size": (400, 410), "axes": (0, 1), "skipna": True}
    x = np.where(geometry.generator().random((400, 410)) < 0.3, nan, np.arange(410, dtype=np.float32))
    Pooled(name, x, options).check(getattr(slidewin, name)(x, **options))


@pytest.mark.parametrize("options", [{}, {"stride": 1, "padding": 1, "pad_mode": "edge"}])
def test_any_nan_stays_one_in_bfloat16(options):
    x = np.full(40, 0x7FFFFFFF, np.uint32).view(np.float32)
    for function in (slidewin.sum_pool, slidewin.avg_pool):
        assert np.isnan(function(x, 2, dtype="bfloat16", **options).astype(np.float32)).all()


@pytest.mark.parametrize("dtype", [np.float64, np.dtype("float64"), "float64", "f8", float, torch.float64])
def test_ways_to_name_a_type(dtype):
    assert slidewin.sum_pool(np.uint8([1, 2]), 2, dtype=dtype).dtype == np.float64


def test_axes_that_do_nothing(any_pieces):
    x = geometry.values(geometry.generator(), (2, 6, 3, 8, 5), "float32")
    options = {"kernel_size": (1, 2, 1, 3, 1), "stride": (1, 2, 1, 2, 1), "axes": (0, 1, 2, 3, 4)}
    options |= {"padding": (0, 0, 0, 1, 0), "dilation": (1,) * 5}
    for more in ({}, {"pad_mode": "wrap"}):
        Pooled("avg_pool", x, options | more).check(slidewin.avg_pool(x, **options, **more))
        expected, tensor = Pooled("max_pool", x, options | more), to_tensor(x).requires_grad_()
        y, indices = slidewin.max_pool(tensor, **options, **more, return_indices=True)
        expected.check(y, indices)
        y.sum().backward()
        accuracy.assert_exact(tensor.grad, expected.gradient(np.ones(y.shape)))
    assert slidewin.adaptive_avg_pool(x, (None, 2, None, 3, None)).shape == (2, 2, 3, 3, 5)
    assert slidewin.avg_pool(x[:0], (1, 2, 1, 2, 1)).shape == (0, 3, 3, 4, 5)


VIEWS = {
    "bgr": lambda x: x[..., 2::-1],
    "rgb of rgba": lambda x: x[..., :3],
    "mirrored": lambda x: x[:, ::-1],
    "one colour": lambda x: x[..., 1:2],
    "every other": lambda x: x[::2, ::2],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_views_of_images(view, dtype):
    image = VIEWS[view](geometry.values(geometry.generator(view), (150, 141, 4), dtype))
    for at_end, stride in enumerate((1, 2)):
        options = {"kernel_size": (3, 3), "stride": stride, "padding": 1, "axes": (0, 1)}
        accuracy.check_pool("max_pool", image, options, slidewin.max_pool(Fence(at_end).array(image), **options))


@pytest.mark.parametrize("size", [2, 16])
def test_the_gradient_of_max_over_a_view(size):
    x = torch.randn(4, 4, 64, 128, requires_grad=True)
    ours, theirs = slidewin.max_pool(x[..., ::2], size), F.max_pool2d(x[..., ::2], size)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (ours, theirs)))


def test_a_vast_view_under_one_window_is_not_gathered():
    op = pool_op("adaptive_avg_pool", (9000, 9000, 3), "float32", {"output_size": (1, 1), "axes": (0, 1)})
    program = lower(op, [Layout("float32", (9000, 9000, 3), (144_000, 16, 4))], [op.results()[0].layout()])
    assert sum(form.nbytes for form in program.temporaries) < 1 << 21


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding", [(4, 0), (0, 4), (13, 13)])
@pytest.mark.parametrize("length", [1, 12])
def test_dask_blocks_that_are_shorter_than_the_padding(mode, padding, length):
    x = np.arange(1.0, 1 + length)
    options = {"kernel_size": (5,), "stride": (1,), "padding": (padding,), "dilation": (1,), "axes": (0,)}
    options["pad_mode"] = mode
    Pooled("avg_pool", x, options).check(slidewin.avg_pool(da.from_array(x, 3), **options).compute())


@pytest.mark.slow
def test_one_dynamic_graph_serves_every_size():
    counter, weight = CompileCounterWithBackend("aot_eager"), torch.randn(3, 1, 3, 3)

    def function(x):
        y = slidewin.depthwise_conv(x, weight, padding=1, pad_mode="wrap")
        return slidewin.avg_pool(y, 5, 1, 2, pad_mode="reflect")

    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for shape in [(2, 3, 11, 12), (2, 3, 17, 9)]:
        x = torch.randn(shape, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (compiled, function)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("options", [{"stride": 1}, {"stride": 2}, {"stride": 1, "skipna": True}])
def test_no_padded_copy_is_made(options):
    x = np.ones((3000, 3000), np.float32)
    out = slidewin.avg_pool(x, 5, padding=2, pad_mode="reflect", **options)
    slidewin.release_memory()
    tracemalloc.start()
    slidewin.avg_pool(x, 5, padding=2, pad_mode="reflect", out=out, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < peak < x.nbytes / 4
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("dtype", "options", "error", "message"),
    [
        ("f4", {"pad_mode": "mirror"}, ValueError, "pad_mode='mirror' is not None or one of"),
        ("f4", {"pad_value": 1}, ValueError, "needs pad_mode='constant'"),
        ("f4", {"pad_mode": "constant", "pad_value": "1"}, TypeError, "must be a number"),
        ("u1", {"pad_mode": "constant", "pad_value": 256}, ValueError, "out of the range of uint8"),
        ("u1", {"pad_mode": "constant", "pad_value": nan}, ValueError, "out of the range of uint8"),
        ("f4", {"pad_mode": "constant", "pad_value": 10**400}, ValueError, "out of the range of float32"),
        ("f4", {"dtype": torch.complex64}, TypeError, "dtype='complex64' cannot"),
        ("f4", {"min_count": 2}, ValueError, "needs skipna=True"),
        ("f4", {"skipna": True, "min_count": -1}, ValueError, "at least 0"),
        ("f4", {"skipna": "yes"}, TypeError, "True or False"),
        ("u1", {"skipna": True, "min_count": 3}, ValueError, "cannot be NaN"),
        ("f4", {"dtype": "int32"}, TypeError, "dtype='int32' cannot be the result's"),
        ("u1", {"dtype": complex}, TypeError, "complex128"),
        ("?", {}, TypeError, "x has dtype bool"),
    ],
)
def test_bad_options(dtype, options, error, message):
    with pytest.raises(error, match=message):
        slidewin.avg_pool(np.ones(5, dtype), 3, padding=1, **options)
