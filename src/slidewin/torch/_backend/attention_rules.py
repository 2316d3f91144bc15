"""Rules for products of many matrices, softmax and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from slidewin._core import Buffer
from slidewin._graph import attention, shapes
from slidewin._ops.formulas import operand
from slidewin._ops.softmax import Kind, softmax
from slidewin.torch._aten import checked, require
from slidewin.torch._backend import functions
from slidewin.torch._backend.joint import call_before
from slidewin.torch._backend.layer_rules import require_faster_products
from slidewin.torch._backend.rules import LAYERS, Site, aten, dim_of, reason_to_decline, rule_for, tensors_of

_RESHAPES = aten.view.default, aten._unsafe_view.default


@rule_for(aten.bmm.default, functions.batched_product, among=LAYERS)
def _batched_product(site: Site, a: Buffer, b: Buffer) -> Buffer:
    require_faster_products(a.dtype)
    return attention.batched_product(site.builder, a, b)


@rule_for(aten.baddbmm.default, among=LAYERS)
def _scaled_product(site: Site, addend: Buffer, a: Buffer, b: Buffer, beta: float = 1, alpha: float = 1) -> Buffer:
    """With a `beta` of 0, the addend is not read, and may hold anything."""
    require(not any([isinstance(each, Node) for each in site.node.kwargs.values()]), "a number in it varies")
    require(alpha != 0, "it ignores its product")
    product = _batched_product(site, a, b)
    formula = operand(0) * float(alpha) + operand(1) * float(beta) if beta else operand(0) * float(alpha)
    return site.builder.pointwise(formula, [product, addend][: 1 + bool(beta)], a.dtype)


@rule_for(aten._scaled_dot_product_flash_attention_for_cpu.default, among=LAYERS)
def _attention(
    site: Site,
    q: Buffer,
    k: Buffer,
    v: Buffer,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Buffer | None = None,
    scale: float | None = None,
) -> Sequence[Buffer | None]:
    require(not dropout_p, "it draws random numbers")
    require(not isinstance(site.node.kwargs.get("scale"), Node), "a number in it changes from call to call")
    require_faster_products(q.dtype)
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    y, *logs = attention.attention(site.builder, q, k, v, scale, attn_mask, is_causal, site.uses_extra_results)
    return y, logs[0] if logs else None


def _softmax(kind: Kind, site: Site, x: Buffer, dim: int, *_: object, dtype: object = None) -> Buffer:
    x = shapes.cast(site.builder, x, site.dtype)
    return site.builder.apply(checked(softmax, [x.layout()], dim, kind), x)[0]


def _softmax_backward(is_log: bool, site: Site, dy: Buffer, y: Buffer, dim: int, input_dtype: object) -> Buffer:
    require(y.shape and y.dtype == dy.dtype == site.dtype, "it changes the dtype")
    return attention.softmax_gradient(site.builder, dy, y, dim_of(y, dim), is_log)


rule_for(aten._softmax.default)(partial(_softmax, "plain"))
rule_for(aten._safe_softmax.default)(partial(_softmax, "safe"))
rule_for(aten._log_softmax.default)(partial(_softmax, "log"))
rule_for(aten._softmax_backward_data.default)(partial(_softmax_backward, False))
rule_for(aten._log_softmax_backward_data.default)(partial(_softmax_backward, True))


def keep_batches_whole(graph: Graph) -> None:
    """Tracing joins the axes of `matmul`'s batch into one, which mostly takes copies. Our products need none."""
    for product in graph.find_nodes(op="call_function", target=aten.bmm.default):
        around = [*cast(Sequence[Node], product.args), *product.users]
        if len(around) != 3 or any([node.target not in _RESHAPES for node in around]):
            continue
        *flat, result = around
        whole = [cast(Node, node.args[0]) for node in flat]
        batch = tensors_of(result)[0].shape[:-2]
        pairs = zip([*whole, result], [*flat, product], strict=True)
        is_split = [_are_equal(tensors_of(a)[0].shape, [*batch, *tensors_of(b)[0].shape[1:]]) for a, b in pairs]
        if all(is_split) and reason_to_decline(product) is None:
            joined = call_before(result, functions.batched_product, *whole, value=result.meta["val"])
            joined.meta["original_aten"] = aten.bmm.default
            result.replace_all_uses_with(joined)


def _are_equal(a: Sequence[int | torch.SymInt], b: Sequence[int | torch.SymInt]) -> bool:
    return len(a) == len(b) and all([statically_known_true(x == y) for x, y in zip(a, b, strict=True)])
