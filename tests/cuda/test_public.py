"""The public functions, with autograd, on the CUDA back end."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton", reason="the CUDA kernels need Triton")

import torch

import accuracy
import geometry
import reference
import slidewin
from slidewin._arrays.tensors import programs
from slidewin._cuda import support

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("public")]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def leaf(place):
    """Makes tensors that need gradients."""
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


def test_out(leaf):
    x, options = leaf(1, 2, 5, 8).detach(), dict(kernel_size=(3, 3), stride=2, padding=1)
    for _ in range(2):  # the second call finds its program in the cache
        out = x.new_full((1, 2, 3, 8), torch.nan)[..., ::2]
        assert slidewin.max_pool(x, **options, out=out) is out
        accuracy.check_pool("max_pool", x, options, out)


def test_an_empty_batch(leaf, device):
    x, weight, bias = torch.empty(0, 2, 4, 8, device=device, requires_grad=True), leaf(2, 1, 3, 3), leaf(2)
    y, indices = slidewin.max_pool(slidewin.depthwise_conv(x, weight, bias, activation="relu"), 2, return_indices=True)
    restored = slidewin.max_unpool(y, indices, (2, 6))
    restored.sum().backward()
    assert (restored.shape, x.grad.shape) == ((0, 2, 2, 6), x.shape)
    assert not weight.grad.any()
    assert not bias.grad.any()


@pytest.mark.parametrize("index", [-2, 4])
def test_unpool_refuses_an_index_outside_the_plane(device, index):
    x, indices = torch.ones(2, device=device), torch.tensor([0, index], device=device)
    y = x.new_full((4,), 7)
    for out in (None, y):
        with pytest.raises(ValueError, match=f"indices holds {index}"):
            slidewin.max_unpool(x, indices, 4, out=out)
    assert (y == 7).all()


@pytest.mark.parametrize("capturing", [False, True])
def test_values_are_not_read_while_a_graph_is_captured(monkeypatch, capturing):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    op = mock.Mock()
    programs.check_values(op, [mock.Mock(is_cuda=True)])
    assert op.check_values.called != capturing


def test_cuda_needs_no_llvmlite(device):
    script = f"""
import sys
sys.modules["llvmlite"] = None
import pytest, torch, slidewin
if not torch.cuda.is_available():
    sys.path.append({str(Path(__file__).parent)!r})
    from stand_in import StandIn
    StandIn(pytest.MonkeyPatch()).own_all_tensors()
x = torch.arange(4.0, device={device!r}, requires_grad=True)
slidewin.max_pool(x, 2).sum().backward()
print(x.grad.tolist())
"""
    finished = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", script], capture_output=True, text=True
    )
    assert finished.stdout.strip() == "[0.0, 1.0, 0.0, 1.0]", finished.stderr


@pytest.mark.parametrize("missing", ["Triton", "an NVIDIA GPU"])
def test_standard_operators_serve_where_the_kernels_cannot(leaf, monkeypatch, request, missing):
    if missing == "Triton":
        monkeypatch.setattr(support, "find_spec", lambda name: None)
    else:
        monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setitem(sys.modules, "slidewin._cuda.tuning", None)
    support.obstacle.cache_clear()
    request.addfinalizer(support.obstacle.cache_clear)
    x, weight, bias = leaf(1, 2, 4, 8), leaf(2, 1, 3, 3), leaf(2)
    y = slidewin.depthwise_conv(x, weight, bias, padding=1)
    y.sum().backward()
    accuracy.check_conv_backward(x, weight, bias, dict(padding=1), torch.ones_like(y), x.grad, weight.grad, bias.grad)
    for _ in range(3):
        accuracy.check_pool("max_pool", x, dict(kernel_size=(2, 2)), slidewin.max_pool(x, (2, 2)))


def test_options_without_kernels_take_standard_operators_every_time(leaf):
    x = leaf(2, 8).detach()
    for _ in range(3):
        assert torch.equal(slidewin.sum_pool(x, (2,)), x[:, ::2] + x[:, 1::2])


def test_a_repeated_call_is_recognised_only_at_the_same_alignment(leaf, monkeypatch):
    memory = leaf(65).detach()
    aligned, shifted = memory[:64].view(4, 16), memory[1:].view(4, 16)
    for x in (aligned, aligned, aligned, shifted, shifted):
        accuracy.check_pool("max_pool", x, dict(kernel_size=(2,)), slidewin.max_pool(x, (2,)))
    monkeypatch.setattr("slidewin._arrays.tensors.calls.route", mock.Mock(side_effect=AssertionError("looked up")))
    for x in (aligned, shifted):
        accuracy.check_pool("max_pool", x, dict(kernel_size=(2,)), slidewin.max_pool(x, (2,)))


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
