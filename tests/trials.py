"""One call of a public function on random values, checked against the reference.

`rng` chooses the values and, unless `layout` is given, how each array lies in memory.
"""

import accuracy
import geometry
import reference
import slidewin
from geometry import pick, to_tensor

OUT_LAYOUTS = tuple(layout for layout in geometry.LAYOUTS if layout != "broadcast")


def has_indices(name):
    return "max" in name or "min" in name


def _laid_out(rng, array, layout, choices):
    return geometry.arranged(rng, array, layout or pick(rng, ("dense", pick(rng, choices))))


def _written_to_poison(rng, call, shape, dtype, layout):
    """`call(out)`, after a check that it writes nothing into the gaps of a sliced `out`."""
    out = _laid_out(rng, geometry.poisoned(shape, dtype), layout, OUT_LAYOUTS)
    assert call(out) is out
    result = out.astype(out.dtype.newbyteorder("="))
    if hasattr(out.base, "shape"):
        out[...] = geometry.poisoned(shape, dtype)
        accuracy.assert_same_bits(out.base, geometry.poisoned(out.base.shape, dtype))
    return result


def pool(rng, name, shape, options, dtype, layout=None, values=None):
    values = values or pick(rng, (geometry.values, geometry.hard_values, geometry.hard_values))
    x = _laid_out(rng, values(rng, shape, dtype), layout, geometry.LAYOUTS)
    function = getattr(slidewin, name)
    out_shape = reference.pool_shape(shape, **options)
    y = _written_to_poison(rng, lambda out: function(x, **options, out=out), out_shape, dtype, layout)
    accuracy.check_pool(name, x, options, y)
    if has_indices(name):
        accuracy.check_pool(name, x, options, *function(x, **options, return_indices=True))


def pool_backward(rng, name, shape, options, dtype, layout=None):
    values = geometry.hard_values if has_indices(name) else pick(rng, (geometry.values, geometry.coarse_values))
    x = to_tensor(_laid_out(rng, values(rng, shape, dtype), layout, geometry.TENSOR_LAYOUTS)).requires_grad_()
    if has_indices(name) and rng.random() < 0.25:
        y, indices = getattr(slidewin, name)(x, **options, return_indices=True)
    else:
        y, indices = getattr(slidewin, name)(x, **options), None
    accuracy.check_pool(name, x, options, y, indices)
    dy = to_tensor(_laid_out(rng, geometry.values(rng, y.shape, dtype), layout, geometry.TENSOR_LAYOUTS))
    y.backward(dy)
    accuracy.check_pool_backward(name, x, options, dy, x.grad)


def conv_function(options):
    return getattr(slidewin, reference.conv_name(options))


def _operands(rng, shape, weight_shape, options, dtype, values, layout, choices):
    shapes = geometry.conv_shapes(shape, weight_shape, options)
    x, weight, bias = (_laid_out(rng, values(rng, size, dtype), layout, choices) for size in shapes)
    return x, weight, pick(rng, (None, bias, bias))


def conv(rng, shape, weight_shape, options, dtype, layout=None):
    """The options choose the function: see `reference.conv_name`."""
    operands = _operands(rng, shape, weight_shape, options, dtype, geometry.values, layout, geometry.LAYOUTS)
    function = conv_function(options)
    y = function(*operands, **options)
    accuracy.check_conv(*operands, options, y)
    y = _written_to_poison(rng, lambda out: function(*operands, **options, out=out), y.shape, dtype, layout)
    accuracy.check_conv(*operands, options, y)


def conv_backward(rng, shape, weight_shape, options, dtype, layout=None, wanted=(True, True, True)):
    """`wanted` says which of the input, the weight and the bias need a gradient."""
    values = geometry.coarse_values if options.get("activation") else geometry.values
    x, weight, bias = _operands(rng, shape, weight_shape, options, dtype, values, layout, geometry.TENSOR_LAYOUTS)
    if bias is None and not any(wanted[:2]):
        bias = values(rng, reference.bias_shape(weight_shape, options), dtype)
    operands = [
        None if array is None else to_tensor(array).requires_grad_(need)
        for array, need in zip((x, weight, bias), wanted, strict=True)
    ]
    y = conv_function(options)(*operands, **options)
    accuracy.check_conv(*operands, options, y)
    dy = to_tensor(_laid_out(rng, geometry.values(rng, y.shape, dtype), layout, geometry.TENSOR_LAYOUTS))
    y.backward(dy)
    assert all(operand is None or (operand.grad is not None) == operand.requires_grad for operand in operands)
    accuracy.check_conv_backward(*operands, options, dy, *(getattr(operand, "grad", None) for operand in operands))


