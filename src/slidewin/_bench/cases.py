"""A benchmark case: one call's operator and geometry, and the work that it implies."""

from __future__ import annotations

import csv
import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from importlib import resources
from typing import Any, cast

from slidewin._core.dtypes import ITEMSIZE, DType
from slidewin._core.memory import contiguous
from slidewin._core.window import Shape
from slidewin._ops import pool
from slidewin._ops.depthwise import Depthwise, depthwise

FIXED_POOLS = ("max_pool", "min_pool", "avg_pool", "lp_pool")
ADAPTIVE_POOLS = ("adaptive_max_pool", "adaptive_avg_pool")
OPERATORS = (*FIXED_POOLS, *ADAPTIVE_POOLS, "max_unpool", "depthwise_conv")

_OPTIONS = {
    "max_pool": ("dilation", "ceil_mode", "return_indices"),
    "min_pool": ("dilation", "ceil_mode", "return_indices"),
    "avg_pool": ("dilation", "ceil_mode", "count_include_pad"),
    "lp_pool": ("dilation", "ceil_mode", "p"),
    "depthwise_conv": ("dilation", "activation"),
}
_OPERAND_OPTIONS = {"depthwise_conv": ("multiplier", "bias", "channels")}


@dataclass(frozen=True)
class Case:
    """`op` on an (N, C, *spatial) input. `kernel` is the output size of an adaptive pool or an unpool."""

    name: str
    op: str
    shape: Shape
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool = False
    return_indices: bool = False
    count_include_pad: bool = True
    p: float = 2.0
    activation: str | None = None
    multiplier: int = 1
    bias: bool = False
    channels: tuple[int, int] | None = None
    """The call reads only this range of the channels of `shape`."""
    layouts: tuple[str, ...] = ("first", "last")
    dtypes: tuple[str, ...] = ("float32",)
    gpu_batch: int | None = None

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def is_conv(self) -> bool:
        return self.op == "depthwise_conv"

    @property
    def slides(self) -> bool:
        """Whether stride and padding mean anything."""
        return self.op in _OPTIONS

    @property
    def is_global(self) -> bool:
        return self.op in ADAPTIVE_POOLS and max(self.kernel) == 1

    @property
    def reduction(self) -> str:
        """A pool's "max", "min", "avg" or "lp". An unpool counts as "max"."""
        return self.op.removeprefix("adaptive_").partition("_")[0]

    @property
    def in_shape(self) -> Shape:
        start, stop = self.channels or (0, self.shape[1])
        return (self.shape[0], stop - start, *self.shape[2:])

    @property
    def weight_shape(self) -> Shape:
        return (self.in_shape[1] * self.multiplier, 1, *self.kernel)

    @cached_property
    def operation(self) -> pool.Pool | Depthwise:
        """The checked geometry. An unpool has that of the adaptive pool with the same result shape."""
        x, window = contiguous("float32", self.in_shape).layout(), (self.stride, self.padding, self.dilation)
        if self.is_conv:
            return depthwise([x, contiguous("float32", self.weight_shape).layout()], *window, self.activation)
        if not self.slides:
            return pool.adaptive_pool([x], self.reduction, self.kernel)
        if self.reduction == "lp":
            return pool.lp_pool([x], self.p, self.kernel, *window, self.ceil_mode)
        return pool.fixed_pool([x], self.reduction, self.kernel, *window, self.ceil_mode)

    @property
    def out_shape(self) -> Shape:
        return self.operation.out_shape

    @property
    def keywords(self) -> dict[str, Any]:
        """The arguments of slidewin's function, apart from the arrays."""
        if not self.slides:
            return {"output_size": self.kernel}
        size = {} if self.is_conv else {"kernel_size": self.kernel}
        return size | {name: getattr(self, name) for name in ("stride", "padding", *_OPTIONS[self.op])}

    def bytes_moved(self, dtype: str, direction: str) -> int:
        """The least that must be read and written. What a forward pass saves for the backward one is not counted."""
        inputs, outputs = math.prod(self.in_shape), math.prod(self.out_shape)
        weights = math.prod(self.weight_shape) if self.is_conv else 0
        indices = 8 * (inputs if self.op == "max_unpool" else outputs * self.return_indices)
        itemsize = ITEMSIZE[cast(DType, dtype)]
        forward = (inputs + weights + outputs) * itemsize + indices
        rereads = inputs + weights if self.op in ("depthwise_conv", "lp_pool") else 0
        backward = forward + rereads * itemsize
        return {"forward": forward, "backward": backward, "both": forward + backward}[direction]

    def flops(self, direction: str) -> int:
        """Two per multiply-add of a convolution, taps over padding included; none for the other operators."""
        forward = 2 * math.prod(self.out_shape) * math.prod(self.kernel) * self.is_conv
        return forward * {"forward": 1, "backward": 2, "both": 3}[direction]

    def on_gpu(self) -> Case:
        return replace(self, shape=(self.gpu_batch or self.shape[0], *self.shape[1:]))

    def as_2d(self) -> Case:
        """A 1-D case as planes of one row."""
        return replace(
            self,
            shape=(*self.shape[:2], 1, self.shape[2]),
            kernel=(1, *self.kernel),
            stride=(1, *self.stride),
            padding=(0, *self.padding),
            dilation=(1, *self.dilation),
        )

    def __str__(self) -> str:
        words = [self.op, _joined(self.shape), f"{'k' if self.slides else 'to '}{_joined(self.kernel)}"]
        if self.slides:
            words += [f"s{_brief(self.stride)}", f"p{_brief(self.padding)}"]
            words += [f"d{_brief(self.dilation)}"] * (max(self.dilation) > 1)
        changed = {field.name for field in fields(self) if getattr(self, field.name) != field.default}
        return " ".join(words + [f"{name}={getattr(self, name)}" for name in _options(self.op)[1:] if name in changed])


