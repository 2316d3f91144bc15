"""Every kind of convolution has PyTorch's values, dtypes, strides and errors, whichever backend PyTorch would pick."""

from functools import partial
from typing import NamedTuple

import pytest

pytest.importorskip("torch")

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

import geometry
import slidewin.torch
from dropin.on_and_off import assert_same_on_and_off, forms, laid_out, outcome, ran, reasons
from slidewin._runtime.machine import TARGETS
from slidewin.torch import Record
from slidewin.torch._aten import Declined
from slidewin.torch._dropin import conv_rules, thresholds

aten = torch.ops.aten
BOTH = {"convolution", "convolution_backward"}


class Kind(NamedTuple):
    """The choices for the groups, the input channels of each, and the taps along an axis."""

    groups: tuple = (1,)
    channels: tuple = (2, 5, 19)
    taps: tuple = (1, 2, 3, 3)
    transposed: bool = False


KINDS = {
    "dense": Kind(),
    "pointwise": Kind(taps=(1,)),
    "grouped": Kind(groups=(2, 3), channels=(2, 4)),
    "depthwise": Kind(groups=(2, 11), channels=(1,)),
    "one-channel": Kind(channels=(1,)),
    "transposed": Kind(channels=(1, 2, 19), transposed=True),
    "transposed-grouped": Kind(groups=(2, 3), channels=(1, 1, 4), transposed=True),
}


