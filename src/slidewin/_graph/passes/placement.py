"""A copy of a whole temporary goes if that temporary can lie at the copy's destination from the start.

So a convolution writes straight into its part of a concatenation, into the inside of a padded array, or into a result.
"""

from __future__ import annotations

from slidewin._core import Buffer, views
from slidewin._graph.network import Network, Rewrite
from slidewin._graph.step import Step


def place_at_destinations(network: Network) -> Network:
    """The last copies come first, so that a part of a part moves only once."""
    rewrite = Rewrite(network)
    for place in reversed(range(len(network.steps))):
        copy = rewrite.steps[place]
        if not copy.op.is_copy:
            continue
        (source,) = copy.inputs
        storage = source.number
        if not rewrite.is_temporary(storage) or not views.covers(source, network.whole(storage)):
            continue
        others = (rewrite.writers[storage] | rewrite.readers[storage]) - {place}
        if rewrite.replace_all({other: _moved(rewrite.steps[other], source, copy.output) for other in others}):
            rewrite.drop(place)
    return rewrite.finish()


def _moved(step: Step, source: Buffer, destination: Buffer) -> Step | None:
    """Returns None if strides cannot reach an array there, or its vectors would no longer be contiguous."""
    correspondence = views.Correspondence(source, destination)
    olds = [array for array in step.reads + step.outputs if array.number == source.number]
    news = [new for old in olds if (new := correspondence.of(old)) and _suits(step, old, new)]
    if len(news) < len(olds):
        return None
    return step.with_arrays(lambda array: news[olds.index(array)] if array.number == source.number else array)


def _suits(step: Step, old: Buffer, new: Buffer) -> bool:
    """An input must keep its contiguous axis, and an output after the first must keep its strides."""
    layouts = step.op.output_layouts
    if old != step.output:
        layouts = "as_planned" if old in step.outputs else "same_lanes"
    if layouts == "any_dense":
        return views.covers(new, old)
    if layouts == "as_planned":
        return views.canonical(new).strides == views.canonical(old).strides
    lanes = views.lane_dim(new)
    return lanes == views.lane_dim(old) or (lanes is not None and layouts == "any_lanes")
