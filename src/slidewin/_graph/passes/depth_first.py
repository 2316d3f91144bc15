"""Where a batch outgrows the caches, neighbouring steps take a few samples at a time, and all run before the next few.

Each step then finds in the cache what the one before has written, and an array that only these steps use is never there
in full. A sum over the batch, such as a norm's statistics, ends such a loop for the steps that need it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from slidewin._core import ITEMSIZE, Buffer, gcd, maximum, opaque, views
from slidewin._graph.batches import Batching, batching_of
from slidewin._graph.network import BatchLoop, Network
from slidewin._graph.step import Step

TURN_SHARE = 1 / 2
"""In one turn, a loop's largest array should take about this share of the cache."""
_SMALL_SHARE = 0.25
"""A step with arrays under this share of a turn's need not join a loop, and does not end one unless it must."""
_MOST_PARAMETER_SHARE = 0.5
"""Each turn fetches and packs a step's weights again, so they may be only this share of its largest array."""
_MOST_SLOTS = 2
"""Each turn keeps a partial sum of every weight's gradient. All may take so many times the loop's largest array."""
_MOST_SHRINKING = 6
"""A step whose arrays are so many times smaller than the loop's largest would lose by being cut as finely."""


def _largest_nbytes(arrays: Sequence[Buffer]) -> int:
    return reduce(maximum, [views.distinct_elements(array) * ITEMSIZE[array.dtype] for array in arrays], 0)


@opaque
def _turns(batch: int, largest: int, parameters: int, turn_bytes: int) -> int:
    """Returns as many turns as the cache asks for, if the batch and the parameters allow that."""
    most = min(batch, largest * _MOST_PARAMETER_SHARE / max(1, parameters), largest / (_SMALL_SHARE * turn_bytes))
    allowed = [turns for turns in range(2, int(most) + 1) if batch % turns == 0]
    return next((turns for turns in allowed if largest / turns <= turn_bytes), max(allowed, default=1))


class _OpenLoop:
    def __init__(self, turn_bytes: int) -> None:
        self._turn_bytes = turn_bytes
        self.before: list[Step] = []
        self.steps: list[Step] = []
        self.after: list[Step] = []
        self.turns = 1
        self._batch = self._largest = self._parameters = self._accumulated = 0
        self._spans: dict[int, int] = {}
        self._written: set[int] = set()
        self._unfinished: set[int] = set()
        """These are the storages that are only written by the loop's end, or after it."""

    def take(self, step: Step) -> bool:
        """Whether the step has found a place in, before or after the loop."""
        read = {array.number for array in step.reads}
        batching = batching_of(step)
        nbytes = _largest_nbytes(batching.batched)
        is_small = nbytes < _SMALL_SHARE * self._turn_bytes
        if is_small and read.isdisjoint(self._written) and read.isdisjoint(self._unfinished):
            self.before.append(step)
        elif read.isdisjoint(self._unfinished) and self._try_to_join(step, batching, nbytes, is_small):
            self.steps.append(step)
            written = self._unfinished if batching.accumulates else self._written
            written.update(_storages_written(step))
        elif is_small:
            self.after.append(step)
            self._unfinished.update(_storages_written(step))
        else:
            return False
        return True

    def _try_to_join(self, step: Step, batching: Batching, nbytes: int, is_small: bool) -> bool:
        batch, largest = gcd(self._batch, batching.size), maximum(self._largest, nbytes)
        if batch == 1 or not batching.has_samples_apart or (not is_small and nbytes * _MOST_SHRINKING < largest):
            return False
        parameters = maximum(self._parameters, _largest_nbytes(batching.shared))
        turns, spans = _turns(batch, largest, parameters, self._turn_bytes), dict(self._spans)
        is_consistent = all([spans.setdefault(storage, span) == span for storage, span in batching.spans])
        accumulated = self._accumulated + (_largest_nbytes(step.outputs) if batching.accumulates else 0)
        if turns < maximum(2, self.turns) or not is_consistent or turns * accumulated > _MOST_SLOTS * largest:
            return False
        self._accumulated = accumulated
        self.turns, self._batch, self._largest, self._parameters, self._spans = turns, batch, largest, parameters, spans
        return True


def _storages_written(step: Step) -> list[int]:
    return [array.number for array in step.outputs]


def run_depth_first(network: Network) -> Network:
    """Where sizes vary, the rows of matrices alone start no loop: each number of rows would need a plan of its own."""
    steps = [step for step in network.steps if len(step.output.shape) > 2] if network.sizes_vary else network.steps
    if all([batching_of(step).size == 1 for step in steps]):
        return network
    turn_bytes = int(TURN_SHARE * network.cache_bytes)
    if all([_largest_nbytes([step.output]) <= turn_bytes for step in network.steps]):
        return network
    result, loop = network.with_steps([]), _OpenLoop(turn_bytes)
    result.loops = []

    def close() -> _OpenLoop:
        start = len(result.steps) + len(loop.before)
        if len(loop.steps) > 1:
            result.loops.append(BatchLoop(range(start, start + len(loop.steps)), loop.turns))
        result.steps += [*loop.before, *loop.steps, *loop.after]
        return _OpenLoop(turn_bytes)

    for step in network.steps:
        if not loop.take(step):
            loop = close()
            if not loop.take(step):
                result.steps.append(step)
    close()
    return result