def random_call(rng, kind, rank, dtypes):
    """A function of no arguments, which gives y and some of the gradients. PyTorch refuses some."""
    pick = partial(geometry.pick, rng)

    def each(*choices):
        return [pick(choices) for _ in range(rank)]

    dtype, groups, channels, outputs = pick(dtypes), pick(kind.groups), pick(kind.channels), pick((1, 2, 7))
    kernel, positions = each(*kind.taps), pick((each(1), each(1, 3, 4), each(4, 7), each(4, 7)))
    x = laid_out(rng, (pick((1, 2, 2, 16)), groups * channels, *positions), dtype)
    leading = (groups * channels, outputs) if kind.transposed else (groups * outputs, channels)
    weight, bias = laid_out(rng, (*leading, *kernel), dtype), pick((None, laid_out(rng, (groups * outputs,), dtype)))
    # With more padding than this, some of PyTorch's convolutions crash.
    stride, padding, dilation = each(1, 1, 2), [pick((0, (size - 1) // 2)) for size in kernel], each(1, 1, 1, 2)
    if max(kernel) == 1 and channels < 8 and not kind.transposed:
        stride = [1] * rank  # with AVX2, oneDNN's gradient of the weight would write past a buffer
    output_padding = pick((each(0), each(0, 1))) if kind.transposed else each(0)
    options = stride, padding, dilation, kind.transposed, output_padding, groups
    mask, seed = pick(([True] * 3, [bool(wanted) for wanted in rng.integers(2, size=3)])), int(rng.integers(2**31))

    def call():
        y = aten.convolution(x, weight, bias, *options)
        dy = laid_out(geometry.generator(seed), tuple(y.shape), dtype)
        gradients = aten.convolution_backward(dy, x, weight, [groups * outputs], *options, mask)
        return [y, *(gradient for gradient, wanted in zip(gradients, mask, strict=True) if wanted)]

    return call


@pytest.fixture(params=["default", "one thread", "no mkldnn"])
def each_choice_of_backends(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    request.addfinalizer(partial(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled()))
    if request.param == "one thread":
        torch.set_num_threads(1)
    torch._C._set_mkldnn_enabled(request.param != "no mkldnn")
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_dtypes_strides_and_errors(kind, each_choice_of_backends, idle_kernels):
    rng, dtypes = geometry.generator(kind, each_choice_of_backends), ("float32", "float32", *geometry.FLOATS)
    calls = [random_call(rng, KINDS[kind], rank, dtypes) for _ in geometry.seeds(20) for rank in (1, 2, 2, 3)]
    expectations = [outcome(lambda call=call: forms(call())) for call in calls]
    slidewin.torch.enable(force=True)
    for number, (call, expected) in enumerate(zip(calls, expectations, strict=True)):
        assert outcome(lambda call=call: forms(call())) == expected, number
    taken = [record.count for record in slidewin.torch.report() if record.ran]
    assert len(taken) == len(BOTH) and min(taken) > len(calls) / 3


@pytest.mark.slow
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_values_and_strides(kind, rank):
    rng, wanted, taken = geometry.generator("values", kind, rank), len(geometry.seeds(2)), 0
    while taken < wanted:
        call = random_call(rng, KINDS[kind], rank, ("float32", "float32", "float64"))
        if not isinstance(outcome(call), type):
            assert_same_on_and_off(call)
            taken += ran() == BOTH


@pytest.mark.parametrize("x_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("weight_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("batch", [1, 4])
def test_squeeze_and_excite_is_taken(x_format, weight_format, batch, each_choice_of_backends, idle_kernels):
    """Both formats fit these shapes, and yet the strides of the result decide the format of later layers."""
    x = torch.empty(batch, 24, 1, 1, memory_format=x_format).zero_().requires_grad_()
    layer = torch.nn.Conv2d(24, 8, 1).to(memory_format=weight_format)

    def step():
        y = layer(x)
        return forms([y, *torch.autograd.grad(y.sum(), [x, *layer.parameters()])])

    expected = step()
    slidewin.torch.enable(force=True)
    assert step() == expected
    assert ran() == BOTH


def test_the_layout_follows_whether_nnpack_is_enabled(idle_kernels):
    x, weight = torch.ones(16, 4, 5, 5).to(memory_format=torch.channels_last), torch.ones(4, 4, 3, 3)

    def strides():
        for use_nnpack in (True, False):
            with torch.backends.nnpack.flags(use_nnpack):
                yield F.conv2d(x, weight).stride()

    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        expected = list(strides())
        slidewin.torch.enable(force=True)
        assert list(strides()) == expected


X, WEIGHT = torch.ones(2, 4, 6, 6), torch.ones(4, 2, 3, 3)


def backward(dy, transposed=False, output_padding=0, groups=2):
    return aten.convolution_backward(
        dy, X, WEIGHT, None, [1], [0], [1], transposed, [output_padding], groups, [True] * 3
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.conv2d(X, WEIGHT),
        lambda: F.conv2d(X, WEIGHT, groups=0),
        lambda: F.conv2d(X, WEIGHT[:3], groups=2),
        lambda: F.conv2d(X, WEIGHT, stride=0, groups=2),
        lambda: F.conv2d(X, WEIGHT, torch.ones(4, 1), groups=2),
        lambda: F.conv_transpose2d(X, WEIGHT[:2]),
        lambda: F.conv_transpose2d(X, WEIGHT, groups=3),
        lambda: F.conv_transpose2d(X, WEIGHT, torch.ones(4)),
        lambda: F.conv_transpose2d(X, WEIGHT.double()),
        lambda: F.conv_transpose2d(X, WEIGHT, padding=5),
        lambda: F.conv_transpose2d(X, WEIGHT, padding=-1),
        lambda: F.conv_transpose2d(X, WEIGHT, stride=2, output_padding=2),
        lambda: F.conv_transpose2d(X, WEIGHT, stride=2, output_padding=-1),
        lambda: backward(X),
        lambda: backward(X[0, :, :4, :4]),
        lambda: backward(X[..., :4, :4], output_padding=1),
        lambda: backward(X, transposed=True),
    ],
)
def test_errors_are_pytorchs_own(call):
    with pytest.raises(Exception) as off:
        call()
    slidewin.torch.enable(force=True)
    with pytest.raises(Exception) as on:
        call()
    assert (on.type, str(on.value)) == (off.type, str(off.value))
    assert not ran()


def test_without_force_the_size_and_the_dtype_decide(idle_kernels, pairs):
    x, weight = torch.ones(1, 32, 28, 28), torch.ones(32, 32, 1, 1)
    slidewin.torch.enable()
    for _ in range(2):
        F.conv2d(x, weight)
        F.conv2d(x[..., :1, :1], weight)
        F.conv2d(x.bfloat16(), weight.bfloat16())
        F.conv2d(x.half(), weight.half())
        F.conv2d(x.half(), weight[:, :1].half(), groups=32)
    assert slidewin.torch.report() == [
        Record("convolution", True, "", 6),
        Record("convolution", False, "PyTorch is as fast", 2),
        Record("convolution", False, "too small to gain", 2),
    ]


def test_a_wide_convolution_that_is_mostly_padding_is_passed_on(idle_kernels):
    slidewin.torch.enable()
    weight = torch.ones(64, 64, 3, 3)
    F.conv2d(torch.ones(2, 64, 7, 7), weight, padding=1)
    F.conv2d(torch.ones(2, 64, 3, 3), weight, padding=1)
    F.conv2d(torch.ones(2, 64, 20, 20), weight, padding=12, dilation=12)
    F.conv2d(torch.ones(2, 64, 3, 3), weight[:, :4], padding=1, groups=16)
    assert slidewin.torch.report() == [
        Record("convolution", True, "", 2),
        Record("convolution", False, "PyTorch is as fast", 2),
    ]


def test_a_small_product_of_one_sample_is_passed_on(idle_kernels):
    slidewin.torch.enable()
    weight = torch.ones(512, 320, 1, 1)
    F.conv2d(torch.ones(1, 320, 4, 4), weight)
    F.conv2d(torch.ones(1, 320, 9, 9), weight)
    assert slidewin.torch.report() == [
        Record("convolution", True, "", 1),
        Record("convolution", False, "too small to gain", 1),
    ]


@pytest.mark.parametrize(
    ("target", "filters", "stride", "is_taken"),
    [("avx512", 32, 1, False), ("avx512", 24, 1, True), ("avx2", 32, 1, True), ("avx2", 32, 2, False)],
)
def test_channels_last_filters_that_fill_pytorchs_vectors_are_passed_on(target, filters, stride, is_taken, monkeypatch):
    monkeypatch.setattr(thresholds, "host_target", lambda: TARGETS[target])
    x = torch.ones(1, 32, 60, 60).to(memory_format=torch.channels_last)
    op = conv_rules.convolution(x, torch.ones(filters, 32, 5, 5), None, [stride], [2], [1], False, [0], 1)
    assert (thresholds.reason_to_pass_on_convolution(op) is None) == is_taken


def test_a_transposed_convolution_that_we_would_waste_work_on_is_passed_on(idle_kernels):
    slidewin.torch.enable()
    F.conv_transpose2d(torch.ones(2, 8, 4, 4), torch.ones(8, 8, 3, 3), dilation=64)
    F.conv_transpose2d(torch.ones(2, 4, 8, 8), torch.ones(4, 4, 16, 16), stride=16, dilation=3)
    assert slidewin.torch.report() == [Record("convolution", False, "PyTorch is as fast", 2)]


def test_a_change_of_layout_is_no_reason_to_pass_on_a_dense_convolution(idle_kernels):
    slidewin.torch.enable()
    F.conv2d(torch.ones(1, 3, 64, 64), torch.ones(32, 3, 3, 3).to(memory_format=torch.channels_last), stride=2)
    assert (ran(), reasons()) == ({"convolution"}, set())


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build for CUDA")
@pytest.mark.parametrize(
    ("channels", "weight_shape", "transposed", "groups"),
    [(4, (4, 4, 3, 3), False, 1), (4, (4, 2, 3, 3), False, 2), (1, (1, 1, 3, 3), False, 1), (4, (4, 1, 3, 3), True, 4)],
)
def test_cuda_has_only_depthwise_kernels(channels, weight_shape, transposed, groups):
    with FakeTensorMode():
        x, weight = torch.empty(2, channels, 6, 6, device="cuda"), torch.empty(weight_shape, device="cuda")
    with pytest.raises(Declined, match="not depthwise"):
        conv_rules.convolution(x, weight, None, [1], [0], [1], transposed, [0], groups)
