"""Runs the CUDA kernels on a GPU if there is one, and otherwise their compiled PTX on CPU tensors: see `ptx`."""

import ctypes
import os
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.append(str(Path(__file__).parent))  # for `ptx`


@pytest.fixture(scope="session", autouse=True)
def triton_cache(tmp_path_factory):
    """Keeps compiled kernels out of the user's home. Set TRITON_CACHE_DIR to reuse them from run to run."""
    with pytest.MonkeyPatch.context() as patch:
        if "TRITON_CACHE_DIR" not in os.environ:
            patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture
def device(monkeypatch):
    """The device on which `slidewin._cuda` works during this test."""
    torch = pytest.importorskip("torch")
    if torch.cuda.is_available():
        return "cuda"
    monkeypatch.setattr("slidewin._cuda.launch.KernelCall.__call__", launch_on_the_cpu)
    return "cpu"


def launch_on_the_cpu(launch, *tensors):
    """Stands in for `KernelCall.__call__`. This is all that connects the executor to slidewin."""
    import ptx
    import torch
    from triton.backends.compiler import GPUTarget

    from slidewin._cuda.launch import WARP

    for tensor, operand in zip(tensors, launch.operands, strict=True):
        assert (tensor is None) == (operand is None)
        assert tensor is None or (
            tensor.dtype == getattr(torch, operand.dtype) and tensor.data_ptr() % operand.alignment == 0
        )
    tensors = [tensor for tensor in tensors if tensor is not None]

    pointers = [tensor.data_ptr() for tensor in tensors]
    scratch = [0, 0]  # Triton appends two pointers of its own, which these kernels never follow
    kernel = launch.compile(GPUTarget("cuda", 90, WARP))
    ptx.run(
        kernel.asm["ptx"],
        pointers + launch.integers + scratch,
        [bytes_under(tensor) for tensor in tensors],
        programs=launch.blocks,
        threads=launch.warps * WARP,
        shared_bytes=kernel.metadata.shared,
    )


def bytes_under(tensor):
    """A writable view of a CPU tensor's memory, from its first element to its last."""
    from slidewin._core.memory import reach

    size = reach(tensor.shape, tensor.stride())[1] * tensor.element_size()
    return np.frombuffer((ctypes.c_uint8 * size).from_address(tensor.data_ptr()), np.uint8)


@pytest.fixture
def run(device):
    """Lowers an operation for these tensors, its inputs and then its results, runs the program, and returns it.

    A tensor that is None is left out.
    """
    from slidewin._arrays.tensors.kinds import layout_of
    from slidewin._cuda.executable import CudaExecutable
    from slidewin._cuda.lowering import lower

    def ran(op, *tensors):
        tensors = [tensor for tensor in tensors if tensor is not None]
        layouts = [layout_of(tensor, tensor.data_ptr()) for tensor in tensors]
        program = lower(op, layouts[: len(op.inputs())], layouts[len(op.inputs()) :])
        CudaExecutable(program)(*tensors)
        return program

    return ran


@pytest.fixture
def place(device):
    """Turns an array into a tensor on the device, keeping its strides, and shifts it by `offset` elements."""
    from geometry import to_tensor

    def placed(array, offset=0):
        if array is None:
            return None
        tensor = to_tensor(array, device)
        if offset == 0:
            return tensor
        memory = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,))
        shifted = memory.new_empty(offset + len(memory))
        shifted[offset:] = memory
        return shifted.as_strided(tensor.shape, tensor.stride(), offset)

    return placed


@pytest.fixture
def blank(place):
    """Makes a poisoned result whose axes lie in memory as those of `like` do."""
    from geometry import poisoned
    from slidewin._core.memory import axis_order

    def result(shape, dtype, like):
        order = axis_order(like.shape, like.stride())
        return place(poisoned([shape[dim] for dim in order], dtype).transpose(np.argsort(order)))

    return result
