"""Batch norm and group norm, as a model holds them: with a weight, a bias and, for batch norm, running statistics."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from slidewin._bench.cases.base import Case
from slidewin._bench.cases.text import Options, joined, parse_shape
from slidewin._core import Shape
from slidewin._ops.activations import check_activation

_OPTIONS = {"batch_norm": ("training", "activation"), "group_norm": ("num_groups", "activation")}
NORMS = tuple(_OPTIONS)


@dataclass(frozen=True)
class NormCase(Case):
    training: bool = False
    """Whether a batch norm takes its statistics from the input, and updates the running ones."""
    num_groups: int = 1
    """Of a group norm."""

    @property
    def family(self) -> str:
        return "norm"

    @property
    def out_shape(self) -> Shape:
        return self.shape

    @property
    def keywords(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in _OPTIONS[self.op]}

    @property
    def values_per_statistic(self) -> int:
        """How many values share a mean and a variance."""
        statistics = self.shape[1] if self.op == "batch_norm" else self.shape[0] * self.num_groups
        return math.prod(self.shape) // statistics

    def least_bytes(self, itemsize: int) -> tuple[int, int]:
        """Forward reads x and writes y; backward reads dy and x and writes dx."""
        size = math.prod(self.shape) * itemsize
        return 2 * size, 3 * size

    def __str__(self) -> str:
        options = [f"{name}={value}" for name, value in self.keywords.items() if value]
        return " ".join([self.op, joined(self.shape), *options])


def parse_norm(name: str, op: str, shape: str, options: str) -> NormCase:
    sizes, given = parse_shape(shape, least_rank=0), Options(op, options, _OPTIONS[op])
    case = NormCase(
        name,
        op,
        sizes,
        training=given.flag("training"),
        num_groups=given.count("num_groups") if op == "group_norm" else 1,
        activation=check_activation(given.get("activation", str, None), sizes),
    )
    if sizes[1] % case.num_groups:
        raise ValueError(f"num_groups={case.num_groups} does not divide the {sizes[1]} channels of {shape}")
    if case.training and case.values_per_statistic == 1:
        raise ValueError(f"training needs more than one value per channel, but {shape} has only one")
    return case if case.rank else replace(case, layouts=("first",))  # (N, C) is the same in both layouts
