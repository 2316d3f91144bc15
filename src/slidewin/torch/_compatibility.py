"""Whether this PyTorch has the internals and the conventions that the drop-in relies on."""

from __future__ import annotations

import inspect
import operator

import torch

from slidewin._arrays.tensors.kinds import DTYPES
from slidewin._core.memory import dense_strides
from slidewin.torch import _overrides, _version
from slidewin.torch._overrides import Arguments, Override
from slidewin.torch._version import OLDEST, version

_INTERNALS = (
    "library.get_kernel",
    "library.Library._destroy",
    "ops.aten.max_pool2d.default._dispatch_cache",
    "_C._select_conv_backend",
    "_C._conv_determine_backend_memory_format",
    "_C._get_mkldnn_enabled",
    "_C._get_nnpack_enabled",
    "_C._get_cudnn_enabled",
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._len_torch_dispatch_stack",
    "_C._DisableTorchDispatch",
    "_C.DisableTorchFunction",
    "_C._AutoDispatchBelowADInplaceOrView",
)


def check() -> None:
    """Raise RuntimeError unless the overrides would compute what PyTorch does. None may be installed meanwhile."""
    try:
        problem = _problem()
    except (AttributeError, ImportError) as error:
        problem = f"an internal is missing: {error}"
    if problem is not None:
        raise RuntimeError(f"slidewin.torch cannot be enabled on PyTorch {torch.__version__}: {problem}")


def _problem() -> str | None:
    if version() < OLDEST:
        return f"it needs {OLDEST[0]}.{OLDEST[1]} or later"
    operator.attrgetter(*_INTERNALS)(torch)
    for override in _overrides.OVERRIDES:
        if not _takes_the_same_arguments(override):
            return f"the arguments of {override.operator._schema} have changed"
        if version() > _version.NEWEST_TESTED and not _gives_the_same_layout(override):
            return f"the memory layout that aten::{override.name} returns has changed"
    return None


def _takes_the_same_arguments(override: Override) -> bool:
    return override.parameters == list(inspect.signature(override.rule).parameters)


def _gives_the_same_layout(override: Override) -> bool:
    """Try a forward operator on a channels-last input. For convolutions, PyTorch is asked about each call."""
    if "convolution" in override.name or "backward" in override.name:
        return True
    args = _trial_arguments(override)
    returned = override.operator(*args)
    results = returned if isinstance(returned, tuple) else (returned,)
    return all(
        (result.dtype, result.shape, result.stride())
        == (DTYPES[form.dtype], form.shape, dense_strides(form.shape, form.order))
        for result, form in zip(results, override.rule(*args).results(), strict=False)
    )


def _trial_arguments(override: Override) -> Arguments:
    rank = next((int(letter) for letter in override.name if letter.isdigit()), 2)
    x = torch.zeros(2, *[4] * rank, 8, dtype=torch.float32, device="cpu").movedim(-1, 1)
    if "pool" in override.name:
        return x, [2] * rank
    if "shuffle" in override.name:
        return x, 2
    known: dict[str, object] = {"x": x, "N": 2, "C": 8, "HxW": 16, "group": 2, "momentum": 0.1, "eps": 1e-5}
    known |= dict.fromkeys(("training", "use_input_stats", "cudnn_enabled"), True)
    if override.name == "_native_batch_norm_legit":  # which cannot do without them
        known |= {"running_mean": x.new_zeros(8), "running_var": x.new_ones(8)}
    return tuple([known.get(name) for name in override.parameters])
