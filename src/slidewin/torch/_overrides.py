"""The operators of PyTorch's that we take, each with its rule."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from slidewin._ops.base import Operation
from slidewin.torch import _formats, _rules

Splitter = Callable[[tuple[Any, ...]], tuple[tuple[Tensor, ...], tuple[object, ...]]]


@dataclass(frozen=True, eq=False)
class Override:
    """`rule(*args)` is the operation for a call of `aten::name`.

    Most operators are taken below autograd, which then calls their backward operators as ever. A `composite` one
    is taken above it, because PyTorch would break it up into something slower or save more than we need.
    `context()` is what the rule reads besides shapes, strides, dtypes and the other arguments.
    """

    name: str
    rule: Callable[..., Operation]
    composite: bool = False
    context: Callable[[], Hashable] | None = None

    @property
    def operator(self) -> torch._ops.OpOverload:
        return getattr(torch.ops.aten, self.name).default

    @property
    def parameters(self) -> list[str]:
        return [argument.name for argument in self.operator._schema.arguments]

    @property
    def label(self) -> str:
        """Its name in the report."""
        return self.name.lstrip("_")

    @property
    def groups(self) -> int | None:
        """The place of that argument."""
        return self.parameters.index("groups") if "groups" in self.parameters else None

    @property
    def is_backward(self) -> bool:
        return self.name.endswith("backward")

    @cached_property
    def has_unread_tensor(self) -> bool:
        """A pool's backward operator takes x only for its layout."""
        return self.is_backward and "pool" in self.name

    def splitter(self) -> Splitter:
        """Parts a call's arguments into the operation's inputs, followed by any unread tensor, and the others."""
        if "indices" in self.parameters:
            return lambda args: ((args[0], args[-1], args[1]), args[2:-1])
        if "bias" in self.parameters:
            return lambda args: (args[:2] if args[2] is None else args[:3], args[3:])
        count = len([name for name in self.parameters if name in ("grad_output", "self", "input", "weight")])
        return lambda args: (args[:count], args[count:])


_POOLS: dict[str, Callable[..., Operation]] = {
    "max_pool{}d": _rules.max_pool,
    "max_pool{}d_with_indices": _rules.max_pool_with_indices,
    "max_pool{}d_with_indices_backward": _rules.max_pool_backward,
    "avg_pool{}d": _rules.avg_pool,
    "avg_pool{}d_backward": _rules.avg_pool_backward,
    "adaptive_avg_pool{}d": _rules.adaptive_or_global_avg_pool,
    "_adaptive_avg_pool{}d": _rules.adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _rules.adaptive_avg_pool_backward,
    "adaptive_max_pool{}d": _rules.adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _rules.adaptive_max_pool_backward,
}
_COMPOSITES = ("max_pool{}d", "adaptive_avg_pool{}d")

# PyTorch runs its other 1-D pools as 2-D ones. Taking `convolution` rather than `_convolution` would hide the
# call from `jit.trace`.
OVERRIDES = [
    Override("max_pool1d", partial(_rules.max_pool, 1), composite=True),
    *(
        Override(name.format(rank), partial(rule, rank), composite=name in _COMPOSITES)
        for name, rule in _POOLS.items()
        for rank in (2, 3)
    ),
    Override("_convolution", _rules.convolution, context=_formats.convolution_settings),
    Override("convolution_backward", _rules.convolution_backward, context=_formats.convolution_settings),
]
