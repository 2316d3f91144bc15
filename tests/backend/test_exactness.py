"""Programs whose results depend on a type, a sign, an order or a tie that a pass could lose."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from slidewin.torch._backend import partition, rules

slow = pytest.mark.slow


class Headed(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.conv, self.head = nn.Conv1d(3, 32, 3), head

    def forward(self, x):
        return self.head(self.conv(x))


def test_arithmetic_in_float64_stays_there(backend):
    x = torch.randn(200, 200)
    compiled = backend.check(lambda x: ((x.double() + 1e8) - 1e8).float(), x)
    assert (compiled(x) - x).abs().max() < 1e-7


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_numpy_number_is_not_rounded_to_16_bits(dtype, backend):
    x, factor = torch.full((4, 40), 0.5, dtype=dtype), np.float64(1e5)
    assert torch.equal(backend.compile(lambda x: x * factor)(x), x * factor)
    backend.assert_kernels_ran()


def test_a_sum_of_masks_is_a_mask(backend):
    x = torch.randn(30, 5)
    compiled = backend.check(lambda x: (x > 0).sum(1, dtype=torch.bool), x, left=["sum"])
    assert compiled(x).view(torch.uint8).max() == 1


def test_the_two_zeros_differ(backend):
    def model(x):
        padded = functional.pad(x, (1, 1), value=-0.0)
        return 1 / (x * 0.0) - 1 / (x * -0.0), 1 / padded

    backend.check(model, torch.rand(4, 40) + 1)
    backend.check(lambda x: 1 / (x * 0.0), torch.ones(4, 40))
    backend.check(lambda x: 1 / (x * -0.0), torch.ones(4, 40))


@pytest.mark.parametrize("length", [1, 15, 67])
def test_any_byte_but_zero_is_true(length, backend):
    def model(x, a, b):
        return x * a, ~a, a & b, a | b, a.float(), torch.cat([x, a]), a.double() + b

    a, b = (torch.tensor([0, 1, 2, 128, 255], dtype=torch.uint8)[torch.randint(5, (9, length))] for _ in range(2))
    x = torch.randn(9, length)
    results = backend.compile(model)(x, a.view(torch.bool), b.view(torch.bool))
    for got, wanted in zip(results, model(x, a != 0, b != 0), strict=True):
        assert torch.equal(got.contiguous().view(torch.uint8), wanted.view(torch.uint8))
    backend.assert_kernels_ran()


@pytest.mark.parametrize("groups", [1, 16])
def test_the_mean_of_a_convolution_does_not_overflow(groups, backend):
    conv = nn.Conv2d(16, 16, 1, groups=groups, bias=False).requires_grad_(False)
    nn.init.dirac_(conv.weight, groups)
    x = torch.full((2, 16, 32, 32), torch.finfo().min).contiguous(memory_format=torch.channels_last)
    x[0, :3], x[1, 5, 7, 7] = 2, 0
    means = backend.compile(lambda x: functional.adaptive_avg_pool2d(conv(x), 1))(x)
    torch.testing.assert_close(means, x.double().mean((2, 3), keepdim=True).float())
    assert [len(step.outputs) for step in backend.steps] == [2]


def test_no_factor_overflows_where_eagers_does_not(backend):
    def model(zeros, huge):
        slopes = torch.ops.aten.gelu_backward(zeros + 1, huge * -1e-23, approximate="tanh")
        return torch.addcmul(zeros, zeros, huge, value=2), slopes.abs() > 1e-30

    backend.check(model, torch.zeros(4, 40), torch.full((4, 40), 3e38))


def test_statistics_are_written_before_they_are_read(backend):
    def model(x):
        y, mean, _ = torch.native_group_norm(x, None, None, 2, 8, 30, 4, 1e-5)
        return mean + 1, y.relu()

    backend.check(model, torch.randn(2, 8, 5, 6))


def test_the_tangent_of_a_group_norm(backend):
    def model(x, tangent):
        return torch.func.jvp(lambda x: functional.group_norm(x, 4).relu(), (x,), (tangent,))

    backend.check(model, *torch.randn(2, 2, 8, 5, 6).clone().unbind(), left=None, dynamic=False)


EXTREMES = {
    "amax": lambda y: functional.gelu(y).amax(2),
    "amin of a view": lambda y: functional.silu(y).mT.amin(1),
    "max": lambda y: functional.gelu(y).max(),
    "infinity norm": lambda y: torch.linalg.vector_norm(functional.gelu(y), torch.inf, 2),
    "median": lambda y: functional.mish(y).median(),
    "checkpoint": lambda y: checkpoint(functional.gelu, y, use_reentrant=False).amax(2),
}


@pytest.mark.parametrize("head", EXTREMES.values(), ids=EXTREMES)
def test_the_gradient_of_an_extreme_finds_it(head, backend, monkeypatch):
    """The small backward pass is left to PyTorch, whose activations round otherwise."""
    monkeypatch.setattr(partition, "LEAST_ELEMENTS", 1 << 14)
    backend.check_training(Headed(head), torch.randn(4, 3, 40), left=None)


def test_the_gradient_of_an_extreme_under_autocast(backend):
    """Ties may fall otherwise than eager's. But the gradients of a row add up to that of its extreme."""
    conv, shift = nn.Conv1d(3, 32, 3), torch.zeros(4, 32, 38, dtype=torch.bfloat16, requires_grad=True)

    def model(x):
        squares = functional.silu(conv(x)) ** 2
        return squares.amax(2) + (functional.silu(conv(x)) + shift).amax(2)

    with torch.autocast("cpu"):
        total = backend.compile(model)(torch.randn(4, 3, 40)).sum()
    dweight, dshift = torch.autograd.grad(total, [conv.weight, shift])
    assert dweight.isfinite().all()
    torch.testing.assert_close(dshift.float().sum(2), torch.ones(4, 32), rtol=0.01, atol=0)
    backend.assert_kernels_ran()


