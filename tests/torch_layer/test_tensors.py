"""Kinds of tensor, layouts, `out=` and autocast."""

import pytest

pytest.importorskip("torch")

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import slidewin
from torch_layer.calls import CALLS, value_and_gradients

each_family = pytest.mark.parametrize("name", ["max", "avg", "unpool", "conv"])


@each_family
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 0, 2)])
def test_results_and_gradients_keep_the_order_of_axes(name, order):
    x, *others = CALLS[name].inputs()
    x = torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)
    y, dx, *_ = value_and_gradients(CALLS[name].ours, (x, *others))
    assert y.permute(order).is_contiguous()
    assert dx.permute(order).is_contiguous()
    assert_close(y, CALLS[name].theirs(x, *others))


@pytest.mark.parametrize("name", CALLS)
def test_meta_tensors(name):
    call = CALLS[name]
    results = value_and_gradients(call.theirs, call.inputs())
    inputs = [tensor.to("meta") for tensor in call.inputs()]
    y = call.ours(*inputs)
    found = y, *torch.autograd.grad(y.sum(), inputs)
    assert [(tensor.shape, tensor.is_meta) for tensor in found] == [(tensor.shape, True) for tensor in results]


def test_fake_tensors_inside_and_outside_their_mode():
    with FakeTensorMode():
        x = torch.empty(2, 3, 8, 8, requires_grad=True)
        inside = slidewin.max_pool(x, 2)
    outside = slidewin.avg_pool(inside, 2)
    assert (type(outside), outside.shape) == (type(x), (2, 3, 2, 2))
    assert torch.autograd.grad(outside.sum(), x)[0].shape == x.shape
    with pytest.raises(TypeError, match="fake"):
        slidewin.depthwise_conv(torch.ones(2, 3, 8, 8), x.new_empty(3, 1, 3, 3))


@each_family
def test_negated_views(name):
    inputs = [torch._neg_view(tensor) for tensor in CALLS[name].inputs()]
    assert_close(value_and_gradients(CALLS[name].ours, inputs), value_and_gradients(CALLS[name].theirs, inputs))


@each_family
def test_under_a_dispatch_mode(name):
    with FlopCounterMode(display=False):
        found = value_and_gradients(CALLS[name].ours, CALLS[name].inputs())
    assert_close(found, value_and_gradients(CALLS[name].theirs, CALLS[name].inputs()))


def test_a_subclass_comes_back():
    class Image(torch.Tensor):
        pass

    (x,) = CALLS["max"].inputs()
    y, dx = value_and_gradients(CALLS["max"].ours, (x.as_subclass(Image),))
    assert type(y) is Image
    assert_close((y, dx), value_and_gradients(CALLS["max"].theirs, (x,)))


def test_a_wrapper_subclass_sees_standard_operators():
    x = CALLS["max"].inputs()[0].detach()
    y = CALLS["max"].ours(TwoTensor(x, -x))
    assert_close((y.a, y.b), (CALLS["max"].theirs(x), CALLS["max"].theirs(-x)))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (torch.Tensor.to_sparse, "layout"),
        (torch.Tensor.to_sparse_csr, "layout"),
        (lambda x: torch.nested.nested_tensor(list(x)), "nested"),
        (lambda x: torch.quantize_per_tensor(x, 1.0, 0, torch.quint8), "dtype quint8"),
        (lambda x: x.to(torch.complex64), "dtype complex64"),
    ],
)
def test_refused_tensors(convert, message):
    x = convert(torch.ones(4, 4))
    with pytest.raises(TypeError, match=message):
        slidewin.max_pool(x, 2)


def test_operands_must_be_tensors_on_one_device():
    x, weight = torch.ones(1, 2, 4), torch.ones(2, 1, 3)
    with pytest.raises(ValueError, match="weight is on meta, but x is on cpu"):
        slidewin.depthwise_conv(x, weight.to("meta"))
    with pytest.raises(ValueError, match="bias is on meta"):
        slidewin.depthwise_conv(x, weight, torch.ones(2, device="meta"))
    with pytest.raises(TypeError, match="weight must be a tensor"):
        slidewin.depthwise_conv(x, weight.numpy())
    with pytest.raises(TypeError, match="indices must be a tensor"):
        slidewin.max_unpool(torch.ones(2), [0, 1], 4)


