"""Notices when the tensors of a frozen model change.

PyTorch counts most writes in a tensor's version, and an assignment to `.data` shows in its address. Three kinds of
write show in neither, and have checks of their own: a batch norm's to its running statistics, a fused optimizer's, and
those of `torch.distributed`.
"""

from __future__ import annotations

import ctypes
import operator
import weakref
from collections.abc import Collection, Sequence
from functools import cache, partial

import torch
from torch import Tensor, UntypedStorage
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from slidewin._arrays.tensors.internals import has_storage, hidden_from_dynamo
from slidewin._arrays.tensors.kinds import ORDINARY, check_storage, describe, span_of
from slidewin._core.locks import fork_safe_lock

_FUSED_STEPS = "_fused_sgd_", "_fused_adagrad_", "_fused_adam_", "_fused_adamw_"

_version = operator.attrgetter("_version")
_watches: weakref.WeakSet[Watch] = weakref.WeakSet()
_transfers: list[tuple[torch.distributed.Work, set[UntypedStorage]]] = []
"""These are the collectives that may still be writing to watched memory."""
_lock = fork_safe_lock()


def can_be_watched(tensor: object) -> bool:
    """Only a plain tensor on the CPU can. One that was made in inference mode does not count its changes.

    Nor does one that is part of a larger tensor, as after `vector_to_parameters`, count the writes to that tensor.
    """
    if not (isinstance(tensor, Tensor) and tensor.is_cpu) or tensor.is_nested:
        return False
    check_storage(tensor)
    if describe([tensor]) is None or tensor.is_inference():
        return False
    return tensor._base is not None or tensor.untyped_storage().nbytes() == span_of(tensor)


class Watch:
    """A watch holds the state of some tensors. It keeps their memory alive, so that no other takes their addresses."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._suspects: set[int] = set()
        """These are the numbers of the tensors that an optimizer or a collective has written to, or that have died."""
        self._references = [
            weakref.ref(tensor, partial(_add, self._suspects, number)) for number, tensor in enumerate(tensors)
        ]
        with _lock:
            _listen_to_optimizers()
            _listen_to_collectives()
            _watches.add(self)
            weakref.finalize(self, _forget_finished_transfers).atexit = False
            _forget_finished_transfers()
            for _, storages in _transfers:
                self.notice_writes(storages)
        self._versions = list(map(_version, tensors))
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._vectors = [number for number, each in enumerate(tensors) if each.ndim <= 1 and not each.requires_grad]
        """These are the numbers of those that may be running statistics, whose bytes are compared."""
        self._memories = [_memory_of(tensors[number]) for number in self._vectors]
        self._copies = list(map(bytearray, self._memories))

    def is_current(self, tensors: Sequence[Tensor]) -> bool:
        """Whether `changed` would find nothing. Every call asks this, so it has no loop in Python."""
        return (
            not self._suspects
            and list(map(Tensor.data_ptr, tensors)) == self._addresses
            and list(map(_version, tensors)) == self._versions
            and self._copies == self._memories
        )

    def changed(self, tensors: Sequence[Tensor]) -> set[int]:
        """Returns the numbers of the tensors that have been written to or replaced."""
        found = self._suspects | {
            number
            for number, tensor in enumerate(tensors)
            if tensor.data_ptr() != self._addresses[number] or _version(tensor) != self._versions[number]
        }
        vectors = zip(self._vectors, self._copies, self._memories, strict=True)
        return found | {number for number, copy, memory in vectors if number not in found and copy != memory}

    def notice_writes(self, storages: Collection[UntypedStorage]) -> set[UntypedStorage]:
        """Returns those of the `storages` that it watches."""
        written = {number: storage for number, storage in enumerate(self._storages) if storage in storages}
        self._suspects.update(written)
        return set(written.values())


def _add(suspects: set[int], number: int, _: object) -> None:
    suspects.add(number)


def _memory_of(tensor: Tensor) -> memoryview:
    """It may be read only while the tensor has the same address."""
    return memoryview((ctypes.c_char * span_of(tensor)).from_address(tensor.data_ptr()))


@cache
def _listen_to_optimizers() -> torch.library.Library:
    """The library's kernels stay in PyTorch's dispatcher for as long as it lives, which the cache sees to."""
    register_optimizer_step_post_hook(_after_step)
    library = torch.library.Library("aten", "IMPL")
    for name in _FUSED_STEPS:
        packet = getattr(torch.ops.aten, name)
        for step in [getattr(packet, overload) for overload in packet.overloads()]:
            library.impl(step, partial(_fused_step, step), "ADInplaceOrView", with_keyset=True)
    return library


def _after_step(optimizer: Optimizer, *_: object) -> None:
    """It is for optimizers that write through `.data`, as many outside PyTorch do."""
    if not torch.compiler.is_dynamo_compiling():
        parameters = [each for group in optimizer.param_groups for each in group["params"] if type(each) in ORDINARY]
        _notice_writes([each for each in parameters if each.requires_grad or each.grad is not None])


@hidden_from_dynamo
def _fused_step(
    step: torch._ops.OpOverload, keys: torch.DispatchKeySet, parameters: list[Tensor], *args: object, **kwargs: object
) -> None:
    """It stands where other operators count their writes, and so sees a step however that was called."""
    step.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, parameters, *args, **kwargs)
    _notice_writes(parameters)


@cache
def _listen_to_collectives() -> torch.library.Library:
    """Every operator of `c10d` whose name ends in an underscore writes to its first argument."""
    library = torch.library.Library("c10d", "FRAGMENT")
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and name.endswith("_") and "barrier" not in name:
            collective = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            library.impl(collective, partial(_collective, collective), "BackendSelect", with_keyset=True)
    return library


@hidden_from_dynamo
def _collective(collective: torch._ops.OpOverload, keys: torch.DispatchKeySet, *args: object) -> object:
    """A collective may go on writing after it has returned, so its work is kept until that is complete."""
    results = collective.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args)
    watched = _notice_writes(tree_leaves(args[0]))
    work = results[-1] if isinstance(results, tuple) else results
    with _lock:
        _forget_finished_transfers()
        if watched and work is not None:
            _transfers.append((torch.distributed.Work.unbox(work), watched))
    return results


def _forget_finished_transfers() -> None:
    with _lock:
        _transfers[:] = [(work, storages) for work, storages in _transfers if not work.is_completed()]


def _notice_writes(tensors: Sequence[Tensor]) -> set[UntypedStorage]:
    """Tells every watch, and returns the storages that any of them watches."""
    storages = {each.untyped_storage() for each in tensors if type(each) in ORDINARY and has_storage(each)}
    with _lock:
        return {storage for watch in _watches for storage in watch.notice_writes(storages)}
