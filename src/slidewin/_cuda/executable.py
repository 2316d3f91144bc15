"""Runs a program. It never waits for the device, so a CUDA graph can capture it."""

from __future__ import annotations

import math

import torch

from slidewin._cuda.launch import CudaProgram

_BYTES_PER_LAUNCH = 16 << 10
"""The cache counts this for the Python objects of a launch. Compiled kernels are shared, and not counted."""


class CudaExecutable:
    """Each kernel is compiled when it is first started."""

    __slots__ = ("_launches", "_temporaries", "nbytes")

    def __init__(self, program: CudaProgram) -> None:
        if any(buffer and buffer.offset for launch in program.launches for buffer in launch.operands):
            raise NotImplementedError("a CUDA kernel's operand must start where its array does")
        self._temporaries = [(math.prod(form.shape), getattr(torch, form.dtype)) for form in program.temporaries]
        self._launches = [
            (call, [None if buffer is None else buffer.number for buffer in operands])
            for call, operands in program.launches
        ]
        self.nbytes = _BYTES_PER_LAUNCH * max(1, len(program.launches))

    def __call__(self, *tensors: torch.Tensor) -> None:
        """`tensors` are the inputs and then the results. The launches go to their device's current stream.

        PyTorch's allocator orders memory by stream, so the temporaries may be dropped before the kernels have run.
        """
        arrays = [*tensors, *[tensors[0].new_empty(size, dtype=dtype) for size, dtype in self._temporaries]]
        for call, numbers in self._launches:
            call(*[None if number is None else arrays[number] for number in numbers])
