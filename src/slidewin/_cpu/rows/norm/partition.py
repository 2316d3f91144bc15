"""Cuts a norm into tasks: its channels into blocks, its samples into slots, and a large block into parts."""

from __future__ import annotations

import math
from functools import reduce
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, ceil_div, gcd, maximum, minimum, opaque, round_up, select
from slidewin._cpu.jit import Int, Target
from slidewin._cpu.rows.norm.sweep_plan import LONGEST_ROW, SweepPlanner
from slidewin._ops.norm import Norm

# All bytes here are those of x.
_TASK_BYTES, _LEAST_TASK_BYTES = 48 << 10, 12 << 10
"""A task of the larger size hides its overhead. A small norm has smaller ones, so that there are enough to balance."""
_CACHED_SHARE = 1 / 4
"""A block that takes this share of the cache is still there when it is read again."""
_SHORTEST_ROW_BYTES, _MOST_BYTES_IN_SHORT_ROWS = 256, 2 << 20
"""Blocks that take short pieces of each row defeat prefetching, and so pay only within the second-level caches."""
_MOST_RUNS = 64
"""Along runs, a block has at most this many channels."""
_ENOUGH_BLOCKS, _ENOUGH_CACHED_BLOCKS = 16, 6
"""With fewer, blocks are cut into parts. A block that fits the cache has more to lose from that."""
_MOST_PARTS = _MOST_SLOTS = 64
_POSITIONS_PER_MERGE = 32
"""Each thread merges the sums of all parts. This many positions for each merge keep that cheap."""


class Partition(NamedTuple, Generic[Int]):
    """A task takes one block from each sample of a *slot*, which is some neighbouring samples."""

    blocks_per_sample: Int
    groups_per_block: Int
    groups: Int
    group_size: Int
    samples: Int
    samples_per_slot: Int


def partition_norm(op: Norm, sweeps: SweepPlanner, sums: bool, sums_samples: bool) -> tuple[Partition[int], int]:
    """Returns the blocks and slots, and about how many parts a block should have.

    `sums` is whether a sweep sums each block before it is written, and `sums_samples` whether slots are added up.
    """
    nbytes = math.prod(op.shape) * ITEMSIZE[op.dtype]
    task_bytes = minimum(_TASK_BYTES, maximum(_LEAST_TASK_BYTES, nbytes // _ENOUGH_BLOCKS))
    may_cut_rows = sums and nbytes <= _MOST_BYTES_IN_SHORT_ROWS and op.samples < _ENOUGH_BLOCKS
    groups, group_size = _groups_per_block(op, sweeps, task_bytes, may_cut_rows), op.channels // op.groups
    blocks_per_sample = ceil_div(op.groups, groups)
    block_bytes = groups * group_size * op.positions * ITEMSIZE[op.dtype]

    blocks, parts = op.samples * blocks_per_sample, 1
    if blocks < (
        _ENOUGH_CACHED_BLOCKS if sums and stays_in_cache(sweeps.target, op, groups * group_size) else _ENOUGH_BLOCKS
    ):
        most = opaque(math.isqrt)(op.positions // _POSITIONS_PER_MERGE) if sums else _MOST_PARTS
        parts = maximum(1, reduce(minimum, [most, _MOST_PARTS // blocks, block_bytes // task_bytes]))

    samples_per_slot = maximum(1, task_bytes // block_bytes)
    if sums_samples:
        most_slots = ceil_div(_MOST_SLOTS, blocks_per_sample)
        samples_per_slot = maximum(samples_per_slot, ceil_div(op.samples, most_slots))
    return Partition(blocks_per_sample, groups, op.groups, group_size, op.samples, samples_per_slot), parts


def stays_in_cache(target: Target, op: Norm, channels: int) -> bool:
    """Whether a block of so many channels is still in the cache when it is read again."""
    return channels * op.positions * ITEMSIZE[op.dtype] <= int(_CACHED_SHARE * target.cache_budget)


def _groups_per_block(op: Norm, sweeps: SweepPlanner, task_bytes: int, may_cut_rows: bool) -> int:
    """Returns a number that gives blocks of about equal size, which fill whole vectors if they can."""
    itemsize, group_size, lanes = ITEMSIZE[op.dtype], op.channels // op.groups, sweeps.lanes
    channels_per_task = task_bytes // (op.positions * itemsize)
    if sweeps.plane is None:
        channels = minimum(_MOST_RUNS, channels_per_task)
        multiple = lanes if channels >= lanes and group_size == 1 else 1
    else:
        channels = LONGEST_ROW // sweeps.plane.extent
        fewest = ceil_div(_SHORTEST_ROW_BYTES, sweeps.plane.extent * itemsize)
        if may_cut_rows and stays_in_cache(sweeps.target, op, fewest):
            channels = minimum(channels, maximum(fewest, channels_per_task))
        multiple = lanes // gcd(lanes, group_size * sweeps.plane.extent)
    blocks = ceil_div(op.groups, maximum(1, channels // group_size))
    groups = ceil_div(op.groups, blocks)
    return minimum(op.groups, select(2 * groups > multiple, round_up(groups, multiple), groups))
