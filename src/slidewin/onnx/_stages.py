"""What is settled when a model is loaded: which nodes are constants, and how the others fall into stages.

Stages alternate between nodes that run in NumPy and *regions*, each of which becomes one program. NumPy's nodes come
as early as they can, and a region's as late, so that regions are few and large. A node whose result follows from sizes
alone belongs to a region, whose planning computes it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from slidewin._arrays.ndarrays import dtype_name
from slidewin._ops import resize
from slidewin.onnx._control import is_control_flow
from slidewin.onnx._gelu import with_whole_gelus
from slidewin.onnx._graph import Array, Graph, ModelError, Node
from slidewin.onnx._numpy import check_known, in_numpy
from slidewin.onnx._quantised import without_quantised_layers
from slidewin.onnx._rules import RULES
from slidewin.onnx._rules.table import FUNCTIONS, KERNEL_TYPES

_CHOICES = {
    "auto_pad": ("", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"),
    "direction": ("forward", "reverse", "bidirectional", "LEFT", "RIGHT"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "nearest_mode": tuple(resize.NEAREST),
    "padding_mode": ("zeros", "border", "reflection"),
    "Gelu.approximate": ("none", "tanh"),
    "GridSample.mode": ("nearest", "linear", "bilinear", "cubic", "bicubic"),
    "Pad.mode": ("constant", "reflect", "edge", "wrap", "symmetric"),
    "Resize.coordinate_transformation_mode": (*resize.TRANSFORMATIONS, "tf_crop_and_resize"),
    "Resize.mode": ("nearest", *resize.RADII),
    "Upsample.mode": ("nearest", *resize.RADII),
}
"""ONNX's checker does not look at these attributes' values."""
_UNFOLDED = ("Random", "Multinomial", "Bernoulli", "Dropout", "Sequence", "SplitToSequence", "Optional", "ai.onnx.ml")
"""The operators that begin like this give something else at each call, or no tensor."""


def can_be_folded(node: Node) -> bool:
    """A norm that is training is how PyTorch exports the standardisation of a weight."""
    is_layer = node.operator in RULES and RULES[node.operator].is_layer and not node.attributes.get("training_mode")
    return not (is_layer or node.subgraphs or node.operator.startswith(_UNFOLDED))


def simplified(graph: Graph, outer: Mapping[str, Array] | None = None) -> Graph:
    """Computes what follows from constants, which may be those of the `outer` graphs, and drops what nothing needs."""
    visible = {name: array for name, array in (outer or {}).items() if name not in graph.inputs} | dict(graph.constants)
    graph, nodes = with_whole_gelus(without_quantised_layers(replace(graph, constants=visible))), []
    for node in _needed(graph.nodes, graph.outputs):
        _check_choices(node)
        if is_control_flow(node):
            subgraphs = {name: simplified(each, visible) for name, each in node.subgraphs.items()}
            node = replace(node, attributes={**node.attributes, **subgraphs})
        elif node.function_in(FUNCTIONS) is None and node.operator != "Size":
            check_known(node)
        if can_be_folded(node) and all([name in visible for name in node.reads]):
            with nullcontext() if outer is None else suppress(ModelError):  # a subgraph may never run
                results = in_numpy(node, [visible[name] if name else None for name in node.inputs])
                visible |= {name: np.asarray(each, order="C") for name, each in zip(node.outputs, results, strict=True)}
                continue
        nodes.append(node)
    read = {*graph.outputs, *[name for node in nodes for name in node.reads]}
    return replace(graph, nodes=nodes, constants={name: visible[name] for name in read & visible.keys()})


def _check_choices(node: Node) -> None:
    for name, value in node.attributes.items():
        choices = _CHOICES.get(f"{node.operator}.{name}") or _CHOICES.get(name)
        if choices and value not in choices:
            raise ModelError(f"{node} has {name}={value!r}, which is not one of {choices}")


def _needed(nodes: Sequence[Node], outputs: Sequence[str]) -> list[Node]:
    """Also drops the last outputs of a node that nothing reads, such as a Dropout's mask."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if node.operator in ("Dropout", "MaxPool", "LayerNormalization") and needed.isdisjoint(node.outputs[1:]):
            node = replace(node, outputs=node.outputs[:1])
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
            kept.append(node)
    return kept[::-1]


def sized_values(graph: Graph) -> set[str]:
    """Returns the names of the values that follow from constants and sizes alone."""
    sized = set(graph.constants)
    for node in graph.nodes:
        if node.operator in ("Shape", "Size") or (can_be_folded(node) and sized.issuperset(node.reads)):
            sized.update(node.outputs)
    return sized


def _reason_for_numpy(node: Node, graph: Graph, sized: set[str]) -> str | None:
    """This only spares a region the attempt. Its rule may still decline a node, at some sizes or at all."""
    if sized.issuperset(node.outputs):
        return None
    if node.operator == "If":
        return None if node.inputs[0] in sized else "its condition depends on the data"
    if node.function_in(FUNCTIONS) is None:
        return "no kernel for this operator"
    rule = RULES[node.operator]
    for dtype in map(graph.dtype_of, filter(None, (*node.inputs[: rule.arrays], *node.outputs))):
        if dtype is not None and dtype_name(dtype) not in KERNEL_TYPES:
            return f"a tensor has dtype {dtype}"
    has_known_numbers = rule.is_layer or sized.issuperset(filter(None, node.inputs[rule.arrays :]))
    return None if has_known_numbers else "an argument depends on the data"


class Stage(NamedTuple):
    nodes: list[Node]
    reasons: list[str]
    """Each node that runs in NumPy has its reason here. A region has none."""


def _is_region(stage: int) -> bool:
    return stage % 2 == 1


def stages_of(graph: Graph, sized: set[str]) -> list[Stage]:
    """Stages of even number run in NumPy, and those of odd number are regions."""
    reasons = {node: _reason_for_numpy(node, graph, sized) for node in graph.nodes}
    numbers: dict[Node, int] = {}
    ready: dict[str, int] = {}
    for node in graph.nodes:  # each goes to the first stage of its kind in which its inputs are ready
        earliest = max([ready.get(name, 0) for name in node.reads], default=0)
        numbers[node] = earliest if _is_region(earliest) != bool(reasons[node]) else earliest + 1
        ready |= dict.fromkeys(node.outputs, numbers[node])
    last = max(numbers.values(), default=0)
    needed: dict[str, int] = {}
    for node in reversed(graph.nodes):  # and a region's node then moves on to the last before its results are needed
        if not reasons[node]:
            latest = min([needed.get(name, last) for name in node.outputs])
            numbers[node] = latest if _is_region(latest) else latest - 1
        needed |= {name: min(needed.get(name, last), numbers[node]) for name in node.reads}
    stages = [Stage([], []) for _ in range(last + 1)]
    for node in graph.nodes:
        stages[numbers[node]].nodes.append(node)
        stages[numbers[node]].reasons.extend(filter(None, [reasons[node]]))
    return [stage for stage in stages if stage.nodes]
