"""Our kernels in PyTorch's dispatcher: putting them there, and taking them out.

Other threads may be inside a kernel, or about to enter one, at any time. So kernels outlive their registrations.
"""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache

import torch

from slidewin.torch._dropin import abi, kernel, report
from slidewin.torch._dropin.gate import Gate
from slidewin.torch._dropin.kernel import Settings
from slidewin.torch._dropin.overrides import OVERRIDES, Override

_IDLE_KEYS = {"CPU": "PrivateUse2", "CUDA": "PrivateUse3"}
_HELD_KERNELS = 256
"""A thread may sleep through so many switches inside a Python kernel that has no gate."""


class Installation:
    """It keeps every override registered until `remove`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = kernel.settings = settings
        gated = abi.is_known()
        self._replacements = [_replacement(override, "CPU", gated) for override in OVERRIDES]
        if settings.cuda and torch.backends.cuda.is_built():
            on_cuda = [override for override in OVERRIDES if override.on_cuda and not override.composite]
            self._replacements += [_replacement(override, "CUDA", gated) for override in on_cuda]
        with ExitStack() as undo:
            undo.callback(_forget_routes)
            for replacement in self._replacements:
                undo.callback(replacement.register(settings))
            self._undo = undo.pop_all()
        _forget_routes()

    def update_report(self) -> None:
        """Adds the calls that the gates have passed on to the report."""
        for replacement in self._replacements:
            for reason, calls in replacement.gate.drain() if replacement.gate else ():
                report.counts[replacement.override.reported_name, reason] += calls

    def remove(self) -> None:
        self._undo.close()
        self.update_report()


class _Replacement:
    """A replacement is our kernel for one operator and device, and any gate before it."""

    def __init__(self, override: Override, device: str, gated: bool) -> None:
        self.override, self._device = override, device
        # A composite is replaced as a composite, for every device: given a kernel for one device, it would no
        # longer be broken up by export or the compiler. Its original is the same under any device's key.
        self._key = "CompositeImplicitAutograd" if override.composite else device
        self._keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, device))  # a last kernel needs no more
        # Each registration wraps our Python kernel in a new C++ object, which PyTorch frees on removing it, even if
        # a thread is still inside. These handles keep the latest ones alive. A gate only ever uses the first.
        self._held: deque[abi.BoxedKernel] = deque(maxlen=_HELD_KERNELS)
        self.gate = Gate(override) if gated else None
        on_declining = self.gate.pass_on_from_now if self.gate else lambda reason: None
        self._kernel = kernel.kernel_for(override, self._call_original, on_declining)
        if self.gate:
            # PyTorch rewrites an entry of its table word by word. A gate may meet any mixture of old and new words,
            # and a Python kernel may not. So that one is registered under a key that no tensor has, only to be held.
            # It goes in twice, which uses up PyTorch's one warning about overriding while a filter can still see it.
            with ExitStack() as undo:
                for _ in range(2):
                    undo.callback(self._register_in_python(_IDLE_KEYS[device], _IDLE_KEYS[device]))

    def register(self, settings: Settings) -> Callable[[], None]:
        """Returns what undoes it."""
        self._original = torch.library.get_kernel(self.override.operator, self._device)
        if self.gate is None:
            return self._register_in_python(self._key, self._device)
        self.gate.set_kernels(self._original, self._held[0], settings)
        return abi.Registration("aten", self.override.name, self._key, self.gate.address).remove

    def _call_original(self, *args: object) -> object:
        return self._original.call_boxed(self._keys, *args)

    def _register_in_python(self, key: str, device: str) -> Callable[[], None]:
        library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(self.override.name, self._kernel, key, allow_override=True)
        self._held.append(torch.library.get_kernel(self.override.operator, device))
        return library._destroy


_replacement = cache(_Replacement)


def _forget_routes() -> None:
    """The compiler's dispatcher remembers which kernel serves each key. A stale entry loses gradients."""
    for override in OVERRIDES:
        override.operator._dispatch_cache.clear()
