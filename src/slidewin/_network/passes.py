"""The passes, in their order. Each takes a network and gives one with the same results."""

from __future__ import annotations

from slidewin._network.depth_first import run_depth_first
from slidewin._network.fusion import fuse, inline
from slidewin._network.graph import Network, without_unread
from slidewin._network.padding import fold_padding
from slidewin._network.placement import place_at_destinations
from slidewin._network.squeeze_excite import fold_means, fold_scales

PASSES = fold_padding, without_unread, fuse, inline, fold_scales, fold_means, place_at_destinations, run_depth_first


def optimised(network: Network) -> Network:
    for transform in PASSES:
        network = transform(network)
    return network
