"""Under Winograd's method a value reaches only its own windows, and ordinary data is not summed plainly."""

import math

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn
from torch.nn import functional

from slidewin._cpu import convolution
from slidewin._cpu.dense.winograd import choice, tiles, weight_gradient
from slidewin._cpu.dense.winograd import lowering as winograd
from slidewin._ops.formulas import X
from slidewin.torch._backend import region

BOUND = 2e-5
"""Of Σ |w| Σ |x|: over the channels, the largest weight times the sum of the output's own window."""


class Layer(nn.Module):
    """Its 3x3 convolution reads and writes channels-last, and has an epilogue."""

    def __init__(self, weight, groups, padding):
        super().__init__()
        self.weight, self.groups, self.padding = nn.Parameter(weight, requires_grad=False), groups, padding

    def forward(self, x, residual):
        sums = functional.conv2d(x.permute(0, 3, 1, 2), self.weight, padding=self.padding, groups=self.groups)
        return sums.permute(0, 2, 3, 1) * 0.5 + residual


def plain_sums(x, weight, groups, padding):
    """The naive convolution of a channels-last x."""
    padded = np.pad(x, [(0, 0), *[(each, each) for each in padding], (0, 0)])
    windows = sliding_window_view(padded, (3, 3), axis=(1, 2))
    pairs = zip(np.split(windows, groups, axis=3), np.split(weight, groups), strict=True)
    return np.concatenate([np.einsum("nhwcij,fcij->nhwf", *map(np.ascontiguousarray, pair)) for pair in pairs], axis=3)


class Frozen:
    """A compiled layer, and its reference in float64."""

    def __init__(self, backend, weight, groups, padding, freeze):
        self.compiled = backend.compile(Layer(weight, groups, padding), freeze=freeze)
        self.weight, self.options = weight.double().numpy(), {"groups": groups, "padding": padding}

    def check(self, x, residual=0.0):
        """Each output is judged on the scale of its own window, so a window of zeros must give exactly zero."""
        wide, largest = x.double().numpy(), np.abs(self.weight).max((2, 3), keepdims=True)
        with np.errstate(invalid="ignore"):
            sums = plain_sums(wide, self.weight, **self.options)
            scale = plain_sums(np.abs(wide), np.broadcast_to(largest, self.weight.shape), **self.options)
        residuals = residual * torch.randn(sums.shape)
        actual, expected = self.compiled(x, residuals).numpy(), sums / 2 + residuals.numpy()
        is_finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
        errors, allowed = np.abs(actual[is_finite] - expected[is_finite]), BOUND * (scale[is_finite] / 2 + residual)
        assert (errors <= allowed).all()
        return actual


@pytest.fixture(params=[2, 4])
def frozen(request, backend, monkeypatch):
    """Makes layers that run by Winograd's method, with tiles of either size, and never in PyTorch."""
    sizes = []

    def lower(*arguments):
        sizes.append(arguments[-1])
        winograd.lower_winograd(*arguments)

    monkeypatch.setattr(convolution, "lower_winograd", lower)
    monkeypatch.setattr(choice, "TILE_SIZES", [request.param])
    monkeypatch.setattr(choice, "_MOST_COST", math.inf)
    monkeypatch.setattr(region.Region, "_in_pytorch", None)
    yield lambda weight, groups=1, padding=(1, 1), freeze=True: Frozen(backend, weight, groups, padding, freeze)
    assert set(sizes) == {request.param}


def with_patches(x, value, channels=slice(None)):
    """Patches of several sizes, at every offset within a tile, and at the edges."""
    for top, left, size in (0, 0, 3), (1, 6, 4), (6, 3, 3), (3, 5, 7), (4, 8, 1), (-3, -5, 5), (-1, -1, 1):
        patched = x.clone()
        patched[-1, top:, left:][:size, :size, channels] = value
        yield patched


def test_a_hole_in_a_mask_stays_zero(frozen):
    layer = frozen(torch.ones(32, 32, 3, 3))
    for mask in with_patches(torch.ones(1, 13, 14, 32), 0):
        layer.check(mask)
    for mask in with_patches(torch.zeros(1, 13, 14, 32), 1):
        layer.check(mask)


