"""What norms and shuffles add to `calls.CALLS`: running statistics on every route, and complex tensors."""

import pytest

pytest.importorskip("torch")

import torch
from torch import func
from torch.nn import functional as F
from torch.testing import assert_close

import accuracy
import geometry
import slidewin
import trials
from torch_layer.calls import value_and_gradients


@pytest.fixture(autouse=True)
def seeded_with_a_fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


class Network(torch.nn.Module):
    """Every norm and shuffle, from `library`."""

    def __init__(self, library):
        super().__init__()
        self.library = library
        self.register_buffer("mean", torch.linspace(-1, 1, 8).double())
        self.register_buffer("var", torch.linspace(1, 2, 8).double())

    def forward(self, x, weight):
        y = self.library.batch_norm(x, self.mean, self.var, weight, None, self.training, 0.25)
        y = self.library.group_norm(self.library.channel_shuffle(y.sin(), 2), 2, weight.cos(), weight)
        return self.library.pixel_unshuffle(self.library.pixel_shuffle(y, 2).cumsum(-1), 2)


def inputs(batch=2, height=3, width=5):
    return [torch.randn(shape, dtype=torch.double, requires_grad=True) for shape in [(batch, 8, height, width), 8]]


def assert_same_steps(ours, sizes, training=True):
    theirs = Network(F).train(training)
    for size in sizes:
        operands = inputs(*size)
        assert_close(value_and_gradients(ours, operands), value_and_gradients(theirs, operands))
        assert_close([ours.mean, ours.var], [theirs.mean, theirs.var])


@pytest.mark.parametrize("training", [False, True])
def test_one_dynamic_graph_serves_every_size(training):
    compiled = torch.compile(Network(slidewin).train(training), fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same_steps(compiled, [(2, 3, 5), (4, 7, 6), (3, 2, 9)], training)


def test_a_graph_updates_statistics_although_the_result_is_unused():
    def observe(x, mean, var):
        slidewin.batch_norm(x, mean, var, training=True, momentum=1.0)

    x, mean, var = torch.randn(9, 4), torch.zeros(4), torch.ones(4)
    torch.compile(observe, fullgraph=True, backend="aot_eager")(x, mean, var)
    assert_close((var, mean), torch.var_mean(x, 0))


@pytest.mark.parametrize("training", [False, True])
def test_export_holds_standard_operators(training):
    batch = torch.export.Dim("batch", min=2, max=1024)
    program = torch.export.export(Network(slidewin).train(training), tuple(inputs()), dynamic_shapes=({0: batch}, None))
    assert not [node for node in program.graph.nodes if "slidewin" in str(node.target)]
    assert_same_steps(program.module(), [(5,), (3,)], training)


def test_meta_tensors():
    operands = [tensor.detach().to("meta").requires_grad_() for tensor in inputs()]
    y = Network(slidewin).to("meta")(*operands)
    results = y, *torch.autograd.grad(y.sum(), operands)
    assert [(each.shape, each.device) for each in results] == [(each.shape, each.device) for each in (y, *operands)]
    assert y.is_meta and y.shape == operands[0].shape


def test_repeated_steps():
    assert_same_steps(Network(slidewin), [()] * 5)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_training_call_updates_and_bumps_the_version(context):
    x, mean, var = torch.tensor([[0.0], [2.0]], requires_grad=True), torch.zeros(1), torch.zeros(1)
    for step in range(1, 6):
        versions = mean._version, var._version
        with context():
            slidewin.batch_norm(x, mean, var)
            assert (mean._version, var._version) == versions
            slidewin.batch_norm(x, mean, var, training=True, momentum=0.5)
        assert mean._version > versions[0] and var._version > versions[1]
        assert (mean.item(), var.item()) == (1 - 0.5**step, 2 - 2 * 0.5**step)
        assert not mean.requires_grad


def test_a_backward_pass_updates_nothing():
    network, operands = Network(slidewin), inputs()
    y = network(*operands)
    expected = [buffer.clone() for buffer in network.buffers()]
    torch.autograd.grad(y.sum(), operands, create_graph=True)[0].square().sum().backward()
    assert_close(list(network.buffers()), expected, rtol=0, atol=0)


def test_vmap_updates_each_members_own_statistics():
    def run(library):
        mean, var = torch.zeros(3, 4), torch.ones(3, 4)
        return func.vmap(lambda *operands: library.batch_norm(*operands, training=True))(x, mean, var), mean, var

    x = torch.randn(3, 5, 4, 2)
    assert_close(run(slidewin), run(F))


@pytest.mark.parametrize("name", geometry.hard_norms())
def test_standard_operators_are_as_accurate(name):
    x, options = geometry.hard_norms()[name]
    y, pull_back = func.vjp(lambda x: trials.norm_function(options)(x, **options), geometry.to_tensor(x))
    dy = geometry.to_tensor(geometry.values(geometry.generator(), x.shape, x.dtype))
    accuracy.check_norm({"x": x}, options, y)
    accuracy.check_norm_backward({"x": x}, options, dy, {"x": pull_back(dy)[0]})


@pytest.mark.parametrize("name", ["channel_shuffle", "pixel_shuffle", "pixel_unshuffle"])
@pytest.mark.parametrize("dtype", [torch.cfloat, torch.cdouble], ids=str)
def test_conjugated_and_negated_views(name, dtype):
    """Each comes after plain calls of the same shape, whose program it must not be mistaken for."""
    x = torch.randn(2, 8, 4, 6, dtype=dtype, requires_grad=True)
    for view in (x, x, x, x.conj(), torch._neg_view(x), x.conj().imag):
        y, expected = getattr(slidewin, name)(view, 2), getattr(torch, name)(view.clone(), 2)
        assert_close(y, expected)
        for dy in (y.detach(), y.detach().conj()):
            assert_close(*(torch.autograd.grad(each, x, dy, retain_graph=True) for each in (y, expected)))
    with torch.no_grad():
        for _ in range(3):
            out = getattr(slidewin, name)(x, 2)
        assert_close(getattr(slidewin, name)(x.conj(), 2), out.conj())
        assert_close(getattr(slidewin, name)(x, 2, out=torch.empty_like(out).conj()), out)