def test_unpool_of_nothing_gives_zeros():
    y = slidewin.max_unpool(torch.ones(2, 0), torch.ones(2, 0, dtype=torch.int64), (3,))
    assert_close(y, torch.zeros(2, 3))


@pytest.mark.parametrize("make", [torch.empty, lambda *shape: torch._neg_view(torch.empty(shape))])
def test_out_is_filled_returned_and_its_version_bumped(make):
    x, out = torch.randn(2, 3, 8, 8), make(2, 3, 4, 8)[..., ::2]
    version = out._version
    y, indices = slidewin.max_pool(x, 2, return_indices=True, out=out)
    assert y is out
    assert out._version > version
    assert_close((out, indices), F.max_pool2d(x, 2, return_indices=True))


def test_out_may_overlap_an_input():
    x, weight = torch.randn(2, 3, 9, 9), torch.randn(3, 1, 3, 3)
    expected = F.conv2d(x, weight, padding=1, groups=3)
    assert_close(slidewin.depthwise_conv(x, weight, padding=1, out=x), expected)
    series = torch.randn(100)
    expected = F.max_pool1d(series[None, :60], 3, 1)[0]
    assert_close(slidewin.max_pool(series[:60], 3, 1, out=series[42:]), expected)


def inference_tensor():
    with torch.inference_mode():
        return torch.zeros(2, 2)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (torch.zeros(2, 3), ValueError, r"out has shape \(2, 3\)"),
        (torch.zeros(2, 2).double(), TypeError, "out has dtype"),
        (torch.zeros(2, 2, device="meta"), ValueError, "out is on meta"),
        (torch.zeros(2, 2).numpy(), TypeError, "out must be a tensor"),
        (torch.zeros(2, 2).to_sparse(), TypeError, "dense"),
        (torch.zeros(2).expand(2, 2), ValueError, "share memory"),
        (torch.zeros(2, 2, requires_grad=True), ValueError, "gradient"),
        (inference_tensor(), ValueError, "inference"),
    ],
)
def test_a_bad_out_is_refused(out, error, message):
    with pytest.raises(error, match=message):
        slidewin.max_pool(torch.ones(4, 4), 2, out=out)


def test_out_is_refused_only_while_a_gradient_is_needed():
    x, weight, out = torch.ones(1, 4), torch.ones(1, 1, 3, requires_grad=True), torch.zeros(1, 2)
    with pytest.raises(ValueError, match="gradient"):
        slidewin.depthwise_conv(x, weight, out=out)
    with torch.no_grad():
        assert slidewin.depthwise_conv(x, weight, out=out).tolist() == [[3, 3]]


@pytest.mark.parametrize("indices", [torch.tensor([0, 4]), torch.tensor([0, 2**64 - 1], dtype=torch.uint64)])
def test_a_bad_index_leaves_out_unwritten(indices):
    out = torch.full((4,), 7.0)
    with pytest.raises(ValueError, match="ind"):
        slidewin.max_unpool(torch.ones(2), indices, 4, out=out)
    assert (out == 7).all()


def test_autocast_lowers_a_convolution_and_leaves_pools_alone():
    call = CALLS["conv"]
    inputs = call.inputs(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        found = value_and_gradients(call.ours, inputs)
        assert slidewin.avg_pool(inputs[0], 2).dtype == torch.float32
        assert call.ours(*call.inputs()).dtype == torch.float64
    expected = value_and_gradients(lambda *inputs: call.ours(*(tensor.bfloat16() for tensor in inputs)), inputs)
    assert_close(found, expected, rtol=0, atol=0)


def test_a_large_result_is_an_ordinary_resizable_tensor():
    y = slidewin.max_pool(torch.ones(1100, 1024), 1)
    assert (y == 1).all()
    assert y.resize_(2200, 1024).shape == (2200, 1024)
