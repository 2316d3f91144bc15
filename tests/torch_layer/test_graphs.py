"""The explicit functions under torch.compile, export and jit.trace."""

import shutil

import pytest

pytest.importorskip("torch")

import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import slidewin
from torch_layer.calls import CALLS, value_and_gradients


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def network(x, weight):
    """Every family, with sizes that depend on the input's."""
    pooled, indices = slidewin.max_pool(x, 3, 2, 1, return_indices=True)
    y = slidewin.depthwise_conv(pooled, weight, padding="same", activation="relu")
    y = slidewin.max_unpool(y, indices, x.shape[2:]) + slidewin.avg_pool(x, x.shape[2:])
    return slidewin.adaptive_max_pool(slidewin.min_pool(y.sin(), [2, 2], ceil_mode=True), (3, 3))


def network_inputs(batch, height, width, memory_format=torch.contiguous_format):
    x = torch.randn(batch, 4, height, width).contiguous(memory_format=memory_format)
    return x.requires_grad_(), torch.randn(4, 1, 3, 3, requires_grad=True)


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_call_compiles_to_one_graph(call):
    compiled = torch.compile(call.ours, fullgraph=True, backend="aot_eager")
    assert_close(value_and_gradients(compiled, call.inputs()), value_and_gradients(call.theirs, call.inputs()))


def test_one_dynamic_graph_serves_every_size():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend=counter)
    for sizes in [(2, 11, 14), (5, 12, 12), (3, 31, 18)]:
        inputs = network_inputs(*sizes)
        assert_close(value_and_gradients(compiled, inputs), value_and_gradients(network, inputs))
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("g++") is None, reason="Inductor needs a C++ compiler")
def test_inductor():
    def block(x, weight):
        return slidewin.max_pool(slidewin.depthwise_conv(x, weight, padding=1), 3, 2, 1)

    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for sizes in [(2, 11, 14), (5, 12, 17)]:
        inputs = network_inputs(*sizes, torch.channels_last)
        assert_close(value_and_gradients(compiled, inputs), value_and_gradients(block, inputs), check_stride=True)


def test_options_may_be_arguments_of_a_dynamic_graph():
    def pool(x, size, p, axis):
        return slidewin.lp_pool(x, size, p=p, axes=axis)

    compiled, x = torch.compile(pool, fullgraph=True, dynamic=True, backend="aot_eager"), torch.randn(9, 12)
    for options in [(2, 3, 0), (3, 1.5, 1), (3, 2.5, 1)]:
        assert_close(compiled(x, *options), pool(x, *options))


def test_out_and_autocast_in_a_graph():
    def convolve(x, weight, out):
        with torch.autocast("cpu", torch.bfloat16):
            return slidewin.depthwise_conv(x, weight, out=out)

    x, weight = (tensor.detach() for tensor in network_inputs(2, 6, 6))
    out = torch.zeros(2, 4, 4, 4, dtype=torch.bfloat16)
    assert torch.compile(convolve, fullgraph=True, backend="aot_eager")(x, weight, out) is out
    assert_close(out, slidewin.depthwise_conv(x.bfloat16(), weight.bfloat16()))


class Network(torch.nn.Module):
    forward = staticmethod(network)


def test_export_holds_standard_operators_and_keeps_gradients():
    batch = torch.export.Dim("batch", max=1024)
    program = torch.export.export(Network(), network_inputs(2, 9, 10), dynamic_shapes=({0: batch}, None))
    assert not [node for node in program.graph.nodes if "slidewin" in str(node.target)]
    inputs = network_inputs(5, 9, 10)
    assert_close(value_and_gradients(program.module(), inputs), value_and_gradients(network, inputs))


needs_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace")


@needs_trace
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_a_trace_follows_new_values_and_batch_sizes():
    traced, inputs = torch.jit.trace(network, network_inputs(2, 9, 10), check_trace=False), network_inputs(3, 9, 10)
    assert_close(traced(*inputs), network(*inputs))


@needs_trace
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize(
    "call",
    [
        lambda x: slidewin.max_pool(x, 3, 2, 1),
        lambda x: slidewin.adaptive_avg_pool(x, (3, 4)),
        lambda x: slidewin.avg_pool(x, 3, 1, 1, pad_mode="reflect"),
        lambda x: slidewin.conv(x, torch.ones(3, 2, 3, 3), padding=1),
        lambda x: slidewin.conv_transpose(x, torch.ones(2, 3, 3, 3), stride=2),
    ],
    ids=["max", "adaptive", "border", "conv", "transposed"],
)
def test_a_trace_refuses_a_larger_image_rather_than_crop_it(call):
    traced = torch.jit.trace(call, torch.ones(1, 2, 5, 6), check_trace=False)
    x = torch.arange(180.0).view(3, 2, 5, 6)
    assert_close(traced(x), call(x))
    for shape in (1, 2, 9, 6), (1, 2, 5, 9):
        with pytest.raises(RuntimeError, match="split_with_sizes"):
            traced(torch.ones(shape))
