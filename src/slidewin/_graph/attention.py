"""Products of many matrices, softmax and attention in a network."""

from __future__ import annotations

import math
from dataclasses import replace

from slidewin._core import FLOATS, Buffer, Shape, arithmetic_type, maximum, views
from slidewin._graph.builder import NetworkBuilder, require
from slidewin._graph.elementwise import exponential
from slidewin._graph.layers import matrix_product
from slidewin._graph.shapes import expand
from slidewin._graph.step import Fusion
from slidewin._ops.arguments import MAX_RESULT
from slidewin._ops.attention import LEAST_QUERIES, Attention, BatchedProduct
from slidewin._ops.formulas import Formula, X, operand, substituted, where
from slidewin._ops.softmax import softmax


def _order_like(a: Buffer) -> Shape:
    """Where the heads of `a` lie side by side in each row, so do the result's. Joining them then takes no copy."""
    rows, columns = len(a.shape) - 2, len(a.shape) - 1
    return views.order_with_innermost(a, columns) if a.strides[rows] > a.strides[columns] else tuple(range(columns + 1))


def batched_product(builder: NetworkBuilder, a: Buffer, b: Buffer) -> Buffer:
    """The two have the same batch, along any number of axes."""
    require(a.dtype == b.dtype and a.dtype in FLOATS and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2])
    shape = *a.shape[:-1], b.shape[-1]
    require(math.prod(shape) <= MAX_RESULT, "its result is too large")
    order = tuple(range(len(shape)))
    return builder.apply(BatchedProduct(shape, a.dtype, order, a.shape[-1], builder.sizes_vary), a, b)[0]


def matmul(builder: NetworkBuilder, a: Buffer, b: Buffer) -> Buffer:
    """Multiplies as `numpy.matmul` does: a vector counts as a matrix, and the batches are broadcast."""
    require(a.shape and b.shape)
    rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
    a = a if rows else builder.reshape(a, (1, *a.shape))
    b = b if columns else builder.reshape(b, (*b.shape, 1))
    rank = max(len(a.shape), len(b.shape))
    batch = tuple(map(maximum, *[((1,) * rank + each.shape)[-rank:-2] for each in (a, b)]))
    if math.prod(b.shape[:-2]) == 1 and (len(b.shape) == 2 or b.number in builder.network.constants):
        a, b = builder.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1])), builder.reshape(b, b.shape[-2:])
        product = matrix_product(builder, a, b)
    else:
        product = batched_product(builder, *[expand(each, (*batch, *each.shape[-2:])) for each in (a, b)])
    return builder.reshape(product, (*batch, *rows, *columns))


def attention(
    builder: NetworkBuilder,
    q: Buffer,
    k: Buffer,
    v: Buffer,
    scale: float,
    mask: Buffer | None = None,
    is_causal: bool = False,
    gives_logs: bool = False,
) -> tuple[Buffer, ...]:
    """A mask is added to the scores, or says which count. Neighbouring heads share a key's, if those are fewer."""
    require(q.dtype == k.dtype == v.dtype and q.dtype in FLOATS and k.shape[:-1] == v.shape[:-1])
    shape, score = (*q.shape[:-1], v.shape[-1]), X * scale
    masks = [] if mask is None else [views.broadcast(mask, (*q.shape[:-1], k.shape[-2]))]
    if mask is not None:
        score = where(operand(0) > 0, score, -math.inf) if mask.dtype == "bool" else score + operand(0)
    if q.shape[:-2] != k.shape[:-2]:
        (*batch, heads), groups = q.shape[:-2], k.shape[-3]
        require(k.shape[:-3] == tuple(batch) and heads % groups == 0)
        q, *masks = [builder.reshape(each, (*batch, groups, heads // groups, *each.shape[-2:])) for each in (q, *masks)]
        k, v = [builder.reshape(each, (*batch, groups, 1, *each.shape[-2:])) for each in (k, v)]
        k, v = [views.broadcast(each, (*q.shape[:-2], *each.shape[-2:])) for each in (k, v)]
    if q.shape[-2] < LEAST_QUERIES and q.dtype == arithmetic_type(q.dtype) and not (is_causal or gives_logs):
        return (builder.reshape(_by_products(builder, q, k, v, score, masks), shape),)
    types = tuple([each.dtype for each in masks])
    op = Attention((*q.shape[:-1], v.shape[-1]), q.dtype, _order_like(q), k.shape[-2], q.shape[-1], score, types)
    y, *logs = builder.apply(replace(op, is_causal=is_causal, is_safe=True, gives_logs=gives_logs), q, k, v, *masks)
    return builder.reshape(y, shape), *[builder.reshape(each, shape[:-1]) for each in logs]


def attention_of(q: Buffer, v: Buffer, y: Buffer, score: Fusion, is_safe: bool) -> Attention | None:
    """Returns the operation that gives y, or None if there are too few queries to fill its vectors."""
    if y.shape[-2] < LEAST_QUERIES:
        return None
    types = tuple([each.dtype for each in score.operands])
    return Attention(
        y.shape, v.dtype, views.order_of(y), v.shape[-2], q.shape[-1], score.formula, types, is_safe=is_safe
    )


def _by_products(
    builder: NetworkBuilder, q: Buffer, k: Buffer, v: Buffer, score: Formula, masks: list[Buffer]
) -> Buffer:
    products = batched_product(builder, q, views.transposed(k))
    scores = builder.pointwise(substituted(score, {X: operand(len(masks))}), [*masks, products], q.dtype)
    (shares,) = builder.apply(softmax([scores.layout()], -1, "safe"), scores)
    return batched_product(builder, shares, v)


def softmax_gradient(builder: NetworkBuilder, dy: Buffer, y: Buffer, dim: int, is_log: bool) -> Buffer:
    gradient, result, total = map(operand, range(3))
    term = gradient if is_log else gradient * result
    (sums,) = builder.sums(term, [dy, y], [dim], arithmetic_type(y.dtype))
    formula = gradient - exponential(result) * total if is_log else result * (gradient - total)
    return builder.pointwise(formula, [dy, y, sums], y.dtype)
