"""The one reader of ATen's arguments, for the drop-in and the back end alike.

Each function takes layouts in the place of tensors, and returns the operation that gives the same values. Whatever
PyTorch might refuse is declined, so that PyTorch raises its own error. Parameters have the names and the defaults of
the operator's schema, because the dispatcher and the tracer both leave defaults out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from slidewin._core import FLOATS, Layout
from slidewin._ops import conv, norm, pool
from slidewin._ops.base import Operation

IRREGULAR = "arguments that PyTorch may refuse"
TOO_SMALL = "too small to gain"

Sizes = Sequence[int]
ConvOptions = tuple[Sizes, Sizes, Sizes, bool, Sizes, int]
"""These are the arguments of a convolution from its stride on."""
Op = TypeVar("Op", bound=Operation)


class Declined(Exception):
    """The call, or a graph's operator, is PyTorch's to run. The message is the reason."""


def require(condition: object, reason: str = IRREGULAR) -> None:
    if not condition:
        raise Declined(reason)


def checked(check: Callable[..., Op], *arguments: object, **options: object) -> Op:
    """Returns the operation that one of our own checks makes. What that refuses is declined."""
    try:
        return check(*arguments, **options)
    except (TypeError, ValueError):
        raise Declined(IRREGULAR) from None


def per_axis(sizes: Sizes | int, rank: int) -> list[int]:
    sizes = [sizes] if isinstance(sizes, int) else sizes
    require(len(sizes) in (1, rank) and all([size < 2**31 for size in sizes]))
    return list(sizes) * (rank // len(sizes))


def _floats(x: Layout, *others: Layout | None) -> list[Layout]:
    """Returns the operands that are given. We take PyTorch's windows and norms only for floats."""
    require(x.dtype in FLOATS, f"dtype {x.dtype}")
    return [x, *filter(None, others)]


def convolution(
    x: Layout,
    weight: Layout,
    bias: Layout | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> conv.Conv:
    rank = len(weight.shape) - 2
    require(len(x.shape) == rank + 2 and 1 <= rank <= 3)
    stride, padding, dilation, extra = (per_axis(each, rank) for each in (stride, padding, dilation, output_padding))
    if transposed:
        return checked(conv.conv_transpose, _floats(x, weight, bias), stride, padding, extra, groups, dilation)
    require(not any(extra))
    return checked(conv.conv, _floats(x, weight, bias), stride, padding, dilation, groups)


def max_pool(
    rank: int,
    x: Layout,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> pool.Pool:
    window = _window(rank, x, kernel_size, stride, padding, dilation)
    return checked(pool.fixed_pool, _floats(x), "max", *window, ceil_mode)


def avg_pool(
    rank: int,
    x: Layout,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> pool.Pool:
    window = _window(rank, x, kernel_size, stride, padding, (1,))
    return checked(pool.avg_pool, _floats(x), count_include_pad, divisor_override, *window, ceil_mode)


def _window(rank: int, x: Layout, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> tuple[Sizes, ...]:
    size, stride, padding, dilation = (per_axis(sizes, rank) for sizes in (size, stride or size, padding, dilation))
    require(len(x.shape) - rank in (1, 2) and all(2 * pad <= taps for pad, taps in zip(padding, size, strict=True)))
    return size, stride, padding, dilation


def adaptive_pool(reduction: str, rank: int, x: Layout, output_size: Sizes) -> pool.Pool:
    require(len(x.shape) - rank in (1, 2) and len(output_size) == rank)
    return checked(pool.adaptive_pool, _floats(x), reduction, tuple(output_size))


def batch_norm(x: Layout, training: bool, momentum: float, eps: float, **parameters: Layout | None) -> norm.Norm:
    """Without an eps, PyTorch's training takes the inverse deviation of a constant channel to be 0."""
    op = checked(norm.batch_norm, _by_name(x, **parameters), training, momentum, eps)
    require(eps > 0 or not training)
    return op


def group_norm(x: Layout, weight: Layout | None, bias: Layout | None, groups: int, eps: float) -> norm.Norm:
    return checked(norm.group_norm, _by_name(x, weight=weight, bias=bias), groups, eps)


def _by_name(x: Layout, **optional: Layout | None) -> dict[str, Layout]:
    return {"x": _floats(x)[0]} | {name: layout for name, layout in optional.items() if layout is not None}
