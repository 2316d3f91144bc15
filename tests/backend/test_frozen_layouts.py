"""Weights that are packed once must meet their own channels, in every layout and at every size."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import reference
from slidewin._cpu import constants
from slidewin._runtime.machine import host_target
from slidewin.torch._backend import region

LANES = host_target().vector_bytes // 4


@pytest.fixture
def packings(monkeypatch):
    """The names of the kernels that have packed weights. A call that is left to PyTorch fails."""
    names, run_packing = [], constants._run_packing

    def watched(packing, *arguments):
        names.append(packing.plan.kernel.source.generator.__name__)
        run_packing(packing, *arguments)

    monkeypatch.setattr(constants, "_run_packing", watched)
    monkeypatch.setattr(region.Region, "_in_pytorch", None)
    return names


class InOrder(nn.Module):
    """It takes x with its axes in the order in which they lie in memory."""

    def __init__(self, conv, orders):
        super().__init__()
        self.conv, self.orders = conv, orders

    def forward(self, *stored):
        return [self.conv(x.permute(*inverse(order))) for x, order in zip(stored, self.orders, strict=True)]


def inverse(order):
    return sorted(range(len(order)), key=order.__getitem__)


def stored_in(order, x):
    return x.permute(order).clone(memory_format=torch.contiguous_format)


def assert_is_convolution(actual, conv, x):
    weight, bias = (each.detach().double().numpy() for each in conv.parameters())
    options = {"output_padding": 0} if conv.transposed else {}
    options |= {"stride": conv.stride, "padding": conv.padding, "groups": conv.groups}
    expected = reference.conv(x.double().numpy(), weight, bias, **options)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def test_a_multiplier_along_a_batch_that_lies_innermost(backend, packings):
    conv, x = nn.Conv1d(1, 4, 5).requires_grad_(False), torch.randn(200, 32).t()[:, None]
    assert_is_convolution(backend.compile(conv, freeze=True)(x), conv, x)
    assert packings == ["pack_all"]


def test_a_multiplier_on_the_planes_of_another_convolution(backend, packings):
    first, second = nn.Conv2d(3, 32, 3).requires_grad_(False), nn.Conv2d(1, 2, 3).requires_grad_(False)

    def model(x):
        planes = first(x).reshape(-1, 1, 30, 30)
        return second(planes)

    x = torch.randn(1, 3, 32, 32)
    assert_is_convolution(backend.compile(model, freeze=True)(x), second, first(x).reshape(-1, 1, 30, 30))
    assert "pack_all" in packings


KINDS = {
    "depthwise": (False, LANES + 3, LANES + 3, LANES + 3),
    "multiplier": (False, 3, 6, 3),
    "one channel": (False, 1, 4, 1),
    "grouped": (False, 6, 10, 2),
    "dense": (False, 5, LANES + 1, 1),
    "transposed depthwise": (True, LANES + 3, LANES + 3, LANES + 3),
    "transposed grouped": (True, 6, 10, 2),
}
"""Whether each is transposed, and its channels, filters and groups."""


def convolution_of(kind, rank):
    is_transposed, channels, filters, groups = KINDS[kind]
    layer = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    return layer(channels, filters, 3, 1 + is_transposed, 1, groups=groups).requires_grad_(False)


def check_orders(backend, conv, orders, shapes):
    """All layouts share one region, and so do all sizes. So they share any packed weights that look alike."""
    compiled = backend.compile(InOrder(conv, orders), freeze=True, dynamic=True)
    for batch, *lengths in shapes:
        x = torch.randn(batch, conv.in_channels, *lengths)
        for actual in compiled(*[stored_in(order, x) for order in orders]):
            assert_is_convolution(actual, conv, x)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "one channel" else pytest.mark.slow) for kind in KINDS]
)
def test_every_order_of_axes_at_batches_around_a_vector(kind, backend, packings):
    shapes = [(batch, 21) for batch in (LANES + 1, LANES - 1, LANES, 2 * LANES + 5, 2)]
    check_orders(backend, convolution_of(kind, 1), list(itertools.permutations(range(3))), shapes)
    assert packings


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_order_of_an_images_axes(kind, backend, packings):
    shapes = [(LANES + 1, 7, 21), (LANES, 23, 5), (2, 9, 37)]
    check_orders(backend, convolution_of(kind, 2), list(itertools.permutations(range(4))), shapes)
    assert packings


def test_images_of_other_sizes_share_packed_weights(backend, packings):
    shapes = [(2, 20, 25), (3, 31, 18)]
    check_orders(backend, convolution_of("depthwise", 2), [(0, 2, 3, 1)], shapes)
    assert packings == ["pack_all"]
