"""A frozen model follows its weights."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.sgd import sgd

from slidewin._cpu import constants
from slidewin._cpu.constants import ConstantMemory
from slidewin.torch._backend import freezing


def network():
    layers = nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.ReLU(), nn.Conv2d(24, 24, 3, groups=24), nn.Conv2d(24, 5, 1)
    return nn.Sequential(*layers).eval()


def image():
    return torch.randn(2, 3, 9, 8)


def optimizer_step(**options):
    def step(model):
        model(image()).square().mean().backward()
        torch.optim.Adam(model.parameters(), 0.1, **options).step()

    return step


def give_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return list(model.parameters())


def compiled_step(model):
    torch.compile(torch.optim.AdamW(give_gradients(model), 0.1, fused=True).step, backend="eager")()


@torch.no_grad()
def functional_step(model):
    parameters = give_gradients(model)
    settings = {"weight_decay": 0, "momentum": 0, "lr": 0.1, "dampening": 0, "nesterov": False, "maximize": False}
    sgd(parameters, [each.grad for each in parameters], [None] * len(parameters), fused=True, **settings)


class ThroughData(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.1 * parameter.grad


def move_statistics(model):
    with torch.no_grad():
        model.train()(image() * 3 + 1)
    model.eval()


def compiled_training_pass(model):
    torch.compile(model.train(), backend="slidewin")(image() * 3 + 1).sum().backward()
    model.eval()


def assign_data(model):
    model[0].weight.data = torch.randn(24, 3, 3, 3)


def replace_a_parameter(model):
    model[3].weight = nn.Parameter(torch.randn(24, 1, 3, 3))


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(network().state_dict()),
    "one element": lambda model: model[4].weight.detach()[4, 23].fill_(9),
    "in inference mode": torch.inference_mode()(lambda model: model[0].bias.add_(1)),
    "optimizer": optimizer_step(),
    "fused optimizer": optimizer_step(fused=True),
    "compiled step": compiled_step,
    "functional step": functional_step,
    "step through data": lambda model: ThroughData(give_gradients(model), {}).step(),
    "statistics": move_statistics,
    "compiled training": compiled_training_pass,
    "assignment to data": assign_data,
    "replacement": replace_a_parameter,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen_and_frozen_in_its_turn(change, backend):
    model = network()
    compiled = backend.check(model, image(), freeze=True)
    first = backend.networks[0]
    change(model)
    backend.networks.clear()
    for _ in range(2):
        backend.compare(compiled, model, image())
    assert [len(each.steps) for each in backend.networks] == [len(first.steps)]


@pytest.fixture
def groups():
    """Two ranks in this process."""
    store, gloo = torch.distributed.HashStore(), torch.distributed.ProcessGroupGloo

    def join(rank):
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        return gloo(store, rank, 2, options)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(join, range(2)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["broadcast", "allreduce", "recv"])
def test_a_collective_is_seen_although_it_ends_after_a_call(name, mode, groups, backend):
    model, sent = network(), [torch.randn(24, 3, 3, 3)]
    compiled = backend.check(model, image(), freeze=True)
    sender, receiver = groups[0], torch.distributed.ProcessGroup(torch.distributed.HashStore(), 1, 2)
    receiver._register_backend(torch.device("cpu"), receiver.BackendType.GLOO, groups[1])
    before = model[0].weight.detach().clone()
    with mode():
        work = getattr(receiver, name)([model[0].weight], *[0, 0] if name == "recv" else [])
    backend.compare(compiled, model, image())
    (sender.send(sent, 1, 0) if name == "recv" else getattr(sender, name)(sent)).wait()
    work.wait()
    assert not torch.equal(before, model[0].weight)
    backend.compare(compiled, model, image())


@pytest.mark.parametrize("from_numpy", [False, True])
def test_parameters_that_are_parts_of_one_vector(from_numpy, backend):
    model = network()
    vector = parameters_to_vector(model.parameters()).detach()
    vector = torch.from_numpy(vector.numpy().copy()) if from_numpy else vector
    compiled = backend.check(model, image(), freeze=True)
    for _ in range(3):
        vector_to_parameters(vector.add_(0.1), model.parameters())
        backend.compare(compiled, model, image())


def test_weights_that_keep_changing_are_not_frozen_each_time(backend):
    model = network()
    compiled = backend.check(model, image(), freeze=True)
    for _ in range(6):
        optimizer_step(fused=True)(model)
        move_statistics(model)
        backend.compare(compiled, model, image())
    assert len(backend.networks) == 3


def test_weights_that_have_come_to_rest_are_frozen_again_and_another_models_at_once(backend, monkeypatch):
    monkeypatch.setattr(freezing, "_RETRY_CALLS", 4)
    model = network()
    compiled = backend.check(model, image(), freeze=True)
    for _ in range(2):
        model.load_state_dict(network().state_dict())
        backend.compare(compiled, model, image())
    backend.check(network(), image(), freeze=True)
    for _ in range(5):
        backend.compare(compiled, model, image())
    frozen, again, restless, other, rested = [len(each.steps) for each in backend.networks]
    assert frozen == again == other == rested < restless


def test_the_step_of_another_models_optimizer_changes_nothing(backend):
    model = network()
    compiled = backend.check(model, image(), freeze=True)
    optimizer_step(fused=True)(network())
    torch.optim.SGD(nn.LazyLinear(3).parameters()).step()
    backend.compare(compiled, model, image())
    assert len(backend.networks) == 1


def test_a_parameter_as_the_input(backend):
    model, x = network(), nn.Parameter(image())
    compiled = backend.compile(model, freeze=True)
    with torch.no_grad():
        for _ in range(4):
            backend.assert_same(compiled(x), model(x))
            x.copy_(image())
    backend.assert_kernels_ran()


def test_statistics_that_are_read_by_other_operators_than_a_norm(backend):
    model = network()

    def by_hand(x):
        return functional.relu(model[0](x) - model[1].running_mean[:, None, None])

    compiled = backend.check(by_hand, image(), freeze=True)
    move_statistics(model)
    backend.compare(compiled, by_hand, image())


def test_old_packed_weights_go_at_once(backend):
    model = network()
    compiled = backend.check(model, image(), freeze=True)
    gc.collect()
    constants = [weakref.ref(each) for each in gc.get_objects() if type(each) is ConstantMemory]
    gc.disable()
    try:
        model.load_state_dict(network().state_dict())
        backend.compare(compiled, model, image())
        assert [each() for each in constants].count(None) == 1
    finally:
        gc.enable()


def test_a_weight_that_loses_its_memory_later_is_an_error(backend):
    model = network()
    compiled = backend.check(model, image(), freeze=True)
    model[1].running_mean.untyped_storage().resize_(0)
    with torch.no_grad(), pytest.raises(RuntimeError, match="its storage holds only 0"):
        compiled(image())


def test_the_graphs_of_several_shapes_share_their_packed_weights(backend, monkeypatch):
    packings, run_packing = [], constants._run_packing
    monkeypatch.setattr(constants, "_run_packing", lambda *arguments: packings.append(run_packing(*arguments)))
    model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.Conv2d(64, 96, 3), nn.Conv2d(96, 128, 3, 2))
    compiled, inputs = (
        backend.compile(model, freeze=True, dynamic=False),
        [torch.randn(1, 3, n, n) for n in (20, 31, 44)],
    )
    for change in range(1, 3):
        for x in inputs:
            backend.compare(compiled, model, x)
        assert len(packings) == 3 * change
        with torch.no_grad():
            model[1].weight.normal_()