def norm_function(options):
    return slidewin.group_norm if "num_groups" in options else slidewin.batch_norm


def norm_operands(rng, shape, options, dtype, given=geometry.NORM_PARAMETERS, parameter_dtype=None):
    given = [name for name in given if "num_groups" not in options or "running" not in name]
    return geometry.norm_operands(rng, shape, dtype, options.get("channel_axis", 1), given, parameter_dtype)


def _norm_laid_out(rng, operands, options, layout, choices):
    """Statistics that are updated cannot be broadcast."""
    laid_out = {name: _laid_out(rng, array, layout, choices) for name, array in operands.items()}
    for name, array in laid_out.items():
        if "running" in name and options.get("training") and not array.flags.writeable:
            laid_out[name] = array.copy()
    return laid_out


def norm(rng, shape, options, dtype, layout=None, **choices):
    """`choices` are those of `norm_operands`."""
    operands = norm_operands(rng, shape, options, dtype, **choices)
    operands = _norm_laid_out(rng, operands, options, layout, geometry.LAYOUTS)
    before = {name: array.astype(array.dtype.newbyteorder("=")) for name, array in operands.items()}
    out_layout = "dense" if layout == "broadcast" else layout
    y = _written_to_poison(
        rng, lambda out: norm_function(options)(**operands, **options, out=out), shape, dtype, out_layout
    )
    after = {name: array.astype(array.dtype.newbyteorder("=")) for name, array in operands.items()}
    accuracy.check_norm(before, options, y, after)


def norm_backward(rng, shape, options, dtype, layout=None, wanted=("x", "weight", "bias"), **choices):
    operands = norm_operands(rng, shape, options, dtype, **choices)
    operands = _norm_laid_out(rng, operands, options, layout, geometry.TENSOR_LAYOUTS)
    dy = _laid_out(rng, geometry.values(rng, shape, dtype), layout, geometry.TENSOR_LAYOUTS)
    norm_step(operands, options, dy, wanted)


def norm_step(operands, options, dy, wanted=("x", "weight", "bias"), function=None, tensor=to_tensor):
    """Forward and backward, on tensors like these arrays. Returns the result."""
    if options.get("activation") in ("relu", "relu6", "hardswish"):
        dy = dy.copy()
        dy[accuracy.norm_of(operands, options).near_a_corner()] = 0
    tensors = {name: tensor(array).requires_grad_(name in wanted) for name, array in operands.items()}
    y = (function or norm_function(options))(**tensors, **options)
    accuracy.check_norm(operands, options, y, tensors)
    y.backward(tensor(dy))
    accuracy.check_norm_backward(
        operands, options, dy, {name: tensors[name].grad for name in wanted if name in tensors}
    )
    return y


def shuffle(rng, name, shape, number, dtype, layout=None, **options):
    x = _laid_out(rng, geometry.hard_values(rng, shape, dtype), layout, geometry.LAYOUTS)
    expected = reference.shuffle(name, x, number, **options).astype(geometry.dtype_of(dtype))
    out_layout = "dense" if layout == "broadcast" else layout
    y = _written_to_poison(
        rng, lambda out: getattr(slidewin, name)(x, number, **options, out=out), expected.shape, dtype, out_layout
    )
    accuracy.assert_same_bits(y, expected)


def shuffle_backward(rng, name, shape, number, dtype, layout=None, tensor=to_tensor, **options):
    """The gradient of a permutation is that which, permuted, gives `dy`."""
    x = _laid_out(rng, geometry.hard_values(rng, shape, dtype), layout, geometry.TENSOR_LAYOUTS)
    leaf = tensor(x).requires_grad_()
    y = getattr(slidewin, name)(leaf, number, **options)
    accuracy.assert_same_bits(y, reference.shuffle(name, x, number, **options))
    dy = _laid_out(rng, geometry.values(rng, y.shape, dtype), layout, geometry.TENSOR_LAYOUTS)
    y.backward(tensor(dy))
    accuracy.assert_same_bits(reference.shuffle(name, geometry.to_array(leaf.grad), number, **options), dy)
