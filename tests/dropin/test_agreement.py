"""Values, dtypes, strides and errors equal PyTorch's in the cases that its own samples leave out."""

import math
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional as F
from torch.testing import assert_close

import geometry
import slidewin.torch
from dropin.on_and_off import assert_same_on_and_off, forms, laid_out, outcome, ran, reasons
from slidewin._core import cache

FAMILIES = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool", "conv")
aten = torch.ops.aten


def random_call(rng, family, rank, dtypes):
    """A function of no arguments, which gives the results and then any gradients. PyTorch refuses some."""

    def each(*choices):
        return [geometry.pick(rng, choices) for _ in range(rank)]

    dtype, channels = geometry.pick(rng, dtypes), geometry.pick(rng, (1, 2, 3, 11, 19))
    batch = geometry.pick(rng, ((), (1,), (2,), (2,)))
    inputs = [laid_out(rng, (*batch, channels, *each(1, 1, 3, 4, 7)), dtype)]
    kernel = each(1, 2, 3, 3)
    # With more padding than this, pools are refused, and some of PyTorch's convolutions crash.
    options = {"stride": each(1, 2), "padding": [geometry.pick(rng, (0, size // 2)) for size in kernel]}
    if family == "conv":
        outputs = channels * geometry.pick(rng, (1, 1, 2))
        inputs += [laid_out(rng, (outputs, 1, *kernel), dtype), torch.ones(outputs, dtype=inputs[0].dtype)]
        options.update(dilation=each(1, 1, 2), groups=channels)
    elif "adaptive" in family:
        options = {"output_size": geometry.pick(rng, (1, each(1, 2, 5)))}
    else:
        options.update(kernel_size=kernel, ceil_mode=bool(rng.integers(2)))
        options.update({"dilation": each(1, 1, 3)} if "max" in family else {"count_include_pad": bool(rng.integers(2))})
    if "max" in family:
        options["return_indices"] = bool(rng.integers(2))
    # PyTorch's backward pass writes outside the gradient for a dilated window that lies wholly in padding.
    training = bool(rng.integers(2)) and not (family == "max_pool" and 3 in options["dilation"])

    def call():
        result = getattr(F, f"{family}{rank}d")(*(tensor.requires_grad_(training) for tensor in inputs), **options)
        results = result if isinstance(result, tuple) else (result,)
        return results, torch.autograd.grad(results[0], inputs, results[0].detach()) if training else ()

    return call


@pytest.mark.slow
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_dtypes_strides_and_errors(family, rank, idle_kernels):
    calls = [
        random_call(geometry.generator(family, rank, s), family, rank, geometry.FLOATS) for s in geometry.seeds(200)
    ]
    expectations = [outcome(call) for call in calls]
    slidewin.torch.enable(force=True)
    for seed, (call, expected) in enumerate(zip(calls, expectations, strict=True)):
        found = outcome(call)
        assert found is expected if isinstance(expected, type) else forms(found[0]) == forms(expected[0]), seed
    assert sum(record.count for record in slidewin.torch.report() if record.ran) > len(calls) / 4


def random_norm_or_shuffle(rng, operator):
    """A function of no arguments, which gives the results and the gradients. PyTorch refuses some."""
    dtype, channels = geometry.pick(rng, geometry.FLOATS), geometry.pick(rng, (1, 4, 4, 8))
    positions = [geometry.pick(rng, (1, 2, 2, 4)) for _ in range(geometry.pick(rng, (0, 1, 2, 2, 2, 3)))]
    x = laid_out(rng, (geometry.pick(rng, (1, 2)), channels, *positions), dtype).requires_grad_()
    parameter_dtype, number = geometry.pick(rng, (x.dtype, x.dtype, torch.float32)), geometry.pick(rng, (1, 2))

    def parameter():
        return torch.ones(2 * channels, dtype=parameter_dtype)[:: geometry.pick(rng, (1, 1, 1, 2))][:channels]

    affine = [parameter().requires_grad_() if rng.integers(3) else None for _ in range(2)]
    if operator == "native_group_norm" and affine[0] is None and torch.__version__ < "2.14":
        affine[1] = None  # PyTorch's own gradient fails for a lone bias
    training = bool(rng.integers(2))
    running = [None, None] if training and rng.integers(2) else [parameter(), parameter()]
    args = {
        "native_batch_norm": (*affine, *running, training, 0.1, 1e-5),
        "native_group_norm": (*affine, *x.shape[:2], math.prod(positions), number, 1e-5),
        "instance_norm": (*affine, None, None, True, 0.1, 1e-5, False),
    }.get(operator, (number,))
    inputs, seed = [each for each in (x, *args) if getattr(each, "requires_grad", False)], int(rng.integers(2**31))

    def call():
        result = getattr(torch, operator)(x, *args)
        results = result if isinstance(result, tuple) else (result,)
        dy = laid_out(geometry.generator(seed), tuple(results[0].shape), dtype)
        gradients = outcome(lambda: forms(torch.autograd.grad(results[0], inputs, dy)))
        return forms(results), gradients

    return call


@pytest.mark.slow
@pytest.mark.parametrize(
    "operator",
    ["native_batch_norm", "native_group_norm", "instance_norm", "channel_shuffle", "pixel_shuffle", "pixel_unshuffle"],
)
def test_dtypes_strides_and_errors_of_norms_and_shuffles(operator, idle_kernels):
    calls = [random_norm_or_shuffle(geometry.generator(operator, seed), operator) for seed in geometry.seeds(300)]
    expectations = [outcome(call) for call in calls]
    slidewin.torch.enable(force=True)
    for seed, (call, expected) in enumerate(zip(calls, expectations, strict=True)):
        assert outcome(call) == expected, seed
    taken = [record.count for record in slidewin.torch.report() if record.ran and record.op == operator]
    assert sum(taken) > len(calls) / 4


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients(family, rank):
    for seed in geometry.seeds(5):
        call = random_call(geometry.generator("values", family, rank, seed), family, rank, ("float32", "float64"))
        expected = outcome(call)
        if not isinstance(expected, type):
            with slidewin.torch.enabled(force=True):
                assert_close(call(), expected)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "pool", [partial(F.max_pool2d, kernel_size=3, stride=2, padding=1), torch.nn.AdaptiveMaxPool2d(4)]
)
def test_nan_infinities_and_ties(pool, memory_format):
    choices = torch.tensor([math.nan, math.inf, 0, 0, 1, 1, *[-math.inf] * 14])
    x = choices[torch.randint(len(choices), (2, 19, 9, 9))].contiguous(memory_format=memory_format).requires_grad_()
    assert_same_on_and_off(lambda: (pool(x), torch.autograd.grad(pool(x).sum(), x)), rtol=0, atol=0)
    assert ran()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_sums_are_rounded_once(dtype):
    x, weight = (torch.randint(-8, 9, shape).div(4) for shape in [(2, 12, 9, 9), (12, 1, 3, 3)])
    expected = F.conv2d(x, weight, groups=12).to(dtype), F.avg_pool2d(x, 2).to(dtype)
    slidewin.torch.enable(force=True)
    found = F.conv2d(x.to(dtype), weight.to(dtype), groups=12), F.avg_pool2d(x.to(dtype), 2)
    assert_close(found, expected, rtol=0, atol=0)
    assert ran() == {"convolution", "avg_pool2d"}


X, WEIGHT = torch.arange(288.0).view(2, 4, 6, 6).sin(), torch.arange(36.0).view(4, 1, 3, 3).cos()


@pytest.mark.parametrize(
    "call",
    [
        lambda: aten.max_pool2d(X, [2], []),
        lambda: aten.avg_pool2d(X, [3], [2], [1], False, False, 5),
        lambda: F.conv2d(X, WEIGHT, stride=[2], padding=[1], dilation=[1], groups=4),
        lambda: F.conv2d(X[0], WEIGHT, padding="same", groups=4),
        lambda: F.conv2d(X, WEIGHT.to(memory_format=torch.channels_last), groups=4),
        lambda: F.conv2d(X, WEIGHT.view(2, 2, 3, 3), groups=2),
        lambda: F.conv_transpose2d(X[0], WEIGHT, stride=[2], output_padding=[1], groups=4),
        lambda: F.adaptive_avg_pool2d(X, (None, 4)),
        lambda: F.lp_pool2d(X, 2, 2),
        lambda: F.max_pool2d(torch._neg_view(X), 2),
    ],
)
def test_other_spellings_are_taken(call):
    assert_same_on_and_off(call)
    assert ran()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: F.conv2d(X.long(), WEIGHT.long().view(1, 4, 3, 3)), "dtype int64"),
        (lambda: F.max_pool2d(X.to(torch.int32), 2), "dtype int32"),
        (lambda: F.max_pool2d(torch.quantize_per_tensor(X, 0.1, 9, torch.quint8), 2).int_repr(), "dtype quint8"),
        (lambda: F.max_pool2d(X[:0], 2), "empty"),
        (lambda: F.conv2d(X[:0], WEIGHT, groups=4), "empty"),
        (lambda: F.max_pool2d(X[..., :2, :2], 2, 1, 1, 3, return_indices=True), "wholly in padding"),
    ],
)
def test_what_is_passed_on_says_why(call, reason):
    assert_same_on_and_off(call)
    assert not ran()
    assert any(reason in given for given in reasons())


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.max_pool2d(X, 2, padding=2),
        lambda: F.max_pool2d(X, 2, stride=0),
        lambda: F.max_pool2d(X, 2, stride=2**40),
        lambda: F.max_pool2d(X, (2, 2, 2)),
        lambda: F.max_pool2d(X[0, 0], 2),
        lambda: F.avg_pool2d(X, 7),
        lambda: F.avg_pool2d(X, 2, divisor_override=0),
        lambda: F.avg_pool3d(X, 5, padding=2),
        lambda: F.adaptive_avg_pool2d(X, -1),
        lambda: F.conv2d(X, WEIGHT.double(), groups=4),
        lambda: F.conv2d(X, WEIGHT[:3], groups=4),
        lambda: F.conv2d(X, WEIGHT, torch.ones(3), groups=4),
        lambda: F.conv2d(X, WEIGHT, padding=-1, groups=4),
        lambda: F.conv2d(X, WEIGHT, dilation=3, groups=4),
        lambda: aten.avg_pool2d_backward(X, X, [2, 2], [2, 2], [0, 0], False, True, None),
        lambda: aten.adaptive_max_pool2d_backward(X, X, X),
    ],
)
def test_errors_are_pytorchs_own(call):
    with pytest.raises(Exception) as off:
        call()
    slidewin.torch.enable(force=True)
    with pytest.raises(Exception) as on:
        call()
    assert (on.type, str(on.value)) == (off.type, str(off.value))


