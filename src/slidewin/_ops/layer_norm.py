"""Layer norm over the last axis:  y = (x - mean) / sqrt(variance + eps).

Its weight and bias are an epilogue, and its gradients are the sums and formulas of `_graph/norms.py`.
"""

from __future__ import annotations

from dataclasses import dataclass

from slidewin._core import DType, Form
from slidewin._ops.base import AlongRows


@dataclass(frozen=True, slots=True)
class LayerNorm(AlongRows):
    eps: float
    result: DType

    def results(self) -> tuple[Form, ...]:
        return (Form(self.result, self.shape, self.order),)
