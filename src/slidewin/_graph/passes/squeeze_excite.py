"""Squeeze-and-excite without a pass over the tensor.

The convolution before it sums each channel while a tile is in the cache, and the one after it scales the channels as it
stages them.
"""

from __future__ import annotations

import math

from slidewin._core import views
from slidewin._graph.network import Network, Rewrite
from slidewin._graph.step import Fusion, Step
from slidewin._ops.formulas import operand

_PRODUCT = operand(0) * operand(1), operand(1) * operand(0)


def fold_means(network: Network) -> Network:
    """A global average becomes a second output of the step that it reads."""
    rewrite = Rewrite(network)
    for place, pool in enumerate(network.steps):
        if not pool.op.averages_channels or pool.fusion != Fusion():
            continue
        if (earlier := rewrite.only_writer(pool.inputs[0].number)) is None:
            continue
        producer = rewrite.steps[earlier]
        op = producer.op.with_channel_means()
        if op is not None and views.canonical(producer.output) == views.canonical(pool.inputs[0]):
            outputs, names = producer.outputs + pool.outputs, producer.names + pool.names
            rewrite.drop(place)
            rewrite.replace(earlier, producer._replace(op=op, outputs=outputs, names=names))
    return rewrite.finish()


def fold_scales(network: Network) -> Network:
    """A product with one value for each sample and channel goes into the step that alone reads it."""
    rewrite = Rewrite(network)
    for place, product in enumerate(network.steps):
        if not product.op.is_pointwise or product.formula not in _PRODUCT:
            continue
        later = rewrite.only_reader(product.output.number)
        if later is not None and (scaled := _scaling(rewrite.steps[later], product)):
            rewrite.drop(place)
            rewrite.replace(later, scaled)
    return rewrite.finish()


def _scaling(reader: Step, product: Step) -> Step | None:
    storages = [array.number for array in reader.reads]
    if not reader.inputs or reader.fusion.x_scale or product.output.number in storages[1:]:
        return None
    scale, x = sorted(product.operands, key=views.distinct_elements)
    if x.dtype != product.output.dtype or views.distinct_elements(x) < math.prod(x.shape):
        return None
    read, read_scale = (views.Correspondence(product.output, array).of(reader.inputs[0]) for array in (x, scale))
    if read is None or read_scale is None or not reader.op.takes_input_scale(read_scale.layout()):
        return None
    fusion = reader.fusion._replace(x_scale=read_scale)
    return reader._replace(inputs=(read, *reader.inputs[1:]), fusion=fusion, names=product.names + reader.names)
