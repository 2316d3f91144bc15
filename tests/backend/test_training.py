"""A compiled training step is exactly a training step, in whatever loop it is taken."""

import contextlib
import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, multiprocessing, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torchvision.ops import SqueezeExcitation, stochastic_depth

import slidewin.torch
from slidewin._bench.networks import architectures
from slidewin._bench.networks.agreement import relative_error
from slidewin._runtime.threads import running_on
from slidewin.torch._backend import region
from teams import EagerTeam

slow = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 1)
        self.expand = nn.Sequential(nn.Conv2d(16, 24, 1, bias=False), nn.BatchNorm2d(24), nn.ReLU6(inplace=True))
        self.project = nn.Sequential(nn.Conv2d(24, 16, 1, bias=False), nn.BatchNorm2d(16))
        self.depthwise = nn.Conv2d(24, 24, 3, 1, 1, groups=24)

    def branch(self, x):
        return self.project(self.depthwise(self.expand(x)))

    def forward(self, x):
        x = self.stem(x)
        return (x + self.branch(x)).mean((2, 3))


def image(batch=3):
    return torch.randn(batch, 3, 6, 7)


def joined(tensors):
    return torch.cat([each.detach().flatten() for each in tensors])


def state_of(model):
    gradients = [parameter.grad for parameter in model.parameters()]
    numbers = joined([each for each in (*model.parameters(), *gradients) if each is not None])
    return numbers, [each is None for each in gradients], list(model.buffers())


def gradients_of(model):
    """All but that of a bias before a batch norm, which is nothing but rounding."""
    gradients = [each.grad for name, each in model.named_parameters() if name != "depthwise.bias"]
    return [each.contiguous() for each in gradients if each is not None]


def run_both(backend, loop, model=None, scale=1, **options):
    """`loop(run, model)` must leave the compiled model as it leaves an eager one."""
    model = model or Block()
    twin = copy.deepcopy(model)
    for run, own in (backend.compile(model, **options), model), (twin, twin):
        torch.manual_seed(1)
        loop(run, own)
    backend.assert_same(state_of(model), state_of(twin), scale)
    if scale == 1:
        backend.assert_same(gradients_of(model), gradients_of(twin))
    backend.assert_kernels_ran()
    return model, twin


def one_step(run, model):
    run(image()).square().sum().backward()


def test_a_step_is_two_programs(backend, small_turns):
    backend.check_training(Block(), image())
    assert len(backend.networks) == 2
    assert all(network.loops for network in backend.networks)


def test_only_the_outputs_of_convolutions_are_saved(backend):
    def note(tensor):
        if tensor.shape[2:] == (6, 7):
            saved.append(tensor.shape[1])
        return tensor

    saved, compiled = [], backend.compile(Block())
    compiled(image())
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        compiled(image())
    assert sorted(saved) == [3, 16, 16, 24, 24]


