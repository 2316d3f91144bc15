"""One call of a layer: its arguments, how they are written, and the work that they imply."""

from __future__ import annotations

import csv
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

Shape = tuple[int, ...]

OPTIONS = {
    "max_pool": ("dilation", "ceil_mode", "return_indices"),
    "min_pool": ("dilation", "ceil_mode", "return_indices"),
    "avg_pool": ("dilation", "ceil_mode", "count_include_pad"),
    "lp_pool": ("dilation", "ceil_mode", "p"),
    "adaptive_max_pool": (),
    "adaptive_avg_pool": (),
    "max_unpool": (),
    "depthwise_conv": ("dilation", "activation", "multiplier", "bias", "channels"),
    "conv": ("out", "groups", "dilation", "activation", "bias", "channels"),
    "conv_transpose": ("out", "groups", "dilation", "output_padding", "activation", "bias", "channels"),
    "batch_norm": ("training", "activation"),
    "group_norm": ("num_groups", "activation"),
    "channel_shuffle": ("groups",),
    "pixel_shuffle": ("factor",),
    "pixel_unshuffle": ("factor",),
}
"""Each operator takes these options, which are fields of `Case`."""

_OPERAND_OPTIONS = ("out", "multiplier", "bias", "channels")  # they shape the arrays, and are no arguments
_FAMILIES = {"pool": "pooling", "conv": "convolution", "norm": "norm", "shuffle": "shuffle"}
_ACTIVATIONS = ("relu", "relu6", "hardswish", "silu", "gelu")
_ITEMSIZES = {"float64": 8, "float32": 4, "int32": 4, "float16": 2, "bfloat16": 2, "int16": 2, "uint8": 1, "int8": 1}


