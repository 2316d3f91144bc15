"""Machine code in front of each Python kernel, so that a call which PyTorch is to run anyway never enters Python.

In a model, the caches are cold and the trip costs as much as a small operator. A gate passes on a norm or shuffle that
is too small, and any call with the fingerprint of one that Python has declined. It only ever picks one of two kernels
that are both right, and leaves by a jump, so that exceptions never meet it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from functools import cache, reduce
from itertools import count

import numpy as np
import torch

from slidewin._cpu.jit import Builder, Pointer, Value
from slidewin._runtime import compiler
from slidewin._runtime.machine import host_target
from slidewin.torch._aten import TOO_SMALL
from slidewin.torch._dropin import abi
from slidewin.torch._dropin.kernel import Settings
from slidewin.torch._dropin.overrides import Override

# The places of the words in a gate's state.
_ORIGINAL, _PYTHON = 0, 2
"""Each kernel takes two words: its functor and its function."""
_ARGUMENT_COUNT, _X_PLACE, _FLAG_PLACE, _LEAST_SIZE, _LEAST_SIZE_WITH_FLAG, _SALT = range(4, 10)
_COUNTS = 10
"""This is a count of calls for each reason. After them come the slots."""
_REASON_MASK = 0xFF
"""A slot holds a fingerprint, with the number of its reason in these bits, so that one store replaces both."""
_SLOTS = _COUNTS + _REASON_MASK + 1
_SLOT_BITS = 14
_SMALL = 0
"""This is the number of the reason for a call below the least size."""
_MULTIPLIER = 0x2545F4914F6CDD1D
_ORDINARY_KEYS = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "ADInplaceOrView", "BackendSelect")
_QUERIES = ("aoti_torch_get_dim", "aoti_torch_get_dtype", "aoti_torch_get_sizes", "aoti_torch_get_strides")
_SIZE_QUERY, _GRAD_MODE_QUERY = "aoti_torch_get_numel", "aoti_torch_grad_mode_is_enabled"


def gate(k: Builder, *_: object) -> None:
    operator, keys, stack = (k.parameter() for _ in range(3))
    state = Pointer(k.symbol("state"), "int64")
    end = Pointer(stack, "int64")[1]
    first = Pointer(end - state[_ARGUMENT_COUNT] * abi.VALUE_BYTES, "int64")

    def jump(kernel: int) -> None:
        k.jump(state[kernel + 1], state[kernel], operator, keys, stack)

    def pass_on(reason: Value | int) -> None:
        k.atomic("add", state.at(_COUNTS + reason), 1)
        jump(_ORIGINAL)

    is_ordinary = (keys & ~_ordinary_keys()).equals(0)
    with k.when(is_ordinary & (state[_LEAST_SIZE] > 0)), k.when(_is_small(k, state, first)):
        pass_on(_SMALL)
    (fingerprint,) = k.branch(
        is_ordinary, lambda: [_fingerprint(k, keys ^ state[_SALT], first, end)], lambda: [k.value(0)]
    )
    held = state[_SLOTS + (fingerprint.to("uint64") >> 64 - _SLOT_BITS).to("int64")]
    with k.when(fingerprint.differs(0) & (held & ~_REASON_MASK).equals(fingerprint)):
        pass_on(held & _REASON_MASK)
    k.call_address(k.symbol("pthread_setspecific"), k.value(_thread_key()), fingerprint)
    jump(_PYTHON)


def _tag(value: Pointer) -> Value:
    return (value.of("int32") + abi.TAG_OFFSET)[0]


def _is_small(k: Builder, state: Pointer, first: Pointer) -> Value:
    x, flag = (first + state[place] * abi.VALUE_BYTES for place in (_X_PLACE, _FLAG_PLACE))
    has_flag = _tag(flag).equals(abi.BOOL) & (flag[0] & 1).differs(0)
    least = k.select(has_flag, state[_LEAST_SIZE_WITH_FLAG], state[_LEAST_SIZE])
    size = k.spill([least])  # which a query that fails leaves as it is
    with k.when(_tag(x).equals(abi.TENSOR)):
        k.call_address(k.symbol(_SIZE_QUERY), x.address, size.address)
    return size[0] < least


def _fingerprint(k: Builder, seed: Value, first: Pointer, end: Value) -> Value:
    """Hashes the grad mode and the arguments' shapes, strides, dtypes and numbers. Anything else among them gives 0."""
    total, is_readable = k.variable(seed), k.variable(1, "mask")

    def mix(word: Value) -> None:
        mixed = (total.value ^ word.to("int64")) * _MULTIPLIER
        total.value = mixed ^ (mixed.to("uint64") >> 29)

    def mix_number(value: Pointer) -> None:
        tag = _tag(value)
        fills_its_word = tag.equals(abi.INT) | tag.equals(abi.DOUBLE)
        is_readable.value &= fills_its_word | tag.equals(abi.BOOL) | tag.equals(abi.NONE)
        mix(k.select(fills_its_word, value[0], value[0] & 1))

    def mix_tensor(value: Pointer) -> None:
        answers = k.spill([k.value(0)] * len(_QUERIES))
        for number, query in enumerate(_QUERIES):
            failure = k.call_address(k.symbol(query), value.address, answers.at(number).address)
            is_readable.value &= failure.to("int32").equals(0)
        mix(answers[1])
        with k.loop(k.select(is_readable.value, answers[0], 0)) as (dim,):
            mix(Pointer(answers[2], "int64")[dim])
            mix(Pointer(answers[3], "int64")[dim])

    mix(k.call_address(k.symbol(_GRAD_MODE_QUERY)) & 1)
    with k.loop(end - first.address, step=abi.VALUE_BYTES) as (offset,):
        value = first + offset
        tag = _tag(value)
        mix(tag)
        with k.when(tag.equals(abi.TENSOR)), k.when(value[0].differs(k.symbol("undefined"))):
            mix_tensor(value)
        with k.when(tag.equals(abi.LIST)):
            items = Pointer(value[0] + abi.LIST_ITEMS_OFFSET, "int64")
            with k.loop(items[1] - items[0], step=abi.VALUE_BYTES) as (item,):
                mix_number(Pointer(items[0] + item, "int64"))
        with k.when(tag.differs(abi.TENSOR) & tag.differs(abi.LIST)):
            mix_number(value)
    return k.select(is_readable.value, (total.value * _MULTIPLIER) & ~_REASON_MASK, 0)


