"""The cases of the conv suites, their work and their operands."""

from collections import Counter

import pytest
import torch

from slidewin._bench import suites
from slidewin._bench.case import listed_cases, parse_case
from slidewin._bench.job import Request
from slidewin._bench.peers.pytorch import function
from slidewin._bench.sweeps import conv_sweep_cases
from slidewin._bench.trial import Storage, make_trial


def test_the_suite_has_its_layers_in_both_layouts():
    cases = {case.name: case for case in listed_cases("conv")}
    assert Counter(case.op for case in cases.values()) == {"conv": 11, "conv_transpose": 3}
    assert len(suites.jobs(Request("conv", "cpu", 1))) == 28
    assert str(cases["groups-of-8"]) == "conv 4x104x28x28 k3x3 s1 p1 out=104 groups=13"
    assert cases["filter-bank"].weight_shape == (514, 1, 512)
    assert (cases["up-4"].weight_shape, cases["up-4"].out_shape) == ((128, 64, 4, 4), (1, 64, 128, 128))


def test_work_counts_the_channels_of_a_group():
    case = parse_case("", "conv", "1x4x10", "3", "2", "1", "out=6 groups=2")
    assert case.flops("forward") == 2 * (6 * 5) * 2 * 3
    assert case.bytes_moved("float32", "forward") == 4 * (40 + 36 + 30)


def test_transposed_work_has_no_inserted_zeros():
    case = parse_case("", "conv_transpose", "1x4x10", "4", "2", "1", "out=6 groups=2")
    assert case.out_shape == (1, 6, 20)
    assert case.flops("forward") == 2 * 40 * 3 * 4


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
@pytest.mark.parametrize(
    ("layout", "memory_format"), [("first", torch.contiguous_format), ("last", torch.channels_last)]
)
@pytest.mark.parametrize("shape", ["1x4x6x6", "1x4x6"])
def test_the_weight_lies_as_in_a_model(op, layout, memory_format, shape):
    case = parse_case("", op, shape, "3", "", "", "out=5")
    trial = make_trial(case, Storage("cpu", layout), "float32", "forward", 1)
    _, weight = (trial.as_2d() if case.rank == 1 else trial).operands
    assert weight.is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize("seed", range(3))
def test_the_sweep_is_seeded_wide_and_small(seed):
    cases = conv_sweep_cases(seed)
    assert cases == conv_sweep_cases(seed) != conv_sweep_cases(seed + 1)
    assert len({case.name for case in cases}) == 60
    assert set(Counter((case.name.rpartition("-")[0], case.layouts) for case in cases).values()) == {2}
    assert {case.rank for case in cases} == {1, 2, 3}
    assert {case.shape[0] for case in cases} == {1, 2, 4, 8}
    for case in cases:
        assert case.flops("forward") <= 2 * 2e9
        x, weight = (torch.empty(shape, device="meta") for shape in (case.shape, case.weight_shape))
        assert function(case)(x, weight).shape == case.out_shape
