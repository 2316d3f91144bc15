"""Each pass alone, on networks that are written by hand, and the arithmetic of views beneath them."""

import math
import random
from itertools import pairwise

import numpy as np
import pytest

from slidewin._core import views
from slidewin._core.arena import lay_out_temporaries
from slidewin._core.memory import contiguous
from slidewin._core.program import Buffer, Program
from slidewin._cpu.network import Lowered
from slidewin._graph import layers, verifier
from slidewin._graph.builder import NetworkBuilder
from slidewin._graph.constants import Constants
from slidewin._graph.network import without_unread
from slidewin._graph.passes import depth_first
from slidewin._graph.passes.fusion import fuse, inline
from slidewin._graph.passes.order import optimised
from slidewin._graph.passes.placement import place_at_destinations
from slidewin._graph.passes.squeeze_excite import fold_means, fold_scales
from slidewin._graph.step import Fusion
from slidewin._ops import conv, pool
from slidewin._ops.formulas import X, at_least, exp, operand
from slidewin._runtime.machine import host_target

A, B = operand(0), operand(1)
CHANNELS_LAST = 0, 2, 3, 1


class Sketch(NetworkBuilder):
    def given(self, *shape):
        return self.input(contiguous("float32", shape).layout())

    def convolved(self, x, filters=16, size=1, groups=1):
        inputs = x, self.given(filters, x.shape[1] // groups, size, size)
        return layers.convolve(self, conv.conv(inputs, groups=groups), *inputs)

    def mapped(self, formula, *operands, **options):
        return self.pointwise(formula, operands, "float32", **options)

    def after(self, transform, *results):
        for result in results:
            self.result(result, CHANNELS_LAST)
        transformed = transform(self.network)
        verifier.verify(transformed)
        verifier.verify_types(self.network, transformed)
        self.steps = without_unread(transformed).steps
        return " ".join([type(step.op).__name__ for step in self.steps])


@pytest.fixture
def sketch():
    return Sketch()


@pytest.fixture
def x(sketch):
    return sketch.convolved(sketch.given(2, 3, 8, 8))


def test_a_chain_that_reads_a_value_twice_and_a_residual_join_their_convolution(sketch, x):
    y = sketch.convolved(x)
    y = sketch.mapped(A + B, sketch.mapped(A * B, y, sketch.mapped(exp(A), y)), x)
    assert sketch.after(fuse, y) == "Conv Conv Copy"
    assert sketch.steps[1].formula == X * exp(X) + A
    assert [array.number for array in sketch.steps[1].operands] == [x.number]


def test_fusion_reaches_through_a_permutation(sketch, x):
    y = sketch.mapped(A + B, views.permuted(x, CHANNELS_LAST), sketch.given(16))
    assert sketch.after(fuse, views.permuted(y, (0, 3, 1, 2))) == "Conv Copy"
    assert sketch.steps[0].operands[0].strides == (0, 4, 0, 0)


def test_a_value_that_is_needed_elsewhere_or_only_in_part_is_not_fused(sketch, x):
    part = sketch.mapped(-A, sketch.convolved(x).narrowed(1, 0, 8))
    assert sketch.after(fuse, sketch.mapped(-A, x), part) == "Conv Conv Pointwise Pointwise Copy Copy"


def test_a_rounding_is_not_fused_away(sketch, x):
    assert sketch.after(fuse, sketch.mapped(-A, sketch.mapped(A, x, rounds=True))) == "Conv Pointwise Copy"


def test_fused_formulas_and_their_operands_stay_bounded(sketch, x):
    for _ in range(40):
        x = sketch.mapped(A * A + B, x, sketch.given(16, 1, 1))
    assert 4 < len(sketch.after(fuse, x).split()) < 20


@pytest.mark.parametrize(("value", "kinds"), [(0, "Conv Conv Copy"), (1, "Conv Fill Fill Copy Conv Copy")])
def test_only_zeros_become_a_convolutions_padding(value, kinds, sketch, x):
    y = sketch.convolved(sketch.pad(x, (0, 0, 1, 0), (0, 0, 0, 2), value), size=3)
    assert sketch.after(without_unread, y) == kinds
    paddings = [(axis.before, axis.after) for axis in sketch.steps[-2].op.window.axes]
    assert paddings == ([(0, 0)] * 2 if value else [(1, 0), (0, 2)])


@pytest.mark.parametrize(("value", "folds"), [(-math.inf, True), (0, False)])
def test_only_the_lowest_value_becomes_a_max_pools_padding(value, folds, sketch, x):
    padded = sketch.pad(x, (0, 0, 1, 1), (0, 0, 1, 1), value)
    y = layers.pool(sketch, pool.fixed_pool([padded], "max", (3, 3)), padded)
    assert (sketch.after(without_unread, y) == "Conv Pool Copy") == folds


def test_squeeze_and_excite_makes_no_pass_over_the_tensor(sketch, x):
    x = sketch.convolved(x, size=3, groups=16)
    gate = sketch.convolved(layers.pool(sketch, pool.adaptive_pool([x], "avg", (1, 1)), x))
    y = sketch.convolved(sketch.mapped(A * B, gate, x))
    assert sketch.after(lambda network: fold_means(fold_scales(network)), y) == "Conv Conv Conv Conv Copy"
    assert sketch.steps[1].outputs[1].shape == (2, 16, 1, 1)
    assert sketch.steps[3].fusion.x_scale.strides == (64, 4, 0, 0)


def test_a_scale_that_varies_with_the_position_stays(sketch, x):
    y = sketch.convolved(sketch.mapped(A * B, x, sketch.given(8, 8)))
    assert sketch.after(fold_scales, y) == "Conv Pointwise Conv Copy"


def test_growing_concatenations_cost_no_copy(sketch, x):
    parts = [x]
    for _ in range(3):
        parts.append(sketch.convolved(sketch.mapped(at_least(A, 0), sketch.concatenate(parts, 1))))
    assert "Copy" not in sketch.after(place_at_destinations, sketch.concatenate(parts, 1))
    assert [step.output.offset for step in sketch.steps[::2]] == [0, 64, 128, 192]


def test_an_input_and_a_repeated_part_are_copied(sketch, x):
    y = sketch.concatenate([x, sketch.given(2, 1, 8, 8), x], 1)
    assert sketch.after(place_at_destinations, y) == "Conv Copy Copy"


def test_a_cheap_step_joins_each_of_its_readers(sketch):
    x, dy = sketch.given(2, 16, 8, 8), sketch.given(2, 16, 8, 8)
    z = sketch.mapped(A - B, x, sketch.given(16, 1, 1))
    (total,) = sketch.sums(A * B, [dy, z], [0, 2, 3], "float32")
    assert sketch.after(inline, sketch.mapped(at_least(A, 0), z), total) == "Sum Pointwise Copy Copy"
    assert sketch.steps[0].formula == A * (B - operand(2))


def test_a_step_stays_if_its_readers_would_read_more_or_repeat_it(sketch):
    total, small = sketch.mapped(A + B, *[sketch.given(2, 16, 8, 8) for _ in range(2)]), sketch.given(16, 1, 1)
    results = sketch.mapped(-A, total), sketch.mapped(A * B, total, sketch.mapped(exp(A), small))
    assert sketch.after(inline, *results) == "Pointwise " * 4 + "Copy Copy"


def test_steps_on_whole_constants_are_folded_once_for_all_networks():
    constants = Constants([contiguous("float32", (16, 1, 1)).layout()] * 2)
    for size in 8, 9:
        sketch = Sketch(constants)
        scale = sketch.mapped(A * B, sketch.mapped(exp(A), sketch.constant(0)), sketch.constant(1))
        part = sketch.mapped(-A, sketch.constant(0).narrowed(0, 0, size))
        y = sketch.mapped(A * B + operand(2), sketch.given(2, 16, size, 1), scale, views.permuted(part, (1, 0, 2)))
        assert sketch.after(without_unread, y) == "Pointwise Pointwise Copy"
    assert [step.formula for step in constants.recipes.values()] == [exp(A), A * B]


def test_a_sum_over_the_batch_ends_a_loop_and_its_temporaries_shrink(sketch, monkeypatch):
    monkeypatch.setattr(depth_first, "TURN_SHARE", 16 * 32 * 32 * 4 / sketch.network.cache_bytes)
    x = sketch.convolved(sketch.convolved(sketch.given(6, 3, 32, 32)))
    (total,) = sketch.sums(A, [x], [0, 2, 3], "float32")
    sketch.result(sketch.convolved(sketch.mapped(A - B, x, total), size=3, groups=16), CHANNELS_LAST)
    network = optimised(sketch.network)
    assert network.loops == [(range(3), 6), (range(3, 5), 6)]
    program = Lowered(network, host_target()).program
    assert lay_out_temporaries(program).size_for([1, 1]) <= 8 * depth_first.TURN_SHARE * network.cache_bytes


def test_a_step_that_mixes_samples_joins_no_loop(sketch, monkeypatch):
    monkeypatch.setattr(depth_first, "TURN_SHARE", 4096 / sketch.network.cache_bytes)
    y = sketch.mapped(A * B, *[sketch.given(16, 16, 8, 8) for _ in range(2)])
    sketch.result(sketch.mapped(A + B, y, views.permuted(y, (1, 0, 2, 3))), (0, 1, 2, 3))
    assert all(0 not in loop.places for loop in depth_first.run_depth_first(sketch.network).loops)


SPOILED = {
    "before it is written": lambda steps: steps[::-1],
    "a second time": lambda steps: [steps[0], *steps],
    "not written whole": lambda steps: steps[:-1],
    "reaches outside": lambda steps: [steps[0].with_arrays(lambda array: array._replace(offset=4)), *steps[1:]],
    "takes storage": lambda steps: [steps[0].with_arrays(lambda array: array._replace(dtype="float16")), *steps[1:]],
    "lacks an operand": lambda steps: [steps[0], steps[1]._replace(fusion=Fusion(A)), *steps[2:]],
    "another type than before": lambda steps: [steps[0], steps[1]._replace(compute="float64"), *steps[2:]],
}


@pytest.mark.parametrize("complaint", SPOILED)
def test_the_verifier_finds_a_bad_pass(complaint, sketch, x):
    with pytest.raises(verifier.InvalidNetworkError, match=complaint):
        sketch.after(lambda network: network.with_steps(SPOILED[complaint](network.steps)), sketch.mapped(-A, x))


def test_the_verifier_finds_a_rounding_that_was_fused_away(sketch, x):
    def careless(network):
        return fuse(network.with_steps([step._replace(rounds=False) for step in network.steps]))

    with pytest.raises(verifier.InvalidNetworkError, match="has taken in a rounding"):
        sketch.after(careless, sketch.mapped(-A, sketch.mapped(A * A, x, rounds=True)))


def offsets_of(view):
    steps = [np.arange(size) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    return view.offset + sum(np.ix_(*steps))


def random_view(rng, view):
    for _ in range(rng.randint(0, 3)):
        dim, rank = rng.randrange(len(view.shape)), len(view.shape)
        start, step = rng.randrange(view.shape[dim]), rng.randint(1, 2)
        choices = [
            views.permuted(view, rng.sample(range(rank), rank)),
            view.narrowed(dim, start, len(range(start, view.shape[dim], step)), step),
            views.reshaped(view, (*view.shape[:dim], math.prod(view.shape[dim:]))),
        ]
        view = rng.choice(choices) or view
    return view


def test_a_correspondence_pairs_equal_indices_or_declines():
    rng, found = random.Random(0), 0
    for _ in range(1000):
        whole = Buffer(0, *contiguous("float32", tuple(rng.choices(range(1, 6), k=4))).layout())
        source, view = random_view(rng, whole), random_view(rng, whole)
        form = contiguous("float64", source.shape)
        destination = Buffer(1, *form._replace(order=tuple(rng.sample(form.order, len(form.order)))).layout())
        if (partners := views.Correspondence(source, destination).of(view)) is not None:
            pairs = dict(zip(offsets_of(source).flat, offsets_of(destination).flat, strict=True))
            assert list(offsets_of(partners).flat) == [pairs[offset] for offset in offsets_of(view).flat]
            found += 1
        assert views.covers(view, whole) == (sorted(offsets_of(view).flat) == list(offsets_of(whole).flat))
    assert 300 < found < 900


def test_temporaries_share_memory_only_if_they_are_never_in_use_together():
    program = Program((), ())
    chain = [program.temporary(contiguous("uint8", (4096,))) for _ in range(6)]
    for source, destination in pairwise(chain[1:]):
        program.launch(None, chain[0], source, destination)
    assert lay_out_temporaries(program) == (tuple(4096 * place for place in (0, 1, 2, 1, 2, 1)), 3 * 4096, ())
