"""One small call of each kind, beside the same thing written with PyTorch's own operators."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional as F

import slidewin

SHAPE = (2, 2, 5, 6)
TARGETS = torch.randperm(42, generator=torch.Generator().manual_seed(0))[:30].view(5, 6).expand(SHAPE)


class Call(NamedTuple):
    ours: Callable
    theirs: Callable
    shapes: tuple = (SHAPE,)

    def inputs(self, seed=0, dtype=torch.float64):
        generator = torch.Generator().manual_seed(seed)
        return tuple(torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in self.shapes)


def _normalised(x, dims):
    """Spelt out, so that every transform applies."""
    centred = x - x.mean(dims, keepdim=True)
    return centred / (centred.square().mean(dims, keepdim=True) + 1e-5).sqrt()


CALLS = {
    "max": Call(lambda x: slidewin.max_pool(x, 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1)),
    "min": Call(lambda x: slidewin.min_pool(x, 3, 2, 1), lambda x: -F.max_pool2d(-x, 3, 2, 1)),
    "indices": Call(
        lambda x: slidewin.max_pool(x, 3, 2, 1, return_indices=True)[0], lambda x: F.max_pool2d(x, 3, 2, 1)
    ),
    "avg": Call(
        lambda x: slidewin.avg_pool(x, 3, 2, 1, ceil_mode=True), lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)
    ),
    "l2": Call(lambda x: slidewin.lp_pool(x, 2, 1), lambda x: F.lp_pool2d(x, 2, 2, 1)),
    "l3": Call(lambda x: slidewin.lp_pool(x, 2, 1, p=3), lambda x: F.lp_pool2d(x.abs(), 3, 2, 1)),
    "linf": Call(lambda x: slidewin.lp_pool(x, 3, 2, 1, p=math.inf), lambda x: F.max_pool2d(x.abs(), 3, 2, 1)),
    "adaptive_max": Call(lambda x: slidewin.adaptive_max_pool(x, (3, 4)), lambda x: F.adaptive_max_pool2d(x, (3, 4))),
    "adaptive_avg": Call(lambda x: slidewin.adaptive_avg_pool(x, (3, 4)), lambda x: F.adaptive_avg_pool2d(x, (3, 4))),
    "unpool": Call(
        lambda x: slidewin.max_unpool(x, TARGETS.to(x.device), (6, 7)),
        lambda x: x.new_zeros(2, 2, 42).scatter(2, TARGETS.flatten(2), x.flatten(2)).view(2, 2, 6, 7),
    ),
    "conv": Call(
        lambda x, weight, bias: slidewin.depthwise_conv(x, weight, bias, (2, 1), 1, activation="silu"),
        lambda x, weight, bias: F.silu(F.conv2d(x, weight, bias, (2, 1), 1, groups=2)),
        (SHAPE, (4, 1, 3, 2), (4,)),
    ),
    "dense": Call(
        lambda x, weight: slidewin.conv(x, weight, padding=1),
        lambda x, weight: F.conv2d(x, weight, padding=1),
        (SHAPE, (3, 2, 3, 2)),
    ),
    "grouped": Call(
        lambda x, weight, bias: slidewin.conv(x, weight, bias, (2, 1), 1, (1, 2), 2, activation="silu"),
        lambda x, weight, bias: F.silu(F.conv2d(x, weight, bias, (2, 1), 1, (1, 2), 2)),
        ((2, 4, 5, 6), (6, 2, 3, 2), (6,)),
    ),
    "transposed": Call(
        lambda x, weight, bias: slidewin.conv_transpose(x, weight, bias, 2, (1, 0), 1, 2, activation="silu"),
        lambda x, weight, bias: F.silu(F.conv_transpose2d(x, weight, bias, 2, (1, 0), 1, 2)),
        ((2, 4, 3, 4), (4, 3, 3, 2), (6,)),
    ),
    "batch_norm": Call(
        lambda x, weight, bias: slidewin.batch_norm(x, None, None, weight, bias, True, activation="gelu"),
        lambda x, weight, bias: F.gelu(_normalised(x, (0, 2, 3)) * weight[:, None, None] + bias[:, None, None]),
        (SHAPE, (2,), (2,)),
    ),
    "frozen_norm": Call(
        lambda x, weight: slidewin.batch_norm(x, x.new_ones(2), x.new_full((2,), 3), weight, eps=1),
        lambda x, weight: (x - 1) / 2 * weight[:, None, None],
        (SHAPE, (2,)),
    ),
    "group_norm": Call(
        lambda x, weight, bias: slidewin.group_norm(x, 1, weight, bias),
        lambda x, weight, bias: _normalised(x, (1, 2, 3)) * weight[:, None, None] + bias[:, None, None],
        (SHAPE, (2,), (2,)),
    ),
    "channel_shuffle": Call(
        lambda x: slidewin.channel_shuffle(x, 2), lambda x: x[:, [0, 3, 1, 4, 2, 5]], ((2, 6, 2, 3),)
    ),
    "pixel_shuffle": Call(lambda x: slidewin.pixel_shuffle(x, 2), lambda x: F.pixel_shuffle(x, 2), ((2, 8, 2, 3),)),
    "pixel_unshuffle": Call(
        lambda x: slidewin.pixel_unshuffle(x, 2), lambda x: F.pixel_unshuffle(x, 2), ((2, 2, 4, 6),)
    ),
}


def value_and_gradients(function, inputs):
    y = function(*inputs)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    return y, *torch.autograd.grad(y, inputs, dy)
