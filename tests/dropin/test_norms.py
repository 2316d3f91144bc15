"""Norms and shuffles under the drop-in: PyTorch's strides, dtypes, errors and statistics, and our accuracy."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import geometry
import pytorch_peer
import slidewin.torch
import trials
from dropin.on_and_off import assert_same_on_and_off, outcome, ran, reasons

BATCH = {"native_batch_norm", "native_batch_norm_backward"}
GROUP = {"native_group_norm", "native_group_norm_backward"}
LAYERS = {
    "batch": (partial(nn.BatchNorm2d, 8), BATCH),
    "batch, eval": (lambda: nn.BatchNorm2d(8).eval(), BATCH),
    "batch, bare": (partial(nn.BatchNorm2d, 8, affine=False, track_running_stats=False), BATCH),
    "batch, cumulative": (partial(nn.BatchNorm2d, 8, momentum=None), BATCH),
    "group": (partial(nn.GroupNorm, 2, 8), GROUP),
    "instance": (partial(nn.InstanceNorm2d, 8), {"instance_norm"}),
    "instance, tracked": (partial(nn.InstanceNorm2d, 8, affine=True, track_running_stats=True), set()),
    "instance, eval": (lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True).eval(), set()),
    "channel_shuffle": (partial(nn.ChannelShuffle, 2), {"channel_shuffle"}),
    "pixel_shuffle": (partial(nn.PixelShuffle, 2), {"pixel_shuffle"}),
    "pixel_unshuffle": (partial(nn.PixelUnshuffle, 2), {"pixel_unshuffle"}),
}
"""With the operators that each must run on slidewin."""
LAYOUTS = {
    "first": lambda x: x,
    "last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
    "sliced last": lambda x: torch.cat([x, x], 1).to(memory_format=torch.channels_last)[:, : x.shape[1]],
    "transposed": lambda x: x.mT.contiguous().mT,
}
each_layer = pytest.mark.parametrize("name", LAYERS)


def layer(name):
    module = LAYERS[name][0]()
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return module


def step(module, x, dy_layout="first", call=lambda module, x: module(x)):
    """A copy's result, gradients and buffers."""
    module, x = copy.deepcopy(module), x.detach().requires_grad_()
    y = call(module, x)
    dy = LAYOUTS[dy_layout](torch.arange(y.numel()).sin().to(y.dtype).view(y.shape))
    return y, torch.autograd.grad(y, [x, *module.parameters()], dy), list(module.buffers())


@pytest.mark.slow
@each_layer
@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_strides_and_statistics(name, layout):
    module, x = layer(name).double(), LAYOUTS[layout](torch.randn(3, 8, 4, 6).double())
    for dy_layout in ("first", "last"):
        assert_same_on_and_off(partial(step, module, x, dy_layout))
        if layout == dy_layout:
            assert ran() >= LAYERS[name][1]


@each_layer
@pytest.mark.parametrize("shape", [(1, 8, 2, 2), (3, 8, 1, 1), (3, 8, 1, 6), (1, 8, 4, 1), (0, 8, 2, 2)], ids=str)
def test_axes_of_size_one(name, shape):
    module = layer(name).double()
    for layout in ("first", "last"):
        x = LAYOUTS[layout](torch.randn(shape).double()).clone(
            memory_format=torch.channels_last if layout == "last" else torch.contiguous_format
        )
        expected = outcome(partial(step, module, x))
        if isinstance(expected, type):
            with slidewin.torch.enabled(force=True):
                assert outcome(partial(step, module, x)) is expected
        else:
            assert_same_on_and_off(partial(step, module, x))


@pytest.mark.parametrize("shape", [(5, 8), (3, 8, 7), (2, 8, 3, 4, 5)], ids=str)
def test_other_ranks(shape):
    batch_norm = nn.BatchNorm3d if len(shape) == 5 else nn.BatchNorm1d
    first = torch.randn(shape).double()
    for module in (batch_norm(8), batch_norm(8).eval(), nn.GroupNorm(2, 8)):
        for x in (first, first.movedim(1, -1).contiguous().movedim(-1, 1)):
            assert_same_on_and_off(partial(step, module.double(), x))


