"""The public functions, with autograd, on the CUDA back end."""

import sys

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton", reason="the CUDA kernels need Triton")

import torch

import accuracy
import geometry
import reference
import slidewin
from slidewin import _cuda as cuda
from slidewin._arrays.tensors.devices import backend_for

pytestmark = pytest.mark.triton
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def leaf(place, monkeypatch):
    """Makes tensors that need gradients, and that reach the CUDA back end even from the CPU."""
    for name, module in list(sys.modules.items()):
        if name.startswith("slidewin.") and vars(module).get("backend_for") is backend_for:
            monkeypatch.setattr(module, "backend_for", lambda tensor: cuda)
    return lambda *shape: place(geometry.coarse_values(geometry.generator(shape), shape, "float32")).requires_grad_()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("max_pool", dict(kernel_size=(3, 3), stride=2, padding=1)),
        ("avg_pool", dict(kernel_size=(2, 3), padding=1, count_include_pad=False)),
        ("lp_pool", dict(kernel_size=(2, 2), p=3)),
        ("adaptive_max_pool", dict(output_size=(2, 3))),
    ],
)
def test_pools(leaf, name, options):
    x = leaf(1, 2, 5, 8)
    y = getattr(slidewin, name)(x, **options)
    y.sum().backward()
    accuracy.check_pool(name, x, options, y)
    accuracy.check_pool_backward(name, x, options, torch.ones_like(y), x.grad)


def test_unpool_of_a_pool(leaf):
    x = leaf(2, 8)
    y, indices = slidewin.max_pool(x, (2,), stride=1, return_indices=True)
    restored = slidewin.max_unpool(y, indices, (8,))
    restored.sum().backward()
    y, indices = geometry.to_array(y), geometry.to_array(indices)
    accuracy.assert_exact(restored, reference.unpool(y, indices, (8,)))
    accuracy.assert_exact(x.grad, reference.unpool(y * 0 + 1, indices, (8,)))


def test_depthwise_conv(leaf):
    x, weight, bias = leaf(1, 2, 4, 8), leaf(2, 1, 3, 3), leaf(2)
    options = dict(padding=1, activation="relu")
    y = slidewin.depthwise_conv(x, weight, bias, **options)
    y.sum().backward()
    accuracy.check_conv(x, weight, bias, options, y)
    accuracy.check_conv_backward(x, weight, bias, options, torch.ones_like(y), x.grad, weight.grad, bias.grad)


@needs_gpu
def test_a_graph_captures_a_call():
    x, weight = torch.randn(4, 8, 32, 32, device="cuda"), torch.randn(8, 1, 3, 3, device="cuda")

    def layer():
        return slidewin.max_pool(slidewin.depthwise_conv(x, weight), 2)

    layer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer()
    x.normal_()
    graph.replay()
    accuracy.assert_same_bits(y, layer())
