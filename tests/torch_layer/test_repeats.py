"""A repeated call goes straight to its program. One that differs from it in any way must not."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import slidewin
from slidewin._arrays.tensors import lookup, programs
from slidewin._core import cache


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    cache.clear()


def images():
    return torch.randn(2, 6, 6, 6)


def pool(x, **options):
    return slidewin.avg_pool(x, 2, **options)


def test_a_repeat_reaches_no_back_end_and_reads_the_new_values(monkeypatch):
    def step(pool, conv):
        torch.manual_seed(len(results) // 2)
        leaves = [each.requires_grad_() for each in (images(), torch.randn(6, 1, 3, 3), torch.randn(6))]
        y = pool(conv(*leaves), 2)
        results.append((y, *torch.autograd.grad(y, leaves, torch.randn(y.shape))))

    results = []
    for _ in range(2):
        step(F.max_pool2d, lambda *operands: F.conv2d(*operands, groups=6))
        step(slidewin.max_pool, slidewin.depthwise_conv)
        assert_close(results[-1], results[-2])
        monkeypatch.setattr(programs, "lower", None)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.double(),
        lambda x: x.transpose(2, 3),
        lambda x: x.reshape(6, 2, 6, 6),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x._neg_view(),
        lambda x: x.requires_grad_(),
        lambda x: x.to("meta"),
    ],
)
def test_another_tensor(change):
    pool(images())
    x = change(images())
    found, expected = pool(x), F.avg_pool2d(x, 2)
    assert_close(found, expected)
    assert found.requires_grad == expected.requires_grad


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "convert",
    [lambda x: torch.nested.nested_tensor(list(x)), torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr],
    ids=["nested", "coo", "csr"],
)
def test_a_tensor_without_strides_is_still_refused(convert):
    x, weight, out = images(), torch.randn(6, 1, 1, 1), images()
    for odd in range(3):
        slidewin.depthwise_conv(x, weight, out=out)
        operands = [convert(each) if number == odd else each for number, each in enumerate((x, weight, out))]
        with pytest.raises(TypeError):
            slidewin.depthwise_conv(*operands[:2], out=operands[2])


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_graph_that_is_recorded_later(pre_dispatch):
    x = images()
    pool(x)
    assert_close(make_fx(lambda x: pool(x), pre_dispatch=pre_dispatch)(x)(-x), F.avg_pool2d(-x, 2))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_backward_pass_that_is_recorded_later(pre_dispatch):
    x = images().requires_grad_()
    y, expected = pool(x), F.avg_pool2d(x, 2)

    def gradient(y, dy):
        return torch.autograd.grad(y, x, dy, retain_graph=True)[0]

    dy = torch.randn_like(y)
    gradient(y, dy)
    recorded = make_fx(lambda dy: gradient(y, dy), pre_dispatch=pre_dispatch)(dy)
    assert_close(recorded(-dy), gradient(expected, -dy))


def test_the_strides_of_a_unit_axis_are_told_apart():
    x = torch.randn(2, 1, 6, 6)
    twin = x.as_strided(x.shape, (36, 1, 6, 1))
    expected = pool(twin).stride()
    cache.clear()
    assert pool(x).stride() != expected == pool(twin).stride()


@pytest.mark.parametrize("size", [2.0, True, (2.0, 2), np.float64(2)], ids=repr)
def test_an_equal_argument_of_a_bad_type_is_still_refused(size):
    for x in (images(), images().numpy()):
        for good in (1, 2, (2, 2), np.int64(2)):
            slidewin.max_pool(x, good)
        with pytest.raises(TypeError, match="kernel_size"):
            slidewin.max_pool(x, size)


def test_a_list_that_has_changed_since():
    x, size = images(), [2, 2]
    slidewin.max_pool(x, size)
    size[0] = 3
    assert_close(slidewin.max_pool(x, size), F.max_pool2d(x, (3, 2)))


def test_grad_mode():
    x = images().requires_grad_()
    with torch.no_grad():
        assert not pool(x).requires_grad
    assert pool(x).requires_grad


def test_observers_that_arrive_later():
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **(kwargs or {}))

    x, tangent, seen = images(), images(), []
    pool(x)
    with Watcher():
        pool(x)
    assert "slidewin::run" in seen
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(pool(forward_ad.make_dual(x, tangent))).tangent, F.avg_pool2d(tangent, 2))
    assert_close(torch.func.vmap(pool)(torch.stack([x, tangent]))[1], F.avg_pool2d(tangent, 2))


def test_autocast_that_starts_later():
    x, weight = images(), torch.randn(6, 1, 3, 3)
    slidewin.depthwise_conv(x, weight)
    with torch.autocast("cpu", torch.bfloat16):
        assert slidewin.depthwise_conv(x, weight).dtype == torch.bfloat16


def test_out_that_overlaps_only_the_second_time():
    slidewin.max_pool(images(), 3, 1, 1, out=images())
    memory = torch.randn(2 * 432)
    x, out = memory[:432].view(2, 6, 6, 6), memory[40:472].view(2, 6, 6, 6)
    expected = F.max_pool2d(x, 3, 1, 1)
    assert slidewin.max_pool(x, 3, 1, 1, out=out) is out
    assert_close(out, expected)


def test_out_has_its_version_bumped_each_time():
    x, out = images(), torch.empty(2, 6, 3, 3)
    for version in (1, 2, 3):
        assert pool(x, out=out)._version == version


def test_a_bias_is_never_taken_for_out():
    x, weight, out = images(), torch.randn(6, 1, 1, 1), images()
    slidewin.depthwise_conv(x, weight, out=out)
    with pytest.raises(ValueError, match="bias"):
        slidewin.depthwise_conv(x, weight, out)


def test_a_bad_index_is_found_the_second_time():
    x = torch.ones(1, 1, 2, 2)
    slidewin.max_unpool(x, torch.zeros(x.shape, dtype=torch.int64), 4)
    with pytest.raises(ValueError, match="indices"):
        slidewin.max_unpool(x, torch.full(x.shape, 16), 4)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 5)
    for batch in range(1, 20):
        pool(torch.ones(batch, 2, 4, 4))
        assert len(cache._entries) == min(batch, 5)


def test_guards_take_no_room_from_programs_and_leave_with_them(monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 5)
    inputs, before = [torch.ones(batch, 2, 4, 4) for batch in range(1, 6)], len(lookup._guards)
    list(map(pool, inputs))
    monkeypatch.setattr(programs, "lower", None)
    list(map(pool, inputs * 3))
    assert len(lookup._guards) == before + 5
    cache.clear()
    assert len(lookup._guards) == before


def test_a_rotation_just_past_the_caches_size_mostly_hits(monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 100)
    inputs, lowered, lower = [torch.ones(batch, 2, 4, 4) for batch in range(1, 111)], [], programs.lower
    list(map(pool, inputs))
    monkeypatch.setattr(programs, "lower", lambda *arguments: lowered.append(1) or lower(*arguments))
    list(map(pool, inputs * 5))
    assert 0 < len(lowered) < 5 * len(inputs) / 4


@pytest.mark.parametrize("size", [torch.Size([2, 2]), np.int32(2), np.array([2, 2])], ids=repr)
def test_other_spellings_of_an_argument_are_remembered_too(monkeypatch, size):
    x = images()
    expected = slidewin.max_pool(x, size)
    monkeypatch.setattr(programs, "lower", None)
    assert_close(slidewin.max_pool(x, size), expected)


def test_an_inference_tensor_is_refused_as_out_each_time():
    x = images()
    pool(x, out=torch.zeros(2, 6, 3, 3))
    with torch.inference_mode():
        out = pool(x, out=torch.zeros(2, 6, 3, 3)).zero_()
    for _ in range(2):
        with pytest.raises(ValueError, match="inference"):
            pool(x, out=out)
    assert not out.any()
