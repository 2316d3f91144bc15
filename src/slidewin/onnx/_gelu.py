"""Before opset 20, exporters spell GELU out: x (1 + erf(x / √2)) / 2. As one operator it takes a third less time."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import permutations

from onnx import helper

from slidewin.onnx._graph import Graph, Node
from slidewin.onnx._reader import node_of


def with_whole_gelus(graph: Graph) -> Graph:
    """The nodes that it replaces stay, and are dropped if nothing else reads them."""
    writers = {node.outputs[0]: node for node in graph.nodes if node.outputs and not node.attributes}

    def inputs_of(operator: str, name: str) -> tuple[str, ...]:
        return writers[name].inputs if name in writers and writers[name].operator == operator else ()

    def is_number(name: str, value: float) -> bool:
        array = graph.constants.get(name)
        if array is None or array.shape not in ((), (1,)) or array.dtype.kind != "f":
            return False
        return bool(array.item() == array.dtype.type(value))

    def without(operator: str, value: float, name: str) -> str:
        """Returns the other input of the node that joins it with this number, or else no name."""
        inputs = inputs_of(operator, name)
        orders = [inputs] if operator == "Div" else [inputs, inputs[::-1]]
        return next((each[0] for each in orders if each and is_number(each[1], value)), "")

    def argument_of(node: Node) -> str | None:
        for product, third in permutations(node.inputs):
            for x, gate, half in permutations((*inputs_of("Mul", product), third), 3):
                (scaled,) = inputs_of("Erf", without("Add", 1, gate)) or ("",)
                is_of_x = x in (without("Div", math.sqrt(2), scaled), without("Mul", math.sqrt(0.5), scaled))
                if is_of_x and is_number(half, 0.5) and graph.rank_of(x) == graph.rank_of(node.outputs[0]) != 0:
                    return x
        return None

    def rewritten(node: Node) -> Node:
        x = argument_of(node) if node.operator == "Mul" else None
        return node_of(helper.make_node("Gelu", [x], node.outputs, node.name), {"": 20}) if x else node

    has_erf = any([node.operator == "Erf" for node in graph.nodes])
    return replace(graph, nodes=list(map(rewritten, graph.nodes))) if has_erf else graph
