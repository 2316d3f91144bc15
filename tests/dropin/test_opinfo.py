"""PyTorch's own samples and error inputs for the operators that we take."""

from functools import partial

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest")

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import SampleInput

import geometry
import slidewin.torch
from dropin.on_and_off import assert_same_on_and_off, outcome, ran

FAMILIES = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool", "conv")
NAMES = {f"nn.functional.{family}{rank}d" for family in FAMILIES for rank in (1, 2, 3)}
INFOS = [info for info in op_db if info.name in NAMES]
assert len(INFOS) == len(NAMES)

each_operator = pytest.mark.parametrize("info", INFOS, ids=lambda info: info.name.rpartition(".")[2])


def call(info, sample):
    return info(sample.input, *sample.args, **sample.kwargs)


def samples_of(info):
    """Few of a convolution's samples are depthwise, so each comes a second time, made so."""
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=True))
    return samples + [depthwise(sample) for sample in samples if "conv" in info.name]


def depthwise(sample):
    weight, bias = (*sample.args, None)[:2]
    channels = sample.input.shape[1 - weight.ndim]
    weight = torch.randn(2 * channels, 1, *weight.shape[2:], dtype=weight.dtype, requires_grad=True)
    bias = None if bias is None else torch.randn(2 * channels, dtype=weight.dtype, requires_grad=True)
    return SampleInput(sample.input, args=(weight, bias), kwargs={**sample.kwargs, "groups": channels})


def results_and_gradients(info, sample):
    result = call(info, sample)
    y = result[0] if isinstance(result, tuple) else result
    inputs = [value for value in (sample.input, *sample.args) if getattr(value, "requires_grad", False)]
    dy = torch.linspace(-1, 1, y.numel(), dtype=y.dtype).view(y.shape)
    return result, [gradient.flatten() for gradient in torch.autograd.grad(y, inputs, dy)]


@each_operator
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_samples(info):
    """Max pooling has thousands, each a kernel to compile, so a seeded choice is run. The test scale widens it."""
    samples, taken = samples_of(info), set()
    count = len(geometry.seeds(12 if ".max_pool" in info.name else 100))
    for place in geometry.generator(info.name).permutation(len(samples))[:count]:
        assert_same_on_and_off(partial(results_and_gradients, info, samples[place]))
        taken |= ran()
    assert taken


@each_operator
def test_error_inputs(info):
    for error in info.error_inputs("cpu"):
        expected = outcome(partial(call, info, error.sample_input))
        with slidewin.torch.enabled(force=True):
            assert outcome(partial(call, info, error.sample_input)) is expected
        assert issubclass(expected, error.error_type)
