"""Gradients of the explicit functions."""

import math

import pytest

pytest.importorskip("torch")

import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import slidewin
from torch_layer.calls import CALLS, value_and_gradients

each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def gradient_of_sum(function, x):
    x = torch.as_tensor(x).clone().requires_grad_()
    function(x).sum().backward()
    return x.grad


@each_call
def test_values_and_gradients_match_pytorch(call):
    assert_close(value_and_gradients(call.ours, call.inputs()), value_and_gradients(call.theirs, call.inputs()))


@each_call
def test_first_derivatives_in_both_modes(call):
    assert torch.autograd.gradcheck(
        call.ours, call.inputs(), check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )


@each_call
def test_second_derivatives(call):
    assert torch.autograd.gradgradcheck(call.ours, call.inputs(), check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", ["max", "avg", "adaptive_avg", "unpool", "pixel_shuffle"])
def test_batched_second_derivatives(name):
    assert torch.autograd.gradgradcheck(CALLS[name].ours, CALLS[name].inputs(), check_batched_grad=True, fast_mode=True)


@pytest.mark.parametrize("name", ["max", "indices", "avg", "adaptive_max", "unpool"])
def test_three_derivatives_of_a_pool_need_no_standard_operator(name, monkeypatch):
    def third_derivative(function):
        (x,) = CALLS[name].inputs()
        value = function(x)
        for _ in range(3):
            (value,) = torch.autograd.grad(value.pow(2).sum(), x, create_graph=True)
        return value

    expected = third_derivative(CALLS[name].theirs)
    for helper in ("take", "window_sums"):
        monkeypatch.delattr(f"slidewin._ops.standard.{helper}")
    assert_close(third_derivative(CALLS[name].ours), expected)


@pytest.mark.parametrize("name", ["max", "avg", "l2", "unpool", "conv", "batch_norm", "group_norm", "pixel_shuffle"])
@pytest.mark.parametrize("kind", ["expanded", "channels_last", "negated"])
def test_any_incoming_gradient(name, kind):
    call, inputs = CALLS[name], CALLS[name].inputs()
    y = call.ours(*inputs)
    dense = torch.randn_like(y)
    dy = {
        "expanded": dense[:1, :, :1, :1].expand_as(y),
        "channels_last": dense.contiguous(memory_format=torch.channels_last),
        "negated": torch._neg_view(dense),
    }[kind]
    assert_close(torch.autograd.grad(y, inputs, dy), torch.autograd.grad(call.theirs(*inputs), inputs, dy))


@pytest.mark.parametrize(("kernel", "mark"), [(3, torch.uint8), (16, torch.int16)])
def test_max_pool_saves_a_narrow_mark_per_output_and_not_its_input(kernel, mark):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = slidewin.max_pool(torch.randn(2, 3, 20, 20, requires_grad=True), kernel, 2)
    assert [(tensor.dtype, tensor.shape) for tensor in saved] == [(mark, y.shape)]


def test_ties_and_nan_decide_who_gets_the_gradient():
    assert gradient_of_sum(lambda x: slidewin.max_pool(x, 4), [2.0, 7.0, 7.0, 1.0]).tolist() == [0, 1, 0, 0]
    assert gradient_of_sum(lambda x: slidewin.max_pool(x, 4), [1, math.nan, 9, math.nan]).tolist() == [0, 0, 0, 1]
    assert gradient_of_sum(lambda x: slidewin.max_pool(x, 4), [-math.inf] * 4).tolist() == [1, 0, 0, 0]


def test_a_window_wholly_in_padding_passes_no_gradient():
    assert gradient_of_sum(lambda x: slidewin.max_pool(x, 2, padding=2), [1.0, 2.0]).tolist() == [0, 1]


def test_the_last_duplicate_alone_gets_the_gradient_of_unpool():
    def round_trip(x):
        return slidewin.max_unpool(*slidewin.max_pool(x, 2, 1, return_indices=True), 3)

    assert gradient_of_sum(round_trip, [0.0, 9.0, 0.0]).tolist() == [0, 1, 0]
    indices = torch.tensor([2, -1, 2, 0])
    assert gradient_of_sum(lambda x: slidewin.max_unpool(x, indices, 3), [1.0] * 4).tolist() == [0, 0, 1, 1]


def test_a_bfloat16_gradient_is_summed_in_float32():
    dx = gradient_of_sum(lambda x: slidewin.avg_pool(x, 31, 1), torch.ones(70, 70, dtype=torch.bfloat16))
    assert (dx[30:40, 30:40] == 1).all()


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, math.inf])
def test_lp_gradient_is_zero_for_zeros_and_for_what_no_window_holds(p):
    dx = gradient_of_sum(lambda x: slidewin.lp_pool(x, 2, p=p), [0.0, 0.0, 0.0, -2.0, math.nan])
    assert_close(dx, torch.tensor([0.0, 0.0, 0.0, -1.0, 0.0]))