@dataclass(frozen=True)
class Case:
    """A case calls slidewin's function `op` on an (N, C, *spatial) input. `make_case` fills in the defaults."""

    name: str
    op: str
    shape: Shape
    kernel: Shape
    """The kernel is the output size of an adaptive pool or an unpool. Norms and shuffles have an empty window."""
    stride: Shape
    padding: Shape
    dilation: Shape
    output_padding: Shape
    ceil_mode: bool = False
    return_indices: bool = False
    count_include_pad: bool = True
    p: float = 2.0
    out: int = 0
    """A convolution has this many output channels."""
    groups: int = 1
    multiplier: int = 1
    bias: bool = False
    channels: tuple[int, int] | None = None
    """A convolution reads only this range of the channels of `shape`."""
    activation: str | None = None
    training: bool = False
    num_groups: int = 0
    factor: int = 0
    layouts: tuple[str, ...] = ("first", "last")
    dtypes: tuple[str, ...] = ("float32",)
    gpu_batch: int = 0

    @property
    def family(self) -> str:
        return _family(self.op)

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    @property
    def slides(self) -> bool:
        """Whether stride and padding mean anything."""
        return "dilation" in OPTIONS[self.op]

    @property
    def transposed(self) -> bool:
        return self.op == "conv_transpose"

    @property
    def reduction(self) -> str:
        """Returns "max", "min", "avg" or "lp" for a pool. An unpool counts as "max"."""
        return self.op.removeprefix("adaptive_").partition("_")[0]

    @property
    def window(self) -> Shape:
        """Returns the taps along each axis, which for an adaptive pool are those of its longest window."""
        if self.slides:
            return self.kernel
        sizes = zip(self.shape[2:], self.kernel, strict=False)
        return tuple(math.ceil((length + outputs - math.gcd(length, outputs)) / outputs) for length, outputs in sizes)

    @property
    def extents(self) -> Shape:
        """Returns the distance from a sliding window's first tap to its last, inclusive."""
        return tuple((size - 1) * step + 1 for size, step in zip(self.kernel, self.dilation, strict=True))

    @property
    def in_shape(self) -> Shape:
        start, stop = self.channels or (0, self.shape[1])
        return self.shape[0], stop - start, *self.shape[2:]

    @property
    def weight_shape(self) -> Shape:
        if self.transposed:
            return self.in_shape[1], self.out // self.groups, *self.kernel
        return self.out, self.in_shape[1] // self.groups, *self.kernel

    @cached_property
    def out_shape(self) -> Shape:
        batch, channels, *sizes = self.shape
        if self.slides:
            return batch, self.out or channels, *map(self._outputs, range(self.rank))
        if self.op == "pixel_shuffle":
            return batch, channels // self.factor**2, *(size * self.factor for size in sizes)
        if self.op == "pixel_unshuffle":
            return batch, channels * self.factor**2, *(size // self.factor for size in sizes)
        return batch, channels, *(self.kernel or sizes)

    def _outputs(self, axis: int) -> int:
        length, stride, padding = self.shape[2 + axis], self.stride[axis], self.padding[axis]
        if self.transposed:
            return (length - 1) * stride + self.extents[axis] - 2 * padding + self.output_padding[axis]
        slack = length + 2 * padding - self.extents[axis]
        if not self.ceil_mode:
            return slack // stride + 1
        steps = math.ceil(slack / stride)
        return steps + (steps * stride < length + padding)  # the last window may not start past the input

    @property
    def keywords(self) -> dict[str, object]:
        """Returns the arguments of slidewin's function, apart from the arrays."""
        keywords = {name: getattr(self, name) for name in OPTIONS[self.op] if name not in _OPERAND_OPTIONS}
        if self.family == "pooling":
            keywords["kernel_size" if self.slides else "output_size"] = self.kernel
        return keywords | {"stride": self.stride, "padding": self.padding} if self.slides else keywords

    @property
    def values_per_statistic(self) -> int:
        """Returns how many of a norm's values share a mean and a variance."""
        return math.prod(self.shape) // (self.shape[0] * self.num_groups or self.shape[1])

    @property
    def uses_per_weight(self) -> int:
        """Returns how many values each weight multiplies, taps over padding included."""
        shape = self.shape if self.transposed else self.out_shape
        return math.prod(shape) // shape[1]

    def flops(self, direction: str) -> int:
        """Returns two for each multiply-add of a convolution. Each of its two gradients has as many as the result."""
        passes = {"forward": 1, "backward": 2, "both": 3}[direction]
        return 2 * passes * math.prod(self.weight_shape) * self.uses_per_weight if self.out else 0

    def bytes_moved(self, dtype: str, direction: str) -> int:
        """Returns the least that must be read and written, without what a forward pass saves for the backward one."""
        itemsize = _ITEMSIZES[dtype]
        inputs, outputs = math.prod(self.in_shape), math.prod(self.out_shape)
        indices = inputs if self.op == "max_unpool" else outputs * self.return_indices
        operands = inputs + (math.prod(self.weight_shape) if self.out else 0)
        forward = (operands + outputs) * itemsize + 8 * indices
        rereads_operands = self.family in ("convolution", "norm") or self.op == "lp_pool"
        backward = forward + operands * itemsize * rereads_operands
        return {"forward": forward, "backward": backward, "both": forward + backward}[direction]

    def on_gpu(self) -> Case:
        return replace(self, shape=(self.gpu_batch or self.shape[0], *self.shape[1:]))

    def as_2d(self) -> Case:
        """Returns a 1-D case as planes of one row."""
        neutral = {"kernel": 1, "stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
        window: dict[str, Any] = {name: (value, *getattr(self, name)) for name, value in neutral.items() if self.kernel}
        return replace(self, shape=(*self.shape[:2], 1, self.shape[2]), **window)

    def __str__(self) -> str:
        words = [self.op, joined(self.shape)]
        if self.slides:
            words += [f"k{joined(self.kernel)}", f"s{_brief(self.stride)}", f"p{_brief(self.padding)}"]
            words += [f"d{_brief(self.dilation)}"] if max(self.dilation) > 1 else []
        elif self.kernel:
            words += ["to", joined(self.kernel)]
        for name in OPTIONS[self.op]:
            value = getattr(self, name)
            if name == "output_padding" and any(value):
                words.append(f"{name}={_brief(value)}")
            elif value != getattr(Case, name, value):  # the class holds the defaults
                words.append(f"{name}={value}")
        return " ".join(words)


def make_case(name: str, op: str, shape: Shape, **given: Any) -> Case:
    """Returns an unchecked case with these fields. One number serves every axis of a window."""
    family, rank = _family(op), len(shape) - 2
    stride = given.get("kernel", 1) if "ceil_mode" in OPTIONS[op] else 1
    for field, default in {"kernel": 1, "stride": stride, "padding": 0, "dilation": 1, "output_padding": 0}.items():
        value = given.get(field, default)
        values = (value,) if isinstance(value, int) else value
        if family in ("norm", "shuffle"):
            given[field] = ()
        elif len(values) in (1, rank):
            given[field] = values * (rank // len(values))
        else:
            raise ValueError(f"{field} has {len(values)} entries, but shape {joined(shape)} has {rank} window axes")
    case = Case(name, op, shape, **given)
    inputs = case.in_shape[1]
    if family == "convolution":
        groups = inputs if op == "depthwise_conv" else case.groups
        return replace(case, groups=groups, out=case.out or inputs * case.multiplier)
    return case if rank else replace(case, layouts=("first",))  # (N, C) is the same in both layouts


def parse_case(name: str, op: str, shape: str, kernel: str, stride: str, padding: str, options: str = "") -> Case:
    """Returns a case from text such as "1x64x112x112", "3x3" and "dilation=2 bias". An empty text is the default."""
    family, sizes = _family(op), _parsed("shape", shape)
    least_rank = 0 if family == "norm" else 1
    if not least_rank <= len(sizes) - 2 <= 3 or min(sizes) < 1:
        raise ValueError(f"shape {shape!r} must be NxC and then {least_rank} to 3 positive sizes, as in 1x64x112x112")
    if family in ("norm", "shuffle") and (kernel or stride or padding):
        raise ValueError(f"{op} has no window, so it takes no kernel, stride or padding")
    if family in ("pooling", "convolution") and not kernel:
        raise ValueError(f"a case of {op} needs --shape and --kernel")
    if (stride or padding) and "dilation" not in OPTIONS[op]:
        raise ValueError(f"{op} takes no stride or padding")
    texts = dict(option.partition("=")[::2] for option in options.split())
    if unknown := texts.keys() - OPTIONS[op]:
        raise ValueError(f"{op} has no option {min(unknown)!r}; it takes: {', '.join(OPTIONS[op]) or 'none'}")
    texts |= {field: text for field, text in (("kernel", kernel), ("stride", stride), ("padding", padding)) if text}
    given = {field: _parsed(field, text) for field, text in texts.items()}
    for field in OPTIONS[op]:
        is_required = family == "shuffle" or field == "num_groups"
        if _PARSERS.get(field) in (int, float) and not given.get(field, 0 if is_required else 1) > 0:
            raise ValueError(f"{op} needs a positive {field}, as in --options {field}=2")
    case = make_case(name, op, sizes, **given)
    if fault := _window_fault(case) or _channel_fault(case):
        raise ValueError(f"{case}: {fault}")
    return case


def listed_cases(*suites: str) -> list[Case]:
    """Returns the rows of cases.csv that belong to these suites."""
    cases = []
    for row in csv.DictReader(Path(__file__).with_name("cases.csv").read_text().splitlines()):
        if row["suite"] in suites:
            case = parse_case(*(row[key] for key in ("name", "op", "shape", "kernel", "stride", "padding", "options")))
            if row["suite"] == "large":
                case = replace(case, layouts=("first",), dtypes=("float32", "uint8")[: case.rank])
            cases.append(replace(case, gpu_batch=int(row["gpu_batch"] or 0)))
    return cases


def joined(sizes: Shape) -> str:
    return "x".join(map(str, sizes))


def _brief(sizes: Shape) -> str:
    return joined(sizes if len(set(sizes)) > 1 else sizes[:1])


def _family(op: str) -> str:
    return next(family for word, family in _FAMILIES.items() if word in op)


def _window_fault(case: Case) -> str | None:
    if not case.kernel:
        return None
    if min(case.kernel + case.stride + case.dilation) < 1 or min(case.padding + case.output_padding) < 0:
        return "kernel, stride and dilation must be positive, and no padding may be negative"
    if any(extra >= max(steps) for extra, *steps in zip(case.output_padding, case.stride, case.dilation, strict=True)):
        return "output_padding must be below the stride or the dilation"
    if case.op == "max_unpool" and any(size < length for size, length in zip(case.kernel, case.shape[2:], strict=True)):
        return "the output size is smaller than the input"
    return "the window does not fit" if min(case.out_shape[2:]) < 1 else None


def _channel_fault(case: Case) -> str | None:
    channels = case.in_shape[1]
    if case.channels and not 0 <= case.channels[0] < case.channels[1] <= case.shape[1]:
        return "channels is not a range within those of the input"
    if channels % (case.num_groups or case.groups) or case.out % case.groups:
        return "the number of groups does not divide the channels"
    if case.training and case.values_per_statistic == 1:
        return "training needs more than one value per channel"
    if case.factor and case.rank != 2:
        return "the shape must be NxCxHxW"
    if case.factor and math.prod(case.out_shape) != math.prod(case.shape):
        return "the factor does not divide the height and width of an unshuffle, or its square a shuffle's channels"
    return None


def _parsed(field: str, text: str) -> Any:
    try:
        return _PARSERS.get(field, _integers)(text)
    except (ValueError, KeyError):
        hint = "" if field in _PARSERS else ", which must be integers joined by x, as in 3x3"
        raise ValueError(f"{text!r} is not a value for {field}{hint}") from None


def _integers(text: str) -> Shape:
    return tuple(map(int, text.split("x")))


def _range(text: str) -> tuple[int, int]:
    start, stop = text.split(":")
    return int(start), int(stop)


def _flag(text: str) -> bool:
    return {"true": True, "": True, "false": False}[text.lower()]  # a bare name means True


_PARSERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("ceil_mode", "return_indices", "count_include_pad", "bias", "training"), _flag),
    **dict.fromkeys(("out", "groups", "multiplier", "num_groups", "factor"), int),
    "p": float,
    "channels": _range,
    "activation": lambda text: _ACTIVATIONS[_ACTIVATIONS.index(text)],
}