@pytest.mark.parametrize("left", [0, 16], ids=["freed", "shrunk"])
@pytest.mark.parametrize(
    ("operator", "arguments"),
    [
        ("avg_pool2d_backward", lambda indices: ([2, 2], [2, 2], [0, 0], False, True, None)),
        ("max_pool2d_with_indices_backward", lambda indices: ([2, 2], [2, 2], [0, 0], [1, 1], False, indices)),
        ("_adaptive_avg_pool2d_backward", lambda indices: ()),
        ("adaptive_max_pool2d_backward", lambda indices: (indices,)),
    ],
)
def test_a_pools_gradient_needs_no_memory_of_x(operator, arguments, left):
    """Memory savers free the storage of a saved tensor that they know to be unread."""
    x = X.clone()
    dy, indices = F.max_pool2d(x, 2, return_indices=True)
    call = partial(getattr(aten, operator), dy, x, *arguments(indices))
    expected = call()
    slidewin.torch.enable(force=True)
    for is_known in (False, True):
        cache.clear()
        x.untyped_storage().resize_(X.nbytes)
        for _ in range(2 * is_known):  # the second call leaves a guard
            call()
        x.untyped_storage().resize_(left)
        for _ in range(3):
            assert_close(call(), expected)
    assert ran() == {operator.lstrip("_")}
    assert not (left and reasons())  # without an address, x is not plain


def test_the_layout_follows_pytorchs_choice_of_implementation(monkeypatch):
    x, weight = torch.ones(2, 4, 5, 5, 5).to(memory_format=torch.channels_last_3d), torch.ones(4, 1, 3, 3, 3)

    def strides():
        for use_mkldnn in (True, False):
            monkeypatch.setattr(torch.backends.mkldnn, "enabled", use_mkldnn)
            yield F.conv3d(x, weight, groups=4).stride()

    with torch.backends.__allow_nonbracketed_mutation():
        expected = list(strides())
        slidewin.torch.enable(force=True)
        assert list(strides()) == expected
        monkeypatch.undo()