def test_epochs_with_a_short_last_batch_and_validation(backend):
    def loop(run, model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        for _ in range(2):
            model.train()
            for batch in 4, 4, 3:
                optimizer.zero_grad()
                run(image(batch)).square().mean().backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                model.stem.bias += run(image(4)).mean(0)

    run_both(backend, loop)


def test_accumulation_two_forward_passes_and_retain_graph(backend):
    def loop(run, model):
        one_step(run, model)
        loss = (run(image()) * run(image())).sum()
        loss.backward(retain_graph=True)
        one_step(run, model)
        loss.backward()

    run_both(backend, loop)


@pytest.mark.parametrize("freeze", [False, pytest.param(True, marks=slow)])
def test_frozen_layers_and_a_norm_in_eval(freeze, backend):
    def loop(run, model):
        for _ in range(2):
            one_step(run, model)
            model.project[0].weight.data *= 2

    model = Block()
    model.expand.eval()[1].requires_grad_(False)
    model.project[0].requires_grad_(False)
    run_both(backend, loop, model, freeze=freeze)


def test_shared_weights_dropout_and_stochastic_depth(backend, small_turns):
    class Shared(Block):
        def __init__(self):
            super().__init__()
            self.depthwise = nn.Sequential(self.depthwise, SqueezeExcitation(24, 6), nn.Dropout2d(0.3))

        def forward(self, x):
            x = self.stem(x)
            for _ in range(2):
                x = x + stochastic_depth(self.branch(x), 0.4, "row")
            return functional.dropout(x, 0.3)

    backend.check_training(Shared(), image(4), left=None)
    assert len(backend.networks) == 2


@pytest.mark.parametrize("where", ["inside", "outside", pytest.param("outside, reentrant", marks=slow)])
def test_checkpointing(where, backend):
    class Checkpointed(Block):
        def branch(self, x):
            return checkpoint(super().branch, x, use_reentrant=False)

    def loop(run, model):
        x = image().requires_grad_()
        y = run(x) if where == "inside" else checkpoint(run, x, use_reentrant="reentrant" in where)
        y.square().sum().backward()
        model.eval()
        for norm in model.expand[1], model.project[1]:
            norm.reset_running_stats()  # eager updates them again as it recomputes, and a compiled graph does not

    run_both(backend, loop, Checkpointed() if where == "inside" else Block())


def test_autocast(backend):
    def loop(run, model):
        with torch.autocast("cpu"):
            y = run(image())
        assert y.dtype == torch.bfloat16
        y.float().square().sum().backward()

    exact = Block()
    models = run_both(backend, loop, copy.deepcopy(exact), scale=2000)
    torch.manual_seed(1)
    exact(image()).square().sum().backward()
    for ours, theirs, right in zip(*map(gradients_of, (*models, exact)), strict=True):
        assert relative_error(ours, right) <= 3 * relative_error(theirs, right) + 0.02


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
def test_gradients_have_their_parameters_layout_and_repeat(layout, backend, small_turns):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 8, 3)).to(memory_format=layout)
    compiled, x = backend.compile(model), image(4).contiguous(memory_format=torch.channels_last)
    first, *others = [torch.autograd.grad(compiled(x).square().sum(), model.parameters()) for _ in range(3)]
    assert [each.stride() for each in first] == [each.stride() for each in model.parameters()]
    assert all(all(map(torch.equal, first, other)) for other in others)


def test_the_backward_pass_writes_only_over_saved_tensors_that_are_its_own(backend):
    def is_unchanged_by_backward(has_hooks, **options):
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: x)
        with hooks if has_hooks else contextlib.nullcontext():
            y = compiled(image())
        saved = y.grad_fn.saved_tensors
        before = [each.clone() for each in saved]
        y.sum().backward(**options)
        return all(map(torch.equal, saved, before))

    compiled = backend.compile(Block())
    compiled(image())
    assert not is_unchanged_by_backward(has_hooks=False)
    assert is_unchanged_by_backward(has_hooks=False, retain_graph=True)
    assert is_unchanged_by_backward(has_hooks=True)


def test_half_of_a_split_is_saved_alone(backend, small_turns):
    class Splitting(Block):
        def forward(self, x):
            kept, changed = torch.cat([self.stem(x), x.repeat(1, 6, 1, 1)[:, :16]], 1).chunk(2, 1)
            return kept + self.branch(changed)

    backend.check_training(Splitting(), image(), left=None)
    assert (3, 32, 6, 7) not in [each.storages[number].shape for each in backend.networks for number in each.inputs]


@pytest.mark.parametrize(
    "function", [torch.exp, lambda y: (y.copy_(y.exp()), None)[1]], ids=["result", "written input"]
)
def test_a_second_derivative_is_an_error(function, backend):
    x = torch.randn(4, 8, requires_grad=True)
    y = x.clone()
    result = backend.compile(function)(y)
    with pytest.raises(RuntimeError, match="cannot differentiate a backward pass"):
        torch.autograd.grad((y if result is None else result).sum(), x, create_graph=True)


def test_a_saved_tensor_that_was_changed_or_freed_is_an_error(backend):
    compiled, x = backend.compile(Block()), image()
    loss = compiled(x).sum()
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    loss = compiled(x).sum()
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"its storage holds only 0|is not allocated"):
        loss.backward()


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=slow)])
def test_a_saved_tensor_that_has_shrunk_is_an_error(dynamic, backend):
    x = image()
    loss = backend.compile(nn.BatchNorm2d(3), dynamic=dynamic)(x).square().sum()
    x.data = image(2)
    with pytest.raises(RuntimeError, match="does not fit"):
        loss.backward()


