"""Each operator that has a rule, against eager PyTorch."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SPECIAL = [0, -0.0, 1e-30, -1e-30, 1e-4, -1e-4, 0.5, -1, 3, -3, 6, 19, 21, -21, 88.6, -100, 1e30, math.inf, math.nan]

UNARY = [
    torch.neg, torch.abs, torch.reciprocal, torch.sqrt, torch.rsqrt, torch.exp, torch.expm1, torch.log, torch.log1p,
    torch.erf, torch.tanh, torch.sigmoid, torch.relu, torch.square, functional.relu6, functional.silu, functional.mish,
    functional.hardswish, functional.hardsigmoid, functional.hardtanh, functional.leaky_relu, functional.elu,
    functional.selu, functional.softplus, lambda x: functional.celu(x, 2), lambda x: functional.softplus(x, 2, 10),
    lambda x: x**3, lambda x: x**-2, lambda x: x**0.5, lambda x: 2 - x, lambda x: 2 / x, lambda x: x.clamp(max=2),
    lambda x: x.masked_fill((x > 1) | (x <= -3), -math.inf), lambda x: x * ((x != 3) & ~(x < 0)), lambda x: x >= 0.5,
]  # fmt: skip


def in_layout(x, channels_last):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)])
def test_unary_operators_are_precise_in_every_element(dtype, backend):
    x = torch.cat([torch.tensor(SPECIAL, dtype=dtype), torch.linspace(-12, 12, 301, dtype=dtype)])
    results = backend.compile(lambda x: [function(x) for function in UNARY])(x)
    assert not backend.left
    limits = torch.finfo(dtype)
    for number, (function, actual) in enumerate(zip(UNARY, results, strict=True)):
        expected = function(x.double()).to(function(x).dtype)
        close = {"rtol": 16 * limits.eps, "atol": 4 * limits.tiny * 100} if expected.is_floating_point() else {}
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=f"{number}: {{}}".format, **close)


@pytest.mark.parametrize("dtype", FLOATS)
def test_binary_operators_broadcast_and_keep_nan(dtype, backend):
    def model(a, b, c):
        sums = a + b, torch.add(a, c, alpha=2), torch.sub(b, a, alpha=3), torch.addcmul(a, b, c, value=0.5)
        extremes = torch.maximum(a, b), torch.minimum(b, a), a.clamp(b, c.abs() + 9)
        return *sums, *extremes, torch.addcdiv(a, b, c.abs() + 1), functional.gelu(a, approximate="tanh") * c

    a, b, c = (torch.randn(shape, dtype=dtype) for shape in [(2, 17, 5), (17, 1), ()])
    a[0, 0, 0] = b[3] = math.nan
    backend.check(model, in_layout(a, True), b, c)


@pytest.mark.parametrize("length", [1, 2, 7, 8, 9, 15, 16, 17, 31, 33, 4097, 9000])
def test_a_pointwise_row_of_any_length(length, backend):
    backend.check(
        lambda a, b, c: a * b + c[:, ::2], torch.randn(3, length), torch.randn(3, 1), torch.randn(1, 2 * length)
    )


def test_a_cast_rounds_even_when_fused(backend):
    def model(x):
        return (x * 3).bfloat16().float() * 2, (x * 3).half().double() * 2, x.bfloat16()

    x = torch.randn(40)
    x[0] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    torch.testing.assert_close(backend.compile(model)(x), model(x), rtol=0, atol=0, equal_nan=True)
    assert not backend.left


@pytest.mark.parametrize("dtype", FLOATS)
def test_layer_norms(dtype, backend):
    def model(x, weight, bias):
        one_axis = [functional.layer_norm(x, x.shape[-1:], *each) for each in [(), (weight,), (None, bias)]]
        return *one_axis, functional.layer_norm(x, x.shape[-1:], weight, bias), functional.layer_norm(x, x.shape[1:])

    backend.check(model, *[torch.randn(shape, dtype=dtype) for shape in [(3, 5, 33), 33, 33]])


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_interpolation(mode, channels_last, backend):
    def model(x):
        cases = [{"scale_factor": 2}, {"scale_factor": (1.7, 0.6)}, {"size": (7, 33)}, {"size": 1}]
        cases.append({"scale_factor": 1.3, "recompute_scale_factor": True})
        if mode.startswith("bi"):
            cases += [{"size": (20, 5), "align_corners": True}, {"size": 1, "align_corners": True}]
        return [functional.interpolate(x, mode=mode, **case) + 1 for case in cases]

    backend.check(model, in_layout(torch.randn(2, 17, 7, 11), channels_last))


@pytest.mark.parametrize("channels_last", [False, True])
def test_moves(channels_last, backend):
    def model(x):
        y = x * 2
        shuffles = functional.pixel_shuffle(y, 2), functional.pixel_unshuffle(y, 2), functional.channel_shuffle(y, 3)
        parts = (
            torch.stack(y.unbind(0), 2),
            y.split([5, 7], 1)[1] + 1,
            y[1, :, None].expand(-1, 3, -1, -1).squeeze() + 1,
        )
        return *shuffles, *parts, y.roll((1, -2), (1, 3)), functional.pad(y, (2, -1, -1, 1), value=3), y[0, 0].t() + 1

    backend.check(model, in_layout(torch.randn(2, 12, 4, 6), channels_last))


@pytest.mark.parametrize("channels_last", [False, True])
def test_reductions_and_norms(channels_last, backend):
    norms = nn.GroupNorm(2, 18), nn.InstanceNorm2d(18), nn.BatchNorm2d(18, affine=False).eval(), nn.PReLU(18)

    def model(x):
        means = x.mean((2, 3)), x.mean(1, keepdim=True), x[0].mean(), functional.adaptive_avg_pool2d(x, 1)
        others = x.sum(-1), x.amax((1, 2)), x.amin(0), torch.linalg.vector_norm(x, dim=(2, 3), keepdim=True)
        return *means, *others, *[functional.silu(norm(x)) for norm in norms]

    backend.check(model, in_layout(torch.randn(2, 18, 5, 7), channels_last))


def test_an_adaptive_pool_that_enlarges_is_no_global_average(backend):
    backend.check(nn.Sequential(nn.Conv2d(3, 16, 1), nn.AdaptiveAvgPool2d(3)), torch.randn(1, 3, 2, 2))


@pytest.mark.parametrize(
    ("function", "name", "reason"),
    [
        (lambda y: y.cumsum(1), "cumsum", "no kernel for this operator"),
        (lambda y: y.long(), "to_copy", "a tensor has dtype int64"),
        (lambda y: y**1.7, "pow", "no kernel for the exponent 1.7"),
        (lambda y: (y.double() * 1e300 / 1e300).float(), "mul", "a number is extreme"),
        (lambda y: y[:0] + 1, "add", "a tensor is empty"),
        (lambda y: y.as_strided((3, 3), (2, 1), 5), "as_strided", "it addresses memory directly"),
        (
            lambda y: functional.max_pool2d(y, 2, return_indices=True),
            "max_pool2d",
            "its indices are used",
        ),
    ],
)
def test_what_is_left_to_pytorch_has_a_reason(function, name, reason, backend):
    conv = nn.Conv2d(3, 16, 3)
    backend.check(lambda x: function(conv(x)), torch.randn(1, 3, 8, 8), left=None)
    assert (name, reason) in backend.left
    assert backend.networks


def test_pads_have_eagers_strides(backend):
    def model(x):
        circular, unpadded = functional.pad(x, (1,) * 4, "circular"), functional.pad(x.mT * 2, (0,) * 4)
        return (
            circular.view(2, -1),
            unpadded,
            torch.vmap(lambda y: functional.pad(y, (1,) * 4, "reflect"))(x[None]).sum(),
        )

    backend.check(model, in_layout(torch.randn(2, 4, 5, 6), True), left=None)


def test_a_float64_number_is_rounded_before_it_meets_float32(backend):
    backend.check(lambda x, y: (x - y) == 0, torch.full((4, 8), 0.1), torch.randn(1).double()[0] * 0 + 0.1, left=None)


def test_as_strided_is_no_view_of_the_whole_at_other_sizes(backend):
    def model(x):
        return x.as_strided((4, 8), (8, 1)) * 2

    compiled = backend.check(model, torch.randn(4, 8), left=None, dynamic=True)
    backend.compare(compiled, model, torch.randn(6, 8))


@pytest.mark.parametrize("groups", [1, 16])
def test_the_mean_of_a_convolution_that_is_narrowed(groups, backend):
    conv, x = nn.Conv2d(16, 16, 3, groups=groups).double(), torch.randn(2, 16, 9, 9).double()
    backend.check(lambda x: conv(x).float().mean((2, 3)), in_layout(x, True), freeze=True)
