"""A network with dynamic shapes is replayed as a whole, and each of its steps by paths of its own."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import geometry
import slidewin.torch
from slidewin.torch._backend import region


class Segmenter(nn.Module):
    """It has squeeze-and-excite, a convolution for Winograd, a crop and two interpolations."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU6())
        self.depthwise, self.excite = nn.Conv2d(32, 32, 3, 1, 1, groups=32), nn.Conv2d(32, 32, 1)
        self.project, self.dense, self.head = nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 3, 1, 1), nn.Conv2d(64, 5, 1)

    def forward(self, x):
        a = self.stem(x)
        b = self.depthwise(a).relu()
        b = a + self.project(b * self.excite(b.mean((2, 3), keepdim=True)).sigmoid())
        c = self.dense(functional.max_pool2d(b, 3, 2, 1))
        c = functional.interpolate(c, b.shape[2:], mode="bilinear")
        y = self.head(torch.cat([b, c], 1))[:, :, 1:-1]
        return functional.interpolate(y, scale_factor=2.0) / y.shape[2]


@pytest.fixture(autouse=True)
def only_our_kernels(monkeypatch):
    monkeypatch.setattr(region.Region, "_in_pytorch", None)
    torch.compiler.reset()
    torch.manual_seed(0)


def images(count, batch=1, least=70, most=110):
    for height, width in geometry.generator("images", batch).integers(least, most, (count, 2)).tolist():
        yield torch.randn(batch, 3, height, width + 41)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_a_frozen_network(batch, replays):
    model = Segmenter().eval()
    exact = copy.deepcopy(model).double()
    compiled = torch.compile(model, backend="slidewin", options={"freeze": True}, dynamic=True)
    with torch.no_grad():
        for x in images(14, batch):
            torch.testing.assert_close(compiled(x).double(), exact(x.double()), rtol=0, atol=1e-6)
    assert replays["replayed"] > 50
    assert not replays["dropped"]


@pytest.mark.slow
def test_training(replays):
    model = Segmenter()
    exact, compiled = copy.deepcopy(model).double(), torch.compile(model, backend="slidewin", dynamic=True)
    for x in images(12, batch=2):
        gradients = torch.autograd.grad(compiled(x).square().sum(), list(model.parameters()))
        expected = torch.autograd.grad(exact(x.double()).square().sum(), list(exact.parameters()))
        for actual, wanted in zip(gradients, expected, strict=True):
            torch.testing.assert_close(actual.double(), wanted, rtol=0, atol=1e-4 + 1e-3 * wanted.abs().max().item())
    assert replays["replayed"] > 50


def test_paths_do_not_keep_a_models_weights_alive(replays):
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU()).eval()
    compiled = torch.compile(model, backend="slidewin", options={"freeze": True}, dynamic=True)
    before = {id(each) for each in gc.get_objects() if type(each) is region.Region}
    with torch.no_grad():
        for x in images(5):
            compiled(x)
    (memory,) = [weakref.ref(r.memory) for r in gc.get_objects() if type(r) is region.Region and id(r) not in before]
    assert replays["replayed"]
    del model, compiled
    torch.compiler.reset()
    gc.collect()
    assert memory() is None


def test_the_drop_in(replays):
    model = Segmenter().eval().to(memory_format=torch.channels_last)
    with torch.no_grad():
        for x in images(8):
            with slidewin.torch.enabled(force=True):
                actual = model(x)
            torch.testing.assert_close(actual, model(x), rtol=0, atol=1e-5)
    assert replays["replayed"] > 20
    assert not replays["dropped"]
