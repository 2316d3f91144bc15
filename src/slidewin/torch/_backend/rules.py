"""A rule writes one of PyTorch's operators into a network, or says why it cannot.

It gets the operator's arguments, with an array for each tensor and a number for each symbolic size. It runs once on the
traced sizes, to tell whether the operator is ours, and again for each set of sizes that a call brings.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar, cast

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_arg

from slidewin._arrays.tensors.kinds import DTYPE_NAMES
from slidewin._core import FLOATS, Buffer, DType, Layout, Shape, axis_order, views
from slidewin._graph.builder import NetworkBuilder, UnsupportedError
from slidewin._ops.base import Operation
from slidewin.torch._aten import Declined, checked, require

aten = torch.ops.aten

Value = Buffer | Sequence[Buffer | None] | int | float | bool
"""What a node gives. Among several results, None stands for one that we do not compute."""


class Site(NamedTuple):
    """Where a rule is applied."""

    builder: NetworkBuilder
    node: Node

    @property
    def dtype(self) -> DType:
        """Returns the dtype of the operator's first result."""
        return DTYPE_NAMES[tensors_of(self.node)[0].dtype]

    @property
    def dtypes(self) -> list[DType | None]:
        """Returns the dtype of each result, or None for one that the operator does not give."""
        return [None if each is None else DTYPE_NAMES[each.dtype] for each in self.node.meta["val"]]

    @property
    def uses_extra_results(self) -> bool:
        return any([user.args[1:] != (0,) for user in self.node.users])


Rule = Callable[..., Value]
SomeRule = TypeVar("SomeRule", bound=Rule)

RULES: dict[object, Rule] = {}
VIEWS: set[object] = set()
"""These are the operators whose result shares its argument's memory, and so costs nothing wherever it is taken."""
POINTWISE: set[object] = set()
"""These are the operators that are cheaper to compute again than to save."""
LAYERS: set[object] = set()
"""These are the operators that make a region worth its call, however small it is."""

_SYMBOLIC = SymInt, SymFloat, SymBool


def rule_for(*operators: object, among: set[object] | None = None) -> Callable[[SomeRule], SomeRule]:
    def register(rule: SomeRule) -> SomeRule:
        RULES.update(dict.fromkeys(operators, rule))
        if among is not None:
            among.update(operators)
        return rule

    return register


def add_operation(target: OpOverload, check: Callable[..., Operation]) -> None:
    """Takes an operator of one tensor. Its other arguments go to one of our checks."""

    def rule(site: Site, x: Buffer, *options: object) -> Buffer:
        op = checked(check, [x.layout()], *options)
        traced, dim = traced_layout(tensors_of(cast(Node, site.node.args[0]))[0]), op.contiguous_dim
        # PyTorch's lanes run across such rows, which beats transposing them.
        require(dim is None or views.is_contiguous_along(traced, dim), "its axis is not contiguous")
        return site.builder.apply(op, x)[0]

    if not isinstance(target, OpOverload):
        raise TypeError(f"{target} is not one overload of an operator, such as its `.default`")
    RULES[target] = rule


def dim_of(array: Buffer, dim: int, extra: int = 0) -> int:
    """Returns the axis counted from the front, in the array with so many `extra` axes."""
    return dim % max(1, len(array.shape) + extra)


def tensors_of(node: Node) -> list[Tensor]:
    """Returns the tensors that the node gave when it was traced."""
    traced = node.meta.get("val")
    return [each for each in (traced if isinstance(traced, (tuple, list)) else [traced]) if isinstance(each, Tensor)]


def is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (*_SYMBOLIC, int, float))


def name_of(node: Node) -> str:
    """Returns the name of the operator that the model called, which may have been decomposed."""
    target = node.meta.get("original_aten", node.target)
    name = getattr(target, "__name__", str(target)).split(".")[0].strip("_").removeprefix("native_")
    if name.startswith("batch_norm") and not name.endswith("backward"):
        return "batch_norm"
    return name.replace("_with_indices", "")


def apply_rule(builder: NetworkBuilder, node: Node, values: Mapping[Node, Value]) -> Value:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)  # type: ignore[arg-type,type-var]
    if node.target is aten.sym_size.int:
        return cast(Buffer, args[0]).shape[cast(int, args[1])]
    if node.target is operator.getitem or is_number(node):
        return cast(Rule, node.target)(*args, **kwargs)
    builder.names = (name_of(node),)
    try:
        value = RULES[node.target](Site(builder, node), *args, **kwargs)
    except UnsupportedError as error:
        raise Declined(str(error)) from error
    for array in [value] if isinstance(value, Buffer) else cast(Iterable[Buffer | None], value):
        require(array is None or 0 not in array.shape, "a tensor is empty")
    return value


def reason_to_decline(node: Node) -> str | None:
    """Returns None if a rule takes the node at its traced sizes."""
    builder = NetworkBuilder()
    try:
        require(node.target in RULES or node.target is aten.sym_size.int, "no kernel for this operator")
        values = {each: _traced_value(builder, each.meta.get("val")) for each in node.all_input_nodes}
        for tensor in tensors_of(node)[:1]:
            traced_layout(tensor)  # which declines what has no kernels
        value = apply_rule(builder, node, values)
        if isinstance(value, (list, tuple)) and not isinstance(value, Buffer):
            wanted = [value[cast(int, user.args[1])] for user in node.users if user.target is operator.getitem]
            require(None not in wanted and len(wanted) == len(node.users), "its indices are used")
    except Declined as error:
        return str(error)
    return None


def hint(number: SymInt | SymFloat | SymBool | int) -> int:
    """Returns the number's value when the graph was traced. Asking leaves no guard."""
    value = number.node.hint if isinstance(number, _SYMBOLIC) else number
    require(value is not None, "a size depends on the data")
    return cast(int, value)


def traced_layout(tensor: Tensor) -> Layout:
    dtype = DTYPE_NAMES[tensor.dtype]
    require(tensor.device.type == "cpu", f"a tensor is on {tensor.device.type}")
    require(tensor.layout == torch.strided and not tensor.is_nested, "a tensor has no strides")
    require(dtype in (*FLOATS, "bool"), f"a tensor has dtype {dtype}")
    shape = tuple(map(hint, tensor.shape))
    require(0 not in shape, "a tensor is empty")
    return Layout(dtype, shape, tuple([hint(stride) * tensor.itemsize for stride in tensor.stride()]))


def traced_order(tensor: Tensor) -> Shape:
    """Returns the order of a traced tensor's axes, from the outermost on."""
    layout = traced_layout(tensor)
    return axis_order(layout.shape, layout.strides)


def _traced_value(builder: NetworkBuilder, traced: object) -> Value:
    if isinstance(traced, Tensor):
        return builder.input(traced_layout(traced))
    require(isinstance(traced, (*_SYMBOLIC, int, float)), "an argument is neither a tensor nor a number")
    return hint(cast(int, traced))
