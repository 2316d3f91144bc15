"""A network that multiplies bfloat16 in pairs stays one region, and is as close to float64 as eager PyTorch's is."""

import copy

import pytest
import torch
from torch import nn

import pair_trials
from slidewin._runtime.machine import host_target
from slidewin.torch._backend import layer_rules


class Gated(nn.Module):
    """Its projection's input is scaled as it is staged."""

    def __init__(self):
        super().__init__()
        self.stem, self.excite, self.project = nn.Conv2d(4, 38, 3, 2), nn.Conv2d(38, 38, 1), nn.Conv2d(38, 22, 1)
        self.up, self.head = nn.ConvTranspose2d(22, 12, 4, 2, groups=2), nn.Linear(12, 34)

    def forward(self, x):
        y = self.stem(x).relu()
        y = self.project(y * self.excite(y.mean((2, 3), keepdim=True)).sigmoid())
        return self.head(self.up(y).permute(0, 2, 3, 1))


def error_of(actual, exact):
    return (actual - exact).norm() / exact.norm()


@pytest.mark.parametrize("freeze", [False, True])
def test_inference_under_autocast(freeze, backend, pairs):
    model, x = Gated().eval(), torch.randn(3, 4, 19, 23)
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(x.double())
        with torch.autocast("cpu"):
            ours, theirs = backend.compile(model, freeze)(x), model(x)
    assert error_of(ours, exact) <= 1.1 * error_of(theirs, exact)
    assert len(backend.networks) == 1 and not backend.left
    assert any([step.fusion.x_scale for step in backend.steps])
    assert pair_trials.in_pairs(pairs) == {"correlate"}


def test_a_matrix_unit_is_left_to_pytorch(backend, monkeypatch):
    monkeypatch.setattr(layer_rules, "host_target", lambda: host_target()._replace(features="+amx-bf16"))
    backend.check(Gated().bfloat16(), torch.randn(3, 4, 19, 23).bfloat16(), left=None)
    assert "convolution" in [name for name, reason in backend.left if "matrix unit" in reason]


def test_training_under_autocast(backend, pairs):
    model, x = Gated(), torch.randn(4, 4, 19, 23)

    def gradients(run, model, x):
        with torch.autocast("cpu"):
            y = run(x)
        return torch.cat([each.flatten() for each in torch.autograd.grad(y.square().sum(), model.parameters())])

    wide = copy.deepcopy(model).double()
    exact, theirs = gradients(wide, wide, x.double()), gradients(model, model, x)
    assert error_of(gradients(backend.compile(model), model, x), exact) <= 1.5 * error_of(theirs, exact)
    assert pair_trials.in_pairs(pairs) == {"correlate", "sum_products"}