@pytest.mark.parametrize("declined", [0, 1], ids=["forward", "backward"])
def test_pytorch_can_take_over_either_pass(declined, backend, monkeypatch):
    class Flattening(Block):
        def forward(self, x):
            y = functional.max_pool2d(self.expand(self.stem(x)), 2)
            return self.depthwise(y).flatten(1) * y.flatten(1)

    find, calls = region.Region.find, iter(range(2))
    monkeypatch.setattr(region.Region, "find", lambda *arguments: None if next(calls) == declined else find(*arguments))
    model = Flattening()
    backend.compare_training(backend.compile(model), model, copy.deepcopy(model), image())
    assert len(backend.networks) == 1


def test_explain_lists_the_backward_pass_and_changes_nothing(backend):
    model = Block()
    before = copy.deepcopy(state_of(model))
    steps = slidewin.torch.explain(model, image())
    backend.assert_same(state_of(model), before, scale=0)
    assert ("batch_norm", "convolution_backward", "hardtanh_backward") in [step.operators for step in steps]


def test_any_number_of_threads_gives_the_same_bits(backend, small_turns):
    """Of 4 turns, each thread takes whole ones, or all share those that are left."""
    model, x = Block(), image(4)
    compiled = backend.compile(model)
    expected = backend.step(compiled, model, [x]).gradients
    for threads in 1, 2, 3, 5, 11:
        with running_on(EagerTeam(threads)):
            for _ in range(20):
                assert all(map(torch.equal, backend.step(compiled, model, [x]).gradients, expected))


@slow
@pytest.mark.parametrize("name", ["lcnet_035", "unet_3d"])
def test_is_about_as_close_to_float64_as_eager(name, backend):
    model = architectures.build(name).model.train()
    x = torch.randn((4, 3, 96, 96) if name == "lcnet_035" else (2, 1, 16, 16, 24))
    exact, eager = copy.deepcopy(model).double(), copy.deepcopy(model)
    right, theirs = backend.step(exact, exact, [x.double()]), backend.step(eager, eager, [x])
    ours = backend.step(backend.compile(model), model, [x])
    for each in zip(
        *[
            [y[0], joined([y[0].new_ones(1), *buffers]), joined(gradients)]
            for y, buffers, gradients, _ in (right, theirs, ours)
        ],
        strict=True,
    ):
        assert relative_error(each[2], each[0]) <= 2 * relative_error(each[1], each[0]) + 1e-7
    assert len(backend.networks) == 2


class SeveralBuckets(Block):
    """Dynamo cuts its graph where a bucket of gradients is full."""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(16, 20_000), nn.LayerNorm(20_000), nn.Linear(20_000, 16))

    def forward(self, x):
        return self.head(super().forward(x))


def train_on_one_rank(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.set_num_threads(1)
    states = []
    for is_compiled in True, False:
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(SeveralBuckets(), bucket_cap_mb=1)
        run, optimizer = (
            torch.compile(model, backend="slidewin") if is_compiled else model,
            torch.optim.SGD(model.parameters(), 1e-6),
        )
        torch.manual_seed(rank)
        for _ in range(3):
            optimizer.zero_grad()
            one_step(run, model)
            optimizer.step()
        states.append([state_of(model)[0], *model.buffers()])
    errors = list(map(relative_error, *states))
    assert max(errors) < 1e-4, errors
    assert torch._dynamo.utils.counters["aot_autograd"]["ok"] > 1
    distributed.destroy_process_group()


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    multiprocessing.spawn(train_on_one_rank, (tmp_path / "store",), nprocs=2)


@slow
def test_a_timm_model_is_served(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["serve_timm.py", "--model", "test_resnet", "--random-weights"])
    runpy.run_path(str(EXAMPLES / "serve_timm.py"), run_name="__main__")
    assert [line.endswith(" ms") for line in capsys.readouterr().out.splitlines()] == [True, True]


@slow
def test_the_digits_are_learnt_as_well_as_without_the_back_end():
    train = runpy.run_path(str(EXAMPLES / "train_digits.py"))["train"]
    (ours, _), (eager, _) = train(300, backend="slidewin"), train(300, backend=None)
    assert eager > 0.95
    assert ours > eager - 0.01