def parse_case(name: str, op: str, shape: str, kernel: str, stride: str, padding: str, options: str = "") -> Case:
    """A case from text such as "1x64x112x112", "3x3" and "dilation=2 ceil_mode=True". An empty text is the default."""
    sizes = _integers("shape", shape)
    rank = len(sizes) - 2
    if not 1 <= rank <= 3 or min(sizes) < 1:
        raise ValueError(f"shape {shape!r} must be NxC and then 1 to 3 sizes, all positive, as in 1x64x112x112")
    given = dict(option.partition("=")[::2] for option in options.split())
    if unknown := given.keys() - set(_options(op)):
        raise ValueError(f"{op} has no option {min(unknown)!r}; it takes: {', '.join(_options(op)) or 'none'}")
    if (stride or padding) and op not in _OPTIONS:
        raise ValueError(f"{op} takes no stride or padding")

    def per_axis(what: str, text: str) -> Shape:
        values = _integers(what, text)
        if len(values) not in (1, rank):
            raise ValueError(f"{what} {text!r} has {len(values)} entries, but shape {shape} has {rank} window axes")
        return values * (rank // len(values))

    case = Case(
        name,
        op,
        sizes,
        per_axis("kernel", kernel),
        per_axis("stride", stride or (kernel if op in FIXED_POOLS else "1")),
        per_axis("padding", padding or "0"),
        per_axis("dilation", given.pop("dilation", "1")),
        **{option: _value(option, text) for option, text in given.items()},
    )
    if case.channels and not 0 <= case.channels[0] < case.channels[1] <= sizes[1]:
        raise ValueError(f"channels={given['channels']} is not a range within the {sizes[1]} channels of {shape}")
    if op == "max_unpool" and any(size < length for size, length in zip(case.kernel, sizes[2:], strict=True)):
        raise ValueError(f"max_unpool's output size {kernel} is smaller than its input {shape}")
    _ = case.operation  # raises if the window does not fit
    return case


def listed_cases(*suites: str) -> list[Case]:
    """The rows of cases.csv that belong to these suites."""
    cases = []
    for row in csv.DictReader(resources.files(__package__).joinpath("cases.csv").read_text().splitlines()):
        if row["suite"] in suites:
            case = parse_case(*(row[key] for key in ("name", "op", "shape", "kernel", "stride", "padding", "options")))
            if row["suite"] == "large":
                case = replace(case, layouts=("first",), dtypes=("float32", "uint8")[: case.rank])
            cases.append(replace(case, gpu_batch=int(row["gpu_batch"]) if row["gpu_batch"] else None))
    return cases


def _options(op: str) -> tuple[str, ...]:
    return _OPTIONS.get(op, ()) + _OPERAND_OPTIONS.get(op, ())


def _value(option: str, text: str) -> Any:
    try:
        if option == "channels":
            start, stop = text.split(":")
            return int(start), int(stop)
        convert = {"p": float, "multiplier": int, "activation": str}.get(option)
        return convert(text) if convert else {"true": True, "": True, "false": False}[text.lower()]
    except (ValueError, KeyError):
        raise ValueError(f"{text!r} is not a value for the option {option}") from None


def _integers(what: str, text: str) -> Shape:
    try:
        return tuple(int(part) for part in text.split("x"))
    except ValueError:
        raise ValueError(f"{what} {text!r} must be integers joined by x, as in 3x3") from None


def _joined(sizes: Shape) -> str:
    return "x".join(map(str, sizes))


def _brief(sizes: Shape) -> str:
    return _joined(sizes if len(set(sizes)) > 1 else sizes[:1])
