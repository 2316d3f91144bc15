"""An executable runs a program on one device. It never waits for the device, so a CUDA graph can capture it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton

from slidewin._core import round_up
from slidewin._cuda.launch import CudaProgram

_TEMPORARY_ALIGNMENT = 256
"""The temporaries share one allocation, in which each starts where an allocation of its own could."""


class CudaExecutable:
    """Making one compiles and loads its kernels, unless another has the same variants."""

    __slots__ = ("_current_stream", "_device", "_launches", "_offsets", "_scratch_bytes")

    def __init__(self, program: CudaProgram, device: int) -> None:
        if any(buffer and buffer.offset for launch in program.launches for buffer in launch.operands):
            raise NotImplementedError("a CUDA kernel's operand must start where its array does")
        sizes = [round_up(form.nbytes, _TEMPORARY_ALIGNMENT) for form in program.temporaries]
        *self._offsets, self._scratch_bytes = accumulate(sizes, initial=0)
        self._device = device
        with torch.cuda.device(device):
            self._launches = [
                (call.load(device), [None if buffer is None else buffer.number for buffer in operands])
                for call, operands in program.launches
            ]
        self._current_stream = triton.runtime.driver.active.get_current_stream

    def __call__(self, tensors: Sequence[torch.Tensor], addresses: list[int]) -> None:
        """Starts the kernels on the device's current stream. `tensors` are the inputs and then the results.

        PyTorch's allocator orders memory by stream, so the temporaries may be dropped before the kernels have run.
        """
        if self._device != torch.cuda.current_device():
            with torch.cuda.device(self._device):
                return self(tensors, addresses)
        if self._offsets:
            scratch = tensors[0].new_empty(self._scratch_bytes, dtype=torch.uint8)
            first = scratch.data_ptr()
            addresses = addresses + [first + offset for offset in self._offsets]
        stream = self._current_stream(self._device)
        for start, numbers in self._launches:
            start(stream, [None if number is None else addresses[number] for number in numbers])
