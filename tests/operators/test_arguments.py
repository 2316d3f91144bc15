"""What arguments mean: implied axes, kinds of input, the result's layout and `out`."""

import numpy as np
import pytest

import accuracy
import geometry
import slidewin

WEIGHT = np.ones((3, 1, 2, 2), np.float32)
HALVINGS = {
    "max": lambda x, **options: slidewin.max_pool(x, 2, **options),
    "min": lambda x, **options: slidewin.min_pool(x, 2, **options),
    "avg": lambda x, **options: slidewin.avg_pool(x, 2, **options),
    "lp": lambda x, **options: slidewin.lp_pool(x, 2, **options),
    "adaptive_max": lambda x, **options: slidewin.adaptive_max_pool(x, (4, 5), **options),
    "adaptive_avg": lambda x, **options: slidewin.adaptive_avg_pool(x, (4, 5), **options),
    "conv": lambda x, **options: slidewin.depthwise_conv(x, WEIGHT, stride=2, **options),
}


def sample(shape=(2, 3, 8, 10)):
    return geometry.values(geometry.generator(shape), shape, "float32")


@pytest.mark.parametrize(
    ("shape", "size", "options", "axes"),
    [
        ((8,), 2, {}, (0,)),
        ((6, 8), 2, {}, (0, 1)),
        ((6, 8), (2,), {}, (1,)),
        ((4, 6, 8), (2, 2), {}, (1, 2)),
        ((2, 4, 6, 8), 2, {}, (2, 3)),
        ((2, 2, 4, 6, 8), 2, {}, (2, 3, 4)),
        ((2, 2, 2, 4, 6, 8), [2, 2], {}, (4, 5)),
        ((2, 4, 6, 8), 2, {"channel_axis": -1}, (1, 2)),
        ((2, 4, 6, 8), 2, {"channel_axis": 3}, (1, 2)),
        ((4, 6, 8), (2, 2), {"channel_axis": -1}, (0, 1)),
        ((4, 6, 8), (2,), {"channel_axis": -1}, (1,)),
        ((4, 6, 8), 2, {"axes": -2}, (1,)),
        ((4, 6, 8), np.array([2, 2]), {"axes": range(2)}, (0, 1)),
        ((4, 6, 8), np.int32(2), {"axes": [2, 0]}, (0, 2)),
    ],
)
def test_window_axes(shape, size, options, axes):
    x = sample(shape)
    accuracy.check_pool("max_pool", x, {"kernel_size": 2, "axes": axes}, slidewin.max_pool(x, size, **options))
    found = slidewin.adaptive_max_pool(x, size, **options)
    accuracy.check_pool("adaptive_max_pool", x, {"output_size": 2, "axes": axes}, found)


def test_a_flat_padding_tuple_is_one_value_per_axis():
    assert slidewin.max_pool(sample((4, 4)), 1, padding=(2, 0)).shape == (8, 4)
    assert slidewin.max_pool(sample((4,)), 1, padding=((2, 0),)).shape == (6,)


def test_whatever_asarray_takes():
    class Wrapper:
        def __array__(self, dtype=None, copy=None):
            return np.arange(4)

    for x in ([0, 1, 2, 3], range(4), memoryview(bytes(range(4))), Wrapper()):
        y = slidewin.max_pool(x, 2)
        assert (type(y), y.tolist()) == (np.ndarray, [1, 3])


@pytest.mark.parametrize("call", HALVINGS)
class TestEveryFunction:
    @pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0)], ids=str)
    def test_the_result_keeps_the_order_of_axes(self, call, order):
        x = sample().transpose(order).copy().transpose(np.argsort(order))
        assert HALVINGS[call](x).transpose(order).flags.c_contiguous

    def test_the_input_may_be_read_only_and_is_left_alone(self, call):
        x = sample()
        x.flags.writeable = False
        y = HALVINGS[call](x)
        accuracy.assert_same_bits(x, sample())
        assert y.flags.writeable
        assert not np.shares_memory(x, y)

    def test_an_empty_batch(self, call):
        y = HALVINGS[call](sample((0, 3, 8, 10)))
        assert (y.shape, y.dtype) == ((0, 3, 4, 5), np.float32)

    def test_out_may_overlap_the_input(self, call):
        x = sample()
        expected = HALVINGS[call](x)
        out = x[::-1, :, 4:, 5:]
        assert HALVINGS[call](x, out=out) is out
        accuracy.assert_same_bits(out, expected)


def test_filtering_in_place():
    x = sample((40, 50))
    expected = slidewin.avg_pool(x, 3, 1, 1)
    accuracy.assert_same_bits(slidewin.avg_pool(x, 3, 1, 1, out=x), expected)


def test_out_may_overlap_the_weight():
    x, weight = sample((3, 3, 3)), sample((3, 1, 2, 2))
    expected = slidewin.depthwise_conv(x, weight)
    accuracy.assert_same_bits(slidewin.depthwise_conv(x, weight, out=weight[::-1, 0]), expected)


def test_with_indices_out_receives_the_values():
    x, out = sample((8, 10)), geometry.poisoned((4, 5), "float32")
    y, indices = slidewin.max_pool(x, 2, return_indices=True, out=out)
    assert y is out
    accuracy.check_pool("max_pool", x, {"kernel_size": (2, 2)}, out, indices)


def test_a_window_of_one_element_still_copies():
    x = sample()
    assert not np.shares_memory(slidewin.max_pool(x, 1), x)
    assert not np.shares_memory(slidewin.adaptive_avg_pool(x, (None, None)), x)


def test_steps_that_are_never_taken_may_be_of_any_size():
    assert slidewin.max_pool([1, 3, 2], 2, stride=10**30).tolist() == [3]
    assert slidewin.max_pool([1, 3, 2], 1, stride=1, dilation=10**30).tolist() == [1, 3, 2]


def test_a_window_no_larger_than_the_input_is_never_refused():
    x = np.zeros(2**24 + 5, np.uint8)
    x[-2] = 7
    y, indices = slidewin.max_pool(x, x.size, return_indices=True)
    assert (y.tolist(), indices.tolist()) == ([7], [x.size - 2])


def test_a_list_that_changes_between_calls_is_read_afresh():
    size = [2]
    assert slidewin.max_pool(range(6), size).tolist() == [1, 3, 5]
    size[0] = 3
    assert slidewin.max_pool(range(6), size).tolist() == [2, 5]