def _ordinary_keys() -> int:
    """Returns the keys of dense tensors whose sizes are numbers, and that nothing but autograd watches."""
    sets = [torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in _ORDINARY_KEYS]
    return int(reduce(torch._C.DispatchKeySet.__or__, sets).raw_repr())


@cache
def _thread_key() -> int:
    """Returns where the gate leaves a call's fingerprint for Python, on the calling thread."""
    key = ctypes.c_uint()
    abi.library().pthread_key_create(ctypes.byref(key), None)
    abi.library().pthread_getspecific.restype = ctypes.c_int64
    return key.value


@cache
def _object_code() -> bytes:
    return compiler.compile_object(compiler.Source(host_target(), gate, None, ""), None)


class Gate:
    """A gate is the gate of one operator and key."""

    def __init__(self, override: Override) -> None:
        parameters, self._least = override.parameters, override.least
        self._state = np.zeros(_SLOTS + (1 << _SLOT_BITS), np.int64)
        self._state[_ARGUMENT_COUNT] = len(parameters)
        self._state[_X_PLACE] = parameters.index("x")
        self._state[_FLAG_PLACE] = parameters.index(self._least.flag or "x")  # x is no bool, so it never counts as set
        self._reason_numbers = {TOO_SMALL: _SMALL}
        self._unused_numbers = count(_SMALL + 1)
        self._drained: dict[int, int] = {}
        symbols = {
            name: abi.address_of(name) for name in (*_QUERIES, _SIZE_QUERY, _GRAD_MODE_QUERY, "pthread_setspecific")
        }
        symbols |= {"state": self._state.ctypes.data, "undefined": abi.address_of(abi.UNDEFINED_TENSOR)}
        self._code = compiler.link(_object_code(), symbols)

    @property
    def address(self) -> int:
        return self._code.address

    def set_kernels(self, original: abi.BoxedKernel, python: abi.BoxedKernel, settings: Settings) -> None:
        """Stand before two kernels, which the caller keeps alive. What is learned holds only for the same settings."""
        self._state[_ORIGINAL : _PYTHON + 2] = *abi.boxed_call(original), *abi.boxed_call(python)
        self._state[_SALT] = hash(settings)
        self._state[_LEAST_SIZE] = 0 if settings.force else self._least.size
        self._state[_LEAST_SIZE_WITH_FLAG] = self._least.size_with_flag

    def pass_on_from_now(self, reason: str) -> None:
        """Makes the gate pass on all calls like the one that this thread has just brought to Python."""
        fingerprint = abi.library().pthread_getspecific(_thread_key())
        if reason not in self._reason_numbers:
            self._reason_numbers.setdefault(reason, next(self._unused_numbers))
        if fingerprint and (number := self._reason_numbers[reason]) <= _REASON_MASK:
            self._state[_SLOTS + (fingerprint % 2**64 >> 64 - _SLOT_BITS)] = fingerprint | number

    def drain(self) -> Iterator[tuple[str, int]]:
        """Returns the reasons and numbers of the calls passed on since the last time."""
        for reason, number in self._reason_numbers.copy().items():
            total = int(self._state[_COUNTS + number]) if number <= _REASON_MASK else 0
            if fresh := total - self._drained.get(number, 0):
                self._drained[number] = total
                yield reason, fresh
