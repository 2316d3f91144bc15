"""In a batch norm or a group norm each chunk is normalised alone, so it must hold all that its statistics sum."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import dask.array as da
from dask.base import tokenize

from slidewin._arrays.chunked.blocks import Block, run
from slidewin._arrays.chunked.graphs import array_of, by_groups, edges_in_units, side_by_side
from slidewin._arrays.ndarrays import Array, Returned
from slidewin._ops.norm import Norm


def norm(function: str, op: Norm, x: da.Array, named: dict[str, da.Array]) -> da.Array:
    if op.updated:
        raise ValueError(
            f"{function} of a Dask array is lazy, and cannot update the running statistics in place; "
            f"leave out running_mean and running_var, or pass x.compute() (input shape {x.shape})"
        )
    group_size = op.channels // op.groups if op.channels else 1
    if op.training and x.size:
        _check_whole_sums(function, op, x, group_size)
    units = [group_size if dim == op.channel_dim else 1 for dim in range(x.ndim)]
    divisions = [side_by_side(edges_in_units(sizes, unit), unit) for sizes, unit in zip(x.chunks, units, strict=True)]
    parameters = by_groups(named, divisions[op.channel_dim].edges)
    name = f"{function}-{tokenize(x, *named.values(), repr(op))}"
    return array_of(name, partial(_normalise_block, op), x, divisions, x.dtype, parameters, op.channel_dim)


def _check_whole_sums(function: str, op: Norm, x: da.Array, group_size: int) -> None:
    needed = {dim: -1 for dim in op.position_dims if max(x.chunks[dim]) < x.shape[dim]}
    channels = x.chunks[op.channel_dim]
    if any(size % group_size for size in channels):
        needed[op.channel_dim] = max(1, max(channels) // group_size) * group_size
    if needed:
        raise ValueError(
            f"{function} cannot be done lazily where a mean and a variance span several chunks of a Dask array; pass "
            f"x.rechunk({dict(sorted(needed.items()))}) or x.compute() (input shape {x.shape}, blocks {x.numblocks})"
        )


def _normalise_block(op: Norm, block: Block, x: Array, *parameters: Array) -> Returned:
    return run(replace(op, shape=x.shape, groups=block[op.channel_dim].axis.length), x, *parameters)
