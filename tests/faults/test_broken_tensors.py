"""A tensor that is not what it was, or what it claims to be, never reaches a kernel."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import slidewin
import slidewin.torch
from torch_layer.calls import CALLS


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = torch.nn.Parameter(torch.ones(8, 1, 3, 3)), torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        return slidewin.depthwise_conv(x, self.weight, self.bias)


@pytest.mark.parametrize("convert", [Layer.double, Layer.half])
def test_a_module_that_is_converted_before_backward(convert):
    layer, x = Layer(), torch.ones(2, 8, 9, 9, requires_grad=True)
    layer(x).sum().backward()
    y = layer(x)
    convert(layer)
    with pytest.raises(RuntimeError, match="dtype"):
        y.sum().backward()


@pytest.mark.parametrize("name", ["max", "indices", "l2", "linf", "adaptive_max", "unpool", "conv"])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "unpack",
    [
        lambda saved: saved.half(),
        lambda saved: saved[:1],
        lambda saved: saved.flatten(),
        lambda saved: saved.to("meta"),
    ],
    ids=["dtype", "smaller", "flat", "device"],
)
def test_a_hook_that_returns_another_tensor(name, unpack, create_graph):
    inputs = CALLS[name].inputs()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, unpack):
        y = CALLS[name].ours(*inputs)
    with pytest.raises(RuntimeError, match="operand"):
        torch.autograd.grad(y.sum(), inputs, create_graph=create_graph)


def test_a_hook_may_change_the_strides():
    call, inputs = CALLS["conv"], CALLS["conv"].inputs()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: torch.stack([saved] * 2, -1), lambda both: both[..., 1]
    ):
        y = call.ours(*inputs)
    expected = torch.autograd.grad(call.theirs(*inputs).sum(), inputs)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), inputs), expected)


def at_an_offset(*shape):
    return torch.ones(2, *shape)[1]


ROUTES = {
    "program": (nullcontext, slidewin.depthwise_conv),
    "operator": (lambda: FlopCounterMode(display=False), slidewin.depthwise_conv),
    "standard": (nullcontext, torch.func.vmap(slidewin.depthwise_conv, (0, None, None))),
    "negated": (nullcontext, lambda *operands: slidewin.depthwise_conv(*map(torch._neg_view, operands))),
    "autocast": (lambda: torch.autocast("cpu"), slidewin.depthwise_conv),
    "drop-in": (lambda: slidewin.torch.enabled(force=True), lambda *operands: F.conv2d(*operands, groups=8)),
}


@pytest.mark.parametrize(("setting", "convolve"), ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("shrunk", range(3))
@pytest.mark.parametrize("left", [0, -1])
def test_a_storage_that_is_too_small(setting, convolve, shrunk, left):
    operands = at_an_offset(2, 8, 9, 9), at_an_offset(8, 1, 3, 3), at_an_offset(8)
    with setting():
        convolve(*operands)
    storage = operands[shrunk].untyped_storage()
    storage.resize_(left and storage.nbytes() + left)
    with setting(), pytest.raises(RuntimeError, match="storage"):
        convolve(*operands)


class Tagged(torch.Tensor):
    pass


def test_a_storage_that_is_too_small_for_a_subclass():
    x, out = torch.ones(2, 8, 8, 8), at_an_offset(2, 8, 4, 4).as_subclass(Tagged)
    out.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="storage"):
        slidewin.max_pool(x, 2, out=out)
    with pytest.raises(ValueError, match="storage"):
        slidewin.max_pool(out, 2)


def test_a_storage_that_is_too_small_for_out_or_shrinks_once_saved():
    x, weight, out = torch.ones(2, 8, 9, 9), at_an_offset(8, 1, 3, 3), at_an_offset(2, 8, 7, 7)
    slidewin.depthwise_conv(x, weight, out=out).untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="storage"):
        slidewin.depthwise_conv(x, weight, out=out)
    y = slidewin.depthwise_conv(x.requires_grad_(), weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        y.sum().backward()
