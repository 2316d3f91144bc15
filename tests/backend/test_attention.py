"""Attention, products of many matrices, and products of a few rows."""

import math

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention

import geometry
import pair_trials
from geometry import between, pick
from slidewin._ops.attention import Attention
from slidewin.torch._backend import region

DTYPES = torch.float32, torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16


def shuffled(rng, *shape, dtype=torch.float32, keeps_last=False):
    """A tensor whose axes lie in any order in memory."""
    order = [*rng.permutation(len(shape) - keeps_last).tolist(), len(shape) - 1][: len(shape)]
    return torch.randn([shape[dim] for dim in order]).to(dtype).permute([order.index(dim) for dim in range(len(shape))])


def attentions(backend):
    return [step for step in backend.steps if isinstance(step.op, Attention)]


def naive(q, k, v, mask=None, is_causal=False):
    q, k, v = (each.double().repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (q, k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1).nan_to_num(0) @ v


@pytest.mark.parametrize("seed", geometry.seeds(14))
def test_random_attention(seed, backend):
    rng = geometry.generator("attention", seed)
    dtype, batch, groups, shared = pick(rng, DTYPES), between(rng, 1, 3), between(rng, 1, 3), pick(rng, (1, 1, 2))
    queries, keys = (pick(rng, (1, 5, 95, 97, 200, *geometry.LANE_EDGES)) for _ in range(2))
    depth, heads = pick(rng, (1, 7, 16, 40)), groups * shared
    q = shuffled(rng, batch, heads, queries, depth, dtype=dtype, keeps_last=True)
    k, v = (shuffled(rng, batch, groups, keys, depth, dtype=dtype, keeps_last=True) for _ in range(2))
    mask_shape = [pick(rng, (1, size)) for size in (batch, heads, queries)] + [keys]
    mask = pick(rng, (None, None, shuffled(rng, *mask_shape, dtype=dtype), shuffled(rng, *mask_shape) > -0.3))
    is_causal = mask is None and rng.random() < 0.5

    def model(q, k, v, mask):
        return attention(q, k, v, mask, is_causal=is_causal, enable_gqa=shared > 1)

    y = backend.check(model, q, k, v, mask, left=None)(q, k, v, mask)
    assert not [name for name, _ in backend.left if "attention" in name]
    backend.assert_same(y, torch.empty_like(y).copy_(naive(q, k, v, mask, is_causal)))


@pytest.mark.parametrize(("queries", "keys", "depth"), [(5, 1, 1), (49, 97, 7), (97, 192, 16), (33, 195, 40)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_in_pairs(queries, keys, depth, is_causal, backend, pairs):
    rng = geometry.generator(queries, is_causal)
    q, k, v = (
        shuffled(rng, 2, 3, size, depth, dtype=torch.bfloat16, keeps_last=True) for size in (queries, keys, keys)
    )
    k = k[:1].expand_as(k)
    y, exact = backend.compile(attention)(q, k, v, is_causal=is_causal), naive(q, k, v, is_causal=is_causal)
    assert (y - exact).norm() <= 1.1 * (attention(q, k, v, is_causal=is_causal) - exact).norm()
    assert pair_trials.in_pairs(pairs) == {"attend"}


def test_no_pair_holds_a_value_after_the_last_query(backend, pairs):
    q, k, v = (torch.randn(1, 2, length, 16).bfloat16() for length in (21, 30, 30))
    expected = naive(q, k, v, is_causal=True).bfloat16()
    v[:, :, 21:] = math.nan
    backend.assert_same(backend.compile(attention)(q, k, v, is_causal=True).contiguous(), expected)


def test_scores_that_are_huge_nan_or_all_masked(backend):
    q, k, v = (torch.randn(1, 1, length, 8) for length in (20, 300, 300))
    mask = torch.zeros(20, 300)
    mask[0], mask[1, :200], mask[2, 100:], mask[3, 250], mask[4, 7] = -math.inf, -math.inf, -math.inf, 1e30, math.nan
    mask[5], q[0, 0, 6] = torch.linspace(-300, 300, 300), q[0, 0, 6] * 1000
    expected = naive(q, k, v, mask).float()
    expected[0, 0, 4] = math.nan
    backend.assert_same(backend.compile(attention)(q, k, v, mask), expected, scale=5)
    spelt_out = backend.compile(lambda q, k, v, mask: (q @ k.mT / math.sqrt(8) + mask).softmax(-1) @ v)
    expected[0, 0, 0] = math.nan
    backend.assert_same(spelt_out(q, k, v, mask), expected, scale=5)
    assert len(attentions(backend)) == 2


SPELLINGS = {
    "plain": lambda q, k, v, bias: (q @ k.mT * 0.25 + bias).softmax(-1) @ v,
    "masked": lambda q, k, v, bias: (q @ k.mT).tanh().masked_fill(bias > 1, -1e9).softmax(-1) @ v,
    "values first": lambda q, k, v, bias: (v.mT @ (q @ k.mT).softmax(-1).mT).relu(),
    "keys first": lambda q, k, v, bias: v.mT @ (k @ q.mT).softmax(-2),
    "einsum": lambda q, k, v, bias: torch.einsum(
        "bhqk,bhkd->bqhd", torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v
    ).flatten(2),
    "baddbmm": lambda q, k, v, bias: torch.baddbmm(bias, q[0], k[0].mT, alpha=0.5).softmax(2) @ v[1],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_attention_that_is_spelt_out(name, backend):
    q, k, v = (torch.randn(2, length, 3, width).transpose(1, 2) for length, width in ((37, 12), (110, 12), (110, 21)))
    backend.check(SPELLINGS[name], q, k, v, torch.randn(3, 37, 110))
    assert len(attentions(backend)) == 1
    assert all([math.prod(step.output.shape) <= 2 * 3 * 110 * 21 for step in backend.steps if "softmax" in step.names])


@pytest.mark.parametrize(
    "model",
    [
        lambda q, k, v: ((shares := (q @ k.mT).softmax(-1)) @ v, shares),
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: (q @ k.mT).softmax(1) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1)[..., :9] @ v[..., :9, :],
        lambda q, k, v: (q @ k.mT).log_softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).transpose(0, 1).softmax(-1) @ v,
        lambda q, k, v: (shares := (q @ k.mT).softmax(-1)) @ shares,
    ],
)
def test_what_only_looks_like_attention(model, backend):
    backend.check(model, *torch.randn(3, 2, 2, 20, 20))
    assert not attentions(backend)


def test_a_long_sequence_stores_no_scores(backend, monkeypatch):
    sizes, link = [], region.link
    monkeypatch.setattr(
        region, "link", lambda program, *rest: sizes.extend(program.temporaries) or link(program, *rest)
    )
    backend.check(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *torch.randn(3, 1, 2, 2000, 8))
    assert sum([form.nbytes for form in sizes]) < 2000 * 2000 // 4


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(24, 3, 40, dropout=0, batch_first=True)

    def forward(self, x):
        return self.layer(x)


def test_an_encoder_is_one_region_at_any_length(backend, small_turns):
    model = Encoder().eval()
    compiled = backend.check(model, torch.randn(4, 30, 24), freeze=True, dynamic=True)
    for length in 2, 7, 49, 130, 50, 51:
        backend.compare(compiled, model, torch.randn(4, length, 24))
    backend.assert_kernels_ran()


def test_training(backend):
    backend.check_training(
        Encoder(), torch.randn(2, 30, 24), left={"scaled_dot_product_flash_attention_for_cpu_backward"}
    )


def test_training_where_it_is_spelt_out(backend):
    backend.check_training(SPELLINGS["plain"], *torch.randn(4, 2, 3, 20, 20))


@pytest.mark.parametrize("seed", geometry.seeds(14))
def test_random_products(seed, backend):
    rng = geometry.generator("products", seed)
    dtype, batch = pick(rng, DTYPES), [between(rng, 1, 4) for _ in range(between(rng, 0, 3))]
    rows, terms, columns = (pick(rng, (1, 2, 3, 5, 6, 70, *geometry.LANE_EDGES)) for _ in range(3))
    a = shuffled(rng, *batch, rows, terms, dtype=dtype)
    b = shuffled(rng, *[pick(rng, (1, size, size)) for size in batch], terms, columns, dtype=dtype)
    addend = shuffled(rng, *[pick(rng, (1, size)) for size in (*batch, rows, columns)], dtype=dtype)
    backend.check(lambda a, b, addend: (a @ b + addend).relu(), a, b, addend)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_few_rows_read_the_weight_in_place(is_transposed, rows, dtype, backend):
    x, weight = torch.randn(rows, 2100).to(dtype), torch.randn(1111, 2100).to(dtype).T
    backend.check(lambda x, weight: (x @ weight).relu(), x, weight if is_transposed else weight.contiguous())


def test_a_few_columns_for_each_head(backend):
    """The batch's two axes do not merge, so that each sample takes a launch of its own."""
    backend.check(lambda a, b: a.transpose(1, 2) @ b, torch.randn(2, 40, 3, 64), torch.randn(2, 3, 64, 2))


@pytest.mark.slow
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(("dilation", "padding", "stride"), [(36, 36, 1), (12, 12, 1), (9, 20, 2), (24, 24, 3)])
def test_taps_that_lie_in_padding(dilation, padding, stride, freeze, backend):
    model = nn.Sequential(nn.Conv2d(20, 24, 3, stride, padding, dilation), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    x = torch.randn(2, 20, 33, 27)
    backend.check(model, x, freeze=True) if freeze else backend.check_training(model[0], x)
