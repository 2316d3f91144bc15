"""The drop-in beside PyTorch's other machinery."""

import io
import shutil
from contextlib import nullcontext

import pytest

pytest.importorskip("torch")

import torch
from torch import func
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import slidewin.torch
from dropin.on_and_off import FORWARD, TRAINING, Block, assert_same_on_and_off, images, output_and_gradients, ran

CHECKPOINTED = TRAINING - {"max_pool2d", "adaptive_avg_pool2d"}
CHECKPOINTED |= {"max_pool2d_with_indices", "max_pool2d_with_indices_backward"}
"""Under saved-tensor hooks, PyTorch breaks its composite operators up, and we take their parts."""


@pytest.fixture
def model():
    return Block()


@pytest.fixture
def x():
    return images()


def test_autocast(model, x):
    def step():
        with torch.autocast("cpu", torch.bfloat16):
            return output_and_gradients(model, x)

    exact, theirs = output_and_gradients(model, x), step()
    slidewin.torch.enable(force=True)
    for found, expected, truth in zip(step(), theirs, exact, strict=True):
        assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
        assert (found - expected).norm() <= 4 * torch.finfo(torch.bfloat16).eps * truth.norm()  # one for each layer
    assert ran() == TRAINING


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_without_gradients(model, x, mode):
    assert_same_on_and_off(mode()(lambda: model(x)))
    assert ran() == FORWARD


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(model, x, reentrant):
    def step():
        model.zero_grad()
        checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_same_on_and_off(step)
    assert ran() == (TRAINING if reentrant else CHECKPOINTED)


@pytest.mark.parametrize("change", ["on, then off", "off, then on", "a mode round the backward pass"])
@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.adaptive_avg_pool2d(x, 3),
        lambda x: F.adaptive_avg_pool2d(x, 1),
        lambda x: F.adaptive_avg_pool3d(x[None], 3),
        lambda x: F.max_pool1d(x[0], 3),
        lambda x: F.max_pool2d(x, 3, 2),
        lambda x: F.max_pool3d(x[None], 3, 2),
    ],
)
def test_a_checkpoint_that_is_recomputed_another_way(pool, change):
    """It matches saved tensors by position, so both passes must save the same ones."""

    def function(x):
        return pool(x).sum() + (2 * x).sin().sum()

    x = torch.randn(2, 16, 48, 48, requires_grad=True)
    expected = torch.autograd.grad(function(x), x)
    with nullcontext() if change == "off, then on" else slidewin.torch.enabled(force=True):
        y = checkpoint(function, x, use_reentrant=False)
    with nullcontext() if change == "on, then off" else slidewin.torch.enabled(force=True):
        with FlopCounterMode(display=False) if "mode" in change else nullcontext():
            assert_close(torch.autograd.grad(y, x), expected)


def test_gradients_that_are_enabled_inside_inference_mode(x):
    x.requires_grad_()
    with torch.inference_mode(), torch.enable_grad():
        assert_same_on_and_off(lambda: F.max_pool2d(x, 2))
        assert ran() == {"max_pool2d"}
        assert not slidewin.max_pool(x, 2).requires_grad


def test_double_backward(model, x):
    def penalty_gradients():
        (dx,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.norm(), list(model.parameters()))

    assert_same_on_and_off(penalty_gradients)
    assert ran() >= TRAINING


def dual_tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.parametrize(
    "transform",
    [
        dual_tangent,
        lambda model, x: func.jvp(model, (x,), (x.cos(),)),
        lambda model, x: func.vmap(func.grad(lambda image: model(image[None]).sum()))(x),
        lambda model, x: func.jacrev(model)(x),
        lambda model, x: func.functionalize(model)(x),
        lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    ],
    ids=["dual", "jvp", "vmap_of_grad", "jacrev", "functionalize", "batched_backward"],
)
def test_transforms(model, x, transform):
    assert_same_on_and_off(lambda: transform(model, x))
    assert "convolution" in ran()


def test_a_dispatch_mode_sees_pytorchs_operators(model, x):
    def flops():
        with FlopCounterMode(display=False) as counter:
            return output_and_gradients(model, x), counter.get_total_flops()

    assert_same_on_and_off(flops)
    assert "convolution" in ran()


@pytest.mark.parametrize("placeholders", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"])
def test_tensors_without_values(placeholders):
    slidewin.torch.enable(force=True)
    with placeholders():
        assert output_and_gradients(Block(), images())[0].shape == (2, 5)
    assert not ran()


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_before_during_and_after(model, x, dynamic):
    expected = output_and_gradients(model, x)
    for switch in (lambda: slidewin.torch.enable(force=True), slidewin.torch.disable):
        switch()
        torch.compiler.reset()
        compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
        assert_close(output_and_gradients(compiled, x), expected)
    assert ran() >= {"convolution", "convolution_backward", "max_pool2d_with_indices"}


def test_compile_in_inference_mode_sees_the_same_operators(model, x):
    def operators():
        found = []
        backend = aot_autograd(fw_compiler=lambda graph, _: found.extend(n.target for n in graph.graph.nodes) or graph)
        torch.compiler.reset()
        with torch.inference_mode():
            torch.compile(model, fullgraph=True, backend=backend)(x)
        return found

    expected = operators()
    slidewin.torch.enable(force=True)
    assert operators() == expected


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("g++") is None, reason="Inductor needs a C++ compiler")
def test_inductor_accepts_our_strides(model):
    layer, x = model.depthwise, torch.randn(2, 12, 8, 8).contiguous(memory_format=torch.channels_last).requires_grad_()

    def gradients(layer):
        return torch.autograd.grad(layer(x), [x, *layer.parameters()], x.detach())

    expected = gradients(layer)
    slidewin.torch.enable(force=True)
    torch.compiler.reset()
    assert_close(gradients(torch.compile(layer, fullgraph=True)), expected)
    assert ran() == {"convolution", "convolution_backward"}


def test_dynamo_does_not_trace_into_a_kernel(model, x):
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def step():
        eager_step()

    eager_step = torch.compiler.disable(lambda: torch.max_pool2d(x.requires_grad_(), 2).sum().backward(), False)
    slidewin.torch.enable(force=True)
    step()
    assert ran() == {"max_pool2d"}
    assert not graphs


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_the_same_graphs(model, x, strict):
    def graphs():
        program = torch.export.export(model, (x,), strict=strict)
        return [[node.target for node in each.graph.nodes] for each in (program, program.run_decompositions())]

    expected = graphs()
    slidewin.torch.enable(force=True)
    assert graphs() == expected


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(model, x, dynamo, tmp_path):
    onnx, runtime, _ = (pytest.importorskip(name) for name in ("onnx", "onnxruntime", "onnxscript"))
    path, fresh = str(tmp_path / "block.onnx"), images()
    expected = model.eval()(fresh)
    slidewin.torch.enable(force=True)
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    (found,) = runtime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": fresh.numpy()})
    assert_close(torch.from_numpy(found), expected)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_trace_is_the_same_and_follows_new_inputs(model, x):
    def operators(traced):
        return [node.kind() for node in traced.inlined_graph.nodes()]

    expected, saved, fresh = operators(torch.jit.trace(model, x)), io.BytesIO(), images(3)
    with slidewin.torch.enabled(force=True):
        traced = torch.jit.trace(model, x)
        torch.jit.save(traced, saved)
    assert operators(traced) == expected
    loaded = torch.jit.load(io.BytesIO(saved.getvalue()))
    assert_close(loaded(fresh), model(fresh))
    assert_same_on_and_off(lambda: loaded(fresh))
    assert ran() >= FORWARD
