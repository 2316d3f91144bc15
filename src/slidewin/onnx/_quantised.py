"""Operators on quantised tensors are spelled out: dequantise each input, compute in floats, and quantise the result.

The weights' part of that is folded when the model is loaded, and the rest fuses with the layer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from onnx import TensorProto, helper

from slidewin.onnx._graph import Graph, Node
from slidewin.onnx._reader import node_of

_OPSET = 21
_CONTRIBUTED = "com.microsoft."
"""ONNX Runtime's quantiser writes operators of this domain."""
_OF_TRIPLES = {"QLinearMatMul": "MatMul"} | {
    f"{_CONTRIBUTED}QLinear{name}": name
    for name in ("Add", "Mul", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool", "Softmax")
}
"""These take a tensor, its scale and its zero point for each input, and then the scale and zero point of the result."""


class _Spelling:
    """It collects the nodes that stand for one. Their outputs are named after its own."""

    def __init__(self, node: Node) -> None:
        self._node, self.nodes = node, list[Node]()

    def add(self, operator: str, *inputs: str, output: str = "", opset: int = _OPSET, **attributes: Any) -> str:
        output = output or f"{self._node.outputs[0]}\0{len(self.nodes)}"
        proto = helper.make_node(operator, inputs, [output], self._node.name, **attributes)
        self.nodes.append(node_of(proto, {"": opset}))
        return output

    def real(self, *quantised: str, axis: int = 0) -> str:
        """Takes a tensor, its scale and any zero point."""
        return self.add("DequantizeLinear", *quantised, axis=axis)

    def centred(self, tensor: str, zero: str, shape: Sequence[int] = ()) -> str:
        """Returns the integers less their zero point, which may have one entry along an axis, as floats."""
        values = self.add("Cast", tensor, to=TensorProto.FLOAT)
        if not zero:
            return values
        zero = self.add("Cast", zero, to=TensorProto.FLOAT)
        return self.add("Sub", values, self.add("Unsqueeze", zero, axes=shape, opset=11) if shape else zero)

    def finish(self, real: str, scale: str = "", zero: str = "") -> list[Node]:
        """Without a scale, the result stays in floats."""
        inputs = (real, scale, zero) if scale else (real,)
        self.add("QuantizeLinear" if scale else "Identity", *inputs, output=self._node.outputs[0])
        return self.nodes


class _Layer(NamedTuple):
    """These are the inputs of a quantised convolution. Its bias has the product of the first two scales."""

    x: str
    x_scale: str
    x_zero: str
    weight: str
    weight_scale: str
    weight_zero: str
    y_scale: str
    y_zero: str
    bias: str

    def operands(self, spelling: _Spelling, filter_axis: int) -> list[str]:
        x = spelling.real(self.x, self.x_scale, self.x_zero)
        weight = spelling.real(self.weight, self.weight_scale, self.weight_zero, axis=filter_axis)
        if not self.bias:
            return [x, weight]
        return [x, weight, spelling.real(self.bias, spelling.add("Mul", self.x_scale, self.weight_scale), axis=-1)]


def _spelled_out(node: Node) -> list[Node]:
    spelling, inputs, attributes = _Spelling(node), node.inputs + ("",) * 9, dict(node.attributes)
    name = node.operator.removeprefix(_CONTRIBUTED)
    if attributes.pop("channels_last", 0):
        return [node]
    if name in ("QuantizeLinear", "DequantizeLinear", "Gelu") and name != node.operator:
        spelling.add(name, *node.inputs, output=node.outputs[0], **attributes)
        return spelling.nodes
    if name == "QLinearConv":
        given = _Layer(*inputs[:9])
        return spelling.finish(
            spelling.add("Conv", *given.operands(spelling, 0), **attributes), given.y_scale, given.y_zero
        )
    if name == "QGemm":
        bias, y_scale, y_zero = inputs[6:9]
        operands = _Layer._make([*inputs[:6], y_scale, y_zero, bias]).operands(
            spelling, 0 if attributes.get("transB") else 1
        )
        attributes["beta"] = attributes.get("alpha", 1.0)
        return spelling.finish(spelling.add("Gemm", *operands, **attributes), y_scale, y_zero)
    if name == "QLinearConcat":
        parts = [spelling.real(*inputs[first : first + 3]) for first in range(2, len(node.inputs), 3)]
        return spelling.finish(spelling.add("Concat", *parts, **attributes), *inputs[:2])
    if operator := _OF_TRIPLES.get(node.operator):
        count = 2 if operator in ("Add", "Mul", "MatMul") else 1
        operands = [spelling.real(*inputs[3 * n : 3 * n + 3], axis=n - 2) for n in range(count)]
        real = spelling.add(operator, *operands, opset=attributes.pop("opset", _OPSET), **attributes)
        return spelling.finish(real, *inputs[3 * count : 3 * count + 2])
    return [node]


def _in_floats(product: Node, graph: Graph) -> list[Node] | None:
    """Returns a product of integers in floats, if its zero points are for all, or for each filter of a weight."""
    spelling, (x, weight, x_zero, weight_zero, *_) = _Spelling(product), (*product.inputs, "", "")
    weights, zeros = graph.constants.get(weight), graph.constants.get(weight_zero)
    is_dynamic = any([node.operator == "DynamicQuantizeLinear" and x_zero in node.outputs for node in graph.nodes])
    has_one_zero = not x_zero or is_dynamic or (x_zero in graph.constants and graph.constants[x_zero].size == 1)
    if weights is None or not has_one_zero or (weight_zero and zeros is None):
        return None
    is_conv = product.operator == "ConvInteger"
    by_filter = range(1, weights.ndim) if is_conv and zeros is not None and zeros.ndim else ()
    operands = spelling.centred(x, x_zero), spelling.centred(weight, weight_zero, by_filter)
    return spelling.finish(spelling.add("Conv" if is_conv else "MatMul", *operands, **product.attributes))


def without_quantised_layers(graph: Graph) -> Graph:
    """A product of integers stays exact, and in NumPy, unless it is only ever cast to float32."""
    exact, nodes, types = set(graph.outputs), [], dict(graph.types)
    for node in graph.nodes:
        if node.operator != "Cast" or node.attributes.get("to") != TensorProto.FLOAT:
            exact.update(node.reads)
    for node in graph.nodes:
        with node.blamed():
            is_product = node.operator in ("ConvInteger", "MatMulInteger") and node.outputs[0] not in exact
            if is_product and (in_floats := _in_floats(node, graph)):
                types.pop(node.outputs[0], None)
                nodes += in_floats
            else:
                nodes += _spelled_out(node)
    return replace(graph, nodes=nodes, types=types)
