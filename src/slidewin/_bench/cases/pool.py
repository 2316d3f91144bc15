"""Pools, fixed and adaptive, and unpooling."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from functools import cached_property

from slidewin._bench.cases.text import Options, joined, parse_shape, per_axis
from slidewin._bench.cases.window import WindowCase
from slidewin._core import contiguous
from slidewin._ops import pool

_OPTIONS = {
    "max_pool": ("dilation", "ceil_mode", "return_indices"),
    "min_pool": ("dilation", "ceil_mode", "return_indices"),
    "avg_pool": ("dilation", "ceil_mode", "count_include_pad"),
    "lp_pool": ("dilation", "ceil_mode", "p"),
}
FIXED_POOLS = tuple(_OPTIONS)
ADAPTIVE_POOLS = ("adaptive_max_pool", "adaptive_avg_pool")
POOLS = (*FIXED_POOLS, *ADAPTIVE_POOLS, "max_unpool")


@dataclass(frozen=True)
class PoolCase(WindowCase):
    """`kernel` is the output size of an adaptive pool or an unpool."""

    ceil_mode: bool = False
    return_indices: bool = False
    count_include_pad: bool = True
    p: float = 2.0

    @property
    def family(self) -> str:
        return "pooling"

    @property
    def slides(self) -> bool:
        """Whether stride and padding mean anything."""
        return self.op in FIXED_POOLS

    @property
    def is_global(self) -> bool:
        return self.op in ADAPTIVE_POOLS and max(self.kernel) == 1

    @property
    def reduction(self) -> str:
        """One of "max", "min", "avg" and "lp". An unpool counts as "max"."""
        return self.op.removeprefix("adaptive_").partition("_")[0]

    @cached_property
    def operation(self) -> pool.Pool:
        """An unpool has the geometry of the adaptive pool with the same result shape."""
        x, window = contiguous("float32", self.shape).layout(), (self.stride, self.padding, self.dilation)
        if not self.slides:
            return pool.adaptive_pool([x], self.reduction, self.kernel)
        if self.reduction == "lp":
            return pool.lp_pool([x], self.p, self.kernel, *window, self.ceil_mode)
        return pool.fixed_pool([x], self.reduction, self.kernel, *window, self.ceil_mode)

    @property
    def keywords(self) -> dict[str, object]:
        if not self.slides:
            return {"output_size": self.kernel}
        names = "stride", "padding", *_OPTIONS[self.op]
        return {"kernel_size": self.kernel, **{name: getattr(self, name) for name in names}}

    def least_bytes(self, itemsize: int) -> tuple[int, int]:
        inputs, outputs = math.prod(self.shape), math.prod(self.out_shape)
        indices = 8 * (inputs if self.op == "max_unpool" else outputs * self.return_indices)
        forward = (inputs + outputs) * itemsize + indices
        rereads = inputs if self.op == "lp_pool" else 0
        return forward, forward + rereads * itemsize

    def __str__(self) -> str:
        if not self.slides:
            return f"{self.op} {joined(self.shape)} to {joined(self.kernel)}"
        changed = {field.name for field in fields(self) if getattr(self, field.name) != field.default} - {"dilation"}
        options = [f"{name}={getattr(self, name)}" for name in _OPTIONS[self.op] if name in changed]
        return " ".join([super().__str__(), *options])


def parse_pool(name: str, op: str, shape: str, kernel: str, stride: str, padding: str, options: str) -> PoolCase:
    sizes, given = parse_shape(shape, least_rank=1), Options(op, options, _OPTIONS.get(op, ()))
    if (stride or padding) and op not in FIXED_POOLS:
        raise ValueError(f"{op} takes no stride or padding")
    case = PoolCase(
        name,
        op,
        sizes,
        per_axis("kernel", kernel, sizes),
        per_axis("stride", stride or (kernel if op in FIXED_POOLS else "1"), sizes),
        per_axis("padding", padding or "0", sizes),
        per_axis("dilation", given.get("dilation", str, "1"), sizes),
        ceil_mode=given.flag("ceil_mode"),
        return_indices=given.flag("return_indices"),
        count_include_pad=given.flag("count_include_pad", default=True),
        p=given.get("p", float, 2.0),
    )
    if op == "max_unpool" and any(size < length for size, length in zip(case.kernel, sizes[2:], strict=True)):
        raise ValueError(f"max_unpool's output size {kernel} is smaller than its input {shape}")
    return case
