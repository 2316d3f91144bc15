"""A pool's epilogue: a pointwise formula of the pooled values and of other arrays, applied before the store.

A formula such as relu would hide from `mend` that a sum has overflowed. So where a sum is not finite, the kernel stores
NaN in place of the formula's value. It reports every NaN that it stores, and `mend` computes just those results again,
formula included. Which results take that way depends only on their own windows and operands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from slidewin._core import DType
from slidewin._cpu.jit import Operand, Value, tree_reduce
from slidewin._cpu.jit.formulas import emit
from slidewin._cpu.jit.frame import Flag, raise_flag
from slidewin._cpu.jit.numerics import widen
from slidewin._ops.formulas import Formula

FIRST_OPERAND = 2
"""An epilogue's operands follow x and y among a launch's arrays."""


class PoolEpilogue(NamedTuple):
    formula: Formula
    compute: DType
    marks_overflow: bool

    def value_of(self, pooled: Value, operands: Sequence[Value]) -> Value:
        return emit(self.formula, *[widen(each, self.compute) for each in operands], x=widen(pooled, self.compute))

    def apply(
        self, pooled: Sequence[Value], operands: Sequence[Sequence[Value]], real_lanes: Callable[[int], Operand]
    ) -> list[Value]:
        """Returns the vectors to store. `real_lanes` says how many lanes of the vector with some number are outputs."""
        k, lanes = pooled[0].k, pooled[0].lanes
        pooled = [widen(value, self.compute) for value in pooled]
        results = [self.value_of(value, others) for value, *others in zip(pooled, *operands, strict=True)]
        if not self.marks_overflow:
            return results

        def anywhere(mask: Value) -> Value:
            return k.any(mask) if lanes > 1 else mask

        # x - x is NaN unless x is finite. It is +0 otherwise, and subtracting that changes no bit.
        results = [result - (value - value) for result, value in zip(results, pooled, strict=True)]
        # One test covers all the vectors. Only after it are the lanes past the edge, which may hold anything, left out.
        with k.when(anywhere(tree_reduce(Value.__add__, results).is_nan())):
            for number, result in enumerate(results):
                with k.when(anywhere(result.is_nan() & k.first_lanes(real_lanes(number), lanes, self.compute))):
                    raise_flag(k, Flag.RANGE_ERROR)
        return results
