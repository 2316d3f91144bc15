"""The pooling kernels against the reference."""

import math
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("triton", reason="the CUDA kernels need Triton")

import torch

import accuracy
import geometry
import reference
from operations import pool_op, unpool_op
from slidewin._cuda import launch, pool_looped
from slidewin._ops.formulas import Formula, P, X, power, sqrt
from slidewin._ops.pool import PoolGradient
from slidewin._ops.reductions import REDUCTIONS, Reduction

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore:All-NaN slice")]


def operation(name, x, options, argmax_kind=None):
    """`argmax_kind` is "index" for the public indices, or "tap" for those that training saves."""
    op = pool_op(name, x.shape, x.dtype.name, options)
    if argmax_kind == "index":
        return replace(op, argmax="int64")
    return op.for_training() if argmax_kind == "tap" else op


@pytest.fixture
def check(run, place, blank):
    """Checks a pool forward, with an argmax of the given kind, and backward where it has a kernel for that."""

    def checked(name, x, options, argmax_kind=None, offset=0, dy_layout=None):
        rng = geometry.generator(name, x.shape)
        op, source, dtype = operation(name, x, options, argmax_kind), place(x, offset), x.dtype.name
        y = blank(op.out_shape, dtype, source)
        argmax = argmax_kind and blank(op.out_shape, op.argmax, source)
        run(op, source, y, argmax)
        accuracy.check_pool(name, x, options, y, argmax if argmax_kind == "index" else None)
        if reference.is_float(x.dtype) and (argmax_kind or op.reduction == "avg"):
            slopes = geometry.values(rng, op.out_shape, dtype)
            if dy_layout:
                dy = place(geometry.arranged(rng, slopes, dy_layout))
            else:
                dy = torch.empty_like(y).copy_(place(slopes))
            dx = blank(x.shape, dtype, source)
            run(PoolGradient(op), dy, argmax, dx)
            accuracy.check_pool_backward(name, x, options, dy, dx)
        return y, argmax

    return checked


@pytest.mark.parametrize("seed", geometry.seeds(12))
@pytest.mark.parametrize("name", geometry.POOL_DTYPES)
def test_random_geometry(check, name, seed):
    rng = geometry.generator("cuda", name, seed)
    shape, options = geometry.pool_case(rng, name, elements=600)
    dtypes = [dtype for dtype in geometry.POOL_DTYPES[name] if "avg" not in name or "int64" not in dtype]
    dtype = geometry.pick(rng, geometry.pick(rng, (dtypes, geometry.FLOATS)))
    x = geometry.pick(rng, (geometry.values, geometry.hard_values))(rng, shape, dtype)
    x = geometry.arranged(rng, x, geometry.pick(rng, ("dense", "dense", *geometry.TENSOR_LAYOUTS)))
    argmax_kind = geometry.pick(rng, (None, "index", "tap")) if "max" in name or "min" in name else None
    dy_layout = geometry.pick(rng, (None, geometry.pick(rng, geometry.TENSOR_LAYOUTS)))
    check(name, x, options, argmax_kind, geometry.pick(rng, (0, 0, 0, 1, 2)), dy_layout)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("name", "shape", "dtype", "options", "argmax_kind"),
    [
        ("max_pool", (2, 8, 10, 16), "float32", dict(kernel_size=(3, 3), stride=2, padding=1), "tap"),
        ("max_pool", (1, 16, 6, 32), "bfloat16", dict(kernel_size=(2, 2)), "index"),
        ("min_pool", (1, 16, 5, 24), "float16", dict(kernel_size=(3, 3), stride=1), "tap"),
        ("max_pool", (1, 32, 4, 32), "uint8", dict(kernel_size=(3, 3), stride=1, padding=1), None),
        ("max_pool", (3, 8, 48), "float32", dict(kernel_size=(3,)), "tap"),
        ("max_pool", (1, 8, 18, 20), "float32", dict(kernel_size=(16, 16), stride=4, padding=2), "tap"),
        ("avg_pool", (1, 8, 3, 4, 8), "float32", dict(kernel_size=(3, 3, 3), stride=1, padding=1), None),
        ("avg_pool", (1, 8, 6, 8), "float16", dict(kernel_size=(3, 3), stride=2, padding=1, ceil_mode=True), None),
        ("adaptive_avg_pool", (3, 16, 7, 7), "bfloat16", dict(output_size=(1, 1)), None),
        ("adaptive_max_pool", (2, 8, 3, 4, 5), "float32", dict(output_size=(1, 1, 1)), "index"),
    ],
)
def test_aligned_layers(check, name, shape, dtype, options, argmax_kind, channels_last):
    """Shapes that allow the widest accesses, which random ones seldom do."""
    x = geometry.hard_values(geometry.generator(name, shape), shape, dtype)
    if channels_last:
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    check(name, x, options, argmax_kind)


