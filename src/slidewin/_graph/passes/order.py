"""The passes, in their order. Each takes a network and gives one with the same results."""

from __future__ import annotations

from slidewin._graph.network import Network, without_unread
from slidewin._graph.passes.attention import fuse_attention
from slidewin._graph.passes.bands import run_in_bands
from slidewin._graph.passes.depth_first import run_depth_first
from slidewin._graph.passes.fusion import fuse, inline
from slidewin._graph.passes.placement import place_at_destinations
from slidewin._graph.passes.squeeze_excite import fold_means, fold_scales

PASSES = (
    without_unread,
    fuse,
    inline,
    fuse_attention,
    fold_scales,
    fold_means,
    place_at_destinations,
    run_depth_first,
    run_in_bands,
)


def optimised(network: Network) -> Network:
    for transform in PASSES:
        network = transform(network)
    return network
