"""Runs the CUDA kernels on a GPU if there is one, and otherwise their compiled PTX on CPU tensors: see `stand_in`."""

import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

sys.path.append(str(Path(__file__).parent))  # for `ptx` and `stand_in`


@pytest.fixture(scope="session", autouse=True)
def triton_cache(tmp_path_factory):
    """Keeps compiled kernels out of the user's home. Set TRITON_CACHE_DIR to reuse them from run to run."""
    with pytest.MonkeyPatch.context() as patch:
        if "TRITON_CACHE_DIR" not in os.environ:
            patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture
def stand_in(monkeypatch):
    """A stand-in for a GPU. A process cannot have both that and the real driver."""
    torch = pytest.importorskip("torch")
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    from stand_in import StandIn

    return StandIn(monkeypatch)


@pytest.fixture
def device(request):
    """The device on which `slidewin._cuda` works during this test."""
    torch = pytest.importorskip("torch")
    if torch.cuda.is_available():
        return "cuda"
    request.getfixturevalue("stand_in")
    return "cpu"


@pytest.fixture
def public(request, device, monkeypatch, tmp_path):
    """The public functions take the CUDA back end, from empty caches. A fall back to standard operators is an error."""
    from slidewin._core import cache

    if device == "cpu":
        request.getfixturevalue("stand_in").own_all_tensors()
    monkeypatch.setenv("SLIDEWIN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("slidewin._cuda.verdicts._known", {})
    cache.clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "slidewin's kernels")
        yield
    cache.clear()


@pytest.fixture
def run(device):
    """Lowers an operation for these tensors, its inputs and then its results, runs the program, and returns it.

    A tensor that is None is left out.
    """
    from slidewin._arrays.tensors.kinds import layout_of
    from slidewin._cuda.executable import CudaExecutable
    from slidewin._cuda.lowering import lower
    from slidewin._cuda.schedule import DEFAULT

    def ran(op, *tensors, schedule=DEFAULT):
        tensors = [tensor for tensor in tensors if tensor is not None]
        layouts = [layout_of(tensor, tensor.data_ptr()) for tensor in tensors]
        program = lower(op, layouts[: len(op.inputs())], layouts[len(op.inputs()) :], schedule)
        CudaExecutable(program, 0)(tensors, [tensor.data_ptr() for tensor in tensors])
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
