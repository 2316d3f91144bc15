"""Attention that a model spells out becomes one step, so that its scores are never stored.

That is a product of matrices with any epilogue, a softmax of it, and a product with that. Either product may be
transposed.
"""

from __future__ import annotations

from slidewin._core import arithmetic_type, views
from slidewin._graph.attention import attention_of
from slidewin._graph.network import Network, Rewrite
from slidewin._graph.step import MOST_FUSED_OPERANDS, Fusion, Step


def fuse_attention(network: Network) -> Network:
    rewrite = Rewrite(network)
    for place, softmax in enumerate(network.steps):
        if softmax.op.softmax_along is None or softmax.fusion != Fusion():
            continue
        scores, shares = softmax.inputs[0].number, softmax.output.number
        earlier, later = rewrite.only_writer(scores), rewrite.only_reader(shares)
        if earlier is None or later is None or rewrite.only_reader(scores) is None:
            continue
        if fused := _attention(rewrite.steps[earlier], softmax, rewrite.steps[later]):
            rewrite.drop(earlier)
            rewrite.drop(place)
            rewrite.replace(later, fused)
    return rewrite.finish()


def _attention(scoring: Step, softmax: Step, weighing: Step) -> Step | None:
    assert softmax.op.softmax_along is not None
    (dim, is_safe), (scores,), shares = softmax.op.softmax_along, softmax.inputs, softmax.output
    if not (scoring.op.multiplies_matrices and weighing.op.multiplies_matrices) or scoring.rounds or softmax.rounds:
        return None
    if [array.number for array in weighing.reads].count(shares.number) != 1:
        return None
    if weighing.inputs[0].number != shares.number:
        weighing = _transposed(weighing)
    read, v = weighing.inputs
    if read.number != shares.number or (read.shape[-1], read.strides[-1]) != (shares.shape[dim], shares.strides[dim]):
        return None
    # This is what the second product would read if there were no softmax.
    unnormalised = views.Correspondence(shares, scores).of(read)
    matching = [each for each in (scoring, _transposed(scoring)) if views.canonical(each.output) == unnormalised]
    if not matching:
        return None
    (q, keys), (formula, operands, _), y = matching[0].inputs, matching[0].fusion, weighing.output
    has_one_type = q.dtype == v.dtype and scoring.compute == arithmetic_type(v.dtype) == arithmetic_type(shares.dtype)
    if not has_one_type or len(operands) + len(weighing.operands) > MOST_FUSED_OPERANDS:
        return None
    op = attention_of(q, v, y, Fusion(formula, operands), is_safe)
    names = scoring.names + softmax.names + weighing.names
    return weighing._replace(op=op, inputs=(q, views.transposed(keys), v, *operands), names=names) if op else None


def _transposed(product: Step) -> Step:
    """Returns the arrays of the same product, turned round. Its operation is left as it was."""
    turned = product.with_arrays(views.transposed)
    return turned._replace(inputs=turned.inputs[::-1])