@pytest.mark.parametrize("name", ["batch", "batch, eval", "group", "instance, tracked"])
@pytest.mark.parametrize("parameter_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_16_bit_input(name, parameter_dtype):
    """The tolerance is for PyTorch's roundings."""
    module, x = layer(name).to(parameter_dtype), torch.randn(3, 8, 4, 6).bfloat16()
    assert_same_on_and_off(partial(step, module, x), atol=0.1, rtol=0.02)
    assert ran() >= LAYERS[name][1]


@pytest.mark.parametrize("parameter_dtype", [None, torch.float32, torch.bfloat16], ids=str)
def test_the_dtypes_of_saved_statistics(parameter_dtype):
    x, weight = torch.randn(3, 8, 24).bfloat16(), parameter_dtype and torch.ones(8, dtype=parameter_dtype)
    tolerances = {"atol": 0.02, "rtol": 0.02}
    assert_same_on_and_off(lambda: torch.native_batch_norm(x, weight, None, None, None, True, 0.1, 1e-5), **tolerances)
    assert_same_on_and_off(lambda: torch.native_group_norm(x, weight, None, 3, 8, 24, 2, 1e-5), **tolerances)


@each_layer
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(name, reentrant):
    module, x = layer(name).double(), torch.randn(3, 8, 4, 6).double()

    def train():
        trained, leaf = copy.deepcopy(module), x.clone().requires_grad_()
        checkpoint(trained, leaf, use_reentrant=reentrant).sin().sum().backward()
        return [tensor.grad for tensor in (leaf, *trained.parameters())], list(trained.buffers())

    assert_same_on_and_off(train)
    assert ran()


@pytest.mark.parametrize("name", ["batch", "batch, eval", "group", "instance"])
def test_second_derivatives_and_a_switch_between_the_passes(name):
    module, x = layer(name).double(), torch.randn(3, 8, 4, 6).double()

    def penalty(module, x):
        return torch.autograd.grad(module(x).sin().sum(), x, create_graph=True)[0]

    def switched(module, x):
        with slidewin.torch.enabled(force=True):
            return module(x)

    assert_same_on_and_off(partial(step, module, x, call=penalty))
    torch.testing.assert_close(step(module, x, call=switched), step(module, x))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_several_forward_passes_before_one_backward(momentum):
    """Each pass saves the running statistics that the next one updates."""
    batches = torch.randn(3, 3, 8, 4, 6).double()

    def train():
        module = nn.BatchNorm2d(8, momentum=momentum).double()
        sum(module(x).sin().sum() for x in batches).backward()
        return module.weight.grad, list(module.buffers()), module.running_mean._version, module.running_var._version

    assert_same_on_and_off(train)
    assert ran() == BATCH


@pytest.mark.parametrize("made_in", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("run_in", [nullcontext, torch.no_grad, torch.inference_mode])
def test_statistics_are_updated_in_any_mode(made_in, run_in):
    x = torch.randn(3, 8, 4, 6)

    def update():
        with made_in():
            running = torch.ones(8, 2)
        with run_in():
            F.batch_norm(x, running[:, 0], running[:, 1], training=True)
        return running, running.is_inference() or running._version

    assert_same_on_and_off(update)
    assert ran() == {"native_batch_norm"}


def test_a_lone_weight_is_not_taken_for_a_lone_bias():
    x, parameter = torch.randn(3, 8, 4, 6), torch.rand(8)
    norms = (
        partial(F.batch_norm, x, None, None, training=True),
        partial(F.group_norm, x, 2),
        partial(F.instance_norm, x),
    )
    assert_same_on_and_off(lambda: [norm(**{name: parameter}) for norm in norms for name in ["weight", "bias"] * 3])
    assert not reasons()


def test_what_pytorchs_instance_norm_copies_may_change_before_the_backward_pass():
    x = LAYOUTS["last"](torch.randn(3, 8, 4, 6).double())

    def call(module, x):
        x = x.clone()
        x += module(x)
        with torch.no_grad():
            module.weight += 1
            module.bias += 1
        return x

    assert_same_on_and_off(partial(step, nn.InstanceNorm2d(8, affine=True).double(), x, call=call))
    assert ran() == {"instance_norm"}


def test_an_instance_norm_of_which_only_the_parameters_train():
    module, x = nn.InstanceNorm2d(8, affine=True).double(), torch.randn(3, 8, 4, 6).double()
    assert_same_on_and_off(lambda: torch.autograd.grad(module(x).sin().sum(), list(module.parameters())))
    assert ran() == {"instance_norm"}


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.complex128, torch.uint16], ids=str)
def test_shuffles_of_other_dtypes(dtype):
    x = torch.randint(2, (2, 8, 4, 6)).to(dtype)
    for shuffle in (F.channel_shuffle, F.pixel_shuffle, F.pixel_unshuffle):
        call = partial(outcome, lambda shuffle=shuffle: shuffle(x, 2).tolist())
        expected = call()
        with slidewin.torch.enabled(force=True):
            assert call() == expected
        assert bool(ran()) == (dtype != torch.uint16)


def test_a_channel_shuffle_of_one_group_is_taken():
    assert_same_on_and_off(partial(F.channel_shuffle, torch.randn(2, 8, 4, 6), 1))
    assert ran() == {"channel_shuffle"}


