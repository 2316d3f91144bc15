"""The kernels that only networks use, against naive references in float64, and beside protected pages."""

import ctypes
import math
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import reference
from fence import Fence
from networks import check_every_kernel
from slidewin._core.memory import Layout
from slidewin._cpu import convolution
from slidewin._cpu.dense.winograd import choice
from slidewin._cpu.dense.winograd import lowering as winograd
from slidewin._runtime.linker import link
from slidewin._runtime.machine import host_target
from slidewin._runtime.threads import own_team


class Residual(nn.Module):
    """Its 3x3 convolution reads and writes channels-last."""

    def __init__(self, channels, filters, groups=1, padding=1):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 3, padding=padding, groups=groups).requires_grad_(False)

    def forward(self, x, residual):
        return self.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) + residual


@pytest.fixture
def transforms(monkeypatch):
    """The sizes of the tiles of each convolution that runs by Winograd's method."""
    sizes = []

    def lower(*arguments):
        sizes.append(arguments[-1])
        winograd.lower_winograd(*arguments)

    monkeypatch.setattr(convolution, "lower_winograd", lower)
    return sizes


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    ("shape", "filters", "groups", "padding"),
    [
        ((1, 8, 8, 16), 16, 1, 1),
        ((3, 9, 7, 17), 33, 1, 1),
        ((2, 1, 2, 15), 31, 1, 1),
        ((1, 13, 6, 7), 9, 1, (0, 2)),
        ((2, 5, 11, 66), 40, 2, 1),
        ((3, 61, 70, 32), 47, 1, 1),
    ],
)
def test_winograd_at_every_edge(shape, filters, groups, padding, size, transforms, backend, monkeypatch):
    monkeypatch.setattr(choice, "TILE_SIZES", [size])
    monkeypatch.setattr(choice, "_MOST_COST", math.inf)
    model, x = Residual(shape[-1], filters, groups, padding), torch.randn(shape)
    parameters = [each.double().numpy() for each in model.parameters()]
    sums = reference.conv(x.double().numpy(), *parameters, padding=padding, groups=groups, channel_axis=-1)
    residual = torch.randn(sums.shape)
    actual = backend.compile(model, freeze=True)(x, residual)
    np.testing.assert_allclose(actual, sums + residual.numpy(), rtol=0, atol=1e-5 * np.abs(sums).max())
    assert transforms == [size]


def test_winograd_of_one_pixel_in_a_dynamic_graph(transforms, backend):
    model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.Conv2d(64, 64, 3, 1, 1), nn.ReLU(), nn.Conv2d(64, 8, 1))
    backend.check(model, torch.randn(2, 3, 1, 1), freeze=True, dynamic=True)
    assert transforms


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_winograd_spreads_no_value_that_is_not_finite(value, transforms, backend):
    model, x = Residual(64, 64), torch.randn(1, 24, 24, 64)
    compiled = backend.check(model, x, x, freeze=True)
    for place in (0, 0), (5, 10), (23, 23):
        broken = x.clone()
        broken[(0, *place, 63)] = value
        backend.compare(compiled, model, broken, x)
    assert transforms


@pytest.mark.parametrize("length", [2, 7, 8, 9, 15, 16, 17, 100, 20_000])
def test_layer_norm_keeps_its_precision_beside_a_large_mean(length, backend):
    x = torch.randn(4, length) + 100
    centred = x.double() - x.double().mean(1, keepdim=True)
    expected = centred / (centred.square().mean(1, keepdim=True) + 0.1).sqrt()
    actual = backend.compile(lambda x: functional.layer_norm(x, [length], eps=0.1))(x)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=3e-5)
    assert backend.networks


@pytest.mark.parametrize("length", [2, 7, 8, 9, 15, 16, 17, 33])
def test_linear_interpolation_along_and_across_the_lanes(length, backend):
    def model(x):
        return [functional.interpolate(each, length, mode="linear", align_corners=True) for each in (x, x.mT)]

    x = torch.randn(1, length + 1, length + 1)
    for actual, rows in zip(backend.compile(model)(x), (x[0], x[0].T), strict=True):
        expected = [np.interp(np.linspace(0, length, length), range(length + 1), row.double()) for row in rows]
        np.testing.assert_allclose(actual[0], expected, rtol=0, atol=3e-5)
    assert backend.networks


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
def test_no_kernel_leaves_its_arrays(at_end, monkeypatch):
    def run_fenced(program, addresses, resident):
        arrays = [*program.inputs, *program.results]
        sizes = [Layout(*array[1:4]).bounds[1] for array in arrays] + [form.nbytes for form in program.temporaries]
        fenced = [Fence(at_end).pages(size)[1] for size in sizes]
        for number, address in (dict(enumerate(addresses)) | resident).items():
            ctypes.memmove(fenced[number].ctypes.data, address, sizes[number])
        places = [memory.ctypes.data for memory in fenced]
        failed = link(program, dict(enumerate(places))).run(own_team(), places[: len(arrays)])
        for result in program.results:
            ctypes.memmove(addresses[result.number], places[result.number], sizes[result.number])
        return failed

    check_every_kernel(monkeypatch, host_target(), run_fenced)


@pytest.mark.parametrize("dynamic", [False, True])
def test_without_winograd_a_huge_value_reaches_only_its_windows(dynamic, transforms):
    model, x = Residual(64, 64), torch.randn(1, 24, 24, 64)
    x[0, 5, 10] = 1e20
    options = {"freeze": True, "winograd": False}
    with torch.no_grad():
        actual = torch.compile(model, backend="slidewin", options=options, dynamic=dynamic)(x, x)
        torch.testing.assert_close(actual[0, 7:], model(x, x)[0, 7:], rtol=0, atol=1e-5)
        assert not transforms
        torch.compile(model, backend="slidewin", options={"freeze": True}, dynamic=dynamic)(x, x)
    assert transforms
