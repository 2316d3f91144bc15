"""Products of many matrices, and attention. The last two axes of each array are a matrix, and the others its batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from slidewin._core import DType, Form, arithmetic_type, contiguous
from slidewin._ops.base import Dependence, OnShape, are_floats
from slidewin._ops.formulas import Formula, X

LEAST_QUERIES = 6
"""Attention's lanes are queries. Fewer are better served by two products, whose scores are then few too."""


@dataclass(frozen=True, slots=True)
class _OnMatrices(OnShape):
    """The `shape` is that of the result."""

    terms: int
    """Each element of the result is a sum of so many."""

    output_layouts = "any_lanes"

    def dependence(self, dim: int) -> Dependence | None:
        return self.index_for_index(dim) if dim < len(self.shape) - 2 else None

    def takes_epilogue(self, formula: Formula, dtypes: Sequence[DType]) -> bool:
        return are_floats(dtypes)

    def _matrices(self, rows: int, columns: int, dtype: DType | None = None) -> Form:
        return contiguous(dtype or self.dtype, (*self.shape[:-2], rows, columns))


@dataclass(frozen=True, slots=True)
class BatchedProduct(_OnMatrices):
    sizes_vary: bool = False

    multiplies_matrices = True

    def inputs(self) -> tuple[Form, ...]:
        return self._matrices(self.shape[-2], self.terms), self._matrices(self.terms, self.shape[-1])

    def takes_epilogue(self, formula: Formula, dtypes: Sequence[DType]) -> bool:
        """Scores often meet a mask."""
        return are_floats([dtypes[0], *[dtype for dtype in dtypes if dtype != "bool"]])

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.shape) * self.terms


@dataclass(frozen=True, slots=True)
class Attention(_OnMatrices):
    """It gives softmax(score(q kᵀ)) v. It reads q, k, v, and the operands of `score`, which have the scores' shape.

    There are as many keys as `terms`.
    """

    depth: int
    """A query or a key has so many elements."""
    score: Formula = X
    score_types: tuple[DType, ...] = ()
    is_causal: bool = False
    """Whether query i sees only the keys up to i."""
    is_safe: bool = False
    """Whether a query whose scores are all -inf gives zeros, and not NaNs."""
    gives_logs: bool = False
    """Whether a second result holds the logarithm of each query's sum of exponentials, as a gradient needs it."""

    def inputs(self) -> tuple[Form, ...]:
        (queries, width), keys = self.shape[-2:], self.terms
        operands = [self._matrices(queries, keys, dtype) for dtype in self.score_types]
        q, k, v = self._matrices(queries, self.depth), self._matrices(keys, self.depth), self._matrices(keys, width)
        return q, k, v, *operands

    def results(self) -> tuple[Form, ...]:
        y = Form(self.dtype, self.shape, self.order)
        logs = self._matrices(self.shape[-2], 1, arithmetic_type(self.dtype))
        return (y, logs) if self.gives_logs else (y,)

    @property
    def multiply_adds(self) -> int:
        every_pair = math.prod(self.shape[:-1]) * self.terms * (self.depth + self.shape[-1])
        return every_pair // 2 if self.is_causal else every_pair
