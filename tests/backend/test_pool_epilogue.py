"""Pointwise work that joins the pool before it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slidewin._cpu.network import Lowered
from slidewin._ops.pool import Pool
from slidewin._runtime.machine import host_target

POOLS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1),
    "avg": lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    "max boxes": lambda x: F.adaptive_max_pool2d(x, (3, 4)),
    "avg boxes": lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
}
each_pool = pytest.mark.parametrize("name", POOLS)
each_average = pytest.mark.parametrize("name", ["avg", "avg boxes"])
each_layout = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])


def image(*shape, last=False, dtype=torch.float32):
    x = torch.randn(shape).to(dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x


def kernels_of(backend):
    """Those of the last network, without any that watches another."""
    plans = [plan.kernel.source for plan, _ in Lowered(backend.networks[-1], host_target()).program.launches]
    return [(plan.schedule if plan.generator.__name__ == "watch" else plan).generator.__name__ for plan in plans]


def check(backend, model, *inputs, compiled=None):
    """Compares each element with float64, and returns the result. The pool must be the only step that computes."""
    with torch.no_grad():
        actual = (compiled or backend.compile(model, dynamic=False))(*inputs)
        expected = model(*[each.double() for each in inputs])
    backend.assert_kernels_ran()
    assert [type(step.op) for step in backend.networks[-1].steps if not step.op.is_copy] == [Pool]
    eps = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), expected.double(), rtol=8 * eps, atol=32 * eps, equal_nan=True)
    return actual


def with_everything(pool, x, last):
    """Returns a model with a scale, a shift, a residual and an activation, and its inputs."""
    per_channel = x.shape[1], *[1] * (x.ndim - 2)
    scale, shift = torch.randn(2, *per_channel).to(x.dtype).unbind()
    residual = image(*pool(x.float()).shape, last=last, dtype=x.dtype)
    return lambda x, a, b, c: (pool(x) * a + b + c).relu(), x, scale.clone(), shift.clone(), residual


@pytest.mark.slow
@each_pool
@each_layout
def test_sizes_around_a_vector(name, last, backend):
    for size in (15, 32, 33):
        shape = (2, size, 10, 13) if last else (2, 3, size - 4, 2 * size - 1)
        check(backend, *with_everything(POOLS[name], image(*shape, last=last), last))
        assert kernels_of(backend) == ["box_pool" if "boxes" in name else "pool"] + ["mend"] * ("avg" in name)


@each_pool
@pytest.mark.parametrize(("dtype", "last"), [(torch.float16, False), (torch.bfloat16, True), (torch.float64, True)])
def test_other_floats(name, dtype, last, backend):
    check(backend, *with_everything(POOLS[name], image(2, 35 if last else 3, 11, 37, last=last, dtype=dtype), last))


@each_layout
@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (lambda x: F.avg_pool1d(x, 3, 1, 1), (2, 5, 301)),
        (lambda x: F.max_pool1d(x, 2), (2, 17, 90)),
        (lambda x: F.avg_pool3d(x, 2), (2, 9, 4, 6, 35)),
        (lambda x: F.max_pool3d(x, 3, 1, 1), (1, 18, 4, 5, 31)),
        (lambda x: F.adaptive_avg_pool2d(x, 3), (1, 1, 130, 140)),
    ],
)
def test_other_ranks_and_windows(pool, shape, last, backend):
    check(backend, *with_everything(pool, image(*shape, last=last), last))


@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (lambda x: F.avg_pool2d(x, 3, 1, 1), (2, 32, 5, 2)),
        (lambda x: F.avg_pool2d(x, 9, 1, 4), (1, 2, 20, 100)),
        (lambda x: F.adaptive_max_pool2d(x, 1), (1, 2, 300, 300)),
    ],
    ids=["transposed", "filter", "long"],
)
def test_a_rare_route_goes_through_a_temporary(pool, shape, backend):
    check(backend, *with_everything(pool, image(*shape), last=False))
    assert kernels_of(backend)[-1] == "pointwise"


@each_layout
def test_a_metaformer_subtracts_the_input(last, backend):
    check(backend, lambda x: POOLS["avg"](x) - x, image(2, 24, 14, 14, last=last))
    assert kernels_of(backend) == ["pool", "mend"]


@each_pool
@pytest.mark.parametrize(("source", "result"), [(torch.float16, torch.float32), (torch.float32, torch.bfloat16)])
def test_the_result_may_have_another_dtype(name, source, result, backend):
    x = image(2, 3, 11, 37, dtype=source)
    x[0, 0, 4, 4] = math.nan
    backend.check(lambda x: POOLS[name](x).relu().to(result), x, scale=100 if source == torch.float16 else 1)
    assert [type(step.op) for step in backend.steps] == [Pool]


@each_pool
@each_layout
def test_nans_and_infinities_go_through_the_formula(name, last, backend):
    x = image(2, 19, 11, 31, last=last)
    x[0, 1, 2, 3], x[0, 5, 9, 30], x[1, 18, 0, 0] = math.nan, math.inf, -math.inf

    def model(x):
        y = POOLS[name](x)
        return torch.where(y < 9, y.relu(), 7.0)

    assert check(backend, model, x).isfinite().all()


@each_average
@each_layout
def test_an_activation_hides_no_overflow_and_other_results_keep_their_bits(name, last, backend):
    def model(x, scale):
        return F.hardtanh(POOLS[name](x) * scale, -5, 5)

    x, scale = image(2, 19, 11, 31, last=last), torch.ones(19, 1, 1)
    scale[[3, 18]] = 2e-38
    compiled = backend.compile(model, dynamic=False)
    x[0, 7, 5, 5:7] = torch.tensor([1e3, -1e3])  # a careful sum would have other bits here
    with torch.no_grad():
        before = compiled(x, scale)
    x[:, 3], x[:, 18] = 2e38, -3e38
    x[1, 3, :, ::3] = -3e38
    with torch.no_grad():
        after = compiled(x, scale)
    torch.testing.assert_close(after[:, [3, 18]], model(x.double(), scale.double())[:, [3, 18]].float())
    assert torch.equal(after[:, 4:18], before[:, 4:18])


def transition(channels):
    pooled = [nn.AvgPool2d(2), nn.BatchNorm2d(channels), nn.ReLU(), nn.MaxPool2d(3, 1, 1), nn.SiLU()]
    return nn.Sequential(nn.Conv2d(3, channels, 1), *pooled, nn.Conv2d(channels, 4, 1))


@pytest.mark.usefixtures("small_turns")
def test_a_densenets_transition_in_a_loop_over_the_batch(backend):
    model = transition(20).eval()
    model[2].running_mean.normal_()
    backend.check(model, image(4, 3, 18, 22), freeze=True)
    assert backend.networks[-1].loops
    assert "pointwise" not in kernels_of(backend)


@each_layout
def test_training(last, backend):
    class Block(nn.Sequential):
        def forward(self, x):
            return super().forward(POOLS["avg"](x) - x)

    backend.check_training(Block(*transition(12)), image(3, 3, 12, 30, last=last))
    assert any(isinstance(step.op, Pool) and step.operands for step in backend.steps)