def test_a_huge_or_missing_value_reaches_only_its_windows(frozen):
    layer, x = frozen(torch.randn(35, 17, 3, 3) / 200), torch.randn(2, 13, 14, 17)
    for value in -1e9, 3e4, 3e38, math.inf, math.nan:
        for channels in slice(None), 16:
            for patched in with_patches(x, value, channels):
                layer.check(patched, residual=1.0)
    layer.check(torch.full_like(x, -3e38))


def test_each_filter_is_judged_by_the_channels_that_it_reads(frozen):
    """The groups end inside a vector. Filter 3 reads one channel, and channel 7 is on a scale of its own."""
    weight, x = torch.randn(38, 33, 3, 3), torch.randn(1, 13, 14, 66)
    weight[3, :5] = weight[3, 6:] = 0
    weight[:19, 7] *= 1e-9
    x[..., 7] *= 1e9
    layer = frozen(weight, groups=2)
    for value, channels in (0, slice(33)), (0, slice(33, None)), (0, 5), (1e7, 5), (1e7, 33):
        for patched in with_patches(x, value, channels):
            layer.check(patched)


def test_a_tap_that_a_filter_skips_reaches_nothing(frozen):
    weight = torch.rand(32, 32, 3, 3)
    weight[31, :, 2] = 0
    layer, x = frozen(weight), torch.rand(1, 13, 14, 32)
    for first_row in range(4, 8):
        mask = torch.where(torch.arange(13)[:, None, None] < first_row, 0, x)
        assert not layer.check(mask)[0, :first_row, :, 31].any()


@pytest.mark.parametrize("value", [math.inf, 3e38])
def test_a_weight_whose_transform_is_not_finite(value, frozen):
    """This x is so small that 3e38 overflows neither the plain sum nor the margin."""
    weight = torch.randn(32, 32, 3, 3)
    weight[20, 3, :2, 0] = value
    frozen(weight, padding=(0, 0)).check(1e-6 * torch.randn(1, 13, 14, 32))


def test_windows_in_the_padding_and_pieces_of_rows(frozen, monkeypatch):
    monkeypatch.setattr(tiles, "_PIECE_BYTES", 0)
    layer = frozen(torch.randn(7, 9, 3, 3), padding=(4, 0))
    for patched in with_patches(torch.randn(5, 13, 19, 9), -1e9):
        layer.check(patched.flip(0))
        layer.check(patched)


def test_ordinary_data_is_not_summed_plainly(frozen, monkeypatch):
    """The plain sum gives NaN here, so any tile that took it would be wrong."""
    plain_sum = winograd.plan_plain_sum

    def poisoned(*arguments):
        plan = plain_sum(*arguments)
        epilogue = plan.schedule.epilogue._replace(formula=X * math.inf * 0)
        return plan._replace(schedule=plan.schedule._replace(epilogue=epilogue))

    monkeypatch.setattr(winograd, "plan_plain_sum", poisoned)
    layer, x = frozen(torch.randn(32, 32, 3, 3)), torch.randn(2, 13, 14, 32)
    for ordinary in x, x.relu(), x[:, :1, :1].relu().expand_as(x).contiguous(), 0 * x, 1e-20 * x, 1e20 * x:
        layer.check(ordinary)
    with pytest.raises(AssertionError):
        layer.check(x.index_fill(1, torch.tensor(3), -1e9))


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last])
def test_weights_that_are_not_frozen(format, frozen, monkeypatch):
    monkeypatch.setattr(tiles, "_PIECE_BYTES", 0)
    weight = torch.randn(70, 35, 3, 3).contiguous(memory_format=format)
    layer, x = frozen(weight, groups=2, freeze=False), torch.randn(3, 23, 14, 70)
    for patched in x, *with_patches(x, 1e9):
        layer.check(patched)
        layer.weight[:] = weight.normal_().double().numpy()


@pytest.fixture(params=[2, 4])
def gradients(request, backend, monkeypatch):
    """Gives the gradients of x and of the weight: ours, by Winograd's method, and those in float64."""
    sizes = []
    for name in "lower_winograd", "lower_winograd_weight_gradient":
        lower = getattr(convolution, name)
        monkeypatch.setattr(convolution, name, lambda *given, lower=lower: sizes.append(given[-1]) or lower(*given))
    monkeypatch.setattr(choice, "TILE_SIZES", [request.param])
    monkeypatch.setattr(choice, "_MOST_COST", math.inf)

    def backward(dy, x, weight, padding):
        images, options = (each.permute(0, 3, 1, 2) for each in (dy, x)), ([1, 1], padding, [1, 1], False, [0, 0], 1)
        return torch.ops.aten.convolution_backward(*images, weight, None, *options, [True, True, False])[:2]

    compiled = backend.compile(backward)
    yield lambda *arrays, padding=(1, 1): (
        compiled(*arrays, padding),
        backward(*map(torch.Tensor.double, arrays), padding),
    )
    assert len(sizes) >= 2 and set(sizes) == {request.param}


