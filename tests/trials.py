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


def _operands(rng, shape, weight_shape, dtype, values, layout, choices):
    shapes = [shape, weight_shape, weight_shape[:1]]
    x, weight, bias = (_laid_out(rng, values(rng, size, dtype), layout, choices) for size in shapes)
    return x, weight, pick(rng, (None, bias, bias))


def conv(rng, shape, weight_shape, options, dtype, layout=None):
    operands = _operands(rng, shape, weight_shape, dtype, geometry.values, layout, geometry.LAYOUTS)
    y = slidewin.depthwise_conv(*operands, **options)
    accuracy.check_conv(*operands, options, y)
    y = _written_to_poison(
        rng, lambda out: slidewin.depthwise_conv(*operands, **options, out=out), y.shape, dtype, layout
    )
    accuracy.check_conv(*operands, options, y)


def conv_backward(rng, shape, weight_shape, options, dtype, layout=None, wanted=(True, True, True)):
    """`wanted` says which of the input, the weight and the bias need a gradient."""
    values = geometry.coarse_values if options.get("activation") else geometry.values
    x, weight, bias = _operands(rng, shape, weight_shape, dtype, values, layout, geometry.TENSOR_LAYOUTS)
    if bias is None and not any(wanted[:2]):
        bias = values(rng, weight_shape[:1], dtype)
    operands = [
        None if array is None else to_tensor(array).requires_grad_(need)
        for array, need in zip((x, weight, bias), wanted, strict=True)
    ]
    y = slidewin.depthwise_conv(*operands, **options)
    accuracy.check_conv(*operands, options, y)
    dy = to_tensor(_laid_out(rng, geometry.values(rng, y.shape, dtype), layout, geometry.TENSOR_LAYOUTS))
    y.backward(dy)
    assert all(operand is None or (operand.grad is not None) == operand.requires_grad for operand in operands)
    accuracy.check_conv_backward(*operands, options, dy, *(getattr(operand, "grad", None) for operand in operands))
