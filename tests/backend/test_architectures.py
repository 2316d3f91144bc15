"""Real architectures, whose batch statistics come from data. `slidewin bench zoo` checks many more."""

import pytest
import timm
import torch

from slidewin._bench.networks import architectures
from slidewin._ops.elementary import Copy, Fill, Pointwise
from slidewin._ops.pool import Pool

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "freeze", "passes"),
    [
        ("lcnet_035", True, 0),
        pytest.param("resnet18", False, None, marks=slow),
        pytest.param("tf_efficientnet_b0", True, 0, marks=slow),
        pytest.param("squeezenet1_1", True, 3, marks=slow),
        pytest.param("shufflenet_v2_x0_5", True, None, marks=slow),
        pytest.param("convnext_atto", True, 0, marks=slow),
        pytest.param("lraspp_mobilenet_v3_large", True, None, marks=slow),
    ],
)
def test_is_one_program_that_agrees_with_eager(name, freeze, passes, backend):
    """`passes` are the steps that only pool, copy or map a tensor."""
    model = architectures.build(name).model
    backend.check(model, torch.randn(2, 3, 97, 128), freeze=freeze, scale=5)
    assert len(backend.networks) == 1
    if passes is not None:
        assert len([step for step in backend.steps if isinstance(step.op, (Pool, Copy, Pointwise, Fill))]) == passes


@pytest.mark.network
@pytest.mark.parametrize("freeze", [False, True])
def test_trained_weights_give_the_same_logits(freeze, backend):
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    smooth = torch.nn.functional.interpolate(torch.randn(4, 3, 14, 14), 224, mode="bicubic")
    backend.check(model, smooth, freeze=freeze)
