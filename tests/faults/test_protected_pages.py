"""No kernel touches memory outside its buffers. If one does, the process dies here of a segmentation fault.

Every buffer, scratch included, lies against a protected page: at its start in one run and at its end in another.
Inputs are write-protected as well. The back end is called directly, since it is handed the argmax and gradients
that the public functions would allocate.
"""

import math
import os
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest

import accuracy
import fresh
import geometry
import pair_trials
import reference
import slidewin
import trials
from fence import Fence
from geometry import between, pick, to_array
from operations import conv_op, pool_op, unpool_op
from slidewin._arrays.tensors import programs
from slidewin._arrays.tensors.kinds import layout_of
from slidewin._core import cache, reuse
from slidewin._cpu.lowering import lower
from slidewin._ops.conv import ConvGradient
from slidewin._ops.pool import PoolGradient
from slidewin._runtime import linker
from slidewin._runtime.threads import own_team

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")

SHAPES_PER_WINDOW = 2


@pytest.fixture(params=[False, True], ids=["start", "end"])
def fence(request, monkeypatch):
    fence = Fence(request.param)
    monkeypatch.setattr(reuse, "new_workspace", fence.scratch)
    monkeypatch.setattr(reuse, "KEPT_WORKSPACE", -1)
    slidewin.release_memory()
    return fence


def sample(rng, shape, dtype, values=geometry.values, layouts=geometry.TENSOR_LAYOUTS):
    return geometry.arranged(rng, values(rng, shape, dtype), pick(rng, ("dense", "dense", pick(rng, layouts))))


def grown(rng, shape, dims):
    """`shape`, then others that are longer in `dims`. They mostly share its kernels, and end at other lanes."""
    yield shape
    for _ in range(SHAPES_PER_WINDOW - 1):
        dim = pick(rng, dims)
        yield tuple(size + between(rng, 1, 9) * (at == dim) for at, size in enumerate(shape))


def run(op, inputs, results):
    """Returns whether a kernel met a bad index."""
    program = lower(op, list(map(layout_of, inputs)), list(map(layout_of, results)))
    return linker.link(program).run(own_team(), [tensor.data_ptr() for tensor in (*inputs, *results)])


def run_pool(fence, rng, name, shape, options, dtype):
    op, x = pool_op(name, shape, dtype, options), fence.tensor(sample(rng, shape, dtype, geometry.hard_values))
    argmax_types = (None, pick(rng, ("int64", op.for_training().argmax))) if op.definition.selects else (None,)
    for argmax_type in argmax_types:
        op = replace(op, argmax=argmax_type)
        y, *argmax = (fence.result(form.shape, form.dtype) for form in op.results())
        run(op, [x], [y, *argmax])
        accuracy.check_pool(name, x, options, y)
    if dtype in geometry.FLOATS and name != "lp_pool":  # whose gradient is composed of the others
        dy, dx = fence.tensor(sample(rng, op.out_shape, dtype)), fence.result(shape, dtype)
        run(PoolGradient(op), [dy, *(fence.tensor(to_array(each)) for each in argmax)], [dx])
        accuracy.check_pool_backward(name, x, options, dy, dx)


def run_conv(fence, rng, shape, weight_shape, options, dtype):
    shapes = geometry.conv_shapes(shape, weight_shape, options)
    operands = [fence.tensor(sample(rng, size, dtype, geometry.coarse_values)) for size in shapes]
    op = conv_op(shape, weight_shape, dtype, options)
    y, dy = fence.result(op.out_shape, dtype), fence.tensor(sample(rng, op.out_shape, dtype))
    gradients = [fence.result(size, dtype) for size in shapes]
    run(op, operands, [y])
    run(ConvGradient(op, True, True, True), [dy, *operands], gradients)
    accuracy.check_conv(*operands, options, y)
    accuracy.check_conv_backward(*operands, options, dy, *gradients)


