"""The tensors that a forward pass saves for our own kernels. They lie in one block, which the next step reuses.

Unless the graph is retained, the backward pass keeps its temporaries there too, over what it has finished with.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, UntypedStorage
from torch.fx import Node

from slidewin._arrays.tensors.internals import has_saved_tensor_hooks
from slidewin._arrays.tensors.memory import Blueprint, new_tensor
from slidewin._core import Form, contiguous, round_up
from slidewin._cpu.jit import LINE
from slidewin.torch._backend.functions import in_order
from slidewin.torch._backend.rules import tensors_of, traced_order

ANY_ORDER = "slidewin_any_order"
"""This key of `meta` marks a tensor that only regions read. It keeps the layout in which it was computed."""
SAVED = "slidewin_saved"
"""This key of `meta` marks a saved tensor, as it leaves the forward graph and as it enters the backward one."""
DONATED = "slidewin_donated"
"""This key of `meta` marks a region's input that is saved and has no other reader, so its memory may be reused."""
SPACING = LINE
_OURS = "slidewin_block"
"""A block's storage has this attribute if it may be overwritten. It may not if a hook has seen what is saved."""


def restore_traced_order(node: Node) -> None:
    """Copies an input that may have `ANY_ORDER` into its traced order, if PyTorch is to read it after all."""
    with node.graph.inserting_before(min(node.users)):
        restored = node.graph.call_function(in_order, (node, traced_order(tensors_of(node)[0])))
    node.replace_all_uses_with(restored, lambda user: user is not restored)


@dataclass(slots=True)
class ResultAllocator:
    """It makes the tensors that a call of a region gives."""

    _blueprints: list[tuple[Blueprint, int | None]] = field(default_factory=list)
    """Each result that is saved has its offset in the block here."""
    _saved_bytes: int = 0

    def add(self, form: Form, is_saved: bool) -> None:
        self._blueprints.append((Blueprint.of(form), self._saved_bytes if is_saved else None))
        if is_saved:
            self._saved_bytes += round_up(form.nbytes, SPACING)

    def allocate(self) -> list[Tensor]:
        if not self._saved_bytes:
            return [new_tensor(blueprint) for blueprint, _ in self._blueprints]
        block = new_tensor(Blueprint.of(contiguous("uint8", (self._saved_bytes,))))
        if not has_saved_tensor_hooks():
            setattr(block.untyped_storage(), _OURS, True)
        return [
            new_tensor(each) if offset is None else _inside(block, each, offset) for each, offset in self._blueprints
        ]


def _inside(block: Tensor, blueprint: Blueprint, offset: int) -> Tensor:
    shape, strides, dtype, _ = blueprint
    return block.view(dtype).as_strided(shape, strides, offset // dtype.itemsize)


def donated_places(tensors: Sequence[Tensor], donated: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """Returns the number and offset of each donated tensor in the largest block, or none if the graph is kept."""
    if not donated or torch._C._autograd._get_current_graph_task_keep_graph():
        return ()
    plain = [
        number for number in donated if type(tensors[number]) is Tensor and tensors[number].layout == torch.strided
    ]
    storages = [tensors[number].untyped_storage() for number in plain]
    ours = [storage for storage in storages if hasattr(storage, _OURS)]
    block = max(ours, key=UntypedStorage.nbytes, default=None)
    inside = [number for number, storage in zip(plain, storages, strict=True) if storage is block]
    return tuple([(number, int(tensors[number].storage_offset()) * tensors[number].itemsize) for number in inside])
