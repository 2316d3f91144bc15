"""A copy of a whole temporary goes if that temporary can lie at the copy's destination from the start.

So a convolution writes straight into its part of a concatenation, into the inside of a padded array, or into a result.
"""

from __future__ import annotations

from slidewin._core.program import Buffer
from slidewin._cpu.convolution import runs_depthwise
from slidewin._network import views
from slidewin._network.graph import Copy, Gradient, Network, Rewrite, Step
from slidewin._ops.conv import ConvGradient


def place_at_destinations(network: Network) -> Network:
    """The last copies come first, so that a part of a part moves only once."""
    rewrite = Rewrite(network)
    for place in reversed(range(len(network.steps))):
        copy = rewrite.steps[place]
        if not isinstance(copy.work, Copy):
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
    """None if strides cannot reach one of its arrays there, or its vectors would no longer be contiguous."""
    correspondence, moves = views.Correspondence(source, destination), {}
    for array in (*step.reads, *step.writes):
        if array.number != source.number:
            continue
        if (moved := correspondence.of(array)) is None:
            return None
        if not _suits(step, array, moved):
            return None
        moves[array] = moved
    return step.with_arrays(lambda array: moves.get(array, array))


def _suits(step: Step, old: Buffer, new: Buffer) -> bool:
    """Gradients and extra outputs must stay dense, and only a dense convolution's weight may change its order."""
    work, is_output = step.work, old == step.output
    if is_output and isinstance(work, ConvGradient) and not runs_depthwise(work.conv):
        return views.covers(new, old)
    if old in step.extra_outputs or (is_output and isinstance(work, Gradient)):
        return views.canonical(new).strides == views.canonical(old).strides
    lanes = views.lane_dim(new)
    takes_any_lanes = is_output and (step.is_dense_conv or isinstance(work, Copy))
    return lanes == views.lane_dim(old) or (lanes is not None and takes_any_lanes)
