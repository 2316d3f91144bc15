"""PyTorch's own samples and error inputs for the operators that we take."""

from functools import partial

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest")

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import SampleInput
from torch.utils._pytree import tree_leaves, tree_map_only

import geometry
import slidewin.torch
from dropin.on_and_off import assert_same_on_and_off, outcome, ran

pytestmark = pytest.mark.slow

FAMILIES = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool", "conv", "conv_transpose")
NAMES = {f"nn.functional.{family}{rank}d" for family in FAMILIES for rank in (1, 2, 3)}
INFOS = [info for info in op_db if info.name in NAMES]
assert len(INFOS) == len(NAMES)

each_operator = pytest.mark.parametrize("info", INFOS, ids=lambda info: info.name.rpartition(".")[2])


def call(info, sample):
    return info(sample.input, *sample.args, **sample.kwargs)


def samples_of(info):
    """Few of a convolution's samples are depthwise, so each comes a second time, made so."""
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=True))
    return samples + [depthwise(sample) for sample in samples if "conv" in info.name and "transpose" not in info.name]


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
    for error in info.error_inputs("cpu") if info.error_inputs_func else ():
        expected = outcome(partial(call, info, error.sample_input))
        with slidewin.torch.enabled(force=True):
            assert outcome(partial(call, info, error.sample_input)) is expected
        assert issubclass(expected, error.error_type)


NORMS_AND_SHUFFLES = {
    "native_batch_norm": {"native_batch_norm", "native_batch_norm_backward"},
    "_native_batch_norm_legit": {"native_batch_norm_legit", "native_batch_norm_backward"},
    "native_group_norm": {"native_group_norm", "native_group_norm_backward"},
    "nn.functional.batch_norm": {"native_batch_norm", "native_batch_norm_backward"},
    "nn.functional.group_norm": {"native_group_norm", "native_group_norm_backward"},
    "nn.functional.instance_norm": {"instance_norm"},
    "nn.functional.channel_shuffle": {"channel_shuffle"},
    "nn.functional.pixel_shuffle": {"pixel_shuffle"},
    "nn.functional.pixel_unshuffle": {"pixel_unshuffle"},
}
"""With the operators that each must run on slidewin."""
each_norm_and_shuffle = pytest.mark.parametrize(
    "info",
    [info for info in op_db if info.name in NORMS_AND_SHUFFLES and not info.variant_test_name],
    ids=lambda info: info.name.rpartition(".")[2],
)


def results_gradients_and_operands(info, sample):
    """On copies of the operands, which show any update of running statistics."""
    args, kwargs = tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad),
        ((sample.input, *sample.args), sample.kwargs),
    )
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    result = info(*args, **kwargs)
    y = result[0] if isinstance(result, tuple) else result
    dy = torch.linspace(-1, 1, y.numel(), dtype=y.dtype).view(y.shape)
    inputs = [operand for operand in operands if operand.requires_grad]
    return result, torch.autograd.grad(y, inputs, dy, allow_unused=True), operands


@each_norm_and_shuffle
def test_samples_of_norms_and_shuffles(info):
    taken = set()
    for sample in info.sample_inputs("cpu", torch.float64, requires_grad=True):
        assert_same_on_and_off(partial(results_gradients_and_operands, info, sample))
        taken |= ran()
    assert taken >= NORMS_AND_SHUFFLES[info.name]


def test_error_inputs_of_norms_and_shuffles():
    for info in op_db:
        if info.name in NORMS_AND_SHUFFLES:
            test_error_inputs(info)
