"""Whole networks, with the drop-in on and off."""

import copy

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional as F

import slidewin.torch
from dropin.on_and_off import assert_same_on_and_off, output_and_gradients, ran


def mobile_network():
    def separable(channels, outputs, kernel, stride):
        depthwise = nn.Conv2d(channels, channels, kernel, stride, kernel // 2, groups=channels, bias=False)
        return depthwise, nn.BatchNorm2d(channels), nn.ReLU6(), nn.Conv2d(channels, outputs, 1)

    stem = nn.Conv2d(3, 12, 3, padding=1), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 4)
    return nn.Sequential(*stem, *separable(12, 16, 3, 1), nn.AvgPool2d(2), *separable(16, 24, 5, 2), *head)


@pytest.mark.slow
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_training_follows_the_same_curve(memory_format):
    """In float64, where rounding cannot flip a ReLU or a maximum and so part the two runs."""
    initial = mobile_network().to(torch.float64, memory_format=memory_format)
    x, labels = torch.randn(8, 3, 24, 24, dtype=torch.float64), torch.arange(8) % 4

    def train():
        model, losses = copy.deepcopy(initial), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(15):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(model(x), labels))
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < losses[0] / 2
        return losses, model.state_dict(), [parameter.grad for parameter in model.parameters()]

    assert_same_on_and_off(train)
    assert ran() >= {"max_pool2d", "convolution", "convolution_backward", "avg_pool2d_backward"}


def test_float32_parameter_gradients_in_training_mode():
    model, x = mobile_network(), torch.randn(4, 3, 24, 24)
    assert_same_on_and_off(lambda: output_and_gradients(model, x))


def test_a_subclass_that_pads_for_itself():
    from timm import layers

    model = nn.Sequential(
        layers.Conv2dSame(12, 12, 3, stride=2, groups=12), layers.create_pool2d("max", 3, 2, padding="same")
    )
    x = torch.randn(2, 12, 14, 14)
    assert_same_on_and_off(lambda: model(x))
    assert ran() == {"convolution", "max_pool2d"}


@pytest.mark.network
def test_real_weights_give_the_same_logits():
    import timm

    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    x = F.interpolate(torch.randn(2, 3, 14, 14), 224, mode="bicubic")
    with torch.no_grad():
        assert_same_on_and_off(lambda: model(x))
        assert ran() == {"max_pool2d", "adaptive_avg_pool2d"}
        slidewin.torch.disable()
        assert not torch.allclose(*model(x), atol=0.1)  # the logits do depend on the input
