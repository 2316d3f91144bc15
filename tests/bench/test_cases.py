"""The suites hold what they should, and a case knows its work."""

import zlib
from collections import Counter

import pytest
import torch

from slidewin._bench import suites
from slidewin._bench.case import listed_cases, parse_case
from slidewin._bench.job import Request
from slidewin._bench.peers.pytorch import function
from slidewin._bench.sweeps import sweep_cases


def test_listed_suites_have_all_their_cases():
    sizes = {suite: len(listed_cases(suite)) for suite in ("max", "pool", "depthwise", "options", "large")}
    assert sizes == {"max": 8, "pool": 12, "depthwise": 20, "options": 8, "large": 8}


def test_norms_and_shuffles_are_listed_without_a_window():
    cases = {case.name: case for case in listed_cases("norm", "shuffle")}
    assert Counter(case.family for case in cases.values()) == {"norm": 8, "shuffle": 4}
    assert not any(case.kernel for case in cases.values())
    assert str(cases["batch-train-silu"]) == "batch_norm 8x96x56x56 training=True activation=silu"
    assert str(cases["channel"]) == "channel_shuffle 8x116x28x28 groups=2"
    assert cases["pixel-rgb"].out_shape == cases["unshuffle-rgb"].shape == (1, 3, 1080, 1920)
    assert cases["unshuffle-rgb"].out_shape == cases["pixel-rgb"].shape


@pytest.mark.parametrize(
    ("op", "options", "arrays"), [("group_norm", "num_groups=2", [2, 3, 5]), ("pixel_shuffle", "factor=2", [2, 2, 4])]
)
def test_a_floor_without_a_window_counts_whole_arrays(op, options, arrays):
    case = parse_case("", op, "1x4x5x5", "", "", "", options)
    moved = [case.bytes_moved("float16", direction) for direction in ("forward", "backward", "both")]
    assert moved == [200 * count for count in arrays]
    assert case.flops("both") == 0


def test_options_reach_the_case():
    cases = {case.name: case for case in listed_cases("pool", "options", "depthwise")}
    assert cases["squeeze-109"].keywords["ceil_mode"]
    assert not cases["poolformer"].keywords["count_include_pad"]
    assert cases["slice"].weight_shape == (48, 1, 3, 3)
    assert cases["atrous"].out_shape == (2, 256, 65, 65)
    assert cases["table-2"].out_shape == (1, 48, 721, 539)
    assert cases["table-7"].on_gpu().shape == (1024, 384, 1, 928)
    assert str(cases["fused"]) == "depthwise_conv 4x144x56x56 k3x3 s1 p1 activation=silu bias=True"


def test_work_counts_what_is_read_and_written():
    pool = parse_case("", "max_pool", "1x2x8x8", "2", "", "", "return_indices")
    assert pool.bytes_moved("float16", "forward") == 128 * 2 + 32 * 2 + 32 * 8
    assert pool.flops("forward") == 0
    conv = parse_case("", "depthwise_conv", "1x2x8", "3", "", "1", "multiplier=2")
    assert conv.bytes_moved("float32", "forward") == 4 * (16 + 12 + 32)
    assert conv.bytes_moved("float32", "backward") == 4 * (2 * 16 + 2 * 12 + 32)
    assert conv.flops("both") == 3 * 2 * 32 * 3


def test_sweep_is_seeded_and_wide():
    assert sweep_cases() == sweep_cases() != sweep_cases(1)
    cases, others = sweep_cases()[:200], sweep_cases()[200:]
    assert len(others) == 120
    assert {case.family for case in others} == {"pooling", "convolution", "norm", "shuffle"}
    convolutions = [case for case in others if case.family == "convolution"]
    assert max(max(case.stride) for case in convolutions) >= 8
    assert max(case.out // case.groups for case in convolutions) >= 8
    kinds = Counter((case.family, case.rank, *case.layouts) for case in cases)
    assert len(kinds) == 12
    assert {max(case.stride) for case in cases} == {1, 2, 3, 4}
    assert {1, 2048} <= {case.shape[1] for case in cases}
    sides = [side for case in cases if case.rank == 2 for side in case.shape[2:]]
    assert (min(sides), max(sides)) == (3, 2000)
    assert any(max(case.dilation) > 1 for case in cases)


def test_sweep_draws_the_calls_that_saved_results_hold():
    calls = "\n".join(f"{case} {case.layouts}" for case in sweep_cases()[:200])
    assert zlib.crc32(calls.encode()) == 1446331897


def test_pytorch_takes_every_window_of_the_sweep():
    for case in [case for case in sweep_cases() if case.kernel and case.op != "max_unpool"]:
        weights = [torch.empty(case.weight_shape)] if case.family == "convolution" else []
        assert function(case)(torch.empty(0, *case.shape[1:]), *weights).shape[1:] == case.out_shape[1:]


@pytest.mark.parametrize(("pattern", "count"), [("table-1", 1), ("table-1*", 5), ("mobilenet", 2)])
def test_filter_takes_a_name_a_glob_or_a_part(pattern, count):
    assert len(suites.jobs(Request("depthwise", "cpu", 1, patterns=[pattern], layouts=["last"]))) == count
