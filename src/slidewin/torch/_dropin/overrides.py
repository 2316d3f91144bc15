"""The operators of PyTorch's that we take, each with its rule."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from slidewin._arrays.tensors.routes import finish
from slidewin._ops.base import Operation
from slidewin.torch._dropin import conv_rules, formats, norm_rules, pool_rules, runners, thresholds
from slidewin.torch._dropin.thresholds import LeastSize
from slidewin.torch._picking import Picker, picker

Arguments = tuple[Any, ...]
Names = tuple[str, ...]

_ANY_SIZE = LeastSize()


@dataclass(frozen=True, eq=False)
class Override:
    """How a call of `aten::name` becomes an operation, and that operation's results the call's."""

    name: str
    """The name ends in a dot and the overload, unless that is the default."""
    rule: Callable[..., Operation]
    """Takes the call's arguments."""
    inputs: Names = ("x",)
    """These are the arguments that the operation reads, in its order. Those that a call leaves None are skipped."""
    eval_inputs: Names | None = None
    """It reads these instead when the argument `train` is false."""
    unread: Names = ()
    """These are further tensors that the rule looks at. Their memory may be gone."""
    run: runners.Runner = finish
    composite: bool = False
    """Whether it is taken above autograd, because PyTorch would break it up into something slower or save more than
    we need. The others are taken below, and autograd calls their backward operators as ever."""
    on_cuda: bool = True
    """Whether the operation has kernels there."""
    context: Callable[[], Hashable] | None = None
    """Gives what the rule reads besides shapes, strides, dtypes and the other arguments."""
    least: LeastSize = _ANY_SIZE

    @property
    def operator(self) -> torch._ops.OpOverload:
        name, _, overload = self.name.partition(".")
        return getattr(getattr(torch.ops.aten, name), overload or "default")

    @cached_property
    def parameters(self) -> list[str]:
        """Returns the names in its schema, with the input called x."""
        names = [argument.name for argument in self.operator._schema.arguments]
        return ["x" if name in ("self", "input") else name for name in names]

    @property
    def reported_name(self) -> str:
        return self.name.partition(".")[0].lstrip("_")

    @property
    def literal_places(self) -> slice:
        """Returns the places of the arguments that are not tensors, which every schema has side by side."""
        schema = self.operator._schema
        places = [place for place, argument in enumerate(schema.arguments) if "Tensor" not in str(argument.type)]
        return slice(places[0], places[-1] + 1) if places else slice(0)

    def tensor_picker(self) -> Picker:
        """Returns a function from a call's arguments to its inputs and then the unread tensors. Some may be None."""
        pick = self._picker(self.inputs)
        if self.eval_inputs is None:
            return pick
        train, pick_for_eval = self.parameters.index("train"), self._picker(self.eval_inputs)
        return lambda args: pick(args) if args[train] else pick_for_eval(args)

    def _picker(self, inputs: Names) -> Picker:
        return picker([self.parameters.index(name) for name in (*inputs, *self.unread)])


def _pools(rank: int) -> Iterator[Override]:
    def forward(name: str, rule: Callable[..., Operation], composite: bool = False) -> Override:
        return Override(name, partial(rule, rank), composite=composite)

    def backward(name: str, rule: Callable[..., Operation], *saved: str) -> Override:
        return Override(name, partial(rule, rank), ("grad_output", *saved), unread=("x",))

    rules = pool_rules
    yield forward(f"max_pool{rank}d", rules.max_pool, composite=True)
    if rank == 1:  # PyTorch runs its other 1-D pools as 2-D ones
        return
    yield forward(f"max_pool{rank}d_with_indices", rules.max_pool_with_indices)
    yield backward(f"max_pool{rank}d_with_indices_backward", rules.max_pool_backward, "indices")
    yield forward(f"avg_pool{rank}d", rules.avg_pool)
    yield backward(f"avg_pool{rank}d_backward", rules.avg_pool_backward)
    yield forward(f"adaptive_avg_pool{rank}d", rules.adaptive_or_global_avg_pool, composite=True)
    yield forward(f"_adaptive_avg_pool{rank}d", rules.adaptive_avg_pool)
    yield backward(f"_adaptive_avg_pool{rank}d_backward", rules.adaptive_avg_pool_backward)
    yield forward(f"adaptive_max_pool{rank}d", rules.adaptive_max_pool)
    yield backward(f"adaptive_max_pool{rank}d_backward", rules.adaptive_max_pool_backward, "indices")


_convolution = partial(Override, context=formats.convolution_settings)
_on_cpu = partial(Override, on_cuda=False)
_batch_norm = partial(_on_cpu, run=runners.batch_norm, least=thresholds.for_batch_norm("training"))
_group_norm = partial(_on_cpu, least=LeastSize(thresholds.MIN_GROUP_NORM_SIZE))
_RUNNING = ("running_mean", "running_var")
_AFFINE = ("x", "weight", "bias")
_TRACKED = ("x", *_RUNNING, "weight", "bias")

OVERRIDES = [
    *(override for rank in (1, 2, 3) for override in _pools(rank)),
    # Taking `convolution` rather than `_convolution` would hide the call from `jit.trace`.
    _convolution("_convolution", conv_rules.convolution, _AFFINE),
    _convolution(
        "convolution_backward",
        conv_rules.convolution_backward,
        ("grad_output", "x", "weight"),
        run=runners.gradients,
    ),
    # Eager code reaches the first of these, and compiled code the other two.
    _batch_norm("native_batch_norm", norm_rules.batch_norm, _TRACKED),
    _batch_norm("_native_batch_norm_legit", norm_rules.batch_norm, _TRACKED),
    _batch_norm("_native_batch_norm_legit.no_stats", norm_rules.untracked_batch_norm, _AFFINE),
    _on_cpu(
        "native_batch_norm_backward",
        norm_rules.batch_norm_backward,
        ("grad_out", "x", "save_mean", "save_invstd", "weight"),
        eval_inputs=("grad_out", "x", *_RUNNING, "weight"),
        run=runners.gradients,
        least=thresholds.for_batch_norm("train"),
    ),
    _group_norm("native_group_norm", norm_rules.group_norm, _AFFINE),
    _group_norm(
        "native_group_norm_backward",
        norm_rules.group_norm_backward,
        ("grad_out", "x", "mean", "rstd", "weight"),
        run=runners.gradients,
    ),
    _on_cpu("instance_norm", norm_rules.instance_norm, _TRACKED, run=runners.instance_norm, composite=True),
    # The gradient of each shuffle is another of them.
    _on_cpu("channel_shuffle", norm_rules.channel_shuffle, least=LeastSize(thresholds.MIN_CHANNEL_SHUFFLE_SIZE)),
    _on_cpu("pixel_shuffle", norm_rules.pixel_shuffle),
    _on_cpu("pixel_unshuffle", norm_rules.pixel_unshuffle),
]