@pytest.mark.slow
@pytest.mark.parametrize("name", geometry.POOL_DTYPES)
@pytest.mark.parametrize("seed", geometry.seeds(4))
def test_pools(fence, name, seed):
    rng = geometry.generator("fence", name, seed)
    shape, options = geometry.pool_case(rng, name, channels_last=seed % 2 == 1, elements=2000)
    dtype = pick(rng, pick(rng, (geometry.FLOATS, geometry.POOL_DTYPES[name])))
    for size in grown(rng, shape, range(1, len(shape))):
        run_pool(fence, rng, name, size, options, dtype)


@pytest.mark.parametrize("name", ["max_pool", "avg_pool", "adaptive_max_pool"])
@pytest.mark.parametrize("seed", geometry.seeds(2))
def test_gradients_that_are_spread(fence, name, seed, spread_plans):
    rng = geometry.generator("fence", "spread", name, seed)
    shape, axes = geometry.in_layout((2, pick(rng, (3, 19)), 9, 13, 37), seed % 2 == 1 and name != "avg_pool")
    fixed = {"kernel_size": (3, 4, 5), "stride": (2, 3, pick(rng, (1, 6)) if "max" in name else 6), "padding": 1}
    options = ({"output_size": (4, 5, 6)} if "adaptive" in name else fixed) | {"axes": axes}
    dtype = pick(rng, geometry.FLOATS)
    op, x = pool_op(name, shape, dtype, options).for_training(), geometry.to_tensor(geometry.values(rng, shape, dtype))
    _, *argmax = programs.run_program(op, [x])
    dy, dx = fence.tensor(geometry.values(rng, op.out_shape, dtype)), fence.result(shape, dtype)
    run(PoolGradient(op), [dy, *(fence.tensor(to_array(each)) for each in argmax)], [dx])
    accuracy.check_pool_backward(name, x, options, dy, dx)
    assert spread_plans


@pytest.mark.parametrize("seed", geometry.seeds(6))
def test_convolution(fence, seed):
    rng = geometry.generator("fence", seed)
    shape, weight_shape, options = geometry.conv_case(rng, channels_last=seed % 2 == 1, elements=2000)
    end, dtype = len(shape) - seed % 2, pick(rng, geometry.FLOATS)
    for size in grown(rng, shape, range(end - len(weight_shape) + 2, end)):
        run_conv(fence, rng, size, weight_shape, options, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [False, True], ids=["conv", "conv_transpose"])