@pytest.mark.parametrize(
    ("shape", "filters", "padding"),
    [((2, 13, 14, 17), 35, (1, 1)), ((7, 9, 40, 64), 7, (0, 2)), ((1, 70, 5, 3), 16, (4, 1))],
)
def test_both_gradients(shape, filters, padding, gradients, monkeypatch):
    monkeypatch.setattr(tiles, "_PIECE_BYTES", 0)
    sizes = [size + 2 * each - 2 for size, each in zip(shape[1:3], padding, strict=True)]
    arrays = torch.randn(shape[0], *sizes, filters), torch.randn(shape), torch.randn(filters, shape[-1], 3, 3)
    for ours, exact in zip(*gradients(*arrays, padding=padding), strict=True):
        assert (ours - exact).norm() < 2e-6 * exact.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [1, 3e4], ids=["ordinary", "summed plainly"])
def test_16_bits_are_rounded_once(value, dtype, gradients, pairs):
    x, dy, weight = (torch.randn(shape).to(dtype) for shape in [(2, 13, 14, 17), (2, 13, 14, 35), (35, 17, 3, 3)])
    x[1, 5, 6, 3], dy[1, 4:7, 5:8], dy[0, 2, 2] = value, 0, dy[0, 2, 2] * value**0.5
    for ours, exact in zip(*gradients(dy, x, weight), strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=5e-3)


@pytest.mark.parametrize("value", [-1e9, 1e30, math.inf])
def test_a_masked_value_reaches_no_gradient(value, gradients):
    """Where x is huge the loss is masked, and the other way round. An infinity spoils what it does in plain sums."""
    x, dy, weight = torch.randn(2, 13, 14, 17), torch.randn(2, 13, 14, 35), torch.randn(35, 17, 3, 3)
    for huge, masked in (x, dy), (dy, x):
        huge[1, 5:7, 6, 3], masked[1, 4:8, 5:8] = value, 0
        (dx, dweight), (exact_dx, exact) = gradients(dy, x, weight)
        torch.testing.assert_close(dweight.double(), exact, rtol=0, atol=1e-3, equal_nan=True)
        torch.testing.assert_close(dx.double(), exact_dx, rtol=1e-3, atol=1e-3, equal_nan=True)
        huge.normal_(), masked.normal_()


def test_one_filters_mask_and_one_taps_zeros_hold_beside_the_others(gradients):
    x, dy, weight = torch.randn(2, 13, 14, 17), torch.randn(2, 13, 14, 35), torch.randn(35, 17, 3, 3)
    x[:, 5, 6], dy[:, 4:7, 5:8, 3] = 1e7, 0
    (_, dweight), (_, exact) = gradients(dy, x, weight)
    torch.testing.assert_close(dweight[3].double(), exact[3], rtol=0, atol=1e-3)
    dy[:, 1:] = 0
    (_, dweight), _ = gradients(dy, x.normal_(), weight)
    assert not dweight[:, :, 0].any()


def test_an_ordinary_gradient_is_not_summed_plainly(gradients, monkeypatch):
    def poisoned(k, frame, schedule, *_):
        return [k.value(math.nan, schedule.dtype, schedule.lanes)] * 9

    finish = weight_gradient.finish_weight_gradient
    monkeypatch.setattr(weight_gradient, "_summed_plainly", poisoned)
    monkeypatch.setattr(weight_gradient, "finish_weight_gradient", lambda *arguments: finish(*arguments))
    x, dy, weight = torch.randn(2, 13, 14, 32), torch.randn(2, 13, 14, 32), torch.randn(32, 32, 3, 3)
    for ordinary in x, (x - 1.5).relu(), x + 5, 0 * x, 1e-9 * x:
        assert gradients(1e-6 * dy, ordinary, weight)[0][1].isfinite().all()
    assert gradients(dy, 1e30 * x, weight)[0][1].isnan().all()
