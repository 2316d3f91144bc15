"""PyTorch, eager and under torch.compile. Both allocate their results."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from slidewin._bench.case import Case
from slidewin._bench.trial import Trial


def function(case: Case) -> Callable[..., Any]:
    """Returns the case as a user of PyTorch would write it, taking the operands and any running statistics."""
    return {"pooling": _pool, "convolution": _conv, "norm": _norm, "shuffle": _shuffle}[case.family](case)


def _shuffle(case: Case) -> Callable[..., torch.Tensor]:
    shuffle, factor = getattr(F, case.op), case.factor or case.groups
    return lambda x: shuffle(x, factor)


def _activation(case: Case) -> Callable[[torch.Tensor], torch.Tensor]:
    return getattr(F, case.activation) if case.activation else lambda y: y


def _norm(case: Case) -> Callable[..., torch.Tensor]:
    activate, groups, training = _activation(case), case.num_groups, case.training
    if case.op == "group_norm":
        return lambda x, weight, bias: activate(F.group_norm(x, groups, weight, bias))
    return lambda x, weight, bias, running_mean, running_var: activate(
        F.batch_norm(x, running_mean, running_var, weight, bias, training)
    )


def _conv(case: Case) -> Callable[..., torch.Tensor]:
    arguments: tuple[object, ...]
    if case.transposed:
        op = getattr(F, f"conv_transpose{case.rank}d")
        arguments = case.stride, case.padding, case.output_padding, case.groups, case.dilation
    else:
        op = getattr(F, f"conv{case.rank}d")
        arguments = case.stride, case.padding, case.dilation, case.groups
    activate = _activation(case)
    return lambda x, weight, bias=None: activate(op(x, weight, bias, *arguments))


def _pool(case: Case) -> Callable[..., Any]:
    kernel, stride, padding, dilation = case.kernel, case.stride, case.padding, case.dilation
    ceil_mode, indices, counts_padding, p = case.ceil_mode, case.return_indices, case.count_include_pad, case.p
    name = "max_pool" if case.op == "min_pool" else case.op
    op = getattr(F, f"{name}{case.rank}d")
    if case.op == "max_unpool":
        cells = tuple(size // length for size, length in zip(kernel, case.shape[2:], strict=True))
        return lambda x, places: op(x, places, cells, output_size=kernel)
    if not case.slides:
        return lambda x: op(x, kernel)
    if case.op == "max_pool":
        return lambda x: op(x, kernel, stride, padding, dilation, ceil_mode=ceil_mode, return_indices=indices)
    if case.op == "min_pool" and not indices:
        return lambda x: -op(-x, kernel, stride, padding, dilation, ceil_mode=ceil_mode)
    if case.op == "avg_pool" and max(dilation) == 1:
        return lambda x: op(x, kernel, stride, padding, ceil_mode, counts_padding)
    if case.op == "lp_pool" and max(dilation) == 1 and not any(padding) and not ceil_mode:
        size, step = (kernel, stride) if case.rank > 1 else (kernel[0], stride[0])
        return lambda x: op(x if p % 2 == 0 else x.abs(), p, size, step)
    raise NotImplementedError(f"PyTorch has no {case}")


def eager(trial: Trial) -> Iterator[Callable[[], object]]:
    if trial.storage.device != "numpy":
        yield trial.timed_call(function(trial.case))


def compiled(trial: Trial) -> Iterator[Callable[[], object]]:
    if trial.storage.device != "numpy":
        import torch._functorch.config as autograd_config

        autograd_config.donated_buffer = False  # a backward pass that overwrites what was saved cannot be repeated
        yield trial.timed_call(torch.compile(function(trial.case), fullgraph=True, dynamic=False))


def eager_network(model: torch.nn.Module, x: torch.Tensor, threads: int) -> Iterator[Callable[[], object]]:
    yield partial(model, x)


def compiled_network(model: torch.nn.Module, x: torch.Tensor, threads: int) -> Iterator[Callable[[], object]]:
    """Yields Inductor at its best, called once: frozen, with the weights and the input in channels-last."""
    import torch._inductor.config as inductor_config

    from slidewin._bench.networks.architectures import to_channels_last

    model = copy.deepcopy(model)
    x = to_channels_last(model, x)
    call = partial(torch.compile(model, dynamic=False), x)
    with inductor_config.patch(freezing=True), torch.inference_mode():  # Dynamo reads it too, so it is no `options`
        call()
    yield call