@pytest.mark.parametrize("seed", geometry.seeds(2))
def test_convolution_of_any_groups(fence, transposed, seed):
    rng = geometry.generator("fence", transposed, seed)
    shape, weight_shape, options = geometry.dense_case(rng, transposed, channels_last=seed % 2 == 1, elements=2000)
    end, dtype = len(shape) - seed % 2, pick(rng, geometry.FLOATS)
    for size in grown(rng, shape, range(end - len(weight_shape) + 2, end)):
        run_conv(fence, rng, size, weight_shape, options, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        (((2, 19, 3, 11), 21, (1, 1)), {}),
        (((1, 3, 1, 1), 2, (1, 1)), {}),
        (((2, 19, 3, 11), 21, (3, 3)), {"padding": 1}),
        (((1, 611, 4, 5), 21, (3, 3)), {"padding": 1, "activation": "relu"}),
        (((1, 5, 70, 91), 7, (3, 3)), {"padding": 1}),
        (((2, 36, 7, 19), 36, (3, 3)), {"padding": 1, "groups": 9}),
        (((2, 3, 32, 48), 40, (16, 16)), {"stride": 16}),
        (((2, 19, 5, 19), 21, (3, 3)), {"stride": 2, "padding": 1, "output_padding": 1}),
        (((2, 19, 5, 19), 19, (4, 4)), {"stride": 2, "padding": 1, "output_padding": 0, "groups": 19}),
        (((2, 48, 5, 7), 80, (1, 1)), {}),
        (((1, 9, 33, 37), 7, (1, 1)), {}),
    ],
    ids=[
        *("pointwise", "tiny", "dense", "deep", "plane", "grouped", "patches", "transposed", "transposed depthwise"),
        *("whole vectors", "long runs"),
    ],
)
def test_convolution_layers(fence, sizes, options, channels_last):
    case = geometry.layer(*sizes, channels_last, **options)
    run_conv(fence, geometry.generator(case), *case, "float32")


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
def test_convolutions_in_pairs(fence, channels_last, pairs):
    for *sizes, options in pair_trials.LAYERS:
        case = geometry.layer(*sizes, channels_last, **options)
        run_conv(fence, geometry.generator(case), *case, "bfloat16")
    assert pair_trials.in_pairs(pairs) == {"correlate", "sum_products"}


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize(
    ("shape", "size", "stride"), [((1, 9, 30, 37), 15, 1), ((1, 3, 150, 203), 3, 2), ((1, 70, 41, 43), 3, 1)], ids=str
)
def test_large_windows_and_several_tasks(fence, channels_last, shape, size, stride):
    rng, weight_shape = geometry.generator(shape), (shape[1], 1, size, size)
    (shape, axes), window = geometry.in_layout(shape, channels_last), {"stride": stride, "padding": size // 2}
    for name in ("max_pool", "avg_pool"):
        run_pool(fence, rng, name, shape, {"kernel_size": size, "axes": axes, **window}, "float32")
    run_conv(fence, rng, shape, weight_shape, {"channel_axis": -1 if channels_last else 1, **window}, "float32")


@pytest.mark.parametrize(("shape", "dtype"), [((3, 37, 7, 7), "float32"), ((1, 17, 3, 2), "bfloat16")], ids=str)
def test_transposed_planes(fence, shape, dtype):
    rng, window = geometry.generator(shape), {"stride": 1, "padding": 1}
    run_pool(fence, rng, "max_pool", shape, {"kernel_size": (3, 3), **window}, dtype)
    run_conv(fence, rng, shape, (shape[1], 1, 3, 3), window, dtype)


@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
def test_blocks_that_meet_a_nan_stay_inside_their_plan(monkeypatch, channels_last):
    """An input this large is prefetched, from a table at the end of the plan."""

    class FencedImage:
        def __init__(self, typecode, data):
            self.words = Fence(at_end=True).array(np.frombuffer(data, np.int64))

        def buffer_info(self):
            return self.words.ctypes.data, len(self.words)

        def __len__(self):
            return len(self.words)

    monkeypatch.setattr(linker, "_as_array", FencedImage)
    monkeypatch.setattr(linker, "_buffer_of", FencedImage.buffer_info)
    cache.clear()
    shape, axes = geometry.in_layout((1, 64, 171, 180), channels_last)
    assert np.isnan(slidewin.max_pool(np.full(shape, np.nan, np.float32), 3, 1, 1, axes=axes)).all()


@pytest.mark.parametrize("seed", geometry.seeds(6))
def test_reversed_arrays(fence, seed):
    rng, name = geometry.generator("reversed", seed), ("max_pool", "avg_pool")[seed % 2]
    shape, options = geometry.pool_case(rng, name, elements=2000)
    x = fence.array(geometry.arranged(rng, geometry.values(rng, shape, "float32"), "reversed"))
    out = geometry.arranged(rng, geometry.poisoned(reference.pool_shape(shape, **options), "float32"), "reversed")
    accuracy.check_pool(name, x, options, getattr(slidewin, name)(x, **options, out=fence.array(out, writable=True)))


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("seed", geometry.seeds(4))
def test_unpooling(fence, dtype, seed):
    rng = geometry.generator("unpool", dtype, seed)
    shape, options = geometry.pool_case(rng, "adaptive_max_pool", elements=2000)
    sizes, axes = tuple(shape[axis] + between(rng, 0, 5) for axis in options["axes"]), options["axes"]
    op = unpool_op(shape, dtype, sizes, axes)
    x, indices = sample(rng, shape, dtype), rng.integers(-1, math.prod(sizes), shape)
    y = fence.result(op.out_shape, dtype)
    assert not run(op, [fence.tensor(x), fence.tensor(indices)], [y])
    accuracy.assert_exact(y, reference.unpool(x, indices, sizes, axes))
    for stray in (-2, math.prod(sizes)):
        assert run(op, [fence.tensor(x), fence.tensor(np.full(shape, stray))], [y])


@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize(
    "stray", [*np.array([-2, 9 * 11, 2**32, -(2**63)]), np.uint8(9), np.int16(300), np.int16(2**15 - 1), np.int16(-2)]
)
def test_an_argmax_outside_the_plane_is_skipped(fence, channels_last, stray):
    """The drop-in hands on indices that a user may have made up, and a saved-tensor hook can change any argmax."""
    shape, axes = geometry.in_layout((2, 9, 9, 11), channels_last)
    op = pool_op("max_pool", shape, "float32", {"kernel_size": 3, "stride": 2, "axes": axes})
    dy, dx = fence.tensor(np.ones(op.out_shape, np.float32)), fence.result(shape, "float32")
    run(PoolGradient(replace(op, argmax=stray.dtype.name)), [dy, fence.tensor(np.full(op.out_shape, stray))], [dx])
    assert not dx.any()


@pytest.fixture
def fenced_results(fence, monkeypatch):
    """Fences what the public functions allocate: results, gradients and saved statistics."""

    def empty(blueprint):
        shape, strides, dtype, _ = blueprint
        flat = fence.result((math.prod(shape),), str(dtype).removeprefix("torch."))
        return flat.as_strided(shape, strides).detach()

    monkeypatch.setattr(programs, "new_tensor", empty)


@pytest.mark.slow
@pytest.mark.usefixtures("fenced_results")
@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize("options", [{}, {"training": True}, {"num_groups": 1}, {"num_groups": 3}], ids=str)
def test_norms(fence, options, channels_last):
    rng, options = geometry.generator("fence", options), {**options, "channel_axis": -1 if channels_last else 1}

    def tensor(array):
        return fence.tensor(array, writable=array.ndim == 1 and "training" in options).detach()

    for shape in [(5, 3), (3, 33), (2, 3, 1), (2, 3, 5), (2, 21, 3), (1, 69, 7, 7), (3, 6, 35), (2, 3, 150, 203)]:
        shape, dtype = geometry.in_layout(shape, channels_last)[0], pick(rng, ("float32", "bfloat16"))
        operands = trials.norm_operands(rng, shape, options, dtype)
        trials.norm_step(operands, options, geometry.values(rng, shape, dtype), tensor=tensor)


@pytest.mark.usefixtures("fenced_results")
@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize(("number", "dtype"), [(2, "float32"), (3, "bfloat16")])
def test_shuffles(fence, number, dtype, channels_last):
    """The gradient of a pixel shuffle is an unshuffle."""
    rng, axis = geometry.generator("fence", number), -1 if channels_last else 1
    for name in ("channel_shuffle", "pixel_shuffle"):
        for channels, width in [(1, 1), (1, 19), (3, 7), (17, 3), (5, 33)]:
            shape = geometry.in_layout((2, channels * number**2, 3, width), channels_last)[0]
            trials.shuffle_backward(rng, name, shape, number, dtype, "dense", fence.tensor, channel_axis=axis)


def overrun():
    """How a child ends that pools one element more than its buffer holds."""
    x = Fence(at_end=True).array(np.zeros(10, np.float32))
    if os.fork() == 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        slidewin.max_pool(np.lib.stride_tricks.as_strided(x, (11,)), 11)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.wait()[1])


def test_the_fence_catches_one_element():
    assert fresh.run(overrun) in (-signal.SIGSEGV, -signal.SIGBUS)
