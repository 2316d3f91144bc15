"""What a compiled model promises from call to call, and beside PyTorch's other features."""

import copy
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

import slidewin
import slidewin.torch
from slidewin._cpu.constants import ConstantMemory
from slidewin._runtime import compiler

both_ways = pytest.mark.parametrize("freeze", [False, True], ids=["not frozen", "frozen"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.depthwise = nn.Conv2d(3, 24, 3, 2, 1), nn.Conv2d(24, 24, 3, 1, 1, groups=24)
        self.norm, self.head = nn.BatchNorm2d(24), nn.Linear(24, 5)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)
        self.eval()

    def forward(self, x):
        y = self.dense(x)
        y = functional.relu(self.norm(self.depthwise(y))) + y
        return {"map": y, "logits": self.head(y.mean((2, 3)))}


def image(batch=2, height=12, width=10):
    return torch.randn(batch, 3, height, width)


def test_without_freeze_every_change_of_a_weight_is_seen(backend):
    model = Block()
    compiled = backend.check(model, image())
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data.mul_(2)
        backend.compare(compiled, model, image())
    model.dense.weight.data = torch.randn(24, 3, 3, 3).transpose(2, 3)
    backend.compare(compiled, model, image())


@both_ways
def test_two_models_of_one_class_keep_their_own_weights(freeze, backend):
    models = [Block(), Block()]
    for model in models * 2:
        backend.check(model, image(), freeze=freeze)
    assert len(backend.networks) == (2 if freeze else 1)


def test_a_frozen_model_takes_its_packed_weights_with_it(backend):
    model = Block()
    backend.check(model, image(), freeze=True)
    constants = [weakref.ref(each) for each in gc.get_objects() if type(each) is ConstantMemory]
    count = len(constants)
    del model
    gc.collect()
    gc.collect()
    assert len([each for each in constants if each() is not None]) < count


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 1)
        for name in "here", "elsewhere", "replaced":
            self.register_buffer(name, torch.zeros(16, 1, 1))

    def forward(self, x):
        self.here += 1
        x.mul_(2)
        return self.conv(x) + self.here.sqrt() + self.elsewhere.exp() + self.replaced.tanh()

    def advance(self):
        self.elsewhere += 0.5
        self.replaced = self.replaced + 0.25


@both_ways
def test_buffers_and_inputs_that_change(freeze, backend):
    model = Counting()
    twin, compiled = copy.deepcopy(model), backend.compile(model, freeze)
    for _ in range(4):
        backend.compare(compiled, twin, image())
        backend.assert_same(dict(model.state_dict()), dict(twin.state_dict()))
        model.advance()
        twin.advance()
    assert 1 <= len(backend.networks) <= 2


@both_ways
def test_assignments_to_data(freeze, backend):
    class Masked(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(24, 1, 1))

        def forward(self, x):
            self.dense.weight.data *= 0.5
            self.total.data = self.total + 1
            return self.dense(x) + self.total

    model = Masked()
    twin, compiled = copy.deepcopy(model), backend.compile(model, freeze)
    for _ in range(3):
        backend.compare(compiled, twin, image())
    assert backend.networks


@both_ways
def test_results_are_the_callers_own_and_views_stay_views(freeze, backend):
    conv = nn.Conv2d(3, 16, 1)

    def model(x):
        y = conv(x)
        return y, y[:, 3:], y.clone(), x[0], (conv.bias * 2)[1:], *(conv.bias + 1).unsafe_chunk(2)

    compiled, x = backend.compile(model, freeze), image()
    with torch.no_grad():
        first = compiled(x)
        for result in compiled(image()):
            result.zero_()
        backend.assert_same(first, model(x))
        backend.assert_same(compiled(x), model(x))
    storages = [tensor.untyped_storage().data_ptr() for tensor in (*first[:4], x)]
    assert storages[0] == storages[1] != storages[2] and storages[3] == storages[4]


@both_ways
def test_threads_call_at_once(freeze, backend):
    model, images = Block(), [image(1, 20 + number % 3, 30) for number in range(24)]
    compiled = backend.compile(model, freeze, dynamic=True)
    with torch.no_grad():
        compiled(images[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(compiled), images))
    backend.assert_same(results, list(map(torch.no_grad()(model), images)))


