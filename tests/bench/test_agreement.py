"""The check of a network's outputs passes rounding and near-ties, and nothing else."""

import copy

import pytest
import torch

from slidewin._bench.networks import architectures
from slidewin._bench.networks.agreement import Reference, difference
from slidewin._bench.results import WrongResult


def detections(count=50):
    generator = torch.Generator().manual_seed(0)
    boxes, scores = 300 * torch.rand(count, 4, generator=generator), torch.rand(count, generator=generator)
    return {"boxes": boxes, "scores": scores, "labels": torch.randint(91, (count,), generator=generator)}


def picked(fields, index):
    return {name: field[index] for name, field in fields.items()}


def test_rounding_passes_in_any_container():
    y = torch.randn(2, 100)
    assert difference({"out": y * (1 + 1e-5), "aux": (y, None)}, {"out": y, "aux": (y, None)}) is None
    assert difference([y.numpy()], y) is None


@pytest.mark.parametrize(
    "spoil",
    [lambda y: y * 1.002, lambda y: y / 0 * 0, torch.Tensor.double, torch.Tensor.flatten, lambda y: (y, y)],
    ids=["scale", "nan", "dtype", "shape", "count"],
)
def test_a_small_output_is_not_hidden_by_a_large_one(spoil):
    large, small = 1e6 * torch.randn(100), torch.randn(1, 100)
    assert difference((large, spoil(small)), (large, small))


def test_detections_may_be_reordered_and_a_few_may_differ():
    right = detections()
    assert difference([picked(right, torch.randperm(50)[:48])], [right]) is None


@pytest.mark.parametrize("error", [1, torch.nan])
@pytest.mark.parametrize("field", ["boxes", "scores", "labels"])
def test_every_field_of_every_image_counts(field, error):
    right = detections()
    assert "only 0 of 50" in difference([right, right | {field: right[field] + error}], [right, right])


@pytest.mark.parametrize("index", [[], list(range(40)), [0] * 50])
def test_detections_must_not_go_missing(index):
    right = detections()
    assert difference([picked(right, torch.tensor(index, dtype=torch.int64))], [right])


@pytest.mark.parametrize("model", [torch.ones_like, lambda x: x / 0, lambda x: [detections(0)]])
def test_a_reference_that_could_not_tell_is_refused(model):
    with pytest.raises(ValueError, match="nothing can be checked"):
        Reference(model, torch.randn(9), torch.randn(9))


def test_a_result_that_a_later_call_overwrites_is_wrong():
    reference, buffer = Reference(torch.sin, torch.randn(9), torch.randn(9)), torch.empty(9)
    reference.check(torch.sin, "right")
    with pytest.raises(WrongResult):
        reference.check(lambda x: torch.sin(x, out=buffer), "reusing")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("convnext_atto", "stages.2.blocks.1.conv_dw"),  # its branch starts scaled by 1e-6
        ("timm/resnet18", "layer2.1.conv1"),  # and this one by 0
        ("alexnet", "features.0"),  # no norm keeps its activations alive
        ("ssdlite320_mobilenet_v3_large", "backbone.features.0.0.0"),
    ],
)
def test_a_fault_in_one_channel_reaches_the_output(name, layer):
    pytest.importorskip("timm")
    network = architectures.build(name)
    with torch.no_grad():
        reference = Reference(network.model, network.input(1), network.input(1))
        spoilt = copy.deepcopy(network.model)
        spoilt.get_submodule(layer).weight[-1] = 0
        with pytest.raises(WrongResult):
            reference.check(spoilt, "spoilt")


def test_float64_decides_where_eager_rounds_badly():
    class Cancelling(torch.nn.Module):
        def forward(self, x):
            return x + 1e6 - 1e6

    reference = Reference(Cancelling(), torch.randn(9), torch.randn(9))
    reference.check(torch.clone, "more exact")
    with pytest.raises(WrongResult):
        reference.check(lambda x: x * 1.01, "wrong")
