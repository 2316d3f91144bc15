"""Each operator's gradient, beside eager PyTorch's. Nothing of it may be left to PyTorch."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from slidewin._ops.elementary import Sum

slow = pytest.mark.slow
layouts = pytest.mark.parametrize("last", [pytest.param(False, marks=slow), True], ids=["first", "last"])


class Each(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def image(*shape, last=True):
    x = torch.randn(shape)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x


def drawn(model):
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    return model


def test_activations_with_their_kinks(backend):
    layers = [nn.ReLU(), nn.ReLU6(), nn.Hardsigmoid(), nn.Hardswish(), nn.SiLU(), nn.GELU(), nn.GELU("tanh")]
    layers += [nn.Sigmoid(), nn.Tanh(), nn.LeakyReLU(0.2), nn.ELU(0.7), nn.SELU(), nn.Softplus(2, 5), nn.Mish()]
    x = torch.cat([torch.arange(-7.0, 8), 3 * torch.randn(50)])
    backend.check_training(Each([*layers, nn.PReLU()]), x)


def test_activations_that_keep_only_their_result(backend):
    backend.check_training(lambda x: functional.elu_(x * 2, 0.5) + functional.leaky_relu_(-x) + x.abs(), image(2, 3, 9))


@layouts
def test_convolutions(last, backend, small_turns):
    dense = nn.Conv2d(18, 33, 3, 2, 1), nn.Conv2d(18, 16, 1, 2, bias=False), nn.ConvTranspose2d(18, 6, 3, 2, 1, 1, 2)
    depthwise = nn.Conv2d(18, 18, 3, 2, 1, groups=18), nn.Conv2d(18, 36, 3, dilation=2, groups=18)
    backend.check_training(Each([*dense, *depthwise]), image(3, 18, 8, 9, last=last))


def test_linear_layers_and_slices(backend, small_turns):
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x[:, 1:4]), super().forward(x[:, -1]), super().forward(x[0, :1])

    backend.check_training(Model(17, 33), torch.randn(4, 5, 17))


@layouts
def test_pools(last, backend, small_turns):
    pools = nn.MaxPool2d(3, 2, 1), nn.AdaptiveMaxPool2d(3), nn.AvgPool2d(3, 2, 1, True, False), nn.AdaptiveAvgPool2d(4)
    backend.check_training(Each([*pools, nn.AdaptiveAvgPool2d(1)]), image(3, 17, 7, 10, last=last).round())


@layouts
def test_norms(last, backend, small_turns):
    norms = [nn.BatchNorm2d(18), nn.BatchNorm2d(18, affine=False, track_running_stats=False), nn.BatchNorm2d(18).eval()]
    norms += [
        nn.GroupNorm(3, 18),
        nn.InstanceNorm2d(18, affine=True),
        nn.LayerNorm(7),
        nn.LayerNorm((5, 7), bias=False),
    ]
    backend.check_training(drawn(Each(norms)), image(3, 18, 5, 7, last=last))


@layouts
def test_interpolation_and_repeating_pads(last, backend):
    layers = nn.Upsample(scale_factor=2), nn.Upsample((9, 13), mode="bilinear"), nn.Upsample(8, None, "bicubic", True)
    backend.check_training(
        Each([*layers, nn.ReflectionPad2d(2), nn.ReplicationPad2d((0, 3, 1, 0))]), image(2, 17, 4, 5, last=last)
    )


def test_interpolation_that_reads_each_element_once(backend):
    layers = nn.Upsample(scale_factor=0.5, mode="bilinear"), nn.Upsample(scale_factor=0.25, mode="bicubic")
    backend.check_training(Each(layers), image(2, 3, 8, 16))


def test_an_infinite_gradient_stays_one_through_interpolation(backend):
    x = image(1, 2, 3, 3).requires_grad_()
    y = backend.compile(nn.Upsample(7))(x)
    assert torch.autograd.grad(y, x, torch.full_like(y, math.inf))[0].isposinf().all()


@slow
@pytest.mark.parametrize("modes", [["linear"], ["bilinear", "bicubic"], ["trilinear"]], ids=["1-D", "2-D", "3-D"])
def test_interpolation_with_dynamic_sizes(modes, backend):
    """The gradients of those that skip elements are left to PyTorch."""
    model = Each([nn.Upsample(None, by, mode) for mode in ("nearest", "nearest-exact", *modes) for by in (2, 0.2)])
    compiled, rank = (
        backend.compile(model, dynamic=True),
        1 + modes[0].startswith("bi") + 2 * modes[0].startswith("tri"),
    )
    for x in image(3, 4, *[11] * rank), image(2, 4, *[16] * rank):
        backend.compare_training(compiled, model, model, x)


def test_dropout_draws_in_the_order_of_memory(backend):
    backend.check_training(nn.Dropout(0.4), image(2, 5, 3, 4), left=None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_batch_statistics_survive_a_large_mean(dtype, backend):
    mean = 1e3 if dtype == torch.float32 else 1e11
    norm, x = nn.BatchNorm1d(17, momentum=1).to(dtype), torch.randn(4, 17, 3000, dtype=dtype) + mean
    with torch.no_grad():
        backend.compile(norm)(x)
    torch.testing.assert_close(norm.running_var.double(), (x.double() - mean).var((0, 2)), rtol=1e-6, atol=0)
    assert backend.networks


@pytest.mark.parametrize("dims", [(0,), (2,), (0, 1), (0, 2), (0, 1, 2)], ids=str)
def test_sums_at_every_edge(dims, backend):
    compiled = backend.compile(lambda x, y: (x * y).sum(dims), dynamic=True)
    for shape in [(3, 2, n) for n in (7, 8, 9, 15, 16, 17, 33, 1025, 4097)] + [(1100, 3, 17), (17, 700, 2)]:
        x, y = torch.randn(shape), torch.randn(shape[1:])
        products = x.double() * y.double()
        error = (compiled(x, y) - products.sum(dims)).abs() / products.abs().sum(dims)
        assert error.max() < 1e-6
    assert {type(step.op) for step in backend.steps} == {Sum}


def test_a_nan_reaches_the_statistics_of_its_channel_alone(backend):
    x = image(2, 17, 5, 5)
    x[1, 16, 4, 4] = math.nan
    backend.check_training(nn.BatchNorm2d(17), x)