@pytest.mark.slow
@both_ways
def test_new_sizes_need_no_new_graph_and_soon_no_new_kernel(freeze, backend, monkeypatch):
    class Resizing(Block):
        def forward(self, x):
            y = super().forward(x)["map"]
            return functional.interpolate(y, x.shape[2:], mode="bilinear").flatten(1), y.shape[2] * y.shape[3]

    model = Resizing()
    compiled = backend.check(model, image(2, 40, 50), freeze=freeze, dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in range(20, 60, 3):
            backend.compare(compiled, model, image(2 + size % 2, size, size + 9))
        loaded = len(compiler._loaded)
        for size in range(21, 60, 3):
            backend.compare(compiled, model, image(2 + size % 2, size, size + 9))
    assert len(compiler._loaded) <= loaded + 2
    assert len(backend.calls) == 28
    backend.assert_kernels_ran()


def test_one_graph_serves_single_images_on_both_sides_of_onednns_threshold(backend):
    model = Block()
    compiled = backend.check(model, image(1, 20, 30), dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in 60, 120:
            backend.compare(compiled, model, image(1, size, size + 1))


def test_sizes_that_depend_on_the_data(backend):
    linear = nn.Linear(8, 16)

    def model(x):
        y = linear(x)
        return y[y[:, 0] > 0].relu() * 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = backend.check(model, torch.randn(20, 8), left=None, fullgraph=True)
        backend.compare(compiled, model, torch.randn(20, 8))
    assert ("relu", "a size depends on the data") in backend.left


@both_ways
def test_graph_breaks_attention_and_randomness(freeze, backend):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)

    def model(x):
        y = layer(x)
        torch._dynamo.graph_break()
        return layer(y) + torch.rand(16)

    compiled, x = backend.compile(model, freeze), torch.randn(2, 9, 16)
    with torch.no_grad():
        results = []
        for run in compiled, model:
            torch.manual_seed(1)
            results.append([run(x), run(x)])
    backend.assert_same(*results)
    assert len(backend.networks) == 2


@both_ways
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_floats(dtype, freeze, backend):
    backend.check(Block().to(dtype), image().to(dtype), freeze=freeze, left=None)
    assert all(["multiplies" in reason for _, reason in backend.left]) and backend.networks


@both_ways
def test_autocast(freeze, backend):
    with torch.autocast("cpu"):
        backend.check(Block(), image(), freeze=freeze, left=None)
    assert "bfloat16" in {step.output.dtype for step in backend.steps}


@both_ways
def test_training_mode_without_gradients_updates_the_statistics(freeze, backend):
    model = Block().train()
    twin, compiled = copy.deepcopy(model), backend.compile(model, freeze)
    for _ in range(2):
        backend.compare(compiled, twin, image())
    backend.assert_same(list(model.buffers()), list(twin.buffers()))


def test_a_model_made_in_inference_mode(backend):
    with torch.inference_mode():
        model = Block()
        compiled = backend.check(model, image(), freeze=True)
        model.load_state_dict(Block().state_dict())
        backend.compare(compiled, model, image())


def test_meta_tensors_and_our_own_functions(backend):
    assert backend.compile(Block().to("meta").requires_grad_(False))(image().to("meta"))["map"].is_meta
    backend.check(lambda x: slidewin.max_pool(x.relu(), 2) + 1, image(), left=None)


@both_ways
def test_a_weight_that_has_lost_its_memory_is_an_error(freeze, backend):
    model = Block().requires_grad_(False)
    model.dense.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"its storage holds only 0|is not allocated"):
        backend.compile(model, freeze)(image())


def test_a_frozen_program_reads_no_memory_of_the_models(backend):
    model, x = Block(), image()
    compiled, expected = backend.check(model, x, freeze=True), torch.no_grad()(model)(x)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    with torch.no_grad():
        backend.assert_same(compiled(x), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"frozen": True}}, "only options are 'freeze' and 'winograd'"),
        ({"options": {"freeze": "yes"}}, "must be True or False"),
        ({"mode": "max-autotune"}, "has only the default"),
    ],
)
def test_unknown_settings_are_refused(settings, message, backend):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(Block(), backend="slidewin", **settings)(image())


@pytest.mark.slow
def test_it_needs_no_import_and_no_compiler():
    script = """
import sys, torch
model, x = torch.nn.Conv2d(3, 8, 3).requires_grad_(False), torch.randn(1, 3, 8, 8)
torch.testing.assert_close(torch.compile(model, backend="slidewin")(x), model(x))
assert sys.modules["slidewin._runtime.compiler"]._loaded
"""
    subprocess.run([sys.executable, "-c", f"import os; os.environ['PATH'] = ''\n{script}"], check=True)


@both_ways
def test_explain_lists_the_steps_in_order(freeze, backend):
    block = Block()
    explanation = slidewin.torch.explain(lambda x: block(x)["logits"].cumsum(1), image(), freeze=freeze)
    ours = [step for step in explanation if "convolution" in step.operators or "addmm" in step.operators]
    assert [(step.operators, step.shape) for step in ours] == [
        (("convolution",), (2, 24, 6, 5)),
        (("convolution", "batch_norm", "relu", "add", "mean"), (2, 24, 6, 5)),
        (("addmm",), (2, 5)),
    ]
    assert all([step.seconds > 0 and step.floor > 0 and not step.reason for step in ours])
    assert [step.operators for step in explanation if step.reason] == [("Python",), ("cumsum",), ("Python",)]
    assert 0 < explanation.share_left < 1
    assert "no kernel for this operator" in repr(explanation).splitlines()[-3]


def test_explain_outlasts_dynamos_limit_of_recompiles(backend):
    with torch._dynamo.config.patch(recompile_limit=1):
        for size in 1, 3:
            explanation = slidewin.torch.explain(nn.Sequential(nn.Conv2d(3, 4, size)), image())
            assert explanation[1].operators == ("convolution",)