@each_layer
def test_only_large_calls_are_taken_without_force(name):
    module = layer(name)
    with slidewin.torch.enabled():
        step(module, torch.randn(2, 8, 2, 2))
        assert not ran()
        step(module, torch.randn(8, 8, 256, 256))
        assert ran() >= LAYERS[name][1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("batch", "native_batch_norm_legit"),
        ("batch, eval", "native_batch_norm_legit"),
        ("batch, bare", "native_batch_norm_legit"),
        ("instance", "native_batch_norm_legit"),
        ("group", "native_group_norm"),
        ("pixel_shuffle", "pixel_shuffle"),
    ],
)
def test_compiled(name, operator):
    def compiled(module, x):
        torch.compiler.reset()
        return torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")(x)

    assert_same_on_and_off(partial(step, layer(name).double(), torch.randn(3, 8, 4, 6).double(), call=compiled))
    assert operator in ran()


@pytest.mark.parametrize("name", ["batch, eval", "batch, bare", "group", "instance", "channel_shuffle"])
def test_transforms(name):
    module, x = layer(name).double(), torch.randn(3, 8, 4, 6).double()
    per_sample = torch.func.vmap(torch.func.grad(lambda image: module(image[None]).sin().sum()))
    assert_same_on_and_off(lambda: (per_sample(x), torch.func.jvp(module, (x,), (x.cos(),))))


def exported_operators(model, x):
    program = torch.export.export(model, (x,))
    return [[node.target for node in each.graph.nodes] for each in (program, program.run_decompositions())]


def traced_operators(model, x):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no jit.trace")
    return [node.kind() for node in torch.jit.trace(model, x).inlined_graph.nodes()]


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:Converting a tensor to a Python")
@pytest.mark.parametrize("operators", [exported_operators, traced_operators], ids=["export", "trace"])
def test_export_and_trace_give_the_same_graphs(operators):
    model, x = nn.Sequential(*map(layer, LAYERS)).eval(), torch.randn(3, 8, 4, 6)
    expected = operators(model, x)
    slidewin.torch.enable(force=True)
    assert operators(model, x) == expected


@pytest.mark.parametrize("name", geometry.hard_norms())
def test_inputs_that_pytorch_gets_wrong(name):
    x, options = geometry.hard_norms()[name]
    dy = geometry.values(geometry.generator(), x.shape, x.dtype)
    with slidewin.torch.enabled(force=True):
        trials.norm_step({"x": x}, options, dy, function=pytorch_peer.norm)
        assert ran() == (GROUP if "num_groups" in options else BATCH)


X = torch.ones(2, 8, 4, 6)
REFUSED = {
    "short weight": lambda mean, var: F.batch_norm(X, mean, var, torch.ones(7), training=True),
    "short statistics": lambda mean, var: F.batch_norm(X, mean, var[:7], training=True),
    "one statistic": lambda mean, var: F.batch_norm(X, mean, None, training=True),
    "no statistics": lambda mean, var: F.batch_norm(X, None, None),
    "one value": lambda mean, var: F.batch_norm(X[:1, :, 0, 0], mean, var, training=True),
    "wider input": lambda mean, var: F.batch_norm(X.double(), mean, var, training=True),
    "narrower weight": lambda mean, var: F.batch_norm(X, mean, var, torch.ones(8).half(), training=True),
    "integers": lambda mean, var: F.batch_norm(X.long(), mean, var, training=True),
    "groups": lambda mean, var: F.group_norm(X, 3),
    "no groups": lambda mean, var: F.group_norm(X, 0),
    "short bias": lambda mean, var: F.group_norm(X, 2, None, torch.ones(2)),
    "wider weight": lambda mean, var: F.group_norm(X, 2, torch.ones(8).double()),
    "instance weight": lambda mean, var: F.instance_norm(X, mean, var, torch.ones(7)),
    "instance without statistics": lambda mean, var: F.instance_norm(X, use_input_stats=False),
    "shuffled groups": lambda mean, var: F.channel_shuffle(X, 3),
    "shuffled matrix": lambda mean, var: F.channel_shuffle(X[:, :, 0, 0], 2),
    "factor": lambda mean, var: F.pixel_shuffle(X, 3),
    "no factor": lambda mean, var: F.pixel_shuffle(X, 0),
    "uneven plane": lambda mean, var: F.pixel_unshuffle(X, 4),
}


@pytest.mark.parametrize("name", REFUSED)
def test_errors_are_pytorchs_and_change_no_statistics(name):
    mean, var = torch.zeros(8), torch.ones(8)
    with pytest.raises((RuntimeError, ValueError, ZeroDivisionError)) as expected:
        REFUSED[name](mean.clone(), var.clone())
    with slidewin.torch.enabled(force=True), pytest.raises(expected.type) as found:
        REFUSED[name](mean, var)
    assert str(found.value) == str(expected.value)
    assert (mean.tolist(), var.tolist()) == ([0] * 8, [1] * 8)