def test_a_result_may_be_changed_before_the_backward_pass(backend):
    def head(y):
        shift = y.mean(2, keepdim=True)
        return functional.silu(functional.silu(y) + shift), shift

    model, x, gradients = Headed(head), torch.randn(4, 3, 40), []
    for run in backend.compile(model), model:
        y, shift = run(x)
        gradients.append(torch.autograd.grad(y.sum() + shift.relu_().sum(), model.parameters()))
    backend.assert_same(*gradients)
    backend.assert_kernels_ran()


@slow
@pytest.mark.parametrize("link", [functional.softplus, lambda y: y.mT.mT], ids=["softplus", "views"])
def test_a_long_chain(link, backend):
    def head(y):
        for _ in range(300):
            y = link(y)
        return y.square()

    backend.check_training(Headed(head), torch.randn(2, 3, 20), left=None)


def test_a_type_error_in_a_rule_is_no_reason_to_decline(backend, monkeypatch):
    monkeypatch.setitem(rules.RULES, torch.ops.aten.relu.default, lambda site: None)
    with pytest.raises(TypeError, match="positional argument"):
        backend.compile(torch.relu)(torch.randn(4, 8))


def test_a_size_may_be_a_factor(backend):
    backend.check(lambda x: torch.add(x, 2.5, alpha=x.shape[0]), torch.randn(4, 8), dynamic=True)


resize = partial(functional.interpolate, scale_factor=1.5, mode="bilinear")


def test_a_dual_tensor_keeps_its_tangent_through_an_interpolation(backend):
    x, tangent = torch.randn(2, 1, 3, 6, 8)
    with forward_ad.dual_level():
        y = backend.compile(lambda x: resize(x) * 2)(forward_ad.make_dual(x.clone(), tangent.clone()))
        backend.assert_same(tuple(forward_ad.unpack_dual(y)), (resize(x) * 2, resize(tangent) * 2))


