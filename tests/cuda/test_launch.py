"""What reaches the driver through Triton's own launcher. The stand-in also checks each launch of the other tests."""

import itertools

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton", reason="the CUDA kernels need Triton")

import torch

from operations import conv_op
from slidewin._core import contiguous
from slidewin._cuda import launch
from slidewin._cuda.elementwise import lower_copy
from slidewin._cuda.executable import CudaExecutable
from slidewin._cuda.schedule import DEFAULT
from slidewin._ops.conv import ConvGradient

pytestmark = pytest.mark.triton


def copy_through(temporaries, device=0, size=300):
    """Copies a row through some temporaries, and returns the source and the target."""
    form = contiguous("float32", (size,))
    program = launch.CudaProgram([form.layout()], [form.layout()], DEFAULT)
    stations = [*program.inputs, *[program.temporary(form) for _ in range(temporaries)], *program.results]
    for source, target in itertools.pairwise(stations):
        lower_copy(program, source, target)
    tensors = torch.arange(float(size)), torch.full((size,), torch.nan)
    CudaExecutable(program, device)(tensors, [tensor.data_ptr() for tensor in tensors])
    assert torch.equal(*tensors)
    return tensors


@pytest.mark.parametrize("is_wide", [False, True])
def test_the_grid_the_stream_and_the_arguments(stand_in, monkeypatch, is_wide):
    monkeypatch.setattr(launch, "NARROW_LIMIT", 0 if is_wide else launch.NARROW_LIMIT)
    stand_in.set_stream(stream := stand_in.Stream())
    source, target = copy_through(0)
    ((_, _, arrival),) = stand_in.launches
    assert (arrival.grid, arrival.block, arrival.stream) == ([3, 1, 1], [128, 1, 1], stream.cuda_stream)
    strides, total, digit = [1, 1], 300, [300, -(-(2**40) // 300) - 2**31 - 2**30, 40]
    assert arrival.arguments == [source.data_ptr(), target.data_ptr(), *strides, total, *digit, 0, 0]


def test_temporaries_lie_apart_in_one_allocation(stand_in, monkeypatch):
    allocated, new_empty = [], torch.Tensor.new_empty
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda *a, **k: allocated.append(new_empty(*a, **k)) or allocated[-1]
    )
    copy_through(2)
    (scratch,) = allocated
    first, second = (launched.arrival.arguments[1] for launched in stand_in.launches[:2])
    assert scratch.data_ptr() == first <= second - 1200
    assert second + 1200 <= scratch.data_ptr() + scratch.nbytes


def test_a_kernel_is_loaded_once_for_each_device_and_starts_on_that_ones_stream(stand_in, monkeypatch):
    monkeypatch.setattr(launch, "_loaded", {})
    with stand_in.device(1):
        stand_in.set_stream(stream := stand_in.Stream())
    for device, size, loaded in ((0, 300, 1), (0, 400, 1), (1, 400, 2)):
        copy_through(0, device, size)
        assert len(launch._loaded) == loaded
    assert [(each.device, each.arrival.stream) for each in stand_in.launches] == [
        (0, 0),
        (0, 0),
        (1, stream.cuda_stream),
    ]
    assert stand_in.current_device() == 0


def test_absent_operands_and_nested_constants_are_left_out(stand_in, run):
    x, weight = torch.ones(1, 2, 8), torch.ones(2, 1, 3)
    op = conv_op(x.shape, weight.shape, "float32", dict(padding=1), has_bias=False)
    dweight = torch.full_like(weight, torch.nan)
    run(ConvGradient(op, False, True, False), x, x, weight, dweight)
    assert stand_in.kernel_names() == ["conv_backward", "add_slots"]
    assert [launched.arrival.block for launched in stand_in.launches] == [[32, 1, 1], [128, 1, 1]]
    assert dweight.tolist() == [[[7, 8, 7]]] * 2
