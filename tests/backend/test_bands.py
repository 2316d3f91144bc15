"""Neighbouring steps that run in bands of rows give what they give on the whole image."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def inverted_residual(channels, wide):
    expand, project = nn.Conv2d(channels, wide, 1), nn.Conv2d(wide, channels, 1)
    return Residual(expand, nn.ReLU6(), nn.Conv2d(wide, wide, 3, padding=1, groups=wide), nn.ReLU6(), project)


def random_layer(rng, rank, channels):
    def of_rank(name):
        return getattr(nn, name.format(rank))

    size, stride = rng.choice([1, 2, 3, 3, 5]), rng.choice([1, 1, 1, 2])
    padding, dilation, conv = rng.randint(0, size // 2), rng.choice([1, 1, 2]), of_rank("Conv{}d")
    return rng.choice(
        [
            lambda: conv(channels, channels, size, stride, padding, dilation),
            lambda: conv(channels, channels, size, stride, padding, dilation, groups=channels),
            lambda: of_rank("MaxPool{}d")(size, stride, padding, ceil_mode=rng.random() < 0.5),
            lambda: of_rank("AvgPool{}d")(size, stride, padding, rng.random() < 0.5, rng.random() < 0.5),
            lambda: Residual(conv(channels, channels, 3, padding=1, groups=channels), conv(channels, channels, 1)),
        ]
    )()


@pytest.mark.parametrize("seed", [*range(5), *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 30)]])
def test_random_chains(seed, backend, small_bands):
    rng = random.Random(seed)
    rank, channels = rng.choice([1, 2, 2, 2, 3]), rng.choice([3, 16, 19])
    layers = [each for _ in range(3) for each in (random_layer(rng, rank, channels), nn.LeakyReLU())]
    x = torch.randn(1, channels, rng.randint(150, 200), *[57, 58][: rank - 1])
    backend.check(nn.Sequential(*layers).eval(), x, freeze=rng.random() < 0.5)
    assert backend.networks[-1].loops or rank == 1  # PyTorch traces a 1-D pool as one of a single row


def test_a_large_block_runs_in_bands_and_its_wide_arrays_are_never_whole(backend):
    x = torch.randn(1, 16, 160, 160)
    backend.check(inverted_residual(16, 96).eval(), x, freeze=True)
    (network,) = backend.networks
    (loop,) = network.loops
    wide = [step.output for step in network.steps if step.output.shape[1] == 96]
    assert len(loop.places) >= 3
    assert max(array.shape[2] for array in wide) <= 160 // 4


def test_heavy_layers_are_not_computed_twice(backend):
    model = nn.Sequential(*[nn.Conv2d(128, 128, 5, padding=2) for _ in range(2)]).eval()
    backend.check(model, torch.randn(1, 128, 64, 64))
    assert not backend.networks[-1].loops


def test_an_array_that_is_needed_later_ends_a_chain(backend, small_bands):
    first, second, third = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))

    def model(x):
        y = first(x)
        z = third(second(y))
        return torch.cat([functional.avg_pool2d(y, 2), functional.avg_pool2d(z, 2)], 1), y.flip(2)

    backend.check(model, torch.randn(1, 8, 40, 9), left=["flip"])
    assert backend.networks[-1].loops


def test_a_spike_spreads_no_further_than_the_windows(backend, small_bands):
    x = torch.randn(1, 8, 64, 12)
    x[0, 0, ::13, 5] = torch.nan
    backend.check(inverted_residual(8, 24).eval(), x)
    assert backend.networks[-1].loops


def test_sizes_that_vary_get_no_bands(backend, small_bands):
    backend.check(inverted_residual(8, 24).eval(), torch.randn(1, 8, 64, 12), dynamic=True)
    assert not backend.networks[-1].loops
