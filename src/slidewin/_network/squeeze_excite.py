"""Squeeze-and-excite without a pass over the tensor.

The convolution before it sums each channel while a tile is in the cache, and the one after it scales the channels as it
stages them.
"""

from __future__ import annotations

import math

from slidewin._core.window import adaptive_axis
from slidewin._network import views
from slidewin._network.graph import Network, Pointwise, Rewrite, Step, joined_names
from slidewin._ops.conv import Conv
from slidewin._ops.formulas import operand
from slidewin._ops.pool import Pool

_PRODUCT = operand(0) * operand(1), operand(1) * operand(0)


def fold_means(network: Network) -> Network:
    """A global average becomes a second output of the convolution that it reads."""
    rewrite = Rewrite(network)
    for place, pool in enumerate(network.steps):
        if not _is_global_average(pool) or (earlier := rewrite.only_writer(pool.inputs[0].number)) is None:
            continue
        conv = rewrite.steps[earlier]
        if not isinstance(conv.work, Conv) or conv.work.channel_dim != 1 or conv.extra_outputs:
            continue
        if views.canonical(conv.output) == views.canonical(pool.inputs[0]):
            rewrite.drop(place)
            rewrite.replace(earlier, conv._replace(extra_outputs=(pool.output,), names=joined_names(conv, pool)))
    return rewrite.finish()


def _is_global_average(step: Step) -> bool:
    pool = step.work
    if not isinstance(pool, Pool) or pool.reduction != "avg" or pool.divisor is not None:
        return False
    is_whole = all([axis == adaptive_axis(axis.length, 1) for axis in pool.window.axes])
    return is_whole and pool.window.dims == tuple(range(2, len(pool.window.shape)))


def fold_scales(network: Network) -> Network:
    """A product with one value for each sample and channel goes into the dense convolution that alone reads it."""
    rewrite = Rewrite(network)
    for place, product in enumerate(network.steps):
        if not isinstance(product.work, Pointwise) or product.formula not in _PRODUCT:
            continue
        later = rewrite.only_reader(product.output.number)
        if later is not None and (scaled := _scaling(rewrite.steps[later], product)):
            rewrite.drop(place)
            rewrite.replace(later, scaled)
    return rewrite.finish()


def _scaling(conv: Step, product: Step) -> Step | None:
    work, storage = conv.work, product.output.number
    if not (isinstance(work, Conv) and conv.is_dense_conv and conv.x_scale is None):
        return None
    if conv.inputs[0].number != storage or [array.number for array in conv.reads].count(storage) > 1:
        return None
    scale, x = sorted(product.operands, key=views.distinct_elements)
    if not x.dtype == scale.dtype == work.dtype or views.distinct_elements(x) < math.prod(x.shape):
        return None
    read, read_scale = (views.Correspondence(product.output, array).of(conv.inputs[0]) for array in (x, scale))
    if read is None or read_scale is None or any([read_scale.strides[dim] for dim in work.window.dims]):
        return None
    return conv._replace(inputs=(read, *conv.inputs[1:]), x_scale=read_scale, names=joined_names(product, conv))
