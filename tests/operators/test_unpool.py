"""max_unpool, forward and backward."""

import math

import numpy as np
import pytest
import torch

import accuracy
import geometry
import reference
import slidewin
from geometry import between, pick, to_tensor


def random_call(rng, dtype, layouts):
    """Values and indices, with duplicates and -1 among them, over one to four axes in any order."""
    shape = (*(between(rng, 1, 4) for _ in range(between(rng, 0, 4))), pick(rng, geometry.LANE_EDGES))
    axes = tuple(rng.permutation(len(shape))[: between(rng, 1, 4)].tolist())
    options = {"output_size": tuple(between(rng, 1, 2 * shape[axis] + 1) for axis in axes), "axes": axes}
    arrays = geometry.hard_values(rng, shape, dtype), rng.integers(-1, math.prod(options["output_size"]), shape)
    return *(geometry.arranged(rng, array, pick(rng, layouts)) for array in arrays), options


@pytest.mark.parametrize("dtype", geometry.POOL_DTYPES["max_pool"])
@pytest.mark.parametrize("seed", geometry.seeds(4))
def test_against_the_reference(dtype, seed):
    x, indices, options = random_call(geometry.generator("unpool", dtype, seed), dtype, geometry.LAYOUTS)
    expected = reference.unpool(x, indices, **options)
    accuracy.assert_exact(slidewin.max_unpool(x, indices, **options), expected, x.dtype)
    out = geometry.poisoned(expected.shape, dtype)
    assert slidewin.max_unpool(x, indices, **options, out=out) is out
    accuracy.assert_exact(out, expected)


@pytest.mark.parametrize("dtype", geometry.FLOATS)
@pytest.mark.parametrize("seed", geometry.seeds(5))
def test_only_the_last_of_duplicates_gets_the_gradient(dtype, seed):
    rng = geometry.generator("unpool gradient", dtype, seed)
    x, indices, options = random_call(rng, dtype, geometry.TENSOR_LAYOUTS)
    leaf = to_tensor(x).requires_grad_()
    y = slidewin.max_unpool(leaf, to_tensor(indices), **options)
    dy = geometry.arranged(rng, geometry.hard_values(rng, y.shape, dtype), pick(rng, geometry.TENSOR_LAYOUTS))
    y.backward(to_tensor(dy))
    accuracy.assert_exact(y, reference.unpool(x, indices, **options), x.dtype)
    accuracy.assert_exact(leaf.grad, reference.unpool_backward(indices, dy, **options), x.dtype)


@pytest.mark.parametrize("shape", [(2, 5, 18, 22), (1, 1, 600, 700), (1, 40, 130, 150)], ids=str)
def test_inverts_pooling_as_pytorch_does(shape, channels_last):
    x = to_tensor(geometry.values(geometry.generator(shape), shape, "float32"))
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    y, indices = slidewin.max_pool(x, 2, return_indices=True)
    expected = torch.zeros(shape).flatten(2).scatter(2, indices.flatten(2), y.flatten(2)).view(shape)
    assert torch.equal(slidewin.max_unpool(y, indices, shape[2:]), expected)


@pytest.mark.parametrize("dtype", geometry.INTEGERS)
def test_indices_of_any_integer_type(dtype):
    assert slidewin.max_unpool([7, 8], np.array([2, 0], dtype), 3).tolist() == [8, 0, 7]


@pytest.mark.parametrize("index", [12, -2, 2**32, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("kind", [np.asarray, to_tensor], ids=["array", "tensor"])
def test_an_index_outside_the_plane_is_refused_before_out_is_written(index, kind):
    x, indices = np.ones((5, 2, 2), np.float32), np.zeros((5, 2, 2), np.int64)
    indices[-1, -1, -1] = index
    out = kind(geometry.poisoned((5, 3, 4), "float32"))
    for target in (None, out):
        with pytest.raises(ValueError, match=f"indices.*{index}"):
            slidewin.max_unpool(kind(x), kind(indices), (3, 4), out=target)
    accuracy.assert_same_bits(out, geometry.poisoned((5, 3, 4), "float32"))


def test_the_largest_unsigned_index_is_not_minus_one():
    with pytest.raises(ValueError, match="indices"):
        slidewin.max_unpool([1.0], np.array([2**64 - 1], np.uint64), 4)
