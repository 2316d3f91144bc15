"""The table from ONNX's operators to the graph's builder."""

from slidewin.onnx._rules import layers, pointwise, views  # noqa: F401 (they register their rules)
from slidewin.onnx._rules.table import RULES as RULES
