"""The explicit functions under torch.func, where they are composed of standard operators."""

import pytest

pytest.importorskip("torch")

import torch
from torch import func
from torch.testing import assert_close

import accuracy
import geometry
import reference
import slidewin
from torch_layer.calls import CALLS


def energy(function):
    return lambda *inputs: function(*inputs).sin().sum()


def along_ones(function):
    return lambda *inputs: func.jvp(function, inputs, tuple(map(torch.ones_like, inputs)))[1]


def twice_over(function):
    return lambda *inputs: func.vmap(function)(*(torch.stack([tensor, -2 * tensor]) for tensor in inputs))


TRANSFORMS = {
    "jvp": along_ones,
    "jvp_of_jvp": lambda function: along_ones(along_ones(energy(function))),
    "jvp_of_grad": lambda function: along_ones(func.grad(energy(function))),
    "vmap": twice_over,
    "vmap_of_grad": lambda function: twice_over(func.grad(energy(function))),
    "functionalize": func.functionalize,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_transforms_match_pytorch(call, transform):
    assert_close(transform(call.ours)(*call.inputs()), transform(call.theirs)(*call.inputs()))


@pytest.mark.parametrize("transform", ["vmap", "jvp", "vmap_of_grad", "functionalize"])
@pytest.mark.parametrize("name", ["max", "avg", "l2", "unpool", "conv", "batch_norm", "group_norm", "pixel_shuffle"])
def test_transforms_of_the_backward_pass_of_an_ordinary_call(name, transform):
    def transformed(function):
        inputs = CALLS[name].inputs()
        y = function(*inputs)
        create_graph = "grad" in transform or transform == "jvp"  # PyTorch's SiLU needs that in forward mode

        def backward(dy):
            gradients = torch.autograd.grad(y, inputs, dy, create_graph=create_graph)
            return torch.cat([gradient.flatten() for gradient in gradients])

        return TRANSFORMS[transform](backward)(y.detach().cos())

    assert_close(transformed(CALLS[name].ours), transformed(CALLS[name].theirs))


@pytest.mark.parametrize("seed", geometry.seeds(40))
@pytest.mark.parametrize("name", geometry.POOL_DTYPES)
def test_composed_pools_match_the_reference(name, seed):
    rng = geometry.generator("composed", name, seed)
    shape, options = geometry.pool_case(rng, name, elements=600)
    x = geometry.hard_values(rng, shape, geometry.pick(rng, geometry.POOL_DTYPES[name]))
    extra = {"return_indices": True} if "max" in name or "min" in name else {}
    result = func.vmap(lambda x: getattr(slidewin, name)(x, **options, **extra))(geometry.to_tensor(x)[None])
    accuracy.check_pool(name, x, options, *(batch[0] for batch in (result if extra else [result])))


@pytest.mark.parametrize("seed", geometry.seeds(4))
@pytest.mark.parametrize("name", geometry.POOL_DTYPES)
@pytest.mark.parametrize("create_graph", [False, True])
def test_both_backward_routes_match_the_reference(name, seed, create_graph):
    rng = geometry.generator("composed backward", name, seed)
    shape, options = geometry.pool_case(rng, name, elements=600)
    dtype = geometry.pick(rng, geometry.FLOATS)
    x = geometry.to_tensor(geometry.coarse_values(rng, shape, dtype)).requires_grad_()
    y = getattr(slidewin, name)(x, **options)
    dy = geometry.to_tensor(geometry.values(rng, y.shape, dtype))
    accuracy.check_pool_backward(name, x, options, dy, *torch.autograd.grad(y, x, dy, create_graph=create_graph))


@pytest.mark.parametrize("seed", geometry.seeds(20))
def test_composed_convolution_matches_the_reference(seed):
    rng = geometry.generator("composed conv", seed)
    shape, weight_shape, options = geometry.conv_case(rng, elements=600)
    dtype = geometry.pick(rng, geometry.FLOATS)
    inputs = [
        geometry.to_tensor(geometry.coarse_values(rng, s, dtype)) for s in (shape, weight_shape, weight_shape[:1])
    ]
    y, pull_back = func.vjp(lambda *inputs: slidewin.depthwise_conv(*inputs, **options), *inputs)
    accuracy.check_conv(*inputs, options, y)
    dy = geometry.to_tensor(geometry.coarse_values(rng, y.shape, dtype))
    accuracy.check_conv_backward(*inputs, options, dy, *pull_back(dy))


@pytest.mark.parametrize("dtype", ["float32", "bool", "uint16", "int64"])
def test_composed_unpool_matches_the_reference_and_checks_indices(dtype):
    rng = geometry.generator("composed unpool", dtype)
    x, indices = geometry.values(rng, (2, 3, 4, 5), dtype), rng.integers(-1, 6, (2, 3, 4, 5))
    unpool = func.vmap(lambda x, indices: slidewin.max_unpool(x, indices, (2, 3), axes=(2, 0)))
    y = unpool(geometry.to_tensor(x), torch.tensor(indices))
    accuracy.assert_exact(y, reference.unpool(x, indices, (2, 3), (3, 1)), dtype)
    with pytest.raises(ValueError, match="ind"):
        unpool(geometry.to_tensor(x), torch.tensor(indices) + 1)
