"""Branches and loops. Their bodies run like any graph, and so on our kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count, repeat

import numpy as np

from slidewin.onnx._graph import Array, Graph, ModelError, Node, Value
from slidewin.onnx._signature import sizes_of

Run = Callable[..., list[Value]]
"""It takes a subgraph and its inputs."""


def _if(run: Run, condition: Array, then_branch: Graph, else_branch: Graph) -> list[Value]:
    return run(then_branch if condition.item() else else_branch)


def _stacked(body: Graph, turns: Sequence[Sequence[Value]], names: Sequence[str]) -> list[Array]:
    """Joins what each turn gave for these outputs. Without a turn, only their types say what they are like."""
    if turns:
        return [np.stack(each) for each in zip(*turns, strict=True)]
    shapes = [[size if isinstance(size, int) else 0 for size in sizes_of(body.types[name]) or ()] for name in names]
    return [np.empty((0, *shape), body.dtype_of(name)) for name, shape in zip(names, shapes, strict=True)]


def _loop(
    run: Run, most: Array | None = None, condition: Array | None = None, *state: Value, body: Graph
) -> list[Value]:
    goes_on, carried, turns = np.array(True) if condition is None else condition, len(state), []
    for turn in count() if most is None else range(most.item()):
        if not goes_on.item():
            break
        goes_on, *results = run(body, np.array(turn, np.int64), goes_on, *state)
        state = tuple(results[:carried])
        turns.append(results[carried:])
    return [*state, *_stacked(body, turns, body.outputs[1 + carried :])]


def _scan(
    run: Run,
    *inputs: Array,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    carried, turns = len(inputs) - num_scan_inputs, []
    state = list(inputs[:carried])
    scanned = zip(inputs[carried:], scan_input_axes or repeat(0), scan_input_directions or repeat(0), strict=False)
    for elements in zip(*[np.moveaxis(x, axis, 0)[:: -1 if back else 1] for x, axis, back in scanned], strict=True):
        results = run(body, *state, *map(np.asarray, elements))
        state = results[:carried]
        turns.append(results[carried:])
    stacked = _stacked(body, turns, body.outputs[carried:])
    outputs = zip(stacked, scan_output_axes or repeat(0), scan_output_directions or repeat(0), strict=False)
    return [*state, *[np.moveaxis(y[:: -1 if back else 1], 0, axis) for y, axis, back in outputs]]


def _sequence_map(run: Run, *inputs: Value, body: Graph) -> list[Value]:
    sequences = [each if isinstance(each, list) else [each] * len(inputs[0]) for each in inputs]
    turns = [run(body, *elements) for elements in zip(*sequences, strict=True)]
    return [[results[place] for results in turns] for place in range(len(body.outputs))]


CONTROL_FLOW: dict[str, Callable[..., list[Value]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}


def is_control_flow(node: Node) -> bool:
    """Any other node with a subgraph is the reference implementation's."""
    if node.operator == "Scan" and node.opset < 9:
        raise ModelError(f"{node} has the form of opset 8, with a batch, which is not supported")
    return node.operator in CONTROL_FLOW