@pytest.mark.parametrize("needed", range(3))
def test_one_gradient_of_a_convolution(needed):
    call = CALLS["conv"]
    inputs = [tensor.requires_grad_(place == needed) for place, tensor in enumerate(call.inputs())]
    ours, theirs = (torch.autograd.grad(f(*inputs).sum(), inputs[needed]) for f in (call.ours, call.theirs))
    assert_close(ours, theirs)


def test_second_derivative_when_the_weight_is_computed_from_the_input():
    def derivatives(convolve):
        x, _, bias = CALLS["conv"].inputs()
        weight = x[:, :, :3, :2].reshape(4, 1, 3, 2)
        (dx,) = torch.autograd.grad(convolve(x, weight, bias).sum(), x, create_graph=True)
        return dx, torch.autograd.grad(dx.square().sum(), x)

    assert_close(derivatives(CALLS["conv"].ours), derivatives(CALLS["conv"].theirs))


def test_an_empty_batch_has_zero_weight_gradients():
    x, weight, bias = CALLS["conv"].inputs()
    _, dx, dweight, dbias = value_and_gradients(CALLS["conv"].ours, (x[:0], weight, bias))
    assert dx.shape == x[:0].shape
    assert_close((dweight, dbias), (torch.zeros_like(weight), torch.zeros_like(bias)))
    assert value_and_gradients(CALLS["max"].ours, (x[:0],))[1].shape == x[:0].shape


@pytest.mark.parametrize(
    ("function", "shape", "weight_shape"),
    [
        (slidewin.conv, (0, 3, 6, 6), (4, 3, 3, 3)),
        (slidewin.conv_transpose, (0, 3, 6, 6), (3, 2, 3, 3)),
        (slidewin.depthwise_conv, (0, 3, 6, 6), (6, 1, 3, 3)),
        (slidewin.depthwise_conv, (2, 0, 6, 6), (0, 1, 3, 3)),
    ],
)
@pytest.mark.parametrize("channel_axis", [1, -1])
def test_an_empty_convolution_has_zero_second_derivatives(function, shape, weight_shape, channel_axis):
    x, weight = torch.ones(shape).movedim(1, channel_axis).requires_grad_(), torch.ones(weight_shape).requires_grad_()
    y = function(x, weight, channel_axis=channel_axis)
    dx, dweight = torch.autograd.grad(y, (x, weight), torch.ones_like(y), create_graph=True)
    second = torch.autograd.grad(dx.sum() + dweight.sum(), (x, weight))
    assert_close((dx, dweight, *second), (torch.zeros_like(x), torch.zeros_like(weight)) * 2)


def test_changing_a_saved_input_is_an_error():
    x, weight, bias = CALLS["conv"].inputs()
    x = x.clone()
    y = CALLS["conv"].ours(x, weight, bias)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("name", CALLS)
def test_checkpointing_begun_in_an_open_level_of_forward_mode(name):
    """The level has closed when the forward pass is repeated, and both passes must save the same tensors."""
    call, inputs = CALLS[name], CALLS[name].inputs()

    def loss(*inputs):
        return call.ours(*inputs).sin().sum() + (2 * inputs[0]).sin().sum()

    with torch.autograd.forward_ad.dual_level():
        total = checkpoint(loss, *inputs, use_reentrant=False)
    assert_close(torch.autograd.grad(total, inputs), torch.autograd.grad(loss(*inputs), inputs))
