"""Three changes to PyTorch's compiler, made when the back end is loaded. None changes any other back end's results."""

from __future__ import annotations

import torch
from torch import SymInt, Tensor
from torch._dynamo.backends import registry
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor

from slidewin._arrays.tensors.versions import private_names
from slidewin.torch._backend.rules import aten, hint

_NAME = "slidewin"
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd

with private_names():
    _select_convolution = torch._C._select_conv_backend
    _native_max_pool1d = aten.max_pool1d.default._op_dk


class _Backends(dict[str, registry.CompilerFn]):
    """This is PyTorch's table of loaded back ends, in which ours may be entered any number of times.

    PyTorch looks a name up, loads its entry point and enters it, all without a lock, and refuses a name that is there.
    So of several threads that begin with `torch.compile`, all but one would fail.
    """

    def __contains__(self, name: object) -> bool:
        return name != _NAME and super().__contains__(name)


def _select_convolution_without_guards(input: Tensor, weight: Tensor, *args: object, **kwargs: object) -> object:
    """Chooses among PyTorch's convolutions at the traced sizes, where the choice has no effect on the graph.

    Tracing asks which one would run, to learn the result's format. At batch 1 that depends on the input's size, so each
    layer would leave a guard with a threshold of its own, and a stream of sizes would be traced again and again. But on
    the CPU they differ in format only for channels-last volumes. PyTorch may pass any argument by its name.

    A guard must be prevented, and never deleted once made: PyTorch also answers the model's own tests of sizes from it.
    """
    x = input
    is_symbolic = isinstance(x, FakeTensor) and isinstance(x.numel(), SymInt)
    if is_symbolic and x.is_cpu and x.layout == torch.strided and not any(map(_is_channels_last_volume, (x, weight))):
        shape = *x.shape[:2], *map(hint, x.shape[2:])
        x = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))
    return _select_convolution(x, weight, *args, **kwargs)  # type: ignore[arg-type]


def _is_channels_last_volume(tensor: Tensor) -> bool:
    return tensor.ndim == 5 and suggest_memory_format(tensor) == torch.channels_last_3d


def _max_pool1d(x: Tensor, *options: object, **named: object) -> Tensor:
    """PyTorch's own makes a symbolic length a constant, and so would have a graph traced for every length."""
    if isinstance(x.shape[-1], SymInt):
        return aten.max_pool1d_with_indices.default(x, *options, **named)[0]
    return _native_max_pool1d(_COMPOSITE, x, *options, **named)


def patch_pytorch() -> None:
    if _COMPOSITE not in aten.max_pool1d.default.py_kernels:
        aten.max_pool1d.default.py_impl(_COMPOSITE)(_max_pool1d)
    registry._COMPILER_FNS = _Backends(registry._COMPILER_FNS)
    torch._C._select_conv_backend = _select_convolution_without_guards  # type: ignore[assignment]
