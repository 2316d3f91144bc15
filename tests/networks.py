"""A network that takes every kernel and fusion that only the back end uses."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

from slidewin._cpu import constants, fragments
from slidewin._cpu.jit import KernelPlan
from slidewin._runtime import compiler, linker
from slidewin.torch._backend import region

KERNELS = {"pointwise", "layer_norm", "resample", "transform_input", "transform_output", "pack_all"}
KERNELS |= {"sums", "store_number", "sum_plainly", "attend", "multiply_few_rows", "softmax", "softmax_across"}


class EveryKernel(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stem, self.dense = nn.Conv2d(3, width, 1), nn.Conv2d(width, width, 3, padding=1)
        self.depthwise, self.batch_norm = nn.Conv2d(width, width, 3, groups=width), nn.BatchNorm2d(width)
        self.excite, self.project, self.norm = nn.Conv2d(width, width, 1), nn.Conv2d(width, 19, 1), nn.LayerNorm(19)
        self.eval().requires_grad_(False)
        self.dense.weight[[0, -1], :, 0, 0] = 0  # filters that skip a tap are summed plainly
        self.in_training = nn.BatchNorm2d(19, affine=False, track_running_stats=False)

    def forward(self, x):
        y = self.stem(functional.interpolate(x.tanh(), (21, 18), mode="bilinear"))
        y = self.dense(y).relu() + y
        y = functional.elu(self.batch_norm(self.depthwise(functional.pad(y, (0, 1, 2, 0)))))
        y = self.project(y * self.excite(y.mean((2, 3), keepdim=True)).sigmoid())
        y = self.norm(self.in_training(functional.interpolate(y, (7, 9), mode="bicubic")).permute(0, 2, 3, 1))
        y = functional.scaled_dot_product_attention(y, y, y, is_causal=True) + y.log_softmax(1)
        rows = y.flatten(1)
        y = y + (rows @ rows.T).softmax(1).sum() + rows.softmax(1).view(y.shape)
        y = y + (rows[:1] @ rows.T).tanh().sum()
        return functional.softplus(y) + y.erf() + y.sum(3, keepdim=True)


def without_loading(unloaded, plan):
    with mock.patch.object(compiler, "load", unloaded):
        return linker.loaded(plan)


def run_networks_with(monkeypatch, target, run):
    """`run(program, addresses, resident)` takes the place of the native call. Gives the plans of the kernels."""
    plans = []

    class Unloaded:
        """The plan keeps its arguments, and its kernel may be for another CPU."""

        address = 0

        def __init__(self, source, arguments):
            self.source, self.arguments = source, arguments

    def as_planned(plan):
        if isinstance(plan, KernelPlan):
            return plan
        return KernelPlan(*plan.kernel.source[:3], plan.kernel.arguments, *plan[3:])

    def stand_in(program, resident=None, donated=None):
        program.launches = [launch._replace(kernel=as_planned(launch.kernel)) for launch in program.launches]
        plans.extend(plan for plan, _ in program.launches)
        return SimpleNamespace(nbytes=0, run=lambda team, addresses: run(program, addresses, resident or {}))

    monkeypatch.setattr(fragments, "loaded", partial(without_loading, Unloaded))
    for module in region, constants:
        monkeypatch.setattr(module, "link", stand_in)
    monkeypatch.setattr(region, "host_target", lambda: target)
    monkeypatch.setattr(region.Region, "_in_pytorch", None)
    torch.compiler.reset()
    torch.manual_seed(0)
    return plans


def check_products_in_bfloat16():
    torch.compiler.reset()
    torch.manual_seed(0)
    weight, x = torch.randn(3 * 18, 22).div(5).bfloat16(), torch.randn(1, 2, 101, 22).bfloat16()

    def model(x, weight):
        return functional.scaled_dot_product_attention(*functional.linear(x, weight).chunk(3, -1), is_causal=True)

    actual = torch.compile(model, backend="slidewin")(x, weight)
    torch.testing.assert_close(actual.double(), model(x.double(), weight.double()), rtol=0, atol=0.03)


def check_every_kernel(monkeypatch, target, run, width=67):
    plans = run_networks_with(monkeypatch, target, run)
    model, x = EveryKernel(width), torch.randn(2, 3, 11, 13)
    actual = torch.compile(model, backend="slidewin", options={"freeze": True})(x)
    torch.testing.assert_close(actual.double(), model.double()(x.double()), rtol=0, atol=1e-4)
    assert {plan.generator.__name__ for plan in plans} >= KERNELS
    return plans
