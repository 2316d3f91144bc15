"""The few facts about PyTorch's C++ objects that a native kernel in its dispatcher needs.

They come from the headers of the Linux builds that we have tested, and `is_known` checks them before they are used.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import sys
from functools import cache
from typing import Protocol

import torch

from slidewin._arrays.tensors import versions

# A `c10::IValue` is a payload and a 32-bit tag. A tensor's address is that of the value that holds it.
VALUE_BYTES, TAG_OFFSET = 16, 8
NONE, TENSOR, DOUBLE, INT, BOOL, LIST = 0, 1, 3, 5, 10, 14
LIST_ITEMS_OFFSET = 16
"""A `ListImpl` has its vector here. A vector, such as the stack of arguments, starts with its begin and end."""
UNDEFINED_TENSOR = "_ZN3c1019UndefinedTensorImpl10_singletonE"

_NEW_FUNCTION = (
    "_ZN5torch11CppFunctionC1EN3c1014KernelFunctionESt8optionalINS1_4impl12CppSignatureEE"
    "St10unique_ptrINS1_14FunctionSchemaESt14default_deleteIS8_EE"
)
_DELETE_FUNCTION = "_ZN5torch11CppFunctionD1Ev"
_IMPLEMENT = "_ZNR5torch7Library5_implEPKcONS_11CppFunctionENS_17_RegisterOrVerifyE"
_NEW_LIBRARY, _DELETE_LIBRARY = "aoti_torch_library_init_impl", "aoti_torch_delete_library_object"
_OPAQUE_WORDS = 64


@cache
def library() -> ctypes.CDLL:
    """Returns PyTorch's symbols, and those of the C library."""
    return ctypes.CDLL(torch._C.__file__)


class BoxedKernel(Protocol):
    """This is what `torch.library.get_kernel` returns."""

    def call_boxed(self, keys: torch._C.DispatchKeySet, /, *args: object) -> object: ...


def is_known() -> bool:
    """Whether the layouts above are this PyTorch's."""
    return sys.platform == "linux" and versions.version() <= versions.NEWEST_TESTED and _passes_trial()


@cache
def _passes_trial() -> bool:
    """Looks at a kernel of an operator of our own, and then at a call of it from inside a native kernel."""
    for symbol in _NEW_FUNCTION, _DELETE_FUNCTION, _IMPLEMENT, _NEW_LIBRARY, _DELETE_LIBRARY:
        address_of(symbol)  # which raises if it is missing
    owner = torch.library.Library("slidewin", "FRAGMENT")
    try:
        owner.define("trial(Tensor x, Tensor? absent, int[] sizes, bool flag, int groups, float eps) -> ()")
        owner.impl("trial", lambda *_: None, "CompositeExplicitAutograd")
        operator = torch.ops.slidewin.trial.default
        functor, function = boxed_call(torch.library.get_kernel(operator, "CPU"))
        return _is_in_a_library(function) and _is_in_a_library(*_peek(functor, "Q")) and _reads_a_call(operator)
    except (OSError, OverflowError, struct.error):  # a word that was taken for an address is none
        return False
    finally:
        owner._destroy()


def _reads_a_call(operator: torch._ops.OpOverload) -> bool:
    x, seen = torch.empty(1, device="cpu"), []

    @ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 4)
    def look(functor: int, handle: int, keys: int, stack: int) -> None:
        with contextlib.suppress(OSError, OverflowError, ValueError, struct.error):
            seen.append(_values_in(stack))

    registration = Registration("slidewin", "trial", "CPU", ctypes.cast(look, ctypes.c_void_p).value or 0)
    try:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            operator(x, None, [3, 5], True, 7, 0.1)
    finally:
        registration.remove()
    sizes, (eps,) = [(INT, 3), (INT, 5)], struct.unpack("Q", struct.pack("d", 0.1))
    return seen == [[(TENSOR, x._cdata), (NONE, None), (LIST, sizes), (BOOL, 1), (INT, 7), (DOUBLE, eps)]]


def _values_in(vector: int) -> list[tuple[int, object]]:
    """Returns the tag and payload of each value, read as a gate reads them."""
    begin, end = _peek(vector, "2Q")
    values: list[tuple[int, object]] = []
    for address in range(begin, end, VALUE_BYTES)[:_OPAQUE_WORDS]:
        (payload,), (tag,) = _peek(address, "Q"), _peek(address + TAG_OFFSET, "i")
        if tag == LIST:
            values.append((tag, _values_in(payload + LIST_ITEMS_OFFSET)))
        else:
            values.append((tag, {NONE: None, BOOL: payload & 1}.get(tag, payload)))
    return values


def _peek(address: int, layout: str) -> tuple[int, ...]:
    """Reads our own memory through the system, so that a bad address is an OSError and not a crash."""
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        return struct.unpack(layout, os.pread(memory.fileno(), struct.calcsize(layout), address))


def _is_in_a_library(address: int) -> bool:
    return bool(library().dladdr(ctypes.c_void_p(address), (ctypes.c_void_p * 4)()))


def address_of(symbol: str) -> int:
    with versions.private_names():
        function = getattr(library(), symbol)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def boxed_call(kernel: BoxedKernel) -> tuple[int, int]:
    """Returns the functor and the function of a kernel, which keeps them alive.

    They are called as `function(functor, operator, keys, stack)`.
    """
    wrapped = ctypes.c_size_t.from_address(id(kernel) + object.__basicsize__).value
    functor, function = _peek(wrapped, "2Q")
    return functor, function


class Registration:
    """It makes the machine code at `function` the kernel of an operator for a dispatch key, until `remove`."""

    def __init__(self, namespace: str, name: str, key: str, function: int) -> None:
        symbols, self._handle = library(), ctypes.c_void_p()
        self._file = b"slidewin"  # PyTorch keeps the pointer
        if getattr(symbols, _NEW_LIBRARY)(namespace.encode(), key.encode(), self._file, 0, ctypes.byref(self._handle)):
            raise RuntimeError(f"PyTorch refused a kernel for {namespace}::{name}")
        kernel, schema, wrapper = ((ctypes.c_size_t * _OPAQUE_WORDS)() for _ in range(3))
        kernel[1] = function
        no_signature = ctypes.c_void_p(), ctypes.c_void_p()
        getattr(symbols, _NEW_FUNCTION)(wrapper, kernel, *no_signature, schema)
        warns_always = torch.is_warn_always_enabled()
        torch.set_warn_always(False)  # of the kernel that this replaces; no Python filter would see the warning
        getattr(symbols, _IMPLEMENT)(self._handle, name.encode(), wrapper, 0)
        torch.set_warn_always(warns_always)
        getattr(symbols, _DELETE_FUNCTION)(wrapper)

    def remove(self) -> None:
        getattr(library(), _DELETE_LIBRARY)(self._handle)