@pytest.mark.parametrize("size", [2, 12], ids=["tiled", "looped"])
@pytest.mark.parametrize("name", ["max_pool", "min_pool"])
@pytest.mark.parametrize("dtype", geometry.POOL_DTYPES["max_pool"])
def test_windows_of_padding_and_of_the_worst_value(check, name, dtype, size):
    x = np.zeros((2, 5), geometry.dtype_of(dtype))
    x[...] = reference.pool(name, x, kernel_size=(1,), padding=1)[0, 0]
    x[1, 3] = x[1, 0] == 0
    _, indices = check(name, x, dict(kernel_size=(size,), stride=2, padding=size + 1), "index")
    assert indices[0, 0] == -1


def far_from_padding(name, shape, dtype):
    """Values that lose to the 0 or -1 of a spoilt padding: below them for a maximum, and above for a minimum."""
    rng = geometry.generator(name, dtype)
    if dtype == "bool":
        return rng.random(shape) < (0.05 if name == "max_pool" else 0.95)
    x = rng.integers(40, 60, shape)
    if name == "max_pool":
        x = x - 40 if dtype.startswith("uint") else -x
    return x.astype(geometry.dtype_of(dtype))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("size", [3, 11], ids=["tiled", "looped"])
@pytest.mark.parametrize("name", ["max_pool", "min_pool"])
@pytest.mark.parametrize("dtype", geometry.POOL_DTYPES["max_pool"])
def test_padding_never_wins_in_the_widest_loads(check, dtype, name, size, channels_last):
    """Rows and channels are whole multiples of 16 bytes, so a masked load fills several elements of a register."""
    x = far_from_padding(name, (1, 16, 3, 16), dtype)
    if channels_last:
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    check(name, x, dict(kernel_size=(3, size), stride=1, padding=(1, size // 2)))


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize(
    ("shape", "options", "argmax_kind", "offset"),
    [
        pytest.param((1, 4, 5, 16), dict(kernel_size=(3, 3), padding=1), None, 1, id="tiled, one at a time"),
        pytest.param((1, 4, 5, 16), dict(kernel_size=(3, 3), padding=1), None, 2, id="tiled, in pairs"),
        pytest.param((1, 4, 5, 16), dict(kernel_size=(3, 3), padding=1), "index", 0, id="tiled, with indices"),
        pytest.param((1, 5, 12, 16), dict(kernel_size=(3, 11), padding=1, axes=(1, 2)), "index", 0, id="looped"),
        pytest.param((700, 16), dict(kernel_size=(699,), padding=2, axes=(0,)), None, 0, id="long window"),
    ],
)
def test_the_maximum_of_a_negative_constant(check, dtype, shape, options, argmax_kind, offset):
    y, _ = check("max_pool", np.full(shape, -50, dtype), dict(options, stride=1), argmax_kind, offset)
    assert (y == -50).all()


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [dtype for dtype in geometry.INTEGERS if "64" not in dtype])
def test_integer_averages_over_the_whole_range(check, dtype, channels_last):
    x = geometry.values(geometry.generator(dtype), (1, 16, 3, 16), dtype)
    if channels_last:
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    check("avg_pool", x, dict(kernel_size=(3, 3), stride=1, padding=1))


@pytest.mark.parametrize("size", [3, 40], ids=["tiled", "looped"])
def test_the_first_zero_and_the_last_nan_win(check, size):
    x = np.full((2, 2, size), -1, np.float32)
    x[0, :, 1:] = [-0.0] + [0.0] * (size - 2)
    x[1, :, :-1] = np.nan
    y, indices = check("max_pool", x, dict(kernel_size=(size,), stride=1, padding=((0, 1),)), "index")
    assert y[0].signbit().all()
    assert (indices[1] == size - 2).all()


@pytest.mark.parametrize(
    ("name", "shape", "options", "argmax_kind"),
    [
        ("adaptive_avg_pool", (2, 40000), dict(output_size=(1,)), None),
        ("adaptive_max_pool", (1, 70, 40), dict(output_size=(1, 2)), "index"),
        ("adaptive_max_pool", (50, 9, 4), dict(output_size=(1, 2), axes=(0, 1)), "tap"),
        ("lp_pool", (40, 3, 3), dict(kernel_size=(39, 2, 2), stride=1, padding=1, p=3), None),
    ],
)
def test_long_windows_are_cut_into_pieces(check, run, place, name, shape, options, argmax_kind):
    x = geometry.coarse_values(geometry.generator(name), shape, "float32")
    y, argmax = check(name, x, options, argmax_kind)
    program = run(operation(name, x, options, argmax_kind), place(x), y, argmax)
    assert program.launches[-1].kernel.kernel is pool_looped.merge_pieces_kernel


def test_a_long_average_is_good_to_the_last_places(run, place, monkeypatch):
    monkeypatch.setattr(pool_looped, "ENOUGH_BLOCKS", 1)
    x, y = np.full(200_000, 0.1, np.float32), place(np.zeros(1, np.float32))
    run(operation("adaptive_avg_pool", x, dict(output_size=1)), place(x), y, None)
    assert y.item() == x[0]


@pytest.mark.parametrize("p", [1, 2, 3, 100, 1e300, math.inf])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_norms_neither_overflow_nor_vanish(run, place, p, scale):
    x, y = np.array([-4, 3, 0, 0], np.float32) * np.float32(scale), place(np.ones(2, np.float32))
    run(operation("lp_pool", x, dict(kernel_size=2, p=p)), place(x), y, None)
    exact = np.array([-float(x[0]) * (1 + (float(x[1]) / -float(x[0])) ** p) ** (1 / p), 0])
    accuracy.assert_rounded(y, exact, exact, 2 * accuracy.ELEMENTARY)


@pytest.mark.parametrize("p", [2**20, 1e12, 1e300])
def test_a_steep_norm_of_neighbouring_floats(run, place, p):
    """An approximate quotient of the two can be 1, and a `p` past float32's range times log(1) is NaN."""
    larger = np.linspace(1, 2, 64, dtype=np.float32)
    x, y = np.stack([np.nextafter(larger, np.float32(0)), larger], 1), place(np.zeros((64, 1), np.float32))
    run(operation("lp_pool", x, dict(kernel_size=(2,), p=p)), place(x), y, None)
    exact = larger[:, None] * (1 + (x[:, :1].astype(np.float64) / x[:, 1:]) ** p) ** (1 / p)
    accuracy.assert_rounded(y, exact, exact, 2 * accuracy.ELEMENTARY)


def test_64_bit_offsets(check, monkeypatch):
    monkeypatch.setattr(launch, "NARROW_LIMIT", 0)
    x = geometry.values(geometry.generator("wide"), (2, 3, 9, 8), "float32")
    check("max_pool", x, dict(kernel_size=(3, 3), stride=2, padding=1), "index")
    check("adaptive_avg_pool", x, dict(output_size=(4, 3)))


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_averages_of_64_bit_integers_are_refused(run, place, dtype):
    x = np.ones(4, dtype)
    with pytest.raises(TypeError, match=f"dtype {dtype}.*up to 32 bits"):
        run(operation("avg_pool", x, dict(kernel_size=2)), place(x), place(x[:2]), None)


@pytest.mark.parametrize("dtype", geometry.POOL_DTYPES["max_pool"])
def test_unpool(run, place, blank, dtype):
    rng = geometry.generator("unpool", dtype)
    axes = tuple(rng.permutation(4)[: geometry.between(rng, 1, 4)].tolist())
    sizes = tuple(geometry.between(rng, 1, 4) for _ in axes)
    x = geometry.hard_values(rng, (2, 3, 4, 5), dtype)
    x = geometry.arranged(rng, x, geometry.pick(rng, geometry.TENSOR_LAYOUTS))
    indices = rng.integers(-1, math.prod(sizes), x.shape)
    op = unpool_op(x.shape, dtype, sizes, axes)
    y = blank(op.out_shape, dtype, place(x))
    run(op, place(x), place(indices), y)
    accuracy.assert_exact(y, reference.unpool(x, indices, sizes, axes))


def test_the_unpooling_kernels_skip_an_index_outside_the_plane(run, place):
    """Nothing checks the indices while a graph is captured."""
    x, y = place(np.arange(1, 6, dtype=np.float32)), place(np.full(4, 7, np.float32))
    run(unpool_op((5,), "float32", 4), x, place(np.array([1, -2, 4, 2**32, -(2**63)])), y)
    assert y.tolist() == [0, 1, 0, 0]


def test_unpool_with_64_bit_offsets(run, place, blank, monkeypatch):
    monkeypatch.setattr(launch, "NARROW_LIMIT", 0)
    monkeypatch.setattr("slidewin._cuda.unpooling.NARROW_LIMIT", 0)
    x, indices = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([[3, 3, 0], [-1, 2, 1]])
    y = blank((2, 4), "float32", place(x))
    run(unpool_op(x.shape, "float32", (4,)), place(x), place(indices), y)
    accuracy.assert_exact(y, reference.unpool(x, indices, (4,)))


ADDED_REDUCTIONS = {
    "rms": Reduction("sum", map=X * X, finalize=sqrt(X), divides=True),
    "sum": Reduction("sum"),
    "largest cube": Reduction("max", map=abs(X * X * X), finalize=X * 2),
    "power mean": Reduction("sum", map=power(abs(X), P), finalize=power(X, 1 / P), divides=True, in_float64=True),
}


@pytest.mark.parametrize("name", ADDED_REDUCTIONS)
@pytest.mark.parametrize(
    ("shape", "options"),
    [((2, 5, 8), dict(kernel_size=(3, 3), stride=2, padding=(1, 4))), ((1, 40000), dict(kernel_size=(40000,)))],
    ids=["padded", "in pieces"],
)
def test_an_added_reduction_needs_no_cuda_code(run, place, blank, monkeypatch, name, shape, options):
    monkeypatch.setitem(REDUCTIONS, name, ADDED_REDUCTIONS[name])
    x = geometry.coarse_values(geometry.generator(name), shape, "float32")
    op = replace(operation("avg_pool", x, options), reduction=name, p=3.0)
    y = blank(op.out_shape, "float32", place(x))
    run(op, place(x), y)
    torch.testing.assert_close(y.cpu(), op.standard(torch.from_numpy(x).double())[0].float())


@pytest.mark.parametrize(("name", "message"), [("median", "no reduction 'median'"), ("odd", "uses 'tanh'")])
def test_an_unknown_reduction_or_primitive_is_an_error(run, place, monkeypatch, name, message):
    monkeypatch.setitem(REDUCTIONS, "odd", Reduction("sum", finalize=Formula("tanh", (X,))))
    x = np.ones(4, np.float32)
    with pytest.raises(ValueError, match=message):
        run(replace(operation("avg_pool", x, dict(kernel_size=2)), reduction=name), place(x), place(x[:2]))
