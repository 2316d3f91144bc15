"""Plans for many threads cut finer, and give the very bits of the plan for one."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import accuracy
import geometry
import slidewin
from geometry import pick
from ndimage.calls import random_options
from random_models import RandomModel
from slidewin import ndimage
from slidewin._core import cache
from slidewin._cpu.loops import balance
from slidewin._runtime.threads import running_on
from teams import EagerTeam

COUNTS = 3, 8, 28, 64


@pytest.fixture(autouse=True)
def _any_work_is_worth_cutting(monkeypatch):
    monkeypatch.setattr(balance, "_LEAST_TASK_CYCLES", 10)
    monkeypatch.setattr(balance, "_CYCLES_PER_TILE", 0)
    yield
    cache.clear()
    balance._best_counts.cache_clear()


def check_same_bits(call, counts=COUNTS):
    """`call` gives a list of results. Returns whether the plan for the most threads was finer than that for one."""
    with running_on(alone := EagerTeam(1)):
        expected = call()
    for threads in counts:
        with running_on(team := EagerTeam(threads, most=5)):
            for found, wanted in zip(call(), expected, strict=True):
                accuracy.assert_same_bits(found, wanted)
    return team.tasks > alone.tasks


def with_gradients(function, *arrays):
    tensors = [geometry.to_tensor(array).requires_grad_() for array in arrays]
    y = function(*tensors)
    return [y, *torch.autograd.grad(y, tensors, y.detach())]


@pytest.mark.slow
@pytest.mark.parametrize("seed", geometry.seeds(2))
@pytest.mark.parametrize("name", ["max_pool", "avg_pool", "lp_pool", "adaptive_avg_pool"])
def test_pools(name, seed):
    rng, finer = geometry.generator("same bits", name, seed), []
    for values in geometry.hard_values, geometry.values, geometry.values:
        shape, options = geometry.pool_case(rng, name, elements=60_000)
        x = values(rng, shape, pick(rng, ("float32", "float32", "float16")))
        finer.append(check_same_bits(partial(with_gradients, partial(getattr(slidewin, name), **options), x), (5, 28)))
    assert any(finer) or name.startswith("adaptive")  # whose few cells may be tasks already


@pytest.mark.slow
@pytest.mark.parametrize("seed", geometry.seeds(2))
@pytest.mark.parametrize("name", ["depthwise_conv", "conv", "conv_transpose"])
def test_convolutions(name, seed):
    rng, finer = geometry.generator("same bits", name, seed), []
    make = geometry.conv_case if name == "depthwise_conv" else partial(geometry.dense_case, transposed=name != "conv")
    for _ in range(3):
        shape, weight_shape, options = make(rng, elements=30_000)
        operands = [
            geometry.values(rng, each, "float32") for each in geometry.conv_shapes(shape, weight_shape, options)
        ]
        call = partial(with_gradients, partial(getattr(slidewin, name), **options), *operands)
        finer.append(check_same_bits(call, (5, 28)))
    assert any(finer)


@pytest.mark.parametrize("channels", [17, 33, 48, 200])
@pytest.mark.parametrize("size", [1, 3])
def test_wide_layers(channels, size):
    """Their last tile of channels is short, or steps back into the one before."""
    rng = geometry.generator("wide", channels)
    x = geometry.values(rng, (1, 15, 9, channels), "float32")
    for function, filters in (slidewin.conv, (130, channels)), (slidewin.depthwise_conv, (channels, 1)):
        weight = geometry.values(rng, (*filters, size, size), "float32")
        call = partial(with_gradients, partial(function, padding="same", channel_axis=-1), x, weight)
        assert check_same_bits(call) or function is slidewin.depthwise_conv


@pytest.mark.parametrize(
    "name", ["uniform_filter", "gaussian_filter", "maximum_filter", "correlate", "median_filter", "binary_opening"]
)
def test_filters(name):
    rng = geometry.generator("same bits", name)
    for shape in (300, 211), (40, 37, 90):
        x = geometry.values(rng, shape, "float32")
        function = partial(getattr(ndimage, name), x, **random_options(rng, name, x))
        check_same_bits(lambda function=function: [function()])
    check_same_bits(lambda: [ndimage.uniform_filter(np.exp(x.reshape(-1, 90)), 31)])  # which has running sums


@pytest.mark.parametrize("function", [slidewin.median_pool, slidewin.std_pool])
def test_statistics(function):
    x = geometry.values(geometry.generator(), (300, 411), "float64")
    check_same_bits(lambda: [function(x, size, 1, "same") for size in (3, (1, 100), 21)])


class Gated(nn.Module):
    """It has channels' means after a depthwise and a grouped convolution, Winograd's method, and a classifier."""

    def __init__(self):
        super().__init__()
        self.stem, self.dense, self.expand = (
            nn.Conv2d(3, 40, 3, 2, 1),
            nn.Conv2d(40, 64, 3, 1, 1),
            nn.Conv2d(64, 144, 1),
        )
        self.depthwise, self.grouped = (nn.Conv2d(144, 144, 3, 1, 1, groups=groups) for groups in (144, 9))
        self.norm, self.excite, self.head = nn.BatchNorm2d(64), nn.Conv2d(144, 144, 1), nn.Linear(144, 100)

    def forward(self, x):
        y = self.expand(self.norm(self.dense(self.stem(x).relu()))).relu()
        for layer in self.depthwise, self.grouped:
            y = layer(y).relu()
            y = y * self.excite(y.mean((2, 3), keepdim=True)).sigmoid()
        return [y, self.head(y.mean((2, 3)))]


@pytest.mark.parametrize("batch", [1, pytest.param(6, marks=pytest.mark.slow)])
def test_a_frozen_network(batch):
    torch.compiler.reset()
    torch.manual_seed(0)
    compiled = torch.compile(Gated().eval(), backend="slidewin", options={"freeze": True}, dynamic=False)
    with torch.no_grad():
        assert check_same_bits(partial(compiled, torch.randn(batch, 3, 56, 60)), (8, 28))


def training_step(compiled, model, inputs):
    torch.manual_seed(0)
    results = [y for y in compiled(*[x.clone() for x in inputs]) if y.requires_grad]
    leaves = list(model.parameters())
    if not (results and leaves):
        return []
    return [*results, *torch.autograd.grad(results, leaves, [y.detach() for y in results], materialize_grads=True)]


@pytest.mark.slow
def test_a_training_step():
    torch.compiler.reset()
    model = Gated()
    compiled = torch.compile(model, backend="slidewin", dynamic=False)
    assert check_same_bits(partial(training_step, compiled, model, [torch.randn(6, 3, 56, 60)]), (4, 28))


@pytest.mark.slow
@pytest.mark.parametrize("seed", geometry.seeds(4))
def test_random_networks(seed):
    torch.compiler.reset()
    model = RandomModel(seed).eval()
    compiled, inputs = torch.compile(model, backend="slidewin", options={"freeze": seed % 2 == 0}), model.inputs()
    with torch.no_grad():
        check_same_bits(lambda: list(compiled(*[x.clone() for x in inputs])), (5, 28))
