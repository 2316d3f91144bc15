"""What conv and conv_transpose add to `calls.CALLS`: dynamic sizes, autocast, and standard operators."""

import pytest

pytest.importorskip("torch")

import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import accuracy
import geometry
import slidewin
import trials
from torch_layer.calls import CALLS, value_and_gradients

NAMES = ["dense", "grouped", "transposed"]


def down_and_up(x, down, up):
    y = slidewin.conv(x, down, None, 2, "same", groups=2, activation="relu")
    return slidewin.conv_transpose(y, up, None, 2, 1, 1)


def test_one_dynamic_graph_serves_every_size():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(down_and_up, fullgraph=True, dynamic=True, backend=counter)
    for batch, *plane in [(2, 11, 14), (5, 12, 12), (3, 31, 18)]:
        shapes = (batch, 8, *plane), (6, 4, 3, 3), (6, 7, 3, 3)
        inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        assert_close(value_and_gradients(compiled, inputs), value_and_gradients(down_and_up, inputs))
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", NAMES[::2])
def test_autocast_lowers_the_operands(name):
    call = CALLS[name]
    inputs = call.inputs(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        found = value_and_gradients(call.ours, inputs)
        assert call.ours(*call.inputs()).dtype == torch.float64
    expected = value_and_gradients(lambda *inputs: call.ours(*(tensor.bfloat16() for tensor in inputs)), inputs)
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_a_channels_last_input_gives_a_channels_last_result_and_gradient(name):
    call = CALLS[name]
    x, *others = call.inputs()
    inputs = x.contiguous(memory_format=torch.channels_last), *others
    found = value_and_gradients(call.ours, inputs)
    assert all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in found[:2])
    assert_close(found, value_and_gradients(call.theirs, inputs))


@pytest.mark.parametrize("transposed", [False, True], ids=["conv", "conv_transpose"])
@pytest.mark.parametrize("seed", geometry.seeds(20))
def test_standard_operators_match_the_reference(transposed, seed):
    rng = geometry.generator("composed dense", transposed, seed)
    case, dtype = geometry.dense_case(rng, transposed, elements=600), geometry.pick(rng, geometry.FLOATS)
    inputs = [geometry.to_tensor(geometry.coarse_values(rng, shape, dtype)) for shape in geometry.conv_shapes(*case)]
    y, pull_back = func.vjp(lambda *inputs: trials.conv_function(case.options)(*inputs, **case.options), *inputs)
    accuracy.check_conv(*inputs, case.options, y)
    dy = geometry.to_tensor(geometry.coarse_values(rng, y.shape, dtype))
    accuracy.check_conv_backward(*inputs, case.options, dy, *pull_back(dy))
