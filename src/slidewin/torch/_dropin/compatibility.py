"""Whether this PyTorch has the internals and the conventions that the drop-in relies on."""

from __future__ import annotations

import inspect
import operator
import sys
import warnings

import torch

from slidewin._arrays.tensors import versions
from slidewin._arrays.tensors.kinds import DTYPES
from slidewin._core.memory import dense_strides
from slidewin.torch._dropin import abi, conv_rules, overrides
from slidewin.torch._dropin.overrides import Arguments, Override

_INTERNALS = (
    "library.get_kernel",
    "library.Library._destroy",
    "ops.aten.max_pool2d.default._dispatch_cache",
    "_C._select_conv_backend",
    "_C._conv_determine_backend_memory_format",
    "_C._get_mkldnn_enabled",
    "_C._get_nnpack_enabled",
    "_C._get_cudnn_enabled",
    "_C.DispatchKeySet.raw_repr",
    "Tensor._cdata",
    "_C._DisableTorchDispatch",
    "_C.DisableTorchFunction",
    *[f"_C._ConvBackend.{name}" for name in conv_rules.NAMED_BACKENDS],
)


def check() -> None:
    """Raise RuntimeError unless the overrides would compute what PyTorch does. None may be installed meanwhile."""
    if versions.version() < versions.OLDEST:
        raise versions.unsupported("that version is too old")
    with versions.private_names():
        operator.attrgetter(*_INTERNALS)(torch)
        schemas = [override.operator._schema for override in overrides.OVERRIDES]
    is_untested = versions.version() > versions.NEWEST_TESTED
    for override, schema in zip(overrides.OVERRIDES, schemas, strict=True):
        if not _takes_the_same_arguments(override):
            raise versions.unsupported(f"the arguments of {schema} have changed")
        if is_untested and not _gives_the_same_layout(override):
            raise versions.unsupported(f"the memory layout that aten::{override.name} returns has changed")
    if sys.platform == "linux" and not abi.is_known():
        warnings.warn(
            f"slidewin cannot read the C++ objects of this PyTorch ({torch.__version__}), so each call that the "
            "drop-in leaves to PyTorch costs some tens of microseconds, and the drop-in must not be switched while "
            f"other threads run models. It knows the official builds of {versions.supported_versions()}.",
            RuntimeWarning,
            stacklevel=4,  # the caller of `enable`
        )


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
