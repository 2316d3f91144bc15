"""The drop-in on CUDA takes the kinds of call that won a race."""

from unittest import mock

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton", reason="the CUDA kernels need Triton")

import torch
from torch.autograd import forward_ad
from torch.nn import functional

import slidewin.torch
from slidewin._core import cache
from slidewin._cuda import launch, support, verdicts
from slidewin.torch._dropin import contest
from slidewin.torch._dropin.rules import FAILED

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("public")]
SIZES = iter(range(1, 100))


@pytest.fixture
def pytorch_takes(stand_in, monkeypatch):
    """Sets the milliseconds of PyTorch's kernel in a race. Each launch of ours takes 50."""
    decide = contest.reason_to_pass_on

    def script(milliseconds):
        def timed(override, program, inputs, theirs):
            def slowed():
                stand_in.milliseconds += milliseconds
                return theirs()

            return decide(override, program, inputs, slowed)

        monkeypatch.setattr(contest, "reason_to_pass_on", timed)

    return script


@pytest.fixture
def x():
    """Each test has a shape of its own, since the gates remember what was passed on."""
    return torch.randn(next(SIZES) + 1, 2, 4, 8, generator=torch.Generator().manual_seed(0))


def outcomes(call, times=3, **settings):
    """Checks a call against PyTorch's, and returns the report's entries."""
    expected = call()
    with slidewin.torch.enabled(cuda=True, **settings):
        for _ in range(times):
            torch.testing.assert_close(call(), expected)
    return {(record.op, record.reason or "taken"): record.count for record in slidewin.torch.report()}


@pytest.mark.parametrize(
    ("theirs", "outcome"), [(100, "taken"), (51, "PyTorch is as fast"), (10, "PyTorch is as fast")]
)
def test_a_race_decides_and_is_remembered(stand_in, pytorch_takes, x, theirs, outcome):
    pytorch_takes(theirs)
    assert outcomes(lambda: functional.avg_pool2d(x, 2)) == {("avg_pool2d", outcome): 3}
    cache.clear()
    verdicts._known.clear()
    stand_in.launches.clear()
    pytorch_takes(5000 / theirs)
    assert outcomes(lambda: functional.avg_pool2d(x, 2)) == {("avg_pool2d", outcome): 3}
    assert len(stand_in.launches) == 3 * (outcome == "taken")


def test_nothing_is_raced_during_a_capture(stand_in, pytorch_takes, x):
    pytorch_takes(100)
    with stand_in.graph(stand_in.CUDAGraph()):
        assert outcomes(lambda: functional.avg_pool2d(x, 2)) == {("avg_pool2d", "on CUDA, and not timed"): 3}
    assert outcomes(lambda: functional.avg_pool2d(x, 2)) == {("avg_pool2d", "taken"): 3}


def test_with_tuning_off_only_force_takes_a_call(stand_in, monkeypatch, x):
    monkeypatch.setenv("SLIDEWIN_CUDA_TUNING", "0")
    assert outcomes(lambda: functional.avg_pool2d(x, 2)) == {("avg_pool2d", "on CUDA, and not timed"): 3}
    assert outcomes(lambda: functional.avg_pool2d(x, 2), force=True) == {("avg_pool2d", "taken"): 3}
    assert len(stand_in.launches) == 3


def test_wrong_kernels_are_not_taken(stand_in, pytorch_takes, x):
    pytorch_takes(100)
    stand_in.after_launch = lambda call, buffers: buffers[1][:4].fill(0)
    with pytest.warns(RuntimeWarning, match="another result"):
        assert outcomes(lambda: functional.avg_pool2d(x, 2)) == {("avg_pool2d", FAILED): 3}


def test_a_win_counts_for_nothing_in_a_process_that_cannot_build_the_kernels(pytorch_takes, monkeypatch, x):
    pytorch_takes(100)
    assert outcomes(lambda: functional.avg_pool2d(x, 2)) == {("avg_pool2d", "taken"): 3}
    cache.clear()
    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setattr(launch.KernelCall, "compile", mock.Mock(side_effect=RuntimeError("no C compiler")))
    assert outcomes(lambda: functional.avg_pool2d(x, 2)) == {("avg_pool2d", FAILED): 3}


def test_the_operators_that_pytorchs_kernel_is_made_of_are_not_taken_in_a_race(pytorch_takes, x):
    pytorch_takes(100)
    assert outcomes(lambda: functional.max_pool2d(x, 2)) == {("max_pool2d", "taken"): 3}


def test_a_stray_index_does_not_condemn_the_kernels(device, x):
    x = x.to(device)
    y, indices = functional.max_pool2d(x, 2, return_indices=True)
    indices[..., -1, -1] = 0
    with slidewin.torch.enabled(cuda=True, force=True):
        dx = torch.ops.aten.max_pool2d_with_indices_backward(torch.ones_like(y), x, 2, 2, 0, 1, False, indices)
    assert dx.sum() == y.numel() - y[..., 0, 0].numel()


def test_without_triton_nothing_is_taken(monkeypatch, request, device, x):
    monkeypatch.setattr(support, "find_spec", lambda name: None)
    support.obstacle.cache_clear()
    request.addfinalizer(support.obstacle.cache_clear)
    x = x.to(device)
    assert outcomes(lambda: functional.avg_pool2d(x, 2), force=True) == {("avg_pool2d", "on CUDA, without Triton"): 3}


def test_batched_gradients_are_checked_too(device, x):
    x = x[0, 0, :2, :4][None].to(device)
    taken = outcomes(lambda: torch.autograd.functional.jacobian(torch.nn.AvgPool2d(2), x, vectorize=True), force=True)
    assert ("avg_pool2d_backward", "taken") in taken


def test_standard_operators_serve_forward_mode(device, monkeypatch, x):
    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setattr(launch.KernelCall, "compile", mock.Mock(side_effect=RuntimeError("no C compiler")))
    x, weight = x.to(device), torch.ones(2, 1, 1, 2, device=device)

    def tangent():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(functional.conv2d(forward_ad.make_dual(x, x), weight, groups=2)).tangent

    with pytest.warns(RuntimeWarning, match="could not be built"):
        outcomes(tangent, force=True)


def training_step(x, weight, bias):
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    y = functional.max_pool2d(functional.conv2d(*leaves, padding=(0, 1), groups=2), 2)
    return y, *torch.autograd.grad(y.sum(), leaves)


def test_each_pass_of_a_training_step_is_raced_and_checked_by_itself(pytorch_takes, x):
    pytorch_takes(1000)
    assert outcomes(lambda: training_step(x, torch.ones(2, 1, 1, 3), torch.ones(2)), times=1) == {
        ("convolution", "taken"): 1,
        ("convolution_backward", "taken"): 1,
        ("max_pool2d", "on CUDA, and timed by its forward and backward parts"): 1,
        ("max_pool2d_with_indices", "taken"): 1,
        ("max_pool2d_with_indices_backward", "taken"): 1,
    }


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("force", [False, True])
def test_a_training_step_on_a_gpu(force):
    operands = [torch.randint(-3, 4, shape, device="cuda").float() for shape in ((64, 2, 96, 96), (2, 1, 1, 3), (2,))]
    reasons = {reason for _, reason in outcomes(lambda: training_step(*operands), force=force)}
    assert reasons == {"taken"} if force else "on CUDA, and not timed" not in reasons
