"""OpenVINO, which brings oneDNN's kernels, on a model of one operator with bound buffers, or on a whole network."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
import openvino as ov
import openvino.opset14 as ops
from numpy.typing import NDArray

from slidewin._bench.case import Case
from slidewin._bench.feeds import Feeds
from slidewin._bench.peers.buffers import Buffers, buffers, is_global, is_uneven, window_attributes
from slidewin._bench.trial import Trial

if TYPE_CHECKING:
    from torch import Tensor, nn

_SETTINGS = {
    "PERFORMANCE_HINT": "LATENCY",
    "NUM_STREAMS": "1",
    "ENABLE_HYPER_THREADING": True,  # or it would use fewer threads than it is given
    "ENABLE_CPU_PINNING": False,  # nobody else's threads are pinned
}
_FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32"}
"""The default is bfloat16 where the CPU has it."""
_ACTIVATIONS: dict[str | None, Callable[[ov.Node], ov.Node]] = {
    None: lambda y: y,
    "relu": ops.relu,
    "relu6": lambda y: ops.clamp(y, 0, 6),
    "hardswish": ops.hswish,
    "silu": ops.swish,
    "gelu": lambda y: ops.gelu(y, "erf"),
}


def calls(trial: Trial) -> Iterator[Callable[[], object]]:
    case, bound = trial.case, buffers(trial)
    if bound is None or case.op == "lp_pool":
        return
    if case.family == "convolution":
        yield _bound_call(bound, partial(_convolve, case), trial.threads)
        return
    yield _bound_call(bound, partial(_pool, case), trial.threads)
    if bound.to_first:
        yield _bound_call(bound, partial(_pool_behind_identity, case, trial.dtype), trial.threads)
    if is_global(case):
        yield _bound_call(bound, partial(_reduce, case), trial.threads)


def network(model: nn.Module, x: Tensor, threads: int, in_float32: bool = True) -> Iterator[Callable[[], object]]:
    """The model is converted for this one shape. OpenVINO traces a module with `jit.trace`, where PyTorch has that."""
    import torch

    with warnings.catch_warnings(action="ignore"):
        source = model if hasattr(torch.jit, "trace") else torch.export.export(model, (x,))
        converted = ov.convert_model(source, example_input=x, input=list(x.shape))
    request = _request(converted, x.numpy(), threads, in_float32)
    yield lambda: request.infer(share_outputs=True).to_tuple()


def file(path: str, feeds: Feeds, threads: int) -> Iterator[Callable[[], object]]:
    """The model is compiled for the shapes of these feeds."""
    model = _core().read_model(path)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    request = _compiled(model, threads)
    for name, array in feeds.items():
        request.set_tensor(name, ov.Tensor(array, shared_memory=True))
    yield lambda: request.infer(share_outputs=True).to_tuple()


def _compiled(model: ov.Model, threads: int, in_float32: bool = True) -> ov.InferRequest:
    settings = _SETTINGS | {"INFERENCE_NUM_THREADS": threads} | (_FLOAT32 if in_float32 else {})
    return _core().compile_model(model, "CPU", settings).create_infer_request()


def _request(model: ov.Model, source: NDArray[np.generic], threads: int, in_float32: bool = True) -> ov.InferRequest:
    request = _compiled(model, threads, in_float32)
    request.set_input_tensor(ov.Tensor(source, shared_memory=True))
    return request


def _bound_call(bound: Buffers, operator: Callable[..., ov.Node | ov.Output], threads: int) -> Callable[[], object]:
    source = ops.parameter(bound.source.shape, bound.source.dtype.type)
    y = operator(ops.transpose(source, bound.to_first) if bound.to_first else source, *bound.parameters)
    model = ov.Model([ops.result(ops.transpose(y, bound.to_last) if bound.to_last else y)], [source])
    request = _request(model, bound.source, threads)
    request.set_output_tensor(ov.Tensor(bound.target, shared_memory=True))

    def call() -> object:
        request.infer(share_outputs=True)
        return bound.result

    return call


def _convolve(case: Case, x: ov.Node, weight: NDArray[np.generic], bias: NDArray[np.generic] | None = None) -> ov.Node:
    padding = list(case.padding)
    window = dict(strides=list(case.stride), pads_begin=padding, pads_end=padding, dilations=list(case.dilation))
    if case.transposed:
        window["output_padding"] = list(case.output_padding)
        dense, grouped = ops.convolution_backprop_data, ops.group_convolution_backprop_data
    else:
        dense, grouped = ops.convolution, ops.group_convolution
    if case.groups == 1:
        y = dense(x, ops.constant(weight.copy()), **window)
    else:
        y = grouped(x, ops.constant(weight.reshape(case.groups, -1, *weight.shape[1:]).copy()), **window)
    if bias is not None:
        y = ops.add(y, ops.constant(bias.reshape(1, -1, *(1,) * case.rank)))
    return _ACTIVATIONS[case.activation](y)


def _pool(case: Case, x: ov.Node) -> ov.Node | ov.Output:
    if is_uneven(case):
        sizes = np.array(case.kernel, np.int32)
        if case.reduction == "max":
            return ops.adaptive_max_pool(x, sizes, "i32").output(0)
        return ops.adaptive_avg_pool(x, sizes)
    kernel, stride = window_attributes(case)
    padding = list(case.padding)
    # Its ceil mode keeps a last window that starts in the padding, so it is used only where ours adds an output.
    rounding = "floor" if case.out_shape == replace(case, ceil_mode=False).out_shape else "ceil"
    if case.reduction == "max":
        return ops.max_pool(x, stride, list(case.dilation), padding, padding, kernel, rounding).output(0)
    return ops.avg_pool(x, stride, padding, padding, kernel, not case.count_include_pad, rounding)


def _pool_behind_identity(case: Case, dtype: str, x: ov.Node) -> ov.Node | ov.Output:
    """OpenVINO folds the transposes round a convolution but not round a lone pool, which takes its input's layout.

    A convolution that changes nothing therefore buys the channels-last pooling kernel, for less than transposing.
    """
    ones, zeros = [1] * case.rank, [0] * case.rank
    identity = np.ones((case.shape[1], 1, 1, *ones), dtype)
    return _pool(case, ops.group_convolution(x, identity, ones, zeros, zeros, ones))


def _reduce(case: Case, x: ov.Node) -> ov.Node | ov.Output:
    reduce = ops.reduce_max if case.reduction == "max" else ops.reduce_mean
    return reduce(x, np.arange(2, 2 + case.rank), keep_dims=True)


@cache
def _core() -> ov.Core:
    return ov.Core()
