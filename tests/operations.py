"""Operations from the public functions' options, for tests that hand a back end its results themselves."""

import reference
from slidewin._core.memory import contiguous
from slidewin._ops import conv, pool
from slidewin._ops.unpool import unpool

_WINDOW = {"stride": None, "padding": 0, "dilation": 1, "ceil_mode": False, "axes": None, "channel_axis": None}


def _layouts(dtype, *shapes):
    return [contiguous(dtype, tuple(shape)).layout() for shape in shapes]


def pool_op(name, shape, dtype, options):
    x = _layouts(dtype, shape)
    if name.startswith("adaptive"):
        return pool.adaptive_pool(x, name.split("_")[1], **options)
    window = options["kernel_size"], *(options.get(option, default) for option, default in _WINDOW.items())
    if name == "avg_pool":
        return pool.avg_pool(x, options.get("count_include_pad", True), options.get("divisor_override"), *window)
    if name == "lp_pool":
        return pool.lp_pool(x, options.get("p", 2), *window)
    return pool.fixed_pool(x, name.split("_")[0], *window)


def conv_op(shape, weight_shape, dtype, options, has_bias=True):
    check = {"depthwise_conv": conv.depthwise, "conv": conv.conv, "conv_transpose": conv.conv_transpose}
    bias = [reference.bias_shape(weight_shape, options)] * has_bias
    return check[reference.conv_name(options)](_layouts(dtype, shape, weight_shape, *bias), **options)


def unpool_op(shape, dtype, sizes, axes=None):
    return unpool(_layouts(dtype, shape) + _layouts("int64", shape), sizes, axes)