def tangent_of(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.sin()))).tangent


TRANSFORMS = {
    "forward mode": tangent_of,
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x.sin(),)),
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).square().sum())(x),
    "vmap": lambda function, x: torch.vmap(function, 1)(torch.stack([x, x.sin()], 1)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_an_interpolation_under_a_transform(transform, backend):
    def function(x):
        return functional.interpolate(x, scale_factor=1.04, mode="bilinear") * 2

    backend.check(lambda x: transform(function, x), torch.randn(2, 3, 10, 30), left=None, fullgraph=True, dynamic=False)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("lengths", [(256, 196), (26, 22), (14, 46)])
def test_the_nearest_element_in_float64(mode, lengths, backend):
    x = torch.arange(lengths[0], dtype=torch.float64)[None, None]
    function = partial(functional.interpolate, size=lengths[1], mode=mode)
    assert torch.equal(backend.compile(lambda x: function(x))(x), function(x))


SPELLINGS = {
    "checkpoint": lambda x: checkpoint(functional.interpolate, x, None, 1.04, "bilinear", use_reentrant=False),
    "linear operator": lambda x: torch.ops.aten.upsample_bilinear2d.vec(x, None, False, [1.04, 1.04]),
    "nearest operator": lambda x: torch.ops.aten.upsample_nearest2d.vec(x, None, [1.04, 1.04]),
    "upsample": lambda x: functional.upsample(x, scale_factor=1.04, mode="bilinear"),
    "upsample_nearest": lambda x: functional.upsample_nearest(x, scale_factor=1.04),
    "upsample_bilinear": lambda x: functional.upsample_bilinear(x, scale_factor=1.04),
}


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("function", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_of_an_interpolation(function, backend):
    """At 30 elements it runs on our kernels. At 10, where the length stays, PyTorch's own kernel must."""
    compiled = backend.check_training(function, torch.randn(2, 3, 30, 30), left=None)
    assert {name for name, _ in backend.left} <= {"interpolate_backward"}
    backend.compare_training(compiled, function, function, torch.randn(2, 3, 10, 10))


class Branching(nn.Module):
    """Its threshold is that at which PyTorch would change to another convolution for the second layer."""

    def __init__(self, rank):
        super().__init__()
        conv = getattr(nn, f"Conv{rank}d")
        self.layers = nn.Sequential(conv(3, 80, 3, padding=1), conv(80, 4, 3, padding=1))
        self.pool = getattr(nn, f"MaxPool{rank}d")(2)

    def forward(self, x):
        y = self.layers(x)
        return self.pool(y) if x[0, 0].numel() > 256 else y


@pytest.mark.parametrize("sizes", [[(30, 34), (40, 44), (10, 12)], [(900,), (1000,), (120,)]], ids=["2-D", "1-D"])
def test_a_branch_on_a_size_is_the_models_own(sizes, backend):
    model = Branching(len(sizes[0]))
    compiled = backend.compile(model)
    for size in sizes:
        backend.compare(compiled, model, torch.randn(1, 3, *size))
    backend.assert_kernels_ran()


@pytest.mark.parametrize("rank", [1, pytest.param(2, marks=slow), pytest.param(3, marks=slow)])
def test_a_stream_of_sizes_ends_in_two_graphs(rank, backend):
    conv = getattr(nn, f"Conv{rank}d")
    pool = getattr(nn, f"MaxPool{rank}d")(2, 1)
    model = nn.Sequential(conv(3, 8, 3), conv(8, 32, 1), pool, conv(32, 128, 3), conv(128, 4, 1))
    compiled, lengths = backend.compile(model), [round(total ** (1 / rank)) for total in (400, 1000, 3000, 9000)]
    for length in 8, 9:
        backend.compare(compiled, model, torch.randn(1, 3, *range(length, length + rank)))
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in lengths:
            backend.compare(compiled, model, torch.randn(1, 3, *range(length, length + rank)))
